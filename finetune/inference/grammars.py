"""Answers that must be JSON or tool calls, as grammars that llguidance holds the sampler to.

A grammar covers the whole turn as the chat template writes it, so the model may still reason before it answers.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.hf import from_tokenizer
from numpy.typing import NDArray

from finetune.common.errors import UsageError
from finetune.data.rows.blocks import Tool
from finetune.data.tokens.replies import TAG, CallPattern, ReplyParser
from finetune.inference.replies import Replies

# Without a bound, a small model may write nothing else.
_WHITE_SPACE = r" |\n {0,16}|\n\t{1,4}"
_KEPT = 32


@dataclass(frozen=True)
class Form:
    """What an answer may be."""

    schema: dict[str, Any] | None = None
    """Of the content, which is otherwise any text."""
    tools: Sequence[Tool] = ()
    """Those that it may call in place of that."""
    must_call: bool = False
    most_calls: int | None = None


class Matcher:
    """The `Constraint` of one answer."""

    def __init__(self, matcher: LLMatcher, is_only_the_start: bool) -> None:
        self._matcher = matcher
        self._is_only_the_start = is_only_the_start
        self._allowed: NDArray[np.bool_] | None = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0

    def allowed(self) -> NDArray[np.bool_] | None:
        return self._allowed

    def accept(self, token: int) -> str:
        if self._allowed is None:
            return ""
        self._matcher.consume_token(token)
        is_free = self._is_only_the_start and self._matcher.is_accepting()
        self._allowed = None if is_free else np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        return _cause(self._matcher.get_error())


class _Vocabulary:
    """A tokenizer as llguidance takes one: each token's bytes, and those tokens that no text can spell."""

    bos_token_id = None

    def __init__(self, tokenizer: Any, stop_ids: Collection[int], own_tokens: Collection[str]) -> None:
        # Its own reading takes any added token in angle brackets for a control token, and garbles some others.
        read = from_tokenizer(tokenizer, eos_token=min(stop_ids), slices=[])
        self.tokens = [read.decode_bytes([token]) for token in range(read.vocab_size)]
        self.eos_token_id = min(stop_ids)
        self.controls: dict[str, int] = {}
        template = str(tokenizer.chat_template or "")
        for token, added in tokenizer.added_tokens_decoder.items():
            text = added.content
            self.tokens[token] = text.encode()
            is_marker = re.fullmatch(TAG, text) and text in template
            if token in stop_ids or is_marker or (added.special and text not in own_tokens):
                self.controls[text] = token
        self.special_token_ids = list(self.controls.values())
        longest_first = sorted(self.controls, key=len, reverse=True)
        self.any_control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._read = read

    def __call__(self, text: bytes) -> list[int]:
        """The tokens of a text that a grammar forces. A control token's name is split, so that it stays text."""
        pieces = []
        for piece in self.any_control.split(text.decode(errors="surrogateescape")):
            pieces += [piece[:1], piece[1:]] if piece in self.controls else [piece]
        return [
            token for piece in pieces for token in self._read.tokenize_bytes(piece.encode(errors="surrogateescape"))
        ]


