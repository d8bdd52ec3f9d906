"""The label rules, on the real chat templates that trl ships."""

import copy
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import finetune
from finetune.data.read.records import Malformed
from finetune.data.rows.blocks import read_tools
from finetune.data.rows.conversations import Conversation, read_conversation
from finetune.data.rows.scan import Item
from finetune.data.sources import SAMPLE
from finetune.data.tokens import spans as spans_module
from finetune.data.tokens import text as text_module
from finetune.data.tokens.chat import ChatFormat
from finetune.data.tokens.encode import Encoder, Settings
from finetune.data.tokens.spans import Turns
from finetune.data.tokens.text import TextEncoder
from tests import support

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
STOPS = {
    **dict.fromkeys(("llama3", "llama3_1", "llama3_2", "llama3_training"), "<|eot_id|>"),
    **dict.fromkeys(("mistral", "mistral_v2", "mistral_v3", "mistral_training"), "</s>"),
    **dict.fromkeys(("qwen2", "qwen2_5", "qwen3", "qwen3_training", "qwen3_5_think", "phi4", "smollm2"), "<|im_end|>"),
    **dict.fromkeys(("gemma", "gemma3"), "<end_of_turn>"),
    **dict.fromkeys(("phi3", "phi3_5", "phi4_mini"), "<|end|>"),
    "deepseek_r1_distill": "<｜end▁of▁sentence｜>",
}


@cache
def tokenizer_for(name):
    """It adds a BOS to plain text and pads with EOS, the two habits behind most wrong labels."""
    from tokenizers import processors

    from finetune.model.weights.random_init import stand_in_tokenizer

    tokenizer, template = stand_in_tokenizer(), (TEMPLATES / f"{name}.jinja").read_text()
    tokenizer.add_tokens(
        sorted(set(re.findall(r"<[|｜][\w▁]+[|｜]>|<\w+_of_turn>|\[/?INST\]", template))), special_tokens=True
    )
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.chat_template, tokenizer.pad_token = template, tokenizer.eos_token
    return tokenizer


@cache
def encoder_for(name):
    return Encoder(tokenizer_for(name), Settings(4096, 4096))


@cache
def format_for(name):
    return ChatFormat(tokenizer_for(name))


def read_messages(turns):
    return read_conversation(turns).messages


def spans(name, messages, tools=None):
    """For each supervised span: the ids before it, and its text."""
    found = []
    for ids, mask in encoder_for(name).tokenize(Turns(format_for(name), Conversation(messages, tools))).examples:
        found += [
            (ids[: run.start()].tolist(), tokenizer_for(name).decode(ids[run.start() : run.end()].tolist()))
            for run in re.finditer(b"\1+", mask)
        ]
    return found


