"""How a model is shown an image: the size at which it is read, and the tokens that stand for it.

Every size here is a setting of the family's stock processor, so that stock transformers sees what training saw.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from finetune.common.errors import UsageError
from finetune.common.files import cache_folder, digest, read_json
from finetune.common.hub import ModelFiles
from finetune.common.stored import cached_record, write_record
from finetune.config.values import Frozen
from finetune.data.read.images import ImageFile, ImageSource
from finetune.data.read.records import Malformed

Family = Literal["qwen", "gemma3", "gemma4", "idefics3"]

FAMILIES: dict[str, Family] = {
    "qwen3_5": "qwen",
    "qwen3_5_moe": "qwen",
    "qwen3_vl": "qwen",
    "qwen3_vl_moe": "qwen",
    "qwen2_5_vl": "qwen",
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "idefics3": "idefics3",
    "smolvlm": "idefics3",
}
"""By the model's type."""
CHOOSE_A_MODEL = (
    "Set model.name to a Qwen3.5, Qwen3-VL, Qwen2.5-VL, Gemma 3, Gemma 4, Idefics3 or SmolVLM, "
    "such as HuggingFaceTB/SmolVLM-256M-Instruct."
)
# `data.image_size=auto` stays between these.
SMALLEST_AUTO, LARGEST_AUTO = 512, 1024

_GEMMA4_BUDGETS = (70, 140, 280, 560, 1120)
_IDEFICS_BORDER = "<fake_token_around_image>"


class Media(NamedTuple):
    """An image in a sequence, from its first placeholder token to its last. A few other tokens may lie between."""

    start: int
    length: int
    digest: str
    """Identifies its content, which the placeholders do not."""
    source: ImageSource = ""
    """Empty for a made-up image, whose features are noise."""
    tokens: int = 0
    """How many placeholders it has."""
    columns: int = 0
    """Of the grid that they form, if the model gives each its row and column as a position."""

    @property
    def end(self) -> int:
        return self.start + self.length


