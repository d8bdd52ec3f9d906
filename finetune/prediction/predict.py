"""An answer for every row of a file.

Each answer goes into a journal beside the output as soon as it is done, so the same command goes on where it was
stopped. The output itself appears only once it is whole.
"""

from __future__ import annotations

import dataclasses
import errno
import hashlib
import itertools
import json
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from rich.console import Group, RenderableType
from rich.text import Text

from finetune.common.display import Displayable, count, counting, say
from finetune.common.errors import DataError, UsageError
from finetune.common.files import atomic, cache_folder, digest, exclusively, file_digest
from finetune.config.values import Frozen
from finetune.data.read.images import stamp_of
from finetune.data.rows.conversations import Conversation
from finetune.data.rows.images import images_in
from finetune.data.rows.prompts import plain_columns
from finetune.inference.options import Decoding
from finetune.prediction.questions import InputRow, Questions
from finetune.prediction.tables import EXCELS_COLUMNS, EXCELS_ROWS, WRITERS
from finetune.run.folder import RunFolder

if TYPE_CHECKING:
    from finetune.inference.episodes import Played
    from finetune.inference.tuned import Tuned
    from finetune.model.sampling.generation import Completion
    from finetune.model.sampling.sampler import Sampler
    from finetune.model.sampling.scores import Classified

_FORMAT = 2
_ADDED = ("prediction", "confidence", "prediction_note", "reasoning", "tool_calls", "episode")
# Rows that are sorted by length together.
_ROWS_AT_ONCE = 4096

Results = dict[int, dict[str, Any]]
"""By row: the columns that are added."""
Asked = list[tuple[int, Conversation, str, dict[str, Any]]]
"""Each row's place, its prompt, how its answer begins, and its columns."""
Finish = Callable[..., None]
"""Takes a row's place, its prediction, a note, and any further columns."""


class Predictions(Displayable, Frozen):
    path: Path
    rows: int
    cut_off: int
    unanswered: int
    notes: tuple[str, ...] = ()

    def __rich__(self) -> RenderableType:
        lines = [f"Wrote {count(self.rows, 'row')} to {self.path}."]
        lines += [f"{count(self.cut_off, 'answer')} reached the limit; --max-new-tokens raises it."] * bool(
            self.cut_off
        )
        lines += [f"{count(self.unanswered, 'row')} could not be answered; prediction_note says why."] * bool(
            self.unanswered
        )
        return Group(*map(Text, [*self.notes, *lines]))


class _Input:
    """The rows as they were read once. The file itself may be saved again while the model works."""

    def __init__(self, questions: Questions, to: Path, spool: IO[bytes]) -> None:
        """A broken file is refused here, before any model loads."""
        self._spool, self.rows = spool, 0
        columns, content = dict[str, None](), hashlib.sha256()
        usable, reason = 0, "it has no rows"
        for row in questions:
            pickle.dump(row, spool)
            content.update(ascii(row).encode())
            if isinstance(row.prompt, Conversation):  # so that the answer to an image that has changed is not kept
                content.update("".join(stamp_of(str(each)) for each in images_in(row.prompt.messages)).encode())
            columns |= dict.fromkeys(row.columns)
            self.rows += 1
            if isinstance(row.prompt, str):
                reason = row.prompt or reason
            else:
                usable += 1
            is_too_large = self.rows > EXCELS_ROWS or len(columns) + len(_ADDED) > EXCELS_COLUMNS
            if to.suffix.lower() == ".xlsx" and is_too_large:
                raise UsageError("There are more rows or columns than a sheet can hold.", "Write .csv or .jsonl.")
        if not usable:
            fix = "Check its header and its quotes, or set data.prompt."
            raise DataError(f"No row of {questions.files[0]} can be answered.", fix, reason)
        self.columns, self.digest = list(columns), content.hexdigest()

    def __iter__(self) -> Iterator[InputRow]:
        self._spool.seek(0)
        return (pickle.load(self._spool) for _ in range(self.rows))


