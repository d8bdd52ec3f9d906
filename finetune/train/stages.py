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
from finetune.train.engines.base import Engine
from finetune.train.finish import finish
from finetune.train.loop import Loop
from finetune.train.reference import take_reference
from finetune.train.rollouts import Rollouts, load_rewards
from finetune.train.save_state import load_checkpoint
from finetune.train.setup import check_group, start_engine
from finetune.train.trackers import Status, Trackers


def run_rank(context: Context) -> None:
    with without_cudnn():
        _run(context)


def _run(context: Context) -> None:
    engine, rollouts = get_ready(context)
    signal = 0
    if context.job.mode == "train":
        signal = _train(context, engine, rollouts)
    elif context.job.mode == "bench":
        _time_steps(context, engine, rollouts)
    else:
        context.report_peak_memory()
    context.mailbox.post(events.Done(signal, engine.progress.step, engine.progress.best_step))


def get_ready(context: Context) -> tuple[Engine, Rollouts | None]:
    """Loaded, checked against the plan, rehearsed, and as it was before any step."""
    context.enter("loading")
    check_group(context)
    rewards = load_rewards(context) if context.config.reward.functions else None  # first, since it fails fastest
    engine = start_engine(context)
    network, precision = engine.network, context.plan.precision
    context.enter("rehearsing")
    if context.guard_is_on("rehearsal"):
        rehearsal.prove(context, engine)  # first, so that all below runs on kernels that give the right answer
    with auditing_activations(network, precision, context.enforce):
        engine.idle_step()  # allocates the optimizer's state
    context.enforce(audit_model(network, precision, engine.own_masters()))
    rollouts = Rollouts(context, engine, rewards) if rewards else None
    if context.guard_is_on("rehearsal"):
        if rollouts:
            rollouts.rehearse()
        rehearsal.rehearse(context, engine)  # the heaviest pass, an evaluation and a save
        samples.rehearse(context, network)
    engine.reset()
    return engine, rollouts


def _train(context: Context, engine: Engine, rollouts: Rollouts | None) -> int:
    """Returns the number of the signal that stopped it, or 0."""
    first_answers = samples.before_training(context, engine.network)
    take_reference(context, engine)
    if load_checkpoint(engine, context.job.resume) and context.config.eval.keep_best:
        best = context.group.all_gather_object(context.job.best)[0]
        engine.progress.best_step, engine.progress.best_loss = best or (None, None)
    trackers = Trackers(context)
    context.enter("training")
    status: Status = "failed"
    try:
        signal = Loop(context, engine, trackers.log, rollouts).run()
        if signal:
            context.end_collectives()
        else:
            context.enter("saving")
            finish(context, engine, first_answers)
        status = "stopped" if signal else "finished"
    finally:
        trackers.close(status)
    return signal


def _time_steps(context: Context, engine: Engine, rollouts: Rollouts | None) -> None:
    """The run's own steps, guards included, with no evaluation and no checkpoint."""
    loop, plan = Loop(context, engine, lambda _: None, rollouts), context.plan
    adapters = active_adapter_values(context.config, plan.facts)
    started = time.perf_counter()
    take_reference(context, engine)
    tokens = [sum(example.tokens for example in loop.order.step(step)) for step in range(1, loop.steps + 1)]
    reference_seconds = (time.perf_counter() - started) / sum(tokens)  # for each token, which bears its share
    context.enter("training")
    for step in range(1, loop.steps + 1):
        started = time.perf_counter()
        seen = loop.step(step)
        context.group.all_reduce_max(context.mailbox.stop_requested(), False)
        if context.group.device.type == "cuda":
            torch.cuda.synchronize()
        seconds, examples = time.perf_counter() - started, loop.order.step(step)
        packs = pack_all([context.objective.row(example) for example in examples], engine.network.execution.packing)
        flops = sum(pack_flops(pack, plan.facts, adapters) for pack in packs)
        # Samples may end early, and the rows above are the longest that they can be.
        flops *= seen / sum(len(each.ids) for pack in packs for row in pack.rows for each in row.sequences)
        context.tell(events.Timed(seconds + reference_seconds * seen, seen, flops))
    context.report_peak_memory()
