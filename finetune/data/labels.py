"""Whether a job's answers are a closed set of labels, and which those are.

A mistake one way only lets the model write freely. The other way it could never give a new number or name, so where
the data does not say that its answers are labels, the evidence must be strong.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from finetune.common.errors import listing
from finetune.common.findings import Finding
from finetune.config.values import Frozen
from finetune.data.examples import Example, Examples, Integers
from finetune.data.read.records import canonical
from finetune.data.rows.columns import LABELS
from finetune.data.rows.prompts import Question

_FEWEST_ROWS = 20
_MOST_LABELS = 1000
_MOST_TOKENS = 64
_MOST_CHARACTERS = 100
# The share of rows whose answer occurs once estimates how often a new row needs a new answer (Good and Turing).
_MOST_SEEN_ONCE = 0.02
_ROWS_READ = 200
_LABELS_SHOWN = 5
_LABEL_COLUMNS = frozenset((*LABELS, "rating", "stars"))
_NUMBER = re.compile(r"\W*\d[\d\W]*")


class Label(Frozen):
    name: str
    """As the data spells it."""
    ids: tuple[int, ...]
    """The tokens that the model is trained to write for it, up to and with the stop token."""
    rows: int = 0
    """How many training examples have it."""


class FoundLabels(NamedTuple):
    labels: tuple[Label, ...] = ()
    """Commonest first. There are none unless the answers are a closed set."""
    note: str = ""


def find_labels(everything: Examples, trained: Examples, earlier: Sequence[Label] = ()) -> FoundLabels:
    """`earlier` are the labels of a classifier that this job goes on from."""
    if not everything.column("reference").all():
        return FoundLabels()
    questions = [_reference(example) for example in everything.sample(_ROWS_READ).with_references()]
    is_declared = all(map(_is_from_label_column, questions))
    labels: tuple[Label, ...] = ()
    why_not = _why_no_short_answers(everything)
    if not why_not:
        labels = _labels_of(trained)
        if with_earlier := _with_earlier(labels, earlier):
            labels = with_earlier
        else:
            why_not = _why_not_closed(everything, [label.name for label in labels], questions, is_declared)
    if not why_not:
        names = listing([label.name for label in labels], _LABELS_SHOWN)
        return FoundLabels(
            labels, f"There are {len(labels):,} labels, and each prediction will be one of them: {names}."
        )
    if is_declared or earlier:
        return FoundLabels(note=f"The answers are not taken for labels, since {why_not}. The model will write freely.")
    return FoundLabels()


def check_labels(labels: Sequence[Label], held_out: Examples) -> Iterator[Finding]:
    if not labels:
        return
    names = {label.name for label in labels}
    unknown = []
    if held_out.column("reference").all():
        answers = (right_answer(example) for example in held_out.sample(_MOST_LABELS).with_references())
        unknown = [answer for answer in answers if answer not in names]

    spellings = defaultdict(list)
    for name in sorted({*names, *unknown}):
        spellings["".join(name.casefold().split())].append(name)
    if clashes := [" and ".join(map(repr, group)) for group in spellings.values() if len(group) > 1]:
        what = "Some labels differ only in their letter case or their spaces, and would be learned as different ones."
        yield Finding("labels", what, listing(clashes), "Spell each label in one way, also in the held-out data.")
    elif len(unknown) > min(len(held_out), _MOST_LABELS) / 10:
        what = "Over a tenth of the held-out rows have a label that is not trained, so the model cannot get them right."
        yield Finding("labels", what, listing(sorted(set(unknown))), "Add training rows for those labels.", fatal=False)


def _why_no_short_answers(everything: Examples) -> str | None:
    tokens = everything.column("supervised")
    has_several = tokens != everything.column("length") - everything.column("lead")
    for is_unfit, reason in ((has_several, "has several answers"), (tokens > _MOST_TOKENS, "has a long one")):
        if is_unfit.any():
            return f"{Path(everything[int(is_unfit.argmax())].origin).name} {reason}"
    if len(np.unique(_answer_keys(everything))) > _MOST_LABELS:
        return f"there are over {_MOST_LABELS:,} of them"
    return None


def _why_not_closed(everything: Examples, names: list[str], questions: list[Question], is_declared: bool) -> str | None:
    """`is_declared` says that their column is named as one of labels."""
    # A row that is only repeated is no evidence that its answer will come again.
    _, distinct = np.unique(everything.column("content"), return_index=True)
    _, sizes = np.unique(_answer_keys(everything)[distinct], return_counts=True)
    rows = len(distinct)
    if rows < _FEWEST_ROWS:
        return f"there are fewer than {_FEWEST_ROWS} different rows"
    if len(names) < 2:
        return "they are all the same"
    if len(longest := max(names, key=len)) > _MOST_CHARACTERS:
        return f"one is as long as a remark: {longest[:40]!r}…"
    if _are_lists(names):
        return "they are lists of several labels"

    are_few = len(sizes) ** 2 <= rows and (sizes == 1).sum() <= _MOST_SEEN_ONCE * rows
    could_be_free = _are_numbers(names) or _are_copied(names, questions)
    if is_declared and not could_be_free:
        is_closed = len(sizes) <= rows / 2
    else:
        is_closed = are_few and (is_declared or not could_be_free)
    return None if is_closed else f"{rows:,} rows have {len(sizes):,} different ones"


def _with_earlier(labels: tuple[Label, ...], earlier: Sequence[Label]) -> tuple[Label, ...]:
    """Both sets, if most rows go on with the earlier task. They may be few, and have only some of its labels."""
    known = {(label.name, label.ids) for label in earlier}  # under another template the tokens differ
    going_on = sum(label.rows for label in labels if (label.name, label.ids) in known)
    if 2 * going_on <= sum(label.rows for label in labels):
        return ()
    names = {label.name for label in labels}
    return *labels, *(label.replace(rows=0) for label in earlier if label.name not in names)


def right_answer(example: Example) -> str:
    """For an example that has its reference."""
    return (_reference(example).answer or "").strip()


def _answer_keys(examples: Examples) -> Integers:
    """A hash of each example's answer tokens."""
    keys = []
    for store in examples.stores:
        starts = store.starts[:-1] + store.columns["lead"]
        lengths = store.columns["supervised"]
        key = np.zeros(len(store), np.int64)
        for offset in range(lengths.max(initial=0)):
            rows = lengths > offset
            key[rows] = key[rows] * 1_000_003 + store.ids[starts[rows] + offset] + 1
        keys.append(key)
    return np.concatenate(keys)[examples.rows]


