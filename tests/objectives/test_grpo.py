"""GRPO: its equalities, its rewards, its guards, and a run from start to end."""

import json
import re
from pathlib import Path

import pytest
import torch

import finetune
from finetune.bench.trl_objectives import grpo_trainer
from finetune.data.examples import Order
from finetune.data.tokens.tokenizer import load_tokenizer
from finetune.guards.rewards import repetition
from finetune.run import sample_log as stored
from finetune.train.stages import get_ready
from tests.reference import assert_same_gradients, plain_twin
from tests.run.running import stop_after, train
from tests.support import (
    SYSTEM,
    assert_same_curve,
    context_for,
    grpo,
    job_for,
    pairs,
    settings,
    steps_of,
    tiny,
    write_csv,
    write_jsonl,
)


def moved(**more):
    """Two steps away from the start: the rank's parts, a plain twin of the start, and a step's prompts and samples."""
    keys = grpo(train__max_grad_norm=0, train__lr=5e-3, guards__skip="rehearsal", data__system=SYSTEM, **more)
    context = context_for(job_for(settings(**keys)).replace(mode="check"))
    rollouts = get_ready(context)
    engine = rollouts.engine
    start, prompts = plain_twin(context, engine)[0], Order(context.examples, 5, 0).step(1)
    for step in (1, 2):
        rollouts.train(step, prompts, 5e-3)
    samples = rollouts.sample(prompts, 3, 3)
    samples = [[each._replace(ids=each.ids[: 2 + 2 * place]) for place, each in enumerate(group)] for group in samples]
    return context, rollouts, start, prompts, samples


def gradients(rollouts, prompts, samples):
    seen, engine = {}, rollouts.engine
    with engine.optimizer.register_step_pre_hook(
        lambda *_: seen.update({name: master.grad.clone() for name, master in engine.masters()})
    ):
        return rollouts.update(prompts, samples, 0.0), seen


@pytest.mark.slow
@pytest.mark.parametrize(("method", "kl", "temperature"), [("lora", 0, 1), ("full", 0.3, 0.7), ("lora", 0.3, 1)])
def test_given_the_same_samples_the_gradient_is_trls(method, kl, temperature):
    context, rollouts, start, prompts, samples = moved(method=method, rollout__kl=kl, rollout__temperature=temperature)
    model, parameters = plain_twin(context, rollouts.engine)
    options = {
        "output_dir": "trl",
        "per_device_train_batch_size": 15,
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
    }
    flat = [sample for group in samples for sample in group]
    tokenizer = load_tokenizer(context.job.vocabulary.folder)
    trainer = grpo_trainer(
        context.config.updated({"rollout.kl": 0}),
        model,
        tokenizer,
        prompts,
        options | {"gradient_checkpointing": False},
        lambda _: [each.reward for each in flat],
    )
    # trl would take a model without its adapter for the reference. A trainer of its own prepares ours for that part.
    reference = grpo_trainer(context.config.updated({"rollout.kl": 0}), start, tokenizer, prompts, options, list).model
    trainer.beta, trainer.ref_model, trainer.current_gradient_accumulation_steps = kl, reference, 1
    trainer._generate_single_turn = lambda *_, **__: ([each.ids for each in flat], None, None)
    model.train()
    inputs = trainer._generate_and_score_completions([row for row in trainer.train_dataset for _ in range(3)])
    trainer.compute_loss(model, inputs).backward()
    result, found = gradients(rollouts, prompts, samples)
    assert result.metrics.get("kl", 1) > 1e-3
    assert_same_gradients(found, {name: parameter.grad for name, parameter in parameters.items()}, rel=2e-4)


def test_a_prompt_runs_once_an_equal_group_not_at_all_and_packing_changes_nothing():
    _, rollouts, _, prompts, samples = moved()
    network, tokens = rollouts.engine.network, []
    execution, passed = network.execution, []
    network.register_forward_pre_hook(lambda _, args: passed.append(args[0]))
    expected, expected_gradients = gradients(rollouts, prompts, samples)
    varied = sum(len({each.reward for each in group}) > 1 for group in samples)
    assert 0 < sum(len(pack.rows) for pack in passed) == varied < len(prompts)
    for change in ({}, {"share_prefix": False}, {"pack_tokens": 1}, {"attention": "model"}):
        network.configure(execution.replace(**change))
        passed.clear()
        result, found = gradients(rollouts, prompts, samples)
        tokens.append(sum(len(pack.ids) for pack in passed))
        assert result.loss == pytest.approx(expected.loss, rel=1e-4)
        assert_same_gradients(found, expected_gradients)
    assert tokens[0] < tokens[1] / 2.5


