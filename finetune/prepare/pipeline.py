"""Everything the parent works out before a rank starts, cheapest first: hardware, files, data, plan, preflight."""

from __future__ import annotations

import math
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from finetune.common.errors import DataError, UsageError
from finetune.common.files import cache_folder, digest, expanded
from finetune.common.findings import Finding, enforce
from finetune.common.hub import ModelFiles
from finetune.common.stored import cached_record, write_record
from finetune.config.schema import Config, Dtype
from finetune.data.corpus import PreparedData, prepare_data
from finetune.data.examples import Example, Examples, Order, Samples
from finetune.data.rows.blocks import Tool
from finetune.data.rows.columns import PlainText
from finetune.data.tokens.cache import ImagesFound
from finetune.data.tokens.tokenizer import TokenizerSetup
from finetune.data.tokens.vision import LARGEST_AUTO, SMALLEST_AUTO, vision_of
from finetune.guards import preflight
from finetune.guards.rewards import check_references
from finetune.inference.checkpoint_model import locate_model
from finetune.messages.job import Job
from finetune.plan.alternatives import plan_with_alternatives
from finetune.plan.defaults import choose_settings
from finetune.plan.facts import ImageLoad, TeacherFacts, Workload
from finetune.plan.hardware import KEEP_FREED_MEMORY, Hardware, Rates, described, detect, this_cpu
from finetune.plan.images import assumed_images
from finetune.plan.problem import Problem
from finetune.plan.schema import Plan
from finetune.prepare.going_on import (
    check_adapter,
    continuing,
    differences_from_earlier_run,
    earlier_training,
    inherited_settings,
    with_earlier_habits,
)
from finetune.prepare.model_source import (
    assumed_workload,
    context_of,
    facts_of,
    max_length_of,
    reward_parameters,
    shape_of,
    shrink,
    with_image_tokens,
    with_samples,
)
from finetune.prepare.teacher import (
    FoundTeacher,
    assumed_teacher,
    find_teacher,
    refuse_if_too_long,
    with_answers_chosen,
)
from finetune.prepare.topology import Topology, find_topology
from finetune.run import migration
from finetune.run.folder import RunFolder
from finetune.run.identity import (
    OPTIONS_COLUMN,
    REWARDS,
    TEACHER,
    TOOLS,
    WHOLE_WEIGHTS,
    folder_mark,
    job_id,
    learning_settings,
)
from finetune.scoring.rewards import RewardModel, find_models, identify
from finetune.scoring.tools import Toolbox, identify_tools

_MODELLED_STEPS, _MODELLED_EXAMPLES = 12, 192
_FOLLOW_THE_JOB = (
    "train.epochs",
    "train.batch_size",
    "train.lr",
    "data.eval_fraction",
    "data.image_size",
    "teacher.answers",
)


@dataclass(frozen=True)
class Prepared:
    requested: Config
    """As the user gave it. `problem.config` is what runs."""
    problem: Problem
    plan: Plan
    files: ModelFiles
    data: PreparedData
    warnings: list[Finding]
    reward_models: dict[str, RewardModel]
    inherited: dict[str, Any]
    """Settings that came with the model."""
    run_of_0_1: RunFolder | None = None
    """The folder in which that release began this job."""
    teacher: FoundTeacher | None = None

    def job(self) -> Job:
        config, identity = self.problem.config, self.identity()
        return Job(
            config=config,
            plan=self.plan,
            files=self.files,
            corpus=self.data.corpus,
            vocabulary=self.data.vocabulary,
            is_chat=self.data.report.kind == "chat",
            is_templated=self.data.is_templated,
            began_in_0_1=self.run_of_0_1 is not None,
            prompting=with_earlier_habits(self.data.prompting, self.files),
            labels=self.data.labels or (self.teacher.labels if self.teacher else ()),
            chat_template=self.data.setup.template,
            columns=self.data.columns,
            reward_models=self.reward_models,
            teacher=self.teacher.model if self.teacher else None,
            identity=identity,
            id=job_id(identity),
            output=self.run_of_0_1.path if self.run_of_0_1 else _output(self.requested, folder_mark(identity)),
        )

    def identity(self) -> dict[str, Any]:
        if self.run_of_0_1:
            return self.run_of_0_1.record().identity
        identity = _identity(self.requested, self.problem.config, self.files, self.reward_models) | self.inherited
        identity |= {"data.max_length": self.plan.workload.max_length, "data.path (content)": self.data.content}
        identity["model.chat_template (with the tokenizer)"] = self.data.setup.identity  # perhaps the processor's
        if trained_before := self.data.corpus.trained_before:
            identity["data.eval_fraction (less the rows that model.name was trained on)"] = len(trained_before)
        if self.teacher:
            identity[TEACHER] = self.teacher.model.id
        if self.data.has_overlong_rows:
            identity["data.overlong"] = self.problem.config.data.overlong_rows
        return identity | ({OPTIONS_COLUMN: True} if self.data.has_options_column else {})


