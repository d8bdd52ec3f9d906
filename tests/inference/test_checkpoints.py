"""A checkpoint serves wherever a run does, and a run says how to go on from it."""

import shlex
import shutil
from pathlib import Path

import pytest
import torch

import finetune
from finetune.cli.main import main
from finetune.config.keys import parse_overrides
from finetune.model.weights.shards import Checkpoint
from tests.run.running import stop_after, train
from tests.support import pairs, write_csv

pytestmark = pytest.mark.usefixtures("inline")


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("qwen2", {"method": "qlora", "model__chat_template": "chatml", "lora__dora": True}),
        ("qwen2", {"method": "full", "model__chat_template": "chatml", "precision": "bf16"}),
        ("gpt_oss", {"lora__targets": "all,experts"}),
        ("gemma3", {"method": "full"}),
    ],
)
def test_the_last_checkpoint_is_the_saved_model(kind, more):
    run = train(kind=kind, train__max_steps=2, **more)
    found, saved = Checkpoint(finetune.Run("run/checkpoints/step-2").model_path), Checkpoint(run.model_path)
    assert set(found) == set(saved) and all(torch.equal(found[name], saved[name]) for name in saved)
    assert finetune.generate("run/checkpoints/step-2", "sea", max_new_tokens=5) == run.generate("sea", max_new_tokens=5)


def test_a_stopped_runs_checkpoint_is_scored_exported_and_gone_on_from():
    job = {"data__eval_fraction": 0.3, "eval__every": 2, "train__keep_checkpoints": 1}
    stop_after(2, **job)
    checkpoint, held_out = "run/checkpoints/step-2", finetune.Run("run").metrics[-1]["eval_loss"]
    with pytest.raises(finetune.UsageError, match="checkpoints/step-2"):
        finetune.eval("run")
    assert finetune.eval(checkpoint).loss == pytest.approx(held_out, rel=1e-4)
    assert finetune.export(checkpoint, format="merged", to="merged").difference < 0.05
    assert train(**job).status == "finished" and not Path(checkpoint).exists()
    assert train(model__name=checkpoint, output="more", **job).metrics[0]["eval_loss"] == pytest.approx(
        held_out, rel=1e-4
    )
    with pytest.raises(finetune.UsageError, match="has kept: step-4"):
        finetune.generate("run/checkpoints/step-3", "sea")
    weights = next(Path("run/checkpoints/step-4").glob("weights-*"))
    shutil.copyfile(weights.with_name("state.json"), weights)
    with pytest.raises(finetune.UsageError, match="damaged"):
        finetune.generate("run/checkpoints/step-4", "sea")


def test_going_on_says_what_differs_and_more_steps_give_the_command():
    path = write_csv("own.csv", [{"In": row["prompt"], "Out": row["response"]} for row in pairs()])
    job = {"data__path": path, "data__prompt": "In", "data__response": "Out", "data__system": "Be brief."}
    train(**job)
    bare = {"model.name": "run", "data.path": path, "hardware": "cpu"}
    with pytest.raises(finetune.DataError, match="method=qlora") as refusal:
        finetune.plan(overrides=bare)
    kept = parse_overrides(shlex.split(refusal.value.fix.rpartition("add: ")[2]))
    assert kept == {"method": "lora", "data.prompt": "In", "data.response": "Out"}
    assert not any("taken over" in note for note in finetune.plan(overrides=bare | kept).notes)

    with pytest.raises(finetune.UsageError, match="holds another job") as refusal:
        train(**job, train__max_steps=7)
    assert main(shlex.split(refusal.value.fix.splitlines()[-1])[1:]) == 0
    more = finetune.Run("run-2")
    assert more.summary["steps"] == 3 and more.metrics[0]["loss"] < finetune.Run("run").metrics[0]["loss"]
    assert "data.system=&#39;Be brief.&#39;" in (more.path / "report.html").read_text()
