"""Prove that the sampler draws from the very distribution that the training pass scores."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import torch

from finetune.config.schema import Dtype
from finetune.data.examples import Example
from finetune.data.packs import MIN_PREFIX, pack_all
from finetune.errors import is_out_of_memory
from finetune.findings import Finding
from finetune.model.sampling.choice import Request
from finetune.model.sampling.sampler import Sampler

# The median difference of a token's log-probability. Rounding stays well below these.
_TOLERANCE = {"fp32": 2e-3, "fp16": 0.05, "bf16": 0.15}


def prove_sampler(
    sampler: Sampler, source: Example, compute: Dtype, anywhere: Callable[[bool], bool] = bool
) -> Iterator[Finding]:
    """Leaves the sampler with the model's own cache, if ours fails."""
    evidence = _disagreement(sampler, source, compute)
    if sampler.packs and anywhere(bool(evidence)):
        sampler.packs = False
        what = "Our key-value cache does not give what the training pass does, so the model's own is used."
        yield Finding("fast_paths", what, evidence or "on another rank", "None is needed; sampling is slower.", False)
        evidence = _disagreement(sampler, source, compute)
    if anywhere(bool(evidence)):
        what = "The sampler's log-probabilities are not the trainer's."
        yield Finding("sampler", what, evidence or "on another rank", "Try precision=fp32, or another model.")


@torch.no_grad()
def _disagreement(sampler: Sampler, source: Example, compute: Dtype) -> str:
    """On prompts of unequal length with a common start, of which two are equal, and whose samples end in turn."""
    network, ids = sampler.network, np.resize(source.ids[-64:], MIN_PREFIX + 12).tolist()
    prompts = [ids, ids, ids[: MIN_PREFIX + 2] + ids[:3]]
    requests = [Request(prompt, 3 + place, network.temperature, seed=(place,)) for place, prompt in enumerate(prompts)]
    execution = network.execution
    network.configure(execution.replace(cache_tokens=100))
    try:
        completions = sampler.sample(requests)
    except (TypeError, ValueError, LookupError, RuntimeError) as error:
        if is_out_of_memory(str(error)):
            raise
        return f"{type(error).__name__}: {error}"
    finally:
        network.configure(execution)
    drawn = {
        Example(np.array(prompt + each.ids), np.arange(len(prompt) + len(each.ids)) >= len(prompt)): each.log_probs
        for prompt, each in zip(prompts, completions, strict=True)
        if each.ids
    }
    was_training, differences = network.training, [0.0] * (not drawn)
    network.eval()
    for pack in pack_all(list(drawn), execution.packing):
        for row, (scored,) in network.log_probs(pack)[0].by_row():
            differences += np.abs(np.subtract(scored.tolist(), drawn[row])).tolist()
    network.train(was_training)
    difference = float(np.median(differences))
    return (
        "" if difference <= _TOLERANCE[compute] else f"a token's log-probability typically differs by {difference:.3g}"
    )
