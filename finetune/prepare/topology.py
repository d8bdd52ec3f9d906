"""Where this process stands in a job: alone, as one of several nodes, or as one rank of someone else's launcher."""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace

import psutil

from finetune.common.errors import ConfigError
from finetune.common.files import expanded
from finetune.config.schema import Launch


@dataclass(frozen=True)
class Topology:
    nodes: int = 1
    node_rank: int = 0
    address: str = "127.0.0.1"
    port: int = 0
    """0 takes a free one."""
    slots: int | None = None
    """Ranks on each node, if a host file or an operator says."""
    rank: int | None = None
    """Set, with the next two, when another launcher started one of us per rank."""
    ranks: int | None = None
    local_rank: int = 0

    @property
    def is_main(self) -> bool:
        return (self.node_rank if self.rank is None else self.rank) == 0

    @property
    def is_whole_job(self) -> bool:
        return self.nodes == 1 and (self.ranks or 1) == 1


def find_topology(launch: Launch, env: Mapping[str, str]) -> Topology:
    try:
        placed = _from_launcher(launch, env)
    except (ValueError, KeyError, ZeroDivisionError) as error:
        what = "The variables of a launcher or a scheduler do not say where this process stands."
        raise ConfigError(what, "Mend or unset them; docs/clusters.md lists them.", repr(error)) from None
    if placed:
        return placed
    if launch.hostfile:
        return _from_hostfile(launch)
    if launch.nodes == 1:
        return Topology()
    if launch.node_rank is None or launch.node_rank >= launch.nodes or not launch.address:
        fix = f"On each, set launch.address=FIRST_HOST and launch.node_rank, from 0 to {launch.nodes - 1}."
        raise ConfigError(f"launch.nodes={launch.nodes} needs to know where the machines meet.", fix)
    return Topology(launch.nodes, launch.node_rank, launch.address, launch.port)


def _from_launcher(launch: Launch, env: Mapping[str, str]) -> Topology | None:
    has_meeting = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= env.keys()
    if has_meeting and "LOCAL_RANK" in env:
        rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
        nodes = max(size // int(env.get("LOCAL_WORLD_SIZE", size)), 1)
        return Topology(nodes, 0, env["MASTER_ADDR"], int(env["MASTER_PORT"]), None, rank, size, int(env["LOCAL_RANK"]))
    if has_meeting or {"PET_NNODES", "PET_NODE_RANK", "PET_MASTER_ADDR"} <= env.keys():
        return _from_operator(launch, env)
    if int(env.get("PET_NNODES", "1").partition(":")[0]) > 1:
        fix = "Run it without an elastic policy, or through `torchrun -m finetune`."
        raise ConfigError("PET_NNODES asks for several nodes, and nothing says which one this is.", fix)
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not _is_in_sruns_shell(env):
        return _from_slurm(env)
    return None


def _from_operator(launch: Launch, env: Mapping[str, str]) -> Topology:
    """A Kubernetes operator starts one pod per node. Kubeflow's WORLD_SIZE counts every process of every pod."""
    per_node = env.get("PET_NPROC_PER_NODE", "")
    slots = int(per_node) if per_node.isdecimal() else None
    counted = int(env.get("WORLD_SIZE", 0)) // (slots or 1)
    least, _, most = env.get("PET_NNODES", str(counted)).partition(":")
    nodes = counted if int(least) <= counted <= int(most or least) else int(most or least)
    address = env.get("PET_MASTER_ADDR") or env["MASTER_ADDR"]
    port = int(env.get("PET_MASTER_PORT") or env.get("MASTER_PORT") or launch.port)
    return Topology(max(nodes, 1), int(env.get("PET_NODE_RANK") or env["RANK"]), address, port, slots)


def _is_in_sruns_shell(env: Mapping[str, str]) -> bool:
    """Under `srun -n4 --pty bash`, only one task has the shell. An srun typed there starts tasks with no terminal."""
    is_started_by_hand = "SLURM_PTY_PORT" in env and env.get("SLURM_TASK_PID") != str(os.getpid())
    return is_started_by_hand and psutil.Process().terminal() is not None


def first_host(nodelist: str) -> str:
    """Of a SLURM list such as `gpu[03-05,9],cpu1`. `scontrol` would know, but is seldom inside a container."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).split(",")[0]


def _from_slurm(env: Mapping[str, str]) -> Topology:
    nodes, tasks = int(env["SLURM_STEP_NUM_NODES"]), int(env["SLURM_STEP_NUM_TASKS"])
    address = env.get("MASTER_ADDR") or (first_host(env["SLURM_STEP_NODELIST"]) if nodes > 1 else "127.0.0.1")
    port = int(env.get("MASTER_PORT") or 20000 + (int(env["SLURM_JOB_ID"]) * 7 + int(env["SLURM_STEP_ID"])) % 10000)
    topology = Topology(nodes, int(env["SLURM_NODEID"]), address, port)
    if tasks == nodes:
        return topology
    return replace(topology, rank=int(env["SLURM_PROCID"]), ranks=tasks, local_rank=int(env["SLURM_LOCALID"]))


def _from_hostfile(launch: Launch) -> Topology:
    path = expanded(launch.hostfile or "")
    if not path.is_file():
        raise ConfigError(f"launch.hostfile={path} is not a file.", "List one host a line, as in `node1 slots=8`.")
    lines = [line.partition("#")[0].strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    entries = [re.fullmatch(r"(\S+)(?:\s+slots\s*=\s*([1-9]\d*))?", line) for line in lines if line]
    hosts, slots = [entry[1] for entry in entries if entry], {entry[2] for entry in entries if entry}
    if len(hosts) < len(entries) or len(slots) != 1:
        raise ConfigError(f"{path} is not a usable host file.", "Write `HOST slots=N` on each line, all with one N.")
    own = {socket.gethostname(), socket.gethostname().partition(".")[0], "localhost", "127.0.0.1"}
    places = [index for index, host in enumerate(hosts) if own & {host, host.partition(".")[0]}]
    node_rank = places[0] if launch.node_rank is None and len(places) == 1 else launch.node_rank
    if node_rank is None or node_rank >= len(hosts):
        what = f"This machine, {socket.gethostname()}, is not listed exactly once in {path}."
        raise ConfigError(what, "Set launch.node_rank to its place in the file, from 0.")
    count = slots.pop()
    meeting = (hosts[0], launch.port) if len(hosts) > 1 else ("127.0.0.1", 0)
    return Topology(len(hosts), node_rank, *meeting, slots=int(count) if count else None)
