"""One training step of a planned job on the virtual card, through the engine and kernels that a real run uses.

Collectives cannot run there, so `trace_step` takes a ZeRO job as one rank that holds all of its weights.
`trace_shards` counts what one of several ranks holds instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from finetune.config.schema import Config
from finetune.data.examples import Example
from finetune.data.packs import Pack, make_pack
from finetune.model.build import make_trainable
from finetune.model.families import structure
from finetune.model.families.structure import without_towers
from finetune.model.kernels.head import LogitTransform
from finetune.model.log_probs import negative_log_likelihood
from finetune.model.network import Network
from finetune.model.weights import quantized
from finetune.model.weights.load import cast_parameters
from finetune.model.weights.quantized import TORCH
from finetune.plan.schema import Plan
from finetune.train.engines.ddp import ReplicatedEngine
from finetune.train.engines.group import ProcessGroup
from tests.gpu.live_bytes import LiveBytes
from tests.gpu.virtual_card import CARD, Trace, VirtualCard


class Step(NamedTuple):
    passes: list[Trace]
    update: Trace
    peak_bytes: int
    regions: list


def full_pack(*lengths: int) -> Pack:
    """Examples of these lengths, supervised throughout."""
    return make_pack([Example(np.zeros(length + 1, np.int64), np.arange(length + 1) > 0) for length in lengths])


def trace_step(config: Config, plan: Plan, packs: Sequence[Pack]) -> Step:
    """Raises `CardError` at anything that a card would refuse or wait for. The config must have a `model.shape`."""
    network = Network(empty_model(config, plan), plan.facts, plan.execution, CARD, config.train.router_loss)
    cap = getattr(network.base.config.get_text_config(), "final_logit_softcapping", None)
    network._transform = LogitTransform(cap=cap)  # finding it takes values
    rank = None if config.method == "full" else config.lora.r
    card = VirtualCard(plan.precision, rank, bool(plan.facts.mixers), plan.hardware.capability)
    live, passes = _CardBytes(card), list[Trace]()

    def begin_pass(*_: Any) -> None:
        card.in_pass, card.trace = True, Trace()

    def end_pass() -> None:
        passes.append(card.trace)
        card.in_pass, card.trace = False, Trace()

    with card.plugged_in(), live:
        live.add([*network.parameters(), *_scales(network)])
        # bitsandbytes has no meta form of its optimizers.
        engine = ReplicatedEngine(network, ProcessGroup(CARD), plan.precision, config.train.replace(optimizer="adamw"))
        engine.idle_step()
        network.register_forward_pre_hook(begin_pass)
        engine.heartbeat, live.peak = end_pass, live.current
        engine.step(packs, negative_log_likelihood, sum(len(pack.targets) for pack in packs), 1e-4)
    return Step(passes, card.trace, live.peak, card.regions)


def trace_shards(config: Config, plan: Plan, packs: Sequence[Pack]) -> tuple[int, int]:
    """The peak bytes of one ZeRO-3 rank under QLoRA: while it loads, and in a step.

    The passes and the quantization are traced. DeepSpeed is stood in for: the rank keeps its share of each parameter
    and of its state, and is taken to hold the two largest units that are gathered, at all times.
    """
    model, ranks, compute = empty_model(config, plan), plan.world_size, TORCH[plan.precision.compute]
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    with LiveBytes() as loading, patch.dict(quantized.bnb.functional.name2qmap):
        kept = []
        for parameter in frozen:
            state = getattr(parameter, "quant_state", None)
            whole = torch.empty(state.shape if state else parameter.shape, dtype=compute, device=CARD)
            if state:
                whole, state = quantized.bnb.functional.quantize_4bit(whole, compress_statistics=True, quant_type="nf4")
            kept.append((whole.flatten()[: -(-whole.numel() // ranks)].clone(), state))
            del whole
    blocks = model.get_base_model().get_submodule(plan.facts.blocks)
    units = sorted(sum(each.nbytes for each in unit.parameters()) for unit in (*blocks, model.get_output_embeddings()))
    # The adapter, with its fp32 gradients, master weights and two moments.
    trained = sum(each.nbytes + 16 * each.numel() for each in model.parameters() if each.requires_grad)
    elsewhere = (sum(each.nbytes for each in frozen) + trained) * (1 - 1 / ranks)
    return loading.peak, int(trace_step(config, plan, packs).peak_bytes - elsewhere + sum(units[-2:]))


def empty_model(config: Config, plan: Plan) -> Any:
    """What loading would put on the card, without the values."""
    assert config.model.shape
    shape = structure.unquantized(structure.load_config(config.model.shape))
    with CARD, without_towers(shape):
        model = structure.build(shape, dtype=TORCH[plan.precision.compute])
    if plan.method in ("qlora", "lora8bit"):
        with patch.dict(quantized.bnb.functional.name2qmap):  # it would cache its code book, without values
            _quantize(model.get_submodule(plan.facts.blocks), plan)
    quantized.conform(model, plan.precision)
    cast_parameters(model, plan.precision)
    return make_trainable(model, config, plan.facts, plan.precision, [])


def _quantize(blocks: nn.Module, plan: Plan) -> None:
    bnb = quantized.bnb
    for path, module in list(blocks.named_modules()):
        if type(module) is nn.Linear and structure.linear_role(path) != "router":
            sizes = module.in_features, module.out_features, module.bias is not None
            if plan.method == "qlora":
                layer = bnb.nn.Linear4bit(*sizes, quant_type="nf4", device=CARD)
                data, state = bnb.functional.quantize_4bit(module.weight, compress_statistics=True, quant_type="nf4")
                layer.weight = bnb.nn.Params4bit(data, quant_state=state, quant_type="nf4", bnb_quantized=True)
            else:
                layer = bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False, device=CARD)
                data, scales, _ = bnb.functional.int8_vectorwise_quant(module.weight.half())
                layer.weight = bnb.nn.Int8Params(data, requires_grad=False, CB=data, SCB=scales)
            blocks.set_submodule(path, layer)
        for name, parameter in list(module.named_parameters(recurse=False)):
            if structure.is_expert_tensor(module, parameter):
                data, unpack = quantized.pack_experts(parameter.data, plan.precision)
                setattr(module, name, nn.Parameter(data, requires_grad=False))
                parametrize.register_parametrization(module, name, unpack, unsafe=True)


def _scales(model: nn.Module) -> list[Tensor]:
    return [tensor for module in model.modules() for tensor in quantized.side_tensors(module)]


class _CardBytes(LiveBytes):
    """Leaves out the host's tensors, and those that never leave a fused kernel."""

    def __init__(self, card: VirtualCard) -> None:
        super().__init__()
        self._card, card.on_result = card, self.add

    def add(self, tensors: Any) -> None:
        if not self._card.in_region:
            super().add(tensor for tensor in tensors if tensor.is_meta)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if "attn_backward" in func.name():  # inside, a flash kernel holds dq in fp32, and dk and dv for every head
            self.peak = max(self.peak, self.current + args[1].numel() * (4 + 2 * args[1].element_size()))
        return result
