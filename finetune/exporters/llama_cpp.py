"""llama.cpp's own programs: the converter in a user's checkout, and `llama-quantize`."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from finetune.errors import FinetuneError, UsageError
from finetune.files import expanded, redact

_CONVERTER = "convert_hf_to_gguf.py"
_SHOWN_CHARACTERS = 800


@dataclass(frozen=True)
class LlamaCpp:
    checkout: Path | None

    @classmethod
    def at(cls, folder: str | os.PathLike[str] | None) -> Self:
        checkout = expanded(folder).absolute() if folder else None
        if checkout and not (checkout / _CONVERTER).is_file():
            raise UsageError(
                f"{checkout} has no {_CONVERTER}.", "Give --llama-cpp the top folder of a llama.cpp checkout."
            )
        return cls(checkout)

    @property
    def quantizer(self) -> str | None:
        """The checkout's own build knows the same models as its converter."""
        built = self.checkout and shutil.which("llama-quantize", path=self.checkout / "build" / "bin")
        return built or shutil.which("llama-quantize")

    def convert(self, merged: Path, path: Path, kind: str, name: str) -> None:
        assert self.checkout
        python = shutil.which("python", path=self.checkout / ".venv" / "bin") or sys.executable
        command = [
            python,
            self.checkout / _CONVERTER,
            merged,
            "--outfile",
            path,
            "--outtype",
            kind,
            f"--model-name={name}",
        ]
        fix = (
            "If it does not know the model, update the checkout. If a module is missing, install its requirements in "
            f"{self.checkout / '.venv'}, which is then used. To give it options, run it on a merged export."
        )
        _run(command, "llama.cpp's converter failed.", fix)

    def quantize(self, source: Path, path: Path, kind: str) -> None:
        assert self.quantizer
        _run([self.quantizer, source, path, kind], "llama-quantize failed.", "Try another type.")


def _run(command: list[Any], what: str, fix: str) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        raise FinetuneError(what, fix, redact(done.stderr.decode(errors="replace")).strip()[-_SHOWN_CHARACTERS:])
