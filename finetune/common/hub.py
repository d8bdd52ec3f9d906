"""A model's files, from a folder or the Hub. The parent fetches them, so ranks never need the network or a token."""

from __future__ import annotations

import fnmatch
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from finetune.common.errors import Damaged, UsageError
from finetune.common.files import digest, expanded, file_digest, redact
from finetune.common.stored import DESCRIPTION, Digests, check_files, check_form, digests_of, read_record, recorded

_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py")
_SAMPLED_BYTES = 1 << 20
BASE_FIX = "Restore the base as it was in training, or give its place to eval, generate or export: model.name=FOLDER."
TRANSFER_FIX = (
    "Check the network, HTTPS_PROXY and the free space in HF_HOME, and run the command again. "
    "HF_HUB_DISABLE_XET=1 downloads over plain HTTP, and HF_HUB_OFFLINE=1 uses what is already cached."
)


@dataclass(frozen=True)
class ModelFiles:
    name: str
    """The Hub id, or the folder's absolute path."""
    folder: Path
    commit: str | None = None
    adapter: Path | None = None
    """An earlier run's adapter on this model, to go on from."""

    @property
    def tokenizer_folder(self) -> Path:
        has_own = self.adapter and (self.adapter / "tokenizer_config.json").exists()
        return self.adapter if self.adapter and has_own else self.folder

    def tokenizer_digest(self) -> str:
        paths = [path for path in sorted(self.tokenizer_folder.iterdir()) if _matches(path.name, _SMALL_FILES)]
        return digest([(path.name, file_digest(path)) for path in paths if "index" not in path.name])

    def digests(self) -> Digests:
        """Of the files that decide what the model computes. The weights must have been fetched."""
        return digests_of([*weight_files(self.folder), self.folder / "config.json"])

    def weights_digest(self) -> str:
        """Format 1's mark, from samples of the files."""
        adapter = self.adapter and [file_digest(path) for path in weight_files(self.adapter)]
        return digest(self.commit or [_sample(path) for path in weight_files(self.folder)], adapter)


def locate(name: str, revision: str | None = None) -> ModelFiles:
    """Config and tokenizer, without the weights."""
    path = expanded(name).absolute()
    if any((path / name).exists() for name in ("summary.json", "plan.json", f"model/{DESCRIPTION}")):
        path = path / "model"
    record = recorded(path) if (path / DESCRIPTION).exists() else {}
    if (path / "adapter_config.json").exists():
        fix = "Restore it, or name another model."
        adapter = read_record(
            path / "adapter_config.json", fix, lambda each: (each["base_model_name_or_path"], each.get("revision"))
        )
        base = find_base(*adapter, near=path, check=partial(check_digests, expected=record.get("base_files") or {}))
        return ModelFiles(base.name, base.folder, base.commit, path)
    if (path / "config.json").exists():
        return ModelFiles(str(path), path)
    if path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UsageError(f"There is no model at {path}.", "Point model.name at a folder that holds config.json.")
    folder = _download(name, revision, _SMALL_FILES)
    return ModelFiles(name, folder, folder.name)


def find_base(name: str, revision: str | None, near: Path, check: Callable[[ModelFiles], None]) -> ModelFiles:
    """The base of the model saved in `near`. If a project has moved, its base is now at the same place within it."""
    moved = (str(path) for path in places_of(name, near) if os.path.isfile(path / "config.json"))  # noqa: PTH113
    problem = None
    for candidate in dict.fromkeys((name, *moved)):
        try:
            check(files := locate(candidate, revision))
            return files
        except UsageError as error:
            problem = problem or error
    assert problem
    if Path(name).is_absolute() and not Path(name).exists():
        raise UsageError(f"The base model is no longer at {name}.", BASE_FIX)
    raise problem


def places_of(name: str, near: Path) -> list[Path]:
    """Where an absolute path may be now, if it has moved together with `near`: first of all, where it was."""
    parts = Path(name).parts[1:] if Path(name).is_absolute() else ()
    return [
        parent.joinpath(*parts[start:]) for start in range(len(parts)) for parent in reversed(near.absolute().parents)
    ]


