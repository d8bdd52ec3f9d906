"""The trainable weights as they once stood, to run the model with them again. Frozen weights are not copied."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn


class Snapshot:
    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._other = {parameter: parameter.detach().clone() for parameter in parameters}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for parameter, other in self._other.items():
            parameter.data, self._other[parameter] = other, parameter.data
