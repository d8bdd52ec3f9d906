"""Score given answers: any sequences, and a classifier's labels.

A classifier's answer is the label whose tokens are likeliest as a whole. The labels form a tree on the prompt, which is
walked greedily at the cost of one answer. No label is likelier than the branch that it lies on. So only the branches
that the walk passed by, and that are likelier than the label which it found, need to be scored as well.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.common.errors import is_out_of_memory
from finetune.data.examples import Example, Row, Samples
from finetune.data.labels import Label
from finetune.data.packs import pack_all
from finetune.model.log_probs import LogProbs, R
from finetune.model.network import Network
from finetune.model.sampling.generation import Completion, Request
from finetune.model.sampling.sampler import Sampler

_PROMPTS_AT_ONCE = 32
_LABELS_ON_ONE_PROMPT = 32

Prompt = Request
"""Only its prompt and its images are used."""
Score = Callable[[Sequence[Row]], Mapping[int, float]]
"""From rows to each sequence's summed log-probability, by its key."""


def token_scores(network: Network, rows: Sequence[Row]) -> dict[int, Tensor]:
    """The log-probabilities of each sequence's supervised tokens, by its key."""
    scores: dict[int, Tensor] = {}
    for log_probs in scored_packs(network, rows):
        for row, tensors in log_probs.by_row():
            scores |= {each.key: tensor.cpu() for each, tensor in zip(row.sequences, tensors, strict=True)}
    return scores


@torch.no_grad()
def scored_packs(network: Network, rows: Sequence[R]) -> Iterator[LogProbs[R]]:
    """In any order. A pack that runs out of memory is halved."""
    packing = network.execution.packing
    longest = max(len(sequence.ids) for row in rows for sequence in row.sequences)
    if longest > (network.facts.rope_threshold or longest):  # each is then rotated in its own way
        packing = replace(packing, share_prefix=False)
    waiting = pack_all(rows, packing)
    while waiting:
        pack = waiting.pop()
        try:
            log_probs, _ = network.log_probs(pack)
        except RuntimeError as error:
            if not is_out_of_memory(str(error)) or len(pack.rows) == 1:
                raise
            half = len(pack.rows) // 2
            waiting += [*pack_all(pack.rows[:half], packing), *pack_all(pack.rows[half:], packing)]
            continue
        yield log_probs


class Classified(NamedTuple):
    label: Label
    log_odds: float
    """Of this label against all others together."""
    free_label: Label | None
    """What greedy decoding writes by itself, or None if that is no label."""


Listener = Callable[[int, Classified], object]
"""Hears of each prompt's index and result, as soon as that is known."""


class _Branch(NamedTuple):
    log_prob: float
    labels: list[Label]


@dataclass
class _Search:
    """What is known of one prompt's labels. Each of them is either scored, or lies on one of the branches."""

    prompt: Prompt
    branches: list[_Branch]
    scores: dict[Label, float] = field(default_factory=dict)
    free_label: Label | None = None

    def rivals(self) -> list[Label]:
        """The labels that may still beat the best one so far."""
        best = max(self.scores.values(), default=-math.inf)
        return [label for branch in self.branches if branch.log_prob > best for label in branch.labels]

    def result(self) -> Classified:
        best = max(self.scores, key=self.scores.__getitem__)
        others = [score for label, score in self.scores.items() if label != best]
        others += [branch.log_prob for branch in self.branches if branch.labels[0] not in self.scores]
        return Classified(best, self.scores[best] - float(np.logaddexp.reduce(others)), self.free_label)


