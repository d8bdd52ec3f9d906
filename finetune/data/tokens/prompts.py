"""Prompts to tokens. Each is stored with a stop token in its answer's place, and with its row's columns beside it."""

from __future__ import annotations

import json
from array import array

from finetune.data.read.records import Malformed
from finetune.data.rows.conversations import Conversation
from finetune.data.rows.prompts import Prompt
from finetune.data.rows.scan import Item
from finetune.data.rows.tally import Place, record
from finetune.data.tokens.encode import Encoded, Encoder, Prompts, hashed, prompts_of
from finetune.data.tokens.spans import left_out_of_prompt


class PromptEncoder(Encoder):
    def encode(self, items: list[Item]) -> Encoded:
        out = Encoded()
        for place, content, _ in items:
            assert isinstance(content, Prompt)
            try:
                self._add_prompt(content, place, out)
            except Malformed as problem:
                out.refuse(problem, place)
        return out

    def ids(self, given: str | Conversation, prefill: str = "") -> array[int]:
        """What the model reads before it writes."""
        if isinstance(given, Conversation):
            return self._prompt_ids(self._format.prompt(*given) + self._format.as_text(prefill))
        ids = self._text.ids(self._format.plain_as_text(given))
        return ids if ids[:1] == self._bos else self._bos + ids

    def _add_prompt(self, prompt: Prompt, place: Place, out: Encoded) -> None:
        (given, question), tally, limit = prompt, out.tally, self._max_length
        ids, is_chat = self.ids(given, question.prefill), isinstance(given, Conversation)
        self._find_lost_characters(question.text + (question.answer or ""), place, tally)
        if isinstance(given, Conversation) and not self._format.preformatted(given.messages):
            self._check_cells(given, place, tally)
            for kind in dict.fromkeys(left_out_of_prompt(given, self._format)):
                record(tally.left_out_by_template, kind, place)
        tally.conversations += is_chat
        tally.longest = max(tally.longest, len(ids))
        if len(ids) > limit and (is_chat or self._drop_overlong):  # without its end, a question is another one
            tally.cut_rows += is_chat
            tally.drop(f"longer than data.max_length={limit}", place, is_accepted=True)
            return
        if len(ids) > limit:
            ids = ids[:limit]
            question = question._replace(prompt=self._tokenizer.decode(ids[len(self._bos) :].tolist()))
            record(tally.truncated, f"only the first data.max_length={limit} tokens are continued", place)
        mask = bytearray(len(ids)) + b"\1"
        prompts = prompts_of(given, hashed(ids)) if isinstance(given, Conversation) else Prompts.only(hashed(ids))
        stored = json.dumps(question).encode()
        out.add(ids + array("i", [self._stop_id]), mask, place, question=stored, prompts=prompts)
