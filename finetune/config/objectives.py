"""What the data and the planner must know about each objective. The losses themselves are in `objectives/`."""

from __future__ import annotations

from typing import Literal, NamedTuple

ObjectiveName = Literal["sft", "dpo", "simpo", "orpo", "kto", "grpo"]
RowKind = Literal["examples", "pairs", "labelled", "prompts"]


class Traits(NamedTuple):
    rows: RowKind
    adapter_lr: float
    full_lr: float
    beta: float = 0
    reference_passes: int = 0
    """Forward passes over each row before step 1, by the model as it then stands."""
    extra_passes: int = 0
    """Forward passes over each row in its step, besides the one that is differentiated."""


TRAITS: dict[ObjectiveName, Traits] = {
    "sft": Traits("examples", adapter_lr=2e-4, full_lr=2e-5),
    "dpo": Traits("pairs", adapter_lr=1e-5, full_lr=1e-6, beta=0.1, reference_passes=1),
    "simpo": Traits("pairs", adapter_lr=1e-5, full_lr=1e-6, beta=2),
    # It does the work of supervised tuning too, and so takes a higher rate.
    "orpo": Traits("pairs", adapter_lr=5e-5, full_lr=5e-6, beta=0.1),
    "kto": Traits("labelled", adapter_lr=1e-5, full_lr=1e-6, beta=0.1, reference_passes=2, extra_passes=1),
    "grpo": Traits("prompts", adapter_lr=2e-5, full_lr=1e-6),
}
