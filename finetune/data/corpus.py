"""A config to its tokenized corpus, with the account of every row."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from finetune.config.objectives import RowKind
from finetune.config.schema import Config, Source
from finetune.data.examples import Corpus, Part
from finetune.data.report import DataReport, Reading, build_report, room_for
from finetune.data.sources import find_files
from finetune.data.tokens.cache import CacheEntry
from finetune.data.tokens.tokenizer import TokenizerSetup, Vocabulary
from finetune.errors import DataError
from finetune.hub import ModelFiles

_COLUMN_KEYS = ("text", "prompt", "prompt_template", "response", "messages", "chosen", "rejected", "label")


@dataclass(frozen=True)
class PreparedData:
    corpus: Corpus
    vocabulary: Vocabulary
    report: DataReport
    content: str
    """Changes when the files' bytes do."""
    setup: TokenizerSetup
    is_templated: bool = False
    """Plain text that is already in the chat template."""
    columns: tuple[str, ...] = ()
    """The canonical names of those that the training files have."""


def prepare_data(
    config: Config, files: ModelFiles, max_length: int, context: int | None, kind: RowKind | None = None
) -> PreparedData:
    """`context` is the most that the model reads, if it has a limit. `kind` is the objective's by default."""
    kind = kind or config.traits.rows
    data, setup = config.data, TokenizerSetup(files, config.model)
    notes: list[str] = []
    sources = _sources(config)
    if len({source.system for source in sources}) > 1:
        notes.append("The sources' system prompts differ, so generate, predict and serve will add only data.system.")
    entries = [
        CacheEntry(find_files(source, notes.append, kind), source, config, kind, max_length, setup)
        for source in sources
    ]
    with ExitStack() as stack:
        for entry in entries:
            entry.scan(stack)
        readings = [Reading(entry.files, entry.encode()) for entry in entries]
    weights: list[float | None] = [source.weight for source in data.mix] or [None]
    parts = [Part(cache=entry.folder, files=tuple(map(str, entry.files))) for entry in entries]
    corpus = Corpus(
        train=tuple(part.replace(weight=weight) for part, weight in zip(parts, weights, strict=False)),
        held_out=parts[-1] if data.eval_path else None,
        eval_fraction=data.eval_fraction,
        seed=config.train.seed,
    )
    report = build_report(corpus, readings, setup.vocabulary, max_length, context, notes)
    for reading, entry in zip(readings, entries, strict=True):
        if not (entry.folder / "index").stat().st_size and not report.fatal(config):
            reasons = "; ".join(reading.describe(reading.tally.dropped)) or "it has no rows"
            fix = room_for(reading.tally.longest, context) if reading.tally.cut_rows else "Check the file."
            raise DataError(f"Nothing is left to learn from in {_names(entry.files)}.", fix, reasons)
    content = "+".join(entry.content for entry in entries)
    templated = sum(reading.tally.templated for reading in readings[: len(corpus.train)])
    columns = tuple(sorted({name for reading in readings[: len(corpus.train)] for name in reading.tally.columns}))
    return PreparedData(corpus, setup.vocabulary, report, content, setup, 2 * templated > report.examples, columns)


def _sources(config: Config) -> list[Source]:
    """The training sources, then the held-out one. A mixed source inherits what it does not set."""
    data = config.data
    shared = data.model_dump(include=set(Source.model_fields))
    if data.path is None and not data.mix:  # a recipe's column names are for the user's file, not for the sample
        sample = shared | dict.fromkeys((*_COLUMN_KEYS, "encoding", "delimiter"))
        continued = {"text": "question"} if data.text and config.traits.rows == "prompts" else {}
        sources = [Source(**sample | continued)]
    else:
        sources = []
        for source in data.mix:
            own = source.model_dump(exclude_defaults=True, exclude={"weight"})
            columns = dict.fromkeys(_COLUMN_KEYS) if own.keys() & set(_COLUMN_KEYS) else {}
            sources.append(Source(**(shared | columns | own)))
        sources = sources or [Source(**shared)]
    if data.eval_path:
        system = None if data.text else data.usual_system
        sources.append(Source(**(shared | {"path": data.eval_path, "split": data.eval_split, "system": system})))
    return sources


def _names(files: list[Path]) -> str:
    return str(files[0]) + (f" and {len(files) - 1} more" if len(files) > 1 else "")
