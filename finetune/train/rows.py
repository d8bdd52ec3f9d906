"""Where a step's rows come from. The loop asks a `RowSource` to train on some examples, and knows no more.

A plain source makes rows of the examples themselves. `RowsWithReference` has the model score them before step 1, and
`SampledRows` in `sampled_rows.py` samples their answers. Those in `taught_rows.py` ask a teacher. Every rank is given
all of the examples and works on its own share, so all that runs the model here is a collective.
"""

from __future__ import annotations

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.common.findings import Finding
from finetune.data.examples import Example, Examples, Order, Row
from finetune.guards.watchdog import check_first_margin
from finetune.messages import events
from finetune.model.log_probs import LogProbs, Loss, LossFunction
from finetune.objectives.base import Objective
from finetune.run.reference import read_reference, write_reference
from finetune.scoring.verdict import ByRow, mean_of
from finetune.train.context import Context
from finetune.train.engines.base import Engine, StepResult

# Several steps' rows are scored together, so that a prefix which they share is computed less often.
_ROWS_AT_ONCE = 128
_SECONDS_BETWEEN_SAVES = 120
_SECONDS_BETWEEN_LINES = 20
# The loss of a label that the model gives one chance in two.
_EVEN_ODDS = math.log(2)


class Evaluated(NamedTuple):
    """The `loss` and the metrics on some held-out examples, by name."""

    means: dict[str, float]
    by_row: dict[str, ByRow]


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
        self.order = Order(context.examples, context.config.batch_size, context.config.train.seed)
        self._evaluations: dict[int, Evaluated] = {}

    def attach(self, engine: Engine) -> None:
        """Keep the engine, whose weights are still those of before step 1."""
        self.engine = engine

    def rehearse(self) -> None:
        """Before training, try once whatever a training pass does not cover. Here that is an evaluation."""
        context = self.context
        examples = longest_of(context.held_out if len(context.held_out) else context.examples, 1)
        cache_ref_logprobs(self.engine, self.objective, self.objective.needs_ref_logprobs(examples))
        loss = evaluate_on(self.engine, self.objective, [examples]).means["loss"]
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

    def evaluation_at(self, step: int) -> Evaluated:
        """The weights must be those after that step. The loop and the verdict both ask, and one pass serves both."""
        if step not in self._evaluations:
            self._evaluations[step] = self.evaluate()
        return self._evaluations[step]

    def evaluate(self) -> Evaluated:
        batches = self.context.held_out.batches(self.context.config.batch_size)
        return evaluate_on(self.engine, self.objective, batches)

    def losses_of(self, examples: Sequence[Example]) -> ByRow:
        """How badly the model answers each of these, which need not be of the data. A pair's chosen answer counts."""
        answers = [replace(example, rejected=None) for example in examples]
        log_probs = logprobs_of(self.engine, answers)
        return [(-log_probs[answer.key], answer.supervised_tokens) for answer in answers]


