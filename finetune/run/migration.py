"""All that is known of the runs of release 0.1. `open_run` gives one the records that today's runs have.

Data is read better now, and that would change a stopped run's examples halfway. So its own are recovered: from that
release's token cache, or else by reading its files with the keys that bring the old reading back. Either way they must
match what the run has recorded of them. `model/weights/format1.py` mends the names of its tensors.
"""

from __future__ import annotations

import itertools
import json
import math
import shlex
import shutil
from array import array
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from finetune.common.errors import Damaged, UsageError
from finetune.common.files import cache_folder, digest, expanded, file_digest
from finetune.common.hub import BASE_FIX, ModelFiles
from finetune.common.stored import cached_folder, cached_record, write_record
from finetune.config.keys import flatten
from finetune.config.schema import Config, Source
from finetune.config.values import parse_scorer
from finetune.data.corpus import PreparedData, lengths_of, prepare_data, prompting_of, sources_of
from finetune.data.examples import Corpus, Example, Examples, Order, Part
from finetune.data.read.decoding import sample_of
from finetune.data.read.records import Malformed, canonical
from finetune.data.report import Reading, build_report
from finetune.data.rows.columns import REASONING, REFERENCES, SUPPORTS
from finetune.data.rows.conversations import Conversation
from finetune.data.rows.preferences import MARKS, Continuation, Preference
from finetune.data.rows.prompts import Prompt
from finetune.data.rows.scan import Item, Leniency, Scanner, tables_of
from finetune.data.rows.shapes import OPTIONS_COLUMN
from finetune.data.rows.splits import HELD_OUT, SPLIT_COLUMNS, UNNAMED
from finetune.data.rows.tally import Tally
from finetune.data.sources import find_files, hub_layout, listed_files
from finetune.data.tokens.cache import FORMAT, CacheEntry, write_store
from finetune.data.tokens.chat import MARK, ChatFormat
from finetune.data.tokens.encode import INDEX_COLUMNS, Encoded, hashed
from finetune.data.tokens.prompting import Prompting
from finetune.data.tokens.tokenizer import TokenizerSetup, load_tokenizer
from finetune.run import checkpoints, metrics
from finetune.run.folder import RunFolder
from finetune.run.identity import REWARDS, differences
from finetune.run.model_card import SavedModel, context_of
from finetune.scoring.callables import store_callable
from finetune.scoring.functions import load_function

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
# Enough to see whether the rows have tools or reasoning.
_ROWS_SAMPLED = 1000


def open_run(path: Path) -> RunFolder:
    folder = RunFolder(path)
    with suppress(Damaged):  # whoever reads it next reports that
        if folder.record().prompting is None:
            return RunOf01(path)
    return folder


def began_in_0_1(folder: RunFolder) -> bool:
    """It stays so when a later release has resumed it, and has written its own record."""
    with suppress(Damaged):
        return folder.has_work() and (isinstance(folder, RunOf01) or folder.record().began_in_0_1)
    return False


class RunOf01(RunFolder):
    """Whatever that release did not store is worked out from what it did."""

    def config(self, overrides: Mapping[str, Any] | None = None) -> Config:
        config = super().config(overrides)
        record = self.record()
        keys = keys_of_0_1(config, record.identity, record.columns)
        return config.updated({key: value for key, value in keys.items() if key not in (overrides or ())})

    def prompting(self) -> Prompting:
        return _recovered_prompting(self)

    def saved_model(self) -> SavedModel:
        saved = super().saved_model()
        return saved.replace(**self.prompting().model_dump(), context=context_of(self.config(), self.plan()))

    def is_chat(self, base: ModelFiles) -> bool:
        if (is_chat := self.record().is_chat) is not None:
            return is_chat
        kind = self.summary().get("data", {}).get("kind")
        if kind is None:
            kind = prepare_data(self.config(), base, self.plan().facts.context).report.kind
        return bool(kind == "chat")

    def check_base(self, base: ModelFiles, saved: SavedModel) -> None:
        """The first release kept only a mark, from samples of the base and of any adapter that it went on from."""
        super().check_base(base, saved)
        if saved.base_files or (saved.revision and not base.commit):
            return
        started_from = Path(self.config().model.name)
        adapter = None
        if started_from.name != Path(saved.base).name:
            if not started_from.exists():
                return
            folders = (started_from, started_from / "model")
            adapter = next((folder for folder in folders if (folder / "adapter_config.json").exists()), None)
        if replace(base, adapter=adapter).weights_digest() != self.record().identity["model.name (weights)"]:
            raise Damaged(base.folder, "its weights are not those that the run was trained on", BASE_FIX)


def with_defaults_of_0_1(config: Config) -> Config:
    """Its defaults did not follow the job. It had no `auto` for the first four, so one that is given is today's."""
    defaults: dict[str, Any] = {"train.epochs": 1, "train.batch_size": 16, "data.eval_fraction": 0}
    defaults["eval.keep_best"] = False
    given = flatten(config.model_dump(exclude_unset=True), "")
    values = {key: value for key, value in defaults.items() if key not in given}
    if config.train.lr == "auto":
        values["train.lr"] = config.published_learning_rate
    return config.updated(values)


