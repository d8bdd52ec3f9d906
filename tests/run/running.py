import pytest

import finetune
from finetune.messages.events import Mailbox
from tests.support import settings, steps_of


def train(**overrides):
    return finetune.train(overrides=settings(**{"output": "run", "guards__skip": "rehearsal"} | overrides), quiet=True)


def stop_after(step, **overrides):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(finetune.Stopped) as stopped:
        patch.setattr(Mailbox, "stop_requested", lambda _: 15 * (len(steps_of(finetune.Run("run").metrics)) == step))
        train(**overrides)
    assert (stopped.value.exit_code, finetune.Run("run").status) == (143, "stopped")