class LabelledRows(RowSource):
    """A classifier's rows. Each one's loss is logged as it is trained, since a wrong label stays hard to learn."""

    def train(self, step: int, examples: Sequence[Example], lr: float) -> tuple[StepResult, int]:
        context = self.context
        places = {id(example): place for place, example in enumerate(examples)}
        log_probs: dict[int, Tensor] = {}

        def recording(found: LogProbs[Example]) -> Loss:
            for row, (tokens,) in found.by_row():
                log_probs[places[id(row)]] = tokens.detach().sum()
            return self.objective.loss(found)

        result = train_on(self.engine, self.objective, examples, lr, recording)
        everyones = _gathered(self.engine, log_probs)
        if context.group.is_main and context.job.mode == "train":
            context.folder.append_label_losses(step, [-everyones[place] for place in range(len(examples))])
        return result, sum(example.tokens for example in examples)

    def hardest(self, count: int) -> dict[int, float]:
        """The mean losses of the hardest examples, by position. A model that has yet to learn finds every row hard."""
        context = self.context
        losses: dict[int, list[float]] = defaultdict(list)
        last_step = self.engine.progress.step
        logged = context.folder.label_losses() if context.group.is_main else {}
        for step in range(last_step // 4 + 1, last_step + 1):
            if step not in logged or not median(logged[step]) < _EVEN_ODDS:
                continue
            for position, loss in zip(self.order.positions(step), logged[step], strict=False):
                losses[position].append(loss)
        means = {position: fmean(each) for position, each in losses.items() if _EVEN_ODDS < fmean(each) < math.inf}
        hardest = sorted(means, key=means.__getitem__, reverse=True)[:count]
        return context.group.all_gather_object({position: means[position] for position in hardest})[0]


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
        batch_size = context.config.batch_size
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


def train_on(
    engine: Engine, objective: Objective[Any], examples: Sequence[Example], lr: float, loss: LossFunction | None = None
) -> StepResult:
    """Examples become rows, rows become packs, and the engine makes one update of them."""
    rows = _rows_of(engine, objective, examples)
    packs = engine.local_packs(rows)
    return engine.step(packs, loss or objective.loss, objective.denominator(rows), lr, objective.metrics)


def evaluate_on(engine: Engine, objective: Objective[Any], batches: Iterable[Sequence[Example]]) -> Evaluated:
    return evaluate_rows(engine, objective, (_rows_of(engine, objective, examples) for examples in batches))


def evaluate_rows(engine: Engine, objective: Objective[Any], batches: Iterable[Sequence[Row]]) -> Evaluated:
    """A mean is the sum over all rows, divided by their total denominator."""
    sums: dict[int, Tensor] = {}  # by a row's number: its loss, and then each metric
    numbers: dict[int, int] = {}  # of the batch's rows, by their `id`
    denominators: list[float] = []

    def row_by_row(log_probs: LogProbs[Any]) -> Loss:
        for row, own in zip(log_probs.rows, log_probs.split(), strict=True):
            loss = objective.loss(own)
            sums[numbers[id(row)]] = torch.stack([loss.value, *(loss.metrics[name] for name in objective.metrics)])
        return Loss(-log_probs.total)

    for rows in batches:
        numbers = {id(row): number for number, row in enumerate(rows, len(denominators))}
        denominators += [objective.denominator([row]) for row in rows]
        engine.evaluate(engine.local_packs(rows), row_by_row)

    everyones = _gathered(engine, sums)
    by_row = {}
    for place, name in enumerate(("loss", *objective.metrics)):
        by_row[name] = [(everyones[number][place], denominator) for number, denominator in enumerate(denominators)]
    return Evaluated({name: mean_of(rows) for name, rows in by_row.items()}, by_row)


def cache_ref_logprobs(engine: Engine, objective: Objective[Any], examples: Sequence[Example]) -> None:
    """Let the model as it now stands be the reference for those of these examples that have none."""
    known = objective.ref_logprobs
    lacking = [example for example in examples if any(sequence.key not in known for sequence in example.sequences)]
    for key, logprob in logprobs_of(engine, lacking).items():
        known.setdefault(key, logprob)


def longest_of(examples: Examples, count: int) -> list[Example]:
    longest_first = np.argsort(-examples.pass_lengths(), kind="stable")
    # Rows on one image would share it, and make a lighter pack than rows on different ones.
    images = examples.column("image")[longest_first]
    is_first = (images == 0) | np.isin(np.arange(len(images)), np.unique(images, return_index=True)[1])
    longest_first = longest_first[np.argsort(~is_first, kind="stable")]
    return [examples[int(index)] for index in longest_first[:count]]


def _rows_of(engine: Engine, objective: Objective[Any], examples: Sequence[Example]) -> list[Any]:
    logprobs = logprobs_of(engine, objective.needs_logprobs(examples))
    return objective.rows(examples, logprobs)


def logprobs_of(engine: Engine, rows: Sequence[Row]) -> dict[int, float]:
    """Each sequence's summed log-probability, by its key."""
    if not rows:
        return {}
    sums: dict[int, Tensor] = {}

    def record(log_probs: LogProbs[Row]) -> Loss:
        keys = [sequence.key for row in log_probs.rows for sequence in row.sequences]
        sums.update(zip(keys, log_probs.by_sequence()[0], strict=True))
        return Loss(-log_probs.total)

    engine.evaluate(engine.local_packs(rows), record)
    return _gathered(engine, sums)


def _gathered(engine: Engine, local: dict[int, Tensor]) -> dict[int, Any]:
    """Every rank's entries, as plain numbers or lists, in one copy from the device."""
    values = torch.stack(list(local.values())).tolist() if local else []
    everyones: dict[int, Any] = {}
    for found in engine.group.all_gather_object(dict(zip(local, values, strict=True))):
        everyones.update(found)
    return everyones
