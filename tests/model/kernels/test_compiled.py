"""The fused kernels through the real compiler. Other tests run the same source uncompiled."""

import re

import pytest
import torch
from torch._inductor.graph import GraphLowering

from finetune.launch.settings import environment
from finetune.model.kernels import registry, rotary
from finetune.model.kernels.compiled import Region
from finetune.prepare.topology import Topology
from tests.support import SYSTEM, assert_same_curve, curve, engine_for, job_for, loss_on, settings, warnings_of


@pytest.mark.slow
@pytest.mark.compiles
def test_each_region_is_compiled_once_into_one_function_and_learns_what_plain_does(monkeypatch):
    sources = []
    monkeypatch.setattr(GraphLowering, "save_output_code", sources.append)
    overrides = settings(method="qlora", data__system=SYSTEM, train__pack_tokens=90, train__recompute=1)
    context, engine = engine_for(overrides | {"train.kernels": "fused"})
    assert engine.network.execution == context.plan.execution
    assert not registry.compile_failure(registry.KERNELS)
    with torch.compiler.set_stance("fail_on_recompile"):
        found = curve(context, engine)
        loss_on(engine, context.objective, [list(context.examples)])
    assert_same_curve(found, curve(*engine_for(overrides)))
    # Three for the norm, two each for the MLP and the rotary embedding, and the softmax.
    assert [len(re.findall(r"^cpp_fused\w* = ", source, re.M)) for source in set(sources)] == [1] * 8


@pytest.mark.compiles
def test_a_region_that_does_not_compile_is_switched_off_with_the_reason(monkeypatch):
    def refuse(*_):
        raise torch._dynamo.exc.TorchDynamoException("no working compiler")

    monkeypatch.setattr(
        Region, "_compiled", property(lambda region: refuse if region is rotary.rotate else region.function)
    )
    monkeypatch.setattr(rotary.rotate, "failure", "")
    context, engine = engine_for(settings(train__kernels="fused"))
    (finding,) = warnings_of(context)
    assert "_rotate could not be compiled: no working compiler" in finding.evidence
    assert set(context.plan.execution.kernels) - set(engine.network.execution.kernels) == {"rotary"}


def test_compiled_code_is_kept_in_our_cache_unless_the_user_names_a_place(monkeypatch):
    job = job_for(settings())
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "/tmp/torchinductor_someone")  # as importing torch's compiler sets it
    assert environment(job, Topology())["TORCHINDUCTOR_CACHE_DIR"].endswith("/inductor")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "/scratch/compiled")
    assert environment(job, Topology())["TORCHINDUCTOR_CACHE_DIR"] == "/scratch/compiled"
