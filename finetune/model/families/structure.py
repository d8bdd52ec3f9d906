"""Find the parts of a transformers causal LM by their structure, and by the names that most families give them."""

from __future__ import annotations

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM, PreTrainedModel
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from finetune.common.errors import UsageError

_CHOOSE_ANOTHER = "Choose a decoder-only language model, or a vision or audio model that is built on one."


def silence_libraries() -> None:
    """For the user's own process. A rank's noise goes to its log."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    warnings.filterwarnings("ignore", "The PEFT config's `base_model_name_or_path`")  # we know a moved base by content
    warnings.filterwarnings("ignore", "Triton is not supported on current platform")  # fla, imported without a card


def load_config(source: Path | dict[str, Any], trust_remote_code: bool = False) -> Any:
    try:
        if isinstance(source, dict):
            return CONFIG_MAPPING[source["model_type"]].from_dict(copy.deepcopy(source))
        return AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    except Exception as error:  # config classes validate with their own exception types
        raise _unusable(error) from None


def auto_class(config: Any) -> Any:
    """The one that gives the checkpoint's own class, which is what its users load.

    For a vision or audio model, `AutoModelForCausalLM` may give the language model alone, under other names.
    """
    named = next(iter(config.architectures or ()), "")
    masked = named in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.values() and not named.endswith("LMHeadModel")
    if config.is_encoder_decoder or masked:
        kind = "an encoder-decoder" if config.is_encoder_decoder else "a masked language"
        raise UsageError(f"This is {kind} model ({config.model_type}), which cannot be trained here.", _CHOOSE_ANOTHER)
    is_multimodal = config.model_type in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    names_causal = named == modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    return AutoModelForMultimodalLM if is_multimodal and not (names_causal or own_code) else AutoModelForCausalLM


def build(config: Any, trust_remote_code: bool = False, **options: Any) -> Any:
    auto = auto_class(config)
    try:
        return auto.from_config(config, trust_remote_code=trust_remote_code, **options)
    except (ValueError, ImportError, TypeError, LookupError, AttributeError, AssertionError) as error:
        raise _unusable(error) from None


def outline(config: Any, trust_remote_code: bool = False) -> Any:
    """The whole model, unquantized and without values."""
    with torch.device("meta"):
        return build(unquantized(config), trust_remote_code)


def unquantized(config: Any) -> Any:
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def is_wrapper(config: Any) -> bool:
    """Whether the language model is one part of it, as in a vision or audio model."""
    return config.get_text_config() is not config


def text_section(config: Any) -> str | None:
    """The name of a wrapper's config for its language model."""
    return next((name for name in config.sub_configs if getattr(config, name, None) is config.get_text_config()), None)


def for_text(config: Any, attention: str) -> str | dict[str, str]:
    """An attention implementation as transformers takes it, leaving the towers their own."""
    section = text_section(config)
    return {"": attention, section: attention} if section else attention


def find_blocks(model: Any) -> str:
    """The path of the list of decoder blocks."""
    decoder = set(model.get_decoder().modules())
    lists = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    if not lists:
        raise UsageError("This model has no list of decoder blocks.", _CHOOSE_ANOTHER)
    return str(max(lists, key=lambda name: (lists[name] in decoder, count_parameters(lists[name]))))


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def language_parts(model: Any) -> list[nn.Module]:
    """What `method=full` trains."""
    return [part for part in (model.get_decoder(), model.get_output_embeddings()) if part is not None]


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


def expert_shape(module: nn.Module, shape: torch.Size) -> tuple[int, int]:
    """The inputs and outputs of one expert, from the shape of a tensor that holds them all."""
    return (shape[1], shape[2]) if getattr(module, "is_transposed", False) else (shape[2], shape[1])


def _unusable(error: Exception) -> UsageError:
    if "trust_remote_code" in str(error):
        fix = "Read that code, then set model.trust_remote_code=true."
        return UsageError("This model brings its own Python code, which is not run unless you ask.", fix)
    fix = "Choose a causal language model that the installed transformers knows."
    return UsageError("transformers cannot build this model.", fix, str(error).strip().split("\n")[0][:300])


# The vision and audio encoders of a model that wraps a language model. Text never passes through them.


class AbsentTower(nn.Module):
    """Holds a tower's place. Some wrappers read its config, or ask where to send inputs that text does not have."""

    device = dtype = None

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config


@contextmanager
def without_towers(config: Any) -> Iterator[None]:
    """A model that is built inside this has its own class and layer names, but no tower, so none is ever loaded."""
    parts = {type(getattr(config, name, None)) for name in config.sub_configs}
    with _without(parts - {type(config.get_text_config())} if is_wrapper(config) else set()):
        yield


def only_vision(config: Any) -> AbstractContextManager[None]:
    """The other way round: a wrapper that is built inside this has its vision tower and its projectors alone."""
    return _without({type(getattr(config, name, None)) for name in config.sub_configs} - {type(config.vision_config)})


@contextmanager
def _without(kinds: set[type]) -> Iterator[None]:
    """Leaves out the parts whose configs are of these classes."""

    def replace(_parent: nn.Module, _name: str, module: Any) -> nn.Module | None:
        is_tower = isinstance(module, PreTrainedModel) and type(module.config) in kinds
        return AbsentTower(module.config) if is_tower else None

    handle = nn.modules.module.register_module_module_registration_hook(replace)  # type: ignore[arg-type]
    try:
        yield
    finally:
        handle.remove()
