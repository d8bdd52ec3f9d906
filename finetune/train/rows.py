"""Where a step's rows come from. The loop asks a `RowSource` to train on some examples, and knows no more.

A plain source makes rows of the examples themselves. `RowsWithReference` has the model score them before step 1, and
`SampledRows` in `sampled_rows.py` samples their answers. Every rank is given all of the examples and works on its own
share, so all that runs the model here is a collective.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from finetune.common.findings import Finding
from finetune.data.examples import Example, Examples, Order
from finetune.guards.watchdog import check_first_margin
from finetune.messages import events
from finetune.model.log_probs import LogProbs, Loss
from finetune.objectives.base import Objective
from finetune.run.reference import read_reference, write_reference
from finetune.train.context import Context
from finetune.train.engines.base import Engine, StepResult

# Several steps' rows are scored together, so that a prefix which they share is computed less often.
_ROWS_AT_ONCE = 128
_SECONDS_BETWEEN_SAVES = 120
_SECONDS_BETWEEN_LINES = 20


class RowSource:
    """Turns each step's examples into an update.

    `attach`, `rehearse` and `start` run once, in that order. `train` and `check` run at each step, and `evaluate`
    whenever it is due.
    """

    always_has_gradient = True
    engine: Engine

    def __init__(self, context: Context) -> None:
        """This runs before the model is loaded, so it is the place for whatever can fail early."""
        self.context = context
        self.objective = context.objective
        self.order = Order(context.examples, context.config.train.batch_size, context.config.train.seed)

    def attach(self, engine: Engine) -> None:
        """Keep the engine, whose weights are still those of before step 1."""
        self.engine = engine

    def rehearse(self) -> None:
        """Before training, try once whatever a training pass does not cover. Here that is an evaluation."""
        context = self.context
        examples = longest_of(context.held_out if len(context.held_out) else context.examples, 1)
        cache_ref_logprobs(self.engine, self.objective, self.objective.needs_ref_logprobs(examples))
        loss = evaluate_on(self.engine, self.objective, [examples])["loss"]
        self.objective.ref_logprobs.clear()
        if not math.isfinite(loss):
            context.enforce(
                [Finding("rehearsal", "Evaluation fails.", f"its loss is {loss}", "Check the held-out data.")]
            )

    def start(self) -> None:
        """Prepare for step 1. The model is still as it began, since a checkpoint is loaded only after this."""

    def train(self, step: int, examples: Sequence[Example], lr: float) -> tuple[StepResult, int]:
        """Make one update. Also returns the number of tokens in it."""
        result = train_on(self.engine, self.objective, examples, lr)
        return result, sum(example.tokens for example in examples)

    def check(self, step: int, result: StepResult) -> list[Finding]:
        """Return what the objective's guards find in this step."""
        return list(self.objective.check(step, result.metrics, self.engine.progress.watchdog))

    def evaluate(self) -> dict[str, float]:
        """The `loss` and the metrics on the held-out examples."""
        batches = self.context.held_out.batches(self.context.config.train.batch_size)
        return evaluate_on(self.engine, self.objective, batches)


