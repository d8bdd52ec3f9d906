"""`train.lr=search`: short trials from the first weights, of which the lowest held-out loss chooses the rate.

The rates lie on a grid around the usual one. The search tries that, and walks up or else down while the loss falls. A
short run does best at a higher rate than a long one, so a trial runs at a multiple of the rate that it stands for.
"""

from __future__ import annotations

import math

from finetune.common.files import remove
from finetune.common.stored import cached_record, write_record
from finetune.messages import events
from finetune.plan.defaults import HIGHEST_RATE, LENGTH_EXPONENT
from finetune.run.checkpoints import read_progress
from finetune.train.engines.base import schedule
from finetune.train.rows import RowSource, evaluate_on, train_on
from finetune.train.save_state import load_checkpoint, save_checkpoint

_GRID_STEP = math.sqrt(10)
# Four trials of a sixteenth each are a quarter of the run. With their evaluations they stay under a third.
_MOST_TRIALS, _STEPS_PER_TRIAL_STEP = 4, 16
# Ranks and devices round differently, which must not decide between two trials.
_DIGITS = 4


def search_rate(source: RowSource) -> float:
    """Leaves the engine as it found it, which must be as before step 1. A collective."""
    context = source.context
    search = _Search(source)
    resume = context.job.resume if context.group.is_main else None
    # Once the run has begun, its rate stands, whatever has become of the trials' file.
    rate = context.group.all_gather_object(read_progress(resume).peak_lr if resume else None)[0]
    if rate is None:
        context.enter("searching")
        rate = search.run()
    context.tell(events.Searched(rate, sorted(search.trials, key=lambda trial: trial.lr)))
    return rate


class _Search:
    def __init__(self, source: RowSource) -> None:
        self._source = source
        self._context = context = source.context
        assert context.plan.steps
        self._run_steps = context.plan.steps
        self._steps = max(self._run_steps // _STEPS_PER_TRIAL_STEP, 1)
        self._file = context.folder.path / "search.json"
        self._first_state = context.folder.checkpoints / ".step-0.partial"  # a leftover of that name is cleared away
        self._has_saved = False

        stored = None
        if context.group.is_main:
            stored = cached_record(self._file, lambda record: [events.Trial(**each) for each in record[context.job.id]])
        self.trials: list[events.Trial] = context.group.all_gather_object(stored)[0] or []

    def run(self) -> float:
        most = min(_MOST_TRIALS, self._run_steps // 3 // self._steps)
        losses = {0: self._loss_at(0)}  # by place on the grid
        while len(losses) < most:
            best = _best_of(losses)
            untried = [place for place in (best + 1, best - 1) if place not in losses]
            untried = [place for place in untried if self._rate_at(place) <= HIGHEST_RATE]
            if not untried:
                break
            losses[untried[0]] = self._loss_at(untried[0])
        if self._context.group.is_main:
            remove(self._first_state)
        return self._rate_at(_best_of(losses))

    def _rate_at(self, place: int) -> float:
        return float(f"{self._context.plan.learning_rate * _GRID_STEP**place:.1g}")

    def _loss_at(self, place: int) -> float:
        """From an earlier attempt's trial, if there is one."""
        context = self._context
        rate = self._rate_at(place)
        trial = next((trial for trial in self.trials if trial.lr == rate), None)
        if trial is None:
            trial = self._try(rate)
            self.trials.append(trial)
            if context.group.is_main:
                write_record(self._file, {context.job.id: [vars(each) for each in self.trials]})
        context.tell(events.Tried(trial))
        return math.inf if trial.loss is None else float(f"{trial.loss:.{_DIGITS}g}")

    def _try(self, rate: float) -> events.Trial:
        context = self._context
        engine = self._source.engine
        if not self._has_saved:
            save_checkpoint(engine, self._first_state, {})
            self._has_saved = True

        peak = rate * (self._run_steps / self._steps) ** LENGTH_EXPONENT
        train = context.config.train
        warmup = train.warmup if train.warmup < 1 else min(train.warmup / self._run_steps, 0.5)
        lr_at = schedule(train.replace(warmup=warmup), peak, self._steps)
        for step in range(1, self._steps + 1):
            context.seed_dropout(step)
            train_on(engine, context.objective, self._source.order.step(step), lr_at(step))

        # Whole batches, as the reference was scored, from all over the file: one for every two steps.
        batches = list(context.held_out.batches(context.config.batch_size))
        stride = math.ceil(len(batches) / math.ceil(self._steps / 2))
        loss = evaluate_on(engine, context.objective, batches[::stride]).means["loss"]

        engine.reset()
        load_checkpoint(engine, self._first_state)
        return events.Trial(rate, peak, self._steps, loss if math.isfinite(loss) else None)


def _best_of(losses: dict[int, float]) -> int:
    """Of equal losses, the one nearest to the usual rate."""
    return min(losses, key=lambda place: (losses[place], abs(place)))
