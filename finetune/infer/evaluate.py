"""A tuned model beside its base: the objective's own measure, and `eval.metrics` on greedy answers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from finetune.config.objectives import RowKind
from finetune.config.schema import Config, Eval
from finetune.config.scorers import METRICS, parse_scorer
from finetune.data.corpus import PreparedData, prepare_data
from finetune.data.examples import Example
from finetune.data.rows.preferences import NoPreferences
from finetune.data.rows.prompts import Question
from finetune.errors import ConfigError, DataError, UsageError
from finetune.files import digest
from finetune.findings import enforce
from finetune.hub import ModelFiles
from finetune.infer.losses import judge, token_scores
from finetune.infer.progress import counting
from finetune.infer.records import record_evaluation
from finetune.infer.rollouts import Roller, measure
from finetune.infer.scores import Evaluation
from finetune.infer.tuned import Tuned
from finetune.model.classifier import Classifier
from finetune.model.sampling.choice import Request
from finetune.model.sampling.sampler import Sampler
from finetune.objectives.choose import objective_for
from finetune.scoring.functions import Answer
from finetune.scoring.metrics import load_metrics
from finetune.scoring.rewards import Rewards, fetch_models, find_models

_EXAMPLES_PER_PASS = 256
# Room for an answer to run past its reference, so that a longer one is seen to be wrong.
_SLACK_TOKENS = 8
_USUAL_LIMIT = 256
_ALWAYS_THERE = ("loss", "perplexity", "exact_match")
_VERDICTS = ("chosen", "rejected", "label")
# Preferences get answers only if a metric is named.
_ANSWERED = ("examples", "prompts")
_RESERVED = {*Evaluation.model_fields, "reward", "summary", "exit_code"} - {*METRICS}


def evaluate(tuned: Tuned, overrides: Mapping[str, Any], max_new_tokens: int | None = None) -> Evaluation:
    config = _config(tuned, overrides)
    try:
        examples, notes, name = _examples(tuned, config, "data.path" in overrides)
    except NoPreferences:
        if overrides.keys() & {f"data.{key}" for key in _VERDICTS}:
            raise
        config = config.replace(objective="sft", data=config.data.replace(**dict.fromkeys(_VERDICTS)))
        examples, notes, name = _examples(tuned, config, True)
        notes += ("This file does not say which answers are good, so each is taken as the right one.",)
    are_named = "eval.metrics" in overrides or config.eval.metrics != Eval().metrics
    tuned.base_files()  # so that a wrong base is refused before any work
    metrics = load_metrics(config.eval.metrics)
    asked = _asked(tuned, config, examples, max_new_tokens) if are_named or config.traits.rows in _ANSWERED else []
    if not asked and are_named:
        notes += ("The data has no questions and answers, so eval.metrics does not apply.",)
    objective = _Objective(tuned, config, examples)
    scores: dict[str, Any] = dict.fromkeys(prefix + each for prefix in ("", "base_") for each in _ALWAYS_THERE)
    answers, by_row = dict[str, list[Answer]](), dict[str, Any]()
    for prefix, label in (("base_", "Base"), ("", "Tuned")):
        with tuned.sampling(tuned=not prefix, as_started=bool(prefix) and tuned.config.objective != "sft") as sampler:
            found: dict[str, float | None] = dict(objective.measure(sampler, label))
            answers[prefix], cut_off = _answer(tuned, sampler, asked, f"{label}: answers")
        for metric, function in metrics.items() if asked else ():
            found[metric], by_row[metric] = function(answers[prefix])
        if not prefix and (silent := [name for name in by_row if found[name] is None]):
            notes += (f"No row got a score from {', '.join(silent)}.",)
        if cut_off and (max_new_tokens or config.eval.metrics != Eval().metrics):
            notes += (
                f"{cut_off:,} of the {label.lower()} model's answers were cut off; --max-new-tokens raises the limit.",
            )
        scores |= {
            prefix + key: value if value is not None and math.isfinite(value) else None for key, value in found.items()
        }
    result = Evaluation(examples=len(examples), predictions=None, notes=notes, **scores)
    return record_evaluation(tuned, name, result, [request.prompt for request, _, _ in asked], answers, by_row)


def _config(tuned: Tuned, overrides: Mapping[str, Any]) -> Config:
    given = {key: value for key, value in overrides.items() if key != "model.name"}
    if foreign := [key for key in given if not key.startswith("data.") and key != "eval.metrics"]:
        fix = "Only data.* keys, eval.metrics and model.name apply."
        raise ConfigError(f"{foreign[0]} has no effect on an evaluation.", fix)
    if "data.path" not in given and (keys := [key for key in given if key.startswith("data.")]):
        raise ConfigError(f"{keys[0]} does not apply to the held-out split.", "Add data.path=FILE.")
    own: dict[str, Any] = {
        "data.eval_path": None,
        "data.eval_fraction": 0,
        "eval.patience": None,
        "eval.keep_best": False,
    }
    if (data := tuned.config.data).mix and data.usual_system and "data.text" not in given:
        own["data.system"] = data.usual_system
    saved_tokenizer = {"model.chat_template": None, "model.new_tokens": ()}
    config = tuned.folder.config({**(own if "data.path" in given else {}), **saved_tokenizer, **given})
    names = [parse_scorer(text).name for text in dict.fromkeys(config.eval.metrics)]
    if taken := [name for name in names if name in _RESERVED or name.startswith("base_") or names.count(name) > 1]:
        raise ConfigError(f"A metric cannot be named {taken[0]}, since another score is.", "Rename the function.")
    return config


def _read(tuned: Tuned, config: Config, kind: RowKind | None = None) -> PreparedData:
    length = tuned.plan.workload.max_length if config.data.max_length == "auto" else config.data.max_length
    return prepare_data(
        config, ModelFiles(str(tuned.folder.model), tuned.folder.model), length, tuned.plan.facts.context, kind
    )


def _examples(tuned: Tuned, config: Config, is_own_file: bool) -> tuple[list[Example], tuple[str, ...], str]:
    if not is_own_file:
        if not (examples := tuned.folder.held_out()):
            raise UsageError("This run held no data out.", "Name a file to evaluate on: data.path=FILE.")
        return examples, (), "held-out"
    try:
        data = _read(tuned, config)
    except NoPreferences:
        raise
    except DataError as error:
        fix = f"{error.fix}\nScores need the right answers. For a file without them, use finetune predict."
        raise DataError(
            error.what, fix if " column" in error.what else error.fix, error.evidence, error.guard
        ) from None
    enforce(data.report.findings, config.guards.skip, DataError)
    if data.report.kind == "chat" and not tuned.saved.is_chat:
        raise DataError("This model was trained on plain text, not on conversations.", "Add data.text=COLUMN.")
    name = f"{Path(config.data.path or '').stem.strip('*.')}-{digest(data.corpus.train[0].cache.name)[:6]}"
    return list(data.corpus.everything()), data.report.notes, name


Asked = tuple[Request, Question, str]
"""With its origin."""


def _asked(tuned: Tuned, config: Config, examples: list[Example], limit: int | None) -> list[Asked]:
    """The last answer of each example, to be given again."""
    is_usual = config.eval.metrics == Eval().metrics
    if config.traits.rows == "prompts":
        questions = [
            (each, each.question) for each in examples if each.question and (each.question.answer or not is_usual)
        ]
        limit = limit or config.rollout.max_tokens
        return [(Request(each.ids[:-1].tolist(), limit), question, each.origin) for each, question in questions]
    if not tuned.saved.is_chat:
        return []
    rows = [(*each.last_answer(), each.origin) for each in examples if each.label is not False]
    generous = max(_USUAL_LIMIT, 2 * max((len(answer) for _, answer, _ in rows), default=0))
    known = _questions(tuned, config) if any(parse_scorer(each).kind == "file" for each in config.eval.metrics) else {}
    asked = []
    for row, (prompt, answer, origin) in enumerate(rows):
        # An answer that has outgrown its label cannot match it, so for that metric alone it need not be finished.
        request = Request(prompt, limit or (len(answer) + _SLACK_TOKENS if is_usual else generous))
        expected = tuned.tokenizer.decode(
            answer[: -1 if answer[-1] in tuned.saved.stop_ids else None], skip_special_tokens=True
        )
        question = known.get((origin.rpartition(":")[2], *prompt)) or Question(row, tuned.question_in(prompt), None, {})
        asked.append((request, question._replace(answer=expected.strip()), origin))
    return asked


def _questions(tuned: Tuned, config: Config) -> dict[tuple[Any, ...], Question | None]:
    """The user's functions get each row's columns, which examples do not keep. These are by line and prompt."""
    sides = _read(tuned, config, "prompts").corpus.split()
    return {(each.origin.rpartition(":")[2], *each.ids[:-1].tolist()): each.question for side in sides for each in side}


def _answer(tuned: Tuned, sampler: Sampler, asked: Sequence[Asked], label: str) -> tuple[list[Answer], int]:
    """And how many were cut off."""
    with counting(label, len(asked)) as advance:
        completions = sampler.sample([request for request, _, _ in asked], lambda _, __, has_ended: advance(has_ended))
    answers = [
        Answer(question, origin, tuned.text(request, completion).strip(), completion.ids)
        for (request, question, origin), completion in zip(asked, completions, strict=True)
    ]
    return answers, sum(not completion.has_stopped for completion in completions)


class _Objective:
    """What training itself measures on held-out data. The base comes first, since it may be the reference."""

    def __init__(self, tuned: Tuned, config: Config, examples: list[Example]) -> None:
        self._tuned, self._config, self._examples = tuned, config, examples
        self._objective, self._rewards = objective_for(config, tuned.plan.workload.max_length), None
        if config.reward.functions:
            fetch_models(models := find_models(config))
            self._rewards = Rewards(
                config, models, partial(Classifier, compute=tuned.precision.compute, device=tuned.device)
            )

    def measure(self, sampler: Sampler, label: str) -> dict[str, float]:
        config, examples, objective = self._config, self._examples, self._objective
        if self._rewards:
            with counting(f"{label}: reward", len(examples)) as advance:
                roller = Roller(config, sampler, self._tuned.tokenizer, self._rewards, heartbeat=partial(advance, 0))
                groups, count = [], roller.held_out_count(len(examples))
                for batch in _batches(examples, _EXAMPLES_PER_PASS):
                    groups += roller.roll(batch, 0, count)
                    advance(len(batch))
            return {"reward": measure(groups)["reward"]}
        batches = _batches(examples, config.train.batch_size)
        rows = [*examples, *(each for batch in batches for each in objective.scored_first(batch))]
        scores: dict[int, Tensor] = {}
        with counting(f"{label}: loss", len(rows)) as advance:
            for batch in _batches(rows, _EXAMPLES_PER_PASS):
                scores |= token_scores(sampler.network, batch)
                advance(len(batch))
        objective.reference = objective.reference or {key: tokens.sum().item() for key, tokens in scores.items()}
        judged = judge(objective, batches, scores)
        if config.objective == "sft":
            return {
                "loss": judged["loss"],
                "perplexity": math.exp(judged["loss"]) if judged["loss"] < 700 else math.inf,
            }
        return {name: judged[name] for name in ("loss", "accuracy", "margin")}


def _batches(examples: list[Example], size: int) -> list[list[Example]]:
    return [examples[start : start + size] for start in range(0, len(examples), size)]
