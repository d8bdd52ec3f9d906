"""Whether a run has given a better model: from the held-out rows' scores, before and after, to a status and a sentence.

The two models are scored on the same rows, so they are compared row by row. That shows a difference with far fewer
rows than two separate intervals would need.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from finetune.common.display import count
from finetune.config.values import Stored

Status = Literal["learned", "undertrained", "no_gain", "worse", "unmeasured"]
ByRow = list[tuple[float, float]]
"""Each row's sum and its denominator, such as its loss and its tokens. The score is the ratio of their totals."""

_FEWEST_ROWS = 10
# A row's loss says more than whether it is right, so fewer rows can show a gain in it.
_FEWEST_FOR_LOSS = 5
# With fewer rows than this, a large gain that could still be chance is a reason to measure more.
_FEW_ROWS, _LARGE_GAIN = 30, 0.2
# A difference must exceed this share of the base's score to count, however certain it is.
_NEGLIGIBLE = 0.01
# `worse` fails the run, so it needs a 99% interval, which is this much wider.
_WIDER = 1.31
_WELL_FORMED = 0.9
_NEARLY_PERFECT = 0.95
# A loss that falls in step with a linearly decaying rate has a quarter of its fall ahead at half time.
_STILL_TO_FALL = 0.12
# Held-out data that gains less than this share of what the training data gains shows memorizing.
_GENERALIZES = 0.6

# Student's t at 97.5%, by the degrees of freedom. From 6 on, a series in `_half_width` is close enough.
_T_QUANTILES = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571}

_LOSSES = ("loss", "divergence")
_SHARES = ("accuracy", "exact_fields", "preference_accuracy")
_WELL_FORMED_IS = {"accuracy": "free answers are labels", "exact_fields": "answers are valid JSON"}


class Scores(Stored):
    """One model on the held-out rows, and on general text."""

    general_loss: float | None
    metric: str = "loss"
    by_row: ByRow = []  # noqa: RUF012 (pydantic copies it)
    loss_by_row: ByRow = []  # noqa: RUF012
    well_formed: float | None = None
    """The share of its greedy answers that are valid JSON, or that are labels without being made to."""
    agreement: float | None = None
    """Under a teacher: the share of the answers' tokens at which both models find the same one likeliest."""

    def by_loss(self) -> Scores:
        metric = "loss" if self.agreement is None else "divergence"
        return self.replace(metric=metric, by_row=self.loss_by_row, well_formed=None)


