"""Choosing the records to drop."""

import numpy as np

from keras_kv_ckpt.table.kernels.layout import COUNT, FREE, KEY, UPDATED
from keras_kv_ckpt.table.keys import hashes_of, mix
from keras_kv_ckpt.table.rows import Ints, chunk_rows
from keras_kv_ckpt.table.store import Store


def evict(store: Store, updated_before: int | None, min_norm: float | None) -> int:
    """Removes the records that are too old or too small, and returns how many."""
    if updated_before is None and min_norm is None:
        return 0
    evicted, step = 0, chunk_rows(store.dim)
    for start in range(0, len(store.meta), step):
        meta = store.meta[start : start + step]
        doomed = np.zeros(len(meta), bool)
        if updated_before is not None:
            doomed |= meta[:, UPDATED] < updated_before
        if min_norm is not None:
            values = store.records.columns[1][start : start + len(meta)]
            doomed |= np.sqrt(np.einsum("ij,ij->i", values, values)) < min_norm
        evicted += store.remove_rows(start + np.flatnonzero(doomed & (meta[:, COUNT] != FREE)))
    return evicted


class OldestFirst:
    """Finds a store's least recently updated records.

    One scan queues the oldest eighth, so a removal costs the same on average at any size, and an update
    costs nothing. Ties go by a hash of the key, so the order is the same in any run on any workers.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """To be called when records get any other age than by an update."""
        self._rows = self._updated = np.empty(0, np.int64)

    def first(self, store: Store, count: int) -> Ints:
        """The rows of the `count` oldest records, or of all, oldest first."""
        count = span = min(count, len(store))
        while True:
            rows, updated = self._rows[:span], self._updated[:span]
            meta = store.meta.take(rows, axis=0)
            unchanged = np.flatnonzero((meta[:, UPDATED] == updated) & (meta[:, COUNT] != FREE))
            if len(unchanged) >= count:
                start = unchanged[0] if count else 0
                self._rows, self._updated = self._rows[start:], self._updated[start:]
                return rows[unchanged[:count]]
            if span < len(self._rows):
                span *= 3
            else:
                self._refill(store, max(count, len(store) // 8))
                span = count

    def _refill(self, store: Store, size: int) -> None:
        meta = store.meta
        updated: Ints = np.where(meta[:, COUNT] == FREE, np.iinfo(np.int64).max, meta[:, UPDATED])
        rows = np.flatnonzero(updated <= np.partition(updated, size - 1)[size - 1])
        updated, ties = ranks(store, rows).T
        elapsed = updated - updated.min()
        bits = int(elapsed.max()).bit_length()
        order = np.argsort(elapsed << 63 - bits | ties >> bits)  # several times as fast as `lexsort`
        self._rows, self._updated = rows[order], updated[order]


def ranks(store: Store, rows: Ints) -> Ints:
    """The pairs by which records are ordered: the clock at their last update, and what breaks ties."""
    meta = store.meta.take(rows, axis=0)
    ties = mix(hashes_of(meta[:, KEY])) >> np.uint64(1)  # twice, so as not to follow the owners
    return np.stack([meta[:, UPDATED], ties.view(np.int64)], axis=1)
