"""Write a run as one 16-bit transformers model, and check it against what it was made from."""

from __future__ import annotations

import fnmatch
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from finetune.common.errors import GuardError, UsageError
from finetune.common.files import read_json, write_text
from finetune.common.hub import locate
from finetune.config.schema import Dtype
from finetune.exporters.result import Export
from finetune.inference.tuned import Tuned
from finetune.model import save
from finetune.model.families.structure import is_wrapper, load_config
from finetune.model.weights.merge import Merger
from finetune.model.weights.quantized import TORCH
from finetune.model.weights.shards import Checkpoint, write_checkpoint
from finetune.plan.precision import merged_dtype
from finetune.run.model_card import usage

_WORST_LAYER, _LEAST_KEPT = 0.02, 0.98
# A tiny update is measured through rounding's noise, so a miss counts only beyond this many standard errors.
_STANDARD_ERRORS = 4
_MAY_DIFFER = re.compile("dtype|vocab_size|name_or_path|transformers_version|architectures|quantization_config")


def write_merged(tuned: Tuned, own: Path, folder: Path, on_original: bool, for_gguf: bool = False) -> Export:
    """`own` has the files of the run's model that we wrote."""
    trusted = tuned.config.model.trust_remote_code
    source = tuned.base_files().folder if tuned.is_adapter else own
    merger = _merger(tuned, source, on_original)
    stored = read_json(source / "config.json")
    dtype: Dtype = merged_dtype(tuned.saved.compute, stored.get("dtype") or stored.get("torch_dtype"), for_gguf)
    original = source if tuned.is_adapter else _original_of_whole(tuned)
    folder.mkdir()
    save.write_config(original, folder, dtype, merger.rows, trusted)
    write_side_files(tuned, own, original, folder, is_adapter=False)
    write_checkpoint(merger.tensors(TORCH[dtype]), folder)

    worst, kept = merger.compare(Checkpoint(folder))
    result = Export(
        format="merged",
        path=folder,
        dtype=dtype,
        layer_difference=worst,
        update_kept=kept.share if kept.update else None,
    )
    if not ((worst or 0) <= _WORST_LAYER and kept.share + _STANDARD_ERRORS * kept.standard_error >= _LEAST_KEPT):
        fix = "Nothing was written. Serve the run itself: finetune serve RUN."
        raise GuardError("The merged model does not match its base plus adapter.", fix, "\n".join(result.checks()))
    return result


def _merger(tuned: Tuned, source: Path, on_original: bool) -> Merger:
    vocabulary, trusted = tuned.saved.vocabulary, tuned.config.model.trust_remote_code
    if not tuned.is_adapter:
        before = None
        with suppress(UsageError):  # a whole model needs no base
            before = tuned.base_files().folder
        return Merger(source, None, vocabulary, trusted, before=before)
    was_quantized = tuned.plan.method in ("qlora", "lora8bit") and not tuned.plan.facts.quantized_bits
    trained_on = (tuned.precision, tuned.device) if was_quantized and not on_original else None
    return Merger(source, tuned.adapter, vocabulary, trusted, trained_on)


def _original_of_whole(tuned: Tuned) -> Path:
    """The folder with a whole model's config and tokenizer as its makers wrote them.

    That is the saved model, except that format 1's first release rewrote them. So the base is used while it is there.
    """
    if tuned.saved.files:
        return tuned.folder.model
    try:
        base = locate(tuned.saved.base, tuned.saved.revision).folder
    except UsageError:
        return tuned.folder.model
    ours, theirs = (load_config(each, tuned.config.model.trust_remote_code) for each in (tuned.folder.model, base))
    return base if _architecture(ours.to_dict()) == _architecture(theirs.to_dict()) else tuned.folder.model


def _architecture(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _architecture(value) for key, value in settings.items() if not _MAY_DIFFER.search(str(key))}


# An export's files beside its weights. They get published, so they are only ours, and name no local path.

# Format 1's first release kept no list of what it wrote.
_FIRST_RELEASE = (
    *("adapter_config.json", "adapter_model.safetensors", "config.json", "generation_config.json", "README.md"),
    *("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
)


def link_own_files(tuned: Tuned, folder: Path) -> Path:
    """A folder of links to the files that we wrote into the run's model, and to nothing that lies beside them."""
    folder.mkdir()
    for path in tuned.folder.model.iterdir():
        if tuned.saved.files:
            is_ours = path.name in tuned.saved.files
        else:
            is_ours = any(fnmatch.fnmatch(path.name, pattern) for pattern in _FIRST_RELEASE)
        # The card has no digest, since people edit it. A link in its place could lead anywhere.
        if is_ours and not (path.name == "README.md" and path.is_symlink()):
            (folder / path.name).symlink_to(path.absolute())
    return folder


def write_side_files(tuned: Tuned, own: Path, original: Path, folder: Path, is_adapter: bool) -> None:
    """`original` is the base. For a whole model, `folder` already holds its config."""
    saved, trusted = tuned.saved.published(), tuned.config.model.trust_remote_code
    prompting = saved.prompting if saved.uses_template else None
    # The first release rewrote the tokenizer's files, so for its runs they are taken from the base.
    save.write_processors(own if tuned.saved.files else original, folder, tuned.tokenizer, prompting, trusted)
    has_settings = (own / "generation_config.json").exists()
    settings = GenerationConfig.from_pretrained(own) if has_settings else GenerationConfig()
    save.greedy(settings, saved.stop_ids).save_pretrained(folder)
    write_text(folder / "finetune.json", saved.model_dump_json(indent=2))

    has_towers = is_wrapper(load_config(original if is_adapter else folder, trusted))
    section = usage(tuned.plan, has_towers, is_adapter, saved.vocabulary)
    card = (own / "README.md").read_text("utf-8", "replace") if (own / "README.md").exists() else section
    card = _without_folders(re.sub(r"## Use\n\n(    .*\n)+", lambda _: section, card, count=1), tuned)
    write_text(folder / "README.md", card if is_adapter else card.replace("name: peft", "name: transformers", 1))


def _without_folders(card: str, tuned: Tuned) -> str:
    """Release 0.1 left relative paths in the card's recipe. The run's own config has made the local ones absolute."""
    data = tuned.config.data
    on_the_hub = {data.path, data.eval_path, *(source.path for source in data.mix)}

    def name(found: re.Match[str]) -> str:
        return found[0] if found[2] in on_the_hub and not found[2].startswith("/") else found[1] + Path(found[2]).name

    card = re.sub(r"(?m)^(    +(?:- )?(?:eval_)?path: )(.+)$", name, card)
    return re.sub(r"(?m)^(    +- ).*/(.*\.py:\w+)$", r"\1\2", card)
