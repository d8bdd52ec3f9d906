"""The tokenized examples of a job: which are trained on, which are held out, and which make up step k."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from finetune.common.errors import ConfigError
from finetune.config.values import Frozen
from finetune.data.rows.prompts import Question
from finetune.data.tokens.cache import TokenStore
from finetune.data.tokens.vision import Media

Integers = NDArray[np.integer[Any]]
IGNORED = -100
_MOST_REPEATED = 1000
# More questions on one image would fill whole steps, which should see several.
_MOST_ON_ONE_IMAGE = 8


class SoftTargets(NamedTuple):
    """For each supervised token, a distribution over some tokens and one bucket for all the rest.

    Both are [supervised tokens, k], from the likeliest down. An unused place repeats the first id, with probability 0.
    """

    ids: Integers
    probs: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Example:
    """One sequence of tokens, and for a pair the rejected one beside it. By itself it is also a `Row`."""

    ids: Integers
    supervised: NDArray[np.bool_]
    """For each token, whether the model learns to predict it. The first never is."""
    origin: str = ""
    """The file and line that it came from."""
    rejected: Example | None = None
    label: bool | None = None
    """Whether its answer is a good one, if the data says so."""
    question: Question | None = None
    """Set if the answer is yet to be sampled. One supervised token then holds its place."""
    reference: Question | None = None
    """Its last answer and that answer's row, as the file has them. Only scoring asks for it."""
    media: tuple[Media, ...] = ()
    soft_targets: SoftTargets | None = None
    """If set, these are learned in place of the supervised tokens themselves."""

    @property
    def sequences(self) -> tuple[Example, ...]:
        return (self, self.rejected) if self.rejected else (self,)

    @property
    def tokens(self) -> int:
        """Of all its sequences, whatever they share."""
        return sum(len(sequence.ids) for sequence in self.sequences)

    @cached_property
    def key(self) -> int:
        """A hash of this one sequence's content."""
        content = self.ids.astype("<i4").tobytes() + self.supervised.tobytes()
        content += "".join(media.digest for media in self.media).encode()
        return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)

    @cached_property
    def comparable_ids(self) -> Integers:
        """`ids`, with a number of its own for the placeholders of each image, so that equal ones mean equal inputs."""
        return comparable(self.ids, self.media)

    @property
    def supervised_tokens(self) -> int:
        return int(self.supervised.sum())

    @property
    def labels(self) -> Integers:
        return np.where(self.supervised, self.ids, IGNORED)

    def last_answer(self) -> tuple[list[int], list[int]]:
        """The ids before the last supervised span, and the span."""
        end = int(np.flatnonzero(self.supervised)[-1]) + 1
        start = int(np.flatnonzero(~self.supervised[:end])[-1]) + 1
        return self.ids[:start].tolist(), self.ids[start:end].tolist()


def comparable(ids: Integers, media: Sequence[Media]) -> Integers:
    if not media:
        return ids
    ids = ids.astype(np.int64)
    for image in media:
        number = int.from_bytes(hashlib.blake2b(image.digest.encode(), digest_size=7).digest())
        ids[image.start : image.end] = -1 - number
    return ids


def swap_images(examples: Sequence[Example]) -> list[tuple[Example, Example]]:
    """Each example that has images, beside a copy with those of another. Of a pair it has only the chosen side."""
    shown = [example for example in examples if example.media]
    shown = [shown[place] for place in shuffled(len(shown), 1)]  # the data may be sorted by its answers
    pairs = []
    for place, example in enumerate(shown):
        others = (shown[(place + step) % len(shown)] for step in range(1, len(shown)))
        if other := next((each for each in others if each.media[0].digest != example.media[0].digest), None):
            pairs.append((example, _with_images_of(other, example)))
    return pairs


def _with_images_of(other: Example, example: Example) -> Example:
    ids: list[Integers] = []
    supervised = []
    media = []
    done = 0
    for own, new in zip(example.media, itertools.cycle(other.media)):
        ids += [example.ids[done : own.start], other.ids[new.start : new.end]]
        supervised += [example.supervised[done : own.start], np.zeros(new.length, np.bool_)]
        media.append(new._replace(start=sum(map(len, ids)) - new.length))
        done = own.end
    ids.append(example.ids[done:])
    supervised.append(example.supervised[done:])
    return replace(
        example, ids=np.concatenate(ids), supervised=np.concatenate(supervised), media=tuple(media), rejected=None
    )


class Row(Protocol):
    """Sequences that are scored together, such as a chosen and a rejected answer. An objective may add fields."""

    @property
    def sequences(self) -> Sequence[Example]: ...


