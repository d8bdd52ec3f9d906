"""Decide what trains: a peft adapter, or every weight of the language model."""

from __future__ import annotations

import hashlib
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from finetune.config.schema import Config
from finetune.model.families import structure
from finetune.model.weights.load import cast_parameters, gathered, shape_of
from finetune.plan.facts import Facts, lora_targets
from finetune.plan.precision import Precision
from finetune.upstream import peft_reading_gathered_tokens


def make_trainable(model: Any, config: Config, facts: Facts, precision: Precision, trained_ids: list[int]) -> Any:
    if config.method == "full":
        model.requires_grad_(False)
        for part in (model.get_decoder(), model.get_output_embeddings()):
            part.requires_grad_(True)
        return model
    from peft import LoraConfig, get_peft_model

    names = {module: name for name, module in model.named_modules()}
    tables = [model.get_input_embeddings(), *([] if facts.tied else [model.get_output_embeddings()])]
    adapter = LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora.r,
        lora_alpha=int(config.lora.alpha) if config.lora.alpha % 1 == 0 else config.lora.alpha,
        lora_dropout=config.lora.dropout,
        use_rslora=config.lora.rslora,
        use_dora=config.lora.dora,
        target_modules=_target_modules(model, config, facts),
        trainable_token_indices={names[table]: trained_ids for table in tables} if trained_ids else None,
    )
    with ExitStack() as stack, peft_reading_gathered_tokens():
        for table in tables if trained_ids else []:
            stack.enter_context(gathered(table.weight))
        adapted = get_peft_model(model, adapter, autocast_adapter_dtype=False)
    cast_parameters(adapted, precision)
    _seed_adapter(adapted, config.train.seed)
    return adapted


@torch.no_grad()
def start_from(model: Any, adapter: Path) -> list[str]:
    """Copy an earlier adapter's values in, and return the names that it lacks."""
    saved, missing = load_file(adapter / "adapter_model.safetensors"), []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and saved_name(name) not in saved:
            missing.append(saved_name(name))
        elif parameter.requires_grad:
            with gathered(parameter, modify=True):
                parameter.copy_(saved[saved_name(name)])
    return missing


def saved_name(name: str) -> str:
    """A parameter's key in `adapter_model.safetensors`."""
    return name.replace(".default", "").replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


def _target_modules(model: Any, config: Config, facts: Facts) -> list[str] | str:
    """Short names, which every server reads, unless they would match other modules too."""
    paths = sorted({target.name for target in lora_targets(config, facts)})
    exact = rf"{re.escape(facts.blocks)}\.\d+\.({'|'.join(map(re.escape, paths))})"
    short = sorted({path.rpartition(".")[2] for path in paths})
    matched = [(name, module) for name, module in model.named_modules() if name.rpartition(".")[2] in short]
    return short if all(re.fullmatch(exact, name) and structure.linear_shape(m) for name, m in matched) else exact


@torch.no_grad()
def _seed_adapter(model: Any, seed: int) -> None:
    """peft's distribution, drawn per name on the CPU, so that no device, rank count or strategy changes the start."""
    for name, parameter in model.named_parameters():
        if ".lora_A." in name:
            shape = shape_of(parameter)
            own_seed = int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:7])
            uniform = torch.rand(shape, generator=torch.Generator().manual_seed(own_seed))
            with gathered(parameter, modify=True):
                parameter.copy_((2 * uniform - 1) * shape[1] ** -0.5)
