"""Hydra's sweep syntax, `lora.r=8,16` and `train.seed=range(3)`, as plain lists of values."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from finetune.common.errors import ConfigError
from finetune.config.keys import parse_overrides

# Commas in these are prose or a list, unless each choice is quoted or bracketed.
_NOT_SPLIT_AT_COMMAS = (
    "data.system",
    "data.prompt_template",
    "data.delimiter",
    "guards.skip",
    "model.new_tokens",
    "description",
    "cards",
)


def split_sweep(arguments: Iterable[str]) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """The fixed overrides, and the values of each swept key."""
    fixed: dict[str, Any] = {}
    swept: dict[str, list[Any]] = {}
    for argument in arguments:
        ((key, value),) = parse_overrides([argument]).items()
        if choices := _choices(key, argument.partition("=")[2]):
            swept[key] = choices
        else:
            fixed[key] = value
    return fixed, swept


def combinations(values: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    for key, choices in values.items():
        if isinstance(choices, str) or not len(choices):
            raise ConfigError(f"{key} has no values to go through.", "Give a list of them.")
    return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]


def _choices(key: str, text: str) -> list[Any] | None:
    is_one_path = key in ("data.path", "data.eval_path", "model.name", "recipe") and Path(text).exists()
    if key == "output" or is_one_path or (key in _NOT_SPLIT_AT_COMMAS and not text.startswith(("'", '"', "["))):
        return None
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
        if not override.is_sweep_override():
            return None
        texts = list(override.sweep_string_iterator())
    except HydraException:  # accents and the like, which its grammar rejects
        texts = text.split(",") if "," in text else []
    return [parse_overrides([f"{key}={each}"])[key] for each in texts]
