"""Whether a job's answers are a closed set of labels, and which those are.

A mistake one way only lets the model write freely. The other way it could never give a new number or name, so where
the data does not say that its answers are labels, the evidence must be strong.
"""

from __future__ import annotations

import re
from collections import Counter

import numpy as np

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
_LABEL_COLUMNS = frozenset((*LABELS, "rating", "stars"))
_NUMBER = re.compile(r"\W*\d[\d\W]*")


class Label(Frozen):
    name: str
    """As the data spells it."""
    ids: tuple[int, ...]
    """The tokens that the model is trained to write for it, up to and with the stop token."""
    rows: int = 0
    """How many training examples have it."""


def find_labels(everything: Examples, trained: Examples) -> tuple[Label, ...]:
    """The labels of the trained examples, commonest first. There are none unless the answers are a closed set."""
    answer_tokens = everything.column("supervised")
    has_one_answer = answer_tokens == everything.column("length") - everything.column("lead")
    if not (has_one_answer & (answer_tokens <= _MOST_TOKENS) & (everything.column("reference") > 0)).all():
        return ()

    # A row that is only repeated is no evidence that its answer will come again.
    _, distinct = np.unique(everything.column("content"), return_index=True)
    _, sizes = np.unique(_answer_keys(everything)[distinct], return_counts=True)
    rows = len(distinct)
    if rows < _FEWEST_ROWS or not 2 <= len(sizes) <= min(rows / 2, _MOST_LABELS):
        return ()

    labels = _labels_of(trained)
    if len(labels) < 2 or any(len(label.name) > _MOST_CHARACTERS for label in labels):
        return ()
    questions = [_reference(example) for example in everything.sample(_ROWS_READ).with_references()]
    if all(map(_is_from_label_column, questions)):
        return labels
    are_few = len(sizes) ** 2 <= rows and (sizes == 1).sum() <= _MOST_SEEN_ONCE * rows
    names = [label.name for label in labels]
    return labels if are_few and not _are_numbers(names) and not _are_copied(names, questions) else ()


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


def _are_copied(names: list[str], questions: list[Question]) -> bool:
    """Whether the answer is a name that the prompt holds. A prompt that lists the labels holds the others too."""
    holds_own = 0
    holds_others = 0.0
    for question in questions:
        words = f" {_words(question.text)} "
        held = {name for name in names if f" {_words(name)} " in words}
        own = (question.answer or "").strip()
        holds_own += own in held
        holds_others += len(held - {own}) / (len(names) - 1)
    return holds_own > len(questions) / 2 and holds_others < holds_own / 2


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))
