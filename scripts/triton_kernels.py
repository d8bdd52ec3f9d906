"""Generate each region's Triton code with no GPU, count its kernels, and compile them for several cards.

python scripts/triton_kernels.py [FOLDER]    # FOLDER gets the generated source

It needs a CUDA build of torch, with its Triton. It fails if a region launches more kernels than the virtual card
counts for it, or allocates a tensor for each token that is not one of its results.
"""

import re
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from triton.backends.compiler import GPUTarget

from finetune.model.kernels import gated_mlp, residual_norm, rotary, softmax
from finetune.model.kernels.compiled import OPTIONS
from finetune.model.kernels.head import LogitTransform

# Qwen2-7B, with 4,096 tokens.
ROWS, HIDDEN, MLP, VOCABULARY = 4096, 3584, 18944, 152064
CAPABILITIES = (75, 86, 90, 120)
WITHOUT_A_CARD = {"force_disable_caches": True, "joint_graph_constant_folding": False}
H100 = SimpleNamespace(
    name="H100", major=9, minor=0, multi_processor_count=132, regs_per_multiprocessor=65536, warp_size=32,
    max_threads_per_multi_processor=2048, max_threads_per_block=1024, total_memory=80 << 30, L2_cache_size=50 << 20,
)  # fmt: skip


def cases():
    """Each region with its arguments. A shape stands for a tensor."""
    x, weight, wide = [ROWS, HIDDEN], [HIDDEN], [ROWS, MLP]
    rotated = [ROWS, 28, 128], [ROWS, 4, 128], [ROWS, 128], [ROWS, 128]
    yield residual_norm.norm, (x, weight, 1e-6)
    yield residual_norm.add_norm, (x, x, weight, 1e-6)
    yield residual_norm.add_norm_backward, (x, x, x, weight, 1e-6)
    yield residual_norm.weight_backward, (x, x, 1e-6)
    yield rotary.rotate, (*rotated, False)
    yield rotary.rotate, (*rotated, True)
    yield gated_mlp.gated, (wide, wide, "silu")
    yield gated_mlp.gated_backward, (wide, wide, wide, "silu")
    yield softmax.cross_entropy, ([ROWS, VOCABULARY], [ROWS, 1], LogitTransform())


class Generated(BaseException):
    """Stops the compiler before it would load the code onto a card."""


def generate(region, arguments):
    sources, mode = [], FakeTensorMode(shape_env=ShapeEnv())

    def stop(graph):
        sources.append(graph.codegen()[0].value)
        raise Generated

    def fake(shape):
        sizes = [rows, *shape[1:]] if len(shape) > 1 else shape
        return torch.empty(sizes, dtype=torch.int64 if shape[-1] == 1 else torch.bfloat16, device="cuda")

    def call(*tensors):
        given = iter(tensors)
        result = region.function(*(next(given) if isinstance(each, list) else each for each in arguments))
        return result if isinstance(result, tuple) else (result,)

    dynamic = StatelessSymbolicContext([DimDynamic.DYNAMIC])
    rows = mode.from_tensor(torch.empty(ROWS), symbolic_context=dynamic).shape[0]
    with mode:
        tensors = [fake(each) for each in arguments if isinstance(each, list)]
    graph = make_fx(call, tracing_mode="symbolic")(*tensors)
    with patch.object(GraphLowering, "compile_to_module", stop), suppress(Generated):
        torch._inductor.compile(graph, tensors, options=OPTIONS | WITHOUT_A_CARD)
    return sources[0]


def compile_ahead(source):
    """Each kernel of the generated source, to machine code for each card."""
    from torch._inductor.codecache import PyCodeCache

    for name, text in re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)''', device_str", source, re.S):
        kernel = getattr(PyCodeCache.load(text), name)
        meta, config = kernel.triton_meta, kernel.configs[0]
        ahead = triton.compiler.ASTSource(
            kernel.fn, meta["signature"], meta["constants"] | config.kwargs, meta["configs"][0]
        )
        for capability in CAPABILITIES:
            built = triton.compile(ahead, GPUTarget("cuda", capability, 32), {"num_warps": config.num_warps})
            assert built.asm["cubin"]


def pretend_there_is_a_card(stack):
    from torch._dynamo.device_interface import CudaInterface

    answers = {"get_device_properties": H100, "get_device_capability": (9, 0), "current_device": 0, "_lazy_init": None}
    for name, answer in (answers | {"is_bf16_supported": True}).items():
        stack.enter_context(patch.object(torch.cuda, name, return_value=answer))
        stack.enter_context(patch.object(CudaInterface, name, return_value=answer, create=True))
    stack.enter_context(patch.object(CudaInterface.Worker, "get_device_properties", return_value=H100))
    stack.enter_context(patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"))
    stack.enter_context(patch("torch._inductor.scheduler.has_triton", return_value=True))
    stack.enter_context(patch("torch.utils._triton.triton_hash_with_backend", return_value="no card"))


def main(folder=None):
    agrees = True
    for number, (region, arguments) in enumerate(cases()):
        source, name = generate(region, arguments), region.function.__name__
        if folder:
            Path(folder, f"{number}{name}.py").write_text(source)
        compile_ahead(source)
        launches = len(re.findall(r"^\s+triton_\w+\.run\(", source, re.M))
        returned = re.search(r"return \((.*)\)", source)[1].count("buf")
        allocated = len(re.findall(r"empty_strided_cuda\(\(s\d+, (?!1\))", source))
        agrees &= launches <= region.launches and allocated <= returned
        print(f"{name:20} {launches} kernels, counted as {region.launches}; {allocated} large tensors allocated")
    print(f"torch {torch.__version__}, Triton {triton.__version__}; compiled for", *(f"sm_{c}" for c in CAPABILITIES))
    return agrees


if __name__ == "__main__":
    with ExitStack() as stack:
        pretend_there_is_a_card(stack)
        sys.exit(not main(*sys.argv[1:]))
