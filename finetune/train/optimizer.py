"""AdamW in its variants, and the learning rate of each step."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers
from torch import nn

from finetune.config.schema import Train
from finetune.model.load import shape_of
from finetune.model.quantized import bnb

_BITSANDBYTES = {"adamw_8bit": "AdamW8bit", "paged_adamw": "PagedAdamW", "paged_adamw_8bit": "PagedAdamW8bit"}


def parameter_groups(parameters: Iterable[nn.Parameter], weight_decay: float) -> list[dict[str, Any]]:
    groups: dict[float, list[nn.Parameter]] = {}
    for parameter in parameters:
        groups.setdefault(weight_decay if len(shape_of(parameter)) > 1 else 0.0, []).append(parameter)
    return [{"params": members, "weight_decay": decay} for decay, members in groups.items()]


def make_optimizer(parameters: Iterable[nn.Parameter], train: Train) -> Any:
    groups = parameter_groups(parameters, train.weight_decay)
    if train.optimizer == "adamw":
        return torch.optim.AdamW(groups, lr=0.0, fused=True)
    return getattr(bnb.optim, _BITSANDBYTES[train.optimizer])(groups, lr=0.0)


def schedule(train: Train, peak: float, steps: int) -> Callable[[int], float]:
    """transformers' schedules, as a function of the step, so that there is no scheduler to checkpoint."""
    warmup = min(int(train.warmup * steps if train.warmup < 1 else train.warmup), steps - 1)
    name = "constant_with_warmup" if train.schedule == "constant" else train.schedule
    placeholder = torch.optim.SGD([torch.zeros(1)], lr=peak)
    factor = transformers.get_scheduler(name, placeholder, warmup, steps).lr_lambdas[0]
    return lambda step: peak * float(factor(step - 1))
