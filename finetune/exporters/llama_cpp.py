"""llama.cpp's own programs: the converter in a user's checkout, `llama-quantize` and `llama-server`."""

from __future__ import annotations

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, Self

from finetune.common.errors import FinetuneError, UsageError
from finetune.common.files import expanded, redact
from finetune.common.lifeline import die_with_parent

_CONVERTER = "convert_hf_to_gguf.py"
_SHOWN_CHARACTERS = 800
_LIKELIEST, _LEAST_LOG_PROB = 256, -100.0
_PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class LlamaCpp:
    checkout: Path | None

    @classmethod
    def at(cls, folder: str | os.PathLike[str] | None) -> Self:
        checkout = expanded(folder).absolute() if folder else None
        if checkout and not (checkout / _CONVERTER).is_file():
            raise UsageError(
                f"{checkout} has no {_CONVERTER}.", "Give --llama-cpp the top folder of a llama.cpp checkout."
            )
        return cls(checkout)

    @property
    def quantizer(self) -> str | None:
        return self._program("llama-quantize")

    def _program(self, name: str) -> str | None:
        """The checkout's own build knows the same models as its converter."""
        built = self.checkout and shutil.which(name, path=self.checkout / "build" / "bin")
        return built or shutil.which(name)

    def likeliest_next(
        self, model: Path, prompts: list[list[int]], options: list[str]
    ) -> list[dict[int, float]] | None:
        """For each prompt, log-probabilities by token. None if there is no server here that can run the model."""
        if not (server := self._program("llama-server")):
            return None
        # The server fails on a token that is half a character. The grammar rules those out, and changes no score.
        asking = {"n_predict": 1, "n_probs": _LIKELIEST, "grammar": 'root ::= "a"'}
        context = str(max(map(len, prompts)) + 2)
        with suppress(OSError, ValueError, LookupError, HTTPException):
            with _serving([server, "-m", model, "-c", context, "-np", "1", *options]) as address:
                answers = [_post(address, asking | {"prompt": prompt}) for prompt in prompts]
            lists = [answer["completion_probabilities"][0]["top_logprobs"] for answer in answers]
            return [{each["id"]: max(each["logprob"], _LEAST_LOG_PROB) for each in listed} for listed in lists]
        return None

    def convert(self, merged: Path, path: Path, kind: str, name: str) -> None:
        assert self.checkout
        python = shutil.which("python", path=self.checkout / ".venv" / "bin") or sys.executable
        command = [
            python,
            self.checkout / _CONVERTER,
            merged,
            "--outfile",
            path,
            "--outtype",
            kind,
            f"--model-name={name}",
        ]
        fix = (
            "If it does not know the model, update the checkout. If a module is missing, install its requirements in "
            f"{self.checkout / '.venv'}, which is then used. To give it options, run it on a merged export."
        )
        _run(command, "llama.cpp's converter failed.", fix)

    def quantize(self, source: Path, path: Path, kind: str) -> None:
        assert self.quantizer
        _run([self.quantizer, source, path, kind], "llama-quantize failed.", "Try another type.")


def _run(command: list[Any], what: str, fix: str) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        raise FinetuneError(what, fix, redact(done.stderr.decode(errors="replace")).strip()[-_SHOWN_CHARACTERS:])


@contextmanager
def _serving(command: list[Any]) -> Iterator[str]:
    """Yields its socket, which lies in a private folder, once the model has loaded."""
    with tempfile.TemporaryDirectory() as folder:
        address, silent = f"{folder}/llama.sock", subprocess.DEVNULL
        lifeline = partial(die_with_parent, os.getpid())
        with subprocess.Popen(
            [*command, "--host", address], stdin=silent, stdout=silent, stderr=silent, preexec_fn=lifeline
        ) as server:
            try:
                deadline = time.monotonic() + _PATIENCE_SECONDS
                while server.poll() is None and time.monotonic() < deadline and not _has_loaded(address):
                    time.sleep(0.05)
                yield address
            finally:
                server.kill()


def _has_loaded(address: str) -> bool:
    with suppress(OSError, HTTPException):
        return bool(_post(address, {"prompt": [0], "n_predict": 0}).get("error", {}).get("code") != 503)
    return False


def _post(address: str, body: dict[str, Any]) -> Any:
    with closing(HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(_PATIENCE_SECONDS)
        connection.sock.connect(address)
        connection.request("POST", "/completion", json.dumps(body))
        return json.load(connection.getresponse())
