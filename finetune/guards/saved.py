"""Read a saved model back before calling the run finished."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from finetune.common.findings import Finding
from finetune.config.schema import Dtype
from finetune.guards.audit import listed
from finetune.guards.proof import TOLERANCE
from finetune.model.families import structure
from finetune.model.probe import Outputs
from finetune.model.weights.dense import DenseCheckpoint
from finetune.model.weights.load import Keys
from finetune.model.weights.shards import Checkpoint, destinations, lora_layers, saved_name

_FIX = "The last checkpoint is kept. Check the disk, and run the same command to save again."
# Adam moves a value by about the learning rate in each step, and no useful rate is near these.
_NO_UPDATE, _SLIGHT_UPDATE = 1e-9, 1e-6
_WIPED = 0.25


def check_files(folder: Path, trained: dict[str, Tensor], base: Path, beat: Callable[[], None]) -> Iterator[Finding]:
    is_adapter = (folder / "adapter_config.json").exists()
    expected = {saved_name(name): tensor for name, tensor in trained.items()}
    sizes: dict[str, int] = {}
    changed, largest_b, shrunk = False, 0.0, list[bool]()
    try:
        saved, original = Checkpoint(folder), Checkpoint(base)
        changed = not is_adapter and _differs_from(original, saved)
        for name in saved:
            beat()
            tensor = saved[name]
            sizes[name] = tensor.numel()
            if ".lora_B." in name and tensor.numel():
                largest_b = max(largest_b, float(tensor.abs().max()))
            elif not is_adapter and tensor.ndim > 1 and name in original and original[name].element_size() > 1:
                shrunk.append(bool(_size(tensor) < _WIPED * _size(original[name])))
            is_usable = tensor.numel() and tensor.isfinite().all()
            # Some towers have infinite bounds to clip at.
            if not (is_usable or (name in original and torch.equal(original[name].float(), tensor.float()))):
                yield _bad("holds an empty or non-finite tensor", name)
            if name in expected and not torch.equal(tensor, expected[name]):
                yield _bad("differs from the trained weights", name)
    except (SafetensorError, OSError) as error:
        yield _bad("cannot be read", str(error))
    if is_adapter and (absent := sorted(expected.keys() - sizes.keys())):
        yield _bad("lacks tensors", listed(absent))
    if is_adapter and (extra := sorted(name for name in sizes.keys() - expected.keys() if ".lora_" in name)):
        yield _bad("holds tensors that were not trained", listed(extra))
    # transformers renames and splits some tensors as it saves, so a whole model is compared by size.
    values = sum({tensor.data_ptr(): tensor.numel() for tensor in trained.values()}.values())
    if sum(sizes.values()) < values:
        yield _bad("lacks tensors", f"it holds {sum(sizes.values()):,} of {values:,} values")
    fix = "Raise train.lr, lower train.weight_decay, or train for longer."
    evidence = f"no value of LoRA's B is above {largest_b:.1g}" if is_adapter else "no weight has changed"
    if not changed and largest_b < _NO_UPDATE:
        yield Finding("saved_model", "The saved model is the same as its base.", evidence, fix)
    elif is_adapter and largest_b < _SLIGHT_UPDATE:
        yield Finding("saved_model", "The saved model hardly differs from its base.", evidence, fix, fatal=False)
    if 2 * sum(shrunk) > len(shrunk):
        evidence = f"{sum(shrunk)} of {len(shrunk)} matrices are under {_WIPED:.0%} of their size in the base"
        yield Finding(
            "saved_model", "Training has wiped out the model's weights.", evidence, "Lower train.weight_decay."
        )


def _size(matrix: Tensor) -> float:
    """From its first rows, which tell as much as all."""
    return float(matrix.flatten()[: 1 << 16].float().norm())


def check_keys(folder: Path, base: Path, trust_remote_code: bool) -> Iterator[Finding]:
    """Against the class that the base's users load, unquantized and without values, so that any size can be checked."""
    config = structure.load_config(base, trust_remote_code)
    outline = structure.outline(config, trust_remote_code)
    if (folder / "adapter_config.json").exists():
        try:
            wanted = set(lora_layers(outline, folder))
        except ValueError as error:  # none of its targets exists
            yield _bad(f"does not load on {type(outline).__name__}", str(error)[:300])
            return
        found = {name.partition(".lora_")[0] for name in Checkpoint(folder) if ".lora_" in name}
        yield from _check_loaded(Keys(sorted(wanted - found), sorted(found - wanted)))
        return
    if structure.load_config(folder, trust_remote_code).model_type != config.model_type:
        yield _bad("is not of its base's class", type(outline).__name__)
    before, after = (
        {each.parameter for each in destinations(outline, names).values()}
        for names in (DenseCheckpoint(base, config), Checkpoint(folder))
    )
    own, tied = outline.state_dict().keys(), outline.all_tied_weights_keys
    yield from _check_loaded(
        Keys(sorted((before & own) - after - {*tied, *tied.values()}), sorted(after - before - own))
    )


def _check_loaded(keys: Keys) -> Iterator[Finding]:
    if keys.missing:
        yield _bad("loads with weights missing", listed(keys.missing))
    if keys.unexpected:
        yield _bad("holds weights that its base's class has no place for", listed(keys.unexpected))


def check_outputs(reloaded: Outputs, in_memory: Outputs, keys: Keys, compute: Dtype) -> Iterator[Finding]:
    yield from _check_loaded(keys)
    if not all(difference <= TOLERANCE[compute] / 4 for difference in reloaded.differences(in_memory)):
        yield _bad("does not compute what was trained", f"loss {reloaded.loss:.5f}, and {in_memory.loss:.5f} in memory")


def _bad(what: str, evidence: str) -> Finding:
    return Finding("saved_model", f"The saved model {what}.", evidence, _FIX)


def _differs_from(base: Checkpoint, saved: Checkpoint) -> bool:
    """True also when no tensor can be paired by name, since then nothing shows the two to be the same."""
    pairs = ((base[name], saved[name]) for name in saved if name in base)
    same = (old.shape == new.shape and torch.equal(torch.empty_like(new).copy_(old), new) for old, new in pairs)
    return not (next(same, False) and all(same))
