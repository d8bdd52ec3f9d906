"""Bytes to text."""

from __future__ import annotations

import gzip
import io
import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from finetune.data.read.records import MAX_RECORD, Document, Malformed, Note, too_large

_SAMPLE = 1 << 16
_STRETCH = 1 << 21
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")
_GUESSED = ("utf-16-le", "utf-16-be", "cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949", "big5", "cp1253",
            "cp1254", "cp1255", "cp1256", "mac_roman", "cp850")  # fmt: skip


def open_bytes(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path)) if zipped else path.open("rb")


def open_text(path: Path, encoding: str, errors: str = "strict") -> TextIO:
    return io.TextIOWrapper(open_bytes(path), "utf-8-sig" if encoding == "utf-8" else encoding, errors, newline="")


def lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise too_large(number)
        yield line


def guess_encoding(path: Path, note: Note) -> str:
    import chardet

    with open_bytes(path) as file:
        sample = file.read(_SAMPLE)
        if b"\0" not in sample:  # only lines with an accent tell anything, and the first may be far down
            file.seek(0)
            first, rest = file.readline(_SAMPLE), iter(partial(file.readline, _SAMPLE), b"")
            sample = first + b"".join(itertools.islice((line for line in rest if not line.isascii()), 200))
    guess = chardet.detect(sample, include_encodings=_UNICODE + _GUESSED, compat_names=False)["encoding"] or "utf-8"
    if "\0" in sample.decode(guess, "replace")[:2048]:
        fix = "Save it as text, CSV, JSONL, Parquet or xlsx. In a folder, a glob such as 'docs/*.md' leaves it out."
        raise Malformed("this is not a text file: it holds NUL bytes", fix)
    accented = [line for line in sample.splitlines() if not line.isascii()]
    if 2 * sum("\ufffd" not in line.decode(errors="replace") for line in accented) >= len(accented) > 1:
        return "utf-8"  # with stray bytes: their line is refused, where a code page would garble all the others
    if guess not in _UNICODE:
        words = sample.decode(guess, "replace").split()
        word = next((word for word in words if not word.isascii()), "".join(words[:1]))[:40]
        note(f"read as {guess}, a guess that gives {word!r}; data.encoding overrides it")
    return "utf-8" if guess == "ascii" else guess


def undecodable(path: Path, encoding: str) -> Malformed:
    with open_text(path, encoding, "replace") as file:
        line = next((number for number, text in enumerate(lines(file), 1) if "\ufffd" in text), 0)
    fix = "If the file mixes encodings, retype that line. Otherwise set data.encoding, or save it as UTF-8."
    return Malformed(f"a byte is not valid {encoding.upper()}", fix, line)


def read_plain(file: TextIO) -> Iterator[Document]:
    file.reconfigure(newline=None)  # type: ignore[attr-defined]
    line, unbroken, text = 1, 0, file.read(_STRETCH)
    while text:
        text += file.readline(_STRETCH)
        unbroken = 0 if "\n" in text else unbroken + len(text)
        if unbroken > MAX_RECORD and isinstance(file.buffer, gzip.GzipFile):
            raise Malformed("a compressed line is over 16 MiB", "If it is meant, unpack the file first.", line)
        following = file.read(_STRETCH)
        if text.strip():
            yield Document(line, text, is_last=not following)
        line, text = line + text.count("\n"), following
