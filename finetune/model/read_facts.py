"""Build the architecture on the meta device, and read the planner's facts off it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from finetune.common.errors import FinetuneError, UsageError
from finetune.data.tokens.vision import FAMILIES
from finetune.model.families import layers, structure
from finetune.model.families.layers import first, why_unpackable
from finetune.model.families.stand_ins import functions_called
from finetune.model.families.structure import without_towers
from finetune.model.kernels import registry
from finetune.model.kernels.norms import is_plain_rms_norm
from finetune.model.weights.dense import stored_format
from finetune.plan.facts import AttentionLayers, Facts, Linear, TowerFacts
from finetune.plan.schema import FUSED_KERNELS

_NO_ATTENTION = AttentionLayers(count=0, heads=1, kv_heads=1, head_dim=8, window=None)


def read_facts(source: Path | dict[str, Any], trust_remote_code: bool = False) -> Facts:
    structure.silence_libraries()
    config = structure.load_config(source, trust_remote_code)
    try:
        return _facts(config, trust_remote_code)
    except FinetuneError:
        raise
    except Exception as error:  # someone else's architecture, which may lack anything that we look for
        what = f"The structure of this model ({config.model_type}) is not one that finetune can train."
        fix = "Choose one of the families in docs/models.md, or another decoder-only language model."
        raise UsageError(what, fix, f"{type(error).__name__}: {error}".splitlines()[0][:300]) from None


def _facts(config: Any, trust_remote_code: bool) -> Facts:
    stored = stored_format(config)
    with without_towers(config):
        model = structure.outline(config, trust_remote_code)
    whole = structure.outline(config, trust_remote_code) if structure.is_wrapper(config) else model
    text, path = model.config.get_text_config(), structure.find_blocks(model)
    blocks, parameters = model.get_submodule(path), structure.count_parameters(model)
    vocabulary, embedding_width = model.get_input_embeddings().weight.shape
    hidden = first(text, "hidden_size") or embedding_width
    attention = layers.attention_of(text, blocks, hidden)
    narrowest = min(filter(None, attention), key=lambda each: each.head_dim, default=_NO_ATTENTION)
    linears, experts = _linears(blocks), _expert_tensors(blocks)
    expert_count = first(text, "num_local_experts", "num_experts", "n_routed_experts") or 0
    width, gated, shared_width = _mlp(linears, experts, hidden)
    tables = [module for module in model.get_decoder().modules() if isinstance(module, nn.Embedding)]
    softcap, per_layer_inputs = first(text, "attn_logit_softcapping"), first(text, "hidden_size_per_layer_input") or 0
    head, sites = model.get_output_embeddings(), registry.find_sites(model, blocks)
    return Facts(
        model_type=config.model_type,
        parameters=parameters,
        tower_parameters=structure.count_parameters(whole) - parameters,
        projector_parameters=parameters - structure.count_parameters(nn.ModuleList(structure.language_parts(model))),
        layers=len(blocks),
        hidden=hidden,
        vocabulary=vocabulary,
        embedding_width=embedding_width,
        context=first(text, "max_position_embeddings", "max_seq_len"),
        learned_positions=len(tables) > 1 + bool(per_layer_inputs),
        heads=narrowest.heads,
        kv_heads=narrowest.kv_heads,
        head_dim=narrowest.head_dim,
        attention=layers.grouped(attention),
        mixers=layers.mixers_of(blocks),
        sinks=any("sink" in name for name, _ in blocks.named_parameters()),
        softcap=bool(softcap),
        caps_logits=bool(first(text, "final_logit_softcapping")),
        rope_threshold=layers.rope_threshold(text),
        per_layer_inputs=per_layer_inputs,
        tied=head is not None and head.weight is model.get_input_embeddings().weight,
        blocks=path,
        block_parameters=max(map(structure.count_parameters, blocks)),
        largest_tensor=max(parameter.numel() for parameter in model.parameters()),
        linears=linears,
        expert_tensors=experts,
        fused_experts=expert_count * sum(tensor.size for tensor in experts),
        experts=expert_count,
        experts_per_token=(first(text, "num_experts_per_tok", "top_k_experts") or 1) if expert_count else 0,
        mlp_width=width,
        shared_mlp_width=shared_width,
        has_router_loss=bool(first(text, "router_aux_loss_coef", "aux_loss_coef"))
        or any("load_balancing" in name for name in functions_called(type(model))),
        gated=gated,
        has_mlp_module=all(hasattr(each, "mlp") for each in blocks),
        activation_tensors=_activation_tensors(text, blocks),
        norm_widths=_norm_widths(blocks, attention, hidden),
        lean_norms=all(map(_is_lean, _norms(max(blocks, key=structure.count_parameters)).values())),
        unpackable=why_unpackable(model, path),
        own_attention="sdpa" if model._supports_sdpa and not softcap else "eager",
        fp32_under_fp16=tuple(sorted(model._keep_in_fp32_modules or ())),
        fp32_always=tuple(sorted(model._keep_in_fp32_modules_strict or ())),
        quantized_bits=stored if isinstance(stored, int) else None,
        stored_as=stored if isinstance(stored, str) else None,
        fusable=_fusable(sites, len(blocks), experts),
        tower=_tower(config, whole),
    )


def _tower(config: Any, whole: Any) -> TowerFacts | None:
    tower = getattr(config, "vision_config", None)
    family = FAMILIES.get(config.model_type)
    if not (family and tower):
        return None
    with structure.only_vision(config), torch.device("meta"):
        parameters = structure.count_parameters(type(whole.model)(config))
    square = None
    if family in ("gemma3", "idefics3"):
        square = (tower.image_size // tower.patch_size) ** 2
    merged = first(tower, "spatial_merge_size", "pooling_kernel_size") or first(config, "scale_factor")
    merged = merged or math.isqrt((square or 0) // config.mm_tokens_per_image)
    return TowerFacts(
        parameters=parameters,
        layers=first(tower, "depth", "num_hidden_layers"),
        hidden=tower.hidden_size,
        mlp_width=tower.intermediate_size,
        patches_per_token=merged**2,
        token_side=merged * tower.patch_size,
        most_attended=square,
        levels=1 + len(getattr(tower, "deepstack_visual_indexes", None) or ()),
    )


def _fusable(sites: dict[str, list[nn.Module]], blocks: int, experts: tuple[Linear, ...]) -> tuple[str, ...]:
    """A mixture may have blocks without experts."""
    with_experts = max((tensor.count for tensor in experts), default=blocks)
    needed = dict.fromkeys(FUSED_KERNELS, blocks) | {"fused_experts": with_experts, "grouped_product": with_experts}
    return tuple(name for name, least in needed.items() if len(sites.get(name, ())) >= least)


def _linears(blocks: nn.ModuleList) -> tuple[Linear, ...]:
    shapes = ((name, structure.linear_shape(module)) for block in blocks for name, module in block.named_modules())
    found = Counter((name, shape) for name, shape in shapes if shape)
    return tuple(
        Linear(name=name, inputs=inputs, outputs=outputs, count=count, role=structure.linear_role(name))
        for (name, (inputs, outputs)), count in found.items()
    )


def _expert_tensors(blocks: nn.ModuleList) -> tuple[Linear, ...]:
    found = Counter(
        (f"{path}.{name}", structure.expert_shape(module, parameter.shape))
        for block in blocks
        for path, module in block.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if structure.is_expert_tensor(module, parameter)
    )
    return tuple(
        Linear(name=name, inputs=inputs, outputs=outputs, count=count, role="expert")
        for (name, (inputs, outputs)), count in found.items()
    )


def _mlp(linears: tuple[Linear, ...], experts: tuple[Linear, ...], hidden: int) -> tuple[int, bool, int]:
    """Its width, whether it is gated, and the width of a shared MLP beside experts.

    The width is what the last projection narrows from, and it is gated if twice that is projected up.
    """
    if experts:
        sizes = {tensor.inputs * tensor.outputs for tensor in experts}
        shared = [each.inputs for each in linears if "shared" in each.name and each.outputs == hidden]
        return min(sizes) // hidden, True, max(shared, default=0)
    width = max((linear.inputs for linear in linears), default=hidden)
    widened = sum(linear.outputs for linear in linears if linear.outputs in (width, 2 * width))
    return width, widened >= 2 * width, 0


def _norms(block: nn.Module) -> dict[str, nn.Module]:
    """Without a mixer's own, which is counted with it."""
    in_mixers = {module for mixer in layers.mixers_in(block) for module in mixer.modules()}
    modules = block.named_modules()
    return {name: module for name, module in modules if "Norm" in type(module).__name__ and module not in in_mixers}


