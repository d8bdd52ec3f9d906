"""The real architecture, shrunk, with random weights: a checkpoint that takes the same path as the real one."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from finetune.common.files import write_json
from finetune.data.sources import SAMPLE
from finetune.data.tokens.tokenizer import load_tokenizer
from finetune.data.tokens.vision import FAMILIES
from finetune.model.families import structure
from finetune.model.weights.dense import stored_format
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
    **dict.fromkeys(("shared_intermediate_size", "moe_shared_expert_intermediate_size"), 128),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "hidden_size_per_layer_input"), 16),
    **dict.fromkeys(("mamba_d_head", "mamba_head_dim", "mamba_d_state", "ssm_state_size"), 16),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_n_heads": 8,
    "mamba_num_heads": 8,
}
# These shrink only if they are larger.
_AT_MOST = {
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 8),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
}
_TOWER_SIZES = {
    **dict.fromkeys(("num_hidden_layers", "depth"), 1),
    **dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size", "output_proj_dims"), HIDDEN),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_heads"), 4),
    **dict.fromkeys(("head_dim", "num_position_embeddings", "position_embedding_size"), 16),
}

_TILE = 64
_SEEING_TEMPLATE = (
    "{% for message in messages %}{{ '### ' + message['role'] + ':\\n' }}"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for block in message['content'] %}"
    "{{ block['text'] if block['type'] == 'text' else 'MARKER' }}{% endfor %}{% endif %}{{ eos_token + '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '### assistant:\\n' }}{% endif %}"
)
# By family: what its template writes for an image, and its tokens by their keys in the config.
_IMAGE_TOKENS = {
    "qwen": (
        "<|vision_start|><|image_pad|><|vision_end|>",
        {
            "image_token_id": "<|image_pad|>",
            "video_token_id": "<|video_pad|>",
            "vision_start_token_id": "<|vision_start|>",
            "vision_end_token_id": "<|vision_end|>",
        },
    ),
    "gemma3": (
        "<start_of_image>",
        {"image_token_id": "<image_soft_token>", "boi_token_id": "<start_of_image>", "eoi_token_id": "<end_of_image>"},
    ),
    "gemma4": ("<|image|>", {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"}),
    "idefics3": ("<image>", {"image_token_id": "<image>", "border": "<fake_token_around_image>"}),
}


def write_miniature(source: Path | dict[str, Any], folder: Path, trust_remote_code: bool = False) -> None:
    structure.silence_libraries()
    real, tokenizer = structure.load_config(source, trust_remote_code), stand_in_tokenizer()
    text, stored = real.get_text_config(), stored_format(real)
    quantization = real.quantization_config if stored in (4, 8) else None
    settings = _shrunk(text, tokenizer)
    if text is not real:
        parts = {name: part for name in real.sub_configs if (part := getattr(real, name))}
        shrunk = {name: settings if part is text else _resized(part, _TOWER_SIZES) for name, part in parts.items()}
        settings = _resized(real, {}) | shrunk
    write_random(type(real).from_dict(settings), folder, tokenizer, quantization, trust_remote_code)


def write_seeing_miniature(source: Path, folder: Path) -> None:
    """A vision model's miniature once more, with a tower that fits its language model, and all that images need."""
    structure.silence_libraries()
    real = structure.load_config(source)
    family = FAMILIES[real.model_type]
    tokenizer = stand_in_tokenizer()
    marker, tokens = _IMAGE_TOKENS[family]
    tokenizer.add_special_tokens({"extra_special_tokens": list(tokens.values())})
    tokenizer.chat_template = _SEEING_TEMPLATE.replace("MARKER", marker)

    settings = _resized(real, {})
    text, tower = settings["text_config"], settings["vision_config"]
    text |= dict.fromkeys(text.keys() & {"vocab_size", "vocab_size_per_layer_input"}, len(tokenizer))
    for name, token in tokens.items():
        if hasattr(real, name):
            settings[real.attribute_map.get(name, name)] = tokenizer.convert_tokens_to_ids(token)
    if family == "qwen":  # the three axes divide the rotated values of a head among them
        rotated = int(_SIZES["head_dim"] * text["rope_parameters"].get("partial_rotary_factor", 1))
        text["head_dim"] = _SIZES["head_dim"] ** 2 // rotated
        text["rope_parameters"]["mrope_section"] = [3, 3, 2]
        tower |= {name: [0] for name in ("deepstack_visual_indexes", "fullatt_block_indexes") if tower.get(name)}
    elif family == "gemma4":
        tower["position_embedding_size"] = 1024
    else:
        tower |= {"image_size": _TILE, "patch_size": 16}
        settings |= {"mm_tokens_per_image": 4} if family == "gemma3" else {"scale_factor": 2}

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = structure.build(type(real).from_dict(settings))
        for name, parameter in model.named_parameters():
            if "mm_input_projection" in name:  # Gemma 3's starts at zero, which would hide every image
                torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_json(folder / "preprocessor_config.json", {})


