"""How a card is described, and how `hardware=` names one."""

from __future__ import annotations

import re

from finetune.config.values import Frozen, Positive


class CardRates(Frozen):
    """What a card sustains in large products, in elementwise kernels and in an all-reduce."""

    tflops: Positive
    memory_gbps: Positive
    link_gbps: Positive = 8


class Card(Frozen):
    """A file of `conf/hardware/`."""

    name: str
    usable_gib: Positive
    capability: Positive
    tflops: Positive | None = None
    """The published dense 16-bit rate."""
    rates: CardRates | None = None
    reported_as: str | None = None
    """A word of the name that its driver gives it."""


_GENERATIONS = {"volta": 7.0, "turing": 7.5, "ampere": 8.0, "ada": 8.9, "hopper": 9.0, "blackwell": 10.0}
UNLISTED = f"For another card, give its memory and generation, as in 2x48gb_ada ({', '.join(_GENERATIONS)})."


def parse_hardware(spec: str) -> tuple[int, str]:
    """The count and the card of a value such as `4x3080`."""
    parsed = re.fullmatch(r"(?:([1-9]\d*)x)?(?:rtx_?)?(.+)", spec.lower())
    return (int(parsed[1] or 1), parsed[2]) if parsed else (1, spec)


def unlisted_card(name: str) -> Card | None:
    """From its memory and generation, as in `48gb_ada`. Its speed is unknown."""
    found = re.fullmatch(rf"([1-9]\d{{0,3}}(?:\.\d+)?) ?gi?b[-_ ]?({'|'.join(_GENERATIONS)})", name)
    if not found:
        return None
    # The driver, and on some cards error correction, take a few percent.
    return Card(
        name=f"{found[1]} GB {found[2].capitalize()} card",
        usable_gib=0.93 * float(found[1]),
        capability=_GENERATIONS[found[2]],
    )
