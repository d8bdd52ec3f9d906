"""Hold the live model against the plan: is every weight loaded, in its dtype, and learning if it should be?"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from finetune.common.findings import Finding
from finetune.config.schema import Config
from finetune.model.build import path_in_block
from finetune.model.network import Network
from finetune.model.probe import embedding_norms
from finetune.model.weights.load import Keys, per_layer_embeddings, shape_of
from finetune.model.weights.quantized import TORCH, is_packed, is_quantized, parameter_dtype
from finetune.plan.precision import Precision
from finetune.plan.schema import Plan
from finetune.plan.targets import lora_targets

# Is every weight that matters loaded, trained before, or learning now?

_UNTRAINED = 1e-2
_NAMES_SHOWN = 5


def check_complete(missing: list[str]) -> Iterator[Finding]:
    if missing:
        what = f"The checkpoint lacks {len(missing)} of the model's weights, which would start at random."
        yield Finding(
            "missing_weights", what, listed(missing), "Download it again, or check that config.json is its own."
        )


def check_tokens(network: Network, used: dict[int, str], all_train: bool) -> Iterator[Finding]:
    """`used` holds the control tokens of the data, other than those in `model.new_tokens`."""
    norms = embedding_norms(network)
    floor = 0 if all_train else _UNTRAINED * norms.median().item()
    if untrained := [token for index, token in used.items() if index >= len(norms) or norms[index] < floor]:
        yield Finding(
            "untrained_tokens",
            "The data uses tokens whose embeddings were never trained, and this run would not train them.",
            f"{listed(untrained)}: absent, or under {_UNTRAINED:.0%} of the typical norm",
            f"Train them with 'model.new_tokens={','.join(untrained)}', or use the instruct model.",
        )


@contextmanager
def watching_gradients(network: Network) -> Iterator[dict[str, Tensor]]:
    """The largest gradient that reaches each trainable tensor, seen before any engine shards or frees it."""
    seen: dict[str, Tensor] = {}

    def note(name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            seen[name] = torch.linalg.vector_norm(gradient, math.inf)

    hooks = [parameter.register_hook(partial(note, name)) for name, parameter in network.trainable().items()]
    try:
        yield seen
    finally:
        for hook in hooks:
            hook.remove()


def check_gradients(network: Network, seen: dict[str, Tensor], loss: float, norm: float) -> Iterator[Finding]:
    if not (math.isfinite(loss) and math.isfinite(norm)):
        broken = [name for name, largest in seen.items() if not largest.isfinite()]
        evidence = f"loss {loss}, gradient norm {norm}" + (f"; first in {broken[0]}" if broken else "")
        fix = "Check the checkpoint for damage. Under fp16, the model may need precision=bf16 or fp32."
        yield Finding("gradients", "The loss or its gradient is not finite before any training.", evidence, fix)
    # An expert that no token chose has no gradient. Zero is healthy too: LoRA's A starts with it.
    absent = [name for name in network.trainable() if name not in seen and "expert" not in name]
    dead = [name for name, largest in seen.items() if ".lora_B." in name and "expert" not in name and largest == 0]
    if absent or (seen and not any(seen.values())) or (dead and len(dead) == sum(".lora_B." in name for name in seen)):
        fix = "Leave these layers out of lora.targets; under method=full, the model has weights that it never uses."
        yield Finding("gradients", "Some trainable weights get no gradient.", listed(absent or dead or list(seen)), fix)


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def check_earlier_adapter(keys: Keys) -> Iterator[Finding]:
    fix = "Merge it into its base with peft's merge_and_unload(), save that, and name its folder as model.name."
    if keys.missing:
        what = "The adapter lacks layers: its target_modules or exclude_modules leave out some blocks."
        yield Finding("adapter", what, listed(keys.missing), fix)
    if keys.unexpected:
        yield Finding(
            "adapter", "The adapter holds tensors that the model has no place for.", listed(keys.unexpected), fix
        )


# Compare the live model with the plan's dtypes and trainable weights, after the engine has wrapped it.

_FIX = "Something cast the model behind the plan's back. Install the tested versions: pip install -c constraints.txt ."


def audit_model(network: Network, precision: Precision, masters: Iterable[Tensor] = ()) -> Iterator[Finding]:
    compute = TORCH[precision.compute]
    packed = torch.int8 if precision.storage is None else TORCH[precision.storage]
    for name, parameter in network.model.named_parameters():
        if is_packed(name, parameter) or parameter.is_floating_point():
            expected = packed if is_packed(name, parameter) else parameter_dtype(name, precision)
            yield from _compare(name, expected, parameter.dtype)
    for name, buffer in network.model.named_buffers():
        # Other buffers are the architecture's own constants, in either of the plan's dtypes.
        if buffer.is_floating_point() and buffer.dtype != torch.float32:
            yield from _compare(name, torch.float32 if "inv_freq" in name else compute, buffer.dtype)
    layers: dict[str, Any] = {name: module for name, module in network.model.named_modules() if is_quantized(module)}
    for name, layer in layers.items():
        if state := getattr(layer.weight, "quant_state", None):
            yield from _compare(f"{name} (dequantized)", compute, state.dtype)
    if precision.method in ("qlora", "lora8bit") and not layers:
        yield Finding(
            "dtypes", "No layer of the model was quantized.", f"method={precision.method}", "Use method=lora."
        )
    for master in masters:
        yield from _compare("the optimizer's master weights", TORCH[precision.masters], master.dtype)


def audit_trainable(network: Network, config: Config, plan: Plan) -> Iterator[Finding]:
    """peft may adapt more or fewer layers than it is asked to, and says nothing."""
    fix = "Name the layers yourself with lora.targets, and report this model to us."
    targets, planned = lora_targets(config, plan.facts), Counter[str]()
    for target in (*targets.linears, *targets.experts):
        planned[target.name] += target.count
    adapted = Counter(
        (path_in_block(name.replace(".base_layer", ""), plan.facts) or name)
        + (f".{layer.parameter_name}" if hasattr(layer, "parameter_name") else "")
        for name, layer in network.base.named_modules()
        if "default" in getattr(layer, "lora_A", ())
    )
    if differing := [name for name in adapted | planned if adapted[name] != planned[name]]:
        evidence = listed([f"{name} in {adapted[name]} blocks, not {planned[name]}" for name in differing])
        yield Finding("trainable", "The adapter is not on the layers that were planned.", evidence, fix)
    values = sum(shape_of(parameter).numel() for parameter in network.trainable().values())
    expected = plan.trainable_parameters + (_added_for_tokens(network) if config.method == "full" else 0)
    if values != expected:
        what = "The number of trainable values is not the plan's."
        yield Finding("trainable", what, f"{values:,}, not {expected:,}", fix)


def _added_for_tokens(network: Network) -> int:
    embedding = network.base.get_input_embeddings()
    tables = nn.ModuleList([embedding, network.head, *per_layer_embeddings(network.base)]).parameters()
    rows = shape_of(embedding.weight)[0] - network.facts.vocabulary
    return rows * sum(shape_of(table)[1:].numel() for table in tables)


@contextmanager
def auditing_activations(
    network: Network, precision: Precision, report: Callable[[Iterable[Finding]], None]
) -> Iterator[None]:
    """Reports a block's input before the block can fail on it with a less helpful error."""
    # Some architectures, Mamba among them, carry their residual stream in fp32 on purpose.
    widened = precision.fp32_modules or getattr(network.base.config, "residual_in_fp32", False)

    def check(name: str, _block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        found = (args[0] if args else kwargs["hidden_states"]).dtype
        if not (widened and found == torch.float32):
            report(_compare(f"the input of {name}", TORCH[precision.compute], found))

    hooks = [
        block.register_forward_pre_hook(partial(check, f"{network.facts.blocks}.{index}"), with_kwargs=True)
        for index, block in enumerate(network.blocks)
    ]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def _compare(name: str, expected: torch.dtype, found: torch.dtype) -> Iterator[Finding]:
    if found != expected:
        yield Finding("dtypes", f"{name} has the wrong dtype.", f"expected {expected}, found {found}", _FIX)
