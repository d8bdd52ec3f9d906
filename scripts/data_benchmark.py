"""Time and memory of preparing chat rows, beside SFTTrainer: python scripts/data_benchmark.py [ROWS] [TRL_ROWS]"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from finetune.data.sources import SAMPLE

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Timed from reading the file until the trainer exists; imports and loading the model are left out, in trl's favour.
TRL = f"""
import sys, time, datasets, transformers
from trl import SFTConfig, SFTTrainer
model = transformers.AutoModelForCausalLM.from_pretrained({MODEL!r})
started = time.perf_counter()
rows = datasets.load_dataset("json", data_files=sys.argv[1], split="train", cache_dir=sys.argv[2])
SFTTrainer(model, SFTConfig(sys.argv[2], use_cpu=True, assistant_only_loss=True, report_to="none"), train_dataset=rows)
print(time.perf_counter() - started)
"""


def write_rows(path, count):
    rng, words = random.Random(count), SAMPLE.read_text().replace(",", " ").replace('"', "").split()
    with path.open("w") as file:
        for _ in range(count):
            turns = [
                {"role": role, "content": " ".join(rng.choices(words, k=rng.randint(8, 40)))}
                for role in ("user", "assistant")
            ]
            file.write(json.dumps({"messages": turns}) + "\n")
    return path


def ours(path):
    """The whole command's seconds, and the peak memory of all its processes, with shared pages counted once."""
    command = [sys.executable, "-m", "finetune", "data", f"model.name={MODEL}", f"data.path={path}", "--json"]
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"FINETUNE_CACHE": str(path.parent)})
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in (process, *process.children(recursive=True))))
        time.sleep(0.25)
    assert process.returncode == 0
    return f"{time.perf_counter() - started:.1f} s, {peak / 2**30:.2f} GiB"


if __name__ == "__main__":
    rows = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    trl_rows = int(sys.argv[2]) if len(sys.argv) > 2 else rows
    with tempfile.TemporaryDirectory() as scratch:
        files = {count: write_rows(Path(scratch, f"{count}.jsonl"), count) for count in (rows // 10, trl_rows, rows)}
        for count, path in files.items():
            print(f"finetune, {count:,} rows: {ours(path)}", flush=True)
        print(f"finetune, {rows:,} rows again: {ours(files[rows])}", flush=True)
        seconds = subprocess.run(
            [sys.executable, "-c", TRL, files[trl_rows], scratch], capture_output=True, check=True
        ).stdout
        print(f"SFTTrainer, {trl_rows:,} rows: {float(seconds.split()[-1]):.1f} s")
