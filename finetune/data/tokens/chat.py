"""A chat template: what it puts around a turn, what it has no place for, and text that is already in it."""

from __future__ import annotations

import copy
import json
import os
import re
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

import jinja2

from finetune.common.errors import ConfigError
from finetune.data.read.records import Malformed
from finetune.data.rows.conversations import Conversation, Message
from finetune.data.rows.images import as_blocks
from finetune.data.tokens.text import BREAK

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
PLAIN = (
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ (eos_token if message['role'] == 'assistant' else '') + '\\n\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)

# How the best-known templates open, to know a prompt that was formatted for another model.
ANY_TEMPLATE = re.compile(
    r"\s*(<s>|<bos>)?\s*(<\|(im_start|begin_of_text|start_header_id|user|system)\|>|\[INST]|<start_of_turn>)"
)

TOOLS_INTRODUCTION = "You may call these tools.\n"

# Stands for a message's text, to see what a template puts around it.
MARK = "Zq7mark"
_USER: Message = {"role": "user", "content": "Hello"}
MARKED: Message = {"role": "assistant", "content": MARK}


class ChatFormat:
    def __init__(self, tokenizer: Any) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        self._render = render_jinja_template
        self._template = tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN
        self._variables = tokenizer.special_tokens_map
        self._added = [token for token in tokenizer.get_added_vocab() if token.strip()]
        self.eos: str = tokenizer.eos_token or ""
        self.needs_blocks = False
        """Some vision models' templates read every turn as a list of blocks, and make nothing of plain text."""
        self.needs_blocks = MARK not in self._probe([_USER, MARKED])
        _, found, self.closing = self._probe([_USER, MARKED]).partition(MARK)
        if not found:
            raise ConfigError(
                "The chat template does not render an answer.", "Mend it, or set model.chat_template=plain."
            )
        tokens = [token for token in self._added if token in self.closing]
        self.stop: str = min(tokens, key=lambda token: (self.closing.index(token), -len(token)), default=self.eos)
        if not self.stop:
            raise ConfigError("The tokenizer has no token to stop on.", "Set model.chat_template=chatml.")
        before, found, self.after_stop = self.closing.partition(self.stop)
        self.ending = (before if found else before.rstrip()) + self.stop
        opening = [{"role": "system", "content": MARK}, _USER]
        self.takes_system = MARK in self._probe(opening, generation=True)
        self.shows_names = MARK in self._probe([_USER | {"name": MARK}], generation=True)
        self.takes_tools = self._renders_tools()
        self._read_frame(tokenizer.bos_token or "")
        self._special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._control: re.Pattern[str] | None = None
        self._given_system: str | None = None

    def keeping_text(self, allowed: Collection[str], system: str | None) -> ChatFormat:
        """A copy under which no text becomes a control token, but for the `allowed` ones and the user's `system`."""
        if "all" in allowed:
            return self
        frame = self._probe([_USER, MARKED, _USER], generation=True)
        marks_turns = [token for token in self._added if token in frame and "think>" not in token]
        tokens = {token for token in (*self._special, *marks_turns) if len(token) > 1} - set(allowed)
        chat = copy.copy(self)
        chat._control = re.compile(any_of(tokens))
        chat._given_system = system
        return chat

    @property
    def keeps_text(self) -> bool:
        return self._control is not None

    def control_tokens_in(self, text: str) -> list[str]:
        return self._control.findall(text) if self._control else []

    def as_text(self, value: Any) -> Any:
        """A text, or all texts in a list or an object, with each control token broken."""
        if isinstance(value, str):
            return self._control.sub(lambda found: broken(found[0]), value) if self._control else value
        if isinstance(value, dict):
            return {self.as_text(key): self.as_text(item) for key, item in value.items()}
        return list(map(self.as_text, value)) if isinstance(value, list) else value

    def plain_as_text(self, text: str) -> str:
        """Plain text may still open with the first token and end with the last, or have that on a line of its own."""
        if not self.control_tokens_in(text) or self.is_formatted(text) or ANY_TEMPLATE.match(text):
            return text
        bos, eos = (re.escape(token) if token else "(?!)" for token in (self._variables.get("bos_token"), self.eos))
        pieces = re.split(rf"(\A{bos}|{eos}\s*\Z|^{eos}$)", text, flags=re.M)
        return "".join(piece if place % 2 else self.as_text(piece) for place, piece in enumerate(pieces))

    def _message_as_text(self, message: Message) -> Message:
        content = message["content"]
        if message["role"] == "system" and content == self._given_system:
            return message
        if len(message) > 2 or (self._control and self._control.search(content)):
            message = self.as_text(message)
        if message["role"] == "assistant" and "</think>" in content and self._control:
            message = message | {"content": self._with_one_thought(message["content"])}
        return message

    def _with_one_thought(self, answer: str) -> str:
        """Templates split an answer at `</think>`. It ends a thought only if one is open, or on a line of its own."""
        is_open = answer.lstrip().startswith("<think>") or self._cue.rstrip().endswith("<think>")
        end = re.search("</think>" if is_open else r"^</think>$", answer, re.M)
        thought, rest = (answer[: end.end()], answer[end.end() :]) if end else ("", answer)
        return thought + re.sub("</?think>", lambda found: broken(found[0]), rest)

    @cached_property
    def _compiled(self) -> jinja2.Template:
        """For turns of plain text. transformers' own call first copies all that it is given, which takes longer."""
        from transformers.utils.chat_template_utils import _compile_jinja_template

        compiled: jinja2.Template = _compile_jinja_template(self._template)
        compiled.globals = dict(compiled.globals)
        return compiled

    def with_options(self, options: dict[str, Any] | None) -> ChatFormat:
        if not options:
            return self
        chat = copy.copy(self)
        chat._variables = self._variables | options
        return chat

    def prompt(self, messages: list[Message], tools: Any = None, options: dict[str, Any] | None = None) -> str:
        """What the model is given at inference."""
        if given := self.preformatted(messages):
            return given[0]
        adapted = self.adapt(Conversation(messages, tools))
        return self.with_options(options).render(adapted.messages, adapted.tools, generation=True)

    def render(self, messages: list[Message], tools: Any, generation: bool = False) -> str:
        if self.needs_blocks or any("images" in turn for turn in messages):
            messages = [_in_blocks(turn) if self.needs_blocks or "images" in turn else turn for turn in messages]
        try:
            if tools is None and all(len(turn) == 2 and type(turn["content"]) is str for turn in messages):
                given = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": generation}
                return str(self._compiled.render(self._variables | given))
            texts, _ = self._render(
                [messages], tools, chat_template=self._template, add_generation_prompt=generation, **self._variables
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            fix = "Change the conversation to suit it, or choose another with model.chat_template."
            raise Malformed(f"the chat template refuses the conversation ({error})", fix) from None
        return str(texts[0])

    def is_formatted(self, text: str) -> bool:
        """Whether this text is a conversation that the template has been applied to."""
        text = text.lstrip().removeprefix(self._bos).lstrip()
        return bool(self._handover) and text.startswith(self._openings) and self._handover in text

    def answers_in(self, text: str) -> Iterator[tuple[str, str]]:
        """Of a formatted text: what comes before each answer, and that answer up to its stop token."""
        rest_of_cue = self._cue.partition(self._handover)[2]
        gap, start = rest_of_cue.removesuffix(rest_of_cue.lstrip()), 0
        while (found := text.find(self._handover, max(start - len(self.stop), 0))) >= 0:
            begins = found + len(self._handover)
            if text.startswith(gap, begins):
                begins += len(gap)
            ends = text.find(self.stop, begins)
            ends = len(text) if ends < 0 else ends + len(self.stop)
            if not (answer := text[begins:ends]).strip():
                return
            yield text[start:begins], answer if answer.endswith(self.stop) else answer.rstrip() + self.stop
            start = ends

    def preformatted(self, before: list[Message], answer: str = "") -> tuple[str, str] | None:
        """A lone prompt that already has the template, and its answer, split where inference splits them."""
        if not before or before[-1]["role"] != "user" or [each["role"] for each in before[:-1]] not in ([], ["system"]):
            return None
        prompt = before[-1]["content"]
        if not prompt[:80].lstrip().startswith((self._bos or self._openings[0], *self._openings)):
            return None
        # Spreadsheets trim its end, and some scripts leave the answer's header out, or put it into the answer.
        text = prompt.rstrip()
        overlap = next((size for size in range(len(self._cue), 2, -1) if text.endswith(self._cue[:size])), None)
        if overlap is not None:
            prompt, header = text + self._cue[overlap:], self._cue[overlap:].lstrip()
            answer = answer.lstrip().removeprefix(header) if header and answer.lstrip().startswith(header) else answer
        if not self.is_formatted(prompt):
            return None
        return self.with_bos(prompt), answer

    def with_bos(self, text: str) -> str:
        """Scripts that apply a template often leave its first token to the tokenizer."""
        return text if text.lstrip().startswith(self._bos) else self._bos + text

    def adapt(self, conversation: Conversation) -> Conversation:
        """Write into the turns' text what this template would refuse, or silently leave out."""
        messages, tools, options = conversation
        messages = [self.without_stop(message) if message["role"] == "assistant" else message for message in messages]
        messages, tools = list(map(self._message_as_text, messages)), tools and self.as_text(tools)
        if not self.takes_tools and conversation.uses_tools:
            messages, tools = _tools_as_text(messages, tools), None
        if not self.takes_system and len(messages) > 1 and messages[0]["role"] == "system":
            joined = f"{messages[0]['content']}\n\n{messages[1]['content']}"
            messages = [{**messages[1], "content": joined}, *messages[2:]]
        return Conversation(messages, tools, options)

    def without_stop(self, answer: Message) -> Message:
        for token in (self.stop, self.eos):
            if token and answer["content"].rstrip().endswith(token):
                return {**answer, "content": answer["content"].rstrip().removesuffix(token)}
        return answer

    def _read_frame(self, bos: str) -> None:
        """How the template's text opens, and what it puts between a question and its answer."""
        asked = {"role": "user", "content": MARK}
        opening, _, self._cue = self._probe([asked], generation=True).partition(MARK)
        finished = self._probe([asked, {"role": "assistant", "content": "A"}, _USER]).partition(MARK)[2]
        self._handover = os.path.commonprefix([self._cue, finished]).strip()  # noqa: RUF071
        self._bos = bos if opening.startswith(bos) and bos not in self._cue else ""
        with_system = self._probe([{"role": "system", "content": MARK}, _USER]).partition(MARK)[0]
        starts = (text.removeprefix(self._bos).lstrip() for text in (opening, with_system))
        words = (re.match(r"<[^>]*>|\[[^]]*\]|\S+", start) for start in starts)
        self._openings = tuple(word[0] for word in words if word) or (MARK,)

    def _probe(self, messages: list[Message], tools: Any = None, generation: bool = False) -> str:
        try:
            return self.render(messages, tools, generation)
        except Malformed:
            return ""

    def _renders_tools(self) -> bool:
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
        tool = {"type": "function", "function": {"name": "f", "description": f"{MARK}1", "parameters": parameters}}
        call = {"type": "function", "function": {"name": "f", "arguments": {"x": f"{MARK}2"}}}
        called = {"role": "assistant", "content": "", "tool_calls": [call]}
        text = self._probe([_USER, called, {"role": "tool", "content": f"{MARK}3"}], [tool], generation=True)
        return all(f"{MARK}{number}" in text for number in (1, 2, 3))


def _in_blocks(turn: Message) -> Message:
    blocks = as_blocks(turn["content"]) if "images" in turn else [{"type": "text", "text": turn["content"]}]
    return {key: value for key, value in turn.items() if key != "images"} | {"content": blocks}


def broken(token: str) -> str:
    return token[0] + BREAK + token[1:]


def any_of(tokens: Collection[str]) -> str:
    """A pattern. Some tokenizers have thousands, so each is tried only where its first character stands."""
    by_first: dict[str, list[str]] = {}
    for token in sorted(tokens, key=len, reverse=True):
        by_first.setdefault(token[0], []).append(re.escape(token[1:]))
    return "|".join(f"{re.escape(first)}(?:{'|'.join(rests)})" for first, rests in by_first.items()) or "(?!)"


def added_bos(tokenizer: Any) -> str:
    """The token that the tokenizer puts before plain text, if it has that habit."""
    adds_one = tokenizer.bos_token is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id
    return str(tokenizer.bos_token) if adds_one else ""


def _tools_as_text(messages: list[Message], tools: Any) -> list[Message]:
    def tagged(tag: str, value: Any) -> str:
        return f"<{tag}>\n{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}\n</{tag}>"

    plain: list[Message] = []
    for message in messages:
        calls = [tagged("tool_call", call["function"]) for call in message.get("tool_calls", [])]
        if message["role"] != "tool":
            kept = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append({**kept, "content": "\n".join(filter(None, [message["content"], *calls]))})
        elif plain and plain[-1]["role"] == "user":
            plain[-1]["content"] += "\n" + tagged("tool_response", message["content"])
        else:
            plain.append({"role": "user", "content": tagged("tool_response", message["content"])})
    if tools:
        system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        listing = TOOLS_INTRODUCTION + tagged("tools", [tool["function"] for tool in tools])
        plain.insert(0, {"role": "system", "content": "\n\n".join([*system, listing])})
    return plain
