"""`report.html`: one file with no script and no link, in which users' text stays text."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from finetune.display import duration
from finetune.run import charts
from finetune.run.folder import RunFolder


def render_report(folder: RunFolder, summary: dict[str, Any]) -> str:
    metrics = folder.metrics()

    def series(name: str) -> charts.Points:
        return [(line["step"], line[name]) for line in metrics if line.get(name) is not None]

    speed = [(line["step"], line["tokens"] / line["seconds"]) for line in metrics if "tokens" in line]
    plots = [
        charts.chart("Loss", {"training": series("loss"), "held out": series("eval_loss")}),
        charts.chart("Margin", {"training": series("margin"), "held out": series("eval_margin")}),
        charts.chart("Accuracy", {"training": series("accuracy"), "held out": series("eval_accuracy")}),
        charts.chart("Log-probability a token", {"chosen": series("chosen_logp"), "rejected": series("rejected_logp")}),
        charts.chart("Gradient norm", {"before clipping": series("grad_norm")}),
        charts.chart("Learning rate", {"rate": series("lr")}),
        charts.chart("Throughput", {"tokens a second": speed}),
    ]
    return _template().render(
        name=folder.path.name,
        summary=summary,
        plan=folder.plan(),
        plots=[plot for plot in plots if plot],
        frame=charts,
        first_eval=next((loss for _, loss in series("eval_loss")), None),
        time=duration(sum(seconds for _, seconds in series("seconds"))),
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8"))
