"""The real architecture, shrunk, with random weights: a checkpoint that takes the same path as the real one."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from finetune.data.sources import SAMPLE
from finetune.data.tokens.tokenizer import load_tokenizer
from finetune.model.families import structure
from finetune.model.weights.shards import write_checkpoint

LAYERS, HIDDEN, CONTEXT = 2, 64, 512
_NOISE = 1_000_003  # a prime, so that rows do not repeat

_SIZES = {
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "word_embed_proj_dim": HIDDEN,
    "num_attention_heads": 4,
    "head_dim": 16,
    **dict.fromkeys(("intermediate_size", "ffn_dim", "moe_intermediate_size", "shared_expert_intermediate_size"), 128),
}


def write_miniature(source: Path | dict[str, Any], folder: Path, trust_remote_code: bool = False) -> None:
    structure.silence_libraries()
    real = structure.load_config(source, trust_remote_code).get_text_config()
    tokenizer = stand_in_tokenizer()
    settings = real.to_dict()
    sizes = _SIZES | {"max_position_embeddings": CONTEXT, "vocab_size": len(tokenizer)}
    if settings.get("num_key_value_heads"):
        sizes["num_key_value_heads"] = 2 if real.num_key_value_heads < real.num_attention_heads else 4
    for name, size in sizes.items():
        if settings.get(name := real.attribute_map.get(name, name)):
            settings[name] = size
    if kinds := settings.get("layer_types"):
        settings["layer_types"] = (list(dict.fromkeys(kinds)) * LAYERS)[:LAYERS]
    settings |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    quantization = settings.pop("quantization_config", None)
    write_random(type(real).from_dict(settings), folder, tokenizer, quantization, trust_remote_code)


def write_full_size(source: Path | dict[str, Any], folder: Path, trust_remote_code: bool = False) -> None:
    """For benchmarks. Written a tensor at a time from one block of noise, so a 70B needs little RAM or time."""
    structure.silence_libraries()
    config = structure.load_config(source, trust_remote_code)
    if hasattr(config, "quantization_config"):
        del config.quantization_config
    with torch.device("meta"):
        outline = structure.build(config, trust_remote_code)
    generator = torch.Generator().manual_seed(0)
    largest = max(parameter.numel() for parameter in outline.parameters())
    noise = (torch.randn(_NOISE, generator=generator) * 0.02).bfloat16().repeat(largest // _NOISE + 2)

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        for name, parameter in outline.named_parameters():
            start = int(torch.randint(_NOISE, (), generator=generator))
            values = noise[start : start + parameter.numel()].view(parameter.shape)
            yield name, values + 1 if parameter.ndim == 1 and name.endswith("weight") else values

    config.save_pretrained(folder)
    write_checkpoint(tensors(), folder)
    own = isinstance(source, Path) and (source / "tokenizer_config.json").exists()
    tokenizer = load_tokenizer(source, trust_remote_code) if own and isinstance(source, Path) else stand_in_tokenizer()
    tokenizer.save_pretrained(folder)


def write_random(
    config: Any,
    folder: Path,
    tokenizer: Any,
    quantization: dict[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> None:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        structure.build(config, trust_remote_code).save_pretrained(folder)
    if quantization:
        from finetune.model.weights import quantized  # noqa: F401 (imports bitsandbytes without its network call)

        options = {"quantization_config": transformers.BitsAndBytesConfig.from_dict(quantization), "device_map": "cpu"}
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, disable_mmap=True, **options)
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def stand_in_tokenizer() -> Any:
    """Byte-level, so that it reads any text, with merges learned from the bundled sample."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=768, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(SAMPLE.read_text(encoding="utf-8").splitlines(), trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
