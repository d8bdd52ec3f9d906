"""Real ranks, under every strategy and method, learn what one does. The cases share two process groups."""

import json
import socket
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from finetune.common.hub import weight_files
from finetune.data.examples import Order
from finetune.launch.settings import environment
from finetune.messages.events import Assessed, Sampled, Searched
from finetune.prepare.topology import Topology
from finetune.run import sample_log
from finetune.run.checkpoints import optimizer_layout
from finetune.run.folder import RunFolder
from finetune.scoring.rewards import fetch_models
from finetune.train.stages import run_rank
from finetune.train.taught_rows import TaughtRows
from tests.objectives.tool_user import with_tools
from tests.reference import plain_pairs, plain_twin
from tests.seeing import few_images_csv, seeing
from tests.support import (
    FOUNDING_ON_SEVERAL,
    MINIATURE,
    ROOT,
    SYSTEM,
    assert_same_curve,
    context_for,
    curve,
    distill,
    engine_for,
    grpo,
    in_mxfp4,
    job_for,
    judged_csv,
    loss_on,
    settings,
    steps_of,
    take_reference,
    tickets_csv,
    tiny,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("strategies"), pytest.mark.timeout(1200)]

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
    "zero3-unpacked": ("bloom", {"strategy": "zero3", "method": "full", "train.recompute": 1}),
    "zero3-hybrid-full": ("qwen3_5", {"strategy": "zero3", "method": "full"}),
    "zero3-shared-keys": ("gemma4", {"strategy": "zero3", "train.recompute": "all"}),
    "zero3-adapted-experts": ("gpt_oss", {"strategy": "zero3", "method": "qlora", "lora.targets": "all,experts"}),
    "zero3-mxfp4": ("mxfp4", {"strategy": "zero3", "lora.targets": "experts"}),
    "zero3-head-bias": ("phi", {"strategy": "zero3", "method": "full"}),
    "zero3-fused-qlora": ("qwen2", FUSED | {"strategy": "zero3", "method": "qlora", "train.recompute": 1}),
    "zero3-fused-full": ("llama", FUSED | {"strategy": "zero3", "method": "full"}),
    "zero2-fused": ("llama", FUSED | {"strategy": "zero2"}),
    "ddp-fused-bf16": ("llama", FUSED | {"strategy": "ddp", "precision": "bf16"}),
    "zero3-stored-4bit": ("4bit", {"strategy": "zero3", "method": "qlora"}),
    "zero3-images": ("seeing qwen3_vl", {"strategy": "zero3", "method": "full"}),
    "zero2-images": ("seeing gemma3", {"strategy": "zero2", "method": "qlora"}),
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
SHARDED_STATE = ("ddp-full", "zero2-full", "zero3-full", "zero3-lora")
POISONED = ("ddp-lora", "zero2-bf16", "zero2-lora", "zero3-bf16-qlora", "zero3_offload-lora")
# Three does not divide these tensors, so their shards are padded.
ON_THREE = ("ddp-qlora", "zero2-full", "zero3-qlora", "zero3-full", "zero3_offload-lora")
PAIRS = ("ddp-lora", "zero3-qlora", "zero3-full", "zero3-tokens-tied", "zero3-unpacked")
PREFERENCES = {"dpo": "zero3-full", "kto": "zero3-qlora", "simpo": "zero2-lora", "orpo": "ddp-lora"}
FOR_PAIRS = {"train.max_steps": 3, "train.schedule": "constant", "train.weight_decay": 0, "data.system": SYSTEM}
SIBLINGS = (
    "-lora",
    "-lora8bit",
    "ddp-full",
    "2-qlora",
    "offload-qlora",
    "offload-full",
    "8bit-adam",
    "-tied",
    "-gpt2",
    "-bias",
    "stored-4bit",
    "-loss",
    "-mxfp4",
    "fused-full",
)
STORED_4BIT = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
LABELLED = {"data.path": str(tickets_csv()), "data.eval_fraction": 0.1, "guards.skip": "rehearsal"}
# Whole runs. The third step has one prompt for two ranks, and under zero2 some steps have no pass to make.
WHOLE = {
    "grpo-ddp": ("ddp-lora8bit", grpo(rollout__kl=0.1, data__eval_fraction=0.1, train__batch_size=3)),
    "grpo-zero2": ("zero2-full", grpo(train__batch_size=1, train__max_steps=6, guards__skip="rehearsal")),
    "grpo-zero2-kl": ("zero2-qlora", grpo(rollout__kl=0.1, guards__skip="rehearsal")),
    "distill-written": ("zero3-full", distill(teacher__answers="teacher", rollout__max_tokens=6)),
    "distill-sampled": ("zero2-lora", distill(teacher__answers="student", rollout__samples=2, rollout__max_tokens=6)),
    "grpo-tools": ("ddp-lora", with_tools(train__batch_size=3, train__max_steps=2)),
    "samples": ("zero3-qlora", {"eval.samples": 2, "guards.skip": "rehearsal", "train.lr": 1e-2}),
    "labels-search": ("ddp-lora", LABELLED | {"train.lr": "search", "train.max_steps": 12}),
    "labels-search-on-shards": ("zero3-full", LABELLED | {"train.lr": "search", "train.max_steps": 9}),
}
LOADED = {"zero3-qlora": None, "zero3_offload-qlora": STORED_4BIT, "zero3-experts-qlora": None}
UNREHEARSED = {"guards.skip": "rehearsal"}


