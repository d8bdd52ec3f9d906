import random
import sys
from pathlib import Path

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import finetune
from finetune.cli.main import main
from finetune.config.compose import compose
from finetune.config.keys import all_keys, parse_overrides
from finetune.config.schema import Config, Data, Source
from finetune.config.sweep import combinations, split_sweep
from finetune.config.values import Frozen
from finetune.prepare.topology import find_topology
from tests import support
from tests.objectives.tool_user import with_tools

READ_ANOTHER_WAY = {
    "description",  # from the recipe's file
    *("track.tensorboard", "track.wandb", "track.mlflow"),  # as a whole section
    *("data.split", "data.subset"),  # only for a Hub data set or a workbook
    "data.image_size",  # only for data with images
}


def typed(*arguments):
    return compose(None, parse_overrides(arguments))


def recipe(text, name="mine.yaml", encoding="utf-8"):
    Path(name).write_text(text, encoding=encoding)
    return name


def test_overrides_beat_the_recipe_which_beats_the_defaults():
    config = typed("train.batch_size=3", "recipe=quickstart")
    assert (config.train.batch_size, config.train.lr, config.lora.r) == (3, 5e-4, 16)
    with pytest.raises(pydantic.ValidationError):
        config.train.lr = 1


@pytest.mark.parametrize(
    "header", ["recipe: quickstart", "defaults: [quickstart, _self_]", "defaults:\n  - /recipe: quickstart"]
)
def test_a_users_file_extends_a_shipped_recipe(header):
    config = compose(recipe(f"{header}\ntrain:\n  lr: 1e-4\nlora.r: 4\n"))
    assert (config.train.lr, config.train.batch_size, config.lora.r) == (1e-4, 8, 4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_recipe_values_stay_as_typed(encoding):
    data = compose(recipe("data:\r\n  prompt: no\r\n  response: 007\r\n  system: Café ${x\r\n", encoding=encoding)).data
    assert (data.prompt, data.response, data.system) == ("no", "007", "Café ${x")


@settings(max_examples=50)
@given(st.lists(st.sampled_from([*"é,[]{}=:$\\'\" #a1\n", "${oc.env:HOME}", "???", "\\${"])).map("".join))
def test_any_text_arrives_as_typed(text):
    assert typed(f"data.system=>{text}").data.system == f">{text}"


def test_quotes_meant_for_hydra_are_taken_off():
    assert typed("data.system='Be brief, please'").data.system == "Be brief, please"
    assert typed("lora.targets=[q_proj, 'v_proj']").lora.targets == ("q_proj", "v_proj")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("train.lrr=1", "Did you mean train.lr"),
        ("+train.epoch=1", "Did you mean train.epochs"),
        ("lr=1", "Did you mean train.lr"),
        ("learning_rate=1", "Did you mean train.lr"),
        ("method=qlroa", "Did you mean method=qlora"),
        ("recipe=quikstart", "Did you mean quickstart"),
        ("model=Qwen/Qwen3-8B", "model.name=Qwen/Qwen3-8B"),
        ("guards.skip=divergance", "Did you mean divergence"),
        ("train.lr=fast", "valid number"),
        ("train.lr=nan", "finite"),
        ("lora.r=1.5", "integer"),
        ("train.batch_size=0", "greater than 0"),
        ("method=full lora.r=8", "lora.r contradicts method=full"),
        ("data.text=a data.prompt=b", "data.text contradicts data.prompt"),
        ("data.eval_path=a data.eval_fraction=0.1", "contradicts"),
        ("strategy=single launch.processes=2", "contradicts"),
        ("eval.keep_best=true data.eval_fraction=0", "needs held-out data"),
        ("quickstart", "key=value"),
    ],
)
def test_a_mistake_is_named_with_its_fix(arguments, expected):
    with pytest.raises(finetune.ConfigError, match=expected):
        typed(*arguments.split(" "))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("method: !!python/object/apply:os.mkdir [pwned]", "is not allowed"),
        ("model:\n  shape: !!python/object/apply:os.mkdir [pwned]", "not valid YAML"),
        ("_target_: os.mkdir", "Unknown key"),
        ("train:\n  lr: 1\n  lr: 2", "line 3: lr is set twice"),
        ("train:\n\tlr: 1", "not valid YAML"),
        ("recipe: mine.yaml", "extends itself"),
        ("- a", "not a recipe"),
        ("data:\n  mix:\n    - {path: a, wieght: 2}", "Did you mean weight"),
    ],
)
def test_a_recipe_is_only_data(text, expected):
    with pytest.raises(finetune.ConfigError, match=expected):
        compose(recipe(text))
    assert not Path("pwned").exists()


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
REFERENCES = {f"k{n + 1}": f"${{model.shape.k{n}}}" * 9 for n in range(12)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ALIASES, "line 6: with its aliases written out"),
        ("description: " + "[" * 200 + "]" * 200, "line 1: values are nested over 20"),
        ("model: {shape: &a [*a]}", "nested over 20"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "line 21: values are nested"),
        (f"format: 2\nmodel: {{shape: {REFERENCES | {'k0': 'x'}}}}", "too many"),
        ("description: " + "x" * 2**21, "over 1 MiB"),
    ],
    ids=["aliases", "nesting", "circle", "chain", "references", "size"],
)
def test_a_recipe_that_stands_for_too_much_is_refused_unexpanded(text, cause):
    Path("big.yaml").write_text(text)
    with pytest.raises(finetune.ConfigError, match=cause):
        compose("big.yaml")
    with pytest.raises(finetune.ConfigError, match="aliases"):
        parse_overrides([f"data.mix={ALIASES}"])


