"""A rank's work from top to bottom: build the model, check it, train it, save it and read it back.

A *guard* is a check, and what it reports is a `Finding`. `context.enforce` warns of a finding, or stops the run. The
*rehearsal* tries each operation once at a learning rate of 0, so that a run that would fail does so at once.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator

import torch

from finetune.common.display import say
from finetune.common.findings import Finding
from finetune.data.packs import pack_all
from finetune.guards.audit import (
    audit_model,
    audit_trainable,
    auditing_activations,
    check_complete,
    check_earlier_adapter,
    check_tokens,
    listed,
)
from finetune.guards.preflight import versions
from finetune.messages import events
from finetune.messages.job import WARM_UP
from finetune.model.build import build_network
from finetune.model.kernels.attention import without_cudnn
from finetune.model.network import Network
from finetune.model.tower import Shelf, Tower
from finetune.model.weights.format1 import as_trained
from finetune.model.weights.shards import Checkpoint, tensor_names
from finetune.plan.hardware import GIB
from finetune.plan.targets import active_adapter_values, adapter_shape
from finetune.plan.work import pack_flops
from finetune.train import rehearsal, samples
from finetune.train.assessment import Assessment
from finetune.train.context import Context
from finetune.train.engines.base import Engine
from finetune.train.engines.ddp import ReplicatedEngine
from finetune.train.finish import finish, saved_step
from finetune.train.loop import Loop
from finetune.train.rows import LabelledRows, RowSource, RowsWithReference
from finetune.train.sampled_rows import SampledRows
from finetune.train.save_state import load_checkpoint
from finetune.train.search import search_rate
from finetune.train.taught_rows import JudgedSamples, TaughtRows
from finetune.train.trackers import Status, Trackers


def run_rank(context: Context) -> None:
    signal = 0
    with without_cudnn():
        source = get_ready(context)
        if context.job.mode == "train":
            signal = _train(context, source)
        elif context.job.mode == "bench":
            _time_steps(context, source)
            samples.time_decoding(context, source.engine.network)
        else:
            context.report_peak_memory()
    progress = source.engine.progress
    context.mailbox.post(events.Done(signal, progress.step, progress.best_step))


def source_for(context: Context) -> RowSource:
    traits = context.config.traits
    if traits.has_teacher:
        return JudgedSamples(context) if traits.rows == "prompts" else TaughtRows(context)
    if traits.rows == "prompts":
        return SampledRows(context)
    if traits.reference_passes:
        return RowsWithReference(context)
    if context.job.labels:
        return LabelledRows(context)
    return RowSource(context)


def get_ready(context: Context) -> RowSource:
    """Load the model, check it against the plan, rehearse, and reset the optimizer for step 1."""
    context.enter("loading")
    check_group(context)
    source = source_for(context)
    engine = start_engine(context)

    context.enter("rehearsing")
    precision = context.plan.precision
    if context.guard_is_on("rehearsal"):
        rehearsal.prove(context, engine)  # first, so that all below runs on kernels that give the right answer
    with auditing_activations(engine.network, precision, context.enforce):
        engine.idle_step()  # allocates the optimizer's state
    context.enforce(audit_model(engine.network, precision, engine.local_masters()))
    source.attach(engine)
    if context.guard_is_on("rehearsal"):
        rehearsal.take_heaviest_passes(context, engine)
        source.rehearse()
        rehearsal.try_saving(context, engine)
        samples.rehearse(context, engine.network)
    engine.reset()
    return source


def _train(context: Context, source: RowSource) -> int:
    """Returns the number of the signal that stopped it, or 0."""
    engine = source.engine
    first_answers = samples.before_training(context, engine.network)
    source.start()
    assessment = Assessment(source)
    if context.config.train.lr == "search":
        context.use_rate(search_rate(source))
    has_resumed = load_checkpoint(engine, context.job.resume)
    if has_resumed and context.config.eval.keep_best:
        best = context.group.all_gather_object(context.job.best)[0]
        engine.progress.best_step, engine.progress.best_loss = best or (None, None)

    trackers = Trackers(context)
    context.enter("training")
    status: Status = "failed"
    try:
        signal = Loop(context, source, trackers.log).run()
        if signal:
            context.end_collectives()
            status = "stopped"
        else:
            assessed = assessment.finish(saved_step(context, engine))
            context.enter("saving")
            finish(context, engine, first_answers, assessed)
            status = "finished"
    finally:
        trackers.close(status)
    return signal


def _time_steps(context: Context, source: RowSource) -> None:
    """The run's own steps, guards included, with no evaluation and no checkpoint."""
    loop = Loop(context, source, lambda _: None)
    steps = range(1, loop.steps + 1)
    started = time.perf_counter()
    source.start()
    all_tokens = sum(example.tokens for step in steps for example in source.order.step(step))
    # Each token bears its share of what is done before step 1.
    start_seconds_per_token = (time.perf_counter() - started) / all_tokens

    context.enter("training")
    for step in steps:
        if step == WARM_UP + 1 and source.engine.network.tower:
            source.engine.network.tower.forget()
        started = time.perf_counter()
        tokens = loop.step(step)
        context.group.all_reduce_max(context.mailbox.stop_requested(), False)
        if context.group.device.type == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - started + start_seconds_per_token * tokens
        context.tell(events.Timed(seconds, tokens, _flops_of(context, source, step, tokens)))
    context.report_peak_memory()


