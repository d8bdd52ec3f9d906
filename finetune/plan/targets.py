"""What `lora.targets` names in a model, and how many values that makes trainable."""

from __future__ import annotations

from typing import NamedTuple

from finetune.common.errors import ConfigError, suggest
from finetune.config.schema import Config
from finetune.plan.facts import Facts, Linear

_ALL = ("all-linear", "all")
# Their scan reads these layers' weights without calling them, so peft refuses an adapter there, or it does nothing.
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_READ_BY_THE_SCAN = (".dt_proj", ".out_proj")
# Checkpoints and other tools' configs name the parts of an expert that transformers now holds in one tensor.
_FUSED_FROM = {"gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")), "down_proj": (("w2",),)}


class Targets(NamedTuple):
    linears: tuple[Linear, ...] = ()
    experts: tuple[Linear, ...] = ()
    """Tensors that hold all routed experts of a block. Each expert gets factors of its own."""

    def values(self, config: Config, experts: int) -> int:
        """Of the adapter, counting this many experts in each block."""
        rank, magnitudes = config.lora.r, config.lora.dora
        dense = (
            each.count * (rank * (each.inputs + each.outputs) + magnitudes * each.outputs) for each in self.linears
        )
        return sum(dense) + sum(each.count * experts * rank * (each.inputs + each.outputs) for each in self.experts)


class AdapterShape(NamedTuple):
    """By path inside a block."""

    linears: list[str]
    experts: dict[str, int]
    """Each with its rank."""


def lora_targets(config: Config, facts: Facts) -> Targets:
    """Every name the user gave must match: peft ignores one that does not."""
    if config.method == "full":
        return Targets()
    names = config.lora.targets or _ALL[:1]
    chosen = dict.fromkeys(linear for name in names for linear in _named(name, names, facts))
    experts = tuple(each for each in facts.expert_tensors if each in chosen)
    if experts and (config.lora.dora or config.lora.dropout):
        key = "lora.dora" if config.lora.dora else "lora.dropout"
        fix = f"Remove {key}, or leave the experts out of lora.targets."
        raise ConfigError(f"peft cannot adapt routed experts with {key}.", fix)
    return Targets(tuple(each for each in chosen if each not in experts), experts)


def adapter_shape(config: Config, facts: Facts) -> AdapterShape:
    linears, experts = lora_targets(config, facts)
    return AdapterShape(sorted({each.name for each in linears}), {each.name: config.lora.r for each in experts})


def trainable_parameters(config: Config, facts: Facts, trained_tokens: int = 0) -> int:
    if config.method == "full":
        return facts.parameters - facts.projector_parameters
    tokens = trained_tokens * (facts.embedding_width or facts.hidden) * (1 if facts.tied else 2)
    return lora_targets(config, facts).values(config, facts.experts) + tokens


def active_adapter_values(config: Config, facts: Facts) -> int | None:
    """Those that multiply each token; None when there is no adapter."""
    return None if config.method == "full" else lora_targets(config, facts).values(config, facts.experts_per_token)


def _named(name: str, names: tuple[str, ...], facts: Facts) -> list[Linear]:
    """A name means linear layers if the blocks have any of that name, and only otherwise routed experts."""
    if name in _ALL:
        return [linear for linear in facts.linears if linear.role == "dense" and not _is_scanned(linear, facts)]
    every = (*facts.linears, *facts.expert_tensors)
    found = (
        [linear for linear in facts.linears if _ends_with(linear.name, name)]
        or [each for each in every if each.role == "expert" and _ends_with(each.name.rpartition(".")[0], name)]
        or [tensor for tensor in facts.expert_tensors if _names_tensor(name, names, tensor)]
    )
    if not found and name == "experts":
        raise ConfigError("lora.targets: this model has no routed experts.", "Leave experts out.")
    if not found:
        known = [*(each.name.rpartition(".")[2] for each in every), *["experts"] * bool(facts.expert_tensors)]
        what = f"lora.targets: this model's blocks have no linear layer {name}."
        raise ConfigError(what, suggest(name, dict.fromkeys(known)))
    if any(_is_scanned(linear, facts) and linear.name.endswith("out_proj") for linear in found):
        raise ConfigError(f"lora.targets: peft cannot adapt {name} in a Mamba layer.", "Leave it out.")
    return found


def _names_tensor(name: str, names: tuple[str, ...], tensor: Linear) -> bool:
    parent, _, own = tensor.name.rpartition(".")
    for parts in ((own,), *_FUSED_FROM.get(own, ())):
        if any(_ends_with(f"{parent}.{part}", name) for part in parts):
            if not all(any(_ends_with(f"{parent}.{part}", each) for each in names) for part in parts):
                what = f"lora.targets: the experts' {' and '.join(parts)} are one tensor, which is adapted whole."
                raise ConfigError(what, f"Name both, or experts.{own}.")
            return True
    return False


def _ends_with(path: str, name: str) -> bool:
    return f".{path}".endswith(f".{name}")


def _is_scanned(linear: Linear, facts: Facts) -> bool:
    return facts.model_type in _MAMBAS and linear.name.endswith(_READ_BY_THE_SCAN)
