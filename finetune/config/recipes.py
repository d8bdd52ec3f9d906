"""Find and read recipes. They are data: no tag, interpolation or resolver in one is ever run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

from finetune.config.keys import flatten
from finetune.errors import ConfigError, suggest
from finetune.files import bundled

_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "timestamp", "value")}


def shipped(folder: Path | None = None) -> dict[str, Path]:
    return {path.stem: path for path in sorted((folder or bundled("recipes")).glob("*.yaml"))}


def find(name: str, beside: Path = Path()) -> Path:
    if name in shipped():
        return shipped()[name]
    path = beside / Path(name).expanduser()
    for candidate in (path, Path(f"{path}.yaml")):
        if candidate.is_file():
            return candidate.resolve()
    raise ConfigError(f"There is no recipe or file named {name}.", suggest(Path(name).stem, shipped()))


def lineage(name: str, beside: Path = Path(), seen: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    """The keys of a recipe and of each that it extends, most general first."""
    path = find(name, beside)
    if path in seen:
        raise ConfigError(f"The recipe {path} extends itself.", "Remove its `recipe:` line.")
    tree = read(path)
    parents = _parents(tree, path)
    inherited = [layer for parent in parents for layer in lineage(parent, path.parent, (*seen, path))]
    return [*inherited, flatten(tree, f" in {path}")]


def read(path: Path) -> dict[str, Any]:
    try:
        node = yaml.compose(path.read_bytes(), yaml.SafeLoader)
        tree = {} if node is None else _plain(node, path)
    except (yaml.YAMLError, RecursionError) as error:
        fix = "Save it as UTF-8, indent with spaces, and quote text that holds `: ` or starts with a bracket."
        raise ConfigError(f"{path} is not valid YAML.", fix, str(error)) from None
    if not isinstance(tree, dict):
        raise ConfigError(f"{path} is not a recipe.", "Write one `key: value` a line; see finetune recipes quickstart.")
    return tree


def _parents(tree: dict[str, Any], path: Path) -> list[str]:
    """`recipe: NAME`, as on the command line, or Hydra's `defaults` list."""
    parents = [tree.pop("recipe")] if tree.get("recipe") else []
    defaults = tree.pop("defaults", None) or []
    for entry in defaults if isinstance(defaults, list) else [defaults]:
        if isinstance(entry, dict) and len(entry) == 1 and next(iter(entry)).lstrip("/") == "recipe":
            entry = next(iter(entry.values()))
        if entry != "_self_":
            parents.append(entry)
    if not all(isinstance(parent, str) for parent in parents):
        raise ConfigError(f"{path} does not name the recipe it extends.", "Write `recipe: NAME`.")
    return parents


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
            typed = name in ("shape", "model.shape")  # transformers reads it, so it has no schema of ours
            tree[name] = yaml.safe_load(yaml.serialize(value)) if typed else _plain(value, path)
        return tree
    if node.tag == "tag:yaml.org,2002:null":
        return None
    if node.tag in _CORE_TAGS:
        return node.value
    raise ConfigError(f"{place}: the tag {node.tag} is not allowed.", "A recipe holds plain values only.")
