"""The planner against traces of our own step, and against published GPU measurements.

python scripts/memory_accuracy.py real|fake|goals
python scripts/memory_accuracy.py published FILE.csv
"""

import csv
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from accelerate import init_empty_weights
from torch._subclasses.fake_tensor import FakeTensorMode

from finetune.bench.trace import LiveBytes
from finetune.config import recipes
from finetune.config.compose import compose
from finetune.data.examples import Example
from finetune.data.packs import make_pack
from finetune.files import bundled
from finetune.launch.model import facts_of
from finetune.model import quantized, recompute, structure
from finetune.model.adapters import make_trainable
from finetune.model.dtypes import TORCH
from finetune.model.kernels import attention, norms
from finetune.model.kernels.loss import LogitTransform
from finetune.model.masters import Masters
from finetune.model.network import Network
from finetune.plan.choose import Problem, make_plan
from finetune.plan.facts import Workload
from finetune.plan.hardware import GIB, described
from finetune.plan.memory import MemoryModel

bnb = quantized.bnb


class Flash(torch.autograd.Function):
    """Allocates what a flash kernel does, since none runs on a CPU."""

    @staticmethod
    def forward(ctx, q, k, v, *_):
        output = q.new_zeros(q.shape)
        ctx.save_for_backward(q, k, v, output, q.new_zeros(q.shape[:2], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx, grad):
        q, k, v, *_ = ctx.saved_tensors
        _scratch = q.new_zeros(q.shape, dtype=torch.float32), q.new_zeros((2, *q.shape))  # dq; dk and dv per head
        return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape), None, None, None


def planned(overrides, tokens, shape=(), card="1xh200"):
    config = compose(None, {"train.batch_size": 1, "train.pack_tokens": tokens} | overrides)
    config = config.updated({"model.shape": config.model.shape | dict(shape)})
    workload = Workload(max_length=tokens, longest=tokens, mean=tokens)
    return config, make_plan(Problem(config, facts_of(config.model.shape, config.model), workload, described(card)))


def predicted(config, plan, execution):
    ranks = plan.world_size
    return MemoryModel(config, plan.facts, plan.workload, plan.hardware, plan.precision, ranks, ranks).estimate(
        execution
    )


