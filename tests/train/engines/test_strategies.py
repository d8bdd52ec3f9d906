"""Two real ranks, under every strategy and method, learn what one does. All cases share one process group."""

import json
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from finetune.hub import weight_files
from finetune.launch.processes.settings import environment
from finetune.prepare.topology import Topology
from finetune.run.checkpoints import optimizer_layout
from tests.support import ROOT, SYSTEM, assert_same_curve, curve, engine_for, job_for, settings, tiny

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("strategies")]

STRATEGIES = ("ddp", "zero2", "zero3", "zero3_offload")
# Eleven rows in steps of five: the third step has one example for two ranks, and small packs make passes unequal.
UNEVEN = {"train.pack_tokens": 70, "train.weight_decay": 0.1}
FUSED = {"train.kernels": "fused"}
CASES = {
    f"{strategy}-{method}": ("llama", {"strategy": strategy, "method": method})
    for strategy in STRATEGIES
    for method in ("qlora", "lora", "lora8bit", "full")
    if not (method == "lora8bit" and "zero3" in strategy)
} | {
    "zero3-bf16-qlora": (
        "llama",
        {"strategy": "zero3", "method": "qlora", "precision": "bf16", "train.recompute": "all"},
    ),
    "zero3_offload-bf16-full": ("qwen2", {"strategy": "zero3_offload", "method": "full", "precision": "bf16"}),
    "zero2-bf16": ("llama", {"strategy": "zero2", "precision": "bf16"}),
    "ddp-fp16": ("opt", {"strategy": "ddp", "method": "lora8bit", "precision": "fp16"}),
    "zero3-experts-full": ("mixtral", {"strategy": "zero3", "method": "full"}),
    "zero3-experts-qlora": ("mixtral", {"strategy": "zero3", "method": "qlora"}),
    "zero3-router-loss": ("mixtral", {"strategy": "zero3", "method": "full", "train.router_loss": 0.01}),
    "zero3-tokens": ("llama", {"strategy": "zero3", "model.chat_template": "chatml", "data.system": SYSTEM}),
    "zero3-tokens-tied": ("qwen2", {"strategy": "zero3", "model.chat_template": "chatml", "method": "qlora"}),
    "zero3-tokens-full": ("qwen2", {"strategy": "zero3", "model.chat_template": "chatml", "method": "full"}),
    "zero3-dora": ("llama", {"strategy": "zero3", "lora.dora": True, "lora.r": 3}),
    "zero3-dora-4bit": ("llama", {"strategy": "zero3", "lora.dora": True, "method": "qlora"}),
    "zero3-unpacked": ("gemma2", {"strategy": "zero3", "method": "full", "train.recompute": 1}),
    "zero3-head-bias": ("phi", {"strategy": "zero3", "method": "full"}),
    "zero3-fused-qlora": ("qwen2", FUSED | {"strategy": "zero3", "method": "qlora", "train.recompute": 1}),
    "zero3-fused-full": ("llama", FUSED | {"strategy": "zero3", "method": "full"}),
    "zero2-fused": ("llama", FUSED | {"strategy": "zero2"}),
    "ddp-fused-bf16": ("llama", FUSED | {"strategy": "ddp", "precision": "bf16"}),
    "zero3-gpt2": ("gpt2", {"strategy": "zero3"}),
    "zero3-8bit-adam": ("llama", {"strategy": "zero3", "method": "full", "train.optimizer": "adamw_8bit"}),
    "zero2-8bit-adam": ("llama", {"strategy": "zero2", "train.optimizer": "adamw_8bit"}),
}
# Written by the first, resumed by the second; None is a single process.
RESUMES = [
    *((None, f"{strategy}-lora") for strategy in STRATEGIES),
    *((f"{strategy}-full", None) for strategy in STRATEGIES),
    ("zero2-qlora", "zero3-qlora"),
    ("zero3-dora", "zero3-dora"),
    *((name, name) for name in ("zero3-8bit-adam", "zero2-8bit-adam", "zero3-bf16-qlora")),
]
# Deep enough to tell the block that is in use from a whole model that was never released.
DEEP = ("zero3-qlora", "zero3-lora", "zero3-full", "zero3-experts-qlora")
LAYERS = 6


def alone(name):
    kind, overrides = CASES[name]
    return settings(kind) | UNEVEN | overrides | {"strategy": "single"}


def tolerance(name):
    inexact = {"bf16": 0.03, "fp16": 0.005, "8bit-adam": 0.02, "router-loss": 0.01}
    return next((rel for part, rel in inexact.items() if part in name), 1e-4)


