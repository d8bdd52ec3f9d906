"""Put a new model where an earlier attempt's is, and lose nothing that the user has put there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from finetune.errors import Damaged
from finetune.files import remove
from finetune.hub import weight_files
from finetune.saved_files import DESCRIPTION
from finetune.stored import digests_of, read_record, set_aside


@contextmanager
def replacing(folder: Path, note: Callable[[str], None]) -> Iterator[None]:
    """Inside, `folder` is free. Afterwards the user's files are back in it, or else in a folder beside it."""
    if not (folder.exists() or folder.is_symlink()):
        yield
        return
    earlier = set_aside(folder, "earlier")
    try:
        yield
    finally:
        if not folder.exists():
            earlier.rename(folder)
        elif earlier.is_symlink() or not earlier.is_dir() or not _merge(earlier, folder):
            note(f"What was in {folder.name}/ and is not ours as we wrote it is now in {earlier.name}.")


def _merge(earlier: Path, folder: Path) -> bool:
    """True if nothing had to stay behind."""
    ours: dict[str, str] = {}
    with suppress(Damaged):
        ours = read_record(earlier / DESCRIPTION, "", lambda record: dict(record.get("files", {})))
        remove(earlier / DESCRIPTION)
    weights = weight_files(earlier)  # beside the new ones, they would be loaded too
    for path in list(earlier.iterdir()):
        new = folder / path.name
        same = [ours.get(path.name), *digests_of([new] if new.is_file() else []).values()]
        if path.is_file() and any(same) and digests_of([path])[path.name] in same:
            remove(path)
        elif not new.exists() and path not in weights:
            path.rename(new)
    if any(earlier.iterdir()):
        return False
    earlier.rmdir()
    return True
