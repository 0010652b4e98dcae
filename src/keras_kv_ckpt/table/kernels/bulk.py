"""Indexing many records at once. `new` holds cells on their way in, and 0 for each that has its place."""

from keras_kv_ckpt.table.kernels.compiling import Array, kernel
from keras_kv_ckpt.table.kernels.index import LOW_HALF, home_of, tag_of
from keras_kv_ckpt.table.kernels.intrinsics import CELLS_PER_LINE, prefetch
from keras_kv_ckpt.table.kernels.layout import KEY, SEED


@kernel
def make_cells(state: Array, keys: Array, first_row: int, new: Array) -> None:
    """Fills `new` for the keys of consecutive rows."""
    seed = state[SEED]
    for i in range(len(keys)):
        new[i] = tag_of(keys[i], seed) << 32 | first_row + i + 1


@kernel
def pile_up(cells: Array, state: Array, region_bits: int, ends: Array, new: Array) -> None:
    """Adds each cell to the pile at the start of its home's region, if that has room."""
    for i in range(len(new)):
        region = home_of(new[i] >> 32 & LOW_HALF, state) >> region_bits
        end = ends[region]
        if end >> region_bits == region:
            prefetch(cells, end + CELLS_PER_LINE)
            cells[end], ends[region], new[i] = new[i], end + 1, 0


@kernel
def link_cells(cells: Array, state: Array, meta: Array, new: Array, stop: int) -> int:
    """Places the cells whose probe ends before `stop`. Returns the row of a key that is there, or -1."""
    for i in range(len(new)):
        tag, row = new[i] >> 32 & LOW_HALF, (new[i] & LOW_HALF) - 1
        for step in range(home_of(tag, state), stop):
            at = step & (len(cells) - 1)
            if cells[at] == 0:
                cells[at], new[i] = new[i], 0
                break
            if cells[at] >> 32 & LOW_HALF == tag and meta[(cells[at] & LOW_HALF) - 1, KEY] == meta[row, KEY]:
                return int(row)
    return -1
