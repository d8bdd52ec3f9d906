"""Real checkpoints, as a user would train them."""

import pytest
import torch

import finetune
from tests.exporters.test_export import assert_llama_cpp_agrees, needs
from tests.support import SMOL

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("inline")]

QUICK = {"train.max_steps": 12, "train.batch_size": 4, "train.lr": 1e-3, "data.eval_fraction": 0.1, "eval.samples": 0}


def learned(model, method):
    from peft import AutoPeftModelForCausalLM

    run = finetune.train(overrides=QUICK | {"model.name": model, "method": method}, quiet=True)
    assert run.summary["eval_loss"] < 0.8 * run.metrics[0]["eval_loss"]
    assert run.summary["findings"] == []
    loaded = AutoPeftModelForCausalLM.from_pretrained(run.model_path)
    assert all(weight.any() for name, weight in loaded.named_parameters() if "lora_B" in name)
    assert loaded(torch.tensor([[5, 6, 7]])).logits.isfinite().all()
    return run


def test_pythia_learns_in_4_bits_and_stock_peft_loads_it():
    assert learned("EleutherAI/pythia-70m", "qlora").status == "finished"


def test_smollm2_learns_and_llama_cpp_runs_it():
    run = learned(SMOL, "lora")
    needs("llama-completion")
    result = finetune.export(run, format="gguf", to="served")
    assert_llama_cpp_agrees(run, result.path / "model-f16.gguf", "What is the capital of France?")
