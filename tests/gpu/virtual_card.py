"""A GPU that is not there: `meta` stands for the card, and every operation on it is checked and recorded.

These are plain meta tensors. transformers skips its checks of values when it sees a `FakeTensor`, and those checks are
host synchronisations that a real card would pay for.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from finetune.model.kernels import attention
from finetune.model.kernels.compiled import Region
from finetune.model.weights.quantized import TORCH
from finetune.plan.hardware import Rates
from finetune.plan.precision import Precision
from finetune.plan.speed import FP32_PENALTY, HOST_LINK, LOOP_MICROSECONDS, OUR_GROUPED_SHARE
from finetune.plan.work import attended_pairs

CARD = torch.device("meta")
Kind = Literal[
    "weight products",
    "our grouped products",
    "attention",
    "LoRA products",
    "scan products",
    "dequantizing",
    "elementwise",
    "offloading",
]

_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "_grouped_mm")
_NO_KERNEL = ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "_unsafe_view", "lift_fresh")
_WRITES_ONLY = ("copy_", "zero_", "fill_", "zeros_like", "ones_like", "new_zeros", "new_ones", "_foreach_copy_")
_PICKS = ("index", "embedding", "gather", "index_select")
_SCATTERS = ("scatter_", "index_put_", "_index_put_impl_")
# The size of their result depends on values, which the host must wait for.
_SIZED_BY_VALUES = ("nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive", "unique_dim")


_LOWER_RIGHT = object()


class Spec(NamedTuple):
    """A tensor without its storage."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Spec:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)


class CardError(AssertionError):
    """What a real card would refuse, or would do slowly and in silence."""


class Launch(NamedTuple):
    name: str
    kind: Kind
    flops: float
    bytes: float
    kernels: int = 1
    is_loop: bool = False
    """Whether the host waits for the card, and then launches its kernels from a loop in C++."""

    def seconds(self, rates: Rates) -> float:
        if self.kind == "offloading":
            return self.bytes / HOST_LINK
        if self.kind == "dequantizing" and rates.nf4_gweights:
            return (
                self.bytes / 2.5 / (rates.nf4_gweights * 1e9)
            )  # half a byte is read for a weight, and two are written
        shares = {
            "attention": rates.attention_share,
            "scan products": 1 / FP32_PENALTY,
            "our grouped products": OUR_GROUPED_SHARE,
        }
        flops_per_second = rates.tflops * 1e12 * shares.get(self.kind, 1)
        return max(self.flops / flops_per_second, self.bytes / (rates.memory_gbps * 1e9))


class Trace(list[Launch]):
    @property
    def kernels(self) -> int:
        return sum(launch.kernels for launch in self)

    @property
    def waits(self) -> int:
        return sum(launch.is_loop for launch in self)

    def seconds(self, rates: Rates) -> float:
        """The host runs ahead of the card, but not past a wait."""
        total = device = host = 0.0
        for launch in self:
            if launch.is_loop:
                total += max(device, host) + max(launch.seconds(rates), launch.kernels * LOOP_MICROSECONDS / 1e6)
                device = host = 0.0
            else:
                device += launch.seconds(rates)
                host += launch.kernels * rates.launch_microseconds / 1e6
        return total + max(device, host)

    def shares(self, rates: Rates) -> dict[str, float]:
        """Of the device's time, by kind."""
        seconds: dict[str, float] = defaultdict(float)
        for launch in self:
            seconds[launch.kind] += launch.seconds(rates)
        return {kind: each / sum(seconds.values()) for kind, each in seconds.items()}


