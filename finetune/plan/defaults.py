"""The settings that follow the job: epochs, batch size and rate, and when held-out data is scored.

They depend on the model's size, the method and the number of examples, and never on the hardware. The rules are for
supervised tuning, and docs/results.md has the measurements behind them. Other objectives keep their published values.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from finetune.common.display import count
from finetune.common.errors import ConfigError
from finetune.config.schema import Config
from finetune.data.tokens.vision import SMALLEST_AUTO
from finetune.plan.facts import Workload
from finetune.plan.schema import Plan
from finetune.scoring.verdict import Verdict

# Below each number of examples: the epochs, and the batch size.
_BY_EXAMPLES = ((200, 4, 4), (1000, 4, 8), (5000, 2, 16), (math.inf, 1, 16))

# A small model takes this many times the published rate. The factor falls evenly to 1 between these two sizes.
_SMALL_MODEL_FACTOR = 5
_SMALL, _LARGE = 2e8, 6.5e9
_MEASURED_ALPHA = 32
_LONG_RUN = 1000
LENGTH_EXPONENT = 0.3
"""The best rate falls as this power of a run's length (Bjorck et al., arXiv 2409.19913)."""

_MOST_EVALUATIONS = 8
# A default split is scored on a tenth as many examples as the run trains on, but on at least this many.
_FEWEST_SCORED = 32
# A third of this is one step for each of three trials.
_FEWEST_STEPS_TO_SEARCH = 9
HIGHEST_RATE = 1e-2
"""Any higher one destroys a model."""


class Chosen(NamedTuple):
    config: Config
    """With a value in place of each `auto` that is decided here."""
    reasons: dict[str, str]


