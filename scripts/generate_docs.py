"""Rewrite the docs' generated tables from the schema, the guards and the planner: python scripts/generate_docs.py"""

import re
import runpy
from pathlib import Path

import finetune
from finetune.common.findings import GUARDS
from finetune.config.compose import compose
from finetune.config.keys import all_keys
from finetune.config.schema import Model
from finetune.plan.alternatives import longest_context
from finetune.plan.choose import Problem
from finetune.prepare.model_source import facts_of


def keys():
    yield "Key", "Default", "Meaning"
    for key, field in all_keys().items():
        default = (
            ""
            if field.default in (None, (), "", {})
            else f"`{str(field.default).replace('True', 'true').replace('False', 'false')}`"
        )
        choices = re.findall(r"'(\w+)'", str(field.annotation))
        listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if len(choices) > 1 else ""
        yield f"`{key}`", default, field.description + listed


def guards():
    yield "Guard", "When", "What it catches"
    yield from ((f"`{name}`", *facts) for name, facts in GUARDS.items())


def recipes():
    yield (
        "Recipe",
        "Hardware",
        "Method",
        "Strategy",
        "Length",
        "GiB needed of usable",
        "Recomputed layers",
        "Longest context",
    )
    for name in finetune.recipes():
        config = compose(name)
        if config.hardware != "auto":
            plan = finetune.plan(name)
            problem = Problem(config.updated({"strategy": plan.strategy}), plan.facts, plan.workload, plan.hardware)
            yield (
                f"`{name}`", config.hardware, plan.method, plan.strategy, f"{plan.workload.max_length:,}",
                f"{plan.memory.required_gib:.1f} of {plan.memory.usable_gib:.1f}",
                f"{plan.execution.recompute} of {plan.facts.layers}",
                "–" if plan.objective == "grpo" else f"{longest_context(problem, plan.facts.context):,}",
            )  # fmt: skip


def families():
    yield "Type", "Packed", "What the packed path handles", "Towers", "Routed experts"
    for name, shape in runpy.run_path(Path(__file__).with_name("families.py"))["FAMILIES"].items():
        facts = facts_of({"model_type": name} | shape, Model(name=name))
        scan = facts.mixers and facts.mixers.scan
        features = {
            "short convolutions": facts.mixers,
            "gated delta nets": scan == "delta",
            "Mamba-2": scan == "mamba2",
            "sliding windows": any(layers.window for layers in facts.attention),
            "heads of several sizes": len({layers.head_dim for layers in facts.attention}) > 1,
            "shared keys and values": any(layers.shares_kv for layers in facts.attention),
            "attention sinks": facts.sinks,
            "rotary scaling by length": facts.rope_threshold,
        }
        yield (
            f"`{name}`", f"no: {facts.unpackable}" if facts.unpackable else "yes",
            ", ".join(feature for feature, has in features.items() if has) or "full attention",
            "kept" if facts.tower_parameters else "", "can be adapted" if facts.expert_tensors else "",
        )  # fmt: skip


def regenerated(text):
    def table(match):
        header, *rows = {"keys": keys, "guards": guards, "recipes": recipes, "families": families}[match[1]]()
        lines = "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
        return f"<!-- generated: {match[1]} -->\n{lines}<!-- end -->"

    return re.sub(r"(?s)<!-- generated: (\w+) -->.*?<!-- end -->", table, text)


if __name__ == "__main__":
    for page in Path(__file__).parent.parent.glob("docs/*.md"):
        page.write_text(regenerated(page.read_text()))
