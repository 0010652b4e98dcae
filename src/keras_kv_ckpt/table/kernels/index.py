"""Linear probing over 8-byte cells: a 32-bit tag of the key's hash, then its row + 1.

The tag alone gives a cell's home, so the index grows and closes its gaps without reading any key.
"""

import numpy as np

from keras_kv_ckpt.table import keys as hashing
from keras_kv_ckpt.table.kernels.compiling import Array, helper, kernel
from keras_kv_ckpt.table.kernels.intrinsics import AHEAD, CELLS_PER_LINE, lowest_bit, matches, prefetch
from keras_kv_ckpt.table.kernels.layout import ABSENT, CURSOR, KEY, MASKED, SEED, SHIFT

LOW_HALF = 0xFFFFFFFF

mix = helper(hashing.mix)
_bucket_of_hash = helper(hashing.bucket_of_hash)


@helper
def bucket_of(key: int) -> int:
    return np.int64(_bucket_of_hash(mix(np.uint64(key))))  # type: ignore[return-value]


@helper
def tag_of(key: int, seed: int) -> int:
    return np.int64(mix(np.uint64(key ^ seed)) >> np.uint64(32))  # type: ignore[return-value]


@helper
def home_of(tag: int, state: Array) -> int:
    home: int = tag >> (state[SHIFT] + (tag < state[CURSOR]))
    return home


@helper
def next_candidate(cells: Array, at: int, tag: int) -> int:
    """The first cell from `at` on that is empty or has this tag. A branch per cell would be mispredicted."""
    start = at & -CELLS_PER_LINE
    found = matches(cells, start, tag) & -1 << at - start
    while found == 0:
        start = (start + CELLS_PER_LINE) & (len(cells) - 1)
        found = matches(cells, start, tag)
    candidate: int = start + lowest_bit(found)
    return candidate


@helper
def probe(cells: Array, state: Array, meta: Array, key: int, tag: int) -> int:
    """The cell that holds `key`, or the empty one where it belongs."""
    at = next_candidate(cells, home_of(tag, state), tag)
    while cells[at] != 0 and meta[(cells[at] & LOW_HALF) - 1, KEY] != key:
        at = next_candidate(cells, (at + 1) & (len(cells) - 1), tag)
    return at


@helper
def unlink(cells: Array, state: Array, gap: int) -> None:
    """Empties a cell, and moves back the later ones that a probe would no longer reach."""
    mask = len(cells) - 1
    at = (gap + 1) & mask
    while cells[at] != 0:
        if (at - home_of(cells[at] >> 32 & LOW_HALF, state)) & mask >= (at - gap) & mask:
            cells[gap] = cells[at]
            gap = at
        at = (at + 1) & mask
    cells[gap] = 0


@kernel
def find(cells: Array, state: Array, meta: Array, keys: Array, mask_zero: bool, rows: Array) -> None:
    """Fills `rows` with the row of each key. Each pass prefetches what it alone needs."""
    n, seed = len(keys), state[SEED]
    for i in range(n):
        rows[i] = tag_of(keys[i], seed)
    for i in range(n):
        if i + AHEAD < n:
            prefetch(cells, home_of(rows[i + AHEAD], state))
        rows[i] = (cells[next_candidate(cells, home_of(rows[i], state), rows[i])] & LOW_HALF) - 1
    for i in range(n):
        if i + AHEAD < n:
            prefetch(meta, max(rows[i + AHEAD], 0))
        if mask_zero and keys[i] == 0:
            rows[i] = MASKED
        elif rows[i] != ABSENT and meta[rows[i], KEY] != keys[i]:  # another key with the same tag
            rows[i] = (cells[probe(cells, state, meta, keys[i], tag_of(keys[i], seed))] & LOW_HALF) - 1


@kernel
def widen_to_gaps(cells: Array, start: int, stop: int) -> tuple[int, int]:
    """Widens a range of cells until no probe crosses its ends."""
    while start > 0 and cells[start - 1] != 0:
        start -= 1
    while cells[stop] != 0:
        stop += 1
    return start, stop


@kernel
def place(cells: Array, state: Array, lifted: Array) -> None:
    for cell in lifted:
        if cell != 0:
            at = home_of(cell >> 32 & LOW_HALF, state)
            while cells[at] != 0:
                at = (at + 1) & (len(cells) - 1)
            cells[at] = cell
