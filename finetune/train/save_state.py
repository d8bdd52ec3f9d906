"""Write and read checkpoints. Whole tensors pass through rank 0, so no rank count or shared disk is baked in."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from safetensors import safe_open
from torch import Tensor

from finetune.common.files import atomic
from finetune.common.stored import write_record
from finetune.model.weights.format1 import stored_name
from finetune.model.weights.shards import write_shards
from finetune.run.checkpoints import METRICS, Progress, checksum, read_progress
from finetune.train.engines.base import Engine

T = TypeVar("T")


def save_checkpoint(engine: Engine, folder: Path, state: dict[str, Any], metrics: Path | None = None) -> None:
    """`state` has fields of its `state.json`, and `metrics` is the log to keep a copy of."""

    def beating(items: Iterable[T]) -> Iterator[T]:
        for item in items:
            engine.heartbeat()
            yield item

    masters, moments = beating(engine.masters()), beating(engine.moments())
    if not engine.group.is_main:
        for _ in itertools.chain(masters, moments):  # each is a collective
            pass
        return
    with atomic(folder) as partial:
        partial.mkdir()
        files = write_shards(masters, partial, "weights") + write_shards(moments, partial, "optimizer")
        files += [Path(shutil.copyfile(metrics, partial / METRICS))] if metrics else []
        sums = {file.name: checksum(file) for file in beating(files)}
        write_record(partial / "state.json", engine.progress.model_dump(mode="json") | state | {"checksums": sums})


def load_checkpoint(engine: Engine, folder: Path | None, weights_only: bool = False) -> bool:
    """Rank 0's `folder` decides, for other nodes may not see it. False if there is none."""
    group = engine.group
    progress: Progress | None = group.all_gather_object(read_progress(folder) if folder and group.is_main else None)[0]
    if progress is None:
        return False
    with ExitStack() as stack:
        paths = [folder / name for name in progress.checksums if name != METRICS] if folder and group.is_main else []
        files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
        holders = {name: file for file in files for name in file.keys()}  # noqa: SIM118

        def fetch(name: str) -> Tensor:
            engine.heartbeat()
            key = stored_name(name, holders)
            return group.broadcast(holders[key].get_tensor(key) if group.is_main else None)

        engine.restore(fetch, engine.progress if weights_only else progress, weights_only)
    return True
