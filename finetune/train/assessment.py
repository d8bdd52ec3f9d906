"""Score the model before step 1 and after the last, for the verdict. All that runs the model here is a collective.

The loop's own evaluations give the loss, a preference's accuracy and the reward. Labels and JSON need answers as well.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from finetune.common.files import digest, redact
from finetune.common.findings import Finding
from finetune.common.stored import cached_record, write_record
from finetune.data.examples import Example, swap_images
from finetune.data.labels import right_answer
from finetune.data.tokens.vision import image_paths
from finetune.guards.proof import prove_sampler
from finetune.inference.replies import Replies
from finetune.messages import events
from finetune.model.sampling.generation import Request
from finetune.model.sampling.sampler import Sampler
from finetune.model.sampling.scores import Classified, LabelTree, Prompt, classify, classify_on_shards
from finetune.model.save import stop_ids_of
from finetune.plan.defaults import settings_to_try
from finetune.run import metrics, row_scores
from finetune.run.identity import REWARDS, TEACHER, TOOLS
from finetune.run.row_scores import RowScores, ScoredRow
from finetune.scoring.checks import exact_fields, valid_json
from finetune.scoring.classification import Calibration, Doubted, LabelReport, Outcome
from finetune.scoring.verdict import Scores, Verdict, finite, give_verdict, mean_of, with_image_check
from finetune.train.context import Context
from finetune.train.rows import LabelledRows, RowSource, logprobs_of
from finetune.train.samples import room_to_sample

Q = TypeVar("Q")
T = TypeVar("T")

# Model-written passages on no task in particular, with a blank line after each.
_GENERAL_TEXT = Path(__file__).with_name("general_text.txt")
# An answer costs about half of what training on its row does, and both models answer. One for every twenty rows that
# are trained on keeps that under a tenth of the run.
_TRAINED_ROWS_PER_ANSWER = 20
_FEWEST_ANSWERS = 60
_REASONING_TOKENS = 256
_DOUBTED_SHOWN = 10
_CHARACTERS_KEPT = 600


class Assessed(NamedTuple):
    verdict: Verdict
    calibration: Calibration


class Assessment:
    def __init__(self, source: RowSource) -> None:
        """This scores the base, so the model must still be as it was before step 1."""
        self._source = source
        self._engine = source.engine
        self._context = context = source.context
        assert context.plan.steps
        answers = max(context.plan.steps * context.config.batch_size // _TRAINED_ROWS_PER_ANSWER, _FEWEST_ANSWERS)
        self._asked = list(context.held_out.sample(answers).with_references())
        self._classified: list[Classified] = []
        self._answers: list[str] = []
        """To the asked rows, by the model that was scored last."""
        self._base = self._stored_or_scored_base()

    def finish(self, step: int) -> Assessed:
        """Score the model, whose weights are those of this step, and tell the parent the verdict."""
        context = self._context
        tuned = self._score(step)
        commonest = None
        calibration = Calibration()
        report = None
        if tuned.metric == "accuracy":
            right = [right_answer(example) for example in self._asked]
            commonest = [(float(label == context.job.labels[0].name), 1.0) for label in right]
            calibration, report = _calibrated(right, self._classified)

        verdict = give_verdict(self._base, tuned, self._curve(step), commonest)
        verdict = verdict.replace(teacher_wrote=context.config.teacher.answers == "teacher")
        verdict = self._with_swapped_images(verdict)
        if verdict.metric and context.group.is_main:
            by_row = self._by_row(tuned if verdict.metric == tuned.metric else tuned.by_loss(), calibration)
            row_scores.write(context.folder.path, by_row)
            verdict = verdict.replace(held_out=by_row.mark)
        if context.config.miniature:
            verdict = Verdict(status="unmeasured", sentence="A miniature has random weights, so it is not judged.")
        verdict = verdict.replace(settings=settings_to_try(verdict, context.config, context.plan))
        doubted = []
        with suppress(_CannotAnswer):
            doubted = self._doubted()
        context.tell(events.Assessed(verdict, report, doubted))
        return Assessed(verdict, calibration)

    def _by_row(self, scores: Scores, calibration: Calibration) -> RowScores:
        context = self._context
        has_answers = scores.metric in ("accuracy", "exact_fields")
        examples = self._asked if has_answers else context.held_out.with_references()
        measure = _measure(scores.metric, context)
        rows = []
        for place, (example, (total, weight)) in enumerate(zip(examples, scores.by_row, strict=True)):
            prompt, expected, content = _texts_of(example, context.tokenizer)
            is_label = scores.metric == "accuracy"
            row = ScoredRow(
                key=digest(measure, content, [image.digest for image in example.media], example.label, weight)[:16],
                origin=example.origin,
                prompt=prompt[-_CHARACTERS_KEPT:],
                expected=expected[:_CHARACTERS_KEPT],
                prediction=self._answers[place][:_CHARACTERS_KEPT] if has_answers else None,
                confidence=calibration.confidence(self._classified[place].log_odds) if is_label else None,
                images=tuple(image_paths(example.media)),
                total=finite(total),
                weight=weight,
            )
            rows.append(row)
        return RowScores(metric=scores.metric, rows=tuple(rows))

    def _with_swapped_images(self, verdict: Verdict) -> Verdict:
        """A loss can fall a long way on the form of the answers alone."""
        pairs = swap_images([example for example in self._asked if example.label is not False])
        if not pairs:
            return verdict
        own, swapped = (self._source.losses_of(examples) for examples in zip(*pairs, strict=True))
        return with_image_check(verdict, own, swapped)

    def _stored_or_scored_base(self) -> Scores:
        context = self._context
        path = context.folder.path / "base_scores.json"
        key = digest(context.job.id, len(context.held_out), context.plan.sharding.weights)
        stored = None
        if context.group.is_main:
            stored = cached_record(path, lambda record: Scores.model_validate(record[key]))
        if known := context.group.all_gather_object(stored)[0]:
            return known
        if len(context.held_out):
            context.enter("scoring")
        scores = self._score(0)
        if context.group.is_main:
            write_record(path, {key: scores.model_dump()})
        return scores

    def _score(self, step: int) -> Scores:
        context = self._context
        scores = Scores(general_loss=self._general_loss())
        if not self._asked:
            return scores
        by_row = self._source.evaluation_at(step).by_row
        metric, logged_as = context.objective.judged_by
        scores = scores.replace(metric=metric, by_row=by_row[logged_as], loss_by_row=by_row["loss"])
        if context.config.traits.has_teacher:
            scores = scores.replace(agreement=mean_of(by_row["agreement"]))
        with suppress(_CannotAnswer):
            if self._can_classify:
                return scores.replace(**self._score_labels(is_base=step == 0))
            if self._answers_are_json and self._sampler:
                return scores.replace(**self._score_json(self._sampler))
        return scores

    def _general_loss(self) -> float | None:
        context = self._context
        network = self._engine.network
        examples = []
        for passage in _GENERAL_TEXT.read_text(encoding="utf-8").split("\n\n"):
            ids = np.array(context.tokenizer.encode(passage))[: context.plan.facts.context]
            examples.append(Example(ids, np.arange(len(ids)) > 0))
        temperature = network.temperature
        network.temperature = 1
        log_prob = sum(logprobs_of(self._engine, examples).values())
        network.temperature = temperature
        return finite(-log_prob / sum(example.supervised_tokens for example in examples))

    def _curve(self, step: int) -> list[float] | None:
        """The training loss, unless the run went on past this step. A reward stands in for it, negated."""
        context = self._context
        if step < self._engine.progress.step:
            return None
        lines = metrics.read(context.folder.metrics_file)[0] if context.group.is_main else []
        curve = []
        for line in lines:
            name, sign = ("reward", -1) if "reward" in line else ("loss", 1)
            if "divergence" in line:  # on the student's own samples, the loss itself says little
                name = "divergence"
            if line.get(name) is not None:
                curve.append(sign * line[name])
        return context.group.all_gather_object(curve)[0]

    # Answers.

    @cached_property
    def _sampler(self) -> Sampler | None:
        """None if the model cannot decode here. On shards, each token would gather every weight."""
        context = self._context
        network = self._engine.network
        if context.plan.sharding.weights:
            return None
        sampler = Sampler(network, stop_ids_of(network.base, context.job.vocabulary))
        findings = list(prove_sampler(sampler, context.examples[0], context.plan.precision.compute, context.group.any))
        return None if any(finding.fatal for finding in findings) else sampler

    def _shared_out(self, answer: Callable[[Sequence[Q]], list[T]], asked: Sequence[Q]) -> list[T]:
        """Each rank answers its share, and all of them get every answer."""
        context = self._context
        group = context.group
        network = self._engine.network
        answers: list[T] = []
        failure = ""
        try:
            beating = network.base.register_forward_hook(lambda *_: context.heartbeat())
            with beating, room_to_sample(context, network, may_fail=True):
                answers = answer(asked[group.rank :: group.size])
        except Exception as error:  # such as running out of memory, which says nothing about the model
            failure = redact(f"{type(error).__name__}: {error}").splitlines()[0][:300]
        if failures := [each for each in group.all_gather_object(failure) if each]:
            fix = "Once the run has ended, finetune eval scores the answers."
            what = "The model could not answer the held-out rows here, so the verdict leaves its answers out."
            context.enforce([Finding("verdict", what, failures[0], fix, fatal=False)])
            raise _CannotAnswer
        by_rank = group.all_gather_object(answers)
        return [by_rank[index % group.size][index // group.size] for index in range(len(asked))]

    # JSON.

    @cached_property
    def _answers_are_json(self) -> bool:
        if self._context.config.traits.rows != "examples":
            return False
        return all(example.reference and valid_json(right_answer(example), None) for example in self._asked)

    def _score_json(self, sampler: Sampler) -> dict[str, Any]:
        context = self._context
        replies = Replies(context.tokenizer, context.job.chat_prompting)
        slack = _REASONING_TOKENS if context.job.prompting.has_reasoning else 8

        def answer(examples: Sequence[Example]) -> list[str]:
            requests = [Request.for_answer(each, len(each.last_answer()[1]) * 5 // 4 + slack) for each in examples]
            completions = sampler.sample(requests)
            return [replies.read(asked.prompt, each).content for asked, each in zip(requests, completions, strict=True)]

        texts = self._answers = self._shared_out(answer, self._asked)
        shares = [exact_fields(text, right_answer(example)) for text, example in zip(texts, self._asked, strict=True)]
        return {
            "metric": "exact_fields",
            "by_row": [(share, 1.0) for share in shares],
            "well_formed": sum(valid_json(text, None) for text in texts) / len(texts),
        }

    # Labels.

    @property
    def _can_classify(self) -> bool:
        return bool(self._context.job.labels) and all(example.reference for example in self._asked)

    def _score_labels(self, is_base: bool) -> dict[str, Any]:
        tree = LabelTree(self._context.job.labels)
        asked = [(Request.for_answer(example, tree.depth), tree) for example in self._asked]
        self._classified = self._classify(asked, greedily=is_base)
        self._answers = [found.label.name for found in self._classified]
        pairs = zip(self._classified, self._asked, strict=True)
        return {
            "metric": "accuracy",
            "by_row": [(float(found.label.name == right_answer(example)), 1.0) for found, example in pairs],
            "well_formed": sum(found.free_label is not None for found in self._classified) / len(self._asked),
        }

    def _classify(self, asked: Sequence[tuple[Prompt, LabelTree]], greedily: bool = False) -> list[Classified]:
        sampler = self._sampler
        if sampler is None:
            return classify_on_shards(self._engine.network, partial(logprobs_of, self._engine), asked)
        return self._shared_out(partial(classify, sampler, greedily=greedily), asked)

    def _doubted(self) -> list[Doubted]:
        if not isinstance(self._source, LabelledRows):
            return []
        examples = self._context.examples
        losses = self._source.hardest(_DOUBTED_SHOWN)
        if not losses:
            return []
        hardest = list(examples.select(examples.rows[list(losses)]).with_references())
        asked = []
        for example in hardest:
            others = [label for label in self._context.job.labels if label.name != right_answer(example)]
            asked.append((Request.for_answer(example, 1), LabelTree(others)))
        doubted = []
        for example, loss, other in zip(hardest, losses.values(), self._classify(asked, greedily=True), strict=True):
            assert example.reference
            doubted.append(
                Doubted(
                    origin=example.origin,
                    prompt=example.reference.text[-400:],
                    label=right_answer(example),
                    probability=math.exp(-loss),
                    other_label=other.label.name,
                    images=tuple(image_paths(example.media)),
                )
            )
        return doubted


class _CannotAnswer(Exception):
    """Raised on every rank, if answering has failed on any."""


def _measure(metric: str, context: Context) -> tuple[object, ...]:
    """All that a score depends on, besides the row and the model."""
    config, identity = context.config, context.job.identity
    if metric == "reward":
        return metric, identity.get(REWARDS), identity.get(TOOLS), config.reward.weights, config.rollout.temperature
    if metric == "divergence":
        return metric, identity.get(TEACHER), config.teacher.answers, config.teacher.top_k
    if metric == "loss":  # it is a mean over tokens, so another vocabulary gives another figure
        return metric, config.objective, len(context.tokenizer)
    return metric, config.objective if metric == "preference_accuracy" else None


def _texts_of(example: Example, tokenizer: Any) -> tuple[str, str, object]:
    """Its last question, its answer, and all that tells it from other rows, whatever the system prompt."""
    row = example.reference or example.question
    if row is None:
        prompt, answer = (tokenizer.decode(ids, skip_special_tokens=True) for ids in example.last_answer())
        return prompt, answer, [each.key for each in example.sequences]
    turns = row.prompt if isinstance(row.prompt, str) else [turn for turn in row.prompt if turn["role"] != "system"]
    return row.text, row.answer or "", (turns, row.answer)


def _calibrated(right: list[str], classified: list[Classified]) -> tuple[Calibration, LabelReport]:
    pairs = list(zip(right, classified, strict=True))
    are_right = [label == found.label.name for label, found in pairs]
    calibration = Calibration.fit([found.log_odds for found in classified], are_right)
    outcomes = [Outcome(label, found.label.name, calibration.confidence(found.log_odds)) for label, found in pairs]
    return calibration, LabelReport.of(outcomes)
