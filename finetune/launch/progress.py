"""What the user sees of a run: a bar on a terminal or in a notebook, and plain lines anywhere else."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn
from rich.text import Text

from finetune.common.display import Terminal, count, duration, fields
from finetune.common.findings import Finding
from finetune.messages import events
from finetune.prepare.pipeline import Prepared

PHASES = {
    "running the teacher": "Running the teacher",
    "loading": "Loading the model",
    "rehearsing": "Rehearsing",
    "reference": "Scoring the reference",
    "scoring": "Scoring the base on the held-out rows",
    "searching": "Searching for the learning rate",
    "saving": "Saving the model and reading it back",
}
RECENT_STEPS = 20
_SECONDS_BETWEEN_LINES = 10


class Reporter:
    def __init__(self, quiet: bool = False, stderr: bool = False) -> None:
        self.console = Terminal(quiet=quiet, stderr=stderr, highlight=False, markup=False, emoji=False)
        self._live = not quiet and (self.console.is_terminal or self.console.is_jupyter)
        if not self._live:
            self.console.width = 10_000  # a log is searched, so its lines must not be wrapped
        self._recent: deque[dict[str, Any]] = deque(maxlen=RECENT_STEPS)
        self._bar: tuple[Progress, TaskID] | None = None
        self._notebook: Any = None
        self._teacher_comes_first = False
        self._phase, self._steps, self._printed_at = "", 0, 0.0

    def introduce(self, prepared: Prepared, output: object = None) -> None:
        plan, report = prepared.plan, prepared.data.report
        self._steps = plan.steps or 0
        self._teacher_comes_first = plan.teacher is not None and plan.teacher.answers != "student"
        rows = [*plan.brief(), ("Data", report.headline()), *([("Output", str(output))] if output else [])]
        self.show([*rows, *(("Note", note) for note in (*plan.notes, *report.notes))])
        for warning in prepared.warnings:
            self.warn(warning)

    def show(self, rows: list[tuple[str, str]]) -> None:
        if self._live:
            self.console.print(fields(rows))
        else:
            self.say("\n".join(f"{label:<8} " + text.replace("\n", "\n" + " " * 9) for label, text in rows))

    def say(self, text: str, style: str = "") -> None:
        self.console.print(Text(text, style), soft_wrap=True)

    def warn(self, finding: Finding) -> None:
        self.say(f"Warning: {finding}", "yellow")

    def on(self, event: events.Event) -> None:
        match event:
            case events.Entered(phase, sender="rank-0") if phase != self._phase:
                self._phase = phase
                is_before_teacher = phase == "loading" and self._teacher_comes_first
                self._teacher_comes_first = False
                if phase in PHASES and not is_before_teacher:
                    self.close()
                    self.say(f"{PHASES[phase]}…", "dim")
            case events.Stopping():
                self.say("Stopping at the end of this step. Press Ctrl-C again to stop without saving.")
            case events.Metrics(line) if "eval_reward" in line:
                self.say(f"step {line['step']}  held-out {_reward(line, 'eval_')}")
            case events.Metrics(line) if "eval_loss" in line:
                self.say(f"step {line['step']}  held-out {_loss(line, 'eval_')}")
            case events.Tried(trial):
                self.say(
                    f"train.lr={trial.lr:g}  held-out loss {_number(trial.loss)} after {count(trial.steps, 'step')}"
                )
            case events.Searched(rate):
                self.say(f"Training with train.lr={rate:g}.")
            case events.ReferenceProgress(share):
                self.say(f"Scoring the reference: {share:.0%}", "dim")
            case events.TeacherProgress(work, done, rows, seconds_left):
                left = f", {duration(seconds_left)} left" if done < rows else ""
                self.say(f"The teacher's {work}: {done:,} of {count(rows, 'row')}{left}", "dim")
            case events.Metrics(line):
                self._advance(line)

    def close(self) -> None:
        if self._bar:
            self._bar[0].stop()
        self._bar = None

    def _advance(self, metrics: dict[str, Any]) -> None:
        self._recent.append(metrics)
        step = metrics["step"]
        status = step_status(self._recent, self._steps)
        if self.console.is_jupyter and self._live:
            self._update_cell(
                f"<progress value={step} max={self._steps}></progress> step {step}/{self._steps} {status}"
            )
        elif self._live:
            if self._bar is None:
                progress = Progress(
                    BarColumn(24), MofNCompleteColumn(), TextColumn("{task.description}"), console=self.console
                )
                self._bar = progress, progress.add_task("", total=self._steps)
                progress.start()
            self._bar[0].update(self._bar[1], completed=step, description=status)
        elif step == self._steps or time.monotonic() - self._printed_at > _SECONDS_BETWEEN_LINES:
            self._printed_at = time.monotonic()
            self.say(f"step {step}/{self._steps}  {status}")

    def _update_cell(self, html: str) -> None:
        """rich's live display would need ipywidgets."""
        from IPython.display import HTML, display

        self._notebook = self._notebook or display(HTML(html), display_id=True)
        self._notebook.update(HTML(html))


def step_status(recent: Sequence[dict[str, Any]], steps: int) -> str:
    """From the metrics of the last few steps: what the run has learned, its speed, and the time left."""
    last = recent[-1]
    seconds = sum(line["seconds"] for line in recent)
    speed = sum(line["tokens"] for line in recent) / seconds
    left = duration((steps - last["step"]) * seconds / len(recent))
    learned = _reward(last) if "reward" in last else _loss(last)
    return f"{learned}  {speed:,.0f} tokens/s  {left} left"


def _number(value: float | None) -> str:
    return "non-finite" if value is None else f"{value:.4f}"


def _loss(line: dict[str, Any], prefix: str = "") -> str:
    name = "divergence" if f"{prefix}divergence" in line else "loss"
    text = f"{name} {_number(line[prefix + name])}"
    for share in ("accuracy", "agreement"):
        if line.get(prefix + share) is not None:
            text += f"  {share} {line[prefix + share]:.0%}"
    return text


def _reward(line: dict[str, Any], prefix: str = "") -> str:
    reward, spread, length = (line[prefix + name] for name in ("reward", "reward_std", "length"))
    calls = ""
    if f"{prefix}tool_calls" in line:
        calls = f"  calls {line[f'{prefix}tool_calls']:.1f} ({line[f'{prefix}tool_failures']:.0%} failed)"
    kl = f"  KL {line['kl']:.3f}" if line.get("kl") is not None else ""
    return f"reward {'none' if reward is None else f'{reward:.3f} ± {spread:.3f}'}  length {length:.0f}{kl}{calls}"
