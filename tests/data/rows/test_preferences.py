"""Pairs and labelled answers, as people have them."""

import json
from pathlib import Path

import pytest

import finetune
from tests.data.rows.test_fields import suggested
from tests.data.rows.test_vendors import turn
from tests.support import settings, write_csv, write_jsonl

EARLIER = [turn("user", "Q0"), turn("assistant", "A0"), turn("user", "Q")]
GOOD, BAD = turn("assistant", "Good"), turn("assistant", "Bad one")
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}[each["role"]], "value": each["content"]} for each in EARLIER]
PAIRS = {
    "text": {"history": [["Q0", "A0"]], "prompt": "Q", "chosen": "Good", "rejected": "Bad one"},
    "messages": {"prompt": EARLIER, "chosen": [GOOD], "rejected": [BAD]},
    "sharegpt": {"conversations": SHAREGPT, "chosen": {"from": "gpt", "value": "Good"}, "rejected": "Bad one"},
    "whole": {"chosen": [*EARLIER, GOOD], "rejected": [*EARLIER, BAD]},
    "whole and more": {"prompt": "Q0", "messages": EARLIER, "chosen": [*EARLIER, GOOD], "rejected": [*EARLIER, BAD]},
    "openai": {"input": {"messages": EARLIER}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
}  # fmt: skip
PROMPT = "### User:\nQ0\n\n### Assistant:\nA0</s>\n\n### User:\nQ\n\n### Assistant:\n"


def shown(path, **keys):
    report = finetune.data(overrides=settings(data__path=path, **keys), show=1)
    return report, [[text for text, _ in each.spans] for each in report.shown]


def in_cells(row):
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in row.items()}


@pytest.mark.parametrize("as_csv", [False, True])
@pytest.mark.parametrize("layout", PAIRS)
def test_only_the_answers_that_differ_are_scored(layout, as_csv):
    path = write_csv("rows.csv", [in_cells(PAIRS[layout])]) if as_csv else write_jsonl("rows.jsonl", [PAIRS[layout]])
    report, spans = shown(path, objective="dpo")
    assert spans == [[PROMPT, "Good</s>"], [PROMPT, "Bad one</s>"]]
    assert ("not used" in " ".join(report.notes)) == (layout == "whole and more")


@pytest.mark.parametrize(
    ("lead", "ends"),
    [("\n\nHuman: Why?\n\nAssistant:", (" I think so.", " I think not.")), ("The sea is", (" blue", " black"))],
)
def test_two_transcripts_are_scored_from_where_their_answers_begin(lead, ends):
    path = write_jsonl("rows.jsonl", [{"chosen": lead + ends[0], "rejected": lead + ends[1]}])
    assert shown(path, objective="orpo")[1] == [[lead, f"{end}</s>"] for end in ends]


def test_useless_pairs_are_dropped_and_counted_and_the_dump_has_both_answers():
    rows = [{"prompt": "Q", "chosen": "Good", "rejected": "Bad"}] * 5
    rows += [rows[0] | change for change in ({"rejected": "Good"}, {"prompt": "so " * 99}, {"rejected": ""})]
    rows += [{"prompt": "Q", "chosen": "so " * 40 + "good", "rejected": "so " * 40 + "bad"}]
    keys = {"objective": "dpo", "data__max_length": 40, "guards__skip": "answers_cut"}
    for _ in range(2):
        report = finetune.data(overrides=settings(data__path=write_csv("rows.csv", rows), **keys), dump="dump.jsonl")
    assert (report.rows, report.kept, report.dropped) == (9, 5, 4)
    assert all(
        f"{why} (rows.csv, line {line})" in " ".join(report.notes) for why, line in [("are equal", 7), ("=40", 8)]
    )
    line = json.loads(Path("dump.jsonl").read_text().splitlines()[0])
    assert list(line) == ["chosen", "rejected"] and all(list(side) == ["input_ids", "labels"] for side in line.values())


def test_conversations_that_do_not_share_their_prompt_are_refused():
    row = {"chosen": [*EARLIER, GOOD], "rejected": [turn("user", "Other"), BAD]}
    with pytest.raises(finetune.DataError, match="line 1: the two conversations differ"):
        shown(write_jsonl("rows.jsonl", [row]), objective="simpo")


def test_labels_in_any_spelling():
    labels = [True, "no", 1, "FALSE", "Yes", 0]
    rows = [{"messages": [*EARLIER, GOOD], "label": label} for label in labels]
    path = write_jsonl("rows.jsonl", rows)
    assert shown(path, objective="kto")[1] == [[PROMPT, "Good</s>"]]
    finetune.data(overrides=settings(data__path=path, objective="kto"), dump="dump.jsonl")
    assert [json.loads(line)["label"] for line in Path("dump.jsonl").read_text().splitlines()] == [True, False] * 3
    with pytest.raises(finetune.DataError, match="line 7: the label is neither"):
        shown(write_jsonl("rows.jsonl", [*rows, rows[0] | {"label": 3}]), objective="kto")


@pytest.mark.parametrize("layout", [*PAIRS, pytest.param("labels", marks=pytest.mark.fires("objective"))])
def test_under_sft_such_a_file_is_refused_with_the_keys_for_its_good_answers(layout):
    labelled = [{"messages": [*EARLIER, answer], "label": answer is GOOD} for answer in (GOOD, BAD)]
    path = write_jsonl("rows.jsonl", labelled if layout == "labels" else [PAIRS[layout]])
    with pytest.raises(finetune.DataError, match="objective=kto" if layout == "labels" else "objective=dpo") as refusal:
        shown(path)
    report, (spans,) = shown(path, **suggested(refusal.value))
    assert (report.kept, spans[-1], "".join(spans)) == (1, "Good</s>", PROMPT + "Good</s>")


@pytest.mark.fires("one_sided")
def test_a_longer_answer_that_nearly_always_wins_is_pointed_out():
    rows = [{"prompt": f"Q{number}", "chosen": "So it is, at length", "rejected": "No"} for number in range(30)]
    assert [found.guard for found in shown(write_csv("rows.csv", rows), objective="dpo")[0].findings] == ["one_sided"]
    assert not shown("rows.csv", objective="dpo", data__chosen="rejected", data__rejected="chosen")[0].findings