def _identity(requested: Config, config: Config, files: ModelFiles, models: dict[str, RewardModel]) -> dict[str, Any]:
    """All of it that is known before the data is read."""
    identity = learning_settings(requested) | {
        # What `auto` has become counts, so that the run's own recipe, which has these values, is the same job.
        **{key: value for key, value in learning_settings(config).items() if key in _FOLLOW_THE_JOB},
        "data.mix": [source.model_dump(exclude={"path"}, exclude_defaults=True) for source in config.data.mix],
        "model.name (weights)": files.weights_digest(),
        WHOLE_WEIGHTS: files.commit or digest(files.digests()),
        "model.chat_template (with the tokenizer)": TokenizerSetup(files, config.model).identity,
    }
    if config.rollout.tools:
        identity[TOOLS] = identify_tools(config)
    return identity | ({REWARDS: identify(config, models)} if config.reward.functions else {})


def _output(requested: Config, mark: str) -> Path:
    name = re.sub(r"[^\w.-]+", "-", requested.model.name.rstrip("/").rpartition("/")[2]).lower()
    return expanded(requested.output or f"runs/{name}-{requested.method}-{mark}").absolute()


def prepare(requested: Config, topology: Topology, on_this_machine: bool = True) -> Prepared:
    """`on_this_machine=False` plans for the hardware that the config names, as a login node must."""
    config, hardware, notes = _settle(requested, topology, on_this_machine)
    notes += differences_from_earlier_run(requested)
    inherited: dict[str, Any] = {}
    if begun := _begun_by_0_1(requested, config):
        run_of_0_1, config, files = begun
        data = migration.recover_data(run_of_0_1, config, files, context_of(files.folder))
        warnings = []  # that release let it begin, so it goes on
    else:
        run_of_0_1 = None
        config, files, data = read_data(config)
        inherited = inherited_settings(requested, files)
        if config.data.system is None:  # the data is plain text
            inherited.pop("data.system", None)
        notes += [f"{key} comes with {requested.model.name}; set it to use another." for key in inherited]
        findings = [*data.report.findings, *check_references(config, data.corpus.everything())]
        warnings = enforce([*findings, *check_adapter(files.adapter)], config.guards.skip, DataError)
    models = find_models(config)
    teacher = find_teacher(config, files, data)
    teacher_facts = teacher.facts if teacher else None
    workload = _measured(config, data, teacher_facts).replace(reward_parameters=reward_parameters(models.values()))
    problem = _problem(config, files.folder, workload, hardware, topology, data, teacher_facts)
    config = problem.config
    plan = plan_with_alternatives(problem)
    plan = plan.replace(model=requested.model.name, notes=(*requested.notes, *notes, *plan.notes))
    warnings += enforce(preflight.check_settings(config, plan), config.guards.skip, UsageError)
    if on_this_machine:
        warnings += enforce(preflight.check_machine(plan), config.guards.skip, UsageError)
    return Prepared(requested, problem, plan, files, data, warnings, models, inherited, run_of_0_1, teacher)


def _begun_by_0_1(requested: Config, config: Config) -> tuple[RunFolder, Config, ModelFiles] | None:
    """A default folder is named after the examples, which may differ now, so each one is looked at."""
    pattern = _output(requested, "*")
    for path in [pattern] if requested.output else sorted(pattern.parent.glob(pattern.name)):
        folder = migration.open_run(path)
        if not migration.began_in_0_1(folder):
            continue
        record = folder.record()
        files = locate_model(config.model.name, config.model.revision)
        as_then = migration.with_defaults_of_0_1(continuing(config, files))
        identity = _identity(requested, as_then, files, find_models(as_then))
        identity["data.max_length"] = max_length_of(as_then, files.folder)
        keys = migration.keys_of_0_1(as_then, record.identity, record.columns)
        if migration.is_same_job(folder, identity, keys) and migration.files_of(as_then, record.identity):
            return folder, as_then.updated(keys), files
    return None


def was_begun_by_0_1(requested: Config) -> bool:
    return _begun_by_0_1(requested, requested) is not None


