"""Bytes to text."""

from __future__ import annotations

import gzip
import io
import itertools
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from finetune.data.read.records import MAX_RECORD, Document, Malformed, Note, too_large

_SAMPLE = 1 << 16
_STRETCH = 1 << 21
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")
_ACCENTED_LINES = 200
# chardet gives a rival this share of its best confidence when it cannot tell the two apart.
_TIE = 0.99
# It is never confident of a short text in Latin letters. From here on, its guess counts if no rival comes near.
_FAINT = 0.05
_GUESSES_SHOWN = 5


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


def sample_of(path: Path) -> bytes:
    """Only lines with an accent tell an encoding, and the first of them may be far down."""
    with open_bytes(path) as file:
        sample = file.read(_SAMPLE)
        if b"\0" in sample:
            return sample
        file.seek(0)
        first = file.readline(_SAMPLE)
        accented = (line for line in iter(partial(file.readline, _SAMPLE), b"") if not line.isascii())
        return first + b"".join(itertools.islice(accented, _ACCENTED_LINES))


def guess_encoding(path: Path, note: Note) -> str:
    """chardet's guess. Raises Malformed where it is unsure."""
    import chardet

    sample = sample_of(path)
    guesses = chardet.detect_all(sample, ignore_threshold=True, prefer_superset=True, compat_names=False)
    best = guesses[0]["encoding"] or "utf-8"
    if "\0" in sample.decode(best, "replace")[:2048]:
        fix = "Save it as text, CSV, JSONL, Parquet or xlsx. In a folder, a glob such as 'docs/*.md' leaves it out."
        raise Malformed("this is not a text file: it holds NUL bytes", fix)
    if best in _UNICODE or sample.isascii():
        return best if best.startswith("utf") else "utf-8"

    accented = [line for line in sample.splitlines() if not line.isascii()]
    if 2 * sum("\ufffd" not in line.decode(errors="replace") for line in accented) >= len(accented) > 1:
        return "utf-8"  # with stray bytes: their line is refused, where a code page would garble all the others

    readings: dict[str, tuple[str, float]] = {}  # encodings that give the same text are one guess
    for guess in guesses:
        if guess["encoding"]:
            readings.setdefault(sample.decode(guess["encoding"], "replace"), (guess["encoding"], guess["confidence"]))
    confidence, rival, *_ = [*(confidence for _, confidence in readings.values()), 0]
    is_sure = confidence >= chardet.MINIMUM_THRESHOLD and rival <= _TIE * confidence
    if not (is_sure or (confidence >= _FAINT and rival < confidence / 2)):
        raise _unsure(sample, [encoding for encoding, _ in readings.values()])
    note(f"read as {best}, which gives {_accented_words(sample, best)!r}")
    return best


def _unsure(sample: bytes, encodings: list[str]) -> Malformed:
    usual = [name for name in encodings if re.fullmatch(r"cp125\d|mac-roman|cp850", name)]
    shown = list(dict.fromkeys([encodings[0], *usual]))[:_GUESSES_SHOWN]
    choices = [f"data.encoding={name} gives {_accented_words(sample, name)!r}" for name in shown]
    fix = "Save it as UTF-8, or add the key that reads it rightly:\n" + "\n".join(choices)
    return Malformed("the file is not UTF-8, and its encoding is not clear", fix)


def _accented_words(sample: bytes, encoding: str) -> str:
    words = dict.fromkeys(word[:20] for word in re.split(r"[ \t\r\n,;]", sample.decode(encoding, "replace")))
    return " ".join(itertools.islice((word for word in words if not word.isascii()), 4))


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
