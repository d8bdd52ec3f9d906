"""A step's examples, dealt to ranks and packed without padding."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from finetune.data.examples import Example, Integers

# A shorter prefix saves less than the copies of its keys and values cost.
MIN_PREFIX = 8
# Examples leave the general packs for their own only if a longer prefix saves this many tokens.
_WORTH_OWN_PACK = 256
# Attention costs as much as the rest of a typical model at about this length.
_ATTENTION_PARITY = 16384


@dataclass(frozen=True, eq=False)
class Pack:
    """One forward pass: a shared prefix, if any, then the rest of each example."""

    ids: Integers
    positions: Integers
    prefix: int
    lengths: tuple[int, ...]
    """Of each example, without the prefix."""
    predicting: Integers
    """Places whose next token is supervised."""
    targets: Integers


@dataclass(frozen=True)
class Packing:
    tokens: int
    together: bool = True
    """False gives each example its own pass."""
    share_prefix: bool = True


def deal(examples: Sequence[Example], ranks: int, packing: Packing) -> list[list[Pack]]:
    """Each rank's passes. Every rank computes the same answer, so none has to be told."""
    prefix = _common_prefix(examples) if packing.share_prefix else 0
    shares: list[list[Example]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for example in sorted(examples, key=_inputs, reverse=True):
        lightest, length = loads.index(min(loads)), _inputs(example)
        shares[lightest].append(example)
        loads[lightest] += (length - prefix) * (1 + length / _ATTENTION_PARITY)
    return [pack_all(share, packing) for share in shares]


def pack_all(examples: Sequence[Example], packing: Packing) -> list[Pack]:
    if not packing.together:
        return [make_pack([example]) for example in examples]
    packs = []
    for family in _families(examples) if packing.share_prefix else [list(examples)]:
        prefix = _common_prefix(family) if packing.share_prefix else 0
        bins: list[list[Example]] = []
        room: list[int] = []
        for example in sorted(family, key=_inputs, reverse=True):
            size = _inputs(example) - prefix
            place = next((index for index, free in enumerate(room) if free >= size), len(bins))
            if place == len(bins):
                bins.append([])
                room.append(packing.tokens - prefix)
            bins[place].append(example)
            room[place] -= size
        packs += [make_pack(members, _common_prefix(members) if packing.share_prefix else 0) for members in bins]
    return packs


def make_pack(examples: Sequence[Example], prefix: int = 0) -> Pack:
    ends = [_inputs(example) for example in examples]
    spans = list(zip(examples, ends, strict=True))
    next_supervised = np.concatenate([example.supervised[prefix + 1 : end + 1] for example, end in spans])
    next_ids = np.concatenate([example.ids[prefix + 1 : end + 1] for example, end in spans])
    return Pack(
        ids=np.concatenate([examples[0].ids[:prefix], *(example.ids[prefix:end] for example, end in spans)]),
        positions=np.concatenate([np.arange(prefix), *(np.arange(prefix, end) for end in ends)]),
        prefix=prefix,
        lengths=tuple(end - prefix for end in ends),
        predicting=np.flatnonzero(next_supervised) + prefix,
        targets=next_ids[next_supervised],
    )


def idle_pack() -> Pack:
    """A pass that teaches nothing, for a rank that must keep in step with busier ones."""
    nothing = np.zeros(0, np.int64)
    return Pack(np.zeros(2, np.int64), np.arange(2), 0, (2,), nothing, nothing)


def _inputs(example: Example) -> int:
    """Tokens from the last supervised one on predict nothing, so they are never run."""
    return len(example.ids) - 1 - int(example.supervised[::-1].argmax())


def _shareable(example: Example) -> Integers:
    """A token that predicts a supervised one stays with its example, so the prefix carries no loss."""
    return example.ids[: max(int(example.supervised.argmax()) - 1, 0)]


def _common_prefix(examples: Sequence[Example]) -> int:
    if len(examples) < 2:
        return 0
    heads = [_shareable(example) for example in examples]
    length = min(map(len, heads))
    differs = np.flatnonzero((np.stack([head[:length] for head in heads]) != heads[0][:length]).any(axis=0))
    length = int(differs[0]) if len(differs) else length
    return length if length >= MIN_PREFIX else 0


def _families(examples: Sequence[Example]) -> list[list[Example]]:
    """Groups with a long prefix of their own, such as one of several system prompts, and then everyone else."""
    common = _common_prefix(examples)
    ordered = sorted(examples, key=lambda example: _shareable(example).tobytes())
    runs = [ordered[:1]]
    for previous, example in itertools.pairwise(ordered):
        if _common_prefix([previous, example]) >= common + 4 * MIN_PREFIX:
            runs[-1].append(example)
        else:
            runs.append([example])
    families: list[list[Example]] = [[]]
    for run in runs:
        if (len(run) - 1) * (_common_prefix(run) - common) >= _WORTH_OWN_PACK:
            families.append(run)
        else:
            families[0] += run
    return [family for family in families if family]
