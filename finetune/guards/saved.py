"""Read a saved model back before calling the run finished."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from finetune.config.schema import Dtype
from finetune.findings import Finding
from finetune.guards.proof import TOLERANCE
from finetune.guards.weights import listed
from finetune.model.adapters import saved_name
from finetune.model.probe import Outputs
from finetune.model.weights.shards import Checkpoint

_FIX = "The last checkpoint is kept. Check the disk, and run the same command to save again."


def check_files(folder: Path, trained: dict[str, Tensor], base: Path, beat: Callable[[], None]) -> Iterator[Finding]:
    is_adapter = (folder / "adapter_config.json").exists()
    expected = {saved_name(name): tensor for name, tensor in trained.items()}
    sizes: dict[str, int] = {}
    changed = False
    try:
        saved = Checkpoint(folder)
        changed = not is_adapter and _differs_from(Checkpoint(base), saved)
        for name in saved:
            beat()
            tensor = saved[name]
            sizes[name] = tensor.numel()
            changed |= ".lora_B." in name and bool(tensor.any())
            if not tensor.numel() or not tensor.isfinite().all():
                yield _bad("holds an empty or non-finite tensor", name)
            if name in expected and not torch.equal(tensor, expected[name]):
                yield _bad("differs from the trained weights", name)
    except (SafetensorError, OSError) as error:
        yield _bad("cannot be read", str(error))
    if is_adapter and (absent := sorted(expected.keys() - sizes.keys())):
        yield _bad("lacks tensors", listed(absent))
    # transformers renames and splits some tensors as it saves, so a whole model is compared by size.
    values = sum({tensor.data_ptr(): tensor.numel() for tensor in trained.values()}.values())
    if sum(sizes.values()) < values:
        yield _bad("lacks tensors", f"it holds {sum(sizes.values()):,} of {values:,} values")
    if not changed:
        fix = "Raise train.lr or train for longer."
        yield Finding("saved_model", "The saved model is the same as its base.", "no weight has changed", fix)


def check_outputs(reloaded: Outputs, in_memory: Outputs, missing: list[str], compute: Dtype) -> Iterator[Finding]:
    if missing:
        yield _bad("loads with weights missing", listed(missing))
    if not all(difference <= TOLERANCE[compute] / 4 for difference in reloaded.differences(in_memory)):
        yield _bad("does not compute what was trained", f"loss {reloaded.loss:.5f}, and {in_memory.loss:.5f} in memory")


def _bad(what: str, evidence: str) -> Finding:
    return Finding("saved_model", f"The saved model {what}.", evidence, _FIX)


def _differs_from(base: Checkpoint, saved: Checkpoint) -> bool:
    """True also when no tensor can be paired by name, since then nothing shows the two to be the same."""
    pairs = ((base[name], saved[name]) for name in saved if name in base)
    same = (old.shape == new.shape and torch.equal(torch.empty_like(new).copy_(old), new) for old, new in pairs)
    return not (next(same, False) and all(same))
