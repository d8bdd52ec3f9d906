"""Time a few kernels on this machine: `python -m finetune.model.timing cpu|cuda DTYPE` prints the planner's `Rates`."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

import torch

from finetune.common.upstream import import_bitsandbytes
from finetune.data.packs import Segment
from finetune.model.kernels.layout import Layout, Scoring
from finetune.model.kernels.tiled import tiled_attention
from finetune.model.weights.quantized import TORCH
from finetune.plan.hardware import Rates

_SECONDS_EACH = 0.3
_CPU_LAUNCH_MICROSECONDS = 12


def measure(device: torch.device, dtype: torch.dtype) -> Rates:
    on_gpu = device.type == "cuda"
    # A CPU multiplies in 16 bits a hundred times slower where it has no instructions for them.
    tokens, width = (4096, 4096) if on_gpu else (1024, 768) if dtype == torch.float32 else (256, 256)
    x, weight = (torch.randn(rows, width, device=device).to(dtype) for rows in (tokens, 2 * width))
    hidden = x @ weight.T
    tflops = 4 * hidden.numel() * width / _seconds(lambda: (x @ weight.T, hidden @ weight), device) / 1e12
    # Larger than the caches, as a pass's activations are.
    streams = torch.ones(3, 1 << (25 if on_gpu else 23), device=device, dtype=dtype)
    memory_gbps = streams.nbytes / _seconds(lambda: torch.mul(*streams[:2], out=streams[2]), device) / 1e9
    rates = Rates(tflops=tflops, memory_gbps=memory_gbps, measured=True)
    return rates if on_gpu else _with_cpu_kernels(rates, weight, tokens // 2)


def _with_cpu_kernels(rates: Rates, weight: torch.Tensor, length: int) -> Rates:
    device, bnb = weight.device, import_bitsandbytes().functional
    q, k = (torch.randn(length, heads, 64, dtype=weight.dtype, requires_grad=True) for heads in (8, 4))
    layout = Layout((Segment(0, length),), "tiled", device)
    attention = _seconds(lambda: tiled_attention(q, k, k, layout, Scoring(0.1)).sum().backward(), device)
    packed = bnb.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    return rates.replace(
        attention_share=7 * length * q.numel() / attention / (rates.tflops * 1e12),
        nf4_gweights=weight.numel() / _seconds(lambda: bnb.dequantize_4bit(*packed), device) / 1e9,
        launch_microseconds=_CPU_LAUNCH_MICROSECONDS,
    )


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The median of as many runs as fit, after one that is not counted."""
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < _SECONDS_EACH:
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return sorted(times[1:])[(len(times) - 1) // 2]


if __name__ == "__main__":
    sys.stdout.write(measure(torch.device(sys.argv[1]), TORCH[sys.argv[2]]).model_dump_json() + "\n")
