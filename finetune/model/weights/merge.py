"""Fold an adapter into its base's checkpoint, a tensor at a time, never into quantized weights."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from finetune.data.tokens.tokenizer import Vocabulary
from finetune.errors import FinetuneError
from finetune.files import read_json
from finetune.model.families import structure
from finetune.model.weights.quantized import bnb
from finetune.model.weights.shards import Checkpoint

_QUANTIZATION_STATE = re.compile(r"\.weight\.(absmax|quant_map|nested_\w+|quant_state\..*)$|\.(SCB|weight_format)$")
_PEFT_PREFIX = "base_model.model."


class Merger:
    def __init__(self, base: Path, adapter: Path | None, vocabulary: Vocabulary, trust_remote_code: bool) -> None:
        self._base, self._vocabulary = Checkpoint(base), vocabulary
        self.config = structure.load_config(base, trust_remote_code)
        if hasattr(self.config, "quantization_config"):
            del self.config.quantization_config
        with torch.device("meta"):
            outline = structure.build(type(self.config).from_dict(self.config.to_dict()), trust_remote_code)
        self._names = [name for name in self._base if not _QUANTIZATION_STATE.search(name)]
        self._transposed = any(isinstance(module, Conv1D) for module in outline.modules())
        self._in_fp32 = outline._keep_in_fp32_modules_strict or ()
        self._rows = outline.get_input_embeddings().weight.shape[0]
        self._settings: dict[str, Any] = read_json(adapter / "adapter_config.json") if adapter else {}
        saved = load_file(adapter / "adapter_model.safetensors") if adapter else {}
        self._adapter = {name.removeprefix(_PEFT_PREFIX): tensor for name, tensor in saved.items()}
        modules = [name.removesuffix(".lora_A.weight") for name in self._adapter if name.endswith(".lora_A.weight")]
        self.adapted = {self._on_disk(module): module for module in modules}
        embedding = next(name for name, module in outline.named_modules() if module is outline.get_input_embeddings())
        self._tokens = {
            name.partition(".token_adapter")[0]: rows for name, rows in self._adapter.items() if "_tokens_" in name
        }
        self._embedding = (self._on_disk(embedding), embedding) if self._tokens else ("", "")
        if self._tokens and max(vocabulary.trained_ids) >= self._rows:
            self.config.get_text_config().vocab_size = vocabulary.size

    def tensors(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        for name in self._names:
            tensor = self._merged(name) if name in self.adapted else self._dense(name)
            if self._tokens and tensor.shape[:1] == (self._rows,) and not re.search(r"\.\d+\.|pos|wpe", name):
                tensor = self._with_tokens(name, tensor)
            kept = not tensor.is_floating_point() or any(part in name for part in self._in_fp32)
            yield name, tensor if kept else tensor.to(dtype)

    def difference(self, name: str, written: Tensor) -> float:
        """Relative, between a written layer and its base plus adapter, applied apart, on random inputs."""
        down, up, magnitude = self._factors(name)
        x = torch.randn(down.shape[1], 8, generator=torch.Generator().manual_seed(0))
        base = self._as_linear(self._dense(name))
        expected = base @ x + up @ (down @ x)
        if magnitude is not None:
            expected *= (magnitude / torch.addmm(base, up, down).norm(dim=1))[:, None]
        return float((self._as_linear(written) @ x - expected).norm() / expected.norm())

    def _merged(self, name: str) -> Tensor:
        down, up, magnitude = self._factors(name)
        weight = torch.addmm(self._as_linear(self._dense(name)), up, down)
        if magnitude is not None:
            weight *= (magnitude / weight.norm(dim=1))[:, None]
        return weight.T if self._transposed else weight

    def _factors(self, name: str) -> tuple[Tensor, Tensor, Tensor | None]:
        module, rank = self.adapted[name], self._settings["r"]
        scale = self._settings["lora_alpha"] / (math.sqrt(rank) if self._settings["use_rslora"] else rank)
        down, up = (self._adapter[f"{module}.lora_{side}.weight"].float() for side in "AB")
        return down, up * scale, self._adapter.get(f"{module}.lora_magnitude_vector")

    def _as_linear(self, weight: Tensor) -> Tensor:
        return (weight.T if self._transposed else weight).float()

    def _dense(self, name: str) -> Tensor:
        tensor, scales = self._base[name], f"{name.removesuffix('.weight')}.SCB"
        if f"{name}.absmax" in self._base:
            stored = {key: self._base[key] for key in self._base if key.startswith(f"{name}.")}
            tensor = bnb.functional.dequantize_4bit(tensor, bnb.functional.QuantState.from_dict(stored, "cpu"))
        elif name.endswith(".weight") and scales in self._base:
            tensor = tensor * (self._base[scales].float() / 127)[:, None]
        else:
            return tensor
        return tensor.T if self._transposed else tensor

    def _with_tokens(self, name: str, table: Tensor) -> Tensor:
        """The embedding, the head (the embedding's rows again, if they are tied) or the head's bias."""
        vocabulary, added = self._vocabulary, self.config.get_text_config().vocab_size - self._rows
        mean = table[: vocabulary.size - len(vocabulary.new_ids)].mean(0, dtype=torch.float32).to(table.dtype)
        table = torch.cat([table, mean.expand(added, *mean.shape)])
        if table.ndim == 1:
            table[list(vocabulary.new_ids)] = mean
            return table
        on_disk, embedding = self._embedding
        owner = embedding if name == on_disk else next((each for each in self._tokens if each != embedding), embedding)
        table[list(vocabulary.trained_ids)] = self._tokens[owner].to(table.dtype)
        return table

    def _on_disk(self, module: str) -> str:
        """Checkpoints differ from the loaded model in their prefixes, so the longest common ending decides."""
        parts = f"{module}.weight".split(".")
        shortest = next((index for index, part in enumerate(parts) if part.isdigit()), len(parts) - 2)
        for start in range(shortest + 1):
            ending = "." + ".".join(parts[start:])
            if matches := [name for name in self._names if f".{name}".endswith(ending)]:
                return max(matches, key=lambda name: len(set(name.split(".")) & set(parts)))
        fix = "Merge it in memory with peft's merge_and_unload()."
        raise FinetuneError(f"The adapter's layer {module} has no counterpart in the base's files.", fix)
