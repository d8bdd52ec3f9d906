"""Tiny vision models with their families' real templates, pictures to show them, and their stock processors."""

import random
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
import trl
from filelock import FileLock
from PIL import Image

from finetune.common.files import atomic, cache_folder, read_json
from finetune.model.weights.random_init import write_miniature, write_seeing_miniature
from tests.support import pairs, settings, write_csv, write_jsonl

_TEXT = {"num_hidden_layers": 2, "initializer_range": 0.1}
_WINDOW = {"sliding_window": 12, "num_hidden_layers": 6}
_QWEN = "<|im_start|> <|im_end|>"
_IDEFICS = "<|im_start|> <end_of_utterance> <global-img>"
# For each model type: its template, further tokens, and its language model.
SEEING = {
    "qwen3_5": ("qwen3_5_nothink", _QWEN, {"num_hidden_layers": 4}),
    "qwen3_vl": ("qwen3_vl", _QWEN, {}),
    "qwen2_5_vl": ("qwen2_5_vl", _QWEN, {}),
    "gemma3": ("gemma3", "<start_of_turn> <end_of_turn> \n\n \n\n\n", _WINDOW),
    "gemma4": ("gemma4", "<|turn> <turn|> <|video|>", _WINDOW | {"use_bidirectional_attention": "vision"}),
    "idefics3": ("idefics3", _IDEFICS, {"model_type": "llama"}),
    "smolvlm": ("smolvlm", _IDEFICS, {"model_type": "llama"}),
}
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}


def seeing(kind):
    folder = cache_folder("test-models") / f"seeing-{kind}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with atomic(folder) as partial:
                _write(kind, partial)
    return folder


def _write(kind, folder):
    template, tokens, text = SEEING[kind]
    shape = {"model_type": kind, "text_config": _TEXT | text, "vision_config": {"initializer_range": 0.1}}
    plain = folder.parent / f"{kind}-for-seeing"
    write_miniature(shape, plain)
    write_seeing_miniature(plain, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokens.split(" ")
    tokenizer.add_tokens([each for each in tokens if each.strip()], special_tokens=True)
    tokenizer.add_tokens([each for each in tokens if not each.strip()])  # Gemma's merge with those around an image
    tokenizer.chat_template = (Path(trl.__file__).with_name("chat_templates") / f"{template}.jinja").read_text()
    tokenizer.save_pretrained(folder)
    model = transformers.AutoModelForMultimodalLM.from_pretrained(folder)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(folder)


def stock_processor(folder, kind):
    """From a saved model's own files. No video processor can be imported without torchvision, so it has none."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
    from transformers.models.smolvlm import processing_smolvlm

    if kind == "idefics3":
        return transformers.AutoProcessor.from_pretrained(folder)
    processing_smolvlm.num2words = True  # only for videos
    gemma = {
        "gemma3": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "gemma4": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"},
    }
    gemma["gemma4"] |= dict.fromkeys(
        ("audio_token", "boa_token", "eoa_token", "pad_token"), "<|video|>"
    )  # they are never used
    stock = getattr(transformers, PROCESSOR_MAPPING_NAMES[kind])
    lenient = type(stock.__name__, (stock,), {"check_argument_for_proper_class": lambda *_: None})
    parts = dict.fromkeys(stock.get_attributes())
    parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(folder, **gemma.get(kind, {}))
    parts["image_processor"] = AutoImageProcessor.from_pretrained(folder, backend="pil")
    own = read_json(folder / "processor_config.json") if (folder / "processor_config.json").exists() else {}
    if kind == "smolvlm":
        parts["video_processor"] = SimpleNamespace(num_frames=1, fps=1)
    return lenient(**parts, **own, chat_template=(folder / "chat_template.jinja").read_text())


def stock_inputs(processor, messages, images, generation=False):
    """For turns whose text has `<image>` markers, and the paths of those images."""

    def blocks(text):
        pieces = [{"type": "text", "text": piece} for piece in text.split("<image>")]
        listed = [block for piece in pieces for block in ({"type": "image"}, piece)][1:]
        return [block for block in listed if block.get("text") != ""]

    turns = [turn | {"content": blocks(turn["content"])} for turn in messages]
    text = processor.apply_chat_template(turns, add_generation_prompt=generation, tokenize=False)
    shown = {"images": [[Image.open(path).convert("RGB") for path in images]]} if images else {}
    return processor(text=[text], **shown, add_special_tokens=False, return_tensors="pt")


def stock_loss(model, processor, row):
    """The summed loss of a row's last answer up to its stop token, and the number of those tokens."""
    images = row.get("images", [])
    start = stock_inputs(processor, row["messages"][:-1], images, generation=True)["input_ids"].shape[1]
    inputs = stock_inputs(processor, row["messages"], images)
    ids = inputs["input_ids"][0]
    stops = ["<|im_end|>", "<end_of_turn>", "<turn|>", "<end_of_utterance>"]
    end = 1 + next(at for at in range(start, len(ids)) if processor.tokenizer.decode(ids[at]) in stops)
    logits = model(**inputs, use_cache=False).logits[0, start - 1 : end - 1]
    return torch.nn.functional.cross_entropy(logits, ids[start:end], reduction="sum"), end - start


def picture(path, seed=0, size=(100, 70), colour=(128, 128, 128)):
    """Noise around a colour."""
    noise = np.random.default_rng(seed).normal(colour, 40, (size[1], size[0], 3))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise.clip(0, 255).astype(np.uint8)).save(path)
    return str(path)


def chat(question, answer, *images):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": messages} | ({"images": list(images)} if images else {})


def mixed_rows():
    """Other images under equal words, a shared image, two in a row, a later turn's, and text alone."""
    one, other = picture("pics/one.png", 1), picture("pics/other.png", 2)
    tall = picture("pics/tall.png", 3, size=(60, 150))
    later = chat("<image>And this?", "gold", one, tall)
    later["messages"][:0] = chat("What is <image> there?", "the sea")["messages"]
    later["messages"][1]["weight"] = 0
    return [
        chat("<image>What is a ship?", "blue water", one),
        chat("<image>What is a ship?", "blue water", other),
        chat("<image>Is the wind fair?", "seven", one),
        chat("<image> or <image>?", "the Moon be gold", tall, other),
        chat("What is the sea?", "Paris"),
        later,
    ]


def keys_for(kind, rows=None, **overrides):
    path = write_jsonl("rows.jsonl", rows or mixed_rows())
    keys = {"data__path": path, "data__image_size": 128, "train__batch_size": 6, "train__max_grad_norm": 0}
    return settings(model__name=seeing(kind), **keys | overrides)


def colour_folders(root="photos", each=20):
    """A folder for each label, with pictures of that colour."""
    rng = random.Random(0)
    for label, colour in COLOURS.items():
        for number in range(each):
            picture(f"{root}/{label}/{number}.png", rng.getrandbits(32), (64, 64), colour)
    return root


@cache
def few_images_csv():
    """`pairs`, of which two have an image."""
    folder = cache_folder("test-data") / "few-images"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            images = {place: picture(folder / f"{place}.png", place) for place in (1, 6)}
            write_csv(folder / "rows.csv", [row | {"image": images.get(at, "")} for at, row in enumerate(pairs())])
    return str(folder / "rows.csv")
