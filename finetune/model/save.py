"""Write a trained model as a folder that stock peft or transformers loads."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from finetune.common.errors import UsageError
from finetune.common.files import read_json, remove, write_json, write_text
from finetune.common.hub import ModelFiles
from finetune.config.schema import Dtype
from finetune.data.tokens.prompting import Prompting, with_preamble, without_preamble
from finetune.data.tokens.tokenizer import Vocabulary, load_tokenizer
from finetune.data.tokens.vision import Vision
from finetune.model.families import structure
from finetune.model.network import Network
from finetune.model.weights.dense import DenseCheckpoint
from finetune.model.weights.load import gathered, shape_of
from finetune.model.weights.quantized import TORCH
from finetune.model.weights.rounding import rounded
from finetune.model.weights.shards import Checkpoint, destinations, extend_checkpoint


def collect(network: Network, masters: Iterable[tuple[str, Tensor]], keep: bool) -> dict[str, Tensor]:
    """What will be saved, whole and on the host. Every rank must call it; only one needs to `keep` the result.

    An adapter is saved as its fp32 masters, and a whole model as it computes.
    """
    if hasattr(network.model, "peft_config"):
        return {name: tensor.detach().cpu().contiguous() for name, tensor in masters if keep}
    state = {name: tensor.cpu() for name, tensor in network.model.state_dict().items() if keep}
    copies: dict[int, Tensor] = {}
    for name, parameter in network.model.named_parameters(remove_duplicate=False):
        if id(parameter) not in copies:  # tied weights stay one tensor
            with gathered(parameter):
                copies[id(parameter)] = (
                    parameter.detach().to("cpu", copy=hasattr(parameter, "ds_id")) if keep else parameter
                )
        state[name] = copies[id(parameter)]
    return state if keep else {}


@torch.no_grad()
def keep_small_updates(network: Network, masters: Iterable[tuple[str, Tensor]]) -> None:
    """Round a whole model's masters into its 16-bit weights as they are to be saved. Every rank must call it."""
    parameters = dict(network.model.named_parameters())
    if hasattr(network.model, "peft_config") or all(each.dtype == torch.float32 for each in parameters.values()):
        return
    for name, master in masters:
        with gathered(parameters[name], modify=True):
            parameters[name].copy_(rounded(master, parameters[name].dtype, name))


def write_model(
    folder: Path,
    model: Any,
    state: dict[str, Tensor],
    base: ModelFiles,
    vocabulary: Vocabulary,
    prompting: Prompting | None,
    compute: Dtype,
    trust_remote_code: bool,
) -> list[int]:
    """Returns the ids on which generation stops. There is no `prompting` after training on plain text."""
    if hasattr(model, "peft_config"):
        adapter = model.peft_config["default"]
        adapter.base_model_name_or_path, adapter.revision = base.name, base.commit
        model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
    else:
        # transformers refuses to save sampling settings that contradict each other, as some bases' do.
        model.generation_config = greedy(model.generation_config, stop_ids_of(model, vocabulary))
        model.save_pretrained(folder, state_dict=dict(state), max_shard_size="5GB")
        extend_checkpoint(_never_loaded(base.folder, folder, state, trust_remote_code), folder)
    return write_side_files(folder, model, base, vocabulary, prompting, compute, trust_remote_code)


def write_side_files(
    folder: Path,
    model: Any,
    base: ModelFiles,
    vocabulary: Vocabulary,
    prompting: Prompting | None,
    compute: Dtype,
    trust_remote_code: bool,
) -> list[int]:
    """All but the weights. Returns the ids on which generation stops."""
    stop_ids = stop_ids_of(model, vocabulary)
    greedy(model.generation_config, stop_ids).save_pretrained(folder)
    if not hasattr(model, "peft_config"):
        rows = shape_of(model.get_input_embeddings().weight)[0]
        write_config(base.folder, folder, compute, rows, trust_remote_code)
    tokenizer = load_tokenizer(vocabulary.folder, trust_remote_code)
    if not prompting and not vocabulary.was_chat_model and vocabulary.template == "plain":  # it was never used
        tokenizer.chat_template = None
    write_processors(base.folder, folder, tokenizer, prompting, trust_remote_code)
    return stop_ids


