"""Check that the ranks agree and can talk, then build the model and its engine."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator

import torch

from finetune.display import say
from finetune.findings import Finding
from finetune.guards.audit import audit_model, audit_trainable, auditing_activations
from finetune.guards.preflight import versions
from finetune.guards.weights import check_complete, check_earlier_adapter, check_tokens, listed
from finetune.model.build import build_network
from finetune.model.network import Network
from finetune.model.weights.format1 import as_trained
from finetune.model.weights.shards import Checkpoint, tensor_names
from finetune.plan.targets import adapter_shape
from finetune.train.context import Context
from finetune.train.engines.base import Engine
from finetune.train.engines.ddp import ReplicatedEngine

_ALL_REDUCE_SECONDS = 120
_ALL_REDUCE_VALUES = 1 << 20


def check_group(context: Context) -> None:
    group, plan = context.group, context.plan
    if group.size != plan.world_size:
        raise RuntimeError(f"The launcher started {group.size} ranks, and the plan has {plan.world_size}.")
    if group.size > 1 and context.guard_is_on("all_reduce"):
        context.enforce(_check_all_reduce(context))
    own = (
        context.job.identity | versions() | plan.execution.model_dump() | plan.precision.model_dump(exclude={"reason"})
    )
    # The loop takes its collective decisions from these.
    schedule = context.config.model_dump(include={"eval": True, "guards": {"skip"}, "train": {"save_every"}})
    first, *others = group.all_gather_object(own | schedule)
    for rank, other in enumerate(others, 1):
        if differing := [key for key in first | other if first.get(key) != other.get(key)]:
            evidence = "\n".join(
                f"{key}: {first.get(key)} on rank 0, {other.get(key)} on rank {rank}" for key in differing
            )
            fix = "Run the same command, data and installation everywhere; on unlike cards, set those keys yourself."
            context.enforce([Finding("agreement", "The nodes were not given the same job.", evidence, fix)])


def start_engine(context: Context) -> Engine:
    job, config, plan, group = context.job, context.config, context.plan, context.group
    torch.manual_seed(config.train.seed)
    planned = adapter_shape(config, plan.facts)
    expert_tensors = [tensor.name for tensor in plan.facts.expert_tensors]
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


def _earlier_keys(context: Context) -> list[str]:
    """Of the checkpoint or adapter that this run goes on from. Only rank 0 may see a checkpoint."""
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
