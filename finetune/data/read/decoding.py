"""Bytes to text: gzip, byte-order marks and legacy code pages."""

from __future__ import annotations

import codecs
import gzip
import io
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from finetune.data.read.records import MAX_RECORD, Malformed, Note, too_large

_BLOCK = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# What spreadsheets write, commonest first.
_LEGACY = ("cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949", "big5", "cp1253", "cp1254", "cp1255", "cp1256",
           "mac_roman", "cp850")  # fmt: skip


def open_bytes(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path)) if zipped else path.open("rb")


def open_text(path: Path, encoding: str) -> TextIO:
    return io.TextIOWrapper(open_bytes(path), "utf-8-sig" if encoding == "utf-8" else encoding, newline="")


def lines(file: TextIO) -> Iterator[str]:
    number = 0
    while line := file.readline(MAX_RECORD + 1):
        number += 1
        if len(line) > MAX_RECORD:
            raise too_large(number)
        yield line


def detect_encoding(path: Path, note: Note) -> str:
    with open_bytes(path) as file:
        head = file.read(4096)
    for mark, encoding in _MARKS:
        if head.startswith(mark) and encoding != "utf-8-sig":
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 50, 4 * min(even, odd)):
        encoding = "utf-16-le" if odd > even else "utf-16-be"
        note(f"read as {encoding}, a guess; data.encoding overrides it")
        return encoding
    if even + odd:
        raise Malformed("this is not a text file", "Save the data as CSV, JSONL, JSON, Parquet or xlsx.")
    fault = _first_fault(path)
    if fault is None:
        return "utf-8"
    line, sample, was_utf8 = fault
    if was_utf8:
        fix = "The text around it is UTF-8, so the file mixes encodings. Retype that line, or save it again as UTF-8."
        raise Malformed("a byte is not valid UTF-8", fix, line)
    encoding = _code_page(sample, line)
    word = next(word for word in sample.split() if not word.isascii()).decode(encoding, "replace")[:40]
    note(f"not UTF-8; read as {encoding}, a guess that gives {word!r} on line {line}; data.encoding overrides it")
    return encoding


def _first_fault(path: Path) -> tuple[int, bytes, bool] | None:
    """The first line that is not UTF-8, the non-ASCII lines near it, and whether other text is real UTF-8."""
    decoder, line, multibyte = codecs.getincrementaldecoder("utf-8")(), 1, False
    with open_bytes(path) as file:
        while True:
            block = file.read(_BLOCK)
            try:
                multibyte |= not decoder.decode(block, final=not block).isascii()
            except UnicodeDecodeError as error:
                foreign = [row for row in (block + file.read(_BLOCK)).splitlines() if not row.isascii()]
                valid = sum("\ufffd" not in row.decode(errors="replace") for row in foreign)
                mixed = multibyte or 2 * valid >= len(foreign)
                return line + block[: error.start].count(b"\n"), b"\n".join(foreign), mixed
            if not block:
                return None
            line += block.count(b"\n")


def _code_page(sample: bytes, line: int) -> str:
    from charset_normalizer import from_bytes

    if _reads_as_western(sample):
        return "cp1252"
    best = from_bytes(sample, cp_isolation=list(_LEGACY)).best()
    if best is None:
        raise Malformed("the encoding is unclear", "Name it, as in data.encoding=cp1250, or save it as UTF-8.", line)
    return min(best.could_be_from_charset, key=lambda name: _LEGACY.index(name) if name in _LEGACY else len(_LEGACY))


def _reads_as_western(sample: bytes) -> bool:
    """Statistics cannot tell Latin code pages apart on a few accents, so the commonest wins if it looks sane."""
    text = sample.decode("cp1252", "replace")
    ordinary = set("àáâãäåæçèéêëíîïñòóôõöøùúûüßœÀÁÄÅÆÇÉÍÑÓÖØÚÜ")
    for index, char in enumerate(text):
        inside_word = text[index - 1 : index].isalpha() and text[index + 1 : index + 2].isalpha()
        if char.isascii() or char in ordinary:
            if all(letter in ordinary for letter in text[index : index + 4].ljust(4)):
                return False
        elif (
            char == "\ufffd"
            or char in "šžŸƒˆ˜ðþýÐÞ"
            or (inside_word and char not in "’–—…\xa0\xad" and not char.isupper())
        ):
            return False
    return True
