"""An objective's loss and metrics from log-probabilities that were taken apart, since two models never fit at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from finetune.data.examples import Example
from finetune.data.packs import pack_all
from finetune.errors import is_out_of_memory
from finetune.model.log_probs import LogProbs
from finetune.model.network import Network
from finetune.objectives.base import Objective


@torch.no_grad()
def token_scores(network: Network, examples: Sequence[Example]) -> dict[int, Tensor]:
    """The log-probabilities of each sequence's supervised tokens, by its key."""
    scores: dict[int, Tensor] = {}
    packing, longest = network.execution.packing, max(len(each.ids) for row in examples for each in row.sequences)
    if longest > (network.facts.rope_threshold or longest):  # each is then rotated in its own way
        packing = replace(packing, share_prefix=False)
    waiting = pack_all(examples, packing)
    while waiting:
        pack = waiting.pop()
        try:
            by_row = list(network.log_probs(pack)[0].by_row())
        except RuntimeError as error:
            if not is_out_of_memory(str(error)) or len(pack.rows) == 1:
                raise
            half = len(pack.rows) // 2
            waiting += [*pack_all(pack.rows[:half], packing), *pack_all(pack.rows[half:], packing)]
            continue
        for row, tensors in by_row:
            scores |= {each.key: tensor.cpu() for each, tensor in zip(row.sequences, tensors, strict=True)}
    return scores


def judge(
    objective: Objective[Any], batches: Sequence[Sequence[Example]], scores: dict[int, Tensor]
) -> dict[str, float]:
    """The loss and the metrics, as training takes them on held-out data."""
    totals, rows_seen = dict.fromkeys(("loss", *objective.metrics), 0.0), 0.0
    for examples in batches:
        rows = objective.rows(
            examples, {each.key: scores[each.key].sum().item() for each in objective.needs_logprobs(examples)}
        )
        tokens = torch.cat([scores[each.key] for row in rows for each in row.sequences])
        loss = objective.loss(LogProbs(rows, tokens, tokens.sum()))
        for name, value in {"loss": loss.value, **loss.metrics}.items():
            totals[name] += value.item()
        rows_seen += objective.denominator(rows)
    return {name: total / rows_seen for name, total in totals.items()}
