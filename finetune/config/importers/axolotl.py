"""axolotl's keys, and its defaults as of version 0.21."""

from __future__ import annotations

import re
import string
from pathlib import Path
from typing import Any

from finetune.common.errors import ConfigError
from finetune.config.importers import shared
from finetune.config.importers.account import Account
from finetune.config.importers.shared import HOUSEKEEPING, OWN_TEMPLATE, PLANNED, names, number

_DROPPED = shared.DROPPED | {
    r"lora_\w+_kernel|cut_cross_entropy|(xformers|sdp|s2|eager|flex)_attention|activation_offloading"
    r"|tiled_mlp.*|pad_to_sequence_len|eval_sample_packing|lora_fan_in.*|\w+_parallel_size": PLANNED,
    r"(model|tokenizer|processor)_type|is_multimodal"
    r"|is_\w+_derived_model|eot_tokens": "it is read off the model and its template",
    r"loss_watchdog_.*": "the guards watch the loss",
    r"dataset_(prepared_path|processes|num_proc)|saves_per_epoch|save_(first_step|steps)|strict|debug|local_rank"
    r"|eval(s_per_epoch|_steps|_table_size|_max_new_tokens)|skip_prepare.*|hub_model_id|auto_resume.*": HOUSEKEEPING,
}
_CHANGED = shared.CHANGED | {
    r"sample_packing": "their batch counts packs of several examples, and ours counts examples, so a step holds fewer; "
    "raise train.batch_size by the examples that fit into sequence_len",
    r"train_on_inputs": "only the answers are learned, and never the prompts",
    r"lora_modules_to_save": "those layers stay frozen; only the embeddings of model.new_tokens are trained",
    r"unfrozen_parameters": "no weights are chosen by name; the method alone decides what trains",
    r"image_resize_algorithm": "images are resized as the model's own processor does it",
    r"qat": "there is no quantization-aware training",
    r"cosine_\w+_ratio": "the cosine schedule falls to 0; train.schedule=constant does not fall",
    r"chat_template(_jinja)?": OWN_TEMPLATE + ". model.chat_template takes a Jinja file",
    r"group_by_length": "a step's examples are drawn at random, whatever their length",
}
_FAST_PLUGINS = r".*\.(liger|cut_cross_entropy|kernels)\..*"
_CHAT_MARKUP = re.compile(r"<\||\[INST]|<s>|<start_of_turn>|###|\{system}|\b(assistant|user):", re.I)
_USUAL_TURNS = {"role", "content", "from", "value", "system", "user", "assistant", "human", "gpt", "tool"}


def convert(account: Account) -> None:
    kind = str(account.left.get("model_type") or account.left.get("type_of_model"))
    if account.has("reward_model") or account.has("process_reward_model") or "Classification" in kind:
        raise account.refuse("reward_model", "trains a reward model")
    given = dict(account.left)
    account.carry("base_model", "model.name", convert=str)
    account.carry("revision_of_model", "model.revision", convert=str)
    _method(account)
    samples = _objective(account)
    shared.note_reference(account, "lora_model_dir")
    _data(account)
    account.carry("num_epochs", "train.epochs", 1, number)
    shared.carry_batch(account, "micro_batch_size", 1, samples)
    account.carry("learning_rate", "train.lr", convert=number)
    shared.carry_training(account, "optimizer", "lr_scheduler", "cosine", 0.03)
    _evaluation(account, given)
    account.carry("wandb_project", "track.wandb")
    account.carry("use_tensorboard", "track.tensorboard")
    if account.has("plugins") and all(re.fullmatch(_FAST_PLUGINS, each) for each in names(account.left["plugins"])):
        account.drop("plugins", PLANNED)
    account.close(_DROPPED, _CHANGED)


def _evaluation(account: Account, given: dict[str, Any]) -> None:
    """Unless told not to, they restore the best weights wherever each checkpoint has been evaluated."""
    shared.carry_evaluation(account)
    saves, every = (float(given.get(key) or 0) for key in ("save_steps", "eval_steps"))
    is_usual = given.get("load_best_model_at_end") is None and saves and every and saves % every == 0
    if "eval.patience" in account.recipe or (is_usual and "eval.every" in account.recipe and not given.get("rl")):
        account.recipe["eval.keep_best"] = True
        account.defaults["eval.keep_best"] = "true"


def _method(account: Account) -> None:
    adapter = account.take("adapter", "method")
    in_4bit, in_8bit = (account.take(f"load_in_{bits}bit", "method") for bits in (4, 8))
    if adapter not in (None, "", "lora", "qlora"):
        raise account.refuse("adapter", f"trains a {adapter} adapter")
    account.recipe["method"] = (
        "full" if not adapter else "qlora" if in_4bit or adapter == "qlora" else "lora8bit" if in_8bit else "lora"
    )
    if not adapter:
        account.drop("(lora|peft)_.*", "there is no adapter")
        return
    if account.has("lora_model_dir"):
        account.carry("lora_model_dir", "model.name", convert=str)
        account.drop(r"lora_(r|alpha|dropout|target_\w+)|peft_use_(rslora|dora)", shared.OWN_ADAPTER)
        return
    account.carry("lora_r", "lora.r", 8)
    account.carry("lora_alpha", "lora.alpha", 8, number)
    account.carry("lora_dropout", "lora.dropout", convert=number)
    account.carry("peft_use_dora", "lora.dora")
    account.carry("peft_use_rslora", "lora.rslora")
    targets = account.left.get("lora_target_modules")
    if account.take("lora_target_linear", "lora.targets") or targets == "all-linear":  # which is our default
        _besides_all_linear(account, [] if targets == "all-linear" else names(targets or []))
    elif isinstance(targets, list):
        account.carry("lora_target_modules", "lora.targets", convert=names)
    else:
        account.change("lora_target_modules", "it is no list of names, so all linear layers are adapted")


