"""Pairs and labelled answers, as people have them."""

import json
from contextlib import nullcontext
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
    "answered already": {"messages": [*EARLIER, GOOD], "chosen": "Good", "rejected": "Bad one"},
    "whole and text": {"chosen": [*EARLIER, GOOD], "rejected": "Bad one"},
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


@pytest.mark.parametrize("layout", PAIRS)
def test_a_pair_is_answered_from_the_prompt_that_it_is_trained_on(layout):
    path = write_jsonl("rows.jsonl", [PAIRS[layout]])
    assert shown(path, objective="grpo", reward__functions="exact_match")[1] == [[PROMPT, "a sample"]]


def test_a_rejected_answer_may_stand_beside_an_answered_conversation():
    path = write_jsonl("rows.jsonl", [{"messages": [*EARLIER, GOOD], "rejected_response": "Bad one"}])
    for keys in ({}, {"data__chosen": "messages"}, {"data__messages": "messages"}):
        assert shown(path, objective="dpo", **keys)[1] == [[PROMPT, "Good</s>"], [PROMPT, "Bad one</s>"]]
    assert shown(path)[1][0][-1] == "Good</s>"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Q", "chosen": ["Good", "Fine"], "rejected": "Bad"}, "one answer is a list"),
        ({"prompt": [*EARLIER, turn("assistant", "Well,")], "chosen": "yes", "rejected": "no"}, "ends in an assistant"),
        ({"chosen": "Human: Why?\n\nAssistant: So", "rejected": "Human: How?\n\nAssistant: So"}, "before any answer"),
    ],
)
def test_what_is_no_pair_of_answers_is_not_scored_as_one(row, cause):
    with pytest.raises(finetune.DataError, match=cause):
        shown(write_jsonl("rows.jsonl", [row]), objective="dpo")


def test_only_the_assistant_is_scored_and_a_prompts_last_assistant_turn_is_continued():
    row = {side: f"Human: Q\n\nAssistant: {side}\n\nHuman: Sure?\n\nAssistant: Yes" for side in ("chosen", "rejected")}
    chosen = finetune.data(overrides=settings(data__path=write_jsonl("rows.jsonl", [row]), objective="dpo")).shown[0]
    assert [text.strip() for text, is_scored in chosen.spans if is_scored] == ["chosen", "Yes</s>"]
    path = write_jsonl("rows.jsonl", [{"prompt": [*EARLIER, turn("assistant", "Let me think")], "answer": "1"}])
    assert shown(path, objective="grpo", reward__functions="number")[1] == [[f"{PROMPT}Let me think", "a sample"]]


@pytest.mark.parametrize(
    ("lead", "ends"),
    [("\n\nHuman: Why?\n\nAssistant:", (" I think so.", " I think not.")), ("The sea is", (" blue", " black"))],
)
def test_two_transcripts_are_scored_from_where_their_answers_begin(lead, ends):
    path = write_jsonl("rows.jsonl", [{"chosen": lead + ends[0], "rejected": lead + ends[1]}])
    assert shown(path, objective="orpo")[1] == [[lead, f"{end}</s>"] for end in ends]
    assert shown(path, objective="grpo", reward__functions="exact_match")[1] == [[lead, "a sample"]]


def test_useless_pairs_are_dropped_and_counted_and_the_dump_has_both_answers():
    rows = [{"prompt": "Q", "chosen": "Good", "rejected": "Bad"}] * 5
    rows += [rows[0] | change for change in ({"rejected": "Good"}, {"prompt": "so " * 99}, {"rejected": ""})]
    rows += [{"prompt": "Q", "chosen": "so " * 40 + "good", "rejected": "so " * 40 + "bad"}]
    keys = {"objective": "dpo", "data__max_length": 40, "guards__skip": "answers_cut,left_out"}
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
    for label, cause in [("maybe", "line 7: the label is neither"), (-1, "more than two numbers")]:
        with pytest.raises(finetune.DataError, match=cause):
            shown(write_jsonl("rows.jsonl", [*rows, rows[0] | {"label": label}]), objective="kto")


@pytest.mark.parametrize(
    ("labels", "are_verdicts"),
    [("1 -1", True), ("Good BAD", True), ("Y N", True), ("true false " * 5 + "flase", True), ("0 1 " * 9 + "2", False)],
)
def test_under_sft_no_spelling_of_a_label_lets_bad_answers_through(labels, are_verdicts):
    rows = [{"prompt": f"Q{place}", "answer": "A", "label": label} for place, label in enumerate(labels.split())]
    with pytest.raises(finetune.DataError, match="labelled as bad") if are_verdicts else nullcontext():
        assert shown(write_csv("rows.csv", rows))[0].kept == len(rows)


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
