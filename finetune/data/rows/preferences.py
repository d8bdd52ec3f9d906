"""Rows that say which answers are good: a chosen answer beside a rejected one, or one answer with a label."""

from __future__ import annotations

import copy
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from finetune.common.errors import DataError, listing, suggest
from finetune.config.schema import Source
from finetune.config.traits import RowKind
from finetune.data.read.images import folder_of
from finetune.data.read.records import Malformed, canonical
from finetune.data.rows.blocks import are_blocks
from finetune.data.rows.columns import (
    CHOSEN,
    REFERENCES,
    REJECTED,
    Columns,
    has_prompt,
    has_response,
    named_paths,
    recognise,
    unanswered_turns,
)
from finetune.data.rows.conversations import Conversation, Message, role_of
from finetune.data.rows.fields import Fields, spelt_out
from finetune.data.rows.images import ImageSearch, image_columns
from finetune.data.rows.shapes import Empty, Excluded, as_turns, read_row

_LABELS = ("label", "kto_tag", "is_good", "desirable", "thumbs_up")
_VERDICTS = ("is_correct", "correct")
_WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss", "train")
MARKS = frozenset((*_VERDICTS, *_WEIGHTS))
"""The columns by which a row says that it is not to be learned."""
_GOOD = ("true", "1", "1.0", "+1", "yes", "y", "good", "desirable", "👍")
_BAD = ("false", "0", "0.0", "-1", "-1.0", "no", "n", "bad", "undesirable", "👎")
_TRUTH = dict.fromkeys(_GOOD, True) | dict.fromkeys(_BAD, False)
_LAST_SPEAKER = re.compile(r"(?s).*(?:^|\n)(?:#+ )?[A-Z]\w{0,15}:(?=\s)")
_LIST_OF_TEXTS = re.compile(r"""(?s)\[["'].*["']\]""")
_HUMAN = r"(?:#+ )?(?:Human|User):"
# From the human's name to the assistant's.
_LATER_HUMAN = re.compile(rf"(?s)(\n+{_HUMAN}.*?(?:\n(?:#+ )?(?:Assistant|AI|Bot|GPT|Claude):|\Z))")


class NoPreferences(DataError):
    """The columns that would say which answers are good are not there."""


class Continuation(NamedTuple):
    """Plain text, of which only the end is scored."""

    prompt: str
    answer: str

    def parts(self) -> list[tuple[str, bool]]:
        """The answer's pieces, and whether each is the assistant's own text."""
        pieces = _LATER_HUMAN.split(self.answer)
        return [(piece, not place % 2) for place, piece in enumerate(pieces) if piece]


class Preference(NamedTuple):
    answers: tuple[Conversation | Continuation, ...]
    """The chosen and the rejected one, or one with a `label`. The turns that are not scored have a weight of 0."""
    label: bool | None = None


def recognise_for(
    kind: RowKind,
    rows: Sequence[dict[str, Any]],
    source: Source,
    path: Path,
    search: ImageSearch,
    table: str | None = None,
) -> Columns:
    file = f"{path} ({table})" if table else str(path)
    images: tuple[str, ...] = ()
    if not source.text and search != "none":
        named = set(map(canonical, named_paths(source.replace(images=None))))
        candidates = [{name: value for name, value in row.items() if canonical(name) not in named} for row in rows]
        images = image_columns(candidates, source.images, folder_of(path), file, search)
    taken = set(map(canonical, images))
    rows = [{name: value for name, value in row.items() if canonical(name) not in taken} for row in rows]
    columns = _recognise_for(kind, rows, source, file, bool(images))
    columns = replace(columns, images=images, folder=folder_of(path), ignores_images=search == "none")
    if source.system_column:
        columns = replace(columns, system=_column(rows, "system_column", source.system_column, ()))
    if kind == "prompts" and not (source.response or columns.rejected):
        present = (name for name in REFERENCES if any(name in Fields(row) for row in rows))
        columns = replace(columns, reference=next((name for name in present if name not in columns.named), None))
    return columns