def alone(name):
    kind, overrides = CASES[name]
    model = settings(model__name=in_mxfp4(tiny("gpt_oss"))) if kind == "mxfp4" else None
    if kind.startswith("seeing"):  # in most steps, one rank has no image
        model = settings(model__name=seeing(kind.split()[1]), data__path=few_images_csv(), data__image_size=64)
    model = model or (settings(model__name=tiny(quantization=STORED_4BIT)) if kind == "4bit" else settings(kind))
    return model | UNEVEN | overrides | {"strategy": "single"}


def sharded(name):
    return alone(name) | CASES[name][1]


def tolerance(name):
    inexact = {"bf16": 0.03, "fp16": 0.005, "8bit-adam": 0.02, "router-loss": 0.01}
    return next((rel for part, rel in inexact.items() if part in name), 1e-4)


class Launch:
    """Collects cases, runs them all in one process group, and is then called for a case's result."""

    def __init__(self, folder, ranks):
        self.folder, self.ranks, self.cases = folder, ranks, {}

    def add(self, label, overrides, recipe=None, **case):
        (self.folder / label).mkdir()
        if not recipe:
            overrides = overrides | {"launch.processes": self.ranks}
        with patch("finetune.prepare.pipeline.measured_rates", return_value=None):  # it takes a process for each dtype
            self.job = job_for(overrides, self.folder / label, recipe)
        fetch_models(self.job.reward_models)  # as the launcher does, since ranks download nothing
        self.cases[label] = {"job": self.job.model_dump_json(), **case}

    def run(self):
        (self.folder / "cases.json").write_text(json.dumps(self.cases))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        places = [Topology(port=port, rank=rank, ranks=self.ranks, local_rank=rank) for rank in range(self.ranks)]
        with (self.folder / "log").open("w") as log:
            command = [sys.executable, "-m", "tests.train.engines.ranks", self.folder]
            options = {"cwd": ROOT, "stdout": log, "stderr": log}
            for process in [subprocess.Popen(command, env=environment(self.job, place), **options) for place in places]:
                process.wait()
        return self

    def __call__(self, label, rank=0):
        path = self.folder / f"{label}.{rank}.json"
        assert path.exists(), f"the group ended before this case:\n{(self.folder / 'log').read_text()[-4000:]}"
        plan = json.loads(self.cases[label]["job"])["plan"]
        return json.loads(path.read_text()) | {"folder": self.folder, "plan": plan}


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    from finetune.train.save_state import save_checkpoint

    launch = Launch(tmp_path_factory.mktemp("ranks"), 2)
    with patch("finetune.prepare.pipeline.measured_rates", return_value=None):
        context, engine = engine_for(alone("ddp-lora"))
    curve(context, engine, 2)
    save_checkpoint(engine, launch.folder / "None.checkpoint", {"layout": optimizer_layout("adamw", context.plan)})
    saved = {source for source, _ in RESUMES}
    for name in CASES:
        save = {"save": str(launch.folder / f"{name}.checkpoint")} if name in saved else {}
        # The rehearsal is half of a case's time, and these have a close sibling that takes it.
        quick = UNREHEARSED if name.endswith(SIBLINGS) else {}
        launch.add(
            name, sharded(name) | quick, finish=True, memory=name in SHARDED_STATE, poison=name in POISONED, **save
        )
    for name in DEEP:
        deep = {"model.name": str(tiny(CASES[name][0], num_hidden_layers=LAYERS)), "train.max_steps": 1}
        launch.add(f"deep-{name}", sharded(name) | deep | UNREHEARSED, memory=True)
    for source, target in RESUMES:
        if target:
            checkpoint = str(launch.folder / f"{source}.checkpoint")
            launch.add(f"{source}-to-{target}", sharded(target) | UNREHEARSED, resume=checkpoint)
    for name in PAIRS:
        launch.add(f"pairs-{name}", sharded(name) | FOR_PAIRS | UNREHEARSED, pairs=True)
    for objective, name in PREFERENCES.items():
        launch.add(objective, sharded(name) | judged(objective) | ({} if objective == "dpo" else UNREHEARSED))
    for label, (name, keys) in WHOLE.items():
        launch.add(label, sharded(name) | keys, whole=True)
    for recipe in FOUNDING_ON_SEVERAL:
        # Its reward model is a real one, whose products in fp16 are slow on a CPU.
        few = {"rollout.samples": 2, "rollout.max_tokens": 4} if recipe.endswith("grpo") else {}
        launch.add(recipe, MINIATURE | few, recipe, whole=True)
    return launch.run()


