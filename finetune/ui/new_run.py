"""The form for a new run: from its fields to a command, and from an error to the field that can mend it."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from finetune.common.errors import ConfigError, FinetuneError, UsageError
from finetune.common.files import redact
from finetune.config.keys import all_keys, parse_overrides
from finetune.config.schema import Config
from finetune.ui.access import Roots, check_keys, typed_settings

# The fields that are named after their keys. Two more are the run's `name`, and `more` for any other key.
KEYS = ("data.path", "data.prompt", "data.response", "data.system", "model.name", "method", "train.epochs")
FIELDS = (*KEYS, "name", "more")


@dataclass
class Proposal:
    """What the form would start. It holds as much as was found before any error."""

    words: list[str] = field(default_factory=list)
    run: Path | None = None
    preview: dict[str, Any] = field(default_factory=dict)
    error: FinetuneError | None = None
    wrong_field: str | None = None


def propose(roots: Roots, form: Mapping[str, str]) -> Proposal:
    proposal = Proposal()
    try:
        proposal.words = _words(form)
        overrides = parse_overrides(proposal.words)
        check_keys(overrides, roots)
        if not overrides.get("data.path"):
            raise ConfigError("data.path is empty.", "Choose a file, or upload one.")
        proposal.preview = _preview(roots, overrides, _checked_name(form.get("name", "").strip()))
        if problem := proposal.preview.get("error"):
            raise FinetuneError(**problem)
        proposal.run = roots.confined(Path(proposal.preview["run"]))
        proposal.words.append(f"output={roots.as_typed(proposal.run)}")
    except FinetuneError as error:
        proposal.error = error
        proposal.wrong_field = _field_for(error, proposal.preview.get("stage"))
    return proposal


def _words(form: Mapping[str, str]) -> list[str]:
    # A browser sends line breaks as Windows writes them.
    typed = {key: form.get(key, "").strip().replace("\r\n", "\n") for key in FIELDS}
    if typed["method"] == Config().method:
        typed["method"] = ""
    if "\0" in "".join(typed.values()):
        raise ConfigError("A setting holds a NUL character.", "Retype it.")
    return [*(f"{key}={typed[key]}" for key in KEYS if typed[key]), *typed_settings(typed["more"])]


def _checked_name(name: str) -> str:
    if name and not re.fullmatch(r"\w[\w.+=-]{0,59}", name):
        raise UsageError("That name cannot be the run's output folder.", "Use up to 60 letters, digits, - and _.")
    return name


def _preview(roots: Roots, overrides: dict[str, Any], name: str) -> dict[str, Any]:
    """In a process of its own, so that neither a tokenizer nor a large file stays in the page's memory."""
    request = {"roots": list(map(str, roots)), "overrides": overrides, "name": name}
    done = subprocess.run(
        [sys.executable, "-P", "-m", "finetune.ui.preview"],
        input=json.dumps(request, default=str).encode(),
        capture_output=True,
        cwd=roots.work,
        check=False,
    )
    if done.returncode:
        last_lines = "\n".join(done.stderr.decode(errors="replace").splitlines()[-3:])
        fix = "Run finetune data with these settings in a terminal, to see why."
        raise FinetuneError("The data could not be prepared.", fix, redact(last_lines))
    return dict(json.loads(done.stdout))


def _field_for(error: FinetuneError, stage: str | None) -> str:
    """That of the first key that the cause names, or else the fix, or else that of the stage which failed."""
    fields = {key: key for key in KEYS} | {"output": "name"}

    def keys_in(text: str) -> list[str]:
        return [word for word in re.findall(r"\w+(?:\.\w+)*", text) if word in all_keys()]

    if named := keys_in(error.what):
        return fields.get(named[0], "more")
    if stage is None:
        return "more"
    by_stage = {"model": "model.name", "data": "data.path", "plan": "model.name", "folder": "name"}
    return next((fields[key] for key in keys_in(error.fix) if key in fields), by_stage[stage])
