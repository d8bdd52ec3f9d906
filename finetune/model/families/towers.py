"""The vision and audio encoders of a model that wraps a language model. Text never passes through them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from finetune.model.families.structure import is_wrapper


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
    kinds = parts - {type(config.get_text_config())} if is_wrapper(config) else set()

    def replace(_parent: nn.Module, _name: str, module: Any) -> nn.Module | None:
        is_tower = isinstance(module, PreTrainedModel) and type(module.config) in kinds
        return AbsentTower(module.config) if is_tower else None

    handle = nn.modules.module.register_module_module_registration_hook(replace)  # type: ignore[arg-type]
    try:
        yield
    finally:
        handle.remove()
