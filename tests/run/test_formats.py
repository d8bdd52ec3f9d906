"""What users stored with format 1 opens in every later release. The files in `format1/` are never rewritten."""

import shutil
from pathlib import Path

import pytest

import finetune
from tests.support import assert_same_curve, steps_of


@pytest.fixture(autouse=True)
def stored(inline):
    shutil.copytree(Path(__file__).with_name("format1"), Path.cwd(), dirs_exist_ok=True)


@pytest.mark.parametrize("recipe", ["recipe.yaml", "stopped/config.yaml"])
def test_a_stopped_run_resumes_to_the_curve_it_would_have_had(recipe, capsys):
    run = finetune.train(recipe, overrides={"output": "stopped"})
    assert "Resuming after step 2" in capsys.readouterr().out
    assert_same_curve(steps_of(run.metrics), steps_of(finetune.Run("finished").metrics))


def test_a_finished_run_is_read_scored_and_exported():
    run = finetune.Run("finished")
    assert run.plan.method == "lora" and "4 steps" in str(run)
    assert finetune.eval(run).loss == pytest.approx(run.summary["eval_loss"], rel=1e-4)
    assert finetune.export(run, format="merged", to="merged").difference < 0.02
