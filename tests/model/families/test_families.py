"""Each of today's families, from its own kind of checkpoint to what its users load."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import finetune
from finetune.common.files import read_json
from finetune.model.weights.shards import Checkpoint
from finetune.run.folder import RunFolder
from finetune.train import stages
from scripts.families import FAMILIES
from tests.reference import assert_same_gradients, gradients, own_loss, plain_sft, plain_twin, stock
from tests.support import PROCESSOR, engine_for, settings, tiny
from tests.trained import train


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def assert_packed_equals_one_at_a_time(context, engine):
    assert engine.network.execution == context.plan.execution, "a fast path fell back"
    examples = [context.examples[index] for index in range(6)]
    (pack,) = engine.local_packs(examples)
    assert len(pack.segments) >= 6
    model, parameters = plain_twin(context, engine)
    loss = plain_sft(model, examples)
    result, found = gradients(context, engine, examples)
    assert result.loss == pytest.approx(loss, rel=1e-4)
    assert_same_gradients(found, {name: parameter.grad for name, parameter in parameters.items()})


@pytest.mark.parametrize("method", ["lora", "qlora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_packed_and_loads_as_its_users_load_it(family, method, inline, monkeypatch):
    base, finish = tiny(family), stages.finish
    monkeypatch.setattr(stages, "finish", lambda *run: (assert_packed_equals_one_at_a_time(*run[:2]), finish(*run)))
    has_experts = "moe" in family or family in ("gpt_oss", "nemotron_h")
    keys = {"train.max_steps": 3, "train.lr": 5e-3, "train.max_grad_norm": 0, "data.eval_fraction": 0.1}
    keys |= {"train.kernels": "fused", "data.system": "Answer in a few plain words.", "train.pack_tokens": 2048}
    keys |= {"lora.targets": "all-linear,experts", "lora.r": 4} if has_experts and method != "full" else {}
    keys |= {} if method == "qlora" else {"guards.skip": "rehearsal"}  # the comparison below is the stricter one
    run = finetune.train(overrides=settings(family, method=method) | keys, quiet=True)
    assert not [found for found in run.summary["findings"] if found["guard"] in ("saved_model", "fast_paths")]

    (example,) = RunFolder(run.path).held_out()
    ids, labels = torch.tensor(example.ids)[None].long(), torch.tensor(example.labels)[None].long()
    tuned = stock(base, run.model_path)(input_ids=ids, labels=labels)
    if method != "qlora":  # there the loss is that on 4-bit weights
        assert tuned.loss.item() == pytest.approx(run.summary["eval_loss"], rel=1e-4)
    if method != "full":
        assert (
            sum(map(torch.numel, load_file(run.model_path / "adapter_model.safetensors").values()))
            == run.plan.trainable_parameters
        )

    monkeypatch.setattr(
        "finetune.exporters.merged.merged_dtype", lambda *_: "fp32"
    )  # so that nothing hides in rounding
    if method == "qlora":
        assert finetune.export(run, format="merged", to="as-trained").difference < 1e-4
    merged = finetune.export(run, format="merged", to="merged", base="original").path
    assert distance(stock(base, merged)(input_ids=ids).logits, tuned.logits) < 1e-4
    assert distance(stock(base, base)(input_ids=ids).logits, tuned.logits) > 0.02
    assert set(Checkpoint(merged)) == set(Checkpoint(base))
    assert read_json(merged / "config.json") == read_json(base / "config.json")
    for folder in (run.model_path, merged) if "text_config" in FAMILIES[family] else ():
        assert Path(folder, PROCESSOR).read_bytes() == Path(base, PROCESSOR).read_bytes()


@pytest.mark.parametrize(("family", "method"), [("gemma4", "lora"), ("gemma4", "full"), ("mistral3", "qlora")])
def test_new_tokens_reach_every_table_of_a_wrapper(family, method, inline):
    run = train(family, method=method, model__chat_template="chatml", train__max_steps=2)
    merged = finetune.export(run, format="merged", to="merged")
    model = stock(tiny(family), merged.path)
    assert merged.difference < 0.02 and model.config.text_config.vocab_size == 770


def test_training_loads_no_tower_and_a_loaded_run_has_them(inline):
    _, engine = engine_for(settings("gemma4", guards__skip="rehearsal"))
    assert not [name for name, _ in engine.network.named_parameters() if "_tower" in name]
    run = train("gemma3", train__max_steps=2, eval__samples=1)
    assert run.summary["samples"] and not run.summary["findings"]
    model, _ = run.load()
    assert any("vision_tower" in name for name, _ in model.named_parameters())


@pytest.mark.slow
def test_dynamic_rotary_scaling_follows_each_examples_own_length():
    base = tiny(
        "llama", rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}, max_position_embeddings=45
    )
    keys = {"data.max_length": 200, "guards.skip": "context_length", "train.max_grad_norm": 0, "method": "full"}
    context, engine = engine_for(settings(model__name=base) | keys)
    examples = [context.examples[index] for index in range(6)]
    assert min(len(each.ids) for each in examples) < 45 < max(len(each.ids) for each in examples)
    assert len(engine.local_packs(examples)) == 1
    # transformers remembers the longest that it has seen, so each example gets a fresh model.
    losses = [own_loss(plain_twin(context, engine)[0], each).item() * each.supervised_tokens for each in examples]
    expected = sum(losses) / sum(each.supervised_tokens for each in examples)
    assert gradients(context, engine, examples)[0].loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ({"model_type": "t5"}, "encoder-decoder"),
        ({"model_type": "bart"}, "encoder-decoder"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "masked language model"),
        (
            {
                "model_type": "musicgen",
                "text_encoder": {"model_type": "t5"},
                "audio_encoder": {"model_type": "encodec"},
            },
            "musicgen",
        ),
        ({"model_type": "vit"}, "cannot build"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "gptq"}}, "quantized with gptq"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused_with_the_reason(shape, reason):
    with pytest.raises(finetune.UsageError, match=reason):
        finetune.plan(overrides={"model.name": "any", "model.shape": shape, "hardware": "1x4090"})
