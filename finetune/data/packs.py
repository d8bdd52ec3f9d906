"""A step's rows, sharded over ranks and packed without padding.

A pack is the input of one forward pass: several sequences laid end to end, with what they share written once. It is a
small tree of segments, each of which attends to its ancestors and to itself:

    system prompt ─┬─ a row with one sequence
                   └─ what another row's sequences share ─┬─ the rest of its first
                                                          └─ the rest of its second

Rows on the same image have one more level between the system prompt and their own.

A row is never split between packs, so a loss may depend on all of its sequences.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from finetune.data.examples import Example, Integers, Row, SoftTargets
from finetune.data.tokens.vision import Media, positions_of

# A shorter prefix saves less than the copies of its keys and values cost.
MIN_PREFIX = 8
# Rows count as starting alike if they share this many tokens more than all rows do.
_GROUP_PREFIX = 32
# Rows leave the general packs for their own only if a longer prefix saves this many tokens.
_WORTH_OWN_PACK = 256
# Attention costs as much as the rest of a typical model at about this length.
_ATTENTION_PARITY = 16384


class Segment(NamedTuple):
    """The tokens of a pack from `start` up to `end`."""

    start: int
    end: int
    parent: Segment | None = None

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def path(self) -> tuple[Segment, ...]:
        """All that it attends to, in order: its ancestors from the root down, and then itself."""
        return (*self.parent.path, self) if self.parent else (self,)

    @property
    def context(self) -> int:
        """The number of its ancestors' tokens, which is also the position of its own first one."""
        return self.parent.context + self.parent.length if self.parent else 0


@dataclass(frozen=True, eq=False)
class Pack:
    rows: Sequence[Row]
    segments: tuple[Segment, ...]
    """In the order of their tokens. A parent comes before its children."""
    ids: Integers
    """[tokens]"""
    positions: Integers
    """[tokens]: each token's position in its own sequence. Where images have a grid, [3, tokens]."""
    predicting: Integers
    """[targets]: the indices into `ids` whose next token is supervised, in the order of the rows' sequences."""
    targets: Integers
    """[targets]: the ids of those next tokens."""
    media: tuple[Media, ...] = ()
    """Its images, at their places in `ids`. Each lies within one segment."""

    @property
    def soft_targets(self) -> SoftTargets | None:
        """[targets, k]. Either all of its sequences have them, or none does."""
        found = [sequence.soft_targets for row in self.rows for sequence in row.sequences if sequence.soft_targets]
        return SoftTargets(*map(np.concatenate, zip(*found, strict=True))) if found else None


@dataclass(frozen=True, eq=False)
class _OnOneImage:
    """Rows that are equal up to the end of their first image. They are placed as one, and share that start."""

    rows: tuple[Row, ...]

    @property
    def sequences(self) -> list[Example]:
        return [sequence for row in self.rows for sequence in row.sequences]


@dataclass(frozen=True)
class Packing:
    tokens: int
    """The size of a pack. A longer row gets a pack of its own."""
    together: bool = True
    """False gives each row its own pass, for a model whose attention cannot keep sequences apart."""
    share_prefix: bool = True


