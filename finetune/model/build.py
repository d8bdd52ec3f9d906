"""From files to a Network: for training, and again from what training saved."""

from __future__ import annotations

import gc
from pathlib import Path
from typing import Any

import torch
from torch import nn

from finetune.config.schema import Config
from finetune.data.tokens.tokenizer import Vocabulary
from finetune.hub import ModelFiles
from finetune.model import adapters
from finetune.model.network import Network
from finetune.model.weights.load import add_tokens, cast_parameters, load_base
from finetune.model.weights.quantized import side_tensors
from finetune.plan.facts import Facts
from finetune.plan.precision import Precision
from finetune.plan.schema import Plan


def build_network(
    config: Config, plan: Plan, files: ModelFiles, vocabulary: Vocabulary, device: torch.device
) -> tuple[Network, list[str]]:
    """The network, and the names of any weights that its files lack."""
    model, missing = load_base(files.folder, plan.facts, plan.precision, device, config.model.trust_remote_code)
    add_tokens(model, vocabulary)
    model = adapters.make_trainable(model, config, plan.facts, plan.precision, list(vocabulary.trained_ids))
    if files.adapter:
        missing += adapters.start_from(model, files.adapter)
    return Network(model, plan.facts, plan.execution, device, config.train.router_loss), missing


def load_saved(
    folder: Path,
    adapter: Path | None,
    vocabulary: Vocabulary,
    facts: Facts,
    precision: Precision,
    device: torch.device,
    trust_remote_code: bool,
) -> tuple[Any, list[str]]:
    """A model as stock transformers and peft load it, with none of our fast paths."""
    model, missing = load_base(folder, facts, precision, device, trust_remote_code)
    add_tokens(model, vocabulary)
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, str(adapter), autocast_adapter_dtype=False, torch_device=str(device))
        cast_parameters(model, precision)
    return model.eval(), missing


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
