"""What each objective, strategy and optimizer is like, as plain data. Prefer a trait to comparing names."""

from __future__ import annotations

import ast
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

RowKind = Literal["examples", "pairs", "labelled", "prompts"]
Strategy = Literal["single", "ddp", "zero2", "zero3", "zero3_offload"]
OptimizerName = Literal["adamw", "adamw_8bit", "paged_adamw", "paged_adamw_8bit"]


class Sharding(NamedTuple):
    """How a strategy divides a model between ranks."""

    reason: str
    """Why the planner would choose it."""
    deepspeed: bool = False
    """Whether DeepSpeed runs it, and shards the gradients and the optimizer's state."""
    weights: bool = False
    """Whether the weights are sharded too."""
    offloads: bool = False
    """Whether those shards are kept in host memory."""


SHARDING: dict[Strategy, Sharding] = {
    "single": Sharding("there is one device"),
    "ddp": Sharding("the model fits each device, and replicas communicate least"),
    "zero2": Sharding("gradients and optimizer state fit only when sharded", deepspeed=True),
    "zero3": Sharding("the weights fit only when sharded", deepspeed=True, weights=True),
    "zero3_offload": Sharding(
        "with weights and optimizer state in host memory it fits, or is clearly faster",
        deepspeed=True,
        weights=True,
        offloads=True,
    ),
}


class OptimizerTraits(NamedTuple):
    bitsandbytes: str | None = None
    """Its class in bitsandbytes. Such a state is quantized in blocks, which tie it to the way it was sharded."""
    state_bytes: float = 8
    """The size of its state for each trainable value. In 8 bits, each block of 256 also has two scales."""


OPTIMIZERS: dict[OptimizerName, OptimizerTraits] = {
    "adamw": OptimizerTraits(),
    "adamw_8bit": OptimizerTraits("AdamW8bit", state_bytes=2 + 8 / 256),
    "paged_adamw": OptimizerTraits("PagedAdamW"),
    "paged_adamw_8bit": OptimizerTraits("PagedAdamW8bit", state_bytes=2 + 8 / 256),
}


class Traits(NamedTuple):
    """What the data and the planner must know about an objective. Its class states them, in literal values."""

    name: str
    """The value of the `objective` key."""
    rows: RowKind = "examples"
    adapter_lr: float = 2e-4
    full_lr: float = 2e-5
    follows_job: bool = False
    """Whether `auto` fits the epochs, the batch and these rates to the job. Its rules were measured for `sft`."""
    beta: float = 0
    reference_passes: int = 0
    """Forward passes over each row before step 1, by the model as it then stands."""
    extra_passes: int = 0
    """Forward passes over each row in its step, besides the one that is differentiated."""
    may_degrade: bool = False
    """Whether its guards can find that the run has got worse, so that a good checkpoint must be kept."""
    has_teacher: bool = False
    """Whether it learns from the model that the `teacher` keys name."""


class Declaration(NamedTuple):
    traits: Traits
    module: str
    class_name: str


def _declared_objectives() -> dict[str, Declaration]:
    """Read from the source in `objectives/`. Importing it would load torch, which planning must not wait for."""
    found: dict[str, Declaration] = {}
    for path in sorted((Path(__file__).parents[1] / "objectives").glob("*.py")):
        for node in ast.parse(path.read_bytes()).body:
            if not isinstance(node, ast.ClassDef):
                continue
            for statement in node.body:
                match statement:
                    case ast.Assign([ast.Name("traits")], ast.Call(args=arguments, keywords=keywords)) | ast.AnnAssign(
                        ast.Name("traits"), value=ast.Call(args=arguments, keywords=keywords)
                    ):
                        named = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
                        traits = Traits(*map(ast.literal_eval, arguments), **named)
                        if traits.name in found:
                            raise TypeError(f"{path.name} and {found[traits.name].module} both declare {traits.name}.")
                        found[traits.name] = Declaration(traits, f"finetune.objectives.{path.stem}", node.name)
    return found


OBJECTIVES = _declared_objectives()

if TYPE_CHECKING:
    ObjectiveName = str
else:
    ObjectiveName = Literal[tuple(OBJECTIVES)]
