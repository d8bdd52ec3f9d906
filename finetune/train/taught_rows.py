"""Rows for distillation: with a teacher's answers and targets from before step 1, or judged by it in each step."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from finetune.common.display import count
from finetune.common.files import atomic, cache_folder, digest
from finetune.common.findings import Finding
from finetune.common.stored import cached_folder
from finetune.data.examples import Example, Examples, Order, SoftTargets
from finetune.data.teaching import AnswerEncoder, Written, read_examples, with_answer, write_examples
from finetune.data.tokens.cache import FORMAT
from finetune.guards.proof import prove_sampler
from finetune.inference.replies import decoded
from finetune.inference.reward_sampler import held_out_samples, sample_requests
from finetune.messages import events
from finetune.model.sampling.sampler import Sampler
from finetune.model.save import stop_ids_of
from finetune.objectives.distill import Distill, TaughtRow
from finetune.plan.teacher import ROWS_AT_ONCE
from finetune.run import held_out, sample_log, teacher_records
from finetune.run.teacher_records import Records
from finetune.train.context import Context
from finetune.train.engines.base import Engine, StepResult
from finetune.train.rows import Evaluated, RowSource, evaluate_rows
from finetune.train.teacher import Teacher

_SECONDS_BETWEEN_LINES = 20
_MOST_CUT_OFF = 0.1
_CHARACTERS_SHOWN = 200


class TaughtRows(RowSource):
    """The teacher does all of its work here, and is gone before the student loads."""

    objective: Distill

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        assert context.plan.teacher
        self._folder = context.folder.path / teacher_records.FOLDER
        self._teacher = Teacher(context)
        context.enter("running the teacher")
        all_examples = context.examples
        self._keep_needed_examples()
        try:
            if context.config.teacher.answers == "teacher":
                self._write_answers(all_examples)
            if context.plan.teacher.shares_vocabulary:
                self._targets = self._records("targets", self._as_target_records)
                self.objective.soft_targets_of = self._soft_targets_of
        finally:
            self._teacher.close()
        context.enter("loading")

    def _keep_needed_examples(self) -> None:
        """A short run on much data needs only some rows, and a check only those of one step."""
        context = self.context
        assert context.plan.steps and context.plan.steps_per_epoch
        steps = 1 if context.job.mode == "check" else min(context.plan.steps, context.plan.steps_per_epoch)
        positions = [position for step in range(1, steps + 1) for position in self.order.positions(step)]
        context.examples = context.examples.select(np.unique(context.examples.rows[positions]))
        if context.job.mode != "train":
            context.held_out = context.held_out.sample(1)

    def _soft_targets_of(self, example: Example) -> SoftTargets:
        return teacher_records.targets_in(self._targets[example.key], example.supervised_tokens)

    def _as_target_records(self, examples: Sequence[Example]) -> list[bytes]:
        return list(map(teacher_records.targets_as_record, self._teacher.soft_targets(examples)))

    # The teacher's answers.

    def _write_answers(self, all_prompts: Examples) -> None:
        """From here on, the context's examples are the prompts with their answers."""
        context, config = self.context, self.context.config
        records = self._records(
            "answers", lambda prompts: [json.dumps(each).encode() for each in self._teacher.write(prompts)]
        )

        def answers() -> Iterator[tuple[Example, Written]]:
            for prompt in self._examples():
                context.heartbeat()
                yield prompt, Written(*json.loads(records[prompt.key]))

        self._look_at(answers())
        if context.group.is_main:
            with atomic(self._folder / "answers.jsonl") as partial, partial.open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(_as_line(*each), ensure_ascii=False) + "\n" for each in answers())

        control_tokens = (*config.data.control_tokens, *config.model.new_tokens)
        encoder = AnswerEncoder(context.tokenizer, control_tokens, config.data.usual_system)
        answered = (_within(encoder.answered(*each), context.plan.facts.context) for each in answers())
        prompts, held = context.examples, context.held_out
        files = tuple(file for side in (prompts, held) for part in side.parts for file in part.files)
        parts = [part.name for part in records.parts]
        mark = digest(FORMAT, context.job.id, parts, prompts.rows.tolist(), held.rows.tolist())
        store = cached_folder(cache_folder("tokens") / mark, lambda folder: write_examples(folder, answered, files))

        examples = read_examples(store, files)
        context.examples = examples.select(np.arange(len(prompts)))
        context.held_out = examples.select(len(prompts) + np.arange(len(held)))
        # Each position keeps its row. One that no step reaches points to any example.
        places = np.minimum(np.searchsorted(prompts.rows, all_prompts.rows), len(prompts) - 1)
        self.order = Order(examples.select(places), config.batch_size, config.train.seed)
        if context.group.is_main and (content := held_out.as_bytes(context.held_out)):
            with atomic(self._folder / "held_out.npz") as partial:
                partial.write_bytes(content)

    def _look_at(self, answers: Iterator[tuple[Example, Written]]) -> None:
        context = self.context
        total = cut_off = 0
        parts: set[str] = set()
        for prompt, written in answers:
            assert prompt.question
            if not total:
                exchange = f"{prompt.question.text[-_CHARACTERS_SHOWN:]!r} → {written.text[:_CHARACTERS_SHOWN]!r}"
                context.tell(events.Noted(f"The teacher's first answer: {exchange}"))
            total += 1
            cut_off += not written.has_stopped
            parts.update(written.message or ())
        if "reasoning_content" in parts:
            context.job = context.job.replace(prompting=context.job.prompting.replace(has_reasoning=True))
        if cut_off > _MOST_CUT_OFF * total:
            limit = context.config.rollout.max_tokens
            what = "Many of the teacher's answers are cut off, so the student cannot learn from them where to end."
            evidence = f"{cut_off:,} of {count(total, 'answer')} reached rollout.max_tokens={limit}"
            context.enforce([Finding("teacher", what, evidence, f"Set rollout.max_tokens={4 * limit}.", fatal=False)])

    # Records that are made once, and then found in the run's folder or in the cache.

    def _examples(self) -> Iterator[Example]:
        yield from self.context.examples.with_references()
        yield from self.context.held_out.with_references()

    def _records(self, work: Literal["answers", "targets"], make: Callable[[list[Example]], list[bytes]]) -> Records:
        """One for each example, on every rank. Each rank makes its share of those that are lacking. A collective."""
        context, group = self.context, self.context.group
        cache = self._cache(work)
        wanted = {example.key for example in self._examples()}
        records = self._stored(wanted, self._folder / work, cache)
        lacking = {key for key in wanted if key not in records}
        at_first = len(lacking)
        if not lacking:
            context.tell(events.Noted(f"The teacher's {work} are stored already."))

        started = reported_at = time.monotonic()
        chunk: list[Example] = []
        for example in self._examples() if lacking else ():
            if example.key not in lacking:
                continue
            lacking.remove(example.key)
            chunk.append(example)
            if lacking and len(chunk) < ROWS_AT_ONCE[group.device.type] * group.size:
                continue
            own = chunk[group.rank :: group.size]
            made = dict(zip((each.key for each in own), make(own), strict=True))
            everyones = {key: record for found in group.all_gather_object(made) for key, record in found.items()}
            part = teacher_records.write_part(cache, teacher_records.as_part(everyones))
            if group.is_main:
                teacher_records.link_part(part, self._folder / work)
            records.add(part)
            chunk = []

            now = time.monotonic()
            if not lacking or now - reported_at > _SECONDS_BETWEEN_LINES:
                seconds_left = (now - started) * len(lacking) / (at_first - len(lacking))
                context.tell(events.TeacherProgress(work, len(wanted) - len(lacking), len(wanted), seconds_left))
                reported_at = now
        return records

    def _stored(self, wanted: set[int], own: Path, cache: Path) -> Records:
        """Rank 0 decides which parts count, and sends any that another machine cannot see."""
        group = self.context.group
        parts = []
        if group.is_main:
            parts = teacher_records.sound_parts(own)
            lacking = wanted.difference(*map(teacher_records.keys_in, parts))
            for part in teacher_records.sound_parts(cache) if lacking else ():
                if found := lacking & teacher_records.keys_in(part):
                    lacking -= found
                    teacher_records.link_part(part, own)
                    parts.append(own / part.name)

        records = Records()
        received = cache_folder("teacher") / "received"
        for name in group.all_gather_object([part.name for part in parts])[0]:
            path = next(filter(teacher_records.is_sound, (folder / name for folder in (own, cache, received))), None)
            if group.any(path is None):
                content = group.all_gather_object((own / name).read_bytes() if group.is_main else b"")[0]
                path = path or teacher_records.write_part(received, content)
            assert path
            records.add(path)
            self.context.heartbeat()
        return records

    def _cache(self, work: str) -> Path:
        """Jobs that differ only in how the student is trained, as those of a sweep, have the same one."""
        job, config = self.context.job, self.context.config
        assert job.teacher and job.plan.teacher
        precision = job.plan.teacher.precision
        teacher = (job.teacher.id, config.teacher.system, precision.method, precision.compute)
        rows = (job.identity["data.path (content)"], job.identity["model.chat_template (with the tokenizer)"])
        options = (config.data.template_options, config.data.control_tokens)
        limit = config.rollout.max_tokens if work == "answers" else config.teacher.top_k
        return cache_folder("teacher") / digest(work, teacher, rows, options, limit)


