"""A conversation to the text a template makes of it, split into what is given and what is learned.

Spans come from structure alone. For each assistant turn the template renders the inference prompt, then the same
with the answer; the difference is the answer. No generation marks are needed, and no answer is searched for.
"""

from __future__ import annotations

import json
import os
import re
from typing import Any, NamedTuple

import jinja2

from finetune.data.read.records import Malformed
from finetune.data.rows.conversations import Conversation, Message
from finetune.errors import ConfigError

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

# Stands for a message's text, to see what a template puts around it.
MARK = "Zq7mark"
_USER: Message = {"role": "user", "content": "Hello"}
_MARKED: Message = {"role": "assistant", "content": MARK}


class Turn(NamedTuple):
    prompt: str
    """All the text before the answer, exactly as at inference."""
    answer: str
    """The answer, ending in its stop token."""


class ChatFormat:
    def __init__(self, tokenizer: Any) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        self._render = render_jinja_template
        self._template = tokenizer.get_chat_template()
        self._variables = tokenizer.special_tokens_map
        self._added = [token for token in tokenizer.get_added_vocab() if token.strip()]
        self._eos: str = tokenizer.eos_token or ""
        _, found, self._closing = self._probe([_USER, _MARKED]).partition(MARK)
        if not found:
            raise ConfigError(
                "The chat template does not render an answer.", "Mend it, or set model.chat_template=plain."
            )
        tokens = [token for token in self._added if token in self._closing]
        self.stop: str = min(tokens, key=lambda token: (self._closing.index(token), -len(token)), default=self._eos)
        if not self.stop:
            raise ConfigError("The tokenizer has no token to stop on.", "Set model.chat_template=chatml.")
        before, found, self._after_stop = self._closing.partition(self.stop)
        self._ending = (before if found else before.rstrip()) + self.stop
        opening = [{"role": "system", "content": MARK}, _USER]
        self.takes_system = MARK in self._probe(opening, generation=True)
        self.takes_tools = self._renders_tools()

    def prompt(self, messages: list[Message], tools: Any = None) -> str:
        """What the model is given at inference."""
        adapted = self.adapt(Conversation(messages, tools))
        return self.render(adapted.messages, adapted.tools, generation=True)

    def render(self, messages: list[Message], tools: Any, generation: bool = False) -> str:
        try:
            texts, _ = self._render(
                [messages], tools, chat_template=self._template, add_generation_prompt=generation, **self._variables
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            fix = "Change the conversation to suit it, or choose another with model.chat_template."
            raise Malformed(f"the chat template refuses the conversation ({error})", fix) from None
        return str(texts[0])

    def turns(self, conversation: Conversation) -> list[Turn]:
        messages, tools = self.adapt(conversation)
        turns = []
        for index, message in enumerate(messages):
            if index and message["role"] == "assistant" and "weight" not in message:
                prompt = self.render(messages[:index], tools, generation=True)
                turns.append(Turn(prompt, self._answer(prompt, messages[:index], message, tools)))
        return turns

    def adapt(self, conversation: Conversation) -> Conversation:
        """Write into the turns' text what this template would refuse, or silently leave out."""
        messages, tools = conversation
        messages = [self._without_stop(message) for message in messages]
        if not self.takes_tools and uses_tools(conversation):
            messages, tools = _tools_as_text(messages, tools), None
        if not self.takes_system and len(messages) > 1 and messages[0]["role"] == "system":
            joined = f"{messages[0]['content']}\n\n{messages[1]['content']}"
            messages = [{**messages[1], "content": joined}, *messages[2:]]
        return Conversation(messages, tools)

    def _answer(self, prompt: str, before: list[Message], message: Message, tools: Any) -> str:
        whole, content = self.render([*before, message], tools), message["content"]
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
        else:  # it renders a finished turn unlike the prompt for it, so locate the turn with a stand-in answer
            lead = self.render([*before, _MARKED], tools).rpartition(MARK)[0]
            answer = whole[len(os.path.commonprefix([lead, whole])) :]  # noqa: RUF071
        reasoning = message.get("reasoning_content") or message.get("thinking") or ""
        if reasoning and not _holds(answer, reasoning):
            content = f"<think>\n{reasoning}\n</think>\n\n{content}"
        if "tool_calls" not in message and not (whole.startswith(prompt) and _holds(answer, content)):
            # It dropped some of the answer, typically the reasoning. The user's own text is trained instead.
            if prompt.rstrip().endswith("<think>"):
                content = content.lstrip().removeprefix("<think>").lstrip()
            return str(content + self._ending)
        answer = answer.removesuffix(self._after_stop) if answer.endswith(self._closing) else answer
        ended = answer.rstrip()
        if ended.endswith(self.stop) or ("tool_calls" in message and ended.endswith(("|>", self._eos or self.stop))):
            return ended
        return ended + self.stop

    def _without_stop(self, message: Message) -> Message:
        for token in (self.stop, self._eos):
            if message["role"] == "assistant" and token and message["content"].rstrip().endswith(token):
                return {**message, "content": message["content"].rstrip().removesuffix(token)}
        return message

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


def added_bos(tokenizer: Any) -> str:
    """The token that the tokenizer puts before plain text, if it has that habit."""
    adds_one = tokenizer.bos_token is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id
    return str(tokenizer.bos_token) if adds_one else ""


def uses_tools(conversation: Conversation) -> bool:
    messages, tools = conversation
    return bool(tools) or any("tool_calls" in message or message["role"] == "tool" for message in messages)


def _holds(answer: str, content: str) -> bool:
    """Templates trim text and rewrite the tags around reasoning; neither loses anything."""
    return content in answer or all(part.strip() in answer for part in re.split("</?think>", content))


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
        listing = "You may call these tools.\n" + tagged("tools", [tool["function"] for tool in tools])
        plain.insert(0, {"role": "system", "content": "\n\n".join([*system, listing])})
    return plain
