"""The server, through OpenAI's own client."""

import json
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Literal
from urllib.request import urlopen

import openai
import pytest
import torch
from pydantic import BaseModel

import finetune
from finetune.cli.main import main
from finetune.data.tokens.prompting import Prompting, with_preamble
from finetune.model.sampling import sampler
from finetune.serving import batcher, models
from tests.support import start, tiny, wait_for, write_csv
from tests.trained import FACTS, memorised, train

pytestmark = pytest.mark.usefixtures("inline")
SEA = [{"role": "user", "content": FACTS[0]["q"]}]
UNIQUE = {"type": "array", "uniqueItems": True}


class Tide(BaseModel):
    port: Literal["Hull", "Köln"]
    is_high: bool


TOOLS = [openai.pydantic_function_tool(Tide, name=name) for name in ("tide", "flood")]


def client_of(url, key="none"):
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0)


def test_openais_client_gets_what_generate_gives():
    run = memorised()
    with finetune.serve(run, port=0, background=True) as server:
        client = client_of(server.url)

        def chat(messages=SEA, **options):
            return client.chat.completions.create(model="run", messages=messages, **options)

        assert [model.id for model in client.models.list()] == ["run", "base"]
        whole = chat(tool_choice="none", user="Ann", extra_body={"top_k": 0})
        assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == ("blue water", "stop")
        *chunks, last = chat(stream=True, stream_options={"include_usage": True})
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "blue water" and last.usage == whole.usage
        short = chat(max_completion_tokens=2)
        assert (short.choices[0].finish_reason, short.usage.total_tokens) == ("length", whole.usage.prompt_tokens + 2)
        assert "".join(chunk.choices[0].delta.content for chunk in chat(stop=["e wat", "zz"], stream=True)) == "blu"
        blocks = [
            {"role": "developer", "content": "Be {{ brief }}."},
            {"role": "user", "content": [{"type": "text", "text": SEA[0]["content"]}]},
        ]
        assert chat(blocks).usage == whole.usage

        sampled = {"temperature": 3, "top_p": 0.9, "seed": 7}
        first, second = (choice.message.content for choice in chat(n=2, max_tokens=9, **sampled).choices)
        assert first == run.generate(SEA, max_new_tokens=9, **sampled) != second
        prompt = run.load()[1].apply_chat_template(
            blocks[:0] + [{"role": "system", "content": "Be {{ brief }}."}, *SEA],
            tokenize=False,
            add_generation_prompt=True,
        )
        assert client.completions.create(model="run", prompt=prompt).choices[0].text == "blue water"

        with ThreadPoolExecutor(20) as pool:
            asked = [[{"role": "user", "content": FACTS[place % 2]["q"]}] for place in range(20)]
            assert [each.choices[0].message.content for each in pool.map(chat, asked)] == ["blue water", "Paris"] * 10

        image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
        wrong = [
            {"messages": []},
            {"messages": image},
            {"temperature": -1},
            {"max_tokens": 0},
            {"frequency_penalty": 3},
            {"logit_bias": {"99999": 1}},
            {"top_logprobs": 2},
            {"tools": [{}]},
            {"tools": [{"type": "function", "function": {"name": "get weather"}}]},
            {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}},
            {"response_format": {"json_schema": {"schema": {"type": "object"}}}},
            {"tool_choice": "required"},
            {"tools": [{"type": "function", "function": {}}]},
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}},
            {"response_format": {"type": "json_schema"}},
            {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": UNIQUE}}},
            {"extra_body": {"min_p": 0.5}},
            {"messages": [{"role": "user", "content": "sea " * 600}]},
        ]
        for options in wrong:
            with pytest.raises(openai.BadRequestError) as refusal:
                chat(**options)
            assert refusal.value.type == "invalid_request_error" and refusal.value.body["message"]
        with pytest.raises(openai.APIStatusError, match="413"):
            chat([{"role": "user", "content": "x" * 2**20}])
        with pytest.raises(openai.PermissionDeniedError):
            chat(extra_headers={"Host": "elsewhere.example"})
        with pytest.raises(finetune.UsageError, match="cannot be used"):
            finetune.serve(run, port=client.base_url.port)


def test_a_request_joins_one_that_is_under_way_and_changes_nothing_in_it(monkeypatch):
    with finetune.serve(train(train__max_steps=1), port=0, background=True) as server:
        create = partial(
            client_of(server.url).chat.completions.create, model="run", messages=SEA, temperature=1, seed=1
        )
        alone, rows, choose = create(max_tokens=60), [], sampler.next_tokens
        # Each token takes long enough for the second request to arrive.
        monkeypatch.setattr(
            sampler, "next_tokens", lambda *args: (rows.append(len(args[0])), time.sleep(0.03), choose(*args))[2]
        )
        stream = create(max_tokens=60, stream=True)
        first = next(stream)
        create(max_tokens=2)
        text = "".join(chunk.choices[0].delta.content for chunk in (first, *stream))
        assert text == alone.choices[0].message.content and rows.count(2) == 2 and len(rows) == 60


