"""The targets' log-probabilities from hidden states, a chunk of tokens at a time, so that full logits never exist."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_PROBE = (2.0**-10, -0.5, 3.0, -20.0, 150.0, 2.0**30)
# The bucket of all other tokens counts as at least this likely. Its probability can round to 0.
_LEAST_REST = 1e-30

SoftTargets = tuple[Tensor, Tensor]
"""Ids and probabilities, both [tokens, k], as in `Example.soft_targets`."""


class LogitTransform(NamedTuple):
    """What a model does to its head's output: `cap * tanh(scale * x / cap)`, or just the scale."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap

    def at(self, temperature: float) -> LogitTransform:
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)


class HeadKernels(NamedTuple):
    """The forms, from the registry, of a chunk's two steps."""

    logits: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    softmax: Callable[[Tensor, Tensor, LogitTransform, bool], Tensor]


def probe_logits(vocabulary: int, device: torch.device) -> Tensor:
    return torch.tensor(_PROBE, device=device).repeat(vocabulary // len(_PROBE) + 1)[:vocabulary].view(1, 1, -1)


def fit_transform(probe: Tensor, answer: Tensor) -> LogitTransform | None:
    """From what the model made of `probe_logits`; None if it is neither a scale nor a cap."""
    if answer.shape != probe.shape:
        return None
    small, *_, huge = answer.flatten()[: len(_PROBE)].tolist()
    scale = float(f"{small / _PROBE[0]:.6g}")
    transform = LogitTransform(scale, huge if huge < scale * _PROBE[-1] / 2 else None)
    return transform if torch.allclose(transform(probe), answer.float(), rtol=1e-4) else None


def plain(logits: Tensor, targets: Tensor, temperature: float = 1) -> tuple[Tensor, Tensor]:
    """From whole logits [tokens, vocabulary]: each target's log-probability, and their sum."""
    log_probs = (logits.float() if temperature == 1 else logits.float() / temperature).log_softmax(-1)
    return log_probs.gather(1, targets[:, None])[:, 0], -functional.nll_loss(log_probs, targets, reduction="sum")


def plain_soft(logits: Tensor, targets: SoftTargets, temperature: float = 1) -> tuple[Tensor, Tensor]:
    """The same for soft targets, with the gradient left to autograd."""
    ids, probs = targets
    log_probs = (logits.float() / temperature).log_softmax(-1)
    own_rest = log_probs.exp().scatter(1, ids, 0).sum(-1).clamp(min=_LEAST_REST)
    rest = (1 - probs.sum(-1)).clamp(min=0)
    tokens = (probs * log_probs.gather(1, ids)).sum(-1) + rest * own_rest.log()
    return tokens, tokens.sum()


def soft_softmax(logits: Tensor, targets: SoftTargets, transform: LogitTransform, differentiate: bool) -> Tensor:
    """`softmax.plain` for soft targets t: it gives Σ t·log p, and writes that sum's negative gradient over the logits.

    The gradient is p − t at a listed token, and p · (1 − t_rest / p_rest) at any other.
    """
    ids, probs = targets
    wide = transform(logits.float())
    slope = None if transform.cap is None else 1 - (wide / transform.cap).square_()
    torch.log_softmax(wide, -1, out=wide)
    listed = wide.gather(1, ids)  # [tokens, k]
    # The rest is added up. One minus the listed tokens would be mere rounding where the model is sure.
    own_rest = wide.exp_().scatter_(1, ids, 0).sum(-1, keepdim=True).clamp_(min=_LEAST_REST)
    rest = (1 - probs.sum(-1, keepdim=True)).clamp_(min=0)
    if differentiate:
        grad_listed = listed.exp() - probs
        grad_listed = torch.where(ids == ids[:, :1], grad_listed[:, :1], grad_listed)  # unused places repeat the first
        wide.mul_(1 - rest / own_rest).scatter_(1, ids, grad_listed)
        logits.copy_(wide if slope is None else wide.mul_(slope))
    return (probs * listed).sum(-1, keepdim=True) + rest * own_rest.log()


def likeliest(logits: Tensor, transform: LogitTransform, count: int) -> tuple[Tensor, Tensor]:
    """The ids and the log-probabilities of each row's likeliest tokens, both [tokens, count]."""
    log_probs, ids = transform(logits.detach().float()).log_softmax(-1).topk(min(count, logits.shape[1]))
    return ids, log_probs


class ChunkedHead:
    """One pass through the head: `total` inside the head module's own call, and then `per_token`.

    The gradient of each token's log-probability is taken in the forward pass, while its logits are at hand, and only
    scaled in the backward pass. The head weight's gradient is summed over tokens, so it can be reused only if the loss
    weighs all tokens equally. Otherwise `_weigh_again` recomputes the logits.
    """

    def __init__(
        self,
        targets: Tensor,
        transform: LogitTransform,
        chunk_tokens: int,
        kernels: HeadKernels,
        soft_targets: SoftTargets | None = None,
        top_k: int = 0,
    ) -> None:
        self.targets = targets
        self.soft_targets = soft_targets
        self.top_k = top_k
        self.transform = transform
        self.chunk_tokens = chunk_tokens
        self.kernels = kernels
        self.differentiate = torch.is_grad_enabled()
        self.log_probs: list[Tensor] = []
        """[chunk tokens] for each chunk."""
        self.likeliest: dict[int, tuple[Tensor, Tensor]] = {}
        """With `top_k`, by each chunk's start."""
        self.grad_tokens: Tensor | None = None
        """[tokens], once the backward pass has come through `per_token`."""

    def total(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """From `hidden` [tokens, width] and `weight` [vocabulary, width], the sum of the log-probabilities."""
        return _Total.apply(hidden, weight, bias, self)  # type: ignore[no-any-return, no-untyped-call]

    def per_token(self, total: Tensor) -> Tensor:
        """[tokens]. It hangs on `total` in the graph, so that ZeRO-3 sees one output, whichever a loss uses."""
        return _PerToken.apply(total, self)  # type: ignore[no-any-return, no-untyped-call]

    def chunks(self) -> Iterator[slice]:
        return (slice(start, start + self.chunk_tokens) for start in range(0, len(self.targets), self.chunk_tokens))

    def score(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, chunk: slice) -> tuple[Tensor, Tensor]:
        """Return a chunk's log-probabilities [tokens], and d(-log p) / d(logits) [tokens, vocabulary]."""
        logits = self.kernels.logits(hidden[chunk], weight, bias)  # [chunk tokens, vocabulary]
        if self.top_k:
            self.likeliest[chunk.start] = likeliest(logits, self.transform, self.top_k)
        if self.soft_targets:
            ids, probs = self.soft_targets
            log_probs = soft_softmax(logits, (ids[chunk], probs[chunk]), self.transform, self.differentiate)
        else:
            log_probs = self.kernels.softmax(logits, self.targets[chunk, None], self.transform, self.differentiate)
        return log_probs[:, 0], logits  # the softmax has written the gradient over the logits


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: ChunkedHead) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        grad_hidden = torch.empty_like(hidden)
        grad_weight, grad_bias = (_accumulator(each) if head.differentiate else None for each in (weight, bias))
        for chunk in head.chunks():
            log_probs, grad_logits = head.score(hidden, weight, bias, chunk)
            head.log_probs.append(log_probs)
            total += log_probs.sum()
            if head.differentiate:
                torch.mm(grad_logits, weight, out=grad_hidden[chunk])
            _accumulate(grad_weight, grad_bias, grad_logits, hidden[chunk])
            del grad_logits  # before the next chunk's are made
        head_trains = grad_weight is not None or grad_bias is not None
        # Not `save_for_backward`, so that the backward pass can let go of them before it allocates.
        ctx.head, ctx.gradients = head, (grad_hidden, grad_weight, grad_bias)
        ctx.inputs = (hidden, weight, bias) if head_trains else None
        return total

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        head, (grad_hidden, grad_weight, grad_bias), inputs = ctx.head, ctx.gradients, ctx.inputs
        ctx.gradients = ctx.inputs = None
        # The stored gradients are those of the negative log-probabilities, and leave out the logits' scale.
        scale = -head.transform.scale
        token_factors = head_factor = grad_total * scale
        if head.grad_tokens is not None:
            token_factors = (grad_total + head.grad_tokens[:, None]) * scale  # [tokens, 1]
            if inputs and len(token_factors):
                head_factor = _weigh_again(head, inputs, token_factors, grad_weight, grad_bias)
        del inputs

        def scaled(gradient: Tensor | None, factor: Tensor) -> Tensor | None:
            """In fp32: the factor holds the loss scale, which fp16 may be unable to represent."""
            return None if gradient is None else gradient.float().mul_(factor).to(grad_hidden.dtype)

        return (
            scaled(grad_hidden, token_factors),
            scaled(grad_weight, head_factor),
            scaled(grad_bias, head_factor),
            None,
        )


class _PerToken(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, head: ChunkedHead) -> Tensor:
        ctx.head = head
        return torch.cat(head.log_probs) if head.log_probs else total.new_zeros(0)

    @staticmethod
    def backward(ctx: Any, grad_tokens: Tensor) -> tuple[Tensor, None]:
        # The real gradient is handed over here. The zero only makes autograd run `_Total.backward` afterwards.
        ctx.head.grad_tokens = grad_tokens
        return grad_tokens.new_zeros(()), None


def _weigh_again(
    head: ChunkedHead,
    inputs: tuple[Tensor, Tensor, Tensor | None],
    token_factors: Tensor,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> Tensor:
    """Refills the head's gradients with a weighted sum over tokens, and returns the factor that they still lack."""
    largest = token_factors.abs().max().clamp(min=1e-30)  # taken out, to keep the products within fp16's range
    for gradient in (grad_weight, grad_bias):
        if gradient is not None:
            gradient.zero_()
    for chunk in head.chunks():
        _, grad_logits = head.score(*inputs, chunk)
        grad_logits.mul_((token_factors[chunk] / largest).to(grad_logits.dtype))
        _accumulate(grad_weight, grad_bias, grad_logits, inputs[0][chunk])
        del grad_logits
    return largest


def _accumulator(parameter: Tensor | None) -> Tensor | None:
    if parameter is None or not parameter.requires_grad:
        return None
    return torch.zeros_like(parameter, dtype=torch.float32)


def _accumulate(grad_weight: Tensor | None, grad_bias: Tensor | None, grad_logits: Tensor, hidden: Tensor) -> None:
    if grad_weight is not None:
        grad_weight += grad_logits.T @ hidden
    if grad_bias is not None:
        grad_bias += grad_logits.sum(0, dtype=torch.float32)


# The head's product on a CPU, a block of the vocabulary at a time.
# MKL multiplies a few rows by tens of thousands of columns at about half of its rate on blocks that stay in the cache.

_BLOCK = 512


def blocked(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    logits = hidden.new_empty(len(hidden), len(weight))
    for rows, columns in zip(weight.split(_BLOCK), logits.split(_BLOCK, 1), strict=True):
        torch.mm(hidden, rows.T, out=columns)
    return logits if bias is None else logits.add_(bias)
