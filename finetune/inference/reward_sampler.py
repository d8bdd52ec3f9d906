"""Prompts to scored samples: for a step of GRPO, for its held-out reward, and for `finetune eval`."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from finetune.config.schema import Config
from finetune.data.examples import Example, Samples
from finetune.data.rows.prompts import Question
from finetune.guards.rewards import differs, repetition
from finetune.inference.episodes import Episode, Player, Start
from finetune.inference.replies import Replies, decoded
from finetune.model.sampling.generation import Completion, Request
from finetune.model.sampling.sampler import Sampler
from finetune.scoring.functions import Answer, Position
from finetune.scoring.rewards import Rewards, Scored

# Enough for a mean reward to be steady. Few held-out prompts get several samples each, and many get one.
_HELD_OUT_SAMPLES = 256


class Sample(NamedTuple):
    ids: list[int]
    text: str
    has_stopped: bool
    reward: float | None
    parts: dict[str, float | None]
    episode: Episode | None = None
    """If there are tools. `ids` then has their results too."""

    @property
    def sampled_ids(self) -> list[int]:
        return self.episode.sampled_ids if self.episode else self.ids

    def as_sequence(self, prompt: Example) -> Example:
        """Only the tokens that the model drew are supervised."""
        if not self.episode:
            return Samples.of(prompt, [self.ids]).sequences[0]
        given = self.episode.prompt_ids
        is_sampled = np.array([0] * len(given) + self.episode.mask, np.bool_)
        return Example(np.array(given + self.ids), is_sampled, prompt.origin, media=prompt.media)


@dataclass
class RewardSampler:
    config: Config
    sampler: Sampler
    replies: Replies
    rewards: Rewards
    steps: int = 0
    heartbeat: Callable[[], None] = lambda: None
    steps_per_epoch: int = 1
    player: Player | None = None
    """If there are tools."""

    def sample(self, prompts: Sequence[Example], step: int, count: int) -> list[list[Sample]]:
        """`count` samples for each prompt. Step 0 is for held-out ones. Raises ScoringError."""
        asked = [(each, each.question) for each in prompts if each.question for _ in range(count)]
        requests = sample_requests(self.config, prompts, step, count)
        if self.player:
            return self._play(self.player, [(each.origin, question) for each, question in asked], requests, step, count)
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

    def _play(
        self, player: Player, asked: list[tuple[str, Question]], requests: list[Request], step: int, count: int
    ) -> list[list[Sample]]:
        """No function sees an episode that reached a limit. It gets 0, or its group's lowest reward if that is less."""
        starts = [
            Start.of(request, question, origin) for (origin, question), request in zip(asked, requests, strict=True)
        ]
        played = player.play(self.sampler, starts, heartbeat=self.heartbeat)
        finished = {
            place: each.as_answer(question, origin)
            for place, ((origin, question), each) in enumerate(zip(asked, played, strict=True))
            if not each.episode.limit
        }
        scores = dict(zip(finished, self.rewards.score(list(finished.values()), self._position(step)), strict=True))

        groups = []
        for start in range(0, len(played), count):
            places = range(start, start + count)
            lowest = min([0.0, *(scores[place].reward or 0 for place in places if place in scores)])
            unfinished = Scored(lowest, dict.fromkeys(self.rewards.names))
            group = []
            for place in places:
                episode = played[place].episode
                text = decoded(
                    self.replies.tokenizer, episode.prompt_ids, episode.ids if episode.limit else episode.ids[:-1]
                )
                group.append(Sample(episode.ids, text, not episode.limit, *scores.get(place, unfinished), episode))
            groups.append(group)
        return groups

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
        "length": statistics.fmean(len(sample.sampled_ids) for sample in samples),
        "cut_off": statistics.fmean(not sample.has_stopped for sample in samples),
        "equal_groups": statistics.fmean(not differs([sample.reward for sample in group]) for group in groups),
        "repetition": repetition([sample.sampled_ids for sample in samples]),
        "samples": len(samples),
        **_measure_episodes([sample.episode for sample in samples if sample.episode]),
    }


def _measure_episodes(episodes: list[Episode]) -> dict[str, float]:
    if not episodes:
        return {}
    calls = sum(episode.calls for episode in episodes)
    return {
        "tool_calls": calls / len(episodes),
        "tool_failures": sum(episode.failed_calls for episode in episodes) / max(calls, 1),
        "results_cut": sum(episode.results_cut for episode in episodes) / max(calls, 1),
        "turns": statistics.fmean(episode.turns for episode in episodes),
    }
