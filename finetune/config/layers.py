"""A recipe, all that its defaults lists name, and the overrides, as layers of settings in the order that they apply.

We read the files, so that a value stays as it was typed and a mistake gets its file's name. Hydra expands their
defaults lists.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from finetune.config import recipes
from finetune.config.keys import all_keys, flatten, sections
from finetune.config.schema import NEWEST_RECIPE_FORMAT
from finetune.errors import ConfigError, suggest
from finetune.files import bundled

_SELF = "_self_"
_HYDRA = threading.Lock()  # its state is global


@dataclass
class Layer:
    """The settings of one file, or of the command line."""

    values: dict[str, Any]
    """By dotted key."""
    path: Path | None = None
    format: int = 1
    group: str | None = None
    """Such as `model`, if the file is one of that group's entries."""
    defaults: list[Layer | str] = field(default_factory=lambda: [_SELF])
    """Hydra's defaults list: other layers, and `_self_` where this one's own values go."""


def layers_of(recipe: str | None, overrides: dict[str, Any], search: recipes.SearchPath) -> list[Layer]:
    """The overrides come last. Of several entries that are chosen from one group, only the last counts."""
    parents = [_recipe(recipe, search, Path(), ())] if recipe else []
    entries = _chosen_entries(overrides, search, ())
    command_line = Layer(flatten(overrides, ""), defaults=[*parents, *entries, _SELF])
    ordered = _in_hydras_order(command_line) if parents or entries else [command_line]
    chosen = {layer.group: layer for layer in ordered}
    return [layer for layer in ordered if layer.group is None or chosen[layer.group] is layer]


def _recipe(name: str, search: recipes.SearchPath, beside: Path, chain: tuple[Path, ...]) -> Layer:
    return _read(search.find_recipe(name, beside, chain), None, search, chain)


def _entry(group: str, name: str, search: recipes.SearchPath, chain: tuple[Path, ...]) -> Layer:
    entries = search.entries(group)
    if name not in entries:
        other = {"model": f"For a Hub id or a folder, write model.name={name}. ", "data": "For a file: data.path. "}
        raise ConfigError(f"{group}={name} is not a {group} entry.", other.get(group, "") + suggest(name, entries))
    path = entries[name].resolve()
    if path in chain:
        raise ConfigError(f"{path} extends itself.", "Remove it from the defaults list.")
    return _read(path, group, search, chain)


def _read(path: Path, group: str | None, search: recipes.SearchPath, chain: tuple[Path, ...]) -> Layer:
    tree, chain = recipes.read(path), (*chain, path)
    format_ = _format(tree.pop("format", None), path)
    listed = tree.pop("defaults", None) or []
    listed = listed if isinstance(listed, list) else [listed]
    if parent := tree.pop("recipe", None):
        listed = [{"recipe": parent}, *listed]
    if listed.count(_SELF) > 1:
        raise ConfigError(f"{path} has _self_ twice in its defaults.", "Keep one.")
    if group in sections() and not re.search(rb"(?m)^#\s*@package\s+_global_", path.read_bytes()):
        tree = {group: tree}

    defaults: list[Layer | str] = []
    for item in listed if _SELF in listed else [*listed, _SELF]:
        if item == _SELF:  # as on the command line, `model: NAME` goes just before the values beside it
            defaults += [*_chosen_entries(tree, search, chain), _SELF]
        elif layer := _default(item, group, search, chain):
            defaults.append(layer)
    return Layer(flatten(tree, f" in {path}"), path, format_, group, defaults)


def _chosen_entries(tree: dict[str, Any], search: recipes.SearchPath, chain: tuple[Path, ...]) -> list[Layer]:
    """Takes choices such as `model: NAME` out of the tree."""
    groups = [
        key
        for key, value in tree.items()
        if key not in all_keys() and not isinstance(value, Mapping) and search.has_group(key)
    ]
    choices = {group: tree.pop(group) for group in groups}
    return [_entry(group, str(name), search, chain) for group, name in choices.items() if name is not None]


def _default(item: Any, own_group: str | None, search: recipes.SearchPath, chain: tuple[Path, ...]) -> Layer | None:
    """One item of a defaults list: `NAME`, `GROUP/NAME` or `GROUP: NAME`, the last with Hydra's keywords."""
    path, keywords = chain[-1], list[str]()
    if isinstance(item, str):
        group, _, name = item.lstrip("/").rpartition("/")
        if not group and own_group and name in search.entries(own_group):
            base = _entry(own_group, name, search, chain)
            base.group = None  # it is a part of this entry, and not a rival to it
            return base
        if group != "hardware" and not (group and search.has_group(group) and name in search.entries(group)):
            group, name = "recipe", item
    elif isinstance(item, dict) and len(item) == 1 and not isinstance(next(iter(item.values())), list | dict):
        ((key, name),) = item.items()
        *keywords, group = key.split() or [""]
        group = group.lstrip("/").removesuffix("@_global_")
    else:
        raise ConfigError(f"{path} does not name the recipe it extends.", "Write `recipe: NAME`.")

    if name is None or ("optional" in keywords and name not in search.entries(group)):
        return None
    if group == "recipe":
        return _recipe(name, search, path.parent, chain)
    if group == "hardware":  # the value holds a count, so its card is looked up once the value is known
        return Layer({"hardware": name}, path)
    if not search.has_group(group):
        fix = "The groups are recipe, model, hardware and the folders inside --config-dir."
        raise ConfigError(f"The defaults of {path} name an unknown group, {group}.", fix)
    return _entry(group, name, search, chain)


def _format(text: Any, path: Path) -> int:
    if text is None:
        return 1
    if not re.fullmatch(r"[1-9]\d*(\.0)?", str(text)):
        raise ConfigError(f"format={text} is not valid in {path}.", f"It should be 1 or {NEWEST_RECIPE_FORMAT}.")
    if float(text) > NEWEST_RECIPE_FORMAT:
        what = f"{path} has format {text}; this version reads up to {NEWEST_RECIPE_FORMAT}."
        raise ConfigError(what, "Upgrade finetune.")
    return int(float(text))


def _in_hydras_order(primary: Layer) -> list[Layer]:
    """Each layer is stored as a config that sets one key of its own. Those come out in the order of composition."""
    import hydra
    from hydra.core.config_store import ConfigStore
    from hydra.core.global_hydra import GlobalHydra

    stored: dict[str, Layer] = {}

    def store(layer: Layer) -> str:
        name = f"finetune_layer_{len(stored)}"
        stored[name] = layer
        defaults = [item if isinstance(item, str) else store(item) for item in layer.defaults]
        ConfigStore.instance().store(name, {"defaults": defaults, "order": {name: True}})
        return name

    with _HYDRA:
        in_use = GlobalHydra.instance().is_initialized()  # by the caller's notebook or script, which serves us as well
        with nullcontext() if in_use else hydra.initialize_config_dir(str(bundled("conf")), version_base="1.3"):
            composed = hydra.compose(store(primary))
    return [stored[name] for name in composed.order]
