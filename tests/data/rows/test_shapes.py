"""Columns to conversations, and the account of what became of each row."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import finetune
from finetune.data.examples import Order
from finetune.data.tokens import cache
from tests.support import pairs, settings, write_csv, write_jsonl

CHAT = "### System:\nS\n\n### User:\nQ\n\nC\n\n### Assistant:\nA</s>"
TURNS = [("system", "S"), ("user", "Q\n\nC"), ("assistant", "A")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"system": "S", "instruction": "Q", "input": "C", "output": "A", "text": "unused"}, {}),
        ({"Prompt": "Q\n\nC", "Completion": "A"}, {"data__system": "S"}),
        ({"messages": MESSAGES}, {"data__system": "only for rows without one"}),
        ({"messages": json.dumps(MESSAGES)}, {}),
        ({"prompt": MESSAGES[:2], "completion": MESSAGES[2:]}, {}),
        (
            {
                "conversations": [
                    {"from": "System", "value": "S"},
                    {"from": "human", "value": "Q\n\nC"},
                    {"from": "GPT", "value": "A"},
                ]
            },
            {},
        ),
        ({"messages": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in TURNS]}, {}),
        (
            {"x": "Q", "y z": "C", "w": "A"},
            {"data__prompt_template": "{x}\n\n{Y Z}", "data__response": "w", "data__system": "S"},
        ),
    ],
)
def test_each_shape_gives_the_same_conversation(read, row, keys):
    found = read(write_jsonl("rows.jsonl", [row]), **keys)
    assert (found.texts, found.answers) == ([CHAT], ["A"])
    assert "plain format" in found.notes


@pytest.mark.parametrize(
    ("row", "keys", "expected"),
    [
        ({"text": "x", "summary": "y"}, {}, "(?s)'text', 'summary'.*data.prompt=text data.response=summary"),
        ({"question": "x", "prompt": "y", "answer": "z"}, {}, "data.prompt=prompt or data.prompt=question"),
        (
            {"text": "x", "category": "y"},
            {"data__prompt": "text", "data__response": "catgory"},
            "Did you mean category",
        ),
        ({"messages": [{"role": "narrator", "content": "x"}]}, {}, "line 1: a turn has the unknown role 'narrator'"),
    ],
)
def test_unclear_columns_are_refused_with_the_line_to_add(read, row, keys, expected):
    with pytest.raises(finetune.DataError, match=expected):
        read(write_jsonl("rows.jsonl", [row]), **keys)


def test_tools_reach_a_template_that_has_no_place_for_them(read):
    turns = [
        ("human", "Add"),
        ("function_call", '{"name": "add", "arguments": "{\\"a\\": 1.5}"}'),
        ("observation", "3"),
        ("gpt", "3"),
    ]
    row = {"conversations": [{"from": role, "value": value} for role, value in turns], "tools": '[{"name": "add"}]'}
    found = read(write_jsonl("rows.jsonl", [row]))
    assert found.answers == ['<tool_call>\n{"name": "add", "arguments": {"a": 1.5}}\n</tool_call></s>3']
    assert "<tools>" in found.texts[0] and "<tool_response>\n3" in found.texts[0]
    assert "tagged JSON" in found.notes


def test_long_text_is_cut_into_blocks_and_none_is_lost(read):
    text = "First Citizen:\nSpeak, speak; we hear.\n\n" * 40
    Path("play.txt").write_text(text)
    found = read("play.txt", data__max_length=50)
    assert "".join(found.texts) == text + "</s>"
    assert {len(ids) for ids in found.ids[:-1]} == {50}
    assert found.report.rows == found.report.kept == len(found.ids)


def test_every_dropped_or_truncated_row_is_counted_with_its_line(read):
    rows = [
        *pairs(20),
        {"prompt": "x", "response": " "},
        {"prompt": "x " * 90, "response": "y"},
        {"prompt": "x", "response": "y " * 70},
    ]
    found = read(write_csv("rows.csv", rows), data__max_length=80)
    assert (found.report.rows, found.report.kept, found.report.dropped, found.report.truncated) == (23, 21, 2, 1)
    assert (
        "empty answer (rows.csv, line 22)" in found.notes
        and "fills data.max_length=80 (rows.csv, line 23)" in found.notes
    )
    assert len(found.ids[-1]) == 80 and not found.texts[-1].endswith("</s>")
    assert read("rows.csv", data__max_length=80, data__overlong="drop").report.dropped == 3


@pytest.mark.parametrize("turn", [{"content": " "}, {"content": None}], ids=str)
def test_a_conversation_with_an_empty_question_is_dropped_and_counted(read, turn):
    answer = {"role": "assistant", "content": "So."}
    rows = [{"messages": [{"role": "user", **asked}, answer]} for asked in ({"content": "How?"}, turn)]
    assert "empty prompt (rows.jsonl, line 2)" in read(write_jsonl("rows.jsonl", rows)).notes


@pytest.mark.parametrize("length", [10, 32])
@pytest.mark.fires("answers_cut")
def test_cutting_the_answers_is_refused_with_the_length_that_would_do(length):
    with pytest.raises(finetune.DataError, match="answers_cut") as refusal:
        finetune.data(overrides=settings(data__max_length=length))
    enough = int(refusal.value.fix.split("=")[1].split(",")[0])
    assert finetune.data(overrides=settings(data__max_length=enough)).truncated == 0
    with pytest.raises(finetune.DataError, match="data.overlong=truncate"):
        finetune.data(overrides=settings(data__max_length=enough - 1))
    assert finetune.data(overrides=settings(data__max_length=enough - 1, data__overlong="truncate")).truncated > 0


@pytest.mark.fires("control_tokens", "duplicates", "overlap")
def test_warnings_and_their_switch():
    path = write_csv("rows.csv", [{"q": "Same </s>", "a": "A"}] * 3)
    overrides = settings(data__path=path, data__eval_path=path)
    report = finetune.data(overrides=overrides)
    assert {finding.guard for finding in report.findings} == {"control_tokens", "duplicates", "overlap"}
    assert (report.duplicates, report.overlap) == (2, 3)
    assert "⟦A</s>⟧" in str(report) and "&lt;/s&gt;" in report._repr_html_()
    assert not finetune.data(overrides=overrides | {"guards.skip": "control_tokens,duplicates,overlap"}).findings


def test_the_dump_agrees_with_the_report_and_overwrites_only_dumps():
    report = finetune.data(overrides=settings(data__eval_fraction=0.3), dump="dump.jsonl")
    lines = [json.loads(line) for line in Path("dump.jsonl").read_text().splitlines()]
    assert (len(lines), sum(len(line["input_ids"]) for line in lines)) == (report.kept, report.tokens)
    assert sum(label != -100 for line in lines for label in line["labels"]) == report.supervised_tokens
    with pytest.raises(finetune.UsageError, match="not an earlier dump"):
        finetune.data(overrides=settings(), dump=write_csv("mine.csv", pairs()))


def test_the_split_is_seeded_and_keeps_duplicates_together(read):
    path = write_csv("rows.csv", pairs(30) * 2)

    def sides(seed):
        split = read(path, data__eval_fraction=0.2, train__seed=seed).corpus.split()
        return [[tuple(example.ids) for example in side] for side in split]

    train, held_out = sides(1)
    assert (len(train), len(held_out)) == (48, 12) and not set(train) & set(held_out)
    assert sides(1)[1] == held_out != sides(2)[1]


def test_sources_are_mixed_by_weight(read):
    write_csv("a.csv", pairs(12))
    write_jsonl("b.jsonl", [{"in": f"b{index}", "out": "y"} for index in range(2)])
    mix = [{"path": "a.csv", "weight": 2}, {"path": "b.jsonl", "prompt": "in", "response": "out"}]
    origins = [example.origin for example in read(None, data__mix=mix).corpus.split()[0]]
    assert (len(set(origins)), sum(origin.startswith("b") for origin in origins), len(origins)) == (14, 6, 18)


class Numbers(list):
    """They stand in for examples without images."""

    def column(self, _name):
        return np.zeros(len(self), int)


@given(st.integers(1, 30), st.integers(1, 9), st.integers(0, 5))
def test_each_epoch_has_every_example_once(count, batch_size, seed):
    order, per_epoch = Order(Numbers(range(count)), batch_size, seed), -(-count // batch_size)
    steps = [order.step(step) for step in range(1, 2 * per_epoch + 1)]
    for epoch in (steps[:per_epoch], steps[per_epoch:]):
        assert sorted(example for step in epoch for example in step) == list(range(count))
    assert Order(Numbers(range(count)), batch_size, seed).step(2 * per_epoch) == steps[-1]


def test_the_order_never_changes_between_releases():
    order = Order(Numbers(range(6)), 6, 0)
    assert [order.step(epoch) for epoch in (1, 2)] == [[3, 2, 1, 0, 4, 5], [4, 5, 1, 2, 0, 3]]


def test_the_cache_follows_content_template_and_options(read):
    path = write_csv("rows.csv", pairs())

    def entry(path, **keys):
        return read(path, **keys).corpus.train[0].cache

    Path("format.jinja").write_text("{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    first, templated = entry(path), entry(path, model__chat_template="format.jinja")
    assert entry(write_csv("copy.csv", pairs())) == first
    Path("format.jinja").write_text(
        "{% for m in messages %}:{{ m.content }}</s>{% endfor %}{{ ':' if add_generation_prompt }}"
    )
    others = [templated, entry(path, model__chat_template="format.jinja"), entry(path, data__system="S")]
    assert len({first, *others, entry(write_csv(path, pairs(seed=1)))}) == 5


@pytest.mark.slow
def test_workers_give_the_same_tokens_in_the_same_order(read, monkeypatch):
    serial = read(write_csv("rows.csv", pairs(2500, seed=3)))
    monkeypatch.setattr(cache, "_BATCHES_WORTH_WORKERS", 2)
    assert read(write_jsonl("rows.jsonl", pairs(2500, seed=3))).ids == serial.ids


def test_two_runs_share_one_tokenizing_pass(read, monkeypatch):
    read(None)
    path, writes, write = write_csv("rows.csv", pairs(500, seed=4)), [], cache.CacheEntry._write
    monkeypatch.setattr(cache.CacheEntry, "_write", lambda *args: (writes.append(1), write(*args)))
    results = []
    threads = [threading.Thread(target=lambda: results.append(read(path).ids)) for _ in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert len(writes) == 1 and results[0] == results[1]


def test_a_column_that_counts_the_rows_is_not_advised_as_the_prompt():
    rows = [{"Kunde": number, "Notiz": f"item {number}", "Ergebnis": "ab"[number % 2]} for number in range(20)]
    with pytest.raises(finetune.DataError, match="data.prompt=Notiz data.response=Ergebnis"):
        finetune.data(overrides=settings(data__path=write_csv("rows.csv", rows)))
