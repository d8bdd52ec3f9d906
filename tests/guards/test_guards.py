"""Each guard fires on the fault it is for, stays quiet on healthy runs, and can be switched off."""

import errno
import json
import re
import shutil
import threading
from collections import namedtuple
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import finetune
from finetune.common.findings import GUARDS
from finetune.data.packs import Segment
from finetune.guards import preflight
from finetune.model.kernels import attention, head
from finetune.model.kernels.layout import Layout
from finetune.model.network import Network
from finetune.plan import hardware
from finetune.plan.schema import Execution
from finetune.train import loop, stages
from finetune.train.engines.base import Engine
from tests.guards.firing import fires, train
from tests.support import (
    ROOT,
    SYSTEM,
    assert_same_curve,
    context_for,
    curve,
    engine_for,
    job_for,
    settings,
    steps_of,
    tiny,
)

pytestmark = pytest.mark.usefixtures("inline")


def damaged(change):
    shutil.copytree(tiny(), "damaged")
    weights = load_file(tiny() / "model.safetensors")
    change(weights)
    save_file(weights, "damaged/model.safetensors")
    return "damaged"


def after_build(monkeypatch, change):
    build = stages.build_network
    monkeypatch.setattr(stages, "build_network", lambda *args: (built := build(*args), change(built[0]))[0])


def in_steps(monkeypatch, steps, fault):
    """Calls `fault(engine)` for a hook, which is removed again after each of these steps."""
    step = Engine.step

    def faulty(engine, *args, **kwargs):
        hook = fault(engine) if engine.progress.step + 1 in steps else None
        outcome = step(engine, *args, **kwargs)
        if hook:
            hook.remove()
        return outcome

    monkeypatch.setattr(Engine, "step", faulty)


def nan_activations(engine):
    return engine.network.blocks[0].register_forward_hook(lambda *seen: seen[2] * torch.nan)


@pytest.mark.fast
def test_every_guard_has_a_test_in_which_it_fires():
    """The `fired` fixture holds each marked test to its word."""
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    markers = re.findall(r"pytest\.mark\.fires\(([^)]*)\)", tests)
    assert set(re.findall(r"\w+", " ".join(markers))) == set(GUARDS)


@pytest.mark.parametrize(
    ("method", "seed", "kind", "precision"),
    [
        pytest.param("qlora", 1, "llama", "bf16", marks=pytest.mark.fast),
        ("full", 2, "llama", "bf16"),
        ("qlora", 3, "mixtral", "fp32"),
        ("full", 4, "mixtral", "fp32"),
        ("lora", 5, "opt", "fp16"),
        ("lora8bit", 6, "opt", "fp16"),
        ("full", 7, "opt", "fp16"),
    ],
)
def test_healthy_runs_trip_nothing(method, seed, kind, precision):
    rate = 1e-3 if method == "full" else 1e-2
    run = train(kind, method=method, precision=precision, train__seed=seed, train__lr=rate, train__max_steps=8)
    assert (run.status, run.summary["findings"]) == ("finished", [])


@pytest.mark.fires("learning_rate", "context_length")
def test_settings_are_refused_before_any_weight_loads():
    assert "train.lr=1e-3" in fires("learning_rate", finetune.UsageError, train__lr=10).fix
    assert "data.max_length=512" in fires("context_length", finetune.UsageError, data__max_length=513).fix
    assert not Path("run").exists()
    assert train(data__max_length=513, guards__skip="context_length").status == "finished"


@pytest.mark.fires("fits", "host_memory")
def test_a_job_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(hardware, "host_memory_gib", lambda: 0.5)
    fires("fits", finetune.UsageError)
    fires("host_memory", finetune.UsageError, guards__skip="fits")


@pytest.mark.fires("disk", "shared_memory")
def test_small_disks_are_refused(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    fires("disk", finetune.UsageError)
    plan = finetune.plan("mistral7b_qlora_4x3080")
    assert [finding.guard for finding in preflight.check_machine(plan, Path())] == ["shared_memory"]


@pytest.mark.fires("versions")
def test_library_versions(monkeypatch):
    monkeypatch.setattr(preflight, "versions", lambda: {"peft": "0.9.0"})
    fires("versions", finetune.UsageError, match="peft 0.9.0")
    with pytest.raises(finetune.UsageError, match=r"pip install .*\[deepspeed\]"):
        train(strategy="zero2")


@pytest.mark.fires("missing_weights")
def test_missing_weights():
    model = damaged(lambda weights: weights.pop("model.layers.1.mlp.up_proj.weight"))
    fires("missing_weights", match="layers.1.mlp.up_proj", model__name=model)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda network: network.blocks[1].input_layernorm.float(), "layers.1.input_layernorm.weight"),
        (lambda network: network.base.model.rotary_emb.bfloat16(), "rotary_emb.inv_freq"),
        (
            lambda network: network.blocks[0].register_forward_hook(lambda *seen: seen[2].float()),
            "the input of model.layers.1",
        ),
    ],
)
@pytest.mark.fires("dtypes")
def test_the_audit_names_the_module_and_both_dtypes(monkeypatch, change, named):
    after_build(monkeypatch, change)
    evidence = fires("dtypes", match=named, precision="bf16").evidence
    assert "torch.bfloat16" in evidence and "torch.float32" in evidence