class Verdict(Stored):
    status: Status
    sentence: str
    metric: str | None = None
    rows: int = 0
    held_out: str | None = None
    """A mark that runs share if they were scored on the same rows, in the same way."""
    score: float | None = None
    interval: tuple[float, float] | None = None
    """The 95% interval of `score`."""
    base_score: float | None = None
    commonest_score: float | None = None
    """For a classifier: the accuracy of always answering with the commonest label."""
    well_formed: float | None = None
    forgetting: float | None = None
    """How far the loss on general text has risen, in nats a token."""
    uses_images: bool | None = None
    """Whether it does worse when the held-out rows' images are swapped. None without images, or if that is unclear."""
    swapped: tuple[float, float] | None = None
    """Its loss, or its reward, with each row's own images and with another row's."""
    divergence: float | None = None
    """From the teacher, in nats a token."""
    base_divergence: float | None = None
    agreement: float | None = None
    """The share of the answers' tokens at which the model and its teacher find the same one likeliest."""
    base_agreement: float | None = None
    teacher_wrote: bool = False
    """Whether the held-out rows' right answers are the teacher's."""
    settings: dict[str, Any] = {}  # noqa: RUF012
    """The keys to change for the next run, if one is advised."""
    advice: str = ""
    """The command to try next."""

    def lines(self) -> list[str]:
        """The sentence, and then the figures in words."""
        lines = [self.sentence]
        if self.metric and self.score is not None:
            lines.append(self._score_in_words(self.metric))
        if self.metric and self.well_formed is not None:
            lines.append(f"{self.well_formed:.0%} of its {_WELL_FORMED_IS[self.metric]}.")
        if self.teacher_wrote and self.metric in _SHARES:
            lines.append("The right answers here are the teacher's, and may themselves be wrong.")
        if self.metric in _SHARES and self.divergence is not None and self.base_divergence is not None:
            lines.append(
                f"Its divergence from the teacher went from {self.base_divergence:.3f} to {self.divergence:.3f}."
            )
        if self.agreement is not None and self.base_agreement is not None:
            lines.append(
                f"It agrees with the teacher on {self.agreement:.1%} of the tokens, "
                f"and the base on {self.base_agreement:.1%}."
            )
        if self.swapped:
            finding = {True: "It uses the images", False: "It does not use the images", None: "Images"}
            lines.append(
                f"{finding[self.uses_images]}: its {'reward' if self.metric == 'reward' else 'loss'} is "
                f"{self.swapped[0]:.3f} with each row's own, and {self.swapped[1]:.3f} with another row's."
            )
        if self.forgetting is not None:
            lines.append(f"Forgetting: its loss on general text has moved by {self.forgetting:+z.2f} a token.")
        return lines

    def command(self, run: str, show_data: str) -> str:
        """What to try next where no setting needs to change."""
        if self.status == "unmeasured":
            return f"finetune eval {run} data.path=FILE"
        if self.status != "learned":
            return show_data
        if self.metric in _WELL_FORMED_IS:
            return f"finetune predict {run} data.path=FILE --to predictions.csv"
        return f'finetune generate {run} "Your prompt"' + (" --image FILE" if self.swapped else "")

    def _score_in_words(self, metric: str) -> str:
        def shown(value: float | None) -> str:
            return score_as_text(value, metric)

        text = f"Held-out {metric.replace('_', ' ')}: {shown(self.score)} on {count(self.rows, 'row')}"
        if self.interval:
            text += f" (95% interval {shown(self.interval[0])} to {shown(self.interval[1])})"
        text += f". The base gets {shown(self.base_score)}"
        if self.commonest_score is not None:
            text += f", and the commonest label {shown(self.commonest_score)}"
        return f"{text}."


def score_as_text(value: float | None, metric: str) -> str:
    if value is None:
        return "not finite"
    return f"{value:.1%}" if is_share(metric) else f"{value:.3f}"


def is_share(metric: str) -> bool:
    return metric in _SHARES


def is_lower_better(metric: str) -> bool:
    return metric in _LOSSES


def give_verdict(base: Scores, tuned: Scores, curve: Sequence[float] | None, commonest: ByRow | None = None) -> Verdict:
    """`curve` has each step's training loss, and is None if the run has gone back to earlier weights.

    `commonest` scores the commonest label.
    """
    if base.metric != tuned.metric:  # one of them could not answer
        base, tuned, commonest = base.by_loss(), tuned.by_loss(), None
    forgetting = None
    if base.general_loss is not None and tuned.general_loss is not None:
        forgetting = tuned.general_loss - base.general_loss
    if not tuned.by_row:
        sentence = "No rows were held out, so it is not known whether the model has learned."
        return Verdict(status="unmeasured", sentence=sentence, forgetting=forgetting)
    status, sentence = _judge(base, tuned, curve, commonest)
    has_teacher = tuned.agreement is not None
    return Verdict(
        status=status,
        sentence=sentence,
        metric=tuned.metric,
        rows=len(tuned.by_row),
        score=finite(mean_of(tuned.by_row)),
        interval=_interval(tuned),
        base_score=finite(mean_of(base.by_row)),
        commonest_score=mean_of(commonest) if commonest else None,
        well_formed=tuned.well_formed,
        forgetting=forgetting,
        divergence=finite(mean_of(tuned.loss_by_row)) if has_teacher else None,
        base_divergence=finite(mean_of(base.loss_by_row)) if has_teacher else None,
        agreement=tuned.agreement,
        base_agreement=base.agreement,
    )


