"""Every row is trained on, held out or counted. What would be lost or misread is refused, with a fix that works."""

import json
import random
import re
import shlex
from functools import partial
from pathlib import Path

import openpyxl
import pytest

import finetune
from finetune.data.read.workbooks import as_shown
from tests.data.tokens.test_labels import TEMPLATES
from tests.support import settings, tiny, write_csv, write_jsonl


def qa(tag, count):
    return [{"question": f"{tag}{number}?", "answer": f"{tag}{number}."} for number in range(count)]


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}


def write(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)
    return path


def book(change=None, path="book.xlsx", **sheets):
    made = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = made.create_sheet(name)
        for row in [list(rows[0]), *(list(row.values()) for row in rows)]:
            sheet.append(row)
    if change:
        change(made.worksheets[1])
    made.save(path)
    return path


def report(path, **keys):
    return finetune.data(overrides=settings(data__path=path and str(path), **keys))


def refused(path, cause, **keys):
    """Returns the keys that the first line of its fix gives."""
    with pytest.raises(finetune.DataError, match=cause) as refusal:
        report(path, **keys)
    line = refusal.value.fix.splitlines()[0]
    given = re.findall(r"(?:data|guards)\.\w+=(?:'[^']*'|[^\s]+)", line)
    pairs = (shlex.split(each)[0].removesuffix(".").split("=", 1) for each in given)
    return {key: None if value == "null" else value for key, value in pairs}


def sides(found):
    """The texts of the trained examples, and of the held-out ones."""
    from finetune.data.tokens.tokenizer import load_tokenizer

    decode = load_tokenizer(tiny()).decode
    return [[decode(example.ids) for example in side] for side in found.corpus.split()]


@pytest.mark.parametrize("seed", range(12))
def test_a_marker_in_any_row_of_any_file_is_in_the_tokens_or_in_the_count(read, seed):
    rng, planted = random.Random(seed), []
    Path("data").mkdir()

    def rows():
        made = []
        for _ in range(rng.randint(1, 6)):
            planted.append(marker := f"m{len(planted)}x")
            made.append({"question": f"Is {marker} here?", "answer": rng.choice(["Yes", "It is", "a, b", ""])})
        return made

    def hide(sheet):
        sheet.row_dimensions[2].hidden = rng.random() < 0.5

    write_csv("data/plain.csv", [{"question": "Always?", "answer": "Yes"}])
    for name in rng.sample(["staff_training", "tickets", "dev_questions", "contest", "may", "state"], 4):
        kind, tables = rng.choice("cjJxs"), rng.sample(["north", "south", "train", "test"], rng.randint(1, 3))
        if kind == "c":
            write_csv(f"data/{name}.csv", rows(), delimiter=rng.choice(",;\t"))
        elif kind == "j":
            write_jsonl(f"data/{name}.jsonl", rows())
        elif kind == "s":
            write_jsonl(f"data/{name}.jsonl", [row | {"split": rng.choice(["train", "val", ""])} for row in rows()])
        elif kind == "J":
            write(f"data/{name}.json", json.dumps({table: rows() for table in tables}))
        else:
            book(hide, f"data/{name}.xlsx", **{table: rows() for table in tables})
    found = read("data", guards__skip="left_out")
    trained = sum(marker in "".join(found.texts) for marker in planted)
    assert trained + found.report.dropped + found.report.other_splits == len(planted)
    assert not set(sides(found)[0]) & set(sides(found)[1])


@pytest.mark.fires("left_out")
def test_more_than_a_twentieth_is_not_left_out_unasked():
    empty = {"question": "Why?", "answer": ""}
    assert report(write_csv("rows.csv", [*qa("a", 19), empty])).dropped == 1
    keys = refused(write_csv("rows.csv", [*qa("a", 18), empty]), "1 of the 19 rows")
    assert report("rows.csv", **keys).dropped == 1
    refused(write_csv("rows.csv", [*qa("a", 50), {"question": "", "answer": "long " * 20}]), "of the answers' text")
    refused(write_csv("rows.csv", qa("a", 9)), "held.csv", data__eval_path=write_csv("held.csv", [*qa("b", 3), empty]))


