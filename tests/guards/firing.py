"""Run a job, and expect a guard to stop it."""

from pathlib import Path

import pytest

import finetune
from tests.support import (
    settings,
)


def train(kind="llama", output="run", **overrides):
    return finetune.train(overrides=settings(kind, output=output, **overrides), quiet=True)


def fires(guard, error=finetune.GuardError, match=None, **overrides):
    with pytest.raises(error, match=match) as raised:
        train(**overrides)
    assert raised.value.guard == guard and raised.value.evidence and raised.value.fix
    assert not Path("run/model").exists()
    assert finetune.Run("run").status == ("failed" if error is finetune.GuardError else "unfinished")
    return raised.value
