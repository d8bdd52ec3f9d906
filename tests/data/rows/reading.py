from pathlib import Path

from finetune.config.schema import Source
from finetune.data.rows.scan import Leniency, scanner_for


def conversations(path, **keys):
    """A file's rows before any template, and their tally."""
    scanner = scanner_for([Path(path)], Source(**keys), Leniency(False, False))
    return [item.content for item, _ in scanner.items([Path(path)])], scanner.tally