@pytest.fixture(scope="module")
def three(tmp_path_factory, group):
    launch = Launch(tmp_path_factory.mktemp("three"), 3)
    for name in ON_THREE:
        launch.add(name, sharded(name) | UNREHEARSED)
    launch.add("resumed", sharded("zero3-full") | UNREHEARSED, resume=str(group.folder / "zero2-full.checkpoint"))
    for name in LOADED:
        deep = {
            "model.name": str(tiny(CASES[name][0], LOADED[name], num_hidden_layers=16, hidden_size=256)),
            "train.max_steps": 1,
        }
        launch.add(f"loading-{name}", sharded(name) | deep | UNREHEARSED, loading=True)
    launch.add("pairs", sharded("zero3-full") | FOR_PAIRS, pairs=True)
    return launch.run()


@pytest.mark.parametrize("name", ON_THREE)
def test_three_ranks_equal_one(three, name):
    assert three(name)["world_size"] == 3 and three(name, rank=2)["curve"] == three(name)["curve"]
    assert_same_curve(three(name)["curve"], curve(*engine_for(alone(name) | UNREHEARSED)))


def test_two_ranks_checkpoint_resumes_on_three(group, three):
    assert_same_curve(three("resumed")["curve"], group("zero2-full")["curve"][2:])


@pytest.mark.parametrize(("name", "ranks"), [*((name, 2) for name in PAIRS), ("zero3-full", 3)])
def test_another_objective_learns_what_it_does_in_plain_transformers(group, three, name, ranks):
    context, engine = engine_for(alone(name) | FOR_PAIRS | UNREHEARSED)
    model, parameters = plain_twin(context, engine)
    optimizer, order = torch.optim.AdamW(parameters.values(), 1e-3, weight_decay=0), Order(context.examples, 5, 0)
    expected = []
    for step in (1, 2, 3):
        loss, _ = plain_pairs(model, order.step(step))
        expected.append((loss, torch.nn.utils.clip_grad_norm_(parameters.values(), 1).item()))
        optimizer.step()
        optimizer.zero_grad()
    assert_same_curve((group(f"pairs-{name}") if ranks == 2 else three("pairs"))["curve"], expected)


def judged(objective):
    return {"objective": objective, "data.path": judged_csv(objective), "data.system": SYSTEM, "train.max_steps": 3}


@pytest.mark.parametrize("objective", PREFERENCES)
def test_two_ranks_learn_the_preferences_that_one_does(group, objective):
    context, engine = engine_for(alone(PREFERENCES[objective]) | judged(objective) | UNREHEARSED)
    take_reference(context, engine)
    assert_same_curve(group(objective)["curve"], curve(context, engine))


