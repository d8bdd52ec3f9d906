"""A user's Python file as a module, which can import the files beside it and be used from a process pool."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from finetune.common.errors import ConfigError
from finetune.common.files import digest

_folders: list[str] = []
# By name, the file and the text that each of the user's modules was last loaded from.
_loaded: dict[str, tuple[Path, bytes]] = {}


def import_file(path: Path) -> ModuleType:
    """It runs again only if it has changed, or a module that it imports has."""
    beside = local_modules(path, path.parent)
    return _import(path, path.read_bytes(), tuple((name, file, file.read_bytes()) for name, file in beside.items()))


def local_modules(file: Path, folder: Path) -> dict[str, Path]:
    """By name, the modules in `folder` that the file imports, and those that they import. No code is run."""
    found: dict[str, Path] = {}
    pending = [file]
    while pending:
        importer = pending.pop()
        for name in _imported(importer, folder):
            place = folder.joinpath(*name.split("."))
            module = next(filter(Path.is_file, (place / "__init__.py", place.with_name(f"{place.name}.py"))), None)
            if module and module != file and name not in found and not _is_hidden(name.partition(".")[0], folder):
                found[name] = module
                pending.append(module)
    return dict(sorted(found.items()))


def is_library(file: str) -> bool:
    places = (Path(sys.base_prefix, "lib"), Path(__file__).parents[1])
    return "-packages" in file or any(map(Path(file).is_relative_to, places))


def refuse_namesakes(paths: Sequence[Path]) -> None:
    """A process has one module of each name."""
    seen: dict[str, Path] = {}
    for path in paths:
        for name, file in local_modules(path, path.parent).items():
            if seen.setdefault(name, file).read_bytes() != file.read_bytes():
                what = f"{path} would import {seen[name]} in place of {file}, since they have one name."
                raise ConfigError(what, "Rename one of them.")


@lru_cache(maxsize=32)
def _import(path: Path, source: bytes, beside: tuple[tuple[str, Path, bytes], ...]) -> ModuleType:
    _put_on_path(str(path.parent))
    if any(_loaded.get(name, (file, text)) != (file, text) for name, file, text in beside):
        for name, _, _ in beside:  # an earlier call in this process imported other code by these names
            sys.modules.pop(name, None)
    _loaded.update({name: (file, text) for name, file, text in beside})
    # Under its own name, a pool's fresh processes can import it too.
    is_free = path.stem not in sys.stdlib_module_names and _origin(path.stem, sys.path) == str(path)
    module = ModuleType(path.stem if is_free and "." not in path.stem else f"finetune_scorer_{digest(str(path))}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _put_on_path(folder: str) -> None:
    """After the libraries, so that no file there hides one, and before the folders of earlier files."""
    if folder in sys.path and folder not in _folders:
        return
    sys.path[:] = [each for each in sys.path if each not in _folders]
    _folders[:] = [folder, *(each for each in _folders if each != folder)]
    sys.path.extend(_folders)


def _imported(file: Path, folder: Path) -> Iterator[str]:
    """Each dotted name that could be a module, with the packages above it."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # it is reported when the file is run
        return
    for node in ast.walk(tree):
        names: list[list[str]] = []
        if isinstance(node, ast.Import):
            names = [each.name.split(".") for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = list(file.relative_to(folder).parts[: -node.level]) if node.level else []
            package += node.module.split(".") if node.module else []
            names = [[*package, each.name] for each in node.names]
        for parts in names:
            yield from (".".join(parts[:length]) for length in range(1, len(parts) + 1))


def _is_hidden(name: str, folder: Path) -> bool:
    """Whether a library has the name, and so is imported in its place."""
    elsewhere = _origin(name, [each for each in sys.path if each != str(folder)])
    return name in (*sys.stdlib_module_names, "finetune") or bool(elsewhere and is_library(elsewhere))


def _origin(name: str, folders: list[str]) -> str | None:
    spec = PathFinder.find_spec(name, folders)
    return spec.origin if spec else None
