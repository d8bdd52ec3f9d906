"""Kill runs with SIGKILL at random moments, and check that each ends on the uninterrupted curve with no process left.

python scripts/kill_test.py [KILLS] [SEED]
"""

import json
import math
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

STRATEGIES = {"single": 1, "ddp": 2, "zero3": 2}
STEPS_PER_KILL = 6


def start(output, strategy, steps):
    job = f"recipe=quickstart miniature=true hardware=cpu precision=fp32 eval.samples=0 train.max_steps={steps}"
    how = f"strategy={strategy} launch.processes={STRATEGIES[strategy]} train.save_every=1"
    command = [sys.executable, "-m", "finetune", *job.split(), *how.split(), f"output={output}"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def steps_in(output):
    path = output / "metrics.jsonl"
    lines = path.read_text().rpartition("\n")[0].splitlines() if path.exists() else []
    return [line for line in map(json.loads, lines) if "loss" in line]


def survivors(family):
    def running(member):
        try:
            return member.is_running() and member.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while (left := list(filter(running, family))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return left


def kill_once(output, strategy, steps, rng):
    """Returns what the run was doing."""
    goal, process = len(steps_in(output)) + rng.randint(1, 3), start(output, strategy, steps)
    moment = rng.choices(["starting", "stepping", "saving"], [1, 2, 2])[0]
    if moment == "starting":
        time.sleep(rng.uniform(0.5, 8))
    while moment != "starting" and process.poll() is None and len(steps_in(output)) < min(goal, steps):
        time.sleep(0.005)
    family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    if moment == "stepping":
        time.sleep(rng.uniform(0, 0.05))
    while moment == "saving" and process.poll() is None and not any(output.glob("checkpoints/.*.partial")):
        pass
    process.kill()
    assert process.wait() in (0, -9), f"the run failed by itself with exit code {process.returncode}"
    assert not survivors(family), "a process outlived its parent"
    return (
        "finished"
        if process.returncode == 0
        else "saving"
        if any(output.glob("checkpoints/.*.partial"))
        else moment.replace("saving", "stepping")
    )


def kill_and_resume(folder, kills, seed):
    """One job is killed again and again, under strategies in random order. Returns the number of kills."""
    rng, output = random.Random(seed), folder / "killed"
    order = [strategy for strategy, count in kills.items() for _ in range(count)]
    rng.shuffle(order)
    steps, done = STEPS_PER_KILL * len(order) + 20, 0
    assert start(folder / "whole", "single", steps).wait() == 0
    expected = steps_in(folder / "whole")
    for strategy in [*order, None]:
        if strategy:
            moment = kill_once(output, strategy, steps, rng)
            done += moment != "finished"
            print(f"{done}: {strategy}, killed while {moment}, {len(steps_in(output))} steps logged", flush=True)
        else:
            assert start(output, "single", steps).wait() == 0
        for found, wanted in zip(steps_in(output), expected, strict=strategy is None):
            assert found["step"] == wanted["step"]
            assert all(math.isclose(found[key], wanted[key], rel_tol=1e-4) for key in ("loss", "grad_norm")), (
                found,
                wanted,
            )
    return done


if __name__ == "__main__":
    total, seed = map(int, [*sys.argv[1:], *("50", "0")[len(sys.argv) - 1 :]])
    shares = {strategy: len(range(index, total, 3)) for index, strategy in enumerate(STRATEGIES)}
    with tempfile.TemporaryDirectory() as scratch:
        print(f"{kill_and_resume(Path(scratch), shares, seed)} kills, and the curve is the uninterrupted one.")
