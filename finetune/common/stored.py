"""The one way that stored files are read: each is checked first, and a bad one is named with the way out.

A record is a JSON file that carries its own checksum, and the digests of the files that belong to it. The first
release wrote neither, so its files are checked only for their form.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from finetune.common.display import say
from finetune.common.errors import Damaged, UsageError
from finetune.common.files import atomic, cache_folder, digest, remove, write_json, write_text

T = TypeVar("T")
Digests = dict[str, str]
"""By file name."""

_SEAL = "checksum"
_CACHE_RECORD = ".digests"
_WORTH_REMEMBERING, _WORTH_ANNOUNCING = 1 << 24, 1 << 31
# A file system may give two writes within this time the same time stamp.
_CLOCK_TICK_NS = 2 * 10**9


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    plain = json.loads(json.dumps(record))
    write_json(path, plain | {_SEAL: digest(plain)})


def read_record(path: Path, fix: str, parse: Callable[[dict[str, Any]], T], newest_format: int | None = None) -> T:
    """`parse` may raise whatever a missing or mistyped field makes it raise."""
    try:
        record = json.loads(path.read_bytes())
        if _SEAL in record and record.pop(_SEAL) != digest(record):
            raise Damaged(path, "it is not as it was written", fix)
        if newest_format and record.get("format", 0) > newest_format:
            raise UsageError(f"{path} was written by a newer finetune.", "Upgrade finetune.")
        return parse(record)
    except (FileNotFoundError, NotADirectoryError):
        raise Damaged(path, None, fix) from None
    except (ValueError, LookupError, TypeError, AttributeError, IsADirectoryError, RecursionError) as error:
        raise Damaged(path, f"{type(error).__name__}: {error}".splitlines()[0][:200], fix) from None


def digests_of(paths: Iterable[Path]) -> Digests:
    """Of the whole content. A large file is read once, and then known by its size and times."""
    paths = list(paths)
    unknown = [path for path in paths if not _known_digest(path)]
    if (size := sum(path.stat().st_size for path in unknown)) > _WORTH_ANNOUNCING:
        say(
            f"Reading {size / 2**30:.0f} GiB in {unknown[0].parent} once, to know these files again later.", stderr=True
        )
    if size < _WORTH_REMEMBERING:
        return {path.name: _content_digest(path) for path in paths}
    with ThreadPoolExecutor(8) as pool:
        return dict(zip((path.name for path in paths), pool.map(_content_digest, paths), strict=True))


def check_files(folder: Path, expected: Mapping[str, str], fix: str) -> None:
    for name in expected:
        if not (folder / name).is_file():
            raise Damaged(folder / name, None, fix)
    for name, found in digests_of(folder / name for name in expected).items():
        if found != expected[name]:
            raise Damaged(folder / name, "its content has changed since it was recorded", fix)


def check_form(path: Path, fix: str) -> None:
    """What can be told without a digest: that JSON parses, and that a tensor file is as long as its header says."""
    if path.suffix == ".json":
        read_record(path, fix, bool)
    elif path.suffix == ".safetensors":
        try:
            size = path.stat().st_size
            with path.open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(min(length, size, 100_000_000)))
            ends = (entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__")
            if size != (wanted := 8 + length + max(ends, default=0)):
                raise Damaged(path, f"it has {size:,} bytes, and its header says {wanted:,}", fix)
        except FileNotFoundError:
            raise Damaged(path, None, fix) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Damaged(path, "its header cannot be read", fix) from None


def set_aside(path: Path, label: str) -> Path:
    """For what is in the way, and cannot be shown to be ours."""
    names = (path.with_name(f"{label}-{path.name}-{number}") for number in itertools.count(int(time.time())))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def is_cached(folder: Path) -> bool:
    try:
        for place, expected in read_record(folder / _CACHE_RECORD, "", lambda record: dict(record["folders"])).items():
            check_files(folder / place, expected, "")
    except Damaged:
        return False
    return True


def cached_folder(folder: Path, build: Callable[[Path], object]) -> Path:
    """An entry of our cache, built if it is missing or damaged. Processes that want the same one wait for the first."""
    with FileLock(f"{folder}.lock"):
        if not is_cached(folder):
            for leftover in (folder, *folder.parent.glob(f".{folder.name}.*")):
                remove(leftover)
            with atomic(folder) as partial:
                build(partial)
                places = {
                    place: digests_of(Path(place, name) for name in names) for place, _, names in os.walk(partial)
                }
                record = {os.path.relpath(place, partial): digests for place, digests in places.items()}
                write_record(partial / _CACHE_RECORD, {"folders": record})
    return folder


def cached_record(path: Path, parse: Callable[[dict[str, Any]], T]) -> T | None:
    with suppress(Damaged):
        return read_record(path, "", parse)
    return None


def _content_digest(path: Path) -> str:
    if known := _known_digest(path):
        return known
    memo, changed_at = _memo(path), path.stat().st_ctime_ns
    is_settled = time.time_ns() - changed_at > _CLOCK_TICK_NS
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if memo and is_settled:
        with suppress(OSError):
            write_text(memo, f"{found} {digest(found)}")
    return found


def _known_digest(path: Path) -> str | None:
    real = path.resolve()
    if path.is_symlink() and real.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", real.name):
        return real.name  # the Hub's cache names a large file by this very digest
    memo = _memo(path)
    found, _, check = memo.read_text(errors="replace").partition(" ") if memo and memo.exists() else ("", "", "")
    return found if check == digest(found) else None


def _memo(path: Path) -> Path | None:
    """Copying can keep a file's size and modification time, but not the time at which its inode changed."""
    status = path.stat()
    if status.st_size >= _WORTH_REMEMBERING:
        with suppress(OSError):
            key = digest(path.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            return cache_folder("digests") / key
    return None


# Whether a saved model's folder is whole, by the digests in its `finetune.json`.

DESCRIPTION = "finetune.json"
FORMAT = 1
REBUILD = "Run the command that trained it again, which rebuilds it."

# People edit the model card, and tell peft where the base has moved to.
_THEIRS_TO_EDIT = ("README.md", DESCRIPTION, "adapter_config.json")


def describe_files(folder: Path) -> dict[str, Any]:
    """The fields of `finetune.json` by which its folder is checked."""
    files = digests_of(path for path in sorted(folder.iterdir()) if path.is_file())
    has_adapter = "adapter_config.json" in files
    return {"files": files, "adapter_settings": _adapter_settings(folder, REBUILD) if has_adapter else None}


def recorded(folder: Path, fix: str = REBUILD) -> dict[str, Any]:
    """The checked `finetune.json` of a folder whose files are as it says."""
    record = read_record(folder / DESCRIPTION, fix, dict, FORMAT)
    files: Digests = record.get("files") or {}
    check_files(folder, {name: found for name, found in files.items() if name not in _THEIRS_TO_EDIT}, fix)
    if record.get("adapter_settings") and record["adapter_settings"] != _adapter_settings(folder, fix):
        raise Damaged(folder / "adapter_config.json", "its settings have changed since they were recorded", fix)
    if not files:
        is_adapter = any(folder.glob("adapter_*"))
        needed = ("adapter_config.json", "adapter_model.safetensors") if is_adapter else ("config.json",)
        for path in {*folder.iterdir(), *(folder / name for name in (*needed, "tokenizer_config.json"))}:
            check_form(path, fix)
        if not any(folder.glob("*.safetensors")):
            raise Damaged(folder / "model.safetensors", None, fix)
    return record


def _adapter_settings(folder: Path, fix: str) -> str:
    return digest(read_record(folder / "adapter_config.json", fix, dict) | {"base_model_name_or_path": None})
