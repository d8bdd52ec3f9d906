"""A classifier's confidence, and the account of its answers that the report shows."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from finetune.config.values import Stored

# Beyond these odds a row is as good as certain, and one wrong label in the data must not decide the fit.
_LARGEST_LOG_ODDS = 15
# The standard deviations of the priors on the slope and the shift, which keep a fit on few rows near to no change.
_PRIOR_DEVIATIONS = (0.3, 0.7)
_SMALLEST_SLOPE = 0.01
_FITTING_STEPS = 2000
_BINS = 10
_THRESHOLDS = (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_CONFUSIONS_SHOWN = 10


class Calibration(Stored):
    """Platt scaling: the confidence is σ(slope × the model's log-odds + shift)."""

    slope: float = 1
    shift: float = 0

    @classmethod
    def fit(cls, log_odds: Sequence[float], are_right: Sequence[bool]) -> Calibration:
        inputs = np.stack([_bounded(np.array(log_odds)), np.ones(len(log_odds))], axis=1)  # [rows, 2]
        precision = np.diag(np.power(_PRIOR_DEVIATIONS, -2.0))
        unchanged = np.array([1.0, 0.0])
        # Newton's method with a bound on the curvature in place of the curvature itself, so no step overshoots.
        step = np.linalg.inv(inputs.T @ inputs / 4 + precision)
        weights = unchanged
        for _ in range(_FITTING_STEPS):
            errors = np.array(are_right) - 1 / (1 + np.exp(-inputs @ weights))
            weights = weights + step @ (inputs.T @ errors - precision @ (weights - unchanged))
        return cls(slope=max(float(weights[0]), _SMALLEST_SLOPE), shift=float(weights[1]))

    def confidence(self, log_odds: float) -> float:
        return round(1 / (1 + math.exp(-self.slope * float(_bounded(np.array(log_odds))) - self.shift)), 4)


def _bounded(log_odds: np.ndarray) -> np.ndarray:
    bounded: np.ndarray = np.nan_to_num(log_odds).clip(-_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS)
    return bounded


class Outcome(NamedTuple):
    right: str
    predicted: str
    confidence: float


class LabelScore(Stored):
    label: str
    rows: int
    precision: float | None
    """None if it was never predicted."""
    recall: float | None


class Kept(Stored):
    """The rows whose confidence reaches a threshold."""

    confidence: float
    share: float
    accuracy: float


class Doubted(Stored):
    """A training row whose label the model found hard to learn."""

    origin: str
    prompt: str
    label: str
    probability: float
    """That it gave to the label, before the steps that trained on this row."""
    other_label: str
    images: tuple[str, ...] = ()
    """The one that the finished model would give in its place."""


class LabelReport(Stored):
    by_label: list[LabelScore]
    confusions: list[tuple[str, str, int]]
    kept: list[Kept]
    calibration_error: float

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> LabelReport:
        confused = Counter((each.right, each.predicted) for each in outcomes if each.right != each.predicted)
        return cls(
            by_label=_by_label(outcomes),
            confusions=[(*pair, rows) for pair, rows in confused.most_common(_CONFUSIONS_SHOWN)],
            kept=_kept(outcomes),
            calibration_error=calibration_error(outcomes),
        )


def calibration_error(outcomes: Sequence[Outcome]) -> float:
    """The expected calibration error, over ten bins of equal width."""
    gaps = [0.0] * _BINS
    for right, predicted, confidence in outcomes:
        gaps[min(int(confidence * _BINS), _BINS - 1)] += confidence - (right == predicted)
    return sum(map(abs, gaps)) / len(outcomes)


def _by_label(outcomes: Sequence[Outcome]) -> list[LabelScore]:
    """The labels with the lowest recall come first."""
    rows = Counter(each.right for each in outcomes)
    predicted = Counter(each.predicted for each in outcomes)
    hits = Counter(each.right for each in outcomes if each.right == each.predicted)
    scores = []
    for label in rows | predicted:
        precision = hits[label] / predicted[label] if predicted[label] else None
        recall = hits[label] / rows[label] if rows[label] else None
        scores.append(LabelScore(label=label, rows=rows[label], precision=precision, recall=recall))
    return sorted(scores, key=lambda score: (score.recall or 0, score.precision or 0, score.label))


def _kept(outcomes: Sequence[Outcome]) -> list[Kept]:
    kept = []
    for threshold in _THRESHOLDS:
        are_right = [each.right == each.predicted for each in outcomes if each.confidence >= threshold]
        if are_right:
            share = len(are_right) / len(outcomes)
            kept.append(Kept(confidence=threshold, share=share, accuracy=sum(are_right) / len(are_right)))
    return kept
