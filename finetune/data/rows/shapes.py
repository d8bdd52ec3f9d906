"""One row to one text or conversation."""

from __future__ import annotations

import itertools
import re
import string
from contextlib import suppress
from typing import Any

from finetune.config.schema import is_no_template_option
from finetune.data.read.records import Malformed, canonical
from finetune.data.rows.blocks import Tool, are_blocks, read_content, read_tools
from finetune.data.rows.columns import CHOICES, PLACEHOLDER, REASONING, SUPPORTS, USUAL_PROMPTS, Columns
from finetune.data.rows.conversations import Conversation, Message, read_conversation, role_of
from finetune.data.rows.fields import Fields, as_text, is_blank, plain_json, spelt_out, take
from finetune.data.rows.images import USUAL_COLUMNS, place_images, refuse_lone_markers, take_images

# Columns that add to a conversation of any shape.
_SYSTEMS = ("system", "system_prompt", "system_instruction", "systeminstruction", "system_message")
_TOOLS = ("tools", "functions", "tool_config", "toolconfig")
_HISTORIES = ("history", "chat_history", "conversation_history")
_ADDITIONS = frozenset((*_SYSTEMS, *_TOOLS, *_HISTORIES))
PROMPT_COLUMNS = _ADDITIONS | USUAL_PROMPTS | frozenset(SUPPORTS)
"""The names by which a column joins a prompt unasked."""
OPTIONS_COLUMN = "chat_template_kwargs"
_REASONING = frozenset(REASONING)
_EXCELS_LONGEST_CELL = 32_767
_SQUAD_CELL = re.compile(r"""\[?\{\s*["'](text|answer_start)["']|\[(["'].*["'])?\]$""")
_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")
_SHAREGPT_TURN = re.compile(r"""\{["'](from|role)["']: ["'](gpt|assistant)["'], ["'](value|content)["']""")
_SYSTEM_BLOCKS = re.compile(r"""\[\{["'](type|text)["']: |\{(["']role["']: ["']\w+["'], )?["']parts["']: """)


class Empty(Exception):
    """A well-formed row with nothing to learn from. Its argument is the reason."""


class Excluded(Empty):
    """A row that the data itself, or a key, says is not to be learned."""


def read_row(fields: Fields, columns: Columns, system: str | None) -> str | Conversation:
    """`system` is for a conversation that has none."""
    if isinstance(content := read_turns(fields, columns, system), Conversation):
        _refuse_if_empty(content.messages)
    return content


def read_example(fields: Fields, columns: Columns, system: str | None) -> tuple[str | Conversation, int | None]:
    """Like `read_row`, but an empty turn costs only its own answer. If there is one, also gives the characters lost."""
    content = read_turns(fields, columns, system)
    if isinstance(content, str):
        return content, None
    messages = content.messages
    for name in sorted(fields.among(_REASONING) - columns.named):
        if messages and messages[-1]["role"] == "assistant" and isinstance(fields.peek(name), str):
            reasoning = fields.text(name, "the reasoning").strip()
            if reasoning not in messages[-1]["content"]:
                messages[-1].setdefault("reasoning_content", reasoning)
    try:
        _refuse_if_empty(messages)
    except Empty:
        unusable = [answer for before, answer in itertools.pairwise(messages) if _is_unusable(before, answer)]
        for answer in unusable:
            answer["weight"] = 0
        if not any(turn["role"] == "assistant" and "weight" not in turn for turn in messages[1:]):
            raise
        return content, sum(len(answer["content"]) for answer in unusable)
    return content, None


def _is_unusable(before: Message, answer: Message) -> bool:
    if answer["role"] != "assistant" or "weight" in answer:
        return False
    has_no_prompt = before["role"] == "user" and not before["content"].strip()
    return has_no_prompt or not (answer["content"].strip() or "tool_calls" in answer)


def read_turns(fields: Fields, columns: Columns, system: str | None) -> str | Conversation:
    """Whether or not there is an answer among them."""
    additions = fields.among(_ADDITIONS) - columns.named
    if columns.text:
        if not (text := _plain_text(fields, columns.text)).strip():
            raise Empty("empty text")
        return text
    parts = [_history(fields, name) for name in _HISTORIES if name in additions]
    parts.append(_turns(fields, columns.messages) if columns.messages else _prompt(fields, columns))
    # A system turn opens the conversation, even if a history comes before the part that brings it.
    opening = next((part for part in parts if part.messages and part.messages[0]["role"] == "system"), None)
    messages = [opening.messages.pop(0)] if opening else []
    if columns.response:
        parts.append(_answer(fields, columns.response))
    if not messages and (system := _system(fields, additions, columns.system) or system):
        messages.append({"role": "system", "content": system})
    for part in parts:
        messages += _without_repeat(messages, part.messages)
    tools = [tool for name in _TOOLS if name in additions for tool in _tools(fields, name)]
    holder, dot, _ = (columns.messages or "".join(columns.prompts[:1])).rpartition(".")
    if dot and f"{holder}.tools" in fields:  # beside nested turns, as in OpenAI's pairs
        tools += _tools(fields, f"{holder}.tools")
    tools += [tool for part in parts for tool in part.tools or () if tool not in tools]
    _add_images(fields, columns, messages)
    return Conversation(messages, tools or None)


