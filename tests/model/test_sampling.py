"""The sampler against stock transformers, and its randomness against its batch."""

import random
from collections import Counter

import pytest
import torch

import finetune
from finetune.guards.proof import prove_sampler
from finetune.model.sampling import blocks, one_token, own_cache, paged_attention, pages
from finetune.model.sampling.choice import choose
from finetune.model.sampling.generation import Generation, Request
from finetune.model.sampling.linears import Copies, product_of
from finetune.model.sampling.sampler import Sampler
from finetune.model.sampling.scores import token_scores
from finetune.model.weights import quantized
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
        ("qwen2", {"method": "lora", "lora__targets": "q_proj,v_proj"}),
        ("qwen3", {"method": "lora8bit"}),
        *(
            slow(kind, {})
            for kind in ("opt", "gemma2", "granite", "bloom", "mamba", "gpt_oss", "gemma4", "qwen3_5", "nemotron_h")
        ),
        slow("mixtral", {"method": "qlora", "lora__targets": "all,experts"}),
        slow("gpt_oss", {"method": "lora8bit", "lora__targets": "all,experts"}),
        slow("qwen3_moe", {"method": "qlora"}),
    ],
)
def test_each_token_has_the_probability_that_the_stock_model_gives_it(kind, more, monkeypatch):
    monkeypatch.setattr(pages, "_FEWEST", 5)  # so that the cache grows
    context, engine = trained(kind, **more)
    network = engine.network
    model, _ = plain_twin(context, engine)
    for dense_bytes, pack_tokens in ((20_000, 1000), (10**9, 8)):  # few copies and all; whole prompts and chunks
        network.configure(network.execution.replace(dense_bytes=dense_bytes, pack_tokens=pack_tokens))
        assert_as_stock(model, REQUESTS, Sampler(network, ()).sample(REQUESTS))


def assert_as_stock(model, requests, completions):
    for request, found in zip(requests, completions, strict=True):
        logits = model(input_ids=torch.tensor([request.prompt + found.ids]), use_cache=False).logits
        log_probs = (logits[0, len(request.prompt) - 1 : -1] / (request.temperature or 1)).log_softmax(-1)
        assert found.log_probs == pytest.approx(log_probs[range(request.max_tokens), found.ids].tolist(), abs=2e-3)
        assert request.temperature or found.ids == log_probs.argmax(-1).tolist()


@pytest.mark.parametrize(
    ("kind", "changes", "is_joined"),
    [
        ("qwen3", {}, True),
        ("mistral", {}, True),
        ("gemma", {}, False),  # its norms add 1 to their weights
        ("granite", {}, False),  # it scales what it adds to the residual
        ("llama", {"model_type": "olmo", "clip_qkv": 0.5}, False),
        ("llama", {"model_type": "smollm3", "no_rope_layers": [1, 0], "pad_token_id": None}, False),
        ("llama", {"model_type": "helium", "head_dim": 16}, False),  # it rotates neighbours, and not halves
    ],
)
def test_only_blocks_of_llamas_kind_are_joined(kind, changes, is_joined):
    _, engine = engine_for(settings(model__name=tiny(kind, **changes), guards__skip="rehearsal"))
    assert bool(blocks.block_shapes(engine.network)) == is_joined


def test_layers_that_are_joined_in_4_bits_keep_every_value(monkeypatch):
    monkeypatch.setattr(quantized, "has_fused_product", quantized.is_4bit_by_rows)
    attention = trained(method="qlora")[1].network.blocks[0].self_attn
    layers = [attention.q_proj, attention.k_proj, attention.v_proj]
    copies = Copies(torch.float32, room=10_000)
    product = product_of(layers, copies)
    assert copies.dense(layers) is None
    expected = torch.cat([quantized.dense_weight(layer.base_layer, torch.float32) for layer in layers])
    assert torch.equal(copies.packed(layers).dense(), expected)
    for x in (torch.randn(1, 64), torch.randn(100, 64)):
        torch.testing.assert_close(product(x), torch.cat([layer(x) for layer in layers], 1), atol=1e-5, rtol=1e-5)


