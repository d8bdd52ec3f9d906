"""An export's model card and `finetune.json`, which get published and so name no local path."""

from __future__ import annotations

import re
from pathlib import Path

from finetune.files import write_text
from finetune.infer.tuned import Tuned
from finetune.model.families.structure import is_wrapper, load_config
from finetune.run.model_card import usage


def describe_export(tuned: Tuned, folder: Path, is_adapter: bool) -> None:
    """`folder` holds a copy of the run's card, and a whole model's config."""
    saved = tuned.saved.published()
    config = load_config(tuned.base_files().folder if is_adapter else folder, tuned.config.model.trust_remote_code)
    section = usage(is_wrapper(config), saved.base if is_adapter else None)
    own = (folder / "README.md").read_text("utf-8", "replace") if (folder / "README.md").exists() else section
    card = re.sub(r"## Use\n\n(    .*\n)+", lambda _: section, own, count=1)
    write_text(folder / "README.md", card if is_adapter else card.replace("name: peft", "name: transformers", 1))
    write_text(folder / "finetune.json", saved.model_dump_json(indent=2))
