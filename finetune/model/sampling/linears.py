"""Linear layers and experts for decoding, where each product is thin and all that surrounds it counts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from finetune.model.kernels import experts, linear
from finetune.model.weights import quantized
from finetune.model.weights.quantized import Packed, dense_weight, is_quantized
from finetune.plan.sampling import JOINED_4BIT_BYTES

# Up to these many rows, bitsandbytes' fused product beats a kept dense copy, and then beats making one.
_FUSED_BEFORE_KEPT, _FUSED_BEFORE_DEQUANTIZING = 4, 64
# A CPU's BLAS takes this many rows at a time, and is slow on a rest: 27 rows take longer than 32.
_BLAS_ROWS = 8


class Copies:
    """Weights in the forms that decode faster, as far as there is room. Models that share a base share these too."""

    def __init__(self, dtype: torch.dtype, room: float, folds: bool = True) -> None:
        self.dtype = dtype
        self._room = room
        self.folds = folds
        """Whether an adapter may be added into a copy, which no other model can then use."""
        self._made: dict[Any, Any] = {}

    def take(self, size: float) -> bool:
        fits = size <= self._room
        if fits:
            self._room -= size
        return fits

    def dense(self, layers: Sequence[nn.Module]) -> Tensor | None:
        """Their base weights as one matrix, as outputs by inputs."""
        dtype = self.dtype
        bases = list(map(_base_of, layers))
        if len(bases) == 1 and not is_quantized(bases[0]):
            return dense_weight(bases[0], dtype).detach()
        size = _weights_in(layers) * dtype.itemsize
        return self._once("dense", bases, size, lambda: _joined([dense_weight(base, dtype) for base in bases]))  # type: ignore[no-any-return]

    def packed(self, layers: Sequence[nn.Module]) -> Packed | None:
        """The same in 4 bits, where bitsandbytes can multiply by that."""
        bases = list(map(_base_of, layers))
        if not all(map(quantized.has_fused_product, bases)):
            return None
        size = _weights_in(layers) * JOINED_4BIT_BYTES if len(bases) > 1 else 0
        return self._once("packed", bases, size, lambda: quantized.joined_4bit(bases))  # type: ignore[no-any-return]

    def _once(self, form: Any, bases: list[Any], size: float, make: Callable[[], Any]) -> Any:
        key = (form, *(id(base.weight) for base in bases))
        if key not in self._made:
            self._made[key] = make() if self.take(size) else None
        return self._made[key]


def can_prepare(layer: Any) -> bool:
    base = _base_of(layer)
    is_known = base is layer or "default" in getattr(layer, "lora_A", ())
    return is_known and linear.is_ordinary(base) and not hasattr(base.weight, "ds_id")


@torch.no_grad()
def product_of(layers: Sequence[Any], copies: Copies) -> Callable[[Tensor], Tensor]:
    """For layers that read the same input: from [rows, inputs] to their outputs side by side.

    On a CPU the result may lie in memory column by column.
    """
    dtype = copies.dtype
    adapted = [layer for layer in layers if _is_adapted(layer)]
    # In 16 bits a small update would be rounded away, so there LoRA stays a product of its own.
    if adapted and dtype == torch.float32 and copies.folds and copies.take(_weights_in(layers) * dtype.itemsize):
        return _Product(layers, dtype, _joined([_folded(layer, dtype) for layer in layers]), None, is_folded=True)
    dense, packed = copies.dense(layers), copies.packed(layers)
    is_joined = dense is not None or packed is not None
    if len(layers) == 1 or (is_joined and len({layer.scaling["default"] for layer in adapted}) <= 1):
        return _Product(layers, dtype, dense, packed)
    products = [product_of([layer], copies) for layer in layers]
    return lambda x: torch.cat([product(x) for product in products], 1)


class _Product:
    def __init__(
        self,
        layers: Sequence[Any],
        dtype: torch.dtype,
        dense: Tensor | None,
        packed: Packed | None,
        is_folded: bool = False,
    ) -> None:
        self._dense = dense
        self._packed = packed
        self._base = _base_of(layers[0])
        self._lora: tuple[Tensor, Tensor, float] | None = None
        self._magnitudes = None
        like = torch.empty(0, dtype=dtype, device=self._base.weight.device)
        widths = [_shape_of(layer)[0] for layer in layers]

        def side_by_side(parts: list[Tensor | None], missing: float) -> Tensor | None:
            if all(part is None for part in parts):
                return None
            pairs = zip(parts, widths, strict=True)
            return torch.cat([like.new_full((width,), missing) if part is None else part for part, width in pairs])

        self._bias = side_by_side([_base_of(layer).bias for layer in layers], 0)
        adapted = [layer for layer in layers if _is_adapted(layer)]
        if adapted and not is_folded:
            lora_A = _joined([layer.lora_A["default"].weight for layer in adapted])
            lora_B = [
                layer.lora_B["default"].weight if layer in adapted else like.new_empty(width, 0)
                for layer, width in zip(layers, widths, strict=True)
            ]
            self._lora = (lora_A.T, torch.block_diag(*lora_B).T, adapted[0].scaling["default"])
            self._magnitudes = side_by_side([_magnitudes(layer, dtype) for layer in layers], 1)

    def __call__(self, x: Tensor) -> Tensor:
        most_fused = _FUSED_BEFORE_DEQUANTIZING if self._dense is None else _FUSED_BEFORE_KEPT
        if self._packed and len(x) <= most_fused:
            output = self._packed.product(x)
            if self._lora:  # it is added to a rounded result, as in peft, since the fused product cannot add to one
                lora_A, lora_B, scale = self._lora
                output.addmm_(x @ lora_A, lora_B, alpha=scale)
        elif self._lora and x.dtype != torch.float32:
            # In this order, so that a small update takes part in the rounding and is not lost to it.
            lora_A, lora_B, scale = self._lora
            output = (x @ lora_A @ lora_B).addmm_(x, self._weight(x.dtype).T, beta=scale)
        else:
            output = _thin_product(x, self._weight(x.dtype))
            if self._lora:
                lora_A, lora_B, scale = self._lora
                output.addmm_(x @ lora_A, lora_B, alpha=scale)
        if self._magnitudes is not None:
            output.mul_(self._magnitudes)
        if self._bias is not None:
            output.add_(self._bias)
        return output

    def _weight(self, dtype: torch.dtype) -> Tensor:
        if self._dense is not None:
            return self._dense
        return self._packed.dense() if self._packed else dense_weight(self._base, dtype)


def _thin_product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`. For that a CPU's BLAS first rearranges the weight, which takes longer than a few rows do."""
    if not _is_for_blas(weight):
        return x @ weight.T
    rows = len(x)
    if rows == 1:
        parts = by_thread(weight)
        return torch.bmm(parts, x.T.expand(len(parts), -1, -1)).view(1, -1)
    if rows <= _BLAS_ROWS:
        return (weight @ x.T).T.contiguous()
    if rows % _BLAS_ROWS and rows < _BLAS_ROWS**2:
        x = functional.pad(x, (0, 0, 0, -rows % _BLAS_ROWS))
    return (weight @ x.T).T[:rows]  # most of its readers take it as it lies


