"""The step loop."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from finetune.data.examples import Example, Order
from finetune.guards.watchdog import scale_collapsed, weights_stuck
from finetune.run import checkpoints
from finetune.train.context import Context
from finetune.train.engines.base import Engine, Outcome
from finetune.train.engines.optimizer import schedule
from finetune.train.save_state import load_checkpoint, save_checkpoint

_VALUES_WATCHED = 4096


class Loop:
    def __init__(self, context: Context, engine: Engine, track: Callable[[dict[str, Any]], None]) -> None:
        self.context, self.engine, self.config, self.group = context, engine, context.config, context.group
        assert context.plan.steps and context.plan.steps_per_epoch
        self.steps, self.steps_per_epoch = context.plan.steps, context.plan.steps_per_epoch
        self.order = Order(context.examples, self.config.train.batch_size, self.config.train.seed)
        self.rate = schedule(self.config.train, self.config.learning_rate, self.steps)
        self._track = track
        self._saved_at = time.monotonic()
        self._seen_to_move = engine.progress.updates > 0 or not context.guards("weights_move")

    def run(self) -> int:
        """Returns the signal that stopped it, or 0 once training is complete."""
        progress, train = self.engine.progress, self.config.train
        if progress.step == 0:
            self.evaluate()
        while not self._is_complete():
            self.step(progress.step + 1)
            is_best = self._evaluation_due() and self.evaluate() and self.config.eval.keep_best
            is_old = time.monotonic() - self._saved_at > 60 * (train.save_minutes or math.inf)
            signal, overdue = self.group.largest(self.context.mailbox.stop_requested(), is_old)
            scheduled = overdue or progress.step % (train.save_every or math.inf) == 0
            trusted = progress.watchdog.trusts(progress.step) or not self.context.guards("divergence")
            if signal or is_best or self._is_complete() or (scheduled and trusted):
                self.save()
            if signal and not self._is_complete():
                return int(signal)
        if self.config.eval.keep_best and progress.best_step not in (None, progress.step):
            load_checkpoint(
                self.engine, self.context.folder.checkpoints / f"step-{progress.best_step}", weights_only=True
            )
        return 0

    def step(self, step: int) -> None:
        started = time.perf_counter()
        examples, rate = self.order.step(step), self.rate(step)
        if self.config.lora.dropout:  # the only randomness in a step, so that no generator needs saving
            torch.manual_seed(hash((self.config.train.seed, step, self.group.rank)))
        before = None if self._seen_to_move or not rate else self._sample_weights()
        outcome = self.engine.step(examples, rate)
        self.engine.progress.step = step
        tokens, seconds = sum(len(example.ids) for example in examples), time.perf_counter() - started
        self._record(step=step, **outcome._asdict(), lr=rate, tokens=tokens, seconds=seconds)
        self._watch(step, outcome, examples)
        if before is not None and outcome.applied:
            self._seen_to_move = True
            if not self.group.anywhere(not all(map(torch.equal, before, self._sample_weights()))):
                self.context.enforce([weights_stuck(step, rate)])

    def evaluate(self) -> bool:
        """True if these weights are the best trained ones so far."""
        if not len(self.context.held_out):
            return False
        progress, loss = self.engine.progress, self.engine.evaluate(self._held_out_batches())
        self._record(step=progress.step, eval_loss=loss)
        if progress.step and loss < (math.inf if progress.best_loss is None else progress.best_loss):
            progress.best_step, progress.best_loss, progress.evaluations_since_best = progress.step, loss, 0
            return True
        progress.evaluations_since_best += bool(progress.step)
        return False

    def save(self) -> None:
        progress, folder = self.engine.progress, self.context.folder
        if self.group.leads:
            folder.sync_metrics()
        layout = checkpoints.optimizer_layout(self.config.train.optimizer, self.context.plan)
        save_checkpoint(self.engine, folder.checkpoints / f"step-{progress.step}", layout)
        if self.group.leads:
            best = progress.best_step if self.config.eval.keep_best else None
            checkpoints.prune(folder.checkpoints, self.config.train.keep_checkpoints, best)
        self._saved_at = time.monotonic()
        self.context.tell("memory", peak_gib=self.context.peak_memory_gib())

    def _is_complete(self) -> bool:
        progress = self.engine.progress
        return progress.step >= self.steps or progress.evaluations_since_best >= (self.config.eval.patience or math.inf)

    def _evaluation_due(self) -> bool:
        step, every, per_epoch = self.engine.progress.step, self.config.eval.every, self.config.eval.per_epoch or 0
        crosses_a_mark = step * per_epoch // self.steps_per_epoch > (step - 1) * per_epoch // self.steps_per_epoch
        return step == self.steps or crosses_a_mark or step % (every or math.inf) == 0

    def _held_out_batches(self) -> Iterator[Sequence[Example]]:
        held_out, size = self.context.held_out, self.config.train.batch_size
        for start in range(0, len(held_out), size):
            yield [held_out[index] for index in range(start, min(start + size, len(held_out)))]

    def _watch(self, step: int, outcome: Outcome, examples: Sequence[Example]) -> None:
        rows = [example.origin for example in examples]
        if self.engine.precision.loss_scaling and not outcome.applied and math.isfinite(outcome.loss):
            self.context.enforce([scale_collapsed(step, rows)])
        self.context.enforce(self.engine.progress.watchdog.observe(step, *outcome, rows, last=step == self.steps))

    def _sample_weights(self) -> list[Tensor]:
        masters = [master.detach().flatten() for master in self.engine.own_masters()]
        return [master[:: len(master) // _VALUES_WATCHED | 1].clone() for master in masters]

    def _record(self, **line: float) -> None:
        """A non-finite number is written as null, since JSON has no other way to say it."""
        if self.group.leads:
            metrics = {name: value if math.isfinite(value) else None for name, value in line.items()}
            self.context.folder.append_metrics(metrics)
            self.context.tell("metrics", metrics=metrics)
            self._track(metrics)
