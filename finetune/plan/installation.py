"""What the installed torch, driver, compiler and flash-attn can do, found without importing any of them."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sysconfig
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from finetune.errors import UsageError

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
