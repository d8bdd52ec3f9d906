"""From files to a Network: for training, and again from what training saved."""

from __future__ import annotations

import copy
import gc
import hashlib
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from finetune.common.hub import ModelFiles
from finetune.common.upstream import peft_reading_gathered_tokens
from finetune.config.schema import Config
from finetune.data.tokens.tokenizer import Vocabulary
from finetune.model import devices
from finetune.model.families import structure
from finetune.model.kernels import experts
from finetune.model.network import Network
from finetune.model.weights.format1 import stored_name
from finetune.model.weights.load import (
    Keys,
    add_tokens,
    cast_parameters,
    gathered,
    load_base,
    per_layer_embeddings,
    shape_of,
)
from finetune.model.weights.quantized import showing_dense_experts, side_tensors
from finetune.model.weights.shards import Checkpoint, saved_name
from finetune.plan.facts import Facts
from finetune.plan.precision import Precision
from finetune.plan.schema import Plan
from finetune.plan.targets import AdapterShape, adapter_shape


def build_network(
    config: Config,
    plan: Plan,
    files: ModelFiles,
    vocabulary: Vocabulary,
    device: torch.device,
    shape: AdapterShape,
    placing: AbstractContextManager[object] | None = None,
) -> tuple[Network, list[str], Keys]:
    """The network, the names of any weights that its base lacks, and how an adapter to go on from lines up."""
    trusted = config.model.trust_remote_code
    model, keys = load_base(files.folder, plan.facts, plan.precision, device, trusted, placing=placing)
    add_tokens(model, vocabulary)
    model = make_trainable(model, config, plan.facts, plan.precision, list(vocabulary.trained_ids), shape)
    adapter_keys = start_from(model, files.adapter) if files.adapter else Keys([], [])
    network = Network(model, plan.facts, plan.execution, device, config.train.router_loss)
    network.temperature = config.rollout.temperature
    if config.traits.has_teacher:  # to see how often the two agree
        network.top_k = 1
    return network, keys.missing, adapter_keys


def load_saved(
    folder: Path,
    adapter: Path | None,
    vocabulary: Vocabulary | None,
    facts: Facts,
    precision: Precision,
    device: torch.device,
    trust_remote_code: bool,
    towers: bool = False,
    spread: Sequence[torch.device] = (),
) -> tuple[Any, Keys]:
    """A model as stock transformers and peft load it. With an adapter, the keys are the adapter's.

    `spread` has a device for each block, if they do not all fit on `device`.
    """
    device_map = devices.device_map(folder, trust_remote_code, device, spread) if spread else None
    model, keys = load_base(folder, facts, precision, device, trust_remote_code, towers, device_map=device_map)
    if spread:
        devices.relay_between_blocks(model, device, spread)
    model, adapter_keys = with_adapter(model, adapter, vocabulary, precision, device)
    return model, adapter_keys or keys


def with_adapter(
    model: Any, adapter: Path | None, vocabulary: Vocabulary | None, precision: Precision, device: torch.device
) -> tuple[Any, Keys | None]:
    """A base with a run's new tokens and its adapter, and how the adapter's keys line up."""
    keys = None
    if vocabulary:
        add_tokens(model, vocabulary)
    if adapter:
        from peft import PeftModel

        with showing_dense_experts(model):
            model = PeftModel.from_pretrained(
                model, str(adapter), autocast_adapter_dtype=False, torch_device=str(device)
            )
        cast_parameters(model, precision)
        for wrapper in experts.sites(model):  # stock peft, unless the experts are quantized
            wrapper.forward = partial(experts.plain, wrapper)
        wanted = {saved_name(name) for name, _ in model.named_parameters() if ".default" in name}
        stored = set(Checkpoint(adapter))
        tied = {name for name in stored if name.endswith("trainable_tokens_delta")}  # one tensor has two keys
        keys = Keys(sorted(wanted - stored), sorted(stored - wanted - tied))
    return model.eval(), keys


def twin_of(model: Any, vocabulary: Vocabulary) -> Any:
    """Modules of its own on the same weights. It has its own tables of tokens if the vocabulary will change them."""
    shared = [*model.parameters(), *(tensor for module in model.modules() for tensor in side_tensors(module))]
    memo = {id(tensor): tensor for tensor in shared}
    if vocabulary.new_ids or vocabulary.trained_ids:
        for table in (model.get_input_embeddings(), model.get_output_embeddings(), *per_layer_embeddings(model)):
            for parameter in table.parameters():
                memo.pop(id(parameter), None)
    return copy.deepcopy(model, memo)


