"""The ways in which learning from rewards learns nothing, or learns to cheat."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator, Sequence

from finetune.config.schema import Config
from finetune.config.scorers import REWARDS
from finetune.data.examples import Examples
from finetune.findings import Finding
from finetune.scoring.checks import CHECKS

_ROWS_CHECKED = 200
NEARLY_ALL = 0.9
_WINDOW = 24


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
    repeats = [token in ids[max(place - _WINDOW, 0) : place] for ids in samples for place, token in enumerate(ids)]
    return statistics.fmean(repeats or [0])
