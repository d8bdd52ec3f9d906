"""From a finished run to a merged model, a GGUF file or a Hub repository."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import finetune
from finetune.data.sources import SAMPLE
from finetune.model.weights import shards
from tests.support import needs, tiny
from tests.trained import memorised, train

pytestmark = pytest.mark.usefixtures("inline")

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
    monkeypatch.setattr(Merger, "_merged", Merger._dense)
    with pytest.raises(finetune.GuardError, match="does not match"):
        finetune.export(run, format="merged", to="out")
    assert sorted(path.name for path in Path().iterdir()) == ["mine", "run"]


@pytest.mark.slow
def test_a_push_is_private_unless_asked(monkeypatch):
    from unittest.mock import create_autospec

    import huggingface_hub

    hub = create_autospec(huggingface_hub.HfApi, instance=True)
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: hub)
    run = train()
    finetune.export(run, format="merged", to="kept")
    assert not hub.mock_calls
    finetune.export(run, format="merged", to="pushed", push="me/model")
    assert (
        hub.create_repo.call_args.kwargs["private"]
        and hub.upload_folder.call_args.kwargs["folder_path"].name == "pushed"
    )
    hub.repo_info.return_value.private = False
    with pytest.raises(finetune.UsageError, match="is public"):
        finetune.export(run, format="merged", to="again", push="me/model")


def llama(program, *arguments):
    done = subprocess.run(
        [f"llama-{program}", *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL, timeout=120
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.decode()


def assert_llama_cpp_agrees(run, path, question):
    from finetune.infer.tuned import Tuned
    from finetune.run.folder import RunFolder

    tuned = Tuned(RunFolder(run.path))
    prompt = tuned.prompt([{"role": "user", "content": question}])
    bos = tuned.tokenizer.bos_token if tuned.starts_with_bos() else ""  # llama.cpp adds it
    for text in (f"{prompt}It's 12,345 °C,  naïve{tuned.tokenizer.eos_token}so\n\n  🙂 x", prompt):
        Path("prompt.txt").write_text(text.removeprefix(bos))
        ids = json.loads(llama("tokenize", "-m", path, "-f", "prompt.txt", "--ids", "--no-escape"))
        assert ids == tuned.tokenizer.encode(text, add_special_tokens=False)
    options = ["-n", 60, "--temp", 0, "-no-cnv", "--no-display-prompt", "-t", 1, "-c", 256]
    answer = llama("completion", "-m", path, "-p", prompt.removeprefix(bos), *options)
    assert answer.strip() == f"{run.generate(question)} [end of text]"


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
