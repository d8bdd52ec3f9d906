"""From what the user named (a file, folder, glob, Hub data set or Python object) to a list of local files."""

from __future__ import annotations

import csv
import glob
import json
import os
import re
import uuid
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from finetune.config.objectives import RowKind
from finetune.config.schema import Source
from finetune.data.read.records import Note
from finetune.data.rows.formats import format_named
from finetune.errors import DataError, listing, nearest, refuse_if_replaced, suggest
from finetune.files import cache_folder, digest, expanded, file_digest, redact, write_json
from finetune.hub import TRANSFER_FIX, describe_error, offline, transfer_errors
from finetune.stored import cached_record

SAMPLE = Path(__file__).with_name("sample.csv")

_NOT_DATA = re.compile(r"(readme|licen[sc]e|notice)(\..*)?|(dataset_infos?|dataset_dict|state)\.json|thumbs\.db", re.I)
# The files by which to know a run folder, one that is just starting, a submitted job, and a saved or exported model.
_OUR_FOLDERS = (
    ("job.json", "config.yaml"),
    ("logs/launcher.log",),
    ("launch/job.sbatch",),
    ("*.safetensors",),
    ("*.gguf",),
)
_SPLIT_NAME = re.compile(r"(^|[-._/ ])(train|training|test|validation|valid|val|dev|eval)([-._/ 0-9]|$)")


def find_files(source: Source, note: Note, kind: RowKind = "examples") -> list[Path]:
    if source.path is None:
        note("No data.path was given, so this is the bundled sample. Add data.path=FILE for your own data.")
        return [SAMPLE if kind in ("examples", "prompts") else _judged_sample(kind)]
    path = expanded(source.path)
    if path.is_file():
        files = [path]
    elif path.is_dir():
        files = _folder_files(path, source, note)
    elif glob.has_magic(source.path):
        matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
        files = _without_runs(matches, next(each for each in path.parents if not glob.has_magic(str(each))), note)
    elif is_hub_id(source.path):
        files = _hub_files(source.path, source)
    else:
        siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        match = nearest(path.name, siblings)
        fix = f"Did you mean {path.with_name(match)}?" if match else f"Check the path; it is relative to {Path.cwd()}."
        raise DataError(f"There is no file {source.path}.", fix)
    if not files:
        raise DataError(f"No data files are at {source.path}.", "Check data.path.")
    for file in files:
        if re.search(r"[\ud800-\udfff]", str(file.absolute())):
            raise DataError(f"The name of {file.absolute()} is not valid UTF-8.", "Rename it.")
        if not os.access(file, os.R_OK):
            raise DataError(f"{file} cannot be read.", "Give this user permission to read it.")
    return files


def is_hub_id(name: str) -> bool:
    file_like = re.search(r"\.(csv|tsv|jsonl?|parquet|xlsx|txt|gz|md)$", name, re.I)
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not file_like and not Path(name).parent.exists()


def store_rows(data: Any) -> Path:
    """Write a list, DataFrame or Dataset as JSON Lines, so that it is read, cached and resumed like any file."""
    if hasattr(data, "to_dict") and hasattr(data, "isna"):
        data = data.astype(object).where(~data.isna(), "" if data.ndim == 1 else None)
        data = data.tolist() if data.ndim == 1 else data.to_dict("records")
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        fix = 'Pass a path, a list of dicts or strings, a DataFrame, or one split, as in dataset["train"].'
        raise DataError(f"A {type(data).__name__} cannot be used as data.", fix)
    partial = cache_folder("rows") / f".{uuid.uuid4().hex}"
    with partial.open("w", encoding="ascii") as file:
        for row in data:
            row = {"text": row} if isinstance(row, str) else {"messages": row} if isinstance(row, list) else row
            file.write(json.dumps(row, default=_jsonable) + "\n")
    return partial.replace(partial.with_name(f"{file_digest(partial)}.jsonl"))


def _judged_sample(kind: RowKind) -> Path:
    """The sample, with each question's own answer as the good one, and its neighbour's as the bad one."""
    _, *rows = csv.reader(SAMPLE.read_text(encoding="utf-8").splitlines(keepends=True))
    triples = [(prompt, good, rows[place - 1][1]) for place, (prompt, good) in enumerate(rows)]
    if kind == "pairs":
        return store_rows({"prompt": prompt, "chosen": good, "rejected": bad} for prompt, good, bad in triples)
    return store_rows(
        {"prompt": prompt, "response": answer, "label": answer is good}
        for prompt, good, bad in triples
        for answer in (good, bad)
    )