@pytest.mark.parametrize("recipe", FOUNDING_ON_SEVERAL)
def test_a_recipe_for_several_gpus_trains_in_miniature(group, recipe):
    found = group(recipe)
    assert (found["plan"]["strategy"], found["plan"]["precision"]["compute"]) == FOUNDING_ON_SEVERAL[recipe]
    run = RunFolder(found["folder"] / recipe)
    assert (len(steps_of(run.metrics())), found["warnings"]) == (2, []) and weight_files(run.model)


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_equal_one(group, name):
    from finetune.train.finish import finish

    found, (context, engine) = group(name), engine_for(alone(name) | UNREHEARSED)
    assert (found["world_size"], found["fell_back"]) == (2, False)
    assert_same_curve(found["curve"], curve(context, engine), tolerance(name))
    assert group(name, rank=1)["curve"] == found["curve"]
    assert found["eval_loss"] == pytest.approx(
        loss_on(engine, context.objective, [list(context.examples)[:3]]), rel=tolerance(name)
    )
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


@pytest.mark.parametrize("name", LOADED)
def test_while_it_loads_a_rank_holds_its_share_and_one_block(three, name):
    for rank in range(3):
        found = three(f"loading-{name}", rank)
        block = 4 * found["plan"]["facts"]["block_parameters"]
        assert found["peak"] <= 1.15 * (found["held"] + block) and found["held"] < 0.45 * found["whole"]


@pytest.mark.parametrize("label", WHOLE)
def test_two_ranks_sample_what_one_does(group, label, monkeypatch, tmp_path):
    monkeypatch.setattr(TaughtRows, "_cache", lambda _, work: tmp_path / work)  # or it would take the two ranks' work
    name, keys = WHOLE[label]
    context = context_for(job_for(alone(name) | keys))
    run_rank(context)
    two = RunFolder(group(label)["folder"] / label)
    assert_same_curve(steps_of(two.metrics()), steps_of(context.folder.metrics()))
    for found, expected in zip(sample_log.read(two.path), sample_log.read(context.folder.path), strict=True):
        assert found.pop("teacher_logprobs", []) == pytest.approx(expected.pop("teacher_logprobs", []), abs=1e-3)
        assert found == expected
    assert [line.get("eval_reward") for line in two.metrics()] == [
        line.get("eval_reward") for line in context.folder.metrics()
    ]
    events = context.mailbox.collect()
    expected = [[event.before, event.after] for event in events if isinstance(event, Sampled)]
    assert group(label)["samples"] == expected and all(before != after for before, after in expected)
    (assessed,) = (event for event in events if isinstance(event, Assessed))
    found = group(label)["verdict"]
    assert (found["status"], found["metric"]) == (assessed.verdict.status, assessed.verdict.metric)
    assert [found["score"], found["forgetting"]] == pytest.approx(
        [assessed.verdict.score, assessed.verdict.forgetting], abs=1e-3
    )
    assert group(label)["doubted"] == [row.origin for row in assessed.doubted]
    searched = {f"{t.lr}": t.loss for event in events if isinstance(event, Searched) for t in event.trials}
    assert group(label)["trials"] == pytest.approx(searched, rel=1e-3)
    assert bool(searched) == ("search" in label)
    assert label != "grpo-zero2" or 0 in [norm for _, norm in steps_of(two.metrics())]


@pytest.mark.parametrize("name", ["zero3-lora", "zero3-full", "zero3-experts-full", "zero3-qlora", "zero3-stored-4bit"])
def test_a_model_loads_straight_into_shards(group, name):
    assert group(name)["loaded"] == group(name, rank=1)["loaded"] == 0


@pytest.mark.parametrize("name", SHARDED_STATE)
def test_the_plan_predicts_sharded_state(group, name):
    found, planned = group(name)["memory"], group(name)["plan"]["memory"]
    own_master = found["held"] * (name == "ddp-full")  # in fp32 the weights are their own masters
    assert found["held"] == pytest.approx((planned["weights_gib"] + planned["adapters_gib"]) * 2**30, rel=0.01)
    assert found["optimizer"] - own_master == pytest.approx(planned["optimizer_gib"] * 2**30, rel=0.01)


@pytest.mark.parametrize("name", POISONED)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_nan_on_one_rank_is_applied_on_none(group, name, rank):
    found = group(name, rank)
    assert (found["poisoned_step_applied"], found["poison_moved_weights"], found["recovered"]) == (False, False, True)
