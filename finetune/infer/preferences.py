"""A preference run's loss and accuracy, beside those of the model that it started from, which is its reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from finetune.data.examples import Example
from finetune.data.packs import pack_all
from finetune.model.log_probs import LogProbs
from finetune.model.network import Network
from finetune.objectives.base import Objective


@torch.no_grad()
def token_scores(network: Network, examples: Sequence[Example]) -> dict[int, Tensor]:
    """The log-probabilities of each sequence's supervised tokens, by its key."""
    scores: dict[int, Tensor] = {}
    for pack in pack_all(examples, network.execution.packing):
        for row, tensors in network.log_probs(pack)[0].by_row():
            scores |= {each.key: tensor.cpu() for each, tensor in zip(row.sequences, tensors, strict=True)}
    return scores


def judge(
    objective: Objective[Any], batches: Sequence[Sequence[Example]], scores: dict[int, Tensor]
) -> dict[str, float]:
    """The loss and the metrics, as training takes them on held-out data."""
    totals, rows_seen = dict.fromkeys(("loss", *objective.metrics), 0.0), 0.0
    for examples in batches:
        rows = objective.rows(
            examples, {each.key: scores[each.key].sum().item() for each in objective.scored_first(examples)}
        )
        tokens = torch.cat([scores[each.key] for row in rows for each in row.sequences])
        loss = objective.loss(LogProbs(rows, tokens, tokens.sum()))
        for name, value in {"loss": loss.value, **loss.metrics}.items():
            totals[name] += value.item()
        rows_seen += objective.denominator(rows)
    return {name: total / rows_seen for name, total in totals.items()}
