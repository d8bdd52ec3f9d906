"""The ways in which learning from rewards learns nothing, unlearns or cheats: before step 1, and after each step."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from finetune.common.findings import Finding
from finetune.config.schema import Config
from finetune.config.values import REWARDS
from finetune.data.examples import Examples
from finetune.scoring.checks import CHECKS

# The ways in which learning from rewards learns nothing, or learns to cheat.

_ROWS_CHECKED = 200
NEARLY_ALL = 0.9
_RECENT_TOKENS = 24


def check_references(config: Config, examples: Examples) -> Iterator[Finding]:
    """The built-in rewards that compare with an answer need one."""
    for name in (name for name in config.reward.functions if name in CHECKS):
        questions = [each.question for each in itertools.islice(examples, _ROWS_CHECKED) if each.question]
        if lacking := [question for question in questions if CHECKS[name]("", question.answer) is None]:
            what = f"The reward {name} has no {'number' if name == 'number' else 'answer'} to compare with."
            evidence = f"in {len(lacking)} of the first {len(questions)} rows, such as row {lacking[0].row}"
            fix = "Name the column of right answers: data.response=COLUMN."
            if name == "number" and lacking[0].answer:
                fix += " For expressions, use reward.functions=math."
            yield Finding("rewards", what, evidence, fix, fatal=len(lacking) == len(questions))


def check_groups(
    config: Config, rewards: Sequence[Sequence[float | None]], cut_off: float, is_chat: bool
) -> Iterator[Finding]:
    """From the rehearsal's groups, and the share of their samples that reached the limit."""
    limit, needing = config.rollout.max_tokens, [name for name in config.reward.functions if name in REWARDS]
    if cut_off >= NEARLY_ALL and (needing or is_chat):
        what = "Nearly every sample is cut off" + (
            f", and the reward {needing[0]} needs an ending." if needing else "."
        )
        fix = f"Raise rollout.max_tokens from {limit}, or ask for shorter answers in data.system."
        yield Finding("rewards", what, f"{cut_off:.0%} of them reach {limit} tokens", fix, fatal=bool(needing))
    if not any(map(differs, rewards)):
        seen = sorted({reward for group in rewards for reward in group if reward is not None})
        listed = ", ".join(f"{each:g}" for each in seen[:5]) or "all None"
        evidence = f"in {len(rewards)} groups of {config.rollout.samples}, the rewards are {listed}"
        fix = (
            "Check the reward against the samples above. If it is right, the task is too hard or too easy: raise "
            "rollout.samples or rollout.temperature, add a reward for partial success, or begin with objective=sft."
        )
        yield Finding("rewards", "No group has differing rewards, so nothing would be learned.", evidence, fix)


def differs(rewards: Sequence[float | None]) -> bool:
    return len(set(rewards) - {None}) > 1


def repetition(samples: Sequence[Sequence[int]]) -> float:
    """The share of tokens that repeat one of those just before them. Prose has about a fifth, however long it is."""
    repeats = [
        token in ids[max(place - _RECENT_TOKENS, 0) : place] for ids in samples for place, token in enumerate(ids)
    ]
    return statistics.fmean(repeats or [0])


# Watch a run that learns from rewards, step by step, for the ways in which it stops learning or unlearns.

_WINDOW = 5
# A fall counts if it is this many standard errors. The best of many windows is high by chance, hence so many.
_STANDARD_ERRORS = 5
# A stretch without a gradient counts once this many groups with one were to be expected in it.
_GROUPS_EXPECTED, _FEWEST_STEPS, _MOST_GROUPS = 12, 8, 512
# Of the way from the first rewards to the best that samples get.
_SOLVED = 0.8
_SELDOM_CUT_OFF = 0.7
_REPETITIVE, _MORE_REPETITIVE = 0.35, 0.2


class StepRewards(NamedTuple):
    groups: int
    differing: int
    """The groups that give a gradient."""
    means: list[float]
    """Of each group that has rewards."""
    best: float | None
    """The mean of the differing groups' highest rewards."""
    spread: float
    """The standard deviation of all samples' rewards."""
    cut_off: float
    repetition: float

    @classmethod
    def of(cls, groups: Sequence[Sequence[float | None]], cut_off: float, repetition: float) -> StepRewards:
        known = [[reward for reward in group if reward is not None] for group in groups]
        highest = [max(group) for group in known if differs(group)]
        means = [round(statistics.fmean(group), 6) for group in known if group]
        spread = statistics.pstdev([reward for group in known for reward in group] or [0])
        best = statistics.fmean(highest) if highest else None
        return cls(len(groups), len(highest), means, best, spread, cut_off, repetition)


