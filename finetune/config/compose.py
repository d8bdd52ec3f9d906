"""Defaults, a recipe and overrides become one frozen Config, validated once."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.singleton import Singleton
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from finetune.config import recipes
from finetune.config.keys import flatten, nest
from finetune.config.schema import RECIPE_FORMAT, Config, WeightedSource
from finetune.errors import ConfigError, nearest, suggest
from finetune.files import bundled

# OmegaConf reads `${` as interpolation and `???` as a missing value. In a prompt they are text.
_HIDDEN = str.maketrans("$?", "\ufdd0\ufdd1")
_SHOWN = str.maketrans("\ufdd0\ufdd1", "$?")

_HYDRA = threading.Lock()  # its state is global

# A later layer that sets the first key means to drop the others from earlier layers.
_SUPERSEDES = {
    "model.name": ("model.shape", "model.revision"),
    "train.epochs": ("train.max_steps",),
    "data.path": ("data.mix",),
    "data.mix": ("data.path",),
    "data.eval_path": ("data.eval_fraction",),
    "data.eval_fraction": ("data.eval_path",),
    "eval.every": ("eval.per_epoch",),
    "eval.per_epoch": ("eval.every",),
}


def compose(recipe: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Config:
    given = flatten(overrides or {}, "")
    recipe = given.pop("recipe", None) or recipe
    layers: list[dict[str, Any]] = []
    for layer in [*(recipes.lineage(str(recipe)) if recipe else []), given]:
        if (entry := layer.pop("model", None)) is not None:
            _stack(layers, _model_entry(str(entry)))
        _stack(layers, layer)
    try:
        with _HYDRA:
            merged = _merge(layers)
        config = Config.model_validate(merged)
    except ValidationError as error:
        raise _explained(error) from None
    _refuse_unused_lora(config, layers)
    return config


def _model_entry(name: str) -> dict[str, Any]:
    entries = recipes.shipped(bundled("conf") / "model")
    if name not in entries:
        fix = f"For a Hub id or a folder, write model.name={name}. {suggest(name, entries)}"
        raise ConfigError(f"model={name} is not a shipped model entry.", fix)
    return flatten({"model": recipes.read(entries[name])}, f" in {entries[name]}")


def _stack(layers: list[dict[str, Any]], layer: dict[str, Any]) -> None:
    for key, dropped in _SUPERSEDES.items():
        if layer.get(key) not in (None, 0, "0"):
            for earlier in layers:
                for name in dropped:
                    earlier.pop(name, None)
    layers.append(layer)


def _merge(layers: list[dict[str, Any]]) -> Any:
    callers_hydra = dict(Singleton._instances)  # a notebook or script may use Hydra for itself
    Singleton._instances.pop(GlobalHydra, None)
    try:
        store = ConfigStore.instance()
        for index, layer in enumerate(layers):
            node = _on_text(nest(layer), lambda text: text.translate(_HIDDEN))
            store.store(group="finetune_layer", name=f"layer{index}", node=node, package="_global_")
        names = ",".join(f"layer{index}" for index in range(len(layers)))
        with hydra.initialize_config_dir(config_dir=str(bundled("conf")), version_base="1.3"):
            merged = hydra.compose("config", [f"+finetune_layer=[{names}]"])
    except OmegaConfBaseException as error:
        fix = "Use text, numbers, booleans and lists."
        raise ConfigError("A setting has a value that a recipe cannot hold.", fix, str(error)) from None
    finally:
        Singleton._instances.pop(GlobalHydra, None)
        Singleton._instances.update(callers_hydra)
    return _on_text(OmegaConf.to_container(merged, resolve=False), lambda text: text.translate(_SHOWN))


def _on_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _on_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_on_text(item, change) for item in value]
    return change(str(value)) if isinstance(value, str | Path) else value


def _refuse_unused_lora(config: Config, layers: list[dict[str, Any]]) -> None:
    """Adapter keys inherited from a recipe are fine under method=full; those given with it, or after it, are not."""
    if config.method != "full":
        return
    chosen = max(index for index, layer in enumerate(layers) if "method" in layer)
    for key in (key for layer in layers[chosen:] for key in layer if key.startswith("lora.")):
        raise ConfigError(f"{key} contradicts method=full, which has no adapter.", f"Remove {key}, or use method=lora.")


def _explained(error: ValidationError) -> ConfigError:
    def key_of(problem: Any) -> str:
        place = [str(part) for part in problem["loc"]]
        depth = 4 if place[:2] == ["data", "mix"] else 2 if place[0] in _sections() else 1
        return ".".join(place[:depth])

    first = error.errors()[0]
    key, value = key_of(first), first["input"]
    if key == "format":
        return ConfigError(f"This recipe has format {value}; this version reads {RECIPE_FORMAT}.", "Upgrade finetune.")
    if first["type"] == "extra_forbidden":
        return ConfigError(f"Unknown key {key}.", suggest(key.rpartition(".")[2], WeightedSource.model_fields))
    if first["type"] == "missing":
        return ConfigError(f"{key} is missing.", "Give each source a path.")
    messages = [problem["msg"] for problem in error.errors() if key_of(problem) == key]
    wanted = ", or ".join(re.sub(r"^.*?Input should be |, unable to .*", "", message) for message in messages)
    match = nearest(str(value), re.findall(r"'(\w+)'", wanted))
    hint = f"Did you mean {key}={match}? " if match else ""
    return ConfigError(f"{key}={value} is not valid.", f"{hint}It should be {wanted}.")


def _sections() -> set[str]:
    return {name for name, field in Config.model_fields.items() if hasattr(field.default, "model_dump")}
