"""fp32 master weights and gradients for a model that computes in 16 bits: what ZeRO does, without the sharding."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn


class Masters:
    def __init__(self, live: dict[str, nn.Parameter]) -> None:
        sizes = [parameter.numel() for parameter in live.values()]
        # One buffer, so that a step's gradients are reduced, scaled and cleared in one operation each.
        self.gradients = torch.zeros(sum(sizes), dtype=torch.float32, device=next(iter(live.values())).device)
        self.weights: dict[str, nn.Parameter] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        for (name, parameter), gradient in zip(live.items(), self.gradients.split(sizes), strict=True):
            master = parameter if parameter.dtype == torch.float32 else nn.Parameter(parameter.detach().float())
            master.grad = gradient.view(parameter.shape)
            self.weights[name] = master
            if master is not parameter:
                parameter.register_post_accumulate_grad_hook(partial(_drain, master.grad))
                self._copies.append((parameter, master))

    @torch.no_grad()
    def publish(self) -> None:
        """Round the masters into the weights that the model computes with."""
        if self._copies:
            live, masters = zip(*self._copies, strict=True)
            torch._foreach_copy_(live, masters)

    def gradient_norm(self) -> Tensor:
        norms = torch._foreach_norm(self.gradients.split(1 << 20))  # short sums keep fp32 accurate
        return torch.linalg.vector_norm(torch.stack(norms))  # type: ignore[no-any-return]


def _drain(total: Tensor, parameter: Tensor) -> None:
    if parameter.grad is not None:
        total += parameter.grad
        parameter.grad = None
