"""An objective that the product does not know trains as it would in plain transformers, from its own file alone."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest

from finetune.config.compose import compose
from finetune.config.traits import OBJECTIVES
from finetune.objectives.base import objective_for
from finetune.train.loop import Loop
from finetune.train.rows import train_on
from finetune.train.stages import get_ready
from tests.objectives.weighted_pairs import WeightedPairs
from tests.reference import assert_same_gradients, gradients, own_loss, plain_pairs, plain_twin
from tests.support import ROOT, SYSTEM, context_for, curve, engine_for, job_for, settings, source_of


def ready(overrides):
    context = context_for(job_for(overrides | {"data.system": SYSTEM, "train.max_grad_norm": 0, "train.lr": 1e-2}))
    context.objective = WeightedPairs(context.config, None)
    return context, get_ready(context).engine


@pytest.mark.parametrize(
    ("kind", "overrides", "depth"),
    [
        ("llama", {"method": "qlora", "train.kernels": "fused", "train.recompute": "all"}, 3),
        ("mistral", {"method": "full", "train.pack_tokens": 150}, 3),  # a sliding window
        ("phi", {"method": "full", "train.share_prefix": False}, 1),  # a head with a bias
        ("granite", {"method": "full", "train.kernels": "fused"}, 3),  # scaled logits
        ("bloom", {"method": "full"}, 1),  # attention that cannot be packed
        ("gemma2", {"method": "full"}, 3),  # capped logits
        ("qwen3_5", {"method": "lora"}, 3),  # a state that branches
    ],
)
@pytest.mark.slow
def test_its_loss_metrics_and_gradients_are_those_of_plain_transformers(kind, overrides, depth):
    context, engine = ready(settings(kind) | overrides)
    curve(context, engine, 2)  # so that LoRA's B is no longer zero
    assert engine.network.execution == context.plan.execution
    engine.network.configure(engine.network.execution.replace(head_rows=7))
    examples = list(context.examples)[:6]
    packs = engine.local_packs([context.objective.row(example) for example in examples])
    assert max(len(segment.path) for pack in packs for segment in pack.segments) == depth

    model, parameters = plain_twin(context, engine)
    loss, margin = plain_pairs(model, examples)
    result, found = gradients(context, engine, examples)
    assert (result.loss, result.metrics["margin"]) == pytest.approx((loss, margin), rel=1e-4)
    assert_same_gradients(found, {name: parameter.grad for name, parameter in parameters.items()})


@pytest.mark.slow
def test_in_fp16_a_trained_head_follows_fp32():
    fp16, fp32 = (curve(*ready(settings(method="full", precision=name)), 1)[0] for name in ("fp16", "fp32"))
    assert fp16 == pytest.approx(fp32, rel=0.005)


def test_its_metrics_are_logged_with_each_step():
    context, engine = ready(settings(train__max_steps=2, data__eval_fraction=0.2))
    lines = []
    Loop(context, source_of(context, engine), lines.append).run()
    assert [line["step"] for line in lines if "margin" in line] == [1, 2]
    assert [line["step"] for line in lines if "eval_loss" in line] == [0, 2]


def manuals_objective():
    return re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/extending.md").read_text())[1]


def test_the_manuals_objective_has_the_loss_that_it_describes():
    exec(manuals_objective(), names := {})
    context, engine = engine_for(settings(guards__skip="rehearsal"))
    examples, (model, _) = list(context.examples), plain_twin(context, engine)
    result = train_on(engine, names["PerExample"](context.config, None), examples, 0.0)
    assert result.loss == pytest.approx(mean(own_loss(model, example).item() for example in examples), rel=1e-4)
    assert result.metrics["answer_tokens"] == pytest.approx(mean(example.supervised_tokens for example in examples))


@pytest.mark.slow
def test_added_as_one_file_it_trains_evaluates_and_reports():
    for name in ("finetune", "conf", "recipes"):
        shutil.copytree(ROOT / name, Path("copy", name))
    Path("copy/finetune/objectives/per_example.py").write_text(manuals_objective())
    code = (
        "import json, sys, finetune; from tests.support import run_inline; from finetune.launch import session; "
        "session.run_ranks = run_inline; "
        "print(finetune.eval(finetune.train(overrides=json.loads(sys.argv[1]), quiet=True)).model_dump_json())"
    )
    keys = settings(objective="per_example", data__eval_fraction=0.2, output="run", guards__skip="rehearsal")
    env = os.environ | {"PYTHONPATH": f"copy:{ROOT}"}
    scores = json.loads(subprocess.check_output([sys.executable, "-c", code, json.dumps(keys)], env=env))
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert (scores["loss"], scores["answer_tokens"]) == pytest.approx(
        (last["eval_loss"], last["eval_answer_tokens"]), rel=1e-4
    )
    assert "Answer tokens" in Path("run/report.html").read_text()


def test_an_objective_that_needs_a_reference_must_declare_it(monkeypatch):
    declared = OBJECTIVES["dpo"]
    monkeypatch.setitem(OBJECTIVES, "dpo", declared._replace(traits=declared.traits._replace(reference_passes=0)))
    with pytest.raises(TypeError, match="reference_passes=1"):
        objective_for(compose(None, {"objective": "dpo"}), None)
