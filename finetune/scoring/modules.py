"""A user's Python file as a module, which can import the files beside it and be used from a process pool."""

from __future__ import annotations

import ast
import sys
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from finetune.errors import ConfigError
from finetune.files import digest

_folders: list[str] = []


def import_file(path: Path) -> ModuleType:
    """It runs again only if it has changed."""
    return _import(path, path.read_bytes())


@cache
def _import(path: Path, source: bytes) -> ModuleType:
    folder, tree = str(path.parent), ast.parse(source, path)
    if folder not in sys.path:  # last, so that no file there hides a library
        sys.path.append(folder)
        _folders.append(folder)
    for name in _imported(tree):
        beside, first = _origin(name, [folder]), _origin(name, _folders)
        if beside and first and beside != first and folder in _folders:
            what = f"{path} would import {first} in place of {beside}, since they have one name."
            raise ConfigError(what, "Rename one of them.")
    # Under its own name, a pool's fresh processes can import it too.
    is_free = path.stem not in sys.stdlib_module_names and _origin(path.stem, sys.path) == str(path)
    module = ModuleType(path.stem if is_free and "." not in path.stem else f"finetune_scorer_{digest(str(path))}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
    return module


def _imported(tree: ast.Module) -> set[str]:
    names = [each.name for node in ast.walk(tree) if isinstance(node, ast.Import) for each in node.names]
    names += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.module]
    return {name.partition(".")[0] for name in names}


def _origin(name: str, folders: list[str]) -> str | None:
    spec = PathFinder.find_spec(name, folders)
    return spec.origin if spec else None
