"""The commands that the page runs. Each is an ordinary one, in a session of its own, so it outlives the page.

All that the page knows of a command is its log, which stays locked for as long as the command runs.
"""

from __future__ import annotations

import shlex
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from finetune.common.errors import UsageError
from finetune.common.files import digest, exclusively, is_locked, tail
from finetune.config.keys import parse_overrides
from finetune.data.rows.conversations import Conversation
from finetune.data.rows.images import images_in
from finetune.inference.run import Run, existing_folder
from finetune.prediction.questions import Questions
from finetune.prediction.tables import WRITERS
from finetune.run.folder import RunFolder
from finetune.ui.access import Roots, check_keys, typed_settings

_PROMPT = "$ "
_LOG_BYTES_SHOWN = 6000


def as_shell(words: Sequence[str]) -> str:
    quoted = []
    for word in words:
        key, equals, value = word.partition("=")
        quoted.append(f"{key}={shlex.quote(value)}" if equals and key == shlex.quote(key) else shlex.quote(word))
    return " ".join(["finetune", *quoted])


def _launch(roots: Roots, words: Sequence[str], log: Path) -> None:
    with exclusively(roots.confined(log), log, "reload this page") as file:
        file.truncate(0)
        file.buffer.write(f"{_PROMPT}{as_shell(words)}\n".encode(errors="replace"))  # type: ignore[attr-defined]
        file.flush()
        # The process shares the open file, and with it the lock.
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "finetune", *words],
            cwd=roots.work,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    threading.Thread(target=process.wait, daemon=True).start()


def read_log(roots: Roots, log: Path) -> str:
    return tail(log, _LOG_BYTES_SHOWN).decode(errors="replace").strip() if roots.holds(log) else ""


# Training.


def train(roots: Roots, words: Sequence[str], run: Path) -> None:
    folder = RunFolder(run)
    if not (folder.is_running() or is_locked(folder.command_log)):  # as after a second click
        _launch(roots, words, folder.command_log)


def resume_words(roots: Roots, run: Path) -> list[str]:
    return [f"recipe={roots.as_typed(run / 'config.yaml')}", f"output={roots.as_typed(run)}"]


def stop(roots: Roots, run: Path) -> None:
    """Through a file, which also reaches a run that a terminal, a notebook or another node has started."""
    folder = RunFolder(run)
    if folder.is_running():
        roots.confined(folder.stop_file).touch()


# Predictions.

_PREDICTIONS = "predictions"


class Prediction(NamedTuple):
    name: str
    is_running: bool
    is_done: bool
    log: str


def predict(roots: Roots, run: Path, data: str, more: str, suffix: str) -> None:
    if suffix not in WRITERS:
        raise UsageError(f"Predictions cannot be written as {suffix}.", f"Choose from: {', '.join(WRITERS)}.")
    if not data:
        raise UsageError("There is no file to predict on.", "Choose one, or upload one.")
    path = roots.data(data)
    settings = [*typed_settings(more), f"data.path={roots.as_typed(path)}"]
    overrides = parse_overrides(settings)
    check_keys(overrides, roots)
    # The rows are read here first, so that a wrong file gets its error beside the field.
    for row in Questions(existing_folder(Run(run)), overrides | {"data.path": str(path)}):
        if not isinstance(row.prompt, Conversation):
            continue
        for image in images_in(row.prompt.messages):
            if isinstance(image, str):
                roots.image(image)
    mark = digest(settings, path.stat().st_mtime_ns)[:6]
    to = run / _PREDICTIONS / f"{path.stem[:60].lstrip('.')}-{mark}{suffix}"
    words = ["predict", _as_argument(roots, run), *settings, "--to", _as_argument(roots, to)]
    _launch(roots, words, to.with_name(f"{to.name}.log"))


def predictions_of(roots: Roots, run: Path) -> list[Prediction]:
    """The newest first."""
    logs = sorted((run / _PREDICTIONS).glob("*.log"), key=lambda log: -log.lstat().st_mtime)
    return [Prediction(log.stem, is_locked(log), log.with_suffix("").is_file(), read_log(roots, log)) for log in logs]


def prediction_file(roots: Roots, run: Path, name: str) -> Path:
    if name not in [each.name for each in predictions_of(roots, run) if each.is_done]:
        raise UsageError(f"This run has no predictions named {name}.", "Predict on the file again.")
    return roots.confined(run / _PREDICTIONS / name)


def _as_argument(roots: Roots, path: Path) -> str:
    typed = roots.as_typed(path)
    return f"./{typed}" if typed.startswith(("-", "~")) else typed
