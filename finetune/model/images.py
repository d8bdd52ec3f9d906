"""Show images to the language model: their features in place of the placeholders' embeddings.

transformers finds those places by the placeholder's id. We give them by index, since a pass may hold only a part of an
image, and since a model that samples may well draw that token.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from finetune.data.examples import Integers
from finetune.data.tokens.vision import Media, Vision
from finetune.model.tower import Tower


class Placed(NamedTuple):
    """What a pass holds of one image."""

    image: Media
    indices: Integers
    """Of its placeholders, among the pass's tokens."""
    skipped: int
    """How many of its placeholders an earlier pass has read."""


def placed_in(
    ids: Sequence[int] | Integers, media: Sequence[Media], token_id: int, read: range | None = None, at: int = 0
) -> list[Placed]:
    """The pass has the sequence's tokens in `read`, or all of them, from its own index `at` on."""
    read = range(len(ids)) if read is None else read
    found = []
    for image in media:
        if image.start < read.stop and image.end > read.start:
            places = image.start + np.flatnonzero(np.asarray(ids[image.start : image.end]) == token_id)
            within = places[(places >= read.start) & (places < read.stop)]
            found.append(Placed(image, at + within - read.start, int((places < read.start).sum())))
    return found


@contextmanager
def showing(model: Any, tower: Tower | None, placed: Sequence[Placed]) -> Iterator[None]:
    """For one forward pass of a model in its checkpoint's own class."""
    if not placed:
        yield
        return
    assert tower, "there are images, and no tower"
    whole = tower.features([each.image for each in placed])
    parts = [features[each.skipped :][: len(each.indices)] for each, features in zip(placed, whole, strict=True)]
    indices = torch.from_numpy(np.concatenate([each.indices for each in placed]))

    def put_in(_decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        embeddings = kwargs["inputs_embeds"]  # [sequences, tokens, width]
        places = indices.to(embeddings.device, non_blocking=True)
        features, *deeper = torch.cat(parts).to(embeddings, non_blocking=True).unbind(1)
        kwargs["inputs_embeds"] = embeddings.flatten(0, 1).index_copy(0, places, features).view_as(embeddings)
        if deeper:
            is_image = places.new_zeros(embeddings.shape[:2].numel(), dtype=torch.bool).index_fill_(0, places, True)
            kwargs |= {"visual_pos_masks": is_image.view(embeddings.shape[:2]), "deepstack_visual_embeds": deeper}
        return args, kwargs

    with model.get_decoder().register_forward_pre_hook(put_in, with_kwargs=True):
        yield


def own_inputs(vision: Vision, placed: Sequence[Placed], positions: Integers, ids: Tensor) -> dict[str, Tensor]:
    """What the model's own attention must be told of the images in `ids` [sequences, tokens].

    `positions` are from `positions_of`, for the sequences end to end.
    """
    if vision.family == "qwen":
        return {"position_ids": torch.from_numpy(positions).view(3, *ids.shape).to(ids.device)}
    if not (vision.two_way and placed):
        return {}
    is_image = np.isin(np.arange(ids.numel()), np.concatenate([each.indices for each in placed]))
    name = "token_type_ids" if vision.family == "gemma3" else "mm_token_type_ids"
    return {name: torch.from_numpy(is_image).view(ids.shape).to(ids)}
