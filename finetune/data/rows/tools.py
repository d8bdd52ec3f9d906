"""Tool definitions and calls, in each vendor's spelling, to OpenAI's form, which chat templates expect."""

from __future__ import annotations

from typing import Any

from finetune.data.read.records import Malformed
from finetune.data.rows.fields import find, take, take_json
from finetune.data.rows.values import as_text, plain_json

Tool = dict[str, Any]


def read_tools(tools: Any) -> list[Tool]:
    found = []
    for tool in objects(tools, "tools"):
        if find(tool, "function_declarations", "tools"):  # Gemini's group of functions; Bedrock's toolConfig
            found += read_tools(take_json(tool, "function_declarations", "tools"))
        elif find(tool, "tool_spec"):  # Bedrock
            found += read_tools(take_json(tool, "tool_spec"))
        elif tool:
            found.append(_definition(plain_json(tool, "a tool")))
            tool.clear()
    return found


def read_call(call: dict[str, Any]) -> dict[str, Any]:
    take(call, "type")
    function = take_json(call, "function") or call
    if not isinstance(function, dict) or not (name := take(function, "name", "tool_name")):
        raise Malformed("a tool call has no name", 'Write {"name": "…", "arguments": {…}}.')
    # OpenAI stores them as JSON text, which a template would quote a second time.
    given = take_json(function, "arguments", "parameters", "args", "input")
    arguments = plain_json(given or {}, "a tool call")
    if isinstance(given, dict | list):
        given.clear()
    identity = as_text(take(call, "call_id", "id", "tool_use_id"), "a call's id")
    function = {"name": as_text(name, "a call's name"), "arguments": arguments}
    return ({"id": identity} if identity else {}) | {"type": "function", "function": function}


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    listed = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(item, dict) for item in listed):
        raise Malformed(f"{name} is not a JSON object", 'Write {"name": "…", …}.')
    return listed


def _definition(tool: Tool) -> Tool:
    if isinstance(tool.get("function"), dict):
        return tool
    if key := find(tool, "input_schema"):  # Anthropic; Bedrock nests it once more
        schema = tool.pop(key)
        tool["parameters"] = schema["json"] if isinstance(schema, dict) and list(schema) == ["json"] else schema
    return {"type": "function", "function": tool}
