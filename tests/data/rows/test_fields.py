"""Every field of a row is used, harmless or reported; and a suggested fix gives the right result."""

import json
import random
import re
import shlex
from pathlib import Path

import pytest

import finetune
from finetune.config.keys import parse_overrides
from finetune.data.rows.scan import Item
from finetune.data.rows.tally import Tally
from tests.data.rows.reading import conversations
from tests.data.rows.test_vendors import AGENTS, ANSWERED, ASKED, CHATS, turn
from tests.data.tokens.test_labels import encoder_for, tokenizer_for
from tests.support import settings, write_csv, write_jsonl

MARKER = "Xylo7"
# Replacing these would test the names of roles and kinds, which are refused or mean nothing.
NOT_CONTENT = ("role", "type", "signature", "schemaVersion", "id")


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        yield from places(item) if isinstance(item, dict | list) else ()


def planted(row, rng):
    """The marker goes into an existing text, or under a new key or as a new item, at any depth."""
    row = json.loads(json.dumps(row))
    holder, key = rng.choice(list(places(row)))
    if isinstance(holder[key], str) and key not in NOT_CONTENT and rng.random() < 0.5:
        holder[key] += f" {MARKER}"
    elif isinstance(holder, dict):
        holder[rng.choice([f"{MARKER}_key", "extra"])] = rng.choice([MARKER, [MARKER], {"deep": [{"er": MARKER}]}])
    else:
        holder.insert(key, rng.choice([MARKER, {"extra": MARKER}]))
    return row


@pytest.mark.parametrize("template", ["qwen2_5", "gptoss", "gemma"])
def test_a_marker_anywhere_is_in_the_tokens_or_in_the_report(template):
    rng, outcomes = random.Random(template), []
    for row in list((AGENTS | CHATS).values()) * 10:
        try:
            found, tally = conversations(write_jsonl("rows.jsonl", [changed := planted(row, rng)]))
        except finetune.DataError as error:
            outcomes.append("refused")
            assert "rows.jsonl" in error.what
            continue
        encoded = encoder_for(template).encode([Item((0, 1), each) for each in found])
        tally.absorb(encoded.tally)
        is_learned = MARKER in tokenizer_for(template).decode(encoded.ids.tolist())
        is_left_out = tally.left_out_by_template or any("left" in remark for remark in tally.remarks)
        assert is_learned or tally.unused or tally.dropped or is_left_out, changed
        outcomes.append("learned" if is_learned else "reported")
    assert min(map(outcomes.count, ("learned", "reported"))) > 15


def test_the_report_has_each_unused_path_with_its_first_line(read):
    row = {"id": 1, "messages": [ASKED | {"timestamp": "noon"}, ANSWERED]}
    late = {"meta": {"by": ["Ann"]}, "messages": [ASKED, ANSWERED | {"rating": 5, "model": "big"}]}
    Path("rows.jsonl").write_text(
        (json.dumps(row) + "\n") * 120 + json.dumps(late)[:-1] + ', "id": 1, "meta": {"x": 1}}'
    )
    assert read("rows.jsonl").report.notes[1] == (
        "rows.jsonl: not used: meta.x (line 121), meta (repeated).by.* (line 121), messages.*.rating (line 121), "
        "messages.*.model (line 121)"
    )
    Path("rows.csv").write_text(",q,a,,z\n0,Q,A,,\n1,Q,A,aside,\n")
    assert "Unnamed: 0 (line 2)" in read(write_csv("indexed.csv", [{"": "Why is it?", "answer": "So"}])).notes
    assert "not used: Unnamed: 3 (line 3)" in read("rows.csv").notes


def test_thousands_of_columns_make_short_messages(read):
    row = {f"feature{number}": "1" for number in range(5000)}
    found = read(write_csv("wide.csv", [{"q": "Q", "a": "A"} | row]))
    assert "and 4,976 more" in found.notes and len(found.notes) < 1000
    for keys in ({}, {"data__text": "feture"}):
        with pytest.raises(finetune.DataError) as refusal:
            read(write_csv("wide.csv", [row]), **keys)
        assert len(str(refusal.value)) < 1000


