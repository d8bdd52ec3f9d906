"""However a table was saved, it gives the clean file's tokens, or a refusal that names the line and the fix."""

import csv
import gzip
import io
import json
import re
import tracemalloc
import zipfile
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import finetune
from finetune.config.schema import Source
from finetune.data.rows.formats import read_rows
from finetune.data.sources import store_rows
from tests.data.rows.reading import conversations
from tests.support import write_csv, write_jsonl

ROWS = [
    {"question": "Où est le café, s’il vous plaît?", "answer": "NA"},
    {"question": 'Say "hi"; then\nstop | now', "answer": "007"},
    {"question": "Price\tin €?", "answer": "1.50"},
    {"question": "Nothing?", "answer": "None"},
]


def fields_of(path):
    return [record.fields for record in read_rows(Path(path), Source(), print)]


def table(rows=ROWS, header=None, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n"} | dialect).writerows(
        [header or rows[0], *(row.values() for row in rows)]
    )
    return buffer.getvalue()


def workbook(*sheets):
    import openpyxl

    book, buffer = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in [["Export of May"], [], list(rows[0]), *(list(row.values()) for row in rows)]:
            sheet.append(row)
        for cell in sheet["B"]:
            if cell.value in ("007", "1.50"):
                cell.value, cell.number_format = float(cell.value), {"007": "000", "1.50": "0.00"}[cell.value]
    book.save(buffer)
    return buffer.getvalue()


def frame():
    import pandas

    return pandas.DataFrame(ROWS)


JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
SAVED_AS = {
    **{f"delimiter {d!r}": lambda d=d: table(delimiter=d) for d in ";\t|"},
    **{name: lambda name=name: table().encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")},
    "crlf": lambda: table().replace("\n", "\r\n"),
    "cr": lambda: table().replace("\n", "\r"),
    "all quoted": lambda: table(quoting=csv.QUOTE_ALL),
    "title rows": lambda: "Questions\nExported on 1 May, by the help desk\n\n" + table(),
    "sep line": lambda: "sep=;\n" + table(delimiter=";"),
    "blank rows": lambda: table(lineterminator="\n\n,\n"),
    "index column": lambda: table([{"": index} | row for index, row in enumerate(ROWS)]),
    "trailing columns": lambda: table(lineterminator=",,\n"),
    "header case": lambda: table(header=[" QUESTION ", "Answer"]),
    "repeated header": lambda: table(ROWS[:2]) + table(ROWS[2:]),
    "gzip": lambda: gzip.compress(table().encode()),
    "jsonl": lambda: JSONL,
    "jsonl numbers": lambda: JSONL.replace('"1.50"', "1.50").replace("\n", "\r\n\r\n"),
    "json array": lambda: json.dumps(ROWS, indent=2).replace('"1.50"', "1.50"),
    "json on one line": lambda: json.dumps(ROWS).encode("utf-16"),
    "json wrapped": lambda: json.dumps({"data": ROWS}),
    "json objects": lambda: "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "json wrapped late": lambda: json.dumps({"version": 1, "tags": [{"name": "x"}], "faq": ROWS, "end": 0}, indent=1),
    "json wrapped by lines": lambda: '{"data": [\n' + ",\n".join(map(json.dumps, ROWS)) + ",\n]}",
    "json splits": lambda: json.dumps({"test": ROWS[:1], "train": ROWS}),
    "json lists": lambda: json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    **{
        f"pandas {orient}": lambda orient=orient: frame().to_json(orient=orient)
        for orient in ("columns", "index", "split", "table")
    },
    "pandas named index": lambda: frame().set_axis(list("wxyz")).to_json(),
    "pandas csv": lambda: frame().to_csv(),
    "xlsx": lambda: workbook(ROWS),
    "parquet": lambda: frame().to_parquet(),
}


def saved(content, name="data.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_form_gives_the_clean_files_tokens(read, form):
    found = read(saved(SAVED_AS[form](), "export.dat"))
    assert found.answers == ["NA", "007", "1.50", "None"]
    assert found.ids == read(saved(table())).ids
    assert (found.report.rows, found.report.dropped) == (4, 0)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Привет, как дела? Всё хорошо, спасибо большое."),
        ("cp1252", "Die Größe der Straße ist für Fußgänger schön."),
        ("cp932", "今日はとても良い天気ですね。散歩に行きましょう。"),
    ],
)
def test_a_code_page_is_guessed_and_the_guess_is_stated(read, encoding, text):
    found = read(saved(table([{"question": text, "answer": text}] * 3).encode(encoding)))
    assert found.answers[0] == text
    assert f"read as {encoding}" in found.notes


