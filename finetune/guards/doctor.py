"""`finetune doctor`: is this installation able to train, and if not, what mends it."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Literal

from rich.console import RenderableType
from rich.text import Text

from finetune.common.display import Displayable, fields
from finetune.common.errors import UsageError
from finetune.common.files import cache_folder, redact
from finetune.config.values import Frozen
from finetune.guards.preflight import check_versions, versions
from finetune.plan.hardware import GIB, Hardware, detect, this_cpu

# Each runs in its own process, since a broken native library can take the interpreter with it.
_FOUR_BIT = """
import torch
from finetune.model.weights.quantized import bnb
for device in [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"]:
    weight, x = torch.randn(256, 256, device=device), torch.randn(8, 256, device=device)
    packed, state = bnb.functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    exact = x @ weight.T
    error = ((bnb.matmul_4bit(x, packed, state) - exact).norm() / exact.norm()).item()
    assert error < 0.2, f"the product on {device} is off by {error:.0%}"
    print(f"right on {device};", end=" ")
"""
_DEEPSPEED = """
import deepspeed
from deepspeed.git_version_info import accelerator_name, installed_ops
built = installed_ops.get("cpu_adam") and accelerator_name == deepspeed.get_accelerator()._name
print("imports; offload uses", "its CPU Adam" if built else "PyTorch's AdamW")
"""
_FLASH_ATTN = """
import flash_attn, torch
x = torch.randn(1, 8, 2, 64, device="cuda", dtype=torch.float16)
assert flash_attn.flash_attn_func(x, x, x, causal=True).isfinite().all()
print(flash_attn.__version__, "runs")
"""
_NO_GPU_FIX = "Install a CUDA build of torch that the driver supports; in a container, pass --gpus all."


class Check(Frozen):
    name: str
    status: Literal["ok", "absent", "fault"]
    detail: str
    fix: str = ""


class Diagnosis(Displayable, Frozen):
    checks: tuple[Check, ...]

    @property
    def exit_code(self) -> int:
        return UsageError.exit_code if any(check.status == "fault" for check in self.checks) else 0

    def __rich__(self) -> RenderableType:
        styles = {"ok": "green", "absent": "yellow", "fault": "bold red"}
        return fields(
            (
                check.name,
                Text.assemble(
                    (f"{check.status:<7}", styles[check.status]), check.detail, check.fix and f"\nfix:   {check.fix}"
                ),
            )
            for check in self.checks
        )


def examine() -> Diagnosis:
    return Diagnosis(checks=tuple(_checks()))


def _checks() -> Iterator[Check]:
    yield Check(
        name="Libraries", status="ok", detail=", ".join(f"{name} {found}" for name, found in versions().items())
    )
    yield from (Check(name="Libraries", status="fault", detail=f.what, fix=f.fix) for f in check_versions())
    try:
        hardware = detect()
    except UsageError as error:
        hardware = this_cpu()
        fix = error.fix if "doctor" not in error.fix else _NO_GPU_FIX
        yield Check(name="Devices", status="fault", detail=f"{error.what} {error.evidence}", fix=fix)
    else:
        yield _devices(hardware)
    yield _compiler(hardware)
    if shutil.which("nvidia-smi"):
        yield _run(
            "Driver",
            ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"],
            "Reinstall the NVIDIA driver.",
        )
    yield _python(
        "4-bit product", _FOUR_BIT, "Reinstall it for this CUDA: pip install --force-reinstall --no-deps bitsandbytes"
    )
    install = "In your checkout: pip install -c constraints.txt '.[deepspeed]'"
    if find_spec("deepspeed"):
        yield _python("DeepSpeed", _DEEPSPEED, f"{install}; on a GPU it also needs CUDA_HOME to hold nvcc.")
    else:
        yield Check(name="DeepSpeed", status="absent", detail="only the zero strategies need it", fix=install)
    install = "In your checkout: pip install --no-build-isolation '.[flash-attn]'"
    if hardware.capability < 8:
        yield Check(name="flash-attn", status="absent", detail="of no use here: it needs an Ampere or newer GPU")
    elif hardware.flash_attn:
        yield _python(
            "flash-attn",
            _FLASH_ATTN,
            f"PyTorch's own kernel is used instead. Uninstall it, or build it for this torch. {install}",
        )
    else:
        yield Check(name="flash-attn", status="absent", detail="PyTorch's own kernel is used", fix=install)
    yield _cache()


def _devices(hardware: Hardware) -> Check:
    detail = f"{hardware}, {hardware.usable_gib:.1f} GiB usable, {'with' if hardware.native_bf16 else 'no'} native bf16"
    if hardware.kind == "cpu" and hardware.notes and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        return Check(name="Devices", status="fault", detail=" ".join(hardware.notes), fix=_NO_GPU_FIX)
    return Check(name="Devices", status="ok", detail=" ".join([f"{detail}.", *hardware.notes]))


def _compiler(hardware: Hardware) -> Check:
    if lacking := hardware.lacks_to_compile:
        return Check(name="Compiler", status="absent", detail="the plain kernels are used", fix=f"Install {lacking}.")
    return Check(name="Compiler", status="ok", detail="the fused kernels can be compiled")


def _cache() -> Check:
    fix = "Set FINETUNE_CACHE to a writable folder."
    try:
        folder = cache_folder("")
    except OSError as error:
        return Check(name="Cache", status="fault", detail=str(error), fix=fix)
    if not os.access(folder, os.W_OK):
        return Check(name="Cache", status="fault", detail=f"{folder} is read-only", fix=fix)
    return Check(name="Cache", status="ok", detail=f"{folder}, {shutil.disk_usage(folder).free / GIB:.0f} GiB free")


def _python(name: str, code: str, fix: str) -> Check:
    return _run(name, [sys.executable, "-P", "-c", code], fix)


def _run(name: str, command: list[str], fix: str) -> Check:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    said = (done.stderr if done.returncode else done.stdout).strip().rpartition("\n")[2]
    detail = re.sub(r";$", "", redact(said)) or f"exit code {done.returncode}"
    return Check(
        name=name, status="fault" if done.returncode else "ok", detail=detail, fix=fix if done.returncode else ""
    )
