"""A config to its tokenized corpus, with the account of every row."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from finetune.common.errors import ConfigError, DataError, nearest
from finetune.common.findings import Finding
from finetune.common.hub import ModelFiles
from finetune.config.schema import Config, Source
from finetune.data.checks import check_data, room_for
from finetune.data.examples import Corpus, Integers, Part
from finetune.data.labels import Label, check_labels, find_labels
from finetune.data.report import DataReport, Reading, build_report, describe_images
from finetune.data.rows.blocks import Tool
from finetune.data.rows.splits import HELD_OUT, split_named
from finetune.data.rows.tally import Tally
from finetune.data.sources import Found, find_files
from finetune.data.tokens.cache import NO_IMAGES, CacheEntry, Lengths, Sight
from finetune.data.tokens.prompting import Prompting
from finetune.data.tokens.tokenizer import TokenizerSetup, Vocabulary
from finetune.data.tokens.vision import Vision, processors_template, why_blind

T = TypeVar("T")

_USUAL_LENGTH = 2048
_NO_LIMIT = 2**24
_FEWEST_TO_SPLIT, _MOST_HELD_OUT = 50, 1000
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
    prompting: Prompting = field(default_factory=Prompting)
    has_options_column: bool = False
    has_overlong_rows: bool = False
    labels: tuple[Label, ...] = ()
    """Empty unless the answers are a closed set."""


class Earlier(NamedTuple):
    """What the model has been trained on already, if the job goes on from a run."""

    labels: tuple[Label, ...] = ()
    prompts: Sequence[int] | Integers = ()
    """Their hashes."""


def lengths_of(config: Config, context: int | None) -> Lengths:
    if config.data.max_length != "auto":
        return Lengths(config.data.max_length, config.data.max_length, context)
    most = context or _NO_LIMIT
    if config.reads == "prompts":
        most = max(most - config.rollout.max_tokens, most // 2)
    return Lengths(most, min(_USUAL_LENGTH, most), context)


def prepare_data(
    config: Config,
    files: ModelFiles,
    context: int | None,
    earlier: Earlier | None = None,
    vision: Vision | None = None,
    tools: Sequence[Tool] = (),
) -> PreparedData:
    """`context` is the most that the model reads, if it has a limit. Data that is only scored has no `earlier`.

    Without `vision`, data to train on raises ImagesFound if it has images that the model can see.
    """
    kind, lengths = config.reads, lengths_of(config, context)
    data = config.data
    template = processors_template(files) if vision and not config.model.chat_template else None
    setup = TokenizerSetup(files, config.model, template)
    sight = NO_IMAGES
    if vision or earlier:
        blind = None if vision else why_blind(files.folder)
        sight = Sight("present" if blind else "named", vision, blind)
    notes: list[str] = []
    sources = sources_of(config)
    held_out_files = find_files(sources[-1], notes.append, kind).files if data.eval_path else []
    found = [find_files(source, notes.append, kind, held_out_files) for source in sources[: len(data.mix) or 1]]
    make_entry = partial(CacheEntry, config=config, kind=kind, lengths=lengths, setup=setup, sight=sight, tools=tools)
    entries = [make_entry(each.files, source) for each, source in zip(found, sources, strict=False)]
    if data.eval_path:
        entries.append(make_entry(held_out_files, sources[-1]))
    readings = _read(entries)
    tallies = [reading.tally for reading in readings[: len(found)]]
    if not (data.eval_path or data.eval_fraction not in (0, "auto") or split_named(data.split) in HELD_OUT):
        for test_files, source in _own_test_sets(data.eval_split, sources, found, tallies):
            entry = make_entry(test_files, source)
            if problem := _why_not_held_out(entry, tallies, lengths):
                notes.append(f"The {source.split} split cannot be held out. {problem}")
                continue
            entries.append(entry)
            readings += _read([entry])
            notes.append(f"The {source.split} split of {_names(entry.files)} is held out.")
            break
    for split, others in (item for each in found for item in each.others.items()):
        if others != entries[-1].files:
            notes.append(
                f"{_names(others)}: not trained on, being the {split or 'unnamed'} split; data.split=all reads all."
            )

    weights: list[float | None] = [source.weight for source in data.mix] or [None]
    parts = [Part(cache=entry.folder, files=tuple(map(str, entry.files))) for entry in entries]
    corpus = Corpus(
        train=tuple(part.replace(weight=weight) for part, weight in zip(parts, weights, strict=False)),
        held_out=parts[-1] if len(parts) > len(found) else None,
        eval_fraction=0,
        seed=config.train.seed,
    )
    corpus = corpus.replace(eval_fraction=_fraction(corpus) if data.eval_fraction == "auto" else data.eval_fraction)
    prompting = prompting_of(config, tallies)
    # A column may set options that this template does not have.
    used = {name: value for name, value in prompting.template_options.items() if name in _template_words(setup)}
    prompting = prompting.replace(template_options=used, vision=vision and _as_trained(vision, tallies))
    if len({system for tally in tallies for system in tally.systems}) > 1:
        kept = "only data.system goes" if prompting.system else "none goes"
        notes.append(f"The rows' system prompts differ, so {kept} with the model.")
    elif prompting.system and prompting.system != data.usual_system:
        notes.append("All rows share a system prompt, so it goes with the model.")
    if not config.teacher.name:  # an option may be for the teacher's template, which is not known here
        refuse_unknown_options(sources, setup)
    labels: tuple[Label, ...] = ()
    findings: list[Finding] = []
    if earlier and kind == "examples" and len(corpus.everything()):
        corpus = corpus.never_holding_out(earlier.prompts)
        trained, held_out = corpus.split()
        if not (prompting.has_tools or prompting.has_reasoning):
            labels, note = find_labels(corpus.everything(), trained, earlier.labels)
            notes += [note] if note else []
            findings += check_labels(labels, held_out)
    report = build_report(corpus, readings, setup.vocabulary, lengths, notes)
    if vision:
        report = report.replace(images=describe_images(corpus.everything(), tallies, vision))
    findings = [*check_data(config, corpus, report, readings, setup.vocabulary, lengths), *findings]
    report = report.replace(findings=tuple(findings))
    if not report.fatal(config):
        for reading, entry in zip(readings, entries, strict=True):
            _refuse_if_empty(entry, reading, lengths)
    return PreparedData(
        corpus,
        setup.vocabulary,
        report,
        content="+".join(entry.content for entry in entries),
        setup=setup,
        is_templated=2 * sum(tally.templated for tally in tallies) > report.examples,
        columns=tuple(sorted({name for tally in tallies for name in tally.columns})),
        prompting=prompting,
        has_options_column=any(reading.tally.has_options_column for reading in readings),
        has_overlong_rows=any(reading.tally.cut_rows for reading in readings),
        labels=labels,
    )


def _fraction(corpus: Corpus) -> float:
    """What `data.eval_fraction=auto` holds out."""
    examples = len(corpus.everything())
    if corpus.held_out or examples < _FEWEST_TO_SPLIT:
        return 0
    return min(0.1, _MOST_HELD_OUT / examples)


def _read(entries: list[CacheEntry]) -> list[Reading]:
    for entry in entries:
        entry.scan()
    return [Reading(entry.files, entry.encode()) for entry in entries]


def _own_test_sets(
    wanted: str, sources: list[Source], found: list[Found], tallies: list[Tally]
) -> Iterator[tuple[list[Path], Source]]:
    """The parts of the training sources that call themselves held out, and how to read each."""
    for source, (files, others), tally in zip(sources, found, tallies, strict=False):
        for split in dict.fromkeys((wanted, *HELD_OUT)):
            if split in others or split in tally.other_splits:
                yield others.get(split, files), source.replace(split=split)


def _why_not_held_out(entry: CacheEntry, trained: list[Tally], lengths: Lengths) -> str | None:
    """A test set often comes without its answers."""
    try:
        (reading,) = _read([entry])
        _refuse_if_empty(entry, reading, lengths)
    except DataError as error:
        return error.what
    has_answers = reading.tally.conversations or not any(tally.conversations for tally in trained)
    return None if has_answers else "It has no answers."


def _refuse_if_empty(entry: CacheEntry, reading: Reading, lengths: Lengths) -> None:
    if not (entry.folder / "index").stat().st_size:
        reasons = "; ".join(reading.describe(reading.tally.dropped)) or "it has no rows"
        fix = room_for(reading.tally.longest, lengths.context) if reading.tally.cut_rows else "Check the file."
        raise DataError(f"Nothing is left to learn from in {_names(entry.files)}.", fix, reasons)


def prompting_of(config: Config, tallies: list[Tally]) -> Prompting:
    """What every conversation of the training sources shares, and otherwise what the config gives to all."""
    systems = [system for tally in tallies for system in tally.systems]
    options = [options for tally in tallies for options in tally.template_options]
    return Prompting(
        system=_shared(systems, config.data.usual_system),
        template_options=_shared(options, config.data.template_options or {}),
        has_tools=bool(config.rollout.tools) or any(tally.has_tools for tally in tallies),
        has_reasoning=any(tally.has_reasoning for tally in tallies),
    )


def _as_trained(vision: Vision, tallies: list[Tally]) -> Vision:
    prompts = [prompt for tally in tallies for prompt in tally.image_prompts]
    is_in_every_row = bool(prompts) and not any(tally.has_rows_without_images for tally in tallies)
    return vision.replace(usual_prompt=_shared(prompts, None), is_in_every_row=is_in_every_row)


def _shared(values: list[T], otherwise: T) -> T:
    return values[0] if values and all(value == values[0] for value in values) else otherwise


def _template_words(setup: TokenizerSetup) -> list[str]:
    return re.findall(r"\w+", setup.tokenizer.get_chat_template())


def refuse_unknown_options(sources: list[Source], *setups: TokenizerSetup) -> None:
    """Jinja ignores a variable that the template does not use, so a misspelt one would do nothing."""
    for name in (name for source in sources for name in source.template_options or ()):
        words = [word for setup in setups for word in _template_words(setup)]
        if name not in words:
            hint = f"Did you mean {match}?" if (match := nearest(name, words)) else "Remove it."
            raise ConfigError(f"The chat template has no option {name}, which data.template_options sets.", hint)


def sources_of(config: Config) -> list[Source]:
    """The training sources, then the held-out one. A mixed source inherits what it does not set."""
    data = config.data
    shared = data.model_dump(include=set(Source.model_fields))
    if data.path is None and not data.mix:  # a recipe's column names are for the user's file, not for the sample
        sample = shared | dict.fromkeys((*_COLUMN_KEYS, "system_column", "encoding", "delimiter"))
        continued = {"text": "question"} if data.text and config.reads == "prompts" else {}
        images = {"images": "image"} if data.expects_images else continued
        sources = [Source(**sample | images)]
    else:
        sources = []
        for source in data.mix:
            own = source.model_dump(exclude_defaults=True, exclude={"weight"})
            columns = dict.fromkeys(_COLUMN_KEYS) if own.keys() & set(_COLUMN_KEYS) else {}
            sources.append(Source(**(shared | columns | own)))
        sources = sources or [Source(**shared)]
    if data.eval_path:
        system = None if data.text else data.usual_system
        held_out = {"path": data.eval_path, "split": data.eval_split, "system": system}
        if split_named(data.subset):  # the sheet called `train` is not the one to hold out
            held_out["subset"] = None
        sources.append(Source(**(shared | held_out)))
    return sources


def _names(files: list[Path]) -> str:
    return str(files[0]) + (f" and {len(files) - 1} more" if len(files) > 1 else "")
