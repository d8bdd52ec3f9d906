"""4- and 8-bit weights: how they are made, how they are stored, and how they become dense again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from finetune.common.upstream import dequantize_4bit_by_block, import_bitsandbytes, keep_4bit_layout, keep_8bit_scales
from finetune.model.families import structure
from finetune.plan.precision import Precision

# The plan's names for dtypes, as torch's.

TORCH = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "uint8": torch.uint8}


def parameter_dtype(name: str, precision: Precision) -> torch.dtype:
    """Of an unquantized parameter."""
    kept = "lora_" not in name and any(module in name for module in precision.fp32_modules)
    return torch.float32 if kept else TORCH[precision.compute]


# 4- and 8-bit weights: how they are made, how they are stored, and how they become dense again.

bnb: Any = import_bitsandbytes()
dequantize_4bit_by_block(bnb.cextension.lib)


def quantization_config(precision: Precision, skipped: list[str]) -> Any:
    if precision.method == "lora8bit":
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=skipped)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=TORCH[precision.compute],
        llm_int8_skip_modules=skipped,
    )


def conform(model: nn.Module, precision: Precision) -> None:
    """Give 4-bit layers the plan's dtypes, whatever a pre-quantized checkpoint chose. The bytes do not change."""
    keep_4bit_layout(model)
    modules: list[Any] = list(model.modules())
    for module in modules:
        if parametrize.is_parametrized(module) and hasattr(module, "has_gate"):
            # transformers' default reads the weights to choose a product by their size, and each read dequantizes them.
            module.config._experts_implementation = "grouped_mm"
    for module in model.modules():
        if isinstance(module, bnb.nn.Linear8bitLt):
            module.init_8bit_state()  # what its own forward, which we replace, does first
    keep_8bit_scales(model)
    for module in model.modules():
        if isinstance(module, bnb.nn.Linear4bit) and not hasattr(module.weight, "ds_id"):
            conform_4bit(module, module.weight, precision)


def conform_4bit(layer: Any, weight: Any, precision: Precision) -> None:
    storage, compute = TORCH[precision.storage or "uint8"], TORCH[precision.compute]
    weight.data = weight.data.view(-1).view(storage).view(-1, 1)
    layer.quant_storage = weight.quant_storage = storage
    layer.compute_dtype = weight.quant_state.dtype = compute


