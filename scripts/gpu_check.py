"""What only a GPU can show, on random weights and with no network: python scripts/gpu_check.py RESULT.json

Without a GPU, or with --miniature, every job is shrunk, and the figures mean nothing.
"""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import finetune
from finetune.guards.preflight import versions
from finetune.plan.hardware import cores, detect

ROOT = Path(__file__).parent.parent
BUDGET_SECONDS = 450
ONE_GPU = {"strategy": "single", "launch.processes": 1, "hardware": "auto"}


def cuda_tests():
    files = ["tests/train/test_gpu.py", "tests/model/test_kernels.py"]
    workers = min(cores() - 2, 12) if cores() > 3 else 0
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "-n", str(workers), "--timeout=120", *files]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return {"passed": done.returncode == 0, "output": done.stdout[-100_000:]}


def measure(recipe, overrides, length, miniature, usable_gib=None, uneven=False, baseline=None):
    """Random text in full blocks; or, with `uneven`, prompts and answers of any length up to that."""
    rng, overrides = random.Random(0), overrides | ONE_GPU | {"miniature": miniature, "data.max_length": length}
    size = min(length, 256) if miniature else length

    def digits(count):  # the stand-in tokenizer makes a token of each
        return "".join(rng.choices("1789", k=count))

    rows = [
        {"q": digits(rng.randint(8, size // 4)), "a": digits(rng.randint(8, size // 2))} if uneven else digits(size - 1)
        for _ in range(160)
    ]
    held = hold_all_but(usable_gib) if usable_gib and not miniature else None
    steps = 3 if miniature else 8
    try:
        found = finetune.bench(
            recipe, data=rows, overrides=overrides, steps=steps, random_weights=True, baseline=baseline
        )
    finally:
        if held:
            held.kill()
            held.wait()
    return found.model_dump(mode="json", exclude={"variants"})


def hold_all_but(usable_gib):
    """Another process takes the rest of the card, so the planner and the allocator both meet a small one."""
    code = (
        "import sys, torch; torch.zeros(1, device='cuda'); "
        f"spare = max(torch.cuda.mem_get_info()[0] - int({usable_gib} * 2**30), 0); "
        "held = torch.empty(spare, dtype=torch.uint8, device='cuda'); print(flush=True); sys.stdin.read()"
    )
    process = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


def main(path, miniature):
    mistral, two = "mistral7b_qlora_4x3080", {"train.batch_size": 2}
    checks = {
        "cuda_tests": cuda_tests,
        "mistral7b_qlora_in_10_gib": lambda: measure(mistral, two, 8192, miniature, usable_gib=9.7),
        "fp16_as_on_a_t4": lambda: measure(mistral, two | {"precision": "fp16"}, 4096, miniature, usable_gib=14.74),
        "qwen2_7b_lora_4096": lambda: measure(
            "qwen2_7b_lora_ddp", {"train.batch_size": 4, "train.recompute": "auto"}, 4096, miniature
        ),
        "against_trl": lambda: measure(
            mistral, {"train.batch_size": 2 if miniature else 16}, 1024, miniature, uneven=True, baseline="trl"
        ),
    }
    started, results = time.monotonic(), {"hardware": str(detect()), "versions": versions(), "miniature": miniature}
    for name, check in checks.items():
        try:
            results[name] = check() if time.monotonic() - started < BUDGET_SECONDS else {"error": "out of time"}
        except finetune.FinetuneError as error:
            results[name] = {"error": str(error)}
        results["seconds"] = time.monotonic() - started
        print(f"{results['seconds']:.0f} s: {name}: {results[name].get('error', 'done')}", flush=True)
        Path(path).write_text(json.dumps(results, indent=2))
    return all("error" not in results[name] and results[name].get("passed", True) for name in checks)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1], "--miniature" in sys.argv or detect().kind == "cpu"))