def test_a_long_answer_is_whole_up_to_the_models_context(read):
    path = write_csv("rows.csv", [*qa("a", 3), {"question": "All?", "answer": "sea " * 2500 + "end"}])
    found = read(path, model__name=str(tiny(max_position_embeddings=8192)))
    assert found.answers[-1].endswith("end") and found.report.max_length == len(found.ids[-1]) > 2048
    refused(path, "the model reads 512")
    assert report(path, data__overlong="drop").dropped == 1
    assert report(write_csv(path, [*qa("a", 200), {"question": "sea " * 600, "answer": "So"}])).dropped == 1


@pytest.mark.parametrize(
    ("names", "trained", "held_out"),
    [
        ("staff_training.csv tickets.csv dev_questions.csv", "staff_training tickets dev_questions", ""),
        ("trainset.csv testset.csv", "trainset", "testset"),
        ("qa.csv qa_test.csv", "qa", "qa_test"),
        ("TrainData.csv ValData.csv extra.csv", "TrainData extra", "ValData"),
        ("train/a.csv test/b.csv validation/c.csv", "train/a", "test/b"),
        ("license.csv test_1.csv", "license", "test_1"),
    ],
)
def test_every_file_is_trained_on_but_a_test_set_which_is_held_out(read, names, trained, held_out):
    Path("data").mkdir()
    for name in names.split():
        write(f"data/{name}", f"question,answer\nWhich?,{name.removesuffix('.csv')}\n")
    for path in ("data", "data/**/*.csv"):
        found = [{text.split()[-1].removesuffix("</s>") for text in side} for side in sides(read(path))]
        assert found == [set(trained.split()), set(held_out.split())]
    assert len(read("data", data__split="all").ids) == len(names.split())


def test_an_unclear_name_is_a_question_and_a_test_set_without_answers_is_passed_over():
    write("data/tickets.csv", "question,answer\nA?,a\n")
    keys = refused(Path(write("data/blood_test.csv", "question,answer\nB?,b\n")).parent, "may be a test set")
    assert report("data", data__split=keys["data.split"]).train_examples == 2
    found = report("data", data__eval_path=keys["data.eval_path"])
    assert (found.train_examples, found.eval_examples) == (1, 1)
    Path("data/blood_test.csv").rename("data/test.csv").write_text("id,question,hint\n1,B?,b\n")
    assert "cannot be held out" in " ".join(report("data").notes)
    Path("data/linked").symlink_to(Path(write("more/a.csv", "question,answer\nC?,c\n")).parent.absolute())
    assert report("data").train_examples == 2


def test_rows_sheets_and_lists_that_call_themselves_a_test_set_are_held_out():
    marked = [row | {"Split": "train"} for row in qa("a", 6)] + [row | {"Split": "Test"} for row in qa("b", 2)]
    tables = {"train": qa("a", 6), "test": qa("b", 2)}
    for path in (write_csv("rows.csv", marked), write("rows.json", json.dumps(tables)), book(**tables)):
        for keys in ({}, {"data__eval_path": path}, {"data__eval_path": path, "data__subset": "train"}):
            found = report(path, **keys)
            assert (found.train_examples, found.eval_examples, found.overlap) == (6, 2, 0)
    keys = refused(write_csv("rows.csv", marked[6:]), "calls itself test")
    assert report("rows.csv", data__split=keys["data.split"].rstrip(",")).train_examples == 2


def test_every_list_and_sheet_is_read_or_counted():
    tables = {"billing": qa("a", 2), "returns": qa("b", 5)}
    for path in (write("rows.json", json.dumps(tables)), book(**tables)):
        assert (report(path).rows, report(path, data__subset="returns").rows) == (7, 5)
    refused(book(jan=qa("a", 3), feb=[{"Why?": "How?", "So": "Thus"}] * 9), "'feb' has no header")
    refused(write("rows.json", json.dumps({"data": qa("a", 3), "old": [{"question": "Q", "note": "A"}]})), "'old'")


@pytest.mark.fires("misread")
@pytest.mark.parametrize("delimiter", "\t,;")
def test_stray_quotes_that_join_rows_are_refused(delimiter):
    rows = ["question\tanswer", 'Start?\t"To be', *(f"q{n}\ta{n}" for n in range(20)), 'Size?\t12"']
    keys = refused(write("rows.csv", "\n".join(rows).replace("\t", delimiter)), "line 2: lines that look like rows")
    assert report("rows.csv", **keys).rows == 1
    sums = [{"question": "Sum?", "answer": "First\nit is 1,000\nthen 2, or 3\n#### 4,000"}]
    assert not report(write_csv("rows.csv", sums)).findings


