"""The CUDA branches of a step, with no GPU: they run, they never wait for the card, and the plan foresees them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import finetune
from finetune.config.compose import compose
from finetune.data.examples import Example
from finetune.data.packs import make_pack
from finetune.model.kernels.layout import Layout
from finetune.model.network import Network
from finetune.plan.choose import make_plan
from finetune.plan.facts import Workload
from finetune.plan.hardware import GIB, cards, described
from finetune.plan.problem import Problem
from finetune.plan.schema import FUSED_KERNELS
from finetune.plan.speed import SpeedModel, sustained_rates
from finetune.plan.work import Pass, attended_in
from finetune.prepare.model_source import facts_of
from tests.gpu.virtual_card import CARD, CardError
from tests.gpu.virtual_step import full_pack, trace_step

LAYERS = 2
NOT_FOR_QWEN2 = {"logits", "fused_norm", "fused_experts", "grouped_product"}
UNALIKE = ("mistral7b_qlora_4x3080", "neox20b_lora8bit", "llama32_3b_full", "gemma4_e4b_qlora_24gb")


def shallow(recipe=None, length=2048, layers=LAYERS, **overrides):
    """The real model's plan on its own cards, and its choices on a few layers of the same width."""
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    config = compose(recipe, overrides)
    config = config.updated({"hardware": config.hardware if "x" in config.hardware else "1x4090"})
    length = length if config.data.max_length == "auto" else config.data.max_length
    workload, hardware = Workload(max_length=length, longest=length, mean=length), described(config.hardware)
    real = make_plan(Problem(config, facts_of(config.model.shape, config.model), workload, hardware))
    config = config.updated({"model.shape": with_layers(config.model.shape, layers)})
    if real.facts.mixers:  # a scan's many small kernels take long to trace
        workload = Workload(max_length=1024, longest=1024, mean=1024)
    problem = Problem(config, facts_of(config.model.shape, config.model), workload, hardware)
    recompute = -(-real.execution.recompute * problem.facts.layers // real.facts.layers)
    execution = real.execution.replace(recompute=recompute, fits_recomputing=())
    return problem, make_plan(problem).replace(execution=execution, precision=real.precision)


def with_layers(shape, layers):
    """A wrapper's language model keeps a layer of each type, and in Gemma 4 one of each that shares keys."""
    if "text_config" not in shape:
        return shape | {"num_hidden_layers": layers}
    text = {"layer_types": ["full_attention", "linear_attention"]}
    if shape["model_type"] == "gemma4":
        text = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    return shape | {"text_config": shape["text_config"] | text | {"num_hidden_layers": len(text["layer_types"])}}


def with_prefix(prefix, *lengths):
    sizes = (prefix + length + 1 for length in lengths)
    return make_pack([Example(np.zeros(size, np.int64), np.arange(size) > prefix) for size in sizes], prefix)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "kernels"), [*((name, "fused") for name in finetune.recipes()), *((name, "plain") for name in UNALIKE)]
)
def test_every_recipe_takes_a_step_at_the_speed_that_its_plan_models(recipe, kernels):
    problem, plan = shallow(recipe, train__kernels=kernels)
    pack = full_pack(plan.workload.longest)
    trace, _ = trace_step(problem.config, plan, [pack, with_prefix(200, 30, 50)]).passes
    for card in cards():
        # This holds the model's counts against the trace. Its rates are held against published measurements.
        rates = described(card).rates.replace(launch_microseconds=0)
        model = SpeedModel(problem, plan.precision, plan.execution, rates)
        modelled = model.pass_seconds(Pass.of(pack, plan.facts)) + model.update_seconds(1) - model.update_seconds(0)
        assert modelled == pytest.approx(trace.seconds(sustained_rates(rates, plan.hardware.capability)), rel=0.12), (
            card
        )


@pytest.mark.slow
@pytest.mark.parametrize(("method", "recompute"), [("qlora", "all"), ("lora", "none")])
@pytest.mark.parametrize("model", ["qwen35_9b", "gemma4_e4b"])
def test_the_plan_foresees_the_activations_of_a_hybrid_and_of_gemma_4(model, method, recompute):
    """Apart from what is resident, which would hide an error in them."""
    keys = {"train__recompute": recompute, "train__batch_size": 32, "train__pack_tokens": 8192}
    problem, _ = shallow(None, 256, model=model, method=method, hardware="1xh100", **keys)
    problem = replace(problem, workload=Workload(max_length=256, longest=256, mean=256))
    plan = make_plan(problem)
    memory = plan.memory
    resident = memory.weights_gib + memory.adapters_gib + memory.gradients_gib + memory.optimizer_gib
    traced = trace_step(problem.config, plan, [full_pack(*[256] * 32)]).peak_bytes / GIB
    assert memory.step_gib - resident == pytest.approx(traced - resident, rel=0.12)


