"""Writes tables as EasyRec's hash-table variables."""

from collections.abc import Iterator

from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.formats.bundle.writer import prefix_for, write_model_directory
from keras_kv_ckpt.formats.easyrec.reader import FOLDER_SUFFIX, HANDLE, part_file, spelling
from keras_kv_ckpt.formats.job import Job, split, write_pairs
from keras_kv_ckpt.formats.note import Note, write_note
from keras_kv_ckpt.formats.slots import to_numbered
from keras_kv_ckpt.table.rows import Rows

MAX_PART_FLOATS = 2**31 - 1
"""EasyRec's loader counts a part's numbers in 32 bits."""


def write(job: Job) -> None:
    tables, stems = job.source.tables, job.file_names(spelling, "EasyRec")
    labels = {name: to_numbered(table.slots, "EasyRec", alphabetical=True) for name, table in tables.items()}
    # By default, parts are half full, which leaves room for keys that are spread unevenly.
    shards = job.shards or 2 * max(table.rows * table.dim for table in tables.values()) // MAX_PART_FLOATS + 1
    parts = job.folder / (prefix_for(job.source.step) + FOLDER_SUFFIX)
    for name, stem in stems.items():
        if ".key" in stem or ".bin" in stem:
            raise CheckpointError(f"EasyRec's loader would take every file of {name!r} for keys or rows.")
        variables: dict[str | None, str] = {None: f"{stem}{HANDLE}:0"}
        variables |= {slot: f"{stem}{HANDLE}__{label}{HANDLE}:0" for slot, label in labels[name].items()}
        with split(job, name, shards, lambda keys: keys % shards) as chunks_by_rank:
            for rank, chunks in enumerate(chunks_by_rank):
                files = {
                    slot: (parts / part_file(variable, rank, "key"), parts / part_file(variable, rank, "val"))
                    for slot, variable in variables.items()
                }
                write_pairs(_within_limit(chunks, name, shards), files)
    write_note(parts, Note({stems[name]: table.dim for name, table in tables.items()}, parts=shards))
    with write_model_directory(job.folder, job.source.step):
        pass


def _within_limit(chunks: Iterator[Rows], name: str, shards: int) -> Iterator[Rows]:
    floats = 0
    for rows in chunks:
        if (floats := floats + rows.values.size) > MAX_PART_FLOATS:
            raise CheckpointError(
                f"A part of {name!r} would have over {MAX_PART_FLOATS:,} numbers, which overflows EasyRec's "
                f"loader. Pass more than `shards={shards}`."
            )
        yield rows
