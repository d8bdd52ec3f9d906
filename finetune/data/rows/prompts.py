"""Rows that are to be answered: a prompt, perhaps the right answer, and every column for whoever scores the result."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from finetune.data.read.jsonfiles import Number
from finetune.data.read.records import Document, Malformed, Note, Record, Row
from finetune.data.rows.columns import Columns
from finetune.data.rows.conversations import Conversation, Message
from finetune.data.rows.fields import Fields
from finetune.data.rows.preferences import Continuation, read_pair
from finetune.data.rows.shapes import Empty, as_turns, read_turns


class Question(NamedTuple):
    """All of it is plain JSON."""

    row: int
    """From 0, in file order."""
    prompt: str | list[Message]
    """Messages where the data has them, and otherwise the text."""
    answer: str | None
    columns: dict[str, Any]
    is_continued: bool = False
    """Whether the prompt is plain text, which has no template."""

    @property
    def text(self) -> str:
        """The prompt's last turn."""
        return self.prompt if isinstance(self.prompt, str) else str(self.prompt[-1]["content"])


class Prompt(NamedTuple):
    given: str | Conversation
    """Plain text is continued, and a conversation is answered."""
    question: Question
    loses_turn: bool = False
    """Whether the prompt ended in an assistant turn, though the answer has a column of its own."""


def by_line(rows: Iterator[Row], note: Note) -> Iterator[Row]:
    """Running text has no rows, so each of its lines is taken as one."""
    unfinished = ""
    for row in rows:
        if not isinstance(row, Document):
            yield row
            continue
        note("each line is a prompt")
        lines = (unfinished + row.text).split("\n")
        unfinished = "" if row.is_last else lines.pop()
        yield from (
            Record(number, {"text": line.rstrip()}) for number, line in enumerate(lines, row.line) if line.strip()
        )


def plain_columns(row: dict[str, Any]) -> dict[str, Any]:
    """A copy with JSON's numbers as numbers, and anything that JSON lacks as text."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {str(key): plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if isinstance(value, Number):
            return json.loads(value) if len(value) < 1000 else str(value)
        return value if value is None or isinstance(value, str | int | float) else str(value)

    return plain(row)  # type: ignore[no-any-return]


def read_prompt(row: int, raw: dict[str, Any], fields: Fields, columns: Columns, system: str | None) -> Prompt:
    """`raw` is from `plain_columns`, since reading uses `fields` up."""
    if columns.rejected:
        transcript = read_pair(fields, columns, system).answers[0]
        if not isinstance(transcript, Continuation):
            raise Malformed("this pair is of messages, and the first is of text", "Store all rows alike.")
        return Prompt(transcript.prompt, Question(row, transcript.prompt, transcript.answer, raw, is_continued=True))
    if columns.response and (columns.response not in fields or fields.peek(columns.response) in (None, "")):
        columns = replace(columns, response=None)
    has_turns = bool(columns.messages or (columns.prompts and as_turns(fields.peek(columns.prompts[0]))))
    content = read_turns(fields, columns, system)
    if isinstance(content, str):
        return Prompt(content, Question(row, content, None, raw, is_continued=True))
    messages, answers = content.messages, list[str]()
    while messages and messages[-1]["role"] == "assistant":
        answers.insert(0, messages.pop()["content"])
    loses_turn = bool(columns.response) and len(answers) > 1
    answer = answers[-1] if loses_turn else "\n".join(answers)
    if (
        not messages
        or messages[-1]["role"] == "system"
        or not (messages[-1]["content"].strip() or messages[-1]["role"] == "tool")
    ):
        raise Empty("empty prompt")
    prompt = plain_columns({"": messages})[""] if has_turns else messages[-1]["content"]
    return Prompt(content, Question(row, prompt, answer if answer.strip() else None, raw), loses_turn)
