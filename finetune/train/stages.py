"""A rank's work from top to bottom: build, audit, rehearse, step, save, verify."""

from __future__ import annotations

import time

import torch

from finetune.data.packs import pack_all
from finetune.guards.audit import audit_model, auditing_activations
from finetune.model.kernels.attention import without_cudnn
from finetune.plan.flops import pack_flops
from finetune.plan.targets import active_adapter_values
from finetune.run import events
from finetune.train import rehearsal, samples
from finetune.train.context import Context
from finetune.train.finish import finish
from finetune.train.loop import Loop
from finetune.train.rollouts import SampledRows
from finetune.train.rows import RowSource, RowsWithReference
from finetune.train.save_state import load_checkpoint
from finetune.train.setup import check_group, start_engine
from finetune.train.trackers import Status, Trackers


def run_rank(context: Context) -> None:
    signal = 0
    with without_cudnn():
        source = get_ready(context)
        if context.job.mode == "train":
            signal = _train(context, source)
        elif context.job.mode == "bench":
            _time_steps(context, source)
        else:
            context.report_peak_memory()
    progress = source.engine.progress
    context.mailbox.post(events.Done(signal, progress.step, progress.best_step))


def source_for(context: Context) -> RowSource:
    traits = context.config.traits
    if traits.rows == "prompts":
        return SampledRows(context)
    if traits.reference_passes:
        return RowsWithReference(context)
    return RowSource(context)


def get_ready(context: Context) -> RowSource:
    """A source of rows whose engine is loaded, checked against the plan, rehearsed, and as it was before any step."""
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
            context.enter("saving")
            finish(context, engine, first_answers)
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
