"""Each vendor's layout gives the conversation that the plain one gives, and leaves nothing behind."""

import io
import json
from pathlib import Path

import pytest

import finetune
from finetune.data.rows.conversations import Conversation
from tests.data.rows.reading import conversations
from tests.support import write_csv, write_jsonl


def turn(role, content="", **more):
    return {"role": role, "content": content, **more}


SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOL = {"name": "tide", "description": "Height", "parameters": SCHEMA}
ARGUMENTS = {"port": "Cork", "days": 2}
CALL = {"type": "function", "function": {"name": "tide", "arguments": ARGUMENTS}}
SYSTEM, ASKED, ANSWERED = turn("system", "S"), turn("user", "Q"), turn("assistant", "A")
CALLED, RESULT = turn("assistant", "Wait.", reasoning_content="R", tool_calls=[CALL]), turn("tool", '{"m": 3}')
AGENT = [SYSTEM, ASKED, CALLED, RESULT, ANSWERED], [{"type": "function", "function": TOOL}]
CHAT = [SYSTEM, turn("user", "Q0"), turn("assistant", "A0"), ASKED, ANSWERED], None

AGENTS = {
    "openai": {
        "messages": [
            turn("developer", "S"), ASKED,
            turn("assistant", "Wait.", reasoning="R", reasoning_content="R", refusal=None,
                 tool_calls=[{"function": {"name": "tide", "arguments": json.dumps(ARGUMENTS)}}]),
            turn("tool", {"m": 3}), ANSWERED,
        ],
        "tools": AGENT[1],
    },
    "responses": {
        "messages": [
            SYSTEM, turn("user", [{"type": "input_text", "text": "Q"}], type="message"),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "R"}]}, turn("assistant", "Wait."),
            {"type": "function_call", "name": "tide", "arguments": json.dumps(ARGUMENTS)},
            {"type": "function_call_output", "output": '{"m": 3}'}, ANSWERED,
        ],
        "functions": [TOOL],
    },
    "anthropic": {
        "system": [{"type": "text", "text": "S"}],
        "messages": [
            ASKED,
            turn("assistant", [{"type": "thinking", "thinking": "R", "signature": "x"},
                               {"type": "text", "text": "Wait."},
                               {"type": "tool_use", "name": "tide", "input": ARGUMENTS}]),
            turn("user", [{"type": "tool_result", "content": [{"type": "text", "text": '{"m": 3}'}]}]), ANSWERED,
        ],
        "tools": [{"name": "tide", "description": "Height", "input_schema": SCHEMA}],
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "S"}],
        "messages": [
            turn("user", [{"text": "Q"}]),
            turn("assistant", [{"reasoningContent": {"reasoningText": {"text": "R"}}}, {"text": "Wait."},
                               {"toolUse": {"name": "tide", "input": ARGUMENTS}}]),
            turn("user", [{"toolResult": {"content": [{"json": {"m": 3}}]}}]), turn("assistant", [{"text": "A"}]),
        ],
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "tide", "description": "Height", "inputSchema": {"json": SCHEMA}}}],
        },
    },
    "gemini": {
        "systemInstruction": {"role": "user", "parts": [{"text": "S"}]},
        "contents": [
            {"role": "user", "parts": [{"text": "Q"}]},
            {"role": "model", "parts": [{"text": "R", "thought": True}, {"text": "Wait."},
                                        {"functionCall": {"name": "tide", "args": ARGUMENTS}}]},
            {"role": "user", "parts": [{"functionResponse": {"response": {"m": 3}}}]},
            {"role": "model", "parts": ["A"]},
        ],
        "tools": [{"functionDeclarations": [TOOL]}],
    },
    "cohere's tools": {
        "messages": [
            SYSTEM, ASKED, CALLED,
            turn("tool", [{"type": "document", "document": {"data": '{"m": 3}', "id": "0"}}]), ANSWERED,
        ],
        "tools": AGENT[1],
    },
    "langchain": {
        "messages": [
            {"type": "system", "content": "S", "tools": json.dumps([TOOL])},
            {"type": "human", "data": {"content": "Q"}},
            {"type": "ai", "content": "Wait."},
            {"type": "ai", "thinking": "R", "tool_calls": [{"name": "tide", "args": ARGUMENTS, "type": "tool_call"}]},
            {"type": "tool", "content": '{"m": 3}'}, {"type": "ai", "content": "A"},
        ],
    },
}  # fmt: skip
PAIR = {"system": "S", "instruction": "Q", "output": "A"}
CHATS = {
    "cohere": {"messages": list(map(turn, ["System", *["User", "Chatbot"] * 2], ["S", "Q0", "A0", "Q", "A"]))},
    "author": {"dialog": [{"author": {"role": m["role"]}, "content": {"parts": [m["content"]]}} for m in CHAT[0]]},
    "unnamed column": {"id": 1, "log": CHAT[0]},
    "named pairs": {"system": "S", "conversation": [{"human": "Q0", "assistant": "A0"}, {"human": "Q", "gpt": "A"}]},
    "xtuner": {"conversation": [{"system": "S", "input": "Q0", "output": "A0"}, {"input": "Q", "output": "A"}]},
    "bare pairs": {"system": "S", "chat": [["Q0", "A0"], ["Q", "A"]], "tools": " "},
    "bare turns": {"system": "S", "dialogue": ["Q0", "A0", "Q", "A"]},
    "history of pairs": PAIR | {"history": [["Q0", "A0"]]},
    "history of turns": PAIR | {"chat_history": CHAT[0][1:3]},
    "history before turns": {"history": [["Q0", "A0"]], "messages": [SYSTEM, ASKED, ANSWERED]},
    "roles in pairs": {"messages": [["system", "S"], ["human", "Q0"], ["ai", "A0"], ["human", "Q"], ["ai", "A"]]},
    "only a history": {"chat_history": CHAT[0]},
    "history with the question": PAIR | {"history": CHAT[0][1:4]},
    "context as turns": PAIR | {"context": CHAT[0][1:3]},
    "text twice": {"messages": [m | {"text": m["content"]} for m in CHAT[0]]},
    "prompt as turns": {"prompt": CHAT[0][:-1], "completion": [ANSWERED]},
}  # fmt: skip


