"""A card's way of decoding, with no GPU: its Triton kernels, its graphs' inputs, and what one token launches."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from finetune.model.kernels.layout import Scoring
from finetune.model.network import Network
from finetune.model.sampling import pages, passes
from finetune.model.sampling.blocks import Norm
from finetune.model.sampling.generation import Request
from finetune.model.sampling.paged_attention import Chunk, PagedPass, flat_inputs
from finetune.model.sampling.sampler import Sampler
from tests.gpu.test_virtual_card import shallow
from tests.gpu.virtual_card import CARD, Launch, VirtualCard
from tests.gpu.virtual_step import empty_model
from tests.model.test_sampling import assert_as_stock, trained
from tests.reference import plain_twin

pytest.importorskip("triton")
from triton.runtime.jit import JITFunction

from finetune.model.sampling import triton_kernels
from tests.gpu.ahead import SHARED_KIB, build
from tests.gpu.interpreter import interpreting

pytestmark = [pytest.mark.triton, pytest.mark.slow]


def layout_of(spans, tile, triton):
    """Sequences with these new and all tokens, on scattered pages."""
    rng = np.random.default_rng(0)
    chunks = [Chunk([0] * new, [0] * new, rng.permutation(200)[:length], True) for new, length in spans]
    flat, sizes = flat_inputs(chunks, tile)
    fields = {"cache": pages.Pages(), "chunks": chunks, "flat": flat, "sizes": sizes, "tile": tile, "triton": triton}
    return PagedPass((), "", torch.device("cpu"), **fields)


@pytest.mark.parametrize(
    ("heads", "key_width", "value_width", "window", "softcap", "has_sinks"),
    [(6, 24, 24, None, None, False), (2, 40, 16, 9, 1.5, False), (8, 16, 16, 70, None, True)],
)
def test_paged_attention_gives_what_the_formula_does(heads, key_width, value_width, window, softcap, has_sinks):
    torch.manual_seed(0)
    spans = [(1, 1), (1, 150), (11, 11), (6, 75)]
    q, table = torch.randn(19, heads, key_width).bfloat16(), torch.randn(200, 2 * (key_width + value_width)).bfloat16()
    scoring = Scoring(0.2, window, softcap, torch.randn(heads) if has_sinks else None)
    expected, queries = [], iter(q.float())
    for chunk in layout_of(spans, 4, None).chunks:
        for end in range(len(chunk.pages) - len(chunk.ids) + 1, len(chunk.pages) + 1):
            seen = table[chunk.pages[:end][-(window or end) :]].float().split([2 * key_width, 2 * value_width], 1)
            k, v = (each.view(len(each), 2, -1).repeat_interleave(heads // 2, 1) for each in seen)
            scores = torch.einsum("hw,khw->hk", next(queries), k) * 0.2
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            weights = (
                torch.cat([scores, scoring.sinks[:, None]], 1).softmax(1)[:, :-1] if has_sinks else scores.softmax(1)
            )
            expected.append(torch.einsum("hk,khw->hw", weights, v))
    for triton in (None, triton_kernels):
        with interpreting():
            found = layout_of(spans, 4, triton).attend(q, table, 2, scoring)
        torch.testing.assert_close(found.float(), torch.stack(expected), atol=0.03, rtol=0.02)


class Recording:
    """Stands in for a CUDA graph: it runs the captured pass again, which sees only what was copied to its inputs."""

    replays = 0

    def pool(self):
        return None

    def replay(self):
        Recording.replays += 1
        self.logits.copy_(self.run())


@pytest.mark.parametrize("kind", ["qwen3", pytest.param("gemma2", marks=pytest.mark.long)])
def test_on_triton_and_in_padded_graphs_tokens_have_the_stock_models_probabilities(kind, monkeypatch):
    context, engine = trained(kind, method="lora")
    capture = passes.Passes._capture

    def record(self, layout):
        is_captured = capture(self, layout)
        graph, graph.logits = self._graphs[len(layout.chunks)]
        graph.run = lambda: self._forward(layout)
        return is_captured

    monkeypatch.setattr(passes.Passes, "_capture", record)
    monkeypatch.setattr(passes, "most_graphed_rows", lambda _: 4)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Recording)
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: nullcontext())
    monkeypatch.setattr(pages, "_FEWEST", 20)
    sampler, Recording.replays = Sampler(engine.network, ()), 0
    sampler.uses_triton = sampler.uses_graphs = True
    requests = [Request(list(range(20, 22 + row)), 5 + 2 * (row == 2), 1, seed=(row,)) for row in range(3)]
    with interpreting():
        completions = sampler.sample(requests)
    assert_as_stock(plain_twin(context, engine)[0].eval(), requests, completions)
    assert Recording.replays > 2


@pytest.mark.parametrize(
    ("capability", "dtype", "heads", "width"),
    [
        (86, torch.bfloat16, 8, 128),
        pytest.param(75, torch.float16, 8, 128, marks=pytest.mark.long),
        pytest.param(75, torch.float32, 14, 128, marks=pytest.mark.long),
        pytest.param(90, torch.bfloat16, 32, 64, marks=pytest.mark.long),
        pytest.param(120, torch.bfloat16, 8, 512, marks=pytest.mark.long),
    ],
)
def test_each_kernel_compiles_for_a_card_and_fits_its_shared_memory(capability, dtype, heads, width):
    def values(*shape):
        return torch.zeros(shape, dtype=dtype)

    table, angles = values(200, 4 * width), values(2, 1, width)
    tile = passes.prompt_tile([SimpleNamespace(heads=heads, kv_heads=2, head_dim=width)])
    with interpreting() as launches:
        for spans, tokens in (([(1, 3), (1, 2)], 1), ([(2, 2)], tile)):
            layout = layout_of(spans, tokens, triton_kernels)
            layout.attend(values(2, heads, width), table, 2, Scoring(1.0))
        norm, qkv = Norm(values(heads + 2, width), 1e-6), values(2, (heads + 4) * width)
        triton_kernels.rotate_and_store(qkv, heads, norm, angles, angles, table, layout.inputs.writes)
        triton_kernels.add_norm(values(1, 3584), values(1, 3584), Norm(values(3584), 1e-6))
        triton_kernels.gated(values(1, 3000))
    for built in (build(launch, capability) for launch in launches):
        assert built.shared_kib <= SHARED_KIB[capability]
        assert capability < 80 or width > 256 or not built.spilled_bytes, built


def kernels_of_a_token(monkeypatch, layers, **keys):
    """The card refuses anything that would make the host wait."""
    problem, plan = shallow(layers=layers, hardware="1xh100", **keys)
    execution = plan.execution.replace(cache_bytes=10**9, dense_bytes=10**11)
    network = Network(empty_model(problem.config, plan), plan.facts, execution, CARD)
    card = VirtualCard(plan.precision, None)
    monkeypatch.setattr(JITFunction, "run", lambda kernel, *_, **__: card.trace.append(Launch(kernel, "", 0, 0)))
    sampler = Sampler(network, ())
    sampler.uses_triton = True
    chunks = [Chunk([0], [1], np.arange(99), True)]
    with sampler.ready(), card.plugged_in(), torch.no_grad():
        sampler._paged._passes.run(chunks)  # which makes the cache
        card.in_pass = True
        card.trace.clear()
        sampler._paged._passes.run(chunks)
    return card.trace


@pytest.mark.parametrize(("method", "kernels"), [("lora", 628), ("qlora", 628), ("full", 340)])
def test_a_token_of_qwen3_8b_takes_few_kernels_and_no_wait(method, kernels, monkeypatch):
    one, two = (kernels_of_a_token(monkeypatch, layers, model="qwen3_8b", method=method) for layers in (1, 2))
    assert one.kernels + 35 * (two.kernels - one.kernels) == kernels and not two.waits
    assert not any("dequantize" in str(launch.name) for launch in two)


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_a_token_of_a_mixture_never_waits(method, monkeypatch):
    keys = {"model": "gpt_oss_20b", "method": method, "precision": "fp16", "lora__targets": "all-linear,experts"}
    trace = kernels_of_a_token(monkeypatch, 1, **keys)
    assert trace.kernels and not trace.waits
