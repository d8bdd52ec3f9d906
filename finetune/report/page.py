"""`report.html`: one file with no script and no link, in which users' text stays text."""

from __future__ import annotations

import base64
import io
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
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
from finetune.report.curves import plots_of, series_of
from finetune.run import sample_log
from finetune.run.folder import RunFolder
from finetune.run.metrics import Line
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
_TEMPLATES = Path(__file__).with_name("templates")


def render_report(folder: RunFolder, summary: dict[str, Any]) -> str:
    metrics = folder.metrics()
    template = environment(_as_data_uri).get_template("report.html.jinja")
    plots = [charts.chart(*plot) for plot in plots_of(metrics)]
    return template.render(name=folder.path.name, plots=plots, frame=charts, **report_values(folder, summary, metrics))


def report_values(folder: RunFolder, summary: dict[str, Any], metrics: Sequence[Line]) -> dict[str, Any]:
    """What the templates of a run's outcome and details show. `metrics` may be a sample of its steps."""
    rewards = series_of(metrics, "reward")
    shown_steps = {int(rewards[(len(rewards) - 1) * fifth // 4][0]) for fifth in range(5) if rewards}
    seconds = series_of(metrics, "seconds")
    images = summary["data"].get("images")
    return {
        "summary": summary,
        "verdict": Verdict.model_validate(summary["verdict"]) if summary.get("verdict") else None,
        "plan": folder.plan(),
        "images": ImageReport.model_validate(images) if images else None,
        "rewards": [reward for _, reward in series_of(metrics, "eval_reward") or rewards],
        "rollouts": list(sample_log.extremes(folder.path, shown_steps)),
        "evaluations": read_scored(folder.path, folder.record().job),
        "command": summary.get("command") or as_command({"recipe": folder.path / "config.yaml", "output": folder.path}),
        "first_eval": next((loss for _, loss in series_of(metrics, "eval_loss")), None),
        "time": duration(fmean(each for _, each in seconds) * seconds[-1][0] if seconds else 0),
    }


def environment(image_url: Callable[[str], str], *more_templates: Path) -> jinja2.Environment:
    """`image_url` takes an image's path, and gives an empty text if it cannot be shown."""
    loader = jinja2.FileSystemLoader([_TEMPLATES, *more_templates])
    made = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    made.filters["thumbnail"] = image_url
    made.filters["json"] = partial(json.dumps, ensure_ascii=False)
    return made


def thumbnail(path: str) -> bytes:
    """As a JPEG without the image's metadata. Raises Malformed."""
    image = load_image(path)
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    content = io.BytesIO()
    Image.frombytes("RGB", image.size, image.tobytes()).save(content, "JPEG", quality=80)
    return content.getvalue()


def _as_data_uri(path: str) -> str:
    """So that the page stays one file."""
    try:
        return f"data:image/jpeg;base64,{base64.b64encode(thumbnail(path)).decode()}"
    except Malformed:
        return ""
