"""Parquet and Arrow files."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

from finetune.data.read.records import MAX_RECORD, Malformed, Record, too_large
from finetune.errors import refuse_if_replaced


def read_arrow(file: BinaryIO, parquet: bool) -> Iterator[Record]:
    refuse_if_replaced("pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file) if parquet else None
        for group in map(table.metadata.row_group, range(table.num_row_groups)) if table else ():
            if group.total_byte_size > MAX_RECORD * max(group.num_rows, 1):
                raise too_large()
        batches = table.iter_batches(1024) if table else pyarrow.ipc.open_stream(file)
        yield from (Record(*row) for row in enumerate((row for batch in batches for row in batch.to_pylist()), 1))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise Malformed(f"the file is damaged ({error})", "Copy or export it again.") from None
