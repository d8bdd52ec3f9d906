"""The rotary embedding: as one kernel, and with a scaling that depends on each example's length."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from finetune.data.packs import Pack
from finetune.model.families.stand_ins import calling, functions_called, gives, sample
from finetune.model.kernels.compiled import Region, as_rows

# The rotary embedding as one kernel for the queries and one for the keys, in place of five each.

# Attention layers in transformers call a function of this name in their own file.
_NAME = "apply_rotary_pos_emb"


def sites(blocks: nn.ModuleList) -> list[nn.Module]:
    modules: list[Any] = list(blocks.modules())
    return [module for module in modules if _rebound(module.__class__)]


def forward(attention: Any, *args: Any, **kwargs: Any) -> Any:
    rebound = _rebound(attention.__class__)
    assert rebound
    return rebound(attention, *args, **kwargs)


@cache
def _rebound(kind: Any) -> Callable[..., Any] | None:
    """The class's forward with our function, if its own rotates halves as ours does."""
    if not (plain := functions_called(kind).get(_NAME)):
        return None
    q, k = sample(3, 4, 8), sample(3, 2, 8)
    for width in (8, 4):
        cos, sin = sample(3, width), sample(3, width).flip(0)
        expected = tuple(map(_by_head, _rotate(q, k, cos.repeat(1, 8 // width), sin.repeat(1, 8 // width), False)))
        if gives(expected, plain, _by_head(q), _by_head(k), cos[None], sin[None]):
            return calling(kind, {_NAME: partial(_apply, plain, 8 // width)})
    return None


def _apply(
    plain: Callable[..., Any], repeats: int, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """`repeats` is 2 where the model gives each angle once, for both halves of a head, as gpt-oss does."""
    rotates_whole_heads = cos.shape == (1, q.shape[2], q.shape[3] // repeats) and len(q) == 1
    if args or kwargs or not rotates_whole_heads or cos.dtype != q.dtype:
        return plain(q, k, cos, sin, *args, **kwargs)
    if repeats > 1:
        cos, sin = cos.repeat(1, 1, repeats), sin.repeat(1, 1, repeats)
    return _Rotary.apply(q, k, as_rows(cos), as_rows(sin))  # type: ignore[no-untyped-call]


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        q, k = rotate(_by_token(q), _by_token(k), cos, sin, False)
        return _by_head(q), _by_head(k)

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> tuple[Tensor, Tensor, None, None]:
        grad_q, grad_k = rotate(_by_token(grad_q), _by_token(grad_k), *ctx.saved_tensors, True)
        return _by_head(grad_q), _by_head(grad_k), None, None


def _by_token(x: Tensor) -> Tensor:
    """[1, heads, tokens, width] as [tokens, heads, width], which is how the projections left it in memory."""
    return x[0].transpose(0, 1).contiguous()


def _by_head(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin`, or its transpose, which is its backward pass."""
    cos, sin = (torch.unflatten(each.float(), -1, (1, 2, -1)) for each in (cos, sin))  # [tokens, 1, 2, width / 2]
    sin = sin * (2 * torch.arange(2, device=sin.device)[:, None] - 1)
    sin = sin.flip(2) if transposed else sin

    def rotated(x: Tensor) -> Tensor:
        halves = torch.unflatten(x, -1, (2, -1))
        return (halves * cos + halves.flip(2) * sin).flatten(2).to(x.dtype)

    return rotated(q), rotated(k)


rotate = Region(_rotate, launches=2)


# Rotary scaling that depends on the length (LongRoPE and dynamic NTK), decided for each example of a pack.
# transformers takes the largest position that it is given for the length, so one long example would change them all.


@contextmanager
def rotating_by_length(decoder: nn.Module, pack: Pack, threshold: int | None) -> Iterator[None]:
    lengths = [len(sequence.ids) for row in pack.rows for sequence in row.sequences] if threshold else []
    if not threshold or max(lengths, default=0) <= threshold:
        yield
        return
    if len(lengths) != len(pack.segments):
        raise NotImplementedError("examples with different rotary frequencies cannot share a prefix")
    by_token = np.repeat(lengths, [segment.length for segment in pack.segments])
    embeddings = [module for module in decoder.children() if hasattr(module, "rope_type")]
    for embedding in embeddings:
        # LongRoPE has one set of frequencies for all longer examples.
        longest = threshold + 1 if embedding.rope_type == "longrope" else None
        embedding.forward = partial(_by_length, embedding, by_token.clip(threshold, longest))
    try:
        yield
    finally:
        for embedding in embeddings:
            del embedding.forward


def _by_length(embedding: Any, lengths: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The model's own cosines and sines, from one call for each length, with that length's last position added."""

    def own(positions: Tensor) -> Any:
        return type(embedding).forward(embedding, x, positions[None], *args, **kwargs)

    def send(indices: Any) -> Tensor:
        return torch.from_numpy(indices).to(x.device, non_blocking=True)

    shape = x.shape[:2]
    positions, order = position_ids.expand(shape).flatten(), lengths.argsort(kind="stable")
    parts = []
    for length in np.unique(lengths):
        own(positions[:1] * 0)  # dynamic scaling remembers the longest that it has seen, until it sees a short one
        last = positions.new_full((1,), int(length) - 1)
        parts.append(
            [each[0, :-1] for each in own(torch.cat([positions[send(np.flatnonzero(lengths == length))], last]))]
        )
    own(positions[:1] * 0)
    return tuple(torch.cat(each)[send(order.argsort())].unflatten(0, shape) for each in zip(*parts, strict=True))
