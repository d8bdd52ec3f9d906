"""`report.html`: one file with no script and no link, in which users' text stays text."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from finetune.config.command import as_command
from finetune.display import duration
from finetune.run import charts, rollouts
from finetune.run.evaluations import read_scored
from finetune.run.folder import RunFolder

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
        plan=folder.plan(),
        plots=[plot for plot in plots if plot],
        frame=charts,
        rewards=[reward for _, reward in series("eval_reward") or rewards],
        rollouts=list(rollouts.extremes(folder.path, shown_steps)),
        evaluations=read_scored(folder.path, folder.record().job),
        command=summary.get("command") or as_command({"recipe": folder.path / "config.yaml", "output": folder.path}),
        first_eval=next((loss for _, loss in series("eval_loss")), None),
        time=duration(sum(seconds for _, seconds in series("seconds"))),
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8"))
