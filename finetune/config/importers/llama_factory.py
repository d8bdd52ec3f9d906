"""LLaMA-Factory's keys and its index of data sets, with its defaults as of version 0.9.5."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from finetune.common.errors import ConfigError, suggest
from finetune.common.files import expanded
from finetune.common.stored import read_record
from finetune.config.importers import shared
from finetune.config.importers.account import Account
from finetune.config.importers.shared import HOUSEKEEPING, OWN_TEMPLATE, PLANNED, names, number

_INDEX = "dataset_info.json"
_DROPPED = shared.DROPPED | {
    r"use_unsloth.*|upcast_\w+|use_reentrant_gc|double_quantization|quantization_type|infer_\w+": PLANNED,
    r"do_(train|eval)|overwrite_\w+|preprocessing_\w+|plot_loss|report_to|cache_dir|tokenized_path|(eval|save)_steps"
    r"|include_\w+|streaming|(image|video)_max_pixels": HOUSEKEEPING,
}
_CHANGED = shared.CHANGED | {
    r"template": OWN_TEMPLATE,
    r"use_(galore|apollo|badam|muon|adam_mini)|(galore|apollo|badam)_\w+": "AdamW is used, on whole gradients",
    r"(neat_)?packing": "their batch counts packs of several examples, and ours counts examples, so a step holds fewer",
    r"train_on_prompt": "only the answers are learned, and never the prompts",
    r"mask_history": "every answer of a conversation is learned, and not only the last",
    r"additional_target": "those layers stay frozen; only the embeddings of model.new_tokens are trained",
    r"ref_model.*": "the reference is the model as it stands before step 1",
}
_USUAL_TAGS = {
    "role",
    "content",
    "from",
    "value",
    "user",
    "human",
    "assistant",
    "gpt",
    "system",
    "observation",
    "tool",
    "function_call",
}


def convert(account: Account, config: Path) -> None:
    trains = account.left.get("do_train", not (account.has("do_predict") or account.has("do_eval")))
    if trains is False or "export_dir" in account.left:
        raise ConfigError(
            "This config trains nothing.", "Import the one that trained the model. To merge, use finetune export."
        )
    stage = _objective(account)
    account.carry("model_name_or_path", "model.name", convert=str)
    account.carry("model_revision", "model.revision", convert=str)
    _method(account)
    shared.note_reference(account, "adapter_name_or_path")
    _data(account, config, stage)
    account.carry("num_train_epochs", "train.epochs", 3, number)
    shared.carry_batch(account, "per_device_train_batch_size", 8)
    account.carry("learning_rate", "train.lr", 5e-5, number)
    shared.carry_training(account, "optim", "lr_scheduler_type", "linear", 0)
    shared.carry_evaluation(account)
    if stage == "pt":
        account.change("stage", "each text is cut into blocks of its own, and texts are not joined to fill them")
    account.close(_DROPPED, _CHANGED)


def _objective(account: Account) -> str:
    stage = str(account.take("stage", "objective", "sft"))
    if stage not in ("sft", "pt", "dpo", "kto"):
        raise account.refuse("stage", "trains a reward model" if stage == "rm" else f"trains with {stage}")
    if stage in ("dpo", "kto"):
        loss = account.take("pref_loss", "objective", "sigmoid") if stage == "dpo" else "kto"
        if loss not in ("sigmoid", "orpo", "simpo", "kto"):
            raise account.refuse("pref_loss", f"trains with the {loss} loss")
        account.recipe["objective"] = "dpo" if loss == "sigmoid" else loss
        account.carry("pref_beta", "preference.beta", 0.1, number)
        account.carry("pref_ftx", "preference.sft_weight", convert=number)
        if loss == "kto":
            shared.carry_kto_weights(account, "kto_chosen_weight", "kto_rejected_weight")
            if account.recipe.get("preference.sft_weight"):
                account.change("pref_ftx", "the likelihood term is not scaled up by the share of bad answers")
        if loss == "simpo":
            account.carry("simpo_gamma", "preference.margin", convert=number)
    return stage


def _method(account: Account) -> None:
    kind, bits = account.take("finetuning_type", "method", "lora"), account.take("quantization_bit", "method")
    if kind not in ("lora", "full"):
        raise account.refuse("finetuning_type", f"uses finetuning_type={kind}")
    account.recipe["method"] = (
        "full" if kind == "full" else "lora" if not bits else "lora8bit" if int(bits) == 8 else "qlora"
    )
    if bits and (
        int(bits) not in (4, 8) or account.take("quantization_method", "method", "bnb") not in ("bnb", "bitsandbytes")
    ):
        account.change("quantization_method", "the weights are quantized by bitsandbytes, to 4 or 8 bits")
    if kind == "full":
        return
    if account.has("adapter_name_or_path") and "," not in str(account.left["adapter_name_or_path"]):
        account.carry("adapter_name_or_path", "model.name", convert=str)
        account.drop(r"lora_\w+|use_(rslora|dora)", shared.OWN_ADAPTER)
        return
    account.carry("lora_rank", "lora.r", 8, int)
    account.carry("lora_alpha", "lora.alpha", 2 * account.recipe["lora.r"], number)
    account.carry("lora_dropout", "lora.dropout", convert=number)
    account.carry("lora_target", "lora.targets", convert=lambda given: None if given == "all" else names(given))
    account.carry("use_rslora", "lora.rslora")
    account.carry("use_dora", "lora.dora")


def _data(account: Account, config: Path, stage: str) -> None:
    if not (wanted := names(account.take("dataset", "data.path", ""))):
        raise ConfigError("This config names no data set.", "Give it `dataset`, as LLaMA-Factory needs too.")
    folder = expanded(str(account.take("dataset_dir", "data.path", "data")))
    # They read it from the working directory, which is usually the checkout that holds the config.
    places = [parent / folder for parent in (Path.cwd(), *config.absolute().parents)]
    if found := next((place for place in places if (place / _INDEX).is_file()), None):
        index, folder = read_record(found / _INDEX, "Mend it.", dict), found
    else:
        index = {
            name: {"file_name": f"{name}.json"} for name in (*wanted, *names(account.left.get("eval_dataset") or ""))
        }
        account.change("dataset", f"{folder / _INDEX} was not found, so the files' names are guesses; check data.path")

    def source(name: str) -> dict[str, Any]:
        if name not in index:
            raise ConfigError(f"{folder / _INDEX} has no data set {name}.", suggest(name, index))
        found = _source(account.within(f"dataset.{name}", index[name]), folder, stage)
        return found | ({"split": f"{found.get('split', 'train')}[:{most}]"} if most else {})

    most = shared.whole(account, "max_samples", "data.split", 1) if account.has("max_samples") else None
    sources = list(map(source, wanted))
    has_images = any("images" in each for each in sources)
    shared.carry_sources(account, sources)
    if has_images:
        account.carry("image_max_pixels", "data.image_size", 768 * 768, lambda pixels: math.isqrt(int(pixels)))
    for part in ("vision_tower", "multi_modal_projector"):
        if account.left.get(f"freeze_{part}") is False:
            account.change(f"freeze_{part}", "the tower and its projector stay frozen")
        elif account.has(f"freeze_{part}"):
            account.drop(f"freeze_{part}", "it is always frozen")
    strategy = account.take("mix_strategy", "data.mix", "concat") if len(wanted) > 1 else "concat"
    if strategy == "interleave_under":
        account.change("mix_strategy", "smaller data sets repeat until the largest ends; theirs stops at the smallest")
    if strategy in ("interleave_under", "interleave_over"):
        weights = names(account.take("interleave_probs", "data.mix", [1] * len(wanted)))
        for each, weight in zip(account.recipe["data.mix"], weights, strict=True):
            each["weight"] = float(weight)
    if len(held_out := names(account.left.get("eval_dataset") or "")) == 1:
        account.take("eval_dataset", "data.eval_path")
        shared.carry_held_out_source(account, f"dataset.{held_out[0]}.", source(held_out[0]), "train")
    else:
        shared.carry_held_out(account, "val_size")
    account.carry("cutoff_len", "data.max_length", 2048)
    if stage != "pt":
        how = "a longer row is refused, where they trim its prompt and its answer; data.overlong drops or cuts it"
        account.change("cutoff_len", f"it is data.max_length, and {how}")
    account.carry("default_system", "data.system")
    account.carry("add_special_tokens", "model.new_tokens", convert=names)
    if account.left.get("template") == "chatml":
        account.carry("template", "model.chat_template")


def _source(entry: Account, folder: Path, stage: str) -> dict[str, Any]:
    if entry.has("hf_hub_url"):
        entry.carry("hf_hub_url", "data.path")
    elif entry.has("file_name"):
        entry.carry("file_name", "data.path", convert=lambda name: str(folder / name))
    else:
        raise entry.refuse("file_name", "loads its data with a script, or from another hub")
    entry.carry("subset", "data.subset")
    entry.carry("split", "data.split")
    entry.take("ranking", "objective")
    columns = entry.within("columns", entry.left.pop("columns", None) or {})
    ignored = shared.unmapped([key for key in columns.left if columns.has(key)])
    if columns.left and not columns.has("query"):  # once any column is named, this one has no default
        ignored.append("input")
    columns.carry("images", "data.images")
    if media := [key for key in ("videos", "audios") if columns.has(key)]:
        raise columns.refuse(media[0], f"trains on {media[0]}")
    if entry.take("formatting", "the columns", "alpaca") != "alpaca":
        columns.carry("messages", "data.messages")
    elif stage == "pt":
        columns.carry("prompt", "data.text", "instruction")
    elif columns.has("prompt") or columns.has("query"):
        parts = columns.take("prompt", "data.prompt", "instruction"), columns.take("query", "data.prompt")
        columns.recipe["data.prompt"] = "+".join(filter(None, parts))
        if all(parts):
            columns.change("query", "it follows the prompt after a blank line, and in theirs after one line break")
    if stage in ("sft", "kto"):
        columns.carry("response", "data.response")
    for key, ours in {"dpo": {"chosen": "chosen", "rejected": "rejected"}, "kto": {"kto_tag": "label"}}.get(
        stage, {}
    ).items():
        columns.carry(key, f"data.{ours}")
    for key in (key for key in ("system", "tools", "history") if columns.left.get(key) in (key, f"{key}_prompt")):
        columns.take(key, "the usual name, which is recognised")
    if columns.has("system"):
        columns.carry("system", "data.system_column")
    columns.close({}, {".*": "this column is not read; `finetune data` lists the fields that are left out"})
    if set(entry.within("tags", entry.left.get("tags") or {}).left.values()) <= _USUAL_TAGS:
        entry.take("tags", "the usual names, which are recognised")
    entry.recipe |= columns.recipe | ({} if stage == "pt" else {"data.ignore": ignored})
    entry.close(
        {r"(ms|om)_hub_url|file_name": "the copy on the Hugging Face Hub is used"}, {"num_samples": "every row is used"}
    )
    return shared.source_of(entry)