def launch(job, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    envs = [environment(job, Topology(port=port, rank=rank, ranks=2, local_rank=rank)) for rank in (0, 1)]
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-m", "tests.train.engines.ranks", folder]
        ranks = [subprocess.Popen(command, env=env, cwd=ROOT, stdout=log, stderr=log) for env in envs]
        for rank in ranks:
            rank.wait()


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    from finetune.train.save_state import save_checkpoint

    folder, cases = tmp_path_factory.mktemp("ranks"), {}
    context, engine = engine_for(alone("ddp-lora"))
    curve(context, engine, 2)
    save_checkpoint(engine, folder / "None.checkpoint", optimizer_layout("adamw", context.plan))

    def add(label, name, changes=(), **case):
        (folder / label).mkdir()
        job = job_for(alone(name) | CASES[name][1] | {"launch.processes": 2} | dict(changes), folder / label)
        cases[label] = {"job": job.model_dump_json(), **case}
        return job

    for name in CASES:
        job = add(name, name, save=str(folder / f"{name}.checkpoint"), memory=name.endswith(("-full", "3-lora")))
    for name in DEEP:
        deep = {"model.name": str(tiny(CASES[name][0], num_hidden_layers=LAYERS)), "guards.skip": "rehearsal"}
        add(f"deep-{name}", name, deep | {"train.max_steps": 1}, memory=True)
    for source, target in RESUMES:
        if target:
            add(f"{source}-to-{target}", target, resume=str(folder / f"{source}.checkpoint"))
    for name in ("ddp-lora", "zero2-bf16", "zero2-lora", "zero3-bf16-qlora", "zero3_offload-lora"):
        add(f"poisoned-{name}", name, poison=True)
    (folder / "cases.json").write_text(json.dumps(cases))
    launch(job, folder)

    def result(label, rank=0):
        path = folder / f"{label}.{rank}.json"
        assert path.exists(), f"the group ended before this case:\n{(folder / 'log').read_text()[-4000:]}"
        found = json.loads(path.read_text())
        return found | {"folder": folder, "plan": json.loads(cases[label]["job"])["plan"]}

    return result


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_equal_one(group, name):
    from finetune.train.finish import finish

    found, (context, engine) = group(name), engine_for(alone(name))
    assert (found["world_size"], found["fell_back"]) == (2, False)
    assert_same_curve(found["curve"], curve(context, engine), tolerance(name))
    assert group(name, rank=1)["curve"] == found["curve"]
    assert found["eval_loss"] == pytest.approx(engine.evaluate(iter([list(context.examples)[:3]])), rel=tolerance(name))
    finish(context, engine)
    saved, expected = (
        load_file(weight_files(model)[0]) for model in (found["folder"] / name / "model", context.folder.model)
    )
    assert saved.keys() == expected.keys()
    # Adam turns rounding noise in a gradient that is zero in theory into a full step, so the typical value is compared.
    assert torch.cat([(saved[key] - expected[key]).abs().flatten() for key in saved]).median() < tolerance(name) / 50


@pytest.mark.parametrize(("source", "target"), RESUMES)
def test_a_checkpoint_resumes_under_another_strategy(group, source, target):
    from finetune.train.save_state import load_checkpoint

    if target:
        resumed = group(f"{source}-to-{target}")["curve"]
    else:
        context, engine = engine_for(alone(source))
        load_checkpoint(engine, group(source)["folder"] / f"{source}.checkpoint")
        resumed = curve(context, engine)
    assert_same_curve(resumed, group(target or source)["curve"][2:])


@pytest.mark.parametrize("name", DEEP)
def test_zero3_has_released_its_weights_by_the_end_of_a_forward_pass(group, name):
    memory = group(f"deep-{name}")["memory"]
    assert memory["held"] == pytest.approx(memory["whole"] / 2, rel=0.01)
    table = 768 * 64 * 4
    block = (memory["whole"] - 2 * table) / LAYERS
    assert memory["after_forward"] < LAYERS / 2 * block + table * ("full" in name)  # and the head's gradient


@pytest.mark.parametrize("name", ["zero3-lora", "zero3-full", "zero3-experts-full"])
def test_an_unquantized_model_loads_straight_into_shards(group, name):
    assert group(name)["loaded"] == group(name, rank=1)["loaded"] == 0


@pytest.mark.parametrize("name", ["ddp-full", "zero2-full", "zero3-full", "zero3-lora"])
def test_the_plan_predicts_sharded_state(group, name):
    found, planned = group(name)["memory"], group(name)["plan"]["memory"]
    own_master = found["held"] * (name == "ddp-full")  # in fp32 the weights are their own masters
    assert found["held"] == pytest.approx((planned["weights_gib"] + planned["adapters_gib"]) * 2**30, rel=0.01)
    assert found["optimizer"] - own_master == pytest.approx(planned["optimizer_gib"] * 2**30, rel=0.01)


@pytest.mark.parametrize("name", ["ddp-lora", "zero2-bf16", "zero2-lora", "zero3-bf16-qlora", "zero3_offload-lora"])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_nan_on_one_rank_is_applied_on_none(group, name, rank):
    found = group(f"poisoned-{name}", rank)
    assert (found["poisoned_step_applied"], found["poison_moved_weights"], found["recovered"]) == (False, False, True)
