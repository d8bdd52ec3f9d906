"""Which columns hold what, and one record to one text or conversation."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from finetune.config.schema import Source
from finetune.data.read.records import Malformed, canonical
from finetune.data.rows.conversations import Conversation, Message, as_text, read_messages, read_tools
from finetune.errors import DataError, suggest

_MESSAGES = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "user", "human", "q", "questions", "user_prompt")
_CONTEXTS = ("input", "context", "inputs")
_RESPONSES = ("response", "completion", "answer", "output", "target", "assistant", "solution", "reply", "a", "answers")
_TEXTS = ("text", "content", "document")
_SYSTEMS = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
_METADATA = re.compile(r"(.*_)?(id|idx|index|url|source|meta|metadata|date|timestamp|language|lang)|#|no|_index_.*")
_PLACEHOLDER = re.compile(r"\{([^\W\d][\w -]*)\}")


class Empty(Exception):
    """A well-formed row with nothing to learn from. Its argument is the reason."""


@dataclass(frozen=True)
class Shape:
    """Column names are canonical."""

    text: str | None = None
    messages: str | None = None
    prompt: str | None = None
    context: str | None = None
    template: str | None = None
    response: str | None = None
    system: str | None = None

    def describe(self) -> str:
        if self.text or self.messages:
            return f"text from {self.text!r}" if self.text else f"conversations from {self.messages!r}"
        prompt = "the template" if self.template else " and ".join(repr(c) for c in (self.prompt, self.context) if c)
        return f"prompts from {prompt}, answers from {self.response!r}"

    def unused(self, columns: Sequence[str]) -> list[str]:
        used = {self.text, self.messages, self.prompt, self.context, self.response, *_placeholders(self.template)}
        used |= set() if self.text else {*_SYSTEMS, *_TOOLS, "history"}
        return [name for name in columns if canonical(name) not in used]

    def read(self, record: dict[str, Any]) -> str | Conversation:
        fields = {canonical(name): value for name, value in record.items()}
        if self.text:
            if not (text := as_text(_required(fields, self.text), self.text)).strip():
                raise Empty("empty text")
            return text
        messages = read_messages(_required(fields, self.messages)) if self.messages else self._pair(fields)
        system = as_text(_first(fields, _SYSTEMS), "the system prompt") or self.system
        if system and not (messages and messages[0]["role"] == "system"):
            messages.insert(0, {"role": "system", "content": system})
        answers = [message for message in messages[1:] if message["role"] == "assistant" and "weight" not in message]
        if not answers:
            raise Empty("no assistant turn")
        if not all(answer["content"].strip() or "tool_calls" in answer for answer in answers):
            raise Empty("empty answer")
        if not all(message["content"].strip() for message in messages if message["role"] == "user"):
            raise Empty("empty prompt")
        return Conversation(messages, read_tools(_first(fields, _TOOLS)))

    def _pair(self, fields: dict[str, Any]) -> list[Message]:
        if self.template:
            prompt = _PLACEHOLDER.sub(lambda at: as_text(_required(fields, canonical(at[1])), at[1]), self.template)
        else:
            prompt = _required(fields, self.prompt)
            if self.context and (context := as_text(fields.get(self.context), self.context)).strip():
                prompt = "\n\n".join(filter(None, (as_text(prompt, "the prompt"), context)))
        asked, answered = _turns(prompt, "user"), _turns(_required(fields, self.response), "assistant")
        history = fields.get("history")
        pairs = [pair for pair in history if isinstance(pair, list)] if isinstance(history, list) else []
        earlier = [turn for pair in pairs for turn in map(_turn, pair, ("user", "assistant"))]
        return earlier + asked + answered


def known_names(source: Source) -> Callable[[list[str]], int]:
    given = (source.text, source.messages, source.prompt, source.response)
    names = {canonical(name) for name in given if name} | {*_placeholders(source.prompt_template)}
    names = names or {*_MESSAGES, *_PROMPTS, *_CONTEXTS, *_RESPONSES, *_TEXTS}
    return lambda cells: sum(len(cell) < 200 and canonical(cell) in names for cell in cells)


def recognise(columns: Sequence[str], source: Source, file: str) -> Shape:
    found = {canonical(name): name for name in columns}

    def named(key: str, name: str | None) -> str | None:
        if name is not None and canonical(name) not in found:
            raise DataError(f"{file} has no column {name!r}, which data.{key} names.", suggest(name, found.values()))
        return name and canonical(name)

    def usual(key: str, names: Sequence[str], taken: str | None = None) -> str | None:
        matches = [name for name in names if name in found and name != taken]
        if len(matches) > 1:
            options = " or ".join(f"data.{key}={shlex.quote(found[name])}" for name in matches)
            raise DataError(f"{file} has several columns that could be the {key}.", f"Add {options}.")
        return next(iter(matches), None)

    for name in _placeholders(source.prompt_template):
        named("prompt_template", name)
    if source.text:
        return Shape(text=named("text", source.text))
    if source.messages or (not source.names_columns and usual("messages", _MESSAGES)):
        return Shape(messages=named("messages", source.messages) or usual("messages", _MESSAGES), system=source.system)

    prompt, response, context = named("prompt", source.prompt), named("response", source.response), None
    response = response or usual("response", _RESPONSES, prompt)
    if response and not prompt and not source.prompt_template:
        prompt, context = usual("prompt", _PROMPTS, response), usual("prompt", _CONTEXTS, response)
        prompt, context = (prompt, context) if prompt else (context, None)
    if response and (prompt or source.prompt_template):
        return Shape(None, None, prompt, context, source.prompt_template, response, source.system)

    content = [name for name in found if not _METADATA.fullmatch(name)]
    if len(content) == 1 and not source.names_columns:
        if source.system:
            raise DataError(f"data.system needs conversations, and {file} holds plain text.", "Set data.system=null.")
        return Shape(text=content[0])
    names = [shlex.quote(found[name]) for name in content] + ["PROMPT_COLUMN", "ANSWER_COLUMN"]
    raise DataError(
        f"It is not clear which columns of {file} to learn from.",
        f"Add data.prompt={names[0]} data.response={names[1]} to learn answers, or data.text={names[0]} for plain "
        "text. If these are not column names, add a header row or set data.delimiter.",
        f"its columns are {', '.join(repr(name[:60]) for name in columns)}",
    )


def _placeholders(template: str | None) -> list[str]:
    return [canonical(name) for name in _PLACEHOLDER.findall(template or "")]


def _required(fields: dict[str, Any], name: str | None) -> Any:
    if name not in fields:
        raise Malformed(f"the row has no {name!r}", "Add it. In a table, put a cell with line breaks in double quotes.")
    return fields[name]


def _first(fields: dict[str, Any], names: tuple[str, str]) -> Any:
    return fields.get(names[0]) or fields.get(names[1])


def _turn(value: Any, role: str) -> Message:
    return {"role": role, "content": as_text(value, "the prompt" if role == "user" else "the answer")}


def _turns(value: Any, role: str) -> list[Message]:
    is_conversation = isinstance(value, list) and value and isinstance(value[0], dict)
    return read_messages(value) if is_conversation else [_turn(value, role)]
