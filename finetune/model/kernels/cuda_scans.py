"""The functions of `scans.py` through the CUDA kernels of causal-conv1d, fla and mamba-ssm.

Those take the boundaries between sequences, but know no trees. So, as in attention, each segment is given a copy of
its ancestors, and only its own outputs are kept.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from finetune.model.kernels.layout import Call, Layout

_MAMBA_CHUNK = 128


class _Sequences(NamedTuple):
    """One call's, laid end to end."""

    cu_seqlens: Tensor
    seq_idx: Tensor
    """[1, tokens]: the number of each token's sequence."""
    tokens: Tensor | None
    """Their indices in the pack. None if they are the pack itself."""
    own: Tensor
    """The places of the tokens that are not copies."""


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, layout: Layout) -> Tensor:
    from causal_conv1d import causal_conv1d_fn

    def run(sequences: _Sequences, x: Tensor) -> Tensor:  # with boundaries, it needs the channels last in memory
        return causal_conv1d_fn(x.mT, weight, bias, seq_idx=sequences.seq_idx, activation=activation).mT  # type: ignore[no-any-return]

    return _on_sequences(run, layout, x.contiguous())


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, layout: Layout) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    def run(sequences: _Sequences, *inputs: Tensor) -> Tensor:
        return chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, cu_seqlens=sequences.cu_seqlens)[0]  # type: ignore[no-any-return]

    return _on_sequences(run, layout, q, k, v, g, beta)


def mamba2(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, layout: Layout) -> Tensor:
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    def run(sequences: _Sequences, x: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> Tensor:
        return mamba_chunk_scan_combined(x, dt, A, B, C, _MAMBA_CHUNK, D=D, seq_idx=sequences.seq_idx)  # type: ignore[no-any-return]

    return _on_sequences(run, layout, x, dt, B, C)


def _on_sequences(kernel: Callable[..., Tensor], layout: Layout, *inputs: Tensor) -> Tensor:
    """`kernel` takes and gives tensors of [1, tokens, ...]."""
    if "sequences" not in layout.indices:
        layout.indices["sequences"] = [_sequences(call, layout) for call in layout.calls]

    def run(sequences: _Sequences, *inputs: Tensor) -> Tensor:
        if sequences.tokens is None:
            return kernel(sequences, *(each[None] for each in inputs))[0]
        return kernel(sequences, *(each[sequences.tokens][None] for each in inputs))[0][sequences.own]

    keeps = layout.keeps_copies or not torch.is_grad_enabled()
    once = run if keeps else partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
    outputs = [once(sequences, *inputs) for sequences in layout.indices["sequences"]]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _sequences(call: Call, layout: Layout) -> _Sequences:
    lengths = [segment.context + segment.length for segment in call.segments]
    ends = np.cumsum(lengths)
    own = np.concatenate([np.arange(end - each.length, end) for end, each in zip(ends, call.segments, strict=True)])
    seq_idx = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)[None]
    return _Sequences(layout.send(np.array([0, *ends])), layout.send(seq_idx), call.key_order, layout.send(own))
