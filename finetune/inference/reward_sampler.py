"""Prompts to scored samples: for a step of GRPO, for its held-out reward, and for `finetune eval`."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from finetune.config.schema import Config
from finetune.data.examples import Example
from finetune.data.rows.prompts import Question
from finetune.guards.rewards import differs, repetition
from finetune.inference.replies import Replies
from finetune.model.sampling.generation import Completion, Request
from finetune.model.sampling.sampler import Sampler
from finetune.scoring.functions import Answer, Position
from finetune.scoring.rewards import Rewards

# Enough for a mean reward to be steady. Few held-out prompts get several samples each, and many get one.
_HELD_OUT_SAMPLES = 256


class Sample(NamedTuple):
    ids: list[int]
    text: str
    has_stopped: bool
    reward: float | None
    parts: dict[str, float | None]


@dataclass
class RewardSampler:
    config: Config
    sampler: Sampler
    replies: Replies
    rewards: Rewards
    steps: int = 0
    heartbeat: Callable[[], None] = lambda: None
    steps_per_epoch: int = 1

    def sample(self, prompts: Sequence[Example], step: int, count: int) -> list[list[Sample]]:
        """`count` samples for each prompt. Step 0 is for held-out ones. Raises ScoringError."""
        asked = [(each, each.question) for each in prompts if each.question for _ in range(count)]
        requests = sample_requests(self.config, prompts, step, count)
        completions = self.sampler.sample(requests, lambda *_: self.heartbeat())
        answers = [
            self._answer(question, each.origin, request, done)
            for (each, question), request, done in zip(asked, requests, completions, strict=True)
        ]
        scored = self.rewards.score(answers, self._position(step))
        samples = [
            Sample(done.ids, answer.reply.text, done.has_stopped, *score)
            for done, answer, score in zip(completions, answers, scored, strict=True)
        ]
        return [samples[start : start + count] for start in range(0, len(samples), count)]

    def score_again(self, prompt: Example, ids: list[int], has_stopped: bool, step: int) -> float | None:
        """The reward that an earlier sample would get at this step."""
        assert prompt.question
        request, completion = Request(prompt.ids[:-1].tolist(), len(ids)), Completion(ids, has_stopped=has_stopped)
        answer = self._answer(prompt.question, prompt.origin, request, completion)
        return self.rewards.score([answer], self._position(step))[0].reward

    def _position(self, step: int) -> Position:
        return Position(max(step - 1, 0), self.steps, self.steps_per_epoch)

    def _answer(self, question: Question, origin: str, request: Request, done: Completion) -> Answer:
        is_whole = question.is_continued or self.config.reward.completions == "whole"
        replies = Replies(self.replies.tokenizer, None) if is_whole else self.replies
        return replies.answer(question, origin, request.prompt, done)


def sample_requests(config: Config, prompts: Sequence[Example], step: int, count: int) -> list[Request]:
    """`count` for each prompt. A sample's random numbers depend on its step, row and number, and on nothing else."""
    rollout = config.rollout
    requests = []
    for prompt in prompts:
        assert prompt.question
        ids = prompt.ids[:-1].tolist()
        for number in range(count):
            seed = (config.train.seed, step, prompt.question.row, number)
            requests.append(Request(ids, rollout.max_tokens, rollout.temperature, seed=seed, media=prompt.media))
    return requests


def held_out_samples(config: Config, prompts: int) -> int:
    """For each of so many prompts."""
    return min(math.ceil(_HELD_OUT_SAMPLES / prompts), config.rollout.samples)


def measure(groups: Sequence[Sequence[Sample]]) -> dict[str, float]:
    """For `metrics.jsonl`."""
    samples = [sample for group in groups for sample in group]

    def known(values: Any) -> list[float]:
        return [value for value in values if value is not None]

    rewards, names = known(sample.reward for sample in samples), samples[0].parts
    parts = {f"reward/{name}": known(sample.parts[name] for sample in samples) for name in names if len(names) > 1}
    return {
        "reward": statistics.fmean(rewards or [math.nan]),
        "reward_std": statistics.stdev(rewards) if len(rewards) > 1 else 0.0,
        **{name: statistics.fmean(values or [math.nan]) for name, values in parts.items()},
        "length": statistics.fmean(len(sample.ids) for sample in samples),
        "cut_off": statistics.fmean(not sample.has_stopped for sample in samples),
        "equal_groups": statistics.fmean(not differs([sample.reward for sample in group]) for group in groups),
        "repetition": repetition([sample.ids for sample in samples]),
        "samples": len(samples),
    }
