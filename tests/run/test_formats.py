"""What users stored with format 1 opens in every later release.

Release ad99635 wrote the folders in `format1/`, from `recipe.yaml`. Their paths were made relative, and they are never
rewritten.
"""

import re
import shutil
from pathlib import Path

import pytest

import finetune
from finetune.config.compose import compose
from finetune.files import read_json, write_json
from finetune.prepare.pipeline import prepare
from finetune.prepare.topology import Topology
from finetune.run import identity
from tests.support import assert_same_curve, steps_of

pytestmark = pytest.mark.fast

PREFIX = {"lora": "", "full": "full_"}


@pytest.fixture(autouse=True)
def stored(inline):
    shutil.copytree(Path(__file__).with_name("format1"), Path.cwd(), dirs_exist_ok=True)


def job(**overrides):
    return prepare(compose("recipe.yaml", overrides), Topology()).job()


@pytest.mark.parametrize("method", PREFIX)
@pytest.mark.parametrize("recipe", ["recipe.yaml", "{}stopped/config.yaml"])
def test_a_stopped_run_resumes_to_the_curve_it_would_have_had(recipe, method, capsys):
    prefix = PREFIX[method]
    run = finetune.train(recipe.format(prefix), overrides={"output": f"{prefix}stopped", "method": method})
    assert "Resuming after step 2" in capsys.readouterr().out
    assert_same_curve(steps_of(run.metrics), steps_of(finetune.Run(f"{prefix}finished").metrics))


@pytest.mark.parametrize("method", PREFIX)
def test_a_finished_run_is_read_scored_and_exported(method):
    run = finetune.Run(f"{PREFIX[method]}finished")
    assert run.plan.method == method and "4 steps" in str(run)
    assert finetune.eval(run).loss == pytest.approx(run.summary["eval_loss"], rel=1e-4)
    assert finetune.export(run, format="merged", to="merged").difference < 0.02


@pytest.mark.parametrize(("method", "name"), [("lora", "base-lora-55584f3c"), ("full", "base-full-e0ddf702")])
@pytest.mark.parametrize("kernels", ["auto", "fused"])
def test_a_job_keeps_the_default_folder_that_the_release_gave_it(method, name, kernels):
    assert job(method=method, **{"train.kernels": kernels}).output.name == name


def test_a_later_key_counts_only_where_it_differs_from_its_default(monkeypatch):
    monkeypatch.setattr(identity, "_FORMAT_1", re.compile(identity._FORMAT_1.pattern.replace("|seed", "")))
    assert "train.seed" not in job().identity
    assert job(**{"train.seed": 1}).identity["train.seed"] == 1


def test_a_key_that_the_folder_lacks_is_read_as_its_default(capsys):
    marker = read_json(Path("finished/job.json"))
    del marker["identity"]["train.seed"]
    write_json(Path("finished/job.json"), marker)
    finetune.train("recipe.yaml", overrides={"output": "finished"})
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(finetune.UsageError, match="train.seed: 0 there, 1 here"):
        finetune.train("recipe.yaml", overrides={"output": "finished", "train.seed": 1})


def test_a_folder_that_used_a_later_key_is_another_job():
    marker = read_json(Path("finished/job.json"))
    marker["identity"]["objective"] = "dpo"
    write_json(Path("finished/job.json"), marker)
    with pytest.raises(finetune.UsageError, match="objective: dpo there"):
        finetune.train("recipe.yaml", overrides={"output": "finished"})
