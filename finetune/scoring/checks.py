"""The built-in checks of one answer. They serve as rewards and as metrics, and give None where they do not apply."""

from __future__ import annotations

import json
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

from finetune.data.rows.prompts import Question
from finetune.data.tokens.replies import Reply, plain_call

# A minus is a sign unless it follows a word or a number, as in 10-12. A comma or a space groups digits only in threes.
_GROUPED = r"\d{1,3}(?:,\d{3})+(?!\d)|\d{1,3}(?:[ \u00a0\u202f]\d{3})+(?!\d)"
_DECIMAL = rf"(?:(?:{_GROUPED}|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{{1,3}}(?!\d))?"
# What follows a comma, a colon or a second point belongs to it too, as in 3,5 or 10:30.
_NUMBER = re.compile(rf"((?<![\w)])-[$€£]?)?({_DECIMAL})(?:/({_DECIMAL}))?((?:[,:.]\d+)*)")
_LATEX = {r"\{,\}|,\\!": ",", r"\\\$": "$", r"\\[dt]?frac\{(-?[\d.,]+)\}\{([\d.,]+)\}": r"\1/\2", "[−–]": "-"}
_POWER_OF_A_UNIT = re.compile(r"(?<=\d) ?(?:[ckm]?m|ft|in)\^\{?[23]\}?")
# A date or a mixed number, at the end of a text.
_COMPOUND = re.compile(r"(?:\d{4}-\d\d-\d\d|\d+/\d+/\d+|\d+ \d+/\d+)$")
# A number that is only a part of an expression: an exponent, a root, a denominator, a last term, a bound, a last
# coordinate or a factor.
_IN_EXPRESSION_AFTER = re.compile(
    r"(?:(?:[\^_√/]|sqrt|\}\{|frac)[{(]?|(?:[\d})]|\b[a-z])(?:\s*[+*×]| -)| [<>]=?|[≤≥]|\\[lg]eq?|[(\[][-\d., ]+,)\s*$"
)
_IN_EXPRESSION_BEFORE = re.compile(r"\s*(?:\\pi|\\sqrt|[π√]|\^(?!\{?\\circ))")
_LOOK_BEHIND = 20
_MATH_SECONDS = 5


def exact_match(answer: str, expected: str | None) -> float | None:
    return None if expected is None else float(answer.strip() == expected.strip())


def number(answer: str, expected: str | None) -> float | None:
    """Whether both end on the same number."""
    wanted = last_number(expected or "")
    return None if wanted is None else float(last_number(answer) == wanted)


def math(answer: str, expected: str | None) -> float | None:
    """Whether math-verify finds the two equal."""
    from math_verify import verify

    if expected is None or not (wanted := _expression(expected)):
        return None
    if all(_NUMBER.fullmatch(text.strip()) for text in (answer, expected)):
        return number(answer, expected)  # math-verify rounds to six places, and takes 3,5 for a set
    return float(verify(wanted, _expression(answer), timeout_seconds=_time_limit()))


def _expression(text: str) -> list[Any]:
    from math_verify import parse

    text = re.sub(r"(?<=\d)[ \u00a0\u202f](?=\d{3}(?!\d))", "", text)  # it would add 12 and 500
    if not re.search(r"\$|\\boxed|\\\[|\\\(|####", text):
        # Outside dollar signs it takes only a number, and would read 2^{10} as 2. So what follows the words gets them.
        *words, ending = re.split(r"(?<![\\A-Za-z{])(?!sqrt|pi\b|sin|cos|tan|log|ln)[A-Za-z]{2,}:?(?=\s|$)", text)
        ending = ending.strip().removesuffix(".")
        if not words or re.search(r"[\\^]", ending):
            text = f"${ending}$"
    return list(parse(text, parsing_timeout=_time_limit()))


def _time_limit() -> Any:
    """math-verify keeps it with a signal, which only the main thread can."""
    return _MATH_SECONDS if threading.current_thread() is threading.main_thread() else None


def valid_json(answer: str, _expected: str | None) -> float:
    """An object or an array, with nothing around it. A bare number is JSON too, but would be an easy way to cheat."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return float(isinstance(json.loads(answer, parse_constant=refuse), dict | list))
    except (ValueError, RecursionError):
        return 0.0


def exact_fields(answer: str, expected: str) -> float:
    """For an expected JSON object or array: of the fields that either has, the share in which the two agree."""
    if not valid_json(answer, None):
        return 0.0
    found = dict(_fields(json.loads(answer)))
    wanted = dict(_fields(json.loads(expected)))
    return len(found.items() & wanted.items()) / len(found.keys() | wanted.keys())


def _fields(value: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], str]]:
    """Each innermost value by its path. It is given as JSON, in which 1, "1" and true differ."""
    if not (value and isinstance(value, dict | list)):
        yield path, json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _fields(item, (*path, key))


def last_number(text: str) -> Fraction | str | None:
    """All of it: a fraction or a time is one number, or any sample with the right ending would be rewarded."""
    for written, plain in _LATEX.items():
        text = re.sub(written, plain, text)
    text = _POWER_OF_A_UNIT.sub("", text)
    if not (numbers := deque(_NUMBER.finditer(text), maxlen=1)):
        return None
    last = numbers[0]
    before = text[max(last.start() - _LOOK_BEHIND, 0) : last.start()]
    if compound := _COMPOUND.search(before + last[0]):
        return compound[0]
    if _IN_EXPRESSION_AFTER.search(before) or _IN_EXPRESSION_BEFORE.match(text, last.end()):
        return None
    sign, above, below, rest = last.groups()
    if rest:  # it may be a decimal, a time or a list, so only the same text is the same
        return last[0]
    above, below = (Fraction(Decimal(re.sub(r"[,\s]", "", part or "1"))) for part in (above, below))
    return (-above if sign else above) / below if below else None


CHECKS: dict[str, Callable[[str, str | None], float | None]] = {
    "exact_match": exact_match,
    "number": number,
    "math": math,
    "json": valid_json,
}


def check(name: str, reply: Reply, question: Question) -> float | None:
    """The best score against any of the right answers. `exact_match` also wants the right calls, and no others."""
    right_calls = [plain_call(call["function"]) for call in question.tool_calls or ()]
    if name == "exact_match" and question.answer is not None and reply.tool_calls != right_calls:
        return 0.0
    scores = (CHECKS[name](reply.content, expected) for expected in question.answers or (None,))
    return max((score for score in scores if score is not None), default=None)