def test_a_run_learns_resumes_with_the_same_samples_and_is_scored(inline):
    def low_ids(completion_ids, **_):
        return [sum(token < 150 for token in ids) / len(ids) for ids in completion_ids]

    job = grpo(reward__functions=[low_ids], rollout__kl=0.01, rollout__samples=8, train__max_steps=20, train__lr=1e-2)
    job |= {"data.eval_fraction": 0.3, "eval.samples": 1}
    whole = train(output="whole", guards__skip="", **job)
    first, *steps, last = whole.metrics
    assert last["eval_reward"] > first["eval_reward"] + 0.1 and steps[0]["kl"] < 1e-6 < steps[-1]["kl"]
    assert "The best sample has a reward of" in whole.summary["notes"][0] and "Reward" in str(whole)
    assert "Samples over time" in (whole.path / "report.html").read_text()
    stop_after(3, **job)
    stored.append(Path("run"), [{"step": 4, "prompt": "", "completion": "never checkpointed", "reward": 0}])
    assert_same_curve(steps_of(train(**job).metrics), steps_of(whole.metrics))
    lines = list(stored.read(whole.path))
    assert lines == list(stored.read(Path("run"))) and len(lines) == sum(line["samples"] for line in steps)
    assert all(line["prompt"] == pairs()[line["row"]]["prompt"] for line in lines)
    scores = finetune.eval("run")
    assert (scores.base_reward, scores.reward) == pytest.approx((first["eval_reward"], last["eval_reward"]))


@pytest.mark.parametrize("layout", ["column", "messages", "text"])
def test_a_function_gets_what_trl_would_give_it(layout, inline):
    question = {"column": "Why?", "messages": [{"role": "user", "content": "Why?"}], "text": "Why? And then"}[layout]
    path = write_jsonl("rows.jsonl", [{"text" if layout == "text" else "prompt": question, "level": 1.5, "tests": [1]}])
    Path("own.py").write_text(
        "import json\n"
        "async def spy(prompts, completions, level, tests, trainer_state):\n"
        "    json.dump([prompts[0], completions[0], level, tests[0], trainer_state.max_steps], open('seen', 'w'))\n"
        "    return [None, 1, True]\n"
        "def other(completion_ids, **kwargs):\n"
        "    return [None, 0.0, 2]\n"
    )
    run = train(
        **grpo(data__path=path, reward__functions="own.py:spy,own.py:other", reward__weights="1,-3", train__max_steps=1)
    )
    lines = list(stored.read(run.path))
    content = lines[0]["completion"] if layout == "text" else lines[0]["completion"].strip()
    answer = [{"role": "assistant", "content": content}] if layout == "messages" else content
    assert json.loads(Path("seen").read_text()) == [question, answer, [1.5] * 3, [1], 1]
    assert [line["reward"] for line in lines] == [None, 1, -5] and run.metrics[0]["reward/other"] == 1
    assert (load_tokenizer(run.model_path).decode(lines[0]["prompt_ids"], skip_special_tokens=True) == question) == (
        layout == "text"
    )


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        (
            "[1 / (place != 4) for place in range(n)] if n > 1 else 1 / 0",
            "(?s)raised an exception.*own.py.*ZeroDivision",
        ),
        ("[0, 1, 2, 3, float('nan')] + [0] * (n - 5)", "returned nan"),
        ("[1.0]", "returned 1 values for 15 samples"),
    ],
)
def test_a_failing_function_stops_the_run_after_a_checkpoint(wrong, said, inline):
    Path("own.py").write_text(
        "def f(completions, trainer_state, **_):\n    n = len(completions)\n"
        f"    return list(range(n)) if trainer_state.global_step < 1 else {wrong}\n"
    )
    with pytest.raises(finetune.GuardError, match=said) as stopped:
        train(**grpo(reward__functions="own.py:f"))
    assert re.match(r"row \d+ \(.*pairs.csv:\d+\), sample ", stopped.value.evidence)
    Path("own.py").write_text("def f(completions, **_):\n    return list(range(len(completions)))\n")
    with pytest.raises(finetune.UsageError, match="another job"):
        train(**grpo(reward__functions="own.py:f"))
    checkpoint = re.search(r"model.name=(\S+step-1)", stopped.value.fix)[1]
    assert train(**grpo(reward__functions="own.py:f", output="more"), model__name=checkpoint).status == "finished"


