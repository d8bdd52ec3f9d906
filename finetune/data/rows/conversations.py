"""Turns, in their many spellings, to the one form that chat templates take."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from finetune.data.read.records import Malformed
from finetune.data.rows.blocks import (
    Content,
    Tool,
    is_learned,
    objects,
    read_call,
    read_content,
    read_result,
    read_tools,
    words,
)
from finetune.data.rows.fields import find, spelling, spellings, take, take_json, take_text

Message = dict[str, Any]
"""`role` and `content`; perhaps `reasoning_content`, `tool_calls`, `name`, `tool_call_id` and `weight`, which is 0.

`images.py` describes a turn with `images`.
"""

_ROLES = spellings({
    "system": "system developer",
    "user": "user human prompter customer client",
    "assistant": "assistant gpt chatgpt chat_gpt bot chatbot chat_bot model ai bing bard agent claude gemini",
    "call": "function_call tool_call",
    "tool": "tool observation function function_response function_call_output tool_response tool_result ipython",
    "reasoning": "reasoning",
})  # fmt: skip
_SPEAKER = ("role", "from", "speaker", "author", "sender")
_CONTENT = ("content", "value", "text", "parts", "message", "utterance")
_REASONING = ("reasoning_content", "reasoning", "thinking", "thought", "thoughts")
_ASKED = ("human", "user", "prompt", "instruction", "question", "query", "input", "q")
_ANSWERED = ("assistant", "gpt", "bot", "chatbot", "ai", "response", "output", "answer", "completion", "a")


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Tool] | None = None
    options: dict[str, Any] | None = None
    """Arguments of the chat template."""

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any("tool_calls" in turn or turn["role"] == "tool" for turn in self.messages)


def role_of(turn: Any) -> str | None:
    """If this is a turn, whose it is. A record that merely has a `role` column is not."""
    if not isinstance(turn, dict) or not find(turn, *_CONTENT, "tool_calls", "function_call"):
        return None
    speaker = turn.get(find(turn, *_SPEAKER) or "")
    return _ROLES.get(spelling(str(speaker.get("role") if isinstance(speaker, dict) else speaker)))


def is_pair(item: Any) -> bool:
    """A question and its answer, stored as one turn."""
    if isinstance(item, list):
        return len(item) == 2 and not any(isinstance(part, dict | list) for part in item)
    return isinstance(item, dict) and not find(item, *_SPEAKER) and bool(find(item, *_ASKED) and find(item, *_ANSWERED))


def read_conversation(turns: Any) -> Conversation:
    """Takes what it reads out of `turns`."""
    turns = [turns] if isinstance(turns, dict) else turns or []
    if isinstance(turns, list) and not all(type(turn) is dict and "role" in turn for turn in turns):
        turns[:] = _unpaired(turns)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise Malformed("the conversation is not a list of turns", 'Write [{"role": "user", "content": "…"}, …].')
    messages: list[Message] = []
    tools: list[Tool] = []
    for turn in turns:
        if len(turn) == 2 and type(turn.get("content")) is str and turn.get("role") in ("user", "assistant", "system"):
            _append(messages, {"role": turn.pop("role"), "content": take_text(turn.pop("content"), "a turn")})
            continue
        tools += read_tools(take_json(turn, "tools", "functions"))
        for message in _messages(turn):
            _append(messages, message)
    return Conversation(_in_order_of_calls(messages), tools or None)


def _in_order_of_calls(messages: list[Message]) -> list[Message]:
    """Most templates show no ids, so only its place says which call a result answers."""
    for place, message in enumerate(messages):
        if len(ids := [call.get("id") for call in message.get("tool_calls", ())]) > 1:
            results = messages[place + 1 : place + 1 + len(ids)]
            by_id = {result.get("tool_call_id"): result for result in results if result["role"] == "tool"}
            if len(by_id) == len(ids) and by_id.keys() == set(ids):
                messages[place + 1 : place + 1 + len(ids)] = map(by_id.__getitem__, ids)
    return messages


def _unpaired(turns: list[Any]) -> list[Any]:
    if all(type(turn) is str for turn in turns):  # the speakers take turns
        return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(turns)]
    speakers = [str(turn[0]) for turn in turns if isinstance(turn, list) and is_pair(turn)]
    # In a pair of a question and its answer, the questions would not be a word or two that keep coming back.
    are_names = len(speakers) > max(len(set(speakers)), 2) and not any(" " in speaker for speaker in speakers)
    if len(speakers) == len(turns) and (are_names or spelling(speakers[0]) in _ROLES):
        return [{"role": role, "content": text} for role, text in turns]
    found: list[Any] = []
    for turn in turns:
        if not is_pair(turn):
            found.append(turn)
        elif isinstance(turn, list):
            found += [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
        else:  # its other fields, such as a flag or reasoning, belong to the answer
            if (key := find(turn, "system")) and turn[key]:
                found.append({"role": "system", "content": turn.pop(key)})
            asked, answered = (turn.pop(find(turn, *names)) for names in (_ASKED, _ANSWERED))
            found += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
            found[-1] |= {key if key not in found[-1] else f"{key} (repeated)": turn.pop(key) for key in list(turn)}
    return found


def _messages(turn: dict[str, Any]) -> Iterator[Message]:
    """Several, where a vendor puts tools' results into a user's turn."""
    speaker, kind = take(turn, *_SPEAKER), take(turn, "type")
    if speaker is None:  # LangChain, and OpenAI's Responses
        speaker, data = kind, turn.get("kwargs" if kind == "constructor" else "data")
        if kind == "constructor" and isinstance(turn.get("id"), list):
            speaker = str(turn.pop("id")[-1:]).strip("[']").removesuffix("Message")
        if isinstance(data, dict):
            take(turn := data, "type")
    speaker = take(speaker, "role") if isinstance(speaker, dict) else speaker
    if (role := _ROLES.get(spelling(str(speaker)))) is None:
        raise Malformed(f"a turn has the unknown role {speaker!r:.60}", "Use system, user, assistant or tool.")
    is_answer = role in ("assistant", "call", "reasoning")
    learned = is_learned(turn, is_answer)
    if role == "tool" and not find(turn, "parts"):
        yield read_result(turn)
        return
    content = _content(turn, role)
    yield from content.results
    if content.results and not (content.text or content.reasoning or content.calls):
        return
    if not is_answer and (content.reasoning or content.calls):
        raise Malformed(f"a {role} turn holds reasoning or a tool call", "Move it to an assistant turn.")
    optional = {"reasoning_content": content.reasoning, "tool_calls": content.calls, "name": words(take(turn, "name"))}
    message: Message = {"role": "assistant" if is_answer else role, "content": content.text}
    message |= {key: value for key, value in (optional | {"images": content.images}).items() if value}
    yield message if learned or not is_answer else message | {"weight": 0}


def _content(turn: dict[str, Any], role: str) -> Content:
    if role == "call":
        calls = take_json(turn, *_CONTENT) if find(turn, *_CONTENT) else turn
        content = Content(calls=[read_call(call) for call in objects(calls, "a tool call")])
    elif role == "reasoning":
        content = Content(reasoning=words(take(turn, *_CONTENT, "summary")))
    else:
        is_parts = spelling(find(turn, *_CONTENT)) == "parts"
        value = take(turn, *_CONTENT)
        is_strings = isinstance(value, list) and value and all(type(part) is str for part in value)
        content = read_content({"parts": value} if isinstance(value, list) and (is_parts or is_strings) else value)
    for key in [key for key, value in turn.items() if spelling(key) in _CONTENT and value == content.text]:
        del turn[key]  # some exports give the text twice
    if role in ("assistant", "call"):
        content.text = content.text or words(take(turn, "refusal"))
        for name in ("tool_calls", "function_call"):
            content.calls += [read_call(call) for call in objects(take_json(turn, name), "a tool call") if call]
        for name in _REASONING:  # servers may give the same text under two names
            if (text := words(take(turn, name))) not in content.reasoning:
                content.reasoning = _joined(content.reasoning, text)
    return content


def _append(messages: list[Message], message: Message) -> None:
    """Some layouts give an answer's reasoning, text and calls a turn each."""
    last = messages[-1] if messages else None
    if last and last["role"] == message["role"] == "assistant" and last.get("weight") == message.get("weight"):
        is_call = "tool_calls" in message and not message["content"]
        only_thought = "reasoning_content" in last and not (last["content"] or "tool_calls" in last)
        if (is_call or only_thought) and message.get("name") in (None, last.get("name")):
            merged = {
                "content": last["content"] + message["content"],
                "reasoning_content": _joined(*(each.get("reasoning_content", "") for each in (last, message))),
                "tool_calls": [*last.get("tool_calls", []), *message.get("tool_calls", [])],
            }
            last |= {key: value for key, value in merged.items() if value}
            return
    messages.append(message)


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def as_given(messages: list[Message], until: int | None = None) -> list[Message]:
    """With the answers before that place, or all of them, marked as not to be learned."""
    given = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in messages[:until]]
    return given + messages[len(given) :]
