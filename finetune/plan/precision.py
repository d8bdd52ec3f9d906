"""Every dtype of a run, decided once. Nothing else in the project chooses one."""

from __future__ import annotations

from typing import Literal, Self

from pydantic import model_validator

from finetune.common.errors import ConfigError
from finetune.config.schema import Dtype, Method
from finetune.config.traits import SHARDING, Sharding, Strategy
from finetune.config.values import Stored
from finetune.plan.facts import Facts
from finetune.plan.hardware import Hardware

BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "uint8": 1}


class Precision(Stored):
    """Under every strategy: parameters and activations in `compute`, updates on fp32 masters, no autocast."""

    method: Method
    strategy: Strategy
    compute: Dtype
    masters: Literal["fp32"] = "fp32"
    gradients: Dtype
    """Where they accumulate over passes."""
    storage: Literal["uint8", "bf16", "fp16", "fp32"] | None
    """What 4-bit weights are packed into."""
    loss_scaling: bool
    fp32_modules: tuple[str, ...] = ()
    """Modules that the architecture itself keeps in fp32."""
    reason: str

    @property
    def sharding(self) -> Sharding:
        return SHARDING[self.strategy]

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        storage = _storage(self.method, self.strategy, self.compute)
        rules = {
            "fp16, and only fp16, scales the loss": self.loss_scaling == (self.compute == "fp16"),
            "an engine would cast 4-bit storage of any other dtype": self.storage == storage,
            "ZeRO holds every parameter in one dtype": not (self.sharding.deepspeed and self.fp32_modules),
            "gradients accumulate in fp32 or, under ZeRO, in the engine's dtype": self.gradients == "fp32"
            or (self.sharding.deepspeed and self.gradients == self.compute),
            "ZeRO-3 cannot shard 8-bit layers": not (self.method == "lora8bit" and self.sharding.weights),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ValueError(broken[0])
        return self


def plan_precision(
    method: Method,
    strategy: Strategy,
    hardware: Hardware,
    facts: Facts,
    requested: Dtype | Literal["auto"] = "auto",
    lean_gradients: bool = False,
) -> Precision:
    compute, reason = _compute(hardware, requested)
    if method == "lora8bit" and SHARDING[strategy].weights:
        raise ConfigError(
            f"method=lora8bit cannot run under strategy={strategy}: bitsandbytes keeps each 8-bit weight whole, "
            "so nothing would be sharded.",
            "Use method=qlora, or strategy=ddp or zero2.",
        )
    if compute == "fp16" and hardware.kind == "cpu" and SHARDING[strategy].deepspeed:
        raise ConfigError("DeepSpeed does not run fp16 on a CPU.", "Set precision=bf16 or fp32, or strategy=ddp.")
    if facts.quantized_bits and method != (needed := "qlora" if facts.quantized_bits == 4 else "lora8bit"):
        what = (
            f"This checkpoint is already quantized to {facts.quantized_bits} bits, which method={method} cannot train."
        )
        raise ConfigError(what, f"Set method={needed}, or name the unquantized model.")
    kept = facts.fp32_always + (facts.fp32_under_fp16 if compute == "fp16" else ())
    return Precision(
        method=method,
        strategy=strategy,
        compute=compute,
        gradients=compute if lean_gradients and SHARDING[strategy].deepspeed else "fp32",
        storage=_storage(method, strategy, compute),
        loss_scaling=compute == "fp16",
        fp32_modules=() if SHARDING[strategy].deepspeed or compute == "fp32" else kept,
        reason=reason,
    )


def merged_dtype(trained_in: Dtype, checkpoint: str | None, for_gguf: bool = False) -> Dtype:
    """Served models are 16-bit: the dtype that was trained in, or else the one that rounds the checkpoint least."""
    if for_gguf:  # its type, so that nothing is rounded twice
        return "fp16"
    if trained_in != "fp32":
        return trained_in
    return "fp16" if checkpoint == "float16" else "bf16"


def comparison_precision(trained: Precision, facts: Facts, hardware: Hardware) -> Precision:
    """For holding two unquantized models against each other."""
    return plan_precision("lora", "single", hardware, facts.replace(quantized_bits=None), trained.compute)


def _storage(method: str, strategy: Strategy, compute: Dtype) -> Dtype | Literal["uint8"] | None:
    """The dtype that 4-bit weights are stored as. An engine that shards them would cast any but its own."""
    if method != "qlora":
        return None
    return compute if SHARDING[strategy].weights else "uint8"


def _compute(hardware: Hardware, requested: Dtype | Literal["auto"]) -> tuple[Dtype, str]:
    if requested == "bf16" and hardware.kind == "cuda" and not hardware.native_bf16:
        raise ConfigError(f"precision=bf16 cannot run on {hardware.name}, which has no bf16.", "Set precision=auto.")
    if requested != "auto":
        return requested, "as requested"
    if hardware.native_bf16:
        return "bf16", "the device has it natively"
    if hardware.kind == "cuda":
        return "fp16", "the card has no bf16, so the loss is scaled"
    return "fp32", "this CPU has no native bf16"


def runnable_dtype(compute: Dtype, strategy: Strategy, here: Hardware) -> Dtype:
    """A dtype chosen for other hardware, or the other 16-bit one where this machine cannot run it."""
    if here.kind == "cpu":
        return "bf16" if compute == "fp16" and SHARDING[strategy].deepspeed else compute
    return "fp16" if compute == "bf16" and not here.native_bf16 else compute
