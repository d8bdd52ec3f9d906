"""A model that no card holds: its plan for training, and its places afterwards."""

import pytest
import torch

import finetune
from finetune.bench.virtual_step import full_pack, trace_shards
from finetune.config.compose import compose
from finetune.data.packs import Segment
from finetune.model import devices
from finetune.model.build import load_saved
from finetune.model.kernels.layout import Layout
from finetune.plan.hardware import GIB, described
from finetune.plan.spread import spread_blocks
from tests.support import job_for, settings

RECIPE = "llama31_70b_qlora_2x24gb"


@pytest.mark.parametrize(("model", "strategy"), [("llama2_70b", "zero3"), ("llama31_70b", "zero3_offload")])
def test_70b_fits_two_24_gb_cards(model, strategy):
    plan = finetune.plan(RECIPE, overrides={"model": model})
    assert plan.fits and plan.strategy == strategy and plan.memory.loading_gib < plan.memory.weights_gib + 2.5


def test_when_nothing_fits_the_plan_is_the_one_that_needs_least():
    keys = {"hardware": "1x3060", "strategy": "single"}
    plan = finetune.plan(RECIPE, overrides=keys)
    others = (finetune.plan(RECIPE, overrides=keys | {"train.pack_tokens": size}) for size in (512, 8192))
    assert not plan.fits and plan.memory.step_gib == min(other.memory.step_gib for other in others)


@pytest.mark.slow
@pytest.mark.long
def test_a_trace_confirms_that_plan():
    config, plan = compose(RECIPE, keys := {"model": "llama2_70b"}), finetune.plan(RECIPE, overrides=keys)
    loading, step = (peak / GIB for peak in trace_shards(config, plan, [full_pack(2048)]))
    assert loading <= plan.memory.loading_gib and step == pytest.approx(plan.memory.step_gib, rel=0.03)


def test_a_card_is_named_by_its_memory_and_generation():
    assert finetune.plan(RECIPE, overrides={"hardware": "1xb200"}).strategy == "single"
    old, new = described("2x24gb_turing"), described("48GB-Ada")
    assert (old.count, old.native_bf16, new.count, new.native_bf16) == (2, False, 1, True) and 44 < new.usable_gib < 48
    with pytest.raises(finetune.ConfigError, match="2x48gb_ada"):
        described("48gb")


def test_afterwards_its_blocks_are_spread_evenly_over_the_cards():
    plan = finetune.plan(RECIPE)
    cards = spread_blocks(plan.facts, plan.precision, described("2x4090"))
    assert cards == sorted(cards) and len(cards) == 80 and 34 <= cards.count(0) <= 36
    assert set(spread_blocks(plan.facts, plan.precision, described("5x3060"))) == {0, 1, 2, 3, 4}
    assert spread_blocks(plan.facts, plan.precision, described("2xh100")) == []
    with pytest.raises(finetune.UsageError, match="do not fit"):
        spread_blocks(plan.facts, plan.precision, described("1x4090"))


def test_a_block_on_another_device_gets_all_of_its_inputs_there():
    """`meta` is the other card. Nothing can come back from it, so the model's home is there too."""
    job, cpu, other = job_for(settings()), torch.device("cpu"), torch.device("meta")
    model, _ = load_saved(
        job.files.folder, None, job.vocabulary, job.plan.facts, job.plan.precision, cpu, False, spread=[cpu, cpu]
    )
    ids, layout, seen = torch.tensor([[3, 4, 5]]), Layout([Segment(0, 3)], "sdpa", cpu), []
    assert model(input_ids=ids).logits.isfinite().all()
    for block in model.model.layers:
        block._forward_hooks.clear()
    devices.relay_between_blocks(model, other, [cpu, other])
    model.model.norm.to(other)
    model.model.layers[1].self_attn.register_forward_pre_hook(lambda _, __, named: seen.append(named), with_kwargs=True)
    assert model.model(input_ids=ids, use_cache=False, pack_layout=layout).last_hidden_state.is_meta
    assert seen[0]["pack_layout"].device == other and all(each.is_meta for each in seen[0]["position_embeddings"])
