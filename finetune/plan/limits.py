"""Jobs that no plan could run, refused with the reason."""

from __future__ import annotations

from finetune.errors import ConfigError
from finetune.plan.problem import Problem

# bitsandbytes' CUDA kernels count a tensor's elements in an int32.
BITSANDBYTES_ELEMENTS = 2**31 - 1


def refuse_impossible(problem: Problem) -> None:
    config = problem.config
    if config.strategy == "single" and problem.world_size > 1:
        raise ConfigError(f"strategy=single contradicts a job of {problem.world_size} ranks.", "Set strategy=auto.")
    if config.train.router_loss and not (problem.facts.experts and problem.facts.has_router_loss):
        lacking = "load-balancing loss" if problem.facts.experts else "experts"
        raise ConfigError(f"train.router_loss is set, but this model has no {lacking}.", "Set train.router_loss=0.")
    if problem.hardware.kind == "cuda":
        _refuse_ranks(problem)
        _refuse_bitsandbytes(problem)


def _refuse_ranks(problem: Problem) -> None:
    hardware = problem.hardware
    if hardware.mig and problem.world_size > 1:
        what = f"This job has {problem.world_size} ranks on MIG slices, which NCCL cannot join."
        raise ConfigError(what, "Train on one slice with launch.processes=1 launch.nodes=1, or ask for whole GPUs.")
    if problem.local_ranks > hardware.count and not problem.ranks:
        what = f"launch.processes={problem.local_ranks} is more than the {hardware.count} GPUs"
        raise ConfigError(f"{what}; each rank needs its own.", "Set launch.processes=auto.")


def _refuse_bitsandbytes(problem: Problem) -> None:
    config, facts, optimizer = problem.config, problem.facts, problem.config.train.optimizer
    if config.strategy == "zero3_offload" and optimizer != "adamw":
        what = f"train.optimizer={optimizer} runs on the GPU, and strategy=zero3_offload updates on the CPU."
        raise ConfigError(what, "Set train.optimizer=adamw, or strategy=zero3.")
    evidence = f"its kernels take {BITSANDBYTES_ELEMENTS:,} values at most"
    shards = problem.world_size if config.strategy in ("zero2", "zero3") else 1
    if config.method == "full" and optimizer != "adamw" and facts.largest_tensor / shards > BITSANDBYTES_ELEMENTS:
        what = f"train.optimizer={optimizer} cannot update this model's tensor of {facts.largest_tensor:,} values."
        raise ConfigError(what, "Set train.optimizer=adamw, or strategy=zero3 on more GPUs.", evidence)
    if config.method in ("qlora", "lora8bit") and facts.largest_in_block > BITSANDBYTES_ELEMENTS:
        what = f"bitsandbytes cannot quantize this model's tensor of {facts.largest_in_block:,} values."
        raise ConfigError(what, "Set method=lora.", evidence)