def plan_only(requested: Config, topology: Topology) -> Plan:
    config, hardware, notes = _settle(requested, topology, on_this_machine=False)
    notes += differences_from_earlier_run(requested)
    config = with_answers_chosen(config)
    shape = shape_of(config.model)
    length = max_length_of(config, shape)
    workload = assumed_workload(config, length)
    data, teacher = None, None
    if config.data.path or config.data.mix:
        try:
            config, files, measured = read_data(config, with_tools=False)
            if found := find_teacher(config, files, measured):
                teacher = found.facts
            data, workload = measured, _measured(config, measured, teacher)
        except UsageError as error:
            if type(error) is not UsageError:  # only a missing tokenizer is no obstacle to planning
                raise
            notes.append(f"The data could not be tokenized: {error.what}")
    try:
        workload = workload.replace(reward_parameters=reward_parameters(find_models(config).values()))
    except UsageError as error:
        if type(error) is not UsageError:
            raise
        notes.append(f"The reward model is not counted: {error.what}")
    if config.rollout.tools:
        notes.append("A plan runs none of your code, so the tools' descriptions are not counted in the prompts.")
    problem = _problem(config, shape, workload, hardware, topology, data, teacher or assumed_teacher(config))
    plan = plan_with_alternatives(problem)
    findings = preflight.check_settings(problem.config, plan)
    notes += [f"{found.what} {found.fix}" for found in findings if found.guard != "fits"]
    return plan.replace(model=requested.model.name, notes=(*requested.notes, *notes, *plan.notes))


def topology_of(config: Config) -> Topology:
    launch = config.launch.replace(nodes=1, hostfile=None) if config.miniature else config.launch
    return find_topology(launch, os.environ)


def read_data(config: Config, with_tools: bool = True) -> tuple[Config, ModelFiles, PreparedData]:
    """To put the tools into the prompts, their files are run."""
    tools = Toolbox(config).schemas if config.rollout.tools and with_tools else []
    files = locate_model(config.model.name, config.model.revision)
    config = with_answers_chosen(continuing(config, files))
    inherited = inherited_settings(config, files)

    def read(settings: dict[str, Any]) -> tuple[Config, ModelFiles, PreparedData]:
        whole = config.updated(settings) if settings else config
        try:
            context = context_of(files.folder)
            return whole, files, prepare_data(whole, files, context, earlier_training(files), tools=tools)
        except ImagesFound as found:
            return _read_with_images(whole, files, found.longest_side, tools)

    try:
        with suppress(PlainText):
            return read(inherited)
        return read({key: value for key, value in inherited.items() if key != "data.system"})
    except DataError as error:  # the columns may be unclear only because an earlier run's keys are not taken over
        raise DataError(
            error.what, "\n".join([error.fix, *differences_from_earlier_run(config)]), error.evidence
        ) from None


def _read_with_images(
    config: Config, files: ModelFiles, longest_side: int, tools: list[Tool]
) -> tuple[Config, ModelFiles, PreparedData]:
    if config.traits.has_teacher:
        raise DataError("The rows have images, and a teacher reads only text.", "Name their column in data.ignore.")
    if config.data.image_size == "auto":
        config = config.updated({"data.image_size": min(max(longest_side, SMALLEST_AUTO), LARGEST_AUTO)})
    if config.miniature:
        config = with_image_tokens(config)
        files = locate_model(config.model.name)
    assert config.data.image_size != "auto"
    vision = vision_of(files, config.data.image_size)
    return config, files, prepare_data(config, files, context_of(files.folder), earlier_training(files), vision, tools)


def _settle(config: Config, topology: Topology, on_this_machine: bool) -> tuple[Config, Hardware, list[str]]:
    named = described(config.hardware, config.cards) if config.hardware != "auto" else None
    if topology.slots and config.launch.processes == "auto":
        config = config.updated({"launch.processes": topology.slots})
    if named and not (on_this_machine or config.miniature):
        return config, named, []
    here = (
        this_cpu()
        if config.hardware == "cpu"
        else detect(shared_plan=not topology.is_whole_job, own_cards=config.cards)
    )
    if config.miniature:
        config, note = shrink(config, here)
        return config, here, [note]
    if named and named.kind != here.kind:
        raise UsageError(
            f"This job is meant for {named}, and this machine has no GPU.",
            "Add miniature=true to try it shrunk, run `finetune plan` with the same settings to see the plan, or "
            "`finetune submit` to send it to a cluster. hardware=cpu runs it here at full size, very slowly.",
            " ".join(here.notes),
        )
    is_other = named and (named.count, named.tflops, round(named.usable_gib / here.usable_gib)) != (
        here.count,
        here.tflops,
        1,
    )
    return config, here, [f"The recipe is meant for {named}; it is replanned for {here}."] if is_other else []


