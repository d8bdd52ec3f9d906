"""From a finished run to a merged model, a GGUF file or a Hub repository."""

import json
import re
import shutil
import subprocess
import textwrap
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import finetune
from finetune.common.files import read_json, write_json
from finetune.data.rows.conversations import Conversation
from finetune.data.sources import SAMPLE
from finetune.data.tokens.chat import CHATML, PLAIN
from finetune.exporters.llama_cpp import LlamaCpp
from finetune.inference.options import Decoding
from finetune.inference.tuned import Tuned
from finetune.model.weights import shards
from finetune.model.weights.quantized import TORCH
from finetune.model.weights.rounding import Kept
from finetune.run.folder import RunFolder
from tests.support import needs, tiny, wait_for, write_csv
from tests.trained import FACTS, memorised, train

pytestmark = pytest.mark.usefixtures("inline")

SYSTEM = 'Say "{{ aye }}" and %} use\\no tools.\nBe naïve.'
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def test_stock_generate_stops_on_a_new_stop_token():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = finetune.export(memorised("qwen2"), format="merged", to="merged").path
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "system", "content": "Be {{ brief }}."}, {"role": "user", "content": "Name a city."}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=20)[0]).endswith("assistant\nParis<|im_end|>")
    assert model.lm_head.weight is model.get_input_embeddings().weight


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("llama", {"model__chat_template": "chatml", "lora__rslora": True}),
        ("gpt_neox", {"model__new_tokens": "<|ship|>", "lora__dora": True}),
        ("gpt2", {"method": "lora8bit", "model__chat_template": "chatml"}),
        ("phi", {"method": "qlora", "model__chat_template": "chatml"}),
        ("mixtral", {"method": "qlora"}),
        ("llama", {"method": "qlora", "quantization": NF4}),
        ("gpt2", {"method": "lora8bit", "quantization": {"load_in_8bit": True}}),
        ("qwen2", {"method": "full"}),
    ],
    ids=str,
)
def test_merged_equals_base_plus_adapter(kind, overrides, monkeypatch):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    keys = {key: value for key, value in overrides.items() if key != "quantization"}
    run = train(model__name=tiny(kind, overrides.get("quantization")), **keys)
    is_quantized, ids = keys.get("method") in ("qlora", "lora8bit"), torch.arange(2, 40)[None]
    stock = (AutoModelForCausalLM if keys.get("method") == "full" else AutoPeftModelForCausalLM).from_pretrained(
        run.model_path
    )
    references = {"original" if is_quantized else "trained": stock.float()}
    if is_quantized and "quantization" not in overrides:
        references["trained"] = run.load()[0]  # bitsandbytes' own layers
    elif is_quantized:
        references = {"trained": stock}
    for base, reference in references.items():
        result = finetune.export(run, format="merged", to=base, base=base)
        merged = AutoModelForCausalLM.from_pretrained(base)
        assert {parameter.dtype for parameter in merged.parameters()} == {torch.bfloat16}
        assert len(list(Path(base).glob("*.safetensors"))) > 1
        found, expected = merged.float()(ids).logits[..., :768], reference(ids).logits[..., :768]
        assert (found - expected).norm() / expected.norm() < 0.04
        assert result.difference < 0.02 and result.update_kept == pytest.approx(1, abs=0.02)
        assert (result.difference_from_trained is None) == (not is_quantized)
        assert ("not the model that was trained" in str(result)) == (base == "original")


def weights_of(folder):
    return {name: tensor.double() for name, tensor in load_file(Path(folder) / "model.safetensors").items()}


def share_kept(written, base, update):
    along = sum(((written[name] - base[name]) * change).sum() for name, change in update.items())
    return float(along / sum(change.square().sum() for change in update.values()))


