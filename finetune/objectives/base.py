"""The interface of an objective. It knows nothing of packs, ranks, dtypes or engines, and they know nothing of it.

A step's loss is the sum of `loss` over all of its rows, divided by `denominator`. Each call of `loss` sees only some
whole rows, and the hardware decides which. So it must be a plain sum over them: a mean would change with the packing.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Generic

from finetune.data.examples import Example
from finetune.model.log_probs import LogProbs, Loss, R


class Objective(ABC, Generic[R]):
    metrics: tuple[str, ...] = ()
    """The names in `Loss.metrics`. Each is divided by the denominator, as the loss is, and logged with the step."""

    def __init__(self) -> None:
        self.reference: dict[int, float] = {}
        """Summed log-probabilities under the model before step 1, by `Example.key`."""

    def referred_to(self, examples: Sequence[Example]) -> Sequence[Example]:
        """For a step's examples: those whose sequences must be in `reference`."""
        return ()

    def scored_first(self, examples: Sequence[Example]) -> Sequence[Example]:
        """For a step's examples: sequences to score with the current weights, and no gradient, before `rows`."""
        return ()

    def rows(self, examples: Sequence[Example], scores: Mapping[int, float]) -> list[R]:
        """A step's rows. `scores` are the summed log-probabilities of `scored_first`, by key."""
        return [self.row(example) for example in examples]

    @abstractmethod
    def row(self, example: Example) -> R:
        """The sequences that an example becomes, with anything else that `loss` needs to know of it."""

    @abstractmethod
    def denominator(self, rows: Sequence[R]) -> float:
        """For the rows of a whole step."""

    @abstractmethod
    def loss(self, log_probs: LogProbs[R]) -> Loss:
        """Summed over `log_probs.rows`."""
