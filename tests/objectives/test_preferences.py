"""DPO, SimPO, ORPO and KTO: their data, their equalities, and a run from start to end."""

import math
from pathlib import Path

import pytest
import torch

import finetune
from finetune.bench.trl_objectives import preference_trainer
from finetune.data.examples import Order
from finetune.data.tokens.tokenizer import load_tokenizer
from finetune.guards.watchdog import Watchdog
from finetune.run.reference import read_reference
from finetune.train import rows as row_sources
from tests.reference import assert_same_gradients, gradients, own_loss, plain_twin
from tests.run.running import stop_after, train
from tests.support import (
    SYSTEM,
    assert_same_curve,
    context_for,
    curve,
    engine_for,
    job_for,
    judged_csv,
    settings,
    small_csv,
    steps_of,
    take_reference,
    write_jsonl,
)


def keys(objective, **more):
    return {
        "objective": objective,
        "data__path": judged_csv(objective),
        "data__system": SYSTEM,
        "train__lr": 1e-2,
    } | more


def moved(objective, **more):
    """An engine two steps away from its reference, a plain twin of the reference, and a step."""
    context, engine = engine_for(settings(**keys(objective, train__max_grad_norm=0, guards__skip="rehearsal", **more)))
    start = plain_twin(context, engine)[0]
    take_reference(context, engine)
    curve(context, engine, 2)
    return context, engine, start, Order(context.examples, 5, 0).step(1)


def by_trl(context, model, start, examples):
    options = {"output_dir": "trl", "per_device_train_batch_size": 5, "use_cpu": True, "bf16": False, "max_length": 512}
    options |= {"gradient_checkpointing": False, "report_to": "none"}
    start = start.unload() if hasattr(start, "peft_config") else start
    more = {"ref_model": start} if context.config.traits.reference_passes else {}
    tokenizer = load_tokenizer(context.job.vocabulary.folder)
    trainer = preference_trainer(context.config, model, tokenizer, examples, options, **more)
    return trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))


