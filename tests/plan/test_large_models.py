"""A model that no card holds: its plan for training, and its places afterwards."""

import pytest
import torch

import finetune
from finetune.config.compose import compose
from finetune.data.packs import Segment
from finetune.model import devices
from finetune.model.build import load_saved
from finetune.model.kernels.layout import Layout
from finetune.plan.hardware import GIB, described
from finetune.plan.sampling import spread_blocks
from tests.gpu.virtual_step import full_pack, trace_shards
from tests.support import job_for, settings

RECIPE = "llama31_70b_qlora_2x24gb"


@pytest.mark.parametrize("model", ["llama2_70b", "llama31_70b"])
@pytest.mark.slow
def test_70b_fits_two_24_gb_cards_and_takes_the_faster_way(model):
    plan = finetune.plan(RECIPE, overrides={"model": model})
    assert plan.fits and plan.strategy == "zero3_offload" and plan.memory.loading_gib < plan.memory.weights_gib + 2.5
    resident = finetune.plan(RECIPE, overrides={"model": model, "strategy": "zero3"})
    assert resident.fits == (model == "llama2_70b")
    assert plan.speed.tokens_per_second > resident.speed.tokens_per_second


@pytest.mark.slow
def test_activations_go_to_the_host_only_if_a_host_can_hold_them_and_that_takes_time():
    keys = {"model": "llama31_70b", "hardware": "8xh100", "data.max_length": 131072}
    plan = finetune.plan(overrides=keys)
    assert not plan.fits and any(
        "offload_activations=true" in each and "host RAM" in each for each in plan.alternatives
    )
    keys = {"model": "llama31_8b", "hardware": "1xh100", "train.recompute": "all", "train.pack_tokens": 8192}
    on, off = (finetune.plan(overrides=keys | {"train.offload_activations": each}).speed for each in (True, False))
    assert on.tokens_per_second < 0.9 * off.tokens_per_second


@pytest.mark.slow
def test_when_nothing_fits_the_plan_is_the_one_that_needs_least():
    keys = {"hardware": "1x3060", "strategy": "single"}
    plan = finetune.plan(RECIPE, overrides=keys)
    others = (finetune.plan(RECIPE, overrides=keys | {"train.pack_tokens": size}) for size in (512, 8192))
    assert not plan.fits and plan.memory.step_gib == min(other.memory.step_gib for other in others)


@pytest.mark.slow
@pytest.mark.long
def test_a_trace_confirms_that_plan():
    keys = {"model": "llama2_70b", "strategy": "zero3"}
    config, plan = compose(RECIPE, keys), finetune.plan(RECIPE, overrides=keys)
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


@pytest.mark.parametrize(("kind", "method"), [("llama", "qlora"), ("qwen2", "lora"), ("gemma3", "lora")])
def test_a_dispatched_model_sends_no_block_through_the_first_card(kind, method, monkeypatch):
    """To accelerate, `cpu:0` and `cpu:1` are two devices, so it does all that it would do for two cards."""
    from accelerate import hooks

    moves, move = {}, hooks.set_module_tensor_to_device

    def noting(module, name, device, **options):
        *path, own = name.split(".")
        moves.setdefault((module.get_submodule(".".join(path)), own), set()).add(torch.device(device))
        move(module, name, "cpu", **options)

    monkeypatch.setattr(hooks, "set_module_tensor_to_device", noting)
    job, home, other = job_for(settings(kind, method=method)), torch.device("cpu", 0), torch.device("cpu", 1)
    loading = job.files.folder, None, job.vocabulary, job.plan.facts, job.plan.precision, home, False
    spread = [home, *[other] * (job.plan.facts.layers - 1)]
    model, _ = load_saved(*loading, spread=spread)
    last_block = set(model.get_submodule(job.plan.facts.blocks)[-1].modules())
    assert set().union(*(places for (module, _), places in moves.items() if module in last_block)) == {other}
    assert moves[model.get_input_embeddings(), "weight"] == {home}
    ids = torch.tensor([[3, 4, 5]])
    torch.testing.assert_close(model(input_ids=ids).logits, load_saved(*loading)[0](input_ids=ids).logits)
