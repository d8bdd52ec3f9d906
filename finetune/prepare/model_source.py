"""Find the model a config names, and its facts, importing torch only for what is not cached yet."""

from __future__ import annotations

from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from finetune.common.errors import ConfigError
from finetune.common.files import cache_folder, digest, read_json
from finetune.common.stored import cached_folder, cached_record, read_record, write_record
from finetune.config.recipes import SearchPath, read
from finetune.config.schema import Config, Model
from finetune.data.corpus import lengths_of
from finetune.inference.checkpoint_model import locate_model
from finetune.plan.choose import make_plan
from finetune.plan.facts import Facts, Workload
from finetune.plan.hardware import Hardware, described
from finetune.plan.precision import runnable_dtype
from finetune.plan.problem import Problem
from finetune.scoring.rewards import RewardModel

_FORMAT = 1

Shape = Path | dict[str, Any]


def shape_of(model: Model) -> Shape:
    """The stored shape if there is one, which needs no network, and else the folder that holds the config."""
    return model.shape or locate_model(model.name, model.revision).folder


def teachers_shape(name: str) -> Shape:
    """That of the shipped model with this name, if there is one."""
    shipped = (read(path) for path in SearchPath().entries("model").values())
    shape = next((entry.get("shape") for entry in shipped if entry["name"] == name), None)
    return shape_of(Model(name=name, shape=shape))


def facts_of(shape: Shape, model: Model) -> Facts:
    path = cache_folder("facts") / f"{_key(shape, model, sorted(Facts.model_fields))}.json"
    if facts := cached_record(path, Facts.model_validate):
        return facts
    from finetune.model.read_facts import read_facts

    write_record(path, read_facts(shape, model.trust_remote_code).model_dump(mode="json"))
    return read_record(path, "Run the command again.", Facts.model_validate)


def miniature_of(shape: Shape, model: Model) -> Path:
    return _random_checkpoint(shape, model, shrunk=True)


def with_image_tokens(config: Config) -> Config:
    """For a miniature that is to be shown images. Its stand-in tokenizer has no tokens for them yet."""
    source = Path(config.model.name)

    def write(partial: Path) -> None:
        from finetune.model.weights.random_init import write_seeing_miniature

        write_seeing_miniature(source, partial)

    folder = cached_folder(cache_folder("random") / _key(source, config.model, "images"), write)
    size = min(config.data.image_size, _MAX_IMAGE_SIZE) if config.data.image_size != "auto" else _MAX_IMAGE_SIZE
    return config.updated({"model.name": str(folder), "data.image_size": size})


def random_weights_of(shape: Shape, model: Model) -> Path:
    return _random_checkpoint(shape, model, shrunk=False)


def _random_checkpoint(shape: Shape, model: Model, shrunk: bool) -> Path:
    def write(partial: Path) -> None:
        from finetune.model.weights.random_init import write_full_size, write_miniature

        (write_miniature if shrunk else write_full_size)(shape, partial, model.trust_remote_code)

    return cached_folder(cache_folder("random") / _key(shape, model, shrunk), write)


def max_length_of(config: Config, shape: Shape) -> int:
    """Where there is no data to follow."""
    return lengths_of(config, context_of(shape)).block


def reward_parameters(models: Iterable[RewardModel]) -> int:
    def counted(folder: Path) -> int:
        path = cache_folder("facts") / f"{_key(folder, Model(), 'classifier')}.json"
        if known := cached_record(path, lambda record: int(record["parameters"])):
            return known
        from finetune.model.classifier import count_classifier

        write_record(path, {"parameters": (count := count_classifier(folder))})
        return count

    return sum(counted(model.files.folder) for model in models)


def assumed_workload(config: Config, length: int) -> Workload:
    """Without data, every example is as long as it may be."""
    workload = Workload(max_length=length, longest=length, mean=length, trained_tokens=len(config.model.new_tokens))
    return with_samples(config, workload, is_measured=False)


