"""The rehearsal finds a kernel that is wrong, forward or backward, and switches that one off."""

import inspect
import sys
import types

import pytest
import torch

from finetune.data.packs import Segment
from finetune.guards import proof
from finetune.guards.proof import prove_sampler
from finetune.model.kernels import (
    accumulate,
    attention,
    gated_mlp,
    linear,
    norms,
    registry,
    residual_norm,
    rotary,
    scans,
    shared_lora,
    softmax,
)
from finetune.model.kernels.layout import Layout
from finetune.model.kernels.products import LoraProducts
from finetune.model.kernels.tiled import _TiledAttention
from finetune.model.sampling.generation import Request
from finetune.model.sampling.sampler import Sampler
from finetune.plan.schema import FUSED_KERNELS, PLAIN_KERNELS, in_order
from finetune.train.stages import get_ready
from tests.model.kernels.test_scans import chunk_gated_delta_rule, install_stand_ins
from tests.support import assert_same_curve, context_for, curve, engine_for, job_for, settings, warnings_of


def rehearsed(overrides, **execution):
    job = job_for(overrides | {"train.kernels": "fused", "train.max_steps": 2})
    context = context_for(job.replace(plan=job.plan.replace(execution=job.plan.execution.replace(**execution))))
    engine = get_ready(context).engine
    return context, engine, warnings_of(context)


def halve_gradient(monkeypatch, node, place):
    backward = node.backward

    def broken(ctx, *grads):
        results = list(backward(ctx, *grads))
        results[place] = None if results[place] is None else results[place] / 2
        return tuple(results)

    monkeypatch.setattr(node, "backward", staticmethod(broken))


def test_the_plan_and_the_registry_name_the_same_kernels():
    assert tuple(registry.KERNELS) == in_order([*registry.KERNELS, *PLAIN_KERNELS, *FUSED_KERNELS])


@pytest.mark.parametrize(
    ("kernel", "node", "place", "precision"),
    [
        ("linear", linear._FrozenLinear, 2, "fp32"),  # A's gradient, which is zero for as long as B is
        ("norm", norms._CpuRmsNorm, 0, "fp32"),
        ("shared_lora", shared_lora._SharedLora, 2, "fp32"),
        ("gated_mlp", gated_mlp._GatedDown, 1, "bf16"),
        ("residual_norm", residual_norm._AddNorm, 1, "fp32"),
        ("rotary", rotary._Rotary, 1, "fp16"),
    ],
)
@pytest.mark.slow
def test_a_broken_backward_pass_is_switched_off_alone(monkeypatch, kernel, node, place, precision):
    overrides = settings(precision=precision, train__max_steps=2)
    sound = curve(*engine_for(overrides | {"guards.skip": "rehearsal"}))
    halve_gradient(monkeypatch, node, place)
    # `shared_lora` would stand in for the broken `linear` everywhere.
    context, engine, (finding,) = rehearsed(overrides, **({"kernels": PLAIN_KERNELS} if kernel == "linear" else {}))
    assert finding.what.startswith(registry.KERNELS[kernel].title) and "the gradient of" in finding.evidence
    assert set(context.plan.execution.kernels) - set(engine.network.execution.kernels) == {kernel}
    assert_same_curve(curve(context, engine), sound, 1e-4 if precision == "fp32" else 0.03)


def test_a_broken_softmax_and_a_broken_accumulation_are_both_found(monkeypatch):
    cross_entropy = softmax.cross_entropy.function
    monkeypatch.setattr(softmax.cross_entropy, "function", lambda x, *more: (cross_entropy(x, *more), x.mul_(2))[0])
    backwards = registry.KERNELS["accumulate"]._replace(fast=lambda total, parts: accumulate.fused(total, parts[::-1]))
    monkeypatch.setitem(registry.KERNELS, "accumulate", backwards)
    context, engine, findings = rehearsed(settings(precision="bf16"))
    assert set(context.plan.execution.kernels) - set(engine.network.execution.kernels) == {"softmax", "accumulate"}
    assert len(findings) == 2


def test_a_kernel_that_ignores_the_adapter_is_found_although_the_adapter_starts_at_zero(monkeypatch):
    def overwrite(products, x, outputs):
        for base, output in zip(products._bases, outputs, strict=True):
            torch.mm(x, base.weight.T, out=output.flatten(0, -2))

    monkeypatch.setattr(LoraProducts, "finish", overwrite)
    _, engine, _ = rehearsed(settings())
    assert not {"shared_lora", "gated_mlp"} & set(engine.network.execution.kernels)


def test_a_broken_backward_pass_of_attention_falls_back_to_the_models_own(monkeypatch):
    halve_gradient(monkeypatch, _TiledAttention, 2)
    _, engine, (finding,) = rehearsed(settings())
    assert engine.network.execution.attention == "model" and "v_proj" in finding.evidence


