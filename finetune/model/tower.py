"""The vision tower and its projector, which turn an image into features. They are frozen, and outside the engine."""

from __future__ import annotations

import shutil
import uuid
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from finetune.common.errors import DataError, GuardError
from finetune.common.files import remove
from finetune.config.schema import Dtype
from finetune.data.read.images import load_image
from finetune.data.read.records import Malformed
from finetune.data.tokens.vision import Media, Vision
from finetune.model.weights.load import load_tower

_BYTES_IN_MEMORY = 256 * 2**20
# Images that are decoded and resized side by side, while the tower works on an earlier one.
_DECODED_AT_ONCE = 8


class Shelf(NamedTuple):
    """A folder that keeps features for later steps. The ranks of a machine share it."""

    folder: Path
    most_bytes: int
    """What this rank may write."""
    spared_bytes: int
    """What must stay free on that disk."""


class Tower:
    def __init__(self, folder: Path, vision: Vision, compute: Dtype, device: torch.device, shelf: Shelf | None = None):
        self.vision = vision
        self._model = load_tower(folder, compute, device)
        self._device = device
        self._shelf = shelf
        self._written = 0
        self._recent: OrderedDict[str, Tensor] = OrderedDict()
        self._recent_bytes = 0

    def features(self, media: Sequence[Media]) -> list[Tensor]:
        """For each image, on the host: [placeholders, levels, width].

        Level 0 replaces the placeholders' embeddings. Qwen3-VL adds the others after its first layers.
        """
        images = {image.digest: image for image in media}
        found = {digest: self._known(image) for digest, image in images.items()}
        missing = [image for digest, image in images.items() if found[digest] is None]
        with ThreadPoolExecutor(_DECODED_AT_ONCE) as pool:
            for start in range(0, len(missing), _DECODED_AT_ONCE):
                few = missing[start : start + _DECODED_AT_ONCE]
                for image, pixels in zip(few, pool.map(self._pixels, few), strict=True):
                    found[image.digest] = encoded = self._encode(image, pixels)
                    self._remember(image.digest, encoded)
                    self._shelve(image.digest, encoded)
        return [found[image.digest] for image in media]  # type: ignore[misc]

    def forget(self) -> None:
        """For a benchmark, whose timed steps must do their own encoding."""
        self._recent.clear()
        self._recent_bytes = self._written = 0
        if self._shelf:
            for path in self._shelf.folder.glob("*.safetensors"):
                remove(path)

    def _pixels(self, image: Media) -> dict[str, Tensor]:
        try:
            picture = load_image(image.source, image.digest)
        except Malformed as problem:
            raise DataError(f"The model cannot go on, since {problem.what}.", "Restore it as it was.") from None
        inputs = self.vision.image_processor([picture], return_tensors="pt")
        return {name: inputs[name] for name in inputs if name.startswith(("pixel_", "image_"))}

    @torch.no_grad()
    def _encode(self, image: Media, pixels: dict[str, Tensor]) -> Tensor:
        dtype = self._model.dtype
        inputs = {
            name: each.to(self._device, dtype if each.is_floating_point() else None) for name, each in pixels.items()
        }
        output: Any = self._model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features = torch.stack([level[0] for level in levels], 1).to("cpu", dtype)  # each level lists the images
        if len(features) != image.tokens:
            what = f"The tower gives {len(features)} features for an image of {image.tokens} tokens."
            raise GuardError(what, "Try another data.image_size.", f"{image.source!s:.300}")
        if not features.isfinite().all():
            raise GuardError(
                "An image's features are not finite.", "Set precision=bf16 or fp32.", f"{image.source!s:.300}"
            )
        return features

    def _known(self, image: Media) -> Tensor | None:
        if not image.source:
            config = self._model.config
            levels = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", None) or ())
            shape = (image.tokens, levels, config.get_text_config().hidden_size)
            return torch.randn(shape, generator=torch.Generator().manual_seed(0))
        if image.digest in self._recent:
            self._recent.move_to_end(image.digest)
            return self._recent[image.digest]
        if self._shelf:
            with suppress(OSError, SafetensorError):
                features: Tensor = load_file(self._shelf.folder / f"{image.digest}.safetensors")["features"].clone()
                self._remember(image.digest, features)
                return features
        return None

    def _remember(self, digest: str, features: Tensor) -> None:
        self._recent[digest] = features
        self._recent_bytes += features.nbytes
        while self._recent_bytes > _BYTES_IN_MEMORY and len(self._recent) > 1:
            self._recent_bytes -= self._recent.popitem(last=False)[1].nbytes

    def _shelve(self, digest: str, features: Tensor) -> None:
        """If this fails, the image is only encoded again."""
        shelf = self._shelf
        if shelf is None or self._written + features.nbytes > shelf.most_bytes:
            return
        with suppress(OSError, SafetensorError):
            shelf.folder.mkdir(exist_ok=True)
            if shutil.disk_usage(shelf.folder).free > shelf.spared_bytes:
                partial = shelf.folder / uuid.uuid4().hex
                save_file({"features": features}, partial)
                partial.replace(shelf.folder / f"{digest}.safetensors")
                self._written += features.nbytes
