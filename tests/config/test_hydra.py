"""A Hydra user's habits."""

import json
from pathlib import Path

import pytest
import yaml

import finetune
from finetune.cli.main import main
from finetune.config.compose import compose
from finetune.config.keys import parse_overrides
from tests.support import settings, tiny, words

CARD = "name: Lab card\nusable_gib: 30\ncapability: 8.9\ntflops: 90\nrates: {tflops: 80, memory_gbps: 700}\n"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def typed(*arguments):
    return compose(None, parse_overrides(["hydra.searchpath=.", *arguments]))


def test_cfg_job_prints_a_recipe_of_the_same_job_and_nothing_else(capsys):
    write({"mine.yaml": "format: 2\nrecipe: quickstart\nlora.r: 4\nmodel.name: nowhere\noutput: runs/${method}"})
    arguments = ["recipe=mine", "method=full", "data.system=no: ${x} é"]
    assert main([*arguments, "--cfg", "job", "--resolve"]) == 0
    out, err = capsys.readouterr()
    printed = yaml.safe_load(out)
    assert (printed["train"]["lr"], printed["train"]["seed"], printed["output"], err) == (5e-4, 0, "runs/full", "")
    write({"again.yaml": out})
    assert compose("again.yaml").as_recipe() == typed(*arguments).as_recipe() == printed
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("defaults", "lr"), [("[quickstart]", 1e-4), ("[quickstart, _self_]", 1e-4), ("[_self_, quickstart]", 5e-4)]
)
def test_self_says_where_a_files_own_values_go(defaults, lr):
    write({"mine.yaml": f"defaults: {defaults}\ntrain: {{lr: 1e-4, seed: 3}}"})
    config = compose("mine.yaml")
    assert (config.train.lr, config.train.seed, config.train.batch_size) == (lr, 3, 8)
    assert compose("mine.yaml", {"train.lr": 1e-3}).train.lr == 1e-3


@pytest.mark.parametrize(
    "item",
    ["model: qwen3_8b", "/model: qwen3_8b", "override /model: qwen3_8b", "model/qwen3_8b", "optional model: qwen3_8b"],
)
def test_a_defaults_list_chooses_from_groups(item):
    write({"mine.yaml": f"defaults:\n - quickstart\n - {item}\n - hardware: 2xt4\n - optional model: none\n - _self_"})
    config = compose("mine.yaml")
    assert (config.model, config.hardware) == (typed("model=qwen3_8b").model, "2xt4")


def test_a_choice_that_is_replaced_or_deleted_takes_its_own_defaults_along():
    write({
        "model/parent.yaml": "trust_remote_code: true",
        "model/child.yaml": "defaults: [parent]",
        "train/fast.yaml": "lr: 1e-3",
        "train/slow.yaml": "lr: 1e-5",
        "experiment/a.yaml": "defaults: [override /train: slow]",
        "experiment/b.yaml": "# @package lora\nr: 4",
        "mine.yaml": "defaults: [model: child, train: fast, experiment: a]",
    })  # fmt: skip
    assert (typed("recipe=mine").model.trust_remote_code, typed("recipe=mine").train.lr) == (True, 1e-5)
    for change in ("model=opt125m", "model=null", "~model", "~model=child"):
        assert not typed("recipe=mine", change).model.trust_remote_code
    assert [typed("recipe=mine", change).train.lr for change in ("experiment=b", "~experiment")] == [1e-3] * 2
    assert typed("recipe=quickstart", "~model.name", "~train.lr=0.0005").model.shape is None
    for both in ("experiment/a, experiment/b", "experiment: [a, b]", "optional experiment: [a, b, c]"):
        write({"both.yaml": f"defaults: [{both}, optional recipe: mistral7b_qlora_4x3080, optional hardware: 1xt4]"})
        config = typed("recipe=both")
        assert (config.train.lr, config.lora.r, config.hardware, bool(config.model.shape)) == (1e-5, 4, "1xt4", True)


def test_plus_sets_and_tilde_goes_back_to_the_default():
    config = typed(
        "recipe=quickstart", "+train.seed=1", "++train.epochs=2", "~train.lr", "~data", "~train.batch_size=8"
    )
    assert config.train == typed("train.seed=1", "train.epochs=2").train and config.data == typed().data
    assert typed("recipe=mistral7b_qlora_4x3080", "~model").model == typed().model
    assert (typed("lora.r=4", "~lora").lora.r, typed("~lora.r", "lora.r=4").lora.r) == (16, 4)
    assert compose("quickstart", {"~train.lr": None, "+lora.r": 2}).train.lr == "auto"
    assert main(["~train.lr", "--cfg", "job"]) == 0


def test_format_2_interpolates_and_sees_overrides_defaults_and_the_environment(monkeypatch):
    monkeypatch.setenv("DATA", "/data/${x}")
    write({
        "parent.yaml": "description: ${train.lr}",
        "mine.yaml": (
            "format: 2\nrecipe: parent\nlora: {r: 4, alpha: '${.r}'}\n"
            "output: ${oc.env:UNSET,runs}/${lora.r}-${train.seed}\n"
            "data:\n  path: ${oc.env:DATA}/a.csv\n  prompt_template: ${data.system} \\${kept} {q}?\n  response: 007"
        ),
    })  # fmt: skip
    config = typed("recipe=mine", "lora.r=8", "data.system=${oc.env:DATA}")
    assert (config.lora.alpha, config.output, config.data.path) == (8, "runs/8-0", "/data/${x}/a.csv")
    assert (config.data.prompt_template, config.data.response) == ("${oc.env:DATA} ${kept} {q}?", "007")
    (note,) = config.notes
    assert config.description == "${train.lr}" and "format: 2" in note and "parent.yaml" in note


