"""Play episodes: the model writes a turn, its calls are run, and it reads their results and goes on.

An episode's tokens only grow. Each one goes on as soon as its own calls have returned, while the others are decoded.
"""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from finetune.common.errors import ConfigError, ScoringError, UsageError
from finetune.config.schema import Config
from finetune.data.read.records import Malformed
from finetune.data.rows.conversations import Conversation, Message
from finetune.data.rows.prompts import Question
from finetune.data.tokens.replies import Reply
from finetune.data.tokens.results import CUT, ResultEncoder
from finetune.inference.replies import Replies
from finetune.model.sampling.generation import Completion, Generation, Request
from finetune.model.sampling.sampler import Sampler
from finetune.plan.sampling import MOST_ROWS
from finetune.scoring.functions import Answer, trace
from finetune.scoring.tools import Result, Running, Toolbox

Limit = Literal["max_tokens", "max_turns"]

# While some wait for their tools, as many again can be decoded.
_MOST_AT_ONCE = 2 * MOST_ROWS
# A result leaves this share of an episode's tokens for the model to go on in.
_SHARE_KEPT_FREE = 1 / 8
_MALFORMED = "The call could not be read."


@dataclass
class Episode:
    """What came of one prompt. All of it is plain data."""

    prompt_ids: list[int]
    ids: list[int] = field(default_factory=list)
    """All that follows the prompt."""
    mask: list[int] = field(default_factory=list)
    """For each of those, 1 if the model drew it and 0 if it was given."""
    messages: list[Message] = field(default_factory=list)
    """The model's turns and the tools' results."""
    turns: int = 0
    calls: int = 0
    valid_calls: int = 0
    """Those that reached a tool."""
    failed_calls: int = 0
    results_cut: int = 0
    limit: Limit | None = None
    """What ended it, unless the model did."""
    answer: Reply = field(default_factory=lambda: Reply(""))
    """Its last turn. It is empty if a limit was reached."""

    @property
    def sampled_ids(self) -> list[int]:
        return [token for token, is_sampled in zip(self.ids, self.mask, strict=True) if is_sampled]

    def note(self) -> str:
        """For a user who reads its answer. It is empty if all is well."""
        if self.limit == "max_turns":
            return f"it was still calling tools after {self.turns} turns"
        if self.limit:
            return f"cut off after {len(self.ids):,} tokens"
        return "a tool's result was too long, and was cut" if self.results_cut else ""


Watch = Callable[[Episode, Completion], object]
"""Hears of each token: the episode's earlier turns, and the turn that is being written."""


class Played(NamedTuple):
    episode: Episode
    environment: Any

    def as_answer(self, question: Question, origin: str) -> Answer:
        episode = self.episode
        return Answer(question, origin, episode.answer, episode.ids, episode.messages, self.environment)


class Start(NamedTuple):
    request: Request
    """For the first turn. Its `max_tokens` counts all that the model draws in the episode."""
    prompt: Conversation
    row: dict[str, Any]
    """Its columns, for an environment."""
    origin: str

    @classmethod
    def of(cls, request: Request, question: Question, origin: str) -> Start:
        assert question.turns
        return cls(request, Conversation(*question.turns), question.columns, origin)


@dataclass
class _Playing:
    index: int
    start: Start
    episode: Episode
    watch: Watch
    environment: Any = None
    called: list[list[str]] = field(default_factory=list)
    """The tools' names, for each turn."""
    generation: Generation | None = None


