"""All that the parent tells its ranks, and the mailbox through which they answer."""

from __future__ import annotations

import json
import signal
import time
from pathlib import Path
from typing import Any, Literal

from finetune.config.schema import Config, Frozen
from finetune.data.examples import Corpus
from finetune.data.tokens.tokenizer import Vocabulary
from finetune.hub import ModelFiles
from finetune.plan.schema import Plan

Event = dict[str, Any]

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


class Job(Frozen):
    mode: Literal["train", "check", "bench"] = "train"
    config: Config
    plan: Plan
    files: ModelFiles
    corpus: Corpus
    vocabulary: Vocabulary
    is_chat: bool
    identity: dict[str, Any]
    output: Path
    resume: Path | None = None


class Mailbox:
    """A folder of append-only files, one per writer. Unlike a pipe it passes through any launcher."""

    def __init__(self, folder: Path, writer: str = "parent") -> None:
        self.folder, self._writer = folder, writer
        self._read: dict[Path, int] = {}

    def post(self, kind: str, **fields: Any) -> None:
        with (self.folder / f"{self._writer}.events").open("a", encoding="utf-8") as file:
            file.write(json.dumps({"kind": kind, "from": self._writer, "at": time.time(), **fields}) + "\n")

    def collect(self) -> list[Event]:
        """Whole lines that have arrived since the last call, oldest first."""
        events: list[Event] = []
        for path in self.folder.glob("*.events"):
            with path.open("rb") as file:
                file.seek(self._read.get(path, 0))
                whole = file.read().rpartition(b"\n")[0]
            self._read[path] = self._read.get(path, 0) + len(whole) + bool(whole)
            events += map(json.loads, whole.splitlines())
        return sorted(events, key=lambda event: event["at"])

    def request_stop(self, number: int) -> None:
        (self.folder / f"stop.{number}").touch()

    def stop_requested(self) -> int:
        return max((int(path.suffix[1:]) for path in self.folder.glob("stop.*")), default=0)
