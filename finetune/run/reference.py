"""`reference.npz`: the log-probability of each scored sequence under the model as it stood before step 1."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from finetune.common.files import atomic

FILE, FORMAT = "reference.npz", 1


def write_reference(folder: Path, job: str, values: Mapping[int, float]) -> None:
    with atomic(folder / FILE) as partial, partial.open("wb") as file:
        keys, log_probs = np.fromiter(values.keys(), np.int64), np.fromiter(values.values(), np.float32)
        np.savez(file, format=FORMAT, job=job, keys=keys, log_probs=log_probs)


def read_reference(folder: Path, job: str | None) -> dict[int, float]:
    """By `Example.key`. Empty if the file is missing, damaged or another job's, since the values can be made again."""
    try:
        with zipfile.ZipFile(folder / FILE) as archive, np.load(folder / FILE) as stored:
            if archive.testzip() is None and (stored["format"], stored["job"]) == (FORMAT, job):
                return dict(zip(stored["keys"].tolist(), stored["log_probs"].tolist(), strict=True))
    except (OSError, zipfile.BadZipFile, zlib.error, ValueError, LookupError, EOFError, RuntimeError):
        pass
    return {}