def predict(
    folder: RunFolder,
    overrides: Mapping[str, Any],
    to: Path,
    decoding: Decoding,
    schema: dict[str, Any] | None,
    free: bool,
    quiet: bool,
) -> Predictions:
    """With `free`, a classifier writes any text, as other models do. With `schema`, any model writes JSON."""
    questions = Questions(folder, overrides)
    if to.suffix.lower() not in WRITERS:
        raise UsageError(f"It is not clear how to write {to}.", "End its name in .csv, .xlsx or .jsonl.")
    saved = folder.saved_model() if folder.model.is_dir() else None
    model = saved and (saved.job, saved.step, saved.files or str(folder.path))
    with _as_refusal(to), tempfile.TemporaryFile(dir=cache_folder("predictions")) as spool:
        rows = _Input(questions, to, spool)
        origin = digest(model, rows.digest)
        _check_destination(to, origin, "Choose another name for --to.")
        from finetune.inference.grammars import Form
        from finetune.inference.tuned import Tuned

        tuned = Tuned(folder, overrides)
        gives_labels = bool(tuned.labels) and not free and schema is None
        if gives_labels and decoding.temperature:
            what = "This is a classifier, which gives each row its likeliest label and does not sample."
            raise UsageError(what, "Leave out --temperature and --top-p, or add --free.")
        if schema is not None and tuned.config.rollout.tools:
            raise UsageError("A schema would keep this run's model from calling its tools.", "Leave out --schema.")
        if schema is not None:
            tuned.grammars.compile(Form(schema), tuned.replies, ())  # so that it is refused before the model loads
        how = gives_labels or dataclasses.astuple(decoding)
        key = digest(_FORMAT, origin, how) if schema is None else digest(_FORMAT, origin, how, json.dumps(schema))
        with _journal(to, key) as (journal, results):
            if results and not quiet:
                say(f"Going on after {count(len(results), 'row')}.", stderr=True)
            if len(results) < rows.rows:
                answer: Callable[..., None] = partial(_generate, schema)
                if gives_labels:
                    answer = _classify
                elif tuned.player:
                    answer = _play
                with tuned.sampling() as sampler, counting("Predicting", rows.rows, len(results), quiet) as advance:
                    _answer(partial(answer, tuned, decoding, sampler), rows, journal, results, advance)
            notes = _write(rows, results, to, origin)
    remarked = [added for added in results.values() if added["prediction_note"]]
    unanswered = sum(added["prediction"] is None for added in remarked)
    notes = [*questions.notes, *notes]
    return Predictions(
        path=to, rows=rows.rows, cut_off=len(remarked) - unanswered, unanswered=unanswered, notes=tuple(notes)
    )


def _check_destination(to: Path, origin: str, fix: str) -> None:
    """Only an unchanged output of this model for these very rows may be replaced, as after a higher token limit."""
    if os.path.lexists(to) and not (to.is_file() and _mark(to, origin).exists()):
        raise UsageError(
            f"{to} exists, and is not an earlier output of this model for these rows, as it was written.", fix
        )


def _mark(output: Path, origin: str) -> Path:
    return cache_folder("predictions") / digest(file_digest(output), origin)


def _write(rows: _Input, results: Results, to: Path, origin: str) -> list[str]:
    """Returns notes."""
    present = {name for added in results.values() for name in added}
    added = [name for name in _ADDED if name in present]
    # A column of one of our names is the user's, perhaps from another model, and is kept.
    names = {name: _free_name(name, rows.columns) if name in added else name for name in rows.columns}
    merged = (
        {names[name]: value for name, value in row.columns.items()} | results[place] for place, row in enumerate(rows)
    )
    with atomic(to) as unfinished:
        notes = WRITERS[to.suffix.lower()](unfinished, [*names.values(), *added], merged)
        _mark(unfinished, origin).touch()
        _check_destination(to, origin, "Move it away, and run the same command. The answers are kept.")
    notes += [f"The file's own column {name} is kept as {new}." for name, new in names.items() if name != new]
    if repeated := [name for name in rows.columns if name.endswith(" (repeated)")]:
        notes.append(
            f"Some columns share a name. The last keeps it, and where others differ they are in: {', '.join(repeated)}."
        )
    return notes


def _answer(
    answer: Callable[[Asked, Finish], None],
    rows: _Input,
    journal: IO[str],
    results: Results,
    advance: Callable[[int], None],
) -> None:
    def finish(place: int, prediction: str | None, note: str, **more: Any) -> None:
        added = {"prediction": prediction, "prediction_note": note}
        added |= {name: value for name, value in more.items() if value not in ("", [])}
        results[place] = added
        journal.write(json.dumps([place, added, digest(place, added)[:8]]) + "\n")
        advance(1)

    pending = ((place, row) for place, row in enumerate(rows) if place not in results)
    while chunk := list(itertools.islice(pending, _ROWS_AT_ONCE)):
        asked: Asked = []
        for place, (columns, prompt, prefill) in chunk:
            if isinstance(prompt, str):
                finish(place, None, prompt and f"not answered: {prompt}")
            else:
                asked.append((place, prompt, prefill, columns))
        answer(asked, finish)


