"""Build the architecture on the meta device, and read the planner's facts off it."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from finetune.errors import UsageError
from finetune.model.families import structure
from finetune.model.families.packable import why_unpackable
from finetune.model.kernels import registry
from finetune.model.kernels.norms import is_plain_rms_norm
from finetune.plan.facts import Facts, Linear
from finetune.plan.schema import FUSED_KERNELS


def read_facts(source: Path | dict[str, Any], trust_remote_code: bool = False) -> Facts:
    structure.silence_libraries()
    config = structure.load_config(source, trust_remote_code)
    bits = _quantized_bits(getattr(config, "quantization_config", None))
    with torch.device("meta"):
        model = structure.build(config, trust_remote_code)
    text, path = config.get_text_config(), structure.find_blocks(model)
    blocks = model.get_submodule(path)
    block = max(blocks, key=structure.count_parameters)
    vocabulary, embedding_width = model.get_input_embeddings().weight.shape
    hidden = _first(text, "hidden_size") or embedding_width
    heads = _first(text, "num_attention_heads") or 1
    head_dim = _first(text, "head_dim") or hidden // heads
    kv_heads = _first(text, "num_key_value_heads") or heads
    linears = _linears(blocks)
    experts = [p for m in blocks.modules() for p in m.parameters(recurse=False) if structure.is_expert_tensor(m, p)]
    expert_count = _first(text, "num_local_experts", "num_experts", "n_routed_experts") or 0
    width, gated = _mlp(linears, experts, hidden)
    norms = {name: module for name, module in block.named_modules() if "Norm" in type(module).__name__}
    per_head = {"q": heads * head_dim, "k": kv_heads * head_dim}
    embeddings = [module for module in model.get_decoder().modules() if isinstance(module, nn.Embedding)]
    window = _first(text, "sliding_window")
    kinds = set(getattr(text, "layer_types", None) or ["sliding_attention" if window else "full_attention"])
    softcapped = _first(text, "attn_logit_softcapping")
    head, sites = model.get_output_embeddings(), registry.find_sites(model, blocks)
    return Facts(
        model_type=config.model_type,
        parameters=structure.count_parameters(model),
        layers=len(blocks),
        hidden=hidden,
        vocabulary=vocabulary,
        context=_first(text, "max_position_embeddings", "max_seq_len"),
        learned_positions=len(embeddings) > 1,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        window=window if kinds == {"sliding_attention"} else None,
        tied=head is not None and head.weight is model.get_input_embeddings().weight,
        blocks=path,
        block_parameters=structure.count_parameters(block),
        largest_tensor=max(parameter.numel() for parameter in model.parameters()),
        linears=linears,
        fused_experts=sum(parameter.numel() for parameter in experts),
        experts=expert_count,
        experts_per_token=(_first(text, "num_experts_per_tok") or 1) if expert_count else 0,
        mlp_width=width,
        gated=gated,
        has_mlp_module=all(hasattr(each, "mlp") for each in blocks),
        activation_tensors=_activation_tensors(text),
        norm_widths=tuple(per_head.get(name.rpartition(".")[2][0], hidden) for name in norms),
        lean_norms=all(type(norm) is nn.LayerNorm or is_plain_rms_norm(norm) for norm in norms.values()),
        unpackable=why_unpackable(model, path, kinds),
        own_attention="sdpa" if model._supports_sdpa and not softcapped else "eager",
        fp32_under_fp16=tuple(sorted(model._keep_in_fp32_modules or ())),
        fp32_always=tuple(sorted(model._keep_in_fp32_modules_strict or ())),
        quantized_bits=bits,
        fusable=tuple(name for name in FUSED_KERNELS if len(sites.get(name, ())) >= len(blocks)),
    )


def _first(config: Any, *names: str) -> Any:
    values = (getattr(config, name, None) for name in names)
    return next((max(value) if isinstance(value, list) else value for value in values if value), None)


def _quantized_bits(quantization: dict[str, Any] | None) -> int | None:
    if not quantization:
        return None
    if quantization.get("load_in_4bit") or quantization.get("load_in_8bit"):
        return 4 if quantization.get("load_in_4bit") else 8
    what = f"This checkpoint is quantized with {quantization.get('quant_method')}, which cannot be trained here."
    raise UsageError(what, "Name the unquantized model, or one quantized with bitsandbytes.")


def _linears(blocks: nn.ModuleList) -> tuple[Linear, ...]:
    shapes = ((name, structure.linear_shape(module)) for block in blocks for name, module in block.named_modules())
    found = Counter((name, shape) for name, shape in shapes if shape)
    return tuple(
        Linear(name=name, inputs=inputs, outputs=outputs, count=count, role=structure.linear_role(name))
        for (name, (inputs, outputs)), count in found.items()
    )


def _mlp(linears: tuple[Linear, ...], experts: list[nn.Parameter], hidden: int) -> tuple[int, bool]:
    """Its width is what the last projection narrows from; it is gated if twice that is projected up."""
    if experts:
        return min(tensor[0].numel() for tensor in experts) // hidden, True
    width = max((linear.inputs for linear in linears), default=hidden)
    widened = sum(linear.outputs for linear in linears if linear.outputs in (width, 2 * width))
    return width, widened >= 2 * width


def _activation_tensors(config: Any) -> int:
    """Counted by running it: a GELU written out in Python keeps several."""
    name = _first(config, "hidden_activation", "hidden_act", "activation_function")
    if name not in transformers.activations.ACT2FN:
        return 1
    saved: list[torch.Tensor] = []
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: torch.empty(0)):
        output = transformers.activations.ACT2FN[name](torch.ones(8, requires_grad=True))
    return len({tensor.data_ptr() for tensor in saved if tensor.numel() == 8} - {output.data_ptr()})
