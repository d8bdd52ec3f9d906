"""A merged model as GGUF. Llama, Mistral and Qwen are written here, and any other by llama.cpp's converter."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from finetune.common.errors import GuardError, UsageError, missing_extra
from finetune.common.files import read_json, write_json
from finetune.exporters.llama_cpp import LlamaCpp
from finetune.exporters.ollama import jinja_template
from finetune.inference.tuned import Tuned
from finetune.model.families.structure import load_config
from finetune.model.save import set_chat_template
from finetune.model.weights.shards import Checkpoint, as_array

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "mixtral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_WRITTEN_DIRECTLY = ("f16", "q8_0")
_YARN_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}

Array = NDArray[np.float32]


def refuse_unsupported(tuned: Tuned, kind: str, tools: LlamaCpp) -> None:
    if tuned.saved.vision:
        what = "This run was trained on images, and a GGUF file of it would lack the vision tower."
        raise UsageError(what, "Use --format merged, which has the tower and the processor.")
    if not find_spec("gguf"):
        raise missing_extra("--format gguf", "gguf")
    import gguf

    if (family := tuned.plan.facts.model_type) not in _ARCHITECTURES and not tools.checkout:
        raise UsageError(
            f"Our own GGUF writer covers {', '.join(_ARCHITECTURES)}, and this model is {family}.", CONVERTER
        )
    kinds = [name.removeprefix("MOSTLY_").lower() for name in gguf.LlamaFileType.__members__ if "MOSTLY" in name]
    if kind not in kinds:
        raise UsageError(f"--quantize {kind} is not a GGUF type.", "Use f16, q8_0, or one such as q4_k_m or q5_k_m.")
    if kind not in _WRITTEN_DIRECTLY and not tools.quantizer:
        raise UsageError(f"--quantize {kind} needs llama-quantize.", "Install llama.cpp, or use f16 or q8_0.")


def write_gguf(tuned: Tuned, merged: Path, path: Path, kind: str, tools: LlamaCpp) -> None:
    """`merged` is a scratch folder, and may be changed."""
    if kind not in _WRITTEN_DIRECTLY:
        write_gguf(tuned, merged, merged / "f16.gguf", "f16", tools)
        tools.quantize(merged / "f16.gguf", path, kind)
    elif tools.checkout:
        set_chat_template(merged, jinja_template(tuned))
        # The converter takes the file's sampling settings from here.
        write_json(
            merged / "generation_config.json", read_json(merged / "generation_config.json") | {"temperature": 0.0}
        )
        tools.convert(merged, path, kind, name=tuned.folder.path.name)
        _check_converted(tuned, path)
    else:
        _write(tuned, merged, path, kind)


def _check_converted(tuned: Tuned, path: Path) -> None:
    """The converter knows the weights best, but it may lose what training changed in the tokenizer."""
    import gguf

    try:
        fields = gguf.GGUFReader(path).fields
    except (OSError, ValueError) as error:
        raise GuardError("llama.cpp's converter wrote no GGUF file.", "Update the checkout.", str(error)) from None
    tokens, template = (fields.get(f"tokenizer.{name}") for name in ("ggml.tokens", "chat_template"))
    vocabulary, names = tuned.saved.vocabulary, tuned.tokenizer.convert_ids_to_tokens
    lost = [
        f"the token {names(index)}"
        for index in (vocabulary.stop_id, *vocabulary.trained_ids)
        if not tokens or index >= len(tokens.data) or tokens.contents(index) != names(index)
    ]
    if not template or template.contents() != jinja_template(tuned):
        lost.append("the chat template")
    if lost:
        fix = "Update the checkout, or serve an export made with --format merged."
        raise GuardError("llama.cpp's converter left out some of what was trained.", fix, ", ".join(lost))


def _write(tuned: Tuned, merged: Path, path: Path, kind: str) -> None:
    import gguf

    config = load_config(merged)
    architecture, facts = _ARCHITECTURES[config.model_type], tuned.plan.facts
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(tuned.folder.path.name)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config, facts.head_dim)
    add_vocabulary(writer, tuned, config.vocab_size)
    writer.add_sampling_temp(0)
    writer.add_chat_template(jinja_template(tuned))

    def encoded() -> Iterator[tuple[str, Any, Any]]:
        for name, array in _tensors(Checkpoint(merged), config, architecture, facts.head_dim):
            fits_blocks = kind == "q8_0" and array.shape[-1] % 32 == 0
            stored = "F32" if array.ndim == 1 or "gate_inp" in name else "Q8_0" if fits_blocks else "F16"
            yield name, array, gguf.GGMLQuantizationType[stored]

    # The header lists every tensor, so they are read twice and only one is ever in memory.
    for name, array, stored in encoded():
        size = int(np.prod(gguf.quant_shape_to_byte_shape(array.shape, stored)))
        writer.add_tensor_info(name, array.shape, array.dtype, size, stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _, array, stored in encoded():
        writer.write_tensor_data(np.ascontiguousarray(gguf.quantize(array, stored)))
    writer.close()


def _add_shape(writer: Any, config: Any, head_dim: int) -> None:
    import gguf

    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    if config.model_type == "mixtral":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    rope = config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(
            rope.get("original_max_position_embeddings", config.max_position_embeddings)
        )
    elif rope["rope_type"] not in ("default", "llama3"):
        raise UsageError(f"GGUF export does not cover {rope['rope_type']} rotary scaling.", CONVERTER)
    if rope["rope_type"] == "yarn":
        _add_yarn(writer, config)


def _add_yarn(writer: Any, config: Any) -> None:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope, (_, attention_factor) = config.rope_parameters, ROPE_INIT_FUNCTIONS["yarn"](config)
    writer.add_rope_scaling_yarn_beta_fast(rope.get("beta_fast") or _YARN_BETAS["beta_fast"])
    writer.add_rope_scaling_yarn_beta_slow(rope.get("beta_slow") or _YARN_BETAS["beta_slow"])
    writer.add_rope_scaling_yarn_attn_factor(attention_factor)
    # llama.cpp ignores that key, and takes YaRN's usual factor. It does multiply that by this one.
    writer.add_rope_scaling_attn_factors(attention_factor / (1 + 0.1 * math.log(max(rope["factor"], 1))))


def yarn_options(tuned: Tuned, merged: Path) -> list[str]:
    """For these architectures llama.cpp takes YaRN's betas from its command line alone."""
    rope = load_config(merged).rope_parameters if tuned.plan.facts.model_type in _ARCHITECTURES else {}
    options = []
    for name, usual in _YARN_BETAS.items():
        if rope.get(name) not in (None, usual):
            options += [f"--yarn-{name.replace('_', '-')}", f"{rope[name]:g}"]
    return options