@dataclass(frozen=True, eq=False)
class Samples:
    """A prompt with several sampled answers, as a row."""

    sequences: tuple[Example, ...]

    @classmethod
    def of(cls, prompt: Example, answers: Sequence[Sequence[int]]) -> Samples:
        given = prompt.ids[:-1]  # without the token that holds the answer's place
        sequences = []
        for answer in answers:
            ids = np.concatenate([given, answer])
            is_sampled = np.arange(len(ids)) >= len(given)
            sequences.append(Example(ids, is_sampled, prompt.origin, media=prompt.media))
        return cls(tuple(sequences))

    @classmethod
    def longest(cls, prompt: Example, count: int, max_tokens: int) -> Samples:
        """Made up, to plan and to rehearse with."""
        return cls.of(prompt, [np.resize(np.roll(prompt.ids, place), max_tokens).tolist() for place in range(count)])

    @property
    def tokens(self) -> int:
        return sum(len(sequence.ids) for sequence in self.sequences)


class Part(Frozen):
    cache: Path
    files: tuple[str, ...]
    weight: float | None = None


class Corpus(Frozen):
    """All that a rank needs to find the examples."""

    train: tuple[Part, ...]
    held_out: Part | None
    eval_fraction: float
    seed: int
    taken_out: tuple[int, ...] = ()
    """The rows of `train` that `held_out` holds, where a stored run has fixed them."""
    trained_before: tuple[int, ...] = ()
    """Rows that `eval_fraction` would hold out, but that an earlier run has trained the model on."""

    def never_holding_out(self, prompts: Sequence[int] | Integers) -> Corpus:
        """Rows with these prompts would flatter the model that the job starts from, so they are trained on."""
        if not (self.eval_fraction and len(prompts)):
            return self
        held_out = self.split()[1]
        return self.replace(trained_before=tuple(held_out.rows[np.isin(held_out.column("prompt"), prompts)].tolist()))

    def everything(self) -> Examples:
        """Every kept example of the training sources, once, in file order."""
        return Examples(self.train)

    def split(self) -> tuple[Examples, Examples]:
        everything = self.everything()
        rows = everything.rows
        held = np.isin(rows, self.taken_out)
        if self.eval_fraction:
            held = _held_out(everything, self.eval_fraction, self.seed) & ~np.isin(rows, self.trained_before)
        evaluation = Examples((self.held_out,)) if self.held_out else everything.select(rows[held])
        return everything.select(_mixed(everything, rows[~held], self.seed)), evaluation


class Examples:
    """A selection of rows from several token stores, numbered as if they were one."""

    def __init__(self, parts: tuple[Part, ...], stores: list[TokenStore] | None = None) -> None:
        self.parts = parts
        self.stores = stores or [TokenStore(part.cache) for part in parts]
        self.bounds = np.cumsum([0, *map(len, self.stores)])
        self.rows: Integers = np.arange(self.bounds[-1])

    def select(self, rows: Integers) -> Examples:
        selection = Examples(self.parts, self.stores)
        selection.rows = rows
        return selection

    def sample(self, count: int | None) -> Examples:
        """At most `count`, drawn at random, since a file may be sorted. They stay in their order."""
        return self.select(self.rows[np.sort(shuffled(len(self), 0)[:count])])

    def column(self, name: str) -> Integers:
        return np.concatenate([store.columns[name] for store in self.stores])[self.rows]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Example]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, position: int) -> Example:
        part, row = self._place(position)
        store = self.stores[part]
        span = slice(store.starts[row], store.starts[row + 1])
        origin = f"{self.parts[part].files[store.columns['file'][row]]}:{store.columns['line'][row]}"
        ids, mask, label = np.array(store.ids[span]), np.array(store.mask[span]), store.columns["label"][row]
        media = store.media(row)
        if cut := store.columns["chosen"][row]:
            rejected = Example(ids[cut:], mask[cut:], origin, media=media[1])
            return Example(ids[:cut], mask[:cut], origin, rejected, media=media[0])
        if question := store.question(row):
            earlier_rows = sum(each.rows_read for each in self.stores[:part])
            return Example(
                ids, mask, origin, question=question._replace(row=earlier_rows + question.row), media=media[0]
            )
        return Example(ids, mask, origin, label=None if label < 0 else bool(label), media=media[0])

    def with_references(self) -> Iterator[Example]:
        for position, example in enumerate(self):
            part, row = self._place(position)
            yield replace(example, reference=self.stores[part].question(row, "reference"))

    def _place(self, position: int) -> tuple[int, int]:
        """The store that holds an example, and its row there."""
        part = int(np.searchsorted(self.bounds, self.rows[position], "right")) - 1
        return part, int(self.rows[position] - self.bounds[part])

    def batches(self, size: int) -> Iterator[list[Example]]:
        for start in range(0, len(self), size):
            yield [self[index] for index in range(start, min(start + size, len(self)))]

    def sequence_lengths(self) -> Integers:
        """Of each example's longest sequence."""
        lengths: Integers = np.maximum(self.column("chosen"), self.column("length") - self.column("chosen"))
        return lengths

    def pass_lengths(self) -> Integers:
        """The tokens that each example takes in a pass, with a pair's prompt counted once."""
        return self.column("length") - np.where(self.column("chosen"), self.column("lead"), 0)

    def uses(self, candidates: tuple[int, ...]) -> list[int]:
        """Those of the token ids that occur in the sources."""
        found: set[int] = set()
        for store in self.stores:
            for start in range(0, len(store.ids), 1 << 24):
                piece = store.ids[start : start + (1 << 24)]
                found.update(np.unique(piece[np.isin(piece, candidates)]).tolist())
        return sorted(found)


