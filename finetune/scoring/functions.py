"""The user's own functions, called as trl calls them: `f(prompts, completions, completion_ids, **columns)`."""

from __future__ import annotations

import asyncio
import copy
import inspect
import math
import re
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from finetune.common.errors import ConfigError, ScoringError, suggest
from finetune.common.files import expanded, redact
from finetune.config.values import Scorer
from finetune.data.rows.conversations import Message
from finetune.data.rows.prompts import Question
from finetune.data.tokens.replies import Reply
from finetune.scoring import modules

_SHOWN = 600


class Answer(NamedTuple):
    question: Question
    origin: str
    reply: Reply
    ids: list[int]
    messages: list[Message] | None = None
    """Of an episode: all of the model's turns and the tools' results. `reply` is the last."""
    environment: Any = None

    @property
    def text(self) -> str:
        return self.reply.content


class Position(NamedTuple):
    """How far training has come."""

    updates: int = 0
    steps: int = 0
    steps_per_epoch: int = 1


Scores = list[float | None]


def file_of(scorer: Scorer) -> Path:
    if not (path := expanded(scorer.source).absolute()).is_file():
        fix = f"Check the path; it is relative to {Path.cwd()}."
        raise ConfigError(f"There is no file {scorer.source}, which should hold the function {scorer.name}.", fix)
    return path


def load_function(scorer: Scorer) -> Callable[..., Any]:
    """Runs the file."""
    if not callable(found := load_name(scorer)):
        raise ConfigError(f"{scorer} is no function.", "Name one that scores answers.")
    return found  # type: ignore[no-any-return]


def load_name(scorer: Scorer) -> Any:
    path = file_of(scorer)
    try:
        names = vars(modules.import_file(path))
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{path} fails as it is loaded.", "Mend it.", trace(error)) from None
    if scorer.name not in names:
        own = [name for name, value in names.items() if inspect.isfunction(value) or inspect.isclass(value)]
        raise ConfigError(f"{path} has no function {scorer.name}.", suggest(scorer.name, own))
    return names[scorer.name]


def call(function: Callable[..., Any], name: str, answers: Sequence[Answer], at: Position | None = None) -> Scores:
    """One number or None for each answer. Anything else raises ScoringError, which names the answer to blame."""
    state = at or Position()
    try:
        returned = _invoke_in_its_form(function, answers, state)
    except (Exception, SystemExit) as error:
        answer, detail = _culprit(function, answers, state), trace(error)
        if isinstance(error, TypeError | AttributeError):  # most often, it was written for the other form
            is_text = isinstance(answer.question.prompt, str) and answer.messages is None
            detail += f"\neach completion is {'a string, as the data has no' if is_text else 'a list of'} messages"
        raise blame(name, "raised an exception", answer, detail) from None
    returned = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(returned, list | tuple) or len(returned) != len(answers):
        found = f"{len(returned)} values" if isinstance(returned, list | tuple) else f"a {type(returned).__name__}"
        raise blame(
            name,
            f"returned {found} for {len(answers)} samples",
            answers[0],
            "it must return a list with one number or None for each",
        )
    return [checked(name, value, answer) for value, answer in zip(returned, answers, strict=True)]


def checked(name: str, value: Any, answer: Answer) -> float | None:
    if value is None:
        return None
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, str) and math.isfinite(value):
            return float(value)
    raise blame(name, f"returned {value!r:.40}", answer, "a score must be a finite number, or None")


def blame(name: str, what: str, answer: Answer, detail: str) -> ScoringError:
    text = (
        answer.text if len(answer.text) <= _SHOWN else f"{answer.text[: _SHOWN // 2]} […] {answer.text[-_SHOWN // 2 :]}"
    )
    evidence = f"row {answer.question.row} ({answer.origin}), sample {text!r}\n{detail}"
    return ScoringError(f"The function {name} {what}.", "Mend the function.", evidence)


