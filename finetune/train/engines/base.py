"""An engine turns a step's examples into one update. This one replicates the model; `zero.py` shards it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finetune.config.schema import Train
from finetune.data.examples import Example
from finetune.data.packs import Pack, deal, idle_pack
from finetune.model.build import release
from finetune.model.kernels import registry
from finetune.model.masters import Masters
from finetune.model.network import Network
from finetune.model.probe import Outputs, observe, sample_of
from finetune.model.save import collect
from finetune.plan.precision import Precision
from finetune.run.checkpoints import Progress
from finetune.train.engines.group import Group
from finetune.train.engines.optimizer import make_optimizer

Named = Iterator[tuple[str, Tensor]]
Fetch = Callable[[str], Tensor]

_STEPS_BEFORE_SCALE_GROWS = 1000


class Outcome(NamedTuple):
    loss: float
    grad_norm: float

    @property
    def applied(self) -> bool:
        return math.isfinite(self.grad_norm)


class Engine(ABC):
    lockstep = False
    """Whether every pass is a collective, so that all ranks must make the same number."""
    optimizer: Any

    def __init__(self, network: Network, group: Group, precision: Precision, train: Train) -> None:
        self.network, self.group, self.precision, self.train = network, group, precision, train
        self.progress = Progress()
        self.on_pass: Callable[[], None] = lambda: None

    def step(self, examples: Sequence[Example], rate: float) -> Outcome:
        """The loss is the mean over the whole step's supervised tokens, however they are packed and dealt."""
        supervised = sum(int(example.supervised.sum()) for example in examples)
        return self.step_on(self.own_packs(examples), supervised, rate)

    def step_on(self, packs: list[Pack], supervised: int, rate: float) -> Outcome:
        progress, scaled = self.progress, self.precision.loss_scaling
        self._set_rate(rate)
        while True:
            scale = progress.loss_scale if scaled else 1.0
            total = torch.zeros((), device=self.group.device)
            for index, pack in enumerate(packs):
                objective, loss = self.forward(pack)
                # A non-finite loss poisons its gradients, so that every engine refuses the update on every rank.
                self._backward(objective * ((loss * 0 + 1) / supervised), scale, last=index == len(packs) - 1)
                total += loss
                self.on_pass()
            norm = self._update(scale)
            outcome = Outcome(self.group.add(total).item() / supervised, norm)
            if outcome.applied or not (scaled and math.isfinite(outcome.loss) and scale > 1):
                break
            # An overflow repeats the step at a lower scale, so fp16 skips no examples that bf16 would learn.
            progress.loss_scale, progress.steps_since_overflow = scale / 2, 0
        progress.updates += outcome.applied
        progress.steps_since_overflow += 1
        if scaled and progress.steps_since_overflow % _STEPS_BEFORE_SCALE_GROWS == 0:
            progress.loss_scale *= 2
        return outcome

    @torch.no_grad()
    def evaluate(self, batches: Iterator[Sequence[Example]]) -> float:
        self.network.eval()
        total, supervised = torch.zeros((), device=self.group.device), 0
        for examples in batches:
            supervised += sum(int(example.supervised.sum()) for example in examples)
            for pack in self.own_packs(examples):
                total += self.forward(pack)[1]
                self.on_pass()
        self.network.train()
        return self.group.add(total).item() / supervised

    def observe(self, packs: Sequence[Pack], loss_scale: float) -> Outputs:
        """The outputs and gradients of the packs' summed loss. No weight changes."""

        def differentiate(pack: Pack) -> tuple[Tensor, Tensor]:
            with torch.enable_grad():
                objective, loss = self.forward(pack)
                self._backward(objective * loss_scale, 1.0, last=pack is packs[-1])
            self.on_pass()
            return objective, loss

        with self._sampling_gradients() as gradients:
            outputs = observe(self.network, differentiate, packs)
        return outputs._replace(gradients=gradients)

    def own_packs(self, examples: Sequence[Example]) -> list[Pack]:
        shares = deal(examples, self.group.size, self.network.execution.packing)
        own = shares[self.group.rank]
        return own + [idle_pack()] * (max(map(len, shares)) - len(own) if self.lockstep else 0)

    def idle_step(self) -> Outcome:
        """Changes no weight, but allocates the optimizer's state and copies the masters into the model."""
        return self.step_on([idle_pack()], 1, 0.0)

    def reset(self) -> None:
        """As if no step had been taken."""
        self.progress = Progress()
        self._set_updates(0)
        for state in self.optimizer.state.values():
            for name, value in state_tensors(state):
                if not name.startswith("qmap"):  # bitsandbytes' constant code books
                    value.zero_()

    def restore(self, fetch: Fetch, progress: Progress, weights_only: bool = False) -> None:
        self._load_masters(fetch)
        self.idle_step()
        if not weights_only:
            self._load_moments(fetch)
            self._set_updates(progress.updates)
        self.progress = progress

    def own_masters(self) -> list[Tensor]:
        """The fp32 tensors that this rank's optimizer updates."""
        return list(self.optimizer.state)

    def collect(self) -> dict[str, Tensor]:
        """What is to be saved, on rank 0. A collective."""
        return collect(self.network, self.masters(), keep=self.group.leads)

    def release(self) -> None:
        for master in self.own_masters():
            master.grad, master.data = None, master.data.new_empty(0)
        self.optimizer.state.clear()
        release(self.network)

    def _set_rate(self, rate: float) -> None:
        for parameters in self.optimizer.param_groups:
            parameters["lr"] = rate

    def _set_updates(self, updates: int) -> None:
        for state in self.optimizer.state.values():
            state["step"] = state["step"].fill_(updates) if isinstance(state["step"], Tensor) else updates

    @abstractmethod
    def forward(self, pack: Pack) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def masters(self) -> Named:
        """Each trainable tensor, whole and in fp32. A collective."""

    @abstractmethod
    def moments(self) -> Named:
        """The optimizer's state. A collective."""

    @abstractmethod
    def _sampling_gradients(self) -> AbstractContextManager[dict[str, Tensor]]:
        """By its end, holds a sample of each gradient that was made inside. The gradients are then discarded."""

    @abstractmethod
    def _backward(self, objective: Tensor, scale: float, last: bool) -> None: ...

    @abstractmethod
    def _update(self, scale: float) -> float:
        """Reduce, unscale, clip and step, unless the gradient is non-finite. Returns its norm before clipping."""

    @abstractmethod
    def _load_masters(self, fetch: Fetch) -> None: ...

    @abstractmethod
    def _load_moments(self, fetch: Fetch) -> None: ...