def with_image_check(verdict: Verdict, own: ByRow, swapped: ByRow) -> Verdict:
    """From the losses on some held-out rows, with their own images and with others."""
    if len(own) < _FEWEST_FOR_LOSS or not math.isfinite(mean_of(own) + mean_of(swapped)):
        return verdict
    gain = _Gain.of(swapped, own, lower_is_better=True)
    sign = -1 if verdict.metric == "reward" else 1
    verdict = verdict.replace(swapped=(sign * mean_of(own), sign * mean_of(swapped)))
    if gain.is_gain:
        return verdict.replace(uses_images=True)
    if gain.mean > _LARGE_GAIN * abs(mean_of(own)):  # more rows might show it
        return verdict
    if verdict.status in ("learned", "no_gain"):
        sentence = "The model does not use the images: it does as well on a row when it is shown another row's."
        verdict = verdict.replace(status="no_gain", sentence=sentence)
    return verdict.replace(uses_images=False)


def _judge(base: Scores, tuned: Scores, curve: Sequence[float] | None, commonest: ByRow | None) -> tuple[Status, str]:
    rows = len(tuned.by_row)
    too_few = f"With {count(rows, 'held-out row')}, there are too few to tell whether the model has learned."
    worse = "The model is measurably worse than its base on rows that it has not seen."
    if rows < (_FEWEST_FOR_LOSS if tuned.metric in _LOSSES else _FEWEST_ROWS):
        return "unmeasured", too_few
    if not math.isfinite(mean_of(tuned.by_row) - mean_of(base.by_row)):
        return "unmeasured", "The held-out rows got no finite score, so it is not known whether the model has learned."

    loss_gain = _Gain.of(base.loss_by_row, tuned.loss_by_row, lower_is_better=True)
    gain = _Gain.of(base.by_row, tuned.by_row, lower_is_better=tuned.metric in _LOSSES)
    if rows < _FEWEST_ROWS and not gain.is_gain:
        return "unmeasured", too_few
    if tuned.well_formed is not None and tuned.well_formed < _WELL_FORMED:
        # Its score then says little, since it has not even learned what an answer looks like.
        has_lost_form = tuned.well_formed < (base.well_formed or 0) and gain.is_loss
        if loss_gain.is_loss or has_lost_form:
            return "worse", worse
        if curve is not None:
            return "undertrained", "The model is undertrained: it has not yet learned the form of the answers."
    if gain.is_loss:
        return "worse", worse

    rival, rival_rows = "its base", base.by_row
    if commonest and mean_of(commonest) >= mean_of(base.by_row):
        rival, rival_rows = "always giving the commonest label", commonest
        gain = _Gain.of(commonest, tuned.by_row, lower_is_better=False)
    has_ceiling = is_share(tuned.metric)
    has_room = not (has_ceiling and mean_of(tuned.by_row) >= _NEARLY_PERFECT)
    if has_room and curve is not None and _is_still_falling(curve, mean_of(base.loss_by_row), loss_gain):
        return "undertrained", "The model is undertrained: it was still improving fast when the run ended."
    if gain.is_gain:
        return "learned", f"The model has learned: on rows that it has not seen, it does better than {rival}."

    perfect = [(weight, weight) for _, weight in rival_rows]
    if has_ceiling and not _Gain.of(rival_rows, perfect, lower_is_better=False).is_gain:
        return "unmeasured", f"The held-out rows are too few or too easy for even a perfect model to beat {rival}."
    scale = 1 if has_ceiling else abs(mean_of(base.by_row))
    if rows < _FEW_ROWS and abs(gain.mean) > _LARGE_GAIN * scale:
        return "unmeasured", too_few
    return "no_gain", f"On rows that it has not seen, the model does not do measurably better than {rival}."


def _is_still_falling(curve: Sequence[float], first_loss: float, held_out: _Gain) -> bool:
    """Whether the training loss still fell steeply in the run's second half, with the held-out loss following it."""
    if not held_out.is_gain:
        return False
    size = len(curve) // 5
    if size < 2:  # too few steps to have come to rest
        return True
    middle = curve[2 * size : 3 * size]
    last = curve[-size:]
    late_fall = statistics.fmean(middle) - statistics.fmean(last)
    whole_fall = first_loss - statistics.fmean(last)
    noise = math.sqrt((statistics.variance(middle) + statistics.variance(last)) / size)
    is_steep = late_fall > max(_STILL_TO_FALL * whole_fall, 2 * noise)
    return is_steep and held_out.mean > _GENERALIZES * whole_fall


