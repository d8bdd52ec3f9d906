"""The devices a plan is made for: a card from `conf/hardware/`, or what this machine reports."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import psutil

from finetune.common.errors import ConfigError, UsageError, suggest
from finetune.config import recipes
from finetune.config.values import UNLISTED, Card, Frozen, parse_hardware, unlisted_card

# What the installed torch, driver, compiler and flash-attn can do, found without importing any of them.

# The oldest driver for each major version of CUDA.
_DRIVERS = {12: 525, 13: 580}

# CUDA kernels for recurrent layers: each module, and the package that installs it.
SCAN_PACKAGES = {"causal_conv1d": "causal-conv1d", "fla": "fla-core", "mamba_ssm": "mamba-ssm"}


def lacks_to_compile(kind: str) -> str:
    """What `torch.compile` would miss: it builds C++ for a CPU, and Triton builds a launcher in C for a GPU."""
    variable, names = ("CXX", ("g++",)) if kind == "cpu" else ("CC", ("gcc", "clang"))
    names = (os.environ[variable],) if os.environ.get(variable) else names
    if not any(map(shutil.which, names)):
        return f"a compiler ({names[0]})"
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        return "Python's headers (python3-dev)"
    return "Triton" if kind == "cuda" and not find_spec("triton") else ""


def has_flash_attn() -> bool:
    """flash-attn-4 installs into the same package, with other functions."""
    try:
        return metadata.version("flash-attn").startswith("2.")
    except metadata.PackageNotFoundError:
        return False


def scan_kernels() -> tuple[str, ...]:
    return tuple(filter(find_spec, SCAN_PACKAGES))


def refuse_without_code(card: str, capability: float, architectures: list[str]) -> None:
    """`architectures` is `torch.cuda.get_arch_list()`. A ROCm build lists none of NVIDIA's, and is not judged."""
    own = round(10 * capability)
    built = [(found[1], int(found[2])) for name in architectures if (found := re.match(r"(sm|compute)_(\d+)", name))]
    # Machine code runs on later cards of its major version, and PTX on any later card.
    if built and not any(target <= own and (kind == "compute" or target // 10 == own // 10) for kind, target in built):
        what = f"torch {metadata.version('torch')} has no code for the {card} (sm_{own})."
        fix = _install("12.6" if own <= 90 else "13.0")
        raise UsageError(what, fix, f"it was built for {' '.join(architectures)}")


def why_no_gpu(cuda: str | None) -> str:
    """For a machine with an NVIDIA driver. `cuda` is `torch.version.cuda`."""
    start, driver = f"There is an NVIDIA driver, but torch {metadata.version('torch')} sees no GPU", _driver()
    if cuda is None:
        return f"{start}: it was built without CUDA. {_install('13.0' if driver >= _DRIVERS[13] else '12.6')}"
    if 0 < driver < (needed := _DRIVERS.get(int(cuda.partition(".")[0]), 0)):
        fix = _install("12.6") if driver >= _DRIVERS[12] else "Update the driver."
        return f"{start}: its CUDA {cuda} needs driver {needed}, and this is {driver}. {fix}"
    return f"{start}; finetune doctor says why."


def _driver() -> int:
    """Its major version, or 0."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    said = subprocess.run(command, capture_output=True, text=True).stdout if shutil.which(command[0]) else ""
    found = re.match(r"(\d+)\.", said)
    return int(found[1]) if found else 0


def _install(cuda: str) -> str:
    release, backend = metadata.version("torch").partition("+")[0], f"cu{cuda.replace('.', '')}"
    command = f"uv pip install --reinstall-package torch torch=={release} --torch-backend={backend}"
    return f"Install torch {release}+{backend}, the CUDA {cuda} build: {command}"


# The devices a plan is made for: a card from `conf/hardware/`, or what this machine reports.

GIB = 2**30
# For a process that trains on a CPU. glibc would hand each pass's activations back to the kernel, and the next pass
# would fault them in again.
KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}

# In a process of its own, so that the caller neither imports torch nor holds memory on any card.
_PROBE = """
import json, torch
cards = []
for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
    card = torch.cuda.get_device_properties(index)
    free, total = torch.cuda.mem_get_info(index)
    cards.append({"name": card.name, "capability": card.major + card.minor / 10, "free": free, "total": total})
print(json.dumps({"cards": cards, "architectures": torch.cuda.get_arch_list(), "cuda": torch.version.cuda}))
"""
# Set aside for the CUDA context. The probe's own is part of what it sees as used.
CONTEXT_GIB = 0.6
# As in "NVIDIA A100-SXM4-40GB MIG 2g.10gb": sevenths of the arithmetic, and memory.
_MIG = re.compile(r"MIG (?:(\d)c\.)?(\d)g\.(\d+)gb")


class Rates(Frozen):
    """What one device sustains."""

    tflops: float
    """In large matrix products."""
    memory_gbps: float
    link_gbps: float = 8
    """To the other devices of its machine."""
    attention_share: float = 0.6
    """Of `tflops`."""
    nf4_gweights: float | None = None
    """Billions of weights dequantized in a second, where arithmetic and not memory limits that."""
    launch_microseconds: float = 20
    """The host's time for each kernel, Python included."""
    measured: bool = False

    def scaled(self, arithmetic: float, memory: float | None = None) -> Rates:
        """For a share of the device."""
        return self.replace(
            tflops=self.tflops * arithmetic,
            memory_gbps=self.memory_gbps * (memory or arithmetic),
            nf4_gweights=self.nf4_gweights and self.nf4_gweights * arithmetic,
        )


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
    rates: Rates | None = None
    """Assumed ones, for a known card."""
    flash_attn: bool = False
    scan_kernels: tuple[str, ...] = ()
    """The installed modules of CUDA kernels for recurrent layers."""
    mig: bool = False
    """Whether the devices are MIG slices."""
    lacks_to_compile: str = ""
    """What `torch.compile` needs and this machine does not have."""
    host_gib: float | None = None
    """Known only for the machine at hand."""
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.name if self.kind == "cpu" else f"{self.count} × {self.name}"


@cache
def cards() -> dict[str, Card]:
    """The shipped ones."""
    entries = recipes.SearchPath().entries("hardware")
    return {name: Card.model_validate(recipes.read(path)) for name, path in entries.items()}


def described(spec: str, own_cards: Mapping[str, Card] | None = None) -> Hardware:
    """From the keys `hardware` and `cards`."""
    if spec in ("auto", "cpu"):
        return detect(own_cards=own_cards) if spec == "auto" else this_cpu()
    count, name = parse_hardware(spec)
    known = cards() | {key.lower(): card for key, card in (own_cards or {}).items()}
    if not (card := known.get(name) or unlisted_card(name)):
        raise ConfigError(
            f"hardware={spec} names no known card.", f"Write it as 4x3080. {suggest(name, known)} {UNLISTED}"
        )
    return Hardware(
        kind="cuda", count=count, native_bf16=card.capability >= 8, **card.model_dump(exclude={"reported_as"})
    )


def detect(shared_plan: bool = False, own_cards: Mapping[str, Card] | None = None) -> Hardware:
    """With `shared_plan`, several launchers must each reach the same plan, so nothing that varies may enter it."""
    if not (shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()):
        return this_cpu()
    probe = subprocess.run([sys.executable, "-P", "-c", _PROBE], capture_output=True, text=True, check=False)
    if probe.returncode:
        fix = "Run finetune doctor, or set hardware=cpu."
        raise UsageError("The GPUs could not be queried.", fix, probe.stderr.strip()[-400:])
    report = json.loads(probe.stdout.splitlines()[-1])
    if not report["cards"]:
        return this_cpu().replace(notes=(why_no_gpu(report["cuda"]),))
    for card in report["cards"]:
        refuse_without_code(card["name"], card["capability"], report["architectures"])
    return from_reports(report["cards"], shared_plan, own_cards)


def from_reports(
    reported: list[dict[str, Any]], shared_plan: bool = False, own_cards: Mapping[str, Card] | None = None
) -> Hardware:
    """Every rank runs the same plan, so the weakest card and the least free memory decide."""
    free = min(min(card["free"] / GIB + CONTEXT_GIB, card["total"] / GIB) for card in reported)
    smallest = min(card["total"] / GIB for card in reported)
    capability = min(card["capability"] for card in reported)
    names = sorted({card["name"] for card in reported})
    known = [_known_speed(name, smallest, {**cards(), **(own_cards or {})}.values()) for name in names]
    tflops, rates = min(known, key=lambda speed: speed[0] or 0)
    notes = []
    if len(names) > 1:
        notes.append("The cards differ, so the plan is made for the smallest memory and the oldest architecture.")
    if smallest - free > 0.25:
        ignored = "; the plan is for the whole card, so that every node reaches the same one" if shared_plan else ""
        notes.append(f"Other programs already use {smallest - free:.1f} GiB of a card{ignored}.")
    return Hardware(
        kind="cuda",
        name=" and ".join(names),
        count=len(reported),
        usable_gib=smallest if shared_plan else free,
        capability=capability,
        native_bf16=capability >= 8,
        tflops=tflops,
        rates=rates,
        flash_attn=has_flash_attn(),
        scan_kernels=scan_kernels(),
        mig=any(map(_MIG.search, names)),
        lacks_to_compile=lacks_to_compile("cuda"),
        host_gib=host_memory_gib(),
        notes=tuple(notes),
    )


def this_cpu() -> Hardware:
    flags = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    memory = host_memory_gib()
    return Hardware(
        kind="cpu",
        name=f"CPU, {cores()} cores",
        usable_gib=memory,
        native_bf16=re.search(r"\b(avx512_bf16|amx_bf16|bf16)\b", flags) is not None,
        lacks_to_compile=lacks_to_compile("cpu"),
        host_gib=memory,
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


def _known_speed(name: str, gib: float, known: Iterable[Card]) -> tuple[float | None, Rates | None]:
    """The published rate and the assumed ones, of the card or of this slice of it."""
    alike = [
        card
        for card in known
        if card.reported_as and re.search(rf"\b{re.escape(card.reported_as)}\b(?! Ti| Laptop| NVL)", name)
    ]
    if not alike:
        return None, None
    whole, part = re.search(r"(\d+)GB", name), _MIG.search(name)
    card = min(alike, key=lambda each: abs(each.usable_gib - (int(whole[1]) if whole else gib)))
    arithmetic = int(part[1] or part[2]) / 7 if part else 1
    memory = min(int(part[3]) / card.usable_gib, 1) if part else 1
    rates = Rates(**card.rates.model_dump()).scaled(arithmetic, memory) if card.rates else None
    return card.tflops and card.tflops * arithmetic, rates
