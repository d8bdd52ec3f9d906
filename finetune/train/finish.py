"""Save the model and read it back. Once it is saved, only a check that finds it broken takes it away."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from finetune.common.display import say
from finetune.common.errors import Damaged, GuardError
from finetune.common.files import atomic, redact, remove
from finetune.common.findings import Finding
from finetune.common.hub import weight_files
from finetune.common.stored import DESCRIPTION, digests_of, read_record, set_aside
from finetune.data.packs import Pack, make_pack
from finetune.guards.proof import own_code, probe_examples
from finetune.guards.saved import check_files, check_keys, check_outputs
from finetune.messages import events
from finetune.model.build import load_saved
from finetune.model.network import Network
from finetune.model.probe import Outputs, observe
from finetune.model.save import write_model
from finetune.model.tower import Tower
from finetune.model.weights.load import Keys
from finetune.plan.schema import INFERENCE_KERNELS, Execution
from finetune.run.model_card import describe_model
from finetune.train import samples
from finetune.train.assessment import Assessed
from finetune.train.context import Context
from finetune.train.engines.base import Engine
from finetune.train.samples import fits_whole, stays_sharded


def saved_step(context: Context, engine: Engine) -> int:
    """Once the loop has ended: the step whose weights the engine holds."""
    progress = engine.progress
    return progress.best_step if context.config.eval.keep_best and progress.best_step else progress.step


def finish(
    context: Context, engine: Engine, first_answers: samples.Answers | None = None, assessed: Assessed | None = None
) -> None:
    """`first_answers` are from `samples.before_training`."""
    engine.round_for_saving()
    if stays_sharded(context.plan):
        _finish_on_shards(context, engine, first_answers, assessed)
        return
    network = engine.network
    execution = network.execution
    examples = probe_examples(replace(context.examples[0], rejected=None), network)
    probe = [make_pack([each]) for each in examples]
    network.temperature = 1
    network.configure(own_code(execution))  # as the saved model will be run, so that no kernel's rounding is in the way
    in_memory = observe(network, engine.forward, probe)
    network.configure(execution)
    state = engine.collect()
    context.report_peak_memory()
    context.end_collectives()
    if not context.group.is_main:
        return
    with _saving(context):
        _save(context, engine, state, assessed)
        del state
        with _keeping_the_model(context, "it could not be run"):
            engine.release()
            _run_saved(context, execution, network.tower, probe, in_memory, first_answers)


def _finish_on_shards(
    context: Context, engine: Engine, first_answers: samples.Answers | None, assessed: Assessed | None
) -> None:
    """No rank can load the saved model, so its files are held against the shards, and those give the samples."""
    state = engine.collect()
    context.report_peak_memory()
    if context.group.is_main:
        with _saving(context):
            _save(context, engine, state, assessed)
    del state
    context.group.all_reduce_max(0)  # the others wait here, so that nothing below can cost the model
    with _keeping_the_model(context, "it gave no sample answers"):
        samples.from_shards(context, engine.network, first_answers)
        context.end_collectives()


@contextmanager
def _saving(context: Context) -> Iterator[None]:
    with replacing(context.folder.model, lambda text: context.tell(events.Noted(text))):
        try:
            yield
        except GuardError:
            remove(context.folder.model)
            raise


def _save(context: Context, engine: Engine, state: dict[str, Tensor], assessed: Assessed | None) -> None:
    job, folder = context.job, context.folder.model
    _write(context, engine, state, assessed)
    with _keeping_the_model(context, "its files could not be checked"):
        context.enforce(check_files(folder, state, job.files.folder, context.heartbeat))
        context.enforce(check_keys(folder, job.files.folder, job.config.model.trust_remote_code))


def _write(context: Context, engine: Engine, state: dict[str, Tensor], assessed: Assessed | None) -> None:
    job = context.job
    verdict, calibration = assessed or (None, None)
    with atomic(context.folder.model) as folder, context.beating_while_growing(folder):
        stop_ids = write_model(
            folder,
            engine.network.model,
            state,
            job.files,
            job.vocabulary,
            job.chat_prompting,
            context.plan.precision.compute,
            job.config.model.trust_remote_code,
        )
        describe_model(folder, job, stop_ids, saved_step(context, engine), verdict, calibration)


@contextmanager
def _keeping_the_model(context: Context, what: str) -> Iterator[None]:
    """An error in a check, such as running out of memory, says nothing about the model."""
    try:
        yield
    except GuardError:
        raise
    except Exception as error:
        say(redact(traceback.format_exc()), stderr=True)
        evidence = redact(f"{type(error).__name__}: {error}").splitlines()[0][:300]
        fix = f'Try it with: finetune generate {context.folder.path} "Your prompt"'
        context.enforce([Finding("saved_model", f"The model is saved, but {what}.", evidence, fix, fatal=False)])


def _run_saved(
    context: Context,
    execution: Execution,
    tower: Tower | None,
    probe: list[Pack],
    in_memory: Outputs,
    first_answers: samples.Answers | None,
) -> None:
    plan = context.plan
    if not fits_whole(plan):
        context.tell(events.Noted("The model does not fit one device, so its files were checked but not run."))
    elif context.guard_is_on("saved_model") or context.config.eval.samples:
        reloaded, keys = _reload(context, context.folder.model)
        context.heartbeat()
        execution = own_code(execution).replace(recompute=0)
        tuned = Network(reloaded, plan.facts, execution, context.group.device)
        tuned.tower = tower
        context.enforce(check_outputs(observe(tuned, tuned, probe), in_memory, keys, plan.precision.compute))
        tuned.configure(execution.with_kernels(INFERENCE_KERNELS))
        with _keeping_the_model(context, "it gave no sample answers"):
            samples.from_saved(context, tuned, first_answers, lambda: _reload(context, None)[0])


def _reload(context: Context, saved: Path | None) -> tuple[Any, Keys]:
    job, plan = context.job, context.plan
    base, adapter = (saved, None) if saved and plan.method == "full" else (job.files.folder, saved)
    vocabulary = job.vocabulary.replace(new_ids=()) if base == saved else job.vocabulary
    trusted = job.config.model.trust_remote_code
    return load_saved(base, adapter, vocabulary, plan.facts, plan.precision, context.group.device, trusted, towers=True)


# Put a new model where an earlier attempt's is, and lose nothing that the user has put there.


@contextmanager
def replacing(folder: Path, note: Callable[[str], None]) -> Iterator[None]:
    """Inside, `folder` is free. Afterwards the user's files are back in it, or else in a folder beside it."""
    if not (folder.exists() or folder.is_symlink()):
        yield
        return
    earlier = set_aside(folder, "earlier")
    try:
        yield
    finally:
        if not folder.exists():
            earlier.rename(folder)
        elif earlier.is_symlink() or not earlier.is_dir() or not _merge(earlier, folder):
            note(f"What was in {folder.name}/ and is not ours as we wrote it is now in {earlier.name}.")


def _merge(earlier: Path, folder: Path) -> bool:
    """True if nothing had to stay behind."""
    ours: dict[str, str] = {}
    with suppress(Damaged):
        ours = read_record(earlier / DESCRIPTION, "", lambda record: dict(record.get("files", {})))
        remove(earlier / DESCRIPTION)
    weights = weight_files(earlier)  # beside the new ones, they would be loaded too
    for path in list(earlier.iterdir()):
        new = folder / path.name
        same = [ours.get(path.name), *digests_of([new] if new.is_file() else []).values()]
        if path.is_file() and any(same) and digests_of([path])[path.name] in same:
            remove(path)
        elif not new.exists() and path not in weights:
            path.rename(new)
    if any(earlier.iterdir()):
        return False
    earlier.rmdir()
    return True
