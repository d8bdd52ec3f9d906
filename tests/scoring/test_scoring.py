"""The built-in checks and metrics, and how a function from Python is known again."""

import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.common.errors import ConfigError
from finetune.data.rows.prompts import Question
from finetune.data.tokens.replies import Reply
from finetune.scoring.checks import last_number, math, number, valid_json
from finetune.scoring.functions import Answer
from finetune.scoring.metrics import confusions, load_metrics


@pytest.mark.parametrize(
    ("text", "last"),
    [
        ("3 + 4 = <<3+4=7>>7\n#### 1,250", "1250"),
        ("It costs $18.00.", "18"),
        ("so -$5", "-5"),
        ("pages 10-12", "12"),
        ("1, 2, 3", "3"),
        ("1 000", "1000"),
        ("It is 12 m^2", "12"),
        ("<answer>7</answer>", "7"),
        (r"90^\circ", "90"),
        ("\\boxed{−.5}", "-0.5"),
        ("none", None),
        ("x = 3/2.", "1.5"),
        (r"-\dfrac{7}{2}", "-3.5"),
        ("48/2 = 24 at $5/hour", "5"),
        ("1/0", None),
        ("1e-05", "0.00001"),
        ("–5", "-5"),
        (r"-\$1{,}000", "-1000"),
        (r"10,\!000", "10000"),
    ],
)
def test_the_last_number(text, last):
    assert last_number(text) == (last and Fraction(last))


@given(st.integers(-(10**12), 10**12), st.sampled_from(["{}", "{:,}", "{}.0", "The answer is {:,}.", "1 + 2 = {}!"]))
def test_a_number_is_known_however_it_is_written(value, form):
    assert (number(form.format(value), f"#### {value}"), number(form.format(value + 1), str(value))) == (1, 0)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("5", r"10 - 2\sqrt{5}"),
        ("4", r"\frac{\pi}{4}"),
        ("10", "2^{10}"),
        ("3", "x + 3"),
        ("2", r"2\pi"),
        ("3", "x > 3"),
        ("2", "(3, 2)"),
    ],
)
def test_a_part_of_an_expression_is_not_its_value(answer, expected):
    assert number(answer, expected) is None and number(expected, answer) == 0
    assert (math(answer, expected), math(f"So it is ${expected}$.", expected)) == (0, 1)
    assert load_metrics(["number"])["number"](answers((expected, answer), ("7", "7"))).score == 0.5


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("7,5", "3,5"),
        ("2 000", "1 000"),
        ("9:30", "10:30"),
        ("1.2.3", "2.2.3"),
        ("2 1/2", "1 1/2"),
        ("2024-01-05", "2023-02-05"),
    ],
)
def test_a_number_is_compared_whole(one, other):
    assert (number(one, other), number(f"It is {other}.", other)) == (0, 1)


def test_math_knows_equal_expressions():
    pairs = [("1024", "2^{10}"), (r"\boxed{\pi/4}", r"\frac{\pi}{4}"), ("She has 18 eggs.", "9 * 2 = 18\n#### 18")]
    pairs += [("1 000", "1000"), (r"The answer is \frac{\pi}{4}.", r"\frac{\pi}{4}"), ("She has 18 eggs.", "18")]
    assert [math(*pair) for pair in pairs] == [1] * len(pairs)
    pairs = [("2 000", "1 000"), ("So 12 500", "512"), ("It is 2^{10}", "2"), (r"It is 3\pi", "3"), ("5,3", "3,5")]
    pairs += [("0.0000001", "0.0000002")]
    assert [math(*pair) for pair in pairs] == [0] * len(pairs)


@pytest.mark.parametrize("metric", ["exact_match", "f1", "rouge", "chrf"])
@pytest.mark.parametrize("listed", [{"text": ["in May", "last spring"]}, '["in May", "last spring"]'])
def test_any_of_several_answers_is_right(metric, listed):
    answer = Answer(Question(0, "?", "in May", {"Answers": listed}), "", Reply("last spring"), [])
    assert load_metrics([metric])[metric]([answer]).score == 1


def test_json_is_an_object_or_an_array_and_nothing_else():
    texts = [' {"a": [1]}\n', "[]", "7", '{"a": NaN}', "```json\n{}\n```", "{'a': 1}", "[" * 10**5]
    assert [valid_json(text, None) for text in texts] == [1, 1, 0, 0, 0, 0, 0]


def answers(*pairs):
    return [Answer(Question(0, "?", expected, {}), "", Reply(found), []) for expected, found in pairs]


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


USERS_FILE = """
import asyncio, multiprocessing
from concurrent.futures import ProcessPoolExecutor

limit = asyncio.Semaphore(1)

async def judge(text):
    async with limit:
        return await asyncio.sleep(0, len(text))

async def judged(completions):
    return await asyncio.gather(*map(judge, completions))

def size(text):
    return len(text)

def pooled(completions):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(size, completions))

def chatty(completions):
    return [len(each[0]["content"]) for each in completions]
"""


def test_functions_keep_their_event_loop_and_may_use_a_pool(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("own_judges.py").write_text(USERS_FILE)
    judged, pooled, chatty = load_metrics([f"own_judges.py:{name}" for name in ("judged", "pooled", "chatty")]).values()
    given = answers(("", "a"), ("", "bb"))
    assert judged(given).by_row == judged(given).by_row == pooled(given).by_row == [1, 2]
    assert chatty(given).by_row == [1, 2]


def test_two_files_do_not_share_a_neighbour_of_one_name(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    for folder in map(Path, "ab"):
        folder.mkdir()
        (folder / "own_helpers.py").write_text(f"NAME = '{folder}'")
        (folder / "score.py").write_text(f"import own_helpers\ndef {folder}(completions): return [1]")
    with pytest.raises(ConfigError, match=r"in place of .*b/own_helpers\.py"):
        load_metrics(["a/score.py:a", "b/score.py:b"])
