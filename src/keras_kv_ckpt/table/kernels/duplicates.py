"""Finding the distinct keys of a batch, and summing their gradients."""

from keras_kv_ckpt.table.kernels.compiling import Array, kernel
from keras_kv_ckpt.table.kernels.index import tag_of
from keras_kv_ckpt.table.kernels.intrinsics import AHEAD, add_row, prefetch


@kernel
def find_distinct(keys: Array, seed: int, seen: Array, distinct: Array, counts: Array, places: Array) -> int:
    """Lists keys by first occurrence, so that `distinct[places] == keys`. Returns how many there are.

    `seen` is zeros, a power of two long and longer than `keys`.
    """
    n, mask, size = len(keys), len(seen) - 1, 0
    for i in range(n):
        places[i] = tag_of(keys[i], seed) & mask
    for i in range(n):
        if i + AHEAD < n:
            prefetch(seen, places[i + AHEAD])
        at = places[i]
        while seen[at] != 0 and distinct[seen[at] - 1] != keys[i]:
            at = (at + 1) & mask
        if seen[at] == 0:
            distinct[size], counts[size] = keys[i], 0
            size += 1
            seen[at] = size
        places[i] = seen[at] - 1
        counts[places[i]] += 1
    return size


@kernel
def sum_rows(places: Array, gradients: Array, sources: Array, sums: Array) -> None:
    """Adds `gradients[sources[i]]` to `sums[places[i]]`. Empty `sources` stand for 0, 1, 2..."""
    n = len(places)
    for i in range(n):
        if i + AHEAD < n:
            prefetch(sums, places[i + AHEAD])
        add_row(sums, places[i], gradients, sources[i] if len(sources) else i)
