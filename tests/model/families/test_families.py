"""Each of today's families, from its own kind of checkpoint to what its users load."""

from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file

import finetune
from finetune.files import read_json
from finetune.model.weights.shards import Checkpoint
from finetune.run.folder import RunFolder
from finetune.train import stages
from scripts.families import FAMILIES
from tests.reference import assert_same_gradients, gradients, plain_sft, plain_twin
from tests.support import PROCESSOR, settings, tiny


def stock(base, folder):
    """`folder` in the class that the base's `architectures` names, with every key in its place."""
    own_class = getattr(transformers, read_json(base / "config.json")["architectures"][0])
    is_adapter = (folder / "adapter_config.json").exists()
    model, report = own_class.from_pretrained(
        base if is_adapter else folder, dtype=torch.float32, output_loading_info=True
    )
    assert not (report["missing_keys"] or report["unexpected_keys"])
    if is_adapter:
        model = PeftModel.from_pretrained(model, folder)
        loaded, saved = (
            get_peft_model_state_dict(model, save_embedding_layers=False),
            load_file(folder / "adapter_model.safetensors"),
        )
        assert loaded.keys() == saved.keys() and all(torch.equal(loaded[name], saved[name]) for name in saved)
    else:
        assert read_json(folder / "config.json")["architectures"] == [own_class.__name__]
    return model


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def assert_packed_equals_one_at_a_time(context, engine):
    assert engine.network.execution == context.plan.execution, "a fast path fell back"
    examples = [context.examples[index] for index in range(6)]
    (pack,) = engine.own_packs(examples)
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
    monkeypatch.setattr(stages, "finish", lambda *run: (assert_packed_equals_one_at_a_time(*run), finish(*run)))
    has_experts = "moe" in family or family in ("gpt_oss", "nemotron_h")
    keys = {"train.max_steps": 3, "train.lr": 5e-3, "train.max_grad_norm": 0, "data.eval_fraction": 0.1}
    keys |= {"train.kernels": "fused", "data.system": "Answer in a few plain words.", "train.pack_tokens": 2048}
    keys |= {"lora.targets": "all-linear,experts", "lora.r": 4} if has_experts and method != "full" else {}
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
    merged = finetune.export(run, format="merged", to="merged").path
    assert distance(stock(base, merged)(input_ids=ids).logits, tuned.logits) < 1e-4
    assert distance(stock(base, base)(input_ids=ids).logits, tuned.logits) > 0.02
    assert set(Checkpoint(merged)) == set(Checkpoint(base))
    assert read_json(merged / "config.json") == read_json(base / "config.json")
    for folder in (run.model_path, merged) if "text_config" in FAMILIES[family] else ():
        assert Path(folder, PROCESSOR).read_bytes() == Path(base, PROCESSOR).read_bytes()