def _besides_all_linear(account: Account, targets: list[str]) -> None:
    account.take("lora_target_modules", "lora.targets")
    others = [name for name in targets if not name.endswith("_proj")]
    if tables := [name for name in others if re.search("embed|lm_head|wte", name)]:
        account.change("lora_target_modules", f"{', '.join(tables)} cannot be adapted here, and stay frozen")
    if layers := [name for name in others if name not in tables]:
        account.recipe["lora.targets"] = ["all-linear", *layers]


def _objective(account: Account) -> int:
    """Returns the samples for each prompt."""
    if not (objective := account.take("rl", "objective")):
        return 1
    if objective not in ("dpo", "kto", "orpo", "simpo", "grpo"):
        raise account.refuse("rl", f"trains with {objective}")
    account.recipe["objective"] = objective
    if objective == "grpo":
        trl = account.within("trl", account.left.pop("trl", None))
        trl.carry("reward_funcs", "reward.functions", convert=lambda given: list(map(_reward, names(given))))
        trl.carry("reward_weights", "reward.weights")
        trl.carry("max_completion_length", "rollout.max_tokens")
        trl.carry("temperature", "rollout.temperature", convert=number)
        trl.carry("beta", "rollout.kl", convert=number)
        trl.recipe["rollout.samples"] = samples = shared.whole(trl, "num_generations", "rollout.samples", 8)
        trl.close({r"(use_)?vllm.*": PLANNED, r"log_.*|num_completions_to_print": HOUSEKEEPING}, {})
        account.recipe |= trl.recipe
        return samples
    beta = next((key for key in ("rl_beta", "dpo_beta", "orpo_alpha") if account.has(key)), "rl_beta")
    account.carry(beta, "preference.beta", 0.1, number)
    if objective == "kto":
        shared.carry_kto_weights(account, "kto_desirable_weight", "kto_undesirable_weight")
    if objective == "simpo":
        account.carry("simpo_gamma", "preference.margin", convert=number)
    if objective in ("simpo", "dpo"):
        account.carry(
            "cpo_alpha" if objective == "simpo" else "rpo_alpha",
            "preference.sft_weight",
            1 if objective == "simpo" else None,
            number,
        )
    return 1


def _reward(name: str) -> str:
    module, _, function = name.rpartition(".")
    return f"model:{name}" if "/" in name else f"{module.replace('.', '/')}.py:{function}"


def _data(account: Account) -> None:
    key = "pretraining_dataset" if account.has("pretraining_dataset") else "datasets"
    if not isinstance(entries := account.take(key, "data.path"), list) or not entries:
        raise ConfigError(
            "This config lists no data set.", "`datasets` must be a list, whose entries start with `- path:`."
        )
    rows = account.recipe.get("objective", "sft")
    listed = (account.within(f"{key}.{place}", each) for place, each in enumerate(entries))
    shared.carry_sources(account, [source for entry in listed for source in _sources(entry, rows)])
    held_out = account.left.get("test_datasets")
    if isinstance(held_out, list) and len(held_out) == 1:
        entry = account.within("test_datasets.0", account.take("test_datasets", "data.eval_path")[0])
        first, *others = _sources(entry, rows)
        shared.carry_held_out_source(account, "test_datasets.0.", first, "test")
        if others:
            entry.change("data_files", "only the first is held out; data.eval_path takes a glob")
        account.take("val_set_size", "data.eval_path")
    else:
        shared.carry_held_out(account, "val_set_size")
    account.carry("sequence_len", "data.max_length", 512)
    strategies = {"drop": "drop", "raise": "error", "truncate": "truncate"}
    account.choose("excess_length_strategy", "data.overlong", "drop", strategies, "drop")
    account.carry("image_size", "data.image_size", convert=lambda size: max(size) if isinstance(size, list) else size)
    account.carry("default_system_message", "data.system")
    account.carry("chat_template_kwargs", "data.template_options", convert=dict)
    account.carry("tokens", "model.new_tokens", convert=names)
    if (template := account.left.get("chat_template")) in ("chatml", "tokenizer_default"):
        account.carry(
            "chat_template", "model.chat_template", convert=lambda _: template if template == "chatml" else None
        )
    if account.has("special_tokens"):
        tokens = account.within("special_tokens", account.left.pop("special_tokens"))
        tokens.close({"pad_token": "nothing is padded"}, {".*": "the tokenizer's own is kept"})