def _add_images(fields: Fields, columns: Columns, messages: list[Message]) -> None:
    # Rows of text alone may lack the column, and so may all of a file's first rows.
    names = columns.images or sorted(fields.among(USUAL_COLUMNS) - columns.named)
    listed = [] if columns.ignores_images else take_images(fields, names)
    if listed or any("images" in turn for turn in messages):
        place_images(messages, listed, columns.folder, to_files=True)
    elif not columns.ignores_images:
        refuse_lone_markers(messages, has_column=bool(names))


def read_options(fields: Fields) -> dict[str, Any]:
    """The row's own arguments of the chat template."""
    if OPTIONS_COLUMN not in fields:
        return {}
    value = fields.peek(OPTIONS_COLUMN)
    if is_blank(value):
        value = {}
    elif isinstance(value, str):
        value = spelt_out(value)
    if not isinstance(value, dict) or any(is_no_template_option(str(name)) for name in value):
        raise Malformed(f"{OPTIONS_COLUMN} holds no arguments of a template", 'Write {"enable_thinking": false}.')
    fields.consume(OPTIONS_COLUMN, None, bool)
    # Parquet gives every row every key, and null for those that it lacks.
    return {name: option for name, option in plain_json(value, OPTIONS_COLUMN).items() if option is not None}


def has_turns(fields: Fields, columns: Columns) -> bool:
    """Whether the row stores its prompt as messages. Ask before the row is read, which uses it up."""
    return bool(columns.messages or (columns.prompts and as_turns(fields.peek(columns.prompts[0]))))


def _without_repeat(before: list[Message], turns: list[Message]) -> list[Message]:
    """A history may end with the question, a prompt with its answer, and an answer may be the whole conversation."""
    if before and turns == before[-1:] and turns[0]["role"] == "assistant":
        return []
    if before and turns and before[-1]["role"] == "user" and turns[0]["role"] != "assistant":
        for size in range(min(len(before), len(turns)), 0, -1):
            if turns[:size] == before[-size:]:
                return turns[size:]
    return turns


def _refuse_if_empty(messages: list[Message]) -> None:
    answers = [message for message in messages[1:] if message["role"] == "assistant" and "weight" not in message]
    if not answers:
        raise Empty("no assistant turn")
    if not all(answer["content"].strip() or "tool_calls" in answer for answer in answers):
        raise Empty("empty answer")
    if not all(message["content"].strip() for message in messages if message["role"] == "user"):
        raise Empty("empty prompt")


def _plain_text(fields: Fields, name: str) -> str:
    if isinstance(value := fields.peek(name), dict | list):
        raise Malformed(f"{name} holds a {type(value).__name__}, not text", "Store it as a string.")
    return fields.text(name, name)


def _turns(fields: Fields, name: str) -> Conversation:
    value = fields.peek(name)
    if isinstance(value, str):
        value = None if is_blank(value) else spelt_out(value)
    return fields.consume(name, value, read_conversation)


def _prompt(fields: Fields, columns: Columns) -> Conversation:
    if columns.template:
        text = PLACEHOLDER.sub(
            lambda at: fields.text(at[1], at[1]) if at[1] in columns.placeholders else at[0], columns.template
        )
        return Conversation([{"role": "user", "content": text}])
    if not columns.prompts:  # the images are all of it
        return Conversation([{"role": "user", "content": ""}])
    first = columns.prompts[0]
    if turns := as_turns(fields.peek(first)):
        return fields.consume(first, turns, read_conversation)
    earlier, texts = Conversation([]), []
    for name in columns.late or columns.prompts:
        if name in fields and name != first and not earlier.messages and (turns := as_turns(fields.peek(name))):
            earlier = fields.consume(name, turns, read_conversation)
        elif name in fields and (text := _said(fields, name, "the prompt")).strip():
            texts.append(text)
    return Conversation([*earlier.messages, {"role": "user", "content": "\n\n".join(texts)}], earlier.tools)


def _answer(fields: Fields, name: str) -> Conversation:
    value = fields.peek(name)
    if isinstance(value, dict) and f"{name}.choices.0.message" in fields:  # a logged reply of OpenAI's API
        value = fields.peek(name := f"{name}.choices.0.message")
    turns = as_turns(value)
    # Text that spells out a whole conversation is what the model is to write.
    if turns and (not isinstance(value, str) or role_of(turns[0]) in ("assistant", "call")):
        return fields.consume(name, turns, read_conversation)
    if canonical(name) in ("answers", "answers.text") and (path := _first_alternative(fields, name, value)) is not None:
        text = fields.text(path, "the answer") if path else ""
    else:
        text = _said(fields, name, "the answer")
    return Conversation([{"role": "assistant", "content": text}])


