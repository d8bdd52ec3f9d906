"""A finished run is scored, and answers."""

import json
import shutil
from pathlib import Path

import pytest

import finetune
from finetune.cli.arguments import parse
from tests.support import settings, small_csv, tiny, write_csv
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
    from finetune.inference.tuned import Tuned

    memorised()
    prompts, request = [], Tuned.request
    monkeypatch.setattr(Tuned, "request", lambda *args: (prompts.append(request(*args).prompt), request(*args))[1])
    monkeypatch.setattr("sys.stdin", io.StringIO("Name a city.\nAgain.\n"))
    assert main(["generate", "run", "--max-new-tokens", "6"]) == 0
    assert capsys.readouterr().out.startswith("Paris\n")
    assert prompts[1][: len(prompts[0])] == prompts[0]


def test_a_long_evaluation_shows_life_in_a_log(monkeypatch, capsys):
    monkeypatch.setattr("finetune.common.display._QUIET_SECONDS", 0)
    finetune.eval(train(), data=FACTS)
    assert "Base: answers, 2 of 2" in capsys.readouterr().err


def test_plain_text_is_continued_without_a_template():
    run = train(data__path=write_csv("text.csv", [{"Text": "the sea be blue"}]), train__lr=1e-2, train__max_steps=30)
    assert run.generate("the sea") == " be blue"
    assert finetune.eval(run, data="text.csv").exact_match is None
    assert not (run.model_path / "chat_template.jinja").exists()


def test_metrics_see_whole_answers_and_each_rows_columns_and_reach_the_report():
    run = memorised()
    Path("own.py").write_text(
        "def heavy(completions, mass, **_):\n    return [w * ('blue' in c) for c, w in zip(completions, mass)]\n"
    )
    rows = [
        {"q": row["q"], "a": answer, "mass": place / 10}
        for place, (row, answer) in enumerate(zip(FACTS * 3, ["<b>", "Paris"] * 3, strict=True))
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("finetune.evaluation.evaluate._SLACK_TOKENS", -2)
        result = finetune.eval(run, data=rows, overrides={"eval.metrics": "f1,chrf,own.py:heavy"})
    found = json.loads(result.model_dump_json())
    assert (found["f1"], found["base_f1"], found["heavy"]) == pytest.approx((0.5, 0, 0.1)) and found["chrf"] > found[
        "base_chrf"
    ]
    report = (run.path / "report.html").read_text()
    assert "<td>&lt;b&gt;</td><td>blue water</td>" in report and "Worst rows" in report
    assert finetune.eval(run, data=rows, overrides={"eval.metrics": [lambda completions, **_: [1] * 6]}).function == 1


def test_what_people_try_from_python_and_the_shell():
    import pandas

    run = memorised(data__eval_path=pandas.DataFrame(FACTS))
    assert run.summary["eval_loss"] < 1 and run.generate([row["q"] for row in FACTS]) == ["blue water", "Paris"]
    assert run.generate("sea", top_p=0.99, temperature=5, seed=1) == run.generate(
        "sea", top_p=0.99, temperature=5, seed=1
    )
    for wrong in (None, [{"text": "hi"}], [3]):
        with pytest.raises(finetune.UsageError):
            run.generate(wrong)
    with pytest.raises(finetune.ConfigError, match="finetune predict"):
        parse(["generate", "run", "data.path=x.csv"])
    assert parse(["generate", "run", "--", "data.path=x.csv"]).prompt == "data.path=x.csv"


def test_a_system_prompt_that_all_sources_share_stays_with_the_model():
    sources = [{"path": small_csv(), "system": "Be brief."}] * 2
    run = train(data__path=None, data__mix=sources, data__eval_path=small_csv(), train__max_steps=1)
    assert run._folder.saved_model().system == "Be brief."
    assert finetune.eval(run, data=small_csv(), max_new_tokens=1).loss == finetune.eval(run, max_new_tokens=1).loss
    differing = settings(data__path=None, data__mix=[sources[0], sources[0] | {"system": "Be long."}])
    assert "system prompts differ" in " ".join(finetune.data(overrides=differing).notes)


def test_an_adapters_tokenizer_loads_as_its_bases_though_only_config_json_named_its_class():
    from transformers import AutoTokenizer

    shutil.copytree(tiny("gpt2", vocab_size=800), "base")
    Path("base/tokenizer_config.json").write_text("{}")
    own = AutoTokenizer.from_pretrained("base")
    Path("text.txt").write_text("The sea is blue. " * 20)
    run = train(model__name="base", data__path="text.txt", train__max_steps=1)
    assert AutoTokenizer.from_pretrained(run.model_path).eos_token == own.eos_token == "<|endoftext|>"
