"""The interface of an objective. It knows nothing of packs, ranks, dtypes or engines, and they know nothing of it.

A step's loss is the sum of `loss` over all of its rows, divided by `denominator`. Each call of `loss` sees only some
whole rows, and the hardware decides which. So it must be a plain sum over them: a mean would change with the packing.
"""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple

from finetune.common.findings import Finding
from finetune.config.schema import Config
from finetune.config.traits import OBJECTIVES, Traits
from finetune.data.examples import Example
from finetune.guards.watchdog import Watchdog
from finetune.model.log_probs import LogProbs, Loss, R


class DataFacts(NamedTuple):
    """What an objective may know of the training data as a whole."""

    max_length: int
    good_share: float | None = None
    """The share of the labelled answers that are good."""


class Objective(ABC, Generic[R]):
    traits: ClassVar[Traits]
    """A class in this package that sets these can be chosen with `objective=NAME`."""
    metrics: tuple[str, ...] = ()
    """The names in `Loss.metrics`. Each is divided by the denominator, as the loss is, and is logged and plotted."""
    zero_at_reference: str | None = None
    """A metric that must be 0 while the model is still its own reference."""
    judged_by = ("loss", "loss")
    """The verdict's metric: its name there, and its name among the held-out metrics. But for a loss, more is better."""
    loss_shows_divergence = True
    """Whether a loss that rises far means that the run has gone wrong."""

    def __init__(self, config: Config, data: DataFacts) -> None:
        self.config = config
        self.data = data
        self.ref_logprobs: dict[int, float] = {}
        """The summed log-probability of each sequence under the model before step 1, by `Example.key`."""

    # The loss.

    @abstractmethod
    def row(self, example: Example) -> R:
        """The sequences that an example becomes, with anything else that `loss` needs to know of it."""

    @abstractmethod
    def denominator(self, rows: Sequence[R]) -> float:
        """What the summed loss of a whole step's rows is divided by."""

    @abstractmethod
    def loss(self, log_probs: LogProbs[R]) -> Loss:
        """The loss and the metrics, each summed over `log_probs.rows`."""

    # What must be scored before the loss.

    def needs_ref_logprobs(self, examples: Sequence[Example]) -> Sequence[Example]:
        """For a step's examples, those whose sequences must be in `ref_logprobs`."""
        return ()

    def needs_logprobs(self, examples: Sequence[Example]) -> Sequence[Example]:
        """For a step's examples, the sequences to score with the current weights and no gradient, before `rows`."""
        return ()

    def rows(self, examples: Sequence[Example], logprobs: Mapping[int, float]) -> list[R]:
        """A step's rows. `logprobs` are the summed log-probabilities of what `needs_logprobs` gave, by key."""
        return [self.row(example) for example in examples]

    # How it is judged.

    def check(self, step: int, metrics: Mapping[str, float], watchdog: Watchdog) -> Iterator[Finding]:
        """Its own guards, after each step. Whatever they must remember belongs in `watchdog`, which is saved."""
        return iter(())

    def is_sound(self, watchdog: Watchdog) -> bool:
        """Whether the step that was last checked showed no sign of a decline."""
        return True

    def scores(self, measured: Mapping[str, float]) -> dict[str, float]:
        """What `finetune eval` reports, given the held-out loss and metrics."""
        return dict(measured)


def objective_for(config: Config, data: DataFacts) -> Objective[Any]:
    declaration = OBJECTIVES[config.objective]
    objective_class = getattr(importlib.import_module(declaration.module), declaration.class_name)
    needs_reference = objective_class.needs_ref_logprobs is not Objective.needs_ref_logprobs
    if needs_reference and not declaration.traits.reference_passes:
        raise TypeError(f"{declaration.class_name} has `needs_ref_logprobs`, so its traits need `reference_passes=1`.")
    objective: Objective[Any] = objective_class(config, data)
    return objective