@pytest.mark.parametrize("keys", [{}, {"method": "full"}, {"method": "full", "precision": "bf16"}], ids=str)
def test_an_update_far_below_a_step_of_bf16_is_kept(keys):
    in_bf16 = Path(shutil.copytree(tiny(), "base"))
    save_file(
        {n: t.bfloat16() for n, t in load_file(in_bf16 / "model.safetensors").items()}, in_bf16 / "model.safetensors"
    )
    run = train(model__name=in_bf16, train__lr=2e-5, train__save_every=4, **keys)
    base = weights_of(in_bf16)
    (file,) = (run.path / "checkpoints/step-4").glob("weights-*")
    masters = {name: tensor.double() for name, tensor in load_file(file).items()}
    if keys:
        update = {name: master - base[name] for name, master in masters.items()}
    else:
        factors = {name: masters[name.replace("_A", "_B")] @ a for name, a in masters.items() if "lora_A" in name}
        update = {n.removeprefix("base_model.model.").replace(".lora_A.default", ""): 2 * t for n, t in factors.items()}
    nearest = {name: (base[name] + change).bfloat16().double() for name, change in update.items()}
    assert share_kept(nearest, base, update) < 0.7
    for source, to in ((run, "merged"), (run.path / "checkpoints/step-4", "of-checkpoint")):
        finetune.export(source, format="merged", to=to)
        assert share_kept(weights_of(to), base, update) == pytest.approx(1, abs=0.02)


def test_an_export_that_is_still_the_base_fails_however_small_the_update(monkeypatch):
    from finetune.model.weights.merge import Merger

    run = train(train__lr=2e-5)
    monkeypatch.setattr(Merger, "_merged", lambda merger, name, _: merger._dense(name))
    with pytest.raises(finetune.GuardError, match="keep 0.0% of the update"):
        finetune.export(run, format="merged", to="out")
    monkeypatch.setattr(Merger, "compare", lambda *_: (0, Kept()))
    monkeypatch.setitem(TORCH, "bf16", torch.float32)
    with pytest.raises(finetune.GuardError, match="does not match the model that was trained"):
        finetune.export(run, format="merged", to="out")


@pytest.mark.parametrize("has_server", [True, False])
def test_a_smaller_type_says_what_it_keeps_or_is_refused(has_server, monkeypatch):
    needs("llama-server")
    if not has_server:
        monkeypatch.setattr(LlamaCpp, "_program", lambda *_: None)
    result = finetune.export(memorised(), format="gguf", to="large.gguf", quantize="q8_0")
    assert result.gain_kept > 0.9 and "of the gain" in str(result) and bool(result.notes) != has_server
    with pytest.raises(finetune.GuardError, match="In q8_0, rounding changes this model more"):
        finetune.export(train(output="slight", train__lr=2e-6), format="gguf", to="small.gguf", quantize="q8_0")
    assert not list(Path().glob("*small*"))


def test_where_an_export_may_go(monkeypatch):
    run = train()
    for name in ("empty", "linked", ".killed.finetune-export/export"):
        Path(name).mkdir(parents=True)
    Path("link").symlink_to("linked")
    finetune.export(run, format="adapter", to="link")
    assert Path("link").is_symlink() and Path("linked/adapter_config.json").exists() and not list(Path().glob(".*"))
    monkeypatch.chdir("empty")
    with pytest.raises(finetune.UsageError, match="working directory"):
        finetune.export(run, format="adapter", to=".")


@pytest.mark.parametrize(
    "keys", [{"method": "qlora"}, {"model__name": "qwen3_5", "model__new_tokens": "<|ship|>"}], ids=str
)
def test_the_cards_own_code_loads_the_model_that_was_trained(keys):
    run = train(**keys | {"model__name": tiny(keys.get("model__name", "llama"))})
    ids = torch.tensor([[5, 9, len(run.load()[1]) - 1, 7]])
    expected = run.load()[0](input_ids=ids).logits
    for folder in (
        run.model_path,
        *(finetune.export(run, format=form, to=form).path for form in ("adapter", "merged")),
    ):
        names = {"FOLDER": str(folder)}
        exec(textwrap.dedent(re.search(r"## Use\n\n((    .*\n)+)", (folder / "README.md").read_text())[1]), names)
        found = names["model"](input_ids=ids).logits
        assert (found - expected).norm() / expected.norm() < 0.05


def test_an_export_overwrites_nothing_and_leaves_nothing_when_it_fails(monkeypatch):
    from finetune.model.weights.merge import Merger

    run = train("gpt2")
    Path("mine").write_text("mine")
    with pytest.raises(finetune.UsageError, match="already exists"):
        finetune.export(run, format="merged", to="mine")
    with pytest.raises(finetune.UsageError, match="convert_hf_to_gguf"):
        finetune.export(run, format="gguf", to="out")
    monkeypatch.setattr(Merger, "_merged", lambda merger, name, _: merger._dense(name))
    with pytest.raises(finetune.GuardError, match="does not match"):
        finetune.export(run, format="merged", to="out")
    assert sorted(path.name for path in Path().iterdir()) == ["mine", "run"]