class ReplicatedEngine(Engine):
    """`single` and `ddp`. Ranks meet once a step, to add their gradients, so each runs as many passes as it needs."""

    def __init__(self, network: Network, group: Group, precision: Precision, train: Train) -> None:
        super().__init__(network, group, precision, train)
        self._masters = Masters(network.trainable())
        self.optimizer = make_optimizer(self._masters.weights.values(), train)

    def forward(self, pack: Pack) -> tuple[Tensor, Tensor]:
        return self.network(pack)  # type: ignore[no-any-return]

    def masters(self) -> Named:
        return iter(self._masters.weights.items())

    def moments(self) -> Named:
        for name, master in self._masters.weights.items():
            yield from ((f"{name}/{key}", value) for key, value in state_tensors(self.optimizer.state[master]))

    def release(self) -> None:
        self._masters.gradients.untyped_storage().resize_(0)
        super().release()

    @contextmanager
    def _sampling_gradients(self) -> Iterator[dict[str, Tensor]]:
        samples: dict[str, Tensor] = {}
        try:
            yield samples
            samples |= {name: sample_of(master.grad) for name, master in self.masters() if master.grad is not None}
        finally:
            self._masters.discard_gradients()

    def _backward(self, objective: Tensor, scale: float, last: bool) -> None:
        self._masters.accumulate = registry.form("accumulate", self.network.execution.kernels)
        (objective * scale).backward()
        self._masters.end_pass()

    def _update(self, scale: float) -> float:
        gradients = self.group.add(self._masters.gradients)
        norm, limit = self._masters.gradient_norm().item() / scale, self.train.max_grad_norm
        if math.isfinite(norm):
            if (factor := min(1.0, limit / (norm + 1e-6) if limit else 1.0) / scale) != 1:
                gradients.mul_(factor)
            self.optimizer.step()
            self._masters.publish()
        gradients.zero_()
        return norm

    @torch.no_grad()
    def _load_masters(self, fetch: Fetch) -> None:
        for name, master in self.masters():
            master.copy_(fetch(name))

    def _load_moments(self, fetch: Fetch) -> None:
        for name, value in self.moments():
            value.copy_(fetch(name))


def state_tensors(state: dict[str, Any]) -> Named:
    return ((name, value) for name, value in state.items() if isinstance(value, Tensor) and name != "step")
