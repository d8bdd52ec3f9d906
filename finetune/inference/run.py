"""A run folder, as Python sees it."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from rich.console import RenderableType

from finetune.common.display import Displayable, fields
from finetune.common.errors import ConfigError, Damaged, UsageError
from finetune.common.files import as_shown, expanded
from finetune.config.keys import flatten
from finetune.data.rows.conversations import Conversation
from finetune.data.tokens.prompting import with_preamble
from finetune.data.tokens.replies import Reply
from finetune.inference.checkpoint_model import is_checkpoint, model_of
from finetune.inference.options import Decoding, as_conversation
from finetune.run.folder import RunFolder
from finetune.run.migration import open_run
from finetune.scoring.verdict import Verdict

if TYPE_CHECKING:
    from finetune.plan.schema import Plan


class Generated(str):
    """An answer's content, with the rest of the answer as attributes."""

    reasoning: str
    tool_calls: list[dict[str, Any]]
    cut_off: bool
    messages: list[dict[str, Any]]
    """All of the model's turns, and between them the results of the run's tools."""

    @classmethod
    def of(cls, reply: Reply, cut_off: bool, messages: list[dict[str, Any]] | None = None) -> Generated:
        text = cls(reply.content)
        text.messages = messages or [reply.as_message()]
        text.reasoning, text.tool_calls, text.cut_off = reply.reasoning, reply.tool_calls, cut_off
        return text


