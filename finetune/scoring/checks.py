"""The built-in checks of one answer. They serve as rewards and as metrics, and give None where they do not apply."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

# A minus is a sign unless it follows a word or a number, as in 10-12. A comma groups digits only in threes.
_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
_NUMBER = re.compile(rf"((?<![\w)])-[$€£]?)?({_DECIMAL})(?:/({_DECIMAL}))?")
_LATEX = {r"\{,\}|,\\!": ",", r"\\\$": "$", r"\\[dt]?frac\{(-?[\d.,]+)\}\{([\d.,]+)\}": r"\1/\2", "[−–]": "-"}


def exact_match(answer: str, expected: str | None) -> float | None:
    return None if expected is None else float(answer.strip() == expected.strip())


def number(answer: str, expected: str | None) -> float | None:
    """Whether both end on the same number."""
    wanted = last_number(expected or "")
    return None if wanted is None else float(last_number(answer) == wanted)


def valid_json(answer: str, _expected: str | None) -> float:
    """An object or an array, with nothing around it. A bare number is JSON too, but would be an easy way to cheat."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return float(isinstance(json.loads(answer, parse_constant=refuse), dict | list))
    except (ValueError, RecursionError):
        return 0.0


def last_number(text: str) -> Fraction | None:
    """A fraction is one number, or any sample with the right denominator would be rewarded."""
    for written, plain in _LATEX.items():
        text = re.sub(written, plain, text)
    if not (found := _NUMBER.findall(text)):
        return None
    sign, *parts = found[-1]
    above, below = (Fraction(Decimal(part.replace(",", "") or 1)) for part in parts)
    return (-above if sign else above) / below if below else None


CHECKS: dict[str, Callable[[str, str | None], float | None]] = {
    "exact_match": exact_match,
    "number": number,
    "json": valid_json,
}
