"""A causal LM as a function from a pack to its summed loss."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from finetune.data.examples import Integers
from finetune.data.packs import Pack, idle_pack
from finetune.model.kernels import attention, loss, registry
from finetune.model.kernels.layout import Layout
from finetune.model.recompute import Recomputation
from finetune.model.weights.load import shape_of
from finetune.plan.facts import Facts
from finetune.plan.schema import Execution


class Network(nn.Module):
    def __init__(self, model: Any, facts: Facts, execution: Execution, device: torch.device, router_loss: float = 0):
        super().__init__()
        self.model, self.facts, self.device, self._router_loss = model, facts, device, router_loss
        self._transform: loss.LogitTransform | None = None
        self._probing = False
        self._sites = registry.find_sites(model, self.blocks)
        self._recomputation = Recomputation(self.blocks)
        self.configure(execution)
        self.train()

    @property
    def base(self) -> Any:
        return self.model.get_base_model() if hasattr(self.model, "peft_config") else self.model

    @property
    def blocks(self) -> Any:
        return self.base.get_submodule(self.facts.blocks)

    @property
    def head(self) -> Any:
        return self.base.get_output_embeddings()

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def configure(self, execution: Execution, own_attention: str | None = None) -> None:
        """Switch the fast paths on or off."""
        self.execution = execution
        self._recomputation.remove()
        registry.install(self._sites, execution.kernels)
        self._recomputation.install(execution)
        packed = execution.attention != "model"
        self.base.set_attn_implementation(attention.NAME if packed else own_attention or self.facts.own_attention)

    def train(self, mode: bool = True) -> Self:
        """The model itself stays in eval mode, which switches off its dropout, layer drop and router jitter."""
        self.training = mode
        for name, module in self.model.named_modules():
            module.training = mode and ".lora_dropout" in name
        return self

    def calibrate(self, call: Callable[[Pack], Any]) -> bool:
        """Learn how the model scales or caps its logits, by feeding known ones through its own forward.

        `call` is this module as the engine has wrapped it. False means that the model does something else to them.
        """
        execution, self._probing = self.execution, True
        self.configure(execution.replace(attention="model").with_kernels(()))
        try:
            with torch.no_grad():
                call(idle_pack())
        finally:
            self._probing = False
            self.configure(execution)
        return self._transform is not None

    def forward(self, pack: Pack) -> tuple[Tensor, Tensor]:
        """What to differentiate, and the summed loss without the router's share."""
        predicting, targets = self._tensor(pack.predicting), self._tensor(pack.targets)
        self._recomputation.layers = self.execution.recomputed_layers(len(pack.ids))
        if self._probing:
            probe = loss.probe_logits(shape_of(self._head_layer().weight)[0], self.device)
            with self._head_replaced(lambda _: probe.clone()):
                output = self._run(pack)
            self._transform = loss.fit_transform(probe, output.logits)
            return probe, probe
        if self._transform is None or "head" not in self.execution.kernels:
            output = self._run(pack)
            total = loss.summed_loss(output.logits[0, predicting], targets)
        else:
            forms = (registry.form(name, self.execution.kernels) for name in loss.HeadKernels._fields)
            settings = self._transform, self.execution.head_rows, loss.HeadKernels(*forms)

            def score(hidden: Tensor) -> Tensor:
                bias = getattr(self._head_layer(), "bias", None)
                return loss.head_loss(hidden[0, predicting], self.head.weight, bias, targets, *settings).view(1, 1, 1)

            with self._head_replaced(score) as results:
                output = self._run(pack)
            total = results[0].view(())
        if self._router_loss and self.training:
            return total + self._router_loss * len(targets) * output.aux_loss, total.detach()
        return total, total.detach()

    def _run(self, pack: Pack) -> Any:
        inputs: dict[str, Any] = {"input_ids": self._tensor(pack.ids)[None], "use_cache": False}
        if self.execution.attention != "model":
            inputs["position_ids"] = self._tensor(pack.positions)[None]
            inputs["pack_layout"] = Layout(pack.prefix, pack.lengths, self.execution.attention, self.device)
        if self.facts.experts:
            inputs["output_router_logits"] = bool(self._router_loss)
        return self.base(**inputs)

    @contextmanager
    def _head_replaced(self, forward: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
        """The loss is taken inside one call of the head module, where ZeRO-3 has gathered its weight."""
        head, results = self.head, []
        head.forward = forward
        hook = head.register_forward_hook(lambda _module, _inputs, result: results.append(result.clone()))
        try:
            yield results
        finally:
            hook.remove()
            del head.forward

    def _head_layer(self) -> Any:
        """The linear layer itself, inside peft's wrapper for trainable tokens if there is one."""
        return self.head.token_adapter.base_layer if hasattr(self.head, "token_adapter") else self.head

    def _tensor(self, values: Integers) -> Tensor:
        return torch.from_numpy(values).to(self.device, torch.int64, non_blocking=True)
