"""Keys that are each valid, but contradict one another or have no effect under the objective."""

from __future__ import annotations

from typing import TYPE_CHECKING

from finetune.config.cards import parse_hardware
from finetune.config.traits import SHARDING
from finetune.errors import ConfigError

if TYPE_CHECKING:
    from finetune.config.schema import Config

_MOST_RANKS = 8192


def check_sections(config: Config) -> None:
    per_node = config.launch.processes if config.launch.processes != "auto" else 1
    if max(per_node, parse_hardware(config.hardware)[0]) * config.launch.nodes > _MOST_RANKS:
        raise ConfigError(
            f"This job would have over {_MOST_RANKS:,} ranks.", "Check hardware, launch.processes and launch.nodes."
        )
    several_ranks = config.launch.processes not in ("auto", 1) or config.launch.nodes > 1
    if config.strategy == "single" and several_ranks:
        raise ConfigError("strategy=single contradicts launching several ranks.", "Set strategy=auto.")
    if config.eval.every and config.eval.per_epoch:
        raise ConfigError("eval.every contradicts eval.per_epoch.", "Keep one; eval.per_epoch=null clears it.")
    if config.train.offload_activations is True and config.train.recompute in ("none", 0):
        raise ConfigError(
            "train.offload_activations=true contradicts train.recompute=none: only recomputed layers offload.",
            "Set train.recompute=all.",
        )
    for key in ("patience", "keep_best"):
        if getattr(config.eval, key) and not (config.data.eval_path or config.data.eval_fraction):
            raise ConfigError(f"eval.{key} needs held-out data.", "Set data.eval_fraction or data.eval_path.")
    if config.eval.patience and not (config.eval.every or config.eval.per_epoch):
        raise ConfigError("eval.patience needs evaluations during training.", "Set eval.every or eval.per_epoch.")


def check_objective(config: Config) -> None:
    rows, changed = config.traits.rows, config.preference.model_dump(exclude_defaults=True)
    is_judged = rows in ("pairs", "labelled")

    def names(key: str) -> bool:
        return any(getattr(source, key) for source in (config.data, *config.data.mix))

    without_effect = {
        "data.chosen": rows != "pairs" and names("chosen"),
        "data.rejected": rows != "pairs" and names("rejected"),
        "data.label": rows in ("pairs", "prompts") and names("label"),
        "data.response": rows == "pairs" and names("response"),
        "data.text": is_judged and names("text"),
        "preference.beta": not is_judged and "beta" in changed,
        "preference.sft_weight": not is_judged and "sft_weight" in changed,
        "preference.margin": config.objective != "simpo" and "margin" in changed,
        "preference.undesirable_weight": config.objective != "kto" and "undesirable_weight" in changed,
        "train.router_loss": rows != "examples" and config.train.router_loss,
        "reward.functions": rows != "prompts" and config.reward.functions,
        "reward.completions": rows != "prompts" and config.reward.completions != "content",
        **{f"rollout.{key}": rows != "prompts" for key in config.rollout.model_dump(exclude_defaults=True)},
    }
    for key in (key for key, is_set in without_effect.items() if is_set):
        fix = f"Remove it, or add '~{key}' if a recipe sets it; or choose another objective."
        raise ConfigError(f"{key} does not go with objective={config.objective}.", fix)
    if config.objective == "kto" and config.train.batch_size == 1:
        raise ConfigError("objective=kto compares the rows of a step.", "Set train.batch_size=2 or more.")
    if rows == "prompts" and not config.reward.functions:
        fix = "Set reward.functions to exact_match, number, json, FILE.py:FUNCTION or model:HUB_ID:LABEL."
        raise ConfigError("objective=grpo needs a reward.", fix)
    if rows == "prompts" and config.strategy != "auto" and SHARDING[config.strategy].weights:
        what = "objective=grpo cannot run under ZeRO-3, where each sampled token would gather every weight."
        raise ConfigError(what, "Set strategy=auto. For a model that does not fit one card, try method=qlora.")