def test_a_file_is_not_run_by_the_verbs_that_only_look():
    Path("own.py").write_text("open('ran', 'w')\nf = 3\n")
    job = settings(**grpo(reward__functions="own.py:f"))
    assert finetune.plan(overrides=job).fits and "prompts" in str(finetune.data(overrides=job, dump="dump.jsonl"))
    finetune.fetch(overrides=job)
    assert not Path("ran").exists()


@pytest.mark.fires("rewards")
def test_a_run_that_could_learn_nothing_is_stopped(inline):
    with pytest.raises(finetune.GuardError, match="No group has differing rewards"):
        train(**grpo(reward__functions=[lambda prompts, **_: [len(each) for each in prompts]], guards__skip=""))
    with pytest.raises(finetune.GuardError, match="(?s)cut off.*rollout.max_tokens"):
        train(**grpo(reward__functions="exact_match", guards__skip=""))
    with pytest.raises(finetune.DataError, match="no number to compare with"):
        train(**grpo(reward__functions="number"))


def test_repetition_is_low_in_prose():
    assert repetition([[*range(30), 3, 25]]) < 0.1 < 0.8 < repetition([[1, 2, 3] * 10])


def test_a_classifier_gives_its_labels_probability_and_the_plan_counts_it(inline):
    from transformers import AutoModelForSequenceClassification

    tokenizer = load_tokenizer(tiny())
    judge = AutoModelForSequenceClassification.from_pretrained(tiny(), id2label={0: "bad", 1: "Good"})
    judge.save_pretrained("judge")
    tokenizer.save_pretrained("judge")
    path = write_csv("rows.csv", [{"Sentiment": "x", "Text": row["prompt"] * 3} for row in pairs()])
    job = grpo(data__path=path, data__max_length=4, train__max_steps=1)
    run = train(**job | {"reward.functions": "model:judge:good"})
    for line in stored.read(run.path):
        logits = judge(**tokenizer(line["prompt"] + line["completion"], return_tensors="pt")).logits
        assert line["reward"] == pytest.approx(torch.softmax(logits, -1)[0, 1].item(), abs=1e-4)
        assert len(line["prompt_ids"]) <= 4
    assert run.plan.memory.reward_gib * 2**30 == pytest.approx(4 * judge.num_parameters())
    for name, said in {
        "model:judge": "several labels",
        "model:judge:fine": "no label",
        f"model:{tiny()}": "neither",
    }.items():
        with pytest.raises(finetune.ConfigError, match=said):
            finetune.plan(overrides=settings(**job | {"reward.functions": name}))


def test_the_plan_gives_the_cache_what_is_spare_and_refuses_what_cannot_work():
    def plan(**keys):
        return finetune.plan(
            "qwen3_8b_gsm8k_grpo", overrides={key.replace("__", "."): value for key, value in keys.items()}
        )

    small, large = plan(), plan(hardware="1xh100")
    assert small.fits and all(each.reasons["sampling"].startswith("128 samples") for each in (small, large))
    assert 0 < plan(rollout__max_tokens=768).execution.cache_bytes < 128 * 768 * 36 * 2 * 1024 * 2
    assert small.execution.dense_bytes < 2**32 < large.execution.dense_bytes
    cache = 16 * (384 + 8 * 512) * 36 * 2 * 1024 * 2
    assert large.memory.sampling_gib * 2**30 > cache + large.execution.dense_bytes
    assert any("rollout.max_tokens" in each for each in plan(rollout__max_tokens=30000).alternatives)
    refusals = [
        ({"strategy": "zero3"}, "ZeRO-3"),
        ({"reward__functions": None}, "needs a reward"),
        ({"objective": "sft"}, "does not go"),
        ({"reward__functions": "numbr"}, "Did you mean number"),
        ({"reward__weights": "1,2"}, "2 values"),
    ]
    for keys, said in refusals:
        with pytest.raises(finetune.ConfigError, match=said):
            plan(**keys)
