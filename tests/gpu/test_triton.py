"""The Triton kernels that a card would get: executed in the interpreter, and compiled to machine code.

The calls come from steps of whole models on the virtual card, so a new region in the registry needs no case here, as
long as one of `MODELS` uses it.
"""

from functools import cache

import pytest
import torch
from torch.utils._pytree import tree_leaves

from finetune.config.compose import compose
from finetune.model.kernels import cuda_scans, registry
from finetune.model.kernels.grouped import TritonRegion
from finetune.plan import choose
from finetune.plan.facts import Workload
from finetune.plan.hardware import described
from finetune.plan.problem import Problem
from finetune.prepare.model_source import facts_of
from tests.gpu.virtual_card import Spec
from tests.gpu.virtual_step import full_pack, trace_step
from tests.model.kernels.test_scans import assert_matches
from tests.support import settings

pytest.importorskip("triton")
from scripts import triton_job
from tests.gpu.ahead import SHARED_KIB, build
from tests.gpu.inductor import as_on_a_card
from tests.gpu.interpreter import interpreting

pytestmark = [pytest.mark.triton, pytest.mark.slow]

REGIONS = {
    f"{name}.{each.function.__name__}": each for name, kernel in registry.KERNELS.items() for each in kernel.regions
}
# No block is a multiple of this, or a divisor.
TOKENS = 3
_ONE_LAYER = {"num_hidden_layers": 1}
_HYBRID = ["linear_attention", "full_attention"]
_EXPERTS = {"lora.targets": "all-linear,experts"}
# Each with its keys, what is changed in its real shape, and what is changed besides for odd widths.
MODELS = {
    "qwen2_7b": (
        {"method": "full", "hardware": "1xh200"},
        _ONE_LAYER,
        {"hidden_size": 210, "intermediate_size": 1031, "num_attention_heads": 3, "num_key_value_heads": 1},
    ),
    "gpt_oss_20b": (
        {"method": "lora", "hardware": "1xt4", **_EXPERTS},
        _ONE_LAYER | {"num_local_experts": 5},
        {"hidden_size": 136, "intermediate_size": 72, "head_dim": 22, "num_experts_per_tok": 3},
    ),
    "qwen35_35b_a3b": (
        {"method": "full", "hardware": "1x4090"},
        {"num_hidden_layers": 2, "layer_types": _HYBRID, "num_experts": 3, "num_experts_per_tok": 2},
        {"hidden_size": 136, "moe_intermediate_size": 88, "linear_value_head_dim": 20, "linear_num_value_heads": 16},
    ),
}
# Each dtype and each kind of width is in the usual tier.
VARIANTS = [
    pytest.param("real", "bf16", marks=pytest.mark.xdist_group("real")),
    pytest.param("odd", "fp16", marks=pytest.mark.xdist_group("odd")),
    pytest.param("real", "fp16", marks=pytest.mark.long),
    pytest.param("odd", "bf16", marks=pytest.mark.long),
]


@cache
def calls_of_regions(widths, dtype):
    """For each region, the different arguments that it is called with."""
    calls = {}
    for model, (keys, real, odd) in MODELS.items():
        shape = compose(None, {"model": model}).model.shape
        changes = real | (odd | {"vocab_size": 5003} if widths == "odd" else {})
        shape = shape | ({"text_config": shape["text_config"] | changes} if "text_config" in shape else changes)
        config = compose(None, keys | {"model.shape": shape, "strategy": "single", "train.kernels": "fused"})
        config = config.updated({"precision": dtype, "train.recompute": "none"})
        hardware = described(config.hardware).replace(usable_gib=1000, native_bf16=True)
        workload = Workload(max_length=TOKENS, longest=TOKENS, mean=TOKENS)
        plan = choose.make_plan(Problem(config, facts_of(shape, config.model), workload, hardware))
        for region, arguments in trace_step(config, plan, [full_pack(TOKENS)]).regions:
            # A kind of call is taken once: with the same options and strides, and the same tensors absent.
            kind = tuple(each.stride[-1] == 1 if isinstance(each, Spec) else each for each in arguments)
            if len(arguments[0].shape) and arguments[0].shape[0] >= TOKENS:  # not the idle step's
                calls.setdefault(region, {}).setdefault(kind, arguments)
    return {region: list(kinds.values()) for region, kinds in calls.items()}


def random_arguments(specs):
    tensors = [each for each in specs if isinstance(each, Spec)]

    def like(spec):
        if spec.dtype == torch.int32:  # where each expert's rows end
            rows = tensors[0].shape[0]
            return torch.cat([torch.randint(rows, (spec.shape[0] - 1,)).sort().values, torch.tensor([rows])]).int()
        if spec.dtype == torch.int64:  # an index into one of the others
            return torch.randint(min(each.shape[0] for each in tensors), spec.shape)
        return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype).normal_(std=3)

    return [like(each) if isinstance(each, Spec) else each for each in specs]


def assert_equals_fp32(region, arguments):
    """Its results, and the arguments that it writes to, are those of PyTorch in fp32, rounded once."""
    wide = [each.float() if torch.is_tensor(each) and each.is_floating_point() else each for each in arguments]
    expected = tree_leaves((region.function(*wide), wide))
    found = tree_leaves((region(*arguments), arguments))
    for ours, plain in zip(found, expected, strict=True):
        if torch.is_tensor(ours) and ours.is_floating_point():
            step = max(torch.finfo(ours.dtype).eps, 1e-5)
            torch.testing.assert_close(ours.float(), plain, rtol=step, atol=1e-5 * plain.abs().max().item() + 1e-7)


