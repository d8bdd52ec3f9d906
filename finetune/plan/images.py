"""What images cost: the tower's weights and work, and the features that are kept for later steps."""

from __future__ import annotations

from dataclasses import dataclass

from finetune.config.schema import Config
from finetune.plan.facts import Facts, ImageLoad, TowerFacts, Workload
from finetune.plan.hardware import GIB

_MOST_KEPT_BYTES = 32 * GIB
# Alive at once in a layer without gradients, for each patch. They are counted from the towers' source, in its dtype.
_HIDDEN_TENSORS, _MLP_TENSORS = 16, 3
_TYPICAL_SIZE = 1024


def assumed_images(config: Config, facts: Facts, length: int) -> ImageLoad | None:
    """Without data, each example has one square image, if a key says that there are any."""
    if not (facts.tower and config.data.expects_images):
        return None
    size = _TYPICAL_SIZE if config.data.image_size == "auto" else config.data.image_size
    tokens = min(max(size // facts.tower.token_side, 1) ** 2, length)
    return ImageLoad(mean=tokens, largest=tokens)


@dataclass(frozen=True)
class ImageModel:
    config: Config
    facts: Facts
    workload: Workload
    tower: TowerFacts
    load: ImageLoad
    value_bytes: int

    @classmethod
    def of(cls, config: Config, facts: Facts, workload: Workload, value_bytes: int) -> ImageModel | None:
        if not (facts.tower and workload.images):
            return None
        return cls(config, facts, workload, facts.tower, workload.images, value_bytes)

    @property
    def weight_bytes(self) -> float:
        """Every rank has the whole tower."""
        return self.tower.parameters * self.value_bytes

    @property
    def encoding_bytes(self) -> float:
        """For the largest image. Images are encoded one at a time, before the pass that holds them."""
        per_patch = _HIDDEN_TENSORS * self.tower.hidden + _MLP_TENSORS * self.tower.mlp_width
        return self.load.largest * self.tower.patches_per_token * per_patch * self.value_bytes

    @property
    def token_bytes(self) -> int:
        """Of one token's features."""
        return self.tower.levels * self.facts.hidden * self.value_bytes

    @property
    def kept_bytes(self) -> int:
        """On disk. Keeping an image's features pays as soon as a later step needs them."""
        if not self.load.distinct or self._uses <= 1.01:
            return 0
        return int(min((self.load.distinct + self.load.held_out) * self.token_bytes, _MOST_KEPT_BYTES))

    @property
    def flops_per_example(self) -> float:
        """Over the whole run, so less where features are used again."""
        tower = self.tower
        attended = min(self.load.largest * tower.patches_per_token, tower.most_attended or float("inf"))
        per_patch = 2 * tower.parameters + 4 * tower.layers * tower.hidden * attended
        encoded = 1.0
        if self.kept_bytes and self.load.distinct:
            kept = min(self.kept_bytes / (self.load.distinct * self.token_bytes), 1)
            encoded = kept / self._uses + 1 - kept
        return encoded * self.load.mean * tower.patches_per_token * per_patch

    def describe(self) -> str:
        text = f"the frozen tower takes {self.weight_bytes / GIB:.2f} GiB on each device, outside the engine; "
        if self.kept_bytes:
            return text + f"{self.kept_bytes / GIB:.2f} GiB of features stay in the cache folder until the run ends"
        return text + "no features are kept" + (", since each image is used once" if self.load.distinct else "")

    @property
    def _uses(self) -> float:
        """Of an image, on average."""
        per_epoch, steps = self.workload.steps(self.config)
        if not (self.load.distinct and self.workload.examples and per_epoch and steps):
            return 1
        passes = max(steps / per_epoch, 1) + bool(self.config.traits.reference_passes)
        return passes * self.workload.examples * self.load.mean / self.load.distinct
