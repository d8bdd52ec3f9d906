"""Look at what a network computes, to compare one way of running it with another."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finetune.data.packs import Pack
from finetune.data.tokens.vision import Media, positions_of
from finetune.model.images import own_inputs, placed_in, showing
from finetune.model.network import Network, PassResult
from finetune.model.tower import Tower
from finetune.model.weights.load import gathered

Forward = Callable[[Pack], PassResult]

_SAMPLED_VALUES = 4096
# A gradient this far below the typical one may be zero but for rounding, as a key's bias is.
_NEGLIGIBLE = 0.02


class Outputs(NamedTuple):
    states: Tensor
    """What the head is given at each supervised position."""
    loss: float
    gradients: Mapping[str, Tensor] = {}
    """A sample of each trainable tensor's."""

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and all(each.isfinite().all() for each in self.gradients.values())

    def differences(self, other: Outputs) -> tuple[float, float]:
        """Relative, in states and in loss. The median ignores the odd token that rounding sends to another expert."""
        errors = (self.states - other.states).norm(dim=-1) / other.states.norm(dim=-1).clamp(min=1e-9)
        return errors.median().item(), abs(self.loss - other.loss) / max(other.loss, 1)

    def gradient_difference(self, other: Outputs) -> tuple[float, str]:
        """Relative, for the kind of weight that differs most, such as `mlp.up_proj.lora_A`, over all its layers."""
        if not other.gradients:
            return 0, ""
        sizes = {name: _rms(gradient) for name, gradient in other.gradients.items()}
        floor = _NEGLIGIBLE * statistics.median(sizes.values()) + 1e-30
        errors: dict[str, list[float]] = {}
        for name, gradient in other.gradients.items():
            error = _rms(self.gradients.get(name, 0) - gradient) / max(sizes[name], floor)
            errors.setdefault(re.sub(r".*\.\d+\.|\.default\.weight", "", name), []).append(error)
        return max((statistics.median(each), kind) for kind, each in errors.items())


def sample_of(gradient: Tensor) -> Tensor:
    """Evenly spread values. The stride is odd, so that it does not stay in one column."""
    return gradient.detach().flatten()[:: gradient.numel() // _SAMPLED_VALUES | 1].to("cpu", torch.float32, copy=True)


def _rms(values: Tensor) -> float:
    return values.square().mean().sqrt().item()


@torch.no_grad()
def observe(network: Network, forward: Forward, packs: Sequence[Pack]) -> Outputs:
    inputs: list[Tensor] = []

    def keep(_head: Any, args: tuple[Tensor, ...]) -> None:
        inputs.append(args[0].detach().flatten(0, 1).float().cpu())  # [tokens, width]

    hook = network.head.register_forward_pre_hook(keep)
    network.eval()
    try:
        total = sum(forward(pack).loss.item() for pack in packs)
    finally:
        network.train()
        hook.remove()
    states = [hidden[pack.predicting] for hidden, pack in zip(inputs, packs, strict=False)]
    # A model that multiplies by its head's weight without calling the module shows only its loss.
    return Outputs(torch.cat(states) if states else torch.ones(1, 1), total / sum(len(pack.targets) for pack in packs))


@contextmanager
def input_gradients(network: Network) -> Iterator[list[Tensor]]:
    """Those that reach the first block's input [1, tokens, width] in the passes made inside this."""
    seen: list[Tensor] = []

    def watch(_block: Any, args: tuple[Tensor, ...]) -> None:
        if torch.is_grad_enabled():
            args[0].requires_grad_().register_hook(seen.append)

    hook = network.blocks[0].register_forward_pre_hook(watch)
    try:
        yield seen
    finally:
        hook.remove()


@torch.no_grad()
def embedding_norms(network: Network) -> Tensor:
    layer = network.base.get_input_embeddings()
    table = (layer.token_adapter.base_layer if hasattr(layer, "token_adapter") else layer).weight
    with gathered(table):
        return torch.cat([rows.float().norm(dim=1) for rows in table.split(4096)]).cpu()


# What a model expects next at the tokens of some answers, to hold one model against another.

Predictions = Tensor
"""Log-probabilities: [positions, vocabulary]."""


class Probe(NamedTuple):
    ids: list[int]
    positions: int
    """How many of the last ids are followed by a token of the answer."""
    media: tuple[Media, ...] = ()

    def prefixes(self) -> list[list[int]]:
        return [self.ids[: len(self.ids) - back] for back in reversed(range(self.positions))]


@torch.no_grad()
def predictions_of(model: Any, probes: Sequence[Probe], tower: Tower | None = None) -> Predictions:
    rows = []
    for ids, positions, media in probes:
        inputs = {"input_ids": torch.tensor([ids], device=model.device)}
        placed = []
        if tower and media:
            placed = placed_in(ids, media, tower.vision.token_id)
            inputs |= own_inputs(tower.vision, placed, positions_of(len(ids), media), inputs["input_ids"])
            inputs["logits_to_keep"] = torch.arange(len(ids) - positions, len(ids))
        with showing(model, tower, placed):
            logits = model(**inputs).logits[0, -positions:]
        rows.append(logits.float().log_softmax(-1).cpu())
    return torch.cat(rows)


def completed(likeliest: Sequence[Mapping[int, float]], like: Predictions) -> Predictions:
    """From a server's likeliest tokens at each position. What they leave over is shared out as in `like`."""
    result = torch.empty_like(like)
    for row, (listed, reference) in enumerate(zip(likeliest, like, strict=True)):
        tokens, values = torch.tensor(list(listed)), torch.tensor(list(listed.values()))
        others = reference.index_fill(0, tokens, -torch.inf).log_softmax(-1)
        left_over = (1 - values.double().exp().sum()).clamp(min=1e-9).log().float()
        result[row] = (others + left_over).clamp(max=values.min()).index_copy(0, tokens, values)
    return result


def moved(one: Predictions, other: Predictions) -> float:
    """The share of probability that goes to other tokens, averaged over positions."""
    return float((one.exp() - other.exp()).abs().sum(-1).mean() / 2)


def divergence(truth: Predictions, other: Predictions) -> float:
    """Kullback and Leibler's: how much higher `other`'s loss is, on what `truth` would write."""
    return float((truth.exp() * (truth - other)).nan_to_num(0).sum(-1, dtype=torch.float64).mean())