class Vision(Frozen):
    family: Family
    size: int
    """`data.image_size`."""
    processor: dict[str, Any]
    """The image processor's settings."""
    token: str
    token_id: int
    """The placeholder, whose embedding the image's features replace."""
    borders: tuple[str, str] = ("", "")
    """The tokens that Gemma puts around an image."""
    tile_tokens: int = 0
    """For the families that read squares of a fixed size."""
    two_way: Literal["all", "sliding"] | None = None
    """The layers in which an image's tokens also see its later ones."""
    is_in_every_row: bool = False
    """Of the training data."""
    usual_prompt: str | None = None
    """The question around the image, if all rows of the training data have the same."""

    @cached_property
    def image_processor(self) -> Any:
        """The one on Pillow, which needs no torchvision."""
        import transformers

        return getattr(transformers, f"{self.processor['image_processor_type']}Pil").from_dict(self.processor)

    @property
    def marker(self) -> str:
        """What the chat template writes for an image."""
        return self.borders[0] if self.family == "gemma3" else self.token

    def expanded(self, text: str, images: Sequence[ImageFile]) -> str:
        """The template's text, with all of each image's tokens in place of its marker."""
        first, *others = text.split(self.marker)
        if len(others) != len(images):
            what = f"the chat template has no place for an image (it writes {len(others)} of {len(images)})"
            raise Malformed(what, "Use the model's own template, which model.chat_template=null does.")
        return first + "".join(self._text_of(image) + rest for image, rest in zip(images, others, strict=True))

    def media_in(self, ids: Sequence[int], images: Sequence[ImageFile]) -> tuple[Media, ...]:
        """`ids` are of an expanded text. It may hold only the first few of the images."""
        places = np.flatnonzero(np.asarray(ids) == self.token_id).tolist()
        found = []
        for image in images:
            tokens = self._text_of(image).count(self.token)
            if len(places) < tokens:
                break
            own, places = places[:tokens], places[tokens:]
            columns = self._grid(image)[1] if self.family == "qwen" else 0
            found.append(Media(own[0], own[-1] + 1 - own[0], image.digest, image.source, tokens, columns))
        return tuple(found)

    def _text_of(self, image: ImageFile) -> str:
        opening, closing = self.borders
        if self.family == "gemma3":
            return f"\n\n{opening}{self.token * self.tile_tokens}{closing}\n\n"
        rows, columns = self._grid(image)
        if self.family != "idefics3":
            return opening + self.token * (rows * columns) + closing
        tile = self.token * self.tile_tokens
        text = ""
        for row in range(1, rows + 1):
            text += "".join(f"{_IDEFICS_BORDER}<row_{row}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
        if rows:
            text += "\n"
        return f"{text}{_IDEFICS_BORDER}<global-img>{tile}{_IDEFICS_BORDER}"

    def _grid(self, image: ImageFile) -> tuple[int, int]:
        """Its rows and columns: of tokens, or for Idefics of the tiles beside the whole view."""
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        settings = self.processor
        if self.family == "idefics3":
            _, rows, columns = self.image_processor.get_number_of_image_patches(image.height, image.width, {})
            return rows, columns
        patch = settings["patch_size"]
        merged = settings["merge_size" if self.family == "qwen" else "pooling_kernel_size"]
        try:
            if self.family == "qwen":
                fewest, most = settings["size"]["shortest_edge"], settings["size"]["longest_edge"]
                size = smart_resize(image.height, image.width, patch * merged, fewest, most)
            else:
                most = settings["max_soft_tokens"] * merged**2
                size = get_aspect_ratio_preserving_size(image.height, image.width, patch, most, merged)
        except ValueError:
            what = f"an image is too narrow for this model (it is {image.width} × {image.height} pixels)"
            raise Malformed(what, "Cut it into pieces, or give it a margin.") from None
        return size[0] // (patch * merged), size[1] // (patch * merged)

    def describe(self) -> str:
        settings = self.processor
        if self.family == "qwen":
            return (
                f"each is read with at most the pixels of a square of {math.isqrt(settings['size']['longest_edge']):,}"
            )
        if self.family == "gemma4":
            return f"each is scaled to fill {settings['max_soft_tokens']} tokens"
        if self.family == "gemma3":
            return f"each is read as a square of {settings['size']['height']} pixels, whatever data.image_size says"
        tile, whole = settings["max_image_size"]["longest_edge"], settings["size"]["longest_edge"]
        tiles = f", and again in tiles at {whole:,}" if settings["do_image_splitting"] else ""
        return f"each is read as a square of {tile} pixels{tiles}"


def image_paths(media: Sequence[Media]) -> list[str]:
    return [image.source for image in media if isinstance(image.source, str)]


def positions_of(length: int, media: Sequence[Media]) -> NDArray[np.int64]:
    """[3, length]: Qwen's time, row and column. After an image, a token's position is no longer its index."""
    positions = np.tile(np.arange(length), (3, 1))
    for image in media:
        if image.columns and image.end <= length:
            rows, columns = np.divmod(np.arange(image.length), image.columns)
            positions[:, image.start : image.end] = positions[0, image.start] + np.stack([0 * rows, rows, columns])
            positions[:, image.end :] += max(rows.max(), columns.max()) + 1 - image.length
    return positions


# Reading all of that off a model.


def why_blind(folder: Path) -> str | None:
    """Why this model cannot be trained on images, or None if it can."""
    config = read_json(folder / "config.json")
    kind = config.get("model_type")
    if kind in FAMILIES and config.get("vision_config") is not None:
        return None
    if config.get("vision_config") is None:
        return f"this {kind} model reads only text"
    return f"images are not supported for {kind} models"


def vision_of(files: ModelFiles, size: int) -> Vision:
    """For a model that is not blind."""
    stored = [read_json(path) for path in sorted(files.folder.glob("*config.json"))]
    path = cache_folder("facts") / f"{digest(stored, size, sorted(Vision.model_fields), version('transformers'))}.json"
    if not (vision := cached_record(path, Vision.model_validate)):
        vision = _read_vision(files.folder, size)
        write_record(path, vision.model_dump(mode="json"))
    return vision


def processors_template(files: ModelFiles) -> str | None:
    """Older checkpoints keep the template for images here, and give their tokenizer one for text alone."""
    folder = files.tokenizer_folder
    if (folder / "chat_template.jinja").exists() or not (folder / "chat_template.json").exists():
        return None
    return str(read_json(folder / "chat_template.json")["chat_template"])


def _read_vision(folder: Path, size: int) -> Vision:
    from transformers import AutoConfig, ImageProcessingMixin
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    from finetune.data.tokens.tokenizer import load_tokenizer

    config = AutoConfig.from_pretrained(folder)
    try:
        own, _ = ImageProcessingMixin.get_image_processor_dict(folder)
    except OSError:
        fix = "Copy preprocessor_config.json from the model that it was made from."
        raise UsageError(f"{folder} has no settings for its image processor.", fix) from None
    tokenizer = load_tokenizer(folder)
    token = tokenizer.convert_ids_to_tokens(config.image_token_id)
    if token not in tokenizer.get_added_vocab():
        raise UsageError(f"The tokenizer in {folder} has no token for images.", "Use the model's own tokenizer.")
    family = FAMILIES[config.model_type]
    read = {"qwen": _qwen, "gemma3": _gemma3, "gemma4": _gemma4, "idefics3": _idefics3}[family]
    changes, fields = read(config, own, size)
    if family in ("gemma3", "gemma4"):
        fields["borders"] = tokenizer.convert_ids_to_tokens([config.boi_token_id, config.eoi_token_id])
    changes["processor_class"] = PROCESSOR_MAPPING_NAMES[config.model_type]  # an adapter has no config to say it
    processor = {key: value for key, value in (own | changes).items() if value is not None}
    return Vision(family=family, size=size, processor=processor, token=token, token_id=config.image_token_id, **fields)


_Read = tuple[dict[str, Any], dict[str, Any]]
"""The processor's settings that change, and the family's own fields of `Vision`."""


def _qwen(config: Any, own: dict[str, Any], size: int) -> _Read:
    """Its processor bounds the number of pixels, under the names of edges."""
    tower = config.vision_config
    one_token = (tower.patch_size * tower.spatial_merge_size) ** 2
    most = max(size**2, 4 * one_token)
    fewest = own.get("min_pixels") or (own.get("size") or {}).get("shortest_edge") or 4 * one_token
    changes = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {"shortest_edge": min(fewest, most), "longest_edge": most},
        "min_pixels": None,
        "max_pixels": None,
        "patch_size": tower.patch_size,
        "merge_size": tower.spatial_merge_size,
    }
    return changes, {}


