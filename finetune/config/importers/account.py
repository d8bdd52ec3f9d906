"""The account of a config's keys. Each is carried over, or dropped, or reported as changing what is learned."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from finetune.common.display import Displayable, fields
from finetune.common.errors import ConfigError
from finetune.config.values import Frozen

UNKNOWN = "finetune has nothing like it, and trains without it"
_USUALLY_ON = re.compile(r"enable_thinking|scale_rewards|shuffle_\w+")


class Imported(Displayable, Frozen):
    path: Path
    tool: str
    carried: dict[str, str]
    """From their key to ours."""
    defaults: dict[str, str]
    """Our keys that are set to their defaults, with the values."""
    dropped: dict[str, str]
    """From their key to the reason."""
    changed: dict[str, str]
    """From their key to how this run will learn differently."""
    batch_size: str
    """How it was worked out."""

    def rows(self) -> list[tuple[str, str]]:
        by_reason: dict[str, list[str]] = {}
        for key, reason in self.dropped.items():
            by_reason.setdefault(reason, []).append(key)
        return [
            *(("Changes what is learned", f"{key}: {how}") for key, how in self.changed.items()),
            ("Batch size", self.batch_size),
            ("Carried over", ", ".join(f"{key} → {ours}" for key, ours in self.carried.items())),
            *[("Their defaults", ", ".join(f"{key}={value}" for key, value in self.defaults.items()))]
            * bool(self.defaults),
            *(("Dropped", f"{', '.join(keys)}: {reason}") for reason, keys in by_reason.items()),
        ]

    def __rich__(self) -> RenderableType:
        return Group(fields(self.rows()), Text(f"Wrote {self.path}. Next: finetune plan recipe={self.path}"))


class Account:
    """Whoever reads one of their keys takes it out, so whatever is left at the end is reported."""

    def __init__(self, theirs: Mapping[Any, Any], prefix: str = "", parent: Account | None = None) -> None:
        self.left = {str(key): value for key, value in theirs.items()}
        self.recipe: dict[str, Any] = {}
        self._prefix = prefix
        self.carried: dict[str, str] = parent.carried if parent else {}
        self.defaults: dict[str, str] = parent.defaults if parent else {}
        self.dropped: dict[str, str] = parent.dropped if parent else {}
        self.changed: dict[str, str] = parent.changed if parent else {}
        self.batch_size = ""

    def within(self, name: str, theirs: Any) -> Account:
        """For a nested mapping. It has a recipe of its own, and shares the rest."""
        if not isinstance(theirs, Mapping):
            raise ConfigError(
                f"{self._prefix}{name} should hold keys and values.", "Check that the other tool runs this config."
            )
        return Account(theirs, f"{self._prefix}{name}.", self)

    def has(self, key: str) -> bool:
        return self.left.get(key) not in (None, False, "", [], {})

    def take(self, key: str, ours: str, default: Any = None) -> Any:
        """For a value that goes into our key `ours` in some way that the caller works out."""
        if self.left.get(key) is None:
            return default
        self.carried[self._prefix + key] = ours
        return self.left.pop(key)

    def carry(self, key: str, ours: str, default: Any = None, convert: Callable[[Any], Any] | None = None) -> None:
        """`default` is theirs."""
        is_given = self.left.get(key) is not None
        if (value := self.take(key, ours, default)) is None:
            return
        try:
            self.recipe[ours] = convert(value) if convert else value
        except (ValueError, TypeError):
            raise ConfigError(
                f"{self._prefix}{key}={value} is not valid.", "Check that the other tool runs this config."
            ) from None
        if not is_given:
            self.defaults[ours] = str(self.recipe[ours])

    def choose(self, key: str, ours: str, default: str, choices: Mapping[str, str], otherwise: str) -> None:
        """`choices` are by a pattern for their value."""
        theirs = str(self.left.get(key) or default)
        if found := next((value for pattern, value in choices.items() if re.fullmatch(pattern, theirs)), None):
            self.carry(key, ours, default, lambda _: found)
        else:
            self.recipe[ours] = otherwise
            self.change(key, f"there is no {theirs}, so {ours}={otherwise} is used")

    def change(self, key: str, how: str) -> None:
        self.left.pop(key, None)
        self.carried.pop(self._prefix + key, None)
        self.changed[self._prefix + key] = how

    def drop(self, pattern: str, reason: str) -> None:
        for key in [key for key in self.left if re.fullmatch(pattern, key)]:
            self.dropped[self._prefix + key] = reason
            del self.left[key]

    def refuse(self, key: str, what: str) -> ConfigError:
        return ConfigError(
            f"This config {what}, which finetune cannot do.", "Keep using the other tool for it.", self._prefix + key
        )

    def close(self, dropped: Mapping[str, str], changed: Mapping[str, str]) -> None:
        """Each table is from a pattern for their keys to what to say of them."""
        for key in list(self.left):
            reason = next((why for pattern, why in dropped.items() if re.fullmatch(pattern, key)), None)
            is_set = self.has(key) or (self.left[key] is False and _USUALLY_ON.fullmatch(key))
            if reason or not is_set:
                self.dropped[self._prefix + key] = reason or "empty or switched off"
            else:
                self.change(key, next((how for pattern, how in changed.items() if re.fullmatch(pattern, key)), UNKNOWN))
