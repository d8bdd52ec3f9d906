"""Functions that were given in Python, stored as files so that ranks, resumed runs and `eval` find them.

A file is named after the digest of its pickle, less what changes when a notebook restarts. Copies of the user's modules
that it refers to lie in a folder of the same name.
"""

from __future__ import annotations

import ast
import base64
import functools
import hashlib
import inspect
import io
import re
import sys
import textwrap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from finetune.common.errors import ConfigError
from finetune.common.files import atomic, cache_folder, digest, file_digest, write_text
from finetune.scoring.modules import is_library, local_modules

_STORED = re.compile(r"function-[0-9a-f]{24}\.py")
_FILLS = ("append", "extend", "add", "update", "setdefault")
_CACHED: Any = type(functools.cache(len))
_FILE = """\
import base64, pickle, sys
from pathlib import Path

# The modules that it refers to are taken from where they were, as long as they are unchanged there.
copies = Path(__file__).with_suffix("")
if not all(Path(was).is_file() and Path(was).read_bytes() == (copies / name).read_bytes() for name, was in {modules!r}):
    sys.path.insert(0, str(copies))
sys.path += [each for each in {folders!r} if each not in sys.path]
{name} = pickle.loads(base64.b64decode({pickled!r}))
"""


def store_callable(function: Callable[..., Any]) -> str:
    """Returns its `FILE.py:FUNCTION`."""
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    name = name if name.isidentifier() else "function"
    try:
        _Pickler(pickled := io.BytesIO()).dump(function)
        fingerprint = _Fingerprint.of(function)
    except Exception as error:  # an object may refuse in any way
        fix = "Open connections and files inside it, or put it into a file and name that as FILE.py:FUNCTION."
        raise ConfigError(f"The function {name} cannot be sent to the training process.", fix, str(error)) from None
    modules = dict(sorted(fingerprint.modules.items()))
    mark = digest(fingerprint.digest(), {place: file_digest(file) for place, file in modules.items()})
    path = cache_folder("functions") / f"function-{mark}.py"
    for place, file in modules.items():
        with atomic(path.with_suffix("") / place) as partial:
            partial.write_bytes(file.read_bytes())
    text = _FILE.format(
        modules=[(place, str(file)) for place, file in modules.items()],
        folders=[str(Path(each).absolute()) for each in sys.path],
        name=name,
        pickled=base64.b64encode(pickled.getvalue()).decode(),
    )
    write_text(path, text)
    return f"{path}:{name}"


def source_digest(path: Path) -> str:
    """Of a file of functions, and of the modules beside it that it imports."""
    if _STORED.fullmatch(path.name):
        return path.stem
    beside = {name: file_digest(file) for name, file in local_modules(path, path.parent).items()}
    return file_digest(path) + (f" with {digest(beside)}" if beside else "")


def files_needed(path: Path) -> list[Path]:
    """The file, and all that must lie beside a copy of it."""
    if _STORED.fullmatch(path.name):
        return [path, *path.with_suffix("").rglob("*.py")]
    return [path, *local_modules(path, path.parent).values()]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # A function under `functools.cache` is pickled by its name, which a notebook's has in no other process.
        if isinstance(value, _CACHED) and (value.__module__ == "__main__" or "<locals>" in value.__qualname__):
            return functools.cache, (value.__wrapped__,)
        return super().reducer_override(value)


class _Fingerprint(_Pickler):
    """Pickles as `_Pickler` does, with a stand-in for all that differs between two runs of the same program."""

    def __init__(self) -> None:
        self._bytes = io.BytesIO()
        super().__init__(self._bytes)
        self.modules: dict[str, Path] = {}
        """The user's own that are pickled by name, by their path within their folder."""
        self._memos: set[int] = set()
        self._file_names: set[str] = set()

    @classmethod
    def of(cls, value: Any) -> _Fingerprint:
        fingerprint = cls()
        fingerprint.dump(value)
        return fingerprint

    def digest(self) -> str:
        return hashlib.sha256(self._bytes.getvalue()).hexdigest()

    def persistent_id(self, value: Any) -> Any:
        if id(value) in self._memos:
            return "memo"
        if type(value) is str:  # cloudpickle gives each class a random name
            is_incidental = value in self._file_names or value in cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID
            return "" if is_incidental else sys.intern(value)
        if isinstance(value, CodeType):  # without its file and its lines
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
        if type(value) in (set, frozenset):  # their order differs between processes
            return sorted(map(self._of_member, value))
        if isinstance(value, FunctionType):
            self._file_names.add(value.__globals__.get("__file__") or "")
            self._memos.update(map(id, _filled_by(value)))
        if isinstance(value, (FunctionType, type, ModuleType, _CACHED)):
            self._note_module(value if isinstance(value, ModuleType) else sys.modules.get(value.__module__))
        return None

    def _of_member(self, value: Any) -> str:
        return repr(value) if isinstance(value, str | int | float) else self.of(value).digest()

    def _note_module(self, module: ModuleType | None) -> None:
        name = str(getattr(module, "__file__", None))
        if module is None or module.__name__ == "__main__" or not name.endswith(".py") or is_library(name):
            return
        file = Path(name).absolute()
        folder = file.parents[module.__name__.count(".") + (file.name == "__init__.py")]
        if file.is_file() and file.relative_to(folder).as_posix() not in self.modules:
            packages = (place / "__init__.py" for place in file.parents if folder in place.parents)
            for each in (file, *filter(Path.is_file, packages), *local_modules(file, folder).values()):
                self.modules[each.relative_to(folder).as_posix()] = each


def _filled_by(function: FunctionType) -> list[Any]:
    """The memos and logs that it writes to. They grow with each call, and it is the same function still."""
    names = set()
    with suppress(OSError, SyntaxError):  # it may have no source
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))):
            is_stored_to = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
            if is_stored_to or (isinstance(node, ast.Attribute) and node.attr in _FILLS):
                names.add(getattr(node.value, "id", None))  # type: ignore[attr-defined]
    outer: dict[str, Any] = {}
    with suppress(ValueError):  # a cell may be empty
        variables = inspect.getclosurevars(function)
        outer = {**variables.globals, **variables.nonlocals}
    defaults = function.__defaults__ or ()
    outer |= zip(reversed(function.__code__.co_varnames[: function.__code__.co_argcount]), defaults[::-1], strict=False)
    return [value for name, value in outer.items() if name in names and isinstance(value, dict | list | set)]