def _never_loaded(
    base: Path, folder: Path, state: dict[str, Tensor], trust_remote_code: bool
) -> Iterator[tuple[str, Tensor]]:
    """The base's towers, and what transformers knowingly skips and others read, such as multi-token prediction."""
    config = structure.load_config(base, trust_remote_code)
    outline, stored, saved = (
        structure.outline(config, trust_remote_code),
        DenseCheckpoint(base, config),
        Checkpoint(folder),
    )
    whole, skipped = outline.state_dict().keys(), outline._keys_to_ignore_on_load_unexpected or ()
    for name, (parameter, *_) in destinations(outline, stored).items():
        is_known = parameter in whole or any(re.search(pattern, parameter) for pattern in skipped)
        if is_known and parameter not in state and name not in saved:
            yield name, stored[name]


def stop_ids_of(model: Any, vocabulary: Vocabulary) -> list[int]:
    """The template's stop token first, so that stock `generate` ends where the answers did."""
    own = model.generation_config.eos_token_id
    listed = own if isinstance(own, list) else [own]
    return [token for token in dict.fromkeys([vocabulary.stop_id, vocabulary.eos_id, *listed]) if token is not None]


# The files beside a model's weights, as its base has them, changed only where training changed them.
# transformers would write them anew in its own newest form. Other readers (llama.cpp's converter, Ollama, transformers
# 4) then miss `tokenizer.model`, or ignore a renamed setting and use a default.

