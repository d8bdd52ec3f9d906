"""AdamW in its variants, and the learning rate of each step."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers
from torch import nn

from finetune.config.schema import Train
from finetune.model.weights.load import shape_of
from finetune.model.weights.quantized import bnb
from finetune.plan.limits import BITSANDBYTES_ELEMENTS

# Room for DeepSpeed to align a partition, and for a kernel to round its count up to a block.
_PADDING = 1 << 13


def parameter_groups(
    parameters: Iterable[nn.Parameter], weight_decay: float, most: float = math.inf
) -> list[dict[str, Any]]:
    """By weight decay, and with at most `most` values in each."""
    groups: list[dict[str, Any]] = []
    filling: dict[float, tuple[list[nn.Parameter], int]] = {}
    for parameter in parameters:
        shape = shape_of(parameter)
        decay = weight_decay if len(shape) > 1 else 0.0
        members, size = filling.get(decay, ([], 0))
        if not members or size + shape.numel() > most:
            members, size = [], 0
            groups.append({"params": members, "weight_decay": decay})
        members.append(parameter)
        filling[decay] = members, size + shape.numel()
    return groups


def make_optimizer(parameters: Iterable[nn.Parameter], train: Train, flattened_over: int | None = None) -> Any:
    """ZeRO-2 flattens each group, and hands each of `flattened_over` ranks its part as one tensor."""
    most = math.inf
    if flattened_over and train.optimizer_traits.bitsandbytes:
        most = (BITSANDBYTES_ELEMENTS - _PADDING) * flattened_over
    groups = parameter_groups(parameters, train.weight_decay, most)
    if not train.optimizer_traits.bitsandbytes:
        return torch.optim.AdamW(groups, lr=0.0, fused=True)
    return getattr(bnb.optim, train.optimizer_traits.bitsandbytes)(groups, lr=0.0)


def schedule(train: Train, peak: float, steps: int) -> Callable[[int], float]:
    """transformers' schedules, as a function of the step, so that there is no scheduler to checkpoint."""
    warmup = min(int(train.warmup * steps if train.warmup < 1 else train.warmup), steps - 1)
    name = "constant_with_warmup" if train.schedule == "constant" else train.schedule
    placeholder = torch.optim.SGD([torch.zeros(1)], lr=peak)
    factor = transformers.get_scheduler(name, placeholder, warmup, steps).lr_lambdas[0]
    return lambda step: peak * float(factor(step - 1))
