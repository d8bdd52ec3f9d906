"""The step loop: train on a batch, evaluate and save when either is due, and stop when done or asked to.

Every rank runs it, and all of them reach the same decisions. Only rank 0 writes to the run folder.
"""

from __future__ import annotations

import math
import shlex
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.common.errors import Damaged, GuardError, ScoringError, UsageError
from finetune.data.examples import Example
from finetune.guards.watchdog import scale_collapsed, weights_stuck
from finetune.messages import events
from finetune.run import checkpoints, recovery
from finetune.train.context import Context
from finetune.train.engines.base import StepResult, schedule
from finetune.train.rows import RowSource
from finetune.train.save_state import load_checkpoint, save_checkpoint

# This many values of each tensor show whether the first update changes it.
_VALUES_WATCHED = 4096
_SMALL_CHECKPOINT_GIB = 4
# A smaller rise in the held-out loss can come from one row. The later weights, whose rate has decayed, then win.
_OVERFIT_NATS = 0.05


class Loop:
    def __init__(self, context: Context, source: RowSource, track: Callable[[dict[str, Any]], None]) -> None:
        """`track` gets each line of metrics. The source's engine may already hold a checkpoint's progress."""
        plan = context.plan
        assert plan.steps and plan.steps_per_epoch
        self.context = context
        self.config = context.config
        self.group = context.group
        self.source = source
        self.engine = source.engine
        self.steps = plan.steps
        self.steps_per_epoch = plan.steps_per_epoch
        self.lr_at = schedule(self.config.train, plan.learning_rate, plan.steps)
        self._track = track
        self._saved_at = time.monotonic()
        self._saved_step = self.engine.progress.step
        self._must_see_weights_move = context.guard_is_on("weights_move") and self.engine.progress.updates == 0

    def run(self) -> int:
        """Returns the number of the signal that stopped it, or 0 once training is complete."""
        try:
            return self._run()
        except ScoringError as error:
            raise self._saved_after(error) from None

    def _run(self) -> int:
        progress = self.engine.progress
        if progress.step == 0 or progress.owes_evaluation:
            self.evaluate()
        while not self._is_complete():
            self.step(progress.step + 1)
            is_best = False
            if self._evaluation_is_due():
                is_best = self.evaluate()

            # A signal or a clock may reach one rank before another, so they agree on both.
            signal, is_overdue = self.group.all_reduce_max(self.context.mailbox.stop_requested(), self._save_is_old())
            must_save = signal or self._is_complete() or (is_best and self.config.eval.keep_best)
            if must_save or self._scheduled_save_is_due(bool(is_overdue)):
                self.save()
            if signal and not self._is_complete():
                return int(signal)
        if self.config.eval.keep_best and progress.best_step not in (None, progress.step):
            self._load_best()
        return 0

    def step(self, step: int) -> int:
        """Take optimizer step number `step`, counted from 1, log it, and have it judged. Returns its tokens."""
        started = time.perf_counter()
        examples = self.source.order.step(step)
        lr = self.lr_at(step)
        self.context.seed_dropout(step)
        weights_before = None
        if self._must_see_weights_move and lr > 0:
            weights_before = self._sample_weights()

        result, tokens = self.source.train(step, examples, lr)
        self.engine.progress.step = step

        seconds = time.perf_counter() - started
        line = {"loss": result.loss, "grad_norm": result.grad_norm, "lr": lr, "tokens": tokens, "seconds": seconds}
        self._log(step, {**line, **result.metrics})
        self._check_numbers(step, result, examples)
        self._check_learning(step, result)
        had_gradient = result.applied and (result.grad_norm > 0 or self.source.always_has_gradient)
        if weights_before is not None and had_gradient:
            self._check_weights_moved(step, lr, weights_before)
        return tokens

    def evaluate(self) -> bool:
        """Log the held-out loss, if there is such data. True if these weights are the best trained ones so far."""
        if not len(self.context.held_out):
            return False
        progress = self.engine.progress
        progress.owes_evaluation = True
        measured = self.source.evaluation_at(progress.step).means
        progress.owes_evaluation = False
        self._log(progress.step, {f"eval_{name}": value for name, value in measured.items()})
        if progress.step == 0:
            return False

        best_so_far = math.inf if progress.best_loss is None else progress.best_loss
        if measured["loss"] < best_so_far:
            progress.best_loss = measured["loss"]
            progress.evaluations_since_best = 0
        else:
            progress.evaluations_since_best += 1
            is_near_best = self.config.eval.keep_best == "auto" and measured["loss"] < best_so_far + _OVERFIT_NATS
            if not is_near_best:
                return False
        progress.best_step = progress.step
        return True

    def save(self) -> None:
        """Write a checkpoint, and delete those that are no longer to be kept."""
        progress = self.engine.progress
        folder = self.context.folder
        if self.group.is_main:
            folder.sync_metrics()  # so that no checkpoint is ahead of the log
        state = {
            "layout": checkpoints.optimizer_layout(self.config.train.optimizer, self.context.plan),
            "job": self.context.job.id,
            "peak_lr": self.context.plan.learning_rate,
            "keeps_best": bool(self.config.eval.keep_best),
        }
        save_checkpoint(self.engine, self._checkpoint(progress.step), state, folder.metrics_file)
        if self.group.is_main:
            spared = []
            if self.config.eval.keep_best:
                spared.append(progress.best_step)
            if not self._is_complete():
                spared.append(progress.watchdog.good_step)
            checkpoints.prune(folder.checkpoints, self.config.train.keep_checkpoints, spared, self.context.job.id)
        self._saved_at = time.monotonic()
        self._saved_step = progress.step
        self.context.report_peak_memory()

    def _load_best(self) -> None:
        best = self._checkpoint(self.engine.progress.best_step)
        if self.group.is_main:
            try:
                recovery.verify(self.context.folder, best, self.context.job)
            except Damaged as damage:
                raise UsageError(damage.what, checkpoints.WITHOUT_BEST, damage.evidence) from None
        load_checkpoint(self.engine, best, weights_only=True)

    def _checkpoint(self, step: int | None) -> Path:
        return self.context.folder.checkpoints / f"step-{step}"

    def _log(self, step: int, values: dict[str, float]) -> None:
        """A number that is not finite is written as null, since JSON has no other way to say it."""
        if not self.group.is_main:
            return
        line: dict[str, Any] = {"step": step}
        for name, value in values.items():
            line[name] = value if math.isfinite(value) else None
        self.context.folder.append_metrics(line)
        self.context.tell(events.Metrics(line))
        self._track(line)

    # What is due.

    def _is_complete(self) -> bool:
        progress = self.engine.progress
        patience = self.config.eval.patience
        out_of_patience = patience is not None and progress.evaluations_since_best >= patience
        return progress.step >= self.steps or out_of_patience

    def _evaluation_is_due(self) -> bool:
        step = self.engine.progress.step
        settings = self.config.eval
        if step == self.steps:
            return True
        if settings.per_epoch:
            due_before = (step - 1) * settings.per_epoch // self.steps_per_epoch
            due_now = step * settings.per_epoch // self.steps_per_epoch
            return due_now > due_before
        return settings.every is not None and step % settings.every == 0

    def _save_is_old(self) -> bool:
        minutes = self.config.train.save_minutes
        return minutes is not None and time.monotonic() - self._saved_at > 60 * minutes

    def _scheduled_save_is_due(self, is_overdue: bool) -> bool:
        progress = self.engine.progress
        if self.context.guard_is_on("divergence") and not progress.watchdog.trusts(progress.step):
            return False  # it would push out the last good checkpoint
        if is_overdue:
            return True
        if self.config.train.save_every is not None:
            return progress.step % self.config.train.save_every == 0
        # At steps 1, 2, 4, 8 and so on, a run that can get worse gets a checkpoint to go back to.
        is_cheap = self.context.plan.memory.checkpoint_gib < _SMALL_CHECKPOINT_GIB
        return self.config.traits.may_degrade and is_cheap and progress.step.bit_count() == 1

    # Guards.

    def _check_numbers(self, step: int, result: StepResult, examples: Sequence[Example]) -> None:
        origins = [example.origin for example in examples]
        if self.engine.precision.loss_scaling and not result.applied and math.isfinite(result.loss):
            self.context.enforce([scale_collapsed(step, origins)])
        findings = self.engine.progress.watchdog.observe(
            step,
            result.loss,
            result.grad_norm,
            origins,
            last=step == self.steps,
            judges_loss=self.context.objective.loss_shows_divergence,
        )
        self.context.enforce(findings)

    def _check_learning(self, step: int, result: StepResult) -> None:
        """The objective's own guards. They stop a run some steps after it went wrong, so it needs an earlier state."""
        watchdog = self.engine.progress.watchdog
        findings = self.source.check(step, result)
        if not self.config.traits.may_degrade:
            self.context.enforce(findings)
            return
        # A step's numbers are those of the weights before it.
        follows_checkpoint = step > 1 and self._saved_step == step - 1
        if follows_checkpoint and self.context.objective.is_sound(watchdog):
            watchdog.good_step = self._saved_step
        try:
            self.context.enforce(findings)
        except GuardError as error:
            if watchdog.good_step:
                way_on = self._how_to_go_on(watchdog.good_step)
                advice = f"The last good checkpoint is step {watchdog.good_step}. To go on from it, add {way_on}."
            else:
                advice = "No checkpoint was seen to be good, so start again with a new output."
            raise GuardError(error.what, f"{error.fix}\n{advice}", error.evidence, error.guard) from None

    def _saved_after(self, error: ScoringError) -> ScoringError:
        """A reward has failed. The steps so far are saved, and the error then says how to go on from them."""
        step = self.engine.progress.step
        if step == 0:
            return error
        if step != self._saved_step:
            self.save()
        fix = (
            "If the cause has passed, the same command resumes. A changed function makes another job; "
            f"to go on from these weights with it, add {self._how_to_go_on(step)}."
        )
        return ScoringError(error.what, fix, error.evidence)

    def _how_to_go_on(self, step: int) -> str:
        return f"model.name={shlex.quote(str(self._checkpoint(step)))} and a new output"

    def _check_weights_moved(self, step: int, lr: float, before: list[Tensor]) -> None:
        self._must_see_weights_move = False
        moved_here = not all(map(torch.equal, before, self._sample_weights()))
        if not self.group.any(moved_here):
            self.context.enforce([weights_stuck(step, lr)])

    def _sample_weights(self) -> list[Tensor]:
        """Evenly spread values of each master. The stride is odd, so that it does not stay in one column."""
        samples = []
        for master in self.engine.local_masters():
            stride = master.numel() // _VALUES_WATCHED | 1
            samples.append(master.detach().flatten()[::stride].clone())
        return samples