def shard(rows: Sequence[Row], ranks: int, packing: Packing) -> list[list[Pack]]:
    """Each rank's packs, with about equal work. Every rank computes the same answer, so none has to be told."""
    rows = _joined_by_image(rows, packing, most=math.ceil(len(rows) / ranks))
    prefix = _common_prefix(rows) if packing.share_prefix else 0
    shares: list[list[Row]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for row in sorted(rows, key=lambda row: _size(row, packing), reverse=True):
        lightest = loads.index(min(loads))
        longest = max(map(_input_length, row.sequences))
        shares[lightest].append(row)
        # A row's work is its unshared tokens, times a factor for attention.
        loads[lightest] += (_size(row, packing) - prefix) * (1 + longest / _ATTENTION_PARITY)
    return [_packed(share, packing) for share in shares]


def pack_all(rows: Sequence[Row], packing: Packing) -> list[Pack]:
    return _packed(_joined_by_image(rows, packing, most=len(rows)), packing)


def _joined_by_image(rows: Sequence[Row], packing: Packing, most: int) -> Sequence[Row]:
    """At most `most` rows are joined, and no more than fit into a pack."""
    if not (packing.together and packing.share_prefix):
        return rows
    groups: list[list[Row]] = []
    filling: dict[bytes, list[Row]] = {}
    for row in rows:
        first = row.sequences[0]
        if not first.media:
            groups.append([row])
            continue
        start = first.comparable_ids[: first.media[0].end].tobytes()
        group = filling.get(start, [])
        if 0 < len(group) < most and _size(_OnOneImage((*group, row)), packing) <= packing.tokens:
            group.append(row)
        else:
            filling[start] = [row]
            groups.append(filling[start])
    return [_OnOneImage(tuple(group)) if len(group) > 1 else group[0] for group in groups]


def _packed(rows: Sequence[Row], packing: Packing) -> list[Pack]:
    if not packing.together:
        return [padded_pack(row) for row in rows]
    if not packing.share_prefix:
        return [make_pack(members) for members in _first_fit(rows, packing, prefix=0)]
    packs = []
    for group in _prefix_groups(rows):
        for members in _first_fit(group, packing, _common_prefix(group)):
            packs.append(make_pack(members, _common_prefix(members), share_within_rows=True))
    return packs


def make_pack(rows: Sequence[Row], prefix: int = 0, share_within_rows: bool = False) -> Pack:
    """The first `prefix` tokens, which all sequences must have in common, are written once."""
    segments: list[Segment] = []
    ids: list[Integers] = []
    predicting: list[Integers] = []
    targets: list[Integers] = []
    positions: list[Integers] = []
    media: list[Media] = []
    has_grid = _has_grid(rows)

    def append(sequence: Example, until: int, parent: Segment | None) -> Segment | None:
        """The sequence's tokens after `parent`, up to position `until`, as a new segment; `parent` if there is none."""
        first = parent.context + parent.length if parent else 0
        if until <= first:
            return parent
        start = segments[-1].end if segments else 0
        segments.append(Segment(start, start + until - first, parent))
        is_target = sequence.supervised[first + 1 : until + 1]
        ids.append(sequence.ids[first:until])
        predicting.append(start + np.flatnonzero(is_target))
        targets.append(sequence.ids[first + 1 : until + 1][is_target])
        if has_grid:
            positions.append(positions_of(until, sequence.media)[:, first:])
        else:
            positions.append(np.arange(first, until))
        for image in sequence.media:
            if first <= image.start < until:
                assert image.end <= until, "an image's tokens are equal in all sequences, or in none"
                media.append(image._replace(start=start + image.start - first))
        return segments[-1]

    root = append(rows[0].sequences[0], prefix, None)
    single_rows: list[Row] = []
    for joined in rows:
        branch, members = root, [joined]
        if isinstance(joined, _OnOneImage):
            branch, members = append(joined.sequences[0], _common_prefix([joined]), root), list(joined.rows)
        for row in members:
            # Just the branch, unless this row's sequences share more than that.
            stem = append(row.sequences[0], _common_prefix([row]) if share_within_rows else 0, branch)
            for sequence in row.sequences:
                append(sequence, _input_length(sequence), stem)
        single_rows += members
    return Pack(
        rows=single_rows,
        segments=tuple(segments),
        ids=np.concatenate(ids),
        positions=np.concatenate(positions, axis=-1),
        predicting=np.concatenate(predicting),
        targets=np.concatenate(targets),
        media=tuple(media),
    )


def padded_pack(row: Row) -> Pack:
    """One row whose segments have equal length, so that a model's own attention can take them as a batch.

    The padding comes after each sequence, where a causal model does not look.
    """
    width = max(map(_input_length, row.sequences))
    ids = np.zeros((len(row.sequences), width + 1), np.int64)
    supervised = np.zeros(ids.shape, np.bool_)
    for index, sequence in enumerate(row.sequences):
        length = _input_length(sequence) + 1
        ids[index, :length] = sequence.ids[:length]
        supervised[index, :length] = sequence.supervised[:length]
    is_target = supervised[:, 1:]
    positions = np.concatenate([positions_of(width, sequence.media) for sequence in row.sequences], axis=1)
    media = [
        image._replace(start=index * width + image.start)
        for index, sequence in enumerate(row.sequences)
        for image in sequence.media
    ]
    return Pack(
        rows=[row],
        segments=tuple(Segment(index * width, (index + 1) * width) for index in range(len(ids))),
        ids=ids[:, :-1].flatten(),
        positions=positions if _has_grid([row]) else positions[0],
        predicting=np.flatnonzero(is_target),
        targets=ids[:, 1:][is_target],
        media=tuple(media),
    )


def idle_pack() -> Pack:
    """A pass that teaches nothing, for a rank that must keep in step with busier ones."""
    nothing = np.zeros(0, np.int64)
    return Pack([], (Segment(0, 2),), np.zeros(2, np.int64), np.arange(2), nothing, nothing)


def _first_fit(rows: Sequence[Row], packing: Packing, prefix: int) -> list[list[Row]]:
    """From the longest down, each row goes into the first pack that has room for it."""
    packs: list[list[Row]] = []
    room: list[int] = []
    for row in sorted(rows, key=lambda row: _size(row, packing), reverse=True):
        size = _size(row, packing) - prefix
        place = next((index for index, free in enumerate(room) if free >= size), len(packs))
        if place == len(packs):
            packs.append([])
            room.append(packing.tokens - prefix)
        packs[place].append(row)
        room[place] -= size
    return packs


def _has_grid(rows: Sequence[Row]) -> bool:
    return any(image.columns for row in rows for sequence in row.sequences for image in sequence.media)


def _size(row: Row, packing: Packing) -> int:
    """The tokens of a pack that holds this row alone."""
    shared = _common_prefix([row]) if packing.share_prefix else 0
    return shared + sum(_input_length(sequence) - shared for sequence in row.sequences)


def _input_length(sequence: Example) -> int:
    """Tokens from the last supervised one on predict nothing, so they are never run."""
    return len(sequence.ids) - 1 - int(sequence.supervised[::-1].argmax())


def _shareable(sequence: Example) -> Integers:
    """A token that predicts a supervised one stays with its sequence, so a shared segment carries no loss."""
    first_supervised = int(sequence.supervised.argmax())
    return sequence.comparable_ids[: max(first_supervised - 1, 0)]


def _common_prefix(rows: Sequence[Row]) -> int:
    """The length of the start that all of their sequences share, or 0 if it is too short to be worth sharing."""
    sequences = [sequence for row in rows for sequence in row.sequences]
    if len(sequences) < 2:
        return 0
    heads = [_shareable(sequence) for sequence in sequences]
    shortest = min(map(len, heads))
    stacked = np.stack([head[:shortest] for head in heads])  # [sequences, shortest]
    differing = np.flatnonzero((stacked != stacked[0]).any(axis=0))
    length = int(differing[0]) if len(differing) else shortest
    return length if length >= MIN_PREFIX else 0


def _prefix_groups(rows: Sequence[Row]) -> list[list[Row]]:
    """Group the rows by a long shared prefix, such as one of several system prompts. Rows with none come first."""
    common = _common_prefix(rows)
    # Sorting makes neighbours of the rows that start alike.
    ordered = sorted(rows, key=lambda row: _shareable(row.sequences[0]).tobytes())
    runs = [ordered[:1]]
    for previous, row in itertools.pairwise(ordered):
        if _common_prefix([previous, row]) >= common + _GROUP_PREFIX:
            runs[-1].append(row)
        else:
            runs.append([row])
    groups: list[list[Row]] = [[]]
    for run in runs:
        saved_tokens = (len(run) - 1) * (_common_prefix(run) - common)
        if saved_tokens >= _WORTH_OWN_PACK:
            groups.append(run)
        else:
            groups[0] += run
    return [group for group in groups if group]
