"""The frozen plan from which every library's settings are derived."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from pydantic import ConfigDict
from rich.console import Group, RenderableType
from rich.text import Text

from finetune.common.display import Displayable, count, duration, fields
from finetune.config.schema import Method
from finetune.config.traits import OBJECTIVES, ObjectiveName, Sharding, Strategy
from finetune.config.values import Stored
from finetune.data.packs import Packing
from finetune.plan.facts import Facts, Workload
from finetune.plan.hardware import GIB, SCAN_PACKAGES, Hardware
from finetune.plan.precision import Precision

Attention = Literal["flash_attn", "varlen", "sdpa", "tiled", "model"]
# `model/kernels/registry.py` has each. The plain ones need no compiler.
PLAIN_KERNELS = ("linear", "norm", "head")
# With the one for adapted experts, which has no effect on any other model.
INFERENCE_KERNELS = (*PLAIN_KERNELS, "experts")
FUSED_KERNELS = (
    "shared_lora",
    "gated_mlp",
    "residual_norm",
    "rotary",
    "fused_norm",
    "fused_experts",
    "grouped_product",
    "logits",
    "softmax",
    "accumulate",
)

# The speed model is this near to each published measurement that it is held against.
SPEED_ERROR = 0.12
# Those are of tuned trainers at their best, and ours has been timed on no card, so the band reaches further down.
_SLOWEST, _FASTEST = 0.75, 1.1
_BAR = 40
_PARTS = ("weights", "adapters", "gradients", "optimizer", "activations", "loss", "engine", "overhead")


def in_order(kernels: Iterable[str]) -> tuple[str, ...]:
    chosen = set(kernels)
    return tuple(name for name in (*INFERENCE_KERNELS, *SCAN_PACKAGES, *FUSED_KERNELS) if name in chosen)


class Execution(Stored):
    """How a step is carried out. None of it changes what is learned."""

    model_config = ConfigDict(extra="ignore")  # a stored plan may name choices that are no longer made

    pack_tokens: int
    recompute: int
    """Layers, counted from the first, in the heaviest pass."""
    fits_recomputing: tuple[int, ...] = ()
    """The most tokens that fit with 0, 1, 2… layers recomputed, so that a shorter pass recomputes fewer."""
    keep_attention: bool = False
    """Whether a recomputed layer keeps the output of its attention or scan, and so runs that only once."""
    offload_activations: bool = False
    mlp_slice: int | None = None
    """Tokens that an MLP takes at a time."""
    head_rows: int
    """Positions whose logits exist at a time."""
    attention: Attention
    share_prefix: bool
    kernels: tuple[str, ...] = PLAIN_KERNELS
    cache_bytes: int = 0
    """In sampling, the room for all that the sequences hold. One sequence is always allowed."""
    dense_bytes: int = 0
    """In sampling, the room for copies of weights that decode faster."""

    def with_kernels(self, names: Iterable[str]) -> Execution:
        return self.replace(kernels=in_order(names))

    def uncompiled(self) -> Execution:
        """For work too short to repay a compilation, and for generation."""
        return self.with_kernels(name for name in self.kernels if name not in FUSED_KERNELS)

    def recomputed_layers(self, tokens: int) -> int:
        fewest = (layers for layers, most in enumerate(self.fits_recomputing) if tokens <= most)
        return min(next(fewest, self.recompute), self.recompute)

    @property
    def packing(self) -> Packing:
        return Packing(self.pack_tokens, self.attention != "model", self.share_prefix)


class Memory(Stored):
    """Per device. The parts from weights to engine add up to the peak of a step."""

    weights_gib: float
    adapters_gib: float
    gradients_gib: float
    optimizer_gib: float
    activations_gib: float
    loss_gib: float
    engine_gib: float
    step_gib: float
    loading_gib: float
    saving_gib: float
    peak_gib: float
    overhead_gib: float
    required_gib: float
    usable_gib: float
    host_gib: float
    """For all ranks of one machine."""
    download_gib: float
    disk_gib: float
    """For the run folder."""
    checkpoint_gib: float = 0
    reward_gib: float = 0
    """Reward models, and the reference's copy of the trainable weights. It is one of a step's parts."""
    sampling_gib: float = 0
    """The peak while sampling, with the key-value cache."""
    features_gib: float = 0
    """On each machine's disk, for the features of images."""


