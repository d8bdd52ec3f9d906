"""What users stored with format 1 opens in every later release.

Release ad99635 wrote the folders in `format1/`, from `recipe.yaml`. Their paths were made relative, and they are never
rewritten. It got two kinds wrong: `wrapper*` have the keys of the language model alone, and in `experts*` peft adapted
other layers than were planned. `experts_qlora*` also met a defect of bitsandbytes on AVX-512, so their figures hold
only with that defect.

Release ec3c18f wrote `prompted`, whose rows have a system prompt and template options, and `continued`, which went on
from it. It also wrote the stopped runs in `defaults/` and `misread/`, and a token cache for one of those.
"""

import re
import shutil
from pathlib import Path

import pytest
import torch

import finetune
from finetune.common.files import read_json, write_json
from finetune.config.compose import compose
from finetune.prepare.pipeline import prepare
from finetune.prepare.topology import Topology
from finetune.run import identity, migration
from finetune.run.folder import RunFolder
from tests import avx512
from tests.reference import stock
from tests.support import assert_same_curve, steps_of

PREFIX = {"lora": "", "full": "full_"}


@pytest.fixture(autouse=True)
def stored(inline):
    shutil.copytree(Path(__file__).with_name("format1"), Path.cwd(), dirs_exist_ok=True)


def job(**overrides):
    return prepare(compose("recipe.yaml", overrides), Topology()).job()


@pytest.mark.fast
@pytest.mark.parametrize("method", PREFIX)
@pytest.mark.parametrize("recipe", ["recipe.yaml", "{}stopped/config.yaml"])
def test_a_stopped_run_resumes_to_the_curve_it_would_have_had(recipe, method, capsys):
    prefix = PREFIX[method]
    run = finetune.train(recipe.format(prefix), overrides={"output": f"{prefix}stopped", "method": method})
    assert "Resuming after step 2" in capsys.readouterr().out
    assert_same_curve(steps_of(run.metrics), steps_of(finetune.Run(f"{prefix}finished").metrics))


@pytest.mark.fast
@pytest.mark.parametrize("method", PREFIX)
def test_a_finished_run_is_read_scored_and_exported(method):
    run = finetune.Run(f"{PREFIX[method]}finished")
    assert run.plan.method == method and "4 steps" in str(run)
    assert finetune.eval(run).loss == pytest.approx(run.summary["eval_loss"], rel=1e-4)
    assert finetune.export(run, format="merged", to="merged").difference < 0.02


@pytest.mark.fast
@pytest.mark.parametrize(("method", "name"), [("lora", "base-lora-55584f3c"), ("full", "base-full-e0ddf702")])
@pytest.mark.parametrize("kernels", ["auto", "fused"])
def test_a_job_keeps_the_default_folder_that_the_release_gave_it(method, name, kernels):
    assert job(method=method, **{"train.kernels": kernels}).output.name == name


@pytest.mark.fast
def test_a_later_key_counts_only_where_it_differs_from_its_default(monkeypatch):
    monkeypatch.setattr(identity, "_FORMAT_1", re.compile(identity._FORMAT_1.pattern.replace("|seed", "")))
    assert "train.seed" not in job().identity
    assert job(**{"train.seed": 1}).identity["train.seed"] == 1


@pytest.mark.fast
def test_a_key_that_the_folder_lacks_is_read_as_its_default(capsys):
    marker = read_json(Path("finished/job.json"))
    del marker["identity"]["train.seed"]
    write_json(Path("finished/job.json"), marker)
    finetune.train("recipe.yaml", overrides={"output": "finished"})
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(finetune.UsageError, match="train.seed: 0 there, 1 here"):
        finetune.train("recipe.yaml", overrides={"output": "finished", "train.seed": 1})


