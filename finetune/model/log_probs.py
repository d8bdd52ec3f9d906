"""What a forward pass yields, and what a loss function makes of it. Objectives and engines meet only here."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from finetune.data.examples import Row

R = TypeVar("R", bound=Row)


class Likeliest(NamedTuple):
    """The tokens that the model expects most at each supervised one. Both are [supervised tokens, k]."""

    ids: Tensor
    log_probs: Tensor
    """Without a gradient."""


@dataclass(frozen=True)
class LogProbs(Generic[R]):
    """The model's log-probability of each supervised token of some whole rows, in fp32.

    Under `Example.soft_targets`, a token's value is the mean log-probability under those: a negative cross-entropy.
    """

    rows: Sequence[R]
    tokens: Tensor
    """[supervised tokens]: row by row, and within a row sequence by sequence."""
    total: Tensor
    """Their sum. If a loss needs nothing else, a head that is being trained need not compute its logits twice."""
    likeliest: Likeliest | None = None
    """Set if `Network.top_k` is."""

    def split(self) -> Iterator[LogProbs[R]]:
        """Each row by itself."""
        start = 0
        for row in self.rows:
            own = slice(start, start + sum(sequence.supervised_tokens for sequence in row.sequences))
            likeliest = self.likeliest and Likeliest(self.likeliest.ids[own], self.likeliest.log_probs[own])
            yield LogProbs([row], self.tokens[own], self.tokens[own].sum(), likeliest)
            start = own.stop

    def by_row(self) -> Iterator[tuple[R, list[Tensor]]]:
        """Each row, with a tensor of [supervised tokens] for each of its sequences."""
        counts = [sequence.supervised_tokens for row in self.rows for sequence in row.sequences]
        by_sequence = iter(self.tokens.split(counts))
        for row in self.rows:
            yield row, [next(by_sequence) for _ in row.sequences]

    def by_sequence(self) -> tuple[Tensor, Tensor]:
        """[sequences], in the rows' order: each one's sum over its supervised tokens, and its mean."""
        counts = [sequence.supervised_tokens for row in self.rows for sequence in row.sequences]
        sums = torch.stack([tokens.sum() for tokens in self.tokens.split(counts)])
        return sums, sums / sums.new_tensor(counts)


class Loss(NamedTuple):
    """Sums over the rows of one pass. The engine adds up the passes of all ranks, and then divides."""

    value: Tensor
    metrics: Mapping[str, Tensor] = {}


LossFunction = Callable[[LogProbs[Any]], Loss]


def negative_log_likelihood(log_probs: LogProbs[Any]) -> Loss:
    return Loss(-log_probs.total)


def weighted_likelihood(log_probs: LogProbs[Any]) -> Loss:
    """With unequal weights for the sequences, as a preference has them, to prove that path through the head."""
    counts = [sequence.supervised_tokens for row in log_probs.rows for sequence in row.sequences]
    sums = log_probs.by_sequence()[0]
    return Loss(-(sums * sums.new_tensor([(2 + count % 3) / 3 for count in counts])).sum())
