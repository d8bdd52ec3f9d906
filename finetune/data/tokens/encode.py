"""Texts and conversations to tokens, and which of them are supervised."""

from __future__ import annotations

import hashlib
import itertools
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from finetune.data.read.records import Document, Malformed
from finetune.data.rows.conversations import Conversation
from finetune.data.rows.scan import Item, skip_reason
from finetune.data.rows.tally import Place, Tally, record
from finetune.data.tokens.chat import ChatFormat, added_bos, uses_tools

# Per example, as int64. `prompt` and `content` are hashes, for duplicates and the held-out split.
INDEX_COLUMNS = ("length", "supervised", "file", "line", "prompt", "content")

Tokens = tuple[list[int], bytearray]
"""Ids, and 1 for each that is supervised."""


@dataclass
class Encoded:
    ids: array[int] = field(default_factory=lambda: array("i"))
    mask: bytearray = field(default_factory=bytearray)
    index: array[int] = field(default_factory=lambda: array("q"))
    tally: Tally = field(default_factory=Tally)
    refused: tuple[int, Malformed] | None = None
    """The first row the template refused, and its file."""

    def add(self, ids: list[int], mask: bytearray, place: Place) -> None:
        packed = array("i", ids)
        prompt = packed[: mask.index(1)] if mask.index(1) > 1 else packed
        self.ids += packed
        self.mask += mask
        self.index.extend((len(ids), mask.count(1), *place, _hash(prompt), _hash(packed)))


class Encoder:
    def __init__(self, tokenizer: Any, max_length: int, drop_overlong: bool) -> None:
        self._tokenizer, self._max_length, self._drop_overlong = tokenizer, max_length, drop_overlong
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        if self._backend is not None:  # tokenizer.json may have stored settings that would cut or pad silently
            self._backend.no_truncation()
            self._backend.no_padding()
        self._format = ChatFormat(tokenizer)
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._control = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self._bos = [tokenizer.bos_token_id] if added_bos(tokenizer) else []

    def encode(self, items: list[Item]) -> Encoded:
        out = Encoded()
        for place, content in items:
            if isinstance(content, Conversation):
                self._add_conversation(content, place, out)
            else:
                self._add_text(content, place, out)
        return out

    def conversation(self, conversation: Conversation) -> list[Tokens]:
        """One example; or several, where the template rewrites a turn once another follows it."""
        examples: list[Tokens] = []
        stop, so_far = self._format.stop, ""
        for prompt, answer in self._format.turns(conversation):
            # Nothing merges across a stop token, so the text after one can be tokenized without what came before.
            continues = so_far.endswith(stop) and prompt.startswith(so_far)
            context = stop + prompt[len(so_far) :] if continues else prompt
            given, both = self._ids(context), self._ids(context + answer)
            # If the answer merges with the prompt's last token, the prompt's ids win: inference has no choice.
            learned = both[len(given) :] if both[: len(given)] == given else self._after_stop(self._ids(stop + answer))
            if continues:
                given = self._after_stop(given)
            else:
                examples.append(([], bytearray()))
            examples[-1][0].extend(given + learned)
            examples[-1][1].extend(bytes(len(given)) + b"\1" * len(learned))
            so_far = prompt + answer
        return examples

    def _add_conversation(self, conversation: Conversation, place: Place, out: Encoded) -> None:
        tally, limit = out.tally, self._max_length
        try:
            examples = self.conversation(conversation)
        except Malformed as problem:
            out.refused = out.refused or (place[0], Malformed(problem.what, problem.fix, place[1]))
            record(tally.dropped, skip_reason(problem), place)
            return
        for remark in self._remarks(conversation, len(examples)):
            record(tally.remarks, remark, place)
        self._find_control_tokens("\n".join(message["content"] for message in conversation.messages), place, tally)
        longest = max((len(ids) for ids, _ in examples), default=0)
        supervised = sum(mask.count(1) for _, mask in examples)
        tally.conversations += 1
        tally.answer_tokens += supervised
        tally.longest = max(tally.longest, longest)
        if longest > limit:
            examples = [] if self._drop_overlong else [(ids[:limit], mask[:limit]) for ids, mask in examples]
            examples = [(ids, mask) for ids, mask in examples if 1 in mask]
            tally.cut_rows += 1
            tally.lost_tokens += supervised - sum(mask.count(1) for _, mask in examples)
            reason = "longer than" if examples or self._drop_overlong else "the prompt alone fills"
            record(tally.truncated if examples else tally.dropped, f"{reason} data.max_length={limit}", place)
        elif not examples:
            record(tally.dropped, "empty prompt", place)
        for ids, mask in examples:
            out.add(ids, mask, place)

    def _remarks(self, conversation: Conversation, examples: int) -> Iterator[str]:
        messages = conversation.messages
        if examples > 1:
            yield "the template rewrites earlier turns, so answers are split into examples of their own"
        if not self._format.takes_tools and uses_tools(conversation):
            yield "the template cannot render these tools, so they are written into the turns as tagged JSON"
        if not self._format.takes_system and messages[0]["role"] == "system":
            yield "the template has no system role, so the system prompt opens the first user turn"
        if messages[-1]["role"] != "assistant":
            yield "turns after the last answer are left out"
        if messages[0]["role"] == "assistant":
            yield "an opening assistant turn has no prompt, so it is context only"

    def _add_text(self, content: str | Document, place: Place, out: Encoded) -> None:
        text = content if isinstance(content, str) else content.text
        self._find_control_tokens(text, place, out.tally)
        ids, eos = self._ids(text), self._tokenizer.eos_token
        ids = ids[1:] if self._bos and ids[:1] == self._bos else ids
        if eos is not None and not text.rstrip().endswith(eos) and (isinstance(content, str) or content.is_last):
            ids.append(self._tokenizer.eos_token_id)
        step = self._max_length - len(self._bos)
        blocks = [self._bos + ids[start : start + step] for start in range(0, len(ids), step)]
        if len(blocks) > 1 and len(blocks[-1]) == 1:  # a lone token has nothing to be predicted from
            blocks[-1].insert(0, blocks[-2][-1])
        blocks = [block for block in blocks if len(block) > 1]
        if isinstance(content, Document):  # a plain file has no rows but its blocks
            out.tally.rows += len(blocks)
        elif not blocks:
            record(out.tally.dropped, "empty text", place)
        elif len(blocks) > 1:
            record(out.tally.remarks, f"long text is cut into blocks of {self._max_length} tokens", place)
        newlines = (
            self._tokenizer.decode(block).count("\n") if isinstance(content, Document) else 0 for block in blocks
        )
        for block, line in zip(blocks, itertools.accumulate(newlines, initial=place[1]), strict=False):
            out.add(block, bytearray(b"\0" + b"\1" * (len(block) - 1)), (place[0], line))

    def _find_control_tokens(self, text: str, place: Place, tally: Tally) -> None:
        for token in set(self._control.findall(text)):
            record(tally.control_tokens, token, place)

    def _ids(self, text: str) -> list[int]:
        if self._backend is None:
            return list(self._tokenizer.encode(text, add_special_tokens=False))
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _after_stop(self, ids: list[int]) -> list[int]:
        return ids[ids.index(self._tokenizer.convert_tokens_to_ids(self._format.stop)) + 1 :]


def _hash(ids: array[int]) -> int:
    return int.from_bytes(hashlib.blake2b(ids, digest_size=8).digest(), signed=True)
