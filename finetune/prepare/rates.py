"""The measured rates of the machine at hand, from which its speed is modelled."""

from __future__ import annotations

import os
import platform
import subprocess
import sys
import time
from importlib.metadata import version

from filelock import FileLock

from finetune.config.schema import Dtype
from finetune.files import cache_folder, digest, write_text
from finetune.plan.hardware import KEEP_FREED_MEMORY, Hardware, Rates

# The machine may have been busy when it was measured.
_TRUSTED_SECONDS = 24 * 3600


def measured_rates(hardware: Hardware, compute: Dtype) -> Rates | None:
    """In a process of its own, so that a warm plan imports no torch. None if the device cannot be timed."""
    key = digest(platform.node(), hardware.name, compute, version("torch"), os.environ.get("OMP_NUM_THREADS"))
    path = cache_folder("rates") / f"{digest(key, sorted(Rates.model_fields))}.json"
    with FileLock(f"{path}.lock"):
        if not path.exists() or time.time() - path.stat().st_mtime > _TRUSTED_SECONDS:
            command = [sys.executable, "-P", "-m", "finetune.model.timing", hardware.kind, compute]
            done = subprocess.run(command, env=KEEP_FREED_MEMORY | os.environ, capture_output=True, text=True)
            if done.returncode:  # a broken device is for the rehearsal to explain
                return None
            write_text(path, done.stdout.splitlines()[-1])
    return Rates.model_validate_json(path.read_bytes())
