"""The `finetune` command: errors to messages and exit codes."""

from __future__ import annotations

import errno
import io
import os
import signal
import sys

from finetune.cli.arguments import HELP, parse
from finetune.common.errors import FinetuneError, Stopped, UsageError


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv in ([], ["-h"], ["--help"], ["help"]):
        sys.stdout.write(HELP)
        return 0
    if argv == ["--version"]:
        from importlib.metadata import version

        sys.stdout.write(version("finetune-launcher") + "\n")
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale that lacks a character must not end the command
        sys.stdout.reconfigure(errors="replace")
    # As a container's first process, we get no default action for these.
    previous = {number: signal.signal(number, _stop) for number in (signal.SIGTERM, signal.SIGUSR1)}
    try:
        arguments = parse(argv)
        from finetune.cli import commands

        return commands.run(arguments)
    except FinetuneError as error:
        return _fail(error)
    except _Signalled as stop:
        return _fail(Stopped(stop.args[0], f"Stopped by {signal.Signals(stop.args[0]).name}.", ""))
    except KeyboardInterrupt:
        return _fail(Stopped(signal.SIGINT, "Interrupted.", ""))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENAMETOOLONG):
            raise
        fix = "Free some space or grant access, or point output, FINETUNE_CACHE and HF_HOME at a writable disk."
        fix = "Check that path." if error.errno == errno.ENAMETOOLONG else fix
        return _fail(UsageError(f"{error.strerror}: {error.filename or 'while writing'}.", fix))
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class _Signalled(BaseException):
    """Like KeyboardInterrupt, so that no library's `except Exception` swallows it."""


def _stop(number: int, _frame: object) -> None:
    raise _Signalled(number)


def _fail(error: FinetuneError) -> int:
    from finetune.common.display import say
    from finetune.common.files import redact

    say(("" if isinstance(error, Stopped) else "Error: ") + redact(str(error)), stderr=True)
    return error.exit_code
