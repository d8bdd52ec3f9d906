"""Every combination yields a plan that keeps the rules, or a refusal; and the naive set-ups really go wrong."""

import itertools

import pydantic
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import finetune
from finetune.config.compose import compose
from finetune.plan.hardware import cards, described, this_cpu
from finetune.plan.precision import Precision, plan_precision
from finetune.prepare.model_source import facts_of
from tests.support import curve, engine_for, settings, tiny

DEVICES = [*map(described, cards()), this_cpu().replace(native_bf16=True), this_cpu().replace(native_bf16=False)]
METHODS, STRATEGIES = ("qlora", "lora", "lora8bit", "full"), ("single", "ddp", "zero2", "zero3", "zero3_offload")


@pytest.fixture(scope="module")
def facts():
    return facts_of(tiny(), compose().model)


@given(st.sampled_from(DEVICES), st.sampled_from([(), ("gate",)]), st.sampled_from([(), ("bias",)]), st.booleans())
def test_every_combination_keeps_the_rules(facts, device, under_fp16, always, lean):
    facts = facts.replace(fp32_under_fp16=under_fp16, fp32_always=always)
    for method, strategy, asked in itertools.product(METHODS, STRATEGIES, ("auto", "bf16", "fp16", "fp32")):
        gpu, zero = device.kind == "cuda", "zero" in strategy
        if (
            (method == "lora8bit" and "zero3" in strategy)
            or (asked == "bf16" and gpu and device.capability < 8)
            or (asked == "fp16" and zero and not gpu)
        ):
            with pytest.raises(finetune.ConfigError, match="fix:"):
                plan_precision(method, strategy, device, facts, asked, lean)
            continue
        plan = plan_precision(method, strategy, device, facts, asked, lean)
        automatic = ("bf16" if device.capability >= 8 else "fp16") if gpu else "bf16" if device.native_bf16 else "fp32"
        assert plan.compute == (automatic if asked == "auto" else asked)
        assert plan.masters == "fp32" and plan.loss_scaling == (plan.compute == "fp16")
        assert plan.storage in (("uint8", plan.compute) if method == "qlora" else (None,))
        assert plan.gradients == (plan.compute if lean and zero else "fp32")
        assert not (zero and plan.fp32_modules)


@pytest.mark.parametrize(
    "change",
    [
        {"storage": "fp16"},
        {"storage": "fp32"},
        {"masters": "bf16"},
        {"loss_scaling": True},
        {"fp32_modules": ["norm"]},
        {"gradients": "fp16"},
    ],
)
def test_a_combination_that_cannot_work_cannot_be_represented(facts, change):
    sound = plan_precision("qlora", "zero3", described("4x3080"), facts).model_dump()
    with pytest.raises(pydantic.ValidationError):
        Precision(**sound | change)


def naive(kind="llama", **options):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(tiny(kind), **options)


IDS = torch.arange(5, 45)[None]


def test_bf16_weights_swallow_small_updates_and_ours_do_not():
    model = naive(dtype=torch.bfloat16)
    weight, optimizer = (
        model.model.layers[0].mlp.up_proj.weight,
        torch.optim.AdamW(model.parameters(), 2e-5, weight_decay=0),
    )
    start = weight.detach().clone()
    for _ in range(20):
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (weight == start).float().mean() > 0.85
    context, engine = engine_for(settings(method="full", precision="bf16", train__lr=2e-5, train__max_steps=20))
    curve(context, engine)
    assert (dict(engine.masters())["model.layers.0.mlp.up_proj.weight"] == start).float().mean() < 0.01


@pytest.mark.parametrize(
    ("kind", "dtype", "precision"), [("qwen2", torch.bfloat16, "bf16"), ("opt", torch.float16, "fp16")]
)
def test_fp32_norms_crash_a_16_bit_model_and_ours_trains(kind, dtype, precision):
    model = naive(kind, dtype=dtype)
    for module in (module for module in model.modules() if "Norm" in type(module).__name__):
        module.float()
    model.get_input_embeddings().register_forward_hook(lambda *seen: seen[2].float())
    with pytest.raises(RuntimeError, match="dtype"):
        model(IDS)
    losses = curve(*engine_for(settings(kind, precision=precision, train__batch_size=11, train__lr=5e-3)))
    assert losses[-1][0] < losses[0][0]


def test_a_loss_scaler_refuses_fp16_weights_and_ours_repeats_an_overflowing_step():
    model, scaler = naive(dtype=torch.float16), torch.amp.GradScaler("cpu")
    scaler.scale(model(IDS, labels=IDS).loss).backward()
    with pytest.raises(ValueError, match="FP16 gradients"):
        scaler.step(torch.optim.AdamW(model.parameters()))
    context, engine = engine_for(settings(method="full", precision="fp16"))
    engine.progress.loss_scale = 2.0**30
    assert curve(context, engine)[-1] == pytest.approx(curve(*engine_for(settings(method="full")))[-1], rel=0.01)
    assert engine.progress.updates == 4 and engine.progress.loss_scale < 2**22


def test_casting_a_model_rounds_its_rotary_buffer_and_ours_keeps_it():
    assert naive().to(torch.bfloat16).model.rotary_emb.inv_freq.dtype == torch.bfloat16
    assert engine_for(settings(precision="bf16"))[1].network.base.model.rotary_emb.inv_freq.dtype == torch.float32


def test_library_defaults_are_fp32_and_ours_follow_the_plan():
    from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
    from transformers import BitsAndBytesConfig

    model = naive(dtype=torch.bfloat16, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    model = get_peft_model(prepare_model_for_kbit_training(model), LoraConfig(target_modules=["q_proj", "v_prj"]))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32, torch.uint8}
    _, engine = engine_for(settings(method="qlora", precision="bf16"))
    assert {parameter.dtype for parameter in engine.network.parameters()} == {torch.bfloat16, torch.uint8}
    with pytest.raises(finetune.ConfigError, match="Did you mean v_proj"):  # which peft accepted above
        engine_for(settings(lora__targets="q_proj,v_prj"))


def test_casting_packed_bytes_corrupts_them_and_viewing_them_does_not():
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weight = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    packed, state = quantize_4bit(weight, quant_type="nf4", quant_storage=torch.float16)
    errors = [
        (dequantize_4bit(each, state) - weight).norm() / weight.norm()
        for each in (packed.bfloat16(), packed.view(torch.bfloat16))
    ]
    assert errors[0] > 0.5 and errors[1] < 0.15


def test_packing_under_an_attention_mask_leaks_and_ours_does_not():
    model, positions = naive(), torch.arange(20).repeat(2)[None]
    leaked = model(IDS, position_ids=positions, attention_mask=torch.ones_like(IDS)).logits[0, 20:]
    assert not torch.allclose(leaked, model(IDS[:, 20:]).logits[0], atol=0.01)
    alone, packed = (curve(*engine_for(settings(train__pack_tokens=size)), 1)[0] for size in (1, 2048))
    assert packed == pytest.approx(alone, rel=1e-4)
