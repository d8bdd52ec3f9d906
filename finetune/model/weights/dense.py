"""A checkpoint's tensors as dense ones, whether they are stored by bitsandbytes, in FP8 or in MXFP4."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from finetune.common.errors import UsageError
from finetune.model.weights.quantized import bnb
from finetune.model.weights.shards import Checkpoint

_SCALES = re.compile(
    r"\.weight\.(absmax|quant_map|nested_\w+|quant_state\..*)$|\.(SCB|weight_format)$"  # bitsandbytes
    r"|(_scale_inv|\.weight_scale|activation_scale|\.input_scale(_ub)?|_proj\.[kv]_scale|_attn\.[kv]_scale)$"  # FP8
    r"|_proj_scales$"  # MXFP4
)
_FP8_SCALES = ("_scale_inv", "_scale")
_MXFP4_BLOCKS = "_blocks"


def stored_format(config: Any) -> Literal[4, 8, "fp8", "mxfp4"] | None:
    """bitsandbytes' bits, which are trained on as they are, or a format that is dequantized first."""
    if not (settings := _quantization(config)):
        return None
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return 4 if settings.get("load_in_4bit") else 8
    method = settings.get("quant_method")
    if method in ("fp8", "fbgemm_fp8") or settings.get("format") == "float-quantized":
        return "fp8"
    if method == "mxfp4":
        return "mxfp4"
    what = f"This checkpoint is quantized with {method}, which cannot be trained here."
    raise UsageError(what, "Name the unquantized model, or one in FP8, in MXFP4 or quantized with bitsandbytes.")


def _quantization(config: Any) -> dict[str, Any]:
    parts = (config, config.get_text_config())
    return next(filter(None, (vars(part).get("quantization_config") for part in parts)), {})


class DenseCheckpoint:
    """Under the names that the unquantized checkpoint would have. bitsandbytes stores outputs by inputs."""

    def __init__(self, folder: Path, config: Any) -> None:
        self._stored, self._block = Checkpoint(folder), _quantization(config).get("weight_block_size")
        is_quantized = stored_format(config) is not None
        self._names = dict.fromkeys(
            re.sub(f"(?<=_proj){_MXFP4_BLOCKS}$", "", name)
            for name in self._stored
            if not (is_quantized and _SCALES.search(name))
        )

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __getitem__(self, name: str) -> Tensor:
        return self._read(name, "cpu")

    def is_bitsandbytes(self, name: str) -> bool:
        return f"{name}.absmax" in self._stored or re.sub(r"\.weight$|$", ".SCB", name, count=1) in self._stored

    def lazily(self) -> dict[str, Tensor]:
        """A state dict for transformers, in which each tensor is read only when the loader comes to it."""
        return {name: _Unread(self._read(name, "meta"), self, name) for name in self}

    def _read(self, name: str, device: str) -> Tensor:
        stored = self._stored
        if name not in stored:
            return _from_mxfp4(stored[name + _MXFP4_BLOCKS].to(device), stored[f"{name}_scales"].to(device))
        tensor = stored[name].to(device)
        if f"{name}.absmax" in stored:
            state = {key: stored[key] for key in stored if key.startswith(f"{name}.")}
            return bnb.functional.dequantize_4bit(tensor, bnb.functional.QuantState.from_dict(state, "cpu"))  # type: ignore[no-any-return]
        if self.is_bitsandbytes(name):
            return tensor * (stored[f"{name.removesuffix('.weight')}.SCB"].float() / 127)[:, None]
        if tensor.is_floating_point() and tensor.element_size() == 1:
            if not (suffix := next((each for each in _FP8_SCALES if name + each in stored), None)):
                fix = "Download the model again, or name the unquantized one."
                raise UsageError(f"The checkpoint has no scale for its FP8 tensor {name}.", fix)
            return _from_fp8(tensor, stored[name + suffix].to(device), self._block)
        return tensor


def _from_fp8(weight: Tensor, scales: Tensor, block: list[int] | None) -> Tensor:
    """There is one scale for each matrix, each row or each block. The last blocks may be cut short."""
    *experts, rows, columns = weight.shape
    if scales.dtype == torch.uint8:  # powers of two
        scales = (scales.float() - 127).exp2()
    scales = scales.float() if scales.ndim == weight.ndim else scales.float().reshape(*experts, -1, 1)
    height, width = block or (rows // scales.shape[-2], columns // scales.shape[-1])
    by_row = scales.repeat_interleave(height if scales.shape[-2] > 1 else 1, -2)[..., :rows, :]
    dense = weight.float()
    for index, part in enumerate(dense.split(width if scales.shape[-1] > 1 else columns, -1)):
        part.mul_(by_row[..., index, None])
    return dense


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """From [experts, outputs, inputs / 32, 16] to [experts, inputs, outputs]. bf16 holds every value exactly."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, outputs, groups, _ = blocks.shape
    dense = blocks.new_empty(experts, 32 * groups, outputs, dtype=torch.bfloat16)
    for expert in range(0 if blocks.is_meta else experts):  # its indices take eight times the result's room
        dense[expert] = convert_moe_packed_tensors(blocks[expert, None], scales[expert, None])[0]
    return dense


class _Unread(Tensor):
    """Has a tensor's shape and dtype. Any operation on it reads the tensor, and keeps nothing."""

    source: tuple[DenseCheckpoint, str]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, like: Tensor, checkpoint: DenseCheckpoint, name: str) -> Any:
        unread: Any = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=torch.device("cpu"))
        unread.source = checkpoint, name
        return unread

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda unread: unread.source[0][unread.source[1]], (args, kwargs or {}))
        return func(*args, **kwargs)
