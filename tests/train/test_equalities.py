"""How a step is carried out never changes its loss or its gradients."""

from functools import cache

import pytest
import torch

import finetune
from finetune.data.examples import Order
from finetune.model.weights.load import load_base
from tests.reference import assert_same_gradients, gradients, plain_sft, plain_twin
from tests.support import SHAPES, SYSTEM, assert_same_curve, curve, engine_for, settings, steps_of, tiny

UNPACKABLE = {"bloom": "ALiBi", "mamba": "recurrent"}
# Gemma's norms add 1 to their weight, and Granite scales what it adds to the residual stream.
FUSABLE = {
    **{kind: {"gated_mlp", "residual_norm", "rotary"} for kind in ("llama", "mistral", "qwen2", "qwen3")},
    **{kind: {"gated_mlp", "fused_norm", "rotary"} for kind in ("gemma", "gemma2")},
    "granite": {"gated_mlp", "rotary"},
    **{kind: {"rotary"} for kind in ("gpt_neox", "phi")},
    "mixtral": {"residual_norm", "rotary", "fused_experts", "grouped_product"},
}


def warmed(overrides):
    """After two steps, so that LoRA's B is no longer zero and A has a gradient."""
    context, engine = engine_for(overrides | {"train.max_grad_norm": 0, "train.lr": 1e-2, "train.kernels": "fused"})
    curve(context, engine, 2)
    return context, engine, [context.examples[index] for index in range(6)]


def assert_both_kernels_equal_plain_transformers(context, engine, examples):
    model, parameters = plain_twin(context, engine)
    loss, fused = plain_sft(model, examples), engine.network.execution
    for execution in (fused, fused.uncompiled()):
        engine.network.configure(execution)
        result, found = gradients(context, engine, examples)
        assert result.loss == pytest.approx(loss, rel=1e-4)
        assert_same_gradients(found, {name: parameter.grad for name, parameter in parameters.items()})


@pytest.mark.parametrize("kind", SHAPES)
def test_every_architecture_equals_plain_transformers(kind):
    context, engine, examples = warmed(settings(kind, method="full", data__system=SYSTEM))
    assert engine.network.execution == context.plan.execution, "a fast path fell back"
    assert (context.plan.execution.attention == "model") == (kind in UNPACKABLE)
    assert set(context.plan.facts.fusable) == FUSABLE.get(kind, set())
    assert UNPACKABLE.get(kind, "") in context.plan.reasons["attention"]
    assert kind in UNPACKABLE or engine.local_packs(examples)[0].segments[-1].context > 20
    assert_both_kernels_equal_plain_transformers(context, engine, examples)


@pytest.mark.parametrize(
    ("kind", "method", "lora"),
    [
        *((kind, "qlora", {}) for kind in ("llama", "mistral", "qwen2", "gemma", "gpt2", "opt", "gpt_neox", "mixtral")),
        *((kind, method, {}) for kind in ("llama", "gpt2", "opt") for method in ("lora", "lora8bit")),
        ("mixtral", "lora8bit", {}),
        *(("mamba", method, {}) for method in ("lora", "qlora")),
        ("qwen2", "qlora", {"lora.targets": "q_proj,v_proj,up_proj"}),
        ("llama", "lora", {"lora.rslora": True, "lora.targets": "q_proj,down_proj"}),
        *(("llama", method, {"lora.dora": True}) for method in ("lora", "qlora", "lora8bit")),
    ],
)
@pytest.mark.slow
def test_every_method_equals_plain_peft(kind, method, lora):
    context, engine, examples = warmed(settings(kind, method=method) | lora)
    assert engine.network.execution == context.plan.execution
    assert_both_kernels_equal_plain_transformers(context, engine, examples)


@cache
def usual_curve(method):
    return curve(*engine_for(settings(method=method, data__system=SYSTEM)))