@pytest.mark.fast
def test_a_folder_that_used_a_later_key_is_another_job():
    marker = read_json(Path("finished/job.json"))
    marker["identity"]["objective"] = "dpo"
    write_json(Path("finished/job.json"), marker)
    with pytest.raises(finetune.UsageError, match="objective: dpo there"):
        finetune.train("recipe.yaml", overrides={"output": "finished"})


@pytest.fixture(params=["wrapper", "wrapper_full", "experts", "experts_qlora"])
def name(request, monkeypatch):
    avx512.scale_by_row(monkeypatch)
    return request.param


def test_a_run_that_the_release_got_wrong_resumes_as_it_began(name):
    run = finetune.train(f"{name}_stopped/config.yaml", overrides={"output": f"{name}_stopped"}, quiet=True)
    assert_same_curve(steps_of(run.metrics), steps_of(finetune.Run(f"{name}_finished").metrics))
    assert ("trainable" in [finding["guard"] for finding in run.summary["findings"]]) == ("experts" in name)


def test_a_model_that_the_release_got_wrong_opens_in_every_verb_and_an_export_mends_it(name):
    run, base = finetune.Run(f"{name}_finished"), Path(name.partition("_")[0])
    stored = {path: path.read_bytes() for path in run.model_path.iterdir()}
    scores = finetune.eval(run)
    assert scores.loss == pytest.approx(run.summary["eval_loss"], rel=1e-4) != scores.base_loss
    assert run.generate("Hi", max_new_tokens=3) is not None
    assert finetune.export(run, format="merged", to="as-trained").difference < 0.02
    assert finetune.export(run, format="merged", to="merged", base="original").difference < 0.02
    if "full" not in name:
        assert bool(finetune.export(run, format="adapter", to="adapter").notes) == (name != "experts")
        (example, *_), models = RunFolder(run.path).held_out(), (stock(base, Path(to)) for to in ("merged", "adapter"))
        torch.testing.assert_close(*(each(torch.tensor(example.ids)[None]).logits for each in models), atol=0.3, rtol=0)
        keys = {"model.name": str(run.path), "method": run.plan.method, "output": "more"}
        more = finetune.train("recipe.yaml", overrides=keys, quiet=True)
        assert more.metrics[0]["eval_loss"] == pytest.approx(run.summary["eval_loss"], rel=1e-4)
    assert stored == {path: path.read_bytes() for path in run.model_path.iterdir()}