def check_digests(files: ModelFiles, expected: Digests) -> None:
    if expected:
        fetch_weights(files)
        check_files(files.folder, expected, BASE_FIX)
        if added := [path for path in weight_files(files.folder) if path.name not in expected]:
            raise Damaged(files.folder, f"{added[0].name} was not there in training", BASE_FIX)


def fetch_weights(files: ModelFiles) -> None:
    for patterns in (("model*.safetensors",), ("pytorch_model*.bin",)):
        if files.commit and missing_weights(files.folder):
            _download(files.name, files.commit, patterns, progress=True)
    if missing := missing_weights(files.folder):
        fix = "Run `finetune fetch` with the same settings on a machine with network access."
        raise UsageError(f"{missing} of {files.name} is missing.", fix if files.commit else "Copy it there.")
    for path in weight_files(files.folder):
        check_form(path, f"Delete {path.resolve()}, and it is downloaded again." if files.commit else "Copy it again.")


def missing_weights(folder: Path) -> str | None:
    """The name of a weight file that should be there and is not."""
    absent = "model.safetensors"
    for single in ("pytorch_model.bin", "model.safetensors"):
        index = folder / f"{single}.index.json"
        wanted = read_record(index, "Copy it again.", _shards) if index.exists() else [single]
        lacking = [name for name in wanted if not (folder / name).exists()]
        if not lacking:
            return None
        absent = lacking[0]
    return absent


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*model*.safetensors")) or sorted(folder.glob("*model*.bin"))


def offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")


def _download(name: str, revision: str | None, patterns: tuple[str, ...], progress: bool = False) -> Path:
    from huggingface_hub import errors, hf_hub_download, snapshot_download
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

    (enable_progress_bars if progress and os.isatty(2) else disable_progress_bars)()
    try:
        # The commit is that of a file, as transformers takes it. A mirror's index may name one that it does not hold.
        commit = Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
        return Path(snapshot_download(name, revision=commit, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
    except errors.GatedRepoError:
        fix = f"Accept its terms at https://huggingface.co/{name}, then run `hf auth login` or set HF_TOKEN."
        raise UsageError(f"{name} is a gated model, and you have no access.", fix) from None
    except errors.RevisionNotFoundError:
        raise UsageError(f"{name} has no revision {revision}.", "Correct model.revision.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        fix = "Check the spelling of model.name. For a private model, run `hf auth login` or set HF_TOKEN."
        raise UsageError(f"{name} is neither a folder nor a model on the Hub.", fix) from None
    except errors.RemoteEntryNotFoundError:
        raise UsageError(
            f"{name} has no config.json.", "Name a transformers model, not a GGUF file or an adapter."
        ) from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        if offline():
            wanted = "config.json" if patterns == _SMALL_FILES else "model.safetensors"
            fix = "Run `finetune fetch` with the same settings on a machine with network access."
            raise UsageError(f"HF_HUB_OFFLINE is set, and {wanted} of {name} is not in the cache.", fix) from None
        fix = "Check the spelling of model.name, the network, and your access (`hf auth login` or HF_TOKEN)."
        raise UsageError(f"Could not get {name} from the Hub.", fix, redact(str(error)).splitlines()[0]) from None
    except transfer_errors() as error:
        raise UsageError(f"The download of {name} failed.", TRANSFER_FIX, describe_error(error)) from None


def transfer_errors() -> tuple[type[Exception], ...]:
    """Of a proxy, a broken connection or a full disk. Xet's native code raises RuntimeError."""
    from huggingface_hub import errors

    return errors.HTTPError, errors.XetDownloadError, OSError, RuntimeError  # type: ignore[attr-defined]


def describe_error(error: Exception) -> str:
    return redact(f"{type(error).__name__}: {error}").splitlines()[0][:300]


def _shards(index: dict[str, Any]) -> list[str]:
    return sorted(set(index["weight_map"].values()))


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def _sample(path: Path) -> str:
    """Tells checkpoints apart without reading hundreds of gigabytes."""
    size = path.stat().st_size
    with path.open("rb") as file:
        pieces = [os.pread(file.fileno(), _SAMPLED_BYTES, size * eighth // 8) for eighth in range(8)]
    return digest(size, hashlib.sha256(b"".join(pieces)).hexdigest())
