"""A checkpoint to a model on one device, in the plan's dtypes."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModel, GenerationConfig
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from finetune.common.errors import GuardError
from finetune.config.schema import Dtype
from finetune.data.tokens.tokenizer import Vocabulary
from finetune.model.families import structure
from finetune.model.families.structure import without_towers
from finetune.model.weights import quantized
from finetune.model.weights.dense import DenseCheckpoint, stored_format
from finetune.model.weights.quantized import TORCH, parameter_dtype
from finetune.plan.facts import Facts
from finetune.plan.precision import Precision


class Keys(NamedTuple):
    """What did not line up when weights were loaded."""

    missing: list[str]
    unexpected: list[str]


def load_base(
    folder: Path,
    facts: Facts,
    precision: Precision,
    device: torch.device,
    trust_remote_code: bool = False,
    towers: bool = False,
    placing: AbstractContextManager[object] | None = None,
    device_map: Mapping[str, torch.device] | None = None,
) -> tuple[Any, Keys]:
    """The model in the checkpoint's own class. Without `towers`, it reads only text.

    The tensors arrive inside `placing`. `device_map` puts some modules on other devices than `device`.
    """
    config = structure.load_config(folder, trust_remote_code)
    quantize, stored = precision.method in ("qlora", "lora8bit"), stored_format(config)
    options: dict[str, Any] = {
        "dtype": TORCH[precision.compute],
        "attn_implementation": structure.for_text(config, facts.own_attention),
        "trust_remote_code": trust_remote_code,
        "output_loading_info": True,
        "use_kernels": False,  # on a GPU, the default downloads code from the Hub and picks it for inference
    }
    with ExitStack() as stack:
        stack.enter_context(nullcontext() if towers else without_towers(config))
        stack.enter_context(quantized.quantizing_experts(precision) if quantize else nullcontext())
        stack.enter_context(placing or nullcontext())
        if quantize and stored not in (4, 8):
            options["quantization_config"] = quantized.quantization_config(
                precision, _left_dense(config, trust_remote_code)
            )
        if not is_deepspeed_zero3_enabled():  # under it, each weight goes straight into its shards
            options["device_map"] = dict(device_map or {"": device})
        load = _dequantizing if stored in ("fp8", "mxfp4") else structure.auto_class(config).from_pretrained
        model, report = load(folder, config=config, **options)
    # Saving undoes these. Under ZeRO-3 transformers also lists those that it never applied, which would garble names.
    model._weight_conversions = [rule for rule in getattr(model, "_weight_conversions", None) or () if rule.was_used()]
    quantized.conform(model, precision)
    cast_parameters(model, precision)
    return model, Keys(sorted(report["missing_keys"]), sorted(report["unexpected_keys"]))


def load_tower(folder: Path, compute: Dtype, device: torch.device) -> Any:
    """A vision model without its language model. Call it before ZeRO-3 is set up, which would shard it."""
    config = structure.load_config(folder)
    options: dict[str, Any] = {"dtype": TORCH[compute], "device_map": {"": device}, "use_kernels": False}
    source: Path | None = folder
    if stored_format(config) in ("fp8", "mxfp4"):
        options["state_dict"] = DenseCheckpoint(folder, config).lazily()
        source, config = None, structure.unquantized(config)
    with structure.only_vision(config):
        own_class = AutoModel._model_mapping[type(config)]
        model, report = own_class.from_pretrained(source, config=config, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise GuardError("The checkpoint lacks weights of its vision tower.", "Name a whole model.", missing[0])
    return model.eval().requires_grad_(False)


def _dequantizing(folder: Path, config: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    """transformers can dequantize these formats itself, but not into NF4 or into ZeRO-3's shards."""
    tensors, config = DenseCheckpoint(folder, config).lazily(), structure.unquantized(config)
    own_class = structure.auto_class(config)._model_mapping[type(config)]
    has_own = (folder / "generation_config.json").exists()
    generation = GenerationConfig.from_pretrained(folder) if has_own else GenerationConfig.from_model_config(config)
    return own_class.from_pretrained(None, config=config, state_dict=tensors, generation_config=generation, **options)  # type: ignore[no-any-return]


def cast_parameters(model: nn.Module, precision: Precision) -> None:
    """Parameters only: `model.to(dtype)` would round the rotary frequencies too."""
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and not quantized.is_packed(name, parameter):
            parameter.data = parameter.data.to(parameter_dtype(name, precision))


@torch.no_grad()
def add_tokens(model: Any, vocabulary: Vocabulary) -> None:
    """Each new token starts as the mean of the others, which leaves the model's predictions almost as they were."""
    rows = shape_of(model.get_input_embeddings().weight)[0]
    known, unseen = min(vocabulary.size - len(vocabulary.new_ids), rows), list(vocabulary.new_ids)
    if max(vocabulary.trained_ids, default=0) >= rows:
        model.resize_token_embeddings(vocabulary.size, mean_resizing=False)
        unseen = list(range(known, vocabulary.size))
        for layer in per_layer_embeddings(model):  # no adapter holds these, so only rows that stock peft adds change
            _start_as_mean(layer, list(range(rows, vocabulary.size)), known)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if unseen else ():
        _start_as_mean(layer, unseen, known)


def per_layer_embeddings(model: Any) -> list[nn.Module]:
    """Gemma's second table of tokens, which grows with the first."""
    return [module for name, module in model.named_modules() if name.endswith(".embed_tokens_per_layer")]


def _start_as_mean(layer: nn.Module, rows: list[int], known: int) -> None:
    for table in layer.parameters():
        with gathered(table, modify=True):
            table[rows] = table[:known].mean(0, dtype=torch.float32).to(table.dtype)


def shape_of(parameter: Tensor) -> torch.Size:
    """The whole shape, also when ZeRO-3 has sharded it."""
    return getattr(parameter, "ds_shape", parameter.shape)


def gathered(parameter: Tensor, modify: bool = False) -> AbstractContextManager[Any]:
    """Under ZeRO-3 this is a collective, and rank 0's changes are the ones kept."""
    if not hasattr(parameter, "ds_id"):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(parameter, modifier_rank=0 if modify else None)  # type: ignore[no-any-return]


def quantized_on_loading(config: Any, trust_remote_code: bool) -> set[str]:
    """The parameters that `load_base` quantizes, by transformers' own rule."""
    outline = structure.outline(config, trust_remote_code)
    skipped = [*_left_dense(config, trust_remote_code), *(outline._keep_in_fp32_modules or ())]
    found = set()
    for name, module in outline.named_modules():
        if (type(module) is nn.Linear or isinstance(module, Conv1D)) and should_convert_module(name, skipped):
            found.add(f"{name}.weight")
        own = module.named_parameters(recurse=False)
        found |= {f"{name}.{key}" for key, parameter in own if structure.is_expert_tensor(module, parameter)}
    return found


def _left_dense(config: Any, trust_remote_code: bool) -> list[str]:
    """The head, routers, anything else outside the blocks, and a weight that Mamba multiplies by directly."""
    outline = structure.outline(config, trust_remote_code)
    blocks = structure.find_blocks(outline)
    linears = [name for name, module in outline.named_modules() if structure.linear_shape(module)]
    direct = (".dt_proj",) if config.model_type in ("mamba", "jamba") else ()
    return [
        name
        for name in linears
        if not name.startswith(blocks) or structure.linear_role(name) == "router" or name.endswith(direct)
    ]
