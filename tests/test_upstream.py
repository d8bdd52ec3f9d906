"""Each defect that `common/upstream.py` works around. When one of these fails, delete its workaround."""

import importlib.util
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch

from finetune.common import upstream
from tests import avx512
from tests.support import engine_for, settings, tiny


def test_bitsandbytes_still_fetches_a_kernel_and_loads_the_compiler_on_import(monkeypatch):
    from bitsandbytes.backends.cpu import ops
    from bitsandbytes.backends.default import ops as fallbacks

    kernels, compile_ = MagicMock(), MagicMock()
    monkeypatch.setitem(sys.modules, "kernels", kernels)
    monkeypatch.setattr(torch, "compile", compile_)
    monkeypatch.setattr("bitsandbytes.functional.has_avx512bf16", lambda: True)
    monkeypatch.setattr("bitsandbytes._ops.register_kernel", MagicMock())  # they are registered already
    for module in (ops, fallbacks):
        exec(
            module.__loader__.get_code(module.__name__),
            {"__name__": module.__name__, "__package__": module.__package__},
        )
    assert kernels.get_kernel.called and compile_.called


def test_deepspeed_still_loads_mlflow_and_the_compiler_on_import():
    folder = Path(importlib.util.find_spec("deepspeed").origin).parent
    assert "\n    import mlflow" in (folder / "autotuning/autotuner.py").read_text()
    assert "\n@compiler.compile()" in (folder / "runtime/zero/muon/original_muon.py").read_text()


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


def restores_4bit(shape):
    """Every block has a scale of its own, so a wrong one shows."""
    from finetune.model.weights.quantized import bnb

    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weight *= (1 + torch.arange(weight.numel()) // 64).view(shape)
    restored = bnb.functional.dequantize_4bit(*bnb.functional.quantize_4bit(weight, quant_type="nf4"))
    return (restored - weight).norm() < 0.12 * weight.norm()


def test_avx512_still_gives_4bit_rows_the_wrong_scales(monkeypatch):
    from finetune.model.weights.quantized import bnb

    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("needs AVX-512")
    monkeypatch.setattr(bnb.cextension.lib, avx512.KERNEL, bnb.cextension.lib[avx512.KERNEL])
    assert not restores_4bit((8, 16))


@pytest.mark.parametrize("shape", [(8, 16), (7, 48), (6, 96), (2, 8, 32)])
def test_4bit_rows_that_end_inside_a_block_get_their_own_scales(shape, monkeypatch):
    assert restores_4bit(shape)
    library = avx512.scale_by_row(monkeypatch)
    assert not restores_4bit(shape)
    upstream.dequantize_4bit_by_block(library)
    assert restores_4bit(shape)


def test_pefts_dora_still_loses_8bit_scales():
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    model = AutoModelForCausalLM.from_pretrained(tiny(), quantization_config=BitsAndBytesConfig(load_in_8bit=True))
    adapted, ids = get_peft_model(model, LoraConfig(use_dora=True)).train(), torch.ones(1, 4, dtype=torch.int64)
    adapted(ids)
    with pytest.raises(AttributeError, match="NoneType"):
        adapted(ids)


def test_pefts_dora_still_swaps_a_4bit_weight_for_a_copy():
    from bitsandbytes.nn import Linear4bit
    from peft.utils.integrations import dequantize_module_weight

    layer = Linear4bit(64, 64, quant_type="nf4").to("cpu")
    weight = layer.weight
    dequantize_module_weight(layer)
    assert layer.weight is not weight


def test_peft_still_gathers_tokens_onto_cuda(monkeypatch):
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    monkeypatch.setattr(torch.cuda, "current_device", MagicMock(side_effect=RuntimeError("asked for a card")))
    with pytest.raises(RuntimeError, match="asked for a card"):
        TrainableTokensLayer._collect_token_weights(None, torch.ones(4, 2), torch.tensor([1]), 2)


@pytest.mark.slow
def test_deepspeed_still_builds_its_shm_op_unless_told_not_to(monkeypatch):
    import deepspeed
    from deepspeed.comm.torch import build_shm_op
    from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder

    monkeypatch.setattr(ShareMemCommBuilder, "load", lambda _: "built")
    accelerator = MagicMock(create_op_builder=lambda _: ShareMemCommBuilder())
    monkeypatch.setitem(build_shm_op.__globals__, "get_accelerator", lambda: accelerator)
    monkeypatch.setitem(deepspeed.ops.__compatible_ops__, ShareMemCommBuilder.NAME, True)
    assert build_shm_op() == "built"
    upstream.skip_deepspeed_shm_build()
    assert build_shm_op() is None


@pytest.mark.slow
def test_zero2_still_links_its_state_before_the_second_group_has_any():
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    parameters = [torch.zeros(1, requires_grad=True) for _ in range(2)]
    sum(parameters).backward()
    optimizer, linked = torch.optim.AdamW([{"params": [parameter]} for parameter in parameters]), []
    zero = MagicMock(optimizer=optimizer, torch_autocast_gradscaler=None, zenflow=False)
    zero._lazy_init_hp_params_optimizer_state = lambda: linked.append(len(optimizer.state))
    DeepSpeedZeroOptimizer._optimizer_step(zero, 0)
    assert linked == [1]


def test_accelerate_still_refuses_a_port_that_its_own_process_holds():
    from accelerate.commands.launch import launch_command_parser
    from accelerate.utils import prepare_multi_gpu_env

    with socket.create_server(("127.0.0.1", 0)) as held:
        flags = f"--num_processes 2 --num_machines 2 --machine_rank 0 --main_process_port {held.getsockname()[1]} x"
        with pytest.raises(ConnectionError):
            prepare_multi_gpu_env(launch_command_parser().parse_args(flags.split()))


@pytest.mark.slow
def test_no_kernel_is_asked_of_the_hub_even_if_its_package_is_loaded():
    pytest.importorskip("kernels")
    code = (
        "import kernels, sys; asked = []; kernels.get_kernel = lambda *given, **_: asked.append(given); "
        "import finetune.model.weights.quantized; assert not asked and sys.modules['kernels'] is kernels"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
