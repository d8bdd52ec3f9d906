"""A checkpoint's weights with a model to save them through, on the host and with no engine."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import GenerationConfig

from finetune.config.schema import Config
from finetune.data.tokens.tokenizer import Vocabulary
from finetune.model.build import make_trainable
from finetune.model.families import structure
from finetune.model.families.structure import without_towers
from finetune.model.read_facts import read_facts
from finetune.model.weights.format1 import as_trained, stored_name
from finetune.model.weights.load import add_tokens, load_base
from finetune.model.weights.rounding import rounded
from finetune.model.weights.shards import tensor_names
from finetune.plan.precision import Precision
from finetune.plan.targets import adapter_shape


@torch.no_grad()
def restored(
    checkpoint: Path, config: Config, precision: Precision, base: Path, vocabulary: Vocabulary
) -> tuple[Any, dict[str, Tensor]]:
    """The model, and its state to save. For an adapter, none of the base's weights is read."""
    trusted, homes = (
        config.model.trust_remote_code,
        {name: path for path in checkpoint.glob("weights-*") for name in tensor_names(path)},
    )
    facts = read_facts(base, trusted)
    if config.method == "full":
        model, _ = load_base(base, facts, precision, torch.device("cpu"), trusted)
    else:
        model = _hollow(base, trusted)
    add_tokens(model, vocabulary)
    shape = as_trained(
        adapter_shape(config, facts), [each.name for each in facts.expert_tensors], list(homes), config.lora.r
    )
    model = make_trainable(model, config, facts, precision, list(vocabulary.trained_ids), shape)
    state = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            key = stored_name(name, homes)
            master = safe_open(homes[key], "pt").get_tensor(key)
            state[name] = parameter.copy_(rounded(master, parameter.dtype, name)) if config.method == "full" else master
    return model, model.state_dict() if config.method == "full" else state


def _hollow(base: Path, trusted: bool) -> Any:
    """Without values. Only the tables have room for any, since peft copies trained tokens out of them."""
    config = structure.load_config(base, trusted)
    with without_towers(config):
        model = structure.outline(config, trusted)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight = torch.nn.Parameter(torch.zeros_like(table.weight, device="cpu"))
    model.tie_weights()
    if (base / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(base)
    return model
