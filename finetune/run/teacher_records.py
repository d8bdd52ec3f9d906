"""`teacher/`: what a teacher has written and scored, as one record for each example.

Records lie in *parts*: files that never change, and that are named after their content. So a kill loses none that was
finished, a damaged one is known as such, and a run and the cache can share one by a hard link.
"""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import safe_open

from finetune.common.files import atomic
from finetune.common.stored import digests_of
from finetune.data.examples import SoftTargets

FOLDER = "teacher"
_SUFFIX = ".safetensors"


class Records:
    """By `Example.key`. They are read from the disk as they are asked for."""

    def __init__(self) -> None:
        self._places: dict[int, tuple[Any, int, int]] = {}
        self.parts: list[Path] = []

    def add(self, part: Path) -> None:
        """A key that is already known keeps its record."""
        file = safe_open(part, "np")
        ends = file.get_tensor("ends").tolist()
        for key, start, end in zip(file.get_tensor("keys").tolist(), [0, *ends], ends, strict=False):
            self._places.setdefault(key, (file, start, end))
        self.parts.append(part)

    def __contains__(self, key: int) -> bool:
        return key in self._places

    def __getitem__(self, key: int) -> bytes:
        file, start, end = self._places[key]
        return bytes(file.get_slice("data")[start:end].tobytes())


def as_part(records: Mapping[int, bytes]) -> bytes:
    tensors = {
        "keys": np.fromiter(records, np.int64),
        "ends": np.cumsum([len(record) for record in records.values()]),
        "data": np.frombuffer(b"".join(records.values()), np.uint8),
    }
    return bytes(safetensors.numpy.save(tensors))


def write_part(folder: Path, content: bytes) -> Path:
    path = folder / (hashlib.sha256(content).hexdigest() + _SUFFIX)
    if not is_sound(path):
        with atomic(path) as partial:
            partial.write_bytes(content)
    return path


def link_part(part: Path, folder: Path) -> None:
    with atomic(folder / part.name) as partial:
        try:
            os.link(part, partial)
        except OSError:  # it is on another disk
            shutil.copyfile(part, partial)


def is_sound(part: Path) -> bool:
    return part.is_file() and digests_of([part])[part.name] == part.stem


def sound_parts(folder: Path) -> list[Path]:
    return list(filter(is_sound, sorted(folder.glob(f"*{_SUFFIX}"))))


def keys_in(part: Path) -> set[int]:
    return set(safe_open(part, "np").get_tensor("keys").tolist())


def targets_as_record(targets: SoftTargets) -> bytes:
    return targets.ids.astype("<i4").tobytes() + targets.probs.astype("<f4").tobytes()


def targets_in(record: bytes, tokens: int) -> SoftTargets:
    ids, probs = np.frombuffer(record, "<i4").reshape(2, tokens, -1)
    return SoftTargets(ids, probs.view("<f4"))
