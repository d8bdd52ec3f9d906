"""The fused experts and norms, and attention that is kept through recomputation, against the plain path."""

import pytest
import torch
from transformers.integrations import moe

from finetune.model.kernels import grouped, scans
from finetune.model.weights import quantized
from tests.gpu.live_bytes import LiveBytes
from tests.support import SYSTEM, engine_for, settings, tiny, warnings_of

ADAPTED = {"lora__targets": "all,experts", "lora__r": 4}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def started(kind, **keys):
    context, engine = engine_for(settings(kind, data__system=SYSTEM, guards__skip="rehearsal", **keys))
    torch.manual_seed(0)
    with torch.no_grad():
        for name, parameter in engine.network.trainable().items():
            if "lora_B" in name or "norm" in name:  # they start where a mistake would not show
                parameter.add_(0.05 * torch.randn_like(parameter))
    (pack,) = engine.local_packs(list(context.examples))
    return engine.network, pack


def gradients(network, pack, execution):
    network.configure(execution.replace(fits_recomputing=()))
    loss = network(pack).to_minimize
    return loss, *torch.autograd.grad(loss, list(network.trainable().values()))


def assert_same(found, expected):
    for ours, plain in zip(found, expected, strict=True):
        assert (ours - plain).norm() <= 1e-4 * plain.norm() + 1e-6


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("gpt_oss", {"method": "qlora", **ADAPTED}),
        ("mixtral", {"method": "full"}),
        slow("gpt_oss", {"method": "full"}),
        slow("qwen3_5_moe", {"method": "qlora"}),
        slow("qwen3_5_moe", {"method": "full"}),
        slow("glm4_moe", {"method": "lora8bit", **ADAPTED}),
        slow("nemotron_h", {"method": "lora", **ADAPTED}),
    ],
)
def test_fused_experts_have_the_gradients_of_the_plain_path(kind, keys):
    network, pack = started(kind, train__kernels="fused", **keys)
    fused, layers = network.execution, network.facts.layers
    assert "fused_experts" in fused.kernels and ("fused_norm" in fused.kernels) == (kind == "qwen3_5_moe")
    expected = gradients(network, pack, fused.with_kernels(()))
    sliced = {"recompute": layers, "mlp_slice": 64 if network.facts.has_mlp_module else None}
    for change in ({"recompute": 0}, {"recompute": layers, "keep_attention": True}, sliced):
        assert_same(gradients(network, pack, fused.replace(**change)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt_oss", "gemma2"])
def test_the_rehearsal_keeps_the_fused_kernels_of_a_mixture_and_of_gemma(kind):
    context, engine = engine_for(settings(kind, method="full", train__kernels="fused"))
    assert not warnings_of(context) and engine.network.execution == context.plan.execution
    assert {"rotary", "fused_experts" if kind == "gpt_oss" else "fused_norm"} <= set(context.plan.execution.kernels)


@pytest.mark.parametrize(("kernels", "recompute"), [("plain", 2), ("fused", 2), ("fused", 0)])
def test_an_expert_tensor_is_dequantized_once_in_each_direction(kernels, recompute, monkeypatch):
    network, pack = started("mixtral", method="qlora", train__kernels=kernels)
    calls, dequantize = [], quantized._Dense4bit.forward
    monkeypatch.setattr(quantized._Dense4bit, "forward", lambda *args: calls.append(1) or dequantize(*args))
    gradients(network, pack, network.execution.replace(recompute=recompute))
    assert len(calls) == 2 * 2 * 2  # layers, tensors and directions


def test_fused_experts_that_are_not_recomputed_keep_no_dense_weight():
    network, pack = started(
        "mixtral", model__name=tiny("mixtral", num_local_experts=64), method="qlora", train__kernels="fused"
    )
    assert network.execution.recompute == 0
    with LiveBytes() as live:
        _graph = network(pack)
    assert live.current < 4 * network.facts.fused_experts / 2


def test_the_weight_gradient_has_a_loop_for_cards_on_which_pytorch_has_none(monkeypatch):
    x, grad, ends = torch.randn(9, 8), torch.randn(9, 16), torch.tensor([4, 4, 9], dtype=torch.int32)
    expected = grouped.PYTORCH.outer(x, grad, ends)
    assert grouped._can_use_grouped_mm is moe._can_use_grouped_mm
    monkeypatch.setattr(grouped, "_can_use_grouped_mm", lambda *_: False)
    torch.testing.assert_close(grouped.PYTORCH.outer(x, grad, ends), expected)


@pytest.mark.slow
def test_a_kept_scan_is_not_run_a_third_time(monkeypatch):
    network, pack = started("qwen3_5")
    calls, scan = [], scans._delta_rule
    monkeypatch.setattr(scans, "_delta_rule", lambda *args: calls.append(1) or scan(*args))
    recomputed = network.execution.replace(recompute=network.facts.layers)
    expected = gradients(network, pack, recomputed.replace(keep_attention=False))
    assert len(calls) == 3 * network.facts.mixers.count
    assert_same(gradients(network, pack, recomputed.replace(keep_attention=True)), expected)
    assert len(calls) == (3 + 2) * network.facts.mixers.count


@pytest.mark.parametrize("share_prefix", [False, True])
def test_kept_attention_runs_once_and_has_the_same_gradients(share_prefix, monkeypatch):
    """SDPA stands in for the flash kernels, which need a card."""
    from finetune.model.kernels import attention

    network, pack = started("llama", train__share_prefix=share_prefix)
    calls, sdpa = [], attention.KERNELS["sdpa"]
    monkeypatch.setitem(attention.KERNELS, "varlen", lambda *args: calls.append(1) or sdpa(*args))
    recomputed = network.execution.replace(recompute=2, attention="varlen")
    expected = gradients(network, pack, recomputed)
    assert len(calls) == 4
    assert_same(gradients(network, pack, recomputed.replace(keep_attention=True, offload_activations=True)), expected)
    assert len(calls) == 4 + 2
