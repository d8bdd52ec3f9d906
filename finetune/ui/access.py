"""Who may use the page, which files it may read, and which keys it takes.

The token is in every address, and never in a cookie. A browser would send a cookie to every port of 127.0.0.1, and so
to the servers of a shared machine's other users.
"""

from __future__ import annotations

import os
import re
import secrets
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from finetune.common.errors import ConfigError, UsageError
from finetune.common.files import cache_folder, expanded
from finetune.config.keys import flatten
from finetune.config.values import METRICS, listed
from finetune.data.sources import listed_files
from finetune.run.listing import is_run

# Any port, since a tunnel may use another one than ours.
_OUR_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.I)
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Gate:
    """Stands before every address of the app."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        app = self._app
        if scope["type"] != "lifespan" and (reason := self._refusal(HTTPConnection(scope))):
            app = PlainTextResponse(reason, 403)
        await app(scope, receive, send_with_headers)

    def _refusal(self, request: HTTPConnection) -> str | None:
        host = request.headers.get("host", "")
        if not _OUR_HOST.fullmatch(host):
            return "This page answers only at 127.0.0.1. From another machine, use an SSH tunnel."
        if request.headers.get("origin") not in (None, f"http://{host}"):
            return "This page takes no request from another site."
        if not secrets.compare_digest(request.query_params.get("token", "").encode(), self._token.encode()):
            return "Open the address that finetune ui has printed, with its token. A restarted page has a new one."
        return None


class Roots(NamedTuple):
    """The two folders outside of which the page reads nothing."""

    runs: Path
    work: Path
    """The working directory, from which relative paths start."""

    def holds(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        return any(real.is_relative_to(root.resolve()) for root in self)

    def confined(self, path: Path) -> Path:
        if "\0" in str(path) or not self.holds(path):
            fix = "Upload it, start finetune ui in a folder that holds it, or use the command line."
            raise UsageError(f"{path} lies outside the runs' folder and the working directory.", fix)
        return path

    def data(self, name: str) -> Path:
        """A file, or a folder with all that it links to."""
        path = self.confined(self.work / expanded(name))
        if not os.path.exists(path):  # noqa: PTH110 (which takes a name that is too long)
            raise UsageError(f"There is no file or folder {name}.", "Choose one from the list, or upload one.")
        if path.is_dir():
            _, files = listed_files(str(path), lambda _: None)
            for file in files:
                self.confined(file)
        return path

    def image(self, name: str) -> Path:
        """An image that a table embeds has become a file in our cache."""
        return Path(name) if Path(name).parent == cache_folder("images") else self.confined(Path(name))

    def run(self, name: str) -> Path:
        """`name` is its path within the runs' folder. A hidden one is no run, so no upload can pass for one."""
        path = self.runs / name
        is_plain = not (Path(name).is_absolute() or any(part.startswith(".") for part in Path(name).parts))
        if not (is_plain and "\0" not in name and self.holds(path) and is_run(path)):
            raise UsageError(
                f"There is no run named {name} in {self.runs}.", "It may have been moved. Choose it under Runs."
            )
        return path

    def name_of(self, run: Path) -> str:
        return run.relative_to(self.runs).as_posix()

    def as_typed(self, path: Path) -> str:
        """For a command that runs in the working directory."""
        return str(path.relative_to(self.work) if path.is_relative_to(self.work) else path)


# A list of what is allowed, so that a new section is refused until someone has thought about it.
_SAFE_KEYS = re.compile(
    r"description|method|objective|precision|strategy|miniature|launch\.processes|model\.(name|revision|new_tokens)"
    r"|(lora|train|preference|teacher|eval|reward|guards)\.\w+|data\.(?!mix)\w+"
    r"|rollout\.(samples|max_tokens|temperature|kl)"
)
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def typed_settings(text: str) -> list[str]:
    """The words of a field for further settings, as a shell would split them."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise ConfigError("The further settings cannot be read.", "Close every quote.", str(error)) from None
    if "=" in words or "\0" in text:
        raise ConfigError("The further settings cannot be read.", "Write each as key=value, with no space around =.")
    return words


def check_keys(overrides: Mapping[str, Any], roots: Roots) -> None:
    """Refuse whatever would run code, send results away, or read outside the roots."""
    fix = "Use the command line for that."
    for key, value in overrides.items():
        if not _SAFE_KEYS.fullmatch(key):
            flatten({key: value}, "")  # a misspelt key gets its own error
            raise ConfigError(f"The page does not take {key}.", fix)
        if value is None:
            continue
        if key in ("reward.functions", "eval.metrics") and not set(listed(value)) <= set(METRICS):
            raise ConfigError(f"The page takes only built-in functions in {key}, since others run code.", fix)
        try:
            if key in ("data.path", "data.eval_path"):
                roots.data(value)
            elif key in ("model.name", "teacher.name"):
                path = roots.work / expanded(value)
                if os.path.lexists(path) or not _HUB_ID.fullmatch(value):
                    roots.confined(path)
        except UsageError as error:
            raise ConfigError(f"{key}: {error.what}", error.fix) from None
