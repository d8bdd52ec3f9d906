"""Fold an adapter into its base's checkpoint, a tensor at a time, and round the result to 16 bits.

The result has the base's own names and layout, so whatever reads the base reads it too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from finetune.common.errors import UsageError
from finetune.data.tokens.tokenizer import Vocabulary
from finetune.model.families import structure
from finetune.model.weights.dense import DenseCheckpoint
from finetune.model.weights.load import per_layer_embeddings, quantized_on_loading
from finetune.model.weights.quantized import through_quantization
from finetune.model.weights.rounding import Kept, rounded
from finetune.model.weights.shards import ADAPTER_FILE, PEFT_PREFIX, Checkpoint, Destination, destinations, lora_layers
from finetune.plan.precision import Precision


class _Update(NamedTuple):
    """What an adapter does to one matrix, taken as outputs by inputs."""

    lora_A: Tensor
    lora_B: Tensor
    """With the scale in it."""
    magnitude: Tensor | None = None

    def merged(self, base: Tensor) -> Tensor:
        weight = torch.addmm(base.float(), self.lora_B, self.lora_A)
        return weight if self.magnitude is None else weight.mul_((self.magnitude / weight.norm(dim=1))[:, None])

    def applied_apart(self, base: Tensor, x: Tensor) -> Tensor:
        output = base.float() @ x + self.lora_B @ (self.lora_A @ x)
        if self.magnitude is None:
            return output
        norms: Tensor = torch.addmm(base.float(), self.lora_B, self.lora_A).norm(dim=1)
        return output * (self.magnitude / norms)[:, None]


class Merger:
    def __init__(
        self,
        base: Path,
        adapter: Path | None,
        vocabulary: Vocabulary,
        trust_remote_code: bool,
        trained_on: tuple[Precision, torch.device] | None = None,
        before: Path | None = None,
    ) -> None:
        """`trained_on` says how training quantized the base. Without an adapter, `before` is what `base` began as."""
        config = structure.load_config(base, trust_remote_code)
        outline = structure.outline(config, trust_remote_code)
        self._base, self._vocabulary = DenseCheckpoint(base, config), vocabulary
        self._destinations = destinations(outline, self._base)
        self._in_fp32 = outline._keep_in_fp32_modules_strict or ()
        self._transposed = {f"{name}.weight" for name, module in outline.named_modules() if isinstance(module, Conv1D)}
        self._adapter: dict[str, Tensor] = load_file(adapter / ADAPTER_FILE) if adapter else {}

        self._dense: Callable[[str], Tensor] = self._stored
        if trained_on:
            quantized = quantized_on_loading(config, trust_remote_code)
            self._dense = AsTrained(self._stored, self._destinations, outline, quantized, *trained_on)
        self._before = DenseCheckpoint(before, structure.load_config(before, trust_remote_code)) if before else None

        paths = {module: name for name, module in outline.named_modules()}
        self._embedding, self._head = paths[outline.get_input_embeddings()], paths[outline.get_output_embeddings()]
        self._per_layer = [paths[module] for module in per_layer_embeddings(outline)]
        self.rows: int = outline.get_input_embeddings().weight.shape[0]
        """Of the merged model's embedding."""
        if adapter and max(vocabulary.trained_ids, default=0) >= self.rows:
            self.rows = vocabulary.size

        layers = lora_layers(outline, adapter) if adapter else {}
        self._layers = {_adapted_parameter(key, layer): (key, layer) for key, layer in layers.items()}
        self.adapted = [name for name, found in self._destinations.items() if found.parameter in self._layers]
        self._refuse_unmergeable()

    def tensors(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        adapted = set(self.adapted)
        for name, (parameter, *_) in self._destinations.items():
            if name in adapted:
                yield name, self._merged(name, dtype)
                continue
            tensor = self._dense(name)
            if not tensor.is_floating_point() or any(part in parameter for part in self._in_fp32):
                yield name, tensor
            elif self._adapter:
                yield name, self._with_tokens(parameter, tensor.to(dtype))
            else:
                yield name, rounded(tensor, dtype, name, self._as_it_began(name, tensor))

    def compare(self, written: Checkpoint) -> tuple[float | None, Kept]:
        """The worst layer's relative error against base plus adapter, applied apart; and the update that is kept."""
        errors, kept = [], Kept()
        for name in self.adapted:
            pairs = zip(self._matrices(name, self._dense(name)), self._matrices(name, written[name]), strict=True)
            for (base, update), (found, _) in pairs:
                x = torch.randn(base.shape[1], 8, generator=torch.Generator().manual_seed(0))
                expected = update.applied_apart(base, x)
                errors.append(float((found.float() @ x - expected).norm() / expected.norm()))
                kept = kept.plus(Kept.of(found, base, update.merged(base)))
        if self._before:
            for name in self._destinations:
                trained = self._dense(name)
                if (before := self._as_it_began(name, trained)) is not None:
                    kept = kept.plus(Kept.of(written[name], before, trained))
        return max(errors, default=None), kept

    def _merged(self, name: str, dtype: torch.dtype) -> Tensor:
        base = self._dense(name)
        merged = torch.empty(base.shape, dtype=dtype)
        pairs = zip(self._matrices(name, base), self._matrices(name, merged), strict=True)
        for index, ((matrix, update), (target, _)) in enumerate(pairs):
            target.copy_(rounded(update.merged(matrix), dtype, f"{name} {index}", matrix))
        return merged

    def _as_it_began(self, name: str, trained: Tensor) -> Tensor | None:
        """A whole model's tensor before training, if its base has one like it."""
        if self._before is None or name not in self._before or not trained.is_floating_point():
            return None
        before = self._before[name]
        return before if before.shape == trained.shape else None

    def _matrices(self, name: str, tensor: Tensor) -> Iterator[tuple[Tensor, _Update]]:
        """Views of a stored tensor as outputs by inputs, one for each expert that it holds, each with its update."""
        parameter, expert, part, parts, _ = self._destinations[name]
        key, layer = self._layers[parameter]
        lora_A, lora_B = (self._adapter[f"{key}.lora_{side}.weight"].float() for side in "AB")
        scale, experts = layer.scaling["default"], getattr(layer, "num_experts", 1)
        lora_A, lora_B = lora_A.unflatten(0, (experts, -1)), lora_B.unflatten(1, (-1, experts))  # peft's layout
        if tensor.ndim == 3:
            # Files have it either way round. A square one is taken to lie as in the model, as transformers takes it.
            outputs, inputs = len(lora_B), lora_A.shape[-1]
            as_in_model = getattr(layer.get_base_layer(), "is_transposed", False)
            transposed = as_in_model if outputs == inputs else tensor.shape[1] == inputs
            for index, matrix in enumerate(tensor.mT if transposed else tensor):
                yield matrix, _Update(lora_A[index], lora_B[..., index] * scale)
        else:
            magnitude = self._adapter.get(f"{key}.lora_magnitude_vector")
            update = _Update(lora_A[expert or 0], lora_B[..., expert or 0].chunk(parts)[part] * scale, magnitude)
            yield tensor.T if parameter in self._transposed else tensor, update

    def _stored(self, name: str) -> Tensor:
        turned = self._destinations[name].parameter in self._transposed and self._base.is_bitsandbytes(name)
        return self._base[name].T if turned else self._base[name]

    def _with_tokens(self, parameter: str, table: Tensor) -> Tensor:
        """A table with a row for each token gets the new and the trained ones; any other tensor stays as it is."""
        owner, vocabulary = parameter.rpartition(".")[0], self._vocabulary
        if not (self._adapter and vocabulary.trained_ids and owner in (self._embedding, self._head, *self._per_layer)):
            return table
        mean = table[: vocabulary.size - len(vocabulary.new_ids)].mean(0, dtype=torch.float32).to(table.dtype)
        table = torch.cat([table, mean.expand(max(self.rows - len(table), 0), *mean.shape)])
        if table.ndim == 1:  # the head's bias
            table[list(vocabulary.new_ids)] = mean
        elif owner not in self._per_layer:
            own, tied = (
                f"{PEFT_PREFIX}{each}.token_adapter.trainable_tokens_delta" for each in (owner, self._embedding)
            )
            table[list(vocabulary.trained_ids)] = rounded(
                self._adapter.get(own, self._adapter[tied]), table.dtype, tied
            )
        return table

    def _refuse_unmergeable(self) -> None:
        """Each of the adapter's layers must be stored whole, or an expert at a time."""
        found = (self._destinations[name] for name in self.adapted)
        plain = {
            each.parameter
            for each in found
            if not each.is_converted or hasattr(self._layers[each.parameter][1], "parameter_name")
        }
        keys = {key.partition(".lora_")[0] for key in self._adapter if ".lora_" in key}
        if lost := sorted(keys ^ {self._layers[parameter][0] for parameter in plain}):
            what = f"The adapter's layer {lost[0].removeprefix(PEFT_PREFIX)} has no counterpart in the base's files."
            raise UsageError(what, "Merge it in memory with peft's merge_and_unload().")


def _adapted_parameter(key: str, layer: Any) -> str:
    module = key.removeprefix(PEFT_PREFIX).replace(".base_layer", "")
    return f"{module}.{getattr(layer, 'parameter_name', 'weight')}"


# A base's tensors with the values that a quantized run trained against, one at a time and in the files' layout.


class AsTrained:
    def __init__(
        self,
        read: Callable[[str], Tensor],
        destinations: Mapping[str, Destination],
        outline: Any,
        quantized: set[str],
        precision: Precision,
        device: torch.device,
    ) -> None:
        """`quantized` names parameters of the `outline`."""
        self._read, self._destinations, self._precision, self._device = read, destinations, precision, device
        self._shapes = {name: each.shape for name, each in outline.named_parameters() if name in quantized}
        self._transposed = {f"{name}.weight" for name, module in outline.named_modules() if isinstance(module, Conv1D)}
        self._pieces: dict[str, list[str]] = defaultdict(list)
        for name, found in destinations.items():
            self._pieces[found.parameter].append(name)
        # Files list a block's experts in turn, each with its two tensors.
        self._whole = lru_cache(maxsize=2)(self._quantize_whole)

    def __call__(self, name: str) -> Tensor:
        parameter, expert, part, parts, _ = self._destinations[name]
        if parameter not in self._shapes:
            return self._read(name)
        if len(self._pieces[parameter]) > 1:
            whole = self._whole(parameter)
            return (whole if expert is None else whole[expert]).chunk(parts)[part]
        stored = self._read(name)
        if parameter in self._transposed or (stored.ndim == 3 and stored.shape != self._shapes[parameter]):
            return through_quantization(stored.mT, self._precision, self._device).mT
        return through_quantization(stored, self._precision, self._device)

    def _quantize_whole(self, parameter: str) -> Tensor:
        """The model holds these pieces as one tensor, and its scales are quantized together."""
        names = sorted(self._pieces[parameter], key=lambda name: self._destinations[name][1:3])
        whole = torch.cat([self._read(name) for name in names]).reshape(self._shapes[parameter])
        return through_quantization(whole, self._precision, self._device)
