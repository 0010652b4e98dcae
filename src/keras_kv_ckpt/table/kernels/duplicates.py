"""Grouping a batch: by key, to sum gradients, and by owner."""

from keras_kv_ckpt.table.kernels.compiling import Array, helper, kernel
from keras_kv_ckpt.table.kernels.index import bucket_of, tag_of
from keras_kv_ckpt.table.kernels.intrinsics import AHEAD, add_row, prefetch
from keras_kv_ckpt.table.keys import owner_of_bucket

_owner_of_bucket = helper(owner_of_bucket)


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


@kernel
def order_by_owner(keys: Array, order: Array, places: Array, bounds: Array) -> None:
    """A stable counting sort. `bounds` is zeros, two more than there are workers."""
    workers = len(bounds) - 2
    for i in range(len(keys)):
        places[i] = _owner_of_bucket(bucket_of(keys[i]), workers)
        bounds[places[i] + 2] += 1
    for worker in range(workers):
        bounds[worker + 2] += bounds[worker + 1]
    for i in range(len(keys)):
        owner = places[i]
        places[i] = bounds[owner + 1]
        order[places[i]] = i
        bounds[owner + 1] += 1