class Player:
    def __init__(
        self, config: Config, toolbox: Toolbox, replies: Replies, tokenize: Callable[[Conversation], Sequence[int]]
    ) -> None:
        """`tokenize` makes a prompt's ids, and is needed only if an environment adds to the prompt."""
        self.toolbox = toolbox
        self._rollout = config.rollout
        self._replies = replies
        self._tokenize = tokenize
        self._results = ResultEncoder(replies.tokenizer)
        self._refuse_unfit_template()

    def play(
        self,
        sampler: Sampler,
        starts: Sequence[Start],
        listen: Callable[[int, Played], object] = lambda *_: None,
        heartbeat: Callable[[], object] = lambda: None,
        watch: Watch = lambda *_: None,
    ) -> list[Played]:
        """`listen` hears of each episode's index as it ends. Raises ScoringError if an environment cannot start."""
        played: dict[int, Played] = {}
        waiting = deque(enumerate(starts))
        # What is to be done next for some episode. Threads add to it, and all of it runs here.
        due: queue.SimpleQueue[Callable[[], _Playing | None]] = queue.SimpleQueue()
        with sampler.ready():
            while len(played) < len(starts):
                while waiting and len(starts) - len(waiting) - len(played) < _MOST_AT_ONCE:
                    index, start = waiting.popleft()
                    self._begin(sampler, _Playing(index, start, Episode(list(start.request.prompt)), watch), due)
                if due.empty() and sampler.is_busy:
                    sampler.step()
                else:
                    ended = None
                    with suppress(queue.Empty):
                        ended = due.get(timeout=1)()
                    if ended:
                        sampler.let_go(ended.generation)
                        played[ended.index] = Played(ended.episode, ended.environment)
                        listen(ended.index, played[ended.index])
                heartbeat()
            sampler.step()  # the last rows let go of their memory
        return [played[index] for index in range(len(starts))]

    # An episode's stages. Those that `due` holds return the episode if it has ended.

    def _begin(self, sampler: Sampler, playing: _Playing, due: queue.SimpleQueue[Any]) -> None:
        if not self.toolbox.environment:
            due.put(partial(self._write, sampler, playing, due))
            return
        start = playing.start
        running = self.toolbox.begin({**start.row, "prompt": start.prompt.messages})
        _in_background(running.wait, lambda _: due.put(partial(self._enter, sampler, playing, due, running)))

    def _enter(
        self, sampler: Sampler, playing: _Playing, due: queue.SimpleQueue[Any], made: Running
    ) -> _Playing | None:
        start = playing.start
        if made.error:
            evidence = f"{start.origin}\n{trace(made.error)}"
            raise ScoringError("The environment could not start.", "Mend its class, or the row's columns.", evidence)
        playing.environment, observation = made.value
        if observation:
            if start.request.media:
                raise UsageError("An environment cannot add to a prompt with images.", "Let its reset return None.")
            *before, last = start.prompt.messages
            prompt = start.prompt._replace(messages=[*before, last | {"content": last["content"] + observation}])
            playing.start = start._replace(prompt=prompt)
            playing.episode.prompt_ids = list(self._tokenize(prompt))
            if self._room(sampler, playing) < 1:
                what = "The environment's text makes the prompt longer than the model can read."
                raise ScoringError(what, "Let its reset return less.", start.origin)
        return self._write(sampler, playing, due)

    def _write(self, sampler: Sampler, playing: _Playing, due: queue.SimpleQueue[Any]) -> _Playing | None:
        episode, first = playing.episode, playing.start.request
        limit = min(self._room(sampler, playing), first.max_tokens - sum(episode.mask))
        seed = (*first.seed, episode.turns) if episode.turns else first.seed
        request = replace(first, prompt=episode.prompt_ids + episode.ids, max_tokens=limit, seed=seed)

        def hear(completion: Completion, has_ended: bool) -> None:
            playing.watch(episode, completion)
            if has_ended:
                sampler.keep(playing.generation)
                due.put(partial(self._read, sampler, playing, due, completion))

        playing.generation = sampler.submit(request, hear, after=playing.generation)
        return None

    def _read(
        self, sampler: Sampler, playing: _Playing, due: queue.SimpleQueue[Any], completion: Completion
    ) -> _Playing | None:
        episode = playing.episode
        reply = self._replies.read(episode.prompt_ids + episode.ids, completion, playing.start.prompt.tools)
        episode.ids += completion.ids
        episode.mask += [1] * len(completion.ids)
        episode.messages.append(reply.as_message())
        episode.turns += 1
        assert self._replies.parser
        is_malformed = self._replies.parser.has_unread_call(reply)

        if not completion.has_stopped:
            episode.limit = "max_tokens"
        elif not (reply.tool_calls or is_malformed):
            episode.answer = reply
        elif episode.turns == self._rollout.max_turns:
            episode.limit = "max_turns"
        elif sum(episode.mask) == playing.start.request.max_tokens:
            episode.limit = "max_tokens"
        elif is_malformed:
            return self._go_on(sampler, playing, due, [Result.error("unknown", _MALFORMED)])
        else:
            run = partial(self.toolbox.run, reply.tool_calls, playing.environment)
            _in_background(run, lambda results: due.put(partial(self._go_on, sampler, playing, due, results)))
            return None
        return playing

    def _go_on(
        self, sampler: Sampler, playing: _Playing, due: queue.SimpleQueue[Any], results: list[Result]
    ) -> _Playing | None:
        episode = playing.episode
        episode.calls += len(results)
        episode.valid_calls += sum(result.was_run for result in results)
        episode.failed_calls += sum(result.has_failed for result in results)
        playing.called.append([result.name for result in results])

        texts = [result.text for result in results]
        room = self._room(sampler, playing) - max(int(_SHARE_KEPT_FREE * self._most_tokens(sampler, playing)), 1)
        between = self._results.between(playing.start.prompt, playing.called, texts, room)
        if between is None:
            episode.limit = "max_tokens"
            return playing
        episode.ids += between.ids
        episode.mask += [0] * len(between.ids)
        for result, text in zip(results, between.texts, strict=True):
            episode.messages.append({"role": "tool", "name": result.name, "content": text})
            episode.results_cut += text.endswith(CUT) and text != result.text
        return self._write(sampler, playing, due)

    def _most_tokens(self, sampler: Sampler, playing: _Playing) -> int:
        """After the prompt, with the results."""
        most = max(self._rollout.max_tokens, playing.start.request.max_tokens)
        context = sampler.network.facts.context
        return min(most, context - len(playing.episode.prompt_ids)) if context else most

    def _room(self, sampler: Sampler, playing: _Playing) -> int:
        return self._most_tokens(sampler, playing) - len(playing.episode.ids)

    def _refuse_unfit_template(self) -> None:
        problem = "its calls cannot be read back"
        prompt = Conversation([{"role": "user", "content": "Hello"}], self.toolbox.schemas)
        if self._replies.parser and self._replies.parser.call_pattern:
            try:
                self._results.between(prompt, [["f"]], ["x"], room=10_000)
                return
            except Malformed as error:
                problem = error.what
        raise ConfigError("This chat template cannot play episodes.", "Set model.chat_template=chatml.", problem)


def _in_background(work: Callable[[], Any], then: Callable[[Any], None]) -> None:
    threading.Thread(target=lambda: then(work()), daemon=True).start()
