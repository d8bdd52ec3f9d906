"""Tokens between a student and its teacher: what the teacher reads, where their answers line up, and what it wrote.

Each model reads a conversation under its own template. All ids are the student's, unless their name says otherwise.
"""

from __future__ import annotations

import json
from array import array
from collections.abc import Iterable
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from finetune.common.errors import DataError
from finetune.data.examples import Example, Examples, Integers, Part, SoftTargets
from finetune.data.read.records import Malformed
from finetune.data.rows.conversations import Conversation, Message, as_given
from finetune.data.rows.prompts import Question
from finetune.data.rows.tally import Tally
from finetune.data.tokens.cache import write_store
from finetune.data.tokens.encode import Encoded, Settings
from finetune.data.tokens.encode_rows import PromptEncoder
from finetune.data.tokens.prompting import Prompting
from finetune.data.tokens.spans import Turns

UNKNOWN = -1
"""Stands for a token that the other model lacks."""
_NO_LIMIT = 2**31


def share_vocabulary(student: Any, teacher: Any) -> bool:
    """Whether two tokenizers have learned the same tokens. Those that were added later may differ, and so may sizes."""
    added = student.get_added_vocab().keys() | teacher.get_added_vocab().keys()
    return bool(student.get_vocab().keys() - added == teacher.get_vocab().keys() - added)


class TokenMap:
    """From one model's ids to the other's, by their text. The tokens that end an answer stand for each other."""

    def __init__(self, source: Any, target: Any, source_stop: int, target_stop: int) -> None:
        source_ids, target_ids = source.get_vocab(), target.get_vocab()
        # One more, for the rows that a head has beyond its tokenizer.
        self._table = np.full(max(source_ids.values()) + 2, UNKNOWN)
        for token, index in source_ids.items():
            self._table[index] = target_ids.get(token, UNKNOWN)
        self._table[self._table == target_stop] = self._table[source_stop]
        self._table[source_stop] = target_stop

    def __call__(self, ids: Integers) -> Integers:
        return self._table[np.minimum(ids, len(self._table) - 1)]


class Written(NamedTuple):
    """An answer of the teacher's. All of it is plain JSON."""

    text: str
    """As it was written, without a stop token."""
    has_stopped: bool
    message: Message | None = None
    """Its content, reasoning and calls, if it is a whole turn."""


class AnswerEncoder(PromptEncoder):
    """Single rows under one model's template."""

    def __init__(self, tokenizer: Any, control_tokens: tuple[str, ...] = (), system: str | None = None) -> None:
        super().__init__(tokenizer, Settings(_NO_LIMIT, _NO_LIMIT, control_tokens=control_tokens, system=system))

    def sequences(self, conversation: Conversation) -> list[Example]:
        """Several, if the template rewrites a turn once another follows it."""
        tokenized = self.tokenize(Turns(self._format, conversation))
        return [Example(np.array(ids), np.array(mask, np.bool_)) for ids, mask in tokenized.examples]

    def answered(self, prompt: Example, written: Written) -> Example:
        """The prompt with this answer, which has a stop token only if its writer came to an end."""
        assert prompt.question
        question = prompt.question._replace(answer=written.text, tool_calls=None)
        if written.message and question.turns:
            whole = with_answer(question, written.message)
            with suppress(Malformed):  # the template has no place for some part, so it is learned as it was written
                (example,) = self.sequences(whole)
                calls = written.message.get("tool_calls")
                question = question._replace(answer=written.message["content"], tool_calls=calls, turns=whole)
                return Example(example.ids, example.supervised, prompt.origin, reference=question)

        given = prompt.ids[:-1].tolist()
        text = written.text
        if not written.has_stopped:  # it may end in half a character
            text = text.removesuffix("\ufffd")
        text = self._format.as_text(text)
        answer = list(self._text.after(self._tokenizer.decode(given[-16:]), text) or self._text.ids(text))
        if written.has_stopped:
            answer.append(self._stop_id)
        ids = np.array(given + (answer or list(self._text.ids("\n"))))  # an example needs a token to learn
        return Example(ids, np.arange(len(ids)) >= len(given), prompt.origin, reference=question)


def with_answer(question: Question, answer: Message) -> Conversation:
    assert question.turns
    asked = Conversation(*question.turns)
    return asked._replace(messages=[*as_given(asked.messages), answer])


def write_examples(folder: Path, examples: Iterable[Example], files: tuple[str, ...]) -> None:
    """As a token store. Each needs its reference, and an origin in one of `files`."""
    places = {name: place for place, name in enumerate(files)}

    def encoded(example: Example) -> Encoded:
        out = Encoded()
        file, _, line = example.origin.rpartition(":")
        ids, mask = array("i", example.ids.tolist()), bytearray(example.supervised.tobytes())
        out.add(ids, mask, (places[file], int(line)), reference=json.dumps(example.reference).encode())
        return out

    write_store(folder, map(encoded, examples), Tally())


def read_examples(folder: Path, files: tuple[str, ...]) -> Examples:
    return Examples((Part(cache=folder, files=files),))


class Alignment(NamedTuple):
    """A student's example as the teacher reads it."""

    sequences: list[Example]
    """In the teacher's ids. Only the tokens that the student's answers have too are supervised."""
    is_matched: NDArray[np.bool_]
    """[the student's supervised tokens]: which those are. A template may put tokens of its own into an answer."""


