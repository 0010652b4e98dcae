"""One section of a table: an index, its records, and the history that increments need."""

from collections import deque
from collections.abc import Mapping

import numpy as np

from keras_kv_ckpt.table import parallel
from keras_kv_ckpt.table.aligned import aligned_empty
from keras_kv_ckpt.table.index import Index
from keras_kv_ckpt.table.initial import column_factors
from keras_kv_ckpt.table.interrupts import uninterrupted
from keras_kv_ckpt.table.kernels import index as index_kernels
from keras_kv_ckpt.table.kernels import records as kernels
from keras_kv_ckpt.table.kernels.layout import (
    ABSENT,
    COUNT,
    EPOCH,
    FREE,
    HIGH,
    KEY,
    MAX_SLOTS,
    NEXT_FREE,
    SIZE,
    SNAPSHOT_HIGH,
    STATE_SIZE,
    UNDO_SIZE,
    UPDATED,
)
from keras_kv_ckpt.table.memory import for_kernels
from keras_kv_ckpt.table.readers import Readers
from keras_kv_ckpt.table.records import Records
from keras_kv_ckpt.table.rows import Floats, Ints, Keys, Rows

MAX_RECORDS = 2**31 - 1
_MIN_REMOVALS = 1 << 16
_CACHED_VALUES = 1 << 16
_ENTRY_COST = 24  # the overhead of an array, in keys


