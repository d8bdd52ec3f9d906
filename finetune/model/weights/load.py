"""A checkpoint to a model on one device, in the plan's dtypes."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.integrations import is_deepspeed_zero3_enabled

from finetune.data.tokens.tokenizer import Vocabulary
from finetune.model.families import structure
from finetune.model.weights import quantized
from finetune.model.weights.dtypes import TORCH, parameter_dtype
from finetune.plan.facts import Facts
from finetune.plan.precision import Precision


def load_base(
    folder: Path, facts: Facts, precision: Precision, device: torch.device, trust_remote_code: bool = False
) -> tuple[Any, list[str]]:
    """The model, and the names of any weights that the checkpoint lacks."""
    config = structure.load_config(folder, trust_remote_code)
    quantize = precision.method in ("qlora", "lora8bit")
    options: dict[str, Any] = {}
    if quantize and not facts.quantized_bits:
        options["quantization_config"] = quantized.quantization_config(
            precision, _left_dense(config, facts, trust_remote_code)
        )
    if not is_deepspeed_zero3_enabled():  # under it, each weight goes straight into its shards
        options["device_map"] = {"": device}
    with quantized.quantizing_experts(precision) if quantize else nullcontext():
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            dtype=TORCH[precision.compute],
            attn_implementation=facts.own_attention,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            use_kernels=False,  # on a GPU, the default downloads code from the Hub and picks it for inference
            **options,
        )
    quantized.conform(model, precision)
    cast_parameters(model, precision)
    return model, sorted(report["missing_keys"])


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
    if unseen:
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            for table in layer.parameters():
                with gathered(table, modify=True):
                    table[unseen] = table[:known].mean(0, dtype=torch.float32).to(table.dtype)


def shape_of(parameter: Tensor) -> torch.Size:
    """The whole shape, also when ZeRO-3 has sharded it."""
    return getattr(parameter, "ds_shape", parameter.shape)


def gathered(parameter: Tensor, modify: bool = False) -> AbstractContextManager[Any]:
    """Under ZeRO-3 this is a collective, and rank 0's changes are the ones kept."""
    if not hasattr(parameter, "ds_id"):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(parameter, modifier_rank=0 if modify else None)  # type: ignore[no-any-return]


def _left_dense(config: Any, facts: Facts, trust_remote_code: bool) -> list[str]:
    """The head, routers, anything else outside the blocks, and a weight that Mamba multiplies by directly."""
    with torch.device("meta"):
        outline = structure.build(type(config).from_dict(config.to_dict()), trust_remote_code)
    linears = [name for name, module in outline.named_modules() if structure.linear_shape(module)]
    direct = (".dt_proj",) if facts.model_type in ("mamba", "jamba") else ()
    return [
        name
        for name in linears
        if not name.startswith(facts.blocks) or structure.linear_role(name) == "router" or name.endswith(direct)
    ]
