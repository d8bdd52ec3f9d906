import json
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas
import pytest
from scipy import stats

import finetune
from finetune.run import row_scores
from finetune.run.folder import RunFolder
from finetune.scoring.verdict import Difference
from tests.support import command, settings, start, tickets, tickets_csv, wait_for_step, words, write_csv
from tests.trained import train

STORED = Path(__file__).with_name("format1")


def by_name(folder="runs"):
    return {Path(row["path"]).name: row for row in finetune.runs(folder)}


@pytest.mark.usefixtures("inline")
def test_runs_are_ranked_only_on_the_same_held_out_rows_and_show_only_what_differs():
    held_out = {"data__eval_fraction": 0.5, "train__max_steps": 3}
    good = train(output="runs/good", train__lr=5e-3, **held_out)
    slow = train(output="runs/deep/slow", train__lr=1e-4, **held_out)
    train(output="runs/other", train__lr=5e-3, train__seed=1, **held_out)

    rows = by_name()
    assert good.verdict.score < slow.verdict.score
    assert [(rows[name]["rank"], rows[name]["score"]) for name in ("good", "slow")] == [
        (1, good.verdict.score),
        (2, slow.verdict.score),
    ]
    assert rows["other"]["rank"] == 1 and rows["other"]["held_out"] != rows["good"]["held_out"]
    assert rows["slow"]["settings"] == {"train.lr": 1e-4, "train.seed": 0}
    assert rows["good"]["verdict"] == good.verdict.status
    assert sorted(pandas.DataFrame(finetune.runs()).status) == ["finished"] * 3
    (line,) = (line for line in str(finetune.runs()).splitlines() if "runs/deep/slow" in line)
    assert "B: 2 of 2" in line and "train.lr=0.0001" in line and "lora.r" not in line


@pytest.mark.usefixtures("inline")
def test_each_held_out_row_keeps_its_own_text_and_answer():
    run = train(data__path=tickets_csv(), data__eval_fraction=0.2, train__max_steps=2)
    right = {row["text"]: row["category"] for row in tickets()}
    rows = row_scores.read(run.path).rows
    assert len(rows) == run.verdict.rows == 24
    for row in rows:
        assert row.expected == right[row.prompt] and row.score == (row.prediction == row.expected)
    assert sum(row.score for row in rows) / 24 == pytest.approx(run.verdict.score)
    assert run.summary["doubted"] == []  # a model that has learned nothing doubts every label


@pytest.mark.usefixtures("inline")
def test_a_file_that_changed_under_its_name_is_a_difference_and_a_moved_run_still_works():
    train(output="runs/a", data__path=write_csv("rows.csv", tickets(20)), data__eval_fraction=0.2)
    train(output="runs/b", data__path=write_csv("rows.csv", tickets(20, 1)), data__eval_fraction=0.2)
    assert list(by_name()["a"]["settings"]) == ["data.path (content)"]

    before = by_name()["b"]
    shutil.move("runs/b", "moved")
    (after,) = finetune.runs("moved")
    assert (after["status"], after["score"], after["held_out"]) == ("finished", before["score"], before["held_out"])
    assert finetune.eval("moved").label_accuracy == before["score"]
    again = finetune.train("moved/config.yaml", overrides={"output": "again"}, quiet=True)
    assert (again.verdict.score, again.verdict.held_out) == (before["score"], before["held_out"])


def test_both_releases_folders_are_listed_without_torch():
    script = "import sys; from finetune.cli.main import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", script, "runs", STORED, "--json"], capture_output=True, check=True)
    rows = {Path(row["path"]).name: row for row in json.loads(done.stdout)}
    assert [rows[name]["status"] for name in ("finished", "stopped", "prompted")] == ["finished", "stopped", "finished"]
    assert rows["finished"]["score"] == json.loads((STORED / "finished/summary.json").read_text())["eval_loss"]
    assert rows["finished"]["held_out"] == rows["full_finished"]["held_out"] != rows["prompted"]["held_out"]
    assert rows["full_finished"]["settings"]["method"] == "full" and "lora.r" not in rows["full_finished"]["settings"]


@pytest.mark.parametrize("name", ["job.json", "summary.json", "model/finetune.json", "model/adapter_model.safetensors"])
@pytest.mark.parametrize("is_removed", [False, True])
def test_a_damaged_run_is_shown_as_such_beside_the_others(name, is_removed):
    for copy in ("sound", "broken"):
        shutil.copytree(STORED / "prompted", f"runs/{copy}")
    path = Path("runs/broken", name)
    path.unlink() if is_removed else path.write_bytes(path.read_bytes()[:-20])
    rows = by_name()
    assert (rows["sound"]["status"], rows["broken"]["status"], rows["broken"]["rank"]) == ("finished", "damaged", None)
    assert name in rows["broken"]["error"] and name in str(finetune.runs())


def test_a_name_stays_text_and_a_missing_folder_is_named():
    shutil.copytree(STORED / "finished", "runs/[red]a\x1b[2J\nb")
    assert "runs/[red]a\\x1b[2J\\nb " in str(finetune.runs())
    Path("runs/loop").symlink_to(Path("runs").absolute())
    assert len(finetune.runs()) == 1
    with pytest.raises(finetune.UsageError, match="nowhere is not a folder"):
        finetune.runs("nowhere")
    shutil.rmtree("runs")
    assert "no runs" in str(finetune.runs())


def test_a_run_is_live_for_as_long_as_a_process_holds_it():
    shutil.copytree(STORED / "stopped", "runs/a", ignore=shutil.ignore_patterns("summary.json"))
    with RunFolder(Path("runs/a")).locked():
        assert by_name()["a"]["status"] == "running"
    assert by_name()["a"]["status"] == "killed"


@pytest.mark.long
def test_a_real_run_is_stopped_by_a_file_and_then_killed():
    arguments = words(settings(output="runs/a", train__max_steps=100_000, guards__skip="rehearsal"))
    process = start(*arguments)
    wait_for_step(process, "runs/a", 1)
    assert by_name()["a"]["status"] == "running"
    RunFolder(Path("runs/a")).stop_file.touch()
    assert process.wait() == 128 + signal.SIGINT
    steps = finetune.Run("runs/a").summary["steps"]
    assert "stopped" in command("runs").stdout and Path(f"runs/a/checkpoints/step-{steps}").exists()

    process = start(*arguments)  # the old request does not stop it again
    wait_for_step(process, "runs/a", steps + 20)
    process.kill()
    process.communicate()
    assert by_name()["a"]["status"] == "killed"


@pytest.mark.parametrize("seed", range(20))
def test_whether_a_difference_is_more_than_chance_agrees_with_scipy(seed):
    rng = random.Random(seed)
    rows = rng.randrange(8, 200)
    first, second = ([float(rng.random() < share) for _ in range(rows)] for share in (0.5, 0.65))
    wins, losses = (sum(b - a == sign for a, b in zip(first, second, strict=True)) for sign in (1, -1))
    chance = stats.binomtest(wins, wins + losses).pvalue
    found = Difference.of([(each, 1) for each in first], [(each, 1) for each in second], "accuracy")
    assert found.is_more_than_chance == (chance < 0.05) and found.evidence.endswith(f"p = {chance:.2g}")

    first = [rng.random() for _ in range(rows)]
    second = [each + rng.gauss(-0.05, 0.3) for each in first]
    found = Difference.of([(each, 1) for each in first], [(each, 1) for each in second], "loss")
    assert found.is_more_than_chance == (stats.ttest_rel(first, second).pvalue < 0.05)
    assert (found.gain > 0) == (sum(second) < sum(first))