@pytest.mark.fires("untrained_tokens")
def test_untrained_tokens_and_their_fix():
    model = damaged(lambda weights: weights["model.embed_tokens.weight"][1].zero_())
    assert "model.new_tokens=</s>" in fires("untrained_tokens", model__name=model).fix
    assert train(model__name=model, model__new_tokens="</s>").status == "finished"


@cache
def sound_curve(precision):
    return curve(*engine_for(settings(data__system=SYSTEM, precision=precision, guards__skip="rehearsal")))


def leaking(q, k, v, layout, scoring):
    return attention.KERNELS["sdpa"](q, k, v, Layout([Segment(0, len(q))], "sdpa", q.device), scoring)


def blind_to_the_prefix(q, k, v, layout, scoring):
    orphans = [segment._replace(parent=None) for segment in layout.segments]
    return attention.KERNELS["sdpa"](q, k, v, Layout(orphans, "sdpa", q.device), scoring)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("path", ["Packed attention", "Sharing a prefix", "The chunked loss"])
@pytest.mark.fires("fast_paths")
def test_a_fast_path_that_disagrees_falls_back(monkeypatch, path, precision):
    sound = sound_curve(precision)
    if path == "The chunked loss":
        monkeypatch.setattr(head, "fit_transform", lambda *_: head.LogitTransform(scale=3))
    else:
        monkeypatch.setitem(attention.KERNELS, "tiled", leaking if path == "Packed attention" else blind_to_the_prefix)
    run = train(data__system=SYSTEM, precision=precision)
    (finding,) = run.summary["findings"]
    assert finding["guard"] == "fast_paths" and finding["what"].startswith(path)
    planned = finetune.plan(overrides=settings(data__system=SYSTEM, precision=precision)).execution
    assert run.plan.execution == planned != Execution(**run.summary["execution"])
    assert_same_curve(steps_of(run.metrics), sound, 1e-4 if precision == "fp32" else 0.03)


@pytest.mark.fires("gradients")
def test_a_layer_without_a_gradient(monkeypatch):
    after_build(
        monkeypatch, lambda network: network.blocks[1].mlp.register_forward_hook(lambda *seen: seen[2].detach())
    )
    fires("gradients", match="layers.1.mlp")


@pytest.mark.fires("non_finite")
def test_a_model_that_starts_non_finite():
    model = damaged(lambda weights: weights["model.norm.weight"].fill_(torch.nan))
    fires("gradients", match="not finite", model__name=model)
    fires("non_finite", model__name=model, guards__skip="rehearsal", train__save_every=1)


@pytest.mark.fires("rehearsal")
def test_a_save_that_does_not_read_back(monkeypatch):
    from finetune.train import rehearsal

    monkeypatch.setattr(
        rehearsal, "load_file", lambda path: {name: value + 1 for name, value in load_file(path).items()}
    )
    fires("rehearsal", match="do not read back")


@pytest.mark.fires("all_reduce")
def test_an_all_reduce_that_adds_wrongly():
    context = context_for(job_for(settings(launch__processes=2)))
    context.group.size, context.group.all_reduce = 2, lambda tensor: tensor
    with pytest.raises(finetune.GuardError, match="not 3") as raised:
        stages.check_group(context)
    assert raised.value.guard == "all_reduce"


def test_a_failed_all_reduce_is_retried_once_without_peer_to_peer(monkeypatch):
    from finetune.launch import session

    run_ranks, envs = session.run_ranks, []
    monkeypatch.setattr(session, "run_ranks", lambda *args: (envs.append(args[3]), run_ranks(*args))[1])

    def failing(_context):
        raise finetune.GuardError("No sum.", "Fix.", "Evidence.", "all_reduce")

    monkeypatch.setattr(stages, "check_group", failing)
    fires("all_reduce")
    assert envs == [{}, {"NCCL_P2P_DISABLE": "1"}]