class Run(Displayable):
    """Holds no model: each method that needs one loads it, and frees it afterwards."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = expanded(path).absolute()
        self.path = path.parent if (path / "finetune.json").exists() and path.name == "model" else path
        self.checkpoint = path if is_checkpoint(path) else None
        """If it was opened at one, whose weights are then its model."""
        self.path = path.parent.parent if self.checkpoint else self.path
        self._folder = RunFolder(self.path)

    @property
    def model_path(self) -> Path:
        return model_of(self.checkpoint) if self.checkpoint else self._folder.model

    @property
    def summary(self) -> dict[str, Any]:
        return self._folder.summary()

    @property
    def status(self) -> str:
        """`finished`, `stopped` or `failed`; or `unfinished` while it runs, and after a kill."""
        return str(self.summary.get("status", "unfinished"))

    @property
    def verdict(self) -> Verdict | None:
        """None until the run has finished, and for a run of release 0.1."""
        stored = self.summary.get("verdict")
        return Verdict.model_validate(stored) if stored else None

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return self._folder.metrics()

    @property
    def plan(self) -> Plan:
        return existing_folder(Run(self.path)).plan()

    def load(self, *, overrides: Mapping[str, Any] | None = None) -> tuple[Any, Any]:
        """The model and its tokenizer. `model.name` in `overrides` says where the base model is, if it has moved."""
        from finetune.inference.tuned import Tuned

        given = only_base(overrides)
        tuned = Tuned(existing_folder(self, given), given)
        if tuned.saved.uses_template:
            tuned.tokenizer.chat_template = with_preamble(tuned.tokenizer, tuned.saved.prompting)
        return tuned.load(towers=True), tuned.tokenizer

    @overload
    def generate(self, prompt: str | list[dict[str, Any]], **options: Any) -> str: ...

    @overload
    def generate(self, prompt: list[str] | list[list[dict[str, Any]]], **options: Any) -> list[str]: ...

    def generate(  # type: ignore[misc]
        self,
        prompt: Any,
        *,
        max_new_tokens: int = 256,
        temperature: float | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        base: bool = False,
        tools: list[dict[str, Any]] | None = None,
        images: Any = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> str | list[str]:
        """The answer to a prompt or a list of messages, or the answers to a list of either.

        It is greedy unless `temperature` or `top_p` is given. With `base`, it is that of the model before training.
        `images` is a path or one of Pillow's images, or a list of them. For a list of prompts, it has an entry each.
        A run that was trained with tools calls them, unless `tools` describes the caller's own.
        """
        decoding, given = Decoding.of(max_new_tokens, temperature, top_p, seed), only_base(overrides)
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else list(prompt) if isinstance(prompt, tuple) else prompt
        is_batch = isinstance(prompt, list) and not any(isinstance(each, dict) for each in prompt)
        prompts = prompt if is_batch else [prompt]
        shown = images if is_batch and images is not None else [images] * len(prompts)
        if not isinstance(shown, list | tuple) or len(shown) != len(prompts):
            raise UsageError("images does not match the list of prompts.", "Give a list with an entry for each prompt.")
        conversations = [_as_typed(each, tools, own) for each, own in zip(prompts, shown, strict=True)]
        folder = existing_folder(self, given)
        from finetune.inference.tuned import Tuned

        tuned = Tuned(folder, given)
        answers: list[str]
        if not any(each.tools for each in conversations) and tuned.player:
            starts = [tuned.start(each, decoding, row) for row, each in enumerate(conversations)]
            with tuned.sampling(tuned=not base, rows=len(starts)) as sampler:
                episodes = [played.episode for played in tuned.play(sampler, starts)]
            answers = [Generated.of(each.answer, bool(each.limit), each.messages) for each in episodes]
            return answers if is_batch else answers[0]

        requests = [tuned.request(each, decoding, row) for row, each in enumerate(conversations)]
        with tuned.sampling(tuned=not base, rows=len(requests)) as sampler:
            completions = sampler.sample(requests)
        answers = [
            Generated.of(tuned.replies.read(request.prompt, completion, asked.tools), not completion.has_stopped)
            for asked, request, completion in zip(conversations, requests, completions, strict=True)
        ]
        return answers if is_batch else answers[0]

    def __repr__(self) -> str:
        return f"Run({str(self.checkpoint or self.path)!r})"

    def __rich__(self) -> RenderableType:
        return fields(
            [("Checkpoint", str(self.checkpoint)), ("Model", str(self.model_path))]
            if self.checkpoint
            else describe(self)
        )


def _as_typed(prompt: Any, tools: Any, images: Any) -> Conversation:
    """Plain messages reach the template as they are, whatever their roles."""
    turns = prompt if isinstance(prompt, list) else []
    is_plain = all(
        isinstance(turn, dict) and type(turn.get("role")) is type(turn.get("content")) is str for turn in turns
    )
    listed = images if isinstance(images, list | tuple) else [images]
    listed = [image for image in listed if image is not None]
    if turns and is_plain and not (tools or listed):
        return Conversation(turns)
    return as_conversation(prompt, tools, listed, Path.cwd())


def existing_folder(run: Run, overrides: Mapping[str, Any] | None = None) -> RunFolder:
    """Of the `overrides`, it takes `model.name`: where the base is now."""
    folder = open_run(run.path)
    if not any((run.path / name).exists() for name in ("plan.json", "model/finetune.json", "checkpoints")):
        raise UsageError(f"{run.path} is not a run folder.", "Give the folder that training printed as its output.")
    folder.record()
    with suppress(Damaged):  # no verb needs the summary
        folder.summary()  # refuses a format from the future
    if run.checkpoint:
        folder.model, folder.checkpoint = model_of(run.checkpoint, (overrides or {}).get("model.name")), run.checkpoint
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
    losses = [line.get("divergence", line["loss"]) for line in run.metrics if line.get("loss") is not None]
    held_out = [line["eval_loss"] for line in run.metrics if line.get("eval_loss") is not None]
    loss = f"{losses[0]:.3f} → {losses[-1]:.3f}" if losses else "not known"
    loss += f"; held out {held_out[0]:.3f} → {summary['eval_loss']:.3f}" if held_out and summary["eval_loss"] else ""
    best = f"; the model is that of step {summary['saved_step']}" if summary["saved_step"] != summary["steps"] else ""
    rows = [
        ("Finished", f"{summary['steps']:,} steps at {summary['tokens_per_second'] or 0:,.0f} tokens/s{best}"),
        ("Loss", loss),
    ]
    if rewards := [line["reward"] for line in run.metrics if "reward" in line]:
        first, last = ("none" if each is None else f"{each:.3f}" for each in (rewards[0], rewards[-1]))
        held = {line["step"]: line["eval_reward"] for line in run.metrics if line.get("eval_reward") is not None}
        change = (
            f"; held out {held[0]:.3f} → {held[summary['saved_step']]:.3f}"
            if {0, summary["saved_step"]} <= held.keys()
            else ""
        )
        rows[1] = ("Reward", f"{first} → {last}{change}")
    if accuracies := [line["eval_accuracy"] for line in run.metrics if line.get("eval_accuracy") is not None]:
        rows.append(("Accuracy", f"held out {accuracies[0]:.0%} → {accuracies[-1]:.0%}"))
    for sample in summary["samples"][:1]:
        rows += [(key.capitalize(), _one_line(sample[key])) for key in ("prompt", "before", "after")]
    path = Path(as_shown(run.path))
    rows += [("Model", str(path / "model")), ("Report", str(path / "report.html"))]
    quoted, data = shlex.quote(str(path)), "" if held_out else " data.path=FILE"
    commands = [
        f'finetune generate {quoted} "Your prompt"' + (" --image FILE" if summary["data"].get("images") else ""),
        f"finetune eval {quoted}{data}",
        f"finetune predict {quoted} data.path=FILE --to predictions.csv",
        f"finetune serve {quoted}",
        f"finetune export {quoted} --format merged --to FOLDER",
    ]
    verdict = run.verdict
    if verdict is None:
        return [*rows, ("Next", "\n".join(commands))]
    rows += [("Verdict", "\n".join(verdict.lines())), ("Next", verdict.advice)]
    if verdict.status in ("learned", "unmeasured"):
        others = [command for command in commands if command.split()[:2] != verdict.advice.split()[:2]]
        rows.append(("Also", "\n".join(others)))
    return rows


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 240 else f"…{line[-240:]}"
