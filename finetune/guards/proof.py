"""Prove each fast path on this model and device, and fall back from one that disagrees.

The reference is the model's own code, one example at a time, with eager attention and none of our kernels.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from finetune.common.errors import FinetuneError, is_out_of_memory
from finetune.common.findings import Finding
from finetune.config.schema import Dtype
from finetune.data.examples import Example, Integers, SoftTargets
from finetune.data.packs import MIN_PREFIX, Pack, make_pack, pack_all
from finetune.data.tokens.vision import Media
from finetune.model.kernels import attention, registry
from finetune.model.network import Network
from finetune.model.probe import Outputs, input_gradients, observe
from finetune.model.sampling.generation import Request
from finetune.model.sampling.sampler import Sampler
from finetune.plan.schema import Execution

Observe = Callable[[Sequence[Pack], float], Outputs]
"""From packs and a loss scale."""

# Relative differences between two correct kernels stay well below these.
TOLERANCE = {"fp32": 2e-3, "fp16": 0.05, "bf16": 0.1}
_GRADIENT_TOLERANCE = {"fp32": 5e-3, "fp16": 0.1, "bf16": 0.2}
# Where fp16 overflows, the reference is tried again with the model's fused attention and smaller gradients.
_REFERENCES = (("eager", 1.0), (None, 2.0**-8))
_SLOWER = "None is needed; the run is slower."
_PREFIX = MIN_PREFIX + 2
_OWN_LENGTHS = (9, 14, 6)


def _with_made_up_image(source: Example, length: int, network: Network) -> tuple[Integers, tuple[Media, ...]]:
    """So many of the data's own tokens. If the model is shown images, a small one lies among the first."""
    ids = np.resize(source.ids[-64:], length)
    if network.tower is None:
        return ids, ()
    vision = network.tower.vision
    ids[ids == vision.token_id] = source.ids[-1]
    image = Media(start=1, length=6, digest="made up", tokens=6, columns=3 if vision.family == "qwen" else 0)
    ids[image.start : image.end] = vision.token_id
    return ids, (image,)


def probe_examples(source: Example, network: Network) -> list[Example]:
    """Short examples of unequal length, with a common start. A pair gives a pair too."""
    context = network.facts.context
    ids, media = _with_made_up_image(source, _PREFIX + sum(_OWN_LENGTHS), network)
    tails = np.split(ids[_PREFIX:], np.cumsum(_OWN_LENGTHS)[:-1])
    whole = [np.concatenate([ids[:_PREFIX], tail])[:context] for tail in tails]
    examples = [Example(each, np.arange(len(each)) > min(_PREFIX, len(each) - 2), media=media) for each in whole]
    if source.rejected and (context or len(ids)) >= len(ids):
        stem = whole[0]
        chosen, rejected = (np.concatenate([stem, tail]) for tail in tails[1:])
        other = Example(rejected, np.arange(len(rejected)) >= len(stem), media=media)
        examples[1:] = [Example(chosen, np.arange(len(chosen)) >= len(stem), rejected=other, media=media)]
    if source.soft_targets:
        examples = [_with_soft_targets(example, source.soft_targets) for example in examples]
    return examples


def _with_soft_targets(example: Example, source: SoftTargets) -> Example:
    places = np.arange(example.supervised_tokens) % len(source.ids)
    return replace(example, soft_targets=SoftTargets(source.ids[places], source.probs[places]))


def plain_words(tokenizer: Any) -> Example:
    """To prove a model on, where there is no data."""
    text = "A few plain words are enough to see whether two ways of running a model give the same result, or do not."
    ids = np.array(tokenizer.encode(text, add_special_tokens=False))
    return Example(ids, np.arange(len(ids)) > 0)


@torch.no_grad()
def prove_for_inference(network: Network, source: Example, compute: Dtype) -> None:
    """For a model that is only run. It is left in eval mode, with the fast paths that pass."""
    network.calibrate(network)
    examples = probe_examples(source, network)
    list(prove_fast_paths(network, lambda packs, _: observe(network, network, packs), examples, compute))
    network.eval()


