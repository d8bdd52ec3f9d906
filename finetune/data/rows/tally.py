"""What happened to the rows of one source. Nothing is dropped or changed without being counted here."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel

from finetune.data.rows.conversations import Conversation, Message
from finetune.data.rows.images import with_markers

MOST_LOST = 0.05
"""The share of the rows, or of the answers' text, that may be left out without the user's asking."""

_PLACES_KEPT = 10
# Keys may themselves be data, different in every row.
_NAMES_KEPT = 10_000
_OTHERS = "others"
_COUNTS: tuple[str, ...] = (
    "rows",
    "conversations",
    "answer_tokens",
    "lost_tokens",
    "cut_rows",
    "cut_text",
    "templated",
    "transcripts",
)
_REASONS: tuple[str, ...] = ("dropped", "truncated", "control_tokens", "lost_characters", "remarks")
_REASONS += ("left_out_by_template", "foreign_templates", "documents")

Place = tuple[int, int]
"""A file's index in its source, and a line."""


class Occurrences(BaseModel):
    count: int = 0
    places: list[Place] = []


Reasons = dict[str, Occurrences]


class Tally(BaseModel):
    rows: int = 0
    conversations: int = 0
    dropped: Reasons = {}
    accepted: set[str] = set()
    """The reasons in `dropped` that a key or the data's own marks asked for."""
    text: int = 0
    """The characters of all answers."""
    lost_text: int = 0
    """Of those, the ones that are left out unasked."""
    splits: dict[str, int] = {}
    """The rows of each split that the data names, whether or not it is read."""
    other_splits: dict[str, int] = {}
    doubts: Reasons = {}
    """By what may be misread and its fix, on two lines."""
    lacking: list[tuple[str, str, str]] = []
    """What the answers depend on and the prompts lack: the cause, the evidence and the fix."""
    left_out_by_template: Reasons = {}
    foreign_templates: Reasons = {}
    documents: Reasons = {}
    truncated: Reasons = {}
    control_tokens: Reasons = {}
    lost_characters: Reasons = {}
    remarks: Reasons = {}
    unread_text: Reasons = {}
    """By path: fields inside turns that hold text, and that nothing reads."""
    unused: dict[str, Place] = {}
    """The path of every field that nothing reads, and where it is first seen."""
    columns: set[str] = set()
    """Canonical names, of the first few hundred."""
    other_objective: tuple[str, str] | None = None
    """Under `sft`, if the rows are preferences: what they are, and the fix."""
    transcripts: int = 0
    """Of `conversations`, the pairs of plain texts."""
    templated: int = 0
    """Plain texts that are already in the chat template."""
    systems: list[str | None] = []
    """The first two system prompts that differ, so one alone is shared by every conversation."""
    template_options: list[dict[str, Any]] = []
    """Likewise."""
    has_options_column: bool = False
    has_tools: bool = False
    has_reasoning: bool = False
    image_prompts: list[str | None] = []
    """Likewise, of the questions around images. None stands for a conversation with several."""
    has_rows_without_images: bool = False
    file_notes: list[tuple[int, str]] = []
    answer_tokens: int = 0
    """Supervised tokens of conversations, before any cut."""
    lost_tokens: int = 0
    cut_rows: int = 0
    cut_text: int = 0
    """The characters of those rows' answers."""
    longest: int = 0
    """The longest conversation, before any cut."""
    image_sides: dict[int, int] = {}
    """How often each length in pixels is an image's longer side."""

    __setattr__ = object.__setattr__  # pydantic's own would take a tenth of the time of a scan

    def drop(self, reason: str, place: Place, is_accepted: bool = False, rows: int = 1) -> None:
        record(self.dropped, reason, place, rows)
        if is_accepted:
            self.accepted.add(reason)

    @property
    def dropped_unasked(self) -> Reasons:
        return {reason: found for reason, found in self.dropped.items() if reason not in self.accepted}

    def leave_unused(self, paths: Iterable[str], place: Place) -> None:
        for path in paths:
            self.unused.setdefault(path if len(self.unused) < _NAMES_KEPT or path in self.unused else _OTHERS, place)

    def note_prompt(self, conversation: Conversation) -> None:
        messages = conversation.messages
        system = messages[0]["content"] if messages[0]["role"] == "system" else None
        _keep_two(self.systems, system)
        _keep_two(self.template_options, conversation.options or {})
        self.has_tools = self.has_tools or conversation.uses_tools
        if any("images" in turn for turn in messages):
            questions = [turn["content"] for turn in with_markers(messages) if turn["role"] == "user"]
            _keep_two(self.image_prompts, questions[0] if len(questions) == 1 else None)
        else:
            self.has_rows_without_images = True
        self.has_reasoning = self.has_reasoning or any(map(_has_reasoning, messages))

    def absorb(self, other: Tally) -> None:
        for name in _COUNTS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.longest = max(self.longest, other.longest)
        self.accepted |= other.accepted
        for side, images in other.image_sides.items():
            self.image_sides[side] = self.image_sides.get(side, 0) + images
        for name in _REASONS:
            for reason, found in getattr(other, name).items():
                mine = getattr(self, name).setdefault(reason, Occurrences())
                mine.count += found.count
                mine.places = (mine.places + found.places)[:_PLACES_KEPT]


def record(reasons: Reasons, reason: str, place: Place, count: int = 1) -> None:
    if reason not in reasons:
        reason = reason if len(reasons) < _NAMES_KEPT else _OTHERS
        reasons.setdefault(reason, Occurrences())
    found = reasons[reason]
    found.count += count
    if len(found.places) < _PLACES_KEPT:
        found.places.append(place)


def _has_reasoning(message: Message) -> bool:
    is_inline = message["role"] == "assistant" and message["content"].lstrip().startswith("<think>")
    return is_inline or "reasoning_content" in message


def _keep_two(seen: list[Any], value: Any) -> None:
    if len(seen) < 2 and value not in seen:
        seen.append(value)


def total(reasons: Reasons) -> int:
    return sum(found.count for found in reasons.values())
