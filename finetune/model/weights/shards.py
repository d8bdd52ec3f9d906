"""Streams of named tensors to and from safetensors files, and the names under which they are loaded."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from finetune.common.files import write_json
from finetune.common.hub import weight_files

# From a tensor's name in a file to the parameter that transformers or peft loads it into.

ADAPTER_FILE = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."


class Destination(NamedTuple):
    parameter: str
    """It may be one that the model lacks."""
    expert: int | None = None
    """Set where the file has a tensor for each expert, and the model one for all."""
    part: int = 0
    parts: int = 1
    """Several tensors are joined along their outputs, as gate and up are."""
    is_converted: bool = False
    """Whether the loader does more than rename it."""


def destinations(outline: Any, stored: Iterable[str]) -> dict[str, Destination]:
    """By transformers' own rules for this model."""
    rules, state = get_model_conversion_mapping(outline), outline.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def destination(name: str) -> Destination:
        parameter, pattern = rename_source_key(name, renamings, converters, outline.base_model_prefix, state)
        if parameter not in state and name in state:
            return Destination(name)
        if pattern is None:
            return Destination(parameter)
        joined = next(rule.source_patterns for rule in converters if pattern in rule.source_patterns)
        expert = re.search(r"\.experts\.(\d+)\.", name)
        return Destination(parameter, int(expert[1]) if expert else None, joined.index(pattern), len(joined), True)

    return {name: destination(name) for name in stored}


def saved_name(name: str) -> str:
    """A parameter's key in an adapter's file."""
    return name.replace(".default", "").replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


def lora_layers(outline: Any, adapter: Path) -> dict[str, Any]:
    """Gives the outline the layers that stock peft makes of the adapter's config. Returns them by their key's start."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig.from_pretrained(str(adapter))
    config.trainable_token_indices = None  # these and DoRA's magnitudes begin as copies of values
    config.use_dora = False
    with torch.device("meta"):
        adapted = get_peft_model(outline, config)
    return {name: module for name, module in adapted.named_modules() if "default" in getattr(module, "lora_A", ())}


# Streams of named tensors to and from safetensors files, holding one shard at a time.

SHARD_BYTES = 2 * 2**30


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, prefix: str) -> list[Path]:
    files: list[Path] = []
    pending: dict[str, Tensor] = {}
    size = 0

    def flush() -> None:
        files.append(folder / f"{prefix}-{len(files):05}.safetensors")
        save_file(pending, files[-1], {"format": "pt"})
        pending.clear()

    for name, tensor in tensors:
        pending[name] = tensor.detach().to("cpu", copy=True).contiguous()
        if (size := size + tensor.nbytes) >= SHARD_BYTES:
            flush()
            size = 0
    if pending:
        flush()
    return files


def write_checkpoint(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Under the names, and with the index, that transformers reads."""
    _index(write_shards(tensors, folder, "model"), folder)


def extend_checkpoint(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Add tensors to the one that is there."""
    present = weight_files(folder)
    if added := write_shards(tensors, folder, "more"):
        _index(present + added, folder)


def _index(files: list[Path], folder: Path) -> None:
    if len(files) == 1:
        files[0].rename(folder / "model.safetensors")
        return
    homes, size = dict[str, str](), 0
    for number, file in enumerate(files, 1):
        final = file.rename(folder / f"model-{number:05}-of-{len(files):05}.safetensors")
        homes |= dict.fromkeys(safe_open(final, "pt").keys(), final.name)
        size += final.stat().st_size
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": homes})


class Checkpoint:
    """A model folder's tensors by name. Each is mapped on its own, so its pages go when it does."""

    def __init__(self, folder: Path) -> None:
        self._homes = {name: path for path in weight_files(folder) for name in tensor_names(path)}

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __getitem__(self, name: str) -> Tensor:
        path = self._homes[name]
        tensor: Tensor = (
            safe_open(path, "pt").get_tensor(name) if path.suffix == ".safetensors" else _pickled(path)[name]
        )
        return tensor


def tensor_names(path: Path) -> list[str]:
    return list(safe_open(path, "pt").keys() if path.suffix == ".safetensors" else _pickled(path))


def _pickled(path: Path) -> dict[str, Tensor]:
    return dict(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))


def as_array(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.float().numpy()
