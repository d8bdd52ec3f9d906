"""The targets' log-probabilities from a chunk of logits, which are overwritten with the cross-entropy's gradient."""

from __future__ import annotations

import torch
from torch import Tensor

from finetune.model.kernels.compiled import Region
from finetune.model.kernels.head import LogitTransform


def plain(logits: Tensor, targets: Tensor, transform: LogitTransform, differentiate: bool) -> Tensor:
    """`targets` and the result are [tokens, 1]. The gradient leaves out the transform's scale."""
    wide = transform(logits.float())
    slope = None if transform.cap is None else 1 - (wide / transform.cap).square_()
    torch.log_softmax(wide, -1, out=wide)
    picked = wide.gather(1, targets)
    if differentiate:
        wide.exp_().scatter_(1, targets, picked.expm1())
        logits.copy_(wide if slope is None else wide.mul_(slope))
    return picked


def fused(logits: Tensor, targets: Tensor, transform: LogitTransform, differentiate: bool) -> Tensor:
    """The same with no fp32 copy of the logits. Evaluation takes the gradient too, and saves a compilation."""
    return cross_entropy(logits, targets, transform)  # type: ignore[no-any-return]


def _cross_entropy(logits: Tensor, targets: Tensor, transform: LogitTransform) -> Tensor:
    wide = transform(logits.float())
    # A mask and not a gather, which would need a kernel of its own before the logits are overwritten.
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    picked = torch.where(is_target, wide, 0).sum(-1, keepdim=True)
    largest = wide.amax(-1, keepdim=True)
    total = (wide - largest).exp().sum(-1, keepdim=True)
    grad = (wide - largest).exp() / total - is_target.float()
    logits.copy_(grad if transform.cap is None else grad * (1 - (wide / transform.cap).square()))
    return (picked - largest) - total.log()


cross_entropy = Region(_cross_entropy)
