"""Write a trained model as a folder that stock peft or transformers loads."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from finetune.data.tokens.tokenizer import Vocabulary
from finetune.hub import ModelFiles
from finetune.model.network import Network
from finetune.model.weights.load import gathered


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


def write_model(
    folder: Path, model: Any, state: dict[str, Tensor], base: ModelFiles, vocabulary: Vocabulary, is_chat: bool
) -> list[int]:
    """Returns the ids on which generation stops."""
    generation = model.generation_config
    stop_ids = generation.eos_token_id = _stop_ids(generation.eos_token_id, vocabulary)
    if hasattr(model, "peft_config"):
        adapter = model.peft_config["default"]
        adapter.base_model_name_or_path, adapter.revision = base.name, base.commit
        model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
        generation.to_json_file(folder / "generation_config.json")
    else:
        model.save_pretrained(folder, state_dict=dict(state), max_shard_size="5GB")
    unused_template = not is_chat and not vocabulary.was_chat_model and vocabulary.template == "plain"
    ignored = shutil.ignore_patterns("chat_template.jinja") if unused_template else None
    shutil.copytree(vocabulary.folder, folder, ignore=ignored, dirs_exist_ok=True)
    return stop_ids


def _stop_ids(own: int | list[int] | None, vocabulary: Vocabulary) -> list[int]:
    """The template's stop token first, so that stock `generate` ends where the answers did."""
    listed = own if isinstance(own, list) else [own]
    return [token for token in dict.fromkeys([vocabulary.stop_id, vocabulary.eos_id, *listed]) if token is not None]