def _labels_of(trained: Examples) -> tuple[Label, ...]:
    _, first, sizes = np.unique(_answer_keys(trained), return_index=True, return_counts=True)
    commonest_first = np.lexsort((first, -sizes))
    examples = trained.select(trained.rows[first[commonest_first]]).with_references()
    ids: dict[str, list[int]] = {}
    rows: Counter[str] = Counter()
    for example, size in zip(examples, sizes[commonest_first].tolist(), strict=True):
        name = right_answer(example)
        ids.setdefault(name, example.last_answer()[1])  # of several ways to write one name, the commonest
        rows[name] += size
    return tuple(Label(name=name, ids=tuple(ids[name]), rows=size) for name, size in rows.most_common())


def _reference(example: Example) -> Question:
    assert example.reference
    return example.reference


def _is_from_label_column(question: Question) -> bool:
    values = (value for name, value in question.columns.items() if canonical(name) in _LABEL_COLUMNS)
    return any(str(value).strip().lower() == (question.answer or "").strip().lower() for value in values)


def _are_numbers(names: list[str]) -> bool:
    """Two numbers, such as 0 and 1, are labels all the same."""
    return len(names) > 2 and 2 * sum(bool(_NUMBER.fullmatch(name)) for name in names) > len(names)


def _are_lists(names: list[str]) -> bool:
    """Whether many are made of parts that are answers by themselves, or that come in another order too."""
    parts = [frozenset(map(str.strip, re.split("[,;|]", name))) for name in names]
    singles = {name for each in parts if len(each) == 1 for name in each}
    lists = sum(len(each) > 1 and (each <= singles or parts.count(each) > 1) for each in parts)
    return 4 * lists >= len(names)


def _are_copied(names: list[str], questions: list[Question]) -> bool:
    """Whether the answer is a name that the prompt holds. A prompt that lists the labels holds the others too."""
    spellings = {name: f" {_words(name)} " for name in names}
    holds_own = 0
    holds_others = 0.0
    for question in questions:
        words = f" {_words(question.text)} "
        held = {name for name, spelt in spellings.items() if spelt in words}
        own = (question.answer or "").strip()
        holds_own += own in held
        holds_others += len(held - {own}) / (len(names) - 1)
    return holds_own > len(questions) / 2 and holds_others < holds_own / 2


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))
