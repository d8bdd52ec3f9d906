"""The models of one server: its runs and, if those are adapters, the base whose weights they share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from finetune.common.errors import UsageError
from finetune.inference.tuned import USUAL_LENGTH, Tuned
from finetune.model.build import release
from finetune.model.sampling.generation import Request
from finetune.model.sampling.linears import Copies
from finetune.model.sampling.sampler import Sampler
from finetune.model.sampling.scores import LabelTree

BASE = "base"
MOST_AT_ONCE = 32
# The base is there for comparison, so it gets this much of a run's room in the cache.
_BASE_SHARE = 0.25


class Served(NamedTuple):
    name: str
    tuned: Tuned
    sampler: Sampler
    is_base: bool
    labels: LabelTree | None
    """If there are any, a chat is answered with one of them."""


@contextmanager
def serving(runs: Mapping[str, Tuned], free: bool) -> Iterator[dict[str, Served]]:
    """By name. The base is prompted as the first run is. With `free`, a classifier writes any text."""
    first = next(iter(runs.values()))
    _refuse_other_bases(list(runs.values()))
    with ExitStack() as stack:
        if first.is_adapter:
            bare = first.load_bare()
            models = {name: (tuned, tuned.load_on(bare)) for name, tuned in runs.items()}
            if BASE not in runs:  # a run's folder may have that name
                models[BASE] = (first, first.load_on(bare, tuned=False))
        else:
            models = {name: (tuned, tuned.load()) for name, tuned in runs.items()}
        for _, model in models.values():
            stack.callback(release, model)

        room = first.room(MOST_AT_ONCE)
        shares = {name: _BASE_SHARE if name not in runs else 1 for name in models}
        shares = {name: share / sum(shares.values()) for name, share in shares.items()}
        samplers = {
            name: tuned.proven_sampler(model, room._replace(cache_bytes=int(room.cache_bytes * shares[name])))
            for name, (tuned, model) in models.items()
        }
        # A single adapter may be added into a copy of the weights. Several would each need their own.
        copies = Copies(samplers[next(iter(runs))].network.dtype, room.dense_bytes, folds=len(runs) == 1)
        for name, sampler in samplers.items():
            stack.enter_context(sampler.ready(copies, reserved_tokens=int(MOST_AT_ONCE * USUAL_LENGTH * shares[name])))
            # This takes the cache's memory, so that no client waits for that. With one token it would count as a
            # graph's warm-up, which must run on the thread that captures it.
            sampler.sample([Request([0, 0], 1)])
        yield {
            name: Served(
                name, tuned, samplers[name], name not in runs, tuned.labels if name in runs and not free else None
            )
            for name, (tuned, _) in models.items()
        }


def _refuse_other_bases(runs: Sequence[Tuned]) -> None:
    if len(runs) == 1:
        return
    first = runs[0]
    fix = "Serve it by itself, on another --port."
    for tuned in runs:
        if not tuned.is_adapter:
            raise UsageError(f"{tuned.folder.path} is a whole model, and only adapters can share a server.", fix)
        if tuned.base_files().folder != first.base_files().folder:
            raise UsageError(f"{tuned.folder.path} has another base than {first.folder.path}.", fix)
        own, firsts = (f"{each.precision.method} in {each.precision.compute}" for each in (tuned, first))
        if own != firsts:
            what = f"{tuned.folder.path} is {own} and {first.folder.path} is {firsts}, so their base weights differ."
            raise UsageError(what, fix)
