"""From what the user named (a file, folder, glob, Hub data set or Python object) to a list of local files."""

from __future__ import annotations

import csv
import glob
import itertools
import json
import os
import re
import shlex
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from finetune.common.display import count
from finetune.common.errors import DataError, listing, nearest, refuse_if_replaced, suggest
from finetune.common.files import cache_folder, digest, expanded, file_digest, redact, write_json
from finetune.common.hub import TRANSFER_FIX, describe_error, offline, transfer_errors
from finetune.common.stored import cached_record
from finetune.config.schema import Source
from finetune.config.traits import RowKind
from finetune.data.read.images import as_file, as_source, is_image_name
from finetune.data.read.records import Note, canonical
from finetune.data.rows.formats import format_named
from finetune.data.rows.images import FILE_COLUMN, IMAGE_COLUMN
from finetune.data.rows.splits import HELD_OUT, UNNAMED, split_in, split_named, splits_to_read, without_slice

SAMPLE = Path(__file__).with_name("sample.csv")

_NOT_DATA = re.compile(
    r"(readme|licen[sc]e|notice)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json|thumbs\.db|desktop\.ini", re.I
)
_SHARD = re.compile(r"data/.+-\d{5}-of-\d{5}")
# The files by which to know a run folder, one that is just starting, a submitted job, and a saved or exported model.
_OUR_FOLDERS = (
    ("job.json", "config.yaml"),
    ("logs/launcher.log",),
    ("launch/job.sbatch",),
    ("*.safetensors",),
    ("*.gguf",),
)


class Found(NamedTuple):
    files: list[Path]
    others: dict[str, list[Path]]
    """By split: the files that say they are of another."""


def find_files(source: Source, note: Note, kind: RowKind = "examples", besides: Collection[Path] = ()) -> Found:
    """Of a folder or a glob, it leaves out the files in `besides`."""
    if source.path is None:
        note("No data.path was given, so this is the bundled sample. Add data.path=FILE for your own data.")
        return Found([_sample(kind, with_images=bool(source.images))], {})
    path = expanded(source.path)
    if path.is_file():
        found = Found([path], {})
    elif path.is_dir() or glob.has_magic(source.path):
        root, files = listed_files(source.path, note)
        taken = {file.resolve() for file in besides}
        files = [file for file in files if file.resolve() not in taken] or files
        files = _beside_images(path, files, note)
        if files == [path]:
            return Found(files, {})
        found = _by_split(root, files, source, note)
    elif is_hub_id(source.path):
        files = _hub_files(source.path, source)
        found = Found(_beside_images(Path(os.path.commonpath(files or [path])), files, note), {})
    else:
        siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        match = nearest(path.name, siblings)
        fix = f"Did you mean {path.with_name(match)}?" if match else f"Check the path; it is relative to {Path.cwd()}."
        raise DataError(f"There is no file {source.path}.", fix)
    if not found.files:
        raise DataError(f"No data files are at {source.path}.", "Check data.path.")
    for file in itertools.chain(found.files, *found.others.values()):
        if re.search(r"[\ud800-\udfff]", str(file.absolute())):
            raise DataError(f"The name of {file.absolute()} is not valid UTF-8.", "Rename it.")
        if not os.access(file, os.R_OK):
            raise DataError(f"{file} cannot be read.", "Give this user permission to read it.")
    return found


def listed_files(name: str, note: Note) -> tuple[Path, list[Path]]:
    """The data files of a folder or a glob, whatever their splits, and the folder that holds them all."""
    path = expanded(name)
    if not path.is_dir():
        root = next(each for each in path.parents if not glob.has_magic(str(each)))
        matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
        return root, _without_runs(list(map(Path, matches)), root, note)
    files, passed_over = [], []
    for file in _without_runs(sorted(_walk(path)), path, note):
        relative = file.relative_to(path)
        is_hidden = any(part.startswith((".", "~$", "__")) for part in relative.parts)
        is_state = file.name == "state.json" and file.with_name("dataset_info.json").exists()
        if not (is_hidden or is_state or _NOT_DATA.fullmatch(file.name)):
            files.append(file)
        else:
            passed_over.append(relative.parts[0] if is_hidden else relative.as_posix())
    if passed_over:
        note(f"{path}: not read as data: {listing(list(dict.fromkeys(passed_over)), 8)}; a glob reads all.")
    return path, files