def test_the_header_is_the_first_line_and_no_row_is_taken_for_it(read):
    path = write(
        "rows.csv", "utterance,intent\nplay jazz,music\nwhat time is it,question\nsend it,text\nlamp off,lights\n"
    )
    assert read(path).answers == ["music", "question", "text", "lights"]
    lines = ["The sea is calm tonight.", "The tide is full and fair.", "The moon lies on the straits."]
    for header in ([], ["Poem"]):
        assert [text[:-4] for text in read(write("rows.csv", "\n".join(header + lines))).texts] == lines
    refused(write("rows.csv", "a cat,pet\nan owl,bird\nquestion,answer\nthe sea,water\n"), "above the header")


def test_pairs_are_not_learned_as_plain_text(read):
    refused(write("rows.txt", "".join(f"What is {n}, then?\tIt is {n}.\n" for n in range(9))), "have no header")
    assert read(write_csv("rows.csv", [{"source": "sea", "target": "mer"}])).answers == ["mer"]
    keys = refused(write_csv("rows.csv", [{"source": "the sea", "french": "la mer"}]), "not clear")
    assert (keys["data.prompt"], keys["data.response"]) == ("source", "french")


def test_a_sheet_is_read_as_it_is_shown(read):
    def merged(sheet):
        sheet.merge_cells("B2:B4")
        sheet.row_dimensions[5].hidden = True

    path = book(merged, rows=qa("a", 5))
    refused(path, "hidden in the sheet")
    assert read(path, guards__skip="left_out").answers == ["a0.", "a0.", "a0.", "a4."]
    refused(book(rows=[{"question": "Q", "answer": "#REF!"}]), "#REF! in B2")
    refused(book(rows=[{"question": "Q", "context": "=1+1", "answer": "2"}]), "no stored result")
    assert read(book(rows=[{"question": "Q", "answer": "A", "check": "#N/A"}])).answers == ["A"]


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (0.125, "0.0%", "12.5%"),
        (0.125, "0.0\\ %", "12.5 %"),
        (0.125, "#.##%", "12.5%"),
        (2.5, "0", "3"),
        (7, "000", "007"),
        (1234.5, '"$"#,##0.00', "$1,234.50"),
        (-3.5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_)', "$(3.50)"),
        (-3.2, "#,##0.00\\ [$€-407]", "-3.20 €"),
        (5550100199, "(000) 000-0000", "(555) 010-0199"),
        (2, 'General" kg"', "2 kg"),
        (1234.0, "0.00E+00", "1234"),
    ],
)
def test_a_number_is_as_its_format_shows_it(value, number_format, shown):
    assert as_shown(value, number_format) == shown


def test_an_encoding_is_taken_only_where_the_library_is_sure(read):
    for encoding, text in {"cp874": "กรุงเทพมหานครเป็นเมืองหลวง", "koi8-r": "Москва является столицей"}.items():
        assert read(write_csv("rows.csv", [{"question": "Q", "answer": text}] * 9, encoding)).answers[0] == text
    with pytest.raises(finetune.DataError, match="data.encoding=cp1250 gives 'Čapek"):
        read(write_csv("rows.csv", [{"question": "Who wrote it?", "answer": "Karel Čapek"}], "cp1250"))


def test_what_plainly_belongs_in_a_prompt_is_in_it(read):
    row = {
        "question": "Which?",
        "Passage": "It is b.",
        "choices": ["a", "b"],
        "answer": "B",
        "reasoning": "It says so.",
    }
    for path in (write_jsonl("rows.jsonl", [row]), write_csv("rows.csv", [row])):
        (text,) = read(path).texts
        assert "Which?\n\nIt is b.\n\nA. a\nB. b" in text and "<think>\nIt says so.\n</think>\n\nB" in text
    assert "It is b." not in read("rows.csv", data__ignore="passage").texts[0]


@pytest.mark.fires("unused_columns")
def test_a_column_that_the_answers_depend_on_is_not_left_unused(read):
    rows = [{"question": "Hello?", "tongue": f"no. {n}", "answer": f"word {n}", "rating": n} for n in range(9)]
    keys = refused(write_csv("rows.csv", rows), "'tongue' tells them apart")
    assert "tongue: no. 0" in read("rows.csv", **keys).texts[0]
    assert report("rows.csv", data__ignore="tongue").rows == 9
    path = write_jsonl("rows.jsonl", [{"instruction": "Sum up", "input": "The sea.", "output": "Wet"}])
    assert "The sea." in read(path, **refused(path, "'input'", data__prompt="instruction")).texts[0]
    refused(write_jsonl("rows.jsonl", [qa("a", 1)[0] | {"audio": ["a.wav"]}]), "holds media")


