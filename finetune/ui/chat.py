"""The page's side of a chat. The models live in the process of `answering.py`, whose end frees all their memory."""

from __future__ import annotations

import asyncio
import itertools
import json
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_IDLE_SECONDS = 600
_LONGEST_LINE = 1 << 24


class Chat:
    """It holds one run at a time, and answers one question at a time."""

    def __init__(self, work: Path) -> None:
        self._work = work
        self._lock = asyncio.Lock()
        self._numbers = itertools.count()
        self._loaded: tuple[Path, Process] | None = None
        self._idle: asyncio.TimerHandle | None = None

    async def ask(self, run: Path, histories: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        """Yields each side's whole answer as it grows, or a `status`, or an `error`."""
        async with self._lock:
            if self._idle:
                self._idle.cancel()
            number = next(self._numbers)
            process = await self._process_for(run)
            assert process.stdin and process.stdout
            try:
                process.stdin.write(json.dumps({"number": number, "histories": histories}).encode() + b"\n")
                while line := await process.stdout.readline():
                    update = json.loads(line)
                    if update.pop("number") != number:  # the rest of an answer that nobody waited for
                        continue
                    if not update:
                        return
                    yield update
                self.unload()
                fix = "It may have run out of memory. Ask again, or try finetune generate in a terminal."
                yield {"error": {"what": "The process that holds the models has ended.", "fix": fix, "evidence": ""}}
            finally:
                if not process.stdin.is_closing():
                    process.stdin.write(b"{}\n")  # any line ends an answer that is under way
                self._idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.unload)

    def unload(self) -> None:
        if self._loaded:
            with suppress(ProcessLookupError):
                self._loaded[1].kill()
        self._loaded = None

    async def close(self) -> None:
        loaded = self._loaded
        self.unload()
        if loaded:
            await loaded[1].wait()

    async def _process_for(self, run: Path) -> Process:
        if self._loaded and self._loaded[0] == run and self._loaded[1].returncode is None:
            return self._loaded[1]
        await self.close()
        command = (sys.executable, "-P", "-m", "finetune.ui.answering", str(run))
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, cwd=self._work, limit=_LONGEST_LINE, start_new_session=True
        )
        self._loaded = run, process
        return process
