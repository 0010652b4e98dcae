"""Filling an empty section from several threads, straight into its memory."""

import threading

import numpy as np

from keras_kv_ckpt.table.kernels import index, records
from keras_kv_ckpt.table.kernels.layout import EPOCH, HIGH, SIZE
from keras_kv_ckpt.table.rows import Rows
from keras_kv_ckpt.table.store import Store


class BulkLoad:
    """Room for exactly `size` records. Fill each `destination`, then `add` it."""

    def __init__(self, store: Store, size: int, clock: int) -> None:
        if store.state[HIGH]:
            raise ValueError("Only a section that has never had records can be loaded in bulk")
        store.reserve(size)
        store.state[HIGH] = size
        self._store, self._clock, self._linking = store, clock, threading.Lock()
        self.missing = size

    def destination(self, start: int, stop: int) -> Rows:
        _, values, *slots = (column[start:stop] for column in self._store.records.columns)
        keys, counts, ages = np.zeros((3, stop - start), np.int64)
        return Rows(keys, values, dict(zip(self._store.slots, slots, strict=False)), counts, ages)

    def add(self, start: int, rows: Rows) -> None:
        """Takes in a filled `destination`. Slots that it no longer has get their initial value."""
        store, stop = self._store, start + len(rows)
        meta, _, *slots = store.records.columns
        for (name, value), slot in zip(store.slots.items(), slots, strict=False):
            if name not in rows.slots:
                slot[start:stop] = value
        assert rows.counts is not None
        assert rows.ages is not None
        records.write_meta(
            meta[start:stop], rows.keys, rows.counts, rows.ages, self._clock, int(store.state[EPOCH])
        )
        with self._linking:
            repeated = index.link(store.index.cells, store.state, meta, rows.keys, start)
            if repeated >= 0:
                raise ValueError(f"Key {rows.keys[repeated]} occurs twice")
            store.state[SIZE] += len(rows)
            self.missing -= len(rows)
