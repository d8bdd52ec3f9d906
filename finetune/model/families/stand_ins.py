"""Run a module's own code on stand-ins: for its children, or for the functions that it calls."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn


def sample(*shape: int) -> Tensor:
    """Values wide enough to show a clamp. The global generator is left alone."""
    return 10 * torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), device="cpu")


def with_children(module: nn.Module, **children: Callable[..., Any]) -> Callable[..., Any]:
    """The forward of the module's class, on a copy that has these children and no others."""
    stand_in = copy.copy(module)
    stand_in._modules = children  # type: ignore[assignment]
    return type(module).forward.__get__(stand_in)  # type: ignore[no-any-return]


def functions_called(kind: Any) -> dict[str, Any]:
    """What the forward of a module's class uses from the top level of its file, by name."""
    own = inspect.unwrap(kind.forward)
    names = own.__code__.co_names if isinstance(own, FunctionType) else ()
    return {name: own.__globals__[name] for name in names if name in own.__globals__}


def calling(kind: Any, functions: dict[str, Any]) -> Callable[..., Any]:
    """A copy of the class's forward that calls these functions in place of its file's own.

    The class and its file stay as they are, for any other model in this process.
    """
    own = inspect.unwrap(kind.forward)
    rebound = FunctionType(own.__code__, own.__globals__ | functions, own.__name__, own.__defaults__, own.__closure__)
    rebound.__kwdefaults__ = own.__kwdefaults__
    return rebound


def gives(expected: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    try:
        found = function(*args, **kwargs)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    except Exception:  # someone else's code, on arguments that it may not have been written for
        return False
    return True
