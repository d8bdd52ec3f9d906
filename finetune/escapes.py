"""Users' text with its control characters spelt out, so that it cannot drive a terminal."""

from __future__ import annotations

import re

# C0 and C1 controls, overrides of the writing direction, and the stand-ins for a file name's undecodable bytes.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
