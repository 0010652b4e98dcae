"""A shard file: blocks of rows in bucket order, then an index with each block's buckets and checksum."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from keras_kv_ckpt.checkpoint.base import TableInfo
from keras_kv_ckpt.checkpoint.manifest import SavedTable, Shard, checksum_of
from keras_kv_ckpt.checkpoint.storage import Location, bytes_of
from keras_kv_ckpt.errors import DamagedCheckpointError
from keras_kv_ckpt.table.aligned import PAGE, disk_buffer
from keras_kv_ckpt.table.keys import buckets_of, owned_buckets
from keras_kv_ckpt.table.rows import Rows, Section

_INDEX = np.dtype([("first", "<u4"), ("last", "<u4"), ("checksum", "<u8")])
_SMALLEST_BLOCK, _LARGEST_BLOCK = 64 << 10, 2 << 20
PAGE_ROWS = PAGE // 4
"""So many rows fill whole pages in every column, as a disk needs to move them without a copy."""


@dataclass(frozen=True)
class Layout:
    """The columns of a shard, which follow one another within each block."""

    dim: int = 0
    slots: tuple[str, ...] = ()
    keys_only: bool = False

    @staticmethod
    def of(table: SavedTable | TableInfo, section: Section) -> "Layout":
        return Layout(
            0 if section == "waiting" else table.dim, tuple(table.slots) if section == "rows" else ()
        )

    @property
    def row_bytes(self) -> int:
        return 8 if self.keys_only else 24 + 4 * self.dim * (1 + len(self.slots))

    def block_rows(self, rows: int) -> int:
        """Blocks fit the processor's cache, and are many, so that a share is read with little else."""
        size = min(max(rows * self.row_bytes // 128, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        count = max(1, size // self.row_bytes)
        return count - count % PAGE_ROWS or count

    def file_bytes(self, shard: Shard) -> int:
        return shard.rows * self.row_bytes + -(-shard.rows // shard.block_rows) * _INDEX.itemsize

    def empty(self, size: int) -> Rows:
        if self.keys_only:
            return Rows(np.empty(size, np.int64), np.empty((size, 0), np.float32))
        return Rows.empty(size, self.dim, self.slots)

    def aligned(self, size: int) -> Rows:
        """Like `empty`, but for a multiple of `PAGE_ROWS`, each column starts on a page."""
        data = disk_buffer(size * self.row_bytes)
        keys, counts, ages = data[: 24 * size].view(np.int64).reshape(3, size)
        values, *slots = data[24 * size :].view(np.float32).reshape(1 + len(self.slots), size, self.dim)
        return Rows(keys, values, dict(zip(self.slots, slots, strict=True)), counts, ages)

    def conform(self, rows: Rows) -> Rows:
        """`rows` in contiguous columns of the right types, with zeros for counts and ages that it lacks."""
        counts, ages = (
            np.zeros(len(rows), np.int64) if column is None else np.ascontiguousarray(column, np.int64)
            for column in (rows.counts, rows.ages)
        )
        slots = {name: np.ascontiguousarray(rows.slots[name], np.float32) for name in self.slots}
        keys, values = (
            np.ascontiguousarray(rows.keys, np.int64),
            np.ascontiguousarray(rows.values, np.float32),
        )
        return Rows(keys, values, slots, counts, ages)

    def columns(self, rows: Rows) -> list[NDArray[Any]]:
        if self.keys_only:
            return [rows.keys]
        assert rows.counts is not None
        assert rows.ages is not None
        return [rows.keys, rows.counts, rows.ages, rows.values, *(rows.slots[name] for name in self.slots)]

    def buffers(self, rows: Rows, block_rows: int) -> list[list[memoryview]]:
        """The memory of each column, for each block."""
        columns = [(bytes_of(column), column[:1].nbytes) for column in self.columns(rows)]
        return [
            [data[start * width : (start + block_rows) * width] for data, width in columns]
            for start in range(0, len(rows), block_rows)
        ]


REMOVED = Layout(keys_only=True)


class Blocks(NamedTuple):
    """Rows that are ready to be written, and their part of the index."""

    rows: int
    buffers: list[memoryview]
    entries: bytes

    @staticmethod
    def of(rows: Rows, layout: Layout, block_rows: int) -> "Blocks":
        blocks = layout.buffers(rows, block_rows)
        index = np.empty(len(blocks), _INDEX)
        index["first"] = buckets_of(rows.keys[::block_rows])
        index["last"] = buckets_of(np.append(rows.keys[block_rows - 1 : -1 : block_rows], rows.keys[-1]))
        index["checksum"] = [_checksum(buffers) for buffers in blocks]
        return Blocks(len(rows), [buffer for buffers in blocks for buffer in buffers], index.tobytes())


def _checksum(buffers: Iterable[memoryview]) -> int:
    state = xxhash.xxh3_64()
    for buffer in buffers:
        state.update(buffer)
    return state.intdigest()


def write_shard(file: Location, worker: int, runs: Iterator[Blocks], block_rows: int) -> list[Shard]:
    """Writes blocks of one size, but for a shorter last one. Returns the shard, or none if there are none."""
    if (first := next(runs, None)) is None:
        return []
    rows, entries = 0, []
    with file.create() as write:
        for blocks in itertools.chain([first], runs):
            write(*blocks.buffers)
            rows += blocks.rows
            entries.append(blocks.entries)
        write(index := b"".join(entries))
    return [Shard(file.name, worker, rows, min(rows, block_rows), checksum_of(index))]


def blocks_of(chunks: Iterable[Rows], layout: Layout, block_rows: int) -> Iterator[Blocks]:
    """Cuts chunks of any size into blocks of one size."""
    rest = layout.empty(0)
    for rows in chunks:
        if len(rest):
            missing = block_rows - len(rest)
            rest, rows = Rows.concatenate([rest, rows[:missing]]), rows[missing:]
            if len(rest) < block_rows:
                continue
            yield Blocks.of(rest, layout, block_rows)
        if end := len(rows) - len(rows) % block_rows:
            yield Blocks.of(rows[:end], layout, block_rows)
        rest = Rows.concatenate([rows[end:]])  # a copy, which lets the chunk go
    if len(rest):
        yield Blocks.of(rest, layout, block_rows)


class ShardFile:
    """Reads verified blocks. Any number of threads may share it."""

    def __init__(self, folder: Location, shard: Shard, layout: Layout, num_workers: int) -> None:
        self.file, self.shard, self.layout = folder / shard.file, shard, layout
        self.buckets = owned_buckets(shard.worker, num_workers)

    @cached_property
    def _index(self) -> NDArray[Any]:
        size, expected = self.file.size(), self.layout.file_bytes(self.shard)
        if size != expected:
            raise DamagedCheckpointError(f"{self.file} has {size:,} bytes, but should have {expected:,}.")
        start = self.shard.rows * self.layout.row_bytes
        index = np.empty((size - start) // _INDEX.itemsize, _INDEX)
        self.file.read_into(start, [bytes_of(index)])
        if checksum_of(bytes_of(index)) != self.shard.checksum:
            raise DamagedCheckpointError(
                f"{self.file} is damaged or from another checkpoint: its index has the wrong checksum."
            )
        bounds = np.column_stack([index["first"], index["last"]]).ravel().tolist()
        bounds = [self.buckets.start, *bounds, self.buckets.stop - 1]
        if bounds != sorted(bounds):
            raise DamagedCheckpointError(
                f"{self.file} does not hold the buckets of worker {self.shard.worker}."
            )
        return index

    @property
    def index_bytes(self) -> int:
        return self._index.nbytes

    def overlaps(self, buckets: range) -> bool:
        return max(buckets.start, self.buckets.start) < min(buckets.stop, self.buckets.stop)

    def pieces(self, buckets: range, size: int) -> list["Piece"]:
        """Reads of about `size` bytes that cover `buckets`. The file's size has been checked by then."""
        first, last = self._index["first"], self._index["last"]
        start, stop = int(last.searchsorted(buckets.start)), int(first.searchsorted(buckets.stop))
        inside = range(int(first.searchsorted(buckets.start)), int(last.searchsorted(buckets.stop)))
        step = max(1, size // (self.shard.block_rows * self.layout.row_bytes))
        whole = [Piece(self, inside[at : at + step], None) for at in range(0, len(inside), step)]
        before, after = (
            (range(start, inside.start), range(inside.stop, stop)) if inside else (range(start, stop), ())
        )
        return [
            *(Piece(self, range(number, number + 1), buckets) for number in before),
            *whole,
            *(Piece(self, range(number, number + 1), buckets) for number in after),
        ]

    def read_blocks(self, numbers: range, out: Rows) -> None:
        blocks = self.layout.buffers(out, self.shard.block_rows)
        offset = numbers.start * self.shard.block_rows * self.layout.row_bytes
        self.file.read_into(offset, [buffer for buffers in blocks for buffer in buffers])
        for number, buffers in zip(numbers, blocks, strict=True):
            if _checksum(buffers) != int(self._index["checksum"][number]):
                raise DamagedCheckpointError(
                    f"{self.file} is damaged: the checksum of block {number} does not match."
                )


class Piece(NamedTuple):
    """Blocks to read at once. If they straddle an edge of what is wanted, `only` has the buckets to keep."""

    source: ShardFile
    blocks: range
    only: range | None

    @property
    def stored_rows(self) -> int:
        shard = self.source.shard
        return min(self.blocks.stop * shard.block_rows, shard.rows) - self.blocks.start * shard.block_rows

    def read(self) -> Rows:
        rows = self.source.layout.empty(self.stored_rows)
        self.source.read_blocks(self.blocks, rows)
        if self.only is None:
            return rows
        start, stop = np.searchsorted(buckets_of(rows.keys), [self.only.start, self.only.stop])
        return rows[start:stop]
