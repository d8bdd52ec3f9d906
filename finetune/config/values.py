"""The kinds of value that a key can hold, and the base of every validated record."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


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
