"""Whether an export is the model that was trained: by how it has changed from the base, on the run's own prompts."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from finetune.common.errors import GuardError, UsageError
from finetune.data.examples import Example
from finetune.data.read.images import inspect_image
from finetune.data.read.records import Malformed
from finetune.data.sources import SAMPLE
from finetune.data.tokens.vision import Media
from finetune.exporters.result import Export
from finetune.inference.tuned import Tuned
from finetune.model.build import load_saved, release
from finetune.model.probe import Predictions, Probe, divergence, moved, predictions_of
from finetune.plan.hardware import GIB
from finetune.plan.precision import Precision, comparison_precision
from finetune.plan.sizes import whole_weights_bytes

_PROMPTS, _ANSWER_TOKENS, _LONGEST = 16, 16, 512
_SHARE_OF_CARD = 0.8
# Without a card, a larger model is not run, so that an export takes no more host memory than its shards do.
_HOST_GIB = 3
# 16 bits may move this much of the probability, or more if they still keep nearly all of the gain.
_ROUNDING_MOVES, _GAIN_IN_16_BITS = 0.03, 0.9
_GAIN_IN_FEWER_BITS = 0.5
# Below this, two models differ by no more than fp32's own rounding.
_NOTHING = 1e-5


class Judge:
    def __init__(self, tuned: Tuned, on_original: bool) -> None:
        """With `on_original`, the export is to be the adapter on its unquantized base."""
        self._tuned, self._facts = tuned, tuned.plan.facts
        self._dense = comparison_precision(tuned.precision, self._facts, tuned.hardware)
        self._on_original = on_original
        self._precision = self._dense if on_original else tuned.precision

    @property
    def can_run_merged(self) -> bool:
        return self._fits(self._dense)

    @property
    def can_run_trained(self) -> bool:
        return self._fits(self._precision)

    @cached_property
    def probes(self) -> list[Probe]:
        trained = self._tuned.folder.trained()
        examples = self._tuned.folder.held_out() or (trained.examples if trained else [self._sample()])
        examples = examples[:: max(len(examples) // _PROMPTS, 1)][:_PROMPTS]
        if not examples[0].question or self._tuned.tower:  # on images, a prompt alone gives its answer's first token
            return [self._probe(*example.last_answer(), example.media) for example in examples]
        with self._tuned.loaded() as model:  # these prompts come without answers
            return [self._answered(model, example.ids[:-1].tolist()) for example in examples]

    @cached_property
    def wanted(self) -> Predictions:
        return self._trained(self._precision)

    def of_merged(self, folder: Path, change: Callable[[Any], None] = lambda _: None) -> Predictions:
        """By stock transformers. `change` gets the model before it runs."""
        return self._run(folder, None, self._dense, is_whole=True, change=change)

    def verdict(self, result: Export, found: Predictions, is_16_bits: bool) -> Export:
        """The result with its figures. Raises if it is not the trained model."""
        difference, gain_kept, base = moved(found, self.wanted), None, self._base
        if base is not None and moved(base, self.wanted) > _NOTHING:
            # Rounding can make a tiny divergence negative.
            gain_kept = 1 - max(divergence(self.wanted, found), 0) / max(divergence(self.wanted, base), 1e-12)
        result = result.replace(difference=difference, gain_kept=gain_kept)
        if self._tuned.plan.method in ("qlora", "lora8bit"):
            trained = self._trained(self._tuned.precision) if self._on_original else self.wanted
            result = result.replace(difference_from_trained=moved(found, trained))
        evidence = "\n".join(result.checks())
        if not is_16_bits:
            if gain_kept is not None and gain_kept < _GAIN_IN_FEWER_BITS:
                what = f"In {result.dtype}, rounding changes this model more than half as much as training did."
                raise GuardError(what, "Nothing was written. Use a larger type, or leave --quantize out.", evidence)
            return result
        is_far = difference > _ROUNDING_MOVES and (gain_kept or 0) < _GAIN_IN_16_BITS
        # A small change may be less than rounding's. But rounding takes a model no nearer to its base.
        is_the_base = base is not None and difference > _NOTHING and moved(found, base) < difference / 2
        if is_far or is_the_base:
            fix = "Nothing was written. Serve the run itself: finetune serve RUN."
            raise GuardError("The export does not match the model that was trained.", fix, evidence)
        return result

    @cached_property
    def _base(self) -> Predictions | None:
        """None if a whole model's base is gone, which its export does not need."""
        try:
            return self._run(self._tuned.base_files().folder, None, self._precision)
        except UsageError:
            if self._tuned.is_adapter:
                raise
            return None

    def _trained(self, precision: Precision) -> Predictions:
        tuned = self._tuned
        if tuned.is_adapter:
            return self._run(tuned.base_files().folder, tuned.adapter, precision)
        return self._run(tuned.folder.model, None, precision, is_whole=True)

    def _run(
        self,
        folder: Path,
        adapter: Path | None,
        precision: Precision,
        is_whole: bool = False,
        change: Callable[[Any], None] = lambda _: None,
    ) -> Predictions:
        tuned, probes = self._tuned, self.probes
        vocabulary = tuned.saved.vocabulary.replace(new_ids=()) if is_whole else tuned.saved.vocabulary
        facts = self._facts.replace(quantized_bits=None) if is_whole else self._facts
        trusted = tuned.config.model.trust_remote_code
        model, keys = load_saved(folder, adapter, vocabulary, facts, precision, tuned.device, trusted)
        try:
            if is_whole and keys.missing:
                fix = "Serve the run's model/ as it is."
                raise GuardError("The merged model lacks weights.", fix, ", ".join(keys.missing[:5]))
            change(model)
            return predictions_of(model, probes, tuned.tower)
        finally:
            release(model)

    def _fits(self, precision: Precision) -> bool:
        hardware = self._tuned.hardware
        room = _SHARE_OF_CARD * hardware.usable_gib
        if hardware.kind != "cuda":
            room = min(hardware.usable_gib / 2, _HOST_GIB)
        return whole_weights_bytes(self._facts, precision) / GIB <= room

    def _probe(self, prompt: list[int], answer: list[int], media: tuple[Media, ...] = ()) -> Probe:
        if len(prompt) == 1:  # plain text, all of which is the answer
            lead = min(len(answer) // 2, 4 * _ANSWER_TOKENS)
            prompt, answer = prompt + answer[:lead], answer[lead:]
        answer = answer[:_ANSWER_TOKENS]
        if media:  # an export must not depend on the data's files, so an image that is gone becomes noise
            return Probe(prompt + answer[:-1], len(answer), tuple(map(_or_made_up, media)))
        longest = min(_LONGEST, self._facts.context or _LONGEST)
        return Probe((prompt + answer[:-1])[-longest:], len(answer))

    def _answered(self, model: Any, prompt: list[int]) -> Probe:
        ids = torch.tensor([prompt], device=model.device)
        whole = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=_ANSWER_TOKENS)
        return self._probe(prompt, whole[0, len(prompt) :].tolist())

    def _sample(self) -> Example:
        """For a run of 0.1 that held nothing out, and so has kept no example."""
        ids = np.array(self._tuned.tokenizer.encode(SAMPLE.read_text(encoding="utf-8")[:1000]))
        return Example(ids, np.arange(len(ids)) > 0)


def _or_made_up(image: Media) -> Media:
    with suppress(Malformed):
        if inspect_image(image.source).digest == image.digest:
            return image
    return image._replace(source="", digest=f"in place of {image.digest}")
