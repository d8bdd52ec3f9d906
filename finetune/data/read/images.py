"""Image files: as the model is shown them, and a folder of them as rows."""

from __future__ import annotations

import glob
import hashlib
import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from finetune.common.files import atomic, cache_folder
from finetune.data.read.records import Malformed

ImageSource = str | bytes
"""A file's absolute path, or its content."""

MOST_PIXELS = 80_000_000
_MOST_BYTES = 256 * 2**20
# Pillow knows more, and hands some of those to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_NAME = re.compile(r"[^\n]+\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|p[bgp]m|hei[cf])", re.I)
_ON_ITS_SIDE = (5, 6, 7, 8)

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our own limit is lower


class ImageFile(NamedTuple):
    source: ImageSource
    digest: str
    width: int
    height: int
    """Both are those of the upright image."""


def is_image_name(name: object) -> bool:
    return isinstance(name, str) and len(name) < 4096 and _NAME.fullmatch(name.strip()) is not None


def inspect_image(source: ImageSource) -> ImageFile:
    """It is decoded too, so that a broken file is found now and not in the middle of a run. Raises Malformed."""
    content = _content_of(source)
    with _opened(content, source) as image:
        width, height = image.size
        if image.getexif().get(ExifTags.Base.Orientation) in _ON_ITS_SIDE and image.format != "TIFF":
            width, height = height, width  # Pillow turns a TIFF by itself
        image.draft(None, (1, 1))  # a JPEG is then read whole, but decoded at an eighth of its size
        image.load()
    return ImageFile(source, _digest_of(content), width, height)


def load_image(source: ImageSource, digest: str | None = None) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent. Raises Malformed, also if `digest` is not its own."""
    content = _content_of(source)
    if digest not in (None, _digest_of(content)):
        raise Malformed(f"an image has changed since the data was read ({source!s:.300})", "Restore it.")
    with _opened(content, source) as stored:
        image = _in_8_bits(ImageOps.exif_transpose(stored))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def as_source(given: Any) -> Any:
    """An image as Python gives it: a path, or one of Pillow's. Anything else stays as it is."""
    if isinstance(given, os.PathLike):
        return os.fspath(given)
    if not isinstance(given, Image.Image):
        return given
    content = io.BytesIO()
    image = given.convert("RGB") if given.mode in ("CMYK", "YCbCr", "HSV") else given
    if image.mode in ("I", "F"):
        image = _in_8_bits(image)
    image.save(content, "PNG", exif=given.getexif(), compress_level=1)
    return content.getvalue()


def as_file(content: bytes) -> str:
    """An image that the data embeds becomes a file in our cache, so that no one has to hold it in memory."""
    path = cache_folder("images") / _digest_of(content)
    if not (path.exists() and path.read_bytes() == content):
        with atomic(path) as partial:
            partial.write_bytes(content)
    return str(path)


def stamp_of(path: str) -> str:
    """It changes whenever the file does, and takes no reading."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return "missing"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _content_of(source: ImageSource) -> bytes:
    if isinstance(source, bytes):
        return source
    if not os.path.isfile(source):  # noqa: PTH113 (it does not raise for a name that is too long)
        fix = "Paths start from the data file's own folder, so move that file beside the images, or correct the path."
        raise Malformed(f"an image is missing ({source:.300})", fix)
    try:
        if Path(source).stat().st_size > _MOST_BYTES:
            raise Malformed(f"an image is over {_MOST_BYTES >> 20} MiB ({source})", "Scale it down.")
        return Path(source).read_bytes()
    except OSError as error:
        raise Malformed(f"an image cannot be read ({source}: {error.strerror})", "Check its permissions.") from None


def _digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


@contextmanager
def _opened(content: bytes, source: ImageSource) -> Iterator[Image.Image]:
    name = source if isinstance(source, str) and Path(source).name != _digest_of(content) else "it is embedded"
    too_large = Malformed(f"an image has over {MOST_PIXELS:,} pixels ({name})", "Scale it down.")
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise too_large
            if image.format == "TIFF" and getattr(image, "is_animated", False):
                raise Malformed(f"an image has several pages ({name})", "Save each page as an image of its own.")
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except Malformed:
        raise
    except Exception:  # each of Pillow's decoders raises what it likes
        what = f"an image is broken, or in a format that is not read ({name})"
        raise Malformed(what, "Save it again as JPEG or PNG.") from None


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which would leave a 16-bit scan white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values: Any = np.nan_to_num(np.asarray(image, np.float32))
    if image.mode.startswith("I;16"):
        values = values / 65535
    else:  # these have no fixed range
        values = (values - values.min()) / (np.ptp(values) or 1)
    return Image.fromarray((255 * values).round().astype(np.uint8))


# A folder of images, a glob of them or a single one stands where a data file would.


def is_listing(path: Path) -> bool:
    return not path.is_file() or is_image_name(path.name)


def folder_of(path: Path) -> Path:
    """The folder from which the paths in a data file, or in a listing, start."""
    path = path.absolute()
    return next(each for each in (path, *path.parents) if each.is_dir())


def listed_images(path: Path) -> list[Path]:
    """From `folder_of(path)`, in a fixed order, and without hidden files."""
    root = folder_of(path)
    if path.exists():
        pattern = "**" if path.is_dir() else glob.escape(path.name)
    else:
        pattern = str(path.absolute().relative_to(root))
    names = map(Path, glob.iglob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
    return sorted(name for name in names if is_image_name(name.name) and "__MACOSX" not in name.parts)