def _gemma3(config: Any, _own: dict[str, Any], _size: int) -> _Read:
    side = config.vision_config.image_size
    changes = {
        "image_processor_type": "Gemma3ImageProcessor",
        "size": {"height": side, "width": side},
        "do_pan_and_scan": None,
    }
    return changes, {"tile_tokens": config.mm_tokens_per_image, "two_way": "all"}


def _gemma4(config: Any, _own: dict[str, Any], size: int) -> _Read:
    tower = config.vision_config
    tokens = (size / (tower.patch_size * tower.pooling_kernel_size)) ** 2
    changes = {
        "image_processor_type": "Gemma4ImageProcessor",
        "max_soft_tokens": min(_GEMMA4_BUDGETS, key=lambda budget: abs(math.log(budget / tokens))),
        "patch_size": tower.patch_size,
        "pooling_kernel_size": tower.pooling_kernel_size,
    }
    return changes, {"two_way": "sliding" if config.text_config.use_bidirectional_attention == "vision" else None}


def _idefics3(config: Any, _own: dict[str, Any], size: int) -> _Read:
    """Up to the tower's own size, an image is one square. A larger one is also cut into squares of that size."""
    tower = config.vision_config
    token_side = tower.patch_size * config.scale_factor
    tile = min(max(round(size / token_side), 1) * token_side, tower.image_size)
    tiles = min(max(round(size / tile), 1), 6)  # the tokenizer can name six rows and columns
    changes = {
        "image_processor_type": "SmolVLMImageProcessor" if config.model_type == "smolvlm" else "Idefics3ImageProcessor",
        "do_resize": True,
        "do_image_splitting": tiles > 1,
        "size": {"longest_edge": tiles * tile},
        "max_image_size": {"longest_edge": tile},
    }
    return changes, {"tile_tokens": (tile // token_side) ** 2}
