"""A row's images: the columns that hold them, and their places in its turns.

In a message's content, `IMAGE` stands at the place of each image, and its `images` lists their sources in that order.
"""

from __future__ import annotations

import base64
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from finetune.common.errors import DataError, suggest
from finetune.common.files import expanded
from finetune.data.read.images import ImageSource, as_file, is_image_name, listed_images
from finetune.data.read.records import Malformed, Note, Record, canonical, unreadable
from finetune.data.rows.fields import Fields, is_blank, spelt_out, take
from finetune.data.rows.splits import split_named

IMAGE = "\ufdd1"
"""Unicode reserves it for such inner use."""
MARKER = "<image>"
"""How users write an image's place, and how it is shown to them."""

USUAL_COLUMNS = frozenset(name + plural for name in ("image", "img", "photo", "picture") for plural in ("", "s"))
IMAGE_COLUMN = re.compile(r"(image|img|photo|picture)s?(_?\d+|_?(url|path|file|name|file_?name)s?)?")
FILE_COLUMN = re.compile(r"(file_?(name|path)?|path)s?")
_URL = re.compile(r"[a-z][a-z0-9+]+://", re.I)
# As the layouts with markers write it. A question about SVG's tag of that name has a space after it.
_OPENING_MARKER = re.compile(rf"{MARKER}[\n\w<]")

Turns = list[dict[str, Any]]
ImageSearch = Literal["named", "present", "none"]
"""Whether a column of any name is taken for images when it names some, only when those files are there, or never.

The second is for a model that reads only text, whose data may just record which scan a text came from.
"""


# Which columns hold images.


def image_columns(
    rows: Sequence[dict[str, Any]], given: str | None, folder: Path, file: str, search: ImageSearch
) -> tuple[str, ...]:
    """From a file's first rows, and `data.images`."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    if given:
        parts = [given] if any(given in Fields(row) for row in rows) else given.split("+")
        for part in parts:
            if not any(part in Fields(row) for row in rows):
                raise DataError(f"{file} has no column {part!r}, which data.images names.", suggest(part, names))
        return tuple(parts)

    filled = [name for name in names if not all(is_blank(row.get(name)) for row in rows)]
    found = [name for name in filled if canonical(name) in USUAL_COLUMNS]
    found = found or [name for name in filled if IMAGE_COLUMN.fullmatch(canonical(name))]
    found = found or [name for name in filled if _names_images(rows, name, folder if search == "present" else None)]
    if len(found) > 1 and not all(name[-1].isdigit() for name in found):
        fix = f"Add data.images={shlex.quote(found[0])}, or for all of them data.images={shlex.quote('+'.join(found))}."
        raise DataError(f"{file} has several columns that could hold the images.", fix)
    return tuple(found)


def _names_images(rows: Sequence[dict[str, Any]], column: str, folder: Path | None) -> bool:
    """With `folder`, some of them must be there."""
    values = [row[column] for row in rows if not is_blank(row.get(column))]
    if all(isinstance(value, dict) and value.keys() == {"bytes", "path"} for value in values):
        return all(value["path"] is None or is_image_name(value["path"]) for value in values)
    names = [name for value in values for name in (_names_in(value) if isinstance(value, str) else _as_list(value))]
    names = [name for name in names if is_image_name(name) and not _URL.match(name)]
    if 2 * len(names) <= len(values):
        return False
    return folder is None or any(os.path.isfile(_path(each, folder)) for each in names)  # noqa: PTH113


def listing_rows(path: Path, note: Note) -> Iterator[Record]:
    """For a folder of images. The folders within it are their labels, but for one that is named after a split."""
    note("each image is a row, and they are numbered in the order of their names")
    names = listed_images(path)
    has_labels = any("label" in _listing_row(name) for name in names)
    for number, name in enumerate(names, 1):
        row = _listing_row(name)
        if has_labels and "label" not in row:
            row["label"] = unreadable("", f"an image is in no label's folder ({name})", "Move it into one.")
        yield Record(number, row)


def _listing_row(name: Path) -> dict[str, str]:
    row = {"image": name.as_posix()}
    folders = list(name.parent.parts)
    if folders and split_named(folders[0]):
        row["split"] = folders.pop(0)
    if folders:
        row["label"] = "/".join(folders)
    return row


# From what a cell or a block holds to the image's source.


def take_source(block: dict[str, Any]) -> Any:
    """What a block of type image says of it. None if the image is in a column of the row."""
    take(block, "type")
    for ignored in ("detail", "media_type", "mime_type", "format"):
        take(block, ignored)
    encoded = take(block, "bytes", "base64", "data")
    named = take(block, "path", "url", "image", "image_url", "source")
    if encoded:
        return _decoded(encoded) if isinstance(encoded, str) else encoded
    return take_source(named) if isinstance(named, dict) else named or None


def take_images(fields: Fields, columns: Sequence[str]) -> list[Any]:
    """The row's images, in the order of the columns."""
    found: list[Any] = []
    for name in columns:
        if name in fields:
            value = fields.peek(name)
            fields.consume(name, None, bool)
            if not is_blank(value):
                found += _names_in(value) if isinstance(value, str) else _as_list(value)
    sources = [take_source(each) if isinstance(each, dict) else each for each in found]
    return [source for source in sources if source]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _names_in(cell: str) -> list[Any]:
    """One name, a list as JSON or Python writes it, or names with a separator."""
    if re.match(r"""\s*\[\s*["'{]""", cell):
        try:
            return _as_list(spelt_out(cell))
        except Malformed:
            return [cell]
    parts = [part.strip() for part in re.split(r"[;,|\n]", cell) if part.strip()]
    return parts if all(map(is_image_name, parts)) else [cell]