class Grammars:
    def __init__(
        self, tokenizer: Any, stop_ids: Collection[int], has_reasoning: bool, own_tokens: Collection[str] = ()
    ) -> None:
        """`own_tokens` are the special ones that the rows have as text, such as a user's labels."""
        try:
            self._vocabulary = _Vocabulary(tokenizer, stop_ids, own_tokens)
            self._tokenizer = LLTokenizer(TokenizerWrapper(self._vocabulary), eos_token=sorted(stop_ids))
        except ValueError as error:
            fix = "Ask without a schema, a forced tool or logprobs."
            raise UsageError("llguidance cannot read this model's tokenizer.", fix, str(error)) from None
        self._stop_ids = stop_ids
        self._has_reasoning = has_reasoning
        # An application asks for the same few forms again and again.
        self._matcher_of = lru_cache(_KEPT)(self._new_matcher)
        self._problem_in = lru_cache(_KEPT)(self._find_problem)

    def bytes_of(self, token: int) -> bytes:
        """A token may be part of a character."""
        tokens = self._vocabulary.tokens
        return tokens[token] if token < len(tokens) else b""

    def compile(self, form: Form, replies: Replies, prompt: Sequence[int]) -> Callable[[], Matcher]:
        """The result makes one answer's constraint. A form that cannot be enforced is refused here."""
        pattern = replies.parser.call_pattern if replies.parser and form.tools else None
        if form.tools and (pattern is None or not self._literal(pattern.start)):  # some begin with the stop token
            raise UsageError(
                "This model's template has no form of tool call that can be enforced.", "Leave it to choose."
            )
        # Where arguments are not JSON, only the call's opening and the tool's name can be enforced.
        is_only_the_start = bool(pattern and pattern.closing is None)
        if is_only_the_start and (not form.must_call or any(map(is_strict, form.tools))):
            what = (
                "This model does not write a call's arguments as JSON, so no schema can be enforced beside its tools."
            )
            raise UsageError(what, "Leave out strict and response_format.")

        parser = replies.parser
        lead = self._lead(parser)
        rules = ["TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,3}/"]
        answers = []
        if not form.must_call:
            content = "TEXT" if form.schema is None else self._json(form.schema, "The schema")
            tail = f"SPACE? {self._literal(parser.tail)}" if parser and parser.tail else ""
            rules.append(f"content: {content}")
            answers.append(f"{lead} content {tail} SPACE?")
        if parser and pattern:
            follows_text = not (form.must_call or form.schema is not None) and (parser.calls_have_lead or not lead)
            rules += self._call_rules(form, pattern, follows_text)
            answers.append(f"{lead if parser.calls_have_lead else 'SPACE?'} calls")
        thought, thought_rules = self._thought(parser, replies.end_of(prompt))
        rules = [f"start: {thought} ({' | '.join(answers)})", *thought_rules, *rules]
        matcher = self._matcher_of("\n".join(rules))
        return lambda: Matcher(matcher.deep_copy(), is_only_the_start)

    def _new_matcher(self, lark: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise UsageError(f"The answer's form cannot be enforced: {_cause(matcher.get_error())}.", "Simplify it.")
        return matcher

    def _lead(self, parser: ReplyParser | None) -> str:
        """The marker before the content. Where that is an empty thought, `_thought` covers it."""
        if not (parser and parser.lead) or any(parser.lead.endswith(thought.closing) for thought in parser.thoughts):
            return ""
        return f"{self._literal(parser.lead)} SPACE?"

    def _thought(self, parser: ReplyParser | None, prompt_end: str) -> tuple[str, list[str]]:
        """All that may come before the answer, and the rules that it names."""
        if parser is None:
            return "SPACE?", []
        rules = []
        thoughts = []
        for place, (opening, closing, handover) in enumerate(parser.thoughts):
            if not self._literal(closing):  # the stop token
                continue
            rules += self._text_until(f"thought{place}", closing)
            rest = f"thought{place} SPACE? {self._literal(handover.removesuffix(parser.lead))}"
            if not prompt_end.rstrip().endswith(opening):
                thoughts.append(f"{self._literal(opening)} {rest}")
            elif self._has_reasoning or closing in parser.lead:
                return rest, rules  # the prompt has opened it
        return f"SPACE? ({' | '.join(thoughts)})?" if thoughts else "SPACE?", rules

    def _call_rules(self, form: Form, pattern: CallPattern, follows_text: bool) -> list[str]:
        def any_call(opening: str, skipped: str = "") -> str:
            openings = (CallPattern.named(opening, tool).removeprefix(skipped) for tool in form.tools)
            calls = (f"{self._literal(text)} arguments{place}" for place, text in enumerate(openings))
            return f"({' | '.join(calls)})"

        if pattern.closing is None:
            names = (self._literal(CallPattern.named(pattern.opening, tool)) for tool in form.tools)
            return [f"calls: {' | '.join(names)}"]
        rules = [f"arguments{place}: {self._arguments(tool)}" for place, tool in enumerate(form.tools)]
        further = f"{any_call(pattern.between)}*" if pattern.between and form.most_calls != 1 else ""
        first = any_call(pattern.opening)
        if follows_text:
            rules += self._text_until("before_calls", pattern.start)
            first = f"before_calls {any_call(pattern.opening, skipped=pattern.start)}"
        return [f"calls: {first} {further} {self._literal(pattern.closing)}", *rules]

    def _arguments(self, tool: Tool) -> str:
        function = tool["function"]
        parameters = {"type": "object"} | (function.get("parameters") or {"properties": {}})
        if "properties" in parameters:  # left open, a small model goes on inventing arguments
            parameters.setdefault("additionalProperties", False)
        # Without `strict`, a keyword that cannot be enforced is passed over, and the rest still holds.
        return self._json(parameters, f"The parameters of {function['name']}", is_lenient=not is_strict(tool))

    def _json(self, schema: dict[str, Any], name: str, is_lenient: bool = False) -> str:
        options = {"whitespace_pattern": _WHITE_SPACE, "lenient": is_lenient, "coerce_one_of": is_lenient}
        text = json.dumps(schema | {"x-guidance": options})
        if problem := self._problem_in(text):
            raise UsageError(f"{name} cannot be enforced: {_cause(problem)}.", "Change or remove that part of it.")
        return f"%json {text}"

    def _find_problem(self, schema: str) -> str:
        try:
            return LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema), self._tokenizer)
        except ValueError as error:
            return str(error)

    def _text_until(self, name: str, marker: str) -> list[str]:
        """Rules for any text, and then the marker."""
        if self._vocabulary.any_control.search(marker):  # which no text can hold
            return [f"{name}: TEXT {self._literal(marker)}"]
        return [f"{name}[lazy]: TEXT {json.dumps(marker)}"]

    def _literal(self, text: str) -> str:
        """Control tokens are given by their ids. A stop token is left out, since the grammar's end allows it."""
        parts = []
        for piece in filter(None, self._vocabulary.any_control.split(text)):
            token = self._vocabulary.controls.get(piece)
            if token is None:
                parts.append(json.dumps(piece))
            elif token not in self._stop_ids:
                parts.append(f"<[{token}]>")
        return " ".join(parts)


def is_strict(tool: Tool) -> bool:
    return bool(tool["function"].get("strict"))


def _cause(message: str) -> str:
    """From llguidance's message, which goes on to list the whole grammar."""
    first = re.sub(r"^at \d+\(\d+\): ", "", message.strip().partition("\n")[0])
    if first.startswith("regex parse error") and (reason := re.search("^error: (.+)", message, re.M)):
        return f"in a pattern, {reason[1]}"
    if "coerce_one_of" in first:
        return "its oneOf has choices that overlap, where anyOf would do"
    return "no answer could follow it" if first.startswith("NoExtension") else first[:300].rstrip(".")
