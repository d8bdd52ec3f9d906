"""The round trip: whatever training writes of an answer, under any template, is read back as that answer."""

import copy
import json
import re
from contextlib import suppress
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.data.read.records import Malformed
from finetune.data.rows.conversations import Conversation
from finetune.data.tokens.chat import ChatFormat
from finetune.data.tokens.encode import Encoder, Settings
from finetune.data.tokens.prompting import Prompting, with_preamble
from finetune.data.tokens.replies import Reply, plain_call
from finetune.data.tokens.spans import Turns
from finetune.inference.replies import Replies, ReplyStream
from finetune.model.sampling.generation import Completion
from finetune.model.weights.random_init import stand_in_tokenizer
from tests.data.tokens.test_labels import TEMPLATES

PROPERTIES = {"port": "string", "zip": "string", "days": "integer", "exact": "boolean", "skip": "array"}
SCHEMA = {name: {"type": kind, "description": name} for name, kind in PROPERTIES.items()}
SCHEMA["skip"]["items"] = {"type": "string"}
PARAMETERS = {"type": "object", "properties": SCHEMA, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High water.", "parameters": PARAMETERS}}]
ARGUMENTS = {"port": "Köln, Süd", "zip": "75001", "days": 3, "exact": True, "skip": ["Mon", "Tue"]}
CALL, OTHER = (plain_call({"name": "tide", "arguments": each}) for each in (ARGUMENTS, {"port": "Hull"}))
REPLIES = [
    Reply("blue"),
    Reply("Ça va ? Oui , bien !\n\n- <b>x</b> {1}"),
    Reply("blue", "Hm, the sky.\nIt is day."),
    Reply("", "", [CALL]),
    Reply("", "It needs the table.", [CALL]),
    Reply("", "", [CALL, OTHER]),
]
CHANNELS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>blue"
HALF_A_CALL = '<tool_call>\n{"name": "tide", "arguments": {"po'
USER = {"role": "user", "content": "Sky?"}
# These take only lists of blocks, which stock readers must give them too. tests/images has those.
FOR_IMAGES = ("idefics2", "idefics3", "llava_next", "smolvlm")
KNOWN = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.startswith(FOR_IMAGES))
KNOWN = [name for name in KNOWN if "training" not in name]


