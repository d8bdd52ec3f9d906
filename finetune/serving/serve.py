"""`finetune serve`: the socket, the key, and the server's life from start to stop."""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any, Self

from finetune.common.errors import FinetuneError, UsageError, missing_extra
from finetune.common.rendezvous import LOOPBACK
from finetune.run.folder import RunFolder

KEY = "FINETUNE_API_KEY"
_MOST_CONNECTIONS = 256


class Listening:
    """It answers from the moment that it is made, until `stop` or the end of a `with` block."""

    _thread: threading.Thread
    _stack: ExitStack

    def wait(self) -> None:
        self._thread.join()

    def stop(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class Server(Listening):
    def __init__(
        self, folders: Sequence[RunFolder], overrides: Mapping[str, Any], host: str, port: int, free: bool
    ) -> None:
        """With `free`, a classifier writes any text, as other models do."""
        self._free = free
        require_server("finetune serve")
        key = os.environ.get(KEY) or None
        if host not in LOOPBACK and not key:
            what = f"On {host}, other machines could use the model, so a key is needed."
            raise UsageError(what, f"Set {KEY} to a long secret, which clients then give as their API key.")
        runs = _by_name(folders)
        self.model = next(iter(runs))
        self.models: list[str] = []
        """The names that a request's `model` chooses from."""
        with ExitStack() as stack:
            listener = stack.enter_context(listen_on(host, port))  # first, since a model takes long to load
            self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
            self._start(stack, runs, overrides, key, listener)
            self._stack = stack.pop_all()

    def __repr__(self) -> str:
        return f"Serving {', '.join(self.models)} at {self.url}"

    def _start(
        self,
        stack: ExitStack,
        runs: Mapping[str, RunFolder],
        overrides: Mapping[str, Any],
        key: str | None,
        listener: socket.socket,
    ) -> None:
        from finetune.inference.tuned import Tuned
        from finetune.serving.batcher import Batcher
        from finetune.serving.models import serving
        from finetune.serving.openai_api import make_app

        tuned = {name: Tuned(folder, overrides) for name, folder in runs.items()}
        models = stack.enter_context(serving(tuned, self._free))
        self.models = list(models)
        batcher = Batcher(list(models.values()))
        self._thread = run_app(stack, make_app(models, batcher, key), listener)
        stack.callback(batcher.stop)  # first of all, so that no answer keeps the server waiting


def run_app(stack: ExitStack, app: Any, listener: socket.socket) -> threading.Thread:
    """Answer on a thread of its own, from now until the stack is closed."""
    import uvicorn

    quiet: dict[str, Any] = {"log_config": None, "log_level": "critical", "access_log": False}
    config = uvicorn.Config(app, limit_concurrency=_MOST_CONNECTIONS, timeout_graceful_shutdown=1, **quiet)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    stack.callback(thread.join)
    stack.callback(setattr, server, "should_exit", True)
    while not server.started:
        if not thread.is_alive():
            raise FinetuneError("The server did not start.", "Run finetune doctor.")
        time.sleep(0.01)
    return thread


def require_server(feature: str) -> None:
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise missing_extra(feature, "serve")


def _by_name(folders: Sequence[RunFolder]) -> dict[str, RunFolder]:
    """Each is named after its folder, and after as many of the folders above that as it takes to tell them apart."""

    def name_of(folder: RunFolder, depth: int) -> str:
        path = "/".join(folder.path.absolute().parts[1:][-depth:])
        return f"{path}-{folder.checkpoint.name}" if folder.checkpoint else path

    for depth in range(1, max(len(folder.path.absolute().parts) for folder in folders)):
        named = {name_of(folder, depth): folder for folder in folders}
        if len(named) == len(folders):
            return named
    raise UsageError("A run is given twice.", "Name each once.")


def listen_on(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        raise UsageError(
            f"Port {port} of {host} cannot be used.", "Choose another --port, or check --host.", str(error)
        ) from None
    return listener
