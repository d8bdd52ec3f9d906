"""Aliases and interpolations let a few lines stand for gigabytes. Both are measured before they are expanded."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from finetune.errors import ConfigError

_MAX_BYTES = 1 << 20
_MAX_VALUES = 20_000
_MAX_DEPTH = 20
_MAX_REFERENCES = 100


def bounded_yaml(path: Path) -> bytes:
    """A file's content, which is safe to expand. Raises `yaml.YAMLError` if it does not parse."""
    with path.open("rb") as file:
        text = file.read(_MAX_BYTES + 1)
    refuse_oversized_yaml(text, path)
    return text


def refuse_oversized_yaml(text: str | bytes, name: object) -> None:
    """Raises `yaml.YAMLError` if it does not parse."""
    fix = "A recipe holds settings only; put data into a file, and name it in data.path."
    if len(text) > _MAX_BYTES:
        raise ConfigError(f"{name} is over 1 MiB.", fix)
    anchors: dict[str, tuple[int, int]] = {}  # the values that each stands for, and their depth
    opened: list[list[Any]] = []  # for each list or mapping: its anchor, the values before it, the greatest depth in it
    values = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        size, depth = 0, 0
        if isinstance(event, yaml.AliasEvent):  # one that is not closed yet holds itself
            is_open = any(anchor == event.anchor for anchor, _, _ in opened)
            size, depth = (1, _MAX_DEPTH + 1) if is_open else anchors.get(event.anchor or "", (1, 0))
        elif isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value) // 100
            anchors[event.anchor or ""] = size, 0
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append([event.anchor, values, 0])
            size = 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, deepest = opened.pop()
            depth = deepest - len(opened)
            anchors[anchor or ""] = values - before, depth
        values += size
        if opened:
            opened[-1][2] = max(opened[-1][2], len(opened) + depth)
        place = f"{name}, line {event.start_mark.line + 1 if event.start_mark else 1}"
        if len(opened) + depth > _MAX_DEPTH:
            raise ConfigError(f"{place}: values are nested over {_MAX_DEPTH} deep.", "Flatten them.")
        if values > _MAX_VALUES:
            raise ConfigError(f"{place}: with its aliases written out, it holds over {_MAX_VALUES:,} values.", fix)


def refuse_runaway_interpolation(values: Mapping[str, Any]) -> None:
    """A value with n references can multiply the work by n. Ordinary recipes have a few, in one or two values."""
    counts = [len(re.findall(r"\$\{(?!oc\.env:)", text)) for text in _texts(values)]
    if math.prod(filter(None, counts)) > _MAX_VALUES or sum(counts) > _MAX_REFERENCES:
        raise ConfigError("The recipe has too many ${…} that refer to other keys.", "Write some of the values out.")


def _texts(value: Any) -> list[str]:
    """Each text; and a list or a mapping as one text too, since a reference to it expands all that it holds."""
    if isinstance(value, Mapping | list):
        items = value.values() if isinstance(value, Mapping) else value
        return [text for item in items for text in ([str(item)] if isinstance(item, list) else []) + _texts(item)]
    return [value] if isinstance(value, str) else []
