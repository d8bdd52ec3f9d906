"""The kinds of value that a key can hold, among them cards and scorers, and the base of every validated record."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from finetune.common.errors import ConfigError, suggest

# The kinds of value that a key can hold, and the base of every validated record.


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def listed(value: Any) -> Any:
    """Accept `a,b` and `[a, b]` as typed in a shell."""
    if not isinstance(value, str):
        return () if value is None else value
    if value.startswith("[") and value.endswith("]"):
        value = value[1:-1]
    return tuple(item.strip().strip("'\"") for item in value.split(",") if item.strip())


def _split(value: Any) -> Any:
    """At spaces, since a value may hold commas. Hydra's `[a,b]` is a list too."""
    if isinstance(value, str):
        return listed(value) if value.startswith("[") else tuple(value.split())
    return () if value is None else value


# Far above any real setting, and low enough for every product of settings to stay a number.
MOST = 10**12
Count = Annotated[int, Field(gt=0, le=MOST), BeforeValidator(_not_a_boolean)]
Whole = Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(_not_a_boolean)]
Positive = Annotated[float, Field(gt=0, le=MOST), BeforeValidator(_not_a_boolean)]
NonNegative = Annotated[float, Field(ge=0, le=MOST), BeforeValidator(_not_a_boolean)]
Share = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_not_a_boolean)]
Names = Annotated[tuple[str, ...], BeforeValidator(listed)]
Words = Annotated[tuple[str, ...], BeforeValidator(_split)]
Auto = Literal["auto"]


class Frozen(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Stored(Frozen):
    """A record that runs keep. It passes over the fields that only another release has."""

    model_config = ConfigDict(extra="ignore")


# How a card is described, and how `hardware=` names one.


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


# How `reward.functions` and `eval.metrics` name what scores an answer. Nothing here runs any of it.

REWARDS = ("exact_match", "number", "math", "json")
METRICS = (*REWARDS, "f1", "rouge", "chrf")
FILE_AND_NAME = re.compile(r"(?s)(.+\.py):([^\W\d]\w*)")


class Scorer(NamedTuple):
    kind: Literal["built_in", "file", "model"]
    source: str
    """The file, or the model."""
    name: str
    """The built-in's name, the function's, or the model's label. A model with one score has none."""

    def __str__(self) -> str:
        return ":".join(filter(None, ("model" * (self.kind == "model"), self.source, self.name)))


def parse_scorer(text: str, key: str = "", built_in: Sequence[str] = METRICS) -> Scorer:
    if text in built_in:
        return Scorer("built_in", "", text)
    if found := FILE_AND_NAME.fullmatch(text):
        return Scorer("file", found[1], found[2])
    if key != "eval.metrics" and (found := re.fullmatch(r"model:([^:]+)(?::(.+))?", text)):
        return Scorer("model", found[1], found[2] or "")
    forms = ("FILE.py:FUNCTION",) if key == "eval.metrics" else ("FILE.py:FUNCTION", "model:HUB_ID[:LABEL]")
    fix = f"Add the function's name: {text}:FUNCTION" if text.endswith(".py") else suggest(text, [*built_in, *forms])
    raise ConfigError(f"{key} names nothing that scores an answer: {text}.", fix)
