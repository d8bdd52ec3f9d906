"""From a finished run to a merged model, a GGUF file or a Hub repository."""

import json
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import finetune
from finetune.data.sources import SAMPLE
from finetune.data.tokens.chat import CHATML, PLAIN
from finetune.files import read_json, write_json
from finetune.infer.tuned import Tuned
from finetune.model.weights import shards
from finetune.run.folder import RunFolder
from tests.support import needs, tiny, wait_for
from tests.trained import memorised, train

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
    result = finetune.export(run, format="merged", to="merged")
    merged, ids = AutoModelForCausalLM.from_pretrained("merged"), torch.arange(2, 40)[None]
    assert {parameter.dtype for parameter in merged.parameters()} == {torch.bfloat16}
    assert len(list(Path("merged").glob("*.safetensors"))) > 1
    stock = (AutoModelForCausalLM if keys.get("method") == "full" else AutoPeftModelForCausalLM).from_pretrained(
        run.model_path
    )
    found, expected = merged.float()(ids).logits[..., :768], stock.float()(ids).logits[..., :768]
    assert (found - expected).norm() / expected.norm() < 0.04
    assert result.difference < 0.02
    assert (result.difference_from_trained is None) == (keys.get("method") not in ("qlora", "lora8bit"))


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


def test_a_push_overwrites_nothing_and_is_as_public_as_was_asked(monkeypatch):
    from unittest.mock import create_autospec

    import huggingface_hub

    hub = create_autospec(huggingface_hub.HfApi, instance=True)
    hub.repo_exists.return_value, hub.list_repo_files.return_value = False, [".gitattributes"]
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: hub)
    Path("template.jinja").write_text(CHATML)
    run = train(model__chat_template=str(Path("template.jinja").absolute()), model__new_tokens="<|im_end|>")
    finetune.export(run, format="merged", to="kept")
    assert not hub.mock_calls
    finetune.export(run, format="adapter", to="pushed", push="me/model")
    assert hub.create_repo.call_args.kwargs["private"]
    assert hub.upload_folder.call_args.kwargs["folder_path"].name == "pushed"
    for path in (*Path("kept").iterdir(), *Path("pushed").iterdir()):
        assert not any(str(local).encode() in path.read_bytes() for local in (tiny().parent, Path.cwd())), path

    hub.repo_exists.return_value = True
    for private, files, said in ((False, [], "is public"), (True, [], "is private"), (False, ["a.bin"], "holds files")):
        hub.repo_info.return_value.private, hub.list_repo_files.return_value = private, files
        with pytest.raises(finetune.UsageError, match=said):
            finetune.export(run, format="merged", to="again", push="me/model", public=said != "is public")
    assert hub.upload_folder.call_count == 1 and not Path("again").exists()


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
                transport=httpx2.HTTPTransport(uds="llama.sock", retries=3), base_url="http://localhost"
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
