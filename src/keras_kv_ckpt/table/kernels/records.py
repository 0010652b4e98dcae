"""Reading, adding, writing and removing records."""

import numpy as np

from keras_kv_ckpt.table import initial
from keras_kv_ckpt.table.kernels.compiling import Array, helper, kernel
from keras_kv_ckpt.table.kernels.index import LOW_HALF, find, home_of, mix, probe, tag_of, unlink
from keras_kv_ckpt.table.kernels.intrinsics import AHEAD, add_row, copy_row, prefetch
from keras_kv_ckpt.table.kernels.layout import (
    ABSENT,
    CHANGES,
    COUNT,
    EPOCH,
    FREE,
    HIGH,
    KEY,
    META_WIDTH,
    NEXT_FREE,
    SEED,
    SIZE,
    SNAPSHOT_HIGH,
    SNAPSHOT_SINCE,
    STAMP,
    UNDO_SIZE,
    UPDATED,
    Columns,
)

_pool_seed = helper(initial.pool_seed)
_pool_row = helper(initial.pool_row)


@helper
def write_initial_row(out: Array, at: int, key: int, pool: Array, factors: Array) -> None:
    mixed, rows = mix(_pool_seed(np.uint64(key))), np.uint64(len(pool))
    for j in range(len(factors)):
        out[at, j] = pool[_pool_row(mixed, factors[j], rows), j]


@helper
def touch_row(state: Array, columns: Columns, undo: Columns, row: int) -> None:
    """Precedes every change to a record: marks it for the next increment, and keeps it for a snapshot."""
    meta = columns[0]
    epoch = meta[row, STAMP] >> 32
    if epoch == state[EPOCH]:
        return
    place = 0
    if row < state[SNAPSHOT_HIGH] and epoch > state[SNAPSHOT_SINCE] and meta[row, COUNT] != FREE:
        for j in range(META_WIDTH):
            undo[0][state[UNDO_SIZE], j] = meta[row, j]
        copy_row(undo[1], state[UNDO_SIZE], columns[1], row)
        copy_row(undo[2], state[UNDO_SIZE], columns[2], row)
        copy_row(undo[3], state[UNDO_SIZE], columns[3], row)
        copy_row(undo[4], state[UNDO_SIZE], columns[4], row)
        state[UNDO_SIZE] += 1
        place = state[UNDO_SIZE]
    meta[row, STAMP] = state[EPOCH] << 32 | place
    state[CHANGES] += 1


@kernel
def touch(state: Array, columns: Columns, undo: Columns, keys: Array, rows: Array) -> int:
    """Touches each row that holds its key. Makes the others `ABSENT`, and returns how many they are."""
    n, meta, absent = len(rows), columns[0], 0
    for i in range(n):
        prefetch(meta, max(rows[min(i + AHEAD, n - 1)], 0))
        row = rows[i]
        if 0 <= row < state[HIGH] and meta[row, KEY] == keys[i] and meta[row, COUNT] != FREE:
            touch_row(state, columns, undo, row)
        else:
            rows[i] = ABSENT
            absent += 1
    return absent


@kernel
def insert(
    cells: Array, state: Array, columns: Columns, undo: Columns, keys: Array, rows: Array, fresh: Array
) -> int:
    """Touches the record of each `ABSENT` key, which may be a new one.

    Lists those in `fresh`, to `initialize`, and returns how many they are.
    """
    size = 0
    meta = columns[0]
    for i in range(len(keys)):
        if i + AHEAD < len(keys):
            prefetch(cells, home_of(tag_of(keys[i + AHEAD], state[SEED]), state))
        if rows[i] != ABSENT:
            continue
        tag = tag_of(keys[i], state[SEED])
        at = probe(cells, state, meta, keys[i], tag)
        row = (cells[at] & LOW_HALF) - 1
        is_new = row == ABSENT
        if is_new:
            row = state[NEXT_FREE]
            if row == ABSENT:
                row = state[HIGH]
                state[HIGH] += 1
                meta[row, STAMP] = 0  # a page that is read first would be handed out twice
            else:
                state[NEXT_FREE] = meta[row, KEY]
        touch_row(state, columns, undo, row)
        if is_new:
            state[SIZE] += 1
            cells[at] = tag << 32 | row + 1
            meta[row, KEY], meta[row, COUNT] = keys[i], 0
            fresh[size] = row
            size += 1
        rows[i] = row
    return size


@kernel
def initialize(columns: Columns, rows: Array, pool: Array, factors: Array, initial_slots: Array) -> None:
    """Sets every value and slot, so that a reused record inherits nothing."""
    for row in rows:
        write_initial_row(columns[1], row, columns[0][row, KEY], pool, factors)
        copy_row(columns[2], row, initial_slots, 0)
        copy_row(columns[3], row, initial_slots, 1)
        copy_row(columns[4], row, initial_slots, 2)


@kernel
def free(cells: Array, state: Array, meta: Array, rows: Array) -> None:
    """Removes touched records. A row may repeat."""
    n, seed = len(rows), state[SEED]
    for i in range(n):
        prefetch(meta, rows[min(i + 2 * AHEAD, n - 1)])
        if i + AHEAD < n:
            prefetch(cells, home_of(tag_of(meta[rows[i + AHEAD], KEY], seed), state))
        row = rows[i]
        if meta[row, COUNT] != FREE:
            unlink(cells, state, probe(cells, state, meta, meta[row, KEY], tag_of(meta[row, KEY], seed)))
            meta[row, KEY], meta[row, COUNT] = state[NEXT_FREE], FREE
            state[NEXT_FREE] = row
            state[SIZE] -= 1


@kernel
def scatter(target: Array, rows: Array, source: Array) -> None:
    n = len(rows)
    for i in range(n):
        if i + AHEAD < n:
            prefetch(target, rows[i + AHEAD])
        copy_row(target, rows[i], source, i)


@kernel
def write_meta(meta: Array, keys: Array, counts: Array, ages: Array, clock: int, epoch: int) -> None:
    for i in range(len(keys)):
        meta[i, KEY], meta[i, COUNT] = keys[i], max(counts[i], 0)
        meta[i, UPDATED], meta[i, STAMP] = clock - ages[i], epoch << 32


@kernel
def gather(
    cells: Array,
    state: Array,
    columns: Columns,
    pool: Array,
    factors: Array,
    keys: Array,
    mask_zero: bool,
    rows: Array,
    out: Array,
) -> None:
    """Fills `rows` as `find` does, and copies each key's values to `out`."""
    n, values = len(keys), columns[1]
    find(cells, state, columns[0], keys, mask_zero, rows)
    for i in range(n):
        prefetch(values, max(rows[min(i + AHEAD, n - 1)], 0))
        if rows[i] >= 0:
            copy_row(out, i, values, rows[i])
        elif rows[i] == ABSENT:
            write_initial_row(out, i, keys[i], pool, factors)
        else:
            for j in range(out.shape[1]):
                out[i, j] = 0


@kernel
def add_to_bags(rows: Array, bags: Array, sums: Array) -> None:
    for i in range(len(bags)):
        add_row(sums, bags[i], rows, i)