def _jsonable(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _folder_files(folder: Path, source: Source, note: Note) -> list[Path]:
    relative = [path.relative_to(folder) for path in _without_runs(sorted(folder.rglob("*")), folder, note)]
    visible = [path for path in relative if not any(part.startswith((".", "~$", "__")) for part in path.parts)]
    files = [path for path in visible if not _NOT_DATA.fullmatch(path.name)]
    if left_out := [path.as_posix() for path in visible if _NOT_DATA.fullmatch(path.name)]:
        note(f"{folder}: not read as data: {listing(left_out, 8)}; a glob reads all.")
    card = folder / "README.md"
    has_configs = card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.M)
    if not (has_configs or _has_splits(files, source.split)):
        return [folder / path for path in files]
    ours = {os.path.realpath(folder / path) for path in files}
    chosen = [Path(name) for name in _split_files(str(folder), source) if os.path.realpath(name) in ours]
    if len(chosen) < len(files):
        note(f"{folder}: its {source.split!r} split is read, {len(chosen)} of {len(files)} files; a glob reads all.")
    return chosen


def _has_splits(files: list[Path], split: str) -> bool:
    """A table named `train` is a split. A document named `training.md` is about training."""
    marked = {path: found for path in files if (found := _SPLIT_NAME.search(path.as_posix()))}
    tables = {path for path in files if format_named(path) not in (None, "md")}
    if any(len(tables) == len(files) or marked[path][2] in (split, "train") for path in tables & marked.keys()):
        return True
    # Documents are split only if each is in a split's folder, or their names differ in nothing else.
    in_folders = all(len(path.parts) > 1 and _SPLIT_NAME.fullmatch(path.parts[0]) for path in files)
    stems = {re.sub(r"\d+", "", _SPLIT_NAME.sub(r"\1\3", path.as_posix())) for path in files}
    has_train = any(found[2] in (split, "train") for found in marked.values())
    return has_train and len(marked) == len(files) and (in_folders or len(stems) == 1)


def _without_runs(paths: list[Path], root: Path, note: Note) -> list[Path]:
    """The files that are in no run folder or exported model below `root`."""

    @cache
    def is_ours(folder: Path) -> bool:
        if folder == root or not folder.is_relative_to(root) or folder == folder.parent:
            return False
        if is_ours(folder.parent):
            return True
        marked = any(all(any(folder.glob(name)) for name in names) for names in _OUR_FOLDERS)
        if marked:
            note(f"{folder} holds a run or a model, and is not read as data.")
        return marked

    return [path for path in paths if path.is_file() and not is_ours(path.parent)]


def _hub_files(name: str, source: Source) -> list[Path]:
    from huggingface_hub import HfFileSystem, hf_hub_download

    stored = cache_folder("hub-data") / f"{digest(name, source.subset, source.split)}.json"
    if offline():
        files = cached_record(stored, lambda names: [Path(name) for name in names])
        if not files or not all(file.exists() for file in files):
            fix = "Run `finetune fetch` with the same settings on a machine with network access."
            raise DataError(f"HF_HUB_OFFLINE is set, and the data set {name} is not in the cache.", fix)
        return files
    urls = _split_files(name, source)
    try:
        remote: list[Any] = [HfFileSystem().resolve_path(url) for url in urls]
        local = [
            hf_hub_download(at.repo_id, at.path_in_repo, repo_type="dataset", revision=at.revision) for at in remote
        ]
    except transfer_errors() as error:
        raise DataError(f"The download of {name} failed.", TRANSFER_FIX, describe_error(error)) from None
    write_json(stored, local)
    return [Path(file) for file in local]


def _split_files(name: str, source: Source) -> list[str]:
    """`datasets` knows the Hub's layout. The files are then read by our readers, which leave values as typed."""
    refuse_if_replaced("pyarrow")
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    try:
        splits = datasets.load_dataset_builder(name, source.subset).config.data_files
    except Exception as error:  # it raises a dozen unrelated types
        fix = "Check data.path and data.subset, the network, and your access. For local files, use a glob."
        raise DataError(f"{name} could not be opened as a data set.", fix, redact(str(error))[:500]) from None
    if source.split not in splits:
        fix = f"Set data.split or data.eval_split. {suggest(source.split, map(str, splits))}"
        raise DataError(f"{name} has no split {source.split!r}.", fix)
    return list(splits[source.split])
