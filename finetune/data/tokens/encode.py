"""Texts and conversations to tokens, and which of them are supervised."""

from __future__ import annotations

import hashlib
import itertools
import json
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from finetune.data.read.images import ImageFile, ImageSource, inspect_image, stamp_of
from finetune.data.read.records import Document, Malformed
from finetune.data.rows.blocks import Tool
from finetune.data.rows.conversations import Conversation, Message, as_given
from finetune.data.rows.images import images_in, with_markers
from finetune.data.rows.prompts import Question
from finetune.data.rows.scan import Item, SourceRow, skip_reason
from finetune.data.rows.tally import Place, Tally, record
from finetune.data.tokens.chat import ANY_TEMPLATE, ChatFormat, added_bos
from finetune.data.tokens.spans import Turn, Turns, left_out
from finetune.data.tokens.text import TextEncoder
from finetune.data.tokens.vision import CHOOSE_A_MODEL, Media, Vision

# Per example, as int64. `opening`, `second` and `prompt` are its `Prompts`, and `content` is its tokens' hash.
# A pair is two sequences end to end: `chosen` is the first one's length, and `lead` is that of their prompt.
# `label` is -1 if there is none. `question` is the size of a prompt's JSON, and `reference` that of an
# answered example's. `media` is that of its images' JSON, and `image` the first one's hash. `image_tokens` counts
# the placeholders of all, and `largest_image` those of one.
INDEX_COLUMNS = (
    *("length", "supervised", "file", "line", "opening", "second", "prompt", "content"),
    *("chosen", "lead", "label", "question", "reference"),
    *("media", "image", "image_tokens", "largest_image"),
)

# Past `max_length`, a conversation with more answers left than this is only measured.
_ANSWERS_WORTH_FINISHING = 8


class Prompts(NamedTuple):
    """Hashes of what comes before a conversation's first, second and last answer. Its examples all have the same."""

    first: int
    second: int
    last: int

    @classmethod
    def only(cls, prompt: int) -> Prompts:
        return cls(prompt, prompt, prompt)


class Settings(NamedTuple):
    max_length: int
    """Of a conversation."""
    block: int
    """The length into which plain text is cut."""
    overlong: Literal["truncate", "drop"] = "truncate"
    """Under `data.overlong=error` it is cut too, and a guard then refuses the data."""
    control_tokens: tuple[str, ...] = ()
    system: str | None = None
    vision: Vision | None = None
    why_blind: str | None = None
    keeps_turns: bool = False
    """Whether each example is stored with its conversation, for a teacher to read or an episode to go on from."""
    tools: Sequence[Tool] = ()
    """Those that every prompt offers."""


@dataclass
class Tokenized:
    """One example; or several, where the template rewrites a turn once another follows it."""

    examples: list[tuple[array[int], bytearray]] = field(default_factory=list)
    """Ids, and 1 for each that is supervised."""
    answer_starts: list[list[int]] = field(default_factory=list)
    """For each example, where each of its answers begins."""
    texts: list[str] = field(default_factory=list)
    """What is given and what is learned, in turns."""
    media: list[tuple[Media, ...]] = field(default_factory=list)
    """For each example, if the conversation has images."""
    longest: int = 0
    unrendered: int = 0
    """The tokens of the answers that come too far past `max_length` to be rendered."""

    def cut(self, limit: int) -> list[tuple[array[int], bytearray, tuple[Media, ...]]]:
        """The examples within that length. An image is kept whole, or left out with all that follows it."""
        found = []
        for (ids, mask), media in zip(self.examples, self.media or itertools.repeat(()), strict=False):
            last_learned = mask.rfind(1, 0, limit)
            end = min([limit, *(image.start for image in media if image.start > last_learned)])
            found.append((ids[:end], mask[:end], tuple(image for image in media if image.start < end)))
        return found

    def prompts(self) -> Prompts:
        ends = [
            (ids, start) for (ids, _), starts in zip(self.examples, self.answer_starts, strict=True) for start in starts
        ]
        if len(ends) == 1:
            return Prompts.only(hashed(ends[0][0][: ends[0][1]]))
        return Prompts(*(hashed(ids[:start]) for ids, start in (ends[0], ends[1], ends[-1])))


