"""A recipe, all that its defaults lists name, and the overrides, as layers of settings in the order that they apply.

We read the files, so that a value stays as it was typed and a mistake gets its file's name. Hydra expands their
defaults lists.
"""

from __future__ import annotations

import re
import shlex
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from finetune.common.errors import ConfigError, suggest
from finetune.common.files import bundled
from finetune.config import recipes
from finetune.config.keys import OTHER_TOOLS, all_keys, flatten, sections
from finetune.config.recipes import relocate
from finetune.config.schema import NEWEST_RECIPE_FORMAT
from finetune.config.values import parse_hardware

_SELF = "_self_"
_HYDRA = threading.Lock()  # its state is global


@dataclass(eq=False)
class Layer:
    """The settings of one file, or of the command line."""

    values: dict[str, Any]
    """By dotted key."""
    path: Path | None = None
    format: int = 1
    group: str | None = None
    """Such as `model`, if it is that group's choice, which a later one replaces."""
    is_placeholder: bool = False
    """For `GROUP: ???`, a choice that must be replaced."""
    defaults: list[Layer | str] = field(default_factory=lambda: [_SELF])
    """Hydra's defaults list: other layers, and `_self_` where this one's own values go."""

    def family(self) -> list[Layer]:
        """Itself, and all that it brings in, generation by generation."""
        layers = [self]
        for layer in layers:
            layers += [item for item in layer.defaults if isinstance(item, Layer)]
        return layers


def layers_of(
    recipe: str | None, overrides: dict[str, Any], deleted: Mapping[str, Any], search: recipes.SearchPath
) -> list[Layer]:
    """The overrides come last. A group's choice that is deleted or replaced goes, with all that it brought in."""
    parents = [_recipe(recipe, search, Path(), ())] if recipe else []
    nulls = [key for key, value in overrides.items() if value is None and key not in all_keys()]
    cleared = [Layer({}, group=key) for key in nulls if search.has_group(key)]
    entries = [*cleared, *_chosen_entries(overrides, search, ())]
    command_line = Layer(flatten(overrides, ""))
    choices = [layer for parent in parents for layer in parent.family()]
    for group, name in deleted.items():
        chosen = [layer.path.stem for layer in choices if layer.path and layer.group == group]
        if name and group not in all_keys() and search.has_group(group) and name not in chosen:
            raise ConfigError(f"~{group}={name} does not match the recipe's choice.", f"Write ~{group} alone.")
    # From the last to the first, since the last choice from a group is the one that counts.
    taken: set[str] = set()
    kept = _prune(entries, taken, search)
    taken.update(deleted)
    command_line.defaults = [*_prune(parents, taken, search), *kept, _SELF]
    brought_in = command_line.family()[1:]
    if len(brought_in) <= 1:  # there is no order to find, and Hydra takes a third of a second to start
        return [*brought_in, command_line]
    return _in_hydras_order(command_line)


def _prune(items: Sequence[Layer | str], taken: set[str], search: recipes.SearchPath) -> list[Layer | str]:
    """A defaults list without its choices from the groups in `taken`, to which it adds its own."""
    kept: list[Layer | str] = []
    for item in reversed(items):
        if isinstance(item, Layer):
            if item.group in taken:
                continue
            if item.group and item.is_placeholder:
                fix = f"Add {item.group}=NAME. {suggest('', search.entries(item.group))}"
                raise ConfigError(f"The recipe leaves {item.group} for you to choose.", fix)
            item.defaults = _prune(item.defaults, taken, search)
            taken.update([item.group] if item.group else [])
        kept.insert(0, item)
    return kept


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
    if tool := next((name for key, name in OTHER_TOOLS.items() if key in tree), None):
        fix = f"Convert it first: finetune import {shlex.quote(str(path))} --to recipe.yaml"
        raise ConfigError(f"{path} is a config for {tool}, and not a recipe.", fix)
    if group is None:
        relocate(tree, path.parent)
    format_ = _format(tree.pop("format", None), path)
    listed = tree.pop("defaults", None) or []
    listed = listed if isinstance(listed, list) else [listed]
    if parent := tree.pop("recipe", None):
        listed = [{"recipe": parent}, *listed]
    if listed.count(_SELF) > 1:
        raise ConfigError(f"{path} has _self_ twice in its defaults.", "Keep one.")
    header = re.search(rb"(?m)^#\s*@package\s+(\w+)", path.read_bytes()) if group else None
    package = header[1].decode() if header and header[1] != b"_group_" else group
    if package and package in sections():
        tree = {package: tree}

    defaults: list[Layer | str] = []
    for item in listed if _SELF in listed else [*listed, _SELF]:
        if item == _SELF:  # as on the command line, `model: NAME` goes just before the values beside it
            defaults += [*_chosen_entries(tree, search, chain), _SELF]
        else:
            defaults += _default(item, group, search, chain)
    return Layer(flatten(tree, f" in {path}"), path, format_, group, defaults=defaults)


