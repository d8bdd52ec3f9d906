"""Defaults, a recipe and overrides become one frozen Config, validated once."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, OmegaConfBaseException
from pydantic import ValidationError

from finetune.common.errors import ConfigError, nearest, suggest
from finetune.config import recipes
from finetune.config.keys import SEARCH_PATH, all_keys, flatten, keys_under, nest, sections
from finetune.config.layers import Layer, layers_of
from finetune.config.recipes import refuse_runaway_interpolation
from finetune.config.schema import Config, WeightedSource
from finetune.config.values import UNLISTED, Card, parse_hardware, unlisted_card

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
    given, deletions = _split_overrides(overrides or {})
    _refuse_untypable(given)
    search = recipes.SearchPath.of(given.pop(SEARCH_PATH, None))
    recipe = None if "recipe" in deletions else given.pop("recipe", None) or recipe
    if "format" in given:
        raise ConfigError("format describes a recipe file, and is no override.", "Write `format: 2` in the recipe.")

    layers = layers_of(str(recipe) if recipe else None, given, deletions, search)
    _delete(layers[:-1], deletions, search)
    _drop_superseded(layers)
    try:
        config = Config.model_validate(nest(resolve(layers)))
    except ValidationError as error:
        raise explained(error) from None
    _refuse_unused_lora(config, layers)
    config = _with_own_card(config, search)
    config.notes.extend(kept_as_text(layers))
    config.given.update({**({"recipe": str(recipe)} if recipe else {}), **(overrides or {})})
    return config


def _refuse_untypable(values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if (
            key.endswith("path")
            and not isinstance(value, str | os.PathLike | int | float | None)
            and key != SEARCH_PATH
        ):
            raise ConfigError(f"{key} takes a path.", "From Python, pass rows as data=ROWS.")


def _split_overrides(overrides: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that set a key, and those that delete one with `~`. Every key exists, so `+` and `++` change nothing."""
    given: dict[str, Any] = {}
    deletions: dict[str, Any] = {}
    for key, value in overrides.items():
        if key.startswith("~"):
            deletions[key[1:]] = value
            given = {name: each for name, each in given.items() if not f"{name}.".startswith(f"{key[1:]}.")}
        else:
            given[key.lstrip("+")] = value
    return given, deletions


def _delete(layers: list[Layer], deletions: dict[str, Any], search: recipes.SearchPath) -> None:
    """`~key` and `~section` go back to the defaults. `layers_of` has already taken out a group's choice."""
    for name, expected in deletions.items():
        is_group = name not in all_keys() and search.has_group(name)
        if name == "recipe" or (is_group and (expected or name not in sections())):
            continue
        keys = keys_under(name)
        found = [layer.values.pop(key) for layer in layers for key in keys if key in layer.values]
        if expected is not None and not (found and _is_same(found[-1], expected)):
            raise ConfigError(f"~{name}={expected} does not match the recipe's value.", f"Write ~{name} alone.")
        if name == "model.name":  # its shape and revision describe no other model
            _delete(layers, dict.fromkeys(_SUPERSEDES[name]), search)


def _is_same(first: Any, second: Any) -> bool:
    try:
        return float(first) == float(second)
    except (TypeError, ValueError):
        return str(first) == str(second)


def _drop_superseded(layers: list[Layer]) -> None:
    for index, layer in enumerate(layers):
        superseding = [key for key in _SUPERSEDES if layer.values.get(key) not in (None, 0, "0")]
        if layer.values.get("data.eval_fraction") == "auto":  # that gives way to data.eval_path
            superseding.remove("data.eval_fraction")
        for earlier in layers[:index]:
            for dropped in (name for key in superseding for name in _SUPERSEDES[key]):
                earlier.values.pop(dropped, None)


def _with_own_card(config: Config, search: recipes.SearchPath) -> Config:
    """A card from a config folder is copied into the config, so that a saved or submitted job needs no such folder."""
    _, name = parse_hardware(config.hardware)
    shipped = recipes.SearchPath().entries("hardware").values()
    own = {stem.lower(): path for stem, path in search.entries("hardware").items() if path not in shipped}
    known = ["auto", "cpu", *own, *config.cards, *(path.stem for path in shipped)]
    if own and name not in map(str.lower, known) and not unlisted_card(name):
        raise ConfigError(f"hardware={config.hardware} names no known card.", f"{suggest(name, known)} {UNLISTED}")
    if name not in own:
        return config
    try:
        card = Card.model_validate(recipes.read(own[name]))
    except ValidationError as error:
        problems = "\n".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        fix = "Give its name, usable_gib and capability; tflops and rates are optional. See docs/recipes.md."
        raise ConfigError(f"{own[name]} does not describe a card.", fix, problems) from None
    return config.updated({"cards": config.cards | {name: card}})


def _refuse_unused_lora(config: Config, layers: list[Layer]) -> None:
    """Adapter keys inherited from a recipe are fine under method=full; those given with it, or after it, are not."""
    if config.method != "full":
        return
    chosen = max(index for index, layer in enumerate(layers) if "method" in layer.values)
    for key in (key for layer in layers[chosen:] for key in layer.values if key.startswith("lora.")):
        raise ConfigError(f"{key} contradicts method=full, which has no adapter.", f"Remove {key}, or use method=lora.")


def explained(error: ValidationError) -> ConfigError:
    def key_of(problem: Any) -> str:
        place = [str(part) for part in problem["loc"]]
        is_nested = place[:2] == ["data", "mix"] or place[0] == "cards"
        depth = 4 if is_nested else 2 if place[0] in sections() else 1
        return ".".join(place[:depth])

    first = error.errors()[0]
    key, value = key_of(first), first["input"]
    in_card = key.startswith("cards.")
    if first["type"] == "extra_forbidden":
        return ConfigError(
            f"Unknown key {key}.", suggest(key.rpartition(".")[2], (Card if in_card else WeightedSource).model_fields)
        )
    if first["type"] == "missing":
        return ConfigError(f"{key} is missing.", "Add it." if in_card else "Give each source a path.")
    messages = [problem["msg"] for problem in error.errors() if key_of(problem) == key]
    wanted = ", or ".join(re.sub(r"^.*?Input should be |, unable to .*", "", message) for message in messages)
    match = nearest(str(value), re.findall(r"'(\w+)'", wanted))
    hint = f"Did you mean {key}={match}? " if match else ""
    if "${" in str(value):
        hint = "An interpolation needs `format: 2` in the very file that holds it. "
    return ConfigError(f"{key}={value} is not valid.", f"{hint}It should be {wanted}.")


# Merge layers, and resolve `${…}` where a file asks for that with `format: 2`. Everywhere else it is text.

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
