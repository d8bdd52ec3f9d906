"""Rows that are to be answered: a prompt, perhaps the right answer, and every column for whoever scores the result."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from finetune.data.read.jsonfiles import Number
from finetune.data.read.records import Document, Malformed, Note, Record, Row, canonical
from finetune.data.rows.blocks import Tool
from finetune.data.rows.columns import Columns
from finetune.data.rows.conversations import Conversation, Message
from finetune.data.rows.fields import Fields, spelt_out
from finetune.data.rows.images import MARKER, with_markers
from finetune.data.rows.preferences import Continuation, read_pair
from finetune.data.rows.shapes import Empty, has_turns, read_turns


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
    tools: list[Tool] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    """Those of the right answer."""
    prefill: str = ""
    """How the answer begins, where the prompt ends in an assistant turn."""
    turns: Sequence[Any] | None = None
    """The fields of the whole `Conversation`, if a teacher is to read it under a template of its own."""

    @property
    def text(self) -> str:
        """The prompt's last turn."""
        return self.prompt if isinstance(self.prompt, str) else str(self.prompt[-1]["content"])

    @property
    def answers(self) -> list[str]:
        """Every right answer. SQuAD and its like list several, of which the first is the one that is trained."""
        if self.answer is None:
            return []
        for name, listed in self.columns.items():
            if canonical(name) in ("answers", "answers.text"):
                with suppress(Malformed):
                    listed = spelt_out(listed) if isinstance(listed, str) else listed
                listed = listed.get("text") if isinstance(listed, dict) else listed
                if isinstance(listed, list):
                    texts = [str(each.get("text") if isinstance(each, dict) else each) for each in listed]
                    if texts[:1] == [self.answer]:
                        return texts
        return [self.answer]


class Prompt(NamedTuple):
    given: str | Conversation
    """Plain text is continued, and a conversation is answered."""
    question: Question


def by_line(rows: Iterator[Row], note: Note) -> Iterator[Row]:
    """Running text has no rows, so each of its lines is taken as one."""
    unfinished, blanks = "", 0
    for row in rows:
        if not isinstance(row, Document):
            yield row
            continue
        note("each line is a prompt")
        lines = (unfinished + row.text).split("\n")
        unfinished = "" if row.is_last else lines.pop()
        for number, line in enumerate(lines, row.line):
            if line.strip():
                yield Record(number, {"text": line.rstrip()}, blanks_before=blanks)
            blanks = 0 if line.strip() else blanks + 1


def plain_columns(row: dict[str, Any]) -> dict[str, Any]:
    """A copy with JSON's numbers as numbers, and anything that JSON lacks as text."""
    return {str(key): _plain(value) for key, value in row.items()}


def _plain(value: Any) -> Any:
    if type(value) is str:
        return MARKER if value.startswith("data:image/") else value  # an embedded image would fill the memory
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    if isinstance(value, dict):
        return plain_columns(value)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Number):
        return json.loads(value) if len(value) < 1000 else str(value)
    return value if value is None or type(value) in (int, float, bool) else str(value)


def read_prompt(row: int, raw: dict[str, Any], fields: Fields, columns: Columns, system: str | None) -> Prompt:
    """`raw` is from `plain_columns`, since reading uses `fields` up."""
    if columns.rejected:
        transcript = read_pair(fields, columns, system).answers[0]
        if not isinstance(transcript, Continuation):
            raise Malformed("this pair is of messages, and the first is of text", "Store all rows alike.")
        return Prompt(transcript.prompt, Question(row, transcript.prompt, transcript.answer, raw, is_continued=True))
    if columns.response and (columns.response not in fields or fields.peek(columns.response) in (None, "")):
        columns = replace(columns, response=None)
    reference = None
    if columns.reference and columns.reference in fields:
        reference = fields.text(columns.reference, "the right answer").strip() or None
    is_in_turns = has_turns(fields, columns)
    content = read_turns(fields, columns, system)
    if isinstance(content, str):
        return Prompt(content, Question(row, content, reference, raw, is_continued=True))
    messages, answers = content.messages, list[str]()
    calls = messages[-1].get("tool_calls") if messages else None
    while messages and messages[-1]["role"] == "assistant":
        answers.insert(0, messages.pop()["content"])
    # A conversation ends in its answer. A column of prompts that ends in an assistant turn gives the answer's start.
    prefill = ""
    if not columns.messages and len(answers) > bool(columns.response) and not calls:
        prefill = answers.pop(0)
    if (
        not messages
        or messages[-1]["role"] == "system"
        or not (messages[-1]["content"].strip() or messages[-1]["role"] == "tool")
    ):
        raise Empty("empty prompt")
    shown = with_markers(messages)
    prompt = plain_columns({"": shown})[""] if is_in_turns else shown[-1]["content"]
    answer = reference or "\n".join(answers)
    expected = answer if answer.strip() or calls else None
    return Prompt(content, Question(row, prompt, expected, raw, False, content.tools, calls, prefill))
