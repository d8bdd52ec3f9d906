"""A run that began under release 0.1, opened as one of today.

Data is read better now, and that would change a run's examples halfway. So its own are recovered: from that release's
token cache, or else by reading its files with the keys that bring the old reading back. Either way they must match
what the run has recorded of them.
"""

from __future__ import annotations

import itertools
import json
import math
import shlex
import shutil
from array import array
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from finetune.config.schema import Config, Source
from finetune.config.scorers import parse_scorer
from finetune.data.corpus import PreparedData, lengths_of, sources_of
from finetune.data.examples import Corpus, Example, Examples, Order, Part
from finetune.data.read.decoding import sample_of
from finetune.data.read.records import Malformed, canonical
from finetune.data.report import Reading, build_report
from finetune.data.rows.conversations import Conversation
from finetune.data.rows.preferences import Continuation, Preference
from finetune.data.rows.prompts import Prompt
from finetune.data.rows.scan import Item, tables_of
from finetune.data.rows.tally import Tally
from finetune.data.sources import find_files, hub_layout, listed_files
from finetune.data.tokens.cache import CacheEntry, write_store
from finetune.data.tokens.encode import Encoded, hashed
from finetune.data.tokens.tokenizer import TokenizerSetup
from finetune.errors import UsageError
from finetune.files import cache_folder, digest, expanded, file_digest
from finetune.hub import ModelFiles
from finetune.run import checkpoints, metrics
from finetune.run.folder import RunFolder
from finetune.run.identity import REWARDS, differences
from finetune.run.prompting import stored_prompting
from finetune.scoring.callables import store_callable
from finetune.scoring.functions import load_function
from finetune.stored import cached_folder

_SOURCE_KEYS: tuple[str, ...] = ("text", "prompt", "prompt_template", "response", "messages", "system")
_SOURCE_KEYS += ("encoding", "delimiter", "subset", "split")
_GUESSED_ENCODINGS: tuple[str, ...] = (
    "cp1252",
    "cp1250",
    "cp1251",
    "cp932",
    "gb18030",
    "cp949",
    "big5",
    "cp1253",
    "cp1254",
    "cp1255",
)
_GUESSED_ENCODINGS += ("cp1256", "mac_roman", "cp850")
_STEPS_COMPARED = 100


def is_same_job(folder: RunFolder, identity: dict[str, Any], keys: dict[str, Any]) -> bool:
    """Whether this identity is the run's, the data aside, once what has changed its spelling since is put back."""
    stored = folder.record().identity
    differing = differences(stored, identity)
    differing.pop("data.path (content)")
    for key, (there, here) in list(differing.items()):
        if key == "data.mix":  # no weight used to mean 1
            is_same = there == [{name: value for name, value in each.items() if value is not None} for each in here]
        elif key == REWARDS:
            is_same = len(there or ()) == len(here or ()) and all(map(partial(_is_same_reward, folder), there, here))
        else:  # a resumed run's config.yaml spells the keys out
            is_same = key not in stored and key in keys and digest(here) == digest(keys[key])
        if is_same:
            del differing[key]
    return not differing


def _is_same_reward(folder: RunFolder, there: str, here: str) -> bool:
    """0.1 knew a file without the modules that it imports, and a function from Python by another digest."""
    name, _, source = there.partition(" in ")
    if there != here and source.startswith("function-") and (stored := folder.path / f"{source}.py").exists():
        again = store_callable(load_function(parse_scorer(f"{stored}:{name}")))
        there = f"{name} in {Path(parse_scorer(again).source).stem}"
    return here.startswith(there)


def files_of(config: Config, identity: dict[str, Any]) -> list[list[Path]] | None:
    """For each source, the files that the run read. None if this config's paths do not hold them."""
    sources, contents = sources_of(config), identity["data.path (content)"].split("+")
    if len(sources) != len(contents):
        return None
    found = []
    for source, content in zip(sources, contents, strict=True):
        choices = _selections(source, config)
        files = next((each for each in choices if digest(list(map(file_digest, each))) == content), None)
        if files is None:
            return None
        found.append(files)
    return found


def _selections(source: Source, config: Config) -> Iterator[list[Path]]:
    with suppress(UsageError):
        yield find_files(source, lambda _: None, config.traits.rows).files
    if source.path and (expanded(source.path).is_dir() or "*" in source.path):
        root, files = listed_files(source.path, lambda _: None)
        yield files
        with suppress(UsageError):
            yield list(map(Path, hub_layout(str(root), source)[source.split]))