@pytest.mark.slow
def test_one_token_dequantizes_only_the_experts_that_it_chose(monkeypatch):
    network, shapes = trained("qwen3_moe", method="qlora")[1].network, []
    network.configure(network.execution.replace(dense_bytes=10**9))
    dequantize, sampler = quantized.bnb.functional.dequantize_4bit, Sampler(network, ())
    with sampler.ready():
        spy = lambda data, state: (shapes.append(state.shape[0]), dequantize(data, state))[1]  # noqa: E731
        monkeypatch.setattr(quantized.bnb.functional, "dequantize_4bit", spy)
        sampler.sample([Request([5], 3)])
    assert set(shapes) == {network.facts.experts_per_token}


def test_past_the_length_at_which_rotation_changes_it_is_as_stock_generate():
    rope = LONGROPE | {"original_max_position_embeddings": 20}
    context, engine = trained(model__name=tiny(rope_parameters=rope), data__max_length=64)
    model, requests = plain_twin(context, engine)[0].eval(), [Request(prompt, 6) for prompt in PROMPTS]
    for request, found in zip(requests, Sampler(engine.network, ()).sample(requests), strict=True):
        last = model(input_ids=torch.tensor([request.prompt + found.ids[:-1]]), use_cache=False).logits[0, -1]
        assert found.log_probs[-1] == pytest.approx(last.log_softmax(-1).max().item(), abs=2e-3)


def passes_of(network):
    """The rows and the tokens of each pass, as they come. Over pages, all tokens are in one row."""
    seen = []
    network.base.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.append(tuple(args[0].shape)))
    return seen


def test_a_sample_depends_on_its_seed_and_not_on_its_batch_and_a_prompt_runs_once():
    network = trained()[1].network
    requests = [Request(PROMPTS[place % 3], 12, 1, seed=(5, place)) for place in range(9)]
    stop_ids, seen = range(0, 400, 7), passes_of(network)
    together = Sampler(network, stop_ids).sample(requests)
    # Each row runs its prompt's last token, for the logits.
    assert sum(tokens for _, tokens in seen) == len(SHARED) + 2 + sum(len(each.ids) for each in together)
    assert len({tuple(each.ids) for each in together}) == 9 and len({len(each.ids) for each in together}) > 2
    assert all(each.has_stopped == (each.ids[-1] in stop_ids) for each in together)
    network.configure(network.execution.replace(cache_bytes=0))
    assert [each.ids for each in Sampler(network, stop_ids).sample(requests[::-1])] == [
        each.ids for each in together[::-1]
    ]


@pytest.mark.parametrize("seed", range(3))
def test_requests_that_come_and_go_in_a_tight_cache_get_what_they_get_alone(seed, monkeypatch):
    monkeypatch.setattr(pages, "_FEWEST", 4)
    monkeypatch.setattr("finetune.model.sampling.batches._HEADROOM", 1)  # so that rows have to give way
    monkeypatch.setattr(paged_attention, "_MOST_PADDING", 6)
    monkeypatch.setattr(paged_attention, "_QUERIES_PER_CALL", 5)
    rng, network = random.Random(seed), trained("mistral")[1].network
    prompts = [SHARED[: rng.randint(0, 14)] + rng.choices([7, 8], k=rng.randint(1, 12)) for _ in range(24)]
    requests = [Request(each, rng.randint(1, 20), rng.choice([0, 1]), seed=(rng.randrange(3),)) for each in prompts]
    alone = [Sampler(network, ()).sample([request])[0].ids for request in requests]

    room = row_bytes(network.facts, 4, 0) * 4 + row_bytes(network.facts, 4, 70)
    network.configure(network.execution.replace(cache_bytes=room, pack_tokens=8))
    sampler, generations, left = Sampler(network, ()), [], set()
    with sampler.ready():
        cache = sampler._paged._passes.cache
        while len(generations) < len(requests) or sampler.is_busy:
            for request in requests[len(generations) :][: rng.randint(0, 2)]:
                generations.append(sampler.submit(request, lambda *_: None))
            if generations and rng.random() < 0.05:
                left.add(leaving := rng.randrange(len(generations)))
                generations[leaving].has_ended = True
            sampler.step()
    for place, (generation, ids) in enumerate(zip(generations, alone, strict=True)):
        assert generation.completion.ids == (ids[: len(generation.completion.ids)] if place in left else ids)
    assert cache.held == 0 and cache.size * (row_bytes(network.facts, 4, 1) - row_bytes(network.facts, 4, 0)) < room