@pytest.mark.slow
def test_fusing_halves_the_kernels_of_a_layer_and_needs_less_memory():
    def traced(kernels, layers):
        problem, plan = shallow(
            None, 4096, layers, model="qwen2_7b", method="lora", hardware="1xh100", train__kernels=kernels
        )
        assert kernels == "plain" or set(FUSED_KERNELS) - set(plan.execution.kernels) == NOT_FOR_QWEN2
        return trace_step(problem.config, plan, [full_pack(4096)])

    (plain, deeper), (fused, deeper_fused) = ([traced(kernels, n) for n in (1, 2)] for kernels in ("plain", "fused"))
    assert deeper.passes[0].kernels - plain.passes[0].kernels > 130
    assert deeper_fused.passes[0].kernels - fused.passes[0].kernels <= 71
    assert deeper_fused.peak_bytes < deeper.peak_bytes


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: x + torch.ones(x.shape[-1], dtype=x.dtype), "host tensor"),
        (lambda x: x.half().to(x.dtype), "float16, and the plan chose torch.bfloat16"),
        (lambda x: (x.float() @ x.new_ones(576, 576).float()).to(x.dtype), "mm works in torch.float32"),
        (lambda x: x * x.max().item(), "wait for the card"),
        (lambda x: x * x[x > 0].sum(), "wait for the card"),
        (lambda x: x * torch.tensor([2], device=CARD), "wait for the card"),
        (lambda x: x * torch.ones(1, dtype=x.dtype).to(CARD), "blocking copy to the card"),
        (lambda x: x * len(x.cpu()), "blocking copy to the host"),
    ],
)
def test_the_card_refuses(monkeypatch, fault, message):
    problem, plan = shallow(model="smollm2_135m", method="lora", layers=1)
    run = Network._run

    def faulty(network, pack):
        if len(pack.targets):  # not in the idle step that comes first
            network.blocks[0].register_forward_pre_hook(lambda _, args: (fault(args[0]),))
        return run(network, pack)

    monkeypatch.setattr(Network, "_run", faulty)
    with pytest.raises(CardError, match=message):
        trace_step(problem.config, plan, [full_pack(8)])


@pytest.mark.parametrize("card", ["1xh100", "1xt4"])
@pytest.mark.slow
def test_a_shared_prefix_is_not_kept_once_for_each_example(card, monkeypatch):
    """Sixteen short questions after a long system prompt, through the flash kernel and through SDPA."""
    problem, plan = shallow(model="llama2_7b", hardware=card, train__recompute="none", train__pack_tokens=2048)
    pack = with_prefix(1800, *[15] * 16)
    peak = trace_step(problem.config, plan, [pack]).peak_bytes / GIB
    assert peak < plan.memory.step_gib
    monkeypatch.setattr(Layout, "keeps_copies", True)
    assert trace_step(problem.config, plan, [pack]).peak_bytes / GIB > peak + 0.5


@pytest.mark.slow
def test_a_shorter_pass_recomputes_less_and_needs_no_more_memory():
    problem, _ = shallow(model="mistral7b", hardware="1x3080", layers=4, train__batch_size=1, train__kernels="fused")
    tight = Problem(problem.config, problem.facts, problem.workload, problem.hardware.replace(usable_gib=2.2))
    plan = make_plan(tight)
    table = plan.execution.fits_recomputing
    assert len(table) == plan.execution.recompute > 1 and 0 < table[0] < table[1] < 2048
    heaviest = trace_step(tight.config, plan, [full_pack(2048)])
    for layers, tokens in enumerate(table):
        step = trace_step(tight.config, plan, [full_pack(tokens)])
        assert step.peak_bytes <= 1.01 * heaviest.peak_bytes
        assert sum(launch.name == "_add_norm" for launch in step.passes[0]) == 4 + layers


@pytest.mark.slow
def test_on_a_t4_a_shared_prefix_needs_no_mask():
    problem, plan = shallow(model="smollm2_135m", method="lora", layers=1, hardware="1xt4")
    (trace,) = trace_step(problem.config, plan, [with_prefix(40, 900, 900)]).passes
    attention = sum(launch.flops for launch in trace if launch.kind == "attention")
    assert attention == 14 * attended_in(with_prefix(40, 900, 900), plan.facts)


@pytest.mark.slow
@pytest.mark.parametrize("card", ["1x4090", "1xh100"])
def test_fused_experts_never_wait_and_plain_ones_do_where_pytorch_loops(card):
    def traced(kernels):
        problem, plan = shallow("gpt_oss_20b_qlora_24gb", layers=1, hardware=card, train__kernels=kernels)
        return trace_step(problem.config, plan, [full_pack(512)]).passes[0]

    assert traced("fused").waits == 0 and traced("plain").waits == (22 if card == "1x4090" else 0)


@pytest.mark.slow
def test_kept_attention_runs_once_and_takes_the_memory_that_was_planned():
    keys = {"train__recompute": "all", "train__batch_size": 1}
    problem, plan = shallow(None, 16384, 4, model="llama31_8b", hardware="1xh100", **keys)
    steps = {}
    for keep in (False, True):
        execution = plan.execution.replace(keep_attention=keep)
        steps[keep] = trace_step(problem.config, plan.replace(execution=execution), [full_pack(16384)])
        assert sum(launch.name == "_varlen_attn" for launch in steps[keep].passes[0]) == (4 if keep else 8)
    assert plan.execution.keep_attention and steps[True].peak_bytes / GIB == pytest.approx(
        plan.memory.step_gib, rel=0.05
    )
    outputs = 3 * 16384 * 4096 * 2  # the last layer's is alive in either case
    assert steps[True].peak_bytes - steps[False].peak_bytes == pytest.approx(outputs, rel=0.05)
