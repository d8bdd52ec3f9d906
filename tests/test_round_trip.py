"""A model that has memorized its rows gives them back through every verb, and through its exports' readers."""

import json
import shutil
import string
from pathlib import Path

import gguf
import pytest
import torch
from openai import OpenAI
from transformers import AutoModelForCausalLM, AutoTokenizer

import finetune
from finetune.cli.main import main
from finetune.common.files import read_json, write_json
from finetune.config.keys import parse_overrides
from finetune.data.tokens.chat import CHATML, PLAIN
from finetune.inference.options import as_conversation
from finetune.run.folder import RunFolder
from tests.data.tokens.test_labels import TEMPLATES
from tests.exporters.test_export import llama_server
from tests.support import grpo, needs, tiny, write_csv, write_jsonl
from tests.trained import FACTS, memorised, train

pytestmark = pytest.mark.usefixtures("inline")

SYSTEM = {"role": "system", "content": 'Route "it".'}
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tide", "parameters": PARAMETERS}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Hull"}}}
ANSWERS = {
    "Sky?": {"content": "blue", "reasoning_content": "hm sky"},
    "Good?": {"content": "<|yes|>"},
    "City?": {"content": "Köln ?"},
    "Tide?": {"content": "", "tool_calls": [CALL]},
}
FUNCTION = """
def same(completions, messages):
    return [float(found[0] == wanted[-1]) for found, wanted in zip(completions, messages)]
"""


def user(text):
    return {"role": "user", "content": text}


def tools_for(question):
    return {"tools": TOOLS} if question == "Tide?" else {}


def rows(answers=ANSWERS):
    return [
        {"messages": [SYSTEM, user(question), {"role": "assistant", **answer}], **tools_for(question)}
        for question, answer in answers.items()
    ]


def trained_prompts(run):
    return sorted(example.last_answer()[0] for example in RunFolder(run.path).trained().examples)


@pytest.mark.slow
@pytest.mark.parametrize("template", ["chatml", "qwen3"])
def test_every_reader_gives_back_the_rows(template, capsys):
    needs("llama-server")
    keys = {"model__new_tokens": "<|yes|>,Köln,<|im_start|>,<|im_end|>", "train__lr": 1e-2, "train__max_steps": 120}
    keys |= {"model__chat_template": template, "method": "full", "model__name": tiny(max_position_embeddings=1024)}
    if template != "chatml":
        keys["model__chat_template"] = str(TEMPLATES / f"{template}.jinja")
    run = train(data__path=write_jsonl("rows.jsonl", rows()), **keys)

    new = write_jsonl("new.jsonl", [{"messages": [user(question)], **tools_for(question)} for question in ANSWERS])
    lines = map(json.loads, finetune.predict(run, data=new, to="out.jsonl").path.read_text().splitlines())
    found = [(line["prediction"], line.get("reasoning"), line.get("tool_calls")) for line in lines]
    assert found == [(a["content"], a.get("reasoning_content"), a.get("tool_calls")) for a in ANSWERS.values()]
    assert (run.generate("Sky?"), run.generate("Sky?").reasoning) == ("blue", "hm sky")
    assert run.generate("Tide?", tools=TOOLS).tool_calls == [CALL]
    capsys.readouterr()
    assert main(["generate", "run", "Sky?"]) == 0 and capsys.readouterr()[:2] == ("blue\n", "hm sky\n\n")
    assert main(["generate", "run", "Sky?", "--max-new-tokens", "2"]) == 0 and "Cut off" in capsys.readouterr().err

    Path("own.py").write_text(FUNCTION)
    right = finetune.eval(run, data="rows.jsonl", overrides={"eval.metrics": "exact_match,own.py:same"})
    assert (right.exact_match, right.same, right.trained_on) == (1, 1, 4) and "were trained on" in str(right)
    flipped = dict(zip(ANSWERS, reversed(ANSWERS.values()), strict=True))
    assert finetune.eval(run, data=write_jsonl("flipped.jsonl", rows(flipped))).exact_match == 0

    with finetune.serve(run, port=0, background=True) as server:
        chats = OpenAI(base_url=server.url, api_key="none").chat.completions
        called = chats.create(model="m", messages=[user("Tide?")], tools=TOOLS).choices[0]
        assert called.finish_reason == "tool_calls" and called.message.content is None
        assert json.loads(called.message.tool_calls[0].function.arguments) == {"port": "Hull"}
        with chats.stream(model="m", messages=[user("Sky?")]) as stream:
            message = stream.get_final_completion().choices[0].message
        assert (message.content, message.reasoning_content) == ("blue", "hm sky")

    merged = finetune.export(run, format="merged", to="merged").path
    for folder in (run.model_path, merged):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        built = [tokenizer.apply_chat_template([user(q)], add_generation_prompt=True, **tools_for(q)) for q in ANSWERS]
        assert sorted(each["input_ids"] for each in built) == trained_prompts(run)
    written = AutoModelForCausalLM.from_pretrained(merged).generate(
        torch.tensor([built[1]["input_ids"]]), max_new_tokens=30
    )
    assert tokenizer.decode(written[0], skip_special_tokens=True).endswith("<|yes|>")
    with llama_server(finetune.export(run, format="gguf", to="model.gguf").path, "-c", "1024") as post:
        texts = [post("apply-template", messages=[user(q)], **tools_for(q))["prompt"] for q in ANSWERS]
        assert sorted(post("tokenize", content=t, add_special=True)["tokens"] for t in texts) == trained_prompts(run)
        answers = [post("v1/chat/completions", messages=[user(q)])["choices"][0]["message"] for q in ("Good?", "City?")]
        assert [answer["content"].rpartition("</think>")[2].strip() for answer in answers] == ["<|yes|>", "Köln ?"]