def _generate(
    schema: dict[str, Any] | None, tuned: Tuned, decoding: Decoding, sampler: Sampler, asked: Asked, finish: Finish
) -> None:
    from finetune.inference.grammars import Form

    replies = tuned.replies if schema is None else tuned.replies.without_calls()
    usable = []
    requests = []
    for place, prompt, prefill, _ in asked:
        try:
            request = tuned.request(prompt, decoding, place, prefill)
            if schema is not None:
                if prefill:
                    raise UsageError("a schema cannot be enforced on an answer that has a given start", "")
                request = dataclasses.replace(
                    request, grammar=tuned.grammars.compile(Form(schema), replies, request.prompt)
                )
            requests.append(request)
            usable.append((place, prompt, prefill))
        except UsageError as problem:
            finish(place, None, f"not answered: {problem.what}")

    def listen(index: int, completion: Completion, has_ended: bool) -> None:
        place, prompt, prefill = usable[index]
        if completion.failure:
            finish(place, None, f"not answered: the schema could not be enforced: {completion.failure}")
        elif has_ended:
            reply = replies.read(requests[index].prompt, completion, prompt.tools, prefill)
            note = "" if completion.has_stopped else f"cut off after {count(len(completion.ids), 'token')}"
            finish(place, reply.content, note, reasoning=reply.reasoning, tool_calls=reply.tool_calls)

    sampler.sample(requests, listen)


def _play(tuned: Tuned, decoding: Decoding, sampler: Sampler, asked: Asked, finish: Finish) -> None:
    places = []
    starts = []
    for place, prompt, prefill, columns in asked:
        try:
            if prefill:
                raise UsageError("an episode cannot go on from a given start", "")
            starts.append(tuned.start(prompt, decoding, place, plain_columns(columns)))
            places.append(place)
        except UsageError as problem:
            finish(place, None, f"not answered: {problem.what}")

    def listen(index: int, played: Played) -> None:
        episode = played.episode
        more = {"reasoning": episode.answer.reasoning, "episode": episode.messages}
        if episode.limit:
            finish(places[index], None, f"not answered: {episode.note()}", **more)
        else:
            finish(places[index], episode.answer.content, episode.note(), **more)

    tuned.play(sampler, starts, listen)


def _classify(tuned: Tuned, decoding: Decoding, sampler: Sampler, asked: Asked, finish: Finish) -> None:
    assert tuned.labels
    places = []
    prompts = []
    for place, prompt, prefill, _ in asked:
        if prefill:
            finish(place, None, "not answered: a label cannot go on from a given start; --free can")
            continue
        try:
            request = tuned.request(prompt, decoding)
            tuned.check_room_for_label(request.prompt)
            prompts.append(request)
            places.append(place)
        except UsageError as problem:
            finish(place, None, f"not answered: {problem.what}")

    def listen(index: int, classified: Classified) -> None:
        finish(places[index], classified.label.name, "", confidence=tuned.confidence(classified))

    tuned.labels.classify(sampler, prompts, listen)


@contextmanager
def _journal(to: Path, key: str) -> Iterator[tuple[IO[str], Results]]:
    """With what it holds of this very job. It is deleted once the output is written."""
    path = to.with_name(f".{to.name}.progress")
    with exclusively(path, to, "choose another place for --to") as file:
        file.seek(0)
        results: Results = {}
        if file.readline().strip() == key:
            for line in file:
                with suppress(ValueError, TypeError):  # a damaged line is answered again
                    place, added, check = json.loads(line)
                    if check == digest(place, added)[:8]:
                        results[place] = added
        else:
            file.truncate(0)
            file.write(key)
        file.write("\n")
        yield file, results
        path.unlink()


@contextmanager
def _as_refusal(to: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        fix = "Make room, and run the same command. It goes on from the answers so far."
        raise UsageError(f"There is no room to write {to}.", fix, str(error)) from None


def _free_name(name: str, taken: list[str]) -> str:
    return next(free for number in itertools.count(1) if (free := f"{name}_{number}") not in taken)
