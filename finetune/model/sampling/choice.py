"""From logits to each row's next token, with randomness that belongs to the row and not to its batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from finetune.model.sampling.generation import Generation, TokenScores

_BLOCK = 256
# A nucleus is nearly always among this many tokens.
_USUAL_NUCLEUS = 1024


def next_tokens(logits: Tensor, rows: Sequence[Generation]) -> list[tuple[int, float]]:
    """From [rows, vocabulary]: each row's token and its log-probability.

    The completions get the scores and options that their requests ask for.
    """
    logits = logits.float()
    tokens, log_probs = choose(_held_to_grammars(_restricted(_biased(logits, rows), rows), rows), rows)
    _note_scores(logits, tokens, rows)
    return list(zip(tokens.tolist(), log_probs.tolist(), strict=True))


def choose(logits: Tensor, rows: Sequence[Generation]) -> tuple[Tensor, Tensor]:
    """Each row's token, and its log-probability at the row's temperature."""
    temperatures = [row.request.temperature for row in rows]
    if any(temperature not in (0, 1) for temperature in temperatures):
        divisors = [[max(temperature, 1e-6) if temperature else 1] for temperature in temperatures]
        logits = logits / _sent(divisors, np.float32, logits)
    probs = logits.softmax(-1)
    if not any(temperatures):
        tokens = logits.argmax(-1)
    else:
        tokens = _draw(_nucleus(probs, [row.request.top_p for row in rows]), rows)
        if not all(temperatures):
            tokens = torch.where(_sent(temperatures, np.bool_, logits), tokens, logits.argmax(-1))
    return tokens, probs.gather(1, tokens[:, None])[:, 0].log()


def _biased(logits: Tensor, rows: Sequence[Generation]) -> Tensor:
    """With each request's `logit_bias` and penalties."""
    places: list[tuple[int, int]] = []
    amounts: list[float] = []
    for index, row in enumerate(rows):
        request = row.request
        biases = dict(request.logit_bias)
        if request.frequency_penalty or request.presence_penalty:
            for token, times in row.counts.items():
                biases[token] = biases.get(token, 0) - times * request.frequency_penalty - request.presence_penalty
        places += [(index, token) for token in biases]
        amounts += biases.values()
    if not places:
        return logits
    where = tuple(_sent(places, np.int64, logits).T)
    return logits.index_put(where, logits[where] + _sent(amounts, np.float32, logits))


def _restricted(logits: Tensor, rows: Sequence[Generation]) -> Tensor:
    """Minus infinity outside of `Request.allowed`. Each completion notes what the model made of the allowed tokens."""
    allowed = {index: row.request.allowed(row.completion.ids) for index, row in enumerate(rows) if row.request.allowed}
    if not allowed:
        return logits
    places = [(index, token) for index, tokens in allowed.items() for token in tokens]
    where = tuple(_sent(places, np.int64, logits).T)
    is_free = _sent([[index not in allowed] for index in range(len(rows))], np.bool_, logits)
    masked = torch.where(is_free, logits, -math.inf).index_put_(where, logits[where])

    log_probs = iter((logits[where] - logits.logsumexp(-1)[where[0]]).tolist())
    favourites = logits.argmax(-1).tolist()
    for index, tokens in allowed.items():
        completion = rows[index].completion
        # As a slice, since a token is tried again if memory runs out.
        completion.options[len(completion.ids) :] = [{token: next(log_probs) for token in tokens}]
        completion.was_forced |= favourites[index] not in tokens
    return masked


def _held_to_grammars(logits: Tensor, rows: Sequence[Generation]) -> Tensor:
    if not any(row.constraint for row in rows):
        return logits
    is_allowed = np.ones(logits.shape, np.bool_)
    for own, row in zip(is_allowed, rows, strict=True):
        mask = row.constraint.allowed() if row.constraint else None
        if mask is not None:
            known = min(len(mask), len(own))  # a head may be padded past its tokenizer, or the other way round
            own[:known] = mask[:known]
            own[known:] = False
    return torch.where(_sent(is_allowed, np.bool_, logits), logits, -math.inf)


def _note_scores(logits: Tensor, tokens: Tensor, rows: Sequence[Generation]) -> None:
    asking = [index for index, row in enumerate(rows) if row.request.top_log_probs is not None]
    if not asking:
        return
    log_probs = logits[asking].log_softmax(-1)
    chosen = log_probs.gather(1, tokens[asking, None])[:, 0].tolist()
    top = log_probs.topk(max(rows[index].request.top_log_probs or 0 for index in asking))
    for index, own, ids, values in zip(asking, chosen, top.indices.tolist(), top.values.tolist(), strict=True):
        completion = rows[index].completion
        likeliest = list(zip(ids, values, strict=True))[: rows[index].request.top_log_probs]
        completion.scores[len(completion.ids) :] = [TokenScores(own, likeliest)]


def _nucleus(probs: Tensor, top_p: list[float]) -> Tensor:
    """Zero outside the likeliest tokens that together have `top_p`."""
    if min(top_p) >= 1:
        return probs
    is_whole = _sent([[each >= 1] for each in top_p], np.bool_, probs)
    limits = _sent([[0 if each >= 1 else each] for each in top_p], np.float32, probs)
    # A CPU takes as long to sort a vocabulary as to run a small model. On a card the check would be a wait.
    ordered = probs.topk(min(_USUAL_NUCLEUS, probs.shape[1])).values if probs.is_cpu else None
    if ordered is None or (ordered.cumsum(-1)[:, -1:] < limits).any():
        ordered = probs.sort(-1, descending=True).values
    last = (ordered.cumsum(-1) < limits).sum(-1, keepdim=True).clamp(max=ordered.shape[1] - 1)
    return probs * (is_whole | (probs >= ordered.gather(1, last)))


def _draw(probs: Tensor, rows: Sequence[Generation]) -> Tensor:
    """The Gumbel-max trick, twice: for a block of the vocabulary, and then within it.

    That takes hundreds of random numbers a token, and not one for each word. A cumulative sum would take only one,
    but rounding, which differs from batch to batch, would move all of its boundaries and so change the sample.
    """
    if probs.shape[1] % _BLOCK:
        probs = functional.pad(probs, (0, -probs.shape[1] % _BLOCK))
    blocks = probs.view(len(rows), -1, _BLOCK)
    bits = np.stack([row.random_bits(blocks.shape[1] + _BLOCK) for row in rows])
    exponential = -np.log(((bits >> 12) + 0.5) / 2**52)
    between, within = _sent(exponential, np.float32, probs).split([blocks.shape[1], _BLOCK], 1)
    block: Tensor = (blocks.sum(-1) / between).argmax(-1)
    inside: Tensor = (blocks[torch.arange(len(rows), device=probs.device), block] / within).argmax(-1)
    return block * _BLOCK + inside


def _sent(values: Any, dtype: type, beside: Tensor) -> Tensor:
    """A blocking copy would make the host wait for the pass."""
    return torch.from_numpy(np.asarray(values, dtype)).to(beside.device, non_blocking=True)