def conversation(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": content} for index, content in enumerate(contents)]


# An answer that repeats its prompt, or looks like the template's own text, defeats any search for it.
texts = st.lists(
    st.sampled_from(["the", " sea", "assistant", "user", "\n", " ", "é", "1", "."]), min_size=1, max_size=5
)
texts = texts.map("".join).filter(str.strip)


@pytest.mark.parametrize("name", STOPS)
@settings(max_examples=12)
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=3), st.booleans())
def test_each_answer_and_its_stop_token_follow_the_inference_prompt(name, turns, with_system):
    tokenizer, chat = tokenizer_for(name), format_for(name)
    system = [{"role": "system", "content": "SYSTEM"}] * with_system
    messages = conversation(*(text for turn in turns for text in turn))
    found = spans(name, system + messages)
    assert len(found) == len(turns)
    for index, ((before, learned), (_, answer)) in enumerate(zip(found, turns, strict=True)):
        asked = chat.adapt(Conversation(system + messages[: 2 * index + 1])).messages
        assert before == tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        assert re.sub(r"</?think>", "", learned).removesuffix(STOPS[name]).strip() == answer.strip()
        assert learned.endswith(STOPS[name]) and before.count(tokenizer.bos_token_id) <= 1
        assert ("SYSTEM" in tokenizer.decode(before)) == with_system


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill", "llama3"])
@pytest.mark.parametrize("apart", [False, True])
def test_reasoning_survives_a_template_that_rewrites_turns(name, apart):
    messages = conversation(
        "Q1", "<think>\nfirst thought\n</think>\n\nA1", "Q2", "<think>\nsecond thought\n</think>\n\nA2"
    )
    if apart:
        messages[1] = {"role": "assistant", "content": "A1", "reasoning_content": "first thought"}
    (_, first), (_, second) = spans(name, messages)
    assert re.search("(?s)first thought.*</think>.*A1", first) and re.search("(?s)second thought.*A2", second)


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "qwen3", "mistral_v3", "gemma", "phi3"])
def test_tool_calls_are_learned_and_their_results_are_not(name):
    call = {"id": "call12345", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = read_messages([
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "RESULT", "tool_call_id": "call12345"},
        {"role": "assistant", "content": "Yes"},
    ])  # fmt: skip
    (before, called), (context, answered) = spans(
        name, messages, read_tools([{"name": "weather", "description": "FORECASTS"}])
    )
    assert '"city": "Oslo"' in called and "RESULT" not in called + answered and "Yes" in answered
    assert "FORECASTS" in tokenizer_for(name).decode(before) and "RESULT" in tokenizer_for(name).decode(context)


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "qwen3", "gemma", "gptoss", "deepseek_r1_distill"])
def test_reasoning_on_a_call_is_learned_once(name):
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Cork"}}}
    called = {"role": "assistant", "content": "", "reasoning_content": "REASON", "tool_calls": [call]}
    ((_, learned),) = spans(name, [*conversation("Q"), called])
    assert re.search("(?s)REASON.*Cork", learned) and learned.count("REASON") == 1
    assert ("</think>" in learned) == (name != "gptoss")  # which has a channel for it


def encoded(name, messages, tools=None):
    return encoder_for(name).encode([Item((0, 1), Conversation(messages, tools))])


@pytest.mark.parametrize("name", ["llama3", "qwen2_5", "mistral", "gemma", "phi3", "smollm2"])
def test_a_prompt_that_has_the_template_is_not_wrapped_again(name):
    chat, bos = format_for(name), tokenizer_for(name).bos_token
    prompt, clean = chat.prompt(conversation("Why?")), encoded(name, conversation("Why?", "So."))
    answer = tokenizer_for(name).decode([token for token, kept in zip(clean.ids, clean.mask, strict=True) if kept])
    for typed in (prompt, prompt.strip(), prompt.removeprefix(bos)):
        found = encoded(name, conversation(typed, answer))
        assert (found.ids, found.mask, found.tally.control_tokens) == (clean.ids, clean.mask, {})
        assert chat.prompt(conversation(typed)) == prompt
    as_text = encoder_for(name).encode([Item((0, 1), prompt + answer)]).tally
    assert (as_text.templated, as_text.control_tokens) == (1, {})
    assert chat.preformatted(conversation(f"What is {prompt}?")) is None


def test_a_header_that_is_missing_or_in_the_answer_moves_to_the_prompt():
    clean = encoded("qwen2_5", conversation("Why?", "So."))
    asked, header, _ = format_for("qwen2_5").prompt(conversation("Why?")).partition("<|im_start|>assistant\n")
    for answer in ("So.", f"{header}So.<|im_end|>\n"):
        found = encoded("qwen2_5", conversation(asked, answer))
        assert (found.ids, found.mask) == (clean.ids, clean.mask)
    assert encoded("llama3", conversation(asked, "So.")).tally.foreign_templates


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "llama3", "gemma", "gptoss", "phi3", "deepseek_r1_distill"])
def test_a_cell_stays_text_whatever_token_it_spells(name):
    tokenizer = tokenizer_for(name)
    control = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
    spelt = " ".join(tokenizer.convert_ids_to_tokens(control))
    answer = f"Write </think> or {spelt} to end it."
    found, clean = encoded(name, conversation(f"Is {spelt} one?", answer)), encoded(name, conversation("Why?", "So."))
    assert [each for each in found.ids if each in control] == [each for each in clean.ids if each in control]
    text = tokenizer.decode(found.ids.tolist())
    assert f"Is {spelt} one?" in text and answer in text


def test_what_a_template_leaves_out_is_reported():
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Cork"}}}
    messages = [{"role": "user", "content": "Q", "name": "Quilliam"}, {"role": "assistant", "content": "Looking."}]
    messages[1]["tool_calls"] = [call]
    assert set(encoded("llama3_1", messages).tally.left_out_by_template) == {
        "name of a user turn",
        "content of an assistant turn",
    }


