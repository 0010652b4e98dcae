"""Writes each table as `<table>.parquet`, or as `<table>/part-00000.parquet` and so on."""

import io
import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any
from urllib.parse import quote

import numpy as np

from keras_kv_ckpt.checkpoint.base import TableInfo
from keras_kv_ckpt.checkpoint.shard import Layout
from keras_kv_ckpt.checkpoint.storage import Location, Write
from keras_kv_ckpt.errors import DamagedCheckpointError
from keras_kv_ckpt.formats import staging
from keras_kv_ckpt.formats.folder import Folder
from keras_kv_ckpt.formats.job import Job, split
from keras_kv_ckpt.formats.parquet import AGE, COUNT, KEY, METADATA, SLOT, SUFFIX, VECTOR, import_pyarrow
from keras_kv_ckpt.formats.parquet.reader import File, find_files
from keras_kv_ckpt.table.keys import owners_of
from keras_kv_ckpt.table.rows import Floats, Rows

_ROW_GROUP_BYTES = 32 << 20
_UNSAFE = {ord(character): quote(character, safe="") for character in '%/:*?"<>|'}


def write(job: Job, file_name: str | None = None) -> None:
    """`file_name` is the name of the only file, if the caller chose it."""
    shards = job.shards or 1
    for name, stem in job.file_names(_stem, "Parquet").items():
        table = job.source.table(name)
        with split(job, name, shards, partial(owners_of, num_workers=shards)) as chunks_by_shard:
            for shard, chunks in enumerate(chunks_by_shard):
                note = {"table": name, "step": job.source.step, "mask_zero": table.mask_zero}
                if shards == 1:
                    file = job.folder / (file_name or stem + SUFFIX)
                else:
                    file = job.folder / stem / f"part-{shard:05d}{SUFFIX}"
                _write_file(file, table, chunks, note | {"shard": shard, "shards": shards})


def written_files(folder: Folder) -> dict[staging.Path, File]:
    """The folder's files that a `write` left. Other Parquet files may be anyone's data."""
    found: dict[staging.Path, File] = {}
    for path, size in find_files(folder).items():
        with suppress(DamagedCheckpointError):
            if (file := File(path, size)).is_ours:
                found[(path.name,) if path.parent.url == str(folder) else (path.parent.name, path.name)] = (
                    file
                )
    return found


def _stem(name: str) -> str:
    """A name for a file that is not hidden. The table's true name is inside."""
    stem = name.translate(_UNSAFE)
    return "%2E" + stem[1:] if stem.startswith(".") else stem


class _Sink(io.RawIOBase):
    """The file object that pyarrow wants."""

    def __init__(self, write: Write) -> None:
        self._write = write

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._write(data)
        return len(data)


def _write_file(file: Location, table: TableInfo, chunks: Iterator[Rows], note: dict[str, object]) -> None:
    pyarrow = import_pyarrow()
    batches = map(_batch, chunks)
    first = next(batches, None)
    if first is None:
        first = _batch(Layout.of(table, "rows").empty(0))
    schema = first.schema.with_metadata({METADATA: json.dumps(note)})
    # Trained floats neither repeat nor compress, and their range helps no query.
    options = {"use_dictionary": False, "compression": "none", "write_statistics": [KEY, COUNT, AGE]}
    with (
        file.create() as write,
        pyarrow.parquet.ParquetWriter(_Sink(write), schema, write_page_checksum=True, **options) as writer,
    ):
        group, size = [], 0
        for batch in chain([first], batches):
            group.append(batch)
            if (size := size + batch.nbytes) >= _ROW_GROUP_BYTES:
                writer.write_table(pyarrow.Table.from_batches(group))
                group, size = [], 0
        if size:
            writer.write_table(pyarrow.Table.from_batches(group))


def _batch(rows: Rows) -> Any:
    pyarrow = import_pyarrow()

    def vectors(values: Floats) -> Any:
        kind = pyarrow.list_(pyarrow.field("element", pyarrow.float32(), nullable=False), values.shape[1])
        return pyarrow.FixedSizeListArray.from_arrays(np.ravel(values), type=kind)

    columns = {KEY: rows.keys, VECTOR: vectors(rows.values), COUNT: rows.counts, AGE: rows.ages}
    columns |= {SLOT + name: vectors(values) for name, values in rows.slots.items()}
    return pyarrow.record_batch({name: column for name, column in columns.items() if column is not None})
