"""Functions that were given in Python, stored as files so that ranks, resumed runs and `eval` find them.

A file is named after what its function does, and not after its pickle, which changes whenever a notebook restarts.
"""

from __future__ import annotations

import base64
import inspect
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

from finetune.errors import ConfigError
from finetune.files import cache_folder, digest, file_digest, write_text

_STORED = re.compile(r"function-[0-9a-f]{24}\.py")


def store_callable(function: Callable[..., Any]) -> str:
    """Returns its `FILE.py:FUNCTION`."""
    import cloudpickle

    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    name = name if name.isidentifier() else "function"
    try:
        pickled = base64.b64encode(cloudpickle.dumps(function)).decode()
    except Exception as error:  # an object may refuse in any way
        fix = "Open connections and files inside it, or put it into a file and name that as FILE.py:FUNCTION."
        raise ConfigError(f"The function {name} cannot be sent to the training process.", fix, str(error)) from None
    path = cache_folder("functions") / f"function-{digest(_described(function, set()))}.py"
    folders = [str(Path(each).absolute()) for each in sys.path]
    lines = ["import base64, pickle, sys", f"sys.path += [each for each in {folders!r} if each not in sys.path]"]
    write_text(path, "\n".join([*lines, f"{name} = pickle.loads(base64.b64decode({pickled!r}))\n"]))
    return f"{path}:{name}"


def source_digest(path: Path) -> str:
    return path.stem if _STORED.fullmatch(path.name) else file_digest(path)


def _described(value: Any, seen: set[int]) -> Any:
    """Its code, and the values and functions that this refers to."""
    if isinstance(value, CodeType):
        return value.co_code.hex(), value.co_names, [_described(each, seen) for each in value.co_consts]
    if value is None or isinstance(value, str | bytes | int | float):
        return repr(value)
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if id(value) in seen or inspect.ismodule(value):
        return None
    seen = seen | {id(value)}
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(_described(each, seen)) for each in value)
    if isinstance(value, list | tuple | dict):
        return [_described(each, seen) for each in (value.items() if isinstance(value, dict) else value)]
    if isinstance(value, partial):
        return _described((value.func, value.args, value.keywords), seen)
    if inspect.ismethod(value):
        return _described((value.__func__, value.__self__), seen)
    kind = value if inspect.isfunction(value) or inspect.isclass(value) else type(value)
    home = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    if kind.__module__ == "builtins" or "-packages" in home or home.startswith(sys.base_prefix + "/lib"):
        return kind.__module__, kind.__qualname__  # a library's
    if inspect.isfunction(value):
        return _described((value.__code__, value.__defaults__, value.__kwdefaults__, [*_referred_to(value)]), seen)
    methods = [each for each in vars(kind).values() if inspect.isfunction(each)]
    return _described((methods, {} if kind is value else getattr(value, "__dict__", {})), seen)


def _referred_to(function: Any) -> Iterator[Any]:
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        yield from (function.__globals__[name] for name in code.co_names if name in function.__globals__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is still empty
            yield cell.cell_contents