def _shrunk(real: Any, tokenizer: Any) -> dict[str, Any]:
    """The language model's settings, with a layer of each type."""
    own = real.to_dict()
    sizes = _SIZES | dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), len(tokenizer))
    sizes |= {"max_position_embeddings": CONTEXT} | {
        key: min(own.get(key) or 0, most) for key, most in _AT_MOST.items()
    }
    if own.get("num_key_value_heads"):
        sizes["num_key_value_heads"] = 2 if own["num_key_value_heads"] < own["num_attention_heads"] else 4
    settings = _resized(real, sizes)
    if kinds := settings.get(key := real.attribute_map.get("layer_types", "layer_types")):
        distinct, shares_kv = list(dict.fromkeys(kinds)), bool(own.get("num_kv_shared_layers"))
        small = settings[key] = (distinct * LAYERS)[: max(LAYERS, len(distinct) * (1 + shares_kv))]
        settings |= {"num_hidden_layers": len(small)} | ({"num_kv_shared_layers": len(distinct)} if shares_kv else {})
        if overrides := own.get("per_layer_config"):
            wider = {kinds[int(index)] for index in overrides}
            settings["per_layer_config"] = {
                index: {"head_dim": 32} for index, kind in enumerate(small) if kind in wider
            }
    rope = settings.get("rope_parameters") or {}
    for factors in rope.keys() & {"short_factor", "long_factor"}:  # one for each pair of a head's rotated values
        rope[factors] = rope[factors][: int(_SIZES["head_dim"] * rope.get("partial_rotary_factor", 1)) // 2]
    padding = tokenizer.bos_token_id if own.get("hidden_size_per_layer_input") else None  # Gemma 4 needs one
    return settings | {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": padding,
    }


def _resized(config: Any, sizes: dict[str, int]) -> dict[str, Any]:
    """Its settings, with those of the sizes that it has."""
    settings: dict[str, Any] = config.to_dict()
    settings.pop("quantization_config", None)
    named = {config.attribute_map.get(name, name): size for name, size in sizes.items() if size}
    return settings | {name: size for name, size in named.items() if settings.get(name)}


def write_full_size(source: Path | dict[str, Any], folder: Path, trust_remote_code: bool = False) -> None:
    """For benchmarks. Written a tensor at a time from one block of noise, so a 70B needs little RAM or time."""
    structure.silence_libraries()
    config = structure.unquantized(structure.load_config(source, trust_remote_code))
    outline = structure.outline(config, trust_remote_code)
    generator = torch.Generator().manual_seed(0)
    largest = max(parameter.numel() for parameter in outline.parameters())
    noise = (torch.randn(_NOISE, generator=generator) * 0.02).bfloat16().repeat(largest // _NOISE + 2)

    stored = outline.state_dict().keys()
    stored_buffers = {name: buffer for name, buffer in outline.named_buffers() if name in stored}

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        for name, parameter in (*outline.named_parameters(), *stored_buffers.items()):
            start = int(torch.randint(_NOISE, (), generator=generator))
            values = noise[start : start + parameter.numel()].view(parameter.shape)
            yield name, values + 1 if parameter.ndim == 1 and name.endswith(("weight", "layer_scalar")) else values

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
        options = {"quantization_config": transformers.BitsAndBytesConfig.from_dict(quantization), "device_map": "cpu"}
        model = structure.auto_class(config).from_pretrained(folder, disable_mmap=True, **options)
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
