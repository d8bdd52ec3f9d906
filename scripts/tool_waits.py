"""How much longer a GRPO step takes when one call in ten sleeps for a second.

    python scripts/tool_waits.py FILE.py:FUNCTION key=value ...

The keys are those of the job, without `rollout.tools`. Both sides draw the same samples.
"""

import sys
import tempfile
from pathlib import Path

import finetune
from finetune.config.keys import parse_overrides

WRAPPER = """
import functools, itertools, runpy, time

tool = runpy.run_path({file!r})[{name!r}]
calls = itertools.count(1)


@functools.wraps(tool)
def {name}(*arguments, **named):
    if next(calls) % 10 == 0:
        time.sleep({seconds})
    return tool(*arguments, **named)
"""

file, _, name = sys.argv[1].rpartition(":")
with tempfile.TemporaryDirectory() as scratch:
    tools = []
    for seconds in (0, 1):
        path = Path(scratch, f"sleeps_{seconds}.py")
        path.write_text(WRAPPER.format(file=str(Path(file).absolute()), name=name, seconds=seconds))
        tools.append(f"{path}:{name}")
    result = finetune.bench(overrides=parse_overrides(sys.argv[2:]), compare={"rollout.tools": tools}, steps=3)
for label, measured in zip(("no call sleeps", "one in ten sleeps"), result.variants.values(), strict=True):
    print(f"{label}: {measured.step_seconds:.2f} s a step")
