"""Whole runs that end in each verdict, a classifier through every verb, and the search for a rate."""

import csv
import json
import random
import shlex
from pathlib import Path

import pytest
import torch

import finetune
from finetune.cli.main import main
from tests.support import INTENTS, job_for, settings, steps_of, tickets, tickets_csv, tiny, write_csv
from tests.trained import train

pytestmark = pytest.mark.usefixtures("inline")

ENOUGH = {"method": "full", "train__max_steps": 60, "train__batch_size": 8, "train__lr": 3e-3}
PLAIN = {"model__chat_template": "chatml", "data__eval_fraction": 0.25}


def classifier(rows=None, **keys):
    return train(data__path=write_csv("rows.csv", rows or tickets()), **ENOUGH | PLAIN | keys)


def predicted(run, rows, **options):
    finetune.predict(run, data=write_csv("new.csv", rows), to="out.csv", quiet=True, **options)
    with Path("out.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_classifier_from_its_verdict_to_its_server():
    from openai import OpenAI

    rows = tickets()
    wrong = rows[:3]
    for row in wrong:
        row["category"] = next(label for label in INTENTS if label != row["category"])
    run = classifier(rows)
    verdict = run.summary["verdict"]
    assert (verdict["status"], verdict["metric"], verdict["rows"]) == ("learned", "accuracy", 30)
    assert verdict["base_score"] < verdict["interval"][0] < verdict["score"] <= verdict["interval"][1]
    assert verdict["advice"].startswith("finetune predict run ") and verdict["forgetting"] > 0
    for page in ("run/report.html", "run/model/README.md"):
        assert verdict["sentence"] in Path(page).read_text()
    trained_wrong = {row["text"] for row in wrong} - {each.reference.text for each in run._folder.held_out()}
    assert {row["prompt"] for row in run.summary["doubted"][: len(trained_wrong)]} == trained_wrong != set()
    assert all(row["probability"] < 0.5 for row in run.summary["doubted"])

    new = tickets(20, seed=1)
    answers = predicted(run, [{"user": "Ann", "Text": row["text"]} for row in new])
    assert [row["prediction"] for row in answers] == [row["category"] for row in new]
    assert all(0.5 < float(row["confidence"]) <= 1 for row in answers)

    scores = finetune.eval(run)
    assert (scores.label_accuracy, scores.base_label_accuracy) == (verdict["score"], verdict["base_score"])
    assert scores.exact_match == finetune.eval(run, free=True).exact_match > scores.base_exact_match == 0

    with finetune.serve(run, port=0, background=True) as server:
        create = OpenAI(base_url=server.url, api_key="none").chat.completions.create
        ask = {"model": "run", "messages": [{"role": "user", "content": new[0]["text"]}]}
        message = create(**ask, temperature=2).choices[0].message
        assert message.content == new[0]["category"]
        assert message.confidence == pytest.approx(float(answers[0]["confidence"]), abs=1e-3)
        assert "".join(chunk.choices[0].delta.content for chunk in create(**ask, stream=True)) == message.content

    # A few more rows of two labels keep all four, and another task keeps none. Trained rows are never held out.
    def going_on(rows):
        return job_for(settings(model__name="run", method="full", data__path=write_csv("more.csv", rows)))

    more = [row for row in tickets(20, seed=2) if row["category"] in ("card", "Cash")]
    assert {label.name for label in going_on(more).labels} == {*INTENTS}
    assert len(going_on([{"text": row, "label": "ab"[row % 2]} for row in range(30)]).labels) == 2
    held_out = going_on(rows + tickets(seed=3)).corpus.split()[1].with_references()
    unseen = {row["text"] for row in tickets(seed=3)} | {each.reference.text for each in run._folder.held_out()}
    assert set() != {each.reference.text for each in held_out} <= unseen


def test_a_failure_to_answer_does_not_cost_the_model(monkeypatch):
    from finetune.model.sampling import scores

    monkeypatch.setattr(scores, "_score_rivals", lambda *_: 1 / 0)
    run = classifier(train__max_steps=5)
    assert run.verdict.metric == "loss" and "ZeroDivisionError" in run.summary["findings"][-1]["evidence"]


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_an_undertrained_classifier_gives_the_label_that_stock_transformers_finds_likeliest(kind, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from finetune.model.sampling import scores

    run = classifier(model__name=tiny(kind), train__max_steps=9 if kind == "llama" else 5)
    verdict = run.summary["verdict"]
    assert verdict["status"] == "undertrained" and "train.max_steps=" in verdict["advice"]

    model, tokenizer = AutoModelForCausalLM.from_pretrained("run/model"), AutoTokenizer.from_pretrained("run/model")

    @torch.no_grad()
    def likelihood(text, label):
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        answer = tokenizer.encode(f"{label}<|im_end|>", add_special_tokens=False)
        logits = model(torch.tensor([prompt["input_ids"] + answer])).logits[0, -len(answer) - 1 : -1]
        return logits.log_softmax(-1)[range(len(answer)), answer].sum()

    rescored, score_rivals = [], scores._score_rivals
    monkeypatch.setattr(scores, "_score_rivals", lambda *args: rescored.append(args) or score_rivals(*args))
    new = tickets(12, seed=1)
    expected = [max(INTENTS, key=lambda label: likelihood(row["text"], label)) for row in new]
    assert [row["prediction"] for row in predicted(run, new)] == expected and rescored
    free = predicted(run, new, free=True, max_new_tokens=12)
    assert "confidence" not in free[0] and {row["prediction"] for row in free} - {*INTENTS}


def test_shuffled_labels_give_no_gain():
    rng = random.Random(0)
    run = classifier([row | {"category": rng.choice(list(INTENTS))} for row in tickets(160)])
    assert run.verdict.status == "no_gain" and run.verdict.advice.startswith("finetune data ")


def test_json_is_judged_by_its_fields():
    rows = [{"q": row["text"], "a": json.dumps({"w": row["text"].split()[-1], "n": row["text"]})} for row in tickets()]
    verdict = classifier(rows, train__max_steps=80).verdict
    assert (verdict.metric, verdict.base_score) == ("exact_fields", 0)
    assert 0.3 < verdict.score < 0.8 < verdict.well_formed  # it has learned the word, and cannot yet copy a number


@pytest.mark.fires("verdict")
def test_a_run_that_overfits_keeps_its_best_weights_or_else_fails(capsys):
    rng = random.Random(0)
    rows = [{"q": f"{row}", "a": "".join(chr(rng.randrange(33, 127)) for _ in range(6))} for row in range(24)]
    words = [f"model.name={tiny()}", f"data.path={write_csv('rows.csv', rows)}", "method=full", "hardware=cpu"]
    words += ["data.eval_fraction=0.5", "train.epochs=40", "train.batch_size=12", "train.lr=1e-2", "eval.samples=0"]
    words += ["guards.skip=rehearsal", "model.chat_template=chatml"]
    for _ in range(2):  # a finished run stays a wrong one
        assert main([*words, "eval.keep_best=false", "output=last"]) == 3
    last = finetune.Run("last")
    assert last.verdict.status == "worse" and "It is saved in" in capsys.readouterr().err
    assert last.generate("1", max_new_tokens=2)
    assert shlex.split(last.verdict.advice)[-1] == "output=last-2"

    assert main([*words, "output=best", "guards.skip=rehearsal,verdict"]) == 0
    best = finetune.Run("best")
    held_out = [line["eval_loss"] for line in best.metrics if "eval_loss" in line]
    assert best.summary["saved_step"] < 40 and best.verdict.score == pytest.approx(min(held_out[1:]), abs=0.05)
    assert finetune.eval(best, max_new_tokens=1).loss == pytest.approx(best.verdict.score, rel=1e-4)


@pytest.mark.parametrize("keys", [{}, {"method": "full", "train__optimizer": "adamw_8bit"}], ids=["lora", "full"])
def test_a_search_survives_a_kill_and_then_trains_as_if_its_rate_had_been_given(keys, monkeypatch):
    from finetune.train import search

    keys = keys | {"data__path": tickets_csv(), "train__max_steps": 32, "train__batch_size": 2}
    steps, train_on = [], search.train_on

    def counted(*arguments):
        steps.append(arguments)
        if len(steps) == 4:
            raise RuntimeError("killed in the second trial")
        return train_on(*arguments)

    monkeypatch.setattr(search, "train_on", counted)
    with pytest.raises(finetune.FinetuneError, match="while searching"):
        train(train__lr="search", **keys)
    run = train(train__lr="search", **keys)
    found = run.summary["search"]
    assert len(steps) == 2 + 2 * len(found["trials"]) <= 2 + 32 / 3
    assert found["lr"] == min(found["trials"], key=lambda trial: trial["loss"])["lr"] == run.plan.learning_rate
    assert f"{found['lr']:g}, chosen" in Path("run/report.html").read_text()

    given = train(train__lr=found["lr"], output="given", **keys)
    assert steps_of(run.metrics) == steps_of(given.metrics)
    weights = [next(each.model_path.glob("*.safetensors")).read_bytes() for each in (run, given)]
    assert weights[0] == weights[1]

    # Going on from a checkpoint takes no trial again, even without their file.
    for name in ("search.json", "summary.json"):
        Path("run", name).unlink()
    steps.clear()
    assert train(train__lr="search", **keys).plan.learning_rate == found["lr"] and not steps
