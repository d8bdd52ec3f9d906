"""Merge layers, and resolve `${…}` where a file asks for that with `format: 2`. Everywhere else it is text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, OmegaConfBaseException

from finetune.config.keys import flatten, nest
from finetune.config.layers import Layer
from finetune.config.limits import refuse_runaway_interpolation
from finetune.config.schema import Config
from finetune.errors import ConfigError

# OmegaConf reads `${` as an interpolation and `???` as a missing value. These noncharacters hide text from it.
_HIDDEN = str.maketrans("$?", "\ufdd0\ufdd1")
_SHOWN = str.maketrans("\ufdd0\ufdd1", "$?")
_LOOKS_INTERPOLATED = re.compile(r"\$\{[\w.]+(:[^}]*)?\}|^\?\?\?$")


def resolve(layers: Sequence[Layer]) -> dict[str, Any]:
    """The keys that the layers set, by dotted key. An interpolation sees the final value of any key."""
    try:
        merged = OmegaConf.merge(*(nest(_for_omegaconf(layer)) for layer in layers))
        values = _flat(merged, resolve=False)
        if any(layer.format > 1 for layer in layers):
            _refuse_missing(values)
            refuse_runaway_interpolation(values)
            everything = _flat(OmegaConf.merge(Config().model_dump(mode="json"), merged), resolve=True)
            values = {key: everything[key] for key in values}
    except (InterpolationResolutionError, GrammarParseError) as error:
        fix = "Name a key or a variable that is set, as in ${train.lr} or ${oc.env:NAME,default}. For text, write \\${."
        evidence = str(error).splitlines()[0]
        raise ConfigError(f"The ${{…}} in {error.full_key} cannot be resolved.", fix, evidence) from None
    except OmegaConfBaseException as error:
        fix = "Use text, numbers, booleans and lists."
        raise ConfigError("A setting has a value that a recipe cannot hold.", fix, str(error)) from None
    return {key: _on_text(value, partial(_as_typed, key)) for key, value in values.items()}


def _as_typed(key: str, text: str) -> str:
    if re.search(r"[\0\ud800-\udfff]", text):
        raise ConfigError(f"{key} holds a NUL, or bytes that are not valid UTF-8.", "Retype it.")
    return text.translate(_SHOWN)


def kept_as_text(layers: Sequence[Layer]) -> Iterator[str]:
    """A note for each value in use that looks like an interpolation, in a file of format 1."""
    deciding = {key: layer for layer in layers for key in layer.values}
    for key, layer in deciding.items():
        if layer.path and layer.format == 1 and (found := _LOOKS_INTERPOLATED.search(str(layer.values[key]))):
            yield f"{found[0]} in {key} is kept as text. To have it resolved, put `format: 2` in {layer.path}."


def _for_omegaconf(layer: Layer) -> Any:
    return _on_text(layer.values, (lambda text: text.translate(_HIDDEN)) if layer.format == 1 else str)


def _flat(config: Any, resolve: bool) -> dict[str, Any]:
    tree: Any = OmegaConf.to_container(config, resolve=resolve)
    return flatten(tree, "")


def _refuse_missing(values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if value == MISSING:
            raise ConfigError(f"The recipe leaves {key} for you to set.", f"Add {key}=VALUE.")


def _on_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _on_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_on_text(item, change) for item in value]
    return change(str(value)) if isinstance(value, str | Path) else value
