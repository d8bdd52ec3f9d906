"""The devices a plan is made for: a card from `conf/hardware/`, or what this machine reports."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import psutil

from finetune.config import recipes
from finetune.config.schema import Frozen
from finetune.errors import ConfigError, UsageError, suggest
from finetune.files import bundled

GIB = 2**30

# In a process of its own, so that the caller neither imports torch nor holds memory on any card.
_PROBE = """
import json, torch
cards = []
for index in range(torch.cuda.device_count()):
    card = torch.cuda.get_device_properties(index)
    free, total = torch.cuda.mem_get_info(index)
    cards.append({"name": card.name, "capability": card.major + card.minor / 10, "free": free, "total": total})
print(json.dumps(cards))
"""
# Set aside for the CUDA context. The probe's own is part of what it sees as used.
CONTEXT_GIB = 0.6


class Hardware(Frozen):
    kind: Literal["cpu", "cuda"]
    name: str
    count: int = 1
    """Devices on one machine."""
    usable_gib: float
    """On each device; of all the RAM, for a CPU."""
    capability: float = 0
    native_bf16: bool
    tflops: float | None = None
    """The published dense 16-bit rate."""
    flash_attn: bool = False
    host_gib: float | None = None
    """Known only for the machine at hand."""
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.name if self.kind == "cpu" else f"{self.count} × {self.name}"


@cache
def cards() -> dict[str, dict[str, Any]]:
    return {name: recipes.read(path) for name, path in recipes.shipped(bundled("conf") / "hardware").items()}


def described(spec: str) -> Hardware:
    if spec in ("auto", "cpu"):
        return detect() if spec == "auto" else this_cpu()
    parsed = re.fullmatch(r"(?:([1-9]\d*)x)?(?:rtx_?)?(.+)", spec.lower())
    count, name = (parsed[1] or 1, parsed[2]) if parsed else (1, spec)
    if name not in cards():
        raise ConfigError(f"hardware={spec} names no known card.", f"Write it as 4x3080. {suggest(name, cards())}")
    card = {key: value for key, value in cards()[name].items() if key != "reported_as"}
    return Hardware(kind="cuda", count=int(count), native_bf16=float(card["capability"]) >= 8, **card)


def detect() -> Hardware:
    if not (shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()):
        return this_cpu()
    probe = subprocess.run([sys.executable, "-P", "-c", _PROBE], capture_output=True, text=True, check=False)
    if probe.returncode:
        fix = "Run finetune doctor, or set hardware=cpu."
        raise UsageError("The GPUs could not be queried.", fix, probe.stderr.strip()[-400:])
    if reported := json.loads(probe.stdout.splitlines()[-1]):
        return from_reports(reported)
    note = f"There is an NVIDIA driver, but torch {version('torch')} sees no GPU; finetune doctor says why."
    return this_cpu().replace(notes=(note,))


def from_reports(reported: list[dict[str, Any]]) -> Hardware:
    """Every rank runs the same plan, so the weakest card and the least free memory decide."""
    usable = min(min(card["free"] / GIB + CONTEXT_GIB, card["total"] / GIB) for card in reported)
    smallest = min(card["total"] / GIB for card in reported)
    capability = min(card["capability"] for card in reported)
    names = sorted({card["name"] for card in reported})
    rates = [_published_rate(name) for name in names]
    notes = []
    if len(names) > 1:
        notes.append("The cards differ, so the plan is made for the smallest memory and the oldest architecture.")
    if smallest - usable > 0.25:
        notes.append(f"Other programs already use {smallest - usable:.1f} GiB of a card.")
    return Hardware(
        kind="cuda",
        name=" and ".join(names),
        count=len(reported),
        usable_gib=usable,
        capability=capability,
        native_bf16=capability >= 8,
        tflops=min(rate or 0 for rate in rates) or None,
        flash_attn=find_spec("flash_attn") is not None,
        host_gib=host_memory_gib(),
        notes=tuple(notes),
    )


def this_cpu() -> Hardware:
    flags = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    native_bf16 = re.search(r"\b(avx512_bf16|amx_bf16|bf16)\b", flags) is not None
    memory = host_memory_gib()
    return Hardware(
        kind="cpu", name=f"CPU, {cores()} cores", usable_gib=memory, native_bf16=native_bf16, host_gib=memory
    )


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def host_memory_gib(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The machine's RAM, or the tightest limit that a container or a SLURM job puts on it."""
    own = (
        [Path(line.split(":", 2)[2].lstrip("/")) for line in membership.read_text().splitlines()]
        if membership.exists()
        else []
    )
    limits = [psutil.virtual_memory().total]
    for group in {Path(), *own, *(parent for path in own for parent in path.parents)}:
        for file in (cgroups / group / "memory.max", cgroups / "memory" / group / "memory.limit_in_bytes"):
            if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdigit():
                limits.append(int(text))
    return min(limits) / GIB


def _published_rate(name: str) -> float | None:
    known = (card for card in cards().values() if re.search(rf"\b{card['reported_as']}\b(?! Ti| Laptop| NVL)", name))
    return next((float(card["tflops"]) for card in known), None)
