"""ZeRO stages 2 and 3, on DeepSpeed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig, set_hf_deepspeed_config, unset_hf_deepspeed_config

from finetune.common.upstream import import_deepspeed, link_zero2_state, skip_deepspeed_shm_build
from finetune.config.schema import Train
from finetune.data.packs import Pack
from finetune.model.log_probs import LossFunction, negative_log_likelihood
from finetune.model.network import Network, PassResult
from finetune.model.probe import sample_of
from finetune.model.weights.partition import partitioning
from finetune.plan.schema import Plan
from finetune.plan.zero_config import deepspeed_config
from finetune.train.engines.base import (
    Engine,
    Fetch,
    NamedTensors,
    StepResult,
    make_optimizer,
    parameter_groups,
    state_tensors,
)
from finetune.train.engines.group import ProcessGroup

deepspeed = import_deepspeed()
fragments = deepspeed.utils

_ADAM_STATE = ("exp_avg", "exp_avg_sq")


@contextmanager
def loading(plan: Plan, train: Train) -> Iterator[AbstractContextManager[None] | None]:
    """Under ZeRO-3, a model that is built inside this goes straight into its shards. Yields `load_base`'s `placing`."""
    skip_deepspeed_shm_build()
    deepspeed.init_distributed(dist_backend=torch.distributed.get_backend(), auto_mpi_discovery=False)
    # With this, transformers shards what is not quantized, and peft gathers what it reads. Its reference is weak.
    registered = HfDeepSpeedConfig(deepspeed_config(plan, train)) if plan.sharding.weights else None
    try:
        yield _quantized_into_shards(plan, registered) if registered and plan.method == "qlora" else None
    finally:
        unset_hf_deepspeed_config()


@contextmanager
def _quantized_into_shards(plan: Plan, registered: Any) -> Iterator[None]:
    facts = plan.facts
    # transformers adds tokens to a quantized model's tables only while they are whole.
    tables = [torch.Size([facts.vocabulary, facts.embedding_width or facts.hidden]), torch.Size([facts.vocabulary])]
    unset_hf_deepspeed_config()
    with partitioning(
        lambda parameter: _partition([parameter], registered.config),
        plan.precision,
        tables if plan.workload.trained_tokens else (),
    ):
        yield
    set_hf_deepspeed_config(registered)


def _partition(parameters: Iterable[nn.Parameter], config: dict[str, Any]) -> None:
    holder = nn.Module()
    holder._parameters = {str(place): parameter for place, parameter in enumerate(parameters)}
    deepspeed.zero.Init(module=holder, config_dict_or_path=config)


