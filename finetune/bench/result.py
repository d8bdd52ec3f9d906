"""The result of `finetune bench`."""

from __future__ import annotations

import statistics
from typing import Any, NamedTuple

from rich.console import Group, RenderableType
from rich.text import Text

from finetune.config.values import Frozen
from finetune.display import Displayable, table


class Trial(NamedTuple):
    """The timed steps of one run."""

    seconds: list[float]
    tokens: int
    peak_memory_gib: float

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / sum(self.seconds)


class Measurement(Frozen):
    tokens_per_second: float
    """The examples' own tokens; the median over runs."""
    mfu: float
    peak_memory_gib: float
    predicted_memory_gib: float | None = None
    predicted_tokens_per_second: float | None = None
    """The plan's modelled figure."""
    step_seconds: float
    step_seconds_spread: float
    """The standard deviation over steps, whose examples differ in length."""
    runs: tuple[float, ...]
    """Tokens a second in each run."""
    world_size: int = 1
    scaling_efficiency: float | None = None
    """Speed per device, relative to the same settings on the fewest ranks compared."""
    settings: dict[str, Any]

    @classmethod
    def of(cls, trials: list[Trial], token_flops: float, peak_flops: float, **more: Any) -> Measurement:
        middle = sorted(trials, key=lambda trial: trial.tokens_per_second)[(len(trials) - 1) // 2]
        return cls(
            tokens_per_second=middle.tokens_per_second,
            mfu=token_flops * middle.tokens_per_second / peak_flops,
            peak_memory_gib=max(trial.peak_memory_gib for trial in trials),
            step_seconds=statistics.mean(middle.seconds),
            step_seconds_spread=statistics.pstdev(middle.seconds),
            runs=tuple(trial.tokens_per_second for trial in trials),
            **more,
        )


class Benchmark(Displayable, Measurement):
    """The figures at the top are those of the first, or only, variant."""

    hardware: str
    steps: int
    peak_tflops: float
    peak_source: str
    variants: dict[str, Measurement]
    baselines: dict[str, Measurement]
    notes: tuple[str, ...] = ()

    def __rich__(self) -> RenderableType:
        rows = [
            (
                name,
                f"{each.tokens_per_second:,.0f}",
                f"{each.step_seconds:.3f} ± {each.step_seconds_spread:.3f}",
                f"{each.mfu:.1%}",
                f"{each.peak_memory_gib:.2f}",
                f"{self.tokens_per_second / each.tokens_per_second:.2f}×",
                "" if each.scaling_efficiency is None else f"{each.scaling_efficiency:.0%}",
            )
            for name, each in (self.variants | self.baselines).items()
        ]
        scaling = "scaling" if any(row[-1] for row in rows) else ""
        header = ("", "tokens/s", "step, s", "MFU", "peak GiB", "first ÷ this", scaling)
        peak = f"{self.peak_tflops:.3g} TFLOP/s, {self.peak_source}"
        method = f"{self.hardware}; {self.steps} timed steps; MFU is against {peak}."
        chosen = [f"{name}: {each.settings}" for name, each in self.baselines.items() if each.settings]
        return Group(table(header, rows), *map(Text, [method, *chosen, *self.notes]))