def test_a_push_overwrites_nothing_and_is_as_public_as_was_asked(monkeypatch, capsys):
    from unittest.mock import create_autospec

    import huggingface_hub

    hub = create_autospec(huggingface_hub.HfApi, instance=True)
    hub.repo_exists.return_value, hub.list_repo_files.return_value = False, [".gitattributes"]
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: hub)
    Path("template.jinja").write_text(CHATML)
    Path("acme").mkdir()
    base = Path(shutil.copytree(tiny(), "acme/base"))
    write_json(base / "config.json", read_json(base / "config.json") | {"_name_or_path": "/home/acme/base"})
    keys = {"model__name": base, "data__path": write_csv("acme/facts.csv", FACTS), "data__system": "Our secret."}
    run = train(model__chat_template=str(Path("template.jinja").absolute()), model__new_tokens="<|im_end|>", **keys)
    (run.model_path / "vocab-notes.txt").write_text("acme")
    (run.model_path / "rows").symlink_to(Path("acme").absolute())
    finetune.export(run, format="merged", to="kept")
    assert not hub.mock_calls
    finetune.export(run, format="adapter", to="pushed", push="me/model")
    assert hub.create_repo.call_args.kwargs["private"]
    uploaded, said = [each.path_in_repo for each in hub.create_commit.call_args.args[1]], capsys.readouterr().err
    assert uploaded == sorted(path.name for path in Path("pushed").iterdir()) and all(name in said for name in uploaded)
    assert "system prompt" in said and "Our secret." in said
    for path in (*Path("kept").iterdir(), *Path("pushed").iterdir()):
        assert not any(str(local).encode() in path.read_bytes() for local in (tiny().parent, Path.cwd(), "acme")), path

    hub.repo_exists.return_value = True
    for private, files, said in ((False, [], "is public"), (True, [], "is private"), (False, ["a.bin"], "holds files")):
        hub.repo_info.return_value.private, hub.list_repo_files.return_value = private, files
        with pytest.raises(finetune.UsageError, match=said):
            finetune.export(run, format="merged", to="again", push="me/model", public=said != "is public")
    assert hub.create_commit.call_count == 1 and not Path("again").exists()


