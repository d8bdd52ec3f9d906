"""The settings that follow the job, and the data that is taken for a classifier's."""

import random

import pytest

import finetune
from finetune.config.compose import compose
from finetune.plan.defaults import usual_rate
from tests.support import job_for, tickets, tiny, write_csv

NAMES = ["Ann", "Bob", "Cy", "Di", "Ed", "Flo"]


def job_on(rows, **keys):
    return job_for({"model.name": str(tiny()), "data.path": write_csv("rows.csv", rows), "hardware": "cpu"} | keys)


def free_rows(count):
    return [{"prompt": f"{row}", "response": f"a{row}"} for row in range(count)]


@pytest.mark.parametrize(
    ("rows", "held_out", "epochs", "batch_size"),
    [(49, 0, 4, 4), (50, 5, 4, 4), (300, 30, 4, 8), pytest.param(10_010, 1000, 1, 16, marks=pytest.mark.slow)],
)
def test_the_defaults_follow_the_number_of_examples(rows, held_out, epochs, batch_size):
    job = job_on(free_rows(rows))
    assert [len(side) for side in job.corpus.split()] == [rows - held_out, held_out]
    assert (job.config.train.epochs, job.plan.batch_size) == (epochs, batch_size)
    assert job.config.eval.may_go_back == (held_out > 0 and epochs > 1)
    assert {"epochs", "batch_size", "lr", "held_out"} <= job.plan.reasons.keys()
    # Its stored recipe has the values, and is the same job.
    assert job_for(job.config.as_recipe()).id == job.id


def test_the_hardware_changes_none_of_them():
    keys = {"model.name": str(tiny()), "data.path": write_csv("rows.csv", free_rows(300))}
    plans = [finetune.plan(overrides=keys | {"hardware": hardware}) for hardware in ("cpu", "8xa100_80gb")]
    assert len({(plan.steps, plan.batch_size, plan.learning_rate) for plan in plans}) == 1


def test_a_short_run_scores_few_of_the_rows_that_it_holds_out_unasked():
    assert job_on(free_rows(2000), **{"train.max_steps": 2}).config.eval.max_examples == 32
    assert job_on(free_rows(2000), **{"train.max_steps": 2, "data.eval_fraction": 0.1}).config.eval.max_examples is None


@pytest.mark.parametrize(
    ("keys", "parameters", "steps", "rate"),
    [
        ({}, 135e6, 100, 1e-3),
        ({"method": "full"}, 135e6, 100, 1e-4),
        ({}, 1.2e9, 100, 4e-4),
        ({}, 135e6, 10**6, 2e-4),
        ({"lora.alpha": 256}, 135e6, 100, 2e-4),
        ({}, 6.7e9, 10, 2e-4),
        ({"method": "full"}, 70e9, 10, 2e-5),
        ({"objective": "dpo"}, 135e6, 100, 1e-5),
    ],
)
def test_the_rate(keys, parameters, steps, rate):
    assert usual_rate(compose(None, keys), parameters, steps)[0] == rate


@pytest.mark.parametrize("recipe", finetune.recipes())
def test_no_shipped_recipe_depends_on_them(recipe):
    config = compose(recipe)
    assert "auto" not in (config.train.epochs, config.train.batch_size, config.data.eval_fraction)


@pytest.mark.parametrize("key", ["train.lr=search", "eval.keep_best=true"])
def test_what_needs_held_out_rows_is_refused_without_them(key):
    with pytest.raises(finetune.ConfigError, match="needs held-out data"):
        job_on(free_rows(20), **dict([key.split("=")]))


def rows_of(make, count=120):
    rng = random.Random(0)
    return [make(row, rng) for row in range(count)]


def sums(row, rng):
    first, second = rng.randrange(4), rng.randrange(4)
    return {"question": f"{row}: {first} + {second}", "answer": first + second}


def named(row, rng):
    name = rng.choice(NAMES)
    return {"question": f"Ship {row} is sailed by {name}. Who sails it?", "answer": name}


def listed(row, rng):
    return {"question": f"Is {row} for {', '.join(NAMES)}?", "answer": rng.choice(NAMES)}


@pytest.mark.parametrize(
    ("rows", "count"),
    [
        pytest.param(tickets(), 4, id="text and category"),
        pytest.param(rows_of(lambda row, rng: {"Sentence": f"a {row}", "Label": rng.randrange(5)}), 5, id="numbered"),
        pytest.param(rows_of(lambda row, _: {"id": row, "text": f"a {row}", "label": row % 2 == 0}), 2, id="true"),
        pytest.param(rows_of(lambda row, _: {"prompt": f"a {row}", "response": NAMES[row % 3]}), 3, id="unnamed"),
        pytest.param(rows_of(listed), 6, id="a prompt that lists the labels"),
        pytest.param(
            [row | {"label": 1} for row in rows_of(lambda row, _: {"text": f"a {row}", "label_text": NAMES[row % 3]})],
            3,
            id="in words too",
        ),
        pytest.param(rows_of(lambda row, rng: {"text": f"a {row}", "label": rng.randrange(50) / 10}), 0, id="scores"),
        pytest.param(
            rows_of(lambda row, _: {"text": f"N{row % 40} in {row}", "label": f"N{row % 40}"}), 0, id="copied"
        ),
        pytest.param(rows_of(lambda row, rng: {"text": row, "label": ", ".join(rng.sample("abc", 2))}), 0, id="lists"),
        pytest.param(rows_of(sums), 0, id="numbers"),
        pytest.param(rows_of(named), 0, id="names from the prompt"),
        pytest.param(rows_of(lambda row, _: {"q": f"Port {row}?", "a": f"Town{row % 30}"}), 0, id="many names"),
        pytest.param([{"q": "Sky?", "a": "blue"}, {"q": "Sun?", "a": "gold"}] * 40, 0, id="two rows, repeated"),
    ],
)
def test_which_answers_are_labels(rows, count):
    assert len(job_on(rows).labels) == count


@pytest.mark.parametrize("keys", [{"data.prompt_template": "Sort: {text}"}, {"data.response": "category"}])
def test_one_key_does_not_make_the_other_necessary(keys):
    assert len(job_on(tickets(), **keys).labels) == 4


@pytest.mark.fires("labels")
def test_labels_that_are_spelt_in_two_ways_are_refused():
    shouted = [row | {"category": row["category"].upper()} for row in tickets(20, seed=1)]
    with pytest.raises(finetune.DataError, match="'CASH' and 'Cash'"):
        job_on(tickets() + shouted)
    with pytest.raises(finetune.DataError, match="'CASH' and 'Cash'"):
        job_on(tickets(), **{"data.eval_path": write_csv("test.csv", shouted)})


def test_a_column_of_labels_that_is_not_taken_for_one_says_why():
    path = write_csv("rows.csv", [*tickets(), {"text": "hm", "category": "ask the captain about it " * 12}])
    assert "rows.csv:122 has a long one" in " ".join(
        finetune.data(data=path, overrides={"model.name": str(tiny())}).notes
    )


def test_two_columns_that_could_be_the_label_are_not_guessed_at():
    with pytest.raises(finetune.DataError, match=r"data\.response="):
        job_on([row | {"intent": "x"} for row in tickets()])
