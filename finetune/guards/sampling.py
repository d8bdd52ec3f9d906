"""Prove that the sampler draws from the very distribution that the training pass scores."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator

import numpy as np
import torch

from finetune.config.schema import Dtype
from finetune.data.examples import Example
from finetune.data.packs import MIN_PREFIX, pack_all
from finetune.errors import FinetuneError, is_out_of_memory
from finetune.findings import Finding
from finetune.model.sampling.choice import Request
from finetune.model.sampling.sampler import Sampler

# For the median difference of a token's log-probability, in the worst sample. Rounding stays well below these.
_TOLERANCE = {"fp32": 2e-3, "fp16": 0.1, "bf16": 0.4}
_SWITCHES = {
    "packs": "Our key-value cache",
    "uses_scan_packages": "Sampling through the installed scan kernels",
    "pads": "Sampling for unequal prompts at once",
}


def prove_sampler(
    sampler: Sampler, source: Example, compute: Dtype, anywhere: Callable[[bool], bool] = bool
) -> Iterator[Finding]:
    """Leaves the sampler with those of its fast paths that pass."""
    evidence = _disagreement(sampler, source, compute)
    for switch, title in _SWITCHES.items():
        if getattr(sampler, switch) and anywhere(bool(evidence)):
            setattr(sampler, switch, False)
            what = f"{title} does not give what the training pass does, so it is switched off."
            yield Finding("fast_paths", what, evidence or "on another rank", "None is needed; it is slower.", False)
            evidence = _disagreement(sampler, source, compute)
    if anywhere(bool(evidence)):
        what = "The sampler's log-probabilities are not the trainer's."
        yield Finding("sampler", what, evidence or "on another rank", "Try precision=fp32, or another model.")


@torch.no_grad()
def _disagreement(sampler: Sampler, source: Example, compute: Dtype) -> str:
    """On prompts of unequal length with a common start, of which two are equal, and whose samples end in turn."""
    network, ids = sampler.network, np.resize(source.ids[-64:], MIN_PREFIX + 12).tolist()
    prompts = [ids, ids, ids[: MIN_PREFIX + 2] + ids[:3]]
    requests = [Request(prompt, 5 + place, network.temperature, seed=(place,)) for place, prompt in enumerate(prompts)]
    execution = network.execution
    # One batch, whose prompts a hybrid runs one at a time.
    network.configure(execution.replace(cache_bytes=sys.maxsize, pack_tokens=100))
    try:
        completions = sampler.sample(requests)
    except Exception as error:  # Triton's errors, for one, have no narrower base
        if isinstance(error, FinetuneError) or is_out_of_memory(str(error)):
            raise
        return f"{type(error).__name__}: {error}"
    finally:
        network.configure(execution)
    drawn = {
        Example(np.array(prompt + each.ids), np.arange(len(prompt) + len(each.ids)) >= len(prompt)): each.log_probs
        for prompt, each in zip(prompts, completions, strict=True)
        if each.ids
    }
    was_training, differences = network.training, [0.0]
    network.eval()
    for pack in pack_all(list(drawn), execution.packing):
        for row, (scored,) in network.log_probs(pack)[0].by_row():
            differences.append(np.median(np.abs(np.subtract(scored.tolist(), drawn[row]))))
    network.train(was_training)
    difference = float(np.max(differences))
    return (
        "" if difference <= _TOLERANCE[compute] else f"a token's log-probability typically differs by {difference:.3g}"
    )
