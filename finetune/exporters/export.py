"""`finetune export`: whole or not at all, and never over something that exists."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from finetune.common.display import say
from finetune.common.errors import FinetuneError, GuardError, UsageError
from finetune.common.files import exclusively, expanded, publish, read_json, redact, remove, write_json, write_text
from finetune.common.findings import enforce
from finetune.exporters.gguf import refuse_unsupported, round_to_q8_0, write_gguf, yarn_options
from finetune.exporters.judge import Judge
from finetune.exporters.llama_cpp import LlamaCpp
from finetune.exporters.merged import link_own_files, write_merged, write_side_files
from finetune.exporters.ollama import modelfile
from finetune.exporters.result import Export
from finetune.guards.saved import check_keys
from finetune.inference.tuned import Tuned
from finetune.model.probe import completed
from finetune.model.weights.shards import ADAPTER_FILE
from finetune.plan.hardware import GIB
from finetune.run.folder import RunFolder

# Upload an export to a Hub repository that is new or empty, and as public or private as was asked.

_IN_EVERY_REPOSITORY = {".gitattributes"}


def refuse_repository(repository: str, public: bool, kept: str = "") -> None:
    from huggingface_hub import HfApi

    hub = HfApi()
    with _explaining(f"The Hub could not be asked about {repository}.", kept):
        if not hub.repo_exists(repository):
            return
        files, is_public = set(hub.list_repo_files(repository)), not hub.repo_info(repository).private
    if held := sorted(files - _IN_EVERY_REPOSITORY):
        what = f"{repository} already holds files, and an export overwrites nothing."
        raise UsageError(what, f"Name a new repository, or delete that one first. {kept}".strip(), ", ".join(held[:5]))
    if is_public != public:
        fix = f"{'Add' if is_public else 'Remove'} --public, change the repository's settings, or name another. {kept}"
        raise UsageError(f"{repository} exists and is {'public' if is_public else 'private'}.", fix.strip())


def upload(result: Export, repository: str, public: bool, system: str | None) -> str:
    """Returns its address."""
    from huggingface_hub import CommitOperationAdd, HfApi

    lines = [f"Uploading to {repository}, which is {'public' if public else 'private'}:"]
    lines += [f"  {file.name}" for file in result.files]
    if system:
        lines.append(f"These files hold the system prompt, which is published with them: {system!r:.300}")
    say("\n".join(lines), stderr=True)
    hub, kept = HfApi(), f"The export itself is complete, in {result.path}."
    with _explaining(f"The upload to {repository} failed.", kept):
        url = hub.create_repo(repository, private=not public, exist_ok=True)
        refuse_repository(url.repo_id, public, kept)  # again: time has passed, and the name now has its owner
        additions = [CommitOperationAdd(file.name, file) for file in result.files]
        hub.create_commit(url.repo_id, additions, commit_message="Add the fine-tuned model")
    return str(url)


@contextmanager
def _explaining(what: str, kept: str) -> Iterator[None]:
    try:
        yield
    except FinetuneError:
        raise
    except Exception as error:  # its HTTP client's errors share no base with its own
        fix = f"Check the name and the network, and run `hf auth login` with a token that may write. {kept}"
        raise FinetuneError(what, fix.strip(), redact(str(error))[:300]) from None


# Where an export goes: refused at once if it cannot be written, and with nothing left behind.

_SCRATCH = ".finetune-export"
_ELSEWHERE = "choose another path for --to"


def destination(to: str | os.PathLike[str]) -> Path:
    """The export takes the place of an empty folder, so a link to one is followed."""
    path = expanded(to).absolute()
    path = path.resolve() if path.is_dir() else path
    refuse_existing(path)
    if path == Path.cwd() or path.is_mount():
        what = f"{path} is the working directory or a mount point, which an export cannot take the place of."
        raise UsageError(what, f"Name a new folder inside it: --to {Path(to) / 'model'}")
    return path


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path) and not (path.is_dir() and path.suffix != ".gguf" and not any(path.iterdir())):
        raise UsageError(f"{path} already exists, and an export overwrites nothing.", "Choose another path for --to.")


def refuse_small_disk(path: Path, needed: int) -> None:
    free = shutil.disk_usage(next(parent for parent in path.parents if parent.exists())).free
    if free < needed:
        raise UsageError(
            f"The export needs {needed / GIB:.1f} GiB, and {free / GIB:.1f} GiB is free.", "Choose another disk."
        )


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A folder on the same disk. Those that killed exports left there are removed first."""
    for earlier in path.parent.glob(f".*{_SCRATCH}"):
        with suppress(UsageError), exclusively(earlier / "lock", earlier, _ELSEWHERE):  # unless it is in use
            remove(earlier)
    scratch = path.with_name(f".{path.name}{_SCRATCH}")
    with _as_refusal(path):
        scratch.mkdir(parents=True, exist_ok=True)
    with _as_refusal(path), exclusively(scratch / "lock", path, _ELSEWHERE):
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)  # NFS keeps the lock's file for as long as it is open
    with suppress(OSError):
        scratch.rmdir()