class LabelTree:
    def __init__(self, labels: Sequence[Label]) -> None:
        self.labels = list(labels)
        self.depth = max(len(label.ids) for label in labels)
        self._below: dict[tuple[int, ...], list[Label]] = defaultdict(list)
        self._next_tokens: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for label in labels:
            for end, token in enumerate(label.ids):
                path = label.ids[:end]
                if token not in self._next_tokens[path]:
                    self._next_tokens[path].append(token)
                self._below[(*path, token)].append(label)

    def classify(
        self, sampler: Sampler, prompts: Sequence[Prompt], listen: Listener = lambda *_: None, greedily: bool = False
    ) -> list[Classified]:
        return classify(sampler, [(prompt, self) for prompt in prompts], listen, greedily)

    def allowed_after(self, ids: Sequence[int]) -> list[int]:
        return self._next_tokens.get(tuple(ids), [])

    def walked(self, prompt: Prompt, completion: Completion) -> _Search:
        search = _Search(prompt, [])
        path: tuple[int, ...] = ()
        log_prob = 0.0
        for token, options in zip(completion.ids, completion.options, strict=True):
            for other, other_log_prob in options.items():
                if other != token:
                    search.branches.append(_Branch(log_prob + other_log_prob, self._below[(*path, other)]))
            path = (*path, token)
            log_prob += options[token]
        reached = self._below[path]  # one label, unless the model's context ended first
        search.scores = dict.fromkeys(reached, log_prob)
        if not completion.was_forced:
            search.free_label = reached[0]
        return search


def classify(
    sampler: Sampler,
    asked: Sequence[tuple[Prompt, LabelTree]],
    listen: Listener = lambda *_: None,
    greedily: bool = False,
) -> list[Classified]:
    """For each prompt, the likeliest label of its tree.

    `greedily` stops after the walk. That is for a model which has not learned the labels: it finds all of them
    unlikely, so all would be scored, and it would choose the shortest.
    """
    searches: dict[int, _Search] = {}
    undecided: list[int] = []

    def hear(index: int, completion: Completion, has_ended: bool) -> bool:
        prompt, tree = asked[index]
        if not has_ended and tree.allowed_after(completion.ids):
            return False
        searches[index] = tree.walked(prompt, completion)
        if searches[index].rivals() and not greedily:
            undecided.append(index)
        else:
            listen(index, searches[index].result())
        return True

    def score(rows: Sequence[Row]) -> dict[int, float]:
        return {key: tokens.sum().item() for key, tokens in token_scores(sampler.network, rows).items()}

    requests = [Request(each.prompt, tree.depth, allowed=tree.allowed_after, media=each.media) for each, tree in asked]
    with sampler.ready():
        sampler.sample(requests, hear)
        for start in range(0, len(undecided), _PROMPTS_AT_ONCE):
            indices = undecided[start : start + _PROMPTS_AT_ONCE]
            _score_rivals(sampler.network, score, [searches[index] for index in indices])
            for index in indices:
                listen(index, searches[index].result())
    return [searches[index].result() for index in range(len(asked))]


def classify_on_shards(network: Network, score: Score, asked: Sequence[tuple[Prompt, LabelTree]]) -> list[Classified]:
    """The same labels, by scoring every one. Each token of a walk would gather all of the weights."""
    results = []
    for start in range(0, len(asked), _PROMPTS_AT_ONCE):
        searches = [_Search(prompt, [_Branch(0, tree.labels)]) for prompt, tree in asked[start:][:_PROMPTS_AT_ONCE]]
        _score_rivals(network, score, searches)
        for search in searches:
            result = search.result()
            # With over half of the probability, each of its tokens is the likeliest.
            is_free = search.scores[result.label] > math.log(0.5)
            results.append(result._replace(free_label=result.label if is_free else None))
    return results


def _score_rivals(network: Network, score: Score, searches: Sequence[_Search]) -> None:
    rows = []
    wanted = []
    for search in searches:
        rivals = search.rivals()
        sequences = [_answered(search.prompt, label, network.facts.context) for label in rivals]
        wanted += [(search, label, sequence) for label, sequence in zip(rivals, sequences, strict=True)]
        together = _LABELS_ON_ONE_PROMPT
        if not network.execution.share_prefix:  # each label then has its own copy of the prompt
            together = max(network.execution.pack_tokens // len(sequences[0].ids), 1)
        rows += [Samples(tuple(sequences[start : start + together])) for start in range(0, len(sequences), together)]
    scores = score(rows)
    for search, label, sequence in wanted:
        search.scores[label] = scores[sequence.key]


def _answered(asked: Prompt, label: Label, context: int | None) -> Example:
    ids = np.array([*asked.prompt, *label.ids])[:context]
    return Example(ids, np.arange(len(ids)) >= len(asked.prompt), media=asked.media)
