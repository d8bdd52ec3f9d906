"""What the model will see, in numbers."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from rich.console import Group, RenderableType
from rich.text import Text

from finetune.common.display import Displayable, count, fields
from finetune.common.errors import listing, printable
from finetune.common.findings import Finding
from finetune.config.schema import Config
from finetune.config.values import Frozen
from finetune.data.examples import Corpus, Example, Examples
from finetune.data.rows.tally import Reasons, Tally, total
from finetune.data.tokens.cache import Lengths
from finetune.data.tokens.tokenizer import Vocabulary
from finetune.data.tokens.vision import Vision

_FILE_NOTES_SHOWN = 8
_REASONS_SHOWN = 24
_CHARACTERS_SHOWN = 600


@dataclass(frozen=True)
class Reading:
    files: list[Path]
    tally: Tally

    def describe(self, reasons: Reasons) -> list[str]:
        described = []
        for reason, found in itertools.islice(reasons.items(), _REASONS_SHOWN):
            places = [
                f"{self.files[file].name}, line {', '.join(str(line) for _, line in group)}"
                for file, group in itertools.groupby(found.places, key=lambda place: place[0])
            ]
            more = ", …" if found.count > len(found.places) else ""
            described.append(f"{count(found.count, 'row')}: {reason} ({'; '.join(places)}{more})")
        others = len(reasons) - len(described)
        return described + [f"for {count(others, 'more reason')}"] * bool(others)

    def doubts(self) -> list[str]:
        """Each with its first place, and its fix on a second line."""
        places = {reason: found.places[0] for reason, found in self.tally.doubts.items()}
        return [f"{self.files[file].name}, line {line}: {reason}" for reason, (file, line) in places.items()]

    def unused(self) -> str:
        """Each path with its first line. Of many, only the columns that hold them."""
        places = self.tally.unused
        if len(places) > _REASONS_SHOWN:
            within = Counter(path.partition(".")[0] for path in places)
            crowded = {column for column, paths in within.items() if paths > _REASONS_SHOWN // 4}
            places = {}
            for path, place in self.tally.unused.items():
                column = path.partition(".")[0]
                places.setdefault(f"{within[column]:,} fields in {column}" if column in crowded else path, place)
        names = [f"{file.name}, " if len(self.files) > 1 else "" for file in self.files]
        return listing(
            [f"{path[:100]} ({names[file]}line {line})" for path, (file, line) in places.items()], _REASONS_SHOWN
        )


class Shown(Frozen):
    origin: str
    spans: tuple[tuple[str, bool], ...]
    """Text, and whether it is supervised."""


class ImageReport(Frozen):
    count: int
    """Of different images, where an example has several counting only its first."""
    examples: int
    """How many have any."""
    sides: tuple[int, int, int]
    """Of the longer side in pixels: the least, the median and the most."""
    tokens: tuple[int, int, int]
    """Likewise, of an example's image tokens."""
    reading: str

    def lines(self) -> list[str]:
        def spread(least: int, median: int, most: int) -> str:
            return f"{least:,}" if least == most else f"{least:,} to {most:,} (median {median:,})"

        return [
            f"{count(self.examples, 'example')} with images, {self.count:,} of them different",
            f"{spread(*self.sides)} pixels on the longer side; {self.reading}",
            f"{spread(*self.tokens)} image tokens an example",
        ]