def _sources(entry: Account, objective: str) -> list[dict[str, Any]]:
    """One for each of its files."""
    entry.carry("path", "data.path", convert=str)
    if "data.path" not in entry.recipe:
        raise ConfigError("A data set of this config has no path.", "Give it one, as axolotl needs too.")
    path, files = entry.recipe["data.path"], entry.left.get("data_files")
    is_loader = path in ("json", "csv", "parquet", "text", "arrow")
    paths = [path]
    if files and not isinstance(files, dict) and (is_loader or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", path)):
        paths = [str(Path("" if is_loader else path, name)) for name in names(entry.take("data_files", "data.path"))]
    entry.carry("name", "data.subset", convert=str)
    split = str(entry.left.get("split") or "")
    is_simple = not split or re.fullmatch(r"[^\[+]+(\[(-?\d+%?)?:(-?\d+%?)?\])?", split)
    entry.carry("split", "data.split", convert=lambda given: given if is_simple else re.split(r"[\[+]", given)[0])
    if not is_simple:
        entry.change("split", f"all of {entry.recipe['data.split']} is used, and not {split}")
    _columns(entry, objective)
    for key in ("message_property_mappings", "roles"):
        if set(re.findall(r"\w+", str(entry.left.get(key)))) <= _USUAL_TURNS:
            entry.take(key, "the usual names, which are recognised")
    for key, usual in {"roles_to_train": ["assistant"], "train_on_eos": "turn", "train_on_eot": "turn"}.items():
        if entry.left.get(key) == usual:
            entry.take(key, "how answers are learned here too")
    dropped = {r"ds_type|message_field_(role|content)": "it is recognised from the file"}
    entry.close(
        dropped,
        {
            r"roles_to_train|train_on_eo[st]": "each answer is learned, with its stop token",
            r"chat_template.*": OWN_TEMPLATE,
            r"data_files": f"all of {path} is read; download these files, and name them as data.path",
        },
    )
    return [shared.source_of(entry) | {"path": each} for each in paths]


def _columns(entry: Account, objective: str) -> None:
    kind = entry.left.get("type")
    if isinstance(kind, dict):
        own = entry.within("type", entry.left.pop("type"))
        _prompt(own)
        for key, ours in {
            "field_output": "response",
            "field_completion": "response",
            "field_chosen": "chosen",
            "field_rejected": "rejected",
            "field_label": "label",
            "system_prompt": "system",
            "field_system": "system_column",
        }.items():
            own.carry(key, f"data.{ours}", convert=lambda value: str(value) or None)
        own.close({}, {r".*format": OWN_TEMPLATE})
        entry.recipe |= own.recipe | {
            "data.ignore": [*shared.unmapped(["system"]), *(["input"] if "format" in kind else [])]
        }
        entry.change("type", OWN_TEMPLATE)
    elif kind in ("completion", "pretrain"):
        entry.take("type", "data.text")
        entry.carry("text_column" if entry.has("text_column") else "field", "data.text", "text")
    elif kind is None or str(kind).startswith(("chat_template", "sharegpt")):
        entry.take("type", "the chat template")
    else:
        entry.change(
            "type", f"the prompt is not worded as {kind} words it; the columns are recognised, and {OWN_TEMPLATE}"
        )
    if str(kind).startswith(("alpaca", "chat_template")):
        entry.recipe["data.ignore"] = shared.unmapped(["system", "tools"])
    entry.carry("field_messages", "data.messages")
    entry.carry("field_images", "data.images")
    for side in ("chosen", "rejected") if objective in ("dpo", "orpo", "simpo") else ():
        entry.carry(f"field_{side}", f"data.{side}")


def _prompt(own: Account) -> None:
    """Their format is a task's wording, which is kept, or a chat template of its own, which is not."""
    key = "format" if own.has("format") else "prompt_format"
    wording, columns = str(own.left.get(key) or ""), dict[str, str]()
    is_kept = bool(re.sub(r"\{\w+}", "", wording).strip()) and not _CHAT_MARKUP.search(wording)
    for part in ("instruction", "prompt", "input"):
        ours = "data.prompt_template" if is_kept else "data.prompt"
        if column := own.take(f"field_{part}", ours, part if f"{{{part}}}" in wording else None):
            columns[part] = str(column)
    if is_kept:
        parts = list(string.Formatter().parse(wording))  # they use `str.format`, where {{ is one brace
        filled = (text + (f"{{{columns.get(name, name)}}}" if name else "") for text, name, _, _ in parts)
        own.carry(key, ours, convert=lambda _: "".join(filled))
        if re.search(r"\{\{[^\W\d][\w .-]*}}", wording):
            own.change(key, "a word in doubled braces is read as a column's name; reword data.prompt_template")
        if own.left.get("no_input_format") == wording:
            own.take("no_input_format", ours)
        elif own.has("no_input_format"):
            own.change("no_input_format", "rows with no input are worded by `format` too")
    elif columns:
        if "instruction" in columns and not wording:  # their own format reads `input`, where there is one
            columns.setdefault("input", "input?")
        own.recipe[ours] = "+".join(columns.values())
