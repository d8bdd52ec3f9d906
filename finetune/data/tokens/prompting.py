"""How a run's model is prompted, and a chat template that does the same by itself for stock readers."""

from __future__ import annotations

import json
from typing import Any

from pydantic import Field

from finetune.config.values import Frozen
from finetune.data.tokens.chat import TOOLS_INTRODUCTION, ChatFormat
from finetune.data.tokens.vision import Vision


class Prompting(Frozen):
    system: str | None = None
    """For a conversation that has none."""
    template_options: dict[str, Any] = Field(default_factory=dict)
    has_tools: bool = False
    has_reasoning: bool = False
    vision: Vision | None = None
    """If it was trained on images."""


# Ends the preamble. The empty text keeps Jinja from trimming the first line of what follows.
_END = "{# The template that was trained with follows. #}{{ '' }}"

_DEFAULT_SYSTEM = """\
{%- if messages[0]['role'] != 'system' -%}
    {%- set messages = [{'role': 'system', 'content': SYSTEM}] + messages -%}
{%- endif -%}
"""
# These two are `ChatFormat.adapt` in Jinja.
_TOOLS_AS_TEXT = r"""
{%- set plain = namespace(turns=[], text='', listed=[]) -%}
{%- for turn in messages -%}
    {%- set plain.text = turn['content'] or '' -%}
    {%- for call in turn['tool_calls'] or [] -%}
        {%- set given = call['function']['arguments'] -%}
        {%- set plain.text = plain.text + ('\n' if plain.text else '') + '<tool_call>\n{"name": '
            + (call['function']['name'] | tojson) + ', "arguments": '
            + (given if given is string else given | tojson) + '}\n</tool_call>' -%}
    {%- endfor -%}
    {%- if turn['role'] == 'tool' -%}
        {%- set plain.text = '<tool_response>\n' + plain.text + '\n</tool_response>' -%}
        {%- if plain.turns and plain.turns[-1]['role'] == 'user' -%}
            {%- set plain.text = plain.turns[-1]['content'] + '\n' + plain.text -%}
            {%- set plain.turns = plain.turns[:-1] -%}
        {%- endif -%}
    {%- endif -%}
    {%- set role = 'user' if turn['role'] == 'tool' else turn['role'] -%}
    {%- set plain.turns = plain.turns + [{'role': role, 'content': plain.text}] -%}
{%- endfor -%}
{%- if tools -%}
    {%- for tool in tools -%}{%- set plain.listed = plain.listed + [tool['function']] -%}{%- endfor -%}
    {%- set plain.text = INTRODUCTION + '<tools>\n' + (plain.listed | tojson) + '\n</tools>' -%}
    {%- if plain.turns[0]['role'] == 'system' -%}
        {%- set plain.text = plain.turns[0]['content'] + '\n\n' + plain.text -%}
        {%- set plain.turns = plain.turns[1:] -%}
    {%- endif -%}
    {%- set plain.turns = [{'role': 'system', 'content': plain.text}] + plain.turns -%}
{%- endif -%}
{%- set messages = plain.turns -%}
{%- set tools = none -%}
"""
_SYSTEM_IN_FIRST_TURN = r"""
{%- if messages[0]['role'] == 'system' and messages | length > 1 -%}
    {%- set opening = messages[0]['content'] + '\n\n' + messages[1]['content'] -%}
    {%- set messages = [{'role': messages[1]['role'], 'content': opening}] + messages[2:] -%}
{%- endif -%}
"""


def with_preamble(tokenizer: Any, prompting: Prompting, force_options: bool = False) -> str:
    """The tokenizer's template, after Jinja that does to the messages what training did.

    A caller's own system turn wins, and so do a caller's options, unless they are forced.
    """
    chat, preamble = ChatFormat(tokenizer), ""
    for name, value in prompting.template_options.items():
        setting = f"{{%- set {name} = {_literal(value)} -%}}"
        preamble += setting if force_options else f"{{%- if {name} is not defined -%}}{setting}{{%- endif -%}}\n"
    if prompting.system:
        content = [{"type": "text", "text": prompting.system}] if chat.needs_blocks else prompting.system
        preamble += _DEFAULT_SYSTEM.replace("SYSTEM", _literal(content))
    if prompting.has_tools and not chat.takes_tools:
        preamble += _TOOLS_AS_TEXT.replace("INTRODUCTION", _literal(TOOLS_INTRODUCTION))
    if not chat.takes_system:
        preamble += _SYSTEM_IN_FIRST_TURN
    return (preamble + _END if preamble else "") + str(tokenizer.get_chat_template())


def without_preamble(template: str) -> str:
    return template.rpartition(_END)[2]


def _literal(value: Any) -> str:
    """A JSON value in Jinja. llama.cpp's Jinja reads no \\u escape, so other control characters stay as they are."""
    if isinstance(value, str):
        escapes = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"}
        return f'"{value.translate(str.maketrans(escapes))}"'
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value)
