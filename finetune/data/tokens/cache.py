"""Tokenize each source once, in parallel, into flat memory-mapped files that any run with the same key shares."""

from __future__ import annotations

import json
import multiprocessing
import os
import pickle
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from rich.progress import track

from finetune.config.objectives import RowKind
from finetune.config.schema import Config, Source
from finetune.data.rows.prompts import Question
from finetune.data.rows.scan import Item, Leniency, bad_row, scan
from finetune.data.rows.tally import Tally
from finetune.data.tokens.encode import INDEX_COLUMNS, Encoded, Encoder, Settings
from finetune.data.tokens.preferences import PreferenceEncoder
from finetune.data.tokens.prompts import PromptEncoder
from finetune.data.tokens.tokenizer import TokenizerSetup
from finetune.display import Terminal
from finetune.files import cache_folder, digest, file_digest
from finetune.lifeline import die_with_parent
from finetune.stored import cached_folder, is_cached

_FORMAT = 8
_BATCHES_WORTH_WORKERS = 8
_MAX_WORKERS = 16

_encoder: Encoder


class Lengths(NamedTuple):
    most: int
    """What a conversation may have."""
    block: int
    """What plain text is cut into."""
    context: int | None
    """What the model reads, if it has a limit."""


class CacheEntry:
    """One source. `scan` needs no tokenizer; `encode` finishes the entry."""

    def __init__(
        self,
        files: list[Path],
        source: Source,
        config: Config,
        kind: RowKind,
        lengths: Lengths,
        setup: TokenizerSetup,
        amend: Callable[[Item], Item | None] | None = None,
    ) -> None:
        """`amend` may change each item, or drop it, before it is tokenized."""
        self._amend = amend
        data, skips = config.data, config.data.on_bad_row == "skip"
        self.files, self._source, self._data, self._setup, self._kind = files, source, data, setup, kind
        self._leniency = Leniency(skips, skips and "unread_fields" not in config.guards.skip)
        control_tokens = (*data.control_tokens, *config.model.new_tokens)
        self._settings = Settings(lengths.most, lengths.block, data.overlong_rows, control_tokens, source.system)
        options = source.model_dump(include=set(Source.model_fields) - {"path"})
        self.content = digest([file_digest(file) for file in files])
        settings = (
            options,
            kind,
            self._settings,
            self._leniency,
            [file.suffixes for file in files],
            amend and amend.__name__,
        )
        self.folder = cache_folder("tokens") / digest(_FORMAT, self.content, setup.key, settings)

    def read(self) -> Tally:
        with ExitStack() as stack:
            self.scan(stack)
            return self.encode()

    def scan(self, stack: ExitStack) -> None:
        self._stack = stack
        if not is_cached(self.folder):
            self._scan()

    def _scan(self) -> None:
        self._spool = self._stack.enter_context(tempfile.TemporaryFile(dir=self.folder.parent))  # noqa: SIM115
        self._tally, self._batches = scan(self.files, self._source, self._leniency, self._spool, self._kind)

    def encode(self) -> Tally:
        cached_folder(self.folder, self._write)
        return Tally.model_validate_json((self.folder / "tally.json").read_bytes())

    def _write(self, folder: Path) -> None:
        if not hasattr(self, "_spool"):  # it was whole a moment ago
            self._scan()
        console = Terminal(stderr=True)
        shown = self._batches > 2 and (console.is_terminal or console.is_jupyter)
        batches = track(
            self._encoded(), "Tokenizing", self._batches, console=console, transient=True, disable=not shown
        )
        write_store(folder, self._accepted(batches), self._tally)

    def _accepted(self, batches: Iterable[Encoded]) -> Iterator[Encoded]:
        for batch in batches:
            if batch.refused and self._data.on_bad_row == "error":
                raise bad_row(self.files[batch.refused[0]], batch.refused[1])
            yield batch

    def _encoded(self) -> Iterator[Encoded]:
        global _encoder  # forked workers inherit it, and share its memory
        kind = {"examples": Encoder, "prompts": PromptEncoder}.get(self._kind, PreferenceEncoder)
        _encoder = kind(self._setup.tokenizer, self._settings)
        batches = (pickle.load(self._spool) for _ in range(self._batches))
        if amend := self._amend:
            batches = (pickle.dumps(list(filter(None, map(amend, pickle.loads(batch))))) for batch in batches)
        if self._batches < _BATCHES_WORTH_WORKERS or sys.platform != "linux":
            yield from map(_encode, batches)
            return
        workers = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (os.getpid(),)) as pool:
            pending: deque[Future[Encoded]] = deque()
            for batch in batches:
                pending.append(pool.submit(_encode, batch))
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)


def write_store(folder: Path, batches: Iterable[Encoded], tally: Tally) -> None:
    folder.mkdir()
    with ExitStack() as stack:
        names = "ids", "mask", "index", "questions"
        ids, mask, index, questions = (stack.enter_context((folder / name).open("wb")) for name in names)
        for batch in batches:
            ids.write(batch.ids)
            mask.write(batch.mask)
            index.write(batch.index)
            questions.write(batch.questions)
            tally.absorb(batch.tally)
    (folder / "tally.json").write_text(tally.model_dump_json(), encoding="utf-8")


def _start_worker(parent: int) -> None:
    die_with_parent(parent)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _encode(batch: bytes) -> Encoded:
    return _encoder.encode(pickle.loads(batch))


class TokenStore:
    """A finished entry, read-only."""

    def __init__(self, folder: Path) -> None:
        index = np.fromfile(folder / "index", np.int64).reshape(-1, len(INDEX_COLUMNS))
        self.columns = dict(zip(INDEX_COLUMNS, index.T, strict=True))
        self.starts = np.concatenate([[0], np.cumsum(self.columns["length"])])
        self.ids = np.memmap(folder / "ids", np.int32, "r") if len(index) else np.zeros(0, np.int32)
        self.mask = np.memmap(folder / "mask", np.bool_, "r") if len(index) else np.zeros(0, np.bool_)
        self._folder, self._question_ends = folder, np.cumsum(self.columns["question"] + self.columns["reference"])

    def __len__(self) -> int:
        return len(self.starts) - 1

    def question(self, row: int, column: str = "question") -> Question | None:
        """A row has a `question` or a `reference`, and never both."""
        if not (size := int(self.columns[column][row])):
            return None
        with (self._folder / "questions").open("rb") as file:
            return Question(*json.loads(os.pread(file.fileno(), size, int(self._question_ends[row]) - size)))

    @cached_property
    def rows_read(self) -> int:
        """Of the source, with those that were dropped."""
        return Tally.model_validate_json((self._folder / "tally.json").read_bytes()).rows
