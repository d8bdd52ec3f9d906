"""A transformers causal LM, with our kernels installed, as a function from a pack to log-probabilities."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from finetune.data.examples import Integers
from finetune.data.packs import Pack, idle_pack
from finetune.model.families.structure import for_text
from finetune.model.images import own_inputs, placed_in, showing
from finetune.model.kernels import attention, head, mixers, registry
from finetune.model.kernels.layout import Layout
from finetune.model.kernels.rotary import rotating_by_length
from finetune.model.log_probs import Likeliest, LogProbs, LossFunction, negative_log_likelihood
from finetune.model.recompute import Recomputation
from finetune.model.tower import Tower
from finetune.model.weights.load import shape_of
from finetune.plan.facts import Facts
from finetune.plan.hardware import SCAN_PACKAGES
from finetune.plan.kernels import scan_packages
from finetune.plan.schema import Execution


class PassResult(NamedTuple):
    """Sums over the rows of one pack."""

    to_minimize: Tensor
    """The loss with its graph, plus the router's loss if there is one."""
    loss: Tensor
    metrics: Mapping[str, Tensor]


class Network(nn.Module):
    def __init__(self, model: Any, facts: Facts, execution: Execution, device: torch.device, router_loss: float = 0):
        super().__init__()
        self.model = model
        """The transformers model, inside peft's wrapper if it has an adapter."""
        self.facts = facts
        self.device = device
        self.tower: Tower | None = None
        """Set if it is to be shown images."""
        self.temperature = 1.0
        """The logits are divided by this, so that they match those that the samples were drawn from."""
        self.top_k = 0
        """How many of the likeliest tokens a pass gives at each supervised one."""
        self._router_weight = router_loss
        self._transform: head.LogitTransform | None = None
        """None until `calibrate` has found it, and for good if the model does something else to its logits."""
        self._calibrating = False
        self._sites = registry.find_sites(model, self.blocks)
        self._recomputation = Recomputation(self.blocks)
        self.configure(execution)
        self.train()

    def forward(self, pack: Pack, loss_fn: LossFunction = negative_log_likelihood) -> PassResult:
        """The loss is taken inside this call, because DeepSpeed hooks its backward pass onto what a module returns."""
        log_probs, router_loss = self.log_probs(pack)
        # An idle pack has no rows. Its loss is a zero that still takes the backward pass through every layer.
        loss = loss_fn(log_probs) if pack.rows else negative_log_likelihood(log_probs)
        to_minimize = loss.value
        if self._router_weight and self.training:
            to_minimize = to_minimize + self._router_weight * len(pack.targets) * router_loss
        return PassResult(
            to_minimize, loss.value.detach(), {name: each.detach() for name, each in loss.metrics.items()}
        )

    def log_probs(self, pack: Pack) -> tuple[LogProbs[Any], Any]:
        """Return the supervised tokens' log-probabilities, and the router's load-balancing loss or None."""
        self._recomputation.layers = self.execution.recomputed_layers(len(pack.ids))
        predicting, targets = self._to_device(pack.predicting), self._to_device(pack.targets)  # [supervised tokens]
        soft_targets = None
        if soft := pack.soft_targets:
            soft_targets = self._to_device(soft.ids), torch.from_numpy(soft.probs).to(self.device, non_blocking=True)
        tops: list[tuple[Tensor, Tensor]] = []
        if self._calibrating:  # once, from `calibrate`, on an idle pack that has no targets
            output = self._run_on_known_logits(pack)
            tokens, total = head.plain(output.logits[0, :0], targets)
        elif self._transform is None or "head" not in self.execution.kernels:  # the fallback: whole logits
            output = self._run(pack)
            logits = output.logits.flatten(0, 1)[predicting]
            if soft_targets:
                tokens, total = head.plain_soft(logits, soft_targets, self.temperature)
            else:
                tokens, total = head.plain(logits, targets, self.temperature)
            if self.top_k:
                tops.append(head.likeliest(logits, head.LogitTransform().at(self.temperature), self.top_k))
        else:  # the usual way
            kernels = head.HeadKernels(*(registry.form(name, self.execution.kernels) for name in ("logits", "softmax")))
            transform = self._transform.at(self.temperature)
            chunked = head.ChunkedHead(targets, transform, self.execution.head_rows, kernels, soft_targets, self.top_k)

            # The head module returns the summed log-probability. A hook reads it, and `output.logits` is ignored.
            def sum_in_place_of_logits(hidden: Tensor) -> Tensor:  # [1, tokens, width] to [1, 1, 1]
                bias = getattr(self._head_layer(), "bias", None)
                return chunked.total(hidden.flatten(0, 1)[predicting], self.head.weight, bias).view(1, 1, 1)

            with self._head_replaced(sum_in_place_of_logits) as results:
                output = self._run(pack)
            total = results[0].view(())
            tokens = chunked.per_token(total)
            tops += chunked.likeliest.values()
        likeliest = Likeliest(*map(torch.cat, zip(*tops, strict=True))) if tops else None
        return LogProbs(pack.rows, tokens, total, likeliest), getattr(output, "aux_loss", None)

    @property
    def base(self) -> Any:
        """The model without peft's wrapper. Its layers still have their adapters."""
        return self.model.get_base_model() if hasattr(self.model, "peft_config") else self.model

    @property
    def blocks(self) -> Any:
        return self.base.get_submodule(self.facts.blocks)

    @property
    def head(self) -> Any:
        return self.base.get_output_embeddings()

    @property
    def dtype(self) -> torch.dtype:
        """The one that it computes in."""
        return next(self.base.get_input_embeddings().parameters()).dtype  # type: ignore[no-any-return]

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def configure(self, execution: Execution, own_attention: str | None = None) -> None:
        """Switch the fast paths on or off."""
        self.execution = execution
        self._recomputation.remove()
        registry.install(self._sites, execution.kernels)
        self._recomputation.install(execution)
        packed = execution.attention != "model"
        if packed:
            mixers.install_packed(self.blocks, {name: registry.form(name, execution.kernels) for name in SCAN_PACKAGES})
        else:  # the model's own code uses every installed scan package or none, so the plan must list them all
            installed = {name for name in scan_packages(self.facts) if sys.modules.get(name)}
            mixers.install_own(self.blocks, with_packages=installed <= set(execution.kernels))
        name = attention.NAME if packed else own_attention or self.facts.own_attention
        self.base.set_attn_implementation(for_text(self.base.config, name))

    @contextmanager
    def attending_by_itself(self, wanted: bool) -> Iterator[None]:
        """With the model's own attention, and all other kernels as they are."""
        if wanted:
            self.base.set_attn_implementation(for_text(self.base.config, self.facts.own_attention))
        try:
            yield
        finally:
            if wanted:
                self.base.set_attn_implementation(for_text(self.base.config, attention.NAME))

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
        execution, self._calibrating = self.execution, True
        self.configure(execution.replace(attention="model").with_kernels(()))
        try:
            with torch.no_grad():
                call(idle_pack())
        finally:
            self._calibrating = False
            self.configure(execution)
        return self._transform is not None

    def _run(self, pack: Pack) -> Any:
        ids = self._to_device(pack.ids)
        inputs: dict[str, Any] = {"use_cache": False}
        vision = self.tower.vision if self.tower else None
        placed = placed_in(pack.ids, pack.media, vision.token_id) if vision else []
        assert vision or not pack.media, "there are images, and no tower"
        if self.execution.attention == "model":  # from `padded_pack`
            inputs["input_ids"] = ids.view(len(pack.segments), -1)  # [sequences, tokens]
            if vision and placed:
                inputs |= own_inputs(vision, placed, pack.positions, inputs["input_ids"])
        else:
            inputs["input_ids"] = ids[None]  # [1, tokens]
            inputs["position_ids"] = self._to_device(pack.positions)[..., None, :]
            # transformers hands an unknown keyword on to the attention function and the scans, which are ours.
            inputs["pack_layout"] = Layout(pack.segments, self.execution.attention, self.device)
            if vision and vision.two_way:
                inputs["pack_layout"].see_both_ways(pack.media, vision.two_way)
        if self.facts.experts:
            inputs["output_router_logits"] = bool(self._router_weight)
        rotating = rotating_by_length(self.base.get_decoder(), pack, self.facts.rope_threshold)
        with rotating, showing(self.base, self.tower, placed):
            return self.base(**inputs)

    def _run_on_known_logits(self, pack: Pack) -> Any:
        vocabulary = shape_of(self._head_layer().weight)[0]
        probe = head.probe_logits(vocabulary, self.device)
        with self._head_replaced(lambda _: probe.clone()):
            output = self._run(pack)
        self._transform = head.fit_transform(probe, output.logits)
        return output

    @contextmanager
    def _head_replaced(self, forward: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
        """`forward` runs as the head module's own, since ZeRO-3 gathers the weight only for that call.

        Yields its results, as they are before the model scales or caps what it takes for logits.
        """
        module, results = self.head, []
        before = vars(module).get("forward")  # the sampler has one of its own there
        module.forward = forward
        hook = module.register_forward_hook(lambda _module, _inputs, result: results.append(result.clone()))
        try:
            yield results
        finally:
            hook.remove()
            del module.forward
            if before:
                module.forward = before

    def _head_layer(self) -> Any:
        """The linear layer itself, inside peft's wrapper for trainable tokens if there is one."""
        return self.head.token_adapter.base_layer if hasattr(self.head, "token_adapter") else self.head

    def _to_device(self, values: Integers) -> Tensor:
        return torch.from_numpy(values).to(self.device, torch.int64, non_blocking=True)
