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

from finetune.data.examples import Example, Order
from finetune.errors import Damaged, GuardError, ScoringError, UsageError
from finetune.guards.watchdog import check_first_margin, scale_collapsed, weights_stuck
from finetune.run import checkpoints, events, recovery
from finetune.train.context import Context
from finetune.train.engines.base import Engine, StepResult
from finetune.train.engines.optimizer import schedule
from finetune.train.rollouts import Rollouts
from finetune.train.save_state import load_checkpoint, save_checkpoint
from finetune.train.steps import evaluate_on, train_on

# Of each tensor, to see whether the first update changes it.
_VALUES_WATCHED = 4096
# These stop a run some steps after it went wrong, so they need a checkpoint from before.
_GUARDS_OF_A_DECLINE = ("collapse", "no_gradient", "cut_off", "repetition")
_SMALL_CHECKPOINT_GIB = 4


class Loop:
    def __init__(
        self,
        context: Context,
        engine: Engine,
        track: Callable[[dict[str, Any]], None],
        rollouts: Rollouts | None = None,
    ) -> None:
        """`track` gets each line of metrics. The engine may already hold a checkpoint's progress."""
        config, plan = context.config, context.plan
        assert plan.steps and plan.steps_per_epoch
        self.context = context
        self.engine = engine
        self.rollouts = rollouts
        self.config = config
        self.group = context.group
        self.steps = plan.steps
        self.steps_per_epoch = plan.steps_per_epoch
        self.order = Order(context.examples, config.train.batch_size, config.train.seed)
        self.lr_at = schedule(config.train, config.learning_rate, plan.steps)
        self._track = track
        self._saved_at, self._saved_step = time.monotonic(), engine.progress.step
        self._must_see_weights_move = context.guard_is_on("weights_move") and engine.progress.updates == 0

    def run(self) -> int:
        """Returns the number of the signal that stopped it, or 0 once training is complete."""
        try:
            return self._run()
        except ScoringError as error:
            if not (step := self.engine.progress.step):
                raise
            if step != self._saved_step:
                self.save()
            fix = (
                "If the cause has passed, the same command resumes. A changed function makes another job; "
                f"to go on from these weights with it, add {self._going_on_from(step)}."
            )
            raise ScoringError(error.what, fix, error.evidence) from None
        except GuardError as error:
            if error.guard not in _GUARDS_OF_A_DECLINE:
                raise
            if good := self.engine.progress.watchdog.good_step:
                fix = f"The last good checkpoint is step {good}. To go on from it, add {self._going_on_from(good)}."
            else:
                fix = "No checkpoint was seen to be good, so start again with a new output."
            raise GuardError(error.what, f"{error.fix}\n{fix}", error.evidence, error.guard) from None

    def _going_on_from(self, step: int) -> str:
        checkpoint = self.context.folder.checkpoints / f"step-{step}"
        return f"model.name={shlex.quote(str(checkpoint))} and a new output"

    def _run(self) -> int:
        progress = self.engine.progress
        if progress.step == 0 or progress.owes_evaluation:
            self.evaluate()
        while not self._is_complete():
            self.step(progress.step + 1)
            is_best = self.evaluate() if self._evaluation_is_due() else False
            # A signal or a clock may reach one rank before another, so they agree on both.
            signal, is_overdue = self.group.all_reduce_max(self.context.mailbox.stop_requested(), self._save_is_old())
            must_save = signal or self._is_complete() or (is_best and self.config.eval.keep_best)
            if must_save or self._scheduled_save_is_due(bool(is_overdue)):
                self.save()
            if signal and not self._is_complete():
                return int(signal)
        if self.config.eval.keep_best and progress.best_step not in (None, progress.step):
            best = self.context.folder.checkpoints / f"step-{progress.best_step}"
            if self.group.leads:
                self._verify_best(best)
            load_checkpoint(self.engine, best, weights_only=True)
        return 0

    def step(self, step: int) -> int:
        """Take optimizer step number `step`, counted from 1, log it, and have it judged. Returns its tokens."""
        started = time.perf_counter()
        examples = self.order.step(step)
        lr = self.lr_at(step)
        if self.config.lora.dropout:  # the only randomness in a step, so that no generator needs saving
            torch.manual_seed(hash((self.config.train.seed, step, self.group.rank)))
        weights_before = self._sample_weights() if self._must_see_weights_move and lr > 0 else None

        if self.rollouts:
            result, tokens = self.rollouts.train(examples, step, lr)
        else:
            result = train_on(self.engine, self.context.objective, examples, lr)
            tokens = sum(example.tokens for example in examples)
        self.engine.progress.step = step

        seconds = time.perf_counter() - started
        self._log(
            step=step, loss=result.loss, grad_norm=result.grad_norm, lr=lr, tokens=tokens, seconds=seconds,
            **result.metrics,
        )  # fmt: skip
        self._check_numbers(step, result, examples)
        if weights_before is not None and result.applied and (result.grad_norm or not self.rollouts):
            self._check_weights_moved(step, lr, weights_before)
        return tokens

    def evaluate(self) -> bool:
        """Log the held-out loss, if there is such data. True if these weights are the best trained ones so far."""
        if not len(self.context.held_out):
            return False
        progress = self.engine.progress
        batches = self.context.held_out.batches(self.config.train.batch_size)
        progress.owes_evaluation = True
        found = self.rollouts.evaluate() if self.rollouts else evaluate_on(self.engine, self.context.objective, batches)
        progress.owes_evaluation = False
        loss = found["loss"]
        self._log(step=progress.step, **{f"eval_{name}": value for name, value in found.items()})
        if progress.step == 0:
            return False
        is_best = loss < (math.inf if progress.best_loss is None else progress.best_loss)
        if is_best:
            progress.best_step = progress.step
            progress.best_loss = loss
        progress.evaluations_since_best = 0 if is_best else progress.evaluations_since_best + 1
        return is_best

    def save(self) -> None:
        """Write a checkpoint, and delete those that are no longer to be kept."""
        progress, folder = self.engine.progress, self.context.folder
        if self.group.leads:
            folder.sync_metrics()  # so that no checkpoint is ahead of the log
        layout = checkpoints.optimizer_layout(self.config.train.optimizer, self.context.plan)
        marks = {"layout": layout, "job": self.context.job.id, "keeps_best": self.config.eval.keep_best}
        save_checkpoint(self.engine, folder.checkpoints / f"step-{progress.step}", marks, folder.metrics_file)
        if self.group.leads:
            spared = [progress.best_step] if self.config.eval.keep_best else []
            if not self._is_complete():
                spared.append(progress.watchdog.good_step)
            checkpoints.prune(folder.checkpoints, self.config.train.keep_checkpoints, spared, self.context.job.id)
        self._saved_at, self._saved_step = time.monotonic(), progress.step
        self.context.report_peak_memory()

    # What is due.

    def _is_complete(self) -> bool:
        progress, patience = self.engine.progress, self.config.eval.patience
        out_of_patience = patience is not None and progress.evaluations_since_best >= patience
        return progress.step >= self.steps or out_of_patience

    def _evaluation_is_due(self) -> bool:
        step, settings = self.engine.progress.step, self.config.eval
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
        progress, every = self.engine.progress, self.config.train.save_every
        if self.context.guard_is_on("divergence") and not progress.watchdog.trusts(progress.step):
            return False  # it would push out the last good checkpoint
        if every is not None:
            return is_overdue or progress.step % every == 0
        return is_overdue or self._early_save_is_due()

    def _early_save_is_due(self) -> bool:
        """At steps 1, 2, 4, 8 and so on, a run that may decline gets a checkpoint to go back to."""
        may_decline = self.config.traits.rows in ("prompts", "pairs")
        is_cheap = self.context.plan.memory.checkpoint_gib < _SMALL_CHECKPOINT_GIB
        return may_decline and is_cheap and self.engine.progress.step.bit_count() == 1

    # Guards.

    def _verify_best(self, checkpoint: Path) -> None:
        try:
            recovery.verify(self.context.folder, checkpoint, self.context.job)
        except Damaged as damage:
            raise UsageError(damage.what, checkpoints.WITHOUT_BEST, damage.evidence) from None

    def _check_numbers(self, step: int, result: StepResult, examples: Sequence[Example]) -> None:
        origins = [example.origin for example in examples]
        if self.engine.precision.loss_scaling and not result.applied and math.isfinite(result.loss):
            self.context.enforce([scale_collapsed(step, origins)])
        watchdog = self.engine.progress.watchdog
        is_last, judges_loss = step == self.steps, not self.rollouts
        self.context.enforce(watchdog.observe(step, result.loss, result.grad_norm, origins, is_last, judges_loss))
        if self.rollouts:
            self._note_if_good(step, watchdog.rewards.is_sound())
            self.context.enforce(self.rollouts.findings(step, self.order))
        if step == 1 and self.config.traits.reference_passes and not self.config.lora.dropout:
            self.context.enforce(
                check_first_margin(result.loss, result.metrics["margin"], self.engine.precision.compute)
            )
        if "chosen_logp" in result.metrics:
            findings = list(watchdog.observe_pair(step, result.metrics["chosen_logp"], result.metrics["rejected_logp"]))
            self._note_if_good(step, watchdog.pairs_are_sound())
            self.context.enforce(findings)

    def _note_if_good(self, step: int, is_sound: bool) -> None:
        """A step's numbers are those of the weights before it."""
        if is_sound and self._saved_step == step - 1 > 0:
            self.engine.progress.watchdog.good_step = self._saved_step

    def _check_weights_moved(self, step: int, lr: float, before: list[Tensor]) -> None:
        self._must_see_weights_move = False
        moved_here = not all(map(torch.equal, before, self._sample_weights()))
        if not self.group.any(moved_here):
            self.context.enforce([weights_stuck(step, lr)])

    def _sample_weights(self) -> list[Tensor]:
        """Evenly spread values of each master. The stride is odd, so that it does not stay in one column."""
        masters = [master.detach().flatten() for master in self.engine.own_masters()]
        return [master[:: len(master) // _VALUES_WATCHED | 1].clone() for master in masters]

    # Metrics out.

    def _log(self, **values: float) -> None:
        """A number that is not finite is written as null, since JSON has no other way to say it."""
        if self.group.leads:
            line = {name: value if math.isfinite(value) else None for name, value in values.items()}
            self.context.folder.append_metrics(line)
            self.context.tell(events.Metrics(line))
            self._track(line)