def _flops_of(context: Context, source: RowSource, step: int, tokens: int) -> float:
    facts = context.plan.facts
    rows = [context.objective.row(example) for example in source.order.step(step)]
    packs = pack_all(rows, source.engine.network.execution.packing)
    adapter_values = active_adapter_values(context.config, facts)
    flops = sum(pack_flops(pack, facts, adapter_values) for pack in packs)
    # Samples may end early, and these rows are the longest that they can be.
    return flops * tokens / sum(len(sequence.ids) for row in rows for sequence in row.sequences)


# Check that the ranks agree and can talk, then build the model and its engine.

_ALL_REDUCE_SECONDS = 120
_ALL_REDUCE_VALUES = 1 << 20
_SPARE_DISK_GIB = 2


def check_group(context: Context) -> None:
    group, plan = context.group, context.plan
    if group.size != plan.world_size:
        raise RuntimeError(f"The launcher started {group.size} ranks, and the plan has {plan.world_size}.")
    if group.size > 1 and context.guard_is_on("all_reduce"):
        context.enforce(_check_all_reduce(context))
    must_match = context.job.identity | versions()
    must_match |= plan.execution.model_dump()
    must_match |= plan.precision.model_dump(exclude={"reason"})
    # The loop decides from these when all ranks evaluate, save or stop.
    must_match |= context.config.model_dump(include={"eval": True, "guards": {"skip"}, "train": {"save_every"}})
    first, *others = group.all_gather_object(must_match)
    for rank, other in enumerate(others, 1):
        if differing := [key for key in first | other if first.get(key) != other.get(key)]:
            evidence = "\n".join(
                f"{key}: {first.get(key)} on rank 0, {other.get(key)} on rank {rank}" for key in differing
            )
            fix = "Run the same command, data and installation everywhere; on unlike cards, set those keys yourself."
            context.enforce([Finding("agreement", "The nodes were not given the same job.", evidence, fix)])