class DataReport(Displayable, Frozen):
    """Counts cover the training sources, before the held-out split and before mixing repeats any."""

    kind: Literal["chat", "text"]
    rows: int
    kept: int
    dropped: int
    truncated: int
    examples: int
    """More than `kept` where long text is cut into blocks or a conversation is split."""
    tokens: int
    supervised_tokens: int
    train_examples: int
    eval_examples: int
    duplicates: int
    overlap: int
    max_length: int
    histogram: tuple[tuple[int, int], ...]
    """The upper length of each bucket, and its count."""
    notes: tuple[str, ...]
    findings: tuple[Finding, ...]
    shown: tuple[Shown, ...] = ()
    are_prompts: bool = False
    """If so, each counts one supervised token, in the place of its samples."""
    other_splits: int = 0
    """Beyond `rows`: those in the same files that say they are of another split."""
    images: ImageReport | None = None

    def fatal(self, config: Config) -> bool:
        return any(finding.fatal and finding.guard not in config.guards.skip for finding in self.findings)

    def headline(self) -> str:
        share = self.supervised_tokens / max(self.tokens, 1)
        held_out = f", {self.eval_examples:,} held out" if self.eval_examples else ""
        if self.are_prompts:
            return f"{count(self.train_examples, 'prompt')}{held_out}; {count(self.tokens - self.examples, 'token')}"
        return (
            f"{count(self.train_examples, 'example')}{held_out}; {count(self.tokens, 'token')}, {share:.0%} supervised"
        )

    def __rich__(self) -> RenderableType:
        tallest = max((size for _, size in self.histogram), default=1)
        bars = [f"≤ {top:>6,} {'█' * -(-40 * size // tallest)} {size:,}" for top, size in self.histogram]
        rows: list[tuple[str, str | Text]] = [
            ("Rows", f"{self.rows:,} read, {self.kept:,} kept, {self.dropped:,} dropped, {self.truncated:,} truncated"),
            ("Examples", self.headline()),
            ("Repeats", f"{count(self.duplicates, 'duplicate')}; {self.overlap:,} held-out prompts also trained on"),
            ("Lengths", "\n".join(bars)),
            *([("Images", "\n".join(self.images.lines()))] if self.images else []),
            *(("Note", note) for note in self.notes),
            *(("Warning", str(finding)) for finding in self.findings if not finding.fatal),
        ]
        legend = [Text("\nThe model learns what is between ⟦ and ⟧.")] if self.shown else []
        return Group(fields(rows), *legend, *map(_highlighted, self.shown))


def build_report(
    corpus: Corpus, readings: list[Reading], vocabulary: Vocabulary, limits: Lengths, notes: list[str]
) -> DataReport:
    tally = Tally()
    for reading in readings[: len(corpus.train)]:
        tally.absorb(reading.tally)
    everything = corpus.everything()
    train, held_out = corpus.split() if len(everything) else (everything, everything)
    lengths = everything.sequence_lengths() - (everything.column("question") > 0)
    # Under `auto` it is the usual length, unless a conversation needs more.
    longest = max((reading.tally.longest for reading in readings), default=0)
    max_length = min(max(longest, limits.block), limits.most)
    tops, sizes = np.unique(np.minimum(2 ** np.ceil(np.log2(lengths)), max_length), return_counts=True)
    is_chat = any(
        reading.tally.conversations > reading.tally.transcripts + reading.tally.templated for reading in readings
    )
    notes = [*notes, *_notes(readings)]
    for reading in readings[: len(corpus.train)]:
        for split, rows in reading.tally.other_splits.items():
            notes.append(f"not trained on: {count(rows, 'row')} of the split {split or 'that has no name'}")
    if is_chat and vocabulary.template == "plain":
        notes.append("Chats use the plain format ('### User:', '### Assistant:'), which is saved with the model.")
    return DataReport(
        kind="chat" if is_chat else "text",
        rows=tally.rows,
        kept=tally.rows - total(tally.dropped),
        dropped=total(tally.dropped),
        truncated=total(tally.truncated),
        examples=len(everything),
        tokens=int(everything.column("length").sum()),
        supervised_tokens=int(everything.column("supervised").sum()),
        train_examples=len(train),
        eval_examples=len(held_out),
        duplicates=len(everything) - len(np.unique(everything.column("content"))),
        overlap=int(np.isin(held_out.column("prompt"), train.column("prompt")).sum()),
        max_length=max_length,
        histogram=tuple((int(top), int(size)) for top, size in zip(tops, sizes, strict=True)),
        notes=tuple(dict.fromkeys(notes)),  # a folder's training and test sets have the same ones
        findings=(),
        are_prompts=bool(everything.column("question").any()),
        other_splits=sum(sum(reading.tally.other_splits.values()) for reading in readings[: len(corpus.train)]),
    )


