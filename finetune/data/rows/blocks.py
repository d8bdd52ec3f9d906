"""A turn's text, reasoning, tool calls and results, from the blocks in which vendors store them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from finetune.data.read.records import Malformed
from finetune.data.rows.fields import as_text, find, plain_json, spelling, spellings, take, take_json, take_text
from finetune.data.rows.images import IMAGE, take_source

# Tool definitions and calls, in each vendor's spelling, to OpenAI's form, which chat templates expect.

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
    if value is None:
        return []
    listed = value if isinstance(value, list) else [value]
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


# A turn's content, which vendors store as text or as blocks, to its text, reasoning, calls and results.

# A block's `type`, or for Bedrock and Gemini its key. Media come first, so that text beside them cannot hide them.
_KINDS = spellings({
    "image": "image image_url input_image",
    "media": "audio audio_url input_audio video video_url document file input_file inline_data file_data",
    "call": "tool_use function_call tool_call",
    "result": "tool_result function_response function_call_output",
    "reasoning": "thinking reasoning reasoning_content",
    "encrypted": "redacted_thinking cache_point",
    "text": "text input_text output_text refusal",
    "json": "json",
})  # fmt: skip
_WORDS = ("text", "thinking", "reasoning_text", "reasoning", "content", "summary", "value", "refusal")
_FLAGS = ("weight", "loss", "train", "training", "trainable", "loss_weight", "loss_mask", "step_loss_mask")
_TRUTH = dict.fromkeys(("0", "0.0", "false", "no"), False) | dict.fromkeys(("1", "1.0", "true", "yes"), True)


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    images: list[Any] = field(default_factory=list)
    """What each block says of its image, in the order of the places in `text`."""


def read_content(value: Any, name: str = "a turn") -> Content:
    """A list or an object that is no block is the text itself, as JSON."""
    if isinstance(value, dict) and isinstance(parts := value.get(find(value, "parts") or ""), list):
        take(value, "role", "content_type")  # Gemini and ChatGPT's export
        return _read_blocks(parts)
    if are_blocks(value):
        return _read_blocks(value if isinstance(value, list) else [value])
    return Content(take_text(value, name) if value != [] else "")


def are_blocks(value: Any, any_key: bool = True) -> bool:
    """Without `any_key`, only typed or one-key blocks count, since a user's own JSON may have a `text` too."""
    if isinstance(value, dict):
        return spelling(str(value.get("type"))) in _KINDS and value.keys() <= {"type", value["type"], "text"}
    for block in value if isinstance(value, list) else ():
        if isinstance(block, dict) and _kind(block)[0]:
            filled = [key for key, item in block.items() if item is not None]
            if any_key or "type" in filled or len(filled) == 1:
                return True
    return False


def read_result(fields: dict[str, Any]) -> dict[str, Any]:
    """What a tool answered, as a message."""
    value = take(fields, "content", "value", "text", "response", "output", "result")
    content = read_content(value) if are_blocks(value, any_key=False) else Content(take_text(value, "a tool's result"))
    if content.reasoning or content.calls or content.results or content.images:
        raise Malformed("a tool's result holds blocks other than text", "Give each a turn of its own.")
    names = {"name": take(fields, "name"), "tool_call_id": take(fields, "tool_call_id", "tool_use_id", "call_id")}
    return {"role": "tool", "content": content.text} | {
        key: take_text(name, key) for key, name in names.items() if name
    }


def words(value: Any) -> str:
    """The text inside any wrapping, such as Bedrock's `{"reasoningText": {"text": …}}`."""
    if isinstance(value, dict):
        take(value, "type")
        return words(take(value, *_WORDS))
    if isinstance(value, list):
        text = "".join(map(words, value))
        value[:] = [item for item in value if isinstance(item, dict | list)]
        return text
    return as_text(value, "a turn")


def is_learned(fields: dict[str, Any], is_answer: bool = True) -> bool:
    """Takes the flags that say so. One that we cannot honour, such as a weight of 0.5, stays and is reported."""
    learned = True
    for key in [key for key in fields if spelling(key) in (*_FLAGS, "mask", "masked")]:
        if (is_set := _TRUTH.get(str(fields[key]).strip().lower())) is not None:
            says_learned = is_set if spelling(key) in _FLAGS else not is_set
            learned &= says_learned
            if is_answer or not says_learned:
                del fields[key]
    return learned


def _read_blocks(blocks: list[Any]) -> Content:
    content = Content()
    for place, block in enumerate(blocks):
        if not isinstance(block, dict):
            content.text += take_text(block, "a turn")
            blocks[place] = None
            continue
        kind, body = _kind(block)
        if not is_learned(block):
            raise Malformed("a part of a turn is marked not to be learned", "Mark the whole turn, or remove the mark.")
        if kind == "media":
            raise Malformed("a turn holds something other than text", "Remove audio, video and files.")
        if kind is None and any(value is not None for value in block.values()):
            named = str(block.get("type") or next(iter(block)))[:40]
            raise Malformed(
                f"a turn holds an unknown kind of block ({named!r})", 'Write {"type": "text", "text": "…"}.'
            )
        take(block, "type")
        if kind in ("call", "result") and not isinstance(body, dict):
            raise Malformed(f"a tool {kind} is not a JSON object", 'Write {"name": "…", …}.')
        if kind == "image":
            content.text += IMAGE
            content.images.append(take_source(block))
        elif kind == "call":
            content.calls.append(read_call(body))
        elif kind == "result":
            content.results.append(read_result(body))
        elif kind == "json":
            content.text += take_text(take(block, "json"), "a turn")
        elif kind == "document":
            content.text += "\n" * bool(content.text) + take_text(take(body, "data"), "a document")
        elif kind == "encrypted":  # no model can be taught it, so it is only reported
            blocks[place] = {"encrypted_block": True}
        elif kind == "reasoning" or (block.get("thought") is True and block.pop("thought")):
            content.reasoning += words(take(block, "reasoning_content", *_WORDS))
        else:
            content.text += words(block)
    return content


def _kind(block: dict[str, Any]) -> tuple[str | None, Any]:
    """What a block is, and the object that holds its fields."""
    if block.get("type") is not None:
        name = spelling(str(block["type"]))
        inner = block.get(find(block, name) or "")
        if name == "document" and isinstance(inner, dict) and inner.keys() <= {"data", "id"}:
            return name, inner  # Cohere's tools answer in these. Other vendors' documents are files.
        return _KINDS.get(name), inner if isinstance(inner, dict) else block
    key = find(block, *_KINDS)
    return (None, None) if key is None else (_KINDS[spelling(key)], block[key])
