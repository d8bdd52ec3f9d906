"""Data that says which split it is, by the name of its file, sheet or list, or in a column."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from finetune.data.rows.fields import Fields, spelling, spellings

SPLIT_COLUMNS = frozenset({
    *("split", "set", "subset", "dataset", "partition", "data_split", "dataset_split", "is_test"),
    *("meta.split", "metadata.split", "extra_info.split"),
})  # fmt: skip
HELD_OUT = ("test", "validation")
UNNAMED = ""
"""The split of data that does not say."""

_WORDS = spellings({
    "train": "train training",
    "test": "test testing holdout heldout",
    "validation": "validation valid val dev eval evaluation",
})  # fmt: skip
_FILLERS = ("set", "data", "dataset", "split", "of", "rows", "examples")
_WORD = re.compile(r"[^\W\d_]+")
_SLICE = re.compile(r"(.+)\[(-?\d+%?)?:(-?\d+%?)?\]")


@lru_cache(maxsize=1 << 12)
def split_in(name: str) -> tuple[str, tuple[str, ...]]:
    """The split that a name mentions, and its other words. `qa_testset_2` gives `test` and `qa`."""
    split, others = UNNAMED, []
    for word in _WORD.findall(spelling(name).replace("held_out", "heldout").replace("hold_out", "holdout")):
        if named := _WORDS.get(re.sub("(data)?(set)?$", "", word)):
            split = named
        elif word not in _FILLERS:
            others.append(word)
    return split, tuple(others)


def split_named(name: str | None) -> str:
    """The split, if the name says nothing else."""
    split, others = split_in(name or "")
    return UNNAMED if others else split


def split_of_row(row: dict[str, Any], column: str) -> str:
    fields = Fields(row)
    value = str(fields.peek(column)) if column in fields else ""
    if column == "is_test":
        return "test" if value.lower() in ("1", "true", "yes") else UNNAMED
    return split_named(value)


def splits_to_read(wanted: str, present: Collection[str]) -> set[str]:
    """Of the splits that a source has, those that `data.split` or `data.eval_split` stands for."""
    split = split_in(without_slice(wanted))[0]
    if split == UNNAMED:  # `all`, or a name that only the Hub knows
        return set(present)
    if split == "train":
        return {"train", UNNAMED} & set(present)
    # A file that is given as held-out data is that, whatever it calls itself.
    choices = (*HELD_OUT, UNNAMED, "train") if split == "test" else (split, UNNAMED)
    return {next(name for name in choices if name in present)} if set(choices) & set(present) else set()


def without_slice(split: str) -> str:
    found = _SLICE.fullmatch(split)
    return found[1] if found else split


def slice_of(split: str, rows: int) -> range:
    """The rows of `train[:90%]` or `train[100:200]`, as `datasets` counts them."""
    found = _SLICE.fullmatch(split)
    assert found

    def row_at(end: str | None) -> int | None:
        if end is None:
            return None
        return round(int(end[:-1]) * rows / 100) if end.endswith("%") else int(end)

    return range(rows)[row_at(found[2]) : row_at(found[3])]
