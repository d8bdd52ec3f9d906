"""A tuned model beside its base: the objective's own measure, and `eval.metrics` on greedy answers."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from finetune.common.display import count, counting
from finetune.common.errors import ConfigError, UsageError, listing
from finetune.config.schema import Config, Eval
from finetune.config.values import METRICS, parse_scorer
from finetune.data.examples import Example
from finetune.data.labels import Label
from finetune.data.rows.prompts import Question
from finetune.data.tokens.replies import Reply
from finetune.evaluation.examples import eval_config, read_examples
from finetune.evaluation.result import Evaluation, record_evaluation
from finetune.inference.episodes import Start
from finetune.inference.reward_sampler import RewardSampler, held_out_samples, measure
from finetune.inference.tuned import Tuned
from finetune.model.classifier import Classifier
from finetune.model.log_probs import LogProbs
from finetune.model.sampling.generation import Completion, Request
from finetune.model.sampling.sampler import Sampler
from finetune.model.sampling.scores import token_scores
from finetune.objectives.base import DataFacts, Objective, objective_for
from finetune.run.identity import REWARDS
from finetune.scoring.classification import Outcome, calibration_error
from finetune.scoring.functions import Answer
from finetune.scoring.metrics import load_metrics
from finetune.scoring.rewards import Rewards, fetch_models, find_models, identify
from finetune.scoring.tools import tools_muted

_EXAMPLES_PER_PASS = 256
# Room for an answer to run past its reference, so that a longer one is seen to be wrong.
_SLACK_TOKENS = 8
_USUAL_LIMIT = 256
_ALWAYS_THERE = ("loss", "perplexity", "exact_match")
# Preferences get answers only if a metric is named.
_ANSWERED = ("examples", "prompts")
_RESERVED = {*Evaluation.model_fields, "reward", "summary", "exit_code"} - {*METRICS}

Asked = tuple[Request, Question, str]
"""With its origin."""


def evaluate(
    tuned: Tuned, overrides: Mapping[str, Any], max_new_tokens: int | None = None, free: bool = False
) -> Evaluation:
    """With `free`, a classifier writes any text, as other models do."""
    config = eval_config(tuned, overrides)
    _refuse_taken_names(config)
    config, examples, notes, name, trained_on = read_examples(tuned, config, overrides)
    are_named = "eval.metrics" in overrides or config.eval.metrics != Eval().metrics
    tuned.base_files()  # so that a wrong base is refused before any work
    metrics = load_metrics(config.eval.metrics)
    asked = _asked(tuned, config, examples, max_new_tokens) if are_named or config.traits.rows in _ANSWERED else []
    if not asked and are_named:
        notes += ("The data has no questions and answers, so eval.metrics does not apply.",)
    objective = _Objective(tuned, config, examples)
    if objective.rewards_have_changed:
        what = "reward.functions have changed since training, so their reward is not the run's."
        if not are_named:
            raise UsageError(what, "Restore them, or score with them as they are now: eval.metrics=FILE.py:FUNCTION.")
        notes += (f"{what} It is left out.",)
    scores: dict[str, Any] = dict.fromkeys(prefix + each for prefix in ("", "base_") for each in _ALWAYS_THERE)
    answers, by_row = dict[str, list[Answer]](), dict[str, Any]()
    gives_labels = bool(tuned.labels and asked and not free)
    outcomes: list[Outcome] = []
    for prefix, label in (("base_", "Base"), ("", "Tuned")):
        cut_off = 0
        with tuned.sampling(
            tuned=not prefix, as_started=bool(prefix) and tuned.config.traits.rows != "examples"
        ) as sampler:
            found: dict[str, float | None] = dict(objective.measure(sampler, label))
            if gives_labels:
                answers[prefix], unforced, outcomes = _classify(tuned, sampler, asked, is_base=bool(prefix))
            else:
                answers[prefix], cut_off = _answer(tuned, sampler, asked, f"{label}: answers")
                unforced = answers[prefix]
        if gives_labels:
            by_row["label_accuracy"] = [float(each.right == each.predicted) for each in outcomes]
            found["label_accuracy"] = statistics.fmean(by_row["label_accuracy"])
        for metric, function in metrics.items() if asked else ():
            found[metric], by_row[metric] = function(unforced if metric == "exact_match" else answers[prefix])
        if not prefix and (silent := [name for name in by_row if found[name] is None]):
            notes += (f"No row got a score from {', '.join(silent)}.",)
        if cut_off and (
            max_new_tokens or config.eval.metrics != Eval().metrics or tuned.replies.may_reason or tuned.player
        ):
            notes += (
                f"{cut_off:,} of the {label.lower()} model's answers were cut off; --max-new-tokens raises the limit.",
            )
        scores |= {
            prefix + key: value if value is not None and math.isfinite(value) else None for key, value in found.items()
        }
    if gives_labels:
        scores["calibration_error"] = calibration_error(outcomes)
        known = {label.name for label in tuned.saved.labels}
        if unknown := [each.right for each in outcomes if each.right not in known]:
            names = listing(sorted(set(unknown)), 5)
            notes += (f"The answer of {count(len(unknown), 'row')} is none of the model's labels: {names}.",)
    result = Evaluation(examples=len(examples), trained_on=trained_on, predictions=None, notes=notes, **scores)
    prompts = [request for request, _, _ in asked]
    return record_evaluation(tuned, name, result, prompts, answers, by_row, outcomes)


def _asked(tuned: Tuned, config: Config, examples: list[Example], limit: int | None) -> list[Asked]:
    """The last answer of each example, to be given again."""
    is_usual = config.eval.metrics == Eval().metrics
    if config.traits.rows == "prompts":
        questions = [(each, each.question) for each in examples if each.question]
        return [
            (Request.for_answer(each, limit or config.rollout.max_tokens), question, each.origin)
            for each, question in questions
            if question.answer is not None or not is_usual
        ]
    if not tuned.saved.is_chat:
        return []
    rows = [(each, *each.last_answer()) for each in examples if each.label is not False]
    generous = max(_USUAL_LIMIT, 2 * max((len(answer) for *_, answer in rows), default=0))
    asked = []
    for row, (example, prompt, answer) in enumerate(rows):
        question = example.reference or _from_tokens(tuned, config, row, prompt, answer)
        # An answer that has outgrown its label cannot match it, so for that metric alone it need not be finished.
        # That does not hold of one that may reason first, or that has another right answer.
        can_stop_early = is_usual and len(question.answers) == 1 and not tuned.replies.may_reason
        request = Request.for_answer(example, limit or (len(answer) + _SLACK_TOKENS if can_stop_early else generous))
        asked.append((request, question, example.origin))
    return asked


def _from_tokens(tuned: Tuned, config: Config, row: int, prompt: list[int], answer: list[int]) -> Question:
    """For a run of 0.1 whose data file is gone."""
    if any(parse_scorer(metric).kind == "file" for metric in config.eval.metrics):
        what = "A function in eval.metrics gets each row's columns, and the held-out rows are no longer in the data."
        raise UsageError(what, "Restore the training file, or name a file to evaluate on: data.path=FILE.")
    right = tuned.replies.read(prompt, Completion(answer, has_stopped=answer[-1] in tuned.saved.stop_ids))
    return Question(row, tuned.question_in(prompt), right.content, {}, tool_calls=right.tool_calls)


def _answer(tuned: Tuned, sampler: Sampler, asked: Sequence[Asked], label: str) -> tuple[list[Answer], int]:
    """And how many were cut off. An episode that reaches a limit has an empty answer."""
    if tuned.player:
        starts = [Start.of(*each) for each in asked]
        with counting(label, len(asked)) as advance:
            played = tuned.play(sampler, starts, lambda *_: advance(1))
        answers = [each.as_answer(question, origin) for (_, question, origin), each in zip(asked, played, strict=True)]
        return answers, sum(bool(each.episode.limit) for each in played)
    with counting(label, len(asked)) as advance:
        completions = sampler.sample([request for request, _, _ in asked], lambda _, __, has_ended: advance(has_ended))
    answers = [
        tuned.replies.answer(question, origin, request.prompt, completion)
        for (request, question, origin), completion in zip(asked, completions, strict=True)
    ]
    return answers, sum(not completion.has_stopped for completion in completions)


def _classify(
    tuned: Tuned, sampler: Sampler, asked: Sequence[Asked], is_base: bool
) -> tuple[list[Answer], list[Answer], list[Outcome]]:
    """The labels as answers; what greedy decoding gives by itself, where that is a label; and their confidences."""
    assert tuned.labels
    prompts = [request for request, _, _ in asked]
    with counting(f"{'Base' if is_base else 'Tuned'}: labels", len(asked)) as advance:
        classified = tuned.labels.classify(sampler, prompts, lambda *_: advance(1), greedily=is_base)

    def as_answer(question: Question, origin: str, label: Label | None) -> Answer:
        if label is None:
            return Answer(question, origin, Reply(""), [])
        return Answer(question, origin, Reply(label.name, text=label.name), list(label.ids))

    answers, unforced, outcomes = [], [], []
    for (_, question, origin), found in zip(asked, classified, strict=True):
        answers.append(as_answer(question, origin, found.label))
        unforced.append(as_answer(question, origin, found.free_label))
        outcomes.append(Outcome((question.answer or "").strip(), found.label.name, tuned.confidence(found)))
    return answers, unforced, outcomes


def _refuse_taken_names(config: Config) -> None:
    names = [parse_scorer(text).name for text in dict.fromkeys(config.eval.metrics)]
    if taken := [name for name in names if name in _RESERVED or name.startswith("base_") or names.count(name) > 1]:
        raise ConfigError(f"A metric cannot be named {taken[0]}, since another score is.", "Rename the function.")


class _Objective:
    """What training itself measures on held-out data. The base comes first, since it may be the reference."""

    def __init__(self, tuned: Tuned, config: Config, examples: list[Example]) -> None:
        self._tuned, self._config, self._examples = tuned, config, examples
        workload = tuned.plan.workload
        self._objective, self._rewards = (
            objective_for(config, DataFacts(workload.max_length, workload.good_share)),
            None,
        )
        self.rewards_have_changed = False
        if config.reward.functions or config.rollout.tools:
            config = tuned.folder.with_own_code(config)
            fetch_models(models := find_models(config))
            trained_with = tuned.folder.record().identity.get(REWARDS, ())
            # A run of 0.1 has no copy, and knew a file without the modules that it imports.
            self.rewards_have_changed = not all(map(str.startswith, identify(config, models), trained_with))
            load = partial(Classifier, compute=tuned.precision.compute, device=tuned.device)
            environment = tuned.player.toolbox.environment if tuned.player else None
            self._rewards = None if self.rewards_have_changed else Rewards(config, models, load, environment)

    def measure(self, sampler: Sampler, label: str) -> dict[str, float]:
        config, examples, objective = self._config, self._examples, self._objective
        if self.rewards_have_changed:
            return {}
        if self._rewards:
            with counting(f"{label}: reward", len(examples)) as advance, tools_muted():
                tuned = self._tuned
                roller = RewardSampler(
                    config, sampler, tuned.replies, self._rewards, heartbeat=partial(advance, 0), player=tuned.player
                )
                groups, samples = [], held_out_samples(config, len(examples))
                for batch in _batches(examples, _EXAMPLES_PER_PASS):
                    groups += roller.sample(batch, 0, samples)
                    advance(len(batch))
            return {"reward": measure(groups)["reward"]}
        batches = _batches(examples, config.batch_size)
        rows = [*examples, *(each for batch in batches for each in objective.needs_logprobs(batch))]
        scores: dict[int, Tensor] = {}
        with counting(f"{label}: loss", len(rows)) as advance:
            for batch in _batches(rows, _EXAMPLES_PER_PASS):
                scores |= token_scores(sampler.network, batch)
                advance(len(batch))
        objective.ref_logprobs = objective.ref_logprobs or {key: tokens.sum().item() for key, tokens in scores.items()}
        return objective.scores(judge(objective, batches, scores))


def _batches(examples: list[Example], size: int) -> list[list[Example]]:
    return [examples[start : start + size] for start in range(0, len(examples), size)]


# An objective's loss and metrics from log-probabilities that were taken apart, since two models never fit at once.


def judge(
    objective: Objective[Any], batches: Sequence[Sequence[Example]], scores: dict[int, Tensor]
) -> dict[str, float]:
    """The loss and the metrics, as training takes them on held-out data."""
    totals, rows_seen = dict.fromkeys(("loss", *objective.metrics), 0.0), 0.0
    for examples in batches:
        rows = objective.rows(
            examples, {each.key: scores[each.key].sum().item() for each in objective.needs_logprobs(examples)}
        )
        tokens = torch.cat([scores[each.key] for row in rows for each in row.sequences])
        loss = objective.loss(LogProbs(rows, tokens, tokens.sum()))
        for name, value in {"loss": loss.value, **loss.metrics}.items():
            totals[name] += value.item()
        rows_seen += objective.denominator(rows)
    return {name: total / rows_seen for name, total in totals.items()}