class TeacherEncoder(AnswerEncoder):
    def __init__(
        self,
        tokenizer: Any,
        student: Any,
        stop_ids: tuple[int, int],
        prompting: Prompting,
        system: str | None,
        control_tokens: tuple[str, ...] = (),
    ) -> None:
        """`stop_ids` are the teacher's and the student's. `prompting` is that of the run that trained the teacher."""
        super().__init__(tokenizer, control_tokens, system or prompting.system)
        self._prompting = prompting
        self._own_system = system
        self.to_student = TokenMap(tokenizer, student, *stop_ids)
        self.to_teacher = TokenMap(student, tokenizer, *reversed(stop_ids))

    def prompt(self, question: Question, origin: str) -> list[int]:
        """In the teacher's ids."""
        if not question.turns:
            return list(self.ids(question.text))
        try:
            return list(self.ids(self._prompted(Conversation(*question.turns)), question.prefill))
        except Malformed as problem:
            raise _refusal(problem, origin) from None

    def continued(self, prompt: list[int], answer: Integers) -> Example:
        """The teacher's prompt, followed by tokens of the student's."""
        ids = np.concatenate([prompt, self._readable(answer)])
        return Example(ids, np.arange(len(ids)) >= len(prompt))

    def align(self, example: Example) -> Alignment:
        """For an example that has its reference."""
        question = example.reference
        answer = example.ids[example.supervised]
        all_match = np.ones(len(answer), np.bool_)
        if question is None:  # plain text
            return Alignment([Example(self._readable(example.ids), example.supervised)], all_match)
        if not question.turns or question.turns[0][-1]["role"] != "assistant":  # it is no whole turn
            return Alignment([self.continued(self.prompt(question, example.origin), answer)], all_match)
        try:
            sequences = self.sequences(self._prompted(Conversation(*question.turns)))
        except Malformed as problem:
            raise _refusal(problem, example.origin) from None

        teachers_answer = self.to_student(np.concatenate([each.ids[each.supervised] for each in sequences]))
        is_matched, is_wanted = _matches(answer, teachers_answer)
        ends = np.cumsum([each.supervised_tokens for each in sequences])
        wanted = []
        for sequence, own in zip(sequences, np.split(is_wanted, ends[:-1]), strict=True):
            supervised = sequence.supervised.copy()
            supervised[sequence.supervised] = own
            if own.any():
                end = np.flatnonzero(supervised)[-1] + 1
                wanted.append(Example(sequence.ids[:end], supervised[:end]))
        return Alignment(wanted, is_matched)

    def soft_targets(
        self, example: Example, alignment: Alignment, teacher_ids: Integers, teacher_probs: NDArray[np.float32]
    ) -> SoftTargets:
        """From the teacher's likeliest tokens at each matched one. Any other token is its own target."""
        answer = example.ids[example.supervised]
        ids = np.full((len(answer), teacher_ids.shape[1]), UNKNOWN)
        probs = np.zeros(ids.shape, np.float32)
        ids[alignment.is_matched] = self.to_student(teacher_ids)
        probs[alignment.is_matched] = teacher_probs
        probs[ids == UNKNOWN] = 0  # such a token falls into the bucket of all the rest

        likeliest_first = np.argsort(-probs, axis=1, kind="stable")
        ids = np.take_along_axis(ids, likeliest_first, axis=1)
        probs = np.take_along_axis(probs, likeliest_first, axis=1)
        has_none = probs[:, 0] == 0
        ids[has_none, 0] = answer[has_none]
        probs[has_none, 0] = 1
        return SoftTargets(np.where(probs > 0, ids, ids[:, :1]), probs)

    def _readable(self, ids: Integers) -> Integers:
        """In the teacher's ids. It reads a token that it lacks as a line break."""
        mapped = self.to_teacher(ids)
        return np.where(mapped == UNKNOWN, self._text.ids("\n")[-1], mapped)

    def _prompted(self, conversation: Conversation) -> Conversation:
        """`teacher.system` comes before a row's own system prompt. The teacher's usual one is for a row with none."""
        messages = conversation.messages
        systems = [self._own_system] if self._own_system else []
        if self._own_system and self._format.is_formatted(messages[0]["content"]):
            raise Malformed("the prompt already has a chat template, which leaves no place for teacher.system", "")
        if messages[0]["role"] == "system":
            systems.append(messages[0]["content"])
            messages = messages[1:]
        if system := "\n\n".join(systems) or self._prompting.system:
            messages = [{"role": "system", "content": system}, *messages]
        options = self._prompting.template_options | (conversation.options or {})
        return Conversation(messages, conversation.tools, options)


def _matches(first: Integers, second: Integers) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """For each token of both, whether it has a partner in the other. The partners are in the same order."""
    in_first = np.zeros(len(first), np.bool_)
    in_second = np.zeros(len(second), np.bool_)
    blocks: Iterable[tuple[int, int, int]] = [(0, 0, len(first))]
    if not np.array_equal(first, second[: len(first)]):
        blocks = SequenceMatcher(None, first.tolist(), second.tolist(), autojunk=False).get_matching_blocks()
    for first_start, second_start, length in blocks:
        in_first[first_start : first_start + length] = True
        in_second[second_start : second_start + length] = True
    return in_first, in_second


def _refusal(problem: Malformed, origin: str) -> DataError:
    return DataError(f"The teacher cannot read {origin}: {problem.what}.", "Change that row, or the teacher.")
