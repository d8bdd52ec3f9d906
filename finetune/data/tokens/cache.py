"""Tokenize each source once, in parallel, into flat memory-mapped files that any run with the same key shares."""

from __future__ import annotations

import gc
import hashlib
import itertools
import json
import multiprocessing
import os
import pickle
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.progress import Progress

from finetune.common.display import Terminal
from finetune.common.files import cache_folder, digest, file_digest
from finetune.common.lifeline import die_with_parent
from finetune.common.stored import cached_folder, is_cached
from finetune.config.schema import Config, Source
from finetune.config.traits import RowKind
from finetune.data.read.images import folder_of, inspect_image, is_listing, listed_images, stamp_of
from finetune.data.read.records import Malformed
from finetune.data.rows.blocks import Tool
from finetune.data.rows.images import ImageSearch
from finetune.data.rows.prompts import Question
from finetune.data.rows.scan import Item, Leniency, Scanner, bad_row, scanner_for
from finetune.data.rows.tally import Tally
from finetune.data.tokens.encode import INDEX_COLUMNS, Encoded, Encoder, Settings
from finetune.data.tokens.encode_rows import PreferenceEncoder, PromptEncoder
from finetune.data.tokens.tokenizer import TokenizerSetup
from finetune.data.tokens.vision import Media, Vision

FORMAT = 10
_BATCHES_WORTH_WORKERS = 8
_MAX_WORKERS = 16
_IMAGES_MEASURED = 32

_encoder: Encoder


class Lengths(NamedTuple):
    most: int
    """What a conversation may have."""
    block: int
    """What plain text is cut into."""
    context: int | None
    """What the model reads, if it has a limit."""


class Sight(NamedTuple):
    """What becomes of images. With neither `vision` nor `why_blind`, the first one raises ImagesFound."""

    search: ImageSearch
    vision: Vision | None = None
    why_blind: str | None = None
    """Why a row with an image is refused."""


NO_IMAGES = Sight("none", why_blind="this run was trained on text alone")


class ImagesFound(Exception):
    """The data has images that the model can see, so it must be read again with a `Vision`."""

    def __init__(self, longest_side: int) -> None:
        self.longest_side = longest_side
        """Of the first few."""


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
        sight: Sight = NO_IMAGES,
        tools: Sequence[Tool] = (),
    ) -> None:
        """`amend` may change each item, or drop it, before it is tokenized."""
        self._amend = amend
        self._scanner: Scanner | None = None
        data, skips = config.data, config.data.on_bad_row == "skip"
        self.files, self._source, self._data, self._setup, self._kind = files, source, data, setup, kind
        needs_turns = config.traits.has_teacher or bool(config.rollout.tools)
        self._leniency = Leniency(skips, skips and "unread_fields" not in config.guards.skip, sight.search, needs_turns)
        control_tokens = (*data.control_tokens, *config.model.new_tokens)
        self._settings = Settings(
            lengths.most,
            lengths.block,
            data.overlong_rows,
            control_tokens,
            source.system,
            sight.vision,
            sight.why_blind,
            needs_turns,
            tools,
        )
        options = source.model_dump(include=set(Source.model_fields) - {"path"})
        self.content = self._files_digest = digest(
            [listed_images(file) if is_listing(file) else file_digest(file) for file in files]
        )
        settings = (
            options,
            kind,
            self._settings,
            self._leniency,
            [file.suffixes for file in files],
            amend and amend.__name__,
            sight.vision and [folder_of(file) for file in files],
        )
        self.folder = cache_folder("tokens") / digest(FORMAT, self.content, setup.key, settings)

    def scan(self) -> None:
        """All of a small source, and the beginning of a large one."""
        if self._scanner is None and not is_cached(self.folder):
            self._scanner = scanner_for(self.files, self._source, self._leniency, self._kind)
            self._rest = self._scanner.batches(self.files)
            if not (self._settings.vision or self._settings.why_blind):
                self._rest = _until_images(self._rest, self._scanner.tally)
            self._first = list(itertools.islice(self._rest, _BATCHES_WORTH_WORKERS))

    def encode(self) -> Tally:
        cached_folder(self.folder, self._write)
        if self._settings.vision:
            if changes := _changed_images(self.folder):  # the first entry stays, as the list of files to look at
                self.folder = self.folder.with_name(digest(self.folder.name, changes))
                self._scanner = None
                cached_folder(self.folder, self._write)
            self.content = digest(self._files_digest, (self.folder / "image_digest").read_text())
        return Tally.model_validate_json((self.folder / "tally.json").read_bytes())

    def _write(self, folder: Path) -> None:
        global _encoder  # forked workers inherit it, and share its memory
        self.scan()  # the entry may have been whole a moment ago
        assert self._scanner
        kind = {"examples": Encoder, "prompts": PromptEncoder}.get(self._kind, PreferenceEncoder)
        _encoder = kind(self._setup.tokenizer, self._settings)
        batches: Iterator[bytes] = itertools.chain(self._first, self._rest)
        if amend := self._amend:
            batches = (pickle.dumps(list(filter(None, map(amend, pickle.loads(batch))))) for batch in batches)
        is_large = len(self._first) == _BATCHES_WORTH_WORKERS
        encoded = (
            _in_parallel(batches, folder.parent) if is_large and sys.platform == "linux" else map(_encode, batches)
        )
        write_store(folder, self._accepted(encoded), self._scanner.tally)

    def _accepted(self, batches: Iterable[Encoded]) -> Iterator[Encoded]:
        for batch in batches:
            if batch.refused and self._data.on_bad_row == "error":
                raise bad_row(self.files[batch.refused[0]], batch.refused[1])
            yield batch