def test_attention_falls_from_flash_attn_to_the_next_kernel_and_stays_packed(monkeypatch):
    """A flash_attn without that function, as version 4 is; and PyTorch's own kernel cannot run on a CPU."""
    monkeypatch.setitem(sys.modules, "flash_attn", types.ModuleType("flash_attn"))
    _, engine, findings = rehearsed(settings(), attention="flash_attn")
    assert [finding.what.split()[2] for finding in findings] == ["(flash_attn)", "(varlen)"]
    assert (engine.network.execution.attention, engine.network.execution.share_prefix) == ("sdpa", True)
    monkeypatch.setitem(attention.KERNELS, "varlen", attention.KERNELS["sdpa"])
    assert rehearsed(settings(), attention="flash_attn")[1].network.execution.attention == "varlen"


@pytest.mark.parametrize("overflowing", [("eager",), ("eager", "sdpa")])
def test_a_reference_that_is_not_finite_proves_nothing(monkeypatch, overflowing):
    halve_gradient(monkeypatch, rotary._Rotary, 0)
    context, engine = engine_for(settings(train__kernels="fused", guards__skip="rehearsal", method="full"))
    network = engine.network

    def observe(packs, scale):
        outputs = engine.observe(packs, scale)
        return outputs._replace(loss=torch.nan) if network.base.config._attn_implementation in overflowing else outputs

    findings = list(
        proof.prove_fast_paths(network, observe, proof.probe_examples(context.examples[0], network), "fp32")
    )
    assert len(findings) == 1 and "rotary" not in network.execution.kernels
    assert bool(network.execution.kernels) == ("sdpa" not in overflowing)


@pytest.mark.slow
def test_a_state_that_leaks_less_than_rounding_does_is_found(monkeypatch):
    def leaking(*inputs):
        *tensors, layout = inputs
        whole = Layout([Segment(0, layout.segments[-1].end)], "tiled", layout.device)
        return torch.lerp(scans.delta_rule(*inputs), scans.delta_rule(*tensors, whole), 0.01)

    monkeypatch.setitem(registry.KERNELS, "fla", registry.KERNELS["fla"]._replace(plain=leaking))
    _, engine, (finding,) = rehearsed(settings("qwen3_5", precision="bf16"))
    assert engine.network.execution.attention == "model" and "depends on another" in finding.evidence


@pytest.mark.slow
def test_an_installed_scan_kernel_is_used_only_if_it_keeps_examples_apart(monkeypatch):
    def ignoring_boundaries(*inputs, cu_seqlens, **options):
        return chunk_gated_delta_rule(*inputs, cu_seqlens=cu_seqlens[[0, -1]], **options)

    kernels = in_order([*PLAIN_KERNELS, "causal_conv1d", "fla"])
    install_stand_ins(monkeypatch, ignoring_boundaries)
    _, engine, (finding,) = rehearsed(settings("qwen3_5"), kernels=kernels)
    assert finding.what.startswith("fla") and engine.network.execution.kernels == kernels[:-1]
    assert engine.network.execution.attention == "tiled"


@pytest.mark.slow
@pytest.mark.parametrize("error", ["OutOfResources", "CompilationError"])
def test_a_kernel_that_triton_cannot_build_is_switched_off(error, monkeypatch):
    triton = pytest.importorskip("triton")

    def unbuildable(*_, **__):
        raise (
            triton.OutOfResources(2, 1, "shared memory")
            if error == "OutOfResources"
            else triton.CompilationError("", None)
        )

    install_stand_ins(monkeypatch, unbuildable)
    _, engine, (finding,) = rehearsed(settings("qwen3_5"), kernels=in_order([*PLAIN_KERNELS, "fla"]))
    assert error in finding.evidence and engine.network.execution.kernels == PLAIN_KERNELS


@pytest.mark.slow
def test_sampling_uses_fla_where_it_is_right_and_the_reference_never_does(monkeypatch):
    """transformers' own switch is made again, with a stand-in for fla that takes CPU tensors."""
    from transformers.integrations import hub_kernels
    from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

    in_pytorch, calls, scale = inspect.unwrap(modeling.torch_recurrent_gated_delta_rule), [], [1]

    def recurrent(q, k, v, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel):
        calls.append(1)
        output, state = in_pytorch(q, k, v, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel)
        return scale[0] * output, state

    install_stand_ins(monkeypatch)
    sys.modules["fla.ops.gated_delta_rule"].fused_recurrent_gated_delta_rule = recurrent
    monkeypatch.setitem(sys.modules, "fla", types.ModuleType("fla"))
    monkeypatch.setitem(hub_kernels._PACKAGE_SUPPORTED_DEVICES, "fla", ("cpu",))
    switch = hub_kernels.use_kernel_func_from_hub_with_fallback("fused_recurrent_gated_delta_rule", "fla")
    monkeypatch.setattr(modeling, "torch_recurrent_gated_delta_rule", switch(in_pytorch))

    context, engine, findings = rehearsed(
        settings("qwen3_5"), kernels=in_order([*PLAIN_KERNELS, "causal_conv1d", "fla"])
    )
    assert not findings and not list(prove_sampler(Sampler(engine.network, ()), context.examples[0], "fp32")) and calls
    scale[0], sampler = -1, Sampler(engine.network, ())
    (finding,) = prove_sampler(sampler, context.examples[0], "fp32")
    assert "installed scan kernels" in finding.what and not finding.fatal
    calls.clear()
    sampler.sample([Request([5, 6], 3)])
    assert not calls
