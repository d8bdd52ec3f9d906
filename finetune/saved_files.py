"""Whether a saved model's folder is whole, by the digests in its `finetune.json`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from finetune.errors import Damaged
from finetune.files import digest
from finetune.stored import Digests, check_files, check_form, digests_of, read_record

DESCRIPTION = "finetune.json"
FORMAT = 1
REBUILD = "Run the command that trained it again, which rebuilds it."

# People edit the model card, and tell peft where the base has moved to.
_THEIRS_TO_EDIT = ("README.md", DESCRIPTION, "adapter_config.json")


def describe_files(folder: Path) -> dict[str, Any]:
    """The fields of `finetune.json` by which its folder is checked."""
    files = digests_of(path for path in sorted(folder.iterdir()) if path.is_file())
    has_adapter = "adapter_config.json" in files
    return {"files": files, "adapter_settings": _adapter_settings(folder, REBUILD) if has_adapter else None}


def recorded(folder: Path, fix: str = REBUILD) -> dict[str, Any]:
    """The checked `finetune.json` of a folder whose files are as it says."""
    record = read_record(folder / DESCRIPTION, fix, dict, FORMAT)
    files: Digests = record.get("files") or {}
    check_files(folder, {name: found for name, found in files.items() if name not in _THEIRS_TO_EDIT}, fix)
    if record.get("adapter_settings") and record["adapter_settings"] != _adapter_settings(folder, fix):
        raise Damaged(folder / "adapter_config.json", "its settings have changed since they were recorded", fix)
    if not files:
        is_adapter = any(folder.glob("adapter_*"))
        needed = ("adapter_config.json", "adapter_model.safetensors") if is_adapter else ("config.json",)
        for path in {*folder.iterdir(), *(folder / name for name in (*needed, "tokenizer_config.json"))}:
            check_form(path, fix)
        if not any(folder.glob("*.safetensors")):
            raise Damaged(folder / "model.safetensors", None, fix)
    return record


def _adapter_settings(folder: Path, fix: str) -> str:
    return digest(read_record(folder / "adapter_config.json", fix, dict) | {"base_model_name_or_path": None})
