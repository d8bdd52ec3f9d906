"""Before step 1, do once everything that the run will do, under the real engine, and leave no trace."""

from __future__ import annotations

import itertools
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from finetune.common.findings import Finding
from finetune.data.examples import Example
from finetune.data.packs import Pack, make_pack, pack_all
from finetune.guards.audit import check_gradients, watching_gradients
from finetune.guards.proof import own_code, probe_examples, prove_fast_paths
from finetune.messages import events
from finetune.model.log_probs import LossFunction, negative_log_likelihood, weighted_likelihood
from finetune.model.save import write_side_files
from finetune.model.weights.shards import write_shards
from finetune.run.model_card import describe_model
from finetune.train.context import Context
from finetune.train.engines.base import Engine
from finetune.train.rows import cache_ref_logprobs, longest_of

_TENSORS_SAVED = 8
# About how much of each layer's output the adapter makes during the proof.
_ADAPTER_SHARE = 0.1


def prove(context: Context, engine: Engine) -> None:
    if context.guard_is_on("fast_paths"):
        source = context.examples[0]
        soft_targets = context.objective.row(source).sequences[0].soft_targets
        examples = probe_examples(replace(source, soft_targets=soft_targets), engine.network)
        compute, network = context.plan.precision.compute, engine.network
        is_plain = context.config.traits.rows == "examples"
        observe = partial(engine.observe, loss_fn=negative_log_likelihood if is_plain else weighted_likelihood)
        with _nonzero_adapter(context, engine):
            context.enforce(prove_fast_paths(network, observe, examples, compute, context.group.any))
        context.tell(events.Proven(network.execution))


@contextmanager
def _nonzero_adapter(context: Context, engine: Engine) -> Iterator[None]:
    """While LoRA's B is zero, as it starts, a kernel could ignore the adapter and A's gradient, and still agree."""
    if context.plan.method == "full":
        yield
        return
    original = {name: master.detach().to("cpu", copy=True) for name, master in engine.masters()}
    generator, lora = torch.Generator().manual_seed(0), context.config.lora
    spread = _ADAPTER_SHARE * (1 if lora.rslora else lora.r**0.5) / lora.alpha

    def perturbed(name: str) -> Tensor:
        value = original[name]
        is_zero = ".lora_B." in name and not value.any()
        return spread * torch.randn(value.shape, generator=generator) if is_zero else value

    def load(values: Callable[[str], Tensor]) -> None:
        execution = engine.network.execution
        engine.network.configure(own_code(execution).replace(recompute=context.plan.facts.layers, fits_recomputing=()))
        engine.restore(lambda name: values(name).to(context.group.device), engine.progress, weights_only=True)
        engine.network.configure(execution)

    load(perturbed)
    yield
    load(original.__getitem__)


def take_heaviest_passes(context: Context, engine: Engine) -> None:
    """The optimizer's state is allocated by now, so the heaviest passes meet the run's real peak."""
    if tower := engine.network.tower:
        for examples in filter(len, (context.examples, context.held_out)):
            tower.features(examples[int(examples.column("largest_image").argmax())].media)
    for pack, loss_fn, denominator in _heaviest_passes(context, engine):
        with watching_gradients(engine.network) as seen:
            result = engine.step([pack], loss_fn, denominator * context.group.size, lr=0.0)
        context.enforce(check_gradients(engine.network, seen, result.loss, result.grad_norm))


def try_saving(context: Context, engine: Engine) -> None:
    context.enforce(_check_saving(context, engine))


def _heaviest_passes(context: Context, engine: Engine) -> Iterator[tuple[Pack, LossFunction, float]]:
    """Packs that every rank runs, each with its loss function and denominator."""
    execution, objective = engine.network.execution, context.objective
    share = math.ceil(context.config.batch_size / context.group.size)
    rows = [objective.row(example) for example in longest_of(context.examples, share)]
    heaviest = max(pack_all(rows, execution.packing), key=lambda pack: len(pack.ids))
    examples = [row.sequences[0] for row in heaviest.rows]
    if objective.needs_ref_logprobs(examples):
        cache_ref_logprobs(engine, objective, examples)
    yield heaviest, objective.loss, objective.denominator(heaviest.rows)

    # The longest pass of those that recompute least holds its memory in another way. This one is made up.
    tokens = next((most for most in execution.fits_recomputing if most > 1), len(heaviest.ids))
    if tokens < len(heaviest.ids):
        ids = np.resize(heaviest.ids, tokens + 1)
        length = max(segment.length for segment in heaviest.segments) if execution.packing.together else tokens
        pieces = [ids[start : start + length + 1] for start in range(0, tokens, length)]
        pack = make_pack([Example(piece, np.arange(len(piece)) > 0) for piece in pieces])
        yield pack, negative_log_likelihood, len(pack.targets)


def _check_saving(context: Context, engine: Engine) -> Iterator[Finding]:
    whole = context.config.method != "full"
    masters = itertools.islice(engine.masters(), None if whole else _TENSORS_SAVED)
    tensors = {name: tensor.detach().cpu() for name, tensor in masters}
    if context.group.is_main:
        with tempfile.TemporaryDirectory(".partial", ".", context.folder.path) as folder:
            files = write_shards(iter(tensors.items()), Path(folder), "weights")
            loaded = {name: tensor for file in files for name, tensor in load_file(file).items()}
            if wrong := [name for name, t in tensors.items() if not (t.numel() and torch.equal(t, loaded[name]))]:
                yield Finding("rehearsal", "Saved weights do not read back.", wrong[0], "Set output to another disk.")
            _write_all_but_the_weights(context, engine, Path(folder))


def _write_all_but_the_weights(context: Context, engine: Engine, folder: Path) -> None:
    job, trusted = context.job, context.config.model.trust_remote_code
    model, compute = engine.network.model, context.plan.precision.compute
    stop_ids = write_side_files(folder, model, job.files, job.vocabulary, job.chat_prompting, compute, trusted)
    describe_model(folder, job, stop_ids, step=0)
