"""QLoRA and full fine-tuning from one command. The names in `__all__` are the whole public interface."""

import importlib
import os
from typing import TYPE_CHECKING, Any

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# Five subpackages share a verb's name. Importing one binds that name here, once, so that must happen first.
for _subpackage in ("bench", "data", "plan", "train", "ui"):
    importlib.import_module(f"{__name__}.{_subpackage}")

from finetune.api import (
    bench,
    check,
    data,
    doctor,
    eval,
    export,
    fetch,
    generate,
    import_recipe,
    plan,
    predict,
    recipes,
    runs,
    serve,
    submit,
    sweep,
    train,
    ui,
)
from finetune.common.errors import ConfigError, DataError, FinetuneError, GuardError, Stopped, UsageError

if TYPE_CHECKING:
    from finetune.inference.run import Run
    from finetune.plan.schema import Plan

__all__ = [
    "ConfigError", "DataError", "FinetuneError", "GuardError", "Plan", "Run", "Stopped", "UsageError", "bench", "check",
    "data", "doctor", "eval", "export", "fetch", "generate", "import_recipe", "plan", "predict", "recipes", "runs",
    "serve", "submit", "sweep", "train", "ui",
]  # fmt: skip

_HOMES = {"Plan": "finetune.plan.schema", "Run": "finetune.inference.run"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'finetune' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