def _first_alternative(fields: Fields, name: str, answers: Any) -> str | None:
    """SQuAD lists every accepted answer. The first one's path; nothing if there is none; None if this is no list."""
    if isinstance(answers, str) and _SQUAD_CELL.match(answers):
        with suppress(Malformed):
            answers = fields.put(name, spelt_out(answers))
    if answers == [] or (isinstance(answers, dict) and answers.get("text") == []):
        return ""
    paths = (f"{name}.{step}" for step in ("text.0", "0.text", "0") if isinstance(answers, dict | list))
    return next((path for path in paths if path in fields), None)


def as_turns(value: Any) -> list[Any] | None:
    """A prompt or an answer that holds messages, also where a table's cell spells them out."""
    if isinstance(value, str):
        if not (_LIST_OF_OBJECTS.match(value) or _SHAREGPT_TURN.match(value)):
            return None
        with suppress(Malformed):
            turns = spelt_out(value if value.lstrip().startswith("[") else f"[{value}]")
            return turns if isinstance(turns, list) and all(map(role_of, turns)) else None
        if len(value) == _EXCELS_LONGEST_CELL:
            raise Malformed("a cell of messages was cut off by a spreadsheet", "Export the data as JSONL.")
    turns = [value] if isinstance(value, dict) else value
    return turns if isinstance(turns, list) and any(map(role_of, turns)) else None


def _said(fields: Fields, path: str, name: str) -> str:
    value = fields.peek(path)
    if name == "the prompt" and canonical(path) in CHOICES and (listed := _lettered(value)):
        fields.text(path, name)
        return listed
    is_typed = isinstance(value, list) and all(isinstance(block, dict) and "type" in block for block in value)
    if is_typed and name == "the prompt" and are_blocks(value):  # an answer of that form is JSON to be learned
        return _only_text(fields, path, value)
    return fields.text(path, name)


def _lettered(choices: Any) -> str | None:
    """Choices one a line, each after its own label or a letter."""
    if isinstance(choices, str) and choices.startswith(("[", "{")):
        with suppress(Malformed):
            choices = spelt_out(choices)
    labels: Any = string.ascii_uppercase
    if isinstance(choices, dict) and choices.keys() == {"label", "text"}:
        labels, choices = choices["label"], choices["text"]
    elif isinstance(choices, dict):
        labels, choices = list(choices), list(choices.values())
    if not (isinstance(choices, list) and isinstance(labels, str | list) and len(choices) <= len(labels)):
        return None
    if any(isinstance(choice, dict | list) for choice in choices):
        return None
    texts = [as_text(choice, "a choice") for choice in choices]
    if all(re.match(rf"\(?{re.escape(str(label))}[.):]", text) for label, text in zip(labels, texts, strict=False)):
        return "\n".join(texts)
    return "\n".join(f"{label}. {text}" for label, text in zip(labels, texts, strict=False))


def _only_text(fields: Fields, path: str, value: Any) -> str:
    content = fields.consume(path, value, read_content)
    if content.reasoning or content.calls or content.results or content.images:
        raise Malformed(f"{path} holds blocks other than text", "Store the row as a list of turns.")
    return content.text


def _system(fields: Fields, present: frozenset[str], named: str | None) -> str:
    names = [name for name in _SYSTEMS if name in present]
    if named and named in fields:
        names = [named]
    for name in names:
        value = fields.peek(name)
        if isinstance(value, str) and _SYSTEM_BLOCKS.match(value):
            with suppress(Malformed):
                value = spelt_out(value)
        if role_of(value):
            text = "".join(turn["content"] for turn in fields.consume(name, value, _system_turn))
        elif isinstance(value, dict | list):
            text = _only_text(fields, name, {"parts": value} if isinstance(value, list) else value)
        else:
            text = fields.text(name, "the system prompt")
        if text:
            return text
    return ""


def _system_turn(turn: dict[str, Any]) -> list[Message]:
    """Gemini's has any role. As a system turn, nothing but its text is taken."""
    take(turn, "role")
    turn["role"] = "system"
    return read_conversation(turn).messages


def _history(fields: Fields, name: str) -> Conversation:
    """A column of that name may be something else, such as a patient's. Then it is reported as unused."""
    value = fields.peek(name)
    if isinstance(value, str) and is_blank(value):
        return fields.consume(name, None, read_conversation)
    if isinstance(value, str) and re.match(r"\s*\[\s*([{\[(]|array\()", value):
        value = spelt_out(value)
    if isinstance(value, list) and any(isinstance(turn, dict | list) for turn in value):
        return fields.consume(name, value, read_conversation)
    return Conversation([])


def _tools(fields: Fields, name: str) -> list[Tool]:
    value = fields.peek(name)
    value = None if is_blank(value) else spelt_out(value) if isinstance(value, str) else value
    return fields.consume(name, value, read_tools, is_speech=False)
