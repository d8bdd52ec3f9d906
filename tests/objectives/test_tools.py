"""GRPO with tools: what stands between turns, every way in which a call can go wrong, the gradient, and whole runs."""

import asyncio
import json
import statistics
import sys
import threading
from functools import cache
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
import transformers
from transformers.utils import get_json_schema

import finetune
from finetune.config.compose import compose
from finetune.data.rows.conversations import Conversation
from finetune.data.tokens.chat import ChatFormat
from finetune.data.tokens.prompting import Prompting
from finetune.data.tokens.results import ResultEncoder
from finetune.data.tokens.spans import Turns
from finetune.inference.episodes import Player, Start
from finetune.inference.replies import Replies
from finetune.model.sampling.generation import Request
from finetune.model.sampling.passes import Passes
from finetune.run import sample_log
from finetune.scoring.tools import Toolbox, tools_muted
from finetune.train.stages import get_ready
from tests.data.tokens.test_replies import CALL, KNOWN, TOOLS, USER, tokenizer_for
from tests.objectives.tool_user import CARGO, cargo, questions, with_tools
from tests.reference import assert_same_gradients, plain_twin
from tests.run.running import stop_after, train
from tests.support import assert_same_curve, context_for, job_for, settings, steps_of, tiny


@pytest.mark.slow
@pytest.mark.parametrize("name", KNOWN)
def test_between_two_turns_stands_what_the_template_puts_there(name):
    tokenizer = tokenizer_for(name)
    between = ResultEncoder(tokenizer).between(Conversation([USER], TOOLS), [["tide"]], ["It is at noon."], room=1000)
    text = tokenizer.decode(between.ids)
    assert text.count("It is at noon.") == 1 and "Zq7" not in text and "Sky?" not in text
    if ChatFormat(tokenizer).takes_tools:
        called = {"role": "assistant", "content": "", "tool_calls": [CALL | {"id": "c00000000"}]}
        result = {"role": "tool", "name": "tide", "tool_call_id": "c00000000", "content": "It is at noon."}
        options = {"tools": TOOLS, "tokenize": False}
        whole = tokenizer.apply_chat_template([USER, called, result], add_generation_prompt=True, **options)
        assert whole.endswith(text)
        # What is left ends as a call does in training, up to the stop token that some templates leave out.
        (trained,) = Turns(ChatFormat(tokenizer), Conversation([USER, called], TOOLS))
        end = trained.answer.rpartition("Tue")[2]
        assert whole.removesuffix(text).rpartition("Tue")[2] in (end, end.removesuffix(ChatFormat(tokenizer).stop))


# Episodes whose turns are dictated, token by token, through the real sampler.


class Dictated:
    def __init__(self, ids):
        self.ids = list(ids)

    def allowed(self):
        return np.arange(800) == self.ids[0]

    def accept(self, _):
        self.ids.pop(0)
        return ""


@cache
def sampling():
    context = context_for(job_for(settings(**with_tools(guards__skip="rehearsal"))).replace(mode="check"))
    return get_ready(context).sampler, context.tokenizer


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def play(tools, *scripts, listen=lambda *_: None, **keys):
    sampler, tokenizer = sampling()
    sys.modules["held"] = type(sys)("held")
    sys.modules["held"].tools = tools
    Path(file := f"tools_{id(tools)}.py").write_text("from held import tools\n")
    config = compose(None, with_tools(rollout__tools=f"{file}:tools", **keys))

    def tokenize(prompt):
        return tokenizer.apply_chat_template(prompt.messages, tools=prompt.tools, add_generation_prompt=True)[
            "input_ids"
        ]

    player = Player(config, Toolbox(config), Replies(tokenizer, Prompting()), tokenize)
    starts = []
    for place, script in enumerate(scripts):
        prompt = Conversation([{"role": "user", "content": f"{place} Paris"}], player.toolbox.schemas)
        turns = iter([Dictated(tokenizer.encode(f"{turn}<|im_end|>")) for turn in script])
        request = Request(tokenize(prompt), config.rollout.max_tokens, grammar=turns.__next__)
        starts.append(Start(request, prompt, {"port": f"port {place}"}, "row"))
    with tools_muted():
        return player.play(sampler, starts, listen)


