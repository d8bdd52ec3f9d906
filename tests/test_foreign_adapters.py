"""Going on from an adapter that stock peft wrote: its loss at step 0 is peft's, or it is refused by name."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import finetune
from finetune.common.files import read_json, write_json
from finetune.run.folder import RunFolder
from tests.support import tiny
from tests.trained import train

pytestmark = pytest.mark.usefixtures("inline")


def foreign(safe_serialization=True, more_tokens=0, **options):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(tiny())
    if more_tokens:
        base.resize_token_embeddings(base.config.vocab_size + more_tokens)
    model = get_peft_model(base, LoraConfig(**{"r": 4, "target_modules": ["q_proj", "up_proj"]} | options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.2)
    model.save_pretrained("adapter", safe_serialization=safe_serialization)
    return Path("adapter").absolute()


@pytest.mark.parametrize(
    "options",
    [
        {"lora_dropout": 0.1, "use_rslora": True},
        {"target_modules": r".*\.(q|v)_proj", "use_dora": True},
        {"target_modules": "all-linear", "safe_serialization": False},
        {"is_old": True},
    ],
    ids=str,
)
def test_step_0_has_stock_pefts_loss(options):
    adapter = foreign(**{name: value for name, value in options.items() if name != "is_old"})
    if "is_old" in options:
        kept = ("base_model_name_or_path", "peft_type", "r", "lora_alpha", "target_modules")
        write_json(adapter / "adapter_config.json", {k: read_json(adapter / "adapter_config.json")[k] for k in kept})
    run = train(model__name=adapter, data__eval_fraction=0.3, train__max_steps=1)
    stock, total, tokens = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny()), adapter), 0, 0
    for example in RunFolder(run.path).held_out():
        ids, labels = (torch.tensor(each).long()[None] for each in (example.ids, example.labels))
        total += stock(input_ids=ids, labels=labels).loss.item() * example.supervised_tokens
        tokens += example.supervised_tokens
    assert run.metrics[0]["eval_loss"] == pytest.approx(total / tokens, rel=1e-4)
    assert read_json(run.model_path / "adapter_config.json")["lora_dropout"] == options.get("lora_dropout", 0)


@pytest.mark.fires("adapter")
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"alpha_pattern": {"q_proj": 64}}, "alpha_pattern"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"bias": "all"}, "bias=all"),
        ({"lora_bias": True}, "lora_bias"),
        ({"layers_to_transform": 0}, "layers_to_transform"),
        ({"target_modules": r".*\.1\..*q_proj"}, "target_modules"),
        ({"more_tokens": 2}, "added tokens"),
    ],
    ids=str,
)
def test_what_would_be_left_out_is_refused_by_name(options, named):
    with pytest.raises(finetune.FinetuneError, match=named):
        train(model__name=foreign(**options))


def test_a_tensor_left_over_is_an_error():
    file = foreign() / "adapter_model.safetensors"
    spare = {"base_model.model.model.layers.7.mlp.up_proj.lora_B.weight": torch.ones(128, 4)}
    save_file(load_file(file) | spare, file)
    with pytest.raises(finetune.GuardError, match=r"no place for[\s\S]*layers\.7"):
        train(model__name=file.parent)
