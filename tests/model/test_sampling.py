"""The sampler against stock transformers, and its randomness against its batch."""

import numpy as np
import pytest
import torch

import finetune
from finetune.guards.proof import prove_sampler
from finetune.model.sampling import caches
from finetune.model.sampling.choice import Request, choose
from finetune.model.sampling.sampler import Sampler
from finetune.model.sampling.scores import token_scores
from finetune.plan.sampling import row_bytes
from tests.reference import plain_twin
from tests.support import curve, engine_for, settings, tiny

SHARED = list(range(20, 34))
PROMPTS = [SHARED + [40, 41, 42], SHARED + [50], SHARED + [40, 41, 42], [7], list(range(60, 90))]
REQUESTS = [Request(prompt, 4 + 3 * place, 0.8 * (place % 2), seed=(place,)) for place, prompt in enumerate(PROMPTS)]
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


def trained(kind="llama", **more):
    context, engine = engine_for(settings(kind, guards__skip="rehearsal", train__lr=1e-2, **more))
    curve(context, engine, 1)
    engine.network.configure(engine.network.execution.replace(cache_bytes=10**9, dense_bytes=20_000))
    return context, engine


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("llama", {"method": "qlora", "lora__dora": True}),
        ("mistral", {"method": "full"}),
        ("gpt2", {"method": "qlora"}),
        *(
            slow(kind, {})
            for kind in ("opt", "gemma2", "granite", "bloom", "mamba", "gpt_oss", "gemma4", "qwen3_5", "nemotron_h")
        ),
        slow("mixtral", {"method": "qlora", "lora__targets": "all,experts"}),
    ],
)
def test_each_token_has_the_probability_that_the_stock_model_gives_it(kind, more, monkeypatch):
    monkeypatch.setattr(caches, "_RESERVED", 5)  # so that the cache grows
    context, engine = trained(kind, **more)
    model = plain_twin(context, engine)[0].eval()
    for request, found in zip(REQUESTS, Sampler(engine.network, ()).sample(REQUESTS), strict=True):
        logits = model(input_ids=torch.tensor([request.prompt + found.ids]), use_cache=False).logits
        log_probs = (logits[0, len(request.prompt) - 1 : -1] / (request.temperature or 1)).log_softmax(-1)
        assert found.log_probs == pytest.approx(log_probs[range(request.max_tokens), found.ids].tolist(), abs=2e-3)
        assert request.temperature or found.ids == log_probs.argmax(-1).tolist()


def test_past_the_length_at_which_rotation_changes_it_is_as_stock_generate():
    rope = LONGROPE | {"original_max_position_embeddings": 20}
    context, engine = trained(model__name=tiny(rope_parameters=rope), data__max_length=64)
    model, requests = plain_twin(context, engine)[0].eval(), [Request(prompt, 6) for prompt in PROMPTS]
    for request, found in zip(requests, Sampler(engine.network, ()).sample(requests), strict=True):
        last = model(input_ids=torch.tensor([request.prompt + found.ids[:-1]]), use_cache=False).logits[0, -1]
        assert found.log_probs[-1] == pytest.approx(last.log_softmax(-1).max().item(), abs=2e-3)


def test_a_sample_depends_on_its_seed_and_not_on_its_batch_and_a_prompt_runs_once():
    network, tokens = trained()[1].network, []
    requests = [Request(PROMPTS[place % 3], 12, 1, seed=(5, place)) for place in range(9)]
    stop_ids = range(0, 400, 7)
    with network.blocks[0].register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[:2].numel())):
        together = Sampler(network, stop_ids).sample(requests)
    assert sum(tokens) == len(SHARED) + 4 + sum(len(each.ids) - 1 for each in together)
    assert len({tuple(each.ids) for each in together}) == 9 and len({len(each.ids) for each in together}) > 2
    assert all(each.has_stopped == (each.ids[-1] in stop_ids) for each in together)
    network.configure(network.execution.replace(cache_bytes=0))
    assert [each.ids for each in Sampler(network, stop_ids).sample(requests[::-1])] == [
        each.ids for each in together[::-1]
    ]