def start_engine(context: Context) -> Engine:
    job, config, plan, group = context.job, context.config, context.plan, context.group
    tower = _load_tower(context)
    torch.manual_seed(config.train.seed)
    planned = adapter_shape(config, plan.facts)
    expert_tensors = [tensor.name for tensor in plan.facts.expert_tensors]
    # An adapter of the first release may cover other layers than the plan's.
    shape = as_trained(planned, expert_tensors, _earlier_keys(context), config.lora.r)
    engine: Engine
    if plan.sharding.deepspeed:
        from finetune.train.engines import zero

        with zero.loading(plan, config.train) as placing:
            network, missing, keys = build_network(
                config, plan, job.files, job.vocabulary, group.device, shape, placing
            )
        engine = zero.ZeroEngine(network, group, plan, config.train)
    else:
        network, missing, keys = build_network(config, plan, job.files, job.vocabulary, group.device, shape)
        engine = ReplicatedEngine(network, group, plan.precision, config.train)
    network.tower = tower
    engine.heartbeat = context.heartbeat
    context.enforce(check_complete(missing))
    if not job.resume:  # a checkpoint replaces the adapter's values
        context.enforce(check_earlier_adapter(keys))
    context.enforce(audit_model(network, plan.precision))
    if shape == planned:
        context.enforce(audit_trainable(network, config, plan))
    else:
        what = "An earlier release put this adapter on other layers than it planned, and it goes on with those."
        evidence = listed([*shape.linears, *shape.experts])
        context.enforce([Finding("trainable", what, evidence, "For the planned ones, start a new run.", fatal=False)])
    context.enforce(_check_vocabulary(context, network))
    with auditing_activations(network, plan.precision, context.enforce):
        if not network.calibrate(engine.forward):
            what = "This model treats its logits in a way that the chunked loss cannot, so it holds them all."
            evidence = "they are neither scaled nor capped alike"
            context.enforce(
                [Finding("fast_paths", what, evidence, "Lower train.pack_tokens if memory runs out.", False)]
            )
    return engine


def _load_tower(context: Context) -> Tower | None:
    job, plan = context.job, context.plan
    if not (job.prompting.vision and plan.workload.images):
        return None
    local_ranks = math.ceil(plan.world_size / plan.nodes)
    room, spared = plan.memory.features_gib * GIB, (plan.memory.disk_gib + _SPARE_DISK_GIB) * GIB
    shelf = Shelf(job.features_folder, math.ceil(room / local_ranks), int(spared)) if room else None
    return Tower(job.files.folder, job.prompting.vision, plan.precision.compute, context.group.device, shelf)


def _earlier_keys(context: Context) -> list[str]:
    """The tensor names of the checkpoint or adapter that this run continues. Only rank 0 may see a checkpoint."""
    job, group = context.job, context.group
    if job.resume and group.is_main:
        keys = [name for path in job.resume.glob("weights-*") for name in tensor_names(path)]
    else:
        keys = list(Checkpoint(job.files.adapter)) if job.files.adapter else []
    return group.all_gather_object(keys)[0]


def _check_vocabulary(context: Context, network: Network) -> Iterator[Finding]:
    vocabulary = context.job.vocabulary
    # A padding token's embedding is zero by design, and it often doubles as the last token of an example.
    exempt = {*vocabulary.trained_ids, getattr(network.base.config.get_text_config(), "pad_token_id", None)}
    if network.tower:  # no placeholder's embedding is read
        exempt.add(network.tower.vision.token_id)
    used = context.examples.uses(tuple(token for token in vocabulary.added if token not in exempt))
    return check_tokens(network, {token: vocabulary.added[token] for token in used}, context.config.method == "full")


def _check_all_reduce(context: Context) -> Iterator[Finding]:
    group, total = context.group, list[float]()

    def reduce() -> None:
        if group.device.type == "cuda":  # every new thread starts on the first card
            torch.cuda.set_device(group.device)
        values = group.all_reduce(torch.full((_ALL_REDUCE_VALUES,), group.rank + 1.0, device=group.device))
        total.extend((values.min().item(), values.max().item()))

    started, worker = time.monotonic(), threading.Thread(target=reduce, daemon=True)
    worker.start()
    worker.join(_ALL_REDUCE_SECONDS)
    expected, seconds = group.size * (group.size + 1) / 2, time.monotonic() - started
    say(f"all-reduce of {4 * _ALL_REDUCE_VALUES} bytes took {seconds:.3f} s")
    if total != [expected, expected]:
        evidence = f"the sum is {total}, not {expected}" if total else f"there was no result after {seconds:.0f} s"
        fix = "Set NCCL_P2P_DISABLE=1; between machines, check NCCL_SOCKET_IFNAME and the firewall."
        yield Finding("all_reduce", "The ranks cannot add a tensor together.", evidence, fix)
