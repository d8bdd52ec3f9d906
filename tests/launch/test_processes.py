"""The real command, with real ranks: signals, crashes, other launchers and several nodes."""

import json
import os
import re
import signal
import socket
from functools import cache
from pathlib import Path

import psutil
import pytest

import finetune
from tests.support import (
    FOUNDING_ON_SEVERAL,
    MINIATURE,
    alive,
    assert_same_curve,
    command,
    curve,
    engine_for,
    settings,
    start,
    steps_of,
    wait_for,
    wait_for_step,
    words,
)

pytestmark = pytest.mark.slow

# Enough for a job to be interrupted several times.
STEPS = 60


def job(**overrides):
    # For an endless job, `auto` would compile the fused kernels.
    defaults = {"output": "run", "train__max_steps": STEPS, "train__lr": 1e-4, "train__kernels": "plain"}
    return words(settings(**defaults | overrides))


@cache
def uninterrupted(steps):
    return curve(*engine_for(settings(train__max_steps=steps, train__lr=1e-4)))


def assert_finished(output="run", steps=STEPS, **summary):
    run = finetune.Run(output)
    assert [line["step"] for line in run.metrics] == list(range(1, steps + 1))
    assert_same_curve(steps_of(run.metrics), uninterrupted(steps))
    assert run.summary.items() >= ({"status": "finished"} | summary).items()


