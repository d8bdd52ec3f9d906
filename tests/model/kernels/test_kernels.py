"""Each fast path against the obvious way to compute the same thing."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from finetune.data.packs import Segment
from finetune.model.build import release
from finetune.model.kernels import attention, head, linear, shared_lora, softmax
from finetune.model.kernels.layout import Layout, Scoring
from finetune.model.sampling.linears import Copies, prepared_layers
from finetune.model.weights.load import load_base
from finetune.plan.hardware import has_flash_attn
from tests import support
from tests.gpu.live_bytes import LiveBytes

PLAIN_HEAD = head.HeadKernels(functional.linear, softmax.plain)


def tree(prefix, rows):
    """Under the prefix, each row is one segment, or a stem with its branches."""
    segments = [Segment(0, prefix)] if prefix else []

    def append(length, parent):
        start = segments[-1].end if segments else 0
        segments.append(Segment(start, start + length, parent))
        return segments[-1]

    for first, *branches in rows:
        stem = append(first, segments[0] if prefix else None)
        for length in branches:
            append(length, stem)
    return segments


def scores_of(q, k, segments, window):
    """[heads, queries, keys], with -inf where a query may not look."""
    related = torch.zeros(len(q), len(q), dtype=torch.bool)
    for segment in segments:
        for part in segment.path:
            related[segment.start : segment.end, part.start : part.end] = True
    position = torch.cat([segment.context + torch.arange(segment.length) for segment in segments])
    distance = position[:, None] - position
    mask = (related & (distance >= 0) & (distance < (window or 10**6))).to(q.device)
    return (0.3 * torch.einsum("qhd,khd->hqk", q, for_each_head(k, q))).masked_fill(~mask, -torch.inf)


def for_each_head(grouped, q):
    return grouped.repeat_interleave(q.shape[1] // grouped.shape[1], 1)


def dense_attention(q, k, v, segments, window, softcap=None, sinks=None):
    scores = scores_of(q, k, segments, window)
    if softcap:
        scores = torch.where(scores.isinf(), scores, softcap * (scores.nan_to_num(neginf=0) / softcap).tanh())
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], for_each_head(v, q))


def assert_kernel_matches(
    kernel, prefix, lengths, window, groups, device="cpu", dtype=torch.float32, atol=1e-4, softcap=None, sinks=False
):
    torch.manual_seed(0)
    segments = tree(prefix, lengths)
    shapes = [(segments[-1].end, heads, 16) for heads in (2 * groups, 2, 2)] + [(2 * groups,)] * sinks
    inputs = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
    layout, wide = Layout(segments, kernel, torch.device(device)), [each.float() for each in inputs]
    found = attention.KERNELS[kernel](*inputs[:3], layout, Scoring(0.3, window, softcap, *inputs[3:]))
    expected = dense_attention(*wide[:3], segments, window, softcap, *wide[3:]).to(dtype)
    weights = torch.randn_like(found)
    torch.testing.assert_close(found, expected, atol=atol, rtol=atol)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, inputs, weights) for each in (found, expected)), atol=atol, rtol=atol
    )


layouts = (
    st.sampled_from([0, 9, 150]),
    st.lists(st.sampled_from([[1], [7], [128], [270], [9, 1, 130], [140, 7, 7]]), min_size=1, max_size=3),
    st.sampled_from([None, 1, 5, 140]),
    st.sampled_from([1, 3]),
)


@pytest.mark.parametrize("kernel", ["tiled", "sdpa"])
@settings(max_examples=40)
@given(*layouts)
def test_attention_stays_within_each_example(kernel, monkeypatch, prefix, lengths, window, groups):
    monkeypatch.setattr(attention, "_MASKED_QUERIES", 100)
    assert_kernel_matches(kernel, prefix, lengths, window, groups)


@settings(max_examples=15)
@given(*layouts, st.sampled_from([None, 1.5]), st.booleans())
def test_tiles_cap_scores_and_have_sinks(prefix, lengths, window, groups, softcap, sinks):
    assert_kernel_matches("tiled", prefix, lengths, window, groups, softcap=softcap, sinks=sinks)


@settings(max_examples=15)
@given(*layouts, st.booleans())
def test_the_arguments_for_flash_kernels_describe_the_pack(monkeypatch, prefix, lengths, window, groups, sinks):
    """The kernel needs a GPU, so these stand in for its documented behaviour: causal from the bottom right, and with a
    backward pass that takes the output and the log of the softmax's denominator as given."""

    def scores(q, k, cu_q, cu_k, window_size):
        blocks = []
        for own_q, own_k in zip(q.split(cu_q.diff().tolist()), k.split(cu_k.diff().tolist()), strict=True):
            padded = torch.cat([own_q.new_zeros(len(own_k) - len(own_q), *own_q.shape[1:]), own_q])
            own = scores_of(padded, own_k, [Segment(0, len(own_k))], window_size[0] + 1)[:, -len(own_q) :]
            start = int(cu_k[len(blocks)])
            blocks.append(functional.pad(own, (start, len(k) - start - len(own_k)), value=-torch.inf))
        return torch.cat(blocks, 1)

    def forward(q, k, v, cu_q, cu_k, max_q, max_k, *, scale, window_size, return_aux=None, enable_gqa=False):
        assert enable_gqa
        assert (max_q, max_k, cu_q.dtype) == (cu_q.diff().max(), cu_k.diff().max(), torch.int32)
        found = scores(q, k, cu_q, cu_k, window_size)
        output = torch.einsum("hqk,khd->qhd", found.softmax(-1), for_each_head(v, q))
        return (output, found.logsumexp(-1)) if return_aux else output

    @torch.enable_grad()
    def backward(grad, q, k, v, output, lse, cu_q, cu_k, _max_q, _max_k, _causal, _rng, _scale, window_size):
        inputs = [each.detach().requires_grad_() for each in (q, k, v)]
        shares = (scores(*inputs[:2], cu_q, cu_k, window_size) - lse[..., None]).exp()
        weighted = torch.einsum("hqk,khd->qhd", shares, for_each_head(inputs[2], q))
        return torch.autograd.grad(weighted - shares.sum(-1).T[..., None] * output.detach(), inputs, grad)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", forward)
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn_backward", backward)
    monkeypatch.setattr("finetune.model.kernels.layout.KEYS_PER_CALL", 300)
    assert_kernel_matches("varlen", prefix, lengths, window, groups, sinks=sinks)


