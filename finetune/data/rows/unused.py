"""Columns that no prompt holds, though the answers depend on them."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from finetune.common.display import count
from finetune.common.errors import DataError
from finetune.config.schema import Source
from finetune.data.read.records import canonical
from finetune.data.rows.columns import SUPPORTS, USUAL_PROMPTS, Columns
from finetune.data.rows.conversations import Conversation
from finetune.data.rows.fields import Fields
from finetune.data.rows.images import IMAGE_COLUMN, images_in
from finetune.data.rows.tally import MOST_LOST

_BELONGS = re.compile("|".join(("inputs?", "context", *SUPPORTS)))
_OPTION = re.compile(r"(option|choice|opt?)_?[a-h0-9]")
_MEDIA = re.compile(r"(image|img|photo|picture|audio|video)s?(_(url|path|file|name|filename)s?)?")
# These differ between the answers to one prompt because they describe the answer.
_ABOUT_THE_ANSWER = re.compile(
    r"(.*_)?(scores?|ratings?|rank|reward|votes?|likes|label|weight|author|annotator|worker|model|generator|source|url"
    r"|date|time|length|tokens|meta|metadata|explanation|rationale|feedback|helpfulness|correctness|coherence"
    r"|complexity|verbosity|answers?|solution|response|output)|(chosen|rejected)_.*"
)
_PROMPTS_KEPT = 50_000


class UnusedColumns:
    """Watches the rows of one table."""

    def __init__(self, columns: Columns, file: str) -> None:
        self._columns, self._file = columns, file
        self._used = {*columns.named, *(name.partition(".")[0] for name in columns.named)}
        self._belonging: Counter[str] = Counter()
        self._first: dict[int, tuple[int, dict[str, int]]] = {}  # by prompt: its first answer, and that row's values
        self._compared, self._conflicts = 0, 0
        self._told_apart: Counter[str] = Counter()

    def watch(self, prompt: Conversation, answer: str | None, row: dict[str, Any], unread: Collection[str]) -> None:
        """`prompt` has all turns before the answer, and `unread` the path of each field that nothing took."""
        roots = {path if path in row else path.partition(".")[0] for path in unread}
        names = [name for name in roots if name in row and canonical(name) not in self._used]
        text = "\n".join(turn["content"] for turn in prompt.messages)
        if images := images_in(prompt.messages):
            text += repr(images)
            names = [name for name in names if not IMAGE_COLUMN.fullmatch(canonical(name))]  # its other names
        for name in names:
            if _MEDIA.fullmatch(canonical(name)) or (self._belongs(name) and not _is_in(row[name], text)):
                self._belonging[name] += 1
        if answer is None:
            return
        fields = Fields(row)
        nested = [path for path in unread if "*" not in path and isinstance(row.get(path.partition(".")[0]), dict)]
        paths = [name for name in names if not isinstance(row[name], dict)] + nested
        values = {
            path: hash(str(fields.peek(path)))
            for path in paths
            if path in fields and not _ABOUT_THE_ANSWER.fullmatch(canonical(path.rpartition(".")[2]))
        }
        if first := self._first.get(hash(text)):
            self._compared += 1
            if first[0] != hash(answer):
                self._conflicts += 1
                self._told_apart.update(name for name in values | first[1] if values.get(name) != first[1].get(name))
        elif len(self._first) < _PROMPTS_KEPT:
            self._compared += 1
            self._first[hash(text)] = hash(answer), values

    def findings(self) -> Iterator[tuple[str, str, str]]:
        """What is wrong, the evidence and the fix."""
        if media := [name for name in self._belonging if _MEDIA.fullmatch(canonical(name))]:
            what = f"The column {media[0]!r} of {self._file} holds media that the prompts lack."
            fix = f"If the answers do not depend on it, add {_ignoring(media)}."
            yield what, f"it is filled in {count(self._belonging[media[0]], 'row')}", fix
        elif names := sorted(self._belonging):
            what = f"The column {names[0]!r} of {self._file} belongs in the prompt, and is not in it."
            yield what, f"it is filled in {count(self._belonging[names[0]], 'row')}", self._fix(names)
        elif 2 * self._conflicts > MOST_LOST * self._compared:  # a conflict is between two rows
            # One column is enough if it tells most apart. Otherwise it takes all that tell any.
            names = sorted(name for name, told in self._told_apart.items() if told > self._conflicts / 2)
            if not names and self._told_apart.total() >= self._conflicts:
                names = sorted(self._told_apart)
            if names:
                what = f"Equal prompts in {self._file} have different answers, and {names[0]!r} tells them apart."
                evidence = f"{self._conflicts:,} of {self._compared:,} rows answer an earlier row's prompt otherwise"
                yield what, evidence, self._fix(names)

    def _belongs(self, name: str) -> bool:
        """Whoever writes a template has chosen its columns."""
        name = canonical(name)
        return not self._columns.template and bool(_BELONGS.fullmatch(name) or _OPTION.fullmatch(name))

    def _fix(self, names: list[str]) -> str:
        columns, otherwise = self._columns, f"If the answers do not depend on it, add {_ignoring(names)}."
        if not (columns.prompts or columns.template):
            return f"Write it into the conversations. {otherwise}"
        parts = [columns.template] if columns.template else [f"{{{name}}}" for name in columns.prompts]
        template = " ".join([*parts, *(f"{name}: {{{name}}}" for name in names)])
        keys = f"data.prompt=null data.prompt_template={shlex.quote(template)}"
        if columns.response and not columns.rejected:
            keys += f" data.response={shlex.quote(columns.response)}"
        return f"Add {keys}\n{otherwise}"


def refuse_lacking_context(trained: Iterable[str], source: Source, columns: Collection[str], file: object) -> None:
    """For a file to answer or to score. `trained` are the columns of a run's data, and `source` has its keys."""
    if source.prompt or source.prompt_template or source.messages or source.text or not USUAL_PROMPTS & set(trained):
        return
    used = {"context", *SUPPORTS} & set(trained) - set(map(canonical, source.ignore))
    if used and not {"context", "input", "messages", "conversations", *SUPPORTS} & set(columns):
        fix = "Give it a column of that name, or name its prompt's columns: data.prompt=QUESTION+OTHER."
        raise DataError(f"{file} has no column {min(used)!r}, which was in the prompts of training.", fix)


def _is_in(value: Any, text: str) -> bool:
    if isinstance(value, dict | list):
        return all(_is_in(item, text) for item in (value.values() if isinstance(value, dict) else value))
    return value is None or str(value).strip() in text


def _ignoring(names: list[str]) -> str:
    return f"data.ignore={shlex.quote(','.join(names))}"
