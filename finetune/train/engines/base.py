"""An engine turns packs and a loss function into one update of the weights.

This class has the step that every strategy shares. `ddp.py` gives each rank the whole model, and `zero.py` shards it.
Either way the optimizer updates fp32 copies of the trainable weights, called masters. A method marked as a collective
must be called by every rank.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from finetune.config.schema import Train
from finetune.data.examples import Row
from finetune.data.packs import Pack, idle_pack, shard
from finetune.model.build import release
from finetune.model.log_probs import LossFunction, negative_log_likelihood
from finetune.model.network import Network, PassResult
from finetune.model.probe import Outputs, observe
from finetune.model.save import collect, keep_small_updates
from finetune.model.weights.load import shape_of
from finetune.model.weights.quantized import bnb
from finetune.plan.choose import BITSANDBYTES_ELEMENTS
from finetune.plan.precision import Precision
from finetune.run.checkpoints import Progress
from finetune.train.engines.group import ProcessGroup

NamedTensors = Iterator[tuple[str, Tensor]]
Fetch = Callable[[str], Tensor]
"""From a name to that tensor of a checkpoint."""

_STEPS_BEFORE_SCALE_GROWS = 1000


class StepResult(NamedTuple):
    """The same on every rank."""

    loss: float
    grad_norm: float
    """Before clipping."""
    metrics: Mapping[str, float] = {}

    @property
    def applied(self) -> bool:
        """A gradient that is not finite changes no weight."""
        return math.isfinite(self.grad_norm)


class Engine(ABC):
    lockstep = False
    """Whether every pass is a collective, so that all ranks must make the same number."""
    optimizer: Any

    def __init__(self, network: Network, group: ProcessGroup, precision: Precision, train: Train) -> None:
        self.network = network
        self.group = group
        self.precision = precision
        self.train = train
        self.progress = Progress()
        self.heartbeat: Callable[[], None] = lambda: None
        """Called after each pass, so that the parent can tell a long step from a hang."""

    # Training.

    def local_packs(self, rows: Sequence[Row]) -> list[Pack]:
        """This rank's share of the rows."""
        shares = shard(rows, self.group.size, self.network.execution.packing)
        local = shares[self.group.rank]
        if self.lockstep:
            missing = max(map(len, shares)) - len(local)
            local += [idle_pack()] * missing
        return local

    def step(
        self, packs: Sequence[Pack], loss_fn: LossFunction, denominator: float, lr: float, metrics: Sequence[str] = ()
    ) -> StepResult:
        """One update, on the sum of `loss_fn` over all ranks' packs divided by `denominator`. A collective.

        `metrics` names what `loss_fn` reports beside the loss.
        """
        progress = self.progress
        uses_scaling = self.precision.loss_scaling
        self._set_lr(lr)
        while True:
            loss_scale = progress.loss_scale if uses_scaling else 1.0
            sums = self._accumulate(packs, loss_fn, denominator, loss_scale, metrics)
            grad_norm = self._update(loss_scale)
            totals = self.group.all_reduce(sums).tolist()
            loss, *means = (total / denominator for total in totals)
            result = StepResult(loss, grad_norm, dict(zip(metrics, means, strict=True)))
            overflowed = uses_scaling and not result.applied and math.isfinite(loss)
            if not overflowed or loss_scale <= 1:
                break
            # The step is repeated at a lower scale, so fp16 skips no examples that bf16 would learn.
            progress.loss_scale = loss_scale / 2
            progress.steps_since_overflow = 0
        progress.updates += result.applied
        progress.steps_since_overflow += 1
        if uses_scaling and progress.steps_since_overflow % _STEPS_BEFORE_SCALE_GROWS == 0:
            progress.loss_scale *= 2
        return result

    def _accumulate(
        self, packs: Sequence[Pack], loss_fn: LossFunction, denominator: float, loss_scale: float, names: Sequence[str]
    ) -> Tensor:
        """Forward and backward on each pack. Returns this rank's sums: the loss, and then each named metric."""
        sums = torch.zeros(1 + len(names), device=self.group.device)
        for index, pack in enumerate(packs):
            result = self.forward(pack, loss_fn)
            # This is 1, or NaN if the loss is not finite. NaN gradients make every rank refuse the update, and the
            # host need not wait for the device to find out.
            one_if_finite = result.loss * 0 + 1
            is_last = index == len(packs) - 1
            self._backward(result.to_minimize * (one_if_finite / denominator), loss_scale, is_last)
            sums[0].add_(result.loss)
            if pack.rows:  # an idle pack has no metrics
                for place, name in enumerate(names, 1):
                    sums[place].add_(result.metrics[name])
            self.heartbeat()
        return sums

    @torch.no_grad()
    def evaluate(self, packs: Iterable[Pack], loss_fn: LossFunction) -> None:
        """Forward passes alone. `loss_fn` keeps what it needs of each. Under `lockstep`, a collective."""
        self.network.eval()
        for pack in packs:
            self.forward(pack, loss_fn)
            self.heartbeat()
        self.network.train()

    # Rehearsing.

    def observe(
        self, packs: Sequence[Pack], loss_scale: float, loss_fn: LossFunction = negative_log_likelihood
    ) -> Outputs:
        """The outputs and gradients of the packs' summed loss. No weight changes."""

        def forward_and_backward(pack: Pack) -> PassResult:
            with torch.enable_grad():
                result = self.forward(pack, loss_fn)
                # Scaled here, so that DeepSpeed's own loss scale does not enter the comparison.
                self._backward(result.to_minimize * loss_scale, 1.0, is_last=pack is packs[-1])
            self.heartbeat()
            return result

        with self._sampling_gradients() as gradients:
            outputs = observe(self.network, forward_and_backward, packs)
        return outputs._replace(gradients=gradients)

    def idle_step(self) -> StepResult:
        """Changes no weight, but allocates the optimizer's state and copies the masters into the model."""
        return self.step([idle_pack()], negative_log_likelihood, denominator=1, lr=0.0)

    def reset(self) -> None:
        """As if no step had been taken."""
        self.progress = Progress()
        self._set_optimizer_step(0)
        for state in self.optimizer.state.values():
            for name, value in state_tensors(state):
                if not name.startswith("qmap"):  # bitsandbytes' constant code books
                    value.zero_()

    # Saving and loading.

    def restore(self, fetch: Fetch, progress: Progress, weights_only: bool = False) -> None:
        """Load the weights and the optimizer's state from a checkpoint. All ranks must call it."""
        self._load_masters(fetch)
        self.idle_step()
        if not weights_only:
            self._load_moments(fetch)
            self._set_optimizer_step(progress.updates)
        self.progress = progress

    def local_masters(self) -> list[Tensor]:
        """The fp32 tensors that this rank's optimizer updates."""
        return list(self.optimizer.state)

    def round_for_saving(self) -> None:
        """After the last step: the weights become those that will be saved. A collective."""
        keep_small_updates(self.network, self.masters())

    def collect(self) -> dict[str, Tensor]:
        """The state dict of the model to save, on rank 0. A collective."""
        return collect(self.network, self.masters(), keep=self.group.is_main)

    def release(self) -> None:
        """Free the device's memory. The engine is of no use afterwards."""
        for master in self.local_masters():
            master.grad = None
            master.data = master.data.new_empty(0)
        self.optimizer.state.clear()
        release(self.network)

    def _set_lr(self, lr: float) -> None:
        for param_group in self.optimizer.param_groups:
            param_group["lr"] = lr

    def _set_optimizer_step(self, updates: int) -> None:
        """Adam's bias correction counts from this."""
        for state in self.optimizer.state.values():
            state["step"] = state["step"].fill_(updates) if isinstance(state["step"], Tensor) else updates

    # What each strategy does in its own way.

    @abstractmethod
    def forward(self, pack: Pack, loss_fn: LossFunction = negative_log_likelihood) -> PassResult: ...

    @abstractmethod
    def _backward(self, loss: Tensor, loss_scale: float, is_last: bool) -> None:
        """Add the gradient of `loss * loss_scale` to the step's. `is_last` marks this rank's last pass of the step."""

    @abstractmethod
    def _update(self, loss_scale: float) -> float:
        """Reduce, unscale, clip and step, unless the gradient is not finite. Returns its norm before clipping."""

    @abstractmethod
    def masters(self) -> NamedTensors:
        """Each trainable tensor, whole and in fp32. A collective."""

    @abstractmethod
    def moments(self) -> NamedTensors:
        """The optimizer's state. A collective."""

    @abstractmethod
    def _load_masters(self, fetch: Fetch) -> None: ...

    @abstractmethod
    def _load_moments(self, fetch: Fetch) -> None: ...

    @abstractmethod
    def _sampling_gradients(self) -> AbstractContextManager[dict[str, Tensor]]:
        """By its end, holds a sample of each gradient that was made inside. The gradients are then discarded."""


def state_tensors(state: dict[str, Any]) -> NamedTensors:
    """The tensors of one parameter's optimizer state, without its step count."""
    return ((name, value) for name, value in state.items() if isinstance(value, Tensor) and name != "step")


# AdamW in its variants, and the learning rate of each step.

# Room for DeepSpeed to align a partition, and for a kernel to round its count up to a block.
_PADDING = 1 << 13


def parameter_groups(
    parameters: Iterable[nn.Parameter], weight_decay: float, most: float = math.inf
) -> list[dict[str, Any]]:
    """Group the parameters by their weight decay, with at most `most` values in each group."""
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