@pytest.mark.cuda
@pytest.mark.parametrize("kernel", ["sdpa", "varlen", "flash_attn"])
@pytest.mark.parametrize(("prefix", "window"), [(0, None), (150, None), (0, 40), (150, 140)])
def test_attention_on_a_gpu(monkeypatch, kernel, prefix, window):
    if (kernel != "sdpa" and torch.cuda.get_device_capability() < (8, 0)) or (
        kernel == "flash_attn" and not has_flash_attn()
    ):
        pytest.skip(f"{kernel} cannot run here")
    monkeypatch.setattr("finetune.model.kernels.layout.KEYS_PER_CALL", 400)
    arguments = kernel, prefix, [[7], [270], [1], [20, 5, 9]], window, 3, "cuda", torch.float16
    assert_kernel_matches(*arguments, atol=0.03)
    if kernel != "sdpa":
        assert_kernel_matches(*arguments, atol=0.1, **{"sinks": True} if kernel == "varlen" else {"softcap": 1.5})


@pytest.mark.parametrize("form", [PLAIN_HEAD, head.HeadKernels(head.blocked, softmax.fused)])
@settings(max_examples=40)
@given(st.integers(0, 9), st.integers(1, 4), st.sampled_from([1.0, 0.25]), st.sampled_from([None, 2.0]), st.booleans())
def test_the_chunked_head_equals_cross_entropy(form, monkeypatch, count, chunk, scale, cap, weighted):
    monkeypatch.setattr(head, "_BLOCK", 4)
    torch.manual_seed(count)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((count, 8), (11, 8), (11,))]
    targets, weights, transform = torch.randint(11, (count,)), torch.randn(count), head.LogitTransform(scale, cap)
    probe = head.probe_logits(11, torch.device("cpu"))
    assert head.fit_transform(probe, transform(probe)) == transform

    def results(tokens, total):
        loss = 3 * total + (weights @ tokens if weighted else 0)
        return tokens, total, *torch.autograd.grad(loss, inputs)

    chunked = head.ChunkedHead(targets, transform, chunk, form)
    total = chunked.total(*inputs)
    expected = -functional.cross_entropy(transform(functional.linear(*inputs)), targets, reduction="none")
    expected = results(expected, expected.sum())
    torch.testing.assert_close(results(chunked.per_token(total), total), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(results(*head.plain(transform(functional.linear(*inputs)), targets)), expected)


def test_an_unknown_treatment_of_logits_is_not_mistaken_for_a_known_one():
    probe = head.probe_logits(11, torch.device("cpu"))
    assert head.fit_transform(probe, probe.clamp(-5, 5)) is None


def test_full_logits_never_exist():
    hidden, weight = torch.randn(1024, 8, requires_grad=True), torch.randn(4096, 8, requires_grad=True)
    with LiveBytes() as live:
        targets = torch.zeros(1024, dtype=torch.int64)
        chunked = head.ChunkedHead(targets, head.LogitTransform(), 32, PLAIN_HEAD)
        chunked.per_token(chunked.total(hidden, weight, None)).square().sum().backward()
    assert live.peak < 1024 * 4096 * 4 / 10


@pytest.mark.parametrize(
    ("kind", "method"), [("llama", "qlora"), ("llama", "lora8bit"), ("llama", "full"), ("mixtral", "qlora")]
)
@pytest.mark.slow
def test_a_recomputed_layer_keeps_only_its_input(kind, method):
    def kept(layers):
        model = support.tiny(kind, num_hidden_layers=layers)
        context, engine = support.engine_for(support.settings(model__name=model, method=method, train__recompute="all"))
        (pack,) = engine.local_packs(list(context.examples))
        with LiveBytes() as live:
            _graph = engine.forward(pack)
        return live.current / (len(pack.ids) * 64 * 4)

    assert kept(4) - kept(2) == pytest.approx(2, abs=0.1)


def test_qlora_really_quantizes_experts_and_adapts_neither_them_nor_the_router():
    _, engine = support.engine_for(support.settings("mixtral", method="qlora"))
    experts = [parameter for name, parameter in engine.network.named_parameters() if "experts" in name]
    assert {parameter.dtype for parameter in experts} == {torch.uint8}
    assert sum(parameter.nbytes for parameter in experts) == engine.network.facts.fused_experts // 2
    assert all("self_attn" in name for name in engine.network.trainable())


def test_the_router_loss_is_the_models_own_and_stays_out_of_the_logged_loss():
    from finetune.data.packs import make_pack

    context, engine = support.engine_for(
        support.settings("mixtral", method="full", train__router_loss=0.5, train__recompute="all")
    )
    pack = make_pack([context.examples[0]])
    objective, logged, _ = engine.forward(pack)
    engine.network.configure(engine.network.execution.replace(attention="model"))
    own = engine.network.base(torch.tensor(pack.ids)[None].long(), output_router_logits=True).aux_loss
    assert (objective - logged).item() / len(pack.targets) == pytest.approx(0.5 * own.item(), rel=1e-4)


@pytest.mark.parametrize("method", ["qlora", "lora8bit"])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_releasing_a_quantized_model_leaves_none_of_it(kind, method):
    job = support.job_for(support.settings(kind, method=method))
    model, _ = load_base(job.files.folder, job.plan.facts, job.plan.precision, torch.device("cpu"))

    def held(value, seen):
        if id(value) in seen or isinstance(value, type) or not hasattr(value, "__dict__"):
            return 0
        seen.add(id(value))
        own = value.nbytes if isinstance(value, torch.Tensor) and value.numel() > 256 else 0  # or it is a code book
        parts = [*vars(value).values(), *(getattr(value, "_parameters", {}) | getattr(value, "_modules", {})).values()]
        return own + sum(held(part, seen) for part in parts)

    assert held(model, set()) > 0
    release(model)
    assert held(model, set()) == 0


@pytest.mark.parametrize("path", ["plain", "fused", "sampling"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_an_update_far_below_a_step_of_bf16_is_kept_on_average(path, has_bias):
    from peft import LoraConfig, inject_adapter_in_model

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(2048, 64), torch.nn.Linear(64, 256, bias=has_bias))
    model.get_input_embeddings = lambda: model[0]
    layer = inject_adapter_in_model(LoraConfig(target_modules=["1"]), model).bfloat16()[1]
    x = model[0].weight.detach()

    @torch.no_grad()
    def output():
        if path == "sampling":
            with prepared_layers(model, Copies(torch.bfloat16, 0)):
                return layer(x).float()
        shared_lora.sites(model)
        return (linear if path == "plain" else shared_lora).forward(layer, x).float()

    before = output()
    torch.nn.init.normal_(layer.lora_B["default"].weight, std=1e-4)
    update = x.float() @ layer.get_delta_weight("default").detach().float().T
    assert ((output() - before) * update).sum() / update.square().sum() == pytest.approx(1, abs=0.1)