TOKENIZER_FILES = (
    *("tokenizer*", "*vocab*", "merges.txt", "*.model", "*.tiktoken", "tekken.json"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.*"),
)
_PROCESSOR_FILES = ("*processor*.json",)
_SAMPLE = "It's 12,345 °C,  naïve\n\n 🙂"


def write_config(base: Path, folder: Path, dtype: Dtype, rows: int, trust_remote_code: bool) -> None:
    """For unquantized weights in `dtype`, with an embedding of `rows` tokens."""
    config, settings = structure.load_config(base, trust_remote_code), read_json(base / "config.json")
    text, inner = config.get_text_config(), structure.text_section(config)
    language = settings.setdefault(inner, {}) if inner else settings
    for section in (settings, *(settings.get(name) or {} for name in config.sub_configs)):
        section.pop("quantization_config", None)
        section |= dict.fromkeys(section.keys() & {"dtype", "torch_dtype"}, str(TORCH[dtype]).removeprefix("torch."))
    if rows != text.vocab_size:
        language["vocab_size"] = rows
        settings |= dict.fromkeys(settings.keys() & {"vocab_size"}, rows)
        if getattr(text, "hidden_size_per_layer_input", None):
            language["vocab_size_per_layer_input"] = rows
    if not trust_remote_code:
        settings["architectures"] = [structure.auto_class(config)._model_mapping[type(config)].__name__]
    write_json(folder / "config.json", _without_paths(settings))


def greedy(own: Any, stop_ids: Sequence[int]) -> Any:
    """A generation config that decodes as our verbs do. The base's penalties would change even greedy answers."""
    padding = own.pad_token_id if (own.pad_token_id or 0) >= 0 else None
    return GenerationConfig(bos_token_id=own.bos_token_id, eos_token_id=list(stop_ids), pad_token_id=padding)


def write_processors(
    base: Path, folder: Path, trained: Any, prompting: Prompting | None, trust_remote_code: bool
) -> None:
    """The base's processor and tokenizer files, with the tokens of the `trained` tokenizer and the trained prompt."""
    _write_tokenizer(base, folder, trained, trust_remote_code)
    copied = folder / "chat_template.jinja"
    if copied.exists() and (text := copied.read_text("utf-8")) != without_preamble(text):  # an earlier run's prompt
        set_chat_template(folder, without_preamble(text))
    if prompting:
        template = with_preamble(trained, prompting)
        if template != trained.chat_template:  # also where it has several, of which one was trained
            set_chat_template(folder, template)
        if prompting.vision:
            _write_image_settings(folder, prompting.vision, template)
    settings = folder / "tokenizer_config.json"
    if settings.exists() and (unplaced := _without_paths(read_json(settings))) != read_json(settings):
        write_json(settings, unplaced)


def _write_image_settings(folder: Path, vision: Vision, template: str) -> None:
    """A processor reads each from either of two files."""
    write_json(folder / "preprocessor_config.json", vision.processor)
    path = folder / "processor_config.json"
    settings = read_json(path) if path.exists() else {}
    if "image_processor" in settings:
        settings["image_processor"] = vision.processor
    if vision.family == "idefics3":
        settings["image_seq_len"] = vision.tile_tokens
    elif vision.family != "qwen":
        settings["image_seq_length"] = vision.tile_tokens or vision.processor["max_soft_tokens"]
    if settings:
        write_json(path, settings)
    set_chat_template(folder, template)  # a processor does not look into its tokenizer's settings for it


def _write_tokenizer(base: Path, folder: Path, trained: Any, trust_remote_code: bool) -> None:
    _copy(base, folder, (*_PROCESSOR_FILES, *["*.py"] * trust_remote_code))
    try:
        own = load_tokenizer(base, trust_remote_code)
    except UsageError:  # an adapter may bring the tokenizer that its base lacks
        trained.save_pretrained(folder)
        return
    _copy(base, folder, TOKENIZER_FILES)
    settings = folder / "tokenizer_config.json"
    if not (settings.exists() and read_json(settings).get("tokenizer_class")):
        # It would be found through config.json, which an adapter lacks. GPT-2's then has no stop token.
        _update(settings, {"tokenizer_class": type(own).__name__}, create=True)
    if _behaviour(own) == _behaviour(trained):
        return
    (folder / "tekken.json").unlink(missing_ok=True)  # Mistral's own tokenizer would be preferred, and knows no change
    if trained.chat_template != own.chat_template:
        set_chat_template(folder, trained.get_chat_template())
    if trained.eos_token != own.eos_token:
        _update(folder / "tokenizer_config.json", {"eos_token": trained.eos_token}, create=True)
        _update(folder / "special_tokens_map.json", {"eos_token": trained.eos_token})
    if added := dict(trained.get_added_vocab().items() - own.get_vocab().items()):
        trained.backend_tokenizer.save(str(folder / "tokenizer.json"))
        described = {str(index): token.__getstate__() for index, token in trained.added_tokens_decoder.items()}
        _update(folder / "tokenizer_config.json", {"added_tokens_decoder": described}, create=True)
        _update(folder / "added_tokens.json", added, create=(folder / "tokenizer.model").exists())
    if _behaviour(load_tokenizer(folder, trust_remote_code)) != _behaviour(trained):
        trained.save_pretrained(folder)  # what was trained matters more than what older readers can load


def set_chat_template(folder: Path, template: str) -> None:
    """In every place where one reader or another looks for it."""
    write_text(folder / "chat_template.jinja", template)
    remove(folder / "additional_chat_templates")
    remove(folder / "tekken.json")  # Mistral's own tokenizer would be preferred, and has no template
    for name in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
        if (folder / name).exists() and "chat_template" in read_json(folder / name):
            _update(folder / name, {"chat_template": template})


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Whoever saved the base left the places of its files in its settings."""
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not (key in ("name_or_path", "_name_or_path") or (key.endswith("_file") and "/" in str(value)))
    }


def _behaviour(tokenizer: Any) -> tuple[Any, ...]:
    sample = tokenizer.encode(_SAMPLE + "a".join(sorted(tokenizer.get_added_vocab())[:64]))
    return tokenizer.chat_template, tokenizer.eos_token, tokenizer.get_added_vocab(), sample


def _copy(source: Path, folder: Path, patterns: tuple[str, ...]) -> None:
    for path in {path for pattern in patterns for path in source.glob(pattern) if path.is_file()}:
        shutil.copyfile(path, folder / path.name)


def _update(path: Path, changes: dict[str, Any], create: bool = False) -> None:
    if create or path.exists():
        write_json(path, (read_json(path) if path.exists() else {}) | changes)
