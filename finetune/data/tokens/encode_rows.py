"""The rows of the other objectives to tokens: pairs, labelled answers, and prompts to sample from."""

from __future__ import annotations

import json
from array import array

from finetune.data.read.records import Malformed
from finetune.data.rows.conversations import Conversation
from finetune.data.rows.images import with_markers
from finetune.data.rows.preferences import Continuation, Preference
from finetune.data.rows.prompts import Prompt
from finetune.data.rows.scan import Item, SourceRow
from finetune.data.rows.tally import Place, record
from finetune.data.tokens.encode import Encoded, Encoder, Prompts, Tokenized, hashed, prompts_of
from finetune.data.tokens.spans import left_out_of_prompt

# Preferences to tokens. A pair is stored as one example: its chosen sequence, and then its rejected one.


class PreferenceEncoder(Encoder):
    def encode(self, items: list[Item]) -> Encoded:
        out = Encoded()
        for place, content, row in self._with_sound_images(items, out):
            try:
                if not isinstance(content, Preference):
                    raise Malformed("plain text says nothing of which answers are good", "Set objective=sft.")
                self._add_preference(content, place, row, out)
            except Malformed as problem:
                out.refuse(problem, place)
        return out

    def _add_preference(self, preference: Preference, place: Place, row: SourceRow | None, out: Encoded) -> None:
        tally, limit = out.tally, self._max_length
        # Both answers mostly have the same remarks, and those count once.
        quiet = (tally, Encoded().tally)
        sides = [
            self.tokenize_and_remark(answer, place, own) if isinstance(answer, Conversation) else self._plain(answer)
            for answer, own in zip(preference.answers, quiet, strict=False)
        ]
        for name in ("control_tokens", "left_out_by_template"):
            for reason in getattr(quiet[1], name).keys() - getattr(tally, name).keys():
                record(getattr(tally, name), reason, place)
        self._find_lost_characters("".join(text for side in sides[1:] for text in side.texts), place, tally)
        if any(len(side.examples) != 1 for side in sides):
            fix = "Let the conversations differ only in their last answer, or choose another model.chat_template."
            raise Malformed("the chat template cannot score these answers as one sequence", fix)
        whole = [side.examples[0] for side in sides]
        cut = [side.cut(limit)[0][:2] for side in sides]
        media = [side.cut(limit)[0][2] for side in sides]
        longest, supervised = max(side.longest for side in sides), sum(mask.count(1) for _, mask in whole)
        reason = None
        if longest > limit and self._drop_overlong:
            reason = f"longer than data.max_length={limit}"
        elif not all(1 in mask for _, mask in cut):
            reason = f"the prompt alone fills data.max_length={limit}"
        elif len(cut) == 2 and cut[0][0] == cut[1][0]:
            reason = "the two answers are equal" + f" up to data.max_length={limit}" * (longest > limit)
        tally.conversations += 1
        tally.transcripts += isinstance(preference.answers[0], Continuation)
        tally.answer_tokens += supervised
        tally.longest = max(tally.longest, longest)
        if longest > limit:
            tally.cut_rows += 1
            tally.cut_text += sum(map(len, sides[0].texts[1::2]))
            tally.lost_tokens += supervised - (0 if reason else sum(mask.count(1) for _, mask in cut))
        if reason:
            tally.drop(reason, place, is_accepted=longest > limit)
            return
        if longest > limit:
            record(tally.truncated, f"longer than data.max_length={limit}", place)
        (ids, mask), *rejected = cut
        first = preference.answers[0]
        reference = self.references(first, sides[0], row)[0] if isinstance(first, Conversation) else b""
        prompt = hashed(ids[: mask.index(1)])
        prompts = prompts_of(first, prompt) if isinstance(first, Conversation) else Prompts.only(prompt)
        for other_ids, other_mask in rejected:
            ids_of_both, mask_of_both = ids + other_ids, mask + other_mask
            out.add(ids_of_both, mask_of_both, place, len(ids), reference=reference, prompts=prompts, media=media)
        if not rejected:
            out.add(ids, mask, place, label=preference.label, reference=reference, prompts=prompts, media=media)

    def _plain(self, text: Continuation) -> Tokenized:
        """Where the human speaks again, that is given and not scored."""
        before = self._format.plain_as_text(text.prompt)
        ids = self._text.ids(before)
        ids = ids if ids[:1] == self._bos else self._bos + ids
        mask = bytearray(len(ids))
        parts = text.parts()
        for part, is_scored in parts:
            part = self._format.plain_as_text(part)
            added = self._text.after(before, part) or self._text.ids(part)
            ids += added
            mask += bytes([is_scored]) * len(added)
            before += part
        if (eos := self._tokenizer.eos_token) and parts[-1][1] and not text.answer.rstrip().endswith(eos):
            ids.append(self._tokenizer.eos_token_id)
            mask.append(1)
        return Tokenized([(ids, mask)], texts=[text.prompt, text.answer], longest=len(ids))


# Prompts to tokens. Each is stored with a stop token in its answer's place, and with its row's columns beside it.


class PromptEncoder(Encoder):
    def encode(self, items: list[Item]) -> Encoded:
        out = Encoded()
        for place, content, _ in self._with_sound_images(items, out):
            assert isinstance(content, Prompt)
            try:
                self._add_prompt(content, place, out)
            except Malformed as problem:
                out.refuse(problem, place)
        return out

    def ids(self, given: str | Conversation, prefill: str = "") -> array[int]:
        """What the model reads before it writes."""
        if isinstance(given, Conversation):
            text = self._format.prompt(*given)
            if self._vision and (images := self._files_of(given.messages)):
                text = self._vision.expanded(text, images)
            return self._prompt_ids(text + self._format.as_text(prefill))
        ids = self._text.ids(self._format.plain_as_text(given))
        return ids if ids[:1] == self._bos else self._bos + ids

    def _with_tools(self, prompt: Prompt) -> Prompt:
        """A row that lists tools of its own is offered only those."""
        given, question = prompt
        if not isinstance(given, Conversation) or question.prefill or self._format.preformatted(given.messages):
            raise Malformed(
                "this prompt leaves no place for tools", "Give a question, or turns that end in the user's."
            )
        offered = {tool["function"].get("name") for tool in given.tools or self._tools}
        tools = [tool for tool in self._tools if tool["function"]["name"] in offered]
        if len(tools) < len(offered):
            raise Malformed("the row offers a tool that rollout.tools lacks", "Add it, or set data.ignore=tools.")
        return Prompt(given._replace(tools=tools), question._replace(tools=tools))

    def _add_prompt(self, prompt: Prompt, place: Place, out: Encoded) -> None:
        if self._tools:
            prompt = self._with_tools(prompt)
        (given, question), tally, limit = prompt, out.tally, self._max_length
        ids, is_chat = self.ids(given, question.prefill), isinstance(given, Conversation)
        self._find_lost_characters(question.text + (question.answer or ""), place, tally)
        if isinstance(given, Conversation) and not self._format.preformatted(given.messages):
            self._check_cells(given, place, tally)
            for kind in dict.fromkeys(left_out_of_prompt(given, self._format)):
                if not (self._tools and "within tools" in kind):  # many templates leave out what a function returns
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
        if self._keeps_turns and isinstance(given, Conversation):
            question = question._replace(turns=given._replace(messages=with_markers(given.messages)))
        stored = json.dumps(question).encode()
        media = []
        if self._vision and isinstance(given, Conversation):
            media.append(self._vision.media_in(ids, self._files_of(given.messages)))
        out.add(ids + array("i", [self._stop_id]), mask, place, question=stored, prompts=prompts, media=media)