def test_a_later_key_drops_what_it_supersedes():
    assert typed("recipe=quickstart").model.shape
    assert typed("recipe=quickstart", "model.name=other").model.shape is None
    assert typed("recipe=quickstart", "data.eval_path=test.csv").data.eval_fraction == "auto"
    assert compose(recipe("lora: {r: 4}"), {"method": "full"}).method == "full"


def test_sweep_syntax():
    fixed, swept = split_sweep(
        ["train.lr=1e-4,3e-4", "train.seed=range(2)", "data.system=Be brief, é", "lora.targets=[a,b],[c]"]
    )
    assert fixed == {"data.system": "Be brief, é"}
    configs = [compose(None, values) for values in combinations(swept)]
    assert len(configs) == 8
    assert (configs[-1].train.lr, configs[-1].train.seed, configs[-1].lora.targets) == (3e-4, 1, ("c",))


def test_every_key_is_read_by_the_code_that_runs_a_job(inline, monkeypatch, tmp_path):
    """A key that is parsed and then never looked at would be ignored in silence."""
    read = set()

    def spy(section, name):
        frame = sys._getframe(1)
        module = frame.f_globals.get("__name__", "")
        is_user = module.startswith("finetune.") and not module.startswith("finetune.config")
        if is_user or frame.f_code.co_name in ("learning_rate", "traits", "beta"):
            read.add((Data if isinstance(section, Source) else type(section), name))
        return object.__getattribute__(section, name)

    rows = [{"q": f"{tmp_path} {n}", "a": "Aye."} for n in range(3)]  # in no cache yet
    tools = with_tools(train__batch_size=1, guards__skip="rehearsal")
    monkeypatch.setattr(Frozen, "__getattribute__", spy)
    job = support.settings(data__eval_fraction=0.2, train__max_steps=None, train__epochs=0.5, train__batch_size=2)
    finetune.train(overrides=job, quiet=True)
    for name, keys in (("distill", support.distill()), ("tools", tools)):
        finetune.train(overrides=support.settings(output=name, train__max_steps=1, **keys), quiet=True)
    for objective in ("simpo", "kto"):
        keys = {"data__path": support.judged_csv(objective), "train__max_steps": 1, "guards__skip": "rehearsal"}
        finetune.train(overrides=support.settings(objective=objective, **keys), quiet=True)
    rewarded = support.settings(**support.grpo(train__max_steps=1, guards__skip="rehearsal", data__eval_fraction=0.1))
    finetune.eval(finetune.train(overrides=rewarded, quiet=True))
    finetune.data(overrides=support.settings(data__path=support.write_csv("new.csv", rows), data__eval_path="new.csv"))
    finetune.plan("quickstart", overrides={"hardware": "1xt4"})
    finetune.submit(overrides=job | {"output": "other"}, dry_run=True)
    find_topology(compose(None, {"launch": {"nodes": 2, "node_rank": 0, "address": "a"}}).launch, {})

    def owner(key):
        section = key.rpartition(".")[0]
        return type(getattr(Config(), section)) if section else Config

    unread = {key for key in all_keys() if (owner(key), key.rpartition(".")[2]) not in read}
    assert sorted(unread - READ_ANOTHER_WAY) == []


ODD = [
    "1e308",
    "1e-300",
    "-1",
    "9" * 23,
    "999999999999",
    "nan",
    "hex",
    "~nobody-here/a.csv",
    "a\0b",
    "\udcff",
    "[",
    "x" * 300,
]


@pytest.mark.slow
def test_any_value_of_any_key_plans_or_is_refused(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("finetune.common.hub._download", lambda name, *_: finetune.common.hub.locate(f"./{name}"))
    monkeypatch.setattr("finetune.prepare.pipeline.measured_rates", lambda *_: None)
    rng, common = random.Random(0), support.settings(train__max_steps=None)
    mixes = [f"[{{path: {common['data.path']}, weight: {w}}}, {{path: {common['data.path']}}}]" for w in ODD[:5]]
    numbers = ["0", "1", "0.999999", "1e-9", *(f"1e{rng.randint(-40, 14)}" for _ in range(2))]
    failures = []
    cases = [(key, text) for key in all_keys() for text in rng.sample(ODD + numbers, 4)]
    cases += [("train.epochs", "1e308"), ("train.epochs", "1e-9"), ("train.seed", "9" * 23), ("data.encoding", "hex")]
    cases += [("data.path", "~nobody-here/a.csv"), ("data.system", "\udcff"), ("hardware", "99999999xt4")]
    for key, text in [*cases, *(("data.mix", mix) for mix in mixes)]:
        others = {name: value for name, value in common.items() if (name, key) != ("data.path", "data.mix")}
        try:
            assert main(["plan", *support.words(others), f"{key}={text}"]) in (0, 2)
        except Exception as error:
            failures.append(f"{key}={text[:30]!r}: {error!r:.100}")
    assert not failures, "\n".join(failures)