def test_an_automatic_plan_tightens_itself_when_the_rehearsal_runs_out_of_memory(monkeypatch):
    sound, forward = train(output="sound"), Network.forward

    def cramped(network, *args):
        if torch.is_grad_enabled() and not network.execution.recompute:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
        return forward(network, *args)

    monkeypatch.setattr(Network, "forward", cramped)
    with pytest.raises(finetune.GuardError, match="(?s)ran out of memory.*train.pack_tokens"):
        train(train__recompute="none", train__pack_tokens=2048)
    run = train(train__pack_tokens=2048)
    assert run.plan.execution.recompute and "tighter plan" in run.summary["notes"][0]
    assert_same_curve(steps_of(run.metrics), steps_of(sound.metrics))


@pytest.mark.fires("weights_move", "saved_model")
def test_an_optimizer_that_moves_nothing():
    fires("weights_move", method="full", train__lr=1e-30)
    fires("saved_model", match="same as its base", method="full", train__lr=1e-30, guards__skip="weights_move")


def test_one_non_finite_step_is_skipped_and_shown(monkeypatch):
    in_steps(monkeypatch, {2}, nan_activations)
    run = train()
    assert [loss is None for loss, _ in steps_of(run.metrics)] == [False, True, False, False]
    assert run.summary["findings"][0]["guard"] == "non_finite"
    assert json.loads(Path("run/checkpoints/step-4/state.json").read_text())["updates"] == 3


def test_persistent_nan_names_step_and_rows_and_keeps_the_last_good_checkpoint(monkeypatch):
    in_steps(monkeypatch, range(3, 99), nan_activations)
    fires(
        "non_finite", match=r"step 5.*pairs.csv:\d", train__max_steps=9, train__save_every=1, train__keep_checkpoints=1
    )
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-2"]
    assert "keeps turning non-finite" in Path("run/report.html").read_text()


@pytest.mark.fires("divergence")
def test_divergence(monkeypatch):
    in_steps(
        monkeypatch,
        range(4, 99),
        lambda engine: engine.network.base.model.norm.register_forward_hook(lambda *seen: seen[2] * 30),
    )
    fires("divergence", match="step 8", train__max_steps=12, train__save_every=1, train__keep_checkpoints=1)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-3"]


@pytest.mark.fires("loss_scale")
def test_a_collapsing_loss_scale(monkeypatch):
    in_steps(
        monkeypatch,
        {2},
        lambda engine: next(iter(engine.network.trainable().values())).register_hook(lambda grad: grad + torch.inf),
    )
    fires("loss_scale", match="step 2", precision="fp16")


def test_a_full_disk_is_explained(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(loop, "save_checkpoint", full)
    with pytest.raises(finetune.GuardError, match="(?s)is full.*train.keep_checkpoints"):
        train()


@pytest.mark.fires("trainable")
def test_an_adapter_on_other_layers_than_were_planned(monkeypatch):
    """By these short names, peft adapts the routed experts too."""
    from finetune.model import build

    short = lambda _model, shape, _facts: [name.rpartition(".")[2] for name in shape.linears]  # noqa: E731
    with monkeypatch.context() as patch:
        patch.setattr(build, "_target_modules", short)
        fires("trainable", match="mlp.experts.gate_up_proj in 1 blocks, not 0", model__name=tiny("glm4_moe"))
    after_build(monkeypatch, lambda network: network.head.requires_grad_(True))
    fires("trainable", match="number of trainable values", output="other")


def test_check_runs_the_guards_and_trains_nothing(monkeypatch):
    assert finetune.check(overrides=settings(output="run"), quiet=True) == ()
    assert not Path("run").exists()
    after_build(monkeypatch, lambda network: network.head.double())
    with pytest.raises(finetune.GuardError, match="lm_head"):
        finetune.check(overrides=settings(), quiet=True)


def test_the_all_reduce_thread_works_on_its_ranks_own_card(monkeypatch):
    context, chosen = context_for(job_for(settings())), []
    context.group.device, full = torch.device("cuda", 3), torch.full
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: chosen.append((device, threading.current_thread())))
    monkeypatch.setattr(torch, "full", lambda *args, device: full(*args))
    assert not list(stages._check_all_reduce(context))
    ((device, thread),) = chosen
    assert device.index == 3 and thread is not threading.current_thread()


def test_running_out_of_memory_on_a_mig_slice_is_recognised(monkeypatch):
    def assertion(*_, **__):
        raise RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":1016')

    monkeypatch.setattr(Engine, "step", assertion)
    with pytest.raises(finetune.GuardError, match="ran out of memory"):
        train()
