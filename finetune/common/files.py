"""Where things live on disk, and how they get there whole."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from finetune.common.errors import FinetuneError, UsageError

_PACKAGE = Path(__file__).parents[1]
_LOCK_ATTEMPTS = 10
_SECRET_NAME = re.compile(r"TOKEN$|SECRET|PASSWORD|API_KEY|ACCESS_KEY")
_SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)")


def bundled(name: str) -> Path:
    """`conf` or `recipes`: inside the package in a wheel, beside it in a checkout."""
    packaged = _PACKAGE / "bundled" / name
    return packaged if packaged.is_dir() else _PACKAGE.parent / name


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` resolved. As in a shell, the `~name` of no user stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def as_shown(path: Path) -> str:
    """From the working directory, if it lies there."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def cache_folder(name: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "finetune"
    folder = Path(os.environ.get("FINETUNE_CACHE") or default).absolute() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def tail(path: Path, size: int) -> bytes:
    """Its last whole lines within that size, or nothing if it cannot be read."""
    try:
        with path.open("rb") as file:
            start = file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
            return file.read(size).partition(b"\n")[2] if start else file.read(size)
    except OSError:
        return b""


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a name to write a file or folder under; it becomes `path` only once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        publish(partial, path)
    finally:
        remove(partial)


@contextmanager
def exclusively(path: Path, destination: Path, elsewhere: str) -> Iterator[IO[str]]:
    """Open and lock the file that stands for `destination`. The kernel drops the lock of a process that dies."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+", buffering=1, encoding="ascii", errors="replace")
    except OSError as error:
        raise UsageError(f"{destination} cannot be written.", f"{elsewhere.capitalize()}.", str(error)) from None
    with file:
        for _ in range(_LOCK_ATTEMPTS):  # `is_locked` holds it for an instant
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.02)
        else:
            what = f"Another process is already writing to {destination}."
            raise UsageError(what, f"Wait for it or stop it, or {elsewhere}.")
        yield file


def is_locked(path: Path) -> bool:
    """Whether a living process holds it through `exclusively`."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def leftovers(folder: Path) -> list[Path]:
    """What a killed `atomic` left there."""
    return [
        path for path in folder.glob(".*.partial") if re.fullmatch(r"\.(.+\.[0-9a-f]{8}|step-\d+)\.partial", path.name)
    ]


def publish(partial: Path, path: Path) -> None:
    for written in (*partial.rglob("*"), partial):
        _sync(written)
    partial.replace(path)
    _sync(path.parent)


def remove(path: Path) -> None:
    if not os.path.lexists(path):
        return
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def redact(text: str) -> str:
    """Blank out access tokens, passwords in URLs and the values of secret environment variables."""
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_NAME.search(name):
            text = text.replace(value, "***")
    return _SECRET_TEXT.sub("***", text)


def as_fields(error: FinetuneError) -> dict[str, str]:
    """For another process, without any secret."""
    return {"what": redact(error.what), "fix": redact(error.fix), "evidence": redact(error.evidence)}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
