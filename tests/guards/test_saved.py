"""The checks of the saved model: a wrong one never finishes, and a failed check never loses a right one."""

import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import finetune
from finetune.guards.saved import check_keys
from finetune.messages.events import Heartbeat
from finetune.train import finish, samples
from tests.guards.firing import fires, train
from tests.support import (
    ROOT,
    engine_for,
    settings,
    tiny,
    wait_for,
)

pytestmark = pytest.mark.usefixtures("inline")


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda weights, name: weights.pop(name),
        lambda weights, name: weights.update({name: torch.zeros(0)}),
        lambda weights, name: weights.update({name: weights[name] * torch.nan}),
        lambda weights, name: weights.update({name: weights[name] * 2}),
    ],
)
def test_a_bad_saved_model_never_finishes(monkeypatch, method, damage):
    write = finish.write_model

    def faulty(folder, *args):
        stop_ids, (path,) = write(folder, *args), folder.glob("*.safetensors")
        weights = {name: value.clone() for name, value in load_file(path).items()}
        damage(weights, sorted(weights)[3])
        save_file(weights, path)
        return stop_ids

    with monkeypatch.context() as patch:
        patch.setattr(finish, "write_model", faulty)
        fires("saved_model", method=method)
    assert train(method=method).status == "finished"  # from the last checkpoint


def test_an_adapter_that_loads_with_another_scale(monkeypatch):
    write = finish.write_model

    def faulty(folder, model, *args):
        model.peft_config["default"].lora_alpha *= 8
        return write(folder, model, *args)

    monkeypatch.setattr(finish, "write_model", faulty)
    fires("saved_model", match="does not compute what was trained")


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_saved_model_that_its_bases_own_class_would_not_take(monkeypatch, method):
    """An adapter whose names would reach into the tower, and a model without it; even if they are too large to run."""
    write = finish.write_model

    def faulty(folder, model, *args):
        if method == "lora":
            model.peft_config["default"].target_modules.append("qkv")
        return write(folder, model, *args)

    monkeypatch.setattr(finish, "write_model", faulty)
    monkeypatch.setattr(finish, "_run_saved", lambda *_: None)
    monkeypatch.setattr("finetune.model.save._never_loaded", lambda *_: ())
    keys = {"method": method, "guards__skip": "rehearsal", "train__max_steps": 2}
    fires("saved_model", match="(?s)weights missing.*visual", model__name=tiny("qwen3_5"), **keys)


def test_the_keys_that_the_first_release_saved_for_a_wrapper_would_not_pass():
    stored = ROOT / "tests/run/format1"
    for folder, said in (("wrapper_finished", "no place for"), ("wrapper_full_finished", "not of its base's class")):
        assert said in str(list(check_keys(stored / folder / "model", stored / "wrapper", False)))


@pytest.mark.parametrize(
    ("failing", "said"),
    [
        ((finish, "load_saved"), "it could not be run"),
        ((samples, "Sampler"), "no sample answers"),
        ((finish, "check_files"), "could not be checked"),
    ],
)
def test_an_error_while_checking_the_saved_model_does_not_lose_it(monkeypatch, failing, said):
    def out_of_memory(*_, **__):
        assert Path("run/model/adapter_model.safetensors").exists(), "a kill here would lose the model"
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(*failing, out_of_memory)
    run = train(eval__samples=1, train__max_steps=1)
    (finding,) = run.summary["findings"]
    assert said in finding["what"] and "out of memory" in finding["evidence"]
    assert run.status == "finished" and load_file(run.model_path / "adapter_model.safetensors")


def test_saving_keeps_the_heart_beating(monkeypatch):
    from finetune.train.save_state import save_checkpoint

    context, engine = engine_for(settings(guards__stall_minutes=0.001, guards__skip="rehearsal"))
    beats = []
    engine.heartbeat = lambda: beats.append(None)
    save_checkpoint(engine, Path("checkpoint"), {})
    assert len(beats) > 3 * len(engine.network.trainable())

    def heard():
        return [event for event in context.mailbox.collect() if isinstance(event, Heartbeat)]

    heard()
    with context.beating_while_growing(Path("checkpoint")):
        wait_for(heard)
        Path("checkpoint/more").write_text("more")
        wait_for(heard)
        time.sleep(0.05)
        assert not heard(), "a write that hangs must not look alive"


@pytest.mark.parametrize("fails_in", ["the rehearsal", "the samples"])
def test_decoding_on_shards_is_rehearsed_and_comes_after_the_save(monkeypatch, fails_in):
    sample = samples.Sampler.sample

    def failing(sampler, *args):
        is_saved = Path("run/model/adapter_model.safetensors").exists()
        if fails_in == "the rehearsal" or is_saved:
            raise RuntimeError("an illegal memory access")
        assert not Path("run/metrics.jsonl").exists() or '"loss"' not in Path("run/metrics.jsonl").read_text()
        return sample(sampler, *args)

    for module in (samples, finish):
        monkeypatch.setattr(module, "stays_sharded", lambda _: True)
    monkeypatch.setattr(samples.Sampler, "sample", failing)
    if fails_in == "the rehearsal":
        with pytest.raises(finetune.FinetuneError, match="illegal memory access"):
            train(eval__samples=1, train__max_steps=1)
        assert not list(Path("run").glob("checkpoints/*"))
    else:
        run = train(eval__samples=1, train__max_steps=1)
        assert run.status == "finished" and "no sample answers" in run.summary["findings"][0]["what"]