def saved(row, way):
    import pandas

    rows = [row, row]
    if way == "jsonl":
        return write_jsonl("rows.jsonl", rows)
    if way == "one object":
        Path("row.json").write_text(json.dumps(row, indent=1))
        return "row.json"
    if way == "json cells":
        return write_csv("rows.csv", [{k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()}] * 2)
    pandas.DataFrame(rows).to_csv("rows.csv")
    return "rows.csv"


@pytest.mark.parametrize("way", ["jsonl", "one object", "json cells", "pandas"])
@pytest.mark.parametrize("layout", AGENTS | CHATS)
def test_each_layout_is_the_plain_conversation(layout, way):
    found, tally = conversations(saved((AGENTS | CHATS)[layout], way))
    assert found[0][:2] == (AGENT if layout in AGENTS else CHAT)
    assert not tally.unused


def test_messages_that_went_from_parquet_through_pandas_into_cells():
    import pandas

    messages = [ASKED, CALLED, RESULT, turn("assistant", "It's }\n {")]
    pandas.read_parquet(io.BytesIO(pandas.DataFrame([{"messages": messages}]).to_parquet())).to_csv("rows.csv")
    assert "array(" in Path("rows.csv").read_text()
    assert conversations("rows.csv")[0] == [Conversation(messages)]


@pytest.mark.parametrize(
    "cell", ["[1, 2]", "[{'role': 'user', 'name': 'Ann'}]", "[{'role': 'user', 'content': 'x'}] valid?", "{'a': 1}"]
)
def test_any_other_cell_stays_text(cell):
    (found,), _ = conversations(write_csv("rows.csv", [{"prompt": cell, "completion": cell, "history": "Asthma"}]))
    assert found.messages == [turn("user", cell), turn("assistant", cell)]


@pytest.mark.parametrize("flag", [{"loss": False}, {"train": "False"}, {"weight": False}, {"weight": 0.0}, {"mask": 1}])
def test_an_answer_that_is_marked_is_not_learned(flag):
    row = {"messages": [ASKED, ANSWERED | flag, ASKED, ANSWERED | {"loss": True}]}
    (found,), tally = conversations(write_jsonl("rows.jsonl", [row]))
    assert found.messages == [ASKED, ANSWERED | {"weight": 0}, ASKED, ANSWERED] and not tally.unused


def test_a_call_keeps_a_weight_of_its_own():
    messages = [ASKED, ANSWERED, turn("assistant", tool_calls=[CALL], weight=0)]
    assert conversations(write_jsonl("rows.jsonl", [{"messages": messages}]))[0] == [Conversation(messages)]


@pytest.mark.parametrize(
    "block",
    [
        {"video": {"source": {"bytes": "AAAA"}}},
        {"type": "audio_url", "audio_url": {"url": "a.wav"}},
        {"inlineData": {"data": "AAAA"}, "text": "x"},
        {"type": "hologram", "beam": 1},
        {"type": "text", "text": "x", "train": False},
    ],
)
def test_a_block_that_cannot_be_learned_is_refused_with_its_line(block):
    rows = [{"messages": [ASKED, ANSWERED]}, {"messages": [turn("user", [block, {"text": "Q"}]), ANSWERED]}]
    with pytest.raises(finetune.DataError, match="line 2: a (part of a )?turn"):
        conversations(write_jsonl("rows.jsonl", rows))


