"""The verdict's statistics against SciPy's and scikit-learn's, and each of its statuses."""

import numpy as np
import pytest

from finetune.scoring.checks import exact_fields
from finetune.scoring.classification import Calibration, LabelReport, Outcome, calibration_error
from finetune.scoring.verdict import Scores, give_verdict, interval_of

AT_REST = [3, 1, 0.6, *[0.5] * 47]
FALLING = list(np.linspace(3, 1, 50))


def losses(mean, rows=40, seed=0):
    rng = np.random.default_rng(seed)
    by_row = [(tokens * (mean + rng.normal(0, 0.2)), tokens) for tokens in np.arange(rows) % 7 + 3.0]
    return Scores(general_loss=mean / 10, by_row=by_row, loss_by_row=by_row)


def right(count, rows=40):
    return [(float(row < count), 1.0) for row in range(rows)]


def labels(count, loss, well_formed=1.0):
    return losses(loss).replace(metric="accuracy", by_row=right(count), well_formed=well_formed)


@pytest.mark.parametrize(
    ("status", "base", "tuned", "curve"),
    [
        ("learned", losses(3), losses(0.5, seed=1), AT_REST),
        ("undertrained", losses(3), losses(1.1, seed=1), FALLING),
        ("learned", losses(3), losses(2.5, seed=1), FALLING),  # only the training loss goes on falling
        ("learned", losses(3), losses(1.1, seed=1), None),  # it went back to these weights
        ("no_gain", losses(3), losses(3, seed=1), [3] * 50),
        ("no_gain", losses(3), losses(2.999), [3] * 4),
        ("unmeasured", labels(38, 3), labels(40, 0.5), AT_REST),  # even a perfect score is within chance
        ("no_gain", losses(3), losses(3.01), [3] * 50),  # certain, and negligible
        ("worse", losses(3), losses(3.5, seed=1), FALLING),
        ("unmeasured", losses(3, rows=9), losses(9, rows=9), AT_REST),
        ("unmeasured", losses(3, rows=4), losses(0.5, rows=4), AT_REST),
        ("learned", losses(3, rows=6), losses(0.5, rows=6, seed=1), AT_REST),
        ("unmeasured", Scores(general_loss=1), Scores(general_loss=2), AT_REST),
        ("learned", labels(4, 3, 0), labels(36, 0.5), AT_REST),
        ("no_gain", labels(4, 3, 0), labels(21, 0.5), AT_REST),  # no better than the commonest label
        ("undertrained", labels(4, 3, 0), labels(30, 2, 0.1), AT_REST),
        ("worse", labels(4, 3, 0), labels(4, 6, 0), AT_REST),
        ("worse", labels(38, 3), labels(22, 0.5), AT_REST),  # a better loss does not excuse it
    ],
)
def test_each_status(status, base, tuned, curve):
    verdict = give_verdict(base, tuned, curve, right(20) if tuned.metric == "accuracy" else None)
    assert verdict.status == status
    assert verdict.forgetting == pytest.approx(tuned.general_loss - base.general_loss)


def test_chance_seldom_fails_a_run_or_passes_for_a_gain():
    statuses = [give_verdict(losses(3, 12, seed), losses(3, 12, seed + 1000), [3] * 50).status for seed in range(400)]
    assert statuses.count("worse") <= 8 and statuses.count("learned") <= 20


@pytest.mark.parametrize("rows", [2, 3, 5, 6, 10, 30, 1000])
def test_the_intervals_are_scipys(rows):
    from scipy import stats

    values = np.random.default_rng(rows).normal(size=rows)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert interval_of([(value, 1) for value in values], is_share=False) == pytest.approx(tuple(expected), abs=5e-3)
    for count in (0, rows // 3, rows):
        expected = stats.binomtest(count, rows).proportion_ci(method="wilson")
        assert interval_of(right(count, rows), is_share=True) == pytest.approx(tuple(expected), abs=1e-4)


def test_calibration_mends_an_overconfident_model_on_other_rows():
    rng = np.random.default_rng(0)
    log_odds = rng.normal(4, 3, 4000)
    are_right = rng.random(4000) < 1 / (1 + np.exp(-(0.4 * log_odds - 0.5)))

    def error(calibration):
        rows = zip(log_odds[500:], are_right[500:], strict=True)
        return calibration_error([Outcome("a", "a" if ok else "b", calibration.confidence(odds)) for odds, ok in rows])

    assert error(Calibration.fit(log_odds[:500], are_right[:500])) < 0.04 < 0.15 < error(Calibration())
    assert Calibration.fit([30.0] * 5, [True] * 5).confidence(0) == pytest.approx(0.5, abs=0.01)


def test_precision_and_recall_are_scikit_learns():
    from sklearn.metrics import precision_recall_fscore_support

    truth, predicted = np.random.default_rng(0).choice(list("abcd"), (2, 60)).tolist()
    report = LabelReport.of([Outcome(*pair, 0.6) for pair in zip(truth, predicted, strict=True)])
    precision, recall, _, rows = precision_recall_fscore_support(truth, predicted)
    found = sorted((each.label, each.precision, each.recall, each.rows) for each in report.by_label)
    assert found == list(zip("abcd", precision, recall, rows, strict=True))
    assert [(each.confidence, each.share) for each in report.kept] == [(0, 1), (0.5, 1)]


@pytest.mark.parametrize(
    ("answer", "share"),
    [
        ('{"b": {"c": [1.0, null]}, "a": "x"}', 1),
        ('{"a": "x", "b": {"c": [true, null]}}', 2 / 3),
        ('{"a": "x", "b": {"c": [1, null]}, "d": 0}', 3 / 4),
        ('{"a": "x"', 0),
        ("{}", 0),
    ],
)
def test_exact_fields(answer, share):
    assert exact_fields(answer, '{"a": "x", "b": {"c": [1, null]}}') == pytest.approx(share)