@pytest.mark.fires("unread_fields")
@pytest.mark.parametrize("asked", [ASKED | {"contnet": "Why?"}, turn("user", [{"text": "Q", "contnet": "Why?"}])])
def test_text_in_an_unknown_field_of_a_turn_is_an_error(asked):
    rows = [{"messages": [ASKED, ANSWERED]}, {"messages": [asked, ANSWERED]}]
    overrides = settings(data__path=write_jsonl("rows.jsonl", rows))
    for verb in (finetune.data, finetune.train):
        with pytest.raises(finetune.DataError, match=r"contnet \(rows.jsonl, line 2\)") as refusal:
            verb(overrides=overrides)
    report = finetune.data(overrides=overrides | suggested(refusal.value))
    assert report.kept == 2 and "contnet (line 2)" in " ".join(report.notes)
    assert finetune.data(overrides=overrides | {"data.on_bad_row": "skip"}).dropped == 1


def test_keys_that_are_data_do_not_grow_the_tally_without_bound():
    tally = Tally()
    tally.leave_unused(map(str, range(20_000)), (0, 1))
    assert len(tally.unused) == 10_001


def suggested(error):
    """The first keys that a fix offers, as a shell would pass them."""
    keys = re.search(r"(?:(?:data|guards)\.\w+=(?:'[^']*'|\S+) ?)+", error.fix)[0]
    return parse_overrides(shlex.split(keys.rstrip(". ,")))


@pytest.mark.parametrize(
    "row",
    [
        {"text": "Q\n\nC", "summary": "A"},
        {"Sentiment": "A", "Body": "Q\n\nC"},
        {"stars": "A", "what they wrote": "Q\n\nC{}"},
        {"id": "1", "frage": "Q\n\nC{}", "antwort": "A{}"},
        {"prompt": "Q", "instruction": "other", "input": "C", "output": "A"},
        {"row_idx": 0, "row": {"answer": "A", "question": "Q\n\nC"}},
        {"input": [turn("user", "Q\n\nC")], "ideal": "A"},
        {"question": "Q", "context": "C", "answers.text": "['A', 'a']"},
        {"score": 3, "log": {"turns": [turn("user", "Q\n\nC"), ANSWERED]}},
        {"rejected": [turn("user", "Q\n\nC"), turn("assistant", "Bad")], "chosen": [turn("user", "Q\n\nC"), ANSWERED]},
    ],
)
def test_following_the_suggested_keys_gives_the_right_conversation(row):
    Path("rows.jsonl").write_text("".join(json.dumps(row).replace("{}", suffix) + "\n" for suffix in ("", "2", "3")))
    with pytest.raises(finetune.DataError) as refusal:
        conversations("rows.jsonl")
    keys = {key.removeprefix("data."): value for key, value in suggested(refusal.value).items()}
    assert conversations("rows.jsonl", **keys)[0][0].messages == [turn("user", "Q\n\nC"), ANSWERED]


def test_no_key_is_suggested_that_would_lose_a_row_or_be_refused(read):
    Path("bare.csv").write_text("When does it leave?,At nine\nFrom where?,The pier\n")
    with pytest.raises(finetune.DataError, match="Add a header row") as refusal:
        read("bare.csv")
    assert "data.prompt" not in refusal.value.fix
    with pytest.raises(finetune.DataError, match="the model reads") as refusal:
        finetune.data(overrides=settings(data__path=write_csv("long.csv", [{"q": "Q", "a": "so " * 50_000}])))
    assert "max_length" not in refusal.value.fix


def test_a_model_trained_on_text_in_its_template_is_asked_in_it(inline):
    from finetune.inference.tuned import Tuned

    prompt = "### User:\nWhy?\n\n### Assistant:\n"
    run = finetune.train(
        data=[f"{prompt}So {n}.</s>" for n in range(4)], overrides=settings(data__path=None), quiet=True
    )
    assert not run.summary["findings"]
    assert [Tuned(run._folder).prompt([turn("user", text)]) for text in ("Why?", prompt)] == [prompt] * 2