def _located(given: Any, folder: Path | None) -> ImageSource:
    if isinstance(given, bytes):
        return given
    if not isinstance(given, str):
        raise Malformed(f"an image is given as {given!r:.40}", "Give its file's name, or a data: URI.")
    name = given.strip().removeprefix("file://")
    if name.startswith("data:"):
        return _decoded(name.partition(",")[2])
    if folder is None:
        raise Malformed("an image is not embedded, and no file or URL is read", "Send data:image/jpeg;base64,….")
    if _URL.match(name):
        raise Malformed(f"an image is a URL, which is not fetched ({name:.200})", "Download it, and give its path.")
    return _path(name, folder)


def _path(name: str, folder: Path) -> str:
    path = folder / expanded(name.strip())
    from_windows = folder / name.strip().replace("\\", "/")
    return str(from_windows if "\\" in name and not os.path.exists(path) else path)  # noqa: PTH110


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise Malformed("an embedded image is not valid base64", "Encode it again.") from None


# Their places.


def place_images(messages: Turns, listed: Sequence[Any], folder: Path | None, to_files: bool = False) -> None:
    """Give the `listed` images to the blocks that are empty, or else to the markers, or else to the first question.

    Names are files in `folder`, and are refused if that is None. With `to_files`, embedded images become files too.
    """
    with_blocks = [turn for turn in messages if "images" in turn]
    places = sum(turn["images"].count(None) for turn in with_blocks)
    if listed and not with_blocks:
        with_blocks = _mark_places(messages, len(listed))
        places = sum(len(turn["images"]) for turn in with_blocks)
    if places != len(listed):
        raise _mismatch(places, len(listed))

    remaining = iter(listed)
    for turn in with_blocks:
        if turn["role"] != "user":
            raise Malformed(f"an image is in a turn of the {turn['role']}", "Move it to a turn of the user.")
        if turn["content"].count(IMAGE) != len(turn["images"]):
            raise Malformed("a turn with an image holds the noncharacter U+FDD1", "Remove that character.")
        sources = [_located(next(remaining) if given is None else given, folder) for given in turn["images"]]
        turn["images"] = [as_file(each) if to_files and isinstance(each, bytes) else each for each in sources]


def _mark_places(messages: Turns, images: int) -> Turns:
    """Returns the turns that get an image."""
    marked = [turn for turn in messages if MARKER in turn["content"] and turn["role"] == "user"]
    for turn in marked:
        turn["images"] = [None] * turn["content"].count(MARKER)
        turn["content"] = turn["content"].replace(MARKER, IMAGE)
    if marked:
        return marked
    questions = [turn for turn in messages if turn["role"] == "user"][:1]
    for turn in questions:
        turn["images"] = [None] * images
        turn["content"] = IMAGE * images + turn["content"]
    return questions


def refuse_lone_markers(messages: Turns, has_column: bool) -> None:
    """For a row without images. Where the data has none either, the marker may be meant as text."""
    for turn in messages:
        if turn["role"] == "user" and MARKER in turn["content"]:  # noqa: SIM102
            if has_column or _OPENING_MARKER.match(turn["content"]):
                raise _mismatch(turn["content"].count(MARKER), 0)


def _mismatch(places: int, images: int) -> Malformed:
    what = f"the markers do not match the images (it marks {places}, and lists {images})"
    return Malformed(what, f"Write one {MARKER} for each image, or none. data.images names the column of images.")


def images_in(messages: Turns) -> list[ImageSource]:
    return [source for turn in messages for source in turn.get("images", ())]


def with_markers(messages: Turns) -> Turns:
    """For rewards, metrics and people."""
    return [
        turn | {"content": turn["content"].replace(IMAGE, MARKER)} if "images" in turn else turn for turn in messages
    ]


def as_blocks(content: str) -> list[dict[str, Any]]:
    """As chat templates take a turn with images."""
    pieces = filter(None, re.split(f"({IMAGE})", content))
    return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