class Speed(Stored):
    """Modelled from shapes, without the start, evaluations and checkpoints. `finetune bench` measures it."""

    tokens_per_second: float
    """The examples' own tokens, over all devices."""
    step_seconds: float
    hours: float | None
    """None without data."""
    basis: Literal["modelled"] = "modelled"
    rates: Literal["measured", "assumed"]
    """Whether the model starts from timings of this machine."""

    def seconds_band(self, steps: int = 1) -> tuple[float, float]:
        """For the whole run; or, without data, for so many steps."""
        seconds = 3600 * self.hours if self.hours else steps * self.step_seconds
        return seconds / _FASTEST, seconds / _SLOWEST

    def __str__(self) -> str:
        slowest, fastest = (float(f"{share * self.tokens_per_second:.3g}") for share in (_SLOWEST, _FASTEST))
        shortest, longest = self.seconds_band()
        time = f"{shortest:.3g} to {longest:.3g} s a step"
        if self.hours:
            time = f"{duration(shortest)} to {duration(longest)} in all"
        source = "rates measured here" if self.rates == "measured" else "assumed rates"
        return f"{slowest:,.0f} to {fastest:,.0f} tokens/s, {time} (modelled, from {source})"


class TeacherPlan(Stored):
    name: str | None
    """None if it is the student before step 1."""
    answers: Literal["data", "teacher", "student"]
    shares_vocabulary: bool
    facts: Facts
    precision: Precision
    execution: Execution
    why_quantized: str = ""
    memory_gib: float
    """Its tensors on each device."""
    required_gib: float
    """With the process's overhead."""
    download_gib: float
    disk_gib: float
    """For its answers and targets."""
    seconds: float | None
    """Modelled, with every written answer at its limit. None without data, or for a card whose rates are unknown."""

    def describe(self) -> str:
        weights = {"qlora": "NF4", "lora8bit": "int8"}.get(self.precision.method, self.precision.compute)
        name = f"{self.name} ({_short(self.facts.parameters)} parameters)" if self.name else "the model itself"
        work = {
            "data": "It scores the rows' answers before step 1",
            "teacher": "It writes the answers before step 1",
            "student": "It scores the model's samples in each step",
        }[self.answers]
        costs = [f"{self.memory_gib:.1f} GiB per device"]
        if self.seconds is not None:
            costs.append(f"{'about' if self.answers == 'data' else 'up to'} {duration(self.seconds)} (modelled)")
        if self.disk_gib:
            costs.append(f"{max(self.disk_gib, 0.01):,.2f} GiB of disk")
        if self.download_gib:
            costs.append(f"{self.download_gib:.1f} GiB to download")
        lines = [f"{name} in {weights}{self.why_quantized}", f"{work}: {', '.join(costs)}."]
        if not self.shares_vocabulary:
            lines.append("It has another vocabulary, so its text is learned by the supervised loss.")
        return "\n".join(lines)