def test_a_long_prompt_does_not_stall_a_stream_and_the_next_turn_reads_only_what_is_new():
    network = trained()[1].network
    network.configure(network.execution.replace(pack_tokens=16))
    sampler, seen = Sampler(network, ()), passes_of(network)
    with sampler.ready():
        stream = sampler.submit(Request([5], 100), lambda *_: None)
        (first,) = sampler.sample([Request(list(range(10, 170)), 4)])
        assert len(stream.completion.ids) == len(seen) > 10 and max(tokens for _, tokens in seen) <= 17
        stream.has_ended = True
        seen.clear()
        turn = Request([*range(10, 170), *first.ids, 8, 9], 3)
        (second,) = sampler.sample([turn])
    assert seen == [(1, 3), (1, 1), (1, 1)]
    assert second.log_probs == pytest.approx(Sampler(network, ()).sample([turn])[0].log_probs, abs=1e-4)


def test_penalties_and_biases_follow_openais_formula_and_scores_are_the_models_own():
    context, engine = trained()
    model, bias = plain_twin(context, engine)[0].eval(), {11: 6.0, 12: 5.5}
    request = Request([7, 11], 12, logit_bias=bias, frequency_penalty=0.7, presence_penalty=1.1, top_log_probs=3)
    found, other = Sampler(engine.network, ()).sample([request, Request([7, 11], 12)])
    logits = model(input_ids=torch.tensor([request.prompt + found.ids])).logits[0, 1:-1].detach()
    for place, (own, scores) in enumerate(zip(logits, found.scores, strict=True)):
        top = own.log_softmax(0).topk(3)
        assert scores.chosen == pytest.approx(own.log_softmax(0)[found.ids[place]].item(), abs=1e-3)
        assert dict(scores.likeliest) == pytest.approx(
            dict(zip(top[1].tolist(), top[0].tolist(), strict=True)), abs=1e-3
        )
        for token, times in Counter(found.ids[:place]).items():
            own[token] -= 0.7 * times + 1.1
        own[list(bias)] += torch.tensor(list(bias.values()))
        assert own.argmax() == found.ids[place]
    assert found.ids.count(11) > 1 and len(set(found.ids)) > 2 and not other.scores
    assert_as_stock(model, [Request([7, 11], 12)], [other])


@pytest.mark.parametrize(("temperature", "top_p", "kept"), [(1, 1, 4), (0.5, 1, 4), (1, 0.6, 2), (1, 0, 1)])
@pytest.mark.parametrize("usual_nucleus", [1, 1024])
def test_tokens_are_drawn_with_their_probabilities(temperature, top_p, kept, usual_nucleus, monkeypatch):
    monkeypatch.setattr("finetune.model.sampling.choice._USUAL_NUCLEUS", usual_nucleus)
    places, logits, rows = [3, 255, 256, 699], torch.full((700,), -1e9), 4000
    logits[places] = torch.tensor([0.4, 0.3, 0.2, 0.1]).log()
    generations = [Generation(Request([0], 1, temperature, top_p, seed=(row,)), 1, print) for row in range(rows)]
    tokens, _ = choose(logits.expand(rows, -1), generations)
    expected = (logits[places[:kept]] / temperature).softmax(0)
    assert set(tokens.tolist()) == set(places[:kept])
    assert [(tokens == place).float().mean() for place in places[:kept]] == pytest.approx(expected.tolist(), abs=0.025)