def recover_data(folder: RunFolder, config: Config, files: ModelFiles, context: int | None) -> PreparedData:
    """The examples that the run began with. `config` has `keys_of_0_1`."""
    record, setup, lengths = folder.record(), TokenizerSetup(files, config.model), lengths_of(config, context)
    data_files = files_of(config, record.identity)
    assert data_files
    sources = sources_of(config)[: len(config.data.mix) or 1]
    held_out = folder.held_out()
    weights: list[float | None] = [source.weight for source in config.data.mix] or [None]

    # What is refused as malformed today, 0.1 mostly dropped as empty.
    lenient = config.updated({"data.on_bad_row": "skip", "guards.skip": ("unread_fields",)})
    if config.data.on_bad_row == "skip":
        lenient = config

    def stores(source: Source, paths: list[Path]) -> Iterator[Path]:
        yield from _from_cache_of_0_1(source, paths, config, setup)
        for variant in _readings(source, paths, config):
            entry = CacheEntry(paths, variant, lenient, config.traits.rows, lengths, setup, _as_0_1_took)
            with suppress(UsageError):
                entry.encode()
                yield entry.folder

    for choice in _combinations([partial(stores, *each) for each in zip(sources, data_files, strict=False)]):
        parts = zip(choice, data_files, weights, strict=False)
        train = tuple(Part(cache=cache, files=tuple(map(str, paths)), weight=weight) for cache, paths, weight in parts)
        corpus = Corpus(train=train, held_out=_stored(held_out), eval_fraction=0, seed=config.train.seed)
        if config.data.eval_fraction:
            corpus = corpus.replace(taken_out=_rows_of(held_out, corpus.everything()))
        if _is_as_recorded(corpus, folder, config):
            break
    else:
        raise _cannot_recover(folder)

    tallies = [Tally.model_validate_json((cache / "tally.json").read_bytes()) for cache in choice]
    readings = [Reading(paths, tally) for paths, tally in zip(data_files, tallies, strict=False)]
    notes = ["This run began under finetune 0.1, and keeps the examples that it began with."]
    report = build_report(corpus, readings, setup.vocabulary, lengths, notes)
    content, prompting = record.identity["data.path (content)"], stored_prompting(folder)
    return PreparedData(
        corpus, setup.vocabulary, report, content, setup, record.is_templated, tuple(record.columns), prompting
    )


def _as_0_1_took(item: Item) -> Item | None:
    """It dropped a conversation with an empty turn, left a prefill out, and scored a transcript's whole end."""
    content = item.content
    if isinstance(content, Conversation):
        said = (turn for turn in content.messages if turn["role"] in ("user", "assistant"))
        return item if all(turn["content"].strip() or "tool_calls" in turn for turn in said) else None
    if isinstance(content, Prompt):
        content = content._replace(question=content.question._replace(prefill=""))
    elif isinstance(content, Preference):
        answers = (_ScoredWhole(*each) if isinstance(each, Continuation) else each for each in content.answers)
        content = content._replace(answers=tuple(answers))
    return item._replace(content=content)


class _ScoredWhole(Continuation):
    def parts(self) -> list[tuple[str, bool]]:
        return [(self.answer, True)]


def _combinations(choices: list[Any]) -> Iterator[tuple[Path, ...]]:
    """Like `itertools.product`, which would read every variant before it tried the first."""
    if not choices:
        yield ()
        return
    for first in choices[0]():
        for others in _combinations(choices[1:]):
            yield first, *others


def _readings(source: Source, paths: list[Path], config: Config) -> Iterator[Source]:
    """The source as it is, and then with each key that pins a guess which 0.1 made otherwise."""
    import chardet

    source = source.replace(split="all")  # the files have been chosen
    yield source
    if not source.encoding:
        guess = chardet.detect(sample_of(paths[0]), include_encodings=("utf-8", *_GUESSED_ENCODINGS))["encoding"]
        yield (source := source.replace(encoding=guess))
    with suppress(Malformed):
        for table in tables_of(paths[0], source, config.traits.rows, lambda _: None):
            if table.name and not source.subset:
                yield source.replace(subset=table.name)
            for name in table.sample[0] if table.sample and not source.names_columns else ():
                if canonical(name) != "source" and "source" in map(canonical, table.sample[0]):
                    yield source.replace(text=name)


