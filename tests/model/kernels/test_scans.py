"""The packed convolution and scans against their recurrences, a token at a time."""

import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from finetune.model.kernels import cuda_scans, scans
from finetune.model.kernels.layout import Layout
from tests.model.kernels.test_kernels import tree


def convolution(x, weight, bias, activation="silu"):
    padded = functional.pad(x.T, (weight.shape[1] - 1, 0))
    return getattr(functional, activation)(functional.conv1d(padded, weight[:, None], bias, groups=len(weight))).T


def delta_rule(q, k, v, g, beta):
    q, k = (functional.normalize(each, dim=-1).repeat_interleave(2, 1) for each in (q, k))
    state, outputs = v.new_zeros(4, k.shape[-1], v.shape[-1]), []
    for t in range(len(q)):
        state = state * g[t].exp()[:, None, None]
        state = state + k[t][..., None] * (beta[t][:, None, None] * (v[t][:, None] - k[t][:, None] @ state))
        outputs.append((q[t][:, None] @ state)[:, 0] * k.shape[-1] ** -0.5)
    return torch.stack(outputs)


def mamba2(x, dt, A, B, C, D):
    B, C = (each.repeat_interleave(2, 1) for each in (B, C))
    state, outputs = x.new_zeros(4, B.shape[-1], x.shape[-1]), []
    for t in range(len(x)):
        state = state * (dt[t] * A).exp()[:, None, None] + dt[t][:, None, None] * B[t][..., None] * x[t][:, None]
        outputs.append((C[t][:, None] @ state)[:, 0] + D[:, None] * x[t])
    return torch.stack(outputs)


def inputs_for(name, tokens, width):
    """Each with whether it has a row for every token. Two value heads share a key head."""
    values, keys, small = (
        (torch.randn(tokens, 4, width), True),
        lambda: (torch.randn(tokens, 2, width), True),
        torch.rand,
    )
    return {
        "convolution": [(torch.randn(tokens, 8), True), (torch.randn(8, 4), False), (torch.randn(8), False)],
        "delta_rule": [keys(), keys(), values, (-small(tokens, 4) / 8, True), (small(tokens, 4), True)],
        "mamba2": [values, (small(tokens, 4) / 4, True), (-small(4), False), keys(), keys(), (small(4), False)],
    }[name]


def assert_matches(module, name, prefix, rows, device="cpu", dtype=torch.float32, width=6, tolerance=2e-4):
    torch.manual_seed(0)
    segments = tree(prefix, rows)
    made, by_token = zip(*inputs_for(name, segments[-1].end, width), strict=True)
    inputs = [each.to(device).requires_grad_() for each in made]
    expected = []
    for segment in segments:
        path = torch.cat([torch.arange(part.start, part.end) for part in segment.path])
        own = [each[path] if has_rows else each for each, has_rows in zip(inputs, by_token, strict=True)]
        expected.append(globals()[name](*own)[-segment.length :])
    narrow = [each.to(dtype) if each.ndim == 3 or name == "convolution" else each for each in inputs]
    layout = Layout(segments, "tiled", torch.device(device))
    found = getattr(module, name)(*narrow, *["silu"] * (name == "convolution"), layout).float()
    expected, weights = torch.cat(expected), torch.randn_like(found)
    results = ([each, *torch.autograd.grad(each, inputs, weights)] for each in (found, expected))
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm() + 1e-5


NAMES = ["convolution", "delta_rule", "mamba2"]
layouts = (
    st.sampled_from([0, 2, 17]),
    st.lists(st.sampled_from([[1], [7], [16], [70], [1, 1, 20], [9, 2, 3]]), min_size=1, max_size=3),
)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=12)
@given(*layouts)
def test_a_state_follows_its_path_through_the_pack_and_no_other(name, prefix, rows):
    assert_matches(scans, name, prefix, rows)


def test_a_token_that_forgets_everything_costs_the_later_ones_no_digits():
    torch.manual_seed(0)
    q, k, v, g, beta = (each for each, _ in inputs_for("delta_rule", 100, 6))
    g[::20] = -3000
    found = scans.delta_rule(q, k, v, g, beta, Layout(tree(0, [[100]]), "tiled", torch.device("cpu")))
    expected = delta_rule(q, k, v, g, beta)
    assert (found - expected).norm() < 1e-5 * expected.norm()


def each_sequence(function, lengths, *tensors):
    parts = zip(*(each[0].split(lengths.tolist()) for each in tensors), strict=True)
    return torch.cat([function(*part) for part in parts])[None]


def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, activation=None):
    assert x.stride(1) == 1 and seq_idx.dtype == torch.int32
    return each_sequence(lambda x: convolution(x, weight, bias, activation), seq_idx[0].bincount(), x.mT).mT


def chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=False, cu_seqlens=None):
    assert use_qk_l2norm_in_kernel
    return each_sequence(delta_rule, cu_seqlens.diff(), q, k, v, g, beta), None


def mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, D=None, seq_idx=None):
    return each_sequence(lambda x, dt, B, C: mamba2(x, dt, A, B, C, D), seq_idx[0].bincount(), x, dt, B, C)


def install_stand_ins(monkeypatch, delta=chunk_gated_delta_rule):
    """The kernels need a GPU, so these have their signatures and their documented behaviour."""
    for module, functions in {
        "causal_conv1d": {"causal_conv1d_fn": causal_conv1d_fn},
        "fla.ops.gated_delta_rule": {"chunk_gated_delta_rule": delta},
        "mamba_ssm.ops.triton.ssd_combined": {"mamba_chunk_scan_combined": mamba_chunk_scan_combined},
    }.items():
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(**functions))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("prefix", [0, 17])
def test_the_arguments_for_cuda_kernels_describe_the_pack(name, prefix, monkeypatch):
    install_stand_ins(monkeypatch)
    monkeypatch.setattr("finetune.model.kernels.layout.KEYS_PER_CALL", 50)
    assert_matches(cuda_scans, name, prefix, [[7], [1], [9, 2, 3]] if prefix else [[7], [1], [9]])


@pytest.mark.cuda
@pytest.mark.parametrize("module", [scans, cuda_scans])
@pytest.mark.parametrize(("name", "package"), list(zip(NAMES, ["causal_conv1d", "fla", "mamba_ssm"], strict=True)))
def test_scans_on_a_gpu(module, name, package):
    if module is cuda_scans:
        pytest.importorskip(package)
    assert_matches(module, name, 17, [[7], [150], [9, 2, 3]], "cuda", torch.float16, width=64, tolerance=0.02)