def describe_images(examples: Examples, tallies: list[Tally], vision: Vision) -> ImageReport | None:
    def spread(values: Any) -> tuple[int, int, int]:
        return int(np.min(values)), int(np.median(values)), int(np.max(values))

    tokens = examples.column("image_tokens")
    if not tokens.any():
        return None
    sides = [
        np.repeat(list(tally.image_sides), list(tally.image_sides.values())) for tally in tallies if tally.image_sides
    ]
    return ImageReport(
        count=len(np.unique(examples.column("image")[tokens > 0])),
        examples=int(np.count_nonzero(tokens)),
        sides=spread(np.concatenate(sides)),
        tokens=spread(tokens[tokens > 0]),
        reading=vision.describe(),
    )


def show(example: Example, tokenizer: Any) -> list[Shown]:
    if example.question:
        prompt = _decoded(example, 0, len(example.ids) - 1, tokenizer)
        return [Shown(origin=example.origin, spans=((prompt, False), ("a sample", True)))]
    if example.rejected:
        return [
            _shown(each, tokenizer, f", {name}")
            for each, name in zip(example.sequences, ("chosen", "rejected"), strict=True)
        ]
    return [_shown(example, tokenizer, {None: "", True: ", good", False: ", bad"}[example.label])]


def _shown(example: Example, tokenizer: Any, verdict: str) -> Shown:
    edges = [0, *(np.flatnonzero(np.diff(example.supervised)) + 1), len(example.ids)]
    spans = [(_decoded(example, a, b, tokenizer), bool(example.supervised[a])) for a, b in itertools.pairwise(edges)]
    return Shown(origin=example.origin + verdict, spans=tuple(spans))


def _decoded(example: Example, start: int, end: int, tokenizer: Any) -> str:
    """With each image's name in place of its tokens."""
    text = ""
    for image in example.media:
        if start <= image.start < end:
            text += tokenizer.decode(example.ids[start : image.start])
            text += f"[{Path(*Path(str(image.source)).parts[-2:])}: {count(image.tokens, 'token')}]"
            start = image.end
    return text + str(tokenizer.decode(example.ids[start:end]))


def _notes(readings: list[Reading]) -> Iterator[str]:
    for reading in readings:
        by_text: dict[str, list[str]] = {}
        for file, text in reading.tally.file_notes:
            by_text.setdefault(text, []).append(reading.files[file].name)
        yield from (f"{listing(names, _FILE_NOTES_SHOWN)}: {text}" for text, names in by_text.items())
        if reading.tally.unused:
            yield f"{reading.files[0].name + ': ' if len(reading.files) == 1 else ''}not used: {reading.unused()}"
        yield from (f"dropped {text}" for text in reading.describe(reading.tally.dropped))
        yield from (f"truncated {text}" for text in reading.describe(reading.tally.truncated))
        yield from reading.describe(reading.tally.remarks)
        yield from (text.partition("\n")[0] for text in reading.doubts())
        yield from reading.describe(reading.tally.foreign_templates)


def _highlighted(shown: Shown) -> Text:
    text = Text(f"\n{shown.origin}\n", style="")
    text.stylize("bold")
    for span, supervised in shown.spans:
        half = _CHARACTERS_SHOWN // 2
        span = printable(span if len(span) <= _CHARACTERS_SHOWN else f"{span[:half]} […] {span[-half:]}")
        text.append(f"⟦{span}⟧" if supervised else span, "green" if supervised else "dim")
    return text