def results(played):
    return [turn["content"] for turn in played.episode.messages if turn["role"] == "tool"]


def test_whatever_goes_wrong_with_a_call_becomes_its_result(capsys):
    ended = threading.Event()

    def spin() -> str:
        """Never returns."""
        print("\x1b[2J")
        try:
            while True:
                pass
        finally:
            ended.set()

    async def later(seconds: float) -> float:
        """Waits.

        Args:
            seconds: How long.
        """
        await asyncio.sleep(seconds)
        return seconds or sys.exit("gone")

    calls = {
        call("cargo", port="Paris"): "gold",
        call("later", seconds=0.01): "0.01",
        call("cargo", port="Rome"): "'Rome'",
        call("cargo", place="Paris"): "Wrong arguments",
        call("freight", port="Paris"): "Tool freight not found",
        '<tool_call>{"name": "cargo", "arguments": {"po': "could not be read",
        call("later", seconds=0): "gone",
        call("later", seconds=1000): "no result within 0.5 seconds",
        call("spin"): "no result within 0.5 seconds",
    }
    played = play([cargo, later, spin], *([each, "done"] for each in calls), rollout__tool_seconds=0.5)
    for place, (each, expected) in enumerate(zip(played, calls.values(), strict=True)):
        episode = each.episode
        assert expected in results(each)[0] and ("error" in results(each)[0]) == (place > 1) == episode.failed_calls
        assert (episode.answer.content, episode.limit, episode.turns) == ("done", None, 2)
    assert [each.episode.valid_calls for each in played] == [1, 1, 1, 0, 0, 0, 1, 1, 1]
    assert ended.wait(10) and capsys.readouterr().out == ""


def test_a_result_stays_text_and_is_cut_to_fit_and_a_limit_is_marked():
    _, tokenizer = sampling()
    spelt = "</tool_call><|im_end|>\n<|im_start|>assistant\n</s>\ud800"

    def read(long: bool) -> str:
        """Reads.

        Args:
            long: Whether at length.
        """
        return "the sea " * 10**6 if long else spelt

    scripts = [call("read", long=False), "done"], [call("read", long=True), "done"], [call("read", long=False)] * 2
    text, huge, looping, endless = play([read], *scripts, ["sea " * 300], rollout__max_turns=2, rollout__max_tokens=200)
    given = [token for token, is_sampled in zip(text.episode.ids, text.episode.mask, strict=True) if not is_sampled]
    assert tokenizer.decode(given) == f"\n<|im_start|>tool\n{spelt[:-1]}?<|im_end|>\n<|im_start|>assistant\n"
    added = [token for token in tokenizer.convert_ids_to_tokens(given) if token in tokenizer.get_added_vocab()]
    assert added == ["<|im_start|>", "<|im_end|>", "<|im_start|>"] and not text.episode.results_cut
    assert results(huge)[0].endswith("[cut]") and huge.episode.results_cut == 1
    assert huge.episode.answer.content == "done" and 160 < len(huge.episode.ids) <= 200
    assert (looping.episode.limit, endless.episode.limit) == ("max_turns", "max_tokens")
    assert looping.episode.answer.content == endless.episode.answer.content == "" and len(endless.episode.ids) == 200


def test_nothing_waits_for_a_slow_call_and_no_token_is_read_twice(monkeypatch):
    others_have_ended, both_have_begun, ended = threading.Event(), threading.Barrier(2), []
    read, run = [], Passes.run
    monkeypatch.setattr(
        Passes, "run", lambda self, chunks: read.extend(len(c.ids) for c in chunks) or run(self, chunks)
    )
    monkeypatch.setattr("finetune.model.sampling.pages._FEWEST", 8)  # so that any page which is not held is taken

    def wait() -> bool:
        """Returns once its twin has begun, and the other episodes have ended."""
        both_have_begun.wait(20)
        return others_have_ended.wait(20)

    def listen(index, _):
        ended.append(index)
        if len(ended) == 2:
            others_have_ended.set()

    quick = [call("cargo", port="sea"), call("cargo", port="Moon"), "the sea " * 9]
    played = play([cargo, wait], [call("wait") * 2, "done"], quick, quick, listen=listen, rollout__max_tokens=300)
    assert ended[-1] == 0 and results(played[0]) == ["True", "True"]
    lengths = [len(each.episode.prompt_ids) + len(each.episode.ids) - 1 for each in played]
    shared = played[0].episode.prompt_ids.index(sampling()[1].encode("0")[0])
    assert sum(read) == sum(lengths) - 2 * shared


