"""Grouping a batch: by key, to sum gradients, and by owner."""

from keras_kv_ckpt.table.kernels.compiling import Array, helper, kernel
from keras_kv_ckpt.table.kernels.index import bucket_of, tag_of
from keras_kv_ckpt.table.kernels.intrinsics import AHEAD, add_row, copy_row, pick, prefetch
from keras_kv_ckpt.table.keys import owner_of_bucket

_owner_of_bucket = helper(owner_of_bucket)


@kernel
def find_distinct(ids: Array, seed: int, seen: Array, found: Array, parts: Array) -> int:
    """Fills the `parts` of a `Distinct`, and returns how many keys there are.

    `seen` is scratch, a power of two long. Whether an id is new cannot be predicted, so no branch asks.
    """
    keys, counts, guesses, starts, stops = parts[0], parts[1], parts[2], parts[3], parts[4]
    places, order = parts[5], parts[6]
    n, mask, size = len(ids), len(seen) - 1, 0
    for i in range(len(seen)):
        seen[i] = 0
    for i in range(n):
        places[i] = tag_of(ids[i], seed) & mask
    for i in range(n):
        prefetch(seen, places[min(i + AHEAD, n - 1)])
        at, key = places[i], ids[i]
        keys[size], counts[size], guesses[size] = key, 0, found[i]  # so that an empty cell, too, leads here
        place = pick(seen[at] == 0, size, seen[at] - 1)
        while keys[place] != key:
            at = (at + 1) & mask
            place = pick(seen[at] == 0, size, seen[at] - 1)
        seen[at], places[i] = place + 1, place
        counts[place] += 1
        size += place == size
    total = 0
    for place in range(size):
        starts[place] = stops[place] = total
        total += counts[place]
    for i in range(n):
        order[stops[places[i]]] = i
        stops[places[i]] += 1
    return size


@helper
def write_sum(out: Array, at: int, rows: Array, order: Array, start: int, stop: int) -> None:
    last = len(order) - 1
    prefetch(rows, order[min(start + AHEAD, last)])
    copy_row(out, at, rows, order[start])
    for i in range(start + 1, stop):
        prefetch(rows, order[min(i + AHEAD, last)])
        add_row(out, at, rows, order[i])


@kernel
def sum_rows(starts: Array, stops: Array, order: Array, rows: Array, sums: Array) -> None:
    for i in range(len(sums)):
        write_sum(sums, i, rows, order, starts[i], stops[i])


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