def prove_fast_paths(
    network: Network,
    observe: Observe,
    examples: list[Example],
    compute: Dtype,
    anywhere: Callable[[bool], bool] = bool,
) -> Iterator[Finding]:
    """Leaves the network with the paths that passed on every rank."""
    wanted, proof = network.execution, _Proof(network, observe, examples, compute, anywhere)
    proven = own_code(wanted)
    if not proof.find_reference():
        what = "The model's own code is not finite on a few tokens, so no fast path can be proven, and none is used."
        yield Finding("fast_paths", what, f"its loss is {proof.reference.loss}", "Try precision=bf16 or fp32.", False)
    elif not proof.objection(wanted):
        proven = wanted
    else:  # find which, by adding them one at a time
        for kernel in attention.fallbacks(wanted.attention, network.facts):
            if not (evidence := proof.objection(proven.replace(attention=kernel))):
                proven = proven.replace(attention=kernel)
                break
            yield _switched_off(f"Packed attention ({kernel})", evidence)
        if wanted.share_prefix and proven.attention != "model":
            if evidence := proof.objection(proven.replace(share_prefix=True)):
                yield _switched_off("Sharing a prefix", evidence)
            proven = proven.replace(share_prefix=not evidence)
        if wanted.keep_attention:
            if evidence := proof.objection(proven.replace(keep_attention=True)):
                yield _switched_off("Keeping attention's output", evidence)
            proven = proven.replace(keep_attention=not evidence)
        for name in wanted.kernels:
            if evidence := proof.objection(trial := proven.with_kernels((*proven.kernels, name))):
                yield _switched_off(registry.KERNELS[name].title, evidence)
            else:
                proven = trial
    if "fused_experts" in wanted.kernels and "fused_experts" not in proven.kernels:  # as the plan would have it then
        proven = proven.replace(recompute=network.facts.layers)
    # The plan's table of lengths holds only for the kernels that it was made for.
    network.configure(proven if proven == wanted else proven.replace(fits_recomputing=()))


def own_code(execution: Execution) -> Execution:
    return execution.replace(attention="model", share_prefix=False, keep_attention=False).with_kernels(())


def _switched_off(name: str, evidence: str) -> Finding:
    what = f"{name} does not give what this model's own code does, so it is switched off."
    return Finding("fast_paths", what, evidence, _SLOWER, False)


class _Proof:
    """Every rank makes the same passes and reaches the same verdicts, since under ZeRO each pass is a collective."""

    def __init__(
        self,
        network: Network,
        observe: Observe,
        examples: list[Example],
        compute: Dtype,
        anywhere: Callable[[bool], bool],
    ) -> None:
        self._network, self._observe, self._examples = network, observe, examples
        self._compute, self._anywhere = compute, anywhere
        self._separate = [make_pack([replace(each, rejected=None)]) for row in examples for each in row.sequences]
        # All layers are recomputed, because autograd would keep every weight that ZeRO-3 gathers.
        self._own = own_code(network.execution).replace(recompute=network.facts.layers, fits_recomputing=())

    def find_reference(self) -> bool:
        for own_attention, self._loss_scale in _REFERENCES:
            self._network.configure(self._own, own_attention)
            self.reference = self._observe(self._separate, self._loss_scale)
            if not self._anywhere(not self.reference.is_finite):
                return True
        return False

    def objection(self, trial: Execution) -> str:
        """Why this way of running cannot be trusted; empty if it can."""
        if trial.attention != "model":  # one that cannot run at all must not fail halfway through a collective pass
            error = attention.launch_error(trial.attention, self._network.facts, self._compute, self._network.device)
            if self._anywhere(bool(error)):
                return error or "on another rank"
        for packs in self._layouts(trial):
            if evidence := self._disagreement(trial, packs):
                return evidence
        return self._leak() if self._network.facts.mixers and trial.attention != "model" else ""

    def _leak(self) -> str:
        """A state that runs on into the next example may change its outputs less than 16-bit rounding does.

        But the gradient of the last example's loss must be exactly zero at every token before it.
        """
        pack, last = make_pack(self._examples), self._examples[-1].sequences[-1].supervised_tokens
        pack = replace(pack, rows=[], predicting=pack.predicting[-last:], targets=pack.targets[-last:])
        with input_gradients(self._network) as seen:
            self._observe([pack], self._loss_scale)
        leaks = any(bool(gradient[0, : pack.segments[-1].start].any()) for gradient in seen)
        return "one example of a pack depends on another" if self._anywhere(leaks) else ""

    def _layouts(self, trial: Execution) -> Iterator[list[Pack]]:
        yield self._separate if trial.attention == "model" else [make_pack(self._examples)]
        if trial.share_prefix and trial.attention != "model":
            prefix = min(int(example.supervised.argmax()) for example in self._examples) - 1
            yield [make_pack(self._examples, prefix, share_within_rows=True)]

    def _disagreement(self, trial: Execution, packs: list[Pack]) -> str:
        # Without our own nodes, autograd keeps every dense weight of a layer that is not recomputed.
        needed = {"linear", "fused_experts"} if self._network.facts.fused_experts else {"linear"}
        lean = trial if needed <= set(trial.kernels) else trial.replace(recompute=self._own.recompute)
        self._network.configure(lean.replace(fits_recomputing=()))
        try:
            found = self._observe(packs, self._loss_scale)
            error = registry.compile_failure(trial.kernels)
        except Exception as raised:  # Triton's errors, for one, have no narrower base
            if isinstance(raised, FinetuneError) or is_out_of_memory(f"{type(raised).__name__}: {raised}"):
                raise
            error = f"{type(raised).__name__}: {raised}"
        if self._anywhere(bool(error)):
            return error or "on another rank"
        if not self._anywhere(bool(self._compare(found, noise=(0, 0, 0)))):
            return ""
        evidence = self._compare(found, self._noise)
        return (evidence or "on another rank") if self._anywhere(bool(evidence)) else ""

    def _compare(self, found: Outputs, noise: Sequence[float]) -> str:
        reference, tolerance = self.reference, TOLERANCE[self._compute]
        states, loss = found.differences(reference)
        if not (states <= max(tolerance, 3 * noise[0]) and loss <= max(tolerance, 3 * noise[1])):
            return f"outputs differ by {states:.1%}, and the loss is {found.loss:.4f}, not {reference.loss:.4f}"
        if not found.is_finite:
            return "its gradients are not finite"
        # Rounding sends a few tokens to other experts, and each takes its whole gradient along.
        rerouted = self._network.facts.experts and self._compute != "fp32"
        limit = max(_GRADIENT_TOLERANCE[self._compute] * (3 if rerouted else 1), 3 * noise[2])
        difference, kind = found.gradient_difference(reference)
        return "" if difference <= limit else f"the gradient of {kind} differs by {difference:.1%}"

    @cached_property
    def _noise(self) -> Sequence[float]:
        """How far the model's own two attention kernels are from each other in this dtype."""
        if self._compute == "fp32":
            return 0, 0, 0
        self._network.configure(self._own)
        other = self._observe(self._separate, self._loss_scale)
        found = *other.differences(self.reference), other.gradient_difference(self.reference)[0]
        return found if other.is_finite else (0, 0, 0)


