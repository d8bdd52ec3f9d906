"""The run folder, its checkpoints, and what may and may not continue in it."""

import json
import shutil
from pathlib import Path

import pytest

import finetune
from finetune.run.folder import RunFolder
from tests.run.running import stop_after, train
from tests.support import assert_same_curve, pairs, settings, steps_of, write_csv

pytestmark = pytest.mark.usefixtures("inline")


def snapshot():
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in Path("run").rglob("*")}


def test_the_folder_has_the_promised_files_and_fields():
    run = train(data__eval_fraction=0.2)
    assert {"config.yaml", "plan.json", "metrics.jsonl", "summary.json", "report.html", "checkpoints", "model"} <= {
        path.name for path in run.path.iterdir()
    }
    first, step, *_, last = run.metrics
    assert (first.keys(), first["step"], last["step"]) == ({"step", "eval_loss"}, 0, 4)
    assert step.keys() == {"step", "loss", "grad_norm", "lr", "tokens", "seconds"}
    assert (
        run.summary.items()
        >= {"format": 1, "status": "finished", "steps": 4, "world_size": 1, "strategy": "single"}.items()
    )
    assert min(run.summary[key] for key in ("tokens_per_second", "peak_memory_gib", "predicted_memory_gib")) > 0
    assert "peft" in (run.model_path / "README.md").read_text()


@pytest.mark.parametrize("method", ["lora", "full"])
def test_its_config_repeats_the_run_from_anywhere(monkeypatch, method):
    run = finetune.train(data=pairs(), overrides=settings(method=method, data__system="No: ${x}, 007"), quiet=True)
    monkeypatch.chdir(run.model_path)
    assert steps_of(finetune.train(run.path / "config.yaml", quiet=True).metrics) == steps_of(run.metrics)


def test_another_job_is_refused_and_nothing_is_touched():
    train()
    before = snapshot()
    with pytest.raises(finetune.UsageError, match=r"(?s)another job.*train.lr: 0.001 there, 0.002 here.*data.path"):
        train(train__lr=2e-3, data__path=write_csv("other.csv", pairs(seed=1)))
    assert train().status == "finished"
    assert snapshot() == before


def test_a_folder_of_other_things_is_refused():
    Path("run").mkdir()
    Path("run/thesis.txt").write_text("mine")
    with pytest.raises(finetune.UsageError, match="not a run folder"):
        train()


def test_a_second_process_is_refused():
    with RunFolder(Path("run")).locked(), pytest.raises(finetune.UsageError, match="Another process"):
        train()


def test_how_a_job_runs_may_change_on_resume():
    stop_after(2)
    moved = shutil.copy(settings()["data.path"], "moved.csv")
    run = train(train__pack_tokens=30, train__recompute="all", train__save_every=1, data__path=moved)
    assert_same_curve(steps_of(run.metrics), steps_of(train(output="whole").metrics))
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step-3", "step-4"]


@pytest.mark.parametrize("damage", ["flipped", "cut", "no state"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage):
    stop_after(3, train__save_every=1)
    path = next(Path("run/checkpoints/step-3").glob("state.json" if damage == "no state" else "weights*"))
    path.write_bytes(path.read_bytes()[:-1] + b"\x55" if damage == "flipped" else path.read_bytes()[:100])
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    run = train()
    assert "resuming from step-2" in run.summary["notes"][0]
    assert steps_of(run.metrics) == steps_of(train(output="whole").metrics)


def test_8bit_optimizer_state_refuses_another_layout():
    stop_after(2, train__optimizer="adamw_8bit")
    with pytest.raises(finetune.UsageError, match="only with strategy=single or ddp"):
        train(train__optimizer="adamw_8bit", strategy="zero2")


def test_checkpoints_are_written_on_a_time_interval():
    train(train__save_minutes=1e-9, train__keep_checkpoints=9)
    assert len(list(Path("run/checkpoints").iterdir())) == 4


def test_a_format_from_the_future_is_refused():
    run = train()
    (run.path / "summary.json").write_text(json.dumps(run.summary | {"format": 2}))
    with pytest.raises(finetune.UsageError, match="newer finetune"):
        finetune.eval(run)


def test_evaluations_follow_the_schedule():
    run = train(data__eval_fraction=0.1, train__batch_size=2, train__max_steps=10, eval__per_epoch=2)
    assert [line["step"] for line in run.metrics if "eval_loss" in line] == [0, 3, 5, 8, 10]


def test_early_stopping_keeps_the_best_weights():
    noise = write_csv("noise.csv", [{"q": "zzz", "a": "qqq jjj"}])
    run = train(
        data__eval_path=noise,
        train__lr=1e-2,
        train__max_steps=40,
        eval__every=1,
        eval__patience=3,
        eval__keep_best=True,
    )
    losses = {line["step"]: line["eval_loss"] for line in run.metrics if line["step"] and "eval_loss" in line}
    best = min(losses, key=losses.get)
    assert (run.summary["saved_step"], run.summary["steps"]) == (best, best + 3)
    assert finetune.eval(run).loss == pytest.approx(losses[best], rel=1e-4)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_an_earlier_run_is_the_start_of_a_new_one(method):
    shared = {"method": method, "data__eval_fraction": 0.2}
    first = train(**shared, model__chat_template="chatml", **({"lora__r": 4} if method == "lora" else {}))
    second = train(**shared, output="second", model__name="run")
    assert second.metrics[0]["eval_loss"] == pytest.approx(first.summary["eval_loss"], rel=1e-4)
    assert finetune.eval(second).loss == pytest.approx(second.summary["eval_loss"], rel=1e-4)


def test_a_failing_callback_or_tracker_does_not_end_the_run(monkeypatch):
    from accelerate.tracking import TensorBoardTracker

    monkeypatch.setenv("MY_API_KEY", "hunter2hunter2")

    def failing(*_, **__):
        raise ConnectionError("refused for hunter2hunter2")

    monkeypatch.setattr(TensorBoardTracker, "log", failing)
    run = finetune.train(overrides=settings(track__tensorboard=True), callback=lambda line: 1 / 0, quiet=True)
    assert run.status == "finished" and len(run.summary["notes"]) == 2
    assert "hunter2" not in str(run.summary)


def test_a_sweep_goes_on_after_a_failure_ranks_its_jobs_and_skips_finished_ones():
    result = finetune.sweep(over={"train.lr": [1e-5, 10, 5e-3]}, overrides=settings(output="run"), quiet=True)
    assert [(job.values["train.lr"], job.status) for job in result.jobs] == [
        (5e-3, "finished"),
        (1e-5, "finished"),
        (10, "failed"),
    ]
    assert result.exit_code == 1 and "held-out loss" in str(result)
    before = snapshot()
    assert (
        finetune.sweep(over={"train.lr": [5e-3]}, overrides=settings(output="run"), quiet=True).jobs[0]
        == result.jobs[0]
    )
    assert snapshot() == before