@contextmanager
def _as_refusal(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        if isinstance(error, SafetensorError) and "I/O" not in str(error):
            raise
        fix = "Give --to a place that you can write to, and that has room."
        raise UsageError(f"The export to {path} could not be written.", fix, str(error)[:300]) from None


# The export itself.

_TOO_LARGE = "The model is too large to run here, so it was checked layer by layer only."


def export(
    folder: RunFolder,
    form: str,
    to: str | os.PathLike[str],
    base: str,
    quantize: str | None,
    push: str | None,
    public: bool,
    llama_cpp: str | os.PathLike[str] | None,
    overrides: Mapping[str, Any],
) -> Export:
    _refuse_options(form, base, quantize, push, public, llama_cpp)
    path = destination(to)
    tuned, kind, tools = Tuned(folder, overrides), (quantize or "f16").lower(), LlamaCpp.at(llama_cpp)
    on_original = base == "original" and tuned.plan.method in ("qlora", "lora8bit")
    if on_original and tuned.plan.facts.quantized_bits:
        raise UsageError("This run's base exists only quantized, so it has no original.", "Remove --base.")
    if form == "gguf":
        refuse_unsupported(tuned, kind, tools)
    if form == "adapter" and not tuned.is_adapter:
        raise UsageError("This run trained every weight, so it has no adapter.", "Use --format merged.")
    if push:
        refuse_repository(push, public)
    values = 2 * tuned.plan.trainable_parameters if form == "adapter" else tuned.plan.parameters
    with scratch_beside(path) as scratch:
        refuse_small_disk(path, 2 * values * (3 if form == "gguf" else 1))
        own, partial = link_own_files(tuned, scratch / "own"), scratch / "export"
        if form == "adapter":
            result = _as_adapter(tuned, own, partial, bool(push))
        elif form == "merged":
            result = _as_merged(tuned, own, partial, on_original)
        elif form == "gguf":
            result = _as_gguf(tuned, own, partial, path, kind, tools, on_original)
        else:
            raise NotImplementedError(form)
        names = [file.name for file in sorted(partial.iterdir())] if partial.is_dir() else []
        refuse_existing(path)  # again, since that took a while
        publish(partial, path)
    files = [path / name for name in names] or [path]
    if form == "gguf" and result.modelfile and path.is_file():
        write_text(result.modelfile, modelfile(tuned, path.name))
        files.append(result.modelfile)
    result = result.replace(path=path, files=tuple(files))
    return result.replace(url=upload(result, push, public, tuned.saved.system)) if push else result


def _refuse_options(
    form: str, base: str, quantize: str | None, push: str | None, public: bool, llama_cpp: object
) -> None:
    if form not in ("merged", "adapter", "gguf"):
        raise UsageError(f"There is no export format {form}.", "Use merged, adapter or gguf.")
    if base not in ("trained", "original"):
        raise UsageError(f"--base {base} names no weights.", "Use trained or original.")
    if base == "original" and form == "adapter":
        raise UsageError("An adapter is merged into no base.", "Remove --base, or change the format.")
    if (quantize or llama_cpp) and form != "gguf":
        option = "--quantize" if quantize else "--llama-cpp"
        raise UsageError(f"{option} goes only with --format gguf.", f"Remove {option}, or change the format.")
    if public and not push:
        raise UsageError("--public goes only with --push.", "Add --push USER/NAME, or remove --public.")


def _as_adapter(tuned: Tuned, own: Path, folder: Path, is_published: bool) -> Export:
    base, trusted = tuned.base_files().folder, tuned.config.model.trust_remote_code
    folder.mkdir()
    shutil.copyfile(tuned.adapter / ADAPTER_FILE, folder / ADAPTER_FILE)
    write_side_files(tuned, own, base, folder, is_adapter=True)
    # Unless it is published, peft finds a local base by its path.
    name = tuned.saved.published().base if is_published else tuned.base_files().name
    settings = read_json(tuned.adapter / "adapter_config.json") | {"base_model_name_or_path": name}
    write_json(folder / "adapter_config.json", settings)
    enforce(check_keys(folder, base, trusted), (), GuardError)
    result = Export(format="adapter", path=folder, dtype="fp32")
    if tuned.adapter != tuned.folder.model:
        return result.noting("The run's own adapter has keys that stock peft does not match; here they are mended.")
    return result


def _as_merged(tuned: Tuned, own: Path, folder: Path, on_original: bool) -> Export:
    result, judge = write_merged(tuned, own, folder, on_original), Judge(tuned, on_original)
    if not judge.can_run_merged:
        return result.noting(_TOO_LARGE)
    return judge.verdict(result, judge.of_merged(folder), is_16_bits=True)


def _as_gguf(
    tuned: Tuned, own: Path, partial: Path, path: Path, kind: str, tools: LlamaCpp, on_original: bool
) -> Export:
    merged = partial.with_name("merged")
    result = write_merged(tuned, own, merged, on_original, for_gguf=True).replace(format="gguf", dtype=kind)
    if path.suffix == ".gguf":
        file = partial
        names = ("Modelfile", f"{path.name}.Modelfile", f"{path.name}.{os.getpid()}.Modelfile")
        result = result.replace(modelfile=next(each for each in map(path.with_name, names) if not each.exists()))
    else:
        file = partial / f"model-{kind}.gguf"
        write_text(partial / "Modelfile", modelfile(tuned, file.name))
        result = result.replace(modelfile=path / "Modelfile")
    write_gguf(tuned, merged, file, kind, tools)
    if options := yarn_options(tuned, merged):
        result = result.noting(f"Give llama.cpp {' '.join(options)}: the file holds these, but it does not read them.")
    return _judge_gguf(result, Judge(tuned, on_original), merged, file, tools, options)


def _judge_gguf(result: Export, judge: Judge, merged: Path, file: Path, tools: LlamaCpp, options: list[str]) -> Export:
    """By llama.cpp itself where it is installed, and otherwise by transformers on the same values."""
    if not judge.can_run_trained:
        return result.noting(_TOO_LARGE)
    is_16_bits = result.dtype in ("f16", "bf16")
    prefixes = [prefix for probe in judge.probes for prefix in probe.prefixes()]
    if likeliest := tools.likeliest_next(file, prefixes, options):
        return judge.verdict(result, completed(likeliest, judge.wanted), is_16_bits)
    if not (is_16_bits or result.dtype == "q8_0"):
        fix = "Install the llama-server that belongs to your llama-quantize, or use f16 or q8_0."
        raise UsageError(
            f"What {result.dtype} keeps of the training is unknown, since llama-server did not run it.", fix
        )
    if not judge.can_run_merged:
        return result.noting(_TOO_LARGE)
    found = judge.of_merged(merged) if is_16_bits else judge.of_merged(merged, round_to_q8_0)
    return judge.verdict(result, found, is_16_bits).noting(
        "llama-server did not run it, so transformers ran its weights."
    )
