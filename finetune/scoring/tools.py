"""`rollout.tools`: the user's functions, and at most one class whose methods are tools, called as trl calls them.

Each call runs in a thread of its own. Whatever goes wrong with it becomes its result, for the model to read.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import copy
import ctypes
import inspect
import json
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from typing import Any, NamedTuple, TextIO

from finetune.common.errors import ConfigError
from finetune.common.files import redact
from finetune.config.schema import Config
from finetune.config.values import parse_scorer
from finetune.data.rows.blocks import Tool
from finetune.data.tokens.replies import Call
from finetune.scoring.callables import source_digest
from finetune.scoring.functions import event_loop, file_of, load_name
from finetune.scoring.modules import refuse_namesakes

# An environment's methods that are not tools.
_HOOKS = ("reset", "get_reward")
_THREAD_NAME = "finetune-tool"


class Result(NamedTuple):
    name: str
    text: str
    has_failed: bool = False
    was_run: bool = True
    """False if the call was malformed, or had an unknown name or wrong arguments."""

    @classmethod
    def error(cls, name: str, message: str, was_run: bool = False) -> Result:
        return cls(name, str({"error": message}), True, was_run)


def identify_tools(config: Config) -> list[str]:
    """By content, wherever that is kept. No code is run."""
    entries = list(map(parse_scorer, config.rollout.tools))
    refuse_namesakes(list(map(file_of, entries)))
    return [f"{entry.name} in {source_digest(file_of(entry))}" for entry in entries]


class Toolbox:
    """Making one runs the user's files."""

    def __init__(self, config: Config) -> None:
        self._seconds = config.rollout.tool_seconds
        self.functions: dict[str, Callable[..., Any]] = {}
        self.environment: type | None = None
        self._methods: list[str] = []
        self.schemas: list[Tool] = []
        for entry in map(parse_scorer, config.rollout.tools):
            with redirect_stdout(sys.stderr):  # the answers may be going into a pipe
                found = load_name(entry)
            for tool in found if isinstance(found, list | tuple) else [found]:
                self._add(tool, str(entry))
        if not self.schemas:
            raise ConfigError("rollout.tools holds no tool.", "Name a function, or a class with a public method.")

    @property
    def has_reward(self) -> bool:
        return hasattr(self.environment, "get_reward")

    def begin(self, row: Mapping[str, Any]) -> Running:
        """Make a fresh environment for this row. The value is that, and what its `reset` adds to the prompt."""

        def make() -> tuple[Any, str]:
            assert self.environment
            environment = self.environment()
            if not hasattr(environment, "reset"):
                return environment, ""
            parameters = inspect.signature(environment.reset).parameters
            takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
            given = {name: value for name, value in row.items() if takes_all or name in parameters}
            return environment, str(_finished(environment.reset(**copy.deepcopy(given)), self._seconds) or "")

        return Running(make, self._seconds)

    def run(self, calls: Sequence[Call], environment: Any) -> list[Result]:
        """The calls of one turn, side by side. An environment has a state, so its own go in the order of writing."""
        started: list[Running | Result] = []
        for call in calls:
            name = call["function"]["name"]
            started.append(self._start(name, call["function"]["arguments"], environment))
            if name in self._methods and isinstance(started[-1], Running):
                started[-1].wait()
        return [
            each if isinstance(each, Result) else self._result(call["function"]["name"], each)
            for call, each in zip(calls, started, strict=True)
        ]

    def _start(self, name: str, arguments: Any, environment: Any) -> Running | Result:
        function = getattr(environment, name) if name in self._methods else self.functions.get(name)
        if function is None:
            return Result.error(name, f"Tool {name} not found.")
        try:
            inspect.signature(function).bind(**arguments)
        except TypeError as error:
            return Result.error(name, f"Wrong arguments for {name}: {error}")
        arguments = copy.deepcopy(arguments)  # the conversation keeps them as they were written
        return Running(lambda: str(_finished(function(**arguments), self._seconds)), self._seconds)

    def _result(self, name: str, running: Running) -> Result:
        running.wait()
        if error := running.error:
            return Result.error(name, redact(str(error)) or type(error).__name__, was_run=True)
        return Result(name, running.value)

    def _add(self, tool: Any, entry: str) -> None:
        if not callable(tool):
            raise ConfigError(f"{entry} is no tool.", "Name a function, a class, or a list of functions.")
        if not inspect.isclass(tool):
            self.functions[self._describe(tool, entry)] = tool
            return
        if self.environment:
            raise ConfigError("rollout.tools holds two classes.", "Put the methods of both into one.")
        self.environment = tool
        for name, method in inspect.getmembers(tool, inspect.isfunction):
            if not name.startswith("_") and name not in _HOOKS:
                self._methods.append(self._describe(method, entry))

    def _describe(self, function: Callable[..., Any], entry: str) -> str:
        """Adds its schema, and returns its name."""
        from transformers.utils.chat_template_utils import get_json_schema

        try:
            schema = json.loads(json.dumps(get_json_schema(function)))
        except Exception as error:  # a type hint may fail in any way
            name = getattr(function, "__name__", entry)
            fix = "Give each argument a type hint, and describe it in the docstring under a line that reads Args:"
            raise ConfigError(f"The tool {name} cannot be described to the model.", fix, str(error)) from None
        name = str(schema["function"]["name"])
        if name in (*self.functions, *self._methods):
            raise ConfigError(f"Two tools are named {name}.", "Rename one.")
        self.schemas.append(schema)
        return name


class Running:
    """Some of the user's code, in a thread that is given up when its time is over."""

    def __init__(self, function: Callable[[], Any], seconds: float) -> None:
        self.value: Any = None
        self.error: BaseException | None = None
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._has_waited = False
        self._thread = threading.Thread(target=partial(self._run, function), name=_THREAD_NAME, daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Afterwards there is a `value` or an `error`."""
        if self._has_waited:
            return
        self._has_waited = True
        if concurrent.futures.wait([self._outcome], max(self._deadline - time.monotonic(), 0)).done:
            self.error = self._outcome.exception()
            self.value = None if self.error else self._outcome.result()
            return
        self.error = _time_is_up(self._seconds)
        # An endless loop would otherwise go on taking turns with the sampler. A wait ends only when it returns.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(SystemExit)
        )

    def _run(self, function: Callable[[], Any]) -> None:
        try:
            self._outcome.set_result(function())
        except BaseException as error:  # also from sys.exit()
            self._outcome.set_exception(error)


def _finished(value: Any, seconds: float) -> Any:
    """What an `async` function returns in the end, or else the value itself."""
    if not inspect.iscoroutine(value):
        return value

    async def guarded() -> Any:
        try:
            return await value
        except SystemExit as error:  # it would end the loop that all of them share
            raise RuntimeError(str(error)) from None

    future = asyncio.run_coroutine_threadsafe(guarded(), event_loop(_THREAD_NAME))
    if not concurrent.futures.wait([future], seconds).done:
        future.cancel()
        raise _time_is_up(seconds)
    return future.result()


def _time_is_up(seconds: float) -> TimeoutError:
    return TimeoutError(f"There was no result within {seconds:g} seconds.")


class _WithoutTools:
    """A stream that drops what tools write to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return len(text) if threading.current_thread().name == _THREAD_NAME else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def tools_muted() -> Iterator[None]:
    """For the verbs that run in the user's terminal. In training, a tool's output goes to the rank's log."""
    out: Any = _WithoutTools(sys.stdout)
    err: Any = _WithoutTools(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        yield
