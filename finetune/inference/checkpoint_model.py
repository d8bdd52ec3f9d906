"""A checkpoint as a saved model, in `RUN/models/step-N`. It is written once, and outlives the checkpoint."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from finetune.common.errors import Damaged, UsageError, listing
from finetune.common.files import atomic, cache_folder, digest, expanded
from finetune.common.hub import BASE_FIX, ModelFiles, fetch_weights, find_base, locate
from finetune.common.stored import set_aside
from finetune.data.tokens.tokenizer import TokenizerSetup
from finetune.messages.job import Training
from finetune.run import checkpoints
from finetune.run.folder import RunFolder
from finetune.run.identity import WHOLE_WEIGHTS, job_id
from finetune.run.migration import open_run
from finetune.run.model_card import SavedModel, describe_model


def is_checkpoint(path: Path) -> bool:
    return path.parent.name == "checkpoints" and re.fullmatch(r"step-\d+", path.name) is not None


def locate_model(name: str, revision: str | None = None) -> ModelFiles:
    """`model.name`, which may be a checkpoint."""
    path = expanded(name).absolute()
    return locate(str(model_of(path)) if is_checkpoint(path) else name, revision)


def model_of(checkpoint: Path, base: str | None = None) -> Path:
    """`base` says where the base model is, if it has moved."""
    folder = open_run(checkpoint.parent.parent)
    job = folder.record().job or job_id(folder.record().identity)
    places = folder.path / "models" / checkpoint.name, cache_folder("checkpoints") / digest(job, str(checkpoint))
    place = places[0] if os.access(folder.path, os.W_OK) or _is_sound(places[0], job) else places[1]
    with FileLock(cache_folder("checkpoints") / f"{digest(str(place))}.lock"):
        if not _is_sound(place, job):
            if not checkpoint.is_dir():
                kept = listing([path.name for path in checkpoints.listed(folder.checkpoints).values()]) or "none"
                raise UsageError(f"There is no checkpoint {checkpoint}.", f"This run has kept: {kept}.")
            progress = checkpoints.verified(checkpoint)
            if progress.job not in (job, None):
                raise Damaged(checkpoint, "it is another job's checkpoint", checkpoints.RESTORE)
            training = _training(folder, job, base)
            if place.exists():
                set_aside(place, "damaged")
            _write(training, checkpoint, progress.step, place)
    return place


def _is_sound(place: Path, job: str) -> bool:
    with suppress(Damaged):
        return SavedModel.read(place).job == job
    return False


def _training(folder: RunFolder, job: str, base: str | None) -> Training:
    config, plan, record = folder.config(), folder.plan(), folder.record()
    whole = record.identity.get(WHOLE_WEIGHTS)
    revision = whole if re.fullmatch("[0-9a-f]{40}", whole or "") else config.model.revision

    def check(files: ModelFiles) -> None:
        fetch_weights(files)
        is_same = whole in (None, files.commit or digest(files.digests()))
        if not is_same or files.weights_digest() != record.identity["model.name (weights)"]:
            raise Damaged(files.folder, "its weights are not those that the run was trained on", BASE_FIX)

    if base or is_checkpoint(Path(config.model.name)):
        check(files := locate_model(os.fspath(base or config.model.name), revision))
    else:
        files = find_base(config.model.name, revision, folder.path, check)
    setup = TokenizerSetup(files, config.model, record.chat_template)
    if setup.identity != record.identity["model.chat_template (with the tokenizer)"]:
        what = "The chat template or the tokenizer has changed since this run was trained."
        raise UsageError(what, f"Restore {config.model.chat_template or files.tokenizer_folder} as it was.")
    return Training(
        config=config,
        plan=plan,
        files=files,
        vocabulary=setup.vocabulary,
        is_chat=folder.is_chat(files),
        is_templated=record.is_templated,
        prompting=folder.prompting(),
        labels=record.labels,
        id=job,
    )


def _write(training: Training, checkpoint: Path, step: int, place: Path) -> None:
    from finetune.model.restore import restored
    from finetune.model.save import write_model

    config, files, vocabulary = training.config, training.files, training.vocabulary
    model, state = restored(checkpoint, config, training.plan.precision, files.folder, vocabulary)
    prompting, compute = training.chat_prompting, training.plan.precision.compute
    with atomic(place) as partial:
        stop_ids = write_model(
            partial, model, state, files, vocabulary, prompting, compute, config.model.trust_remote_code
        )
        describe_model(partial, training, stop_ids, step)