@dataclass
class Encoded:
    ids: array[int] = field(default_factory=lambda: array("i"))
    mask: bytearray = field(default_factory=bytearray)
    index: array[int] = field(default_factory=lambda: array("q"))
    questions: bytearray = field(default_factory=bytearray)
    media: bytearray = field(default_factory=bytearray)
    image_files: dict[str, str] = field(default_factory=dict)
    """Each one that a row names, with its stamp."""
    image_digests: list[str] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    refused: tuple[int, Malformed] | None = None
    """The first row the template refused, and its file."""

    def add(
        self,
        ids: array[int],
        mask: bytearray,
        place: Place,
        chosen: int = 0,
        label: bool | None = None,
        question: bytes = b"",
        reference: bytes = b"",
        prompts: Prompts | None = None,
        media: Sequence[tuple[Media, ...]] = (),
    ) -> None:
        """`media` has the images of each of its sequences."""
        if prompts is None:
            prompts = Prompts.only(hashed(ids[: mask.index(1)] if mask.index(1) > 1 else ids))
        self.ids += ids
        self.mask += mask
        images = [image for own in media for image in own]
        digests = "".join(image.digest for image in images).encode()
        first_image = 0
        if images:  # all questions on one image are then held out together
            first_image = hashed(images[0].digest.encode())
            second, last = (hashed(str(prompt).encode() + digests) for prompt in prompts[1:])
            prompts = Prompts(first_image, second, last)
        self.index.extend((len(ids), mask.count(1), *place, *prompts, hashed(ids.tobytes() + digests)))
        self.index.extend((chosen, mask.index(1), -1 if label is None else label, len(question), len(reference)))
        self.questions += question + reference
        listed = json.dumps(media).encode() if images else b""
        tokens = [image.tokens for image in media[0]] if images else []
        self.index.extend((len(listed), first_image, sum(tokens), max(tokens, default=0)))
        self.media += listed

    def refuse(self, problem: Malformed, place: Place) -> None:
        self.refused = self.refused or (place[0], Malformed(problem.what, problem.fix, place[1]))
        self.tally.drop(skip_reason(problem), place, is_accepted=True)  # or else the source is refused