def packed(shape, plan, scales):
    size, State = shape.numel(), bnb.functional.QuantState
    if plan.method == "lora8bit":
        scales.append(torch.ones(size // shape[-1]))
        return torch.zeros(size // shape[-1], shape[-1], dtype=torch.int8), scales[-1]
    scales += [torch.ones(-(-size // 64 // 256)), torch.zeros(size // 64, dtype=torch.uint8)]
    nested = State(scales[-2], code=torch.zeros(256), blocksize=256, dtype=torch.float32)
    state = State(scales[-1], shape, torch.zeros(16), 64, "nf4", TORCH[plan.precision.compute], torch.zeros(()), nested)
    return torch.zeros(size // 2, 1, dtype=torch.uint8), state


def materialize(model, plan):
    """Give an empty model the tensors that loading would. Returns the quantization scales, which are not parameters."""
    scales, is_4bit, dtype = [], plan.method == "qlora", TORCH[plan.precision.compute]
    for path, module in list(model.named_modules()):
        quantize = plan.method in ("qlora", "lora8bit") and plan.facts.blocks in path and "lora_" not in path
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not (quantize and parameter.ndim > 1 and structure.linear_role(path) != "router"):
                setattr(
                    module,
                    name,
                    torch.nn.Parameter(torch.full(parameter.shape, 0.01, dtype=dtype), parameter.requires_grad),
                )
                continue
            data, state = packed(parameter.shape, plan, scales)
            setattr(module, name, torch.nn.Parameter(data, requires_grad=False))
            if parameter.ndim == 3:
                unpack = quantized._Dense4bit(state) if is_4bit else quantized._Dense8bit(state, parameter.shape, dtype)
                torch.nn.utils.parametrize.register_parametrization(module, name, unpack, unsafe=True)
            else:
                module.__class__ = bnb.nn.Linear4bit if is_4bit else bnb.nn.Linear8bitLt
                module.weight.quant_state, module.state = state, SimpleNamespace(SCB=state)
    model.tie_weights()
    return scales


def traced(config, plan, execution, fake):
    """The peak of a pass's tensors in GiB, with the optimizer's state allocated."""
    with init_empty_weights():
        model = structure.build(
            structure.load_config(config.model.shape),
            experts_implementation="grouped_mm" if plan.facts.experts else None,
        )
    model = make_trainable(model, config, plan.facts, plan.precision, [])
    positions, found_norms = np.arange(plan.workload.longest + 1), norms.find_rms_norms(model)
    live, to_host = LiveBytes(), recompute.to_host

    def off_device(tensor):
        live.paused = True
        saved = to_host(tensor)
        live.paused = False
        return saved

    with (
        FakeTensorMode(allow_non_fake_inputs=True) if fake else nullcontext(),
        patch.object(recompute, "to_host", off_device),
        patch.object(norms, "find_rms_norms", lambda _: found_norms),
        patch.dict(attention.KERNELS, varlen=Flash.apply),
    ):
        scales = materialize(model, plan)
        network = Network(model, plan.facts, execution, torch.device("cpu"))
        network._transform = LogitTransform()
        masters = Masters(network.trainable())
        moments = torch.zeros(2 * len(masters.gradients))
        with live:
            live.add([*network.parameters(), *scales, *masters.weights.values(), masters.gradients, moments])
            network(make_pack([Example(positions % 1000, positions > 0)]))[0].backward()
    return live.peak / GIB


def compare(cases, fake):
    errors = []
    for model, shape, method, tokens, change in cases:
        config, plan = planned({"model": model, "method": method, "strategy": "single"}, tokens, shape)
        forced = plan.facts.experts and method in ("qlora", "lora8bit")
        execution = plan.execution.replace(
            **{"recompute": plan.facts.layers * bool(forced), "mlp_slice": None, "offload_activations": False} | change
        )
        ours, found = predicted(config, plan, execution).step_gib, traced(config, plan, execution, fake)
        errors.append(ours / found - 1)
        print(f"{model:13} {method:8} {tokens:6} {ours:8.3f} GiB for {found:8.3f} traced {errors[-1]:+6.1%} {change}")
    print(f"{len(errors)} cases, from {min(errors):+.1%} to {max(errors):+.1%}; on average {np.abs(errors).mean():.1%}")
    return errors


def grid(shapes, lengths):
    methods = ("qlora", "lora", "lora8bit", "full")
    changes = (
        {},
        {"recompute": 3},
        {"recompute": 3, "offload_activations": True, "mlp_slice": min(max(lengths) // 4, 2048)},
    )
    for offset, (model, shape) in enumerate(shapes.items()):
        for row, method in enumerate(methods):
            for column, tokens in enumerate(lengths):
                yield model, shape | {"num_hidden_layers": 3}, method, tokens, changes[(offset + row + column) % 3]


def real_cases():
    small = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 4, "vocab_size": 4096}
    grouped = small | {"head_dim": 64, "num_key_value_heads": 2}
    return grid({"neox20b": small, "llama32_3b": grouped, "qwen3_8b": grouped, "mixtral8x7b": grouped}, (512, 2048))


def fake_cases():
    return grid({name: {} for name in ("llama2_7b", "llama32_3b", "mistral7b", "mixtral8x7b")}, (512, 4096, 32768))


def goals():
    """The peak is linear in depth, so two shallow traces give that of the whole model."""
    for model, card, tokens in (
        ("mistral7b", "1x3080", 8192),
        ("nemo12b", "1xt4", 4096),
        ("llama31_8b", "1x4090", 80000),
    ):
        _, plan = planned({"model": model}, tokens, card=card)
        execution, layers = plan.execution, plan.facts.layers

        def peak(recomputed, stored, model=model, card=card, tokens=tokens, execution=execution):
            config, shallow = planned({"model": model}, tokens, {"num_hidden_layers": recomputed + stored}, card)
            return traced(config, shallow, execution.replace(recompute=recomputed), fake=True)

        stored = layers - execution.recompute
        few = min(stored, 1)
        base = peak(2, few)
        whole = (
            base
            + (peak(3, few) - base) * (execution.recompute - 2)
            + ((peak(2, 2) - base) * (stored - 1) if stored else 0)
        )
        print(
            f"{model} at {tokens} on {card}: {whole:.2f} GiB traced ({plan.memory.peak_gib:.2f} planned) + "
            f"{plan.memory.overhead_gib:.2f} overhead of {plan.memory.usable_gib}; {execution!r}"
        )


def published(path):
    entries = {recipes.read(file)["name"]: name for name, file in recipes.shipped(bundled("conf") / "model").items()}
    alike = {
        "Mistral-7B": "mistral7b",
        "Mixtral": "mixtral8x7b",
        "Llama-2-70b": "llama2_70b",
        "Llama-3-8B": "llama31_8b",
    }
    with open(path, newline="") as file:  # noqa: PTH123
        rows = list(csv.DictReader(file))
    for number, row in enumerate(rows, 1):
        model = entries.get(row["model"]) or next(name for part, name in alike.items() if part in row["model"])
        sharded, tokens = (
            "full_shard" in row["strategy"] or "ZeRO-3" in row["strategy"],
            int(row["seq_len"]) * int(row["micro_batch"]),
        )
        overrides = {"model": model, "method": row["method"].lower(), "train.recompute": "all"}
        overrides |= {
            "strategy": "zero3" if sharded else "ddp",
            "train.offload_activations": "offload" in row["grad_checkpointing"],
        }
        if row["rank"]:
            targets = [f"{name}_proj" for name in row["target_modules"].split() if name != "all-linear"]
            overrides |= {"lora.r": row["rank"], "lora.targets": targets}
        config, plan = planned(overrides, tokens, card=f"{row['n_gpus']}xh200")
        memory = predicted(config, plan, plan.execution.replace(mlp_slice=None))
        resident = memory.weights_gib + memory.adapters_gib + memory.optimizer_gib
        theirs = float(row["resident_allocated_gib"] or "nan"), float(row["peak_gib"])
        print(
            f"{number:2} {model:11} {row['method']:5} {row['strategy'][:14]:14} {tokens:6} {row['loss_impl'][:21]:21} "
            f"resident {resident:6.2f} against {theirs[0]:6.2f} ({resident / theirs[0] - 1:+4.0%})  "
            f"peak {memory.peak_gib:6.2f} against {theirs[1]:6.2f} ({memory.peak_gib / theirs[1] - 1:+4.0%})"
        )


if __name__ == "__main__":
    structure.silence_libraries()
    actions = {"real": lambda: compare(real_cases(), fake=False), "fake": lambda: compare(fake_cases(), fake=True)}
    (actions | {"goals": goals, "published": published})[sys.argv[1]](*sys.argv[2:])
