"""The server, through OpenAI's own client."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest

import finetune
from finetune.model.sampling import sampler
from finetune.serving import batcher
from tests.support import start, wait_for
from tests.trained import FACTS, memorised, train

pytestmark = pytest.mark.usefixtures("inline")
SEA = [{"role": "user", "content": FACTS[0]["q"]}]


def client_of(url, key="none"):
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0)


def test_openais_client_gets_what_generate_gives():
    run = memorised()
    with finetune.serve(run, port=0, background=True) as server:
        client = client_of(server.url)

        def chat(messages=SEA, **options):
            return client.chat.completions.create(model="run", messages=messages, **options)

        assert [model.id for model in client.models.list()] == ["run"]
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
            {"frequency_penalty": 1},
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
        alone, rows, choose = create(max_tokens=60), [], sampler.choose
        # Each token takes long enough for the second request to arrive.
        monkeypatch.setattr(
            sampler, "choose", lambda *args: (rows.append(len(args[0])), time.sleep(0.03), choose(*args))[2]
        )
        stream = create(max_tokens=60, stream=True)
        first = next(stream)
        create(max_tokens=2)
        text = "".join(chunk.choices[0].delta.content for chunk in (first, *stream))
        assert text == alone.choices[0].message.content and rows.count(2) == 2 and len(rows) == 60


def test_a_client_that_leaves_is_not_answered_further_and_a_full_queue_refuses(monkeypatch):
    with finetune.serve(memorised(), port=0, background=True) as server:
        gate, tickets, choose, submit = threading.Event(), [], sampler.choose, batcher.Batcher.submit
        steps = []
        monkeypatch.setattr(sampler, "choose", lambda *args: (steps.append(1), gate.wait(60), choose(*args))[2])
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
        answer = client_of(url, "open sesame").chat.completions.create(model="any", messages=SEA)
        assert (answer.model, answer.choices[0].message.content) == ("run-step-40", "blue water")
    finally:
        process.send_signal(signal.SIGTERM)
    assert "Traceback" not in process.communicate(timeout=30)[1] and process.returncode == 143
