"""What only a GPU can show, on random weights and with no network: python scripts/gpu_check.py RESULT.json [PART…]

The first part answers the main question, and the others follow by their worth. Each stands alone, has eight minutes,
and adds to RESULT.json as it goes, so a part that fails or is cut off still leaves what it had found. Run again, it
goes on with the parts that have not passed. RESULT.json holds no data of yours; it is what to send us from your card.

On a machine that has only torch, bring the other packages with scripts/bundle_wheels.py. Without a GPU every job is
shrunk, and the figures mean nothing.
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
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from multiprocessing.connection import wait
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / ".wheels"
PART_SECONDS = 480
STEPS, WARM_UP = 8, 2
# Between the fused kernels and the plain ones, in 16 bits.
LOSS_TOLERANCE, NORM_TOLERANCE = 0.02, 0.15

# A part yields what it finds, piece by piece. It has passed if none of the pieces says otherwise.


def qlora(miniature):
    """Does QLoRA on a 7B shape train rightly with the fused kernels, how fast, and in how much memory?"""
    import finetune

    yield {"machine": finetune.doctor().model_dump(mode="json")}
    yield from fused_beside_plain(job("mistral7b", miniature, length=2048, method="qlora"))


def experts(miniature):
    """Four of gpt-oss-20b's layers. In fp16 every card from Ampere on takes our own grouped product."""
    keys = job("gpt_oss_20b", miniature, length=2048, layers=4, method="qlora") | {"lora.targets": "all-linear,experts"}
    yield from fused_beside_plain(keys)
    yield named("fp16", train(keys | {"precision": "fp16", "train.kernels": "fused"}))


def decoding(miniature):
    """Tokens a second from a 7B shape with an adapter, for one stream and for many, with and without CUDA graphs."""
    from finetune.inference.tuned import Tuned
    from finetune.model.sampling.linears import Copies
    from finetune.model.sampling.speed import decoding_speed
    from finetune.run.folder import RunFolder

    for method in ("qlora", "lora"):
        keys = job("mistral7b", miniature, length=256, method=method)
        train(
            keys
            | {"train.max_steps": 1, "train.kernels": "plain", "guards.skip": "rehearsal,saved_model", "output": method}
        )
        tuned = Tuned(RunFolder(Path(method)))
        with tuned.loaded() as model:
            room = tuned.room(rows=128)
            sampler = tuned.proven_sampler(model, room)
            switches = {name: getattr(sampler, name) for name in ("uses_pages", "joins_blocks", "uses_graphs")}
            yield {f"{method}_fast_paths": switches, "passed": miniature or all(switches.values())}
            # A small card has no room for copies of the weights.
            for name, copies, graphs in (
                ("", room.dense_bytes, 1),
                ("_no_copies", 0, 1),
                ("_no_graphs", room.dense_bytes, 0),
            ):
                sampler.uses_graphs = bool(graphs and switches["uses_graphs"])
                with sampler.ready(Copies(sampler.network.dtype, copies)):
                    speeds = {rows: decoding_speed(sampler, rows, 128) for rows in (1, 16, 128)}
                yield {f"{method}{name}_tokens_per_second": speeds}


def kernels(_miniature):
    """Attention, the scans and the fused kernels on the card, against the same work on the CPU."""
    yield from cuda_tests("on_a_gpu or fused_kernels")


def hybrid(miniature):
    """Four of Qwen3.5-35B-A3B's layers, with fla if it is there."""
    yield from fused_beside_plain(job("qwen35_35b_a3b", miniature, length=2048, layers=4, method="qlora"))


def lora(miniature):
    """The job that NVIDIA has measured at 14,110 tokens a second on an H100."""
    keys = job("qwen2_7b", miniature, length=4096, method="lora")
    yield train(keys | {"train.kernels": "fused", "guards.skip": "saved_model"})


def small_card(miniature):
    """A 7B shape at 8,192 tokens, with all but a 3080's memory taken."""
    keys = job("mistral7b", miniature, length=8192, method="qlora") | {"train.batch_size": 1}
    with holding_all_but(None if miniature else 9.7):
        yield train(keys | {"train.kernels": "fused"})


def fp16(miniature):
    """In a T4's dtype and memory."""
    keys = job("mistral7b", miniature, length=4096, method="qlora") | {"train.batch_size": 2}
    with holding_all_but(None if miniature else 14.74):
        yield train(keys | {"train.kernels": "fused", "precision": "fp16"})