def test_a_run_saves_its_config_resolved(inline, monkeypatch):
    write({"mine.yaml": "format: 2\ndata.system: ${oc.env:WHO} pays \\${price}"})
    with monkeypatch.context() as patch:
        patch.setenv("WHO", "Ann")
        run = finetune.train("mine.yaml", overrides=settings(train__max_steps=1), quiet=True)
    assert compose(run.path / "config.yaml").data.system == "Ann pays ${price}"


@pytest.mark.parametrize("command", ["plan", "data"])
def test_format_1_keeps_the_text_and_says_so(command, capsys):
    write({"mine.yaml": "data.system: Costs ${oc.env:HOME}"})
    assert main([command, "recipe=mine.yaml", *words(settings()), "--json"]) == 0
    assert any("${oc.env:HOME} in data.system" in note for note in json.loads(capsys.readouterr().out)["notes"])
    assert typed("recipe=mine.yaml", "data.system=${a}").notes == []


def test_a_team_brings_its_own_models_cards_and_recipes(capsys):
    write({
        "team/model/ours.yaml": f"name: {tiny()}\nchat_template: chatml",
        "team/hardware/Lab.yaml": CARD,
        "team/recipe/nightly.yaml": "description: Ours\ndefaults: [/model: ours, /hardware: 2xlab, /train: fast]",
        "team/train/fast.yaml": "lr: 1e-3",
        "team/experiment/wide.yaml": "# @package _global_\nlora.r: 64",
        "team/quickstart.yaml": "recipe: quickstart\ntrain.seed: 7",
    })  # fmt: skip

    def output(*arguments):
        capsys.readouterr()
        assert main([*arguments, "--config-dir", "team"]) == 0
        return capsys.readouterr().out

    plan = json.loads(output("plan", "recipe=nightly", "--json"))
    assert (plan["model"], plan["world_size"], plan["learning_rate"]) == (str(tiny()), 2, 1e-3)
    assert (plan["hardware"]["name"], plan["memory"]["usable_gib"], plan["speed"]["rates"]) == (
        "Lab card",
        30,
        "assumed",
    )
    other = yaml.safe_load(output("-cn", "nightly", "model=qwen3_8b", "+experiment=wide", "--cfg", "job"))
    assert (other["model"]["chat_template"], other["lora"]["r"]) == (None, 64)
    assert (
        yaml.safe_load(output("recipe=quickstart", "--cfg", "job"))["train"].items() >= {"seed": 7, "epochs": 8}.items()
    )
    assert "Ours" in output("recipes")
    # A saved or submitted job has the card in it.
    write({"saved.yaml": output("recipe=nightly", "--cfg", "job")})
    assert str(finetune.plan("saved.yaml", overrides={"hardware": "4xlab"}).hardware) == "4 × Lab card"
    assert "Lab card" in output("submit", "recipe=nightly", "--dry-run")


@pytest.mark.parametrize(
    ("text", "arguments", "expected"),
    [
        ("format: 2\noutput: ${train.rate}", "", "(?s)in output cannot be resolved.*train.rate"),
        ("format: 2\noutput: ${oc.env:NOT_SET_ANYWHERE}", "", "NOT_SET_ANYWHERE"),
        ("format: 2\noutput: ${output}", "", "cannot be resolved"),
        ("format: 2\noutput: a${", "", "in output cannot be resolved"),
        ("format: 2\ndata.path: ???", "", "Add data.path=VALUE"),
        ("format: 3", "", "Upgrade"),
        ("format: two", "", "It should be 1 or 2"),
        ("", "format=2", "in the recipe"),
        ("defaults: [_self_, _self_]", "", "twice"),
        ("defaults:\n - override hydra/launcher: joblib", "", "unknown group"),
        ("defaults:\n - model: qwen3", "", "Did you mean qwen3_8b"),
        ("defaults:\n - model: ???", "", "Add model=NAME"),
        ("defaults:\n - model: a\n   lora: b", "", "cannot be read"),
        ("lora.alpha: ${lora.r}", "", "format: 2"),
        ("", "+experiment=a", "needs --config-dir"),
        ("", "hardware=2xbadd", "Did you mean bad"),
        ("recipe: quickstart", "~model=opt125m", "does not match"),
        ("train.lr: 1e-4", "~train.lr=2e-4", "does not match"),
        ("", "~train.lrr", "Did you mean train.lr"),
        ("", "hydra.run.dir=x", "Did you mean output"),
        ("", "hydra.searchpath=nowhere", "does not exist"),
        ("", "hardware=1xbad", "(?s)bad.yaml does not describe a card.*usable_gib"),
        ("cards: {a: {name: A, capability: 8}}", "", "cards.a.usable_gib is missing"),
    ],
)
def test_a_mistake_is_named(text, arguments, expected):
    write({"mine.yaml": text, "hardware/bad.yaml": "name: Bad\ncapability: 8\nmemory: 24"})
    with pytest.raises(finetune.ConfigError, match=expected):
        typed("recipe=mine.yaml", *arguments.split())


def test_a_callers_own_hydra_survives():
    import hydra
    from hydra.core.global_hydra import GlobalHydra

    write({"app.yaml": "theirs: 1"})
    assert compose("quickstart").train.epochs == 8 and not GlobalHydra.instance().is_initialized()
    with hydra.initialize_config_dir(config_dir=str(Path.cwd()), version_base="1.3"):
        assert compose("quickstart").train.epochs == 8
        assert hydra.compose("app").theirs == 1