class Encoder:
    def __init__(self, tokenizer: Any, settings: Settings) -> None:
        self._tokenizer, self._max_length, self._block = tokenizer, settings.max_length, settings.block
        self._drop_overlong = settings.overlong == "drop"
        self._text = TextEncoder(tokenizer)
        self._format = ChatFormat(tokenizer).keeping_text(settings.control_tokens, settings.system)
        self._system = settings.system
        self._vision = settings.vision
        self._why_blind = settings.why_blind
        self._keeps_turns = settings.keeps_turns
        self._tools = list(settings.tools)
        self._images: dict[ImageSource, ImageFile] = {}
        """Those of the batch that is being encoded."""
        self._stop_id = tokenizer.convert_tokens_to_ids(self._format.stop)
        self._opening: tuple[str | None, array[int]] = None, array("i")
        self._bos = array("i", [tokenizer.bos_token_id] if added_bos(tokenizer) else [])

    def encode(self, items: list[Item]) -> Encoded:
        out = Encoded()
        for place, content, row in self._with_sound_images(items, out):
            if isinstance(content, Conversation):
                self._add_conversation(content, place, row, out)
            elif isinstance(content, str) and self._format.keeps_text and self._format.is_formatted(content):
                self._add_templated(content, place, out)
            else:
                assert isinstance(content, str | Document)
                self._add_text(content, place, out)
        return out

    def _with_sound_images(self, items: list[Item], out: Encoded) -> Iterator[Item]:
        """The items, less those that are refused for an image."""
        self._images = {}
        for item in items:
            try:
                for source in item.images:
                    self._inspect(source, out)
            except Malformed as problem:
                out.refuse(problem, item.place)
            else:
                yield item

    def _inspect(self, source: ImageSource, out: Encoded) -> None:
        if not self._vision:
            fix = f"{CHOOSE_A_MODEL} To leave a column out, name it in data.ignore."
            raise Malformed(f"the row has an image, and {self._why_blind}", fix)
        if source not in self._images:
            out.image_files[str(source)] = stamp_of(str(source))  # first, in case it changes while it is read
            self._images[source] = image = inspect_image(source)
            side = max(image.width, image.height)
            out.tally.image_sides[side] = out.tally.image_sides.get(side, 0) + 1
        out.image_digests.append(self._images[source].digest)

    def _files_of(self, messages: list[Message]) -> list[ImageFile]:
        return [self._images[source] for source in images_in(messages)]

    def _tokenize_with_images(self, turns: Turns, messages: list[Message], vision: Vision) -> Tokenized:
        result = Tokenized()
        shown = 0
        for place, turn in zip(turns.places, turns, strict=True):
            images = self._files_of(messages)[: len(images_in(turns.messages[:place]))]
            context = vision.expanded(turn.context, images[shown:] if turn.continues else images)
            self._append(turn._replace(context=context), result)
            shown = len(images)
        result.media = [vision.media_in(ids, self._files_of(messages)) for ids, _ in result.examples]
        return result

    def tokenize(self, turns: Turns) -> Tokenized:
        result = Tokenized()
        for done, turn in enumerate(turns, 1):
            length = self._append(turn, result)
            if len(turns.places) - done > _ANSWERS_WORTH_FINISHING and self._is_past_hope(length, turns, done):
                self._measure_rest(turns, done, result)
                break
        return result

    def _append(self, turn: Turn, result: Tokenized) -> int:
        """Returns the length of the example that it is now the end of."""
        (context, answer, continues), stop = turn, self._format.stop
        # Nothing merges across a stop token, so the text after one can be tokenized without what came before.
        before = stop + context if continues else context
        given = self._text.ids(before) if continues else self._prompt_ids(before)
        # If the answer merges with the prompt's last token, the prompt's ids win: inference has no choice.
        learned = self._text.after(before[max(before.rfind(stop), 0) :], answer) or self._after_stop(
            self._text.ids(stop + answer)
        )
        if continues:
            given = self._after_stop(given)
        else:
            result.examples.append((array("i"), bytearray()))
            result.answer_starts.append([])
        ids, mask = result.examples[-1]
        result.answer_starts[-1].append(len(ids) + len(given))
        ids += given + learned
        mask += bytes(len(given)) + b"\1" * len(learned)
        result.texts += (context, answer)
        result.longest = max(result.longest, len(ids))
        return len(ids)

    def _prompt_ids(self, prompt: str) -> array[int]:
        """Up to its first stop token, a prompt is often the same as the last: the system prompt."""
        opening, stop, rest = prompt.partition(self._format.stop)
        if stop and opening == self._opening[0]:
            return self._opening[1] + self._after_stop(self._text.ids(stop + rest))
        ids = self._text.ids(prompt)
        if stop and self._stop_id in ids:
            self._opening = opening, ids[: ids.index(self._stop_id) + 1]
        return ids

    def _is_past_hope(self, length: int, turns: Turns, done: int) -> bool:
        """Without its reasoning, which some templates drop later, a conversation may fit again."""
        if length <= self._max_length:
            return False
        return length > 4 * self._max_length or not self._reasoning(turns.messages[: turns.places[done]])

    def _measure_rest(self, turns: Turns, done: int, result: Tokenized) -> None:
        """In one pass. With reasoning, `longest` is an upper bound."""
        answers = [turns.messages[place] for place in turns.places[done:]]
        said = (f"{each.get('reasoning_content', '')}{each['content']}{each.get('tool_calls', '')}" for each in answers)
        result.texts += ("", "".join(text + self._format.stop for text in said))
        result.unrendered = len(self._text.ids(result.texts[-1]))
        last = turns.whole(turns.places[-1])
        length = len(self._text.ids(last.context + last.answer + self._reasoning(turns.messages)))
        result.longest = max(result.longest, length)

    def _reasoning(self, messages: list[Message]) -> str:
        thoughts = (each.get("reasoning_content") or each["content"].rpartition("</think>")[0] for each in messages)
        return "".join(f"<think>\n{thought}\n</think>\n\n" for thought in thoughts if thought)

    def tokenize_and_remark(self, conversation: Conversation, place: Place, tally: Tally) -> Tokenized:
        turns = Turns(self._format, conversation)
        if self._vision and images_in(conversation.messages):
            tokenized = self._tokenize_with_images(turns, conversation.messages, self._vision)
        else:
            tokenized = self.tokenize(turns)
        for remark in self._remarks(conversation, turns, tokenized):
            record(tally.remarks, remark, place)
        if turns.preformatted:
            if (
                conversation.messages[0]["role"] == "system"
                and conversation.messages[0]["content"] not in turns.preformatted[0]
            ):
                record(tally.left_out_by_template, "the system prompt, beside a prompt that has the template", place)
        else:
            self._check_cells(conversation, place, tally)
            if tokenized.longest <= self._max_length:
                for kind in dict.fromkeys(left_out(conversation, "".join(tokenized.texts), self._format)):
                    record(tally.left_out_by_template, kind, place)
        self._find_lost_characters("".join(tokenized.texts), place, tally)
        return tokenized

    def references(self, conversation: Conversation, tokenized: Tokenized, row: SourceRow | None) -> list[bytes]:
        """For each example, the last answer that begins within `max_length`, in the file's own words."""
        if row is None:
            return [b""] * len(tokenized.examples)
        messages, found, done = with_markers(conversation.messages), [], 0
        columns = row.columns
        places = [at for at, turn in enumerate(messages) if at and turn["role"] == "assistant" and "weight" not in turn]
        for starts in tokenized.answer_starts:
            kept = max(sum(start < self._max_length for start in starts), 1)
            place = places[min(done + kept, len(places)) - 1]
            turns = None
            if self._keeps_turns:  # the answers of earlier examples are only read
                turns = conversation._replace(messages=as_given(messages[: place + 1], places[done]))
            done += len(starts)
            before, answer = messages[:place], self._format.without_stop(messages[place])
            preformatted = self._format.preformatted(before, answer["content"])
            question = Question(
                row.number,
                before if row.has_turns else before[-1]["content"],
                preformatted[1] if preformatted else answer["content"],
                columns,
                tools=conversation.tools,
                tool_calls=answer.get("tool_calls"),
                turns=turns,
            )
            found.append(json.dumps(question).encode())
        return found

    def _add_conversation(self, conversation: Conversation, place: Place, row: SourceRow | None, out: Encoded) -> None:
        try:
            tokenized = self.tokenize_and_remark(conversation, place, out.tally)
        except Malformed as problem:
            out.refuse(problem, place)
            return
        self._add_answers(tokenized, self.references(conversation, tokenized, row), place, out)

    def _add_templated(self, text: str, place: Place, out: Encoded) -> None:
        self._find_lost_characters(text, place, out.tally)
        record(out.tally.remarks, "the text already has the chat template, so only its answers are learned", place)
        out.tally.templated += 1
        tokenized = self._templated(text)
        self._add_answers(tokenized, [b""] * len(tokenized.examples), place, out)

    def _templated(self, text: str) -> Tokenized:
        tokenized = Tokenized()
        for place, (context, answer) in enumerate(self._format.answers_in(text)):
            self._append(Turn(context if place else self._format.with_bos(context), answer, place > 0), tokenized)
        return tokenized

    def _add_answers(self, tokenized: Tokenized, references: list[bytes], place: Place, out: Encoded) -> None:
        tally, limit = out.tally, self._max_length
        examples, longest = tokenized.cut(limit), tokenized.longest
        supervised = sum(mask.count(1) for _, mask in tokenized.examples) + tokenized.unrendered
        tally.conversations += 1
        tally.answer_tokens += supervised
        tally.longest = max(tally.longest, longest)
        if not examples:
            tally.drop("no answer to a prompt", place)
            return
        if longest > limit:
            kept = [not self._drop_overlong and 1 in mask for _, mask, _ in examples]
            examples = list(itertools.compress(examples, kept))
            references = list(itertools.compress(references, kept))
            tally.cut_rows += 1
            tally.cut_text += sum(map(len, tokenized.texts[1::2]))
            tally.lost_tokens += supervised - sum(mask.count(1) for _, mask, _ in examples)
            reason = "longer than" if examples or self._drop_overlong else "the prompt alone fills"
            if examples:
                record(tally.truncated, f"{reason} data.max_length={limit}", place)
            else:
                tally.drop(f"{reason} data.max_length={limit}", place, is_accepted=True)
        prompts = tokenized.prompts()
        for (ids, mask, media), reference in zip(examples, references, strict=True):
            out.add(ids, mask, place, reference=reference, prompts=prompts, media=[media])

    def _remarks(self, conversation: Conversation, turns: Turns, tokenized: Tokenized) -> Iterator[str]:
        messages = conversation.messages
        if turns.preformatted:
            yield "the prompt already has the chat template, so it is used as it is"
            return
        if len(tokenized.examples) > 1:
            yield "the template rewrites earlier turns, so answers are split into examples of their own"
        if not self._format.takes_tools and conversation.uses_tools:
            yield "the template cannot render these tools, so they are written into the turns as tagged JSON"
        if not self._format.takes_system and messages[0]["role"] == "system":
            yield "the template has no system role, so the system prompt opens the first user turn"
        if messages[-1]["role"] != "assistant" or "weight" in messages[-1]:
            yield "turns after the last answer teach nothing, and are left out"
        if messages[0]["role"] == "assistant":
            yield "an opening assistant turn has no prompt, so it is context only"

    def _add_text(self, content: str | Document, place: Place, out: Encoded) -> None:
        text = content if isinstance(content, str) else content.text
        self._find_lost_characters(text, place, out.tally)
        is_templated = self._format.is_formatted(text)
        if is_templated and self._format.keeps_text:  # a file of conversations, end to end
            ids, mask = next(iter(self._templated(text).examples), (array("i"), bytearray()))
        else:
            self._check_plain(text, place, out.tally)
            ids = self._text.ids(self._format.plain_as_text(text))
            eos = self._tokenizer.eos_token
            if eos is not None and not text.rstrip().endswith(eos) and (isinstance(content, str) or content.is_last):
                ids.append(self._tokenizer.eos_token_id)
            mask = bytearray(b"\1" * len(ids))
        blocks = self._blocks(ids, mask)
        if is_templated:
            out.tally.templated += len(blocks)
        if isinstance(content, Document):  # a plain file has no rows but its blocks
            out.tally.rows += len(blocks)
            record(out.tally.documents, "plain text", place, len(blocks))
        elif not blocks:
            out.tally.drop("empty text", place)
        elif len(blocks) > 1:
            record(out.tally.remarks, f"long text is cut into blocks of {self._block} tokens", place)
        line = place[1]
        for block, supervised in blocks:
            out.add(
                block, supervised, (place[0], line), prompts=Prompts(hashed(blocks[0][0]), hashed(block), hashed(block))
            )
            if isinstance(content, Document):
                line += self._tokenizer.decode(block.tolist()).count("\n")

    def _blocks(self, ids: array[int], mask: bytearray) -> list[tuple[array[int], bytearray]]:
        if self._bos and ids[:1] == self._bos:
            ids, mask = ids[1:], mask[1:]
        step, blocks = self._block - len(self._bos), []
        for start in range(0, len(ids), step):
            if start and start == len(ids) - 1 and not self._bos:  # a lone token has nothing to be predicted from
                start -= 1
            supervised = bytearray(len(self._bos)) + mask[start : start + step]
            supervised[0] = 0
            if 1 in supervised:
                blocks.append((self._bos + ids[start : start + step], supervised))
        return blocks

    def _check_cells(self, conversation: Conversation, place: Place, tally: Tally) -> None:
        texts = [turn["content"] for turn in conversation.messages if turn["content"] != self._system]
        if any(turn["role"] == "user" and ANY_TEMPLATE.match(turn["content"]) for turn in conversation.messages[:2]):
            record(tally.foreign_templates, "the prompt opens as a chat template does", place)
        if conversation.messages[-1]["role"] == "assistant":
            texts[-1:] = [self._format.without_stop(conversation.messages[-1])["content"]]
        for token in set(self._format.control_tokens_in("\n".join(texts))):
            record(tally.control_tokens, token, place)

    def _check_plain(self, text: str, place: Place, tally: Tally) -> None:
        if self._format.is_formatted(text):
            return
        if ANY_TEMPLATE.match(text):
            record(tally.foreign_templates, "the text opens as a chat template does", place)
        elif tokens := set(self._format.control_tokens_in(text)):
            as_text = self._format.plain_as_text(text)
            for token in tokens:
                if as_text.count(token) < text.count(token):
                    record(tally.control_tokens, token, place)

    def _find_lost_characters(self, text: str, place: Place, tally: Tally) -> None:
        for character in sorted(self._text.lost_characters(text)):
            record(tally.lost_characters, f"{character!r} (U+{ord(character):04X})", place)

    def _after_stop(self, ids: array[int]) -> array[int]:
        return ids[ids.index(self._stop_id) + 1 :]


def prompts_of(conversation: Conversation, last: int) -> Prompts:
    """For turns that were not tokenized one by one. `last` is the hash of all that comes before the scored answer."""
    answers = [place for place, turn in enumerate(conversation.messages) if turn["role"] == "assistant"]
    ends = [*answers, len(conversation.messages), len(conversation.messages)]
    first, second = ("\0".join(turn["content"] for turn in conversation.messages[:end]) for end in ends[:2])
    return Prompts(hashed(first.encode()), hashed(second.encode()), last)


def hashed(ids: array[int] | bytes) -> int:
    return int.from_bytes(hashlib.blake2b(ids, digest_size=8).digest(), signed=True)
