"""Find the parts of a transformers causal LM by their structure, and by the names that most families give them."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Literal

import transformers
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from finetune.errors import UsageError


def silence_libraries() -> None:
    """For the user's own process. A rank's noise goes to its log."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)


def load_config(source: Path | dict[str, Any], trust_remote_code: bool = False) -> Any:
    try:
        if isinstance(source, dict):
            return CONFIG_MAPPING[source["model_type"]].from_dict(dict(source))
        return AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    except Exception as error:  # config classes validate with their own exception types
        raise _unusable(error) from None


def build(config: Any, trust_remote_code: bool = False, **options: Any) -> Any:
    try:
        return AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code, **options)
    except (ValueError, ImportError) as error:
        raise _unusable(error) from None


def find_blocks(model: Any) -> str:
    """The path of the list of decoder blocks."""
    decoder = set(model.get_decoder().modules())
    lists = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    if not lists:
        raise UsageError("This model has no list of decoder blocks.", "Choose a decoder-only language model.")
    return str(max(lists, key=lambda name: (lists[name] in decoder, count_parameters(lists[name]))))


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def linear_shape(module: nn.Module) -> tuple[int, int] | None:
    """Inputs and outputs, for the layers that peft adapts and bitsandbytes quantizes."""
    if isinstance(module, Conv1D):
        return module.nx, module.nf
    return (module.in_features, module.out_features) if isinstance(module, nn.Linear) else None


def linear_role(name: str) -> Literal["dense", "router", "expert"]:
    parts = name.split(".")
    if "router" in parts or parts[-1] in ("gate", "shared_expert_gate"):
        return "router"
    return "expert" if "experts" in parts else "dense"


def is_expert_tensor(module: nn.Module, parameter: nn.Parameter) -> bool:
    return parameter.ndim == 3 and "Expert" in type(module).__name__


def _unusable(error: Exception) -> UsageError:
    if "trust_remote_code" in str(error):
        fix = "Read that code, then set model.trust_remote_code=true."
        return UsageError("This model brings its own Python code, which is not run unless you ask.", fix)
    fix = "Choose a causal language model that the installed transformers knows."
    return UsageError("transformers cannot build this model.", fix, str(error).strip().split("\n")[0][:300])
