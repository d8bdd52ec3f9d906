"""Each defect that `upstream.py` works around. When one of these fails, delete its workaround."""

import inspect
import socket

import pytest
import torch

from finetune import upstream
from tests.support import engine_for, settings, tiny


def test_bitsandbytes_still_fetches_a_kernel_and_loads_the_compiler_on_import():
    from bitsandbytes.backends.cpu import ops
    from bitsandbytes.backends.default import ops as fallbacks

    assert "get_kernel(" in inspect.getsource(ops) and "@_try_torch_compile" in inspect.getsource(fallbacks)


def test_transformers_still_turns_hub_kernels_on_and_we_do_not():
    from transformers import AutoModelForCausalLM

    assert AutoModelForCausalLM.from_pretrained(tiny()).use_kernels
    assert not engine_for(settings())[1].network.base.use_kernels


def test_an_eval_pass_still_repacks_4bit_weights():
    from bitsandbytes.nn import Linear4bit

    def repacked(mend):
        layer = Linear4bit(64, 64, quant_type="nf4").to("cpu").eval()
        if not layer.support_avx512bf16_for_cpu:
            pytest.skip("needs AVX512-bf16")
        mend(layer)
        before = layer.weight.data.clone()
        layer(torch.ones(1, 64))
        return not torch.equal(before, layer.weight.data)

    assert repacked(lambda _: None) and not repacked(upstream.keep_4bit_layout)


def test_pefts_dora_still_loses_8bit_scales():
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    model = AutoModelForCausalLM.from_pretrained(tiny(), quantization_config=BitsAndBytesConfig(load_in_8bit=True))
    adapted, ids = get_peft_model(model, LoraConfig(use_dora=True)).train(), torch.ones(1, 4, dtype=torch.int64)
    adapted(ids)
    with pytest.raises(AttributeError, match="NoneType"):
        adapted(ids)


def test_peft_still_gathers_tokens_onto_cuda():
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    assert "torch.cuda.current_device()" in inspect.getsource(TrainableTokensLayer._collect_token_weights)


def test_deepspeed_still_builds_its_shm_op_and_links_state_after_one_group():
    from deepspeed.comm.torch import build_shm_op
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    assert "__compatible_ops__" in inspect.getsource(build_shm_op)
    assert "_lazy_init_hp_params_optimizer_state" in inspect.getsource(DeepSpeedZeroOptimizer._optimizer_step)


def test_accelerate_still_refuses_a_port_that_its_own_process_holds():
    from accelerate.commands.launch import launch_command_parser
    from accelerate.utils import prepare_multi_gpu_env

    with socket.create_server(("127.0.0.1", 0)) as held:
        flags = f"--num_processes 2 --num_machines 2 --machine_rank 0 --main_process_port {held.getsockname()[1]} x"
        with pytest.raises(ConnectionError):
            prepare_multi_gpu_env(launch_command_parser().parse_args(flags.split()))