def by_formula(context, model, start, examples):
    """ORPO, whose likelihood term in trl is a mean over the micro-batch's tokens, the prompts' too."""
    means = -torch.stack([torch.stack([own_loss(model, each) for each in pair.sequences]) for pair in examples])
    odds = means.exp().logit()
    return (-1.5 * means[:, 0] - 0.1 * (odds[:, 0] - odds[:, 1]).sigmoid().log()).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "method", "oracle", "more"),
    [
        ("dpo", "lora", by_trl, {}),
        ("dpo", "full", by_trl, {"preference__beta": 0.02}),
        ("kto", "lora", by_trl, {"preference__undesirable_weight": 0.7}),
        ("simpo", "lora", by_trl, {"preference__margin": 1}),
        ("orpo", "full", by_formula, {"preference__sft_weight": 0.5}),
    ],
)
def test_loss_and_gradients_are_trls_or_the_formulas(objective, method, oracle, more, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    context, engine, start, examples = moved(objective, method=method, **more)
    model, parameters = plain_twin(context, engine)
    loss = oracle(context, model, start, examples)
    loss.backward()
    result, found = gradients(context, engine, examples)
    assert result.loss == pytest.approx(loss.item(), rel=1e-4) and result.metrics.get("kl", 1) > 0
    assert_same_gradients(found, {name: parameter.grad for name, parameter in parameters.items()}, rel=2e-4)


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_neither_sharing_the_prompt_nor_the_size_of_a_pack_changes_a_step(objective):
    context, engine, _, examples = moved(objective)
    execution, tokens = engine.network.execution, []
    expected, expected_gradients = gradients(context, engine, examples)
    for change in ({}, {"share_prefix": False}, {"pack_tokens": 1}, {"attention": "model"}):
        engine.network.configure(execution.replace(**change))
        tokens.append(sum(len(pack.ids) for pack in engine.local_packs(examples)))
        result, found = gradients(context, engine, examples)
        assert {"loss": result.loss, **result.metrics} == pytest.approx(
            {"loss": expected.loss, **expected.metrics}, 1e-4
        )
        assert_same_gradients(found, expected_gradients)
    assert tokens[0] < tokens[1] / 2


def test_a_run_goes_on_from_an_adapter_resumes_and_is_scored_against_its_start(inline):
    train(output="first", train__lr=1e-2)
    job = keys("dpo", model__name="first", data__eval_fraction=0.3, guards__skip="", train__max_steps=3)
    whole = train(output="whole", **job)
    first = next(line for line in whole.metrics if "loss" in line)
    assert (first["loss"], first["margin"], first["accuracy"]) == pytest.approx((math.log(2), 0, 0.5), abs=1e-5)
    assert not whole.summary["findings"] and "Log-probability" in (whole.path / "report.html").read_text()
    stop_after(2, **job | {"guards__skip": "rehearsal"})
    stored = Path("run/reference.npz").stat().st_mtime_ns
    assert_same_curve(steps_of(train(**job | {"guards__skip": "rehearsal"}).metrics), steps_of(whole.metrics))
    assert Path("run/reference.npz").stat().st_mtime_ns == stored

    scores, last = finetune.eval(whole), whole.metrics[-1]
    assert (scores.loss, scores.accuracy) == pytest.approx((last["eval_loss"], last["eval_accuracy"]), rel=1e-3)
    assert scores.base_loss == pytest.approx(math.log(2)) != scores.loss and "accuracy" in str(scores)
    assert finetune.eval(whole, data=job["data__path"]).examples == 11
    named = finetune.eval(whole, overrides={"eval.metrics": "exact_match"}, max_new_tokens=2)
    plain = finetune.eval(whole, data=small_csv(), max_new_tokens=2)
    assert (scores.exact_match, named.exact_match, plain.exact_match) == (None, 0, 0) and plain.perplexity > 1


def test_the_samples_from_before_a_run_are_those_of_the_adapter_that_it_goes_on_from(inline):
    (first,) = train(output="first", train__lr=1e-2, eval__samples=1).summary["samples"]
    (second,) = train(output="second", model__name="first", eval__samples=1).summary["samples"]
    assert second["prompt"] == first["prompt"] and second["before"] == first["after"] != first["before"]


@pytest.mark.fires("reference")
def test_a_reference_that_is_not_the_models_stops_the_run_and_a_damaged_one_is_made_again(inline):
    run = train(**keys("kto", data__eval_fraction=0.3, train__max_steps=2))
    job, sound = run._folder.record().job, Path("run/reference.npz").read_bytes()
    assert finetune.eval(run).loss == pytest.approx(run.summary["eval_loss"], rel=1e-3)
    values = read_reference(run.path, job)
    Path("run/reference.npz").write_bytes(sound.replace(b"log_probs", b"log_probz", 1))
    assert values and not read_reference(run.path, job) and not read_reference(run.path, "another job")

    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(finetune.GuardError, match="does not match its reference"),
    ):
        patch.setattr(row_sources, "read_reference", lambda *_: {key: value + key % 7 for key, value in values.items()})
        train(output="again", **keys("kto", data__eval_fraction=0.3, train__max_steps=2))


@pytest.mark.fires("collapse")
def test_a_collapse_of_both_answers_is_known_from_the_chosen_one_falling_too():
    def warnings(chosen_falls):
        watchdog = Watchdog()
        return [
            found for step in range(20) for found in watchdog.observe_pair(step, -1 - chosen_falls * step, -1 - step)
        ]

    found = warnings(0.2)[0]
    assert "preference.sft_weight" in found.fix and found.fatal and not warnings(0)


def test_the_plan_counts_both_answers_and_the_reference_pass():
    def plan(objective, **more):
        return finetune.plan("llama31_8b_dpo_24gb", overrides={"objective": objective, "train.pack_tokens": 512} | more)

    sft, dpo, simpo = (plan(name, **{"train.recompute": "all"}) for name in ("sft", "dpo", "simpo"))
    assert dpo.fits and dpo.memory.activations_gib > 1.5 * sft.memory.activations_gib
    assert 0.7 < dpo.speed.tokens_per_second / simpo.speed.tokens_per_second < 0.9
    assert (sft.learning_rate, dpo.learning_rate) == (2e-4, 1e-5)
    for key in ("preference.margin", "data.label", "train.router_loss"):
        with pytest.raises(finetune.ConfigError, match=f"{key} does not go with objective=dpo"):
            plan("dpo", **{key: 1 if key != "data.label" else "x"})


@pytest.mark.parametrize("good", [96, 55, 50, 4])
def test_kto_balances_its_two_sides_as_its_paper_advises(good):
    rows = [{"prompt": f"Q{n}", "completion": "A", "label": n < good} for n in range(100)]
    path = write_jsonl("rows.jsonl", rows)
    context = context_for(job_for(settings(objective="kto", data__path=path, data__eval_fraction=0)))
    weight = context.objective.undesirable_weight
    assert 1 - 1e-9 <= good / (weight * (100 - good)) <= 4 / 3 + 1e-9 and (weight == 1) == (good in (50, 55))