def test_a_client_that_leaves_is_not_answered_further_and_a_full_queue_refuses(monkeypatch):
    with finetune.serve(memorised(), port=0, background=True) as server:
        gate, tickets, choose, submit = threading.Event(), [], sampler.next_tokens, batcher.Batcher.submit
        steps = []
        monkeypatch.setattr(sampler, "next_tokens", lambda *args: (steps.append(1), gate.wait(60), choose(*args))[2])
        monkeypatch.setattr(batcher.Batcher, "submit", lambda self, new: (tickets.extend(new), submit(self, new))[1])
        monkeypatch.setattr(batcher, "MOST_WAITING", 1)
        create = client_of(server.url).chat.completions.create
        stream = create(model="run", messages=SEA, stream=True)
        wait_for(lambda: steps, 30)
        with pytest.raises(openai.APITimeoutError):
            create(model="run", messages=SEA, timeout=0.5)
        with pytest.raises(openai.RateLimitError):
            create(model="run", messages=SEA)
        stream.close()
        wait_for(lambda: tickets[0].is_cancelled and tickets[1].is_cancelled, 30)
        monkeypatch.setattr(batcher, "MOST_WAITING", 2)
        gate.set()
        assert create(model="run", messages=SEA).usage.completion_tokens == len(steps) - 1


def test_the_command_asks_for_its_key_and_ends_on_a_signal(monkeypatch):
    monkeypatch.delenv("FINETUNE_API_KEY", raising=False)
    with pytest.raises(finetune.UsageError, match="FINETUNE_API_KEY"):  # before any socket is opened
        finetune.serve(memorised(), host="0.0.0.0")
    process = start("serve", "run/checkpoints/step-40", "--port", 0, env={"FINETUNE_API_KEY": "open sesame"})
    try:
        url = process.stdout.readline().split(" at ")[1].split(". ")[0]
        assert url.startswith("http://127.0.0.1:")
        with pytest.raises(openai.AuthenticationError):
            client_of(url).models.list()
        assert json.load(urlopen(url.removesuffix("v1") + "health")) == {"status": "ok"}
        answer = client_of(url, "open sesame").chat.completions.create(model="any", messages=SEA)
        assert (answer.model, answer.choices[0].message.content) == ("run-step-40", "blue water")
    finally:
        process.send_signal(signal.SIGTERM)
    assert "Traceback" not in process.communicate(timeout=30)[1] and process.returncode == 143


def test_a_model_that_knows_nothing_is_held_to_schemas_and_to_tools(capsys):
    run = train(model__chat_template="chatml", model__name=tiny(max_position_embeddings=2048), train__max_steps=1)
    with finetune.serve(run, port=0, background=True) as server:
        chats = client_of(server.url).chat.completions
        asked = {"model": "run", "messages": SEA, "temperature": 1, "seed": 3}
        parsed = chats.parse(**asked, response_format=Tide, n=8)
        assert {choice.message.parsed.port for choice in parsed.choices} == {"Hull", "Köln"}
        closing = {str(run.load()[1].convert_tokens_to_ids(each)): 6 for each in '}":'}
        any_object = chats.create(**asked, response_format={"type": "json_object"}, logit_bias=closing)
        assert isinstance(json.loads(any_object.choices[0].message.content), dict)

        going_on = {str(run.load()[1].encode("\n")[-1]): 1}
        with chats.stream(**asked, tools=TOOLS, tool_choice="required", n=6, logit_bias=going_on) as stream:
            choices = stream.get_final_completion().choices
        several = max((choice.message.tool_calls for choice in choices), key=len)
        assert {choice.finish_reason for choice in choices} == {"tool_calls"}
        assert len({call.id for call in several}) == len(several) > 1
        assert all(isinstance(call.function.parsed_arguments, Tide) for call in several)
        named = {"type": "function", "function": {"name": "flood"}}
        for choice in chats.parse(**asked, tools=TOOLS, tool_choice=named, n=4).choices:
            (call,) = choice.message.tool_calls
            assert call.function.name == "flood"

        # The client's own message goes back, and stock transformers builds a prompt of the same length.
        result = {"role": "tool", "tool_call_id": call.id, "content": "06:10"}
        after = chats.create(model="run", messages=[*SEA, choice.message, result], tools=TOOLS, max_tokens=1)
        function = {"name": "flood", "arguments": json.loads(call.function.arguments)}
        called = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
        prompt = with_tools(run).apply_chat_template([*SEA, called, result], TOOLS, add_generation_prompt=True)
        assert after.usage.prompt_tokens == len(prompt["input_ids"])

    Path("tide.json").write_text(json.dumps(Tide.model_json_schema() | {"additionalProperties": False}))
    command = ["predict", "run", f"data.path={write_csv('new.csv', FACTS)}", "data.prompt=q", "--to", "out.jsonl"]
    assert main([*command, "--schema", "tide.json"]) == 0
    lines = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert len([Tide.model_validate_json(line["prediction"]) for line in lines]) == 2
    with pytest.raises(finetune.UsageError, match="uniqueItems"):
        finetune.predict(run, data="new.csv", to="other.jsonl", overrides={"data.prompt": "q"}, schema=UNIQUE)