@contextmanager
def quantizing_experts(precision: Precision) -> Iterator[None]:
    """transformers leaves three-dimensional expert tensors in 16 bits. This packs each one as it is loaded."""
    packed: list[tuple[nn.Module, str, nn.Module]] = []

    def pack(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter is None or parameter.is_meta or not structure.is_expert_tensor(module, parameter):
            return None
        data, unpack = pack_experts(parameter.data, precision)
        packed.append((module, name, unpack))
        replacement = nn.Parameter(data, requires_grad=False)
        replacement._is_hf_initialized = True  # type: ignore[attr-defined]
        return replacement

    handle = nn.modules.module.register_module_parameter_registration_hook(pack)  # type: ignore[arg-type]
    try:
        yield
    finally:
        handle.remove()
    places = {(module, name): place for module, *_ in packed for place, name in enumerate(module._parameters)}
    for module, name, unpack in sorted(packed, key=lambda each: places[each[:2]]):  # in the class's own order
        parametrize.register_parametrization(module, name, unpack, unsafe=True)


@contextmanager
def showing_dense_experts(model: nn.Module) -> Iterator[None]:
    """Inside this, quantized experts look like ordinary parameters, without values.

    peft would otherwise wrap a module's tensors in another order, and swap their keys in the adapter's file.
    """
    modules: list[Any] = [module for module in model.modules() if parametrize.is_parametrized(module)]
    hidden = [(module, type(module), module._modules.pop("parametrizations")) for module in modules]
    for module, kind, tensors in hidden:
        module.__class__ = kind.__bases__[0]
        for name, packed in tensors.items():
            nothing = torch.zeros((), dtype=packed[0].dtype, device=packed.original.device)
            module._parameters[name] = nn.Parameter(nothing.expand(packed[0].shape), requires_grad=False)
    try:
        yield
    finally:
        for module, kind, tensors in hidden:
            for name in tensors:
                del module._parameters[name]
            module.__class__, module._modules["parametrizations"] = kind, tensors


def pack_experts(weight: Tensor, precision: Precision) -> tuple[Tensor, nn.Module]:
    if precision.storage is None:
        data, scales, _ = bnb.functional.int8_vectorwise_quant(weight.flatten(0, 1).to(torch.float16))
        return data, _Dense8bit(scales, weight.shape, weight.dtype)
    data, state = bnb.functional.quantize_4bit(
        weight, compress_statistics=True, quant_type="nf4", quant_storage=TORCH[precision.storage]
    )
    return data, _Dense4bit(state)


def through_quantization(weight: Tensor, precision: Precision, device: torch.device) -> Tensor:
    """The values that training computed with, for a matrix as outputs by inputs, or for a tensor of experts."""
    loaded = weight.to(device, TORCH[precision.compute]).contiguous()
    data, unpack = pack_experts(loaded if weight.ndim == 3 else loaded[None], precision)
    dense: Tensor = unpack(data)
    return dense.reshape(weight.shape).cpu()


class _Dense4bit(nn.Module):
    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state, self.shape, self.dtype = state, state.shape, state.dtype

    def forward(self, packed: Tensor) -> Tensor:
        return bnb.functional.dequantize_4bit(packed.data, self.state)  # type: ignore[no-any-return]

    def only(self, packed: Tensor, chosen: Tensor) -> Tensor:
        state = self.state
        blocks, rest = divmod(self.shape[1:].numel(), state.blocksize)
        if rest:  # a block then spans two experts
            return self(packed)[chosen]  # type: ignore[no-any-return]
        data = packed.data.view(-1).view(torch.uint8).view(self.shape[0], -1)[chosen]
        scales = _block_scales(state, chosen[:, None] * blocks + torch.arange(blocks, device=chosen.device))
        return _with_plain_scales(data, scales, (len(chosen), *self.shape[1:]), state).dense()


class _Dense8bit(nn.Module):
    def __init__(self, scales: Tensor, shape: torch.Size, dtype: torch.dtype) -> None:
        super().__init__()
        self.scales, self.shape, self.dtype = scales, shape, dtype

    def forward(self, packed: Tensor) -> Tensor:
        return _from_int8(packed, self.scales, self.dtype).view(self.shape)

    def only(self, packed: Tensor, chosen: Tensor) -> Tensor:
        rows = packed.view(self.shape)[chosen].flatten(0, 1)
        scales = self.scales.view(self.shape[0], -1)[chosen].flatten()
        return _from_int8(rows, scales, self.dtype).view(len(chosen), *self.shape[1:])


def chosen_experts(module: Any, name: str, chosen: Tensor) -> Tensor:
    """`getattr(module, name)[chosen]`, without dequantizing the other experts."""
    if not parametrize.is_parametrized(module, name):
        return getattr(module, name)[chosen]  # type: ignore[no-any-return]
    stored = module.parametrizations[name]
    return stored[0].only(stored.original, chosen)  # type: ignore[no-any-return]


def is_quantized(module: nn.Module) -> bool:
    return isinstance(module, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt)


def is_packed(name: str, parameter: nn.Parameter) -> bool:
    return isinstance(parameter, bnb.nn.Params4bit | bnb.nn.Int8Params) or ".parametrizations." in name


def side_tensors(module: Any) -> list[Tensor]:
    """What a quantized layer holds outside its parameters: its scales, and in 8 bits the weight a second time."""
    if isinstance(module, bnb.nn.Linear8bitLt):
        found = [getattr(holder, name) for holder in (module.state, module.weight) for name in ("CB", "SCB")]
    elif isinstance(module, bnb.nn.Linear4bit | _Dense4bit):
        state = module.state if isinstance(module, _Dense4bit) else module.weight.quant_state
        found = [each.absmax for each in (state, state.state2) if each is not None]
    else:
        found = [module.scales] if isinstance(module, _Dense8bit) else []
    return [tensor for tensor in found if tensor is not None]


def dense_weight(layer: Any, dtype: torch.dtype) -> Tensor:
    """As outputs by inputs."""
    if isinstance(layer, bnb.nn.Linear4bit):
        return bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)  # type: ignore[no-any-return]
    if isinstance(layer, bnb.nn.Linear8bitLt):
        return _from_int8(layer.weight.data, layer.state.SCB, dtype)
    weight: Tensor = layer.weight
    return weight.T if isinstance(layer, Conv1D) else weight


def _from_int8(rows: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return rows.to(dtype).mul_(scales.unsqueeze(1) / 127)


# 4-bit matrices for decoding, which multiplies by them without making them dense.


class Packed(NamedTuple):
    data: Tensor
    state: Any

    def product(self, x: Tensor) -> Tensor:
        return bnb.matmul_4bit(x, self.data, self.state)  # type: ignore[no-any-return]

    def dense(self) -> Tensor:
        return bnb.functional.dequantize_4bit(self.data, self.state)  # type: ignore[no-any-return]


def has_fused_product(layer: Any) -> bool:
    """On a CPU, bitsandbytes only dequantizes the weight and then multiplies."""
    return is_4bit_by_rows(layer) and not layer.weight.is_cpu


def is_4bit_by_rows(layer: Any) -> bool:
    """Whether no block of its weight spans two rows."""
    return isinstance(layer, bnb.nn.Linear4bit) and layer.in_features % layer.weight.quant_state.blocksize == 0


def joined_4bit(layers: Sequence[Any]) -> Packed:
    """The same values as one matrix, with each layer's rows after those of the one before."""
    weights = [layer.weight for layer in layers]
    if len(weights) == 1:
        return Packed(weights[0].data, weights[0].quant_state)
    data = torch.cat([weight.data.view(-1).view(torch.uint8) for weight in weights])
    states = [weight.quant_state for weight in weights]
    scales = torch.cat([_block_scales(state, torch.arange(len(state.absmax), device=data.device)) for state in states])
    shape = (sum(layer.out_features for layer in layers), layers[0].in_features)
    return _with_plain_scales(data, scales, shape, states[0])


def _block_scales(state: Any, blocks: Tensor) -> Tensor:
    """Under double quantization these are themselves stored in 8 bits."""
    scales: Tensor = state.absmax[blocks]
    if state.nested:
        outer = state.state2
        scales = outer.code[scales.int()] * outer.absmax[blocks // outer.blocksize] + state.offset
    return scales.float().flatten()


def _with_plain_scales(data: Tensor, scales: Tensor, shape: Sequence[int], like: Any) -> Packed:
    state = bnb.functional.QuantState(scales, torch.Size(shape), like.code, like.blocksize, like.quant_type, like.dtype)
    return Packed(data.view(-1, 1), state)