def families(_miniature):
    yield from cuda_tests("every_architecture")


def methods(_miniature):
    """Every method and precision, resuming, GRPO, and ZeRO where DeepSpeed is installed."""
    without_zero = "" if find_spec("deepspeed") else " and not zero"
    yield from cuda_tests(f"not (on_a_gpu or fused_kernels or every_architecture){without_zero}")


def against_trl(miniature):
    """Four layers, since trl's search loads the model many times. It tries Liger's kernels where they are installed."""
    import finetune

    if not (find_spec("trl") and find_spec("datasets")):
        yield {"skipped": "trl is not installed"}
        return
    keys = job("mistral7b", miniature, length=1024, layers=4, method="qlora") | {"train.max_steps": None}
    both = {"train.kernels": ["fused", "plain"]}
    found = finetune.bench(overrides=keys, steps=2 if miniature else 6, baseline="trl", compare=both, quiet=True)
    yield found.model_dump(mode="json")


PARTS = (qlora, experts, decoding, kernels, hybrid, lora, small_card, fp16, families, methods, against_trl)


def job(model, miniature, length, method, layers=None):
    """Keys for a few steps on random weights of the model's shape, and on answers that can be learned."""
    from finetune.config.compose import compose
    from finetune.prepare.model_source import miniature_of, random_weights_of

    entry = compose(None, {"model": model}).model
    shape, depth = entry.shape, {"num_hidden_layers": layers} if layers else {}
    shape = shape | ({"text_config": shape["text_config"] | depth} if "text_config" in shape else depth)
    if miniature:
        length = 128

    # The stand-in tokenizer makes a token of each of these digits. The template takes the rest of the length.
    rng = random.Random(0)
    with Path("rows.jsonl").open("w") as file:
        for _ in range(4 * STEPS):
            prompt = "".join(rng.choices("1789", k=rng.randint(8, length // 8)))
            answer = "1789" * ((length - len(prompt) - 64) // 4)
            print(json.dumps({"prompt": prompt, "response": answer}), file=file)
    return {
        "model.name": str((miniature_of if miniature else random_weights_of)(shape, entry)),
        "data.path": "rows.jsonl",
        "data.max_length": length,
        "method": method,
        "strategy": "single",
        "launch.processes": 1,
        "train.batch_size": 4,
        "train.max_steps": STEPS,
        "eval.samples": 0,
    }


def fused_beside_plain(keys):
    fused = train(keys | {"train.kernels": "fused"})
    yield named("fused", fused)
    plain = train(keys | {"train.kernels": "plain", "guards.skip": "saved_model"})
    yield named("plain", plain)
    # Later steps drift apart as any two runs in 16 bits do, so the first three are compared.
    differences = {
        name: max(abs(ours / theirs - 1) for ours, theirs in zip(fused[name][:3], plain[name][:3], strict=True))
        for name in ("losses", "gradient_norms")
    }
    agrees = differences["losses"] < LOSS_TOLERANCE and differences["gradient_norms"] < NORM_TOLERANCE
    yield {"differences": differences, "passed": agrees and fused["losses"][-1] < fused["losses"][0]}


def named(name, figures):
    return {name: figures, "passed": figures["passed"]}


def train(keys):
    """A whole run, with its figures beside its plan's."""
    import finetune
    from finetune.run.folder import RunFolder

    run = finetune.train(overrides={"output": tempfile.mkdtemp(dir=".")} | keys, quiet=True)
    plan, summary = RunFolder(run.path).plan(), run.summary
    steps = [line for line in run.metrics if "loss" in line]
    timed = steps[WARM_UP:] or steps
    switched_off = [found["what"] for found in summary["findings"] if found["guard"] in ("fast_paths", "saved_model")]
    return {
        "passed": not switched_off and ("softmax" in plan.execution.kernels) == (keys["train.kernels"] == "fused"),
        "tokens_per_second": sum(line["tokens"] for line in timed) / sum(line["seconds"] for line in timed),
        "planned_tokens_per_second": plan.speed and plan.speed.tokens_per_second,
        "peak_memory_gib": summary["peak_memory_gib"],
        "planned_memory_gib": summary["predicted_memory_gib"],
        "losses": [line["loss"] for line in steps],
        "gradient_norms": [line["grad_norm"] for line in steps],
        "findings": summary["findings"],
        "execution": summary["execution"],
        "reasons": plan.reasons,
    }


def cuda_tests(selection):
    cores = len(os.sched_getaffinity(0))
    workers = min(cores - 2, 12) if cores > 3 else 0
    options = ["-v", "-m", "cuda", "-k", selection, "-n", str(workers), "--timeout=200", "-p", "no:cacheprovider"]
    files = ["tests/train/test_gpu.py", "tests/model/kernels/test_kernels.py", "tests/model/kernels/test_scans.py"]
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    output = ""
    with subprocess.Popen([sys.executable, "-u", "-m", "pytest", *options, *files], cwd=ROOT, **pipe) as process:
        for line in process.stdout:
            output += line
            if "%]" in line:  # a test has ended
                yield {"output": output[-100_000:]}
    yield {"output": output[-100_000:], "passed": process.returncode == 0}
    if process.returncode == 0 and " passed" not in output:
        yield {"skipped": "every test was skipped, as there is no GPU"}


@contextmanager
def holding_all_but(usable_gib):
    """Another process takes the rest of the card, so the planner and the allocator both meet a small one."""
    if usable_gib is None:
        yield
        return
    code = (
        "import sys, torch; torch.zeros(1, device='cuda'); "
        f"spare = max(torch.cuda.mem_get_info()[0] - int({usable_gib} * 2**30), 0); "
        "held = torch.empty(spare, dtype=torch.uint8, device='cuda'); print(flush=True); sys.stdin.read()"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield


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


def isolated(part, miniature, seconds):
    """Its pieces, as they come from a process of its own. It may crash that, poison its CUDA context or hang."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def work():
        os.setsid()
        os.chdir(scratch)
        os.environ["FINETUNE_CACHE"] = scratch  # random weights of 15 GB go with the part
        try:
            for piece in part(miniature):
                sender.send(piece)
        except Exception:
            sender.send({"passed": False, "error": traceback.format_exc()})
        sender.send(None)

    with tempfile.TemporaryDirectory(prefix="finetune-check-") as scratch:
        process, deadline = context.Process(target=work), time.monotonic() + seconds
        process.start()
        try:
            while receiver in wait([receiver, process.sentinel], max(deadline - time.monotonic(), 0)):
                if (piece := receiver.recv()) is None:
                    return
                yield piece
            process.join(0.1)
            why = "it ran out of time" if process.is_alive() else f"its process ended with code {process.exitcode}"
            yield {"passed": False, "error": why}
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()


def run(parts, path, miniature, seconds=PART_SECONDS):
    results = json.loads(path.read_text()) if path.exists() else {}
    for part in parts:
        name, started, is_sound = part.__name__, time.monotonic(), True
        if results.get(name, {}).get("passed") and results[name]["miniature"] == miniature:
            continue
        result = results[name] = {"passed": False, "miniature": miniature}  # until it has ended well
        for piece in isolated(part, miniature, seconds):
            is_sound &= piece.pop("passed", True)
            result |= piece | {"seconds": round(time.monotonic() - started, 1)}
            path.write_text(json.dumps(results, indent=2))
            if "output" not in piece:
                print(f"{name}: {json.dumps(piece)[:600]}", flush=True)
        result["passed"] = is_sound and "skipped" not in result
        path.write_text(json.dumps(results, indent=2))
        verdict = "passed" if result["passed"] else result.get("skipped") or result.get("error") or "failed"
        print(f"{name}, {time.monotonic() - started:.0f} s: {verdict}", flush=True)
    return all(results[part.__name__]["passed"] or "skipped" in results[part.__name__] for part in parts)


if __name__ == "__main__":
    names = {part.__name__: part for part in PARTS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("result", type=Path)
    parser.add_argument("parts", nargs="*", help=f"by default all: {', '.join(names)}")
    parser.add_argument("--seconds", type=float, default=PART_SECONDS, help="the time limit of each part")
    parser.add_argument("--miniature", action="store_true", default=not shutil.which("nvidia-smi"))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(names):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(names)}")
    with tempfile.TemporaryDirectory(prefix="finetune-site-") as site:
        use_the_checkout(Path(site))
        chosen = [names[name] for name in arguments.parts] or PARTS
        sys.exit(not run(chosen, arguments.result, arguments.miniature, arguments.seconds))
