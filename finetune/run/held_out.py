"""The examples that stay with a run, so that `eval` and `export` need neither the data file nor the token cache.

`held_out.npz` has all that were held out. `trained.npz` has a few that were trained on, and every prompt's hash.
Of an image they have the path and the digest, and not the file.
"""

from __future__ import annotations

import io
import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from finetune.common.errors import Damaged
from finetune.common.stored import REBUILD
from finetune.data.examples import Example, Examples, Integers, shuffled
from finetune.data.rows.prompts import Question
from finetune.data.tokens.vision import Media

_TRAINED_KEPT = 16


class Trained(NamedTuple):
    examples: list[Example]
    prompts: Integers


def read(path: Path) -> list[Example]:
    with _opened(path) as stored:
        return _examples(stored)


def read_trained(path: Path) -> Trained:
    with _opened(path) as stored:
        return Trained(_examples(stored), stored["prompts"])


def as_bytes(held_out: Examples) -> bytes | None:
    return _as_bytes(list(held_out.with_references())) if len(held_out) else None


def trained_as_bytes(trained: Examples) -> bytes:
    few = [trained[int(position)] for position in shuffled(len(trained), 0)[:_TRAINED_KEPT]]
    return _as_bytes(few, prompts=np.unique(trained.column("prompt")))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with np.load(path) as stored:
            yield stored
    except (zipfile.BadZipFile, zlib.error, ValueError, LookupError, EOFError, OSError, RuntimeError) as error:
        raise Damaged(path, str(error)[:200], REBUILD) from None


def _examples(stored: Any) -> list[Example]:
    ids, supervised = (np.split(stored[name], stored["ends"][:-1]) for name in ("ids", "supervised"))
    rows = list(map(Example, ids, supervised, stored["origins"].tolist()))
    if "media" in stored:
        listed = json.loads(stored["media"].tobytes())
        rows = [
            replace(row, media=tuple(Media(*image) for image in own)) for row, own in zip(rows, listed, strict=True)
        ]
    if "paired" in stored:
        rows = [replace(one, rejected=other) for one, other in zip(rows[::2], rows[1::2], strict=True)]
    if "labels" in stored:
        rows = [replace(row, label=label) for row, label in zip(rows, stored["labels"].tolist(), strict=True)]
    for name in ("question", "reference"):
        if f"{name}s" in stored:
            found: list[Any] = [each and Question(*each) for each in json.loads(stored[f"{name}s"].tobytes())]
            rows = [replace(row, **{name: each}) for row, each in zip(rows, found, strict=True)]
    return rows


def _as_bytes(rows: list[Example], **more: Any) -> bytes:
    if rows[0].rejected:
        more["paired"] = True
    if rows[0].label is not None:
        more["labels"] = [row.label for row in rows]
    for name in ("question", "reference"):
        if any(found := [getattr(row, name) for row in rows]):
            more[f"{name}s"] = np.frombuffer(json.dumps(found).encode(), np.uint8)
    sequences = [sequence for row in rows for sequence in row.sequences]
    if any(media := [sequence.media for sequence in sequences]):
        more["media"] = np.frombuffer(json.dumps(media).encode(), np.uint8)
    np.savez_compressed(
        buffer := io.BytesIO(),
        ids=np.concatenate([sequence.ids for sequence in sequences]),
        supervised=np.concatenate([sequence.supervised for sequence in sequences]),
        ends=np.cumsum([len(sequence.ids) for sequence in sequences]),
        origins=np.array([sequence.origin for sequence in sequences]),
        **more,
    )
    return buffer.getvalue()