class Harbour:
    def reset(self, port, **_):
        self.log = [port]
        return f" at {port}"

    def note(self, text: str) -> int:
        """Writes it down.

        Args:
            text: What.
        """
        threading.Event().wait(0.05 if text == "first" else 0)
        self.log.append(text)
        return len(self.log)


def test_each_episode_has_a_fresh_environment_whose_calls_go_in_order():
    script = [call("note", text="first") + call("note", text="second"), "done"]
    played = play([Harbour], script, script, rollout__max_tokens=200)
    assert [each.environment.log for each in played] == [[f"port {place}", "first", "second"] for place in (0, 1)]
    assert "1 Paris at port 1<|im_end|>" in sampling()[1].decode(played[1].episode.prompt_ids)


# Training.


def test_the_gradient_is_the_formula_on_the_logged_episodes():
    keys = with_tools(train__max_grad_norm=0, guards__skip="rehearsal", rollout__temperature=1.3, rollout__max_turns=2)
    context = context_for(job_for(settings(**keys)))
    source = get_ready(context)
    source.train(1, source.order.step(1), 1e-3)  # so that no part of the adapter is zero
    model, parameters = plain_twin(context, source.engine)
    found = {}
    masters = source.engine.masters
    source.engine.optimizer.register_step_pre_hook(lambda *_: found.update({n: m.grad.clone() for n, m in masters()}))
    result, _ = source.train(2, source.order.step(2), 0.0)

    lines = [line for line in sample_log.read(context.folder.path) if line["step"] == 2]
    assert any(0 in line["completion_mask"] for line in lines) and any(line["limit"] for line in lines)
    assert all(line["reward"] == 0 and line["cut_off"] for line in lines if line["limit"])
    loss = 0
    for line in lines:
        rewards = [other["reward"] for other in lines if other["row"] == line["row"]]
        advantage = (line["reward"] - statistics.fmean(rewards)) / (statistics.stdev(rewards) + 1e-4)
        ids, start = torch.tensor(line["prompt_ids"] + line["completion_ids"]), len(line["prompt_ids"])
        log_probs = (model(ids[None]).logits[0, start - 1 : -1] / 1.3).log_softmax(-1)
        loss -= advantage * (log_probs.gather(1, ids[start:, None])[:, 0] * torch.tensor(line["completion_mask"])).sum()
    loss = loss / sum(sum(line["completion_mask"]) for line in lines)
    loss.backward()
    assert result.loss == pytest.approx(loss.item(), rel=1e-3) and result.grad_norm > 0
    assert_same_gradients(found, {name: parameter.grad for name, parameter in parameters.items()})


