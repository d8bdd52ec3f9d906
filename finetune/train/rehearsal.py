"""Before step 1, do once everything that the run will do, under the real engine, and leave no trace."""

from __future__ import annotations

import itertools
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from finetune.data.examples import Example, Examples
from finetune.data.packs import Pack, make_pack, pack_all
from finetune.findings import Finding
from finetune.guards.proof import own_code, probe_examples, prove_fast_paths
from finetune.guards.weights import check_gradients, watching_gradients
from finetune.model.weights.shards import write_shards
from finetune.train.context import Context
from finetune.train.engines.base import Engine

_TENSORS_SAVED = 8
# About how much of each layer's output the adapter makes during the proof.
_ADAPTER_SHARE = 0.1


def prove(context: Context, engine: Engine) -> None:
    if context.guards("fast_paths"):
        examples = probe_examples(context.examples[0], context.plan.facts.context)
        compute, network = context.plan.precision.compute, engine.network
        with _adapter_astir(context, engine):
            context.enforce(prove_fast_paths(network, engine.observe, examples, compute, context.group.anywhere))
        context.tell("execution", execution=network.execution.model_dump())


@contextmanager
def _adapter_astir(context: Context, engine: Engine) -> Iterator[None]:
    """While LoRA's B is zero, as it starts, a kernel could ignore the adapter and A's gradient, and still agree."""
    if context.plan.method == "full":
        yield
        return
    original = {name: master.detach().to("cpu", copy=True) for name, master in engine.masters()}
    generator, lora = torch.Generator().manual_seed(0), context.config.lora
    spread = _ADAPTER_SHARE * (1 if lora.rslora else lora.r**0.5) / lora.alpha

    def stirred(name: str) -> Tensor:
        value = original[name]
        is_zero = ".lora_B." in name and not value.any()
        return spread * torch.randn(value.shape, generator=generator) if is_zero else value

    def load(values: Callable[[str], Tensor]) -> None:
        execution = engine.network.execution
        engine.network.configure(own_code(execution).replace(recompute=context.plan.facts.layers, fits_recomputing=()))
        engine.restore(lambda name: values(name).to(context.group.device), engine.progress, weights_only=True)
        engine.network.configure(execution)

    load(stirred)
    yield
    load(original.__getitem__)


def rehearse(context: Context, engine: Engine) -> None:
    """The optimizer's state is allocated by now, so the heaviest passes meet the run's real peak."""
    for pack in _heaviest_packs(context, engine):
        with watching_gradients(engine.network) as seen:
            outcome = engine.step_on([pack], len(pack.targets) * context.group.size, 0.0)
        context.enforce(check_gradients(engine.network, seen, *outcome))
    loss = engine.evaluate(iter([_longest(context.held_out if len(context.held_out) else context.examples, 1)]))
    if not math.isfinite(loss):
        context.enforce([Finding("rehearsal", "Evaluation fails.", f"its loss is {loss}", "Check the held-out data.")])
    context.enforce(_check_saving(context, engine))


def _longest(examples: Examples, count: int) -> list[Example]:
    return [examples[int(index)] for index in np.argsort(-examples.column("length"), kind="stable")[:count]]


def _heaviest_packs(context: Context, engine: Engine) -> Iterator[Pack]:
    """The longest, and then the longest of those that recompute least, which holds its memory in another way."""
    execution = engine.network.execution
    examples = _longest(context.examples, math.ceil(context.config.train.batch_size / context.group.size))
    heaviest = max(pack_all(examples, execution.packing), key=lambda pack: len(pack.ids))
    yield heaviest
    tokens = next((most for most in execution.fits_recomputing if most > 1), len(heaviest.ids))
    if tokens < len(heaviest.ids):
        ids = np.resize(heaviest.ids, tokens + 1)
        size = max(heaviest.lengths) + 1
        pieces = [ids[start : start + size] for start in range(0, tokens, size - 1)]
        yield make_pack([Example(piece, np.arange(len(piece)) > 0) for piece in pieces])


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
