"""What a model wrote, as content, reasoning and tool calls.

transformers parses it where the tokenizer has a response template. Otherwise the markers are read off the text that
training makes of a made-up answer, so that whatever a template writes can be read back.
"""

from __future__ import annotations

import ast
import copy
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from finetune.data.read.records import Malformed
from finetune.data.rows.blocks import Tool
from finetune.data.rows.conversations import Conversation, Message
from finetune.data.tokens.chat import MARK, ChatFormat
from finetune.data.tokens.spans import Turn, Turns

# Tool calls, read back from the text that a chat template makes of them.
# Templates write arguments in one of three ways: as JSON, as a Python call, or each in tags of its own. A made-up call
# shows which, and with what markers.

Call = dict[str, Any]
"""As chat templates take it: `type`, and `function` with `name` and `arguments`."""
Reader = Callable[[str, list[Tool]], list[Call]]

TAG = r"<[^<>]*>|\[/?[A-Z_]+\]"
_NAME = r"([\w.:/-]+)"
_TOOL, _TEXT_KEY, _TEXT, _NUMBER_KEY, _NUMBER = "zq7tool", "zq7a", "Zq7text", "zq7b", 70707
_PROPERTIES = {_TEXT_KEY: {"type": "string", "description": "x"}, _NUMBER_KEY: {"type": "integer", "description": "x"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": [_TEXT_KEY]}
PROBE_TOOLS = [{"type": "function", "function": {"name": _TOOL, "description": "x", "parameters": _PARAMETERS}}]
# What reading malformed JSON or Python can raise.
_UNREADABLE = (ValueError, SyntaxError, LookupError, TypeError, AttributeError, RecursionError)


def plain_call(function: dict[str, Any]) -> Call:
    """Without an id, which is the server's to give."""
    return {"type": "function", "function": {"name": function["name"], "arguments": function.get("arguments") or {}}}


def probe_call() -> Call:
    return plain_call({"name": _TOOL, "arguments": {_TEXT_KEY: _TEXT, _NUMBER_KEY: _NUMBER}})


@dataclass(frozen=True)
class CallFormat:
    start: str
    """The marker at which the content ends and the calls begin."""
    read: Reader

    @classmethod
    def of(cls, write: Callable[[list[Call]], str]) -> CallFormat | None:
        """`write` gives the text of an answer that makes these calls. None if no reader gets them back."""
        one, two = write([probe_call()]), write([probe_call(), probe_call()])
        if not (start := re.match(rf"\s*({TAG}|\S+)", one.partition(_TOOL)[0])) or _TEXT_KEY not in one:
            return None
        opening = _opening(one, two)
        for reader in (partial(_read_json, opening, _quote(one)), _read_python, partial(_read_tags, opening, one)):
            found = cls(start[1], reader)
            if found.split(one, PROBE_TOOLS)[1] == [probe_call()]:
                return found
        return None

    def split(self, text: str, tools: list[Tool] | None) -> tuple[str, list[Call]]:
        """The content and the calls. Calls that cannot be read stay in the content, so that nothing is lost."""
        content, start, rest = text.partition(self.start)
        with suppress(*_UNREADABLE):
            if start and (calls := self.read(start + rest, tools or [])):
                return content, json.loads(json.dumps(calls))
        return text, []


class CallPattern(NamedTuple):
    """The fixed text around the arguments of calls, for a grammar. `named` puts a tool's name into it."""

    start: str
    opening: str
    """Up to the first call's arguments; or where those are not JSON, to just past the tool's name."""
    between: str | None = None
    """From one call's arguments to the next one's. None if a turn has only one."""
    closing: str | None = None
    """None where the arguments are not JSON."""

    @classmethod
    def of(cls, write: Callable[[list[Call]], str], start: str) -> CallPattern:
        def around_arguments(calls: int) -> list[str]:
            arguments = rf'\{{\s*"{_TEXT_KEY}":\s*"{_TEXT}",\s*"{_NUMBER_KEY}":\s*{_NUMBER}\s*\}}'
            return re.split(arguments, write([probe_call()] * calls).strip())

        one, two = around_arguments(1), around_arguments(2)
        if len(one) == 2 and _TOOL not in one[1]:
            return cls(start, one[0], two[1] if len(two) == 3 else None, one[1])
        before, _, after = one[0].partition(_TOOL)
        end_of_name = re.match(f"{TAG}|.?", after, re.S)
        assert end_of_name
        return cls(start, before + _TOOL + end_of_name[0])

    @staticmethod
    def named(text: str, tool: Tool) -> str:
        return text.replace(_TOOL, tool["function"]["name"])


def _opening(one: str, two: str) -> str:
    """A pattern for what comes just before each call's name. Some templates write the name twice."""
    before = one.partition(_TEXT_KEY)[0].rpartition(_TOOL)[0].rpartition(_TOOL)[2]
    if two.count(_TEXT_KEY) == 2:  # what only the first call has is the opening of the whole list
        before_second = two.rpartition(_TOOL)[0]
        before = os.path.commonprefix([before[::-1], before_second[::-1]])[::-1]  # noqa: RUF071
    return r"\s*".join(map(re.escape, before.split()))


def _quote(written: str) -> str:
    """The marker around text: a double quote, or a token of its own, as in Gemma."""
    return written.partition(_TEXT_KEY)[2].partition(_TEXT)[0].rpartition(":")[2].strip()


def _read_json(opening: str, quote: str, text: str, _tools: list[Tool]) -> list[Call]:
    if quote != '"':
        parts = text.split(quote)
        parts[1::2] = map(json.dumps, parts[1::2])
        parts[::2] = (re.sub(r"(?<=[{,])([^{}\[\],:]+):", r'"\1":', part) for part in parts[::2])
        text = "".join(parts)
    calls, end, pattern = [], 0, re.compile(opening + _NAME)
    while found := pattern.search(text, end):
        arguments, end = json.JSONDecoder().raw_decode(text, text.index("{", found.end()))
        calls.append(plain_call({"name": found[1], "arguments": arguments}))
    return calls


def _read_python(text: str, _tools: list[Tool]) -> list[Call]:
    """The text is only parsed. Nothing in it is run."""

    class JsonNames(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return ast.Constant(json.loads(node.id))  # true, false or null

    source = re.sub(rf"^({TAG})|(({TAG})\s*)+$", "", text).strip()
    calls = []
    statements: list[Any] = ast.parse(source).body
    for statement in statements:
        nodes: list[Any] = statement.value.elts if isinstance(statement.value, ast.List) else [statement.value]
        for node in nodes:
            if node.args:
                raise ValueError("an argument has no name")
            arguments = {each.arg: ast.literal_eval(JsonNames().visit(each.value)) for each in node.keywords}
            calls.append(plain_call({"name": ast.unparse(node.func), "arguments": arguments}))
    return calls


def _read_tags(opening: str, example: str, text: str, tools: list[Tool]) -> list[Call]:
    before_key, _, rest = example.partition(_TEXT_KEY)
    before_text, _, rest = rest.partition(_TEXT)
    before_number = rest.partition(_NUMBER_KEY)[2].partition(str(_NUMBER))[0]
    key_opening, value_closing = before_key[before_key.rindex("<") :], rest[: rest.index(">") + 1]
    key_opening, before_text, before_number, value_closing = map(
        re.escape, (key_opening, before_text, before_number, value_closing)
    )
    argument = rf"{key_opening}([^<>]+?)(?:{before_text}|{before_number})(.*?){value_closing}"
    schemas = {tool["function"].get("name"): tool["function"].get("parameters") or {} for tool in tools}
    calls: list[Call] = []
    for found in re.finditer(f"{opening}{_NAME}|{argument}", text, re.S):
        name, key, value = found.groups()
        if name:
            calls.append(plain_call({"name": name}))
        else:
            function = calls[-1]["function"]
            schema = schemas.get(function["name"], {}).get("properties", {}).get(key, {})
            function["arguments"][key] = _typed(value, schema)
    if sum(len(call["function"]["arguments"]) for call in calls) < len(re.findall(key_opening, text)):
        raise ValueError("an argument never closes")
    return calls


def _typed(value: str, schema: dict[str, Any]) -> Any:
    """Between tags, the text 75001 and the number look the same. Only the tool's schema tells them apart."""
    if "string" in (schema.get("type") or ""):
        return value
    for read in (json.loads, ast.literal_eval):
        with suppress(*_UNREADABLE):
            return read(value)
    return value


# What a model wrote, as content, reasoning and tool calls.

_THOUGHT = "Zq7thought"


@dataclass(frozen=True)
class Reply:
    content: str
    reasoning: str = ""
    tool_calls: list[Call] = field(default_factory=list)
    text: str = field(default="", compare=False)
    """All of it as it was written, with the template's markers."""

    def shown(self) -> str:
        """For a person to read: the content and the calls, or the reasoning if nothing came after it."""
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in self.tool_calls]
        return "\n".join(filter(None, [self.content, *calls])) or self.reasoning

    def as_message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message


class Thought(NamedTuple):
    """The markers around reasoning."""

    opening: str
    closing: str
    handover: str
    """What follows `closing` before the content."""


class ReplyParser:
    def __init__(self, tokenizer: Any, has_reasoning: bool = False) -> None:
        """A template with no place for reasoning leaves <think> in the content, unless the rows had reasoning."""
        self._chat = ChatFormat(tokenizer)
        plain = self._written({"content": MARK})
        lead, _, tail = plain.answer.partition(MARK)
        # The markers that the template puts around an answer's content.
        self.lead = lead.strip()
        self.tail = tail.strip()
        knows_tags = "<think>" in tokenizer.get_chat_template() or "</think>" in tokenizer.get_added_vocab()
        self.thoughts = self._find_thoughts(knows_tags or has_reasoning or "</think>" in plain.context)
        self._calls = CallFormat.of(self._written_calls)
        self._response_template = getattr(tokenizer, "response_template", None)
        if self._response_template and not self._transformers_reads_what_is_trained():
            self._response_template = None  # it describes another chat template than the run's

    @cached_property
    def call_pattern(self) -> CallPattern | None:
        return CallPattern.of(self._written_calls, self._calls.start) if self._calls else None

    @cached_property
    def calls_have_lead(self) -> bool:
        return self._written({"content": "", "tool_calls": [probe_call()]}).answer.lstrip().startswith(self.lead)

    def without_calls(self) -> ReplyParser:
        parser = copy.copy(self)
        parser._calls = parser._response_template = None
        return parser

    def parse(self, prompt: str, text: str, has_stopped: bool, tools: list[Tool] | None = None) -> Reply:
        """`prompt` may be only its end. `text` is without the stop token."""
        reply = self._by_transformers(prompt, text, tools) if self._response_template and has_stopped else None
        return replace(reply or self._by_markers(prompt, text, has_stopped, tools), text=text)

    def has_unread_call(self, reply: Reply) -> bool:
        """Whether the model began a call that could not be read, and which has therefore stayed in the content."""
        if reply.tool_calls or not self._calls:
            return False
        if re.fullmatch(TAG, self._calls.start):
            return self._calls.start in reply.content
        return reply.content.startswith(self._calls.start)  # it is no marker, and may well stand in an answer

    def in_text(self, text: str, tools: list[Tool] | None) -> Reply:
        """For an answer as a user wrote it."""
        return self._by_markers("", text, True, tools)

    def so_far(self, prompt: str, text: str) -> Reply:
        """As much of an unfinished reply as no later text can change."""
        markers = [self.lead, self.tail, *(marker for thought in self.thoughts for marker in thought)]
        if self._calls:
            text = text.partition(self._calls.start)[0]
            markers.append(self._calls.start)
        begun = (size for marker in markers for size in range(1, len(marker)) if text.endswith(marker[:size]))
        text = text[: len(text) - max(begun, default=0)]
        for opening, closing, _ in self.thoughts:
            # Some templates open a thought in the prompt, and do not close it before an answer without reasoning.
            if prompt.rstrip().endswith(opening) and closing not in self.lead + text:
                return Reply("")
        return self._by_markers(prompt, text, False, None)

    def _by_markers(self, prompt: str, text: str, has_stopped: bool, tools: list[Tool] | None) -> Reply:
        reasoning, body = self._split_reasoning(prompt, text, has_stopped)
        content, calls = self._calls.split(body, tools) if self._calls else (body, [])
        if calls or not has_stopped:
            # The header of a content that never came.
            headers = (self.lead, *(thought.handover for thought in self.thoughts))
            content = "" if any(header.startswith(content.strip()) for header in headers) else content
        return Reply(content.rstrip().removesuffix(self.tail).strip(), reasoning.strip(), calls)

    def _split_reasoning(self, prompt: str, text: str, has_stopped: bool) -> tuple[str, str]:
        body = text.lstrip()
        for opening, closing, handover in self.thoughts:
            is_opened_here = body.startswith(opening)
            if is_opened_here or prompt.rstrip().endswith(opening):
                reasoning, is_closed, rest = body.removeprefix(opening).partition(closing)
                if is_closed or is_opened_here or not has_stopped:
                    return reasoning, rest.lstrip().removeprefix(handover)
        return "", body.removeprefix(self.lead)

    def _by_transformers(self, prompt: str, text: str, tools: list[Tool] | None) -> Reply | None:
        from transformers.utils.chat_parsing.response_parser import parse_response

        assert self._response_template
        with suppress(ValueError, LookupError, TypeError):  # such as a call that is not valid JSON
            message = parse_response(text + self._chat.stop, self._response_template, prefix=prompt, tools=tools)
            reasoning = message.get("reasoning_content") or message.get("thinking") or ""
            calls = [plain_call(call["function"]) for call in message.get("tool_calls") or ()]
            return Reply((message.get("content") or "").strip(), reasoning.strip(), calls)
        return None

    def _transformers_reads_what_is_trained(self) -> bool:
        replies = [Reply(MARK), Reply("", "", [probe_call()])]
        if self.thoughts:
            replies.append(Reply(MARK, _THOUGHT))
        turns = (self._written(reply.as_message()) for reply in replies)
        return [self._by_transformers(turn.context, turn.answer, PROBE_TOOLS) for turn in turns] == replies

    def _find_thoughts(self, reads_tags: bool) -> list[Thought]:
        """Templates take reasoning under several names, and some only when thinking is switched on."""
        thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
        turns = [self._written({"content": MARK} | thought, options) for options in (None, {"enable_thinking": True})]
        turns.append(self._written({"content": "", "tool_calls": [probe_call()]} | thought))  # or only before a call
        found: list[Thought] = []
        for turn in turns:
            opening, _, rest = turn.answer.partition(_THOUGHT)
            between = rest.partition(MARK)[0].strip()
            if closing := re.match(TAG, between):
                opening = opening.strip() or "".join(re.findall(TAG, turn.context)[-1:])
                handover = between[closing.end() :].strip() if MARK in rest else ""
                if opening not in ("", "<think>", *(each.opening for each in found)):
                    found.append(Thought(opening, closing[0], handover))
        return [*found, Thought("<think>", "</think>", "")] if reads_tags else found

    def _written_calls(self, calls: list[Call]) -> str:
        turn = self._written({"content": "", "tool_calls": calls})
        return self._split_reasoning(turn.context, turn.answer, True)[1]

    def _written(self, message: Message, options: dict[str, Any] | None = None) -> Turn:
        """The prompt and the answer that training makes of this message; both empty if the template refuses it."""
        messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", **message}]
        tools = PROBE_TOOLS if "tool_calls" in message else None
        try:
            (turn,) = Turns(self._chat, Conversation(messages, tools, options))
        except Malformed:
            return Turn("", "")
        return turn._replace(answer=turn.answer.removesuffix(self._chat.stop))
