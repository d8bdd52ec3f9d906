import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import finetune
from finetune.plan.work import pack_flops
from scripts import gpu_check
from tests.objectives.tool_user import with_tools
from tests.support import SYSTEM, distill, engine_for, job_for, settings


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.slow
def test_counted_flops_are_those_that_the_step_does(method):
    """Attention aside, whose kernels do more than the causal half that is needed."""
    context, engine = engine_for(settings(method=method, data__system=SYSTEM))
    (pack,) = engine.local_packs(list(context.examples))
    with FlopCounterMode(
        display=False, custom_mapping={torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    ) as counter:
        engine.forward(pack)[0].backward()
    done = sum(flops for operation, flops in counter.get_flop_counts()["Global"].items() if "bmm" not in str(operation))
    adapters = context.plan.trainable_parameters if method == "lora" else None
    assert pack_flops(pack, context.plan.facts.replace(attention=()), adapters) == pytest.approx(done, rel=0.06)
    assert pack.segments[-1].context > 0


@pytest.mark.slow
def test_variants_are_compared_on_random_weights(inline):
    overrides = settings(train__max_steps=None)
    result = finetune.bench(
        overrides=overrides, compare={"method": ["lora", "qlora"]}, steps=2, random_weights=True, quiet=True
    )
    assert list(result.variants) == ["method=lora", "method=qlora"]
    assert result.tokens_per_second == result.variants["method=lora"].tokens_per_second > 0
    assert 0 < result.mfu < 1 and "method=qlora decodes" in str(result)
    assert list(result.decoding_tokens_per_second) == [1, 32] and min(result.decoding_tokens_per_second.values()) > 0


def test_the_gpu_check_writes_as_it_goes_and_outlives_a_failing_part():
    def raises(_):
        yield {"speed": 1}
        raise ValueError("no such kernel")

    def crashes(_):
        yield {"speed": 2}
        os.kill(os.getpid(), signal.SIGKILL)

    def sees_the_others(_):
        yield {"seen": list(json.loads(path.read_text()))}

    def disagrees(_):
        yield {"passed": False}
        yield {"passed": True}

    def hangs(_):
        yield {"speed": 3}
        time.sleep(60)

    path = Path("result.json").absolute()
    assert not gpu_check.run([raises, crashes, sees_the_others, disagrees], path, miniature=True)
    assert not gpu_check.run([sees_the_others, hangs], path, miniature=True, seconds=1)
    results = json.loads(path.read_text())
    assert results["sees_the_others"]["seen"] == ["raises", "crashes"]
    assert [name for name, result in results.items() if result["passed"]] == ["sees_the_others"]
    failed = [results[name] for name in ("raises", "crashes", "hangs")]
    assert [each["speed"] for each in failed] == [1, 2, 3]
    assert all(map(str.__contains__, [each["error"] for each in failed], ["no such kernel", "code -9", "out of time"]))


@pytest.mark.slow
@pytest.mark.long
def test_the_gpu_check_times_both_kernels_and_trl_in_miniature(inline, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # compiling has a test of its own
    (result,) = gpu_check.against_trl(miniature=True)
    assert list(result["variants"]) == ["train.kernels=fused", "train.kernels=plain"]
    assert result["baselines"].keys() == {"trl", "trl_default"}
    # Forward and backward, a token costs four operations for each frozen weight of the blocks, and a little more.
    facts = finetune.plan("mistral7b_qlora_4x3080", overrides={"miniature": True}).facts
    for measured in (result, *result["baselines"].values()):
        flops_per_token = measured["mfu"] * result["peak_tflops"] * 1e12 / measured["tokens_per_second"]
        assert 1.3 < flops_per_token / (4 * facts.active_in_blocks) < 2.6
        assert measured["peak_memory_gib"] > 0.1


@pytest.mark.slow
def test_the_planner_is_within_a_tenth_of_traced_peaks():
    from scripts import memory_accuracy

    cases = [case for case in memory_accuracy.small_cases() if case[3] == 512]
    assert max(map(abs, memory_accuracy.compare(cases[::5]))) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["distill", "tools"])
def test_trl_takes_a_step_on_its_own_samples(kind):
    from finetune.bench import trl_trainer

    keys = with_tools() if kind == "tools" else distill(teacher__answers="student", rollout__max_tokens=6)
    job = job_for(settings(train__batch_size=2, **keys | {"rollout.samples": 2}), Path("scratch"))
    trial = trl_trainer.run(job, {}, warm_up=1, steps=2)
    shortest = min(len(example.ids) for example in job.corpus.everything())
    # With tools, each sample has at least a call and its result.
    assert len(trial.seconds) == 1 and trial.tokens >= 4 * (shortest + (20 if kind == "tools" else 0))