def _is_lean(norm: nn.Module) -> bool:
    return type(norm) is nn.LayerNorm or is_plain_rms_norm(norm) or not list(norm.parameters())


def _norm_widths(blocks: nn.ModuleList, attention: list[AttentionLayers | None], hidden: int) -> tuple[int, ...]:
    totals: Counter[str] = Counter()
    for block, shape in zip(blocks, attention, strict=True):
        heads = {"q": shape.heads, "k": shape.kv_heads, "v": shape.kv_heads} if shape else {}
        for name in _norms(block):
            initial = name.rpartition(".")[2][:1]
            totals[name] += heads[initial] * shape.head_dim if shape and initial in heads else hidden
    return tuple(total // len(blocks) for total in totals.values())


def _activation_tensors(config: Any, blocks: nn.ModuleList) -> int:
    """Counted by running it: a GELU written out in Python keeps several, and so do gpt-oss's clamps."""
    name = first(config, "hidden_activation", "hidden_act", "activation_function")
    own_gate: Any = next((each._apply_gate for each in blocks.modules() if getattr(each, "has_gate", False)), None)
    if own_gate:
        return max(_kept_values(own_gate, 16) // 8 - 2, 0)  # gate and up are counted apart
    return _kept_values(transformers.activations.ACT2FN[name], 8) // 8 if name in transformers.activations.ACT2FN else 1


def _kept_values(function: Callable[[torch.Tensor], torch.Tensor], width: int) -> int:
    saved: list[torch.Tensor] = []
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: torch.empty(0)):
        output = function(torch.ones(1, width, requires_grad=True))
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() // 4 for each in saved if each.ndim}
    return sum(storages.values()) - storages.get(output.data_ptr(), 0)
