"""Rows that the model samples itself, for learning from rewards: sample, score, update.

Each rank samples and scores its share of the prompts. Then all ranks know all groups, and shard them afresh for the
update, since some need no pass and the others differ in length.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from finetune.common.display import count
from finetune.common.errors import ScoringError
from finetune.common.findings import Finding
from finetune.config.schema import Config
from finetune.data.examples import Example
from finetune.data.packs import Pack, idle_pack
from finetune.data.teaching import AnswerEncoder
from finetune.data.tokens.vision import image_paths
from finetune.guards.proof import prove_sampler
from finetune.guards.rewards import LosingSample, StepRewards, check_groups, differs
from finetune.inference.episodes import Episode, Player
from finetune.inference.replies import Replies
from finetune.inference.reward_sampler import RewardSampler, Sample, held_out_samples, measure
from finetune.messages import events
from finetune.model.classifier import Classifier
from finetune.model.masters import Snapshot
from finetune.model.sampling.sampler import Sampler
from finetune.model.save import stop_ids_of
from finetune.objectives.grpo import Group, Grpo, advantages_of
from finetune.run import sample_log
from finetune.scoring.rewards import Rewards
from finetune.scoring.tools import Toolbox
from finetune.scoring.verdict import ByRow
from finetune.train.context import Context
from finetune.train.engines.base import Engine, StepResult
from finetune.train.rows import Evaluated, RowSource

# The rehearsal gives up on finding a group with differing rewards after this many prompts.
_PROMPTS_TRIED = 48
# And on finding a call that works after this many episodes.
_EPISODES_TRIED = 128
_MOST_RESULTS_CUT = 0.25
_CHARACTERS_SHOWN = 300
_HELD_OUT_METRICS = ("reward", "reward_std", "length", "tool_calls", "tool_failures", "turns")


class SampledRows(RowSource):
    always_has_gradient = False
    objective: Grpo

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        load_classifier = partial(Classifier, compute=context.plan.precision.compute, device=context.group.device)
        config = context.config
        self._replies = Replies(context.tokenizer, context.job.chat_prompting)
        self._player = None
        if config.rollout.tools:
            control_tokens = (*config.data.control_tokens, *config.model.new_tokens)
            encoder = AnswerEncoder(context.tokenizer, control_tokens, config.data.usual_system)
            self._player = Player(config, Toolbox(config), self._replies, encoder.ids)
        environment = self._player.toolbox.environment if self._player else None
        self._rewards = Rewards(config, context.job.reward_models, load_classifier, environment)

    def attach(self, engine: Engine) -> None:
        super().attach(engine)
        context = self.context
        config = context.config
        vocabulary = context.job.vocabulary
        self.sampler = Sampler(engine.network, stop_ids_of(engine.network.base, vocabulary))
        self._reward_sampler = RewardSampler(
            config,
            self.sampler,
            self._replies,
            self._rewards,
            steps=context.plan.steps or 0,
            steps_per_epoch=context.plan.steps_per_epoch or 1,
            heartbeat=context.heartbeat,
            player=self._player,
        )
        self._ref_weights = None
        if config.rollout.kl:
            self._ref_weights = Snapshot(engine.network.trainable().values())

    def rehearse(self) -> None:
        """Prove the sampler, and sample the first steps' prompts until some group gives a gradient."""
        context = self.context
        compute = context.plan.precision.compute
        context.enforce(prove_sampler(self.sampler, context.examples[0], compute, context.group.any))
        if context.group.any(context.job.resume is not None):  # its samples have been seen, and it has moved on
            return

        prompts: list[Example] = []
        groups: list[list[Sample]] = []
        for step in itertools.count(1):
            prompts += self.order.step(step)
            groups += self.sample(self.order.step(step), step, context.config.rollout.samples)
            episodes = [sample.episode for group in groups for sample in group if sample.episode]
            lacks_calls = bool(episodes) and all(each.calls == each.failed_calls for each in episodes)
            has_gradient = any(map(differs, _rewards_of(groups))) and not lacks_calls
            if has_gradient or len(prompts) >= _PROMPTS_TRIED or (lacks_calls and len(episodes) >= _EPISODES_TRIED):
                break
        if context.job.mode != "bench":
            self._show_best_and_worst(prompts, groups)
        context.enforce(_check_episodes(context.config, episodes))
        cut_off = measure(groups)["cut_off"]
        context.enforce(check_groups(context.config, _rewards_of(groups), cut_off, context.job.is_chat))

    def train(self, step: int, examples: Sequence[Example], lr: float) -> tuple[StepResult, int]:
        """The result's metrics describe the samples too."""
        groups = self.sample(examples, step, self.context.config.rollout.samples)
        if self.context.group.is_main and self.context.job.mode == "train":
            self._log_samples(step, examples, groups)
        result = self.update(examples, groups, lr)

        measured = measure(groups)
        self._watch(step, groups, measured)
        tokens = 0
        for prompt, group in zip(examples, groups, strict=True):
            tokens += sum(len(sample.as_sequence(prompt).ids) for sample in group)
        return result._replace(metrics={**measured, **result.metrics}), tokens

    def check(self, step: int, result: StepResult) -> list[Finding]:
        context = self.context

        def score_again(witness: LosingSample) -> float | None:
            """Score an earlier losing sample again, to tell a broken reward from a solved task."""
            reward = None
            with suppress(ScoringError):
                prompt = self.order.step(witness.step)[witness.place]
                reward = self._reward_sampler.score_again(prompt, witness.ids, witness.has_stopped, step)
            return context.group.all_gather_object(reward)[0]  # a reward may be random, and the ranks must agree

        watch = self.engine.progress.watchdog.rewards
        is_last = step == context.plan.steps
        findings = watch.findings(context.config, step, is_last, context.job.is_chat, score_again)
        return [*super().check(step, result), *findings]

    def evaluate(self) -> Evaluated:
        """The held-out prompts always get the same random numbers. The loss is the negative reward."""
        prompts = list(self.context.held_out)
        count = held_out_samples(self.context.config, len(prompts))
        groups = self.sample(prompts, 0, count)
        measured = measure(groups)
        shown = {name: value for name, value in measured.items() if name in _HELD_OUT_METRICS}
        rewards = _by_row(groups)
        losses = [(-total, samples) for total, samples in rewards]
        return Evaluated({"loss": -measured["reward"], **shown}, {"loss": losses, "reward": rewards})

    def losses_of(self, examples: Sequence[Example]) -> ByRow:
        return [(-total, samples) for total, samples in _by_row(self.sample(examples, 0, 1))]

    def sample(self, prompts: Sequence[Example], step: int, count: int) -> list[list[Sample]]:
        """A group of `count` scored samples for each prompt, on every rank."""
        rank = self.context.group.rank
        world_size = self.context.group.size
        local: list[list[Sample]] | ScoringError
        try:
            local = self._reward_sampler.sample(prompts[rank::world_size], step, count)
        except ScoringError as error:  # every rank must stop, and save, together
            local = error
        by_rank = []
        for groups in self.context.group.all_gather_object(local):
            if isinstance(groups, ScoringError):
                raise groups
            by_rank.append(groups)
        return [by_rank[index % world_size][index // world_size] for index in range(len(prompts))]

    def update(self, prompts: Sequence[Example], samples: Sequence[Sequence[Sample]], lr: float) -> StepResult:
        groups = []
        for prompt, group in zip(prompts, samples, strict=True):
            sequences = [sample.as_sequence(prompt) for sample in group]
            advantages = advantages_of([sample.reward for sample in group])
            groups.append(Group(sequences, advantages))

        # A group whose rewards are all equal has no advantage, so its pass is skipped.
        useful = [group for group in groups if self.objective.has_gradient(group)]
        packs = self._add_ref_logprobs(self.engine.local_packs(useful))
        if not packs and self.engine.lockstep:
            packs = [idle_pack()]  # DeepSpeed needs a backward pass before it can step
        denominator = self.objective.denominator(groups)
        return self.engine.step(packs, self.objective.loss, denominator, lr, self.objective.metrics)

    @torch.no_grad()
    def _add_ref_logprobs(self, packs: list[Pack]) -> list[Pack]:
        """This is done outside the engine's step, which fp16 may repeat."""
        if self._ref_weights is None:
            return packs
        network = self.engine.network.eval()
        scored = []
        with self._ref_weights.in_place():
            for pack in packs:
                rows = []
                if pack.rows:
                    log_probs, _ = network.log_probs(pack)
                    rows = [row._replace(ref_logprobs=torch.cat(tokens)) for row, tokens in log_probs.by_row()]
                scored.append(replace(pack, rows=rows))
                self.context.heartbeat()
        network.train()
        return scored

    def _watch(self, step: int, groups: list[list[Sample]], measured: dict[str, float]) -> None:
        watch = self.engine.progress.watchdog.rewards
        rewards = _rewards_of(groups)
        watch.add(StepRewards.of(rewards, measured["cut_off"], measured["repetition"]))
        for index, group in enumerate(groups):
            if differs(rewards[index]) and not self._player:  # an episode cannot be scored without its tools' state
                scored = [sample for sample in group if sample.reward is not None]
                worst = min(scored, key=_reward_or_zero)
                best = max(scored, key=_reward_or_zero)
                watch.witness = LosingSample(step, index, worst.ids, worst.has_stopped, better=_reward_or_zero(best))

    def _show_best_and_worst(self, prompts: list[Example], groups: list[list[Sample]]) -> None:
        answered = [(prompt, sample) for prompt, group in zip(prompts, groups, strict=True) for sample in group]
        for label, pick in (("best", max), ("worst", min)):
            prompt, sample = pick(answered, key=lambda pair: _reward_or_zero(pair[1]))
            assert prompt.question
            reward = "none" if sample.reward is None else f"{sample.reward:.3g}"
            exchange = f"{_shortened(prompt.question.text)!r} → {_shortened(sample.text)!r}"
            self.context.tell(events.Noted(f"The {label} sample has a reward of {reward}: {exchange}"))

    def _log_samples(self, step: int, prompts: Sequence[Example], groups: list[list[Sample]]) -> None:
        lines = []
        for prompt, group in zip(prompts, groups, strict=True):
            assert prompt.question
            for sample in group:
                episode = sample.episode
                line = {
                    "step": step,
                    "row": prompt.question.row,
                    "prompt_ids": episode.prompt_ids if episode else prompt.ids[:-1].tolist(),
                    "completion_ids": sample.ids,
                    "completion_mask": episode.mask if episode else [1] * len(sample.ids),
                    "prompt": prompt.question.text,
                    "completion": sample.text,
                    "reward": sample.reward,
                    "rewards": sample.parts,
                    "cut_off": not sample.has_stopped,
                }
                if episode:
                    line |= {"messages": episode.messages, "limit": episode.limit, "results_cut": episode.results_cut}
                lines.append(line | ({"images": image_paths(prompt.media)} if prompt.media else {}))
        sample_log.append(self.context.folder.path, lines)


def _check_episodes(config: Config, episodes: list[Episode]) -> Iterator[Finding]:
    if not episodes:
        return
    calls = sum(episode.calls for episode in episodes)
    results = [turn for episode in episodes for turn in episode.messages if turn["role"] == "tool"]
    evidence = f"{count(len(episodes), 'episode')} made {count(calls, 'call')}"
    if results:
        evidence += f", and the first result is {_shortened(results[0]['content'])!r}"
    if not any(episode.valid_calls for episode in episodes):
        fix = (
            "Warm the model up first: train it with objective=sft on a few dozen conversations that call these tools, "
            "and give that run as model.name. docs/tools.md shows how."
        )
        if any(episode.limit == "max_tokens" for episode in episodes):
            fix += f" If it needs longer to come to a call, raise rollout.max_tokens from {config.rollout.max_tokens}."
        yield Finding(
            "tools", "No sample made a valid call, so the model cannot learn to use the tools.", evidence, fix
        )
    elif calls == sum(episode.failed_calls for episode in episodes):
        fix = "Mend the tool, or raise rollout.tool_seconds. If the arguments are at fault, warm up with objective=sft."
        yield Finding("tools", "Every call failed.", evidence, fix)
    elif (cut := sum(episode.results_cut for episode in episodes)) > _MOST_RESULTS_CUT * calls:
        fix = f"Raise rollout.max_tokens from {config.rollout.max_tokens}, or let the tools return less."
        yield Finding("tools", "Many results are cut.", f"{cut:,} of {calls:,} do not fit", fix, fatal=False)


def _rewards_of(groups: list[list[Sample]]) -> list[list[float | None]]:
    return [[sample.reward for sample in group] for group in groups]


def _by_row(groups: list[list[Sample]]) -> ByRow:
    known = [[reward for reward in group if reward is not None] for group in _rewards_of(groups)]
    return [(sum(rewards), len(rewards)) for rewards in known]


def _reward_or_zero(sample: Sample) -> float:
    return sample.reward or 0


def _shortened(text: str) -> str:
    if len(text) <= _CHARACTERS_SHOWN:
        return text
    half = _CHARACTERS_SHOWN // 2
    return f"{text[:half]} […] {text[-half:]}"
