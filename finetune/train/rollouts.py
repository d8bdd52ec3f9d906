"""A step that learns from rewards: sample, score, update.

Each rank samples and scores its share of the prompts. Then all ranks know all groups, and deal them out afresh for the
update, since some need no pass and the others differ in length. Every method but the constructor is a collective.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from finetune.data.examples import Example, Order, Samples
from finetune.data.packs import Pack, idle_pack
from finetune.data.tokens.tokenizer import load_tokenizer
from finetune.errors import ScoringError
from finetune.findings import Finding
from finetune.guards.rewards import check_groups, differs
from finetune.guards.rollouts import StepRewards, Witness
from finetune.guards.sampling import prove_sampler
from finetune.infer.rollouts import Roller, Sample, measure
from finetune.infer.text import Replies
from finetune.model.classifier import Classifier
from finetune.model.sampling.sampler import Sampler
from finetune.model.save import stop_ids_of
from finetune.model.snapshot import Snapshot
from finetune.objectives.grpo import Group, Grpo, advantages_of
from finetune.run import events, rollouts
from finetune.scoring.rewards import Rewards
from finetune.train.context import Context
from finetune.train.engines.base import Engine, StepResult

# The rehearsal gives up on finding a group with differing rewards after this many prompts.
_PROMPTS_TRIED = 48
_CHARACTERS_SHOWN = 300


def load_rewards(context: Context) -> Rewards:
    load = partial(Classifier, compute=context.plan.precision.compute, device=context.group.device)
    return Rewards(context.config, context.job.reward_models, load)


class Rollouts:
    def __init__(self, context: Context, engine: Engine, rewards: Rewards) -> None:
        """The engine must be as it is before step 1."""
        assert isinstance(context.objective, Grpo)
        self.context, self.engine, self.objective = context, engine, context.objective
        config, job, network = context.config, context.job, engine.network
        self.sampler = Sampler(network, stop_ids_of(network.base, job.vocabulary))
        tokenizer = load_tokenizer(job.vocabulary.folder, config.model.trust_remote_code)
        replies, plan = Replies(tokenizer, job.chat_prompting), context.plan
        self._roller = Roller(
            config, self.sampler, replies, rewards, plan.steps or 0, context.heartbeat, plan.steps_per_epoch or 1
        )
        self._reference = Snapshot(network.trainable().values()) if config.rollout.kl else None

    def train(self, prompts: Sequence[Example], step: int, lr: float) -> tuple[StepResult, int]:
        """One update, and its tokens. The result's metrics describe the samples too."""
        samples = self.roll(prompts, step, self.context.config.rollout.samples)
        if self.context.group.leads and self.context.job.mode == "train":
            self._write(prompts, samples, step)
        result = self.update(prompts, samples, lr)
        tokens = sum(
            len(prompt.ids) - 1 + len(each.ids)
            for prompt, group in zip(prompts, samples, strict=True)
            for each in group
        )
        measured = measure(samples)
        self._watch(samples, measured, step)
        return result._replace(metrics={**measured, **result.metrics}), tokens

    def findings(self, step: int, order: Order) -> list[Finding]:
        """What the rewards up to this step say of the run."""
        context = self.context

        def score_again(witness: Witness) -> float | None:
            reward = None
            with suppress(ScoringError):
                prompt = order.step(witness.step)[witness.place]
                reward = self._roller.score_again(prompt, witness.ids, witness.has_stopped, step)
            return context.group.all_gather_object(reward)[0]  # a reward may be random

        watch = self.engine.progress.watchdog.rewards
        return list(watch.findings(context.config, step, step == context.plan.steps, context.job.is_chat, score_again))

    def _watch(self, samples: list[list[Sample]], measured: dict[str, float], step: int) -> None:
        watch = self.engine.progress.watchdog.rewards
        rewards = [[sample.reward for sample in group] for group in samples]
        watch.add(StepRewards.of(rewards, measured["cut_off"], measured["repetition"]))
        for place, group in enumerate(samples):
            if differs(rewards[place]):
                scored = sorted((each.reward, each.ids, each.has_stopped) for each in group if each.reward is not None)
                watch.witness = Witness(step, place, *scored[0][1:], better=scored[-1][0])

    def roll(self, prompts: Sequence[Example], step: int, count: int) -> list[list[Sample]]:
        group = self.context.group
        own: list[list[Sample]] | ScoringError
        try:
            own = self._roller.roll(prompts[group.rank :: group.size], step, count)
        except ScoringError as error:  # every rank must stop, and save, together
            own = error
        shares = []
        for share in group.all_gather_object(own):
            if isinstance(share, ScoringError):
                raise share
            shares.append(share)
        return [shares[place % group.size][place // group.size] for place in range(len(prompts))]

    def update(self, prompts: Sequence[Example], samples: Sequence[Sequence[Sample]], lr: float) -> StepResult:
        groups = [
            Group(
                Samples.of(prompt, [each.ids for each in own]).sequences, advantages_of([each.reward for each in own])
            )
            for prompt, own in zip(prompts, samples, strict=True)
        ]
        objective, engine = self.objective, self.engine
        packs = engine.own_packs([group for group in groups if objective.has_gradient(group)])
        packs = self._with_reference(packs) or [idle_pack()] * engine.lockstep
        return engine.step(packs, objective.loss, objective.denominator(groups), lr, objective.metrics)

    def evaluate(self) -> dict[str, float]:
        """The held-out prompts always get the same random numbers. The loss is the negative reward."""
        prompts = list(self.context.held_out)
        found = measure(self.roll(prompts, 0, self._roller.held_out_count(len(prompts))))
        return {"loss": -found["reward"], **{name: found[name] for name in ("reward", "reward_std", "length")}}

    def rehearse(self) -> None:
        context, config = self.context, self.context.config
        compute = context.plan.precision.compute
        context.enforce(prove_sampler(self.sampler, context.examples[0], compute, context.group.any))
        if context.group.any(context.job.resume is not None):  # its samples have been seen, and it has moved on
            return
        order = Order(context.examples, config.train.batch_size, config.train.seed)
        tried: list[tuple[Example, list[Sample]]] = []
        for step in itertools.count(1):
            tried += zip(order.step(step), self.roll(order.step(step), step, config.rollout.samples), strict=True)
            rewards = [[sample.reward for sample in group] for _, group in tried]
            if len(tried) >= _PROMPTS_TRIED or any(map(differs, rewards)):
                break
        scored = [(sample.reward or 0, prompt, sample) for prompt, group in tried for sample in group]
        for label, pick in (("best", max), ("worst", min)) if context.job.mode != "bench" else ():
            _, prompt, sample = pick(scored, key=lambda each: each[0])
            reward, asked = (
                "none" if sample.reward is None else f"{sample.reward:.3g}",
                prompt.question.text if prompt.question else "",
            )
            context.tell(
                events.Noted(f"The {label} sample has a reward of {reward}: {_ends(asked)!r} → {_ends(sample.text)!r}")
            )
        context.enforce(
            check_groups(config, rewards, measure([group for _, group in tried])["cut_off"], context.job.is_chat)
        )

    @torch.no_grad()
    def _with_reference(self, packs: list[Pack]) -> list[Pack]:
        """Outside the engine's step, which fp16 may repeat."""
        if not self._reference:
            return packs
        network, referred = self.engine.network.eval(), []
        with self._reference.in_place():
            for pack in packs:
                by_row = network.log_probs(pack)[0].by_row() if pack.rows else ()
                referred.append(replace(pack, rows=[row._replace(reference=torch.cat(each)) for row, each in by_row]))
                self.context.heartbeat()
        network.train()
        return referred

    def _write(self, prompts: Sequence[Example], samples: list[list[Sample]], step: int) -> None:
        lines = [
            {
                "step": step,
                "row": prompt.question.row,
                "prompt_ids": prompt.ids[:-1].tolist(),
                "completion_ids": sample.ids,
                "prompt": prompt.question.text,
                "completion": sample.text,
                "reward": sample.reward,
                "rewards": sample.parts,
                "cut_off": not sample.has_stopped,
            }
            for prompt, group in zip(prompts, samples, strict=True)
            if prompt.question
            for sample in group
        ]
        rollouts.append(self.context.folder.path, lines)


def _ends(text: str) -> str:
    half = _CHARACTERS_SHOWN // 2
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:half]} […] {text[-half:]}"