# Prove that the sampler draws from the very distribution that the training pass scores.

# For the median difference of a token's log-probability, in the worst sample. Rounding stays well below these.
_TOLERANCE = {"fp32": 2e-3, "fp16": 0.1, "bf16": 0.4}
# Each with its title. Where one needs another, it comes first.
_SWITCHES = {
    "uses_graphs": "Decoding as a CUDA graph",
    "joins_blocks": "The joined form of the blocks",
    "uses_triton": "Decoding with our Triton kernels",
    "prepares_layers": "The decoding form of linear layers and experts",
    "uses_pages": "Our key-value cache",
    "uses_scan_packages": "Sampling through the installed scan kernels",
    "mixes_lengths": "Sampling for unequal prompts at once",
}


def prove_sampler(
    sampler: Sampler, source: Example, compute: Dtype, anywhere: Callable[[bool], bool] = bool
) -> Iterator[Finding]:
    """Leaves the sampler with those of its fast paths that pass."""
    evidence = _disagreement(sampler, source, compute)
    switched_off = {}
    for switch in _SWITCHES:
        if getattr(sampler, switch) and anywhere(bool(evidence)):
            setattr(sampler, switch, False)
            switched_off[switch] = evidence or "on another rank"
            evidence = _disagreement(sampler, source, compute)
    if anywhere(bool(evidence)):
        what = "The sampler's log-probabilities are not the trainer's."
        yield Finding("sampler", what, evidence or "on another rank", "Try precision=fp32, or another model.")
        return
    # The last one was at fault. Those before it may only have been tried first.
    for switch in reversed(list(switched_off)[:-1]):
        setattr(sampler, switch, True)
        if anywhere(bool(_disagreement(sampler, source, compute))):
            setattr(sampler, switch, False)
        else:
            del switched_off[switch]
    for switch, evidence in switched_off.items():
        what = f"{_SWITCHES[switch]} does not give what the training pass does, so it is switched off."
        yield Finding("fast_paths", what, evidence, "None is needed; it is slower.", False)


@torch.no_grad()
def _disagreement(sampler: Sampler, source: Example, compute: Dtype) -> str:
    """On prompts of unequal length with a common start, of which two are equal, and whose samples end in turn."""
    network = sampler.network
    made_up, media = _with_made_up_image(source, MIN_PREFIX + 12, network)
    ids = made_up.tolist()
    prompts = [ids, ids, ids[: MIN_PREFIX + 2] + ids[-3:]]
    lengths = (4, 6, 13)  # the last sample is alone for most of its tokens, and one row has code of its own
    requests = [
        Request(prompts[place], lengths[place], network.temperature, seed=(place,), media=media) for place in range(3)
    ]
    execution = network.execution
    # One batch, whose prompts a hybrid runs one at a time. It lasts long enough for a graph to be replayed.
    network.configure(execution.replace(cache_bytes=sys.maxsize, pack_tokens=100))
    try:
        completions = sampler.sample(requests)
    except Exception as error:  # Triton's errors, for one, have no narrower base
        if isinstance(error, FinetuneError) or is_out_of_memory(str(error)):
            raise
        return f"{type(error).__name__}: {error}"
    finally:
        network.configure(execution)
    drawn = {}
    for prompt, each in zip(prompts, completions, strict=True):
        if each.ids:
            whole = np.array(prompt + each.ids)
            drawn[Example(whole, np.arange(len(whole)) >= len(prompt), media=media)] = each.log_probs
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