@pytest.mark.parametrize(("method", "template"), [("lora", None), ("full", "chatml")])
def test_the_bases_own_files_are_changed_only_where_training_changed_them(method, template):
    from transformers import AutoTokenizer

    base = Path(shutil.copytree(tiny(), "base"))
    config = read_json(base / "config.json")
    config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "torch_dtype": config.pop("dtype"), "own": 1}
    write_json(base / "config.json", config)
    settings = read_json(base / "tokenizer_config.json") | {"tokenizer_class": "PreTrainedTokenizerFast"}
    write_json(base / "tokenizer_config.json", settings | {"chat_template": PLAIN})
    write_json(base / "special_tokens_map.json", {"eos_token": "</s>"})
    (base / "tokenizer.model").write_bytes(b"only llama.cpp reads this")
    (base / "customers.json").write_text("[]")
    run = train(model__name="base", method=method, model__chat_template=template)
    merged = finetune.export(run, format="merged", to="merged").path

    changed = {"torch_dtype": "bfloat16"} | ({"vocab_size": 770} if template else {})
    assert read_json(merged / "config.json") == config | changed and not (merged / "customers.json").exists()
    kept = ["tokenizer.model"] if template else [path.name for path in base.glob("*token*")]
    assert all((merged / name).read_bytes() == (base / name).read_bytes() for name in kept)
    if template:
        assert read_json(merged / "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
        assert read_json(merged / "added_tokens.json") == {"<|im_start|>": 768, "<|im_end|>": 769}
        tokenizer = AutoTokenizer.from_pretrained(merged)
        assert (tokenizer.eos_token_id, tokenizer.chat_template) == (769, CHATML)


@pytest.mark.parametrize(
    "keys",
    [
        {"data__system": SYSTEM, "model__chat_template": "chatml"},
        {"data__system": SYSTEM, "model__chat_template": "no_system.jinja"},
        {"data__text": "prompt", "model__chat_template": "chatml"},
    ],
    ids=["system", "merged system", "text"],
)
def test_the_ggufs_own_template_gives_the_prompt_that_was_trained(keys):
    """As llama.cpp's server renders it. Ollama prefers that template to the Modelfile's if it mentions tools."""
    needs("llama-server")
    Path("no_system.jinja").write_text(PLAIN.replace("in messages", "in messages if message['role'] != 'system'"))
    run = train(train__max_steps=2, **keys)
    tuned, question = Tuned(RunFolder(run.path)), {"role": "user", "content": "Hello"}
    with llama_server(finetune.export(run, format="gguf", to="model.gguf").path) as post:
        for messages in ([question], [{"role": "system", "content": "Be kind."}, question])[: 1 + tuned.saved.is_chat]:
            assert post("apply-template", messages=messages)["prompt"] == tuned.prompt(messages)


def test_llama_cpp_rotates_as_yarn_was_set():
    needs("llama-server")
    yarn = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 128}
    yarn |= {"attention_factor": 1.6, "beta_fast": 4.0, "beta_slow": 2.0}
    run, ids = train(model__name=tiny("qwen2", rope_parameters=yarn), train__max_steps=2), list(range(2, 90))
    result = finetune.export(run, format="gguf", to="model.gguf")
    expected = run.load()[0](torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    (note,) = result.notes
    with llama_server(result.path, *re.findall(r"--yarn\S+|\b\d\b", note)) as post:
        # The server fails on a token that is half a character. The grammar rules those out, and changes no score.
        answer = post("completion", prompt=ids, n_predict=1, n_probs=20, grammar='root ::= "a"')
    (found,) = answer["completion_probabilities"]
    assert max(abs(each["logprob"] - expected[each["id"]]) for each in found["top_logprobs"]) < 0.06


@contextmanager
def llama_server(path, *options):
    """Yields a function that posts to it."""
    import httpx2

    command = ["llama-server", "-m", path, "--host", "llama.sock", "--jinja", "-t", "1", "-c", "256", *options]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as server:
        try:
            client = httpx2.Client(
                transport=httpx2.HTTPTransport(uds="llama.sock", retries=3), base_url="http://localhost", timeout=120
            )
            wait_for(lambda: Path("llama.sock").exists() and client.get("health").is_success, 60, server)
            yield lambda route, **body: client.post(route, json=body).raise_for_status().json()
        finally:
            server.kill()


CONVERTER = """
import argparse, json, pathlib, gguf
parser = argparse.ArgumentParser()
parser.add_argument("model", type=pathlib.Path)
for name in ("--outfile", "--outtype", "--model-name"):
    parser.add_argument(name, required=True)
given = parser.parse_args()
assert (given.model / "preprocessor_config.json").exists(), "a message of the converter's own"
tokenizer = json.loads((given.model / "tokenizer.json").read_text())
writer = gguf.GGUFWriter(given.outfile, given.outtype)
writer.add_token_list([*tokenizer["model"]["vocab"], *(each["content"] for each in tokenizer["added_tokens"][2:])])
writer.add_chat_template((given.model / "chat_template.jinja").read_text())
writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.close()
"""


def test_a_checkouts_converter_is_run_on_the_merged_model_and_checked():
    """The converter is not packaged, so this stands in for its command line."""
    run = train("qwen3_5", model__chat_template="chatml", train__max_steps=2)
    with pytest.raises(finetune.UsageError, match="has no convert_hf_to_gguf.py"):
        finetune.export(run, format="gguf", to="out", llama_cpp=".")
    faults = {
        "preprocessor_": "converter's own",
        "[2:]": "the token <|im_",
        "writer.add_chat_template": "chat template",
    }
    for part, said in faults.items():
        Path("convert_hf_to_gguf.py").write_text(CONVERTER.replace(part, "[9:]" if part == "[2:]" else "str"))
        with pytest.raises(finetune.FinetuneError, match=re.escape(said)):
            finetune.export(run, format="gguf", to="out", llama_cpp=".")
    Path("convert_hf_to_gguf.py").write_text(CONVERTER)
    result = finetune.export(run, format="gguf", to="out", llama_cpp=".", quantize="q8_0")
    assert b"q8_0" in Path("out/model-q8_0.gguf").read_bytes() and "<|im_end|>" in result.modelfile.read_text()


def llama(program, *arguments):
    done = subprocess.run(
        [f"llama-{program}", *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL, timeout=120
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.decode()


def assert_llama_cpp_agrees(run, path, question):
    tuned = Tuned(RunFolder(run.path))
    prompt = tuned.prompt([{"role": "user", "content": question}])
    bos = tuned.tokenizer.bos_token if tuned.starts_with_bos() else ""  # llama.cpp adds it
    for text in (f"{prompt}It's 12,345 °C,  naïve{tuned.tokenizer.eos_token}so\n\n  🙂 x", prompt):
        Path("prompt.txt").write_text(text.removeprefix(bos))
        ids = json.loads(llama("tokenize", "-m", path, "-f", "prompt.txt", "--ids", "--no-escape"))
        assert ids == tuned.tokenizer.encode(text, add_special_tokens=False)
    with llama_server(path) as post:  # llama-completion may exit before it has printed all of its answer
        answer = post("/completion", prompt=prompt.removeprefix(bos), n_predict=60, temperature=0)
    assert (answer["content"].strip(), answer["stop_type"]) == (run.generate(question), "eos")


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "shape", "quantize"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE}, "f16"),
        ("qwen2", {}, "q8_0"),
        ("qwen3", {}, "f16"),
        ("mixtral", {}, "f16"),
        ("mistral", {"sliding_window": None}, "q5_0"),
    ],
)
def test_llama_cpp_runs_each_family(kind, shape, quantize):
    needs("llama-completion")
    run = memorised(model__name=tiny(kind, **shape), method="full", train__lr=3e-3)
    result = finetune.export(run, format="gguf", to="model.gguf", quantize=quantize)
    assert_llama_cpp_agrees(run, result.path, "What is the sea?")
    modelfile = result.modelfile.read_text()
    assert modelfile.startswith('FROM "./model.gguf"') and 'PARAMETER stop "<|im_end|>"' in modelfile
    template = modelfile.split('"""')[1]
    assert '{{ "<|im_start|>system\\nBe {{ brief }}.<|im_end|>\\n<|im_start|>user\\n" }}' in template


