"""`held_out.npz` stays with the run, so that `finetune eval` needs neither the data file nor the token cache."""

from __future__ import annotations

import io
import json
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from finetune.data.examples import Example, Examples
from finetune.data.rows.prompts import Question
from finetune.errors import Damaged
from finetune.saved_files import REBUILD


def read(path: Path) -> list[Example]:
    try:
        with np.load(path) as stored:
            ids, supervised = (np.split(stored[name], stored["ends"][:-1]) for name in ("ids", "supervised"))
            sequences = list(map(Example, ids, supervised, stored["origins"].tolist()))
            if "questions" in stored:
                questions = (Question(*each) for each in json.loads(stored["questions"].tobytes()))
                return [replace(each, question=asked) for each, asked in zip(sequences, questions, strict=True)]
            if "paired" in stored:
                return [
                    replace(one, rejected=other) for one, other in zip(sequences[::2], sequences[1::2], strict=True)
                ]
            labels = stored["labels"].tolist() if "labels" in stored else [None] * len(sequences)
            return [replace(each, label=label) for each, label in zip(sequences, labels, strict=True)]
    except (zipfile.BadZipFile, zlib.error, ValueError, LookupError, EOFError, OSError, RuntimeError) as error:
        raise Damaged(path, str(error)[:200], REBUILD) from None


def as_bytes(held_out: Examples) -> bytes | None:
    if not (examples := [sequence for row in held_out for sequence in row.sequences]):
        return None
    verdicts: dict[str, Any] = {"paired": True} if examples[0].rejected else {}
    verdicts |= {} if examples[0].label is None else {"labels": [example.label for example in examples]}
    if examples[0].question:
        verdicts["questions"] = np.frombuffer(json.dumps([each.question for each in examples]).encode(), np.uint8)
    np.savez_compressed(
        buffer := io.BytesIO(),
        ids=np.concatenate([example.ids for example in examples]),
        supervised=np.concatenate([example.supervised for example in examples]),
        ends=np.cumsum([len(example.ids) for example in examples]),
        origins=np.array([example.origin for example in examples]),
        **verdicts,
    )
    return buffer.getvalue()