class LosingSample(NamedTuple):
    """A sample that got a lower reward than another of its group."""

    step: int
    place: int
    ids: list[int]
    has_stopped: bool
    better: float
    """That other's reward."""


class RewardWatch(BaseModel):
    """Saved in each checkpoint, so that a resumed run is judged as an uninterrupted one is."""

    first: list[StepRewards] = []
    latest: list[StepRewards] = []
    best: list[StepRewards] = []
    """The window of steps with the highest mean reward."""
    count: int = 0
    total: float = 0
    squares: float = 0
    """These three are of every group's mean reward."""
    steps: int = 0
    groups: int = 0
    differing: int = 0
    """These three are counted up to the last step that had a gradient."""
    idle_steps: int = 0
    idle_groups: int = 0
    """These two are counted since."""
    top: float | None = None
    """What the best samples of a group have lately got."""
    witness: LosingSample | None = None
    warned: list[str] = []

    def add(self, step: StepRewards) -> None:
        self.first = [*self.first, step][:3]
        self.latest = [*self.latest, step][-_WINDOW:]
        if len(self.best) < _WINDOW or _mean(self.latest) > _mean(self.best):
            self.best = self.latest
        self.count += len(step.means)
        self.total += sum(step.means)
        self.squares += sum(mean**2 for mean in step.means)
        self.idle_steps += 1
        self.idle_groups += step.groups
        if step.best is not None:
            self.top = step.best if self.top is None else 0.7 * self.top + 0.3 * step.best
            self.steps += self.idle_steps
            self.groups += self.idle_groups
            self.differing += step.differing
            self.idle_steps = self.idle_groups = 0

    def is_sound(self) -> bool:
        """Whether the weights that drew the last step's samples are worth going back to."""
        last = self.latest[-1]
        if not last.means or self._has_stopped_ending([last]) or self._has_turned_repetitive([last]):
            return False
        if not (last.differing or ("no_gradient" in self.warned and self._is_solved())):
            return False
        start = _mean(self.first[:1])
        peak = max(_mean([step]) for step in self.best)
        if peak - start > 2 * self._error([last], self.first[:1]):  # then it must have kept half of that gain
            return _mean([last]) >= (start + peak) / 2
        return _mean([last]) >= start - self._error([last], self.first[:1])

    def findings(
        self,
        config: Config,
        step: int,
        is_last: bool,
        is_chat: bool,
        score_again: Callable[[LosingSample], float | None],
    ) -> Iterator[Finding]:
        start, now, best = _mean(self.first), _mean(self.latest), _mean(self.best)
        fall, spread = best - now, statistics.fmean(each.spread for each in self.best)
        is_beyond_chance = fall > _STANDARD_ERRORS * self._error(self.latest, self.best)
        if is_beyond_chance and fall > spread / 2 and now < (start + best) / 2:
            evidence = f"by step {step}, its mean over {_WINDOW} steps fell from {best:.3g} to {now:.3g}"
            yield Finding("collapse", "The reward has collapsed.", evidence, _gentler(config))
        if is_chat and len(self.latest) == _WINDOW and self._has_stopped_ending(self.latest):
            evidence = (
                f"by step {step}, {_cut_off(self.latest):.0%} reach the limit, up from {self.first[0].cut_off:.0%}"
            )
            fix = f"Reward an answer that ends, or raise rollout.max_tokens from {config.rollout.max_tokens}."
            yield Finding("cut_off", "Nearly every sample is now cut off.", evidence, f"{fix} {_gentler(config)}")
        if self._has_turned_repetitive(self.latest[-3:]):
            yield from self._repetition(config, step, has_gained=now > start)
        if self._has_idled_too_long(is_last):
            yield from self._idleness(config, step, score_again)

    def _repetition(self, config: Config, step: int, has_gained: bool) -> Iterator[Finding]:
        """The user's own function may ask for it. A reward model is being cheated."""
        is_fatal = not has_gained or any(name.startswith("model:") for name in config.reward.functions)
        if is_fatal or "repetition" not in self.warned:
            self.warned = [*{*self.warned, "repetition"}]
            now, before = _repetition(self.latest[-3:]), _repetition(self.first)
            what = "The samples are collapsing into repetition, which may be cheating the reward."
            evidence = f"by step {step}, {now:.0%} of their tokens repeat a recent one, up from {before:.0%}"
            yield Finding("repetition", what, evidence, _gentler(config), is_fatal)

    def _idleness(
        self, config: Config, step: int, score_again: Callable[[LosingSample], float | None]
    ) -> Iterator[Finding]:
        now = _mean(self.latest[-self.idle_steps :])
        since = f"no group has had differing rewards since step {step - self.idle_steps}"
        # A function that has broken and gives its best reward to everything looks like success.
        again = score_again(self.witness) if self.witness else None
        if self.witness and (again is None or again >= self.witness.better):
            evidence = f"{since}, and a sample that lost at step {self.witness.step} would not lose now"
            fix = "Check what the reward function depends on, such as a server, a file or the step."
            yield Finding("no_gradient", "The reward no longer tells samples apart.", evidence, fix)
        elif not self._is_solved():
            evidence = f"{since}; the reward began at {_mean(self.first[:1]):.3g}, and is now {now:.3g}"
            fix = f"{_gentler(config)} If the task is too hard, raise rollout.samples or begin with objective=sft."
            yield Finding("no_gradient", "Nothing is being learned any more.", evidence, fix)
        elif "no_gradient" not in self.warned:
            self.warned = [*self.warned, "no_gradient"]
            what = "The task is solved, so the remaining steps have little to teach."
            yield Finding("no_gradient", what, f"{since}, at a reward of {now:.3g}", "None is needed.", fatal=False)

    def _has_idled_too_long(self, is_last: bool) -> bool:
        if not self.groups:  # the rehearsal has seen a gradient, but that may have been a rare one
            return self.idle_steps >= _FEWEST_STEPS and self.idle_groups >= _MOST_GROUPS
        expected = self.idle_groups * self.differing / self.groups
        is_long = self.idle_steps >= _FEWEST_STEPS or (is_last and self.idle_steps > self.steps)
        return is_long and (expected >= _GROUPS_EXPECTED or self.idle_groups >= _MOST_GROUPS)

    def _is_solved(self) -> bool:
        start, now = _mean(self.first[:1]), _mean(self.latest[-max(self.idle_steps, 1) :])
        return self.top is not None and now >= min(start + _SOLVED * (self.top - start), self.top) - 1e-6

    def _has_stopped_ending(self, steps: list[StepRewards]) -> bool:
        return self.first[0].cut_off <= _SELDOM_CUT_OFF and _cut_off(steps) >= NEARLY_ALL

    def _has_turned_repetitive(self, steps: list[StepRewards]) -> bool:
        return _repetition(steps) > max(_REPETITIVE, _repetition(self.first) + _MORE_REPETITIVE)

    def _error(self, steps: list[StepRewards], others: list[StepRewards]) -> float:
        """The standard error of the difference between their mean rewards."""
        variance = max(self.squares / max(self.count, 1) - (self.total / max(self.count, 1)) ** 2, 0)
        # Where rewards are rare, the best window is one with a lucky group, and varies far more than the run.
        variance = max(variance, statistics.pvariance([mean for step in others for mean in step.means] or [0]))
        sizes = (max(sum(len(step.means) for step in each), 1) for each in (steps, others))
        return math.sqrt(variance * sum(1 / size for size in sizes))


def _mean(steps: list[StepRewards]) -> float:
    return statistics.fmean([mean for step in steps for mean in step.means] or [math.nan])


def _cut_off(steps: list[StepRewards]) -> float:
    return statistics.fmean(step.cut_off for step in steps)


def _repetition(steps: list[StepRewards]) -> float:
    return statistics.fmean(step.repetition for step in steps)


def _gentler(config: Config) -> str:
    kl = 2 * config.rollout.kl or 0.05
    return f"Lower train.lr from {config.train.lr}, or set rollout.kl={kl:g}, which keeps the model near its start."