@torch.no_grad()
def round_to_q8_0(model: Any) -> None:
    """Give a model's matrices the values that they have in a file of that type."""
    import gguf

    kind = gguf.GGMLQuantizationType.Q8_0
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and parameter.shape[-1] % 32 == 0 and not name.endswith(".gate.weight"):
            parameter.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(as_array(parameter.cpu()), kind), kind)))


def _tensors(checkpoint: Checkpoint, config: Any, architecture: str, head_dim: int) -> Iterator[tuple[str, Array]]:
    import gguf
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    if config.rope_parameters["rope_type"] == "llama3":  # llama.cpp takes it as a divisor for each frequency
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        yield "rope_freqs.weight", as_array(plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0])
    for name in checkpoint:
        if expert := re.fullmatch(r"model\.(layers\.\d+)\.block_sparse_moe\.experts\.(\d+)\.(w\d)\.weight", name):
            if expert[2] == "0":
                each = (name.replace(".experts.0.", f".experts.{index}.") for index in range(config.num_local_experts))
                stacked = names.get_name(f"{expert[1]}.feed_forward.experts.{expert[3]}")
                yield f"{stacked}.weight", np.stack([as_array(checkpoint[one]) for one in each])
        elif not name.endswith("inv_freq"):
            if (target := names.get_name(name, (".weight", ".bias"))) is None:
                raise UsageError(f"GGUF has no name for the tensor {name}.", CONVERTER)
            array = as_array(checkpoint[name])
            if architecture == "llama" and re.search(r"\.attn_[qk]\.", target):
                # transformers rotates a head's two halves, and llama.cpp its adjacent pairs.
                array = array.reshape(-1, 2, head_dim // 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
            yield target, array


# A transformers tokenizer as llama.cpp's vocabulary. One that llama.cpp would split differently is refused.

CONVERTER = "Add --llama-cpp DIR, to run the convert_hf_to_gguf.py of your llama.cpp checkout."

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
)
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
# How text is split before merging, and llama.cpp's name for that rule.
_PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES, "ByteLevel"): "llama-bpe",
    (_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES, "ByteLevel"): "qwen2",
    (_CASED + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES, "ByteLevel"): "tekken",
}


def add_vocabulary(writer: Any, tuned: Tuned, size: int) -> None:
    from gguf import TokenType

    tokenizer, stop_ids, is_chat = tuned.tokenizer, tuned.saved.stop_ids, tuned.saved.uses_template
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    model, added = spec["model"], tokenizer.added_tokens_decoder
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(size)]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", [])]
    is_sentencepiece = model["type"] == "BPE" and model["byte_fallback"]

    def kind(index: int) -> Any:
        if index in added:
            # llama.cpp prints no control token, and release 0.1 made one of a label such as <|yes|>.
            is_label = index in tuned.saved.vocabulary.new_ids and tokens[index] not in str(tokenizer.chat_template)
            is_control = index in stop_ids or (added[index].special and not is_label)
            return TokenType.CONTROL if is_control else TokenType.USER_DEFINED
        if is_sentencepiece and re.fullmatch("<0x[0-9A-F]{2}>", tokens[index]):
            return TokenType.BYTE
        return TokenType.NORMAL if index in by_id else TokenType.UNUSED

    if is_sentencepiece:
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        # llama.cpp puts this space at the start and after every control token. A tokenizer may do only the first,
        # so it is asked about the one that the trained prompts have.
        first = tokenizer.tokenize(f"{tokenizer.eos_token}a")[1] if is_chat else tokenizer.tokenize("a")[0]
        writer.add_add_space_prefix(first.startswith("▁"))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer(spec))
        writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_token_list(tokens)
    writer.add_token_types([kind(index) for index in range(size)])
    writer.add_eos_token_id(stop_ids[0])
    writer.add_bos_token_id(stop_ids[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    writer.add_add_bos_token(tuned.starts_with_bos())
    if len(stop_ids) > 1 and stop_ids[1] < size:
        writer.add_eot_token_id(stop_ids[1])


def _pre_tokenizer(spec: dict[str, Any]) -> str:
    whole = spec["pre_tokenizer"] or {"type": "none"}
    steps = whole.get("pretokenizers", [whole])
    signature = tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in steps)
    if spec["model"]["type"] != "BPE" or signature not in _PRE_TOKENIZERS:
        raise UsageError(
            "This tokenizer splits text by a rule that we cannot name to llama.cpp.", CONVERTER, str(signature)
        )
    return _PRE_TOKENIZERS[signature]
