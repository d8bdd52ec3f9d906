"""Every row of a file comes back in its place, with an answer or the reason why it has none."""

import csv
import datetime
import json
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import finetune
from finetune.cli.main import main
from finetune.data.sources import store_rows
from finetune.prediction import predict, tables
from finetune.prediction.questions import Questions
from tests.support import write_csv, write_jsonl
from tests.trained import FACTS, memorised, train

SEA, CITY = (row["q"] for row in FACTS)


def read(path):
    if path.endswith(".jsonl"):
        return [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]]
    if path.endswith(".csv"):
        with Path(path).open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))
    header, *rows = openpyxl.load_workbook(path).active.iter_rows()
    assert not any(cell.data_type == "f" for row in (header, *rows) for cell in row)
    return [{name.value: cell.value or "" for name, cell in zip(header, row, strict=True)} for row in rows]


def test_rows_keep_their_order_and_columns_in_every_format(inline, capsys):
    memorised(
        data__path=write_csv("own.csv", [{"Ticket": row["q"], "Team": row["a"]} for row in FACTS]),
        data__prompt="Ticket",
        data__response="Team",
    )
    rows = [{"id": "007", "ticket": text, "prediction": "=1+1"} for text in (CITY, "", "sea " * 600, SEA)]
    write_csv("new.csv", rows, delimiter=";")
    for to in ("out.jsonl", "out.csv", "out.xlsx", "out.csv"):
        assert main(["predict", "run", "data.path=new.csv", "--to", to]) == 0
        found = read(to)
        assert [(row["id"], row["ticket"]) for row in found] == [(row["id"], row["ticket"]) for row in rows]
        assert [row["prediction"] or None for row in found] == ["Paris", None, None, "blue water"]
        assert "empty prompt" in found[1]["prediction_note"] and "the model reads" in found[2]["prediction_note"]
        assert found[0]["prediction_1"] == "'" * (to == "out.csv") + "=1+1"
    assert "2 rows could not be answered" in capsys.readouterr().out
    assert main(["predict", "run", "data.path=new.csv", "--to", "own.csv"]) == 2 and len(read("own.csv")) == 2

    Path("odd.jsonl").write_text(
        f'{{"messages": [{{"role": "user", "content": "{SEA}"}}], "n": 1.50}}\n{{broken\n{{"other": 1}}\n'
    )
    result = finetune.predict(
        "run", data="odd.jsonl", to="odd-out.jsonl", max_new_tokens=2, overrides={"data.messages": "messages"}
    )
    assert (result.rows, result.cut_off, result.unanswered) == (3, 1, 2) and '"n": 1.50' in result.path.read_text()
    assert [row["prediction_note"][:20] for row in read("odd-out.jsonl")] == [
        "cut off after 2 toke",
        "not answered: line 2",
        "not answered: the ro",
    ]


def test_it_goes_on_where_it_was_interrupted(inline, monkeypatch):
    run, path = memorised(), write_jsonl("new.jsonl", [{"q": f"{place} {SEA}"} for place in range(9)])
    options = {"data": path, "temperature": 3, "max_new_tokens": 5, "seed": 4}
    whole = finetune.predict(run, to="whole.jsonl", **options).path.read_text()
    assert whole != finetune.predict(run, to="other.jsonl", **options | {"seed": 5}).path.read_text()
    from finetune.model.sampling.sampler import Sampler

    asked, sample = [], Sampler.sample

    def interrupted(sampler, requests, listen=None):
        asked.extend([len(requests)] * bool(listen))
        if listen and asked == [4, 4]:
            raise KeyboardInterrupt
        return sample(sampler, requests, listen)

    monkeypatch.setattr(predict, "_ROWS_AT_ONCE", 4)
    monkeypatch.setattr(Sampler, "sample", interrupted)
    with pytest.raises(KeyboardInterrupt):
        finetune.predict(run, to="out.jsonl", **options)
    assert not Path("out.jsonl").exists()
    journal = Path(".out.jsonl.progress")
    journal.write_bytes(journal.read_bytes()[:-4])
    assert finetune.predict(run, to="out.jsonl", **options).path.read_text() == whole
    assert asked == [4, 4, 4, 2] and not journal.exists()


