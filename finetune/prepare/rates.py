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
from finetune.files import cache_folder, digest
from finetune.plan.hardware import KEEP_FREED_MEMORY, Hardware, Rates
from finetune.stored import cached_record, write_record

# The machine may have been busy when it was measured.
_TRUSTED_SECONDS = 24 * 3600


def measured_rates(hardware: Hardware, compute: Dtype) -> Rates | None:
    """In a process of its own, so that a warm plan imports no torch. None if the device cannot be timed."""
    key = digest(platform.node(), hardware.name, compute, version("torch"), os.environ.get("OMP_NUM_THREADS"))
    path = cache_folder("rates") / f"{digest(key, sorted(Rates.model_fields))}.json"
    with FileLock(f"{path}.lock"):
        rates = cached_record(path, Rates.model_validate)
        if rates is None or time.time() - path.stat().st_mtime > _TRUSTED_SECONDS:
            command = [sys.executable, "-P", "-m", "finetune.model.timing", hardware.kind, compute]
            done = subprocess.run(command, env=KEEP_FREED_MEMORY | os.environ, capture_output=True, text=True)
            if done.returncode:  # a broken device is for the rehearsal to explain
                return None
            rates = Rates.model_validate_json(done.stdout.splitlines()[-1])
            write_record(path, rates.model_dump(mode="json"))
    return rates
