"""The built-in checks and metrics, and how a function from Python is known again."""

import subprocess
import sys
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.data.rows.prompts import Question
from finetune.scoring.checks import last_number, number, valid_json
from finetune.scoring.functions import Answer
from finetune.scoring.metrics import confusions, load_metrics


@pytest.mark.parametrize(
    ("text", "last"),
    [
        ("3 + 4 = <<3+4=7>>7\n#### 1,250", "1250"),
        ("It costs $18.00.", "18"),
        ("so -$5", "-5"),
        ("pages 10-12", "12"),
        ("1,2,3", "3"),
        ("\\boxed{−.5}", "-0.5"),
        ("none", None),
    ],
)
def test_the_last_number(text, last):
    assert last_number(text) == (last and Decimal(last))


@given(st.integers(-(10**12), 10**12), st.sampled_from(["{}", "{:,}", "{}.0", "The answer is {:,}.", "1 + 2 = {}!"]))
def test_a_number_is_known_however_it_is_written(value, form):
    assert (number(form.format(value), f"#### {value}"), number(form.format(value + 1), str(value))) == (1, 0)


def test_json_is_an_object_or_an_array_and_nothing_else():
    texts = [' {"a": [1]}\n', "[]", "7", '{"a": NaN}', "```json\n{}\n```", "{'a': 1}", "[" * 10**5]
    assert [valid_json(text, None) for text in texts] == [1, 1, 0, 0, 0, 0, 0]


def answers(*pairs):
    return [Answer(Question(0, "?", expected, {}), "", found, []) for expected, found in pairs]


def test_metrics_have_the_values_that_their_definitions_give():
    f1, rouge, chrf = load_metrics(["f1", "rouge", "chrf"]).values()
    labels = answers(("a", "a"), ("a", "b"), ("b", "b"), ("b", "no label"), ("a", "b"), ("b", "b"))
    assert f1(labels).score == pytest.approx((2 / 4 + 4 / 7) / 2)
    assert confusions(labels, 5) == [("a", "b", 2), ("b", "no label", 1)] and not confusions(labels[1:3], 5)
    texts = answers(("The cat sat down", "the cat, down"), ("Кот сидит", "кот спит"), ("猫が座る", "猫が寝る"))
    assert rouge(texts).by_row == pytest.approx([6 / 7, 1 / 2, 3 / 4])
    assert chrf(answers(("same words", "same words"))).score == 1 > chrf(texts).score > 0


def test_a_function_is_the_same_in_a_new_python_unless_it_or_what_it_uses_has_changed():
    def stored(limit, padding=""):
        source = f"{padding}WORDS = {{'a', 'b', 'c'}}\ndef short(text): return len(text) < {limit}\n"
        source += "def f(completions, **_): return [short(each) and each in WORDS for each in completions]\n"
        source += "from finetune.scoring.callables import store_callable; print(store_callable(f))"
        return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True).stdout

    assert stored(3) == stored(3, "\n\nunrelated = 1\n") != stored(4)
