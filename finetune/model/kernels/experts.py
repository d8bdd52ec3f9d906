"""Routed experts with LoRA: each expert's factors multiply only the tokens that chose it.

peft adds the whole update to the experts' weights in every pass, which takes their gradient too, and as much memory
again. On quantized experts it cannot run at all.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize
from transformers.integrations.moe import _grouped_mm

# A grouped product wants rows of a multiple of 16 bytes.
_ALIGNMENT = 8


def sites(blocks: nn.Module) -> list[nn.Module]:
    """peft wraps an experts module once for each adapted tensor. These are the outermost wrappers."""
    wrappers = ((name, module) for name, module in blocks.named_modules() if hasattr(module, "parameter_name"))
    return [module for name, module in wrappers if not name.endswith(".base_layer")]


def forward(wrapper: Any, hidden: Tensor, *routing: Tensor, **named_routing: Tensor) -> Tensor:
    experts, adapters = wrapper.get_base_layer(), adapters_of(wrapper)
    # The first is the mark of transformers' common interface for experts.
    if not hasattr(experts, "has_gate") or experts.has_post_expert_norm or named_routing or wrapper.disable_adapters:
        return plain(wrapper, hidden, *routing, **named_routing)
    chosen, weights = routing  # each [tokens, experts per token]
    expert_of_row, order = chosen.flatten().sort()
    ends = torch.searchsorted(expert_of_row, torch.arange(experts.num_experts, device=hidden.device), right=True).int()

    def project(name: str, x: Tensor) -> Tensor:
        weight = getattr(experts, name)
        output: Tensor = _grouped_mm(x, weight if experts.is_transposed else weight.mT, ends)
        if name in adapters:
            lora_A, lora_B = factors(adapters[name])
            low_rank = _grouped_mm(x, lora_A.mT, ends) * adapters[name].scaling["default"]
            output = output + _grouped_mm(low_rank, lora_B, ends)
        return output + getattr(experts, f"{name}_bias")[expert_of_row] if experts.has_bias else output

    rows = hidden[order // chosen.shape[1]]
    if experts.has_gate:
        activated = experts._apply_gate(project("gate_up_proj", rows))
    else:
        activated = experts.act_fn(project("up_proj", rows))
    by_token = project("down_proj", activated)[order.argsort()].view(*chosen.shape, -1)
    return (by_token * weights[..., None]).sum(1).to(hidden.dtype)


def plain(wrapper: Any, *args: Any, **kwargs: Any) -> Tensor:
    """peft's own forward; for quantized experts, its arithmetic on a dense copy."""
    experts = wrapper.get_base_layer()
    if not parametrize.is_parametrized(experts) or wrapper.disable_adapters:
        return type(wrapper).forward(wrapper, *args, **kwargs)  # type: ignore[no-any-return]
    dense: Any = object.__new__(parametrize.type_before_parametrizations(experts))
    vars(dense).update(vars(experts), **{name: getattr(experts, name) for name in experts.parametrizations})
    for name, adapter in adapters_of(wrapper).items():
        left, right, scale = adapter.get_delta_factors("default")
        vars(dense)[name] = torch.baddbmm(getattr(dense, name), left, right, alpha=scale)
    return type(dense).forward(dense, *args, **kwargs)  # type: ignore[no-any-return]


def adapters_of(wrapper: Any) -> dict[str, Any]:
    """By the name of the tensor that each adapts."""
    return {module.parameter_name: module for module in wrapper.modules() if hasattr(module, "parameter_name")}


def unpadded_factors(adapter: Any) -> tuple[Tensor, Tensor]:
    """[experts, rank, inputs] and [experts, rank, outputs], as views of peft's layout."""
    lora_A = adapter.lora_A["default"].weight.unflatten(0, (adapter.num_experts, -1))
    lora_B = adapter.lora_B["default"].weight.unflatten(1, (-1, adapter.num_experts)).permute(2, 1, 0)
    return lora_A, lora_B


def factors(adapter: Any) -> tuple[Tensor, Tensor]:
    """The same for a grouped product, with the rank padded by zeros."""
    lora_A, lora_B = unpadded_factors(adapter)
    padding = (0, 0, 0, -lora_A.shape[1] % _ALIGNMENT)
    return functional.pad(lora_A, padding).contiguous(), functional.pad(lora_B, padding).contiguous()
