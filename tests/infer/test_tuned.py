"""A finished run is scored, and answers."""

import json

import pytest

import finetune
from tests.support import write_csv
from tests.trained import FACTS, memorised, train

pytestmark = pytest.mark.usefixtures("inline")


@pytest.mark.parametrize("method", ["qlora", "full"])
def test_what_was_learned_is_scored_and_answered(method):
    run = memorised(method=method, eval__samples=1)
    result = finetune.eval(run, data=[*FACTS, {"q": "Unseen?", "a": "never said"}])
    assert (result.exact_match, result.base_exact_match) == (pytest.approx(2 / 3), 0)
    assert result.loss < result.base_loss and "66.7%" in str(result)
    lines = [json.loads(line) for line in result.predictions.read_text().splitlines()]
    assert [line["correct"] for line in lines] == [True, True, False]
    assert (
        finetune.generate(run.path, "Name a city.")
        == "Paris"
        != run.generate("Name a city.", base=True, max_new_tokens=5)
    )
    (sample,) = run.summary["samples"]
    assert (sample["prompt"], sample["after"]) == ("What is the sea?", "blue water") and sample[
        "before"
    ] != "blue water"
    with pytest.raises(finetune.UsageError, match="data.path=FILE"):
        finetune.eval(run)


def test_a_chat_streams_and_remembers(monkeypatch, capsys):
    import io

    from finetune.cli.main import main
    from finetune.infer import tuned

    memorised()
    prompts, complete = [], tuned.complete
    monkeypatch.setattr(
        tuned, "complete", lambda model, given, *rest: (prompts.extend(given), complete(model, given, *rest))[1]
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("Name a city.\nAgain.\n"))
    assert main(["generate", "run", "--max-new-tokens", "6"]) == 0
    assert capsys.readouterr().out.startswith("Paris\n")
    assert prompts[1][: len(prompts[0])] == prompts[0]


def test_a_long_evaluation_shows_life_in_a_log(monkeypatch, capsys):
    monkeypatch.setattr("finetune.infer.evaluate._QUIET_SECONDS", 0)
    finetune.eval(train(), data=FACTS)
    assert "Base: answers, batch 1 of 1" in capsys.readouterr().err


def test_plain_text_is_continued_without_a_template():
    run = train(data__path=write_csv("text.csv", [{"Text": "the sea be blue"}]), train__lr=1e-2, train__max_steps=30)
    assert run.generate("the sea") == " be blue"
    assert finetune.eval(run, data="text.csv").exact_match is None
    assert not (run.model_path / "chat_template.jinja").exists()