def _beside_images(path: Path, files: list[Path], note: Note) -> list[Path]:
    """The tables that name the images among these files; or `path` itself, if its images are to be the rows."""
    others = [file for file in files if not is_image_name(file.name)]
    images = len(files) - len(others)
    if not images:
        return files
    if tables := [file for file in others if format_named(file) not in (None, "md")]:
        others = [file for file in others if file not in tables]
        names = listing([file.name for file in tables], 3)
        note(f"{path} holds {count(images, 'image')}. Only those that are named in {names} are read.")
    elif len(others) > images / 10:
        what = (
            f"{path} holds {count(images, 'image')} and {count(len(others), 'other file')}, such as {others[0].name}."
        )
        raise DataError(what, "Add a table that lists each image with its answer, or name one kind with a glob.")
    if others:
        note(f"{path}: neither a table nor an image, and not read: {listing([file.name for file in others], 8)}.")
    return tables or [path]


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
            file.write(json.dumps(_with_whole_paths(row), default=_jsonable) + "\n")
    return partial.replace(partial.with_name(f"{file_digest(partial)}.jsonl"))


def _with_whole_paths(value: Any, key: str = "") -> Any:
    """Images are named from the working directory, and the rows are stored elsewhere."""
    if isinstance(value, dict):
        if isinstance(value.get("bytes"), bytes):  # as `datasets` holds an image that it has not decoded
            return as_file(value["bytes"])
        return {name: _with_whole_paths(item, canonical(str(name))) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_whole_paths(item, key) for item in value]
    holds_images = key == "url" or IMAGE_COLUMN.fullmatch(key) or FILE_COLUMN.fullmatch(key)
    if holds_images and isinstance(value, bytes):
        return as_file(value)
    if isinstance(value, str | os.PathLike) and holds_images and is_image_name(name := os.fspath(value)):
        return str(expanded(name).absolute()) if expanded(name).is_file() else name
    return value


def _jsonable(value: Any) -> Any:
    if isinstance(value, Image.Image):
        return as_file(as_source(value))
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _sample(kind: RowKind, with_images: bool) -> Path:
    """Where answers are judged, each question's own is the good one, and its neighbour's is the bad one."""
    if with_images:
        rows = list(_drawn_shapes())
    elif kind in ("examples", "prompts"):
        return SAMPLE
    else:
        _, *pairs = csv.reader(SAMPLE.read_text(encoding="utf-8").splitlines(keepends=True))
        rows = [({"prompt": prompt}, answer) for prompt, answer in pairs]
    triples = [(asked, good, rows[place - 1][1]) for place, (asked, good) in enumerate(rows)]
    if kind == "pairs":
        return store_rows(asked | {"chosen": good, "rejected": bad} for asked, good, bad in triples)
    if kind != "labelled":
        return store_rows(asked | {"response": answer} for asked, answer in rows)
    return store_rows(
        asked | {"response": answer, "label": answer is good} for asked, good, bad in triples for answer in (good, bad)
    )


def _drawn_shapes() -> Iterator[tuple[dict[str, Any], str]]:
    """The sample of images, each with its answer."""
    colours = ("red", "green", "blue", "yellow")
    for radius, shape, colour in itertools.product(range(16, 48, 4), ("circle", "square"), colours):
        image = Image.new("RGB", (128, 96), "white")
        draw = ImageDraw.Draw(image)
        fill = draw.ellipse if shape == "circle" else draw.rectangle
        fill((64 - radius, 48 - radius, 64 + radius, 48 + radius), colour)
        yield {"image": image, "prompt": "What is this?"}, f"a {colour} {shape}"


def _walk(folder: Path) -> Iterator[Path]:
    """Into linked folders too, each once."""
    seen = set()
    for place, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(place)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders.sort(key=lambda name: (Path(place, name).is_symlink(), name))
        yield from (Path(place, name) for name in names)