@pytest.mark.parametrize("source", ["key", "column"])
def test_template_options_go_with_the_model(source):
    needs("llama-server")
    off = {"enable_thinking": False}
    Path("recipe.yaml").write_text("data:\n  template_options: {enable_thinking: false}\n")
    facts = [row | ({"chat_template_kwargs": off} if source == "column" else {}) for row in FACTS]
    keys = {"model__chat_template": str(TEMPLATES / "qwen3.jinja"), "model__new_tokens": "<|im_start|>,<|im_end|>"}
    run = train(
        data__path=write_jsonl("facts.jsonl", facts), **keys, **{"recipe": "recipe.yaml"} if source == "key" else {}
    )
    later = train(model__name=run.path, data__path=write_csv("more.csv", FACTS), output="later")
    tokenizer = AutoTokenizer.from_pretrained(later.model_path)
    prompts = [
        tokenizer.apply_chat_template([user(row["q"])], add_generation_prompt=True)["input_ids"] for row in FACTS
    ]
    assert sorted(prompts) == trained_prompts(run) == trained_prompts(later)
    assert tokenizer.decode(prompts[0]).endswith("</think>\n\n")
    result = finetune.export(later, format="gguf", to="model.gguf")
    with llama_server(result.path) as post:
        assert post("apply-template", messages=[user(FACTS[0]["q"])])["prompt"] == tokenizer.decode(prompts[0])
    assert gguf.GGUFReader(result.path).fields["general.sampling.temp"].contents() == 0
    assert {"PARAMETER temperature 0", "PARAMETER num_ctx 512"} <= set(result.modelfile.read_text().splitlines())
    cleared = train(model__name=run.path, output="cleared", **parse_overrides(["data.template_options={}"]))
    assert "think" not in tokenizer.decode(trained_prompts(cleared)[0])
    with pytest.raises(finetune.ConfigError, match="Did you mean enable_thinking"):
        train(**keys, data__template_options={"enable_thinkng": False}, output="typo")


def test_a_shared_system_prompt_reaches_checkpoints_and_later_runs_and_a_callers_own_wins():
    Path("own.jinja").write_text(PLAIN)
    shared = write_jsonl("rows.jsonl", [row | {"system": "Route it."} for row in FACTS])
    run = train(data__path=shared, model__chat_template="own.jinja", train__save_every=2)
    Path("own.jinja").write_text(CHATML)
    merged = finetune.export(run, format="merged", to="merged").path
    laters = [train(model__name=start, output=f"after-{start.name}") for start in (run.path, merged)]
    for each in (run, finetune.Run(run.path / "checkpoints/step-2"), *laters):
        render = each.load()[1].apply_chat_template
        assert render([user("Hi")], tokenize=False) == "### System:\nRoute it.\n\n### User:\nHi\n\n"
        assert render([SYSTEM, user("Hi")], tokenize=False) == '### System:\nRoute "it".\n\n### User:\nHi\n\n'
    assert "Route it." in laters[0].load()[1].decode(trained_prompts(laters[0])[0])
    without = train(model__name=run.path, data__system="", output="without")
    assert "System" not in without.load()[1].apply_chat_template([user("Hi")], tokenize=False)


def test_only_the_template_that_was_trained_is_handed_over():
    base = Path(shutil.copytree(tiny(), "base"))
    (base / "chat_template.jinja").unlink(missing_ok=True)
    named = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": "another"}]
    write_json(base / "tokenizer_config.json", read_json(base / "tokenizer_config.json") | {"chat_template": named})
    run = train(model__name=base, data__path=write_jsonl("rows.jsonl", rows({"Tide?": ANSWERS["Tide?"]})))
    tokenizer = AutoTokenizer.from_pretrained(finetune.export(run, format="merged", to="merged").path)
    built = tokenizer.apply_chat_template([user("Tide?")], tools=TOOLS, add_generation_prompt=True)
    assert [built["input_ids"]] == trained_prompts(run)


