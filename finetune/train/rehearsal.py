"""Before step 1, do once everything that the run will do, under the real engine, and leave no trace."""

from __future__ import annotations

import itertools
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from finetune.data.examples import Example, Examples
from finetune.data.packs import Pack, pack_all
from finetune.findings import Finding
from finetune.guards.proof import probe_examples, prove_fast_paths
from finetune.guards.weights import check_gradients, watching_gradients
from finetune.model.shards import write_shards
from finetune.train.context import Context
from finetune.train.engine import Engine

_TENSORS_SAVED = 8


def prove(context: Context, engine: Engine) -> None:
    if context.guards("fast_paths"):
        examples = probe_examples(context.examples[0], context.plan.facts.context)
        compute, network = context.plan.precision.compute, engine.network
        context.enforce(prove_fast_paths(network, engine.forward, examples, compute, context.group.anywhere))
        context.tell("execution", execution=network.execution.model_dump())


def rehearse(context: Context, engine: Engine) -> None:
    """The optimizer's state is allocated by now, so the heaviest pass meets the run's real peak."""
    pack = _heaviest_pack(context, engine)
    with watching_gradients(engine.network) as seen:
        outcome = engine.step_on([pack], len(pack.targets) * context.group.size, 0.0)
    context.enforce(check_gradients(engine.network, seen, *outcome))
    loss = engine.evaluate(iter([_longest(context.held_out if len(context.held_out) else context.examples, 1)]))
    if not math.isfinite(loss):
        context.enforce([Finding("rehearsal", "Evaluation fails.", f"its loss is {loss}", "Check the held-out data.")])
    context.enforce(_check_saving(context, engine))


def _longest(examples: Examples, count: int) -> list[Example]:
    return [examples[int(index)] for index in np.argsort(-examples.column("length"), kind="stable")[:count]]


def _heaviest_pack(context: Context, engine: Engine) -> Pack:
    share = math.ceil(context.config.train.batch_size / context.group.size)
    packs = pack_all(_longest(context.examples, share), engine.network.execution.packing)
    return max(packs, key=lambda pack: len(pack.ids))


def _check_saving(context: Context, engine: Engine) -> Iterator[Finding]:
    whole = context.config.method != "full"
    masters = itertools.islice(engine.masters(), None if whole else _TENSORS_SAVED)
    tensors = {name: tensor.detach().cpu() for name, tensor in masters}
    if context.group.leads:
        with tempfile.TemporaryDirectory(".partial", ".", context.folder.path) as folder:
            files = write_shards(iter(tensors.items()), Path(folder), "weights")
            loaded = {name: tensor for file in files for name, tensor in load_file(file).items()}
            if wrong := [name for name, t in tensors.items() if not (t.numel() and torch.equal(t, loaded[name]))]:
                yield Finding("rehearsal", "Saved weights do not read back.", wrong[0], "Set output to another disk.")