def with_samples(config: Config, workload: Workload, is_measured: bool = True, limit: int | None = None) -> Workload:
    """From that of prompts to that with their answers, each of which is taken to reach its limit."""
    if config.reads != "prompts":
        return workload
    samples, new = config.sequences, limit or config.rollout.max_tokens
    prompt, mean = workload.longest - is_measured, workload.mean - is_measured  # less the answer's placeholder
    return workload.replace(
        longest=prompt + new,
        longest_row=prompt + samples * new,
        mean=(mean + new) * (samples if is_measured else 1),
        supervised_share=new / (mean + new),
    )


def context_of(shape: Shape) -> int | None:
    settings = _settings(shape)
    settings = settings.get("text_config") or settings
    contexts = (settings.get(key) for key in ("max_position_embeddings", "n_positions", "max_seq_len"))
    return min((context for context in contexts if context and context > 1), default=None)


def _settings(shape: Shape) -> dict[str, Any]:
    try:
        return shape if isinstance(shape, dict) else dict(read_json(shape / "config.json"))
    except ValueError as error:
        raise ConfigError(f"{shape}/config.json is not valid JSON.", "Download the model again.", str(error)) from None


def _key(shape: Shape, model: Model, *more: Any) -> str:
    return digest(
        _FORMAT, _settings(shape), model.trust_remote_code, version("transformers"), version("finetune-launcher"), more
    )


# `miniature=true`: keep what the real job's plan decides, and shrink everything else to this machine.

_MAX_RANKS = 2
_MAX_LENGTH = 256
_MAX_SAMPLED = 16
_MAX_IMAGE_SIZE = 128


def shrink(config: Config, here: Hardware) -> tuple[Config, str]:
    """The config to run in its place, and what changed."""
    shape = shape_of(config.model)
    length = max_length_of(config, shape)
    workload = assumed_workload(config, length)
    hardware = here if config.hardware == "auto" else described(config.hardware, config.cards)
    real = make_plan(Problem(config, facts_of(shape, config.model), workload, hardware, config.launch.nodes))
    folder = miniature_of(shape, config.model)
    small = facts_of(folder, config.model)
    ranks = min(real.world_size, _MAX_RANKS, here.count if here.kind == "cuda" else _MAX_RANKS)
    compute = runnable_dtype(real.precision.compute, real.strategy, here)
    changes: dict[str, Any] = {
        "model.name": str(folder),
        "model.shape": None,
        "model.revision": None,
        "hardware": "cpu" if here.kind == "cpu" else "auto",
        "strategy": real.strategy,
        "precision": compute,
        "data.max_length": min(length, _MAX_LENGTH),
        "train.recompute": -(-real.execution.recompute * small.layers // real.facts.layers),
        "train.offload_activations": real.execution.offload_activations,
        "launch.processes": ranks,
        "launch.nodes": 1,
        "launch.hostfile": None,
        "guards.skip": (*config.guards.skip, "answers_cut"),
    }
    if not config.model.chat_template:  # the stand-in tokenizer's template has no options
        changes["data.template_options"] = None
    if config.reads == "prompts" or config.traits.has_teacher:
        changes["rollout.max_tokens"] = min(config.rollout.max_tokens, _MAX_SAMPLED)
        changes["guards.skip"] += ("rewards", "tools", "teacher")
    if config.teacher.name:
        changes["teacher.name"] = str(miniature_of(teachers_shape(config.teacher.name), config.model))
    dtype = (
        compute if compute == real.precision.compute else f"{compute}, since {real.precision.compute} cannot run here"
    )
    note = (
        f"Miniature of {config.model.name}: {small.layers} of {real.facts.layers} layers, width {small.hidden} for "
        f"{real.facts.hidden}, random weights, a stand-in tokenizer, examples cut at {changes['data.max_length']} "
        f"tokens, {ranks} of {real.world_size} ranks on this machine. Kept: {config.method}, {real.strategy}, {dtype}. "
        "It tests the set-up, and learns nothing of use."
    )
    if config.reward.functions:
        note += " Samples are short, and a made-up reward is added to the real ones."
    if config.teacher.name:
        note += f" The teacher is a miniature of {config.teacher.name}."
    return config.updated(changes), note
