"""Dotted keys: which exist, and how a value typed as text reaches one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import PurePath
from typing import Any

import yaml
from pydantic.fields import FieldInfo

from finetune.common.errors import ConfigError, nearest
from finetune.config.command import STRUCTURED
from finetune.config.recipes import refuse_oversized_yaml
from finetune.config.schema import Config
from finetune.config.values import Frozen

# They choose a file to compose, and are not settings themselves.
SELECTORS = ("recipe", "model")
# Hydra's key for what `--config-dir` gives.
SEARCH_PATH = "hydra.searchpath"

# The key by which another tool's config is known.
OTHER_TOOLS = {"base_model": "axolotl", "model_name_or_path": "LLaMA-Factory"}

# What other tools call the same thing.
_KNOWN_ELSEWHERE = {
    "learning_rate": "train.lr",
    "num_train_epochs": "train.epochs",
    "num_epochs": "train.epochs",
    "per_device_train_batch_size": "train.batch_size",
    "micro_batch_size": "train.pack_tokens",
    "gradient_accumulation_steps": "train.batch_size",
    "gradient_checkpointing": "train.recompute",
    "max_seq_length": "data.max_length",
    "rank": "lora.r",
    "target_modules": "lora.targets",
    "dataset": "data.path",
    "data": "data.path",
    "dtype": "precision",
    "dir": "output",
}


@cache
def all_keys() -> dict[str, FieldInfo]:
    keys: dict[str, FieldInfo] = {}
    for name, field in Config.model_fields.items():
        if isinstance(field.default, Frozen):
            keys |= {f"{name}.{key}": inner for key, inner in type(field.default).model_fields.items()}
        else:
            keys[name] = field
    return keys


def sections() -> set[str]:
    return {key.partition(".")[0] for key in all_keys() if "." in key}


def keys_under(name: str) -> list[str]:
    """A key itself, or all those of a section."""
    if keys := [key for key in all_keys() if f"{key}.".startswith(f"{name}.")]:
        return keys
    raise _unknown(name, "")


def flatten(tree: Mapping[str, Any], origin: str, prefix: str = "") -> dict[str, Any]:
    """Nested or dotted keys as dotted keys, all of them known."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        is_section = key not in all_keys() and (isinstance(value, Mapping) or _is_empty_section(key, value))
        if is_section:
            found = flatten(value or {}, origin, f"{key}.")
        elif key in all_keys() or key in SELECTORS:
            found = {key: str(value) if isinstance(value, PurePath) else value}
        else:
            raise _unknown(key, origin)
        if twice := flat.keys() & found.keys():
            raise ConfigError(f"{min(twice)} is set twice{origin}.", "Keep one.")
        flat |= found
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    return tree


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """`key=value` and `~key` words. Values are taken as typed: Hydra's grammar rejects ordinary paths and prompts."""
    overrides: dict[str, Any] = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not (equals or key.startswith("~")):
            raise ConfigError(
                f"{argument!r} is not of the form key=value.",
                'Quote a value that has spaces: data.system="Be brief." For the commands, see finetune --help.',
            )
        key = key.lstrip("+")
        overrides.pop(key, None)  # so that it takes its place after any `~key`
        overrides[key] = _value(key, value)
    return overrides


def _value(key: str, text: str) -> Any:
    if text in ("null", ""):
        return None
    if key in STRUCTURED:
        try:
            refuse_oversized_yaml(text, key)
            return yaml.safe_load(text)
        except yaml.YAMLError as error:
            raise ConfigError(f"{key} is not valid YAML.", "Put it in a recipe file.", str(error)) from None
    quote = text[0]
    quoted_for_hydra = len(text) > 1 and quote in "'\"" and text[-1] == quote and quote not in text[1:-1]
    return text[1:-1] if quoted_for_hydra else text


def _is_empty_section(key: str, value: Any) -> bool:
    return value is None and key in Config.model_fields


def _unknown(key: str, origin: str) -> ConfigError:
    keys = [*all_keys(), *SELECTORS]
    leaf = key.rpartition(".")[2]
    same_leaf = [known for known in keys if known.rpartition(".")[2] == leaf]
    match = _KNOWN_ELSEWHERE.get(leaf) or nearest(key, same_leaf) or next(iter(same_leaf), None) or nearest(key, keys)
    hint = f"Did you mean {match}? " if match else ""
    if "." not in key and key not in _KNOWN_ELSEWHERE and not same_leaf:
        hint += "A group of your own needs --config-dir. "
    return ConfigError(f"Unknown key {key}{origin}.", f"{hint}docs/configuration.md lists every key.")
