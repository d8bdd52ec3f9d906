"""When a job does not fit: the smallest changes that would, each one planned in turn."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from finetune.common.errors import ConfigError
from finetune.plan.choose import make_plan
from finetune.plan.hardware import cards, described
from finetune.plan.problem import Problem
from finetune.plan.schema import Plan

_LENGTH_STEP = 128


def plan_with_alternatives(problem: Problem) -> Plan:
    plan = make_plan(problem)
    untimed = replace(problem, first_steps=(), measure=None)
    return plan if plan.fits else plan.replace(alternatives=tuple(_alternatives(untimed)))


def longest_context(problem: Problem, limit: int) -> int | None:
    """The longest example that fits, to the nearest 128 tokens."""
    low, high = 0, limit // _LENGTH_STEP
    while low < high:
        middle = (low + high + 1) // 2
        length = middle * _LENGTH_STEP
        workload = problem.workload.replace(max_length=length, longest=length, mean=min(problem.workload.mean, length))
        low, high = (middle, high) if make_plan(replace(problem, workload=workload)).fits else (low, middle - 1)
    return low * _LENGTH_STEP or None


def _alternatives(problem: Problem) -> Iterator[str]:
    config, hardware = problem.config, problem.hardware
    pinned = {
        "strategy": config.strategy,
        "train.pack_tokens": config.train.pack_tokens,
        "train.recompute": config.train.recompute,
        "train.offload_activations": config.train.offload_activations,
        "train.kernels": config.train.kernels,
        "precision": config.precision,
    }
    freed = {key: "auto" for key, value in pinned.items() if value != "auto"}
    singly = [text for key in freed if (text := _tried(problem, {key: "auto"}))]
    yield from singly
    if not singly and len(freed) > 1 and (together := _tried(problem, freed)):
        yield together
    if config.teacher.answers == "student":  # the two models then never share a device
        yield from filter(None, [_tried(problem, {"teacher.answers": "teacher"})])
    if config.reads == "prompts":
        yield from _smaller_groups(problem)
    elif length := longest_context(problem, problem.workload.longest - 1):
        cuts_rows = (
            problem.workload.examples and config.data.overlong == "error" and problem.workload.supervised_share < 0.99
        )
        yield f"data.max_length={length}" + (" data.overlong=drop" if cuts_rows else "")
    changes: list[dict[str, Any]] = [{"method": "qlora"}]
    if config.method == "full":
        changes = [{"train.optimizer": "adamw_8bit"}, {"method": "lora"}, *changes]
    if hardware.kind == "cuda":
        changes += [{"strategy": "zero3_offload"}, {"train.offload_activations": True}]
    yield from filter(None, (_tried(problem, change) for change in changes))
    # More of the same card where it is a known one, and otherwise the smallest known cards that do.
    known = cards() | config.cards
    same = [name for name, card in known.items() if card.name == hardware.name]
    by_size = sorted(known, key=lambda name: known[name].usable_gib)
    counts = [count for count in (1, 2, 4, 8, 16, 32) if count >= hardware.count]
    more = [f"{count}x{name}" for name in same for count in counts if count <= 8]
    for specs in (more, [f"{count}x{name}" for count in counts for name in by_size]):
        found = (_tried(replace(problem, hardware=described(spec, known)), {"hardware": spec}) for spec in specs)
        if text := next(filter(None, found), None):
            yield text
            return


def _smaller_groups(problem: Problem) -> Iterator[str]:
    rollout, workload = problem.config.rollout, problem.workload
    prompt = workload.longest - rollout.max_tokens
    for shift in range(1, rollout.max_tokens.bit_length() - 3):
        tokens = rollout.max_tokens >> shift
        shorter = workload.replace(longest=prompt + tokens, longest_row=prompt + problem.config.sequences * tokens)
        if text := _tried(replace(problem, workload=shorter), {"rollout.max_tokens": tokens}):
            yield text
            return


def _tried(problem: Problem, changes: dict[str, Any]) -> str | None:
    try:
        plan = make_plan(replace(problem, config=problem.config.updated(changes)))
    except ConfigError:
        return None
    if not plan.fits or plan.memory.host_gib > (plan.hardware.host_gib or plan.memory.host_gib):
        return None
    offloads = plan.sharding.offloads or plan.execution.offload_activations
    host = f", with {plan.memory.host_gib:,.0f} GiB of host RAM" if offloads else ""
    settings = " ".join(f"{key}={str(value).lower()}" for key, value in changes.items())
    return f"{settings} ({plan.memory.required_gib:.1f} GiB per device{host})"