def test_a_text_file_has_a_prompt_on_each_line(inline):
    Path("lines.txt").write_text(f"{SEA}\n\n{CITY}\n")
    finetune.predict(memorised(), data="lines.txt", to="out.csv")
    assert [(row["text"], row["prediction"]) for row in read("out.csv")] == [
        (SEA, "blue water"),
        ("", ""),
        (CITY, "Paris"),
    ]


@given(st.lists(st.text(st.sampled_from("=+-@\t\r\n\"',; a1\x01é#"), max_size=5), min_size=1, max_size=3))
def test_no_text_becomes_a_formula_and_json_lines_are_exact(texts):
    rows = [{"=name": text, "n": "1"} for text in texts]
    for suffix, writer in tables.WRITERS.items():
        writer(Path(f"out{suffix}"), ["=name", "n"], rows)
    assert read("out.jsonl") == rows and len(read("out.xlsx")) == len(rows)
    for text, row in zip(texts, read("out.csv"), strict=True):
        cell = row["'=name"]
        assert cell in (text, f"'{text}")
        if cell.lstrip().startswith(tuple("=+-@")):  # a sign, a number, a handle or a telephone number
            assert len(cell) == 1 or cell[1:].replace(",", "").isalnum() or cell.startswith(("+1 ", "+11 "))
            assert not cell.startswith(("=", "+a", "-a"))


def test_no_cell_is_lost_from_an_odd_table(inline):
    import pandas

    Path("odd.csv").write_text(f"q,x,x,x\n{SEA},1,2,3\nHello, there,4,5,6\n")
    result = finetune.predict(run := memorised(), data="odd.csv", to="out.jsonl")
    first, second = (set(row.values()) for row in read("out.jsonl"))
    assert first >= {"1", "2", "3"} and second >= {"Hello", " there", "4", "5", "6"} and "share a name" in str(result)
    finetune.predict(run, data=pandas.DataFrame({"q": [SEA]}, pandas.Index(["a"], name="id")), to="out.csv")
    assert read("out.csv")[0]["id"] == "a"


def prompts_in(run, path, **keys):
    questions = Questions(run._folder, {"data.path": str(path)} | keys)
    return [[turn["content"] for turn in row.prompt.messages] for row in questions], " ".join(questions.notes)


def test_the_prompt_is_made_of_the_columns_that_training_had(inline):
    run = train(train__max_steps=1)
    row = {"Prompt": "Why?", "query": "x", "context": "A ticket", "system": "Windows 11"}
    prompts, notes = prompts_in(run, write_csv("new.csv", [row]))
    assert prompts == [["Why?"]] and "training had none: context, query, system" in notes
    assert prompts_in(run, "new.csv", **{"data.prompt": "query"})[0] == [["Windows 11", "x"]]
    assert prompts_in(run, write_csv("new.csv", [{"question": "Why?", "input": "So"}]))[0] == [["Why?\n\nSo"]]
    with pytest.raises(finetune.DataError, match=r"Add data\.prompt=body, or"):
        prompts_in(run, write_csv("new.csv", [{"customer": "Ann", "body": "Why?"}]))


def test_bare_prompts_need_not_have_the_column_that_training_named(inline):
    import pandas as pd

    rows = [{"ticket": row["q"], "team": row["a"]} for row in FACTS]
    run = train(data__path=write_csv("own.csv", rows), data__prompt="ticket", data__response="team", train__max_steps=1)
    Path("lines.txt").write_text(f"{SEA}\n{CITY}\n")
    chats = write_jsonl("chats.jsonl", [{"messages": [{"role": "user", "content": text}]} for text in (SEA, CITY)])
    for path in ("lines.txt", chats, store_rows(pd.Series([SEA, CITY]))):
        assert prompts_in(run, path)[0] == [[SEA], [CITY]]
    with pytest.raises(finetune.DataError, match="no column 'ticket'"):
        prompts_in(run, write_csv("other.csv", [{"question": "Why?", "body": "So"}]))