@pytest.mark.fires("sampler")
def test_a_wrong_cache_is_switched_off_and_a_wrong_sampler_stops_the_run(monkeypatch):
    context, engine = trained()

    engine.network.configure(engine.network.execution.replace(dense_bytes=10**9))

    def switched_off():
        sampler = Sampler(engine.network, ())
        findings = list(prove_sampler(sampler, context.examples[0], "fp32"))
        if any(found.fatal for found in findings):
            return [found.guard for found in findings]
        names = ("joins_blocks", "prepares_layers", "uses_pages", "mixes_lengths")
        switches = [name for name in names if not getattr(sampler, name)]
        assert [found.guard for found in findings] == ["fast_paths"] * len(switches)
        return switches

    assert switched_off() == []
    with monkeypatch.context() as patch:
        patch.setattr("finetune.model.sampling.linears._in_any_shape", lambda product, x: 2 * product(x[0])[None])
        assert switched_off() == ["prepares_layers"]
    monkeypatch.setattr(one_token, "signed", lambda sin: sin)
    assert switched_off() == ["joins_blocks"]
    monkeypatch.setattr(paged_attention, "_softmax_product", lambda q, k, v, *_: v[:, :, -1:].expand_as(q))
    assert switched_off() == ["uses_pages"]
    run = own_cache.OwnCache._run
    monkeypatch.setattr(own_cache.OwnCache, "_run", lambda cache, new: (cache._mask.fill_(1), run(cache, new))[1])
    assert switched_off() == ["uses_pages", "mixes_lengths"]
    monkeypatch.setattr(own_cache.OwnCache, "_run", lambda *args: run(*args) * 2)
    assert switched_off() == ["sampler"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5", "nemotron_h"])
def test_a_hybrid_takes_only_the_rows_whose_states_fit_and_reads_their_prompts_a_few_at_a_time(kind):
    network = trained(kind)[1].network
    requests = [Request([place + 10] * (1 + place % 5), 3) for place in range(23)]
    expected = Sampler(network, ()).sample(requests)
    rows, room = 7, 7 * row_bytes(network.facts, 4, 4)
    assert row_bytes(network.facts, 4, 0) > 4 * network.facts.mixers.values * network.facts.mixers.key_dim
    network.configure(network.execution.replace(cache_bytes=room, pack_tokens=128))
    seen = passes_of(network)
    for found, whole in zip(Sampler(network, ()).sample(requests), expected, strict=True):
        assert found.ids == whole.ids and found.log_probs == pytest.approx(whole.log_probs, abs=1e-3)
    assert 2 < max(count for count, _ in seen) <= rows and max(count for count, tokens in seen if tokens > 1) == 2


def running_out_of_memory(network, is_too_much):
    def check(_, args):
        if is_too_much(*args[0].shape):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    network.base.get_input_embeddings().register_forward_pre_hook(check)


@pytest.mark.parametrize("packs", [True, False])
def test_where_memory_runs_out_the_same_answers_go_on_in_smaller_waves(packs):
    network, heard = trained()[1].network, []
    requests = [Request(PROMPTS[place % 5], 5 + place, 1, seed=(place,)) for place in range(9)]
    sampler = Sampler(network, ())
    sampler.uses_pages = packs
    expected, seen = sampler.sample(requests), passes_of(network)
    running = (lambda: sampler._paged._running) if packs else (lambda: sampler._own._running)
    running_out_of_memory(network, lambda *_: len(running()) > 2 and len(seen) > 3)  # in the middle of the answers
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
    network.head.register_forward_pre_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    Sampler(network, ()).sample(REQUESTS[:1])
    assert allowed and not any(allowed) and torch.backends.cuda.cudnn_sdp_enabled()


def test_scoring_between_two_samples_leaves_the_sampler_as_it_was():
    context, engine = trained()
    sampler = Sampler(engine.network, ())
    with sampler.ready():
        prepared = engine.network.head.forward
        token_scores(engine.network, list(context.examples))
        assert engine.network.head.forward is prepared