def _measured(config: Config, data: PreparedData, teacher: TeacherFacts | None = None) -> Workload:
    train, held_out = data.corpus.split()
    both = (train, held_out)
    workload = Workload(
        max_length=data.report.max_length,
        longest=max(int(each.sequence_lengths().max(initial=2)) for each in both),
        longest_row=max(int(each.pass_lengths().max(initial=2)) for each in both),
        mean=float(train.column("length").sum() / max(len(train), 1)),
        supervised_share=data.report.supervised_tokens / max(data.report.tokens, 1),
        examples=len(train),
        held_out=len(held_out),
        trained_tokens=len(data.vocabulary.trained_ids),
        good_share=float(train.column("label").mean()) if config.traits.rows == "labelled" and len(train) else None,
        images=_image_load(train, held_out),
    )
    return with_samples(config, workload, limit=teacher.longest_label if teacher else None)


def _image_load(train: Examples, held_out: Examples) -> ImageLoad | None:
    largest = max(int(each.column("largest_image").max(initial=0)) for each in (train, held_out))
    if not largest:
        return None
    tokens = train.column("image_tokens")
    _, first_of_each = np.unique(train.column("image"), return_index=True)
    return ImageLoad(
        mean=float(tokens.mean()),
        largest=largest,
        distinct=float(tokens[first_of_each].sum()),
        held_out=float(held_out.column("image_tokens").sum()),
    )


def _problem(
    config: Config,
    shape: Any,
    workload: Workload,
    hardware: Hardware,
    topology: Topology,
    data: PreparedData | None,
    teacher: TeacherFacts | None = None,
) -> Problem:
    # Timings differ from node to node, and the nodes must reach one plan.
    measures = hardware.host_gib is not None and topology.is_whole_job
    facts = facts_of(shape, config.model)
    if not data:
        workload = workload.replace(images=assumed_images(config, facts, workload.max_length))
    if teacher:
        refuse_if_too_long(config, teacher, workload)
    fraction = data.corpus.eval_fraction if data else 0
    if config.data.eval_fraction != "auto":
        fraction = config.data.eval_fraction
    held_out = data.report.eval_examples if data else 0
    config, reasons = choose_settings(config, facts.parameters, workload, fraction, held_out)
    return Problem(
        config,
        facts,
        workload,
        hardware,
        topology.nodes,
        topology.ranks,
        first_steps=_first_steps(config, data, teacher) if data and workload.examples else (),
        measure=partial(measured_rates, hardware) if measures else None,
        reasons=reasons,
        teacher=teacher,
    )


def _first_steps(
    config: Config, data: PreparedData, teacher: TeacherFacts | None
) -> Sequence[Sequence[Example | Samples]]:
    batch_size = config.batch_size
    order = Order(data.corpus.split()[0], batch_size, config.train.seed)
    if config.reads == "prompts":
        limit = (teacher and teacher.longest_label) or config.rollout.max_tokens
        return [[Samples.longest(each, config.sequences, limit) for each in order.step(1)]]
    return [order.step(step + 1) for step in range(min(math.ceil(_MODELLED_EXAMPLES / batch_size), _MODELLED_STEPS))]


# The measured rates of the machine at hand, from which its speed is modelled.

# The machine may have been busy when it was measured.
_TRUSTED_SECONDS = 24 * 3600


def measured_rates(hardware: Hardware, compute: Dtype) -> Rates | None:
    """In a process of its own, so that a warm plan imports no torch. None if the device cannot be timed."""
    key = digest(platform.node(), hardware.name, compute, version("torch"), os.environ.get("OMP_NUM_THREADS"))
    path = cache_folder("rates") / f"{digest(key, sorted(Rates.model_fields))}.json"
    with FileLock(f"{path}.lock"):
        rates = cached_record(path, Rates.model_validate)
        if rates is None or time.time() - path.stat().st_mtime > _TRUSTED_SECONDS:
            command = [sys.executable, "-P", "-m", "finetune.model.timing", hardware.kind, compute]
            done = subprocess.run(command, env=KEEP_FREED_MEMORY | os.environ, capture_output=True, text=True)
            if done.returncode:  # a broken device is for the rehearsal to explain
                return None
            rates = Rates.model_validate_json(done.stdout.splitlines()[-1])
            write_record(path, rates.model_dump(mode="json"))
    return rates
