"""Trace whole models on the virtual card, plain beside fused: python scripts/modelled_speed.py [GSM8K.csv]

These are the modelled rows of docs/performance.md. The data file adds the row for a 3080 on real lengths.
"""

import sys
from collections import Counter

import finetune
from finetune.bench.virtual_step import full_pack, trace_step
from finetune.config.compose import compose
from finetune.data.examples import Order
from finetune.data.packs import deal
from finetune.model.families.structure import silence_libraries
from finetune.plan.choose import make_plan
from finetune.plan.hardware import GIB, described
from finetune.plan.problem import Problem
from finetune.prepare.model_source import facts_of
from finetune.prepare.pipeline import prepare
from finetune.prepare.topology import Topology

STEPS = 8


def full_packs(model, method, tokens, recompute, cards):
    settings = {"model": model, "method": method, "hardware": "1xh100", "data.max_length": tokens}
    settings |= {"train.batch_size": 1, "train.recompute": recompute}
    for kernels in ("plain", "fused"):
        overrides = settings | {"train.kernels": kernels}
        plan = finetune.plan(overrides=overrides)
        step = trace_step(compose(None, overrides), plan, [full_pack(tokens)])
        (trace,), h100 = step.passes, described("h100").rates
        speeds = ", ".join(f"{card} {tokens / trace.seconds(described(card).rates):,.0f}" for card in cards)
        print(f"{model} {method}, {tokens} tokens, recompute={recompute}, {kernels}")
        print(f"  tokens/s: {speeds}; the plan says {plan.speed.tokens_per_second:,.0f} for the H100")
        print(f"  {trace.kernels:,} kernels; {step.peak_bytes / GIB:.2f} GiB, planned {plan.memory.step_gib:.2f}")
        print("  H100:", ", ".join(f"{kind} {share:.1%}" for kind, share in trace.shares(h100).items()))
        rest = Counter()
        for launch in trace:
            rest[launch.name] += launch.seconds(h100) / trace.seconds(h100) * (launch.kind == "elementwise")
        print("  elementwise:", ", ".join(f"{name} {share:.1%}" for name, share in rest.most_common(6)))


def real_lengths(path):
    """The first rank's passes. The lengths are those of SmolLM2's tokenizer, since Mistral's is gated."""
    data = prepare(compose(None, {"data.path": path}), Topology())
    order = Order(data.data.corpus.split()[0], 16, 0)
    for kernels, per_pack in (("plain", False), ("plain", True), ("fused", True)):
        config = compose("mistral7b_qlora_4x3080", {"train.kernels": kernels})
        hardware = described(config.hardware)
        plan = make_plan(Problem(config, facts_of(config.model.shape, config.model), data.plan.workload, hardware))
        if not per_pack:
            plan = plan.replace(execution=plan.execution.replace(fits_recomputing=()))
        packs = [pack for step in range(STEPS) for pack in deal(order.step(step + 1), 4, plan.execution.packing)[0]]
        step = trace_step(config, plan, packs)
        speed = sum(len(pack.ids) for pack in packs) / sum(trace.seconds(hardware.rates) for trace in step.passes)
        layers = [plan.execution.recomputed_layers(len(pack.ids)) for pack in packs]
        print(f"3080, {kernels}, recomputing {layers}: {speed:,.0f} packed tokens/s a card")
        print(f"  {step.peak_bytes / GIB:.2f} GiB, planned {plan.memory.step_gib:.2f}")


if __name__ == "__main__":
    silence_libraries()
    full_packs("qwen2_7b", "lora", 4096, "none", ["h100"])
    full_packs("mistral7b", "qlora", 4096, "none", ["h100", "4090"])
    full_packs("mistral7b", "qlora", 2048, "all", ["h100", "4090", "3080"])
    for path in sys.argv[1:]:
        real_lengths(path)
