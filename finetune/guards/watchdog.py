"""Watch each step's numbers for a run that has gone wrong."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator

from pydantic import BaseModel

from finetune.common.findings import Finding
from finetune.guards.rewards import RewardWatch

_BASELINE_STEPS = 3
_NON_FINITE_LIMIT, _NON_FINITE_WINDOW = 3, 20
_DIVERGED_STEPS = 5
# In nats a token: each has become half as likely.
_COLLAPSE = 0.7
# Of text that was less likely than this to begin with, the fall must be larger in proportion.
_UNLIKELY = -2.8


class Watchdog(BaseModel):
    """Saved in each checkpoint, so that a resumed run is judged as an uninterrupted one is."""

    first_losses: list[float] = []
    non_finite_steps: list[int] = []
    high_steps: int = 0
    pair_log_probs: list[tuple[float, float]] = []
    """Per token, of the chosen and the rejected answers: in the first steps, and then in the latest."""
    rewards: RewardWatch = RewardWatch()
    good_step: int | None = None
    """The newest checkpoint whose weights the step after it found sound."""

    def trusts(self, step: int) -> bool:
        """Whether the weights after this step may replace an older checkpoint."""
        return not self.high_steps and step not in self.non_finite_steps

    def observe(
        self, step: int, loss: float, grad_norm: float, rows: list[str], last: bool, judges_loss: bool = True
    ) -> Iterator[Finding]:
        where = f"step {step}: loss {loss:.4g}, gradient norm {grad_norm:.4g}; its rows are {', '.join(rows[:32])}"
        if not (math.isfinite(loss) and math.isfinite(grad_norm)):
            self.non_finite_steps = [seen for seen in self.non_finite_steps if seen > step - _NON_FINITE_WINDOW] + [
                step
            ]
            persistent = len(self.non_finite_steps) >= _NON_FINITE_LIMIT
            what = "The loss or gradient keeps turning non-finite." if persistent else "A non-finite step was skipped."
            fix = "Look at those rows, lower train.lr, or leave fp16 for precision=bf16 or fp32."
            yield Finding("non_finite", what, where, fix, persistent)
            return
        start = statistics.mean(self.first_losses or [loss])
        is_high = judges_loss and loss > max(2 * start, start + 2)
        # The first steps set the baseline, unless one has already blown up.
        if len(self.first_losses) < _BASELINE_STEPS and not is_high:
            self.first_losses.append(loss)
        self.high_steps = self.high_steps + 1 if is_high else 0
        if self.high_steps >= (2 if last else _DIVERGED_STEPS):
            yield Finding("divergence", f"The run diverged from a loss of {start:.3g}.", where, "Lower train.lr.")

    def observe_pair(self, step: int, chosen: float, rejected: float) -> Iterator[Finding]:
        if not math.isfinite(chosen + rejected):
            return
        first, latest = self.pair_log_probs[:_BASELINE_STEPS], self.pair_log_probs[_BASELINE_STEPS:]
        latest = [*latest, (chosen, rejected)][-_DIVERGED_STEPS:]
        self.pair_log_probs = first + latest
        if len(latest) == _DIVERGED_STEPS and self._pairs_have_fallen(latest, _COLLAPSE):
            before, now = (statistics.mean(chosen for chosen, _ in steps) for steps in (first, latest))
            what = "The chosen answers are becoming much less likely, along with the rejected ones."
            evidence = f"by step {step} their log-probability fell from {before:.2f} to {now:.2f} a token"
            yield Finding(
                "collapse", what, evidence, "Set preference.sft_weight=1, which holds them up, or lower train.lr."
            )

    def pairs_are_sound(self) -> bool:
        """Whether the last step showed no sign of a collapse."""
        return not self._pairs_have_fallen(self.pair_log_probs[-1:], _COLLAPSE / 2)

    def _pairs_have_fallen(self, steps: list[tuple[float, float]], nats: float) -> bool:
        first = self.pair_log_probs[:_BASELINE_STEPS]
        before, now = ([statistics.mean(side) for side in zip(*each, strict=True)] for each in (first, steps))
        return bool(first) and all(
            new < old - nats * max(1, old / _UNLIKELY) for old, new in zip(before, now, strict=True)
        )


def check_first_margin(loss: float, margin: float, compute: str) -> Iterator[Finding]:
    """Before any update the model is its own reference, which makes DPO's loss ln 2 and KTO's ½."""
    if abs(margin) > (2e-3 if compute == "fp32" else 0.1):
        evidence = f"step 1 has a margin of {margin:.4f} and a loss of {loss:.4f}"
        fix = "Delete reference.npz in the run folder, and run it again with train.kernels=plain."
        yield Finding("reference", "The model before any update does not match its reference.", evidence, fix)


def scale_collapsed(step: int, rows: list[str]) -> Finding:
    evidence = f"step {step} overflows even at a loss scale of 1; its rows are {', '.join(rows[:32])}"
    return Finding("loss_scale", "fp16 cannot hold this run's gradients.", evidence, "Set precision=bf16 or fp32.")


def weights_stuck(step: int, rate: float) -> Finding:
    evidence = f"no master weight changed in step {step}, at a rate of {rate:g}"
    return Finding("weights_move", "The optimizer does not move the weights.", evidence, "Raise train.lr.")