@cache
def tokenizer_for(name):
    tokenizer, template = stand_in_tokenizer(), (TEMPLATES / f"{name}.jinja").read_text()
    tokens = re.findall(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<\w+_of_turn>|</assistant>|\[/?[A-Z_]{4,}\]", template)
    tokenizer.add_tokens(sorted(set(tokens)), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def trained(tokenizer, reply, options=None):
    """The prompt's ids, and the completion of a model that has memorized this answer."""
    message = copy.deepcopy(reply.as_message())
    for call in message.get("tool_calls", ()):
        call["id"] = "abcdefghi"
    conversation = Conversation([USER, message], TOOLS if reply.tool_calls else None, options)
    encoder = Encoder(tokenizer, Settings(100_000, 100_000))
    ((ids, mask),) = encoder.tokenize(Turns(ChatFormat(tokenizer), conversation)).examples
    return ids[: mask.index(1)].tolist(), Completion(ids[mask.index(1) :].tolist(), has_stopped=True)


def streamed(replies, prompt, completion):
    stream, ids = ReplyStream(replies, prompt, tools=TOOLS), completion.ids
    deltas = [stream.read(Completion(ids[:count]), False) for count in range(1, len(ids))]
    deltas.append(stream.read(completion, True))
    content, reasoning = ("".join(delta[field] for delta in deltas) for field in (0, 1))
    return Reply(content, reasoning, [call for delta in deltas for call in delta.tool_calls])


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.slow
def test_what_is_trained_is_read_back(name):
    tokenizer = tokenizer_for(name)
    replies, tried = Replies(tokenizer, Prompting(has_reasoning=True)), 0
    for reply in REPLIES:
        for options in (None, {"enable_thinking": False}):
            with suppress(Malformed):  # such as two calls, where the template takes one
                prompt, completion = trained(tokenizer, reply, options)
                if "Hull" in json.dumps(reply.tool_calls) and "Hull" not in tokenizer.decode(completion.ids):
                    continue  # training says that the template leaves it out
                assert replies.read(prompt, completion, TOOLS) == reply, tokenizer.decode(completion.ids)
                assert streamed(replies, prompt, completion) == reply, tokenizer.decode(completion.ids)
                tried += 1
    assert tried >= 10


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.slow
def test_stock_transformers_builds_the_trained_prompt_from_the_users_turn(name):
    tokenizer, system = tokenizer_for(name), 'Say "yes" \\n or {{ no }},\r\n\tin Köln {% raw %} 🙂'
    options = {"enable_thinking": False}
    template = with_preamble(tokenizer, Prompting(system=system, template_options=options, has_tools=True))
    called = {"role": "assistant", "content": "", "tool_calls": [CALL | {"id": "abcdefghi"}]}
    result = {"role": "tool", "content": "06:10", "tool_call_id": "abcdefghi", "name": "tide"}
    own = {"role": "system", "content": "Be kind."}
    for messages, tools in (([USER], None), ([own, USER], None), ([USER], TOOLS), ([USER, called, result], TOOLS)):
        in_file = messages if own in messages else [{"role": "system", "content": system}, *messages]
        answered = Conversation([*in_file, {"role": "assistant", "content": "So."}], tools, options)
        turns = Turns(ChatFormat(tokenizer), answered)
        stock = tokenizer.apply_chat_template(
            messages, tools, chat_template=template, add_generation_prompt=True, tokenize=False
        )
        assert stock == turns.whole(turns.places[-1]).context


@given(st.dictionaries(st.sampled_from(["port", "zip"]), st.text(st.sampled_from("a1 {}\",:'\\é"), max_size=8)))
@pytest.mark.slow
def test_any_text_comes_back_as_an_argument(arguments):
    reply = Reply("Let me see.", "", [plain_call({"name": "tide", "arguments": arguments})])
    for name in ("qwen3", "qwen3_coder", "glm4_7", "mistral_large_4", "smollm2"):
        assert replies_for(name).read(*trained(tokenizer_for(name), reply), TOOLS) == reply


@cache
def replies_for(name):
    return Replies(tokenizer_for(name), Prompting())


@pytest.mark.parametrize(
    ("name", "text", "has_stopped", "reply"),
    [
        ("gptoss", CHANNELS, True, Reply("blue", "hm")),
        ("qwen3", "<think>\nhm, the", False, Reply("", "hm, the")),
        ("qwen3", HALF_A_CALL, False, Reply(HALF_A_CALL)),
        ("smollm2", "<think>hm</think> 4", True, Reply("<think>hm</think> 4")),
    ],
    ids=["its own channels", "cut off in thought", "a broken call stays text", "tags that the template does not know"],
)  # fmt: skip
def test_what_models_write_by_themselves(name, text, has_stopped, reply):
    assert replies_for(name).parse([], text, has_stopped) == reply


@pytest.mark.parametrize("name", ["qwen3", "mistral_large_4"])
def test_a_response_template_is_used_only_if_it_reads_what_is_trained(name, monkeypatch):
    from transformers.utils.chat_parsing import response_parser
    from trl.chat_template_utils import qwen3_template

    tokenizer = copy.deepcopy(tokenizer_for(name))
    tokenizer.response_template = qwen3_template
    replies, used, parse = Replies(tokenizer, Prompting()), [], response_parser.parse_response
    monkeypatch.setattr(response_parser, "parse_response", lambda *a, **k: used.append(1) or parse(*a, **k))
    assert [replies.read(*trained(tokenizer, reply), TOOLS) for reply in REPLIES] == REPLIES
    assert bool(used) == (name == "qwen3")