def with_tools(run):
    tokenizer = run.load()[1]
    tokenizer.chat_template = with_preamble(tokenizer, Prompting(has_tools=True))
    return tokenizer


def test_logprobs_are_the_stock_models():
    run = memorised(data__path=write_csv("own.csv", [{"q": SEA[0]["content"], "a": "Köln 🙂"}, FACTS[1]]))
    model, tokenizer = run.load()
    prompt = tokenizer.apply_chat_template(SEA, add_generation_prompt=True)["input_ids"]
    ids = tokenizer.encode("Köln 🙂", add_special_tokens=False)
    expected = model(input_ids=torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1).topk(3)
    with finetune.serve(run, port=0, background=True) as server:
        client, options = client_of(server.url), {"messages": SEA, "logprobs": True, "top_logprobs": 3}
        with client.chat.completions.stream(model="run", **options) as stream:
            streamed = stream.get_final_completion()
        for answer in (client.chat.completions.create(model="run", **options), streamed):
            tokens = answer.choices[0].logprobs.content[: len(ids)]
            assert bytes(byte for token in tokens for byte in token.bytes).decode() == "Köln 🙂"
            found = torch.tensor([[each.logprob for each in token.top_logprobs] for token in tokens])
            torch.testing.assert_close(found, expected.values, atol=1e-3, rtol=0)
            assert [token.logprob for token in tokens] == pytest.approx(found[:, 0].tolist())
        plain = client.completions.create(model="run", prompt=tokenizer.decode(prompt), logprobs=0).choices[0].logprobs
        assert plain.token_logprobs[: len(ids)] == pytest.approx(expected.values[:, 0].tolist(), abs=1e-3)
        assert plain.text_offset[:3] == [0, 1, 2]


def test_adapters_share_a_base_and_each_of_200_mixed_requests_gets_what_it_gets_alone(monkeypatch):
    keys = {"method": "qlora", "train__max_steps": 8}
    runs = {
        "a/run": memorised(output="a/run", **keys),
        "b/run": memorised(output="b/run", model__new_tokens="<|yes|>", lora__dora=True, **keys),
    }
    served, batcher_of = [], batcher.Batcher.__init__
    monkeypatch.setattr(
        batcher.Batcher, "__init__", lambda self, each: (served.extend(each), batcher_of(self, each))[1]
    )
    monkeypatch.setattr(models, "USUAL_LENGTH", 16)  # so that pages are used again
    rng = random.Random(0)
    kinds = [{}, {"temperature": 1}, {"temperature": 1, "top_p": 0.8, "presence_penalty": 1}, {"logprobs": True}]
    kinds.append({"temperature": 1, "response_format": {"type": "json_object"}})
    distinct = [
        {
            "model": rng.choice([*runs, "base"]),
            "messages": [{"role": "user", "content": "the sea " * rng.randint(1, 40)}],
            "max_tokens": rng.randint(2, 16),
            "seed": place,
            **kinds[place % 5],
        }
        for place in range(40)
    ]
    with finetune.serve(*runs.values(), port=0, background=True) as server:
        create = client_of(server.url).chat.completions.create
        assert server.models == [*runs, "base"]
        for name, run, is_base in (("a/run", "a/run", False), ("b/run", "b/run", False), ("base", "a/run", True)):
            found = create(model=name, messages=SEA, max_tokens=6).choices[0].message.content
            assert found == runs[run].generate(SEA, max_new_tokens=6, base=is_base)
        with pytest.raises(openai.NotFoundError, match="a/run, b/run, base"):
            create(model="run", messages=SEA)
        weights = [each.sampler.network.blocks[0].mlp.up_proj.weight for each in served]
        assert len({weight.data_ptr() for weight in weights}) == 1

        def ask(place):
            with create(**distinct[place % 40], stream=True) as stream:
                return next(stream) and None if place % 7 == 0 else "".join(c.choices[0].delta.content for c in stream)

        alone = [create(**each).choices[0].message.content for each in distinct]
        with ThreadPoolExecutor(40) as pool:
            together = list(pool.map(ask, range(200)))
        assert together == [None if place % 7 == 0 else alone[place % 40] for place in range(200)]
        wait_for(lambda: not any(each.sampler.is_busy for each in served), 30)
        assert [each.sampler._paged._passes.cache.held for each in served] == [0, 0, 0]

    for other, cause in (
        (train(method="full", output="c"), "whole model"),
        (train(method="lora", output="d"), "differ"),
    ):
        with pytest.raises(finetune.UsageError, match=cause):
            finetune.serve(runs["a/run"], other, port=0)
    assert main(["serve", "a/run", "a/run"]) == 2