def keys_of_0_1(config: Config, identity: dict[str, Any], columns: list[str]) -> dict[str, Any]:
    """The keys under which today's code does as 0.1 did. `columns` are those of the run's data, where it kept them."""
    unread = {
        *SUPPORTS,
        *REASONING,
        *MARKS,
        *(name.partition(".")[0] for name in SPLIT_COLUMNS),
        OPTIONS_COLUMN,
        *REFERENCES,
        "reward_model",
    }
    if config.traits.rows != "prompts" or not {"messages", "conversations"} & set(columns):
        unread.remove("answer")
    keys = {
        "data.max_length": identity["data.max_length"],
        "data.overlong": identity["data.overlong"],
        "train.lr": identity["train.lr"],
        "data.control_tokens": ("all",),
        "data.ignore": tuple(sorted(unread & set(columns) if columns else unread)),
    }
    if config.objective == "kto":
        keys["preference.undesirable_weight"] = 1.0
    if config.traits.rows == "prompts":
        keys["reward.completions"] = "whole"
    if config.data.mix:
        mix = zip(config.data.mix, identity["data.mix"], strict=False)
        keys["data.mix"] = [source.model_dump() | {"weight": then.get("weight", 1)} for source, then in mix]
    return keys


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
    content, prompting = record.identity["data.path (content)"], folder.prompting()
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
            if source.names_columns or not table.sample:
                continue
            for name in table.sample[0]:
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
            yield cached_folder(old.with_name(digest("converted", FORMAT, old.name)), partial(_convert, old, width))


def _convert(old: Path, width: int, new: Path) -> None:
    index = np.fromfile(old / "index", np.int64).reshape(-1, width)
    length, supervised, file, line, prompt, content, *more = index.T
    none = np.zeros_like(length)
    chosen, lead, label, question = more or (none, none, none - 1, none)
    new.mkdir()
    columns = length, supervised, file, line, prompt, prompt, prompt, content, chosen, lead, label, question
    later = [none] * (len(INDEX_COLUMNS) - len(columns))  # 0.1 had no references and no images
    np.stack([*columns, *later], axis=1).tofile(new / "index")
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
        FORMAT,
        "held out",
        [hashed(bytes(each)) for each in (encoded.ids, encoded.mask, encoded.index, encoded.questions)],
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
    order = Order(train, config.batch_size, config.train.seed)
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


def _recovered_prompting(folder: RunFolder) -> Prompting:
    """0.1 did not store the system prompt that the rows shared."""
    record = folder.record()
    config, content = folder.config(), record.identity["data.path (content)"]
    cached = cache_folder("prompting") / f"{digest(record.identity)}.json"
    if known := cached_record(cached, Prompting.model_validate):
        return known
    with suppress(UsageError, OSError):  # the data may be gone
        if found := _from_the_data(config, content):
            write_record(cached, found.model_dump())
            return found
    return Prompting(system=_from_held_out(folder, config) or config.data.usual_system)


def _from_the_data(config: Config, content: str) -> Prompting | None:
    """None unless the files are on this machine, and are those that were trained on."""
    sources, kind = sources_of(config)[: len(config.data.mix) or 1], config.traits.rows
    if any(source.path and not (Path(source.path).exists() or "*" in source.path) for source in sources):
        return None
    tallies = []
    for source, trained_on in zip(sources, content.split("+"), strict=False):
        files = find_files(source, lambda _: None, kind).files
        if digest([file_digest(file) for file in files]) != trained_on:
            return None
        leniency = Leniency(skips_bad_rows=True, skips_unread_text=False)
        scanner = Scanner(source, kind, leniency, ("train", *HELD_OUT, UNNAMED))
        tally = scanner.tally
        for _ in scanner.items(files):
            may_be_shared = len(tally.systems) == 1 and tally.systems[0]
            if tally.rows > _ROWS_SAMPLED and not may_be_shared:
                break
        tallies.append(tally)
    return prompting_of(config, tallies)


def _from_held_out(folder: RunFolder, config: Config) -> str | None:
    """The system prompt of the held-out examples, if the rows had their own and all of these have the same."""
    notes = " ".join(folder.summary().get("data", {}).get("notes", ()))
    if "a system prompt of its own" not in notes or not folder.model.is_dir():
        return None
    tokenizer = load_tokenizer(folder.model, config.model.trust_remote_code)
    frame = ChatFormat(tokenizer).prompt([{"role": role, "content": MARK} for role in ("system", "user")])
    before, after, _ = frame.split(MARK)
    texts = [tokenizer.decode(example.ids.tolist()) for example in folder.held_out()]
    systems = {text.removeprefix(before).partition(after)[0] if text.startswith(before) else None for text in texts}
    return systems.pop() if len(systems) == 1 and len(texts) > 1 and after.strip() else None
