"""A rank's entry point: `python -m finetune.train.rank MAILBOX`. It reports to the parent and never to the terminal."""

from __future__ import annotations

import faulthandler
import gc
import os
import signal
import sys
import traceback
from pathlib import Path

from finetune.common.display import say
from finetune.common.errors import Damaged, FinetuneError, GuardError, ScoringError, UsageError
from finetune.common.files import redact
from finetune.common.lifeline import die_with_parent
from finetune.messages import events
from finetune.messages.events import STOP_SIGNALS, Mailbox
from finetune.messages.job import Job


def main(folder: Path) -> int:
    die_with_parent(int(os.environ["FINETUNE_PARENT"]))
    name = f"rank-{os.environ.get('RANK', 0)}"
    mailbox = Mailbox(folder, name)
    for number in STOP_SIGNALS:  # a scheduler signals every process; the parent turns that into an orderly stop
        signal.signal(number, lambda *_: None)  # SIG_IGN would outlive an exec
        signal.siginterrupt(number, False)
    os.register_at_fork(after_in_child=_obey_sigterm)
    job = Job.model_validate_json((folder / "job.json").read_bytes())
    log = (job.output / "logs" / f"{name}.log").open("a")
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    mailbox.post(events.Started(os.getpid()))
    try:
        gc.disable()  # the libraries' objects live as long as we do, and walking them again and again takes a second
        from finetune.train.context import Context
        from finetune.train.engines.group import ProcessGroup
        from finetune.train.stages import run_rank

        gc.freeze()
        gc.enable()
        run_rank(Context(job, ProcessGroup.join(job.plan.hardware.kind), mailbox))
    except Exception as error:
        trace = redact(traceback.format_exc())
        try:
            say(trace, stderr=True)
        finally:  # the disk that holds the log may be the one that is full
            mailbox.post(failure_of(error))
        return 1
    return 0


def _obey_sigterm() -> None:
    """That is how a reward's process pool ends its workers."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def failure_of(error: Exception) -> events.Failure:
    if isinstance(error, FinetuneError):
        kind = {Damaged: UsageError, ScoringError: GuardError}.get(type(error), type(error))
        return events.Refused(kind.__name__, error.what, error.fix, error.evidence, error.guard)
    return events.Crashed(type(error).__name__, redact(str(error))[:2000])


if __name__ == "__main__":
    code = main(Path(sys.argv[1]))
    sys.stdout.flush()
    os._exit(code)  # an orderly exit would wait on collectives that a failed peer never joins
