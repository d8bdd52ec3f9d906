"""The command, the environment and the settings files with which ranks start, all derived from the plan."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import yaml

from finetune.common.files import cache_folder, write_json, write_text
from finetune.common.rendezvous import LOOPBACK
from finetune.messages.job import Job
from finetune.plan.hardware import KEEP_FREED_MEMORY, cores
from finetune.plan.schema import Plan
from finetune.plan.zero_config import deepspeed_config
from finetune.prepare.topology import Topology

_RENDEZVOUS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# Set by a user's own `accelerate launch` or an operator; they would overrule the plan.
_FOREIGN = ("ACCELERATE_", "PET_", "FSDP_")


def command(job: Job, topology: Topology, mailbox: Path) -> list[str]:
    """The module to run and its arguments."""
    folder = job.output / "launch"
    if job.plan.sharding.deepspeed and topology.is_main:
        write_json(folder / "deepspeed.json", deepspeed_config(job.plan, job.config.train))
    if topology.rank is not None or job.plan.world_size == 1:
        return ["finetune.train.rank", str(mailbox)]
    path = folder / ("accelerate.yaml" if topology.is_main else f"accelerate-node{topology.node_rank}.yaml")
    write_text(path, yaml.safe_dump(accelerate_config(job.plan, topology)))
    return ["finetune.launch.agent", str(mailbox), str(path)]


def accelerate_config(plan: Plan, topology: Topology) -> dict[str, Any]:
    return {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU",  # also for CPU ranks: MULTI_CPU silently starts one process
        "num_processes": plan.world_size,
        "num_machines": topology.nodes,
        "machine_rank": topology.node_rank,
        "main_process_ip": topology.address,
        "main_process_port": topology.port,
        "rdzv_backend": "static",
        "same_network": True,
        "mixed_precision": "no",  # the model is already in the plan's dtypes
        "use_cpu": False,
        "debug": False,
    }


def environment(job: Job, topology: Topology) -> dict[str, str]:
    plan = job.plan
    env = {
        name: value for name, value in os.environ.items() if name not in _RENDEZVOUS and not name.startswith(_FOREIGN)
    }
    if Path(env.get("TORCHINDUCTOR_CACHE_DIR", "")).name.startswith("torchinductor_"):
        del env["TORCHINDUCTOR_CACHE_DIR"]  # importing torch's compiler exports its default, a temporary folder
    local_ranks = max(plan.world_size // plan.nodes, 1)
    defaults = {
        "OMP_NUM_THREADS": str(max(cores() // local_ranks, 1)),
        "TOKENIZERS_PARALLELISM": "false",
        "TRITON_CACHE_DIR": str(cache_folder("triton")),
        "TORCHINDUCTOR_CACHE_DIR": str(cache_folder("inductor")),
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    if topology.address in LOOPBACK and Path("/sys/class/net/lo").exists():
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if plan.hardware.kind == "cuda":
        defaults["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"  # every pack has another length
    else:
        defaults |= KEEP_FREED_MEMORY
        env |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    if not job.config.model.trust_remote_code:  # remote code may import from another repository
        env = {name: value for name, value in env.items() if name not in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")}
        env["HF_HUB_OFFLINE"] = "1"
    if topology.rank is not None or (plan.world_size == 1 and plan.sharding.deepspeed):
        # Libraries take LOCAL_RANK for the device's index, and `srun --gpus-per-task=1` shows each task only its own.
        device = topology.local_rank % plan.hardware.count if plan.hardware.kind == "cuda" else topology.local_rank
        place = (topology.rank or 0, device, plan.world_size, local_ranks, topology.address, topology.port)
        env |= dict(zip(_RENDEZVOUS, map(str, place), strict=True))
    own = {"FINETUNE_PARENT": str(os.getpid()), "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    return defaults | env | own
