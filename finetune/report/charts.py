"""Line charts as coordinates, for the report's template to draw as SVG."""

from __future__ import annotations

import math
from dataclasses import dataclass

from finetune.report.curves import Points

WIDTH, HEIGHT = 480, 220
LEFT, RIGHT, TOP, BOTTOM = 56, 464, 12, 192


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, Points]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(title: str, series: dict[str, Points], from_zero: bool = False) -> Chart:
    xs, ys = zip(*(point for points in series.values() for point in points), strict=True)
    x_marks, y_marks = _marks(0, max(*xs, 1), least_step=1), _marks(min(0, *ys) if from_zero else min(ys), max(ys))

    def place(value: float, marks: list[float], start: int, end: int) -> float:
        return round(start + (value - marks[0]) / (marks[-1] - marks[0]) * (end - start), 1)

    return Chart(
        title,
        {
            name: [(place(x, x_marks, LEFT, RIGHT), place(y, y_marks, BOTTOM, TOP)) for x, y in points]
            for name, points in series.items()
        },
        [(place(mark, x_marks, LEFT, RIGHT), f"{mark:,.0f}") for mark in x_marks],
        [(place(mark, y_marks, BOTTOM, TOP), f"{mark:,.6g}") for mark in y_marks],
    )


def _marks(low: float, high: float, least_step: float = 0) -> list[float]:
    """About five round numbers that span the range."""
    rough = max((high - low) / 5, least_step, abs(high) * 1e-4) or 1
    magnitude = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step - 1e-9), first + 1) + 1)]
