"""An answer for every row of a file.

Each answer goes into a journal beside the output as soon as it is done, so the same command goes on where it was
stopped. The output itself appears only once it is whole.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from rich.console import Group, RenderableType
from rich.text import Text

from finetune.config.values import Frozen
from finetune.display import Displayable, count, say
from finetune.errors import DataError, UsageError
from finetune.files import atomic, cache_folder, digest, exclusively, file_digest
from finetune.infer.options import Decoding
from finetune.infer.progress import counting
from finetune.infer.questions import Questions
from finetune.infer.tables import EXCELS_COLUMNS, EXCELS_ROWS, WRITERS
from finetune.run.folder import RunFolder

if TYPE_CHECKING:
    from finetune.infer.tuned import Tuned

_FORMAT = 1
_ADDED = ("prediction", "prediction_note")
# Rows that are sorted by length together.
_ROWS_AT_ONCE = 4096

Results = dict[int, tuple[str | None, str]]
"""By row: the two columns that are added."""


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


def predict(folder: RunFolder, overrides: Mapping[str, Any], to: Path, decoding: Decoding, quiet: bool) -> Predictions:
    questions = Questions(folder, overrides)
    _check_destination(to, questions.files)
    columns, rows = _survey(questions, to)
    from finetune.infer.tuned import Tuned

    tuned = Tuned(folder, overrides)
    model = tuned.saved.job, tuned.saved.step, tuned.saved.files or str(folder.path)
    key = digest(
        _FORMAT,
        model,
        [file_digest(file) for file in questions.files],
        questions.settings,
        dataclasses.astuple(decoding),
    )
    with _journal(to, key) as (journal, results):
        if results and not quiet:
            say(f"Going on after {count(len(results), 'row')}.", stderr=True)
        if len(results) < rows:
            _answer(tuned, questions, decoding, journal, results, counting("Predicting", rows, len(results), quiet))
        # A column of one of our names is the user's, perhaps from another model, and is kept.
        names = {name: name for name in columns} | {
            name: _free_name(name, columns) for name in _ADDED if name in columns
        }
        merged = (
            {names[name]: value for name, value in row.columns.items()} | dict(zip(_ADDED, results[place], strict=True))
            for place, row in enumerate(questions)
        )
        with atomic(to) as partial:
            notes = WRITERS[to.suffix.lower()](partial, [*names.values(), *_ADDED], merged)
            (cache_folder("predictions") / file_digest(partial)).touch()
    notes += [f"The file's own column {name} is kept as {new}." for name, new in names.items() if name != new]
    if repeated := [name for name in columns if name.endswith(" (repeated)")]:
        notes.append(
            f"Some columns share a name. The last keeps it, and where others differ they are in: {', '.join(repeated)}."
        )
    unanswered = sum(text is None for text, _ in results.values())
    cut_off = sum(bool(note) for _, note in results.values()) - unanswered
    return Predictions(path=to, rows=rows, cut_off=cut_off, unanswered=unanswered, notes=(*questions.notes, *notes))


def _check_destination(to: Path, sources: list[Path]) -> None:
    if to.suffix.lower() not in WRITERS:
        raise UsageError(f"It is not clear how to write {to}.", "End its name in .csv, .xlsx or .jsonl.")
    if not to.exists():
        return
    is_ours = to.is_file() and (cache_folder("predictions") / file_digest(to)).exists()
    if not is_ours or any(map(to.samefile, sources)):
        raise UsageError(
            f"{to} exists, and is not an earlier output as it was written.", "Choose another name for --to."
        )


def _survey(questions: Questions, to: Path) -> tuple[list[str], int]:
    """All of the columns, and the number of rows. A broken file is refused here, before any model loads."""
    columns, rows, usable, reason = dict[str, None](), 0, 0, "it has no rows"
    for row in questions:
        columns |= dict.fromkeys(row.columns)
        rows, usable = rows + 1, usable + (not isinstance(row.prompt, str))
        reason = row.prompt if isinstance(row.prompt, str) else reason
        if to.suffix.lower() == ".xlsx" and (rows > EXCELS_ROWS or len(columns) + len(_ADDED) > EXCELS_COLUMNS):
            raise UsageError("There are more rows or columns than a sheet can hold.", "Write .csv or .jsonl.")
    if not usable:
        raise DataError(
            f"No row of {questions.files[0]} can be answered.",
            "Check its header and its quotes, or set data.prompt.",
            reason,
        )
    return list(columns), rows


def _answer(
    tuned: Tuned, questions: Questions, decoding: Decoding, journal: IO[str], results: Results, progress: Any
) -> None:
    pending = ((place, row.prompt) for place, row in enumerate(questions) if place not in results)
    with tuned.sampling() as sampler, progress as advance:

        def finish(place: int, text: str | None, note: str) -> None:
            results[place] = text, note
            journal.write(json.dumps([place, text, note, digest(place, text, note)[:8]]) + "\n")
            advance(1)

        def listen(index: int, completion: Any, has_ended: bool) -> None:
            if has_ended:
                note = "" if completion.has_stopped else f"cut off after {count(len(completion.ids), 'token')}"
                text = tuned.text(requests[index], completion)
                finish(places[index], text.strip() if tuned.saved.uses_template else text, note)

        while chunk := list(itertools.islice(pending, _ROWS_AT_ONCE)):
            places, requests = [], []
            for place, prompt in chunk:
                try:
                    if isinstance(prompt, str):
                        raise UsageError(prompt)
                    requests.append(tuned.request(tuned.prompt(*prompt), decoding, place))
                    places.append(place)
                except UsageError as problem:
                    finish(place, None, f"not answered: {problem.what}")
            sampler.sample(requests, listen)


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
                    place, text, note, check = json.loads(line)
                    results |= {place: (text, note)} if check == digest(place, text, note)[:8] else {}
        else:
            file.truncate(0)
            file.write(key)
        file.write("\n")
        yield file, results
        path.unlink()


def _free_name(name: str, taken: list[str]) -> str:
    return next(free for number in itertools.count(1) if (free := f"{name}_{number}") not in taken)
