"""A GPU learns what a CPU does, and a run on it can be resumed, evaluated and exported."""

import signal

import pytest

import finetune
from scripts.families import FAMILIES
from tests import support
from tests.support import SHAPES, SYSTEM, assert_same_curve, curve, engine_for, settings, steps_of

pytestmark = pytest.mark.cuda

ON_GPU = {"hardware": "auto", "launch.processes": 1}
TOLERANCE = {"fp32": 2e-3, "fp16": 0.02, "auto": 0.05}
LEAN = {"train.optimizer": "adamw_8bit", "train.recompute": "all", "train.offload_activations": True}


def assert_learns_as_on_a_cpu(overrides, precision, rel=None, kernels="plain"):
    context, engine = engine_for(overrides | ON_GPU | {"precision": precision, "train.kernels": kernels})
    assert ("softmax" in context.plan.execution.kernels) == (kernels == "fused"), context.plan.reasons["kernels"]
    assert (engine.network.device.type, engine.network.execution) == ("cuda", context.plan.execution)
    assert_same_curve(curve(context, engine), curve(*engine_for(overrides)), rel or TOLERANCE[precision])


@pytest.mark.parametrize("method", ["qlora", "lora8bit", "lora", "full"])
@pytest.mark.parametrize(("precision", "change"), [("fp32", {}), ("auto", {}), ("fp16", LEAN)])
def test_every_method_and_precision(method, precision, change):
    assert_learns_as_on_a_cpu(settings(method=method, data__system=SYSTEM) | change, precision)


@pytest.mark.parametrize(
    ("kind", "method", "precision", "change"),
    [
        ("qwen2", "qlora", "auto", {}),
        ("llama", "lora", "fp16", LEAN),
        ("qwen3", "full", "auto", {}),
        ("gemma2", "full", "auto", LEAN),
        ("gpt_oss", "qlora", "fp16", {"lora.targets": "all,experts"}),
        ("qwen3_5_moe", "full", "auto", {}),
    ],
)
def test_fused_kernels(kind, method, precision, change):
    overrides = settings(kind, method=method, data__system=SYSTEM) | change
    assert_learns_as_on_a_cpu(overrides, precision, 0.25 if kind in ("gpt_oss", "qwen3_5_moe") else None, "fused")


@pytest.mark.parametrize("kind", SHAPES | FAMILIES)
@pytest.mark.parametrize("method", ["qlora", "full"])
def test_every_architecture(kind, method):
    # In 16 bits, rounding sends a few tokens to other experts, which moves so small a model's gradient.
    rel = 0.25 if "moe" in kind or kind in ("mixtral", "gpt_oss", "nemotron_h") else None
    assert_learns_as_on_a_cpu(settings(kind, method=method, data__system=SYSTEM), "auto", rel)


@pytest.mark.parametrize(
    ("strategy", "method", "precision"),
    [
        ("zero2", "lora8bit", "fp16"),
        ("zero2", "full", "auto"),
        ("zero3", "qlora", "auto"),
        ("zero3", "full", "fp16"),
        ("zero3_offload", "qlora", "fp16"),
        ("zero3_offload", "full", "auto"),
    ],
)
def test_zero_on_one_gpu(strategy, method, precision):
    overrides = settings(method=method, train__pack_tokens=70)
    run = finetune.train(overrides=overrides | ON_GPU | {"strategy": strategy, "precision": precision}, quiet=True)
    assert_same_curve(steps_of(run.metrics), curve(*engine_for(overrides)), TOLERANCE[precision])


@pytest.mark.parametrize("method", ["qlora", "lora8bit", "full"])
def test_a_stopped_run_resumes_and_is_served(method):
    steps = {"train.max_steps": 150, "train.lr": 1e-4, "data.eval_fraction": 0.3, "eval.samples": 1, "output": "run"}
    overrides = settings(method=method, precision="auto") | ON_GPU | steps
    process = support.start(*support.words(overrides))
    support.wait_for_step(process, "run", 1)
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM, process.communicate()
    run = finetune.train(overrides=overrides, quiet=True)
    assert_same_curve(steps_of(run.metrics), curve(*engine_for(overrides)), rel=0.05)
    assert finetune.eval(run).loss == pytest.approx(run.summary["eval_loss"], rel=0.01)
    assert isinstance(run.generate("What is a ship?", max_new_tokens=4), str)
    finetune.export(run, format="merged", to="merged")
    support.command("doctor")


@pytest.mark.parametrize(
    ("kind", "method"),
    [("llama", "qlora"), ("qwen3", "full"), ("gpt2", "lora8bit"), ("gpt_oss", "lora"), ("qwen3_5", "lora")],
)
def test_the_sampler_proves_itself_and_a_run_learns_from_rewards(kind, method, inline):
    keys = support.grpo(method=method, precision="auto", rollout__kl=0.1, output="run")
    run = finetune.train(overrides=settings(kind) | keys | ON_GPU, quiet=True)
    assert run.status == "finished" and "fast_paths" not in [found["guard"] for found in run.summary["findings"]]


@pytest.mark.parametrize(
    ("kind", "method"),
    [("qwen3", "qlora"), ("mistral", "lora"), ("gemma2", "full"), ("gpt2", "lora8bit"), ("qwen3_moe", "qlora")],
)
def test_decoding_as_a_graph_gives_what_plain_decoding_does(kind, method, monkeypatch):
    import torch

    from finetune.model.sampling.generation import Request
    from finetune.model.sampling.sampler import Sampler

    monkeypatch.setattr("finetune.model.sampling.pages._FEWEST", 64)  # so that the cache moves
    network = engine_for(settings(kind, method=method, precision="fp32") | ON_GPU)[1].network
    network.configure(network.execution.replace(cache_bytes=10**9, dense_bytes=10**5))
    requests = [Request(list(range(20, 21 + 7 * row)), 5 + 8 * row, 1, seed=(row,)) for row in range(7)]
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(graph), replay(graph)))
    plain = Sampler(network, ())
    plain.uses_triton = plain.joins_blocks = False
    for found, expected in zip(Sampler(network, ()).sample(requests), plain.sample(requests), strict=True):
        assert found.ids == expected.ids and found.log_probs == pytest.approx(expected.log_probs, abs=2e-3)
    assert len(set(replays)) > 1


def test_a_model_that_is_spread_over_two_cards_answers_as_on_one(inline, monkeypatch):
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    run = finetune.train(overrides=settings(method="qlora", output="run") | ON_GPU, quiet=True)
    expected = run.generate(["the sea", "a ship"], max_new_tokens=8)
    monkeypatch.setattr("finetune.inference.tuned.spread_blocks", lambda *_: [0, 1])
    assert run.generate(["the sea", "a ship"], max_new_tokens=8) == expected