def test_keys_settle_what_is_ambiguous(read):
    assert read(saved("q,a\nx,È\n".encode("cp1252")), data__encoding="cp1250").answers == ["Č"]
    assert len(read(saved(workbook(ROWS, ROWS[:1]))).ids) == 5
    assert len(read("data.csv", data__subset="Sheet2").ids) == 1
    with pytest.raises(finetune.DataError, match="data.delimiter"):
        read(saved("x;y,z\n1;2,3\n"))
    assert read("data.csv", data__delimiter=";", data__text="y,z").texts == ["2,3</s>"]


def test_a_single_column_may_hold_unquoted_commas(read):
    assert read(saved("Text\nOne, two\nThree\n")).texts == ["One, two</s>", "Three</s>"]


cells = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\x1a"), max_size=12) | st.sampled_from(
    [*',;"\n\t|', '""', "NA"]
)


@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_table_reads_back_as_written(pairs, delimiter, encoding, line_end):
    rows = [{"prompt": prompt, "response": response} for prompt, response in pairs]
    path = write_csv(Path("any.csv"), rows, encoding, delimiter=delimiter, lineterminator=line_end)
    filled = [row for row in rows if "".join(row.values()).strip(" \t\n")]
    assert fields_of(path) == filled
    assert fields_of(write_jsonl(path, rows)) == rows


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("written", "cell"),
    [
        ('"Lima, Peru"', "Lima, Peru"),
        ('""', ""),
        ('"say ""aye"" twice"', 'say "aye" twice'),
        ('"{""at"": [1, 2.5]}"', '{"at": [1, 2.5]}'),
        ('"one\n""two""\nthree"', 'one\n"two"\nthree'),
        ("ʤ", "ʤ"),
    ],
)
def test_quoting_as_rfc_4180_has_it(written, cell, line_end):
    Path("quoted.csv").write_bytes(f"x,y,z\n1,{written},2\n3,4,{written}".replace("\n", line_end).encode())
    assert fields_of("quoted.csv") == [{"x": "1", "y": cell, "z": "2"}, {"x": "3", "y": "4", "z": cell}]


def test_stray_quotes_that_join_rows_are_pointed_out(read):
    joined = read(saved('q\ta\nSaid?\t"Ahoy\nHow far?\tMiles\nHow long?\t12"\nWho?\tMe\n', "stray.tsv"))
    assert "line 2: lines that look like rows are read as one cell" in joined.notes
    assert "one cell" not in read(saved('q\ta\nCode?\t"if a:\n\tb"\nWho?\tMe\n', "quoted.tsv")).notes


def test_a_formula_with_no_stored_result_is_refused(read):
    book = workbook([{"q": "Who?", "a": "Me"}, {"q": "Sum?", "a": "=1+1"}])
    with pytest.raises(finetune.DataError, match=r"no stored result \(cell B5"):
        read(saved(book, "written.xlsx"))
    for result, answers in ((b"2", ["Me", "2"]), (b"", ["Me"])):
        cell = b'<c r="B5" t="str"><f>1+1</f><v>%s</v></c>' % result
        found = read(saved(rewritten(book, partial(re.sub, rb'<c r="B5".*?</c>', cell)), "calculated.xlsx"))
        assert found.answers == answers and "formulas" not in found.notes


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("q,a\nx,1\ny,2,3\nz,4\n", "line 3: the row has 3 cells"),
        ("q,a\nx,1\ny\nz,4\n", "line 3: the row has no 'a'"),
        ('q,a\nx,1\n"y" said,2\nz,4\n', "line 3: text follows a closing quote"),
        ('{"q":"x","a":1}\n\n{"q":"y","a":\n{"q":"z","a":4}', "line 3: invalid JSON"),
        ('{"q":"y","a":\n{"q":"x","a":1}\n{"q":"z","a":4}', "line 1: invalid JSON"),
        ('{"q":"x","a":1}\n{"q":"y","a":"\\ud83d"}\n{"q":"z","a":4}', "line 2: the answer holds half of a surrogate"),
        ('{"q":"x","a":1}\n{"a":' + "[" * 101 + "]" * 101 + '}\n{"q":"z","a":4}', "line 2: JSON is nested over 100"),
    ],
)
def test_a_malformed_row_is_refused_or_counted(read, content, cause):
    with pytest.raises(finetune.DataError, match=f"(?s)data.csv, {cause}.*data.on_bad_row=skip"):
        read(saved(content))
    found = read("data.csv", data__on_bad_row="skip")
    assert (found.answers, found.report.rows, found.report.dropped) == (["1", "4"], 3, 1)
    assert cause.partition(":")[0] in found.notes


