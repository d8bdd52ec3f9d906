"""Write a run as one 16-bit transformers model, and check it against what it was made from."""

from __future__ import annotations

import re
import shutil
from pathlib import Path
from typing import Any

import torch

from finetune.data.sources import SAMPLE
from finetune.errors import GuardError, UsageError
from finetune.exporters.card import describe_export
from finetune.exporters.result import Export
from finetune.files import read_json
from finetune.hub import locate
from finetune.infer.tuned import Tuned
from finetune.model import side_files
from finetune.model.build import load_saved, release
from finetune.model.families.structure import load_config
from finetune.model.probe import distance, logits_of
from finetune.model.weights.dtypes import TORCH
from finetune.model.weights.merge import Merger
from finetune.model.weights.shards import Checkpoint, write_checkpoint
from finetune.plan.facts import Facts
from finetune.plan.hardware import GIB
from finetune.plan.precision import BYTES, comparison_precision, merged_dtype

_WORST_LAYER, _WORST_OUTPUT = 0.02, 0.25
_PROBE_TOKENS = 96
# Without a card, a larger model is not run, so that an export takes no more host memory than its shards do.
_HOST_GIB = 3
_MAY_DIFFER = re.compile("dtype|vocab_size|name_or_path|transformers_version|architectures|quantization_config")
_WRITTEN_ANEW = shutil.ignore_patterns("adapter_*", "model*.safetensors*", "config.json", *side_files.TOKENIZER_FILES)


def write_merged(tuned: Tuned, folder: Path) -> Export:
    trusted = tuned.config.model.trust_remote_code
    source = tuned.base_files().folder if tuned.is_adapter else tuned.folder.model
    merger = Merger(source, tuned.adapter if tuned.is_adapter else None, tuned.saved.vocabulary, trusted)
    stored = read_json(source / "config.json")
    dtype = merged_dtype(tuned.saved.compute, stored.get("dtype") or stored.get("torch_dtype"))
    shutil.copytree(tuned.folder.model, folder, ignore=_WRITTEN_ANEW)
    original = source if tuned.is_adapter else _original_of_whole(tuned)
    side_files.write_config(original, folder, dtype, merger.rows, trusted)
    side_files.write_processors(tuned.processor_files(original), folder, tuned.tokenizer, trusted)
    describe_export(tuned, folder, is_adapter=False)
    write_checkpoint(merger.tensors(TORCH[dtype]), folder)

    written = Checkpoint(folder)
    worst = max((merger.difference(name, written[name]) for name in merger.adapted), default=None)
    result = _with_outputs_compared(
        tuned, folder, Export(format="merged", path=folder, dtype=dtype, layer_difference=worst)
    )
    if not ((worst or 0) <= _WORST_LAYER and (result.difference or 0) <= _WORST_OUTPUT):
        fix = "Nothing was written. Serve the run's model/ as it is."
        raise GuardError("The merged model does not match its base plus adapter.", fix, str(result))
    return result


def _original_of_whole(tuned: Tuned) -> Path:
    """The folder with a whole model's config and tokenizer as its makers wrote them.

    That is the saved model, except that format 1's first release rewrote them. So the base is used while it is there.
    """
    if tuned.saved.files:
        return tuned.folder.model
    try:
        base = locate(tuned.saved.base, tuned.saved.revision).folder
    except UsageError:
        return tuned.folder.model
    ours, theirs = (load_config(each, tuned.config.model.trust_remote_code) for each in (tuned.folder.model, base))
    return base if _architecture(ours.to_dict()) == _architecture(theirs.to_dict()) else tuned.folder.model


def _architecture(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _architecture(value) for key, value in settings.items() if not _MAY_DIFFER.search(str(key))}


def _with_outputs_compared(tuned: Tuned, merged: Path, result: Export) -> Export:
    facts = tuned.plan.facts
    precision = comparison_precision(tuned.precision, facts, tuned.hardware)
    room = (
        tuned.hardware.usable_gib / 2
        if tuned.hardware.kind == "cuda"
        else min(tuned.hardware.usable_gib / 2, _HOST_GIB)
    )
    if facts.parameters * BYTES[precision.compute] / GIB > room:
        return result.replace(notes=("The model is too large to run here, so it was checked layer by layer only.",))
    held_out = tuned.folder.held_out()
    ids = held_out[0].ids.tolist() if held_out else tuned.tokenizer.encode(SAMPLE.read_text(encoding="utf-8")[:1000])
    ids = ids[: min(_PROBE_TOKENS, facts.context or _PROBE_TOKENS)]

    def logits(folder: Path, adapter: Path | None, facts: Facts) -> torch.Tensor:
        vocabulary = tuned.saved.vocabulary if adapter else tuned.saved.vocabulary.replace(new_ids=())
        model, keys = load_saved(
            folder, adapter, vocabulary, facts, precision, tuned.device, tuned.config.model.trust_remote_code
        )
        if keys.missing:
            raise GuardError(
                "The merged model lacks weights.", "Serve the run's model/ as it is.", ", ".join(keys.missing[:5])
            )
        found = logits_of(model, ids)
        release(model)
        return found

    ours = logits(merged, None, facts.replace(quantized_bits=None))
    with tuned.loaded() as model:
        from_trained = distance(ours, logits_of(model, ids))
    if tuned.plan.method in ("lora", "full"):
        return result.replace(difference=from_trained)
    if facts.quantized_bits:
        note = "The base exists only quantized, so it was dequantized first."
        return result.replace(difference=from_trained, difference_from_trained=from_trained, notes=(note,))
    unquantized = logits(tuned.base_files().folder, tuned.adapter, facts)
    return result.replace(difference=distance(ours, unquantized), difference_from_trained=from_trained)