def ranks_of(family):
    return [member for member in family if "finetune.train.rank" in member.cmdline()]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_each_signal_saves_and_the_job_resumes_under_another_strategy():
    stages = [
        (signal.SIGTERM, {"strategy": "zero3", "launch__processes": 2}),
        (signal.SIGINT, {}),
        (signal.SIGUSR1, {}),
    ]
    for number, overrides in stages:
        process = start(*job(**overrides), env={"HF_TOKEN": "hf_" + "s" * 30})
        family = wait_for_step(process, "run", len(finetune.Run("run").metrics) + 2)
        listening = [each.laddr.ip for member in family for each in member.net_connections() if each.status == "LISTEN"]
        assert set(listening) <= {"127.0.0.1"} and len(ranks_of(family)) == overrides.get("launch__processes", 1)
        for member in [process, *family] if number == signal.SIGTERM else [process]:  # as a scheduler does
            member.send_signal(number)
        _, err = process.communicate()
        step = finetune.Run("run").summary["steps"]
        assert (process.returncode, alive(family)) == (128 + number, []), err
        assert f"step {step} is saved" in err and Path(f"run/checkpoints/step-{step}").is_dir()
    assert f"Resuming after step {step}" in command(*job(launch__processes=2)).stdout
    assert_finished(world_size=2, strategy="ddp")
    assert "auto" not in Path("run/launch/deepspeed.json").read_text() + Path("run/launch/accelerate.yaml").read_text()
    assert not any(b"hf_sss" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


def test_a_dead_rank_is_reported_once_and_ends_the_others():
    process = start(*job(launch__processes=2, train__max_steps=10**6))
    family = wait_for_step(process, "run", 1)
    next(rank for rank in ranks_of(family) if rank.environ()["RANK"] == "1").kill()
    _, err = process.communicate(timeout=30)
    assert (process.returncode, alive(family), finetune.Run("run").status) == (1, [], "failed")
    assert err.count("Error:") == 1 and "Rank 1 was killed" in err and "RAM" in err


@pytest.mark.fires("stall")
def test_a_stalled_rank_ends_in_stack_dumps(fired):
    process = start(*job(train__max_steps=10**6, guards__stall_minutes=0.1))
    family = wait_for_step(process, "run", 1)
    ranks_of(family)[0].suspend()
    _, err = process.communicate(timeout=60)
    assert (process.returncode, alive(family)) == (3, [])
    fired.update(re.findall(r"guards.skip=(\w+)", err))
    assert "most recent call first" in Path("run/logs/rank-0.log").read_text()


@pytest.mark.long
def test_two_runs_at_once_one_of_them_joining_torchruns_group():
    from finetune.common.rendezvous import loopback_store

    store = loopback_store()  # stands in for the agent's own, which would listen on every interface
    env = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    joined = [
        start(*job(output="joined", train__max_steps=3), env=env | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"
    ]
    command(*job(launch__processes=2, train__max_steps=3))
    assert [(process.communicate()[1], process.returncode) for process in joined] == [("", 0)] * 2
    assert_finished(steps=3, world_size=2)
    assert_finished("joined", steps=3, world_size=2)


def nodes(port, differently=(), **overrides):
    meeting = {"launch__nodes": 2, "launch__address": "127.0.0.1", "launch__port": port}
    return [
        start(*job(**meeting | overrides, launch__node_rank=rank), *(differently if rank else ())) for rank in (0, 1)
    ]


@pytest.mark.long
def test_a_lost_node_ends_the_other_and_the_job_resumes_on_fewer():
    first, second = nodes(free_port(), train__save_every=2)
    family = wait_for_step(first, "run", 5) + psutil.Process(second.pid).children(recursive=True)
    second.kill()
    _, err = first.communicate(timeout=60)
    assert first.returncode == 1 and "lost contact" in err
    wait_for(lambda: not alive(family), 10)
    command(*job())
    assert_finished(world_size=1)


def test_two_nodes_under_zero3():
    both = nodes(free_port(), strategy="zero3", train__max_steps=3)
    assert [(node.communicate()[1], node.returncode) for node in both] == [("", 0)] * 2
    assert_finished(steps=3, world_size=2, strategy="zero3")


@pytest.mark.fires("agreement")
def test_nodes_that_differ_are_refused_with_the_difference(fired):
    for node in nodes(free_port(), ["train.seed=1"]):
        _, err = node.communicate()
        assert node.returncode == 3 and "train.seed: 0 on rank 0, 1 on rank 1" in err
        fired.update(re.findall(r"guards.skip=(\w+)", err))


@pytest.mark.parametrize("recipe", [name for name in finetune.recipes() if name not in FOUNDING_ON_SEVERAL])
def test_a_recipe_for_one_device_trains_in_miniature(recipe, inline, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    run = finetune.train(recipe, overrides=MINIATURE, quiet=True)
    plan, real = run.plan, finetune.plan(recipe)
    assert (run.status, run.summary["steps"], run.summary["findings"]) == ("finished", 2, [])
    assert "random weights" in plan.notes[0] and (plan.method, real.world_size) == (real.method, 1)
    assert plan.precision.compute == real.precision.compute


def test_the_first_founding_job_as_its_user_ran_it():
    Path("qa.csv").write_text('Text\n"Q: Why? A: Because, that is why."\nQ: How? A: So.\n')
    arguments = (
        "recipe=mistral7b_qlora_4x3080 strategy=zero3_offload miniature=true data.path=qa.csv train.max_steps=1 --json"
    )
    assert (
        json.loads(command(*arguments.split()).stdout).items()
        >= {"strategy": "zero3_offload", "status": "finished"}.items()
    )


def test_trackers_with_the_real_libraries_offline():
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    env = {
        "WANDB_MODE": "offline",
        "MLFLOW_TRACKING_URI": Path("mlruns").absolute().as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
    }
    command(
        *job(train__max_steps=3, track__tensorboard=True, track__wandb="project", track__mlflow="experiment"), env=env
    )
    run = finetune.Run("run")
    losses = pytest.approx([line["loss"] for line in run.metrics])
    assert run.summary["notes"] == []
    assert [event.value for event in EventAccumulator("run/logs/tensorboard").Reload().Scalars("loss")] == losses
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", os.environ | env)
        client = MlflowClient(env["MLFLOW_TRACKING_URI"])
        (tracked,) = client.search_runs([client.get_experiment_by_name("experiment").experiment_id])
        assert [metric.value for metric in client.get_metric_history(tracked.info.run_id, "loss")] == losses
    assert b"grad_norm" in next(Path("run/logs/wandb").glob("offline-run-*/*.wandb")).read_bytes()