def _by_split(root: Path, files: list[Path], source: Source, note: Note) -> Found:
    wanted, card = without_slice(source.split), root / "README.md"
    if wanted == "all" or len(files) < 2:
        return Found(files, {})
    has_configs = card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.M)
    is_sharded = all(_SHARD.match(file.relative_to(root).as_posix()) for file in files)
    if (has_configs or is_sharded) and expanded(source.path or "").is_dir():
        ours = {os.path.realpath(file): file for file in files}
        splits = {
            split: [ours[real] for real in map(os.path.realpath, names) if real in ours]
            for split, names in hub_layout(str(root), source).items()
        }
        if unlisted := len(files) - sum(map(len, splits.values())):
            note(f"{root}: its data card gives {unlisted} files to no split of this configuration; a glob reads all.")
        return Found(splits.pop(wanted), splits)
    named = _splits_of(root, files)
    present = set(named.values())
    chosen = splits_to_read(wanted, present)
    if present <= set(HELD_OUT) and len(present) == 1:  # the user has named nothing else
        chosen = present
    if not chosen or (split_in(wanted)[0] == UNNAMED and present != {UNNAMED}):
        fix = f"Set data.split or data.eval_split. {suggest(wanted, ['all', *sorted(present - {UNNAMED})])}"
        raise DataError(f"{source.path} has no split {wanted!r}.", fix)
    others = {split: [file for file in files if named[file] == split] for split in sorted(present - chosen)}
    return Found([file for file in files if named[file] in chosen], others)


def _splits_of(root: Path, files: list[Path]) -> dict[Path, str]:
    """`test.csv` is a test set, and so is `qa_test.csv` beside `qa_train.csv`. `testing.md` is about testing."""
    parts = {file: [*file.relative_to(root).parent.parts, file.name.partition(".")[0]] for file in files}
    words = {file: split_in(file.relative_to(root).as_posix()) for file in files}
    others = {(split in HELD_OUT, split == "train", rest) for split, rest in words.values()}
    has_train_folder = any(split_named(folder) == "train" for each in parts.values() for folder in each[:-1])
    splits = {}
    for file in files:
        split, rest = words[file]
        is_table = format_named(file) not in (None, "md")
        has_twin = (False, True, rest) in others or (is_table and (False, False, rest) in others)
        in_folder = any(map(split_named, parts[file][:-1])) and has_train_folder
        if split not in HELD_OUT or has_twin or in_folder or (is_table and any(map(split_named, parts[file]))):
            splits[file] = split
        elif is_table and re.search("test|holdout|validation", str(parts[file]), re.I) and len(others) > 1:
            fix = f"To hold it out, add data.eval_path={shlex.quote(str(file))}. To train on it, add data.split=all."
            raise DataError(f"By its name, {file} may be a test set.", fix)
        else:
            splits[file] = UNNAMED
    return splits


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

    stored = cache_folder("hub-data") / f"{digest(name, source.subset, without_slice(source.split))}.json"
    if offline():
        files = cached_record(stored, lambda names: [Path(name) for name in names])
        if not files or not all(file.exists() for file in files):
            fix = "Run `finetune fetch` with the same settings on a machine with network access."
            raise DataError(f"HF_HUB_OFFLINE is set, and the data set {name} is not in the cache.", fix)
        return files
    urls = hub_layout(name, source)[without_slice(source.split)]
    try:
        remote: list[Any] = [HfFileSystem().resolve_path(url) for url in urls]
        local = [
            hf_hub_download(at.repo_id, at.path_in_repo, repo_type="dataset", revision=at.revision) for at in remote
        ]
    except transfer_errors() as error:
        raise DataError(f"The download of {name} failed.", TRANSFER_FIX, describe_error(error)) from None
    write_json(stored, local)
    return [Path(file) for file in local]


def hub_layout(name: str, source: Source) -> dict[str, list[str]]:
    """The files of each split. `datasets` knows the layout, and our readers then leave values as typed."""
    refuse_if_replaced("pyarrow")
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    try:
        splits = datasets.load_dataset_builder(name, source.subset).config.data_files
    except Exception as error:  # it raises a dozen unrelated types
        fix = "Check data.path and data.subset, the network, and your access. For local files, use a glob."
        raise DataError(f"{name} could not be opened as a data set.", fix, redact(str(error))[:500]) from None
    if (wanted := without_slice(source.split)) not in splits:
        fix = f"Set data.split or data.eval_split. {suggest(wanted, map(str, splits))}"
        raise DataError(f"{name} has no split {wanted!r}.", fix)
    return {str(split): list(files) for split, files in splits.items()}
