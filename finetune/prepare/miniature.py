"""`miniature=true`: keep what the real job's plan decides, and shrink everything else to this machine."""

from __future__ import annotations

from typing import Any

from finetune.config.schema import Config
from finetune.plan.choose import make_plan
from finetune.plan.hardware import Hardware, described
from finetune.plan.precision import runnable_dtype
from finetune.plan.problem import Problem
from finetune.prepare.model_source import assumed_workload, facts_of, max_length_of, miniature_of, shape_of

_MAX_RANKS = 2
_MAX_LENGTH = 256
_MAX_SAMPLED = 16


def shrink(config: Config, here: Hardware) -> tuple[Config, str]:
    """The config to run in its place, and what changed."""
    shape = shape_of(config.model)
    length = max_length_of(config, shape)
    workload = assumed_workload(config, length)
    hardware = here if config.hardware == "auto" else described(config.hardware, config.cards)
    real = make_plan(Problem(config, facts_of(shape, config.model), workload, hardware, config.launch.nodes))
    folder = miniature_of(shape, config.model)
    small = facts_of(folder, config.model)
    ranks = min(real.world_size, _MAX_RANKS, here.count if here.kind == "cuda" else _MAX_RANKS)
    compute = runnable_dtype(real.precision.compute, real.strategy, here)
    changes: dict[str, Any] = {
        "model.name": str(folder),
        "model.shape": None,
        "model.revision": None,
        "hardware": "cpu" if here.kind == "cpu" else "auto",
        "strategy": real.strategy,
        "precision": compute,
        "data.max_length": min(length, _MAX_LENGTH),
        "train.recompute": -(-real.execution.recompute * small.layers // real.facts.layers),
        "train.offload_activations": real.execution.offload_activations,
        "launch.processes": ranks,
        "launch.nodes": 1,
        "launch.hostfile": None,
        "guards.skip": (*config.guards.skip, "answers_cut"),
    }
    if config.traits.rows == "prompts":
        changes["rollout.max_tokens"] = min(config.rollout.max_tokens, _MAX_SAMPLED)
        changes["guards.skip"] += ("rewards",)
    dtype = (
        compute if compute == real.precision.compute else f"{compute}, since {real.precision.compute} cannot run here"
    )
    note = (
        f"Miniature of {config.model.name}: {small.layers} of {real.facts.layers} layers, width {small.hidden} for "
        f"{real.facts.hidden}, random weights, a stand-in tokenizer, examples cut at {changes['data.max_length']} "
        f"tokens, {ranks} of {real.world_size} ranks on this machine. Kept: {config.method}, {real.strategy}, {dtype}. "
        "It tests the set-up, and learns nothing of use."
        + " Samples are short, and a made-up reward is added to the real ones."
        * (config.traits.rows == "prompts")
    )
    return config.updated(changes), note
