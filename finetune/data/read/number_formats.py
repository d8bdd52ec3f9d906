"""A number as a spreadsheet's format shows it: 007, 1.50, 12.5%, $1,200.00, (555) 010-0199."""

from __future__ import annotations

import re
from decimal import ROUND_HALF_UP, Decimal, localcontext

_SECTION = re.compile(r'(?:"[^"]*"|\\.|[^;])+')
_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*\]|General|.')
_DIGITS = ("0", "#", "?")


def as_shown(value: float, number_format: str) -> str:
    """Scientific notation, fractions, thousands and conditions give the whole value, which is the same number."""
    whole = f"{value:.15g}" if isinstance(value, float) else str(value)
    if number_format in ("General", "@"):
        return whole
    sections = _SECTION.findall(number_format)  # for positive numbers, negative ones and zero
    place = 1 if value < 0 else 2 if value == 0 else 0
    sign = "-" if value < 0 and len(sections) < 2 else ""
    tokens = _TOKEN.findall(sections[place if place < len(sections) else 0])
    bare = "".join(token for token in tokens if len(token) == 1)
    if re.search(r"[eE][-+]|/[0#?\d]|,(?![0#?])|@", bare) or re.search(r"\[[<>=]", number_format):
        return whole
    if "General" in tokens:
        return sign + "".join(whole.lstrip("-") if token == "General" else _literal(token) for token in tokens)

    point = tokens.index(".") if "." in tokens else len(tokens)
    before, after = tokens[:point], tokens[point + 1 :]
    decimals = sum(token in _DIGITS for token in after)
    with localcontext(rounding=ROUND_HALF_UP):
        number = abs(Decimal(whole)) * 100 ** tokens.count("%")
        integer, _, fraction = f"{number:.{decimals}f}".partition(".")
    integer = integer.lstrip("0").zfill(before.count("0"))
    if "," in before and integer:
        integer = f"{int(integer):,}"
    fraction = fraction.rstrip("0").ljust(after.count("0"), "0")
    point_and_fraction = f".{fraction}" if fraction else ""
    return (sign + _filled(before, integer) + _filled(after, point_and_fraction)).strip()


def _filled(tokens: list[str], digits: str) -> str:
    """Each placeholder takes a digit from the right, and the first takes all that are left."""
    first = next((place for place, token in enumerate(tokens) if token in _DIGITS), None)
    shown: list[str] = []
    for place, token in reversed(list(enumerate(tokens))):
        if token in _DIGITS:
            cut = 0 if place == first else max(len(digits) - 1, 0)
            shown.append(digits[cut:])
            digits = digits[:cut]
        elif token != ",":
            shown.append(_literal(token))
    return "".join(reversed(shown))


def _literal(token: str) -> str:
    if token[0] == "[":  # a currency as [$€-407], or a colour
        return token[2:-1].partition("-")[0] if token[1] == "$" else ""
    if token[0] in "_*":  # padding
        return ""
    return token.strip('"') if token[0] == '"' else token[-1]
