"""What a plan is made for, and the choices that follow from it directly."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from finetune.config.schema import Config, Dtype
from finetune.config.traits import SHARDING, Strategy
from finetune.data.examples import Example, Samples
from finetune.plan.facts import Facts, TeacherFacts, Workload
from finetune.plan.hardware import Hardware, Rates


@dataclass(frozen=True, eq=False)
class Problem:
    config: Config
    facts: Facts
    workload: Workload
    hardware: Hardware
    nodes: int = 1
    ranks: int | None = None
    """Over all nodes, when another launcher has fixed it."""
    first_steps: Sequence[Sequence[Example | Samples]] = ()
    """Their examples, from which the speed is modelled."""
    measure: Callable[[Dtype], Rates | None] | None = None
    """The rates of the machine at hand, if that is what the plan is for."""
    kernels: tuple[str, ...] | None = None
    """Set when a rehearsal has already decided them."""
    reasons: Mapping[str, str] = field(default_factory=dict)
    """Why the config has its epochs, batch size and rate."""
    teacher: TeacherFacts | None = None

    @property
    def local_ranks(self) -> int:
        if self.ranks:
            return math.ceil(self.ranks / self.nodes)
        if self.config.launch.processes != "auto":
            return self.config.launch.processes
        return 1 if self.config.strategy == "single" else self.hardware.count

    @property
    def world_size(self) -> int:
        return self.ranks or self.local_ranks * self.nodes

    def always_recomputed_because(self, strategy: Strategy, kernels: Collection[str]) -> str | None:
        is_quantized = self.config.method in ("qlora", "lora8bit")
        if self.facts.fused_experts and is_quantized and "fused_experts" not in kernels:
            return "quantized experts would otherwise stay dequantized until the backward pass"
        if SHARDING[strategy].weights and (self.facts.fused_experts or self.config.lora.dropout):
            return "autograd would otherwise hold every gathered weight until the backward pass"
        return None

    def unshared_because(self) -> str | None:
        config = self.config
        reasons = {
            "as requested": not config.train.share_prefix,
            "examples are not packed": self.facts.unpackable,
            "rotary frequencies depend on the length": self.workload.longest > (self.facts.rope_threshold or math.inf),
            "each example needs its own dropout": config.lora.dropout and config.method != "full",
            "the router loss counts every token": config.train.router_loss,
        }
        return next((reason for reason, applies in reasons.items() if applies), None)
