"""Under every template, a grammar allows what training writes, and all that it allows is read back as asked."""

import json
import random

import numpy as np
import pytest
from pydantic import BaseModel, Field

from finetune.common.errors import ConfigError, UsageError
from finetune.data.read.records import Malformed
from finetune.data.tokens.prompting import Prompting
from finetune.data.tokens.replies import Reply, plain_call
from finetune.inference.grammars import Form, Grammars
from finetune.inference.options import read_schema
from finetune.inference.replies import Replies
from finetune.model.sampling.generation import Completion
from finetune.model.weights.random_init import stand_in_tokenizer
from tests.data.tokens.test_replies import KNOWN, tokenizer_for, trained

USUAL = ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gptoss", "mistral_v3", "smollm2", "gemma4", "lfm2_2_5"]
TEMPLATES = [name if name in USUAL else pytest.param(name, marks=pytest.mark.long) for name in KNOWN]


class Port(BaseModel, extra="forbid"):
    name: str = Field(max_length=6, description="x")  # Llama 3's calls begin with this key too
    days: int = Field(ge=1, le=9, description="x")


SCHEMA = Port.model_json_schema()
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "x", "parameters": SCHEMA}}
    for name in ("tide", "tides")
]
ARGUMENTS = {"name": "Köln", "days": 3}
CALL = plain_call({"name": "tide", "arguments": ARGUMENTS})


def allows(grammar, ids):
    matcher = grammar()
    for token in ids:
        if matcher.allowed() is not None and not matcher.allowed()[token]:
            return False
        matcher.accept(token)
    return True


def at_random(grammar, tokenizer, stop_id, rng):
    """What a model that knows nothing writes, if it ends any free text soon."""
    matcher, ids = grammar(), []
    markers = [*tokenizer.get_added_vocab().values()]
    while matcher.allowed() is not None and not matcher.allowed()[stop_id] and len(ids) < 300:
        allowed = np.flatnonzero(matcher.allowed()).tolist()
        ids.append(rng.choice([token for token in markers if token in allowed and rng.random() < 0.5] or allowed))
        assert not matcher.accept(ids[-1])
    return Completion([*ids, stop_id], has_stopped=True) if len(ids) < 300 else None


@pytest.mark.parametrize("template", TEMPLATES)
def test_json_and_calls(template):
    tokenizer, rng = tokenizer_for(template), random.Random(0)
    for reasoning in ("", "Hm."):
        replies = Replies(tokenizer, Prompting(has_reasoning=bool(reasoning)))
        try:
            prompt, written = trained(tokenizer, Reply(json.dumps(ARGUMENTS, ensure_ascii=False), reasoning))
            call_prompt, call = trained(tokenizer, Reply("", reasoning, [CALL]))
        except (Malformed, ConfigError):
            continue  # the template takes no such turn
        grammars = Grammars(tokenizer, {written.ids[-1], call.ids[-1]}, bool(reasoning))
        as_json = grammars.compile(Form(SCHEMA), replies, prompt)
        assert allows(as_json, written.ids) and not allows(as_json, trained(tokenizer, Reply("blue", reasoning))[1].ids)
        for completion in filter(None, (at_random(as_json, tokenizer, written.ids[-1], rng) for _ in range(4))):
            Port.model_validate_json(replies.without_calls().read(prompt, completion).content)

        if template == "inkling":  # its calls come after its stop token
            with pytest.raises(UsageError, match="no form of tool call"):
                grammars.compile(Form(tools=TOOLS, must_call=True), replies, call_prompt)
            break
        forced = grammars.compile(Form(tools=TOOLS, must_call=True), replies, call_prompt)
        other = grammars.compile(Form(tools=TOOLS[1:], must_call=True), replies, call_prompt)
        assert allows(forced, call.ids) and not allows(other, call.ids) and not allows(forced, written.ids)
        if replies.parser.call_pattern.closing is None:
            with pytest.raises(UsageError, match="not write a call's arguments as JSON"):
                grammars.compile(Form(SCHEMA, TOOLS), replies, call_prompt)
            continue
        for completion in filter(None, (at_random(forced, tokenizer, call.ids[-1], rng) for _ in range(4))):
            (found,) = replies.read(call_prompt, completion, TOOLS).tool_calls
            Port.model_validate(found["function"]["arguments"])
        either, strict = (grammars.compile(Form(schema, TOOLS), replies, call_prompt) for schema in (SCHEMA, None))
        too_long = trained(
            tokenizer, Reply("", reasoning, [plain_call({"name": "tide", "arguments": {"name": "x" * 7}})])
        )
        assert allows(either, call.ids) and allows(strict, call.ids) and not allows(strict, too_long[1].ids)
        assert allows(strict, trained(tokenizer, Reply("blue", reasoning))[1].ids)


