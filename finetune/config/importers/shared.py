"""What both tools take from transformers' `Trainer`, and what they have in common besides."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from finetune.common.errors import ConfigError
from finetune.config.importers.account import Account

PLANNED = "the plan decides dtypes, sharding, recomputation and kernels"
HOUSEKEEPING = "only about logs, caches and files, which finetune handles itself"
OWN_TEMPLATE = "the model's own chat template is used, or a plain one if it has none; `finetune data` shows it"
OWN_ADAPTER = "the adapter that it goes on from has its own"
DROPPED = {
    r"bf16|fp16|tf32|pure_bf16|bfloat16|float16|.*gradient_checkpointing.*|deepspeed|fsdp.*|ddp_.*|torch_compile.*"
    r"|.*liger.*|flash_att.*|attn_implementation|(per_device_)?eval_batch_size|low_cpu_mem_usage|device_map": PLANNED,
    r"output_dir|logging_.*|save_(only_model|safetensors|strategy)|dataloader_.*|run_name"
    r"|remove_unused_columns|(eval|hub)_strategy|hf_use_auth_token|wandb_(entity|watch|name|log_model)": HOUSEKEEPING,
}
CHANGED = {
    r"neftune_noise_alpha": "no noise is added to the embeddings",
    r"resume_from_checkpoint": "training starts anew; to go on from those weights, name them as model.name",
    r"early_stopping_\w+": "it does not stop early; set eval.patience, with eval.every and held-out data",
    r"enable_thinking": "reasoning is learned where the data has it; data.template_options passes it to a template",
    r"shuffle_\w+": "the examples are always shuffled",
    r"adam_(beta\d|epsilon)": "AdamW keeps its usual settings",
}
_OPTIMIZERS = {
    r"adamw(_torch(_fused)?|_hf|_apex_fused)?": "adamw",
    r"adamw_(bnb|torch)_8bit|adamw_8bit": "adamw_8bit",
    r"paged_adamw(_32bit)?": "paged_adamw",
    r"paged_adamw_8bit": "paged_adamw_8bit",
}
_READ_UNASKED: tuple[str, ...] = ("system", "history", "tools", "reasoning", "context", "passage", "choices")
_READ_UNASKED += ("options", "split", "weight", "is_correct")
_SCHEDULES = {"linear": "linear", "cosine": "cosine", r"constant(_with_warmup)?": "constant"}


def names(value: Any) -> list[str]:
    return [str(each).strip() for each in (value.split(",") if isinstance(value, str) else value) if str(each).strip()]


def whole(account: Account, key: str, ours: str, default: int) -> int:
    if not str(value := account.take(key, ours, default)).isdecimal() or not int(value):
        raise ConfigError(f"{key}={value} is not valid.", "It should be a positive whole number.")
    return int(value)


def carry_batch(account: Account, key: str, default: int, samples: int = 1) -> None:
    """Under GRPO their batch counts samples, of which `samples` make one of our rows."""
    each, passes = (
        whole(account, key, "train.batch_size", default),
        whole(account, "gradient_accumulation_steps", "train.batch_size", 1),
    )
    account.recipe["train.batch_size"] = size = max(each * passes // samples, 1)
    groups = f" ÷ {samples} samples a prompt" * (samples > 1)
    account.batch_size = (
        f"{each} a device × {passes} accumulated × 1 device{groups} = {size}. Theirs is per device, and ours is over "
        "all devices, so multiply train.batch_size by the number of GPUs that this config ran on."
    )


def carry_training(account: Account, optimizer_key: str, schedule_key: str, schedule: str, warmup: float) -> None:
    """`schedule` and `warmup` are the tool's defaults."""
    if float(account.left.get("max_steps") or 0) > 0:
        account.carry("max_steps", "train.max_steps")
    else:
        account.take("max_steps", "no limit on the steps")
    account.choose(optimizer_key, "train.optimizer", "adamw", _OPTIMIZERS, "adamw")
    is_unwarmed = account.left.get(schedule_key) == "constant"
    account.choose(schedule_key, "train.schedule", schedule, _SCHEDULES, "cosine")
    uses_steps = account.has("warmup_steps") or (
        account.left.get("warmup_steps") == 0 and not account.has("warmup_ratio")
    )
    account.take("warmup_ratio" if uses_steps else "warmup_steps", "train.warmup")
    account.carry(
        "warmup_steps" if uses_steps else "warmup_ratio",
        "train.warmup",
        warmup,
        lambda value: 0 if is_unwarmed else number(value),
    )
    for key in ("weight_decay", "max_grad_norm", "seed"):
        account.carry(key, f"train.{key}", convert=number)
    account.carry("save_total_limit", "train.keep_checkpoints")
    account.carry("trust_remote_code", "model.trust_remote_code")
    if float(account.left.get("save_steps") or 0) >= 1:
        account.carry("save_steps", "train.save_every")


