"""`report.html`: one file with no script and no link, in which users' text stays text."""

from __future__ import annotations

import base64
import io
import json
from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from finetune.common.display import duration
from finetune.common.stored import cached_record, write_record
from finetune.config.command import as_command
from finetune.config.values import Frozen
from finetune.data.read.images import load_image
from finetune.data.read.records import Malformed
from finetune.data.report import ImageReport
from finetune.report import charts
from finetune.run import sample_log
from finetune.run.folder import RunFolder
from finetune.scoring.classification import LabelReport
from finetune.scoring.verdict import Verdict

# `eval/NAME.json`: the scores of one `finetune eval`, for the report.


class WorstRow(Frozen):
    score: float
    origin: str
    prompt: str
    expected: str
    prediction: str
    images: tuple[str, ...] = ()


class Scored(Frozen):
    format: int = 1
    name: str
    job: str | None
    examples: int
    scores: list[tuple[str, str, str]]
    """As they are shown: the name, the base's and the tuned model's."""
    confusions: list[tuple[str, str, int]]
    labels: LabelReport | None = None
    judged_by: str
    worst: list[WorstRow]


def write_scored(folder: Path, scored: Scored) -> None:
    write_record(folder / "eval" / f"{scored.name}.json", scored.model_dump(mode="json"))


def read_scored(folder: Path, job: str | None) -> list[Scored]:
    """Those that are sound, and this job's. Any other is made again by running `eval` again."""
    found = (cached_record(path, Scored.model_validate) for path in sorted(folder.glob("eval/*.json")))
    return [each for each in found if each and each.job in (job, None)]


# The page.

_THUMBNAIL = 320

# Any other metric gets a plot under its own name.
_DRAWN_BELOW = frozenset((
    *("step", "loss", "grad_norm", "lr", "tokens", "seconds", "samples"),
    *("reward", "reward_std", "equal_groups", "length", "kl", "margin", "accuracy", "chosen_logp", "rejected_logp"),
))  # fmt: skip


def render_report(folder: RunFolder, summary: dict[str, Any]) -> str:
    metrics = folder.metrics()

    def series(name: str) -> charts.Points:
        return [(line["step"], line[name]) for line in metrics if line.get(name) is not None]

    speed = [(line["step"], line["tokens"] / line["seconds"]) for line in metrics if "tokens" in line]
    rewards = series("reward")
    shown_steps = {int(rewards[(len(rewards) - 1) * fifth // 4][0]) for fifth in range(5) if rewards}
    logged = dict.fromkeys(name for line in metrics for name in line)
    own_metrics = [name for name in logged if name not in _DRAWN_BELOW and not name.startswith("eval_")]
    plots = [
        charts.chart("Reward", {"training": series("reward"), "held out": series("eval_reward")}),
        charts.chart(
            "Spread of the reward",
            {"standard deviation": series("reward_std"), "share of groups with none": series("equal_groups")},
        ),
        charts.chart("Tokens a sample", {"training": series("length"), "held out": series("eval_length")}),
        charts.chart("Loss", {} if rewards else {"training": series("loss"), "held out": series("eval_loss")}),
        charts.chart("KL from the start", {"estimate": series("kl")}),
        charts.chart("Margin", {"training": series("margin"), "held out": series("eval_margin")}),
        charts.chart("Accuracy", {"training": series("accuracy"), "held out": series("eval_accuracy")}),
        charts.chart("Log-probability a token", {"chosen": series("chosen_logp"), "rejected": series("rejected_logp")}),
        *(
            charts.chart(
                name.replace("_", " ").capitalize(), {"training": series(name), "held out": series(f"eval_{name}")}
            )
            for name in own_metrics
        ),
        charts.chart("Gradient norm", {"before clipping": series("grad_norm")}),
        charts.chart("Learning rate", {"rate": series("lr")}, from_zero=True),
        charts.chart("Throughput", {"tokens a second": speed}, from_zero=True),
    ]
    return _template().render(
        name=folder.path.name,
        summary=summary,
        verdict=Verdict.model_validate(summary["verdict"]) if summary.get("verdict") else None,
        plan=folder.plan(),
        images=ImageReport.model_validate(images) if (images := summary["data"].get("images")) else None,
        plots=[plot for plot in plots if plot],
        frame=charts,
        rewards=[reward for _, reward in series("eval_reward") or rewards],
        rollouts=list(sample_log.extremes(folder.path, shown_steps)),
        evaluations=read_scored(folder.path, folder.record().job),
        command=summary.get("command") or as_command({"recipe": folder.path / "config.yaml", "output": folder.path}),
        first_eval=next((loss for _, loss in series("eval_loss")), None),
        time=duration(sum(seconds for _, seconds in series("seconds"))),
    )


def _thumbnail(path: str) -> str:
    """As a data: URI, so that the page stays one file. It is empty if the image is gone."""
    try:
        image = load_image(path)
    except Malformed:
        return ""
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    content = io.BytesIO()
    Image.frombytes("RGB", image.size, image.tobytes()).save(content, "JPEG", quality=80)  # without its metadata
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["thumbnail"] = _thumbnail
    environment.filters["json"] = partial(json.dumps, ensure_ascii=False)
    return environment.from_string(Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8"))
