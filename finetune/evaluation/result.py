"""The result of `finetune eval`, and what it leaves in the run folder: predictions, scores and their report."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import ConfigDict
from rich.console import Group, RenderableType
from rich.text import Text

from finetune.common.display import Displayable, count, table
from finetune.common.errors import UsageError
from finetune.common.files import write_text
from finetune.config.values import Frozen
from finetune.data.tokens.vision import image_paths
from finetune.inference.replies import without_frame
from finetune.inference.tuned import Tuned
from finetune.model.sampling.generation import Request
from finetune.report.page import Scored, WorstRow, render_report, write_scored
from finetune.scoring.checks import check
from finetune.scoring.classification import LabelReport, Outcome
from finetune.scoring.functions import Answer, Scores
from finetune.scoring.metrics import confusions

# The result of `finetune eval`.


class Evaluation(Displayable, Frozen):
    """Each of `eval.metrics` is a field too, under its name, and with `base_` before it. So is a run's `reward`."""

    model_config = ConfigDict(extra="allow")

    examples: int
    loss: float | None
    """Null if it is not finite."""
    perplexity: float | None
    exact_match: float | None
    """The share of last answers that greedy decoding reproduces, white space at the ends aside. Null for plain text."""
    base_loss: float | None
    base_perplexity: float | None
    base_exact_match: float | None
    label_accuracy: float | None = None
    """For a classifier: the share of rows whose likeliest label is the right one."""
    base_label_accuracy: float | None = None
    calibration_error: float | None = None
    """For a classifier: how far its confidence is from its accuracy, on average."""
    accuracy: float | None = None
    """For preferences: the share of rows with a margin above 0. The base is then the model before step 1."""
    margin: float | None = None
    base_accuracy: float | None = None
    base_margin: float | None = None
    trained_on: int | None = None
    """How many of the examples have a prompt that was trained on. Null if the run cannot tell."""
    predictions: Path | None
    notes: tuple[str, ...] = ()

    @property
    def json(self) -> float | None:  # type: ignore[override]
        """The metric, which a method of pydantic's would hide."""
        return (self.model_extra or {}).get("json")

    def side_by_side(self) -> list[tuple[str, str, str]]:
        """Each score that there is, as text: its name, the base's value and the tuned model's."""
        values = self.model_dump()
        patterns = {"loss": ".4f", "perplexity": ",.2f", "accuracy": ".1%", "margin": ".3f"}
        patterns |= {"label_accuracy": ".1%", "exact_match": ".1%", "calibration_error": ".3f"}
        patterns |= {name: ".3f" for name in self.model_extra or () if not name.startswith("base_")}

        def shown(name: str, pattern: str) -> str:
            return "–" if values.get(name) is None else format(values[name], pattern)

        rows = [
            (name.replace("_", " "), shown(f"base_{name}", pattern), shown(name, pattern))
            for name, pattern in patterns.items()
        ]
        return [row for row in rows if row[1:] != ("–", "–")]

    def __rich__(self) -> RenderableType:
        rows = self.side_by_side()
        written = [f"Each prediction is in {self.predictions}"] if self.predictions else []
        return Group(
            table((count(self.examples, "example"), "base", "tuned"), rows), *map(Text, [*self.notes, *written])
        )


# What an evaluation leaves in the run folder: each prediction, the scores, and their section of the report.

_ROWS_SHOWN = 10


def record_evaluation(
    tuned: Tuned,
    name: str,
    result: Evaluation,
    requests: Sequence[Request],
    answers: Mapping[str, list[Answer]],
    by_row: Mapping[str, Scores],
    outcomes: Sequence[Outcome],
) -> Evaluation:
    """`answers` has the tuned model's under "", and the base's under "base_". Only a classifier has `outcomes`.

    A read-only run only costs a note.
    """
    folder, pairs = tuned.folder, list(zip(answers[""], answers["base_"], strict=True))
    name += f"-{folder.checkpoint.name}" if folder.checkpoint else ""
    lines = (
        {
            "source": answer.origin,
            "prompt": without_frame(tuned.tokenizer, ("", ""), requests[row].prompt, requests[row].media).strip(),
            **({"images": image_paths(requests[row].media)} if requests[row].media else {}),
            "expected": answer.question.answer,
            "prediction": answer.text,
            **({"confidence": outcomes[row].confidence} if outcomes else {}),
            "base_prediction": base.text,
            "correct": bool(check("exact_match", answer.reply, answer.question)),
            **({"reasoning": answer.reply.reasoning} if answer.reply.reasoning else {}),
            **({"tool_calls": answer.reply.tool_calls} if answer.reply.tool_calls else {}),
            **({"episode": answer.messages} if answer.messages else {}),
            "scores": {metric: scores[row] for metric, scores in by_row.items()},
        }
        for row, (answer, base) in enumerate(pairs)
    )
    judged_by, scores = next(iter(by_row.items()), ("", []))
    imperfect = [(score, row) for row, score in enumerate(scores) if score is not None and score < 1]
    ranked = sorted(imperfect, key=lambda each: [others[each[1]] or 0 for others in by_row.values()])
    worst = [
        WorstRow(
            score=score,
            origin=answer.origin,
            prompt=answer.question.text[-1500:],
            expected=answer.question.answer or "",
            prediction=answer.reply.shown(),
            images=tuple(image_paths(requests[row].media)),
        )
        for score, row in ranked[:_ROWS_SHOWN]
        for answer in [answers[""][row]]
    ]
    scored = Scored(
        name=name,
        job=tuned.saved.job,
        examples=result.examples,
        scores=result.side_by_side(),
        confusions=[] if outcomes else confusions(answers[""], _ROWS_SHOWN),
        labels=LabelReport.of(outcomes) if outcomes else None,
        judged_by=judged_by,
        worst=worst,
    )
    try:
        if pairs:
            path = folder.path / "eval" / f"{name}.jsonl"
            write_text(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))
            result = result.replace(predictions=path)
        write_scored(folder.path, scored)
        with folder.locked():
            notes = (
                folder.write({"report.html": render_report(folder, summary).encode()})
                if (summary := folder.summary())
                else []
            )
    except OSError as error:
        notes = [f"The predictions could not be written to {folder.path / 'eval'}: {error.strerror}."]
    except UsageError as error:
        notes = [f"The report does not show these scores yet. {error.what}"]
    return result.replace(notes=(*result.notes, *notes))