def with_sentencepiece(folder, legacy):
    """A tiny Mistral with the kind of vocabulary that Llama 2 and Mistral-7B have."""
    from tokenizers import SentencePieceBPETokenizer
    from transformers import LlamaTokenizer

    learner, reserved = SentencePieceBPETokenizer(), ["<s>", "</s>", "<unk>", *(f"<0x{n:02X}>" for n in range(256))]
    learner.train_from_iterator([SAMPLE.read_text()], 700, special_tokens=reserved, show_progress=False)
    learned = json.loads(learner.to_str())["model"]
    merges = [tuple(merge) for merge in learned["merges"]]
    shutil.copytree(tiny("mistral", sliding_window=None), folder, ignore=shutil.ignore_patterns("tokenizer*"))
    LlamaTokenizer(learned["vocab"], merges, legacy=legacy, add_bos_token=True).save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("legacy", [False, True])
def test_llama_cpp_reads_a_sentencepiece_vocabulary(legacy):
    needs("llama-completion")
    model = with_sentencepiece("base", legacy)
    run = memorised(model__name=model, model__chat_template="plain", method="full", train__lr=3e-3)
    assert_llama_cpp_agrees(run, finetune.export(run, format="gguf", to="model.gguf").path, "What is the sea?")


@pytest.mark.parametrize("legacy", [False, True])
def test_plain_text_gets_the_tokens_that_it_was_trained_with(legacy):
    needs("llama-server")
    run = train(model__name=with_sentencepiece("base", legacy), data__path=write_csv("text.csv", [{"text": "the sea"}]))
    folder = RunFolder(run.path)
    trained = folder.trained().examples[0].ids[:-1].tolist()
    assert (
        Tuned(folder).request(Conversation([{"role": "user", "content": "the sea"}]), Decoding.of()).prompt == trained
    )
    with llama_server(finetune.export(run, format="gguf", to="model.gguf").path) as post:
        assert post("tokenize", content="the sea", add_special=True)["tokens"] == trained


@pytest.mark.parametrize("method", ["qlora", "lora8bit"])
@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "gpt_oss", "qwen3_5_moe"])
def test_the_weights_that_are_merged_into_are_those_that_were_trained_on(kind, method, monkeypatch):
    """With no rounding to 16 bits, nothing is left to differ."""
    monkeypatch.setitem(TORCH, "bf16", torch.float32)
    run = train(kind, method=method, train__max_steps=1)
    assert finetune.export(run, format="merged", to="merged").difference < (1e-4 if method == "qlora" else 0.02)
