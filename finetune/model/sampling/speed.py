"""How fast the sampler writes, for `finetune bench` and `scripts/gpu_check.py`."""

from __future__ import annotations

import itertools
import statistics
import time

from finetune.model.sampling.generation import Request
from finetune.model.sampling.sampler import Sampler

_TIMED_PASSES = 12


def decoding_speed(sampler: Sampler, rows: int, prompt_length: int) -> float:
    """Tokens a second over as many of the rows as fit at once, after their prompts have been read."""
    stop_ids, sampler.stop_ids = sampler.stop_ids, frozenset()
    try:
        with sampler.ready():
            requests = [Request([row + 1] * prompt_length, 64, temperature=1, seed=(row,)) for row in range(rows)]
            generations = [sampler.submit(request, lambda *_: None) for request in requests]
            # After each pass: the time, the tokens so far, and the rows that have begun.
            marks: list[tuple[float, int, int]] = []
            while sampler.is_busy and len(marks) <= _TIMED_PASSES:
                sampler.step()
                lengths = [len(generation.completion.ids) for generation in generations]
                begun = sum(length > 0 for length in lengths)
                if marks and marks[-1][2] != begun:
                    marks.clear()
                marks.append((time.perf_counter(), sum(lengths), begun))
            for generation in generations:
                generation.has_ended = True
            sampler.step()
    finally:
        sampler.stop_ids = stop_ids
    return statistics.median((now[1] - before[1]) / (now[0] - before[0]) for before, now in itertools.pairwise(marks))
