"""What the user asks for, checked before torch is imported: the prompt, and how its answer is sampled."""

from __future__ import annotations

import copy
import itertools
import json
import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.common.errors import ConfigError, UsageError
from finetune.common.files import expanded
from finetune.data.read.images import as_source
from finetune.data.read.records import Malformed
from finetune.data.rows.blocks import read_tools
from finetune.data.rows.conversations import Conversation, read_conversation
from finetune.data.rows.images import place_images

_SCHEMA_KEYWORDS = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int

    @classmethod
    def of(cls, max_new_tokens: Any = 256, temperature: Any = None, top_p: Any = 1.0, seed: Any = None) -> Decoding:
        """Greedy unless `temperature` or `top_p` is given. Without a seed, each call differs."""

        def require(name: str, value: Any, kinds: Any, low: float, high: float, wanted: str) -> None:
            if isinstance(value, bool) or not isinstance(value, kinds) or not low <= value <= high:
                raise ConfigError(f"{name}={value!r:.40} is not valid.", f"It should be {wanted}.")

        require("top_p", top_p, int | float, 0, 1, "from 0 to 1")
        temperature = float(top_p < 1) if temperature is None else temperature
        seed = secrets.randbits(63) if seed is None else seed
        require("max_new_tokens", max_new_tokens, int, 1, 2**63, "a positive whole number")
        require("temperature", temperature, int | float, 0, 100, "from 0, which is greedy, to 100")
        require("seed", seed, int, -(2**63), 2**64 - 1, "a whole number of at most 64 bits")
        return cls(max_new_tokens, temperature, top_p, seed % 2**64)


def read_schema(given: Any) -> dict[str, Any]:
    """A JSON schema, from itself, its file or a pydantic class. OpenAI's wrapping of it is taken off."""
    fix = 'Give a JSON schema, such as {"type": "object", "properties": {"city": {"type": "string"}}}.'
    name = "The schema"
    if isinstance(given, str | os.PathLike):
        name = os.fspath(given)
        try:
            given = json.loads(expanded(given).read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise UsageError(f"{name[:200]} cannot be read as a file of JSON.", fix, str(error)) from None
    elif hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    for wrapper in ("json_schema", "schema"):
        if isinstance(given, Mapping) and isinstance(given.get(wrapper), Mapping):
            given = given[wrapper]
    # An example of an answer would be a schema too, and would allow anything.
    if not (isinstance(given, Mapping) and _SCHEMA_KEYWORDS & given.keys()):
        raise UsageError(f"{name} is no JSON schema, since it says nothing of a type.", fix)
    return dict(given)


def as_conversation(
    prompt: Any, tools: Any = None, images: Sequence[Any] = (), folder: Path | None = None
) -> Conversation:
    """From a text, or from messages in any form that training reads. No image is read from a file, but in `folder`."""
    if isinstance(prompt, str):
        if not (tools or images):
            return Conversation([{"role": "user", "content": prompt}])
        prompt = [{"role": "user", "content": prompt}]
    fix = 'Give a text, or a list of messages such as {"role": "user", "content": "Hello"}.'
    if not (isinstance(prompt, list) and prompt):
        raise UsageError("There is no prompt.", fix)
    try:
        messages, own_tools, _ = read_conversation([_with_lines(turn) for turn in copy.deepcopy(prompt)])
        for turn in messages:
            if "images" in turn:
                turn["images"] = [None if each is None else as_source(each) for each in turn["images"]]
        place_images(messages, list(map(as_source, images)), folder)
        tools = [*(read_tools(copy.deepcopy(tools)) if tools else ()), *(own_tools or ())]
    except Malformed as problem:
        raise UsageError(f"The prompt cannot be read: {problem.what}.", problem.fix) from None
    if not messages:
        raise UsageError("There is no prompt.", fix)
    return Conversation(messages, tools or None)


def _with_lines(turn: Any) -> Any:
    """Servers put a line break between the text parts of a message, and clients count on it."""
    parts = turn.get("content") if isinstance(turn, dict) else None
    if not isinstance(parts, list):
        return turn
    for one, following in itertools.pairwise(parts):
        if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in (one, following)):
            one["text"] += "\n"
    return turn