class Plan(Displayable, Stored):
    format: int = 1
    model: str
    method: Method
    objective: ObjectiveName = "sft"
    fits: bool
    strategy: Strategy
    world_size: int
    nodes: int
    precision: Precision
    parameters: int
    trainable_parameters: int
    steps: int | None
    steps_per_epoch: int | None
    batch_size: int
    learning_rate: float
    searches_rate: bool = False
    """Whether a search has yet to replace `learning_rate`, from which it starts."""
    execution: Execution
    memory: Memory
    reasons: dict[str, str]
    estimated_seconds: tuple[float, float] | None
    """The band of `speed`: for the run, or for one step if their number is unknown."""
    speed: Speed | None = None
    """None for a card whose rates are unknown."""
    alternatives: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    hardware: Hardware
    workload: Workload
    facts: Facts
    teacher: TeacherPlan | None = None

    @property
    def predicted_memory_gib(self) -> float:
        """To hold against a measured peak, which counts tensors on a GPU and the whole process on a CPU."""
        if self.hardware.kind == "cuda":
            return max(self.memory.peak_gib, self.teacher.memory_gib if self.teacher else 0)
        return max(self.memory.required_gib, self.teacher.required_gib if self.teacher else 0)

    @property
    def sharding(self) -> Sharding:
        return self.precision.sharding

    def with_rate(self, rate: float) -> Plan:
        """After a search."""
        reasons = self.reasons | {"lr": f"{rate:g}: its trial had the lowest held-out loss"}
        return self.replace(learning_rate=rate, searches_rate=False, reasons=reasons)

    def brief(self) -> list[tuple[str, str]]:
        precision, memory = self.precision, self.memory
        frozen = {"qlora": "NF4 weights, ", "lora8bit": "int8 weights, "}.get(self.method, "")
        row = {"pairs": "pair", "prompts": "prompt"}.get(OBJECTIVES[self.objective].traits.rows, "example")
        if self.teacher and self.teacher.answers == "student":
            row = "prompt"
        objective = "" if self.objective == "sft" else f" under {self.objective}"
        steps = f"{count(self.steps, 'step')} of " if self.steps else ""
        rate = "peak rate to be searched for" if self.searches_rate else f"peak rate {self.learning_rate:g}"
        return [
            ("Model", f"{self.model} ({_short(self.parameters)} parameters)"),
            ("Method", f"{self.method}, training {_short(self.trainable_parameters)} parameters"),
            ("Dtypes", f"{frozen}{precision.compute} compute, {precision.gradients} gradients, fp32 master weights"),
            ("Devices", f"{self.hardware}; {self.strategy} on {count(self.world_size, 'rank')}"),
            ("Memory", f"{memory.required_gib:.1f} of {memory.usable_gib:.1f} GiB per device, predicted"),
            ("Steps", f"{steps}{count(self.batch_size, row)}{objective}, {rate}"),
            *([("Teacher", self.teacher.describe())] if self.teacher else []),
        ]

    def __rich__(self) -> RenderableType:
        memory = self.memory
        scale = _BAR / max(memory.usable_gib, memory.required_gib)

        def bar(gib: float) -> str:
            return f"{gib:7.2f} GiB {'█' * round(gib * scale)}"

        parts = [(f"  {part}", bar(getattr(memory, f"{part}_gib"))) for part in _PARTS]
        parts += [("  reward", bar(memory.reward_gib))] if memory.reward_gib else []
        parts += [("  teacher", bar(self.workload.teacher_bytes / GIB))] if self.workload.teacher_bytes else []
        sampling = f", {memory.sampling_gib:.2f} while sampling" if memory.sampling_gib else ""
        totals = [("  required", bar(memory.required_gib)), ("  usable", bar(memory.usable_gib).replace("█", "░"))]
        rest = [
            ("Peaks", f"{memory.step_gib:.2f} GiB of tensors in a step, {memory.loading_gib:.2f} while loading, "
                      f"{memory.saving_gib:.2f} while saving{sampling}"),
            ("Host", f"{memory.host_gib:.1f} GiB of RAM; {memory.download_gib:.1f} GiB to download and "
                     f"{memory.disk_gib:.1f} GiB of disk for the run"),
            *((key, reason) for key, reason in self.reasons.items()),
        ]  # fmt: skip
        rest += [("Speed", str(self.speed))] if self.speed else []
        rest += [("Note", note) for note in self.notes] + [("Would fit", change) for change in self.alternatives]
        verdict = Text("It fits.", "bold green") if self.fits else Text("It does not fit.", "bold red")
        return Group(fields([*self.brief(), *parts, *totals, *rest]), verdict)


def _short(number: int) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size:
            return f"{number / size:.3g}{suffix}"
    return str(number)