@pytest.mark.parametrize("method", ["qlora", "full"])
@pytest.mark.parametrize(
    "change",
    [
        {"train.pack_tokens": 8},
        {"train.pack_tokens": 90},
        {"train.share_prefix": False},
        {"train.recompute": "all"},
        {"train.recompute": 1, "train.offload_activations": True},
        {"train.kernels": "fused", "train.recompute": "all", "train.offload_activations": True},
        {"guards.skip": "rehearsal"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_execution_settings_do_not_change_the_curve(method, change):
    overrides = settings(method=method, data__system=SYSTEM)
    assert_same_curve(curve(*engine_for(overrides | change)), usual_curve(method))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_sliced_mlps_equal_whole_ones(kind):
    context, engine, examples = warmed(settings(kind, method="full"))
    engine.network.configure(engine.network.execution.replace(recompute=2, mlp_slice=7, offload_activations=True))
    assert_both_kernels_equal_plain_transformers(context, engine, examples)


@pytest.mark.parametrize(("precision", "noise"), [("bf16", 0.03), ("fp16", 0.004)])
@pytest.mark.parametrize("kernels", ["plain", "fused"])
@pytest.mark.slow
def test_16_bit_runs_follow_fp32(kernels, precision, noise):
    context, engine = engine_for(settings(precision=precision, train__kernels=kernels))
    assert engine.network.execution == context.plan.execution
    assert_same_curve(curve(context, engine), curve(*engine_for(settings())), rel=noise)


@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit"])
@pytest.mark.slow
def test_the_rehearsal_leaves_no_trace(optimizer):
    overrides = settings(precision="fp16", lora__r=64, train__optimizer=optimizer, train__weight_decay=0.1)
    assert curve(*engine_for(overrides)) == curve(*engine_for(overrides | {"guards.skip": "rehearsal"}))


@pytest.mark.parametrize("optimizer", ["adamw_8bit", "paged_adamw", "paged_adamw_8bit"])
@pytest.mark.slow
def test_bitsandbytes_optimizers_follow_adamw(optimizer):
    found = curve(*engine_for(settings(method="full", train__optimizer=optimizer)))
    assert_same_curve(found, curve(*engine_for(settings(method="full"))), rel=0.02)


@pytest.mark.parametrize(("method", "schedule"), [("lora", "cosine"), ("full", "linear")])
@pytest.mark.slow
def test_ours_equals_sft_trainer(method, schedule, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    from finetune.model.build import make_trainable

    overrides = settings(
        method=method, train__schedule=schedule, train__warmup=1, train__batch_size=4, train__max_steps=3
    )
    context, engine = engine_for(overrides)
    job, plan = context.job, context.plan
    order = Order(context.examples, 4, 0)
    rows = [{"input_ids": e.ids.tolist(), "labels": e.labels.tolist()} for step in (1, 2, 3) for e in order.step(step)]
    model, _ = load_base(job.files.folder, plan.facts, plan.precision, torch.device("cpu"))
    arguments = SFTConfig(
        tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=3, learning_rate=1e-3,
        lr_scheduler_type=schedule, warmup_steps=1, logging_steps=1, use_cpu=True, bf16=False, report_to="none",
        train_sampling_strategy="sequential", save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    trainer = SFTTrainer(
        make_trainable(model, job.config, plan.facts, plan.precision, []),
        arguments,
        train_dataset=Dataset.from_list(rows),
    )
    trainer.train()
    assert_same_curve(curve(context, engine), steps_of(trainer.state.log_history))
    theirs = dict(trainer.model.named_parameters())
    assert all(torch.allclose(master, theirs[name], atol=1e-4) for name, master in engine.masters())


@pytest.mark.parametrize("storage", ["uint8", "bfloat16"])
@pytest.mark.slow
def test_a_prequantized_checkpoint_trains_like_its_source(storage):
    packed = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    folder = tiny(quantization=packed | {"bnb_4bit_quant_storage": storage, "bnb_4bit_compute_dtype": "float16"})
    found = curve(*engine_for(settings(model__name=folder, method="qlora")))
    assert_same_curve(found, curve(*engine_for(settings(method="qlora"))))
    with pytest.raises(finetune.ConfigError, match="method=qlora"):
        engine_for(settings(model__name=folder, method="full"))


@pytest.mark.parametrize(
    "change",
    [
        {"method": "qlora"},
        {"method": "lora8bit"},
        {"method": "full", "train.optimizer": "adamw_8bit"},
        {"precision": "fp16", "lora.dropout": 0.1},
        {"precision": "bf16", "lora.dora": True},
    ],
    ids=str,
)
def test_resumed_equals_uninterrupted(change, inline, monkeypatch):
    from finetune.messages.events import Mailbox

    overrides = settings(train__max_steps=5, data__eval_fraction=0.2, eval__every=2) | change
    whole = finetune.train(overrides=overrides | {"output": "whole"}, quiet=True)
    seen = []
    with monkeypatch.context() as patch, pytest.raises(finetune.Stopped):
        patch.setattr(Mailbox, "stop_requested", lambda _: 15 * (seen[-1]["step"] == 3))
        finetune.train(overrides=overrides, callback=seen.append, quiet=True)
    resumed = finetune.train(overrides=overrides, callback=seen.append, quiet=True)
    assert [line["step"] for line in seen if "loss" in line] == [1, 2, 3, 4, 5]

    def timeless(run):
        return [{key: value for key, value in line.items() if key != "seconds"} for line in run.metrics]

    assert timeless(resumed) == timeless(whole)


@pytest.mark.parametrize(
    ("kind", "method"), [("llama", "lora"), ("qwen2", "full"), ("mixtral", "full"), ("gpt2", "lora")]
)
def test_stock_libraries_load_what_was_trained(kind, method, inline):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    overrides = settings(kind, method=method, data__eval_fraction=0.1, model__chat_template="chatml")
    run = finetune.train(overrides=overrides, quiet=True)
    model = (AutoModelForCausalLM if method == "full" else AutoPeftModelForCausalLM).from_pretrained(run.model_path)
    from finetune.run.folder import RunFolder

    (example,) = RunFolder(run.path).held_out()
    ids, labels = torch.tensor(example.ids)[None].long(), torch.tensor(example.labels)[None].long()
    assert model(input_ids=ids, labels=labels).loss.item() == pytest.approx(run.summary["eval_loss"], rel=1e-4)
