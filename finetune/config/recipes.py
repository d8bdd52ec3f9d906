"""Find and read recipes and the entries of groups such as `model/`. No YAML tag in one is ever run."""

from __future__ import annotations

import glob
import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from finetune.common.errors import ConfigError, suggest
from finetune.common.files import bundled, expanded
from finetune.config.values import parse_scorer

_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "timestamp", "value")}


@dataclass(frozen=True)
class SearchPath:
    """The folders given with `--config-dir`. A name is looked up in each in turn, and then among the shipped files."""

    folders: tuple[Path, ...] = ()

    @classmethod
    def of(cls, given: Any) -> SearchPath:
        """From one folder or a list, with or without Hydra's `file://`."""
        names = given if isinstance(given, list | tuple) else [given] if given else []
        folders = tuple(expanded(str(name).removeprefix("file://")) for name in names)
        for folder in folders:
            if not folder.is_dir():
                fix = "Name the folder that holds your recipes and your model/ and hardware/ folders."
                raise ConfigError(f"The config folder {folder} does not exist.", fix)
        return cls(folders)

    def has_group(self, group: str) -> bool:
        return group == "model" or any((folder / group).is_dir() for folder in self.folders)

    def entries(self, group: str) -> dict[str, Path]:
        return _files_in([*(folder / group for folder in self.folders), bundled("conf") / group])

    def recipes(self) -> dict[str, Path]:
        return _files_in([*self._recipe_folders(), bundled("recipes")])

    def recipe_files(self, name: str, beside: Path) -> list[Path]:
        """All that a name or a path could mean, in the order of preference."""
        own = [path for folder in self._recipe_folders() for path in _spellings(folder / name.lstrip("/"))]
        shipped = _files_in([bundled("recipes")]).get(name.lstrip("/"))
        candidates = [*own, *filter(None, [shipped]), *_spellings(beside / expanded(name))]
        return [path.resolve() for path in candidates if path.is_file()]

    def find_recipe(self, name: str, beside: Path = Path(), extending: Sequence[Path] = ()) -> Path:
        """A recipe that names itself gets the next one of that name."""
        found = self.recipe_files(name, beside)
        if not found:
            raise ConfigError(f"There is no recipe or file named {name}.", suggest(Path(name).stem, self.recipes()))
        if not (unused := [path for path in found if path not in extending]):
            raise ConfigError(f"The recipe {found[0]} extends itself.", "Remove its `recipe:` line.")
        return unused[0]

    def _recipe_folders(self) -> list[Path]:
        return [folder / place for folder in self.folders for place in ("recipe", "recipes", ".")]


def _spellings(path: Path) -> tuple[Path, ...]:
    return path, Path(f"{path}.yaml"), Path(f"{path}.yml")


def _files_in(folders: Sequence[Path]) -> dict[str, Path]:
    """By name. The first folder that has a name wins."""
    files: dict[str, Path] = {}
    for folder in folders:
        for path in sorted([*folder.glob("*.yaml"), *folder.glob("*.yml")]):
            files.setdefault(path.stem, path)
    return files


def read(path: Path) -> dict[str, Any]:
    try:
        node = yaml.compose(bounded_yaml(path), yaml.SafeLoader)
        tree = {} if node is None else _plain(node, path)
    except yaml.YAMLError as error:
        fix = "Save it as UTF-8, indent with spaces, and quote text that holds `: ` or starts with a bracket."
        raise ConfigError(f"{path} is not valid YAML.", fix, str(error)) from None
    if not isinstance(tree, dict):
        raise ConfigError(f"{path} is not a recipe.", "Write one `key: value` a line; see finetune recipes quickstart.")
    return tree


def _plain(node: yaml.Node, path: Path) -> Any:
    """Scalars stay text, for the schema to type: YAML would read a column named `no` as false, and `007` as 7."""
    place = f"{path}, line {node.start_mark.line + 1}"
    if node.tag == "tag:yaml.org,2002:seq":
        return [_plain(item, path) for item in node.value]
    if node.tag == "tag:yaml.org,2002:map":
        tree: dict[str, Any] = {}
        for key, value in node.value:
            name = str(key.value)
            if name in tree:
                raise ConfigError(f"{path}, line {key.start_mark.line + 1}: {name} is set twice.", "Keep one.")
            # transformers and the template read these, so they have no schema of ours to give them their types.
            typed = name in ("shape", "model.shape", "template_options", "data.template_options")
            tree[name] = yaml.safe_load(yaml.serialize(value)) if typed else _plain(value, path)
        return tree
    if node.tag == "tag:yaml.org,2002:null":
        return None
    if node.tag in _CORE_TAGS:
        return node.value
    raise ConfigError(f"{place}: the tag {node.tag} is not allowed.", "A recipe holds plain values only.")


# Aliases and interpolations let a few lines stand for gigabytes. Both are measured before they are expanded.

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


# The paths in a run's own recipe, after the run or its whole project has been moved or copied.


def map_paths(tree: dict[str, Any], change: Callable[[str], str]) -> None:
    """Change each path that a run's recipe holds. People edit it, so any key may be missing."""

    def section(name: str) -> dict[str, Any]:
        return tree[name] if isinstance(tree.get(name), dict) else {}

    model, data = section("model"), section("data")
    places = [(model, "name"), (model, "chat_template"), (data, "path"), (data, "eval_path")]
    places.append((section("teacher"), "name"))
    places += [(source, "path") for source in data.get("mix") or () if isinstance(source, dict)]
    for holder, key in places:
        if isinstance(holder.get(key), str):
            holder[key] = change(holder[key])
    for holder, key in ((section("reward"), "functions"), (section("eval"), "metrics"), (section("rollout"), "tools")):
        if isinstance(holder.get(key), list):
            with suppress(ConfigError):  # the schema explains it
                scorers = [parse_scorer(str(text)) for text in holder[key]]
                holder[key] = [str(each._replace(source=each.source and change(each.source))) for each in scorers]


def relocate(tree: dict[str, Any], run: Path) -> None:
    """A file is looked for in its place relative to the run, then where it was, and last among the run's copies."""
    record: dict[str, Any] = {}
    with suppress(OSError, ValueError, TypeError):  # whoever opens the run reports a damaged record
        record = dict(json.loads((run / "job.json").read_bytes()))
    if not record:
        return
    run = run.absolute()

    def find(name: str) -> str:
        if not os.path.isabs(name):  # noqa: PTH117
            return name
        beside = os.path.normpath(run / os.path.relpath(name, record["folder"])) if record.get("folder") else name
        kept = run / record.get("kept", {}).get(name, Path(name).name)
        choices = [beside, name, str(kept)] if kept.is_file() else [beside, name]
        return next(filter(_exists, choices), name)

    map_paths(tree, find)


def _exists(name: str) -> bool:
    return Path(name).exists() or bool(glob.has_magic(name) and next(glob.iglob(name, recursive=True), None))  # noqa: PTH207
