"""Choosing the records to drop."""

import numpy as np

from keras_kv_ckpt.table.kernels.layout import COUNT, FREE, KEY, UPDATED
from keras_kv_ckpt.table.keys import mix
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
    """Keeps a store within a size by dropping its least recently updated records.

    One scan queues the oldest eighth, so a removal costs the same on average at any size, and an update
    costs nothing. Ties go by the key's hash, so a resumed run drops the same keys as an unbroken one.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """To be called when records get any other age than by an update."""
        self._rows = self._updated = np.empty(0, np.int64)

    def trim(self, store: Store, limit: int) -> None:
        while (excess := len(store) - limit) > 0:
            if not len(self._rows):
                self._refill(store, max(excess, len(store) // 8))
            rows, self._rows = self._rows[:excess], self._rows[excess:]
            updated, self._updated = self._updated[:excess], self._updated[excess:]
            meta = store.meta.take(rows, axis=0)
            store.remove_rows(rows[(meta[:, UPDATED] == updated) & (meta[:, COUNT] != FREE)])

    def _refill(self, store: Store, size: int) -> None:
        meta = store.meta
        updated: Ints = np.where(meta[:, COUNT] == FREE, np.iinfo(np.int64).max, meta[:, UPDATED])
        rows = np.flatnonzero(updated <= np.partition(updated, size - 1)[size - 1])
        updated = updated[rows]
        ties = (mix(meta[rows, KEY].view(np.uint64)) & np.uint64(2**24 - 1)).view(np.int64)
        order = np.argsort((updated - updated.min()) << 24 | ties)
        self._rows, self._updated = rows[order], updated[order]