def test_a_base_whose_sampling_settings_contradict_each_other_is_saved():
    base = Path(shutil.copytree(tiny(), "base"))
    write_json(base / "generation_config.json", {"eos_token_id": 1, "temperature": 0.9, "repetition_penalty": 1.3})
    run = train(model__name=base, method="full", guards__skip=None)
    assert read_json(run.model_path / "generation_config.json").keys() <= {"eos_token_id", "transformers_version"}


def test_held_out_rows_are_scored_as_they_were_whatever_becomes_of_the_file():
    facts = [row | {"q": f"{row['q']}{' ' * place}.", "id": row["a"]} for place in range(4) for row in FACTS]
    run = memorised(data__path=write_csv("many.csv", facts), data__eval_fraction=0.25)
    Path("many.csv").unlink()
    Path("own.py").write_text(
        "def known(completions, id):\n    return [float(a == b) for a, b in zip(completions, id)]"
    )
    result = finetune.eval(run, overrides={"eval.metrics": "exact_match,own.py:known"})
    assert result.known == result.exact_match > 0


def test_a_test_file_need_not_be_saved_as_the_training_file_was():
    own = write_csv("own.csv", [{"In": row["q"], "Out": row["a"]} for row in FACTS], "utf-16", delimiter=";")
    run = memorised(
        data__path=own, data__prompt="In", data__response="Out", data__encoding="utf-16", data__delimiter=";"
    )
    assert finetune.eval(run, data=write_csv("test.csv", FACTS)).exact_match == 1


@pytest.mark.fires("lost_characters")
def test_characters_that_the_tokenizer_cannot_hold_are_named():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    base = shutil.copytree(tiny(), "base", ignore=shutil.ignore_patterns("tokenizer*"))
    letters = {token: index for index, token in enumerate(["<unk>", "</s>", *string.printable])}
    backend = Tokenizer(models.BPE(letters, [], unk_token="<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", eos_token="</s>").save_pretrained(base)
    amharic = write_csv("rows.csv", [*FACTS, {"q": "Hello?", "a": "ሰላም"}])
    with pytest.raises(finetune.DataError, match=r"'ሰ' \(U\+1230\) \(rows.csv, line 4"):
        train(model__name=base, data__path=amharic)
    assert train(model__name=base, data__path=amharic, model__new_tokens="ሰ,ላ,ም").status == "finished"


def test_an_edited_reward_is_not_passed_off_as_the_runs():
    Path("own.py").write_text("def length(completion_ids):\n    return [sum(ids) % 5 for ids in completion_ids]\n")
    run = train(**grpo(reward__functions="own.py:length"), data__eval_fraction=0.2, train__max_steps=1)
    reward = finetune.eval(run).base_reward
    Path("own.py").write_text("def length(completion_ids):\n    return [9 for ids in completion_ids]\n")
    assert finetune.eval(run).base_reward == reward
    shutil.rmtree(run.path / "code")
    with pytest.raises(finetune.UsageError, match="have changed since training"):
        finetune.eval(run)


def test_the_parts_of_a_message_are_lines():
    parts = [{"type": "text", "text": "Read this"}, {"type": "text", "text": "and this"}]
    assert as_conversation([{"role": "user", "content": parts}]).messages == [user("Read this\nand this")]


def test_a_prompt_that_is_dropped_is_in_no_file():
    first = train(data__system="SECRET", method="full", output="first")
    text = write_jsonl("text.jsonl", [{"text": "the sea"}])
    for name, keys in {"emptied": {"data__system": ""}, "plain": {"data__path": text}}.items():
        run = train(model__name=first.path, output=name, **keys)
        merged = finetune.export(run, format="merged", to=f"{name}-merged").path
        assert not any(b"SECRET" in path.read_bytes() for path in (*run.model_path.iterdir(), *merged.iterdir()))


def test_reasoning_in_the_answers_text_is_set_apart_and_still_is_after_preferences():
    inline = write_csv("inline.csv", [row | {"a": f"<think>hm</think> {row['a']}"} for row in FACTS])
    first = memorised(data__path=inline, method="full", train__max_steps=60, output="first")
    pairs = write_csv("pairs.csv", [{"prompt": row["q"], "chosen": row["a"], "rejected": "no"} for row in FACTS])
    later = train(model__name=first.path, objective="dpo", data__path=pairs, train__lr=1e-5, train__max_steps=1)
    assert [finetune.eval(first, data=data).exact_match for data in (inline, FACTS)] == [1, 1]
    assert (later.generate("Name a city."), later.generate("Name a city.").reasoning) == ("Paris", "hm")
