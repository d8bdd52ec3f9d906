"""What the sampler is asked, what it gives back, and a request that is under way."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from finetune.data.examples import Example, comparable
from finetune.data.tokens.vision import Media


class Constraint(Protocol):
    """Holds one answer to a grammar."""

    def allowed(self) -> NDArray[np.bool_] | None:
        """For each token, whether it may come next. None allows all of them."""

    def accept(self, token: int) -> str:
        """Returns why the grammar cannot be followed further, or an empty text."""


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int
    temperature: float = 0
    """0 is greedy."""
    top_p: float = 1
    seed: tuple[int, ...] = (0,)
    """The only source of its randomness."""
    allowed: Callable[[Sequence[int]], Sequence[int]] | None = None
    """From the answer so far to the few tokens that may come next."""
    grammar: Callable[[], Constraint] | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    frequency_penalty: float = 0
    """Taken from a token's logit for each time that the answer already has it."""
    presence_penalty: float = 0
    """Taken from it once."""
    top_log_probs: int | None = None
    """How many of the likeliest tokens `Completion.scores` lists. With None it stays empty."""
    media: tuple[Media, ...] = ()
    """The images in the prompt."""

    @classmethod
    def for_answer(cls, example: Example, max_tokens: int, **options: Any) -> Request:
        """To give an example's last answer again, or the one whose place it holds."""
        return cls(example.last_answer()[0], max_tokens, media=example.media, **options)


class TokenScores(NamedTuple):
    """The model's own log-probabilities at one token, before any temperature, penalty or grammar."""

    chosen: float
    likeliest: list[tuple[int, float]]


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)
    """With the stop token, if there was one."""
    log_probs: list[float] = field(default_factory=list)
    """In the distribution that each token was drawn from, before `top_p`."""
    has_stopped: bool = False
    """False if it was cut off by its limit or by the model's context."""
    options: list[dict[int, float]] = field(default_factory=list)
    """Under `Request.allowed`: at each token, the log-probability of every one that was allowed."""
    was_forced: bool = False
    """Whether, at some token, the model's likeliest one was not allowed."""
    scores: list[TokenScores] = field(default_factory=list)
    failure: str = ""
    """Why its grammar could not be followed to the end."""

    @property
    def text_ids(self) -> list[int]:
        return self.ids[:-1] if self.has_stopped else self.ids


class Generation:
    def __init__(self, request: Request, limit: int, listen: Callable[[Completion, bool], bool | None]) -> None:
        """`listen` gets the completion after each token, and whether that has ended. It returns True to end it."""
        self.request = request
        self.limit = limit
        self.completion = Completion()
        self.tokens = list(request.prompt)
        """The prompt and the answer so far."""
        self.keys: list[int] = comparable(np.array(self.tokens), request.media).tolist()
        """The same, but for images' tokens, which are equal only if the images are."""
        self.pages = array("q")
        """Where the cache holds each token that has been read."""
        self.earlier_turn: Generation | None = None
        """One whose pages are kept until this one has taken them over."""
        self.counts: Counter[int] = Counter()
        self.constraint = request.grammar() if request.grammar else None
        self.has_ended = limit <= 0
        """Anyone may set this, and the sampler then drops it."""
        self._listen = listen
        self._stream = np.random.PCG64(request.seed)
        self._drawn: NDArray[np.uint64] | None = None

    def random_bits(self, count: int) -> NDArray[np.uint64]:
        """For the next token. They are the same if that is tried again, as after running out of memory."""
        if self._drawn is None:
            self._drawn = self._stream.random_raw(count)  # raw bits, whose stream NumPy promises never to change
        return self._drawn

    def add(self, token: int, log_prob: float, is_stop: bool) -> None:
        completion = self.completion
        completion.ids.append(token)
        completion.log_probs.append(log_prob)
        completion.has_stopped = is_stop
        self.tokens.append(token)
        self.keys.append(token)
        self.counts[token] += 1
        self._drawn = None
        if self.constraint and not is_stop:
            completion.failure = self.constraint.accept(token)
        has_ended = is_stop or len(completion.ids) == self.limit or bool(completion.failure)
        if self._listen(completion, has_ended) or has_ended:
            self.has_ended = True
