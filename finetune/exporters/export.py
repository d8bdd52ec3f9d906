"""`finetune export`: whole or not at all, and never over something that exists."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from finetune.errors import GuardError, UsageError
from finetune.exporters.card import describe_export
from finetune.exporters.gguf import refuse_unsupported, write_gguf, yarn_notes
from finetune.exporters.llama_cpp import LlamaCpp
from finetune.exporters.merged import write_merged
from finetune.exporters.ollama import modelfile
from finetune.exporters.push import refuse_repository, upload
from finetune.exporters.result import Export
from finetune.files import atomic, expanded, read_json, remove, write_json, write_text
from finetune.findings import enforce
from finetune.guards.saved import check_keys
from finetune.infer.tuned import Tuned
from finetune.model import side_files
from finetune.plan.hardware import GIB
from finetune.run.folder import RunFolder


def export(
    folder: RunFolder,
    form: str,
    to: str | os.PathLike[str],
    quantize: str | None,
    push: str | None,
    public: bool,
    llama_cpp: str | os.PathLike[str] | None,
    overrides: Mapping[str, Any],
) -> Export:
    path = expanded(to).absolute()
    if form not in ("merged", "adapter", "gguf"):
        raise UsageError(f"There is no export format {form}.", "Use merged, adapter or gguf.")
    if (quantize or llama_cpp) and form != "gguf":
        option = "--quantize" if quantize else "--llama-cpp"
        raise UsageError(f"{option} goes only with --format gguf.", f"Remove {option}, or change the format.")
    if public and not push:
        raise UsageError("--public goes only with --push.", "Add --push USER/NAME, or remove --public.")
    _refuse_existing(path)
    tuned, kind, tools = Tuned(folder, overrides), (quantize or "f16").lower(), LlamaCpp.at(llama_cpp)
    if form == "gguf":
        refuse_unsupported(tuned, kind, tools)
    if form == "adapter" and not tuned.is_adapter:
        raise UsageError("This run trained every weight, so it has no adapter.", "Use --format merged.")
    if push:
        refuse_repository(push, public)
    values = 2 * tuned.plan.trainable_parameters if form == "adapter" else tuned.plan.parameters
    _refuse_small_disk(path, 2 * values * (3 if form == "gguf" else 1))
    with _as_refusal(path), atomic(path) as partial:
        if form == "gguf":
            result = _as_gguf(tuned, partial, path, kind, tools)
        else:
            result = write_merged(tuned, partial) if form == "merged" else _as_adapter(tuned, partial, bool(push))
        _refuse_existing(path)  # again, since that took a while
    result = result.replace(path=path)
    if result.modelfile and not result.modelfile.exists():
        write_text(result.modelfile, modelfile(tuned, path.name))
    return result.replace(url=upload(result, push, public)) if push else result


@contextmanager
def _as_refusal(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        if isinstance(error, SafetensorError) and "I/O" not in str(error):
            raise
        fix = "Give --to a place that you can write to, and that has room."
        raise UsageError(f"The export to {path} could not be written.", fix, str(error)[:300]) from None


def _as_adapter(tuned: Tuned, folder: Path, is_published: bool) -> Export:
    base, trusted = tuned.base_files().folder, tuned.config.model.trust_remote_code
    shutil.copytree(tuned.adapter, folder, ignore=shutil.ignore_patterns(*side_files.TOKENIZER_FILES))
    side_files.write_processors(tuned.processor_files(base), folder, tuned.tokenizer, trusted)
    describe_export(tuned, folder, is_adapter=True)
    # Unless it is published, peft finds a local base by its path.
    name = tuned.saved.published().base if is_published else tuned.base_files().name
    write_json(
        folder / "adapter_config.json", read_json(folder / "adapter_config.json") | {"base_model_name_or_path": name}
    )
    enforce(check_keys(folder, base, trusted), (), GuardError)
    mended = "The run's own adapter has keys that stock peft does not match to the base; in this one they are mended."
    return Export(format="adapter", path=folder, dtype="fp32", notes=(mended,) * (tuned.adapter != tuned.folder.model))


def _as_gguf(tuned: Tuned, partial: Path, path: Path, kind: str, tools: LlamaCpp) -> Export:
    with ExitStack() as stack:
        merged = partial.with_name(f"{partial.name}.merged")
        stack.callback(remove, merged)
        result = write_merged(tuned, merged)
        result = result.replace(format="gguf", dtype=kind, notes=result.notes + yarn_notes(tuned, merged))
        if path.suffix == ".gguf":
            write_gguf(tuned, merged, partial, kind, tools)
            names = ("Modelfile", f"{path.name}.Modelfile", f"{path.name}.{os.getpid()}.Modelfile")
            return result.replace(
                modelfile=next(path.with_name(name) for name in names if not path.with_name(name).exists())
            )
        partial.mkdir()
        write_gguf(tuned, merged, partial / f"model-{kind}.gguf", kind, tools)
        write_text(partial / "Modelfile", modelfile(tuned, f"model-{kind}.gguf"))
        return result.replace(modelfile=path / "Modelfile")


def _refuse_existing(path: Path) -> None:
    if os.path.lexists(path) and not (path.is_dir() and path.suffix != ".gguf" and not any(path.iterdir())):
        raise UsageError(f"{path} already exists, and an export overwrites nothing.", "Choose another path for --to.")


def _refuse_small_disk(path: Path, needed: int) -> None:
    free = shutil.disk_usage(next(parent for parent in path.parents if parent.exists())).free
    if free < needed:
        raise UsageError(
            f"The export needs {needed / GIB:.1f} GiB, and {free / GIB:.1f} GiB is free.", "Choose another disk."
        )
