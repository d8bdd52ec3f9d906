"""Time `finetune runs` on 500 copies of a finished run, and its page in a browser with 100,000 steps.

python scripts/runs_speed.py RUN
"""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

import finetune

COPIES = 500
STEPS = 100_000
ROUNDS = 5


def median_seconds(work) -> float:
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def lengthen(metrics: Path) -> None:
    first = next(line for line in map(json.loads, metrics.read_text().splitlines()) if "loss" in line)
    metrics.unlink()  # it is a link to the original's
    with metrics.open("w") as file:
        for step in range(1, STEPS + 1):
            file.write(json.dumps(first | {"step": step, "loss": random.random() + step**-0.2}) + "\n")


def main(run: Path, folder: Path) -> None:
    for number in range(COPIES):
        shutil.copytree(run, folder / str(number), copy_function=os.link, ignore=shutil.ignore_patterns("checkpoints"))
    command = [sys.executable, "-m", "finetune", "runs", folder]
    seconds = median_seconds(lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True))
    print(f"finetune runs on {COPIES} runs: {seconds:.2f} s")

    lengthen(folder / "0" / "metrics.jsonl")
    with finetune.ui(folder, port=0, background=True) as page, sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()

        def draw() -> None:
            tab.goto(page.url.replace("/?", "/run?path=0&"))
            tab.locator(".plot canvas").last.wait_for()

        print(f"the page of a run of {STEPS:,} steps: {median_seconds(draw):.2f} s")


if __name__ == "__main__":
    source = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory(dir=source.parent, prefix=".") as scratch:  # hard links need one file system
        main(source, Path(scratch))
