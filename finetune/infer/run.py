"""A run folder, as Python sees it."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType

from finetune.config.keys import flatten
from finetune.display import Displayable, fields
from finetune.errors import ConfigError, Damaged, UsageError
from finetune.files import expanded
from finetune.run.folder import RunFolder

if TYPE_CHECKING:
    from finetune.plan.schema import Plan


class Run(Displayable):
    """Holds no model: each method that needs one loads it, and frees it afterwards."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = expanded(path).absolute()
        self.path = path.parent if (path / "finetune.json").exists() and path.name == "model" else path
        self._folder = RunFolder(self.path)

    @property
    def model_path(self) -> Path:
        return self._folder.model

    @property
    def summary(self) -> dict[str, Any]:
        return self._folder.summary()

    @property
    def status(self) -> str:
        """`finished`, `stopped` or `failed`; or `unfinished` while it runs, and after a kill."""
        return str(self.summary.get("status", "unfinished"))

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return self._folder.metrics()

    @property
    def plan(self) -> Plan:
        return existing_folder(self).plan()

    def load(self, *, overrides: Mapping[str, Any] | None = None) -> tuple[Any, Any]:
        """The model and its tokenizer. `model.name` in `overrides` says where the base model is, if it has moved."""
        from finetune.infer.tuned import Tuned

        tuned = Tuned(existing_folder(self), only_base(overrides))
        return tuned.load(towers=True), tuned.tokenizer

    def generate(
        self,
        prompt: str | list[dict[str, Any]],
        *,
        max_new_tokens: int = 256,
        base: bool = False,
        overrides: Mapping[str, Any] | None = None,
    ) -> str:
        """The greedy answer to a prompt or a list of messages; with `base`, that of the model before training."""
        from finetune.infer.tuned import Tuned

        tuned = Tuned(existing_folder(self), only_base(overrides))
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        with tuned.loaded(tuned=not base) as model:
            return tuned.answer(model, messages, max_new_tokens, None)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __rich__(self) -> RenderableType:
        return fields(describe(self))


def existing_folder(run: Run) -> RunFolder:
    folder = RunFolder(run.path)
    if not any((run.path / name).exists() for name in ("plan.json", "model/finetune.json", "checkpoints")):
        raise UsageError(f"{run.path} is not a run folder.", "Give the folder that training printed as its output.")
    folder.record()
    with suppress(Damaged):  # no verb needs the summary
        folder.summary()  # refuses a format from the future
    return folder


def only_base(overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    given = flatten(overrides or {}, "")
    if foreign := [key for key in given if key != "model.name"]:
        raise ConfigError(
            f"{foreign[0]} has no effect here.", "Only model.name applies; it says where the base is now."
        )
    return given


def describe(run: Run) -> list[tuple[str, str]]:
    summary = run.summary
    if run.status != "finished":
        return [("Run", str(run.path)), ("Status", run.status), *([("Cause", summary["error"])] if summary else [])]
    losses = [line["loss"] for line in run.metrics if line.get("loss") is not None]
    held_out = [line["eval_loss"] for line in run.metrics if line.get("eval_loss") is not None]
    loss = f"{losses[0]:.3f} → {losses[-1]:.3f}" if losses else "not known"
    loss += f"; held out {held_out[0]:.3f} → {summary['eval_loss']:.3f}" if held_out and summary["eval_loss"] else ""
    best = f"; the model is that of step {summary['saved_step']}" if summary["saved_step"] != summary["steps"] else ""
    rows = [
        ("Finished", f"{summary['steps']:,} steps at {summary['tokens_per_second'] or 0:,.0f} tokens/s{best}"),
        ("Loss", loss),
    ]
    if accuracies := [line["eval_accuracy"] for line in run.metrics if line.get("eval_accuracy") is not None]:
        rows.append(("Accuracy", f"held out {accuracies[0]:.0%} → {accuracies[-1]:.0%}"))
    for sample in summary["samples"][:1]:
        rows += [(key.capitalize(), _one_line(sample[key])) for key in ("prompt", "before", "after")]
    here = Path.cwd()
    path = run.path.relative_to(here) if run.path.is_relative_to(here) else run.path
    quoted, data = shlex.quote(str(path)), "" if held_out else " data.path=FILE"
    commands = (
        f'finetune generate {quoted} "Your prompt"',
        f"finetune eval {quoted}{data}",
        f"finetune export {quoted} --format merged --to FOLDER",
    )
    return [*rows, ("Model", str(path / "model")), ("Report", str(path / "report.html")), ("Next", "\n".join(commands))]


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 240 else f"…{line[-240:]}"
