"""Real checkpoints, as a user would train them."""

import pytest
import torch

import finetune
from tests.run.test_serving import assert_llama_cpp_agrees, needs
from tests.support import SMOL

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("inline")]

QUICK = {"train.max_steps": 6, "train.batch_size": 4, "train.lr": 1e-3, "data.eval_fraction": 0.1, "eval.samples": 0}


@pytest.mark.parametrize(("model", "method"), [(SMOL, "qlora"), ("EleutherAI/pythia-70m", "lora")])
def test_a_real_model_learns_and_stock_peft_loads_it(model, method):
    from peft import AutoPeftModelForCausalLM

    run = finetune.train(overrides=QUICK | {"model.name": model, "method": method}, quiet=True)
    assert run.summary["eval_loss"] < 0.8 * run.metrics[0]["eval_loss"]
    assert run.summary["findings"] == []
    loaded = AutoPeftModelForCausalLM.from_pretrained(run.model_path)
    assert all(weight.any() for name, weight in loaded.named_parameters() if "lora_B" in name)
    assert loaded(torch.tensor([[5, 6, 7]])).logits.isfinite().all()


def test_llama_cpp_runs_a_tuned_smollm2():
    needs("llama-completion")
    overrides = QUICK | {"model.name": SMOL, "method": "lora", "train.max_steps": 12}
    run = finetune.train(overrides=overrides, quiet=True)
    result = finetune.export(run, format="gguf", to="served")
    assert_llama_cpp_agrees(run, result.path / "model-f16.gguf", "What is the capital of France?")
