"""Find out what a module computes by running its own code on stand-ins for its children."""

from __future__ import annotations

import copy
from collections.abc import Callable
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


def gives(expected: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    try:
        found = function(*args, **kwargs)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    except Exception:  # someone else's code, on arguments that it may not have been written for
        return False
    return True