@pytest.mark.parametrize(("temperature", "top_p", "kept"), [(1, 1, 4), (0.5, 1, 4), (1, 0.6, 2), (1, 0, 1)])
def test_tokens_are_drawn_with_their_probabilities(temperature, top_p, kept):
    places, logits, rows = [3, 255, 256, 699], torch.full((700,), -1e9), 4000
    logits[places] = torch.tensor([0.4, 0.3, 0.2, 0.1]).log()
    streams = [np.random.PCG64(row) for row in range(rows)]
    tokens, _ = choose(logits.expand(rows, -1), [Request([0], 1, temperature, top_p)] * rows, streams)
    expected = (logits[places[:kept]] / temperature).softmax(0)
    assert set(tokens.tolist()) == set(places[:kept])
    assert [(tokens == place).float().mean() for place in places[:kept]] == pytest.approx(expected.tolist(), abs=0.025)


@pytest.mark.fires("sampler")
def test_a_wrong_cache_is_switched_off_and_a_wrong_sampler_stops_the_run(monkeypatch):
    context, engine = trained()

    def findings():
        sampler = Sampler(engine.network, ())
        return [
            (found.guard, found.fatal) for found in prove_sampler(sampler, context.examples[0], "fp32")
        ], sampler.uses_packed_cache

    assert findings() == ([], True)
    monkeypatch.setattr(caches, "_attention", lambda q, k, v, *_: v[:, :, -1:].expand_as(q))
    assert findings() == ([("fast_paths", False)], False)
    run = caches.OwnCache._run
    monkeypatch.setattr(caches.OwnCache, "_run", lambda cache, new: (cache._mask.fill_(1), run(cache, new))[1])
    assert findings()[0] == [("fast_paths", False)] * 2
    monkeypatch.setattr(caches.OwnCache, "_run", lambda *args: run(*args) * 2)
    assert findings()[0][-1] == ("sampler", True)


def batches_of(network):
    """The rows and the tokens of each call, as they come."""
    seen = []
    network.blocks[0].register_forward_pre_hook(lambda _, args: seen.append(tuple(args[0].shape[:2])))
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5", "nemotron_h"])
def test_a_hybrid_takes_only_the_rows_whose_states_fit_and_reads_their_prompts_a_few_at_a_time(kind):
    network = trained(kind)[1].network
    requests = [Request([place + 10] * (1 + place % 5), 3) for place in range(23)]
    expected = Sampler(network, ()).sample(requests)
    rows, room = 7, 7 * row_bytes(network.facts, 4, 4)
    assert row_bytes(network.facts, 4, 0) > 4 * network.facts.mixers.values * network.facts.mixers.key_dim
    network.configure(network.execution.replace(cache_bytes=room, pack_tokens=128))
    seen = batches_of(network)
    for found, whole in zip(Sampler(network, ()).sample(requests), expected, strict=True):
        assert found.ids == whole.ids and found.log_probs == pytest.approx(whole.log_probs, abs=1e-3)
    assert 2 < max(count for count, _ in seen) <= rows and max(count for count, tokens in seen if tokens > 1) == 2


def running_out_of_memory(network, is_too_much):
    def check(_, args):
        if is_too_much(*args[0].shape[:2]):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    network.blocks[0].register_forward_pre_hook(check)


@pytest.mark.parametrize("packs", [True, False])
def test_where_memory_runs_out_the_same_answers_go_on_in_smaller_waves(packs):
    network, heard = trained()[1].network, []
    requests = [Request(PROMPTS[place % 5], 5 + place, 1, seed=(place,)) for place in range(9)]
    sampler = Sampler(network, ())
    sampler.uses_packed_cache = packs
    expected, seen = sampler.sample(requests), batches_of(network)
    running_out_of_memory(network, lambda rows, _: rows > 2 and len(seen) > 3)  # in the middle of the answers
    found = sampler.sample(requests, lambda index, completion, _: heard.append((index, completion.ids[-1])))
    assert [each.ids for each in found] == [each.ids for each in expected]
    assert all([token for row, token in heard if row == index] == each.ids for index, each in enumerate(found))
    running_out_of_memory(network, lambda *_: True)
    with pytest.raises(finetune.FinetuneError, match="not enough memory"):
        sampler.sample(requests)


def test_where_memory_runs_out_rows_are_scored_in_smaller_packs():
    context, engine = trained()
    expected = token_scores(engine.network, list(context.examples))
    running_out_of_memory(engine.network, lambda _, tokens: tokens > 2 * max(len(e.ids) for e in context.examples))
    torch.testing.assert_close(token_scores(engine.network, list(context.examples)), expected, atol=1e-4, rtol=1e-4)


def test_decoding_never_asks_cudnn_for_a_plan():
    network, allowed = trained()[1].network, []
    network.blocks[0].register_forward_pre_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    Sampler(network, ()).sample(REQUESTS[:1])
    assert allowed and not any(allowed) and torch.backends.cuda.cudnn_sdp_enabled()
