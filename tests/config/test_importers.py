"""axolotl's and LLaMA-Factory's configs as recipes."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import finetune
from finetune.config.compose import compose
from tests.support import pairs, tiny, write_jsonl

AXOLOTL = {
    "base_model": "org/model",
    "adapter": "lora",
    "load_in_8bit": True,
    "lora_r": 4,
    "lora_alpha": 8,
    "lora_target_modules": ["q_proj", "v_proj"],
    "datasets": [{"path": "org/data", "type": "chat_template", "field_messages": "turns", "split": "train[:5%]"}],
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "learning_rate": "2e-5",
    "optimizer": "adamw_bnb_8bit",
    "sample_packing": True,
    "bf16": "auto",
    "wandb_name": None,
    "brand_new\nmethod: full": 1,
}
FACTORY = {
    "model_name_or_path": "org/model",
    "dataset": "one, two",
    "lora_rank": 32,
    "max_samples": 10,
    "deepspeed": "z3.json",
}


def imported(settings):
    Path("theirs.yaml").write_text(yaml.safe_dump(settings))
    Path("ours.yaml").unlink(missing_ok=True)
    return finetune.import_recipe("theirs.yaml", to="ours.yaml"), compose("ours.yaml")


def test_axolotls_keys_and_defaults():
    result, config = imported(AXOLOTL)
    assert (config.method, config.lora.targets, config.data.messages) == ("lora8bit", ("q_proj", "v_proj"), "turns")
    assert (config.train.batch_size, config.train.lr, config.train.optimizer) == (6, 2e-5, "adamw_8bit")
    assert (config.data.max_length, config.data.overlong, config.train.schedule) == (512, "drop", "cosine")
    assert set(result.changed) == {"sample_packing", "brand_new\nmethod: full"}
    assert {*result.carried, *result.dropped, *result.changed} >= AXOLOTL.keys()
    assert "# Changes what is learned: sample_packing" in Path("ours.yaml").read_text() and "2 a device × 3" in str(
        result
    )
    with pytest.raises(finetune.ConfigError, match="finetune import"):
        finetune.plan("theirs.yaml")
    with pytest.raises(finetune.UsageError, match="exists"):
        finetune.import_recipe("theirs.yaml", to="ours.yaml")


def test_axolotls_wording_and_files_are_kept_and_held_out_columns_are_not_said_to_be():
    kind = {"field_instruction": "ticket", "field_output": "reply", "format": "Sum up: {instruction} ({input})"}
    own = {"path": "json", "data_files": ["a.jsonl", "b.jsonl"], "type": kind, "roles_to_train": ["assistant"]}
    held_out = [{"path": ".", "data_files": "c.jsonl", "type": {"field_output": "a"}}]
    result, config = imported({"base_model": "org/model", "datasets": [own], "test_datasets": held_out})
    assert [(each.path, each.prompt_template) for each in config.data.mix] == [
        (name, "Sum up: {ticket} ({input})") for name in own["data_files"]
    ]
    assert config.data.eval_path == "c.jsonl" and "test_datasets.0.type.field_output" in result.changed
    own |= {"data_files": "a.jsonl", "type": kind | {"format": "[INST] {instruction} {input} [/INST]"}}
    result, config = imported({"base_model": "org/model", "datasets": [own]})
    assert config.data.prompt == "ticket+input" and "datasets.0.type.format" in result.changed


def test_switching_off_what_is_usually_on_is_a_change_and_an_adapter_keeps_its_shape():
    more = {"enable_thinking": False, "resume_from_checkpoint": "step-5", "adapter_name_or_path": "mine"}
    result, config = imported(FACTORY | more)
    assert {"enable_thinking", "resume_from_checkpoint"} <= result.changed.keys() and "lora_rank" in result.dropped
    assert config.model.name == "mine" and "lora" not in yaml.safe_load(Path("ours.yaml").read_text())


def test_axolotls_grpo_counts_samples_in_its_batch():
    trl = {"reward_funcs": ["lib.rewards.tidy"], "num_generations": 3, "beta": 0.01, "use_vllm": True}
    _, config = imported(AXOLOTL | {"rl": "grpo", "trl": trl})
    assert (config.train.batch_size, config.rollout.kl, config.reward.functions) == (2, 0.01, ("lib/rewards.py:tidy",))


def test_llama_factorys_index_and_defaults_give_each_row_once():
    Path("data").mkdir()
    write_jsonl(
        "data/a.jsonl", [{"instruction": row["prompt"], "input": "", "output": row["response"]} for row in pairs(3)]
    )
    write_jsonl("data/b.jsonl", [{"x": row["prompt"], "y": row["response"]} for row in pairs(9, 1)])
    index = {
        "one": {"file_name": "a.jsonl"},
        "two": {"file_name": "b.jsonl", "columns": {"prompt": "x", "response": "y"}},
    }
    Path("data/dataset_info.json").write_text(json.dumps(index))
    result, config = imported(FACTORY)
    assert (config.method, config.lora.alpha, config.train.epochs, config.train.lr) == ("lora", 64, 3, 5e-5)
    assert (config.train.batch_size, config.train.warmup, list(result.changed)) == (8, 0, ["cutoff_len"])
    assert finetune.data("ours.yaml", overrides={"model.name": tiny(), "data.max_length": 200}).train_examples == 12
    Path("data/dataset_info.json").write_text(
        json.dumps(index | {"two": {"file_name": "b", "columns": {"images": "i"}}})
    )
    result, config = imported(FACTORY | {"image_max_pixels": 262144, "freeze_vision_tower": False})
    assert (config.data.mix[1].images, config.data.image_size) == ("i", 512) and "freeze_vision_tower" in result.changed
    Path("data/dataset_info.json").write_text(
        json.dumps(index | {"two": {"file_name": "b", "columns": {"videos": "v"}}})
    )
    with pytest.raises(finetune.ConfigError, match="videos"):
        imported(FACTORY)


@pytest.mark.parametrize(
    "settings",
    [
        AXOLOTL | {"reward_model": True},
        FACTORY | {"stage": "rm"},
        {"a": 1},
        FACTORY | {"do_predict": True},
    ],
)
def test_what_cannot_be_done_is_refused_and_nothing_is_written(settings):
    with pytest.raises(finetune.ConfigError):
        imported(settings)
    assert not Path("ours.yaml").exists()


OTHERS = "rl trl stage max_steps warmup_steps val_set_size val_size test_datasets eval_dataset special_tokens plugins"


@given(
    st.sampled_from([AXOLOTL, FACTORY]),
    st.sampled_from([*AXOLOTL, *FACTORY, *OTHERS.split(), "quantization_bit", "chat_template", "lr_scheduler"]),
    st.sampled_from([None, True, -1, 0, 0.5, 1e400, "x", "${a}", "grpo", [], [1], [{}], {"a": [1]}]),
)
def test_any_value_of_any_key_is_accounted_for_or_refused(settings, key, value):
    try:
        result, _ = imported(settings | {key: value})
    except finetune.ConfigError:
        assert not Path("ours.yaml").exists()
    else:
        assert any(f"{name}.".startswith(f"{key}.") for name in (*result.carried, *result.dropped, *result.changed))


def trained_texts(**keys):
    overrides = {"model.name": tiny()} | keys
    report = finetune.data("ours.yaml", overrides=overrides)
    return report, "".join(text for each in report.shown for text, _ in each.spans)


def test_axolotls_slices_system_column_and_input_are_trained_as_there():
    write_jsonl("rows.jsonl", [{"q": f"Q{n}", "input": "a hint", "a": "A", "persona": "a pilot"} for n in range(20)])
    kind = {"field_system": "persona", "field_instruction": "q", "field_output": "a"}
    trained, held_out = (
        [{"path": "rows.jsonl", "split": part, "type": kind}] for part in ("train[:90%]", "train[90%:]")
    )
    more = {"datasets": trained, "test_datasets": held_out, "excess_length_strategy": "raise"}
    _, config = imported({"base_model": "org/model"} | more)
    report, text = trained_texts()
    assert (report.train_examples, report.eval_examples, report.overlap, config.data.overlong) == (18, 2, 0, "error")
    assert "System:\na pilot" in text and "Q0\n\na hint" in text
    write_jsonl("rows.jsonl", [{"q": f"Q{n}", "a": "A", "persona": "a pilot"} for n in range(20)])
    assert trained_texts()[0].train_examples == 18


def test_axolotls_other_meanings_are_kept():
    kind = {"format": 'Fill {{"name": …}} from {instruction}', "no_input_format": None}
    more = {
        "datasets": [{"path": "org/data", "type": kind}],
        "test_datasets": [{"path": "org/data", "type": kind}],
        "eval_steps": 5,
        "early_stopping_patience": 2,
        "lora_target_linear": True,
        "lora_target_modules": ["q_proj", "gate", "embed_tokens"],
    }
    result, config = imported(AXOLOTL | more)
    assert (config.data.eval_split, config.eval.keep_best) == ("test", True)
    assert config.data.prompt_template == 'Fill {"name": …} from {instruction}'
    assert config.lora.targets == ("all-linear", "gate") and "embed_tokens" in result.changed["lora_target_modules"]
    assert imported(AXOLOTL | {"rl": "kto"})[1].preference.undesirable_weight == 1
    assert imported(AXOLOTL | {"rl": "kto", "kto_desirable_weight": 4})[1].preference.undesirable_weight == 0.25


def test_llama_factory_reads_only_mapped_columns_and_what_differs_is_said():
    Path("data").mkdir()
    row = {"instruction": "Q", "output": "A", "system": "unmapped", "history": [["earlier", "reply"]]}
    write_jsonl("data/a.jsonl", [row | {"instruction": f"Q{n}"} for n in range(12)])
    Path("data/dataset_info.json").write_text(json.dumps({name: {"file_name": "a.jsonl"} for name in ("one", "two")}))
    imported(FACTORY | {"dataset": "one"})
    report, text = trained_texts()
    assert report.train_examples == 10 and "unmapped" not in text and "earlier" not in text
    more = {"mix_strategy": "interleave_under", "stage": "dpo", "adapter_name_or_path": "mine"}
    result, _ = imported(FACTORY | more)
    assert {"mix_strategy", "adapter_name_or_path", "cutoff_len"} <= result.changed.keys() - result.carried.keys()