def test_results_follow_the_order_of_their_calls():
    called = turn("assistant", tool_calls=[CALL | {"id": name} for name in "ab"])
    results = [turn("tool", name, tool_call_id=name) for name in "ba"]
    assert texts(write_jsonl("rows.jsonl", [{"messages": [ASKED, called, *results, ANSWERED]}])) == [
        ("Q", "", "a", "b", "A")
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "response": [ASKED, ANSWERED]},
        {"messages": [ASKED], "response": "A"},
        {"prompt": "Q", "response": {"object": "chat.completion", "choices": [{"message": ANSWERED}]}},
        {"range": "A1:B2", "majorDimension": "ROWS", "values": [["question", "answer"], ["Q", "A"]]},
    ],
)
def test_a_question_and_its_answer_are_each_read_once(row):
    assert texts(write_jsonl("rows.json", [row])) == [("Q", "A")]


@pytest.mark.parametrize("content", [[["1", "Why?", "So", "faq"]], json.dumps([{"q": "Q"}]), [ASKED, ANSWERED]])
def test_json_that_is_no_list_of_rows_is_refused(content):
    with pytest.raises(finetune.DataError, match="not a JSON object|inside a JSON string|one turn"):
        conversations(write_jsonl("rows.json", [content]))


def texts(path, **keys):
    return [tuple(message["content"] for message in each.messages) for each in conversations(path, **keys)[0]]


def test_an_answer_that_is_an_object_is_its_json_with_numbers_as_typed():
    Path("rows.jsonl").write_text('{"q": "Q", "input": NaN, "a": {"crème": [1.50, true, null], "text": "x"}}')
    assert texts("rows.jsonl") == [("Q", '{"crème": [1.50, true, null], "text": "x"}')]


def test_squad_in_both_layouts():
    answers = [{"text": "1820", "answer_start": 3}, {"text": "in 1820", "answer_start": 0}]
    questions = [{"id": "1", "question": "When?", "answers": answers}, {"question": "Who?", "answers": []}]
    nested = {"version": "2", "data": [{"title": "Mill", "paragraphs": [{"context": "In 1820.", "qas": questions}]}]}
    Path("nested.json").write_text(json.dumps(nested))
    flat = [
        {"context": "In 1820.", "question": each["question"], "answers": {"text": [a["text"] for a in each["answers"]]}}
        for each in questions
    ]
    for path in ("nested.json", write_jsonl("flat.jsonl", flat), write_csv("flat.csv", flat)):
        assert texts(path) == [("When?\n\nIn 1820.", "1820")]
        tally = conversations(path)[1]
        assert list(tally.dropped) == ["empty answer"] and any("text" in path for path in tally.unused)


def test_label_studio_takes_the_first_annotation_that_stands():
    def annotation(text, **more):
        return {"result": [{"from_name": "answer", "type": "textarea", "value": {"text": [text]}}], **more}

    tasks = [
        {"data": {"prompt": "Open"}, "annotations": []},
        {"data": {"prompt": "Q"}, "annotations": [annotation("X", was_cancelled=True), annotation("A")]},
    ]
    Path("tasks.json").write_text(json.dumps(tasks))
    assert texts("tasks.json") == [("Q", "A")]
    tally = conversations("tasks.json")[1]
    assert list(tally.dropped) == ["no annotation"] and "annotations.*.result.*.value.text.*" in tally.unused
    paths = {"prompt": "data.prompt", "response": "annotations.0.result.0.value.text.0"}
    assert texts(write_jsonl("one.jsonl", tasks[1:]), **paths) == [("Q", "X")]


def test_a_column_key_may_be_a_path():
    path = write_jsonl("rows.jsonl", [{"Ticket": {"Body Text": "Q", "v1.2": "C"}, "log": '[{"by": "x"}, {"by": "A"}]'}])
    assert texts(path, prompt="ticket.body_text+ticket.v1.2", response="log.-1.by") == [("Q\n\nC", "A")]
    assert texts(path, prompt_template="{ticket.v1.2} {os.name}", response="log.1.by") == [("C {os.name}", "A")]
    with pytest.raises(finetune.DataError, match="Did you mean Ticket.Body Text"):
        texts(path, prompt="ticket.body", response="log.1.by")


@pytest.mark.parametrize("late", [{"input": "C"}, {"Context": "C"}])
def test_a_context_that_first_appears_far_down_is_used(late):
    rows = [{"instruction": "Q", "output": "A"}] * 150
    assert texts(write_jsonl("rows.jsonl", [*rows, rows[0] | late]))[-2:] == [("Q", "A"), ("Q\n\nC", "A")]