def test_a_workbooks_numbers_and_dates_come_back_whole(inline):
    book, values = openpyxl.Workbook(), [1234.5678, 0.12345, 1.5, 7, datetime.datetime(2026, 1, 2)]
    book.active.append(["prompt", *"abcde"])
    book.active.append(["Why?", *values])
    for cell, shown in zip(book.active[2][1:], ("0.00", "0%", "0.00", "000", "dd.mm.yyyy"), strict=True):
        cell.number_format = shown
    book.save("in.xlsx")
    run = train(train__max_steps=1)
    for to in ("out.xlsx", "out.jsonl", "out.csv"):
        finetune.predict(run, data="in.xlsx", to=to, max_new_tokens=1)
        expected = values if to == "out.xlsx" else ["1234.5678", "12.345%", "1.50", "007", "2026-01-02"]
        assert [read(to)[0][name] for name in "abcde"] == expected
    assert openpyxl.load_workbook("out.xlsx").active["C2"].number_format == "0%"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_every_row_keeps_its_place_and_its_cells(inline, newline):
    lines = [
        "id,phone,handle,q",
        ",,,",
        '2,+44 20 7946 0000,@ann,"Two',
        'lines"',
        "",
        '4,"a"b,@bob,Hi',
        "5,+1-2,@f(x),- a",
    ]
    Path("in.csv").write_text(newline.join(lines), newline="")
    result = finetune.predict(memorised(), data="in.csv", to="out.csv", max_new_tokens=20)
    assert [list(row.values())[:3] for row in read("out.csv")] == [
        ["", "", ""],
        ["2", "+44 20 7946 0000", "@ann"],
        ["", "", ""],
        ["4", '"a"b', "@bob"],
        ["5", "'+1-2", "'@f(x)"],
    ]
    assert result.unanswered == 1 and ".xlsx" in str(result)


def while_it_answers(monkeypatch, act):
    answer = predict._answer
    monkeypatch.setattr(predict, "_answer", lambda *args: (answer(*args), act()))


def test_the_rows_that_were_read_are_answered_though_the_file_changes(inline, monkeypatch):
    run, rows = memorised(), [{"q": SEA}, {"q": CITY}]
    while_it_answers(monkeypatch, lambda: write_csv("in.csv", rows[::-1]))
    finetune.predict(run, data=write_csv("in.csv", rows), to="out.csv")
    assert [(row["q"], row["prediction"]) for row in read("out.csv")] == [(SEA, "blue water"), (CITY, "Paris")]


def test_no_other_output_is_replaced(inline, monkeypatch):
    run, first = memorised(), write_csv("first.csv", [{"q": SEA}])
    finetune.predict(run, data=first, to="out.csv")
    for other_run, data in ((run, write_csv("second.csv", [{"q": CITY}])), (train(output="other"), first)):
        with pytest.raises(finetune.UsageError, match="not an earlier output of this model for these rows"):
            finetune.predict(other_run, data=data, to="out.csv")
    while_it_answers(monkeypatch, lambda: Path("out.csv").write_text("my corrections"))
    with pytest.raises(finetune.UsageError, match="The answers are kept"):
        finetune.predict(run, data=first, to="out.csv", max_new_tokens=9)
    assert Path("out.csv").read_text() == "my corrections"


def test_a_full_disk_is_named(inline, monkeypatch):
    monkeypatch.setitem(tables.WRITERS, ".csv", lambda _, *rest: tables.write_csv(Path("/dev/full"), *rest))
    with pytest.raises(finetune.UsageError, match="no room"):
        finetune.predict(train(), data=FACTS, to="out.csv", max_new_tokens=1)
