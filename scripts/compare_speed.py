"""Time this checkout's kernels beside another checkout, step by step in turns, on a CPU.

python scripts/compare_speed.py OTHER_CHECKOUT STEPS key=value ...

A shared machine's speed drifts by a fifth within minutes, which swamps a comparison of whole runs. Here each variant
waits in a process of its own, and all take the same step one after the other, in an order that rotates.
"""

import os
import statistics
import subprocess
import sys
from pathlib import Path

from finetune.common.files import cache_folder
from finetune.plan.hardware import KEEP_FREED_MEMORY

ROOT = Path(__file__).resolve().parent.parent
WARM_UP = 2
# It uses only what every release has.
WORKER = """
import sys, time, torch
from finetune.config.keys import parse_overrides
from finetune.train.context import peak_memory_gib
from finetune.train.loop import Loop
from tests.support import engine_for

answers, sys.stdout = sys.stdout, sys.stderr
context, engine = engine_for(parse_overrides(sys.argv[1:]))
assert engine.network.execution == context.plan.execution, "the rehearsal switched a kernel off"
loop = Loop(context, engine, lambda _: None)
for step in map(int, sys.stdin):
    started = time.perf_counter()
    loop.step(step)
    seconds, tokens = time.perf_counter() - started, sum(len(example.ids) for example in loop.order.step(step))
    print(seconds, tokens, peak_memory_gib(torch.device("cpu")), file=answers, flush=True)
"""


def start(checkout, words):
    env = os.environ | KEEP_FREED_MEMORY | {"TORCHINDUCTOR_CACHE_DIR": str(cache_folder("inductor"))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-P", "-c", WORKER, *words, "hardware=cpu"]
    return subprocess.Popen(command, env=env | {"PYTHONPATH": str(checkout)}, **pipes)


def take(worker, step):
    """Seconds, tokens and the peak memory so far."""
    print(step, file=worker.stdin, flush=True)
    return [float(word) for word in worker.stdout.readline().split()] or sys.exit("A worker failed.")


def main(other, steps, *words):
    workers = {"other": start(Path(other).resolve(), words)}
    workers |= {kernels: start(ROOT, [*words, f"train.kernels={kernels}"]) for kernels in ("plain", "fused")}
    names, timed = list(workers), {name: [] for name in workers}
    for step in range(1, WARM_UP + int(steps) + 1):
        for name in names[step % 3 :] + names[: step % 3]:
            timed[name].append(take(workers[name], step))
    for name, worker in workers.items():
        worker.communicate()
        seconds, tokens, peaks = zip(*timed[name][WARM_UP:], strict=True)
        ratios = [theirs[0] / ours for theirs, ours in zip(timed["other"][WARM_UP:], seconds, strict=True)]
        low, median, high = statistics.quantiles(ratios)
        speed = sum(tokens) / sum(seconds)
        print(f"{name}: {speed:,.0f} tokens/s, {median:.2f}× (quartiles {low:.2f} to {high:.2f}), {peaks[-1]:.1f} GiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