def _recognise_for(
    kind: RowKind, rows: Sequence[dict[str, Any]], source: Source, file: str, has_images: bool
) -> Columns:
    chosen, rejected = (
        _column(rows, "chosen", source.chosen, CHOSEN),
        _column(rows, "rejected", source.rejected, REJECTED),
    )
    if rejected and kind in ("pairs", "prompts"):  # ms-swift's chosen answer is the last of `messages`
        chosen = chosen or _answered_turns(rows, source)
    if kind == "prompts":
        return _for_prompts(chosen, rejected, rows, source, file, has_images)
    label = _column(rows, "label", source.label, (*_LABELS, *_VERDICTS))
    names = f"its columns are {listing([repr(name[:60]) for name in rows[0]])}"
    if kind == "pairs":
        if not (chosen and rejected):
            other = " For answers with a label, set objective=kto." if label else ""
            fix = f"Name their columns: data.chosen=COLUMN data.rejected=COLUMN.{other}"
            raise NoPreferences(f"{file} has no chosen and rejected answers.", fix, names)
        return replace(_around(chosen, rows, source, file), rejected=rejected)
    if kind == "labelled" and not label:
        other = "For pairs, set objective=dpo." if chosen and rejected else "Name its column: data.label=COLUMN."
        raise NoPreferences(f"{file} has no label that says which answers are good.", other, names)
    if label and (kind == "labelled" or source.label) and _are_classes(rows, label):
        fix = "Keep only two values, for good and for bad, such as true and false."
        raise DataError(f"{file} has more than two numbers among its labels.", fix)
    if kind == "examples" and chosen and rejected and not source.names_columns:
        try:
            return recognise(rows, source, file)  # the objective guard refuses it
        except DataError:
            raise DataError(
                f"{file} holds pairs of a chosen and a rejected answer.", for_pairs(rows, source, file) or ""
            ) from None
    columns = recognise(rows, source, file, has_images=has_images)
    has_no_answers = columns.text or canonical(label or "") in columns.named
    if has_no_answers and (kind == "labelled" or source.label):
        raise DataError(f"{file} has no answers to go with its labels.", "Set data.prompt and data.response.", names)
    return replace(columns, label=label if kind == "labelled" or source.label else None)


def _for_prompts(
    chosen: str | None,
    rejected: str | None,
    rows: Sequence[dict[str, Any]],
    source: Source,
    file: str,
    has_images: bool,
) -> Columns:
    """A pair's prompt is the one that training takes, and its right answer is the chosen one."""
    if not (chosen and rejected) or source.text or source.response or has_response(rows):
        return recognise(rows, source, file, needs_answers=False, has_images=has_images)
    columns = _around(chosen, rows, source, file)
    if columns.prompts or columns.template:
        return columns
    if as_turns(rows[0].get(chosen)):
        return Columns(messages=chosen)
    return columns if has_images else replace(columns, rejected=rejected)


def for_pairs(rows: Sequence[dict[str, Any]], source: Source, file: str) -> str | None:
    """If these are pairs: the keys that learn from both answers, and those that learn the chosen one alone."""
    if not ((chosen := _column(rows, "chosen", None, CHOSEN)) and _column(rows, "rejected", None, REJECTED)):
        return None
    prompts = _around(chosen, rows, Source(), file).prompts
    if _is_whole(Fields(rows[0]), chosen):
        keys = f"data.messages={shlex.quote(chosen)}"
    elif prompts:
        keys = f"data.prompt={shlex.quote('+'.join(prompts))} data.response={shlex.quote(chosen)}"
    else:
        keys = f"data.text={shlex.quote(chosen)}"
    cleared = "".join(
        f" data.{key}=null"
        for key in ("text", "messages", "prompt", "response")
        if getattr(source, key) and f".{key}=" not in keys
    )
    return f"To learn from both answers, set objective=dpo. To learn only the chosen ones, add {keys}{cleared}."


def for_labels(column: str) -> str:
    keys = f"data.label={shlex.quote(column)}"
    return f"To learn from both kinds, set objective=kto. To learn only the good ones, add {keys}."