def _within(example: Example, context: int | None) -> Example:
    """Under another vocabulary, an answer may take more tokens than it did for its writer."""
    return replace(example, ids=example.ids[:context], supervised=example.supervised[:context])


def _as_line(prompt: Example, written: Written) -> dict[str, Any]:
    """A row that can be trained on. A weight of 0 keeps an unfinished answer from being learned as if it had ended."""
    question = prompt.question
    assert question
    line: dict[str, Any] = {"source": prompt.origin, "cut_off": not written.has_stopped}
    if not question.turns:
        return line | {"text": question.text + written.text}
    answer = written.message or {"role": "assistant", "content": question.prefill + written.text}
    conversation = with_answer(question, answer if written.has_stopped else answer | {"weight": 0})
    return line | {"messages": conversation.messages} | ({"tools": conversation.tools} if conversation.tools else {})


class JudgedSamples(RowSource):
    """In each step the student samples, and the teacher scores every token of the samples."""

    objective: Distill

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._teacher = Teacher(context)
        if context.config.teacher.name:
            self._teacher.network  # noqa: B018 (it loads now, while the device is empty)

    def attach(self, engine: Engine) -> None:
        super().attach(engine)
        self.sampler = Sampler(engine.network, stop_ids_of(engine.network.base, self.context.job.vocabulary))
        if not self.context.config.teacher.name:
            self._teacher.share_weights(engine.network)

    def rehearse(self) -> None:
        context = self.context
        prompt = context.examples[int(context.examples.column("length").argmax())]
        context.enforce(prove_sampler(self.sampler, prompt, context.plan.precision.compute, context.group.any))
        longest = self.objective.row(prompt).sequences
        self._teacher.judge([prompt], [[each.ids[each.supervised].tolist() for each in longest]])

    def train(self, step: int, examples: Sequence[Example], lr: float) -> tuple[StepResult, int]:
        context, objective = self.context, self.objective
        rows = self.sample(examples, step, context.config.rollout.samples)
        if context.group.is_main and context.job.mode == "train":
            sample_log.append(context.folder.path, list(self._lines(step, examples, rows)))
        packs = self.engine.local_packs(rows)
        result = self.engine.step(packs, objective.loss, objective.denominator(rows), lr, objective.metrics)

        sequences = [sequence for row in rows for sequence in row.sequences]
        measured = {
            "length": float(np.mean([sequence.supervised_tokens for sequence in sequences])),
            "cut_off": float(np.mean([sequence.ids[-1] not in self.sampler.stop_ids for sequence in sequences])),
        }
        return result._replace(metrics={**result.metrics, **measured}), sum(len(each.ids) for each in sequences)

    def evaluate(self) -> Evaluated:
        """The held-out prompts always get the same random numbers. Their loss is the divergence."""
        context = self.context
        samples = held_out_samples(context.config, len(context.held_out))
        batches = (self.sample(prompts, 0, samples) for prompts in context.held_out.batches(context.config.batch_size))
        means, by_row = evaluate_rows(self.engine, self.objective, batches)
        return Evaluated(means | {"loss": means["divergence"]}, by_row | {"loss": by_row["divergence"]})

    def sample(self, prompts: Sequence[Example], step: int, count: int) -> list[TaughtRow]:
        """A row of `count` judged samples for each prompt, on every rank."""
        context, group = self.context, self.context.group
        own = prompts[group.rank :: group.size]
        requests = sample_requests(context.config, own, step, count)
        samples = [each.ids for each in self.sampler.sample(requests, lambda *_: context.heartbeat())]
        groups = [samples[start : start + count] for start in range(0, len(samples), count)]
        by_rank = group.all_gather_object(self._teacher.judge(own, groups))
        return [by_rank[index % group.size][index // group.size] for index in range(len(prompts))]

    def _lines(self, step: int, prompts: Sequence[Example], rows: list[TaughtRow]) -> Iterator[sample_log.Line]:
        for prompt, row in zip(prompts, rows, strict=True):
            assert prompt.question
            start = 0
            for sequence in row.sequences:
                given, ids = sequence.last_answer()
                has_stopped = ids[-1] in self.sampler.stop_ids
                yield {
                    "step": step,
                    "row": prompt.question.row,
                    "prompt_ids": given,
                    "completion_ids": ids,
                    "completion_mask": [1] * len(ids),
                    "prompt": prompt.question.text,
                    "completion": decoded(self.context.tokenizer, given, ids[:-1] if has_stopped else ids),
                    "reward": None,
                    "teacher_logprobs": row.teacher_logprobs[start : start + len(ids)].round(4).tolist(),
                    "cut_off": not has_stopped,
                }
                start += len(ids)
