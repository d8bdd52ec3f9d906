"""What only a GPU can show, on random weights and with no network: python scripts/gpu_check.py RESULT.json [CHECK…]

The most telling checks come first. Each runs in a process of its own, the result is written after each, and a failure
does not stop the rest. Run again, it goes on with the checks that have not passed. On a machine that has only torch,
bring the other packages with scripts/bundle_wheels.py. Without a GPU every job is shrunk, and the figures mean nothing.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
import traceback
import zipfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / ".wheels"
ONE_GPU = {"strategy": "single", "launch.processes": 1, "hardware": "auto"}
MISTRAL = "mistral7b_qlora_4x3080"
BOTH = {"train.kernels": ["fused", "plain"]}


def machine(_miniature):
    import finetune

    diagnosis = finetune.doctor()
    return {"passed": diagnosis.exit_code == 0, **diagnosis.model_dump(mode="json")}


def kernels(_miniature):
    """Attention and the fused kernels on the card, against the same work on the CPU."""
    return cuda_tests("on_a_gpu or fused_kernels")


def qwen2_7b_lora_4096(miniature):
    overrides = {"train.batch_size": 4, "train.recompute": "auto"}
    return measure("qwen2_7b_lora_ddp", overrides, 4096, miniature, compare=BOTH)


def mistral7b_qlora_in_10_gib(miniature):
    return measure(MISTRAL, {"train.batch_size": 2, "train.kernels": "fused"}, 8192, miniature, usable_gib=9.7)


def other_cuda_tests(_miniature):
    return cuda_tests("not (on_a_gpu or fused_kernels)" + ("" if find_spec("deepspeed") else " and not zero"))


def against_trl(miniature):
    """trl's search tries Liger's kernels where they are installed."""
    if not (find_spec("trl") and find_spec("datasets")):
        return {"skipped": "trl is not installed"}
    overrides = {"train.batch_size": 2 if miniature else 16}
    return measure(MISTRAL, overrides, 1024, miniature, uneven=True, baseline="trl", compare=BOTH)


def fp16_as_on_a_t4(miniature):
    overrides = {"train.batch_size": 2, "precision": "fp16", "train.kernels": "fused"}
    return measure(MISTRAL, overrides, 4096, miniature, usable_gib=14.74)


CHECKS = (
    machine,
    kernels,
    qwen2_7b_lora_4096,
    mistral7b_qlora_in_10_gib,
    other_cuda_tests,
    against_trl,
    fp16_as_on_a_t4,
)


def cuda_tests(selection):
    cores = len(os.sched_getaffinity(0))
    options = ["-q", "-m", "cuda", "-k", selection, "-n", str(min(cores - 2, 12) if cores > 3 else 0), "--timeout=200"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        *options,
        "tests/train/test_gpu.py",
        "tests/model/kernels/test_kernels.py",
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode == 0 and " passed" not in done.stdout:
        return {"skipped": "every test was skipped, as there is no GPU"}
    return {"passed": done.returncode == 0, "output": (done.stdout + done.stderr)[-100_000:]}


def measure(recipe, overrides, length, miniature, usable_gib=None, uneven=False, **options):
    """Random text in full blocks; or, with `uneven`, prompts and answers of any length up to that."""
    import finetune

    rng, overrides = random.Random(0), overrides | ONE_GPU | {"miniature": miniature, "data.max_length": length}
    size = min(length, 256) if miniature else length

    def digits(count):  # the stand-in tokenizer makes a token of each
        return "".join(rng.choices("1789", k=count))

    rows = [
        {"q": digits(rng.randint(8, size // 4)), "a": digits(rng.randint(8, size // 2))} if uneven else digits(size - 1)
        for _ in range(160)
    ]
    _holder = hold_all_but(usable_gib) if usable_gib and not miniature else None  # it ends with this check's process
    steps = 2 if miniature else 6
    found = finetune.bench(recipe, data=rows, overrides=overrides, steps=steps, random_weights=True, **options)
    print(found, flush=True)
    switched_off = [note for note in found.notes if "switched off" in note or "plain kernels" in note]
    return {"passed": not switched_off, **found.model_dump(mode="json")}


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


def use_the_checkout(site):
    """Make the checkout, and the bundled wheels if there are any, importable here and in every process started."""
    for wheel in WHEELS.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    fields = ["Metadata-Version: 2.1", f"Name: {project['name']}", f"Version: {project['version']}"]
    fields += [f"Requires-Dist: {requirement}" for requirement in project["dependencies"]]
    (record := site / f"finetune_launcher-{project['version']}.dist-info").mkdir()
    (record / "METADATA").write_text("\n".join(fields) + "\n")
    sys.path[:0] = paths = [str(ROOT), str(site)]
    os.environ["PYTHONPATH"] = os.pathsep.join([*paths, *filter(None, [os.environ.get("PYTHONPATH")])])
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def isolated(check, miniature, seconds):
    """A check may crash its interpreter, poison its CUDA context or hang."""

    def work():
        os.setsid()
        try:
            result = check(miniature)
        except Exception:
            result = {"passed": False, "error": traceback.format_exc()}
        Path(outcome.name).write_text(json.dumps(result))

    with tempfile.NamedTemporaryFile("r") as outcome:
        process = multiprocessing.get_context("fork").Process(target=work)
        process.start()
        try:
            process.join(seconds)
            why = "it ran out of time" if process.is_alive() else f"its process ended with code {process.exitcode}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
        return json.loads(outcome.read() or "null") or {"passed": False, "error": why}


def run(checks, path, miniature, seconds):
    results, deadline = json.loads(path.read_text()) if path.exists() else {}, time.monotonic() + seconds
    for check in checks:
        name, started = check.__name__, time.monotonic()
        if results.get(name, {}).get("passed"):
            continue
        found = isolated(check, miniature, deadline - started) if deadline > started else {"error": "no time was left"}
        results[name] = found | {"miniature": miniature, "seconds": round(time.monotonic() - started, 1)}
        path.write_text(json.dumps(results, indent=2))
        verdict = "passed" if found.get("passed") else found.get("skipped") or found.get("error") or "failed"
        print(f"{name}, {results[name]['seconds']:.0f} s: {verdict}", flush=True)
    return all(results[check.__name__].get("passed") or "skipped" in results[check.__name__] for check in checks)


if __name__ == "__main__":
    names = {check.__name__: check for check in CHECKS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("result", type=Path)
    parser.add_argument("checks", nargs="*", help=f"by default all: {', '.join(names)}")
    parser.add_argument("--seconds", type=float, default=560, help="the time limit of the whole call")
    parser.add_argument("--miniature", action="store_true", default=not shutil.which("nvidia-smi"))
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - set(names):
        parser.error(f"there is no check {min(unknown)}; choose from {', '.join(names)}")
    with tempfile.TemporaryDirectory(prefix="finetune-site-") as site:
        use_the_checkout(Path(site))
        chosen = [names[name] for name in arguments.checks] or CHECKS
        sys.exit(not run(chosen, arguments.result, arguments.miniature, arguments.seconds))