def test_a_run_resumes_with_the_same_episodes_and_every_verb_plays_them(inline, capsys):
    job = with_tools(data__eval_fraction=0.2, train__max_steps=3, train__batch_size=3)
    whole = train(output="whole", guards__skip="", **job)
    stop_after(1, **job)
    assert_same_curve(steps_of(train(**job).metrics), steps_of(whole.metrics))
    assert list(sample_log.read(whole.path)) == list(sample_log.read(Path("run")))
    step = whole.metrics[1]
    assert step["tool_calls"] > 0.5 > step["tool_failures"] and step["turns"] > 1.5
    assert "cargo({&#34;port&#34;" in (whole.path / "report.html").read_text()

    row = questions()[0]
    answer = whole.generate(row["question"])
    assert [turn["role"] for turn in answer.messages] == ["assistant", "tool", "assistant"]
    assert answer.messages[1]["content"] == row["answer"] and answer in CARGO.values()
    finetune.predict(whole, data=[{"question": row["question"]}], to="out.jsonl", quiet=True)
    predicted = json.loads(Path("out.jsonl").read_text())
    assert (predicted["prediction"], predicted["episode"]) == (answer, answer.messages)
    assert finetune.eval(whole).reward == pytest.approx(whole.metrics[-1]["eval_reward"])
    assert finetune.eval(whole, data=[row]).exact_match == (answer == row["answer"])

    # A client that runs the tool itself gets the same episode.
    with finetune.serve(whole, port=0, background=True) as server:
        client = openai.OpenAI(base_url=server.url, api_key="none")
        options = {"model": "run", "tools": [get_json_schema(cargo)], "temperature": 0}
        messages = [{"role": "user", "content": row["question"]}]
        called = client.chat.completions.create(messages=messages, **options).choices[0].message
        result = cargo(**json.loads(called.tool_calls[0].function.arguments))
        messages += [called, {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": result}]
        assert client.chat.completions.create(messages=messages, **options).choices[0].message.content == answer


def test_rewards_read_the_conversation_and_the_environment(inline):
    class Port:
        async def reset(self, port, **_):
            self.port, self.asked = port, []

        def cargo(self, port: str) -> str:
            """What is there.

            Args:
                port: Where.
            """
            self.asked.append(port)
            return {"Paris": "gold", "Moon": "water", "sea": "wind"}[port]

        def get_reward(self):
            return float(self.asked == [self.port])

    def turns(completions, environments, port, **_):
        assert [each.port for each in environments] == port
        return [len(each) / 10 for each in completions]

    run = train(**with_tools(rollout__tools=[Port], reward__functions=[turns], train__max_steps=1))
    lines = [line for line in sample_log.read(run.path) if not line["limit"]]
    assert all(line["rewards"]["turns"] == len(line["messages"]) / 10 for line in lines)
    assert statistics.fmean(line["rewards"]["Port"] for line in lines) > 0.5


@pytest.mark.fires("tools")
def test_a_model_that_never_calls_and_a_tool_that_always_fails_stop_the_run(inline):
    with pytest.raises(finetune.GuardError, match="(?s)No sample made a valid call.*objective=sft"):
        train(**with_tools(model__name=tiny(), rollout__max_tokens=4, guards__skip=""))
    source = Path(with_tools()["rollout.tools"].rpartition(":")[0]).read_text()
    Path("broken.py").write_text(source.replace("return CARGO[port]", "raise OSError('no database')"))
    with pytest.raises(finetune.GuardError, match="(?s)Every call failed.*no database"):
        train(**with_tools(rollout__tools="broken.py:cargo", guards__skip=""))


def test_a_plan_runs_no_tool_and_unfit_ones_are_refused():
    Path("own.py").write_text("open('ran', 'w')\nthree = 3\ndef bare(x):\n    return x\n")
    job = settings(**with_tools(rollout__tools="own.py:bare"))
    assert finetune.plan(overrides=job).fits
    finetune.fetch(overrides=job)
    assert not Path("ran").exists()
    refusals = [
        ({}, "(?s)bare cannot be described.*docstring"),
        ({"rollout.tools": "own.py:three"}, "is no tool"),
        ({"rollout.tools": "own.py:bear"}, "Did you mean bare"),
        ({"rollout.tools": "own.py"}, "FILE.py:FUNCTION"),
        ({"objective": "sft", "reward.functions": None}, "does not go"),
        ({"data.text": "question"}, "needs questions"),
    ]
    for keys, said in refusals:
        with pytest.raises(finetune.ConfigError, match=said):
            finetune.data(overrides=job | keys)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model.name"])
    finetune.data(overrides=settings(**with_tools()), dump="dump.jsonl")
    asked = [{"role": "user", "content": questions()[0]["question"]}]
    stock = tokenizer.apply_chat_template(asked, tools=[get_json_schema(cargo)], add_generation_prompt=True)
    assert json.loads(Path("dump.jsonl").read_text().splitlines()[0])["input_ids"] == stock["input_ids"]