class Order:
    """Step k's examples depend on the seed, the epoch and the position, and on nothing else."""

    def __init__(self, examples: Examples, batch_size: int, seed: int) -> None:
        self._examples, self._batch_size, self._seed = examples, batch_size, seed
        self._steps_per_epoch = math.ceil(len(examples) / batch_size)
        self._epoch = -1

    def step(self, step: int) -> list[Example]:
        """The examples of a step, counted from 1."""
        return [self._examples[position] for position in self.positions(step)]

    def positions(self, step: int) -> list[int]:
        epoch, position = divmod(step - 1, self._steps_per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._shuffled = shuffled(len(self._examples), self._seed, epoch)
            if (images := self._examples.column("image")).any():
                self._shuffled = _together_by_image(self._shuffled, images, (self._seed, epoch, 1))
        start = position * self._batch_size
        return [int(index) for index in self._shuffled[start : start + self._batch_size]]


def _together_by_image(order: Integers, images: Integers, seed: tuple[int, ...]) -> Integers:
    """Rows on one image follow each other, so that a step computes that image once for all of them."""
    groups: list[list[int]] = []
    filling: dict[int, list[int]] = {}
    for position, image in zip(order.tolist(), images[order].tolist(), strict=True):
        if not image or image not in filling or len(filling[image]) == _MOST_ON_ONE_IMAGE:
            filling[image] = []
            groups.append(filling[image])
        filling[image].append(position)
    return np.concatenate([groups[place] for place in shuffled(len(groups), *seed)])


def shuffled(count: int, *seed: int) -> Integers:
    """From raw bits, whose stream NumPy promises never to change, so that old checkpoints resume in order."""
    return np.argsort(np.random.PCG64(seed).random_raw(count), kind="stable")


def _held_out(examples: Examples, fraction: float, seed: int) -> NDArray[np.bool_]:
    """A conversation stays on one side, with all that open as it does. Something is always left to train on."""
    wanted = min(max(1, round(fraction * len(examples))), len(examples) - 1)
    keys = examples.column("opening")
    for later in ("second", "prompt"):
        # A beginning that more share than are to be held out is a greeting, and tells nothing.
        _, place, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        keys = np.where(sizes[place] > wanted, examples.column(later), keys)
    held = _whole_groups(keys, wanted, seed)
    if 2 * held.sum() < wanted and not examples.column("question").any():
        # A few prompts have all the answers, as "Write a poem" has. Then it is the answers that are unseen.
        held = _whole_groups(examples.column("content"), wanted, seed)
    return held


def _whole_groups(keys: Integers, wanted: int, seed: int) -> NDArray[np.bool_]:
    """Groups of equal keys, in a seeded order, that add up as nearly as they can to `wanted`."""
    _, first, group, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    order = np.argsort(first)[shuffled(len(sizes), seed, 2**31)]
    taken, lacking = [], wanted
    for index in order:
        if not lacking:
            break
        if sizes[index] <= lacking:
            taken.append(index)
            lacking -= sizes[index]
    if len(left := order[~np.isin(order, taken)]) > 1:
        smallest = left[np.argmin(sizes[left])]
        if sizes[smallest] < 2 * lacking or (not taken and sizes[smallest] <= 4 * wanted):
            taken.append(smallest)
    return np.isin(group, taken)


def _mixed(everything: Examples, rows: Integers, seed: int) -> Integers:
    """Each source gets its weight's share of an epoch. Smaller ones repeat, so that none loses an example."""
    if all(part.weight is None for part in everything.parts):
        return rows
    groups = np.split(rows, np.searchsorted(rows, everything.bounds[1:-1]))
    weighted = [
        (group, part.weight or len(group)) for group, part in zip(groups, everything.parts, strict=True) if len(group)
    ]
    scale = max(len(group) / weight for group, weight in weighted)
    if scale * sum(weight for _, weight in weighted) > max(_MOST_REPEATED * len(rows), 10**6):
        what = f"The weights in data.mix would make an epoch over {_MOST_REPEATED} times as long as the data."
        raise ConfigError(
            what, "Bring the weights closer together.", "every example of each source is used at least once"
        )
    repeated = [np.resize(group[shuffled(len(group), seed)], round(scale * weight)) for group, weight in weighted]
    return np.sort(np.concatenate(repeated))
