"""TensorBoard, Weights & Biases and MLflow, through accelerate. One that fails is dropped, and the run goes on."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from finetune.files import redact
from finetune.run import events
from finetune.train.context import Context


class Trackers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._active: dict[str, Any] = {}
        for name, setting in context.config.track.model_dump().items():
            if setting and context.group.leads:
                self._active[name] = None
                self._attempt(name, lambda _, name=name, setting=setting: self._start(name, setting))  # type: ignore[misc]

    def log(self, metrics: dict[str, Any]) -> None:
        values = {name: value for name, value in metrics.items() if name != "step" and value is not None}
        for name in list(self._active):
            self._attempt(name, lambda tracker: tracker.log(values, step=metrics["step"]))

    def close(self) -> None:
        for name in list(self._active):
            self._attempt(name, lambda tracker: tracker.finish())

    def _start(self, name: str, setting: Any) -> None:
        from accelerate import PartialState, tracking

        folder = self._context.folder
        PartialState(cpu=self._context.group.device.type == "cpu")  # the trackers ask it who the main process is
        if name == "tensorboard":
            tracker = tracking.TensorBoardTracker("tensorboard", folder.logs)
        elif name == "wandb":
            tracker = tracking.WandBTracker(setting, name=folder.path.name, dir=str(folder.logs))
        else:
            tracker = tracking.MLflowTracker(setting, run_name=folder.path.name)
        tracker.start()
        settings = self._context.job.identity  # MLflow refuses brackets in a name
        tracker.store_init_configuration({re.sub("[()]", "", key): str(value) for key, value in settings.items()})
        self._active[name] = tracker

    def _attempt(self, name: str, action: Callable[[Any], None]) -> None:
        try:
            action(self._active[name])
        except Exception as error:
            del self._active[name]
            install = f" Install it with: pip install '.[{name}]'" if isinstance(error, ImportError) else ""
            cause = redact(f"{type(error).__name__}: {error}")[:300]
            self._context.tell(events.Noted(f"track.{name} failed, and the run goes on without it ({cause}).{install}"))
