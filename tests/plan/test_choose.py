from pathlib import Path

import pytest

import finetune
from finetune.config.compose import compose
from finetune.plan.hardware import GIB, described, from_reports, host_memory_gib
from finetune.plan.kernels import scan_kernels
from finetune.plan.schema import PLAIN_KERNELS, SPEED_ERROR
from finetune.plan.zero_config import deepspeed_config
from scripts import fit_speed
from tests.support import settings

PARAMETERS = {
    "mistral7b": 7_241_732_096, "nemo12b": 12_247_782_400, "mixtral8x7b": 46_702_792_704, "qwen2_7b": 7_615_616_512,
    "opt125m": 125_239_296, "neox20b": 20_554_567_680, "llama2_7b": 6_738_415_616, "llama2_70b": 68_976_648_192,
    "llama31_8b": 8_030_261_248, "llama32_3b": 3_212_749_824, "qwen3_8b": 8_190_735_360, "smollm2_135m": 134_515_008,
}  # fmt: skip


def plan(words):
    return finetune.plan(overrides=dict(word.split("=") for word in words.split()))


@pytest.mark.parametrize("model", PARAMETERS)
def test_stored_shapes_have_the_published_parameter_counts(model):
    assert plan(f"model={model}").parameters == PARAMETERS[model]


@pytest.mark.parametrize("recipe", finetune.recipes())
@pytest.mark.slow
def test_every_recipe_fits_its_own_hardware(recipe):
    found = finetune.plan(recipe)
    assert found.fits and "are assumed" in found.notes[-1]
    parts = ("weights", "adapters", "gradients", "optimizer", "activations", "loss", "engine", "reward")
    assert sum(getattr(found.memory, f"{part}_gib") for part in parts) == pytest.approx(found.memory.step_gib)
    assert "auto" not in str(deepspeed_config(found, compose(recipe).train))


@pytest.mark.parametrize(
    ("words", "strategy"),
    [
        ("model=mistral7b hardware=1x4090", "single"),
        ("model=mistral7b hardware=4x3080", "ddp"),
        ("model=mistral7b hardware=4x3080 method=lora", "zero3"),
        ("model=mistral7b hardware=4xa100_80gb method=full", "zero2"),
        ("model=mistral7b hardware=4xa100_40gb method=full", "zero3"),
        ("model=llama2_7b hardware=1x3080 method=lora", "zero3_offload"),
        ("model=mistral7b hardware=4x3080 strategy=zero3_offload", "zero3_offload"),
    ],
)
def test_replicas_before_shards_before_offload(words, strategy):
    found = plan(words)
    assert (found.fits, found.strategy) == (True, strategy)


def test_only_as_many_layers_recompute_as_memory_demands():
    words = "model=mistral7b hardware=1x4090 data.max_length=8192 train.pack_tokens=8192"
    layers = plan(words).execution.recompute
    assert 0 < layers < 32
    fewer = plan(f"{words} train.recompute={layers - 1} strategy=single train.offload_activations=false")
    assert not (fewer.fits and fewer.execution.keep_attention)
    assert not plan(f"{words} train.recompute={layers - 3} strategy=single train.offload_activations=false").fits
    assert plan("model=mistral7b hardware=1xh100").execution.recompute == 0