def choose_settings(config: Config, parameters: int, workload: Workload, fraction: float, held_out: int) -> Chosen:
    """`fraction` is the share of the data that was split off, and `held_out` counts the examples that are held out."""
    epochs, batch_size, why = _epochs_and_batch_size(config, workload.examples)
    values: dict[str, Any] = {"data.eval_fraction": fraction} if workload.examples else {}
    reasons = {}
    for name, value in (("epochs", epochs), ("batch_size", batch_size)):
        given = getattr(config.train, name)
        if given == "auto":
            values[f"train.{name}"] = value
            reasons[name] = f"{value}: {why}"
        else:
            reasons[name] = f"{given:g}: as requested"
    if config.train.max_steps:
        values["train.epochs"] = 1 if config.train.epochs == "auto" else config.train.epochs
        del reasons["epochs"]

    steps_per_epoch, steps = workload.steps(config.updated(values))
    rate, why = usual_rate(config, parameters, steps)
    if config.train.lr == "auto":
        values["train.lr"] = rate
        reasons["lr"] = f"{rate:g}: {why}"
    elif config.train.lr == "search":
        reasons["lr"] = f"searched for by short trials, from {rate:g}: {why}"
    else:
        reasons["lr"] = f"{config.train.lr:g}: as requested"

    if steps_per_epoch and steps:
        _refuse_without_held_out(config, held_out, steps)
        values |= _evaluations(config, held_out, steps_per_epoch, steps)
        trained = steps * values.get("train.batch_size", config.batch_size)
        scored = max(trained // 10, _FEWEST_SCORED)
        if config.data.eval_fraction == "auto" and fraction and not config.eval.max_examples and scored < held_out:
            values["eval.max_examples"] = scored
    chosen = config.updated(values)
    if steps:
        reasons["held_out"] = _describe_held_out(chosen, held_out)
    return Chosen(chosen, reasons)


def usual_rate(config: Config, parameters: int, steps: int | None) -> tuple[float, str]:
    """The rate of `train.lr=auto`, and the reason for it."""
    published = config.published_learning_rate
    if not config.traits.follows_job:
        return published, f"the usual rate for {config.objective}"
    if parameters >= _LARGE:
        return published, "the published rate for a model of 7B or more"

    smallness = min(math.log(_LARGE / parameters) / math.log(_LARGE / _SMALL), 1)
    factor = _SMALL_MODEL_FACTOR**smallness
    why = "a smaller model takes a higher rate"
    if steps and steps > _LONG_RUN:
        factor *= (_LONG_RUN / steps) ** LENGTH_EXPONENT
        why += ", and a long run a lower one"
    alpha = config.lora.alpha * (math.sqrt(config.lora.r) if config.lora.rslora else 1)
    if config.method != "full" and alpha > _MEASURED_ALPHA:
        factor *= _MEASURED_ALPHA / alpha
        why += ", and an adapter with a larger scale a lower one"
    return float(f"{published * max(factor, 1):.1g}"), why


def settings_to_try(verdict: Verdict, config: Config, plan: Plan) -> dict[str, Any]:
    """What to change after this verdict. Nothing, if the model is good, or if it is the data that needs a look."""
    assert plan.steps and plan.steps_per_epoch and plan.workload.examples
    rate = plan.learning_rate
    usual, _ = usual_rate(config, plan.facts.parameters, plan.steps)
    if verdict.status == "worse":
        has_overfit = config.traits.follows_job and plan.steps > plan.steps_per_epoch and rate <= usual
        if has_overfit and not config.eval.keep_best:
            return {"eval.keep_best": "auto"}
        return {"train.lr": float(f"{min(rate / 3, usual):.1g}")}
    if verdict.status not in ("undertrained", "no_gain"):
        return {}

    if verdict.uses_images is False and config.data.image_size != "auto" and config.data.image_size < SMALLEST_AUTO:
        return {"data.image_size": 2 * config.data.image_size}
    epochs, batch_size, _ = _epochs_and_batch_size(config, plan.workload.examples)
    usual_steps = epochs * math.ceil(plan.workload.examples / batch_size)
    if rate * plan.steps < usual * usual_steps / 2:  # it has come less than half as far as the defaults would take it
        no_limit = {"train.max_steps": None} if config.train.max_steps else {}
        return {**no_limit, "train.epochs": "auto", "train.batch_size": "auto", "train.lr": "auto"}
    if verdict.status == "undertrained":
        return {"train.max_steps": 2 * plan.steps} if config.train.max_steps else {"train.epochs": 2 * config.epochs}
    if verdict.metric == "reward":
        return {"train.lr": min(float(f"{3 * rate:.1g}"), HIGHEST_RATE)}
    may_search = config.train.lr != "search" and plan.steps >= _FEWEST_STEPS_TO_SEARCH
    return {"train.lr": "search"} if may_search and verdict.metric != "accuracy" else {}


def _epochs_and_batch_size(config: Config, examples: int | None) -> tuple[int, int, str]:
    _, epochs, batch_size = _BY_EXAMPLES[-1]
    if not config.traits.follows_job:
        return epochs, batch_size, f"the usual value for {config.objective}"
    if examples is None:
        return epochs, batch_size, "the value for much data, since none was measured"
    limit, epochs, batch_size = next(rule for rule in _BY_EXAMPLES if examples < rule[0])
    if limit == math.inf:
        return epochs, batch_size, f"{count(examples, 'example')} give enough steps in one pass"
    return epochs, batch_size, f"one pass over {count(examples, 'example')}, 16 at a time, would be too few steps"


def _evaluations(config: Config, held_out: int, steps_per_epoch: int, steps: int) -> dict[str, Any]:
    """A run can overfit only once it repeats its data. It is then scored after each epoch, to keep its best weights."""
    settings = config.eval
    may_overfit = held_out > 0 and config.traits.follows_job and steps > steps_per_epoch
    if settings.every or settings.per_epoch:
        return {"eval.keep_best": False} if settings.keep_best == "auto" and not may_overfit else {}
    if not (may_overfit and settings.keep_best):
        return {}
    epochs_between = math.ceil(steps / steps_per_epoch / _MOST_EVALUATIONS)
    return {"eval.per_epoch": 1} if epochs_between == 1 else {"eval.every": epochs_between * steps_per_epoch}


def _refuse_without_held_out(config: Config, held_out: int, steps: int) -> None:
    """The schema refuses most such jobs, but cannot know that `auto` holds nothing out of a few rows."""
    needs = {
        "train.lr=search": config.train.lr == "search",
        "eval.keep_best": config.eval.keep_best is True,
        "eval.patience": config.eval.patience,
    }
    for key, is_set in needs.items():
        if is_set and not held_out:
            raise ConfigError(f"{key} needs held-out data.", "Set data.eval_fraction or data.eval_path.")
    if config.train.lr == "search" and steps < _FEWEST_STEPS_TO_SEARCH:
        what = f"A run of {count(steps, 'step')} is too short for train.lr=search, whose trials get a third of it."
        raise ConfigError(what, "Train for longer, or compare whole runs: finetune -m train.lr=1e-4,3e-4,1e-3")


def _describe_held_out(config: Config, held_out: int) -> str:
    if not held_out:
        return "none, so the run cannot tell whether the model has learned; data.eval_fraction holds some out"
    text = count(held_out, "example")
    if config.eval.max_examples and config.eval.max_examples < held_out:
        text += f", of which the run scores {config.eval.max_examples:,}"
    if config.eval.may_go_back:
        text += "; if the run overfits, its best weights are kept"
    return text