@pytest.mark.fast
def test_the_releases_files_are_checked_as_far_as_they_can_be():
    def refused(what, verb=lambda: finetune.train("recipe.yaml", overrides={"output": "stopped"})):
        with pytest.raises(finetune.UsageError, match=what):
            verb()

    state = read_json(path := Path("stopped/checkpoints/step-2/state.json"))
    write_json(path, state | {"step": 3})
    refused("describes step 3")
    write_json(path, state | {"watchdog": {"first_losses": [1.0]}})
    refused("another job's checkpoint")
    for name in ("finished/held_out.npz", "finished/model/adapter_model.safetensors", "finished/plan.json"):
        sound = Path(name).read_bytes()
        Path(name).write_bytes(sound[:-40])
        refused(f"{name} is damaged", lambda: finetune.eval("finished"))
        Path(name).write_bytes(sound)
    weights = Path("base/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-2] + b"\0\0")
    refused("not those that the run was trained on", lambda: finetune.eval("finished"))


@pytest.mark.parametrize(
    ("output", "keys"),
    [
        ("prompted", {"data.path": "prompted.jsonl", "model.chat_template": "prompted.jinja"}),
        ("continued", {"model.name": "prompted"}),
    ],
)
def test_a_run_resumes_without_the_prompt_that_it_would_be_given_today(output, keys, capsys):
    keys |= {"output": output, "train.save_every": 2, "train.keep_checkpoints": 2}
    expected = steps_of(finetune.Run(output).metrics)
    anew = finetune.train("recipe.yaml", overrides=keys | {"output": "anew"}, quiet=True)
    assert anew.metrics[1]["loss"] != pytest.approx(finetune.Run(output).metrics[1]["loss"], rel=1e-4)
    for _ in range(2):  # the second time, the record is today's
        for later in ("model", "checkpoints/step-4"):
            shutil.rmtree(Path(output, later), ignore_errors=True)
        Path(output, "summary.json").unlink()
        assert_same_curve(steps_of(finetune.train("recipe.yaml", overrides=keys).metrics), expected)
        assert "Resuming after step 2" in capsys.readouterr().out


@pytest.mark.parametrize("has_data", [True, False])
def test_a_shared_system_prompt_is_recovered_from_the_data_or_the_held_out_tokens(has_data, monkeypatch, tmp_path):
    from transformers import AutoTokenizer

    monkeypatch.setenv("FINETUNE_CACHE", str(tmp_path / "cache"))
    if not has_data:
        Path("prompted.jsonl").unlink()
    merged = finetune.export("prompted", format="merged", to="merged").path
    prompt = AutoTokenizer.from_pretrained(merged).apply_chat_template(
        [{"role": "user", "content": "Hi"}], tokenize=False
    )
    assert prompt.startswith("system: Be fair.")
    assert ("data is gone" in str(finetune.eval("prompted"))) != has_data
    Path("prompted.jinja").write_text("edited")
    with pytest.raises(finetune.UsageError, match="template or the tokenizer has changed"):
        finetune.generate("prompted/checkpoints/step-2", "Hi")


def test_a_run_resumes_in_its_default_folder_on_examples_that_are_read_otherwise_today(capsys):
    """Its rows were cut, repeated, dropped, split and read in most of the ways that have changed since."""
    (folder,) = Path("misread/default_folders").rename("runs").iterdir()
    expected = steps_of(finetune.Run(folder).metrics)
    assert finetune.data("misread/recipe.yaml").rows == 20
    run = finetune.train("misread/recipe.yaml")
    assert run.path == folder.absolute() and "Resuming after step 2" in capsys.readouterr().out
    assert_same_curve(steps_of(run.metrics), expected)
    finetune.train(folder / "config.yaml", overrides={"output": folder})
    assert "already finished" in capsys.readouterr().out


def test_examples_that_no_key_brings_back_come_from_the_releases_cache_and_are_never_guessed(monkeypatch, tmp_path):
    monkeypatch.setenv("FINETUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(migration, "version", {"transformers": "5.27.1", "tokenizers": "0.23.3"}.get)
    keys = {"objective": "dpo", "data.path": "misread/pairs.jsonl", "output": "misread/pairs"}
    expected = steps_of(finetune.Run("misread/pairs").metrics)
    with pytest.raises(finetune.UsageError, match="began under finetune 0.1"):
        finetune.train("recipe.yaml", overrides=keys)
    shutil.copytree("misread/tokens", "cache/tokens", dirs_exist_ok=True)
    assert_same_curve(steps_of(finetune.train("recipe.yaml", overrides=keys, quiet=True).metrics), expected)


def test_a_run_with_no_settings_resumes_with_the_defaults_that_it_began_with(capsys):
    keys = {"model.name": "base", "data.path": "defaults/rows.csv", "method": "lora", "lora.r": 2, "precision": "fp32"}
    keys |= {"hardware": "cpu", "eval.samples": 0, "guards.skip": "rehearsal"}
    (folder,) = Path("defaults/default_folders").rename("runs").iterdir()
    expected = steps_of(finetune.Run(folder).metrics)
    run = finetune.train(overrides=keys)
    assert run.path == folder.absolute() and "Resuming after step 2" in capsys.readouterr().out
    assert_same_curve(steps_of(run.metrics), expected)

    todays = prepare(compose(None, keys | {"train.epochs": "auto"}), Topology()).job()
    assert todays.output != run.path and todays.plan.steps > run.plan.steps == 4