@pytest.mark.parametrize(
    ("model", "card", "length"), [("mistral7b", "3080", 8192), ("nemo12b", "t4", 4096), ("llama31_8b", "4090", 80000)]
)
def test_long_contexts_fit_small_cards(model, card, length):
    found = plan(f"model={model} hardware=1x{card} data.max_length={length}")
    assert (found.fits, found.strategy) == (True, "single")


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("model=mistral7b hardware=1x4090 method=full", ("method=qlora", "strategy=zero3_offload", "hardware=4x4090")),
        ("model=llama31_8b hardware=1x3080 data.max_length=131072", ("data.max_length=", "hardware=1x")),
        ("model=mistral7b hardware=1x3080 train.recompute=none data.max_length=8192", ("train.recompute=auto",)),
    ],
)
@pytest.mark.slow
def test_each_alternative_really_fits(words, offered):
    found = plan(words)
    assert not found.fits and "does not fit" in str(found)
    assert all(any(change.startswith(start) for change in found.alternatives) for start in offered)
    assert all(plan(f"{words} {change.partition(' (')[0]}").fits for change in found.alternatives)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("method=lora8bit strategy=zero3 hardware=2xt4", "nothing would be sharded"),
        ("precision=bf16 hardware=1xt4", "has no bf16"),
        ("hardware=2xt4 launch.processes=3", "each rank needs its own"),
        ("hardware=4x3070", "Did you mean 30"),
        ("hardware=1xt4 strategy=zero3_offload train.optimizer=adamw_8bit", "updates on the CPU"),
        ("train.router_loss=0.1", "no experts"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(words, reason):
    with pytest.raises(finetune.ConfigError, match=reason):
        plan(f"model=opt125m {words}")


def test_an_adapter_that_mambas_scan_would_bypass_is_refused():
    with pytest.raises(finetune.ConfigError, match="out_proj in a Mamba layer"):
        finetune.plan(overrides=settings("mamba", lora__targets="in_proj,out_proj"))


def test_kernels_follow_the_card():
    assert [plan(f"model=mistral7b hardware={card}").execution.attention for card in ("1xt4", "1x3080", "cpu")] == [
        "sdpa",
        "varlen",
        "tiled",
    ]


def test_inexact_prefix_sharing_switches_itself_off():
    assert plan("model=mistral7b").execution.share_prefix
    assert "dropout" in plan("model=mistral7b lora.dropout=0.1").reasons["share_prefix"]


def test_experts_are_quantized_recomputed_and_not_adapted():
    assert plan("model=mixtral8x7b hardware=1xh100 train.recompute=none").execution.recompute == 0
    found = plan("model=mixtral8x7b hardware=1xh100 train.recompute=none train.kernels=plain")
    assert found.memory.weights_gib < 24 and found.execution.recompute == 32
    assert found.trainable_parameters == 32 * 16 * (2 * (4096 + 4096) + 2 * (4096 + 1024))


def test_measured_data_replaces_the_assumption():
    found = finetune.plan(overrides=settings(train__max_steps=None, train__epochs=2))
    assert (found.steps, found.workload.examples, found.notes) == (6, 11, ())


def test_unknown_mixed_and_busy_cards_are_taken_as_they_report():
    reports = [
        {"name": "NVIDIA Z9", "capability": 9.0, "total": 48 * GIB, "free": 9.4 * GIB},
        {"name": "Tesla T4", "capability": 7.5, "total": 14.74 * GIB, "free": 14.6 * GIB},
    ]
    mixed = from_reports(reports)
    assert (mixed.count, mixed.usable_gib, mixed.native_bf16, mixed.tflops) == (2, pytest.approx(10), False, None)
    assert len(mixed.notes) == 2
    of_this_machine = {"host_gib": None, "lacks_to_compile": "", "scan_kernels": ()}
    assert from_reports(reports[1:]).replace(name="T4", **of_this_machine) == described("1xt4")


def test_a_containers_memory_limit_counts():
    Path("cgroup/job/step").mkdir(parents=True)
    Path("cgroup/job/memory.max").write_text(f"{GIB}\n")
    Path("cgroup/job/step/memory.max").write_text("max\n")
    Path("membership").write_text("0::/job/step\n")
    assert host_memory_gib(Path("cgroup"), Path("membership")) == 1


@pytest.mark.slow
def test_speed_is_one_modelled_figure():
    speed = plan("model=qwen2_7b method=lora hardware=1xh100 data.max_length=4096").speed
    assert (speed.basis, speed.rates, speed.hours) == ("modelled", "assumed", None)
    assert "10,500 to 15,400 tokens/s" in str(speed)
    found = finetune.plan(overrides=settings(train__max_steps=None, train__epochs=3))
    tokens = 3 * found.workload.examples * found.workload.mean
    assert found.speed.hours * 3600 * found.speed.tokens_per_second == pytest.approx(tokens)
    assert found.speed.rates == "measured" and "modelled, from rates measured here" in str(found)
    assert found.estimated_seconds[0] < found.speed.hours * 3600 < found.estimated_seconds[1]


@pytest.mark.slow
def test_the_speed_model_is_near_every_published_measurement():
    errors = [fit_speed.error(row, fit_speed.speed_model(row)) for row in fit_speed.ROWS]
    assert max(map(abs, errors)) < SPEED_ERROR and 3 * sum(map(fit_speed.is_held_out, fit_speed.ROWS)) >= len(errors)
    assert all(fit_speed.error(row, fit_speed.speed_model(row)) < 0 for row in fit_speed.CEILINGS)


@pytest.mark.parametrize(
    ("words", "is_ours"),
    [
        ("1x4090", True),
        ("1x5090", True),
        ("1xh100", False),
        ("1xb200", False),
        ("1xh100 precision=fp16", True),
        ("1xt4", False),
    ],
)
def test_experts_get_one_grouped_kernel_and_the_plan_counts_the_loop_where_they_do_not(words, is_ours):
    job = f"model=qwen35_35b_a3b data.max_length=512 train.batch_size=1 hardware={words}"
    fused, plain = plan(job), plan(f"{job} train.kernels=plain")
    assert ("grouped_product" in fused.execution.kernels) == is_ours
    if is_ours:  # 61,440 launches from PyTorch's loop
        assert plain.speed.step_seconds > 61_440 * 7e-6


def test_attention_is_kept_through_recomputation_where_there_is_room():
    words = "model=llama31_8b hardware=1x4090 train.recompute=all train.batch_size=1"
    roomy, tight = plan(f"{words} data.max_length=16384"), plan(f"{words} data.max_length=80000")
    assert roomy.execution.keep_attention and "attention's output is kept" in roomy.reasons["recompute"]
    assert tight.fits and not tight.execution.keep_attention


def test_triton_scans_are_not_planned_without_a_compiler():
    found = plan("model=qwen35_9b hardware=1x4090")
    hardware = found.hardware.replace(scan_kernels=("causal_conv1d", "fla"))
    assert scan_kernels(found.facts, hardware, found.precision) == ["causal_conv1d", "fla"]
    bare = hardware.replace(lacks_to_compile="a compiler (gcc)")
    assert scan_kernels(found.facts, bare, found.precision) == ["causal_conv1d"]


def test_auto_compiles_only_where_the_run_repays_it():
    short, long = (finetune.plan(overrides=settings(train__max_steps=steps)) for steps in (4, 10**6))
    assert short.execution.kernels == PLAIN_KERNELS and short.reasons["kernels"].startswith("plain: fusing saves")
    assert "gated_mlp" in long.execution.kernels


def test_without_a_compiler_the_plan_says_so_and_is_plain(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    found = finetune.plan(overrides=settings(train__kernels="fused"))
    assert found.execution.kernels == PLAIN_KERNELS
    assert all("a compiler (no-such-compiler)" in text for text in (found.reasons["kernels"], found.notes[0]))


def test_pinned_host_memory_is_counted_in_powers_of_two():
    words = "model=llama31_8b hardware=1xh200 train.batch_size=1 train.recompute=all data.max_length=66000"
    on, off = (plan(f"{words} train.offload_activations={value}").memory.host_gib for value in ("true", "false"))
    assert on - off == pytest.approx(32 * 2)  # 0.504 GiB a layer takes a block of 1, and shorter passes add as much
    offloaded = plan("model=mistral7b hardware=1x4090 method=full strategy=zero3_offload")
    assert offloaded.memory.host_gib > 1.2 * 24 * offloaded.parameters / GIB


def test_a_tensor_too_large_for_bitsandbytes_is_refused():
    shape = compose(None, {"model": "mixtral8x7b"}).model.shape | {"num_local_experts": 32, "num_hidden_layers": 1}
    overrides = {"model.shape": shape, "hardware": "1xh200"}
    for change in ({"method": "qlora"}, {"method": "full", "train.optimizer": "adamw_8bit"}):
        with pytest.raises(finetune.ConfigError, match="tensor of 3,758,096,384 values"):
            finetune.plan(overrides=overrides | change)