def _chosen_entries(tree: dict[str, Any], search: recipes.SearchPath, chain: tuple[Path, ...]) -> list[Layer]:
    """Takes choices such as `model: NAME` out of the tree."""
    groups = [
        key
        for key, value in tree.items()
        if key not in all_keys() and not isinstance(value, Mapping) and search.has_group(key)
    ]
    choices = {group: tree.pop(group) for group in groups}
    return [_entry(group, str(name), search, chain) for group, name in choices.items() if name is not None]


def _default(item: Any, own_group: str | None, search: recipes.SearchPath, chain: tuple[Path, ...]) -> list[Layer]:
    """One item of a defaults list: `NAME`, `GROUP/NAME`, or `GROUP: NAME` with Hydra's keywords."""
    path = chain[-1]
    if isinstance(item, str):
        group, _, name = item.lstrip("/").rpartition("/")
        group = group or own_group or ""
        if group == "hardware" or (group and group != "recipe" and name in search.entries(group)):
            return [replace(_choice(group, name, search, chain), group=None)]  # nothing replaces it
        return [_recipe(item, search, path.parent, chain)]
    if not (isinstance(item, dict) and len(item) == 1):
        fix = "Write each as `- NAME` or `- GROUP: NAME`, all with the same indentation."
        raise ConfigError(f"The defaults of {path} have an item that cannot be read.", fix, f"it is {item}")
    ((key, chosen),) = item.items()
    *keywords, group = key.split() or [""]
    group = group.lstrip("/").removesuffix("@_global_")
    if group not in ("recipe", "hardware") and not search.has_group(group):
        if "optional" in keywords:
            return []
        fix = "The groups are recipe, model, hardware and the folders inside --config-dir."
        raise ConfigError(f"The defaults of {path} name an unknown group, {group}.", fix)
    if chosen in (None, "???"):
        if group == "hardware":
            return [Layer({"hardware": chosen or "auto"}, path, format=2)]
        return [Layer({}, group=group, is_placeholder=chosen is not None)]
    names = chosen if isinstance(chosen, list) else [chosen]
    if not all(isinstance(name, str) for name in names):
        raise ConfigError(f"{path} does not name its {group}.", f"Write `{group}: NAME`.")
    if "optional" in keywords:
        names = [name for name in names if _exists(group, name, search, path.parent)]
    choices = [_choice(group, name, search, chain) for name in names]
    if len(choices) > 1 and group != "recipe":  # together they are one choice
        return [Layer({}, group=group, defaults=[*(replace(each, group=None) for each in choices), _SELF])]
    return choices


def _choice(group: str, name: str, search: recipes.SearchPath, chain: tuple[Path, ...]) -> Layer:
    if group == "recipe":
        return _recipe(name, search, chain[-1].parent, chain)
    if group == "hardware":  # the value holds a count, so its card is looked up once the value is known
        return Layer({"hardware": name}, chain[-1])
    return _entry(group, name, search, chain)


def _exists(group: str, name: str, search: recipes.SearchPath, beside: Path) -> bool:
    if group == "recipe":
        return bool(search.recipe_files(name, beside))
    if group == "hardware":
        return parse_hardware(name)[1] in ("auto", "cpu", *map(str.lower, search.entries(group)))
    return name in search.entries(group)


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
    layers = primary.family()
    numbers = {layer: number for number, layer in enumerate(layers)}
    lists = tuple(tuple(item if isinstance(item, str) else numbers[item] for item in each.defaults) for each in layers)
    return [layers[number] for number in _composed(lists)]


@cache
def _composed(defaults_lists: tuple[tuple[int | str, ...], ...]) -> list[int]:
    """Each list is stored as a config that sets one key of its own. Those come out in the order of composition."""
    import hydra
    from hydra.core.config_store import ConfigStore
    from hydra.core.global_hydra import GlobalHydra

    names = [f"finetune_layer_{number}" for number in range(len(defaults_lists))]
    with _HYDRA:
        for name, items in zip(names, defaults_lists, strict=True):
            defaults = [item if isinstance(item, str) else names[item] for item in items]
            ConfigStore.instance().store(name, {"defaults": defaults, "order": {name: True}})
        in_use = GlobalHydra.instance().is_initialized()  # by the caller's notebook or script, which serves us as well
        with nullcontext() if in_use else hydra.initialize_config_dir(str(bundled("conf")), version_base="1.3"):
            composed = hydra.compose(names[0])
    return [names.index(name) for name in composed.order]