@pytest.mark.parametrize("mark", [{"weight": 0}, {"is_correct": False}, {"Correct": "no"}])
def test_a_row_that_is_marked_as_bad_is_left_out(read, mark):
    assert read(write_jsonl("rows.jsonl", [chat("Q", "good"), chat("Q2", "bad") | mark])).answers == ["good"]


def test_an_empty_turn_costs_only_its_own_answer(read):
    path = write_jsonl("rows.jsonl", [chat("Q", "good", "Thanks", ""), chat("Q2", "", "Again?", "late")])
    assert read(path).answers == ["good", "late"]


@pytest.mark.parametrize("template", [None, "qwen3"])
def test_whole_conversations_are_held_out_at_the_share_that_was_asked_for(read, template):
    keys = {"data__eval_fraction": 0.1, "model__chat_template": template and str(TEMPLATES / f"{template}.jinja")}
    thought = "<think>\nhm\n</think>\n\nYes"
    greeted = [chat("Hi" if n % 25 else f"Hello {n}", thought, f"Order <{n}>?", thought) for n in range(100)]
    grown = [chat(*[f"Order <{n}>?", "Yes"] * turns) for n in range(50) for turns in (1, 2)]
    both = [chat("Hi", "Yes", *[f"Order <{n}>?", "Yes"] * turns) for n in range(50) for turns in (1, 2)]
    for rows in (greeted, grown, both):
        found = read(write_jsonl("rows.jsonl", rows), **keys)
        trained, held_out = (set(re.findall(r"<\d+>", "".join(side))) for side in sides(found))
        assert not trained & held_out and found.report.overlap == 0
        assert found.report.eval_examples == pytest.approx(found.report.examples / 10, abs=1)
    poems = [chat("Write a poem.", f"Poem {n}") for n in range(30)]
    assert read(write_jsonl("rows.jsonl", poems), **keys).report.eval_examples == 3


def test_a_control_token_is_one_only_where_the_user_says_so(read):
    path = write_csv("rows.csv", [{"question": "What is </s>?", "answer": "It is </s> here."}])
    assert read(path).ids[0].count(1) == 1 and "It is </s> here." in read(path).texts[0]
    for keys in ({"data__control_tokens": "</s>"}, {"model__new_tokens": "</s>"}):
        assert read(path, **keys).ids[0].count(1) == 3
    assert read(write("notes.txt", "One </s> tale.\n</s>\nAnother.\n")).ids[0].count(1) == 2


@pytest.mark.fires("foreign_template", "template")
def test_a_template_is_never_learned_as_text_and_drops_nothing(read):
    refused(write_csv("rows.csv", [{"prompt": "<s>[INST] Why? [/INST]", "response": "So."}]), "another chat template")
    turns = read(write_jsonl("rows.jsonl", [chat("Why?", "So.", "How?", "Thus.")]), model__chat_template="chatml")
    text = read(write_jsonl("text.jsonl", [{"text": turns.texts[0] + "\n"}]), model__chat_template="chatml")
    assert (text.ids, text.answers) == (turns.ids, turns.answers)
    named = chat("Who am I?", "You are Ann.")
    named["messages"][0]["name"] = "Ann"
    assert report("rows.jsonl", **refused(write_jsonl("rows.jsonl", [named]), "name of a user turn")).rows == 1
    late = chat("Q", "A", "Q", "A")
    late["messages"].insert(2, {"role": "system", "content": "Now be brief."})
    refused(write_jsonl("rows.jsonl", [late]), "a system turn", model__chat_template=str(TEMPLATES / "gptoss.jinja"))


def test_a_mix_without_weights_has_each_row_once():
    mix = [{"path": write_csv("few.csv", qa("a", 2))}, {"path": write_csv("many.csv", qa("b", 20))}]
    assert report(None, data__mix=mix).train_examples == 22
    assert report(None, data__mix=[mix[0] | {"weight": 1}, mix[1]]).train_examples == 40