class VirtualCard(TorchDispatchMode):
    def __init__(self, precision: Precision, lora_rank: int | None, has_scans=False, capability=9.0) -> None:
        super().__init__()
        # As in PyTorch's `_grouped_mm_cuda`.
        self._loops_over_experts = not (9 <= capability < 11 and precision.compute == "bf16")
        self.regions: list[tuple[Region, tuple]] = []
        """Each call of one, with its arguments as `Spec`s."""
        self.trace, self.in_pass = Trace(), False
        self.in_region = False
        """Inside one, intermediate tensors live in registers."""
        self.on_result: Callable[[Any], None] = lambda _: None
        """Called with the tensors that a region returns."""
        self._compute, self._has_scans = TORCH[precision.compute], has_scans
        self._thin = {lora_rank * count for count in (1, 2, 3)} if lora_rank else set()
        self._sent: dict[int, tuple[Tensor, Tensor]] = {}

    @contextmanager
    def plugged_in(self) -> Iterator[None]:
        """torch chooses some kernels by the device's name before it dispatches, so those choices are made here."""
        stand_ins: list[tuple[Any, str, Any]] = [
            (Region, "run", lambda region, *args: self._run_region(region, args)),
            (attention, "causal_lower_right", lambda *_: _LOWER_RIGHT),
            (functional, "rms_norm", lambda x, _shape, weight, _eps: _RmsNorm.apply(x, weight, self)),
            (functional, "scaled_dot_product_attention", _efficient_attention),
            (torch, "tensor", self._blocking(torch.tensor)),
            (torch, "as_tensor", self._blocking(torch.as_tensor)),
        ]
        with ExitStack() as stack, self:
            for owner, name, stand_in in stand_ins:
                stack.enter_context(patch.object(owner, name, stand_in))
            stack.enter_context(patch("torch.optim.adam._device_dtype_check_for_fused"))
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        inputs = _tensors((args, {key: value for key, value in kwargs.items() if key != "out"}))
        if not (any(each.is_meta for each in inputs) or kwargs.get("device") == CARD):
            return func(*args, **kwargs)
        if name in ("_local_scalar_dense", "equal", "is_nonzero"):
            self._waits(name)
            return 1
        if name in _SIZED_BY_VALUES or (name == "index" and any(each.dtype == torch.bool for each in inputs[1:])):
            self._waits(name)
        if name in ("copy_", "_to_copy") and (moved := self._transfer(func, args, kwargs)) is not None:
            return moved
        if host := [each for each in inputs if not each.is_meta and each.ndim]:
            raise CardError(f"{name} is given a host tensor of shape {tuple(host[0].shape)}.")
        result = _grouped_result(*args) if name == "_grouped_mm" else func(*args, **kwargs)
        self._check_dtypes(name, inputs, _tensors(result))
        if not (self.in_region or func.is_view or name in _NO_KERNEL):
            self.trace.append(self._launch(name, args, kwargs, inputs, _tensors(result)))
        return result

    def _waits(self, what: str) -> None:
        if self.in_pass:
            raise CardError(f"{what} makes the host wait for the card inside a pass.")

    def _blocking(self, make: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def checked(data: Any, *args: Any, **kwargs: Any) -> Tensor:
            if torch.device(kwargs.get("device") or "cpu") == CARD and not getattr(data, "is_meta", False):
                self._waits(f"torch.{make.__name__}(…, device=card)")
            return make(data, *args, **kwargs)

        return checked

    def _transfer(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The result of a copy between the host and the card; None for any other copy."""
        in_place = func is torch.ops.aten.copy_.default
        source = args[1] if in_place else args[0]
        target = args[0].device if in_place else kwargs.get("device") or source.device
        if target == source.device:
            return None
        if not (kwargs.get("non_blocking") or (in_place and args[2:] and args[2])):
            self._waits(f"A blocking copy to {'the card' if target == CARD else 'the host'}")
        if source.is_floating_point() and self.in_pass:
            self.trace.append(Launch("copy", "offloading", 0, source.nbytes))
        if in_place:
            return args[0]
        result = torch.empty_like(source, device=target, dtype=kwargs.get("dtype"))
        if source.dtype == torch.int32:  # the lengths of examples, which decide attention's arithmetic
            self._sent[id(result.untyped_storage())] = result, source
        return result

    def _check_dtypes(self, name: str, inputs: list[Tensor], results: list[Tensor]) -> None:
        """fp32 is for sums and masters. A product of any size in it would run at a fraction of the card's rate."""
        is_product = name in _PRODUCTS and min(inputs[-1].shape[-2:]) > 1 and not self._is_scan(name, inputs)
        allowed = {self._compute} if is_product else {self._compute, torch.float32}
        for tensor in (*inputs, *results) if is_product else results:
            if tensor.is_floating_point() and tensor.dtype not in allowed:
                raise CardError(f"{name} works in {tensor.dtype}, and the plan chose {self._compute}.")

    def _is_scan(self, name: str, inputs: list[Tensor]) -> bool:
        """A scan's small products are meant to be in fp32."""
        return self._has_scans and name == "bmm" and inputs[-1].dtype == torch.float32

    def _launch(self, name: str, args: Any, kwargs: Any, inputs: list[Tensor], results: list[Tensor]) -> Launch:
        moved = _bytes(inputs) + _bytes(results)
        if name in _PRODUCTS:
            left, right = [each for each in inputs if each.is_floating_point()][-2:]
            moved -= _bytes(inputs[:1]) * (kwargs.get("beta") == 0)
            if self._is_scan(name, inputs):
                return Launch(name, "scan products", 2 * left.numel() * right.shape[-1], moved)
            is_thin = self._thin & {*left.shape, *right.shape}
            kind = "LoRA products" if is_thin else "weight products"
            launch = Launch(name, kind, 2 * left.numel() * right.shape[-1], moved)
            if name == "_grouped_mm" and self._loops_over_experts:
                return launch._replace(kernels=len(inputs[-1]), is_loop=True)
            return launch
        if "attn" in name or "attention" in name:
            return Launch(name, "attention", self._attention_flops(name, args, inputs), moved)
        if name in _WRITES_ONLY:
            moved -= _bytes(_tensors(args[0])) if results else 0
        elif name in _PICKS:
            moved = 2 * _bytes(results)
        elif name in _SCATTERS:
            moved = 2 * _bytes(inputs[1:])
        elif name.startswith("_fused_adam"):
            moved *= 2
        return Launch(name, "dequantizing" if "dequantize" in name else "elementwise", 0, moved)

    def _attention_flops(self, name: str, args: Any, inputs: list[Tensor]) -> float:
        backward = "backward" in name
        q, k = inputs[backward], inputs[backward + 1]
        if "varlen" in name:
            bounds = [self._sent[id(each.untyped_storage())][1] for each in inputs if each.dtype == torch.int32]
            reach = next((each[0] for each in args if isinstance(each, list)), -1)
            window = reach + 1 if reach >= 0 else None
            lengths = zip(*(each.diff().tolist() for each in bounds), strict=True)
            pairs = sum(attended_pairs(keys, window) - attended_pairs(keys - own, window) for own, keys in lengths)
        else:
            queries, keys = q.shape[2], k.shape[2]
            has_mask = args[4 if backward else 3] is not None
            pairs = queries * keys if has_mask else attended_pairs(keys, None) - attended_pairs(keys - queries, None)
        return (10 if backward else 4) * pairs * q.shape[1] * q.shape[-1]

    def _run_region(self, region: Region, args: tuple) -> Any:
        self.regions.append((region, tuple(Spec.of(each) if isinstance(each, Tensor) else each for each in args)))
        result = self._as_one(region.function, region.launches, *args)
        if hasattr(region, "launch"):  # one of our grouped products
            launch = self._launch("_grouped_mm", args, {}, list(args), [result])
            kind = "our grouped products" if launch.kind == "weight products" else launch.kind
            self.trace[-1] = launch._replace(name=region.function.__name__, kind=kind, kernels=1, is_loop=False)
        return result

    def _as_one(self, function: Callable[..., Any], kernels: int, *args: Any) -> Any:
        """It reads each argument once, and writes each result and each argument that it changes once."""
        inputs = _tensors(args)
        versions, self.in_region = [each._version for each in inputs], True
        try:
            result = function(*args)
        finally:
            self.in_region = False
        changed = [each for each, version in zip(inputs, versions, strict=True) if each._version != version]
        moved = _bytes(inputs) + _bytes(changed) + _bytes(_tensors(result))
        self.trace.append(Launch(function.__name__, "elementwise", 0, moved, kernels))
        self.on_result(_tensors(result))
        return result


class _RmsNorm(torch.autograd.Function):
    """On CUDA, `rms_norm` is one kernel in each direction, and one more for the weight's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, card: VirtualCard) -> Any:
        def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
            return x * weight

        ctx.save_for_backward(x, weight)
        ctx.card = card
        return card._as_one(rms_norm, 1, x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor | None]:
            return grad * x, torch.empty_like(weight) if ctx.needs_input_grad[1] else None

        return *ctx.card._as_one(rms_norm_backward, 1 + ctx.needs_input_grad[1], grad, *ctx.saved_tensors), None


def _efficient_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False, **options: Any
) -> Any:
    """The kernel that SDPA takes on a T4 or V100."""
    is_causal = is_causal or attn_mask is _LOWER_RIGHT
    bias = None if is_causal or attn_mask is None else attn_mask.expand(*q.shape[:3], k.shape[2])
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    return attend(q, k, v, bias, True, 0.0, is_causal, scale=options.get("scale"))[0]


def _grouped_result(left: Tensor, right: Tensor, ends: Tensor, *_: Any) -> Tensor:
    """PyTorch's own meta form takes only bf16."""
    groups = [len(ends)] if right.ndim == 2 else []
    return left.new_empty(*groups, len(left), right.shape[-1])


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _bytes(tensors: list[Tensor]) -> int:
    """A dimension that is broadcast is read once."""
    sizes = (math.prod(n for n, stride in zip(each.shape, each.stride(), strict=True) if stride) for each in tensors)
    return sum(size * each.element_size() for size, each in zip(sizes, tensors, strict=True))
