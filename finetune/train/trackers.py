"""TensorBoard, Weights & Biases and MLflow, through accelerate. One that fails is dropped, and the run goes on."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from finetune.common.files import digest, read_json, redact, write_json
from finetune.config.keys import flatten
from finetune.messages import events
from finetune.train.context import Context

Status = Literal["finished", "stopped", "failed"]

_MLFLOW_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
# A tracker's server is read by more people than a run's folder is.
_PRIVATE = ("system", "prompt_template")


class Trackers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._active: dict[str, Any] = {}
        self._ids_file = context.folder.logs / "trackers.json"
        self._ids: dict[str, str] = {}
        """Of this job's runs in the trackers, so that a resumed run goes on in the same one."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            self._ids = dict(read_json(self._ids_file)[context.job.id])
        for name, setting in context.config.track.model_dump().items():
            if setting and context.group.is_main:
                self._active[name] = None
                self._attempt(name, lambda _, name=name, setting=setting: self._start(name, setting))  # type: ignore[misc]

    def log(self, metrics: dict[str, Any]) -> None:
        values = {name: value for name, value in metrics.items() if name != "step" and value is not None}
        for name in list(self._active):
            self._attempt(name, lambda tracker: tracker.log(values, step=metrics["step"]))

    def close(self, status: Status) -> None:
        for name in list(self._active):
            self._attempt(name, partial(_finish, name, status))

    def _start(self, name: str, setting: Any) -> None:
        from accelerate import PartialState, tracking

        folder, key = self._context.folder, f"{name} {setting}"
        PartialState(cpu=self._context.group.device.type == "cpu")  # the trackers ask it who the main process is
        if name == "tensorboard":
            tracker = tracking.TensorBoardTracker("tensorboard", folder.logs)
        elif name == "wandb":
            run_id = self._ids.setdefault(key, os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
            tracker = tracking.WandBTracker(
                setting, name=folder.path.name, dir=str(folder.logs), id=run_id, resume="allow"
            )
        else:
            _choose_mlflow_store()
            tracker = tracking.MLflowTracker(
                setting, run_id=_known_to_mlflow(self._ids.get(key)), run_name=folder.path.name
            )
        tracker.start()
        is_new = name != "mlflow" or self._ids.get(key) != tracker.active_run.info.run_id
        if name == "mlflow":
            self._ids[key] = tracker.active_run.info.run_id
        write_json(self._ids_file, {self._context.job.id: self._ids})
        if is_new:  # MLflow lets no parameter change
            tracker.store_init_configuration(self._settings())
        self._active[name] = tracker

    def _settings(self) -> dict[str, str]:
        config = self._context.config
        tree = config.as_recipe()
        for source in (tree["data"], *tree["data"]["mix"]):
            source |= {key: f"(text {digest(source[key])[:8]})" for key in _PRIVATE if source[key]}
        plan = self._context.plan
        settings = flatten(tree, "") | {"train.lr": plan.learning_rate, "model.name": plan.model}
        left_out = ("model.shape", "cards", "launch.", "slurm.", "track.")
        return {key: redact(str(value)) for key, value in settings.items() if not key.startswith(left_out)}

    def _attempt(self, name: str, action: Callable[[Any], None]) -> None:
        try:
            action(self._active[name])
        except Exception as error:
            del self._active[name]
            install = f" Install it with: pip install '.[{name}]'" if isinstance(error, ImportError) else ""
            cause = redact(f"{type(error).__name__}: {error}")[:300]
            self._context.tell(events.Noted(f"track.{name} failed, and the run goes on without it ({cause}).{install}"))


def _finish(name: str, status: Status, tracker: Any) -> None:
    """accelerate's own `finish` calls every run a success."""
    if name == "mlflow":
        import mlflow

        mlflow.end_run(_MLFLOW_STATUS[status])
    elif name == "wandb":
        if status == "stopped":
            tracker.run.mark_preempting()
        tracker.run.finish(exit_code=int(status != "finished"))
    else:
        tracker.finish()


def _choose_mlflow_store() -> None:
    """Its default is a database, which `mlflow-skinny` has no code to open. It can write files."""
    import mlflow

    is_chosen = mlflow.is_tracking_uri_set()  # type: ignore[no-untyped-call]
    if not is_chosen and not (find_spec("sqlalchemy") and find_spec("alembic")):
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        mlflow.set_tracking_uri(Path("mlruns").absolute().as_uri())


def _known_to_mlflow(run_id: str | None) -> str | None:
    """The run may have been deleted, or this may be another store."""
    import mlflow

    with suppress(mlflow.MlflowException):
        if run_id and mlflow.get_run(run_id).info.lifecycle_stage == "active":
            return run_id
    return None