def test_pairs_in_further_layouts(read):
    def pairs(row):
        examples = read(write_jsonl("rows.jsonl", [row]), objective="dpo")
        return [each.rejected.ids.tolist() for each in examples.corpus.everything()], examples.texts

    one = [pairs({"prompt": "Pet?", "chosen": "Cat", "rejected": bad})[0][0] for bad in ("Brick", "Cloud")]
    assert pairs(chat("Pet?", "Cat") | {"rejected_response": ["Brick", "Cloud"]})[0] == one
    assert pairs(chat("Pet?", "Cat") | {"rejected_messages": chat("Pet?", "Brick")["messages"]})[0] == one[:1]
    tools = [{"type": "function", "function": {"name": "tide", "description": "Looks up the tide", "parameters": {}}}]
    good, bad = ([{"role": "assistant", "content": text}] for text in ("Cat", "Brick"))
    given = chat("Pet?") | {"tools": tools, "parallel_tool_calls": True}
    assert "Looks up the tide" in pairs({"input": given, "preferred_output": good, "non_preferred_output": bad})[1][0]


@pytest.mark.parametrize(
    "row",
    [
        chat("1+3?", "It is the sum of 1 and 3.") | {"solution": "Add them", "answer": 4},
        {"prompt": chat("1+3?")["messages"], "reward_model": {"ground_truth": "4"}, "extra_info": {"answer": "x"}},
        {"question": "1+3?", "response": "Maybe 3", "ground_truth": "4"},
    ],
)
def test_a_reward_finds_the_right_answer(read, row):
    found = read(write_jsonl("rows.jsonl", [row]), objective="grpo", reward__functions="number")
    assert found.corpus.everything()[0].question.answer == "4"


def test_lists_in_a_table_are_read_as_pandas_and_datasets_write_them(read):
    assert (
        "A. Paris\nB. it's Rome"
        in read(write("a.csv", 'question,choices,answer\nQ,"[\'Paris\' ""it\'s Rome""]",A')).texts[0]
    )
    pairs = write_csv("rows.csv", [{"prompt": "Q", "chosen": "Cat", "rejected": ["Brick", "Cloud"]}])
    assert report(pairs, objective="dpo").examples == 2


def test_the_neighbours_of_each_rule(read):
    refused(write_csv("rows.csv", [{"text": "a post", "target": 0, "source": "the web"}]), "not clear")
    judged = [{"prompt": "Q", "completion": f"A{n}", "label": n > 0, "is_correct": n > 0} for n in range(2)]
    assert report(write_jsonl("rows.jsonl", judged), objective="kto").kept == 2
    summaries = [
        {"prompt": "Sum up", "meta": {"body": f"no. {n}"}, "chosen": f"{n}", "rejected": "x"} for n in range(4)
    ]
    keys = refused(write_jsonl("rows.jsonl", summaries), "'meta.body' tells", objective="dpo")
    assert "no. 0" in read("rows.jsonl", objective="dpo", **keys).texts[0]
    for mark in ({"subset": "test"}, {"is_test": 1}, {"metadata": {"split": "test"}}):
        assert report(write_jsonl("rows.jsonl", [*qa("a", 3), qa("b", 1)[0] | mark])).eval_examples == 1
    refused(write("rows.json", json.dumps({"data": qa("a", 3), "extra": {"more": qa("b", 3)}})), "'more'")
    for name, text in {
        "train": "question,answer\nA?,a",
        "test": "question\nB?",
        "val": "question,answer\nC?,c",
    }.items():
        write(f"data/{name}.csv", text)
    assert "C?" in sides(read("data"))[1][0]
    refused(Path(write("data/notes.txt", "Ask Ann, who made these.")).parent, "plain text lies among")


def test_a_file_to_answer_or_score_must_have_what_the_prompts_had(inline):
    rows = [row | {"passage": "It is so."} for row in qa("a", 5)]
    run = finetune.train(overrides=settings(data__path=write_csv("rows.csv", rows), train__max_steps=1), quiet=True)
    bare = {"data.path": write_csv("bare.csv", qa("b", 2))}
    for verb in (partial(finetune.predict, to="out.csv"), finetune.eval):
        with pytest.raises(finetune.DataError, match="no column 'passage'"):
            verb(run, overrides=bare)
    Path("data").mkdir()
    for name in ("train", "test"):
        write_csv(f"data/{name}.csv", rows)
    assert finetune.predict(run, overrides={"data.path": "data"}, to="out.csv", max_new_tokens=1).rows == 10