def _invoke_in_its_form(function: Callable[..., Any], answers: Sequence[Answer], state: Position) -> Any:
    """A table's prompts and completions are strings, and most of trl's functions index them as messages."""
    try:
        return _invoke(function, answers, state)
    except TypeError as error:
        if "string indices" not in str(error):
            raise
    return _invoke(function, answers, state, as_messages=True)


def _checks_reasoning(function: Callable[..., Any]) -> bool:
    """trl gives a function the whole sample, and these would find nothing in the answer alone."""
    constants = getattr(getattr(function, "__code__", None), "co_consts", ())
    has_pattern = any(isinstance(each, str) and re.match(r"(?s)\^?<think>.*</think>", each) for each in constants)
    return has_pattern or str(getattr(function, "__module__", "")).startswith("trl.")


def _trainer_state(at: Position) -> Any:
    from transformers import TrainerState

    epochs = math.ceil(at.steps / at.steps_per_epoch)
    return TrainerState(
        global_step=at.updates, max_steps=at.steps, epoch=at.updates / at.steps_per_epoch, num_train_epochs=epochs
    )


def _invoke(function: Callable[..., Any], answers: Sequence[Answer], state: Position, as_messages: bool = False) -> Any:
    is_whole = _checks_reasoning(function)

    def prompt(answer: Answer) -> Any:
        given = answer.question.prompt
        wants_messages = as_messages or answer.messages is not None
        return [{"role": "user", "content": given}] if wants_messages and isinstance(given, str) else given

    def completion(answer: Answer) -> Any:
        if answer.messages is not None:
            return answer.messages
        reply = replace(answer.reply, content=answer.reply.text, reasoning="") if is_whole else answer.reply
        return reply.content if isinstance(prompt(answer), str) else [reply.as_message()]

    names = dict.fromkeys(name for answer in answers for name in answer.question.columns if name != "prompt")
    offered: dict[str, Any] = {name: [answer.question.columns.get(name) for answer in answers] for name in names}
    offered |= {
        "prompts": list(map(prompt, answers)),
        "completions": list(map(completion, answers)),
        "completion_messages": [answer.reply.as_message() for answer in answers],
        "completion_texts": [answer.reply.text for answer in answers],
        "completion_ids": [answer.ids for answer in answers],
    }
    offered = copy.deepcopy(offered) | {
        "trainer_state": _trainer_state(state),
        "log_metric": _ignore,
        "log_extra": _ignore,
    }
    if answers[0].environment is not None:
        offered["environments"] = [answer.environment for answer in answers]
    parameters = inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        offered = {name: value for name, value in offered.items() if name in parameters}
    lacking = [
        name
        for name, each in parameters.items()
        if each.default is each.empty
        and name not in offered
        and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    ]
    if lacking:
        raise TypeError(f"it takes {lacking[0]!r}, and the data has no such column. {suggest(lacking[0], names)}")
    return awaited(function(**offered))


def awaited(value: Any) -> Any:
    if not inspect.iscoroutine(value):
        return value
    return asyncio.run_coroutine_threadsafe(value, event_loop("finetune-reward")).result()


@cache
def event_loop(thread_name: str) -> asyncio.AbstractEventLoop:
    """One for good, since clients and semaphores stay bound to it. A notebook's own thread already runs another."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=thread_name, daemon=True).start()
    return loop


def _culprit(function: Callable[..., Any], answers: Sequence[Answer], state: Position) -> Answer:
    """The first answer on which it raises by itself."""
    for answer in answers:
        try:
            _invoke_in_its_form(function, [answer], state)
        except (Exception, SystemExit):
            return answer
    return answers[0]


def _ignore(*_: Any, **__: Any) -> None:
    """trl's functions for logging from inside a reward."""


def trace(error: BaseException) -> str:
    """From the user's first frame on."""
    summary = traceback.TracebackException.from_exception(error)
    own = [frame for frame in summary.stack if Path(frame.filename).parent != Path(__file__).parent]
    summary.stack = traceback.StackSummary.from_list(own[-8:])
    return redact("".join(summary.format()).strip())[-3000:]