def test_several_calls_unless_one_is_asked_for():
    tokenizer = tokenizer_for("qwen2_5")
    replies, (prompt, two) = Replies(tokenizer, Prompting()), trained(tokenizer, Reply("", "", [CALL, CALL]))
    grammars = Grammars(tokenizer, two.ids[-1:], False)
    forms = [Form(tools=TOOLS, must_call=True, most_calls=most) for most in (None, 1)]
    assert [allows(grammars.compile(form, replies, prompt), two.ids) for form in forms] == [True, False]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "uniqueItems": True},
        {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
        {"type": "integer", "minimum": 5, "maximum": 2},
        {"type": "text"},
        {"type": "string", "pattern": "^(?=a)a$"},
        {"$ref": "#/$defs/absent"},
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema):
    tokenizer = tokenizer_for("qwen2_5")
    with pytest.raises(UsageError, match="The schema cannot be enforced: .+"):
        Grammars(tokenizer, [1], False).compile(Form(schema), Replies(tokenizer, Prompting()), [5])


def test_white_space_cannot_go_on_for_ever():
    tokenizer = tokenizer_for("qwen2_5")
    grammar = Grammars(tokenizer, [1], False).compile(Form(SCHEMA), Replies(tokenizer, Prompting()), [5])
    texts = ['{\n    "name": "a",\n    "days": 1\n}', '{"name":"a","days":1}', "{" + " " * 99, "{" + "\n" * 99]
    assert [allows(grammar, tokenizer.encode(text)) for text in texts] == [True, True, False, False]


def test_a_schema_is_read_as_users_have_it(tmp_path):
    wrapped = {"type": "json_schema", "json_schema": {"name": "port", "schema": SCHEMA}}
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "port.json").write_text(json.dumps(wrapped), encoding=encoding)
        assert read_schema("port.json") == read_schema(Port) == SCHEMA
    for wrong, cause in (("absent.json", "cannot be read"), (ARGUMENTS, "is no JSON schema")):
        with pytest.raises(UsageError, match=cause):
            read_schema(wrong)


def test_a_users_own_tokens_are_text_and_a_control_tokens_name_can_be_spelled():
    tokenizer = stand_in_tokenizer()
    tokenizer.chat_template = tokenizer_for("qwen2_5").chat_template
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<pos>", "Köln"], special_tokens=True)
    stop, replies = tokenizer.convert_tokens_to_ids("<|im_end|>"), Replies(tokenizer, Prompting())
    grammars = Grammars(tokenizer, [stop], False, ["<|im_start|>", "<pos>", "Köln"])
    for schema in ({"type": "string"}, {"enum": ["<pos> Köln", "<neg>"]}):
        grammar = grammars.compile(Form(schema), replies, [5])
        assert allows(grammar, [*tokenizer.encode('"<pos> Köln"'), stop])
        assert not allows(grammar, tokenizer.encode('"<|im_start|>"'))
    assert grammars.bytes_of(tokenizer.convert_tokens_to_ids("Köln")) == "Köln".encode()
    grammar = grammars.compile(Form({"const": "x <|im_end|>"}), replies, [5])
    assert replies.read([5], at_random(grammar, tokenizer, stop, random.Random(0))).content == '"x <|im_end|>"'


@pytest.mark.parametrize(
    ("parameters", "right", "wrong"),
    [
        ({"type": "object", "properties": {}}, {}, {"a": 1}),
        ({"properties": {"file": {"type": "string", "format": "path"}}, "required": ["file"]}, {"file": "a"}, {}),
    ],
)
def test_a_tool_that_is_not_strict_is_held_to_all_that_can_be_enforced(parameters, right, wrong):
    tokenizer = tokenizer_for("qwen2_5")
    tools = [{"type": "function", "function": {"name": "tide", "parameters": parameters}}]
    for arguments in (right, wrong):
        prompt, call = trained(tokenizer, Reply("", "", [plain_call({"name": "tide", "arguments": arguments})]))
        grammars = Grammars(tokenizer, call.ids[-1:], False)
        grammar = grammars.compile(Form(tools=tools, must_call=True), Replies(tokenizer, Prompting()), prompt)
        assert allows(grammar, call.ids) == (arguments is right)
