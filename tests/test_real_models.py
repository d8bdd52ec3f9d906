"""Real checkpoints, as a user would train them."""

import pytest
import torch

import finetune
from tests.exporters.test_export import assert_llama_cpp_agrees
from tests.support import SMOL, needs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("inline")]

QUICK = {"train.max_steps": 8, "train.batch_size": 3, "train.lr": 1e-3, "data.eval_fraction": 0.05, "eval.samples": 0}


def assert_learned(run):
    from peft import AutoPeftModelForCausalLM

    assert run.summary["eval_loss"] < 0.85 * run.metrics[0]["eval_loss"]
    assert run.summary["findings"] == []
    loaded = AutoPeftModelForCausalLM.from_pretrained(run.model_path)
    assert all(weight.any() for name, weight in loaded.named_parameters() if "lora_B" in name)
    assert loaded(torch.tensor([[5, 6, 7]])).logits.isfinite().all()


@pytest.mark.long
def test_smollm2_learns_and_llama_cpp_runs_it():
    run = finetune.train(overrides=QUICK | {"model.name": SMOL, "method": "lora"}, quiet=True)
    assert_learned(run)
    needs("llama-completion")
    result = finetune.export(run, format="gguf", to="served")
    assert_llama_cpp_agrees(run, result.path / "model-f16.gguf", "What is the capital of France?")