def _from_cache_of_0_1(source: Source, paths: list[Path], config: Config, setup: TokenizerSetup) -> Iterator[Path]:
    """Its two formats had these keys, and this many columns in their index."""
    data, skips = config.data, config.data.on_bad_row == "skip"
    content, suffixes = digest(list(map(file_digest, paths))), [path.suffixes for path in paths]
    tokenizer = digest(1, setup.identity, version("transformers"), version("tokenizers"))
    first = source.model_dump(include=set(_SOURCE_KEYS))
    later = source.model_dump(include={*_SOURCE_KEYS, "chosen", "rejected", "label"})
    leniency = skips, skips and "unread_fields" not in config.guards.skip
    formats = (
        (5, 10, (later, config.traits.rows, data.max_length, data.overlong, leniency, suffixes)),
        (1, 6, (first, data.max_length, data.overlong, data.on_bad_row, suffixes)),
    )
    for number, width, settings in formats:
        old = cache_folder("tokens") / digest(number, content, tokenizer, settings)
        if (old / "tally.json").exists():
            yield cached_folder(old.with_name(digest("converted", old.name)), partial(_convert, old, width))


def _convert(old: Path, width: int, new: Path) -> None:
    index = np.fromfile(old / "index", np.int64).reshape(-1, width)
    length, supervised, file, line, prompt, content, *more = index.T
    none = np.zeros_like(length)
    chosen, lead, label, question = more or (none, none, none - 1, none)
    new.mkdir()
    columns = length, supervised, file, line, prompt, prompt, prompt, content, chosen, lead, label, question, none
    np.stack(columns, axis=1).tofile(new / "index")
    for name in ("ids", "mask", "questions", "tally.json"):
        if (old / name).exists():
            shutil.copyfile(old / name, new / name)


def _stored(examples: list[Example]) -> Part | None:
    """The run's own held-out examples, as a part of a corpus."""
    if not examples:
        return None
    files: dict[str, int] = {}
    encoded = Encoded()
    for example in examples:
        name, _, line = example.origin.rpartition(":")
        encoded.add(
            _ids_of(example),
            bytearray(b"".join(each.supervised.tobytes() for each in example.sequences)),
            (files.setdefault(name, len(files)), int(line)),
            chosen=len(example.ids) if example.rejected else 0,
            label=example.label,
            question=json.dumps(example.question).encode() if example.question else b"",
        )
    key = digest(
        "held out", [hashed(bytes(each)) for each in (encoded.ids, encoded.mask, encoded.index, encoded.questions)]
    )
    cache = cached_folder(cache_folder("tokens") / key, lambda new: write_store(new, [encoded], Tally()))
    return Part(cache=cache, files=tuple(files))


def _ids_of(example: Example) -> array[int]:
    return array("i", itertools.chain.from_iterable(each.ids.tolist() for each in example.sequences))


def _rows_of(held_out: list[Example], everything: Examples) -> tuple[int, ...]:
    """Equal examples were always on one side."""
    contents = [hashed(_ids_of(example)) for example in held_out]
    return tuple(np.flatnonzero(np.isin(everything.column("content"), contents)).tolist())


def _is_as_recorded(corpus: Corpus, folder: RunFolder, config: Config) -> bool:
    """By the plan's count and mean length, and by the tokens of each step that was logged."""
    if not len(corpus.everything()):
        return False
    train, held_out = corpus.split()
    workload = folder.plan().workload
    if len(train) != workload.examples or (config.data.eval_fraction and len(corpus.taken_out) != len(held_out)):
        return False
    mean = float(train.column("length").mean())
    if config.traits.rows == "prompts":  # its plan counts the samples too, and its steps' tokens depend on them
        return math.isclose((mean - 1 + config.rollout.max_tokens) * config.rollout.samples, workload.mean)
    everything = corpus.everything()
    share = everything.column("supervised").sum() / everything.column("length").sum()
    order = Order(train, config.train.batch_size, config.train.seed)
    steps = [line for line in metrics.read(folder.metrics_file)[0] if "tokens" in line][:_STEPS_COMPARED]
    return (
        math.isclose(mean, workload.mean)
        and math.isclose(share, workload.supervised_share)
        and all(sum(example.tokens for example in order.step(line["step"])) == line["tokens"] for line in steps)
    )


def _cannot_recover(folder: RunFolder) -> UsageError:
    fix = "Run `finetune data` of 0.1 once with the same settings and FINETUNE_CACHE, and then this command again."
    if saved := list(checkpoints.listed(folder.checkpoints).values()):
        fix += (
            f" Or go on from its weights with the data as it is read now: add model.name={shlex.quote(str(saved[-1]))}"
        )
        fix += " and a new output."
    what = f"{folder.path} began under finetune 0.1, which read its data otherwise than any key does now."
    return UsageError(what, fix, "that release's token cache, which holds its examples, is not here")