class ZeroEngine(Engine):
    lockstep = True

    def __init__(self, network: Network, group: ProcessGroup, plan: Plan, train: Train) -> None:
        super().__init__(network, group, plan.precision, train)
        self._trainable, self._stage3 = network.trainable(), plan.sharding.weights
        if self._stage3:
            _partition(network.parameters(), deepspeed_config(plan, train))  # the adapter, and whatever else is whole
            _gather_by_block(network)
        if plan.sharding.offloads and not train.optimizer_traits.bitsandbytes and _cpu_adam_is_built():
            groups = parameter_groups(self._trainable.values(), train.weight_decay)
            self.optimizer = deepspeed.ops.adam.DeepSpeedCPUAdam(groups, lr=0.0)
        else:
            self.optimizer = make_optimizer(self._trainable.values(), train, None if self._stage3 else group.size)
        self._engine, *_ = deepspeed.initialize(
            model=network, optimizer=self.optimizer, config=deepspeed_config(plan, train)
        )

    def forward(self, pack: Pack, loss_fn: LossFunction = negative_log_likelihood) -> PassResult:
        return self._engine(pack, loss_fn)  # type: ignore[no-any-return]

    def idle_step(self) -> StepResult:
        result = super().idle_step()
        if not self._stage3:
            link_zero2_state(self._engine.optimizer)
        return result

    def masters(self) -> NamedTensors:
        return ((name, fragments.safe_get_full_fp32_param(parameter)) for name, parameter in self._trainable.items())

    def moments(self) -> NamedTensors:
        if self.train.optimizer_traits.bitsandbytes:
            yield from ((name, self.group.broadcast(own, rank)) for name, rank, own in self._shard_moments())
            return
        for name, parameter in self._trainable.items():
            yield from (
                (f"{name}/{key}", fragments.safe_get_full_optimizer_state(parameter, key)) for key in _ADAM_STATE
            )

    def round_for_saving(self) -> None:
        self._engine.empty_partition_cache()
        super().round_for_saving()

    def collect(self) -> dict[str, Tensor]:
        self._engine.empty_partition_cache()  # after an evaluation, prefetched weights are still in flight
        return super().collect()

    def release(self) -> None:
        self._engine.destroy()
        super().release()

    @contextmanager
    def _sampling_gradients(self) -> Iterator[dict[str, Tensor]]:
        samples: dict[str, Tensor] = {}

        def note(name: str, gradient: Tensor | None) -> None:  # before DeepSpeed shards it
            if gradient is not None:
                samples[name] = sample_of(gradient) + samples.get(name, 0)

        hooks = [parameter.register_hook(partial(note, name)) for name, parameter in self._trainable.items()]
        try:
            yield samples
        finally:
            for hook in hooks:
                hook.remove()
        self._set_lr(0.0)
        self._update(1.0)  # DeepSpeed's only way to clear its gradients

    def _backward(self, loss: Tensor, loss_scale: float, is_last: bool) -> None:
        if self.precision.loss_scaling:
            self._engine.optimizer.loss_scale = loss_scale
        self._engine.set_gradient_accumulation_boundary(is_last)
        self._engine.backward(loss * self.group.size)  # DeepSpeed averages over ranks, and we want their sum

    def _update(self, loss_scale: float) -> float:
        self._engine.step()
        return math.nan if self._engine.optimizer.overflow else float(self._engine.get_global_grad_norm())

    def _load_masters(self, fetch: Fetch) -> None:
        for name, parameter in self._trainable.items():
            if self._stage3:
                fragments.safe_set_local_fp32_param(parameter, self._own_shard(parameter, fetch(name)))
            else:
                fragments.safe_set_full_fp32_param(parameter, fetch(name))

    def _load_moments(self, fetch: Fetch) -> None:
        if self.train.optimizer_traits.bitsandbytes:
            for name, _, own in self._shard_moments():
                value = fetch(name)
                if own is not None:
                    own.copy_(value)
            return
        for name, parameter in self._trainable.items():
            for key in _ADAM_STATE:
                value = fetch(f"{name}/{key}")
                if self._stage3:
                    fragments.safe_set_local_optimizer_state(parameter, self._own_shard(parameter, value), key)
                else:
                    fragments.safe_set_full_optimizer_state(parameter, value, key)

    def _shard_moments(self) -> Iterator[tuple[str, int, Tensor | None]]:
        """Every rank's state tensors in turn, with the tensor itself on the rank that owns it."""
        states = enumerate(self.optimizer.state.values())
        own = {f"{index}/{key}": value for index, state in states for key, value in state_tensors(state)}
        for rank, names in enumerate(self.group.all_gather_object(list(own))):
            yield from ((f"rank{rank}/{name}", rank, own[name] if rank == self.group.rank else None) for name in names)

    def _own_shard(self, parameter: Any, whole: Tensor) -> Tensor:
        size = parameter.ds_tensor.ds_numel
        own = whole.flatten()[size * self.group.rank : size * (self.group.rank + 1)]
        return nn.functional.pad(own, (0, size - len(own)))


def _gather_by_block(network: Network) -> None:
    """Then nothing inside a block (a choice of experts, a loop over slices) can differ between ranks in the
    collectives that it causes, and our fused layers may read any of its weights."""
    for block in network.blocks:
        fragments.set_z3_leaf_module(block, True)
    network.blocks[0].register_forward_pre_hook(_differentiate_input)
    embedding = network.base.get_input_embeddings()
    # peft's wrappers for trainable tokens read their children's weights without calling them.
    for wrapper in (module for module in (embedding, network.head) if hasattr(module, "token_adapter")):
        for parameter in wrapper.parameters():
            deepspeed.zero.register_external_parameter(wrapper, parameter)


def _differentiate_input(_block: nn.Module, args: tuple[Tensor, ...]) -> None:
    """DeepSpeed takes the gradient of a block's input as the sign that the block's own gradients are complete."""
    if torch.is_grad_enabled():
        args[0].requires_grad_()


def _cpu_adam_is_built() -> bool:
    """It is faster than PyTorch's, but takes minutes to compile, so it is used only where it was built ahead.

    DeepSpeed compiles it again if it was built for another accelerator, as on a machine without a GPU.
    """
    from deepspeed import git_version_info as built

    return bool(built.installed_ops.get("cpu_adam") and built.accelerator_name == deepspeed.get_accelerator()._name)
