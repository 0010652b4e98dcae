"""Reading records as they were when a snapshot was taken."""

import numpy as np

from keras_kv_ckpt.table.kernels.compiling import Array, kernel
from keras_kv_ckpt.table.kernels.index import LOW_HALF, bucket_of
from keras_kv_ckpt.table.kernels.intrinsics import AHEAD, copy_row, prefetch
from keras_kv_ckpt.table.kernels.layout import COUNT, FREE, KEY, STAMP, UPDATED


@kernel
def select(
    meta: Array, undo: Array, start: int, stop: int, since: int, mark: int, rows: Array, keys: Array
) -> int:
    """Lists the snapshot's records from row `start` to `stop`, and returns how many they are."""
    size = 0
    for row in range(start, stop):
        stamp = meta[row, STAMP]
        if stamp >> 32 > mark:
            if stamp & LOW_HALF:
                rows[size], keys[size] = row, undo[(stamp & LOW_HALF) - 1, KEY]
                size += 1
        elif stamp >> 32 > since and meta[row, COUNT] != FREE:
            rows[size], keys[size] = row, meta[row, KEY]
            size += 1
    return size


@kernel
def count_buckets(keys: Array, sizes: Array) -> None:
    for key in keys:
        sizes[bucket_of(key)] += 1


@kernel
def sort_into_buckets(keys: Array, rows: Array, cursors: Array, order: Array) -> None:
    for i in range(len(keys)):
        bucket = bucket_of(keys[i])
        order[cursors[bucket]] = rows[i]
        cursors[bucket] += 1


@kernel
def plan_moves(rows: Array, moves: Array) -> None:
    """A move is a record's row << 32 | its place in the output."""
    for i in range(len(rows)):
        moves[i] = np.int64(rows[i]) << 32 | i


@kernel
def read_meta(
    meta: Array, undo: Array, moves: Array, mark: int, clock: int, keys: Array, counts: Array, ages: Array
) -> None:
    """Fills the outputs. The move of a record that has changed gets -1 - its place in the log as its row."""
    n = len(moves)
    for i in range(n):
        prefetch(meta, moves[min(i + 2 * AHEAD, n - 1)] >> 32)
        source, row, to = meta, moves[i] >> 32, moves[i] & LOW_HALF
        if meta[row, STAMP] >> 32 > mark:
            source, row = undo, (meta[row, STAMP] & LOW_HALF) - 1
            moves[i] = (-1 - row) << 32 | to
        keys[to], counts[to], ages[to] = source[row, KEY], source[row, COUNT], clock - source[row, UPDATED]


@kernel
def read_column(column: Array, undo: Array, moves: Array, out: Array) -> None:
    n = len(moves)
    for i in range(n):
        prefetch(column, max(moves[min(i + 2 * AHEAD, n - 1)] >> 32, 0))
        row, to = moves[i] >> 32, moves[i] & LOW_HALF
        if row >= 0:
            copy_row(out, to, column, row)
        else:
            copy_row(out, to, undo, -1 - row)


@kernel
def all_finite(bits: Array) -> bool:
    """Whether float32 values, viewed as int32, are all finite."""
    largest = np.int32(0)
    for i in range(len(bits)):
        largest = max(largest, np.int32(bits[i] & 0x7FFFFFFF))
    return largest < 0x7F800000  # type: ignore[return-value]
