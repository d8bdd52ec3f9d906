"""`single` and `ddp`: every rank holds the whole model.

The ranks meet once a step, to add their gradients, so each makes as many passes as it needs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from finetune.config.schema import Train
from finetune.data.packs import Pack
from finetune.model.kernels import registry
from finetune.model.log_probs import LossFunction, negative_log_likelihood
from finetune.model.masters import Masters
from finetune.model.network import Network, PassResult
from finetune.model.probe import sample_of
from finetune.plan.precision import Precision
from finetune.train.engines.base import Engine, Fetch, NamedTensors, make_optimizer, state_tensors
from finetune.train.engines.group import ProcessGroup


class ReplicatedEngine(Engine):
    def __init__(self, network: Network, group: ProcessGroup, precision: Precision, train: Train) -> None:
        super().__init__(network, group, precision, train)
        self._masters = Masters(network.trainable())
        self.optimizer = make_optimizer(self._masters.weights.values(), train)

    def forward(self, pack: Pack, loss_fn: LossFunction = negative_log_likelihood) -> PassResult:
        return self.network(pack, loss_fn)  # type: ignore[no-any-return]

    def _backward(self, loss: Tensor, loss_scale: float, is_last: bool) -> None:
        # Looked up each time, since the rehearsal may switch the kernel off.
        self._masters.accumulate = registry.form("accumulate", self.network.execution.kernels)
        (loss * loss_scale).backward()  # hooks in `Masters` add each gradient into its fp32 buffer
        self._masters.end_pass()

    def _update(self, loss_scale: float) -> float:
        gradients = self.group.all_reduce(self._masters.gradients)  # [all trainable values]; each `.grad` is a view
        grad_norm = self._masters.gradient_norm().item() / loss_scale
        if math.isfinite(grad_norm):
            limit = self.train.max_grad_norm
            clip = min(1.0, limit / (grad_norm + 1e-6)) if limit else 1.0
            factor = clip / loss_scale
            if factor != 1:
                gradients.mul_(factor)
            self.optimizer.step()
            self._masters.copy_to_model()
        gradients.zero_()
        return grad_norm

    def masters(self) -> NamedTensors:
        return iter(self._masters.weights.items())

    def moments(self) -> NamedTensors:
        for name, master in self.masters():
            for key, value in state_tensors(self.optimizer.state[master]):
                yield f"{name}/{key}", value

    def release(self) -> None:
        self._masters.gradients.untyped_storage().resize_(0)
        super().release()

    @torch.no_grad()
    def _load_masters(self, fetch: Fetch) -> None:
        for name, master in self.masters():
            master.copy_(fetch(name))

    def _load_moments(self, fetch: Fetch) -> None:
        for name, value in self.moments():
            value.copy_(fetch(name))

    @contextmanager
    def _sampling_gradients(self) -> Iterator[dict[str, Tensor]]:
        samples: dict[str, Tensor] = {}
        try:
            yield samples
            samples |= {name: sample_of(master.grad) for name, master in self.masters() if master.grad is not None}
        finally:
            self._masters.discard_gradients()