BROKEN = {
    "never closes": lambda: 'q,a\nx,1\n"y,2\nz,3\n',
    "line 2: a record is over 16 MiB.": lambda: 'q,a\n"' + ("some words, " * 100 + "\n") * 30_000,
    "line 2: a record is over 16 MiB": lambda: '{"q":"x","a":1}\n{"q":"' + "x" * 40_000_000,
    "line 1: a record is over 16 MiB": lambda: '[{"q":"' + "x" * 40_000_000,
    "nested over 100": lambda: "[" * 1_000_000,
    "list never closes": lambda: '[{"q":"x","a":1},',
    "line 3: a byte is not valid UTF-8": lambda: "q,a\né,1\n".encode() + b"\xe9,2\n",
    "archive is damaged": lambda: gzip.compress(table().encode())[:-12],
    "not a text file": lambda: bytes(range(256)) * 4 + b"\1\0" * 3,
    "Nothing is left": lambda: "",
    "a record is over 16 MiB": lambda: rewritten(workbook(ROWS), lambda xml: xml.replace(b"NA", b"x" * 40_000_000)),
    "workbook is damaged": lambda: rewritten(workbook(ROWS), lambda xml: xml[:-60]),
}


def rewritten(book, change):
    """With its sheets and their strings changed."""
    source, buffer = zipfile.ZipFile(io.BytesIO(book)), io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as target:
        for name in source.namelist():
            target.writestr(name, change(source.read(name)) if re.search("sheet2|Strings", name) else source.read(name))
    return buffer.getvalue()


@pytest.mark.parametrize(
    "cause", [pytest.param(cause, marks=[pytest.mark.slow] * ("16 MiB" in cause)) for cause in BROKEN]
)
def test_a_broken_file_is_refused_in_bounded_memory(read, cause):
    read(None)
    path = saved(BROKEN[cause]())
    tracemalloc.start()
    try:
        with pytest.raises(finetune.DataError, match=cause):
            read(path, data__on_bad_row="skip")
        assert tracemalloc.get_traced_memory()[1] < 160 * 2**20
    finally:
        tracemalloc.stop()


def test_a_compressed_line_without_end_is_refused(read):
    with pytest.raises(finetune.DataError, match="line 1: a compressed line is over 16 MiB"):
        read(saved(gzip.compress(b"word " * 6_000_000, 1), "book.txt.gz"))


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
@pytest.mark.parametrize(
    ("content", "what"),
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "Git LFS"),
        ("\n<!DOCTYPE html>\n<html>\n<title>Sign in</title>\n</html>", "a web page"),
        ("Entry not found", "error message"),
        ("404: Not Found\n", "error message"),
        ('{"error":"Invalid username or password."}', "error message"),
    ],
)
def test_a_failed_download_is_named_for_what_it_is(read, suffix, content, what):
    with pytest.raises(finetune.DataError, match=what):
        read(saved(content, f"train.{suffix}"), data__on_bad_row="skip")


def test_a_structured_name_never_becomes_plain_text(read):
    with pytest.raises(finetune.DataError, match=r"(?s)named .jsonl, but holds text.*name it .txt"):
        read(saved("Come back later.\nWe are closed.\n", "train.jsonl"))
    assert read(saved('"One"\n"Two"\n', "lines.jsonl")).texts == ["One</s>", "Two</s>"]


PIPES = '| Question | Answer |\n|:--|--:|\n| Is "a" \\| b? | Yes |\n| And c? | No |\n'


