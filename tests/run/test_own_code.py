"""A run holds its rewards and its template, knows them by their content, and may be moved."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import finetune
from finetune.data.tokens.chat import PLAIN
from finetune.scoring.callables import store_callable
from finetune.train import stages
from tests.run.running import stop_after, train
from tests.support import grpo, pairs, settings, start, steps_of, words, write_csv

NOTEBOOK = """
import functools, sys, types
import numpy as np
from finetune.scoring.callables import store_callable
{padding}
memo, WORDS, TABLE, options = {{}}, {{"sea", "gold", "ship"}}, np.arange({array}), types.SimpleNamespace(size={size})
class Judge:
    weight = {weight}
@functools.cache
def slow(text):
    return len(text)
def reward(completions):
    for text in completions:
        memo[text] = slow(text) + Judge.weight + TABLE[-1] + options.size + (text in WORDS)
    return [memo[text] for text in completions]
reward({called})
print(store_callable(reward))
"""


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.mark.slow
def test_a_function_is_the_same_after_a_restart_and_another_if_any_value_differs():
    def stored(number, **changes):
        values = {"padding": "", "array": 3, "size": 1, "weight": 1, "called": []} | changes
        Path(f"cell{number}.py").write_text(NOTEBOOK.format(**values))
        env = os.environ | {"PYTHONHASHSEED": str(number)}
        return subprocess.check_output([sys.executable, f"cell{number}.py"], env=env, text=True).strip()

    first = stored(1)
    assert stored(2, padding="\n\n", called=["sea"]) == first
    assert len({first, stored(3, array=4), stored(4, size=2), stored(5, weight=2)}) == 4
    exec(Path(first.partition(":")[0]).read_text(), names := {"__file__": first.partition(":")[0]})
    assert names["reward"](["sea"]) == [8]


def test_closures_over_numpy_values_are_told_apart():
    def near(target):
        return lambda completions: [-abs(len(each) - target) for each in completions]

    assert store_callable(near(np.int64(2))) != store_callable(near(np.int64(100)))


@pytest.fixture
def project():
    Path("project/lib").mkdir(parents=True)
    write_csv("project/rows.csv", pairs())
    Path("project/chat.jinja").write_text(PLAIN)
    Path("project/lib/own_scale.py").write_text("SCALE = 1")
    Path("project/reward.py").write_text(
        "from lib import own_scale as s\ndef f(completion_ids): return [s.SCALE * sum(i) % 5 for i in completion_ids]"
    )
    keys = {"data__path": "project/rows.csv", "model__chat_template": "project/chat.jinja", "data__eval_fraction": 0.2}
    return grpo(reward__functions="project/reward.py:f", output="project/run", train__max_steps=2, **keys)


def test_an_edited_module_is_another_job_and_the_run_keeps_its_own(inline, project):
    run = train(**project)
    reward = finetune.eval(run).reward
    Path("project/lib/own_scale.py").write_text("SCALE = -30")
    with pytest.raises(finetune.UsageError, match="another job"):
        train(**project)
    assert finetune.eval(run).reward == reward


def test_a_moved_run_and_a_copied_project_go_on_with_their_own_files(inline, project):
    expected = steps_of(train(**project).metrics)
    shutil.copytree("project", "copy")
    write_csv("project/rows.csv", pairs(seed=1))
    again = finetune.train("copy/run/config.yaml", overrides={"output": "again"}, quiet=True)
    assert steps_of(again.metrics) == expected

    Path("far/away").mkdir(parents=True)
    moved = Path("again").rename("far/away/run")
    for name in ("reward.py", "chat.jinja", "lib/own_scale.py"):
        Path("copy", name).unlink()
    assert finetune.eval(moved).reward is not None
    assert finetune.generate(moved / "checkpoints/step-1", "Hi", max_new_tokens=1) is not None
    for later in ("model", "checkpoints/step-2"):
        shutil.rmtree(moved / later)
    (moved / "summary.json").unlink()
    resumed = finetune.train(moved / "config.yaml", overrides={"output": moved}, quiet=True)
    assert steps_of(resumed.metrics) == expected


def test_a_failed_evaluation_is_made_up_for(inline):
    Path("reward.py").write_text(
        "import os\n"
        "def f(completion_ids, trainer_state):\n"
        "    f.calls = getattr(f, 'calls', 0) + 1\n"
        "    if os.path.exists('down') and f.calls > 2: raise OSError('down')\n"
        "    return [sum(ids) % 5 for ids in completion_ids]\n"
    )
    keys = grpo(reward__functions="reward.py:f", data__eval_fraction=0.3, eval__every=1, eval__keep_best=True)
    Path("down").touch()
    with pytest.raises(finetune.GuardError, match="down"):
        train(**keys, train__max_steps=2)
    assert "loss" in finetune.Run("run").metrics[-1]
    Path("down").unlink()
    resumed, whole = (train(**keys, train__max_steps=2, output=name) for name in ("run", "whole"))
    assert [line.get("eval_loss") for line in resumed.metrics] == [line.get("eval_loss") for line in whole.metrics]
    assert resumed.summary["saved_step"] == whole.summary["saved_step"]


@pytest.mark.slow
def test_a_reward_may_use_a_pool_and_one_that_hangs_is_named_and_the_run_saved():
    Path("reward.py").write_text(
        "import multiprocessing, time\n"
        "def score(ids): return sum(ids) % 5\n"
        "def pooled(completion_ids, trainer_state):\n"
        "    with multiprocessing.Pool(2) as pool:\n"
        "        pool.apply_async(time.sleep, (600,))\n"
        "        time.sleep(600 * (trainer_state.global_step == 3))\n"
        "        return pool.map(score, completion_ids)\n"
    )
    keys = grpo(reward__functions="reward.py:pooled", guards__stall_minutes=0.2, guards__skip="rehearsal")
    process = start(*words(settings(**keys, output="run")))
    assert "pooled did not return" in process.communicate()[1]
    assert process.returncode == 3 and Path("run/checkpoints/step-3").is_dir()


def test_trls_reward_functions_run_unchanged(inline):
    from trl.rewards import think_format_reward

    from finetune.data.rows.prompts import Question
    from finetune.data.tokens.replies import Reply
    from finetune.scoring.functions import Answer, call

    replies = Reply("Four", "Hm", text="<think>Hm</think>Four"), Reply("Four", text="Four")
    answers = [Answer(Question(0, "2+2?", "4", {}), "", reply, []) for reply in replies]
    assert call(think_format_reward, "think", answers) == [1, 0]
    Path("reward.py").write_text(
        "def f(completions, trainer_state, **_): return [trainer_state.epoch] * len(completions)"
    )
    run = train(**grpo(reward__functions=["reward.py:f", grpo()["reward.functions"]]))
    assert [line["reward/f"] for line in run.metrics] == pytest.approx([0, 1 / 3, 2 / 3, 1])


def test_a_tracker_has_one_run_with_its_true_status_and_no_prompt(inline, monkeypatch):
    import mlflow

    monkeypatch.setattr(os, "environ", {key: value for key, value in os.environ.items() if "MLFLOW" not in key})
    keys = {"track__mlflow": "experiment", "data__system": "A secret."}

    def tracked():
        (run,) = mlflow.search_runs(experiment_names=["experiment"], output_format="list")
        return run

    try:
        stop_after(2, **keys)
        assert tracked().info.status == "KILLED"
        with monkeypatch.context() as patch, pytest.raises(finetune.FinetuneError):
            patch.setattr(stages, "finish", Mock(side_effect=RuntimeError("broken")))
            train(**keys)
        assert tracked().info.status == "FAILED"
        assert train(**keys).summary["notes"] == [] and tracked().info.status == "FINISHED"
        parameters = tracked().data.params
        assert parameters["data.path"].endswith("pairs.csv") and "secret" not in str(parameters)
    finally:
        mlflow.set_tracking_uri(None)
