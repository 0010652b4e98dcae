"""A table as it was at one step, read while training goes on."""

import threading
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from types import TracebackType
from typing import Self

import numpy as np
from numpy.typing import NDArray

from keras_kv_ckpt.table.kernels import snapshot as kernels
from keras_kv_ckpt.table.kernels.layout import HIGH, SNAPSHOT_HIGH, SNAPSHOT_SINCE, UNDO_SIZE
from keras_kv_ckpt.table.keys import BUCKETS
from keras_kv_ckpt.table.records import Records
from keras_kv_ckpt.table.rows import Floats, Ints, Keys, Rows, Section
from keras_kv_ckpt.table.store import Store

_SCAN = 1 << 15  # rows looked at under one hold of the lock


class SectionSnapshot:
    """The records of one section, or those changed since a mark, in bucket order.

    Attributes:
        whole: Whether it holds every record, and so replaces what was saved before.
        total: How many records the section had.
    """

    def __init__(
        self, store: Store, lock: threading.Condition, clock: int, mark: int, since: int | None
    ) -> None:
        self.dim, self.slots, self.total = store.dim, tuple(store.slots), len(store)
        self.whole = since is None or since < store.oldest_mark
        self._since = -1 if since is None or self.whole else since
        self._removals = [] if self.whole else [keys for epoch, keys in store.removals if epoch > self._since]
        self._store: Store | None = store
        self._lock, self._clock, self._mark = lock, clock, mark
        self._high = int(store.state[HIGH])
        self._sorting = threading.Lock()
        self._sorted: tuple[Ints, NDArray[np.int32]] | None = None
        if self._high:
            store.undo = Records(store.dim, len(store.slots))
            store.state[[SNAPSHOT_HIGH, SNAPSHOT_SINCE, UNDO_SIZE]] = self._high, self._since, 0

    @property
    def bucket_starts(self) -> Ints:
        """Where each bucket begins, and at the end the number of records."""
        return self._sort()[0]

    @cached_property
    def removed(self) -> Keys:
        """The keys that were removed since the mark, and did not come back."""
        if not self._removals:
            return np.empty(0, np.int64)
        removed = np.sort(np.concatenate(self._removals))
        gone = np.append(True, removed[1:] != removed[:-1])
        for _, keys in self._scan():
            at = np.minimum(np.searchsorted(removed, keys), len(removed) - 1)
            gone[at[removed[at] == keys]] = False
        return removed.compress(gone)

    def read(self, start: int, stop: int, out: Rows | None = None) -> Rows:
        """Copies records into `out`, or new arrays. Raises `FloatingPointError` if any is not finite."""
        rows = self._sort()[1][start:stop]
        chunk = Rows.empty(len(rows), self.dim, self.slots) if out is None else out[: len(rows)]
        assert chunk.counts is not None
        assert chunk.ages is not None
        places = np.empty(len(rows), np.int64)
        targets = [chunk.values, *(chunk.slots[name] for name in self.slots)]
        with self._lock:
            store = self._open_store()
            (meta, *columns), (undo_meta, *undo) = store.records.columns, store.undo.columns
            kernels.read_meta(
                meta, undo_meta, rows, self._mark, self._clock, places, chunk.keys, chunk.counts, chunk.ages
            )
            for i, target in enumerate(targets):
                kernels.read_column(columns[i], undo[i], places, target)
            del meta, columns, undo_meta, undo
        for name, target in zip(("row", *self.slots), targets, strict=True):
            if not kernels.all_finite(target.reshape(-1).view(np.int32)):
                key = chunk.keys[~np.isfinite(target).all(axis=1)][0]
                raise FloatingPointError(f"The {name} of key {key} holds NaN or infinity")
        return chunk

    def _sort(self) -> tuple[Ints, NDArray[np.int32]]:
        with self._sorting:
            if self._sorted is None:
                # A full snapshot scans twice, so as to hold no more than 4 bytes per record.
                scanned = None if self.whole else [(rows.copy(), keys.copy()) for rows, keys in self._scan()]
                starts = np.zeros(BUCKETS + 1, np.int64)
                for _, keys in scanned or self._scan():
                    kernels.count_buckets(keys, starts[1:])
                starts = np.cumsum(starts)
                cursors, order = starts.copy(), np.empty(starts[-1], np.int32)
                for rows, keys in scanned or self._scan():
                    kernels.sort_into_buckets(keys, rows, cursors, order)
                self._sorted = starts, order
            return self._sorted

    def _scan(self) -> Iterator[tuple[Ints, Keys]]:
        rows, keys = np.empty((2, min(_SCAN, self._high)), np.int64)
        for start in range(0, self._high, _SCAN):
            stop = min(start + _SCAN, self._high)
            with self._lock:
                store = self._open_store()
                size = kernels.select(
                    store.records.columns[0],
                    store.undo.columns[0],
                    start,
                    stop,
                    self._since,
                    self._mark,
                    rows,
                    keys,
                )
            yield rows[:size], keys[:size]

    def _open_store(self) -> Store:
        if self._store is None:
            raise ValueError("The snapshot is closed")
        return self._store

    def release(self) -> None:
        store, self._store, self._sorted = self._open_store(), None, None
        store.state[SNAPSHOT_HIGH] = 0
        store.undo = store.records


class Snapshot:
    """Costs no copy: until `close`, the table logs a record's old state before it first changes it.

    Attributes:
        mark: Once this state is saved, pass it as `since` to get only what changes from here on.
    """

    def __init__(
        self,
        sections: Mapping[Section, SectionSnapshot],
        mark: int,
        clock: int,
        pool: Floats,
        mask_zero: bool,
        on_close: Callable[["Snapshot"], None],
    ) -> None:
        self.sections, self.mark, self.clock = sections, mark, clock
        self.pool, self.dim, self.mask_zero = pool, pool.shape[1], mask_zero
        self._on_close = on_close

    def close(self) -> None:
        self._on_close(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