def unused_label(rows: Sequence[dict[str, Any]], columns: Columns) -> str | None:
    """A column that looks like KTO's label, beside answers that would all be learned."""
    name = _column(rows, "label", None, _LABELS)
    if not name or columns.text or canonical(name) in columns.named:
        return None
    values = [str(row[name]).strip() for row in rows if row.get(name) not in (None, "")]
    typos = [value for value in values if truth(value) is None]
    return None if len(typos) > len(values) / 10 or _are_classes(rows, name) else name


def _are_classes(rows: Sequence[dict[str, Any]], name: str) -> bool:
    """More than two numbers, as -1, 0 and 1, are classes or grades."""
    values = (str(row.get(name)).strip() for row in rows)
    return len({float(value) for value in values if re.fullmatch(r"[-+]?\d+(\.\d+)?", value)}) > 2


def truth(value: Any) -> bool | None:
    return _TRUTH.get(str(value).strip().lower())


def marked_as_bad(fields: Fields, columns: Columns, kind: RowKind) -> str | None:
    """The column that says so. A number under `correct` is the place of the right choice."""
    for name in sorted(fields.among(MARKS) - columns.named):
        if name in _VERDICTS and kind != "examples":  # preferences learn from bad answers too
            continue
        verdict = truth(fields.peek(name))
        if verdict is None or (name == "correct" and not str(fields.peek(name)).isalpha()):
            continue
        fields.text(name, name)
        if not verdict:
            return name
    return None


def read_labelled(fields: Fields, columns: Columns, system: str | None, kind: RowKind) -> Conversation | Preference:
    conversation = read_row(fields, columns, system)
    assert isinstance(conversation, Conversation) and columns.label
    if not (text := fields.text(columns.label, "the label")).strip():
        raise Empty("no label")
    if (label := truth(text)) is None:
        raise Malformed(
            f"the label is neither good nor bad ({text[:30]!r})", "Write true or false, 1 or 0, or yes or no."
        )
    if kind == "examples":
        if not label:
            raise Excluded("labelled as a bad answer")
        return conversation
    last = max(place for place, message in enumerate(conversation.messages) if message["role"] == "assistant")
    return Preference((_scored_from(last, conversation),), label)


def each_pair(row: dict[str, Any], columns: Columns) -> list[dict[str, Any]]:
    """One row for each of its rejected answers."""
    name = columns.rejected or ""
    rejected, chosen = row.get(name), row.get(columns.response or "")
    if isinstance(rejected, str) and _LIST_OF_TEXTS.fullmatch(rejected) and not str(chosen).startswith("["):
        with suppress(Malformed):
            rejected = spelt_out(rejected)
    if not (isinstance(rejected, list) and rejected and all(isinstance(answer, str) for answer in rejected)):
        return [row]
    if isinstance(chosen, list) and _is_bare(chosen):  # both answers are lists, to be learned as JSON
        return [row]
    return [copy.deepcopy(row) | {name: answer} for answer in rejected]


def read_pair(fields: Fields, columns: Columns, system: str | None) -> Preference:
    names = columns.response or "", columns.rejected or ""
    if not columns.has_prompt and not as_turns(fields.peek(names[0])):
        return _from_transcripts(*(fields.text(name, "a transcript") for name in names))
    if len({isinstance(fields.peek(name), list) for name in names if _is_bare(fields.peek(name))}) > 1:
        raise Malformed("one answer is a list, and the other is not", "Give each pair a row of its own.")
    twin, sides, are_whole = fields.twin(), list[Conversation](), _is_whole(fields, names[1])
    for own, name in zip((fields, twin), names, strict=True):
        if _is_whole(own, name) or not (columns.has_prompt or sides):
            whole = replace(columns, messages=name, prompts=(), template=None, response=None)
            side = read_row(own, whole, system)
        else:
            is_own_prompt = columns.prompts or columns.template or (columns.images and not _is_whole(own, names[0]))
            around = columns if is_own_prompt else replace(columns, prompts=(names[0],))
            side = read_row(own, replace(around, response=name), system)
        assert isinstance(side, Conversation)
        sides.append(side)
    chosen, rejected = (side.messages for side in sides)
    if not are_whole and len(rejected) > len(chosen) and rejected[: len(chosen)] == chosen:
        del rejected[len(chosen) - 1]  # the prompt's column ends in the chosen answer
    shared = next(
        (place for place, turns in enumerate(zip(chosen, rejected, strict=False)) if turns[0] != turns[1]), None
    )
    if shared is None:
        raise Empty("the two answers are equal" if len(chosen) == len(rejected) else "empty answer")
    if not shared or any(side[shared]["role"] != "assistant" for side in (chosen, rejected)):
        raise Malformed("the two conversations differ before any answer does", "Give both the same prompt.")
    if chosen[shared - 1]["role"] == "assistant" and shared == len(chosen) - 1 and not are_whole:
        raise Malformed("the prompt ends in an assistant turn", "Remove it, or put its text before both answers.")
    return Preference(tuple(_scored_from(shared, side) for side in sides))