def release(model: nn.Module) -> None:
    """Free a model's memory now. Engines, hooks and closures may keep the objects themselves alive for long."""
    for parameter in model.parameters():
        parameter.grad = None
        for tensor in (parameter, getattr(parameter, "ds_tensor", parameter)):
            tensor.data = tensor.data.new_empty(0)
    for module in model.modules():
        for tensor in side_tensors(module):
            tensor.data = tensor.data.new_empty(0)
    gc.collect()
    torch.cuda.empty_cache()


# Decide what trains: a peft adapter, or every weight of the language model.


def make_trainable(
    model: Any,
    config: Config,
    facts: Facts,
    precision: Precision,
    trained_ids: list[int],
    shape: AdapterShape | None = None,
) -> Any:
    """`shape` overrides the one that the config asks for."""
    if config.method == "full":
        model.requires_grad_(False)
        for part in structure.language_parts(model):
            part.requires_grad_(True)
        return model
    from peft import LoraConfig, get_peft_model

    lora, shape = config.lora, shape or adapter_shape(config, facts)
    names = {module: name for name, module in model.named_modules()}
    tables = [model.get_input_embeddings(), *([] if facts.tied else [model.get_output_embeddings()])]
    alpha = int(lora.alpha) if lora.alpha % 1 == 0 else lora.alpha
    with showing_dense_experts(model):
        modules = _target_modules(model, shape, facts)
        tensors = [name for name, _ in model.named_parameters() if path_in_block(name, facts) in shape.experts]
    ranks = {rf".*\.{re.escape(name)}": rank for name, rank in shape.experts.items() if rank != lora.r}
    adapter = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.r,
        lora_alpha=alpha,
        lora_dropout=lora.dropout,
        use_rslora=lora.rslora,
        use_dora=lora.dora,
        target_modules=modules,
        target_parameters=tensors or None,
        rank_pattern=ranks,
        alpha_pattern={pattern: alpha * (rank // lora.r) for pattern, rank in ranks.items()},
        trainable_token_indices={names[table]: trained_ids for table in tables} if trained_ids else None,
    )
    with ExitStack() as stack, peft_reading_gathered_tokens(), showing_dense_experts(model):
        for table in tables if trained_ids else []:
            stack.enter_context(gathered(table.weight))
        adapted = get_peft_model(model, adapter, autocast_adapter_dtype=False)
    adapted.peft_config["default"].target_modules = modules  # peft shortens a long list, by the model without towers
    cast_parameters(adapted, precision)
    _seed_adapter(adapted, config.train.seed)
    return adapted


@torch.no_grad()
def start_from(model: Any, adapter: Path) -> Keys:
    """Copy an earlier adapter's values in."""
    saved, missing, used = Checkpoint(adapter), [], set()
    keys = set(saved)
    for name, parameter in model.named_parameters():
        key = stored_name(saved_name(name), keys)
        if parameter.requires_grad and key not in saved:
            missing.append(key)
        elif parameter.requires_grad:
            with gathered(parameter, modify=True):
                parameter.copy_(saved[key])
            used.add(key)
    tied = {key for key in saved if key.endswith("trainable_tokens_delta")}  # one tensor has two keys
    return Keys(missing, sorted(keys - used - tied))


def path_in_block(name: str, facts: Facts) -> str | None:
    """`mlp.up_proj` for `model.layers.3.mlp.up_proj`; None for a name outside the blocks."""
    found = re.fullmatch(rf"{re.escape(facts.blocks)}\.\d+\.(.+)", name)
    return found[1] if found else None


def _target_modules(model: Any, shape: AdapterShape, facts: Facts) -> list[str]:
    """Short names, unless peft would find more by them: in other layers, in a tower, or among the routed experts."""
    exact = [name for name, _ in model.named_modules() if path_in_block(name, facts) in shape.linears]
    short = {name.rpartition(".")[2] for name in shape.linears}
    matched = [name for name, _ in model.named_modules() if name.rpartition(".")[2] in short]
    like_experts = facts.expert_tensors and short & {"gate", "gate_proj", "up_proj", "down_proj"}
    return sorted(short) if matched == exact and not (facts.tower_parameters or like_experts) else exact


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
