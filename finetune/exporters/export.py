"""`finetune export`: whole or not at all, and never over something that exists."""

from __future__ import annotations

import os
import shutil
from contextlib import ExitStack
from pathlib import Path

from finetune.errors import FinetuneError, UsageError
from finetune.exporters.gguf import refuse_unsupported, write_gguf
from finetune.exporters.merged import write_merged
from finetune.exporters.ollama import modelfile
from finetune.exporters.result import Export
from finetune.files import atomic, redact, remove, write_text
from finetune.infer.tuned import Tuned
from finetune.plan.hardware import GIB
from finetune.run.folder import RunFolder


def export(
    folder: RunFolder, form: str, to: str | os.PathLike[str], quantize: str | None, push: str | None, public: bool
) -> Export:
    path = Path(to).expanduser().absolute()
    if form not in ("merged", "gguf"):
        raise UsageError(f"There is no export format {form}.", "Use merged or gguf.")
    if (quantize and form != "gguf") or (public and not push):
        raise UsageError(
            "--quantize goes with --format gguf, and --public with --push.", "Remove the one that does not."
        )
    _refuse_existing(path)
    tuned, kind = Tuned(folder), (quantize or "f16").lower()
    if form == "gguf":
        refuse_unsupported(tuned, kind)
    _refuse_small_disk(path, 2 * tuned.plan.parameters * (3 if form == "gguf" else 1))
    with atomic(path) as partial:
        result = write_merged(tuned, partial) if form == "merged" else _as_gguf(tuned, partial, path, kind)
        _refuse_existing(path)  # again, since that took a while
    result = result.replace(path=path)
    if result.modelfile and not result.modelfile.exists():
        write_text(result.modelfile, modelfile(tuned, path.name))
    return result.replace(url=_push(result, push, public)) if push else result


def _as_gguf(tuned: Tuned, partial: Path, path: Path, kind: str) -> Export:
    with ExitStack() as stack:
        merged = partial.with_name(f"{partial.name}.merged")
        stack.callback(remove, merged)
        result = write_merged(tuned, merged).replace(format="gguf", dtype=kind)
        if path.suffix == ".gguf":
            write_gguf(tuned, merged, partial, kind)
            names = ("Modelfile", f"{path.name}.Modelfile", f"{path.name}.{os.getpid()}.Modelfile")
            return result.replace(
                modelfile=next(path.with_name(name) for name in names if not path.with_name(name).exists())
            )
        partial.mkdir()
        write_gguf(tuned, merged, partial / f"model-{kind}.gguf", kind)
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


def _push(result: Export, repository: str, public: bool) -> str:
    from huggingface_hub import HfApi

    hub, kept = HfApi(), f"The export itself is complete, in {result.path}."
    try:
        url = hub.create_repo(repository, private=not public, exist_ok=True)
        if not public and not hub.repo_info(url.repo_id).private:
            raise UsageError(f"{repository} exists and is public.", f"Add --public, or name another. {kept}")
        if result.path.is_dir():
            hub.upload_folder(repo_id=url.repo_id, folder_path=result.path)
        for file in filter(None, (result.path, result.modelfile)) if result.path.is_file() else ():
            hub.upload_file(repo_id=url.repo_id, path_or_fileobj=file, path_in_repo=file.name)
    except UsageError:
        raise
    except Exception as error:  # its HTTP client's errors share no base with its own
        fix = f"Run `hf auth login` with a token that may write, then `hf upload`. {kept}"
        raise FinetuneError(f"The upload to {repository} failed.", fix, redact(str(error))[:300]) from None
    return str(url)