# The statistics.


class _Gain(NamedTuple):
    mean: float
    half_width: float
    """Of its 95% interval."""
    negligible: float

    @classmethod
    def of(cls, before: ByRow, after: ByRow, lower_is_better: bool) -> _Gain:
        difference = mean_of(after) - mean_of(before)
        half_width = _half_width(_deviations(after) - _deviations(before))
        return cls(-difference if lower_is_better else difference, half_width, _NEGLIGIBLE * abs(mean_of(before)))

    @property
    def is_gain(self) -> bool:
        return self.mean > max(self.half_width, self.negligible)

    @property
    def is_loss(self) -> bool:
        return -self.mean > max(_WIDER * self.half_width, self.negligible)


class Difference(NamedTuple):
    """Between two models that were scored on the same rows."""

    gain: float
    """How much better the second is."""
    is_more_than_chance: bool
    evidence: str

    @classmethod
    def of(cls, first: ByRow, second: ByRow, metric: str, names: Sequence[str] = ("A", "B")) -> Difference:
        if len(first) < 2:
            return cls(0, False, "one row shows nothing")
        gain = _Gain.of(first, second, is_lower_better(metric))
        if not (is_share(metric) and {*first, *second} <= {(0, 1), (1, 1)}):
            low, high = (score_as_text(gain.mean + sign * gain.half_width, metric) for sign in (-1, 1))
            evidence = f"the 95% interval of the gain of {names[1]} is {low} to {high}"
            return cls(gain.mean, abs(gain.mean) > gain.half_width, evidence)
        # McNemar's exact test: by chance, a row that only one model gets right is as likely to be either's.
        wins = sum(one < other for one, other in zip(first, second, strict=True))
        losses = sum(one > other for one, other in zip(first, second, strict=True))
        tail = sum(math.comb(wins + losses, fewer) for fewer in range(min(wins, losses) + 1))
        chance = min(2 * tail / 2 ** (wins + losses), 1)
        evidence = f"{names[0]} alone is right on {count(losses, 'row')}, and {names[1]} alone on {wins:,}"
        return cls(gain.mean, chance < 0.05, f"{evidence}; p = {chance:.2g}")


def mean_of(by_row: ByRow) -> float:
    denominator = sum(weight for _, weight in by_row)
    return sum(value for value, _ in by_row) / denominator if denominator else math.nan


def _interval(scores: Scores) -> tuple[float, float] | None:
    interval = interval_of(scores.by_row, is_share=scores.metric in _SHARES)
    if interval and scores.metric in _LOSSES:  # which is never negative
        return max(interval[0], 0), interval[1]
    return interval


def interval_of(by_row: ByRow, is_share: bool) -> tuple[float, float] | None:
    """At 95%: Wilson's for a share, which holds near 0 and 1 too, and otherwise Student's."""
    mean = mean_of(by_row)
    rows = len(by_row)
    if rows < 2 or not math.isfinite(mean):
        return None
    if not is_share:
        half_width = _half_width(_deviations(by_row))
        return mean - half_width, mean + half_width
    z = 1.96
    centre = (mean + z**2 / (2 * rows)) / (1 + z**2 / rows)
    half_width = z * math.sqrt(mean * (1 - mean) / rows + z**2 / (4 * rows**2)) / (1 + z**2 / rows)
    return min(max(centre - half_width, 0), mean), max(min(centre + half_width, 1), mean)


def _deviations(by_row: ByRow) -> np.ndarray:
    """How far each row pulls the score from its value. A row counts once, however many tokens it has."""
    values, weights = np.array(by_row).T
    deviations: np.ndarray = (values - mean_of(by_row) * weights) / weights.mean()
    return deviations


def _half_width(deviations: np.ndarray) -> float:
    freedom = len(deviations) - 1
    quantile = _T_QUANTILES.get(freedom, 1.96 + 2.372 / freedom + 3.2 / freedom**2)
    return quantile * float(deviations.std(ddof=1)) / math.sqrt(len(deviations))


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