def _until_images(batches: Iterator[bytes], tally: Tally) -> Iterator[bytes]:
    for batch in batches:
        if tally.image_prompts:
            sides = [0]
            for source in [source for item in pickle.loads(batch) for source in item.images][:_IMAGES_MEASURED]:
                with suppress(Malformed):  # the next reading reports it, with its line
                    sides += inspect_image(source)[2:]
            raise ImagesFound(max(sides))
        yield batch


def _changed_images(folder: Path) -> str | None:
    """A digest of the entry's image files as they are now, unless they are as they were."""
    present = hashlib.sha256()
    has_changed = False
    with (folder / "image_files").open() as lines:
        for path, stamp in map(json.loads, lines):
            now = stamp_of(path)
            present.update(now.encode())
            has_changed |= now != stamp
    return present.hexdigest() if has_changed else None


def _in_parallel(batches: Iterator[bytes], scratch: Path) -> Iterator[Encoded]:
    """The scan runs ahead into a file while workers tokenize behind it, so that a bad row is found soon."""
    workers = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
    console = Terminal(stderr=True)
    waiting: deque[tuple[int, int]] = deque()  # the size and the offset of each batch in the file
    running: deque[Future[Encoded]] = deque()
    with (
        tempfile.TemporaryFile(dir=scratch) as spool,
        ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (os.getpid(),)) as pool,
        Progress(console=console, transient=True, disable=not (console.is_terminal or console.is_jupyter)) as progress,
    ):
        bar, scanned = progress.add_task("Tokenizing"), 0
        while (batch := next(batches, None)) or waiting or running:
            if batch:
                waiting.append((len(batch), spool.tell()))
                spool.write(batch)
                spool.flush()
                progress.update(bar, total=(scanned := scanned + 1))
            while waiting and len(running) < 2 * workers:
                running.append(pool.submit(_encode, os.pread(spool.fileno(), *waiting.popleft())))
            if not batch or running[0].done():
                yield running.popleft().result()
                progress.advance(bar)


def write_store(folder: Path, batches: Iterable[Encoded], tally: Tally) -> None:
    """`tally` is the scan's, which may still be growing until the batches end."""
    folder.mkdir()
    of_tokens = Tally()
    images = hashlib.sha256()
    with ExitStack() as stack:
        names = "ids", "mask", "index", "questions", "media"
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        image_files = stack.enter_context((folder / "image_files").open("w"))
        for batch in batches:
            for name, file in files.items():
                file.write(getattr(batch, name))
            image_files.writelines(json.dumps(each) + "\n" for each in batch.image_files.items())
            images.update("".join(batch.image_digests).encode())
            of_tokens.absorb(batch.tally)
    (folder / "image_digest").write_text(images.hexdigest())
    tally.absorb(of_tokens)
    (folder / "tally.json").write_text(tally.model_dump_json(), encoding="utf-8")


def _start_worker(parent: int) -> None:
    die_with_parent(parent)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    os.nice(5)  # the scan comes first
    gc.freeze()  # transformers' objects need not be walked again and again, nor their pages copied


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
        self._media_ends = np.cumsum(self.columns["media"])

    def __len__(self) -> int:
        return len(self.starts) - 1

    def question(self, row: int, column: str = "question") -> Question | None:
        """A row has a `question` or a `reference`, and never both."""
        if not (size := int(self.columns[column][row])):
            return None
        with (self._folder / "questions").open("rb") as file:
            return Question(*json.loads(os.pread(file.fileno(), size, int(self._question_ends[row]) - size)))

    def media(self, row: int) -> list[tuple[Media, ...]]:
        """The images of the row's sequence, and for a pair of the rejected one."""
        if not (size := int(self.columns["media"][row])):
            return [(), ()]
        with (self._folder / "media").open("rb") as file:
            listed = json.loads(os.pread(file.fileno(), size, int(self._media_ends[row]) - size))
        return [tuple(Media(*image) for image in own) for own in listed]

    @cached_property
    def rows_read(self) -> int:
        """Of the source, with those that were dropped."""
        return Tally.model_validate_json((self._folder / "tally.json").read_bytes()).rows
