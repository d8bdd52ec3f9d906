"""OpenAI and ShareGPT turns, in their many spellings, to one form."""

from __future__ import annotations

from typing import Any, NamedTuple

from finetune.data.read.jsonfiles import parse, with_numbers
from finetune.data.read.records import Malformed, canonical

Message = dict[str, Any]

_ROLES = {
    spelling: role
    for role, spellings in {
        "system": "system developer",
        "user": "user human prompter customer",
        "assistant": "assistant gpt chatgpt bot model ai bing bard agent",
        "call": "function_call tool_call",
        "tool": "tool observation function function_response tool_response ipython",
    }.items()
    for spelling in spellings.split()
}


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


def as_text(value: Any, name: str) -> str:
    if value is None or (isinstance(value, float) and value != value):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, dict | list | bytes):
        raise Malformed(f"{name} holds a {type(value).__name__}, not text", "Store it as a string.")
    text = str(value)
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise Malformed(f"{name} holds half of a surrogate pair", "Remove the broken \\u escape.") from None
    return text


def read_messages(turns: Any) -> list[Message]:
    turns = parse(turns) if isinstance(turns, str) and turns.strip() else turns or []
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise Malformed("the conversation is not a list of turns", 'Write [{"role": "user", "content": "…"}, …].')
    messages: list[Message] = []
    for turn in turns:
        message = _message(turn)
        previous = messages[-1] if messages else {}
        if "tool_calls" in message and not message["content"] and previous.get("role") == "assistant":
            previous["tool_calls"] = [*previous.get("tool_calls", []), *message["tool_calls"]]
        else:
            messages.append(message)
    return messages


def read_tools(tools: Any) -> list[dict[str, Any]] | None:
    if not tools:
        return None
    listed = _objects(tools, "tools")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in listed] or None


def _message(turn: dict[str, Any]) -> Message:
    if len(turn) == 2 and turn.get("role") in ("user", "assistant", "system") and "content" in turn:
        return {"role": turn["role"], "content": _content(turn["content"])}
    fields = {canonical(key): value for key, value in turn.items() if value is not None}
    speaker = next((fields[key] for key in ("role", "from", "speaker") if key in fields), None)
    role = _ROLES.get(canonical(str(speaker)))
    if role is None:
        raise Malformed(f"a turn has the unknown role {speaker!r}", "Use system, user, assistant or tool.")
    content = next((fields[key] for key in ("content", "value", "text") if key in fields), None)
    calls = content if role == "call" else fields.get("tool_calls") or fields.get("function_call")
    message: Message = {"role": "assistant", "content": ""} if role == "call" else {"role": role}
    message.setdefault("content", _content(content) if role != "call" else "")
    if calls:
        message["tool_calls"] = [_call(call) for call in _objects(calls, "a tool call")]
    for key in ("name", "tool_call_id", "reasoning_content", "thinking"):
        if fields.get(key):
            message[key] = as_text(fields[key], key)
    if str(fields.get("weight")) in ("0", "0.0"):
        message["weight"] = 0
    return message


def _content(content: Any) -> str:
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type", "text") == "text" for part in content):
            raise Malformed("a turn holds something other than text", "Remove images and audio; only text is trained.")
        return "".join(as_text(part.get("text"), "a turn") for part in content)
    return as_text(content, "a turn")


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    if not isinstance(function, dict) or not function.get("name"):
        raise Malformed("a tool call has no name", 'Write {"name": "…", "arguments": {…}}.')
    arguments = function.get("arguments") or function.get("parameters") or {}
    if isinstance(arguments, str):  # OpenAI stores them as JSON text, which a template would quote a second time
        arguments = with_numbers(parse(arguments))
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = with_numbers(parse(value) if isinstance(value, str) else value)
    listed = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in listed):
        raise Malformed(f"{name} is not a JSON object", 'Write {"name": "…", …}.')
    return listed
