"""The page's socket, its token, and its life from start to stop."""

from __future__ import annotations

import html
import os
import secrets
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlencode

from finetune.common.errors import UsageError
from finetune.serving.serve import KEY, Listening, listen_on, require_server, run_app

_HOST = "127.0.0.1"
_USUAL_PORT = 8800


class Page(Listening):
    def __init__(self, folder: Path, port: int | None) -> None:
        require_server("finetune ui")
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder} is not a folder.", "Name the folder that holds your runs.")
        from finetune.ui.access import Gate, Roots
        from finetune.ui.app import make_app

        token = os.environ.get(KEY) or secrets.token_urlsafe(24)
        with ExitStack() as stack:
            listener = stack.enter_context(_listener(port))
            port = listener.getsockname()[1]
            self.url = f"http://{_HOST}:{port}/?{urlencode({'token': token})}"
            self.tunnel = f"From another machine, first run: ssh -L {port}:{_HOST}:{port} {socket.gethostname()}"
            app = make_app(Roots(folder.absolute(), Path.cwd()), token)
            self._thread = run_app(stack, Gate(app, token), listener)
            self._stack = stack.pop_all()

    def __repr__(self) -> str:
        return f"The page is at {self.url}"

    def _repr_html_(self) -> str:
        style = "width:100%;height:800px;border:0"
        return f'<iframe src="{html.escape(self.url)}" title="finetune" style="{style}"></iframe>'


def _listener(port: int | None) -> socket.socket:
    if port is None:
        with suppress(UsageError):  # on a login node, a colleague may have it
            return listen_on(_HOST, _USUAL_PORT)
    return listen_on(_HOST, port or 0)
