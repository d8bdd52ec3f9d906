"""The data files that the page offers, and those that are uploaded to it."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from finetune.common.errors import UsageError
from finetune.data.rows.formats import format_named
from finetune.run.listing import is_run
from finetune.ui.access import Roots

MOST_UPLOAD_BYTES = 512 << 20
_UPLOADS = ".uploads"
# An upload must not fill the disk on which runs save their checkpoints.
_BYTES_KEPT_FREE = 1 << 30
_MOST_OFFERED = 200
_MOST_SEARCHED = 5000
_DEEPEST = 2


def offered_files(roots: Roots) -> list[str]:
    """Uploads, and tables near the working directory. Any other can be typed."""
    uploads = sorted((roots.runs / _UPLOADS).glob("*/*"))
    nearby = itertools.islice(_nearby(roots.work), _MOST_SEARCHED)
    tables = [path for path in nearby if format_named(path) not in (None, "md")]
    return [roots.as_typed(path) for path in [*uploads, *tables][:_MOST_OFFERED] if roots.holds(path)]


def _nearby(root: Path) -> Iterator[Path]:
    for place, folders, names in os.walk(root):
        if Path(place) != root and any(name.endswith(".safetensors") for name in names):  # a model's JSON is no data
            continue
        is_deepest = len(Path(place).relative_to(root).parts) == _DEEPEST
        folders[:] = sorted(name for name in folders if not (is_deepest or name[0] == "." or is_run(Path(place, name))))
        yield from (Path(place, name) for name in sorted(names) if name[0] != ".")


async def store_upload(roots: Roots, name: str, size: int, chunks: AsyncIterator[bytes]) -> str:
    """Returns its path. It lies in a folder that is named after its content, so it never replaces another file."""
    name = re.sub(r"[^\w.+-]+", "_", name).lstrip(".")[-60:]
    if not (format_named(Path(name)) or name.lower().endswith(".txt")):
        raise UsageError(f"{name} is no kind of data file.", "Upload CSV, TSV, JSON, JSONL, Excel, Parquet or text.")
    uploads = roots.confined(roots.runs / _UPLOADS)
    uploads.mkdir(parents=True, exist_ok=True)
    _check_size(size, uploads)
    content = hashlib.sha256()
    with tempfile.TemporaryDirectory(dir=uploads, prefix=".") as scratch:
        partial = Path(scratch, "partial", name)  # a level deeper than those that are offered
        partial.parent.mkdir()
        with partial.open("wb") as file:
            async for chunk in chunks:
                _check_size(file.tell() + len(chunk), uploads)  # a request need not say how long it is
                content.update(chunk)
                file.write(chunk)
        if not partial.stat().st_size:
            raise UsageError(f"{name} is empty.", "Save it again, and upload that.")
        path = uploads / content.hexdigest()[:12] / name
        path.parent.mkdir(exist_ok=True)
        if not path.exists():
            partial.replace(path)
    return roots.as_typed(path)


def _check_size(size: int, uploads: Path) -> None:
    if size > MOST_UPLOAD_BYTES:
        what = f"An upload may have {MOST_UPLOAD_BYTES >> 20} MiB at most."
        raise UsageError(what, "Copy the file into the working directory, and type its name.")
    if shutil.disk_usage(uploads).free < _BYTES_KEPT_FREE:
        raise UsageError(f"The disk that holds {uploads} is nearly full.", "Free some space.")
