"""The interface of an objective. It knows nothing of packs, ranks, dtypes or engines, and they know nothing of it.

A step's loss is the sum of `loss` over all of its rows, divided by `denominator`. Each call of `loss` sees only some
whole rows, and the hardware decides which. So it must be a plain sum over them: a mean would change with the packing.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic

from finetune.data.examples import Example
from finetune.model.log_probs import LogProbs, Loss, R


class Objective(ABC, Generic[R]):
    metrics: tuple[str, ...] = ()
    """The names in `Loss.metrics`. Each is divided by the denominator, as the loss is, and logged with the step."""

    @abstractmethod
    def row(self, example: Example) -> R:
        """The sequences that an example becomes, with anything else that `loss` needs to know of it."""

    @abstractmethod
    def denominator(self, rows: Sequence[R]) -> float:
        """For the rows of a whole step."""

    @abstractmethod
    def loss(self, log_probs: LogProbs[R]) -> Loss:
        """Summed over `log_probs.rows`."""