def _from_transcripts(chosen: str, rejected: str) -> Preference:
    """The answers begin after the last speaker's name that both share, and else at the first word that differs."""
    if chosen.strip() == rejected.strip():
        raise Empty("the two answers are equal")
    common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    lead = _LAST_SPEAKER.match(common) or re.match(r"(?s).*\S(?=\s)", common) or re.match(r"(?s).*[^\0-\x7f]", common)
    if not lead:
        raise Malformed("the two texts share no beginning", "Add a column with their prompt, or set data.prompt.")
    if re.fullmatch(_HUMAN, lead[0].rpartition("\n")[2]):
        raise Empty("the two transcripts differ before any answer does")
    answers = [Continuation(lead[0], text[lead.end() :]) for text in (chosen, rejected)]
    if not all(any(is_scored and part.strip() for part, is_scored in each.parts()) for each in answers):
        raise Empty("empty answer")
    return Preference(tuple(answers))


def _scored_from(start: int, conversation: Conversation) -> Conversation:
    def as_context(message: Message) -> Message:
        return message | {"weight": 0} if message["role"] == "assistant" else message

    return conversation._replace(
        messages=[*map(as_context, conversation.messages[:start]), *conversation.messages[start:]]
    )


def _is_whole(fields: Fields, name: str) -> bool:
    """Whether a column of answers holds the prompt too."""
    turns = as_turns(fields.peek(name)) if name in fields else None
    return bool(turns) and role_of((turns or [None])[0]) in ("system", "user")


def _is_bare(answer: Any) -> bool:
    return (
        answer not in (None, "", []) and not as_turns(answer) and not (isinstance(answer, list) and are_blocks(answer))
    )


def _answered_turns(rows: Sequence[dict[str, Any]], source: Source) -> str | None:
    name = source.messages or _column(rows, "messages", None, ("messages", "conversations"))
    turns = as_turns(Fields(rows[0]).peek(name)) if name and name in Fields(rows[0]) else None
    return name if turns and role_of(turns[-1]) == "assistant" else None


def _around(chosen: str, rows: Sequence[dict[str, Any]], source: Source, file: str) -> Columns:
    """The columns of the prompt that the answers follow. There may be none."""
    prompt = source.prompt or source.messages
    if prompt == chosen:
        return Columns(response=chosen)
    if not (prompt or source.prompt_template):
        if _is_whole(Fields(rows[0]), chosen):
            return Columns(response=chosen)
        prompt = unanswered_turns(rows)
        if not (prompt or has_prompt(rows)):
            return Columns(response=chosen)
    return recognise(rows, source.replace(prompt=prompt, messages=None, response=chosen), file)


def _column(rows: Sequence[dict[str, Any]], key: str, given: str | None, usual: Sequence[str]) -> str | None:
    found = {canonical(name): name for row in rows for name in row}
    if given and not any(given in Fields(row) for row in rows):
        what = f"The data has no column {given!r}, which data.{key} names."
        raise NoPreferences(what, suggest(given, found.values()))
    return given or next((found[name] for name in usual if name in found), None)
