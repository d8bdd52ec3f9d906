"""Prove each fast path on this model and device, and fall back from one that disagrees."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from finetune.config.schema import Dtype
from finetune.data.examples import Example
from finetune.data.packs import MIN_PREFIX, Pack, make_pack
from finetune.findings import Finding
from finetune.model.network import Network
from finetune.model.probe import Forward, Outputs, observe

# Relative differences between two correct kernels stay well below these.
TOLERANCE = {"fp32": 2e-3, "fp16": 0.05, "bf16": 0.1}
_PREFIX = MIN_PREFIX + 2
_OWN_LENGTHS = (9, 14, 6)


def probe_examples(source: Example, context: int | None = None) -> list[Example]:
    """Short examples of the data's own tokens, of unequal length, with a common start."""
    ids = np.resize(source.ids[-64:], _PREFIX + sum(_OWN_LENGTHS))
    tails = np.split(ids[_PREFIX:], np.cumsum(_OWN_LENGTHS)[:-1])
    whole = [np.concatenate([ids[:_PREFIX], tail])[:context] for tail in tails]
    return [Example(each, np.arange(len(each)) > min(_PREFIX, len(each) - 2)) for each in whole]


def prove_fast_paths(
    network: Network, forward: Forward, examples: list[Example], compute: Dtype, anywhere: Callable[[bool], bool]
) -> Iterator[Finding]:
    """Leaves the network with the paths that passed on every rank."""
    wanted = network.execution
    separate = [make_pack([example]) for example in examples]
    proven = wanted.replace(attention="model", share_prefix=False, fused=False)
    network.configure(proven, own_attention="eager")
    reference = observe(network, forward, separate)
    network.configure(proven)
    # Where the model's own two kernels differ by more than the tolerance, that is its noise in this dtype.
    noise = observe(network, forward, separate).differences(reference) if compute != "fp32" else (0, 0)
    limits = [max(TOLERANCE[compute], 3 * each) for each in noise]
    paths: dict[str, tuple[dict[str, object], list[Pack]]] = {
        "Packed attention": ({"attention": wanted.attention}, [make_pack(examples)]),
        "Sharing a prefix": ({"share_prefix": wanted.share_prefix}, [make_pack(examples, _shared(examples))]),
        "The chunked loss with fused norms": ({"fused": wanted.fused}, separate),
    }
    for name, (change, packs) in paths.items():
        trial = proven.replace(**change)
        if trial == proven or (trial.share_prefix and trial.attention == "model" and "share_prefix" in change):
            continue
        network.configure(trial)
        try:
            evidence = _disagreement(observe(network, forward, packs), reference, limits)
        except (NotImplementedError, TypeError, ImportError, RuntimeError) as error:
            if "out of memory" in str(error):
                raise
            evidence = f"{type(error).__name__}: {error}"
        if anywhere(bool(evidence)):
            what = f"{name} disagrees with this model's own code, so the plain path is used."
            yield Finding(
                "fast_paths", what, evidence or "on another rank", "None is needed; the run is slower.", False
            )
        else:
            proven = trial
    network.configure(proven)


def _shared(examples: list[Example]) -> int:
    return min(int(example.supervised.argmax()) for example in examples) - 1


def _disagreement(found: Outputs, reference: Outputs, limits: list[float]) -> str:
    states, loss = found.differences(reference)
    # A model that is itself non-finite is for the gradients guard to report.
    agrees = (states <= limits[0] and loss <= limits[1]) or not np.isfinite(reference.loss)
    return (
        "" if agrees else f"outputs differ by {states:.1%}, and the loss is {found.loss:.4f}, not {reference.loss:.4f}"
    )
