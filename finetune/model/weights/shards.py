"""Streams of named tensors to and from safetensors files, holding one shard at a time."""

from __future__ import annotations

import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from finetune.files import write_json
from finetune.hub import weight_files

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
