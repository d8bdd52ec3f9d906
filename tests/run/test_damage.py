"""Nothing on disk is trusted, and nothing of the user's is lost. `scripts/damage_sweep.py` tries every file."""

import os
import random
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import finetune
from finetune.cli.main import main
from finetune.common import hub, stored
from finetune.common.files import read_json, write_json
from finetune.train import rows
from scripts.damage_sweep import Project
from tests.run.running import stop_after, train
from tests.support import steps_of, tiny

pytestmark = pytest.mark.usefixtures("inline")


def test_a_sample_of_the_sweep(tmp_path):
    project = Project(tmp_path)
    cases = [case for case in project.cases() if case[2] == "resume" or case[3] == "finished"]
    named = [("finished/model/adapter_model.safetensors", "cut"), ("finished/job.json", "cut"), ("/ids", "cut")]
    named += [("stopped/metrics.jsonl", "changed"), ("stopped/checkpoints/step-3/state.json", "changed")]
    for ending, how in named:
        case = next(case for case in cases if str(case[0]).endswith(ending) and case[1:3] == (how, "resume"))
        assert project.try_case(*case, seed=0) == "right", case
    for case in random.Random(0).sample(cases, 6):
        assert project.try_case(*case, seed=0) in ("right", "refused"), case


def changed_base(folder):
    weights = load_file(Path(folder, "model.safetensors"))
    weights["model.layers.1.mlp.up_proj.weight"][3, 3] += 1
    save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})


def test_a_base_is_known_by_all_of_its_weights_wherever_it_is(monkeypatch, capsys):
    monkeypatch.setattr(hub, "_SAMPLED_BYTES", 8)  # as with a large model, the samples miss the change
    Path("project").mkdir()
    monkeypatch.chdir("project")
    keys = {"model__name": shutil.copytree(tiny(), "base"), "data__eval_fraction": 0.2}
    loss = train(**keys).summary["eval_loss"]
    monkeypatch.chdir("..")
    Path("project").rename("moved")
    assert finetune.eval("moved/run").loss == pytest.approx(loss, rel=1e-4)
    assert hub.locate("moved/run").folder == Path("moved/base").absolute()

    changed_base("moved/base")
    verbs = ["eval"], ["generate", "Hi", "--max-new-tokens=2"], ["export", "--format=adapter", "--to=out"]
    for verb, *words in verbs:
        assert main([verb, "moved/run", *words]) == 2 and "model.name=FOLDER" in capsys.readouterr().err
        assert main([verb, "moved/run", *words, f"model.name={tiny()}"]) == 0
    assert read_json(Path("out/adapter_config.json"))["base_model_name_or_path"] == str(tiny())
    monkeypatch.chdir("moved")
    with pytest.raises(finetune.UsageError, match="all of its weights"):
        train(**keys)


@pytest.mark.fast
def test_a_large_file_is_read_once_and_again_when_it_changes(monkeypatch):
    monkeypatch.setattr(stored, "_WORTH_REMEMBERING", 1)
    monkeypatch.setattr(stored, "_CLOCK_TICK_NS", 0)
    (path := Path("weights")).write_bytes(b"one")
    first, times = stored.digests_of([path]), path.stat()
    with monkeypatch.context() as patch:
        patch.delattr("hashlib.file_digest")
        assert stored.digests_of([path]) == first
    while path.stat().st_ctime_ns == times.st_ctime_ns:
        path.write_bytes(b"two")
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert stored.digests_of([path]) != first


def test_another_jobs_checkpoint_is_set_aside():
    train(output="other", train__seed=1, train__save_every=1)
    stop_after(2)
    shutil.copytree("other/checkpoints/step-3", "run/checkpoints/step-3")
    assert "resuming from step-2" in train().summary["notes"][0]


def test_keeping_the_best_may_begin_on_resume_and_a_damaged_best_is_never_the_model(monkeypatch):
    keys = {"train__max_steps": 8, "eval__every": 1, "data__eval_fraction": 0.2}
    losses = iter([9, 8, 7, 1, 5, 4, 3, 6, 6, 3])  # the last is for the verdict on step 6

    def evaluate_on(_engine, _objective, batches):
        loss = next(losses)
        return rows.Evaluated({"loss": loss}, {"loss": [(loss, 1)] * sum(map(len, batches))})

    monkeypatch.setattr(rows, "evaluate_on", evaluate_on)
    stop_after(6, eval__keep_best=False, **keys)
    stop_after(7, eval__keep_best=True, **keys)
    assert "Step 3 was the best so far, but was not kept" in finetune.Run("run").summary["notes"][0]
    weights = Path("run/checkpoints/step-6/weights-00000.safetensors")
    sound = weights.read_bytes()
    weights.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    with pytest.raises(finetune.UsageError, match=r"(?s)step-6/weights.* is damaged.*eval.keep_best=false"):
        train(eval__keep_best=True, **keys)
    weights.write_bytes(sound)
    assert train(eval__keep_best=True, **keys).summary["saved_step"] == 6


@pytest.mark.fires("saved_model", "learning_rate")
def test_a_run_that_moved_nothing_or_wiped_the_model_fails():
    with pytest.raises(finetune.GuardError, match="same as its base"):
        train(train__lr=1e-30)
    with pytest.raises(finetune.GuardError, match="wiped out"):
        train(output="wiped", method="full", train__lr=1e-4, train__weight_decay=1e4)
    assert not Path("run/model").exists()


@pytest.mark.fast
@pytest.mark.parametrize("name", ["job.json", "launch/deepspeed.json"])
def test_a_folder_with_a_file_of_one_of_our_names_is_not_ours(name):
    write_json(Path("run", name), {"mine": True})
    with pytest.raises(finetune.UsageError, match="not a run folder"):
        train()
    assert [path for path in Path("run").rglob("*") if path.is_file()] == [Path("run", name)]


def test_what_the_user_put_into_a_run_outlasts_a_rebuild():
    stop_after(1)
    Path("run/checkpoints/step-1/note.txt").write_text("mine")
    run = train(train__keep_checkpoints=1)
    curve = steps_of(run.metrics)
    for name in ("model/notes.txt", "model/README.md", "config.yaml"):
        Path("run", name).write_text("mine")
    assert finetune.generate(run, "Hi", max_new_tokens=1) is not None
    run.path.joinpath("summary.json").unlink()
    assert train().status == "finished" and Path("run/model/notes.txt").read_text() == "mine"
    assert sum(path.is_file() and path.read_bytes() == b"mine" for path in Path("run").rglob("*")) == 4

    shutil.rmtree("run/checkpoints")
    run.path.joinpath("summary.json").write_text("{")
    assert steps_of(run.metrics) == curve and finetune.generate(run, "Hi", max_new_tokens=1) is not None
    with pytest.raises(finetune.UsageError, match="No checkpoint is left"):
        train()


def test_a_place_that_cannot_be_written_loses_no_result(capsys):
    run = train(data__eval_fraction=0.2)
    Path("run/eval").write_text("not a folder")
    scores = finetune.eval(run)
    assert scores.loss and scores.predictions is None and "could not be written" in scores.notes[0]
    assert main(["export", "run", "--format=merged", "--to=run/eval/merged"]) == 2
    assert "could not be written" in capsys.readouterr().err
