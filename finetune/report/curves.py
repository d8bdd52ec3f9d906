"""Which curves describe a run. The report draws them as SVG, and `finetune ui` in the browser."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from finetune.run.metrics import Line

Points = list[tuple[float, float]]

_MAX_POINTS = 400
# Any other metric gets a plot under its own name.
_DRAWN_BELOW = frozenset((
    *("step", "loss", "grad_norm", "lr", "tokens", "seconds", "samples"),
    *("reward", "reward_std", "equal_groups", "length", "kl", "margin", "accuracy", "chosen_logp", "rejected_logp"),
))  # fmt: skip


class Plot(NamedTuple):
    title: str
    lines: dict[str, Points]
    from_zero: bool = False


def series_of(metrics: Sequence[Line], name: str) -> Points:
    return [(line["step"], line[name]) for line in metrics if line.get(name) is not None]


def plots_of(metrics: Sequence[Line]) -> list[Plot]:
    """Those that have any points."""

    def series(name: str) -> Points:
        return series_of(metrics, name)

    def with_held_out(title: str, name: str) -> Plot:
        return Plot(title, {"training": series(name), "held out": series(f"eval_{name}")})

    speed = [(line["step"], line["tokens"] / line["seconds"]) for line in metrics if "tokens" in line]
    logged = dict.fromkeys(name for line in metrics for name in line)
    own_metrics = [name for name in logged if name not in _DRAWN_BELOW and not name.startswith("eval_")]
    spread = {"standard deviation": series("reward_std"), "share of groups with none": series("equal_groups")}
    plots = [
        with_held_out("Reward", "reward"),
        Plot("Spread of the reward", spread),
        with_held_out("Tokens a sample", "length"),
        *([] if series("reward") else [with_held_out("Loss", "loss")]),
        Plot("KL from the start", {"estimate": series("kl")}),
        with_held_out("Margin", "margin"),
        with_held_out("Accuracy", "accuracy"),
        Plot("Log-probability a token", {"chosen": series("chosen_logp"), "rejected": series("rejected_logp")}),
        *(with_held_out(name.replace("_", " ").capitalize(), name) for name in own_metrics),
        Plot("Gradient norm", {"before clipping": series("grad_norm")}),
        Plot("Learning rate", {"rate": series("lr")}, from_zero=True),
        Plot("Throughput", {"tokens a second": speed}, from_zero=True),
    ]
    thinned = []
    for plot in plots:
        if lines := {name: _thinned(points) for name, points in plot.lines.items() if points}:
            thinned.append(plot._replace(lines=lines))
    return thinned


def _thinned(points: Points) -> Points:
    """Means of neighbouring points, so that a long run makes a small page."""
    size = math.ceil(len(points) / _MAX_POINTS)
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    return [(group[-1][0], sum(y for _, y in group) / len(group)) for group in groups]