def assert_compiles_well(launches, is_product):
    for launch in launches:
        for capability, shared_kib in SHARED_KIB.items():
            if is_product and capability < 80:  # the plan leaves those cards PyTorch's loop
                continue
            built = build(launch, capability)
            assert not built.spilled_bytes and built.shared_kib <= shared_kib, built
            assert built.has_tensor_cores == is_product, built


@cache
def executed(name, widths, dtype):
    """The launches of the region's calls, once each has given the right result."""
    region = REGIONS[name]
    calls = calls_of_regions(widths, dtype).get(region)
    assert calls, f"none of MODELS uses {name}; add one that does"
    torch.manual_seed(0)
    with as_on_a_card(most_programs=64) as launches:
        for specs in calls:
            before = len(launches)
            assert_equals_fp32(region, random_arguments(specs))
            assert 0 < len(launches) - before <= region.launches
    return launches


@pytest.mark.parametrize(("widths", "dtype"), VARIANTS)
@pytest.mark.parametrize("name", REGIONS)
def test_each_kernel_gives_what_fp32_does(name, widths, dtype):
    assert executed(name, widths, dtype)


@pytest.mark.parametrize(("widths", "dtype"), VARIANTS[::2])
@pytest.mark.parametrize("name", REGIONS)
def test_each_kernel_compiles_for_each_card_and_spills_nothing(name, widths, dtype):
    assert_compiles_well(executed(name, widths, dtype), isinstance(REGIONS[name], TritonRegion))


@pytest.mark.xdist_group("odd")
@pytest.mark.parametrize(("right", "wrong"), [("1031*", "1030*"), ("1031*", "1032*"), ("< xnumel", "< xnumel - 1")])
def test_a_planted_error_is_caught(right, wrong):
    """A stride that is too short, one that leaves the tensor, and an element that is never written."""
    region = REGIONS["softmax._cross_entropy"]
    arguments = [Spec((3, 1031), (1031, 1), torch.float16), *calls_of_regions("odd", "fp16")[region][0][1:]]
    with as_on_a_card(lambda source: source.replace(right, wrong)), pytest.raises(Exception, match="not close|outside"):
        assert_equals_fp32(region, random_arguments(arguments))


@pytest.mark.parametrize(
    ("sizes", "inputs", "outputs"), [([0, 130, 0, 0, 257], 40, 136), ([128, 1, 127, 0], 8, 256), ([300], 256, 8)]
)
def test_the_grouped_products_take_empty_experts_several_tiles_and_a_rank(sizes, inputs, outputs, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda x, *shape, **_: x.new_full(shape, torch.nan if x.is_floating_point() else 0)
    )
    x, grad = torch.randn(sum(sizes), inputs).bfloat16(), torch.randn(sum(sizes), outputs).bfloat16()
    weight, ends = torch.randn(len(sizes), outputs, inputs).bfloat16().mT, torch.tensor(sizes).cumsum(0).int()
    product, outer = registry.KERNELS["grouped_product"].regions
    with interpreting() as launches:
        found = product.launch(x, weight, ends), outer.launch(x, grad, ends)
    assert_compiles_well(launches if 8 in (inputs, outputs) else [], is_product=True)
    by_expert = list(zip(x.float().split(sizes), weight.float(), grad.float().split(sizes), strict=True))
    expected = torch.cat([rows @ own for rows, own, _ in by_expert]), torch.stack([r.T @ g for r, _, g in by_expert])
    torch.testing.assert_close([each.float() for each in found], expected, rtol=2**-7, atol=1e-4)


@pytest.mark.long
@pytest.mark.xdist_group("odd")
def test_a_tiny_qlora_run_on_triton_learns_what_plain_does_and_loads_in_stock_peft(tmp_path):
    overrides = settings(method="qlora", precision="bf16", train__max_steps=2, train__batch_size=2)
    run, launches = triton_job.compare(overrides | {"data.eval_fraction": 0.2}, tmp_path)
    assert all(any(part in name for name in launches) for part in ("rsqrt", "silu", "flip", "softmax"))
    stock = triton_job.stock_loss(run, overrides["model.name"])
    assert run.summary["eval_loss"] == pytest.approx(stock, rel=triton_job.LOSS_TOLERANCE)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_5_moe"])
def test_a_mixture_learns_on_triton_what_plain_does(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(choose, "wants_our_grouped_product", lambda *_: True)
    keys = {"lora__targets": "all,experts", "train__max_steps": 2, "train__batch_size": 2}
    _, launches = triton_job.compare(settings(kind, method="qlora", precision="fp16", **keys), tmp_path)
    assert launches["product_kernel"] and launches["outer_kernel"]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 0.02), pytest.param(torch.float16, 0.003, marks=pytest.mark.long)]
)
def test_the_real_delta_rule_of_fla_follows_the_pack(dtype, tolerance):
    """With a shared prefix, and a sequence of more than one of its chunks."""
    pytest.importorskip("fla")
    with interpreting() as launches:
        assert_matches(cuda_scans, "delta_rule", 17, [[50], [9, 2]], dtype=dtype, width=16, tolerance=tolerance)
    assert any("chunk_gated_delta_rule_bwd" in launch.kernel.__name__ for launch in launches)