def _is_for_blas(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()


def by_thread(weight: Tensor) -> Tensor:
    """Its rows in equal parts. A product with one row gets one thread, which cannot use all of the bandwidth."""
    threads = torch.get_num_threads()
    parts = next(count for count in itertools.count(min(threads, len(weight))) if len(weight) % count == 0)
    return weight.view(parts, -1, weight.shape[1])


class Matrix(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def plain_matrix(product: object) -> Matrix | None:
    """None unless the product is that and no more, in fp32 on a CPU."""
    if not isinstance(product, _Product) or product._dense is None or product._lora:
        return None
    return Matrix(product._dense, product._bias) if _is_for_blas(product._dense) else None


def _base_of(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


def _is_adapted(layer: Any) -> bool:
    return hasattr(layer, "base_layer") and not layer.disable_adapters


def _shape_of(layer: Any) -> tuple[int, int]:
    base = _base_of(layer)
    return (base.out_features, base.in_features) if hasattr(base, "in_features") else (base.nf, base.nx)


def _weights_in(layers: Sequence[nn.Module]) -> int:
    return sum(math.prod(_shape_of(layer)) for layer in layers)


def _joined(matrices: list[Tensor]) -> Tensor:
    return (torch.cat(matrices) if len(matrices) > 1 else matrices[0]).detach()


def _updated(layer: Any, dtype: torch.dtype) -> Tensor:
    weight = dense_weight(_base_of(layer), dtype)
    if not _is_adapted(layer):
        return weight
    lora_A, lora_B = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    return torch.addmm(weight, lora_B, lora_A, alpha=layer.scaling["default"])


def _magnitudes(layer: Any, dtype: torch.dtype) -> Tensor | None:
    """What DoRA multiplies each output by."""
    if not (_is_adapted(layer) and layer.use_dora["default"]):
        return None
    return layer.lora_magnitude_vector["default"].weight / torch.linalg.vector_norm(_updated(layer, dtype), dim=1)  # type: ignore[no-any-return]


def _folded(layer: Any, dtype: torch.dtype) -> Tensor:
    magnitudes = _magnitudes(layer, dtype)
    return _updated(layer, dtype) if magnitudes is None else _updated(layer, dtype) * magnitudes[:, None]


@contextmanager
def prepared_layers(model: Any, copies: Copies, leaving: Collection[nn.Module] = ()) -> Iterator[None]:
    """Inside, the weights may not change. The layers in `leaving` are prepared by someone else."""
    forwards: dict[nn.Module, Callable[..., Tensor]] = {}
    done = set(leaving) | {_base_of(layer) for layer in leaving}
    for name, module in model.named_modules():  # a wrapper comes before what it wraps
        if module in done or ".lora_" in name:
            continue
        if _is_routed(module):
            done.update(module.modules())
            forwards[module] = _RoutedExperts(module)
        elif can_prepare(module) and (is_quantized(_base_of(module)) or module.weight.dtype == copies.dtype):
            done.add(_base_of(module))
            forwards[module] = partial(_in_any_shape, product_of([module], copies))

    before = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module, own in before.items():
            del module.forward
            if own:
                module.forward = own


def _in_any_shape(product: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    output = product(x.reshape(-1, x.shape[-1]))
    return output.contiguous().view(*x.shape[:-1], output.shape[1])


# Experts for a few tokens: only those that are chosen are read, and nothing waits to learn which they are.


def most_routed_tokens(experts: int, experts_per_token: int) -> int:
    """With more, most experts are needed anyway, and some several times."""
    return experts // (2 * experts_per_token)


def has_routed_experts(model: nn.Module) -> bool:
    return any(map(_is_routed, model.modules()))


def _is_routed(module: Any) -> bool:
    """Whether these are experts with transformers' common interface, or peft's wrapper around such."""
    inner = module.get_base_layer() if hasattr(module, "parameter_name") else module
    if not hasattr(inner, "has_gate") or inner.has_post_expert_norm:
        return False
    first = next(inner.parameters())
    # A CPU's own loop over dense experts already passes by those that have no token.
    return not hasattr(first, "ds_id") and (parametrize.is_parametrized(inner) or not first.is_cpu)


class _RoutedExperts:
    def __init__(self, module: Any) -> None:
        self._for_many = module.forward
        self._experts = module.get_base_layer() if hasattr(module, "parameter_name") else module
        self._adapters = {} if getattr(module, "disable_adapters", True) else experts.adapters_of(module)

    def __call__(self, hidden: Tensor, *routing: Tensor, **named_routing: Tensor) -> Tensor:
        module = self._experts
        if named_routing or len(hidden) > most_routed_tokens(module.num_experts, routing[0].shape[1]):
            return self._for_many(hidden, *routing, **named_routing)  # type: ignore[no-any-return]
        chosen, weights = routing  # each [tokens, experts per token]
        rows = hidden[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1)
        if module.has_gate:
            activated = module._apply_gate(self._project("gate_up_proj", rows, chosen.flatten()))
        else:
            activated = module.act_fn(self._project("up_proj", rows, chosen.flatten()))
        by_token = self._project("down_proj", activated, chosen.flatten()).view(*chosen.shape, -1)
        return (by_token * weights[..., None]).sum(1).to(hidden.dtype)

    def _project(self, name: str, rows: Tensor, chosen: Tensor) -> Tensor:
        """Each of [rows, inputs] by its own expert."""
        module = self._experts
        x = rows[:, None]
        weight = quantized.chosen_experts(module, name, chosen)
        if not module.is_transposed:
            weight = weight.mT
        if name in self._adapters:
            adapter = self._adapters[name]
            lora_A, lora_B = (factor[chosen] for factor in experts.unpadded_factors(adapter))
            output = (x @ lora_A.mT @ lora_B).baddbmm_(x, weight, beta=adapter.scaling["default"])[:, 0]
        else:
            output = (x @ weight)[:, 0]
        return output + getattr(module, f"{name}_bias")[chosen] if module.has_bias else output