@pytest.mark.parametrize("name", ["faq.md", "faq.txt", "faq.csv"])
def test_a_markdown_table_is_its_rows(read, name):
    found = read(saved(("# FAQ\n\n" + PIPES).replace("\n", "\r\n"), name))
    assert found.answers == ["Yes", "No"] and 'Is "a" | b?\n' in found.texts[0]


@pytest.mark.parametrize("name", ["guide.md", "guide.txt"])
@pytest.mark.parametrize(
    "text",
    [
        f"# Guide\n\nRead this first.\n\n{PIPES}\nTimes change.\n",
        "Roses are red, they say\nViolets, blue\nSugar is sweet, today\nAnd so, are you\nThe end, at last\n",
        "Notes\nInput, output, and more\nare what a program has.\nNothing else matters.\n",
        "Context\n\nThe mill stood by the river.\n\nIt ground rye.\n",
    ],
)
def test_prose_with_a_table_or_commas_is_prose(read, name, text):
    assert read(saved(text, name)).texts == [text + "</s>"]


def test_an_accent_far_down_decides_the_encoding(read):
    rows = [{"question": "Why?" * 50, "answer": "So."}] * 400 + [{"question": "Где?", "answer": "Москва это столица"}]
    assert fields_of(saved(table(rows).encode("cp1251")))[-1] == rows[-1]


@pytest.mark.slow
def test_only_a_table_may_be_one_object_that_is_larger_than_a_record():
    cells = dict(enumerate(["word " * 200_000] * 20))
    assert len(conversations(saved(json.dumps({"text": cells}), "table.json"))[0]) == 20
    with pytest.raises(finetune.DataError, match="over 16 MiB"):
        conversations(saved(json.dumps({"messages": list(cells.values())}), "row.json"))


def test_a_very_long_cell_is_read_whole():
    (fields,) = fields_of(saved(table([{"text": "word, " * 200_000}])))
    assert len(fields["text"]) == 1_200_000


def test_folders_globs_and_hub_layouts(read):
    for name, rows in {
        "plain/a.csv": ROWS[:1],
        "plain/deep/b.csv": ROWS[1:],
        "hub/data/train-0.csv": ROWS[:3],
        "hub/data/test-0.csv": ROWS[3:],
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write_csv(name, rows)
    Path("plain/README.md").write_text("Not data.")
    assert read("plain").answers == read("plain/**/*.csv").answers == ["NA", "007", "1.50", "None"]
    found = read("hub", data__eval_path="hub")
    assert (found.answers, found.report.eval_examples) == (["NA", "007", "1.50"], 1)
    assert read("hub", data__split="test").answers == ["None"]
    with pytest.raises(finetune.DataError, match="Did you mean plain/a.csv"):
        read("plain/aa.csv")


def documents(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(Path(name).name)


def test_a_folder_of_documents_is_read_whole_and_without_the_runs_in_it(read):
    documents("dogs/training.md", "dogs/test-day.txt", "dogs/dev/walks.md", "dogs/README.md")
    documents(*(f"dogs/runs/first/{name}" for name in ("job.json", "config.yaml", "metrics.jsonl", "model/card.md")))
    documents("dogs/merged/model.safetensors", "dogs/merged/notes.md")
    found = read("dogs")
    assert found.texts == ["walks.md</s>", "test-day.txt</s>", "training.md</s>"]
    assert "README.md" in found.notes and "runs/first holds a run" in found.notes
    assert read("dogs/**/*.md").texts == ["README.md</s>", "walks.md</s>", "training.md</s>"]


@pytest.mark.parametrize("names", [("wiki.train.txt", "wiki.test.txt"), ("train/a.txt", "test/b.txt")])
def test_documents_that_are_laid_out_as_splits_are_split(read, names):
    documents(*(f"set/{name}" for name in names))
    assert read("set").texts == [Path(names[0]).name + "</s>"]


def test_python_objects(read):
    import datasets
    import pandas

    rows = [*ROWS, {"question": "Blank?", "answer": None}]
    for data in (rows, pandas.DataFrame(rows), datasets.Dataset.from_list(rows)):
        found = read(store_rows(data))
        assert (found.answers, found.report.dropped) == (["NA", "007", "1.50", "None"], 1)
