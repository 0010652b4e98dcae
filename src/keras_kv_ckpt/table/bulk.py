"""Filling an empty section from several threads, straight into its memory."""

import threading
from dataclasses import replace

import numpy as np

from keras_kv_ckpt.table import parallel
from keras_kv_ckpt.table.aligned import PAGE, aligned_empty
from keras_kv_ckpt.table.kernels import bulk as kernels
from keras_kv_ckpt.table.kernels import records
from keras_kv_ckpt.table.kernels.layout import EPOCH, HIGH, KEY, SIZE
from keras_kv_ckpt.table.memory import for_kernels
from keras_kv_ckpt.table.rows import Floats, Ints, Keys, Mask, Rows
from keras_kv_ckpt.table.store import Store

_MIN_REGION_BITS = 15  # 256 KiB of cells, which a core's cache holds
_MAX_REGIONS = 1024


class RepeatedKeyError(ValueError):
    """A key was added twice. `row` is one of its places."""

    def __init__(self, key: int, row: int) -> None:
        super().__init__(f"Key {key} occurs twice")
        self.row = row


class BulkLoad:
    """Room for exactly `size` records. Fill each `destination`, then `add` it, from any thread.

    Indexed as they come, keys would each land on another page of a large index. So their cells are first
    piled up by region, in the index's own memory, and the last `add` spreads out one pile after another.
    """

    def __init__(self, store: Store, size: int, clock: int) -> None:
        if store.state[HIGH]:
            raise ValueError("Only a section that has never had records can be loaded in bulk")
        store.reserve(size)
        store.state[HIGH] = size
        self._store, self._clock, self._piling = store, clock, threading.Lock()
        cells = len(store.index.cells)
        self._region_bits = max((cells // _MAX_REGIONS).bit_length() - 1, _MIN_REGION_BITS)
        self._pile_ends = np.arange(0, cells, 1 << self._region_bits)
        self._left_over: list[Ints] = []
        self.missing = size

    def destination(self, start: int, stop: int) -> Rows:
        _, values, *slots = (column[start:stop] for column in self._store.records.columns)
        keys, counts, ages = aligned_empty((3, stop - start), np.int64, PAGE)  # so that a disk can fill them
        counts[:] = ages[:] = 0
        return Rows(keys, values, dict(zip(self._store.slots, slots, strict=False)), counts, ages)

    def add(self, start: int, rows: Rows) -> None:
        """Takes in a filled `destination`. Slots that it no longer has get their initial value.

        If any key was repeated, the last call raises `RepeatedKeyError`.
        """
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
        new = np.empty(len(rows), np.int64)
        kernels.make_cells(store.state, rows.keys, start, new)
        with self._piling:
            kernels.pile_up(store.index.cells, store.state, self._region_bits, self._pile_ends, new)
            self._left_over.append(new[new != 0])
            self.missing -= len(rows)
            if len(rows) and not self.missing:
                self._spread_piles()

    def copy_in(self, start: int, rows: Rows) -> None:
        """Like `add`, for rows that are elsewhere. Counts and ages that they lack are 0."""
        room = self.destination(start, start + len(rows))
        slots = {name: slot for name, slot in room.slots.items() if name in rows.slots}
        targets = room.keys, room.values, room.counts, room.ages, *slots.values()
        sources = rows.keys, rows.values, rows.counts, rows.ages, *(rows.slots[name] for name in slots)
        for target, source in zip(targets, sources, strict=True):
            if target is not None and source is not None:
                target[...] = source
        self.add(start, replace(room, slots=slots))

    def set_slot(self, name: str, keys: Keys, values: Floats) -> Mask:
        """Once all records are in, sets a slot of those `keys` that have one. Returns which they are."""
        store = self._store
        rows = store.find(for_kernels(keys, np.int64))
        if not (found := rows >= 0).all():
            rows, values = rows[found], values[found]
        slot = store.records.columns[2 + list(store.slots).index(name)]
        records.scatter(slot, rows, for_kernels(values, np.float32))
        return found

    def _spread_piles(self) -> None:
        store, cells = self._store, self._store.index.cells

        def spread(region: int) -> Ints:
            start, end = region << self._region_bits, self._pile_ends[region]
            pile = cells[start:end].copy()
            cells[start:end] = 0
            return self._link(pile, min(start + (1 << self._region_bits), len(cells)))

        past_their_region = parallel.each(spread, range(len(self._pile_ends)), len(cells))
        self._link(np.concatenate([*self._left_over, *past_their_region]), 2 * len(cells))
        store.state[SIZE] = store.state[HIGH]

    def _link(self, new: Ints, stop: int) -> Ints:
        """Returns the cells that have found no place before `stop`. Past the index's end, probes wrap."""
        store, meta = self._store, self._store.records.columns[0]
        if (row := kernels.link_cells(store.index.cells, store.state, meta, new, stop)) >= 0:
            raise RepeatedKeyError(meta[row, KEY], row)
        return new.compress(new != 0)
