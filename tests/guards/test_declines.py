"""A run that stops learning, or unlearns, ends with the cause and a good checkpoint. One that succeeds ends well."""

import random
import re
from pathlib import Path

import pytest

import finetune
from finetune.config.compose import compose
from finetune.guards.rewards import RewardWatch, StepRewards
from tests.run.running import train
from tests.support import grpo, write_csv

REWARD = """
def reward(completion_ids, trainer_state, **_):
    if trainer_state.global_step >= 3:
        return [{broken}] * len(completion_ids)
    return [ids[0] % 2 for ids in completion_ids]
"""


def good_checkpoint(error):
    return Path(re.search(r"model\.name=(\S+)", error.fix)[1])


@pytest.mark.fires("no_gradient")
@pytest.mark.parametrize("broken", [None, 1])
def test_a_reward_that_stops_giving_a_signal_stops_the_run(inline, broken):
    Path("reward.py").write_text(REWARD.format(broken=broken))
    with pytest.raises(finetune.GuardError, match="no longer tells samples apart") as error:
        train(**grpo(reward__functions="reward.py:reward", train__max_steps=40, rollout__max_tokens=2))
    assert error.value.exit_code == 3 and finetune.Run("run").summary["steps"] < 15
    assert good_checkpoint(error.value).name in ("step-1", "step-2")
    assert finetune.generate(good_checkpoint(error.value), "Hi", max_new_tokens=1) is not None


def test_a_solved_task_ends_well(inline):
    Path("reward.py").write_text("def even(completion_ids): return [1 - ids[0] % 2 for ids in completion_ids]")
    keys = {"method": "full", "train__lr": 1e-2, "train__schedule": "constant", "train__max_steps": 40}
    run = train(**grpo(reward__functions="reward.py:even", rollout__max_tokens=1, rollout__samples=4, **keys))
    assert run.metrics[-1]["reward"] == 1 > run.metrics[0]["reward"]
    assert any("solved" in finding["what"] for finding in run.summary["findings"])


def test_preferences_that_collapse_stop_the_run(inline):
    """The cheapest way to prefer the shorter answer is to unlearn the word that both repeat."""
    rows = [{"prompt": f"{n}", "chosen": "sea " * 8, "rejected": "sea " * 16} for n in range(10)]
    keys = {"objective": "dpo", "method": "full", "data__path": write_csv("rows.csv", rows), "preference__beta": 0.01}
    with pytest.raises(finetune.GuardError, match="much less likely") as error:
        train(**keys, train__lr=1e-3, train__max_steps=60)
    assert good_checkpoint(error.value).is_dir()


def first_fatal(chance, steps, seed=0, cut_off=lambda _: 0, repetition=lambda _: 0.1, groups=8, reward="number"):
    """Of made-up groups of 8 samples, each right by its prompt's own chance."""
    config, rng, watch = (
        compose(None, {"objective": "grpo", "reward.functions": reward}),
        random.Random(seed),
        RewardWatch(),
    )
    for step in range(1, steps + 1):
        chances = [rng.betavariate(chance(step) + 1e-9, 1 - chance(step) + 1e-9) for _ in range(groups)]
        rewards = [[float(rng.random() < each) for _ in range(8)] for each in chances]
        watch.add(StepRewards.of(rewards, cut_off(step), repetition(step)))
        for finding in watch.findings(config, step, step == steps, True, lambda _: 0):
            if finding.fatal:
                return finding.guard
    return None


@pytest.mark.parametrize("groups", [2, 16])
def test_noise_a_hard_task_and_slow_progress_stop_nothing(groups):
    for seed, chance in enumerate([lambda _: 0.5, lambda _: 0.03, lambda step: min(0.2 + step / 300, 1)] * 2):
        assert first_fatal(chance, 400, seed, groups=groups) is None


@pytest.mark.fires("collapse", "cut_off", "repetition")
def test_each_decline_is_known_by_its_name():
    assert first_fatal(lambda step: 0.8 if step < 20 else 0.1, 40) == "collapse"
    assert first_fatal(lambda step: 0.375 if step < 3 else 0, 40) in ("collapse", "no_gradient")
    assert first_fatal(lambda _: 0.5, 40, cut_off=lambda step: min(step / 20, 1)) == "cut_off"
    assert first_fatal(lambda _: 0.5, 40, cut_off=lambda _: 1) is None
    rising = {"chance": lambda step: 0.1 + step / 50, "steps": 40, "repetition": lambda step: 0.1 if step < 30 else 0.8}
    assert (first_fatal(**rising), first_fatal(**rising, reward="model:judge")) == (None, "repetition")