@pytest.mark.parametrize("name", ["llama3", "qwen3", "mistral", "gemma", "numbered"])
def test_a_long_chat_gives_the_same_turns_from_a_linear_amount_of_rendering(name, monkeypatch):
    tokenizer = copy.deepcopy(tokenizer_for("llama3" if name == "numbered" else name))
    if name == "numbered":
        tokenizer.chat_template = "{% for m in messages %}{{ loop.index }}:{{ m.content }}</s>{% endfor %}"
        tokenizer.chat_template += "{{ (messages | length + 1) ~ ':' if add_generation_prompt }}"
    chat, sizes = ChatFormat(tokenizer), []
    monkeypatch.setattr(chat, "render", lambda *a, _=chat.render, **k: (sizes.append(len(a[0])), _(*a, **k))[1])
    chat_of = lambda count: Conversation(conversation(*map(str, range(2 * count))))  # noqa: E731
    spliced = list(Turns(chat, chat_of(70)))
    if name in ("llama3", "mistral", "gemma"):  # the others make each answer an example, or cannot be spliced
        sizes.clear()
        assert len(list(Turns(chat, chat_of(600)))) == 600 and sum(sizes) < 30 * 600
    monkeypatch.setattr(spans_module, "_FEW_ANSWERS", 1000)
    assert spliced == list(Turns(chat, chat_of(70)))


@pytest.mark.parametrize("name", ["llama3", "qwen3"])
def test_past_the_limit_a_chat_is_only_measured(name):
    chat = Conversation(conversation(*(f"the sea {number}" for number in range(100))))
    whole, cut = (
        Encoder(tokenizer_for(name), Settings(limit, limit)).encode([Item((0, 1), chat)]) for limit in (10_000, 200)
    )
    assert cut.ids[:200] == whole.ids[:200] and cut.tally.longest == whole.tally.longest
    turns = Turns(format_for(name), chat)
    assert len(Encoder(tokenizer_for(name), Settings(200, 200)).tokenize(turns).texts) < 30


def test_long_text_in_pieces_gives_the_ids_of_the_whole(monkeypatch):
    monkeypatch.setattr(text_module, "_PIECE", 300)
    text, tokenizer = SAMPLE.read_text(), tokenizer_for("llama3")
    assert TextEncoder(tokenizer).ids(text).tolist() == tokenizer.encode(text, add_special_tokens=False)


def test_no_token_is_doubled():
    assert spans("smollm2", conversation("Q", "A<|im_end|>"))[0][1] == "A<|im_end|>"
    encoded = encoder_for("llama3").encode([Item((0, 1), "sea"), Item((0, 2), "<s>sea</s>")])
    assert tokenizer_for("llama3").decode(list(encoded.ids)) == "<s>sea</s>" * 2


def test_a_turn_of_weight_zero_is_context_only():
    messages = conversation("Q1", "BAD", "Q2", "GOOD")
    messages[1]["weight"] = 0
    assert [learned for _, learned in spans("qwen2_5", read_messages(messages))] == ["GOOD<|im_end|>"]


def test_a_conversation_that_the_template_refuses_is_a_bad_row():
    messages = [*conversation("Q"), *conversation("Q", "A")]
    with pytest.raises(Malformed, match="alternate"):
        spans("gemma", messages)
    overrides = support.settings(data__path=None, model__chat_template=str(TEMPLATES / "gemma.jinja"))
    with pytest.raises(finetune.DataError, match="line 2: the chat template refuses"):
        finetune.data(data=[conversation("Q", "A"), messages], overrides=overrides)


@pytest.mark.fires("text_on_chat_model")
def test_text_on_an_instruct_model_is_pointed_out(tmp_path):
    import shutil

    shutil.copytree(support.tiny(), "instruct")
    shutil.copy(TEMPLATES / "mistral.jinja", "instruct/chat_template.jinja")
    report = finetune.data(data=["Q: x A: y"], overrides={"model.name": "instruct"})
    assert [finding.guard for finding in report.findings] == ["text_on_chat_model"]
    assert "`question`" in report.findings[0].fix and "INST" not in str(report)