def carry_evaluation(account: Account) -> None:
    """After the held-out data is known."""
    has_held_out = account.recipe.get("data.eval_fraction") or account.recipe.get("data.eval_path")
    if has_held_out and float(account.left.get("eval_steps") or 0) >= 1:
        account.carry("eval_steps", "eval.every")
    elif has_held_out:
        account.carry("evals_per_epoch", "eval.per_epoch")
    if has_held_out:
        account.carry("load_best_model_at_end", "eval.keep_best")
        account.recipe.setdefault("eval.keep_best", False)
    else:
        account.recipe["data.eval_fraction"] = 0  # unlike ours, their default holds nothing out
    for key in (
        ("early_stopping_patience", "early_stopping_steps")
        if account.recipe.keys() & {"eval.every", "eval.per_epoch"}
        else ()
    ):
        account.carry(key, "eval.patience")


def carry_held_out(account: Account, key: str) -> None:
    if float(account.left.get(key) or 0) >= 1:
        account.recipe["data.eval_fraction"] = 0.05
        account.change(key, "it counts rows, and data.eval_fraction is a share; 5% is held out")
    else:
        account.carry(key, "data.eval_fraction", convert=number)


def carry_sources(account: Account, sources: list[dict[str, Any]]) -> None:
    """Both tools join their data sets end to end, which is what a mix without weights does."""
    if len(sources) == 1:
        account.recipe |= {f"data.{key}": value for key, value in sources[0].items()}
    else:
        account.recipe["data.mix"] = sources


def carry_held_out_source(account: Account, prefix: str, source: dict[str, Any], split: str) -> None:
    """After the training sources, since ours is read with their keys. `prefix` is that of its own keys.

    `split` is the one that the tool reads if none is named.
    """
    account.recipe |= {"data.eval_path": source["path"], "data.eval_split": source.get("split", split)}
    for key, value in source.items():
        if key not in ("path", "split") and value != account.recipe.get(f"data.{key}"):
            for theirs, ours in list(account.carried.items()):
                if theirs.startswith(prefix) and ours == f"data.{key}":
                    account.change(theirs, f"held-out data is read with the training data's {ours}, and not {value!r}")


def carry_kto_weights(account: Account, good: str, bad: str) -> None:
    """Only their ratio counts. Theirs are 1 unless set, and ours would balance the sides."""
    ours = "preference.undesirable_weight"
    if not (account.has(good) or account.has(bad)):
        account.defaults[ours] = "1"
    account.recipe[ours] = number(account.take(bad, ours) or 1) / number(account.take(good, ours) or 1)


def note_reference(account: Account, adapter_key: str) -> None:
    if adapter_key in account.carried and account.recipe.get("objective") in ("dpo", "kto"):
        account.change(adapter_key, "it goes on from this adapter, which is the reference too; theirs is the bare base")


def unmapped(mapped: Collection[str]) -> list[str]:
    """The columns that we would read by their names, and that they read only if told to."""
    return [name for name in _READ_UNASKED if name not in mapped]


def source_of(entry: Account) -> dict[str, Any]:
    return {key.removeprefix("data."): value for key, value in entry.recipe.items()}


def number(value: Any) -> float:
    """YAML reads 2e-5 as text."""
    return value if type(value) is int else float(value)
