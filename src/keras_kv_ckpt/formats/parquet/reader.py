"""Reads Parquet files with a column of keys and a column of vectors, whoever wrote them."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from keras_kv_ckpt.checkpoint.storage import Location
from keras_kv_ckpt.errors import CheckpointError, DamagedCheckpointError, whole_number
from keras_kv_ckpt.formats.arrays import Part, UnreadableTableError
from keras_kv_ckpt.formats.folder import Folder
from keras_kv_ckpt.formats.foreign import ForeignCheckpoint
from keras_kv_ckpt.formats.parquet import AGE, COUNT, KEY, METADATA, SLOT, SUFFIX, VECTOR, import_pyarrow
from keras_kv_ckpt.formats.table import Table, Tables, described, first_missing
from keras_kv_ckpt.table.keys import as_keys
from keras_kv_ckpt.table.rows import MAX_DIM, Floats, Keys, Rows

# How Spark, Dask and pyarrow name the files of one table.
_PART = re.compile(r"part[-_.]\d.*")
_READ_BYTES = 4 << 20


def is_parquet(name: str) -> bool:
    return name.endswith(SUFFIX) and not name.startswith(".")


def find_files(folder: Folder) -> dict[Location, int]:
    """The size of each Parquet file in the folder, and of each part in the folders within it."""
    files = {folder.location / name: size for name, size in folder.files.items() if is_parquet(name)}
    for inner in (folder / name for name in folder.folders if not name.startswith(".")):
        parts = (match[0] for match in inner.matches(_PART))
        files |= {inner.location / name: inner.files[name] for name in parts if is_parquet(name)}
    return files


def open_files(location: Location, files: Iterable["File"]) -> ForeignCheckpoint:
    by_table: dict[str, list[File]] = defaultdict(list)
    for file in files:
        by_table[file.table].append(file)
    steps = {file.step for its_files in by_table.values() for file in its_files}
    tables: Tables = {name: described(_table, its_files) for name, its_files in by_table.items()}
    return ForeignCheckpoint(location.url, "parquet", steps.pop() if len(steps) == 1 else None, tables)


def _table(files: list["File"]) -> Table:
    first, *others = parts = [_ParquetPart(file) for file in files]
    dims = [part.dim for part in parts if part.dim]
    for part in others:
        if part.columns != first.columns or (part.dim and part.dim != dims[0]):
            raise DamagedCheckpointError(f"{part.name} has other columns, or another dim, than {first.name}.")
        if (part.file.step, part.file.shards) != (first.file.step, first.file.shards):
            raise DamagedCheckpointError(f"{part.name} and {first.name} are of two saves: one is stale.")
    if (shard := first_missing(file.shard for file in files)) < first.file.shards:
        raise DamagedCheckpointError(
            f"Part {shard} of the {first.file.shards} beside {first.name} is missing."
        )
    if not dims:
        raise UnreadableTableError(f"{first.name} has no rows, and its type does not tell their dim.")
    return Table(dims[0], [parts], inline_slots=tuple(first.slots), mask_zero=first.file.mask_zero)


class _Stream(io.RawIOBase):
    """The file object that pyarrow wants."""

    def __init__(self, location: Location, size: int) -> None:
        self._location, self._size, self._position = location, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer)[: max(0, self._size - self._position)]
        self._location.read_into(self._position, [room])
        self._position += len(room)
        return len(room)


class File:
    """A Parquet file, and what our writer noted in it."""

    def __init__(self, location: Location, size: int) -> None:
        self.location, self.size = location, size
        with self.opened() as file:
            self.schema, self.rows = file.schema_arrow, file.metadata.num_rows
            note = json.loads((self.schema.metadata or {}).get(METADATA, "{}"))
            stem = location.parent.name if _PART.fullmatch(location.name) else location.name
            self.is_ours = bool(note)
            self.table = str(note.get("table", stem.removesuffix(SUFFIX)))
            self.step = None if note.get("step") is None else whole_number("step", note["step"], minimum=0)
            self.mask_zero = bool(note.get("mask_zero"))
            self.shard = whole_number("shard", note.get("shard", 0), minimum=0)
            self.shards = whole_number("shards", note.get("shards", 1))

    @contextmanager
    def opened(self) -> Iterator[Any]:
        pyarrow = import_pyarrow()
        try:
            # Buffered, a huge row group is read piece by piece.
            yield pyarrow.parquet.ParquetFile(
                _Stream(self.location, self.size),
                buffer_size=_READ_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
        except (pyarrow.ArrowException, OSError, ValueError, AttributeError) as error:
            raise DamagedCheckpointError(
                f"{self.location} is damaged, or no Parquet file: {error}"
            ) from error


class _ParquetPart(Part):
    def __init__(self, file: File) -> None:
        self.file, self.size, self.nbytes = file, file.rows, file.size
        self.name = self.url = file.location.url
        types = import_pyarrow().types
        kinds = {field.name: field.type for field in file.schema}
        integers = [name for name, kind in kinds.items() if types.is_integer(kind)]
        strings = [
            name for name, kind in kinds.items() if types.is_string(kind) or types.is_large_string(kind)
        ]
        lists = (types.is_list, types.is_large_list, types.is_fixed_size_list)
        vectors = [
            name
            for name, kind in kinds.items()
            if any(is_kind(kind) for is_kind in lists) and types.is_floating(kind.value_type)
        ]
        self.slots = {name.removeprefix(SLOT): name for name in vectors if name.startswith(SLOT)}
        # In another program's file, `age` may well be a person's.
        self.statistics = [name for name in (COUNT, AGE) if name in integers and file.is_ours]
        ids = [name for name in integers + strings if name not in (COUNT, AGE)]
        self.key = self._choose(ids, (KEY, "id"), "integers or strings")
        self.vector = self._choose(
            [name for name in vectors if not name.startswith(SLOT)], (VECTOR, "embedding"), "lists of floats"
        )
        self.columns = [self.key, self.vector, *self.slots.values(), *self.statistics]
        self.dim = getattr(kinds[self.vector], "list_size", None) or self._first_length()
        if self.size and not 1 <= self.dim <= MAX_DIM:
            raise UnreadableTableError(
                f"{self.name} has a vector of {self.dim:,} numbers; the limits are 1 and {MAX_DIM:,}."
            )

    def read_keys(self, size: int) -> Iterator[Keys]:
        return map(self._keys, self._batches(size, [self.key]))

    def read_rows(self, size: int) -> Iterator[Rows]:
        for batch in self._batches(size, self.columns):
            counts, ages = (
                np.asarray(self._whole(batch[name], name), np.int64) if name in self.statistics else None
                for name in (COUNT, AGE)
            )
            slots = {slot: self._floats(batch, column) for slot, column in self.slots.items()}
            yield Rows(self._keys(batch), self._floats(batch, self.vector), slots, counts, ages)

    def _choose(self, candidates: list[str], usual: tuple[str, str], kind: str) -> str:
        chosen = [name for name in usual if name in candidates][:1] or candidates
        if len(chosen) != 1:
            raise UnreadableTableError(
                f"{self.name} needs one column of {kind}, or one named {usual[0]!r} or {usual[1]!r}. "
                f"Its columns: {self.file.schema.names}"
            )
        return chosen[0]

    def _first_length(self) -> int:
        batch = next(self._batches(1, [self.vector]), None)
        return 0 if batch is None else len(self._whole(batch[self.vector], self.vector)[0])

    def _batches(self, size: int, columns: list[str]) -> Iterator[Any]:
        with self.file.opened() as file:
            rows = 0
            for batch in file.iter_batches(size, columns=columns):
                if (rows := rows + len(batch)) > self.size:
                    break
                yield batch
            if rows != self.size:
                raise ValueError(f"it does not have the {self.size:,} rows that it lists")

    def _keys(self, batch: Any) -> Keys:
        ids = self._whole(batch[self.key], self.key).to_numpy(zero_copy_only=False)
        return as_keys(ids, self.file.mask_zero)

    def _floats(self, batch: Any, name: str) -> Floats:
        column = self._whole(batch[name], name)
        lengths = import_pyarrow().compute.list_value_length(column).to_numpy()
        if len(others := lengths[lengths != self.dim]):
            raise CheckpointError(
                f"{self.name} has a vector of {others[0]} numbers in {name!r}, not {self.dim}."
            )
        return np.asarray(self._whole(column.flatten(), name), np.float32).reshape(len(batch), self.dim)

    def _whole(self, column: Any, name: str) -> Any:
        if column.null_count:
            raise CheckpointError(f"{self.name} has nulls in the column {name!r}.")
        return column