class Store:
    """Not thread-safe: the table holds its lock around every use, and around every view of `meta`.

    Attributes:
        oldest_mark: Increments can be told from this mark and later ones.
        removals: The keys removed in each epoch after `oldest_mark`.
    """

    def __init__(self, pool: Floats, epoch: int, slots: Mapping[str, float] | None = None) -> None:
        self.dim = pool.shape[1]
        self.pool, self.factors = pool, column_factors(self.dim)
        self.state = np.zeros(STATE_SIZE, np.int64)
        self.state[NEXT_FREE], self.state[EPOCH] = ABSENT, epoch
        self.index = Index(self.state)
        self.records = Records(self.dim, 0)
        self.undo = self.records  # never written while no snapshot is open
        self.readers = Readers()
        self.slots: dict[str, float] = {}
        self.removals: deque[tuple[int, Keys]] = deque()
        self._removals_size = 0
        self.set_slots(slots or {}, keep=False)

    def __len__(self) -> int:
        return int(self.state[SIZE])

    @property
    def meta(self) -> Ints:
        return self.records.columns[0][: self.state[HIGH]]

    @property
    def nbytes(self) -> int:
        high = self.state[HIGH]
        return int(sum(column[:high].nbytes for column in self.records.columns) + self.index.cells.nbytes)

    def set_slots(self, slots: Mapping[str, float], keep: bool) -> None:
        """Gives every record these slots. With `keep`, those that it has already keep their values."""
        if len(slots) > MAX_SLOTS:
            raise ValueError(f"A table has at most {MAX_SLOTS} slots. Received: {list(slots)}")
        old = list(self.slots) if keep else []
        self.records.arrange_slots([old.index(name) if name in old else None for name in slots])
        self._initial_slots = np.zeros((MAX_SLOTS, self.dim), np.float32)
        for i, (name, value) in enumerate(slots.items()):
            self._initial_slots[i] = value
            if value and name not in old:
                self.records.columns[2 + i][: self.state[HIGH]] = value
        if old != list(slots) or not keep:
            self.oldest_mark = int(self.state[EPOCH])  # every record has changed
        self.slots = dict(slots)

    def find(self, keys: Keys) -> Ints:
        """The row of each key, or `ABSENT`."""
        rows = np.empty(len(keys), np.int64)

        def find(start: int, stop: int) -> None:
            cells, meta = self.index.cells, self.records.columns[0]
            index_kernels.find(cells, self.state, meta, keys[start:stop], False, rows[start:stop])

        parallel.in_ranges(find, len(keys), 16)
        return rows

    def gather(self, keys: Keys, mask_zero: bool, bags: Ints | None, out: Floats) -> Ints:
        """`find`, which also copies each key's values to `out[i]`, or adds them to `out[bags[i]]`."""
        rows = np.empty(len(keys), np.int64)

        def gather(start: int, stop: int, values: Floats) -> None:
            table = self.index.cells, self.state, self.records.columns, self.pool, self.factors
            kernels.gather(*table, keys[start:stop], mask_zero, rows[start:stop], values)

        if bags is None:
            parallel.in_ranges(lambda i, j: gather(i, j, out[i:j]), len(keys), 16 + self.dim)
            return rows
        block = aligned_empty((min(len(keys), _CACHED_VALUES // self.dim) + 1, self.dim))
        for start in range(0, len(keys), len(block)):
            gather(start, start + len(block), block)
            kernels.add_to_bags(block, bags[start : start + len(block)], out)
        return rows

    def reserve(self, incoming: int) -> None:
        if len(self) + incoming > MAX_RECORDS:
            raise MemoryError(
                f"A table holds at most {MAX_RECORDS:,} rows per worker. Set `max_rows`, or add workers."
            )
        self.readers.wait()
        self.index.reserve(incoming)
        self.records.reserve(len(self) + incoming)

    def open_rows(self, keys: Keys, guesses: Ints | None = None) -> Ints:
        """The rows of `keys`, ready to be changed. Absent keys get a fresh record.

        `guesses` saves the search wherever it is still right, and becomes the result.
        """
        rows = self.find(keys) if guesses is None else guesses
        if absent := self._touch(keys, rows):
            with uninterrupted():
                self._insert(keys, rows, absent)
        return rows

    def _insert(self, keys: Keys, rows: Ints, absent: int) -> None:
        self.reserve(absent)
        fresh, high = np.empty(absent, np.int64), int(self.state[HIGH])
        size = kernels.insert(
            self.index.cells, self.state, self.records.columns, self.undo.columns, keys, rows, fresh
        )

        def initialize(start: int, stop: int) -> None:
            kernels.initialize(
                self.records.columns, fresh[start:stop], self.pool, self.factors, self._initial_slots
            )

        parallel.in_ranges(initialize, size, self.dim * (4 + len(self.slots)))
        self.records.prepare(int(self.state[HIGH]), int(self.state[HIGH]) - high)

    def _touch(self, keys: Keys, rows: Ints) -> int:
        if self.state[SNAPSHOT_HIGH]:
            self.readers.wait()
            self.undo.reserve(int(self.state[UNDO_SIZE]) + len(rows))
        return kernels.touch(self.state, self.records.columns, self.undo.columns, keys, rows)

    def write(self, chunk: Rows, clock: int) -> Ints:
        """Upserts whatever `chunk` has. Of a repeated key, the last row wins."""
        rows = self.open_rows(chunk.keys)
        meta, *columns = self.records.columns
        sources = [chunk.values, *(chunk.slots.get(name) for name in self.slots)]
        for column, source in zip(columns, sources, strict=False):
            if source is not None:
                kernels.scatter(column, rows, for_kernels(source, np.float32))
        meta[rows, UPDATED] = clock if chunk.ages is None else clock - chunk.ages
        if chunk.counts is not None:
            meta[rows, COUNT] = np.maximum(chunk.counts, 0)
        return rows

    def live_rows(self, start: int = 0, stop: int | None = None) -> Ints:
        return start + np.flatnonzero(self.meta[start:stop, COUNT] != FREE)

    def read(self, rows: Ints, clock: int, slots: bool = True) -> Rows:
        meta, values, *columns = self.records.columns
        names = self.slots if slots else ()
        return Rows(
            meta[rows, KEY],
            values.take(rows, axis=0),
            {name: column.take(rows, axis=0) for name, column in zip(names, columns, strict=False)},
            meta[rows, COUNT],
            clock - meta[rows, UPDATED],
        )

    def counts(self, keys: Keys) -> Ints:
        if not len(self):
            return np.zeros(len(keys), np.int64)
        rows = self.find(keys)
        return np.where(rows >= 0, self.meta[rows, COUNT], 0)

    def remove_keys(self, keys: Keys) -> int:
        if not len(self):
            return 0
        rows = self.find(keys)
        return self.remove_rows(rows[rows >= 0])

    def remove_rows(self, rows: Ints) -> int:
        """Removes live records, and returns how many. A row may repeat."""
        if not len(rows):
            return 0
        before, keys = len(self), self.meta[rows, KEY]
        with uninterrupted():
            self._touch(keys, rows)
            kernels.free(self.index.cells, self.state, self.records.columns[0], rows)
            self._log_removal(keys)
        return before - len(self)

    def clear(self) -> None:
        """Forgets all records and their history, but keeps the memory. No snapshot may be open."""
        self.index.clear()
        self.state[[SIZE, HIGH, NEXT_FREE]] = 0, 0, ABSENT
        self.removals.clear()
        self._removals_size, self.oldest_mark = 0, int(self.state[EPOCH])

    def _log_removal(self, keys: Keys) -> None:
        epoch = int(self.state[EPOCH])
        if epoch > self.oldest_mark:
            self.removals.append((epoch, keys))
            self._removals_size += len(keys) + _ENTRY_COST
        # Past this size an increment saves little, so the log may forget and stay bounded.
        while self._removals_size > max(len(self), _MIN_REMOVALS):
            forgotten_epoch, forgotten = self.removals.popleft()
            self.oldest_mark = max(self.oldest_mark, forgotten_epoch)
            self._removals_size -= len(forgotten) + _ENTRY_COST