class RowsWithReference(RowSource):
    """Before step 1, the model scores all that the run will compare it with later."""

    def start(self) -> None:
        context = self.context
        job = context.job
        keeps_file = context.group.is_main and job.mode == "train"
        # What an earlier attempt has stored is used as it is.
        stored = read_reference(job.output, job.id) if keeps_file else {}
        ref_logprobs = context.group.all_gather_object(stored)[0]
        self.objective.ref_logprobs = ref_logprobs
        known_before = len(ref_logprobs)

        context.enter("reference")
        saved_at = reported_at = time.monotonic()
        for share_done, examples in self._chunks():
            cache_ref_logprobs(self.engine, self.objective, examples)
            if keeps_file and time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                write_reference(job.output, job.id, ref_logprobs)
                saved_at = time.monotonic()
            if time.monotonic() - reported_at > _SECONDS_BETWEEN_LINES:
                context.tell(events.ReferenceProgress(share_done))
                reported_at = time.monotonic()
        if keeps_file and len(ref_logprobs) > known_before:
            write_reference(job.output, job.id, ref_logprobs)

    def check(self, step: int, result: StepResult) -> list[Finding]:
        findings = super().check(step, result)
        metric = self.objective.zero_at_reference
        if step == 1 and metric and not self.context.config.lora.dropout:
            findings += check_first_margin(result.loss, result.metrics[metric], self.engine.precision.compute)
        return findings

    def _chunks(self) -> Iterator[tuple[float, Sequence[Example]]]:
        """Yield the fraction done and the examples to score. Step 1 is alone, so that it is packed as in training."""
        context = self.context
        batch_size = context.config.train.batch_size
        assert context.plan.steps and context.plan.steps_per_epoch
        steps = context.plan.steps
        if not context.config.traits.extra_passes:  # later epochs then need the same sequences as the first
            steps = min(steps, context.plan.steps_per_epoch)
        batches: Iterator[list[Example]] = map(self.order.step, range(1, steps + 1))
        total = steps
        if context.job.mode == "train":
            batches = itertools.chain(batches, context.held_out.batches(batch_size))
            total += math.ceil(len(context.held_out) / batch_size)

        chunk: list[Example] = []
        for number, batch in enumerate(batches, 1):
            chunk += self.objective.needs_ref_logprobs(batch)
            if number in (1, total) or len(chunk) >= _ROWS_AT_ONCE * context.group.size:
                yield number / total, chunk
                chunk = []


def train_on(engine: Engine, objective: Objective[Any], examples: Sequence[Example], lr: float) -> StepResult:
    """Examples become rows, rows become packs, and the engine makes one update of them."""
    rows = _rows_of(engine, objective, examples)
    packs = engine.local_packs(rows)
    return engine.step(packs, objective.loss, objective.denominator(rows), lr, objective.metrics)


def evaluate_on(engine: Engine, objective: Objective[Any], batches: Iterable[Sequence[Example]]) -> dict[str, float]:
    """Sum the `loss` and the metrics over the batches, and divide them by the batches' total denominator."""
    names = ("loss", *objective.metrics)
    sums = torch.zeros(len(names), device=engine.group.device)
    denominator = 0.0
    for examples in batches:
        rows = _rows_of(engine, objective, examples)
        denominator += objective.denominator(rows)
        sums += engine.evaluate(engine.local_packs(rows), objective.loss, objective.metrics)
    totals = engine.group.all_reduce(sums).tolist()
    return {name: total / denominator for name, total in zip(names, totals, strict=True)}


def cache_ref_logprobs(engine: Engine, objective: Objective[Any], examples: Sequence[Example]) -> None:
    """Let the model as it now stands be the reference for those of these examples that have none."""
    known = objective.ref_logprobs
    lacking = [example for example in examples if any(sequence.key not in known for sequence in example.sequences)]
    for key, logprob in _logprobs_of(engine, lacking).items():
        known.setdefault(key, logprob)


def longest_of(examples: Examples, count: int) -> list[Example]:
    longest_first = np.argsort(-examples.pass_lengths(), kind="stable")
    return [examples[int(index)] for index in longest_first[:count]]


def _rows_of(engine: Engine, objective: Objective[Any], examples: Sequence[Example]) -> list[Any]:
    logprobs = _logprobs_of(engine, objective.needs_logprobs(examples))
    return objective.rows(examples, logprobs)


def _logprobs_of(engine: Engine, examples: Sequence[Example]) -> dict[int, float]:
    """Each sequence's summed log-probability, by its key."""
    if not examples:
        return {}
    keys: list[int] = []
    sums: list[torch.Tensor] = []

    def record(log_probs: LogProbs[Example]) -> Loss:
        keys.extend(sequence.key for row in log_probs.rows for sequence in row.sequences)
        sums.append(log_probs.by_sequence()[0])
        return Loss(-log_probs.total)

    engine.evaluate(engine.local_packs(examples), record)
    local = {}
    if sums:
        local = dict(zip(keys, torch.cat(sums).tolist(), strict=True))
    everyones: dict[int, float] = {}
    for found in engine.group.all_gather_object(local):
        everyones.update(found)
    return everyones
