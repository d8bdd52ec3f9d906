"""From logits to each row's next token, with randomness that belongs to the row and not to its batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_BLOCK = 256


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int
    temperature: float = 0
    """0 is greedy."""
    top_p: float = 1
    seed: tuple[int, ...] = (0,)
    """The only source of its randomness."""
    drawn: int = 0
    """For an answer that is taken up again: how many of the prompt's last tokens are its own."""
    allowed: Callable[[Sequence[int]], Sequence[int]] | None = None
    """From the answer so far to the only tokens that may come next."""


def stream_of(request: Request, vocabulary: int) -> np.random.PCG64:
    return np.random.PCG64(request.seed).advance(request.drawn * _numbers_per_token(vocabulary))


def _numbers_per_token(vocabulary: int) -> int:
    return math.ceil(vocabulary / _BLOCK) + _BLOCK


def choose(logits: Tensor, requests: Sequence[Request], streams: Sequence[np.random.PCG64]) -> tuple[Tensor, Tensor]:
    """From [rows, vocabulary]: each row's token, and its log-probability at the row's temperature."""
    logits = logits.float()
    if any(request.temperature not in (0, 1) for request in requests):
        temperatures = logits.new_tensor(
            [[max(request.temperature, 1e-6) if request.temperature else 1] for request in requests]
        )
        logits = logits / temperatures
    probs = logits.softmax(-1)
    is_greedy = [not request.temperature for request in requests]
    if all(is_greedy):
        tokens = logits.argmax(-1)
    else:
        tokens = _draw(_nucleus(probs, [request.top_p for request in requests]), streams)
        if any(is_greedy):
            tokens = torch.where(tokens.new_tensor(is_greedy).bool(), logits.argmax(-1), tokens)
    return tokens, probs.gather(1, tokens[:, None])[:, 0].log()


class Restricted(NamedTuple):
    logits: Tensor
    """[rows, vocabulary], with minus infinity for each token that is not allowed."""
    options: list[dict[int, float]]
    """For each row: the log-probability that the model itself gives to each allowed token."""
    favourites: list[int]
    """For each row: its likeliest token, allowed or not."""


def restrict(logits: Tensor, allowed: Sequence[Sequence[int] | None]) -> Restricted:
    """A row whose entry is None may take any token, and has no options."""
    rows = [row for row, tokens in enumerate(allowed) for _ in tokens or ()]
    columns = [token for tokens in allowed for token in tokens or ()]
    is_free = torch.tensor([tokens is None for tokens in allowed], device=logits.device)
    masked = torch.where(is_free[:, None], logits, -math.inf)
    masked[rows, columns] = logits[rows, columns]

    log_probs = logits[rows, columns].float() - logits.float().logsumexp(-1)[rows]
    options: list[dict[int, float]] = [{} for _ in allowed]
    for row, token, log_prob in zip(rows, columns, log_probs.tolist(), strict=True):
        options[row][token] = log_prob
    return Restricted(masked, options, logits.argmax(-1).tolist())


def _nucleus(probs: Tensor, top_p: list[float]) -> Tensor:
    """Zero outside the likeliest tokens that together have `top_p`."""
    if min(top_p) >= 1:
        return probs
    ordered = probs.sort(-1, descending=True).values
    limits = probs.new_tensor([[math.inf if each >= 1 else each] for each in top_p])
    last = (ordered.cumsum(-1) < limits).sum(-1, keepdim=True).clamp(max=probs.shape[1] - 1)
    return probs * (probs >= ordered.gather(1, last))


def _draw(probs: Tensor, streams: Sequence[np.random.PCG64]) -> Tensor:
    """The Gumbel-max trick, twice: for a block of the vocabulary, and then within it.

    That takes hundreds of random numbers a token, and not one for each word. A cumulative sum would take only one,
    but rounding, which differs from batch to batch, would move all of its boundaries and so change the sample.
    """
    rows, vocabulary = probs.shape
    if vocabulary % _BLOCK:
        probs = functional.pad(probs, (0, -vocabulary % _BLOCK))
    blocks = probs.view(rows, -1, _BLOCK)
    # From raw bits, whose stream NumPy promises never to change.
    bits = np.stack([stream.random_raw(_numbers_per_token(vocabulary)) for stream in streams])
    exponential = -np.log(((bits >> 12) + 0.5) / 2**52)
    between, within = torch.from_numpy(exponential).float().to(probs.device).split([blocks.shape[1], _BLOCK], 1)
    block: Tensor = (blocks.sum(-1) / between).argmax(-1)
    inside: Tensor = (blocks[torch.arange(rows, device=probs.device), block] / within).argmax(-1)
    return block * _BLOCK + inside
