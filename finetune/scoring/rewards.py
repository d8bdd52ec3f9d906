"""`reward.functions`: where each comes from, and their weighted sum for each sample."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from finetune.common.errors import ConfigError, listing, suggest
from finetune.common.files import digest
from finetune.common.hub import ModelFiles, fetch_weights, locate
from finetune.common.stored import read_record
from finetune.config.schema import NAME_A_REWARD, Config
from finetune.config.values import Scorer, parse_scorer
from finetune.scoring.callables import source_digest
from finetune.scoring.checks import check
from finetune.scoring.functions import (
    Answer,
    Position,
    Scores,
    awaited,
    blame,
    call,
    checked,
    file_of,
    load_function,
    trace,
)
from finetune.scoring.modules import refuse_namesakes

# A function that hangs is stopped before the parent would end the ranks, so that the run can still be saved.
_SHARE_OF_STALL = 0.8

Classify = Callable[[Sequence[Any]], list[float]]
LoadClassifier = Callable[[Path, int | None], Classify]
"""From a model's folder and its label's index."""


class RewardModel(NamedTuple):
    files: ModelFiles
    label: int | None


class Scored(NamedTuple):
    reward: float | None
    """None if no function applies to the sample."""
    parts: dict[str, float | None]


def find_models(config: Config) -> dict[str, RewardModel]:
    """By their entry in `reward.functions`, without their weights."""
    scorers = {text: parse_scorer(text) for text in config.reward.functions}
    return {text: _find_model(scorer) for text, scorer in scorers.items() if scorer.kind == "model"}


def identify(config: Config, models: Mapping[str, RewardModel]) -> list[str]:
    """By content, wherever that is kept. No code is run."""

    def identity(text: str) -> str:
        scorer = parse_scorer(text)
        if scorer.kind == "model":
            files, label = models[text]
            return f"model {files.commit or digest(files.digests())}, label {label}"
        return f"{scorer.name} in {source_digest(file_of(scorer))}" if scorer.kind == "file" else text

    scorers = map(parse_scorer, config.reward.functions)
    refuse_namesakes([file_of(scorer) for scorer in scorers if scorer.kind == "file"])
    return list(map(identity, config.reward.functions))


def fetch_models(models: Mapping[str, RewardModel]) -> None:
    for model in models.values():
        fetch_weights(model.files)


def _find_model(scorer: Scorer) -> RewardModel:
    files = locate(scorer.source)
    settings = read_record(files.folder / "config.json", "Download it again.", dict)
    if not any(name.endswith("ForSequenceClassification") for name in settings.get("architectures") or ()):
        what = f"{scorer.source} is neither a classifier nor a reward model."
        raise ConfigError(
            what,
            "Name a model whose class ends in ForSequenceClassification.",
            f"it is {settings.get('architectures')}",
        )
    unnamed = {index: f"LABEL_{index}" for index in range(settings.get("num_labels", 2))}
    labels = {str(name): int(index) for index, name in (settings.get("id2label") or unnamed).items()}
    if not scorer.name and len(labels) > 1:
        fix = f"Add the one to reward, as in {scorer}:{list(labels)[-1]}"
        raise ConfigError(f"{scorer.source} has several labels.", fix, listing(list(labels)))
    label = {name.casefold(): index for name, index in labels.items()}.get(scorer.name.casefold())
    if scorer.name and label is None:
        raise ConfigError(f"{scorer.source} has no label {scorer.name}.", suggest(scorer.name, labels))
    return RewardModel(files, label)


class Rewards:
    """Making one runs the user's files, and loads the reward models."""

    def __init__(
        self, config: Config, models: Mapping[str, RewardModel], load: LoadClassifier, environment: type | None = None
    ) -> None:
        self._functions: dict[str, Callable[[Sequence[Answer], Position], Scores]] = {}
        self.patience_seconds = _SHARE_OF_STALL * 60 * config.guards.stall_minutes
        if "stall" in config.guards.skip:
            self.patience_seconds = 0
        self._weights = list(config.reward.weights or [1.0] * len(config.reward.functions))
        for place, text in enumerate(config.reward.functions):
            scorer = parse_scorer(text)
            name = scorer.name or Path(scorer.source).name
            name += f"_{place}" * (name in self._functions)
            if scorer.kind == "model":
                self._functions[name] = _by_model(name, load(models[text].files.folder, models[text].label))
            else:
                self._functions[name] = _by_check(scorer) if scorer.kind == "built_in" else _by_file(scorer)
        if environment and hasattr(environment, "get_reward"):
            self._functions[environment.__name__] = partial(call, _environments_rewards, "get_reward")
            self._weights.append(1)
        if not self._functions:
            raise ConfigError(f"objective={config.objective} needs a reward.", NAME_A_REWARD)
        if config.miniature:  # random weights earn no real reward, and then no step would have a gradient
            self._functions["made_up"] = lambda answers, *_: [sum(answer.ids) % 10 / 10 for answer in answers]
            self._weights.append(1)

    @property
    def names(self) -> list[str]:
        return list(self._functions)

    def score(self, answers: Sequence[Answer], at: Position | None = None) -> list[Scored]:
        """Raises ScoringError."""
        if not answers:
            return []
        columns = []
        for name, function in self._functions.items():
            with _time_limit(name, self.patience_seconds, answers[0]):
                columns.append(function(answers, at or Position()))
        scored = []
        for values in zip(*columns, strict=True):
            terms = [weight * value for weight, value in zip(self._weights, values, strict=True) if value is not None]
            scored.append(Scored(sum(terms) if terms else None, dict(zip(self._functions, values, strict=True))))
        return scored


class _TimeIsUp(BaseException):
    """No `except Exception` in the user's code catches it."""


@contextmanager
def _time_limit(name: str, seconds: float, answer: Answer) -> Iterator[None]:
    """By a signal, since that also ends a wait. SIGALRM is left to the function, which may time its own work."""
    if not seconds or threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        raise _TimeIsUp

    before = signal.signal(signal.SIGVTALRM, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGVTALRM))
    timer.daemon = True
    timer.start()
    try:
        yield
    except _TimeIsUp as error:
        detail = f"{trace(error)}\nif it needs longer, raise guards.stall_minutes"
        raise blame(name, f"did not return within {seconds:.0f} s", answer, detail) from None
    finally:
        timer.cancel()
        signal.signal(signal.SIGVTALRM, before)


def _environments_rewards(environments: list[Any]) -> list[Any]:
    return [awaited(environment.get_reward()) for environment in environments]


def _by_check(scorer: Scorer) -> Callable[..., Scores]:
    return lambda answers, *_: [check(scorer.name, answer.reply, answer.question) for answer in answers]


def _by_file(scorer: Scorer) -> Callable[..., Scores]:
    function = load_function(scorer)
    return lambda answers, at: call(function, scorer.name, answers, at)


def _by_model(name: str, classify: Classify) -> Callable[..., Scores]:
    def whole(answer: Answer) -> Any:
        prompt = answer.question.prompt
        if answer.question.is_continued:
            return f"{prompt}{answer.text}"
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return [*turns, {"role": "assistant", "content": answer.text}]

    def score(answers: Sequence[Answer], _: Position) -> Scores:
        values = classify(list(map(whole, answers)))
        return [checked(name, value, answer) for value, answer in zip(values, answers, strict=True)]

    return score
