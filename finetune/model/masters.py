"""fp32 master weights and gradients for a model that computes in 16 bits: what ZeRO does, without the sharding."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from finetune.model.kernels import accumulate

# Small gradients wait until this many values can be added to the buffer together.
_BUCKET = 1 << 21


@dataclass
class _Bucket:
    """16-bit parameters that lie side by side in the buffer."""

    start: int
    size: int = 0
    parameters: list[nn.Parameter] = field(default_factory=list)
    arrived: int = 0


class Masters:
    """fp32 copies of the trainable weights, with all of their gradients in one flat buffer."""

    def __init__(self, parameters: dict[str, nn.Parameter]) -> None:
        sizes = [parameter.numel() for parameter in parameters.values()]
        device = next(iter(parameters.values())).device
        # One buffer, so that a step's gradients are reduced, scaled and cleared in one operation each.
        self.gradients = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
        self.weights: dict[str, nn.Parameter] = {}
        self.accumulate: Callable[[Tensor, Sequence[Tensor]], None] = accumulate.plain
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._buckets: list[_Bucket] = []
        for (name, parameter), gradient in zip(parameters.items(), self.gradients.split(sizes), strict=True):
            master = parameter
            if parameter.dtype != torch.float32:
                master = nn.Parameter(parameter.detach().float())
            master.grad = gradient.view(parameter.shape)
            self.weights[name] = master
            if master is not parameter:
                bucket = self._place(parameter, int(gradient.storage_offset()))
                parameter.register_post_accumulate_grad_hook(partial(self._arrive, bucket, master.grad))
                self._copies.append((parameter, master))

    def end_pass(self) -> None:
        """Empty the buckets that did not fill, as when no token chose an expert."""
        for bucket in self._buckets:
            if bucket.arrived:
                self._drain(bucket)

    def discard_gradients(self) -> None:
        for bucket in self._buckets:
            self._empty(bucket)
        self.gradients.zero_()

    @torch.no_grad()
    def copy_to_model(self) -> None:
        """Round the masters into the weights that the model computes with."""
        if self._copies:
            parameters, masters = zip(*self._copies, strict=True)
            torch._foreach_copy_(parameters, masters)

    def gradient_norm(self) -> Tensor:
        norms = torch._foreach_norm(self.gradients.split(1 << 20))  # short sums keep fp32 accurate
        return torch.linalg.vector_norm(torch.stack(norms))  # type: ignore[no-any-return]

    def _place(self, parameter: nn.Parameter, start: int) -> _Bucket:
        last = self._buckets[-1] if self._buckets else None
        if not (last and last.start + last.size == start and last.size + parameter.numel() <= _BUCKET):
            last = _Bucket(start)
            self._buckets.append(last)
        last.parameters.append(parameter)
        last.size += parameter.numel()
        return last

    def _arrive(self, bucket: _Bucket, master_grad: Tensor, parameter: Tensor) -> None:
        """Autograd calls this once a parameter's 16-bit gradient is complete."""
        if self.accumulate is accumulate.plain and parameter.grad is not None:  # it gains nothing by waiting
            accumulate.plain(master_grad.view(-1), [parameter.grad])
            parameter.grad = None
            return
        bucket.arrived += 1
        if bucket.arrived == len(bucket.parameters):
            self._drain(bucket)

    def _drain(self, bucket: _Bucket) -> None:
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in bucket.parameters]
        self.accumulate(self.gradients[bucket.start : bucket.start + bucket.size], gradients)
        self._empty(bucket)

    def _empty(self, bucket: _Bucket) -> None:
        bucket.arrived = 0
        for parameter in bucket.parameters:
            parameter.grad = None


class Snapshot:
    """The trainable weights as they once stood, to run the model with them again. Frozen weights are not copied."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._other = {parameter: parameter.detach().clone() for parameter in parameters}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for parameter, other in self._other.items():
            parameter.data, self._other[parameter] = other, parameter.data
