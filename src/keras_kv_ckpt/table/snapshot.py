"""A table as it was at one step, read while training goes on."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from types import TracebackType
from typing import Self

import numpy as np
from numpy.typing import NDArray

from keras_kv_ckpt.table import parallel
from keras_kv_ckpt.table.kernels import snapshot as kernels
from keras_kv_ckpt.table.kernels.layout import HIGH, SNAPSHOT_HIGH, SNAPSHOT_SINCE, UNDO_SIZE
from keras_kv_ckpt.table.keys import BUCKETS
from keras_kv_ckpt.table.records import Records
from keras_kv_ckpt.table.rows import Floats, Ints, Keys, Rows, Section, chunk_rows
from keras_kv_ckpt.table.store import Store

_SCAN = 1 << 15  # rows looked at in one go, for which an update may have to wait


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
        for _, keys in self._scan(0, self._high):
            at = np.minimum(np.searchsorted(removed, keys), len(removed) - 1)
            gone[at[removed[at] == keys]] = False
        return removed.compress(gone)

    def read(self, start: int, stop: int, out: Rows | None = None) -> Rows:
        """Copies records into `out`, with the slots that it has. Raises `FloatingPointError` on NaN.

        The larger the part, the closer together its records lie, and the less time each takes.
        """
        rows = self._sort()[1][start:stop]
        chunk = Rows.empty(len(rows), self.dim, self.slots) if out is None else out[: len(rows)]
        targets = {"row": chunk.values} | {
            name: chunk.slots[name] for name in self.slots if name in chunk.slots
        }
        moves = np.empty(len(rows), np.int64)
        kernels.plan_moves(rows, moves)
        moves.sort()  # into the order of memory
        step = min(_SCAN, 2 * chunk_rows(self.dim, len(self.slots)))
        for first in range(0, len(moves), step):
            self._copy(moves[first : first + step], chunk, targets)
        for name, target in targets.items():
            if not kernels.all_finite(target.reshape(-1).view(np.int32)):
                key = chunk.keys[~np.isfinite(target).all(axis=1)][0]
                raise FloatingPointError(f"The {name} of key {key} holds NaN or infinity")
        return chunk

    def _copy(self, moves: Ints, chunk: Rows, targets: Mapping[str, Floats]) -> None:
        assert chunk.counts is not None
        assert chunk.ages is not None
        with self._reading() as store:
            meta = store.records.columns[0], store.undo.columns[0]
            kernels.read_meta(*meta, moves, self._mark, self._clock, chunk.keys, chunk.counts, chunk.ages)
            del meta  # a view would keep the records from growing
            for column, name in enumerate(("row", *self.slots), 1):
                if name in targets:
                    kernels.read_column(
                        store.records.columns[column], store.undo.columns[column], moves, targets[name]
                    )

    def _sort(self) -> tuple[Ints, NDArray[np.int32]]:
        with self._sorting:
            if self._sorted is None:
                self._sorted = self._count_and_place()
            return self._sorted

    def _count_and_place(self) -> tuple[Ints, NDArray[np.int32]]:
        """A counting sort by bucket, with a stretch of rows for each thread."""
        parts = range(min(parallel.threads(), 1 + self._high // _SCAN))
        edges = [self._high * i // len(parts) for i in range(len(parts) + 1)]
        sizes = np.zeros((len(parts), BUCKETS), np.int64)
        kept: list[list[tuple[Ints, Keys]]] = [[] for _ in parts]

        def count(part: int) -> None:
            for rows, keys in self._scan(edges[part], edges[part + 1]):
                kernels.count_buckets(keys, sizes[part])
                if not self.whole:  # a whole one scans twice, so as to hold only 4 bytes per record
                    kept[part].append((rows.copy(), keys.copy()))

        parallel.each(count, parts, self._high)
        starts = np.append(0, np.cumsum(sizes.sum(axis=0)))
        cursors, order = starts[:-1] + np.cumsum(sizes, axis=0) - sizes, np.empty(starts[-1], np.int32)

        def place(part: int) -> None:
            for rows, keys in kept[part] or self._scan(edges[part], edges[part + 1]):
                kernels.sort_into_buckets(keys, rows, cursors[part], order)

        parallel.each(place, parts, len(order))
        return starts, order

    def _scan(self, start: int, stop: int) -> Iterator[tuple[Ints, Keys]]:
        rows, keys = np.empty((2, min(_SCAN, stop - start)), np.int64)
        for first in range(start, stop, _SCAN):
            span = first, min(first + _SCAN, stop), self._since, self._mark
            with self._reading() as store:
                size = kernels.select(store.records.columns[0], store.undo.columns[0], *span, rows, keys)
            yield rows[:size], keys[:size]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Store]:
        with self._open_store().readers.reading(self._lock):
            yield self._open_store()

    def _open_store(self) -> Store:
        if self._store is None:
            raise ValueError("The snapshot is closed")
        return self._store

    def release(self) -> None:
        store, self._store, self._sorted = self._open_store(), None, None
        store.readers.wait()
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
