"""A table's whole state, and the ways in and out of it that checkpoints use."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator, Mapping

import numpy as np

from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.table.bulk import BulkLoad
from keras_kv_ckpt.table.eviction import OldestFirst, ranks
from keras_kv_ckpt.table.kernels.layout import CHANGES, EPOCH
from keras_kv_ckpt.table.memory import for_kernels
from keras_kv_ckpt.table.rows import SECTIONS, Floats, Ints, Keys, Rows, Section, chunk_rows
from keras_kv_ckpt.table.snapshot import SectionSnapshot, Snapshot
from keras_kv_ckpt.table.store import Store

_WAITING_PER_ROW = 4  # a waiting key costs about a quarter of a small row
_MARKS_REMEMBERED = 16


_locks: weakref.WeakSet[threading.Condition] = weakref.WeakSet()
_forking = threading.local()


def _hold_all_locks() -> None:
    """A child would inherit a table that another thread has half changed, and locked for ever."""
    _forking.held = contextlib.ExitStack()
    for lock in sorted(_locks, key=id):
        _forking.held.enter_context(lock)


def _release_all_locks() -> None:
    _forking.held.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_all_locks, after_in_parent=_release_all_locks, after_in_child=_release_all_locks
    )


class TableState:
    """The three sections of a table, its clock, and the one lock that covers them.

    Attributes:
        clock: How many updates the table has had.
        worker: Whose share of the keys this is, of `num_workers`, who keep to `max_rows` together.
        fault: Why the state cannot be trusted, after an update or a load that failed half-way.
    """

    def __init__(self, pool: Floats, mask_zero: bool, max_rows: int | None) -> None:
        self.dim, self.mask_zero, self.max_rows = int(pool.shape[1]), mask_zero, max_rows
        self.clock = 0
        self.worker, self.num_workers = 0, 1
        self.fault: str | None = None
        self._pool = pool
        self._lock = threading.Condition(threading.RLock())
        _locks.add(self._lock)
        self._epoch = 1
        self._snapshot: Snapshot | None = None
        self._bulk_loads: list[BulkLoad] = []
        self._oldest = {"rows": OldestFirst(), "waiting": OldestFirst()}
        self._changes_at: dict[int, int] = {}
        self._stores = {section: self._new_store(section) for section in SECTIONS}

    @property
    def pool(self) -> Floats:
        """The values that initial rows are made of."""
        return self._pool

    @pool.setter
    def pool(self, pool: Floats) -> None:
        if pool.ndim != 2 or not len(pool) or pool.shape[1] != self.dim:
            raise ValueError(f"The pool must have rows of {self.dim} values. Received: shape {pool.shape}")
        with self._lock:
            self._pool = self._stores["rows"].pool = np.array(pool, np.float32, order="C")

    @property
    def slots(self) -> Mapping[str, float]:
        """The initial value of each optimizer slot."""
        return self._stores["rows"].slots

    def set_slots(self, slots: Mapping[str, float], keep: bool = True) -> None:
        """Gives every row these slots. Without `keep`, those that it has start over as well."""
        with self._lock:
            if not keep and len(self._stores["pending"]):
                self._stores["pending"] = self._new_store("pending")
            if list(slots.items()) != list(self.slots.items()) or (slots and not keep):
                self._wait_for_snapshot()
                self._stores["rows"].set_slots(slots, keep)

    def check_usable(self) -> None:
        if self.fault is not None:
            raise CheckpointError(
                f"This table is unusable, because {self.fault}. Restore it from a checkpoint."
            )

    def chunks(self, section: Section, slots: bool = True) -> Iterator[Rows]:
        """Yields copies of a section's records. Those that change meanwhile may or may not be among them."""
        self.check_usable()
        store, start = self._stores[section], 0
        while True:
            with self._lock:
                if start >= len(store.meta):
                    return
                stop = start + chunk_rows(store.dim, len(store.slots))
                chunk = store.read(store.live_rows(start, stop), self.clock, slots)
            start = stop
            if len(chunk):
                yield chunk

    def snapshot(self, since: int | None = None) -> Snapshot:
        """The table as it is now, or what has changed `since` a mark. Waits for an open snapshot."""
        with self._lock:
            mark = self.mark()
            self.check_usable()
            sections = {
                section: SectionSnapshot(store, self._lock, self.clock, mark, since)
                for section, store in self._stores.items()
            }
            self._snapshot = Snapshot(sections, mark, self.clock, self._pool, self.mask_zero, self._close)
            return self._snapshot

    def mark(self) -> int:
        """Names the present state, for `snapshot(since=...)`."""
        with self._lock:
            self._wait_for_snapshot()
            mark, self._epoch = self._epoch, self._epoch + 1
            for store in self._stores.values():
                store.state[EPOCH] = self._epoch
            self._changes_at[mark] = int(self._stores["rows"].state[CHANGES])
            self._changes_at.pop(mark - _MARKS_REMEMBERED, None)
            return mark

    def changed_rows(self, since: int | None) -> int | None:
        """At most how many rows an increment would hold, or `None` if it would have to hold all."""
        with self._lock:
            store = self._stores["rows"]
            if since is None or since < store.oldest_mark or since not in self._changes_at:
                return None
            if self.num_workers > 1 and since < self._stores["waiting"].oldest_mark:
                return None  # the waiting keys would be whole on this worker, but perhaps not on the others
            return int(store.state[CHANGES]) - self._changes_at[since]

    @contextlib.contextmanager
    def loading(
        self, clock: int = 0, slots: Mapping[str, float] | None = None, clear: bool = True
    ) -> Iterator[None]:
        """Empties the table for a load, and leaves it unusable if the load fails.

        Without `clear`, the table keeps its rows, clock and slots.
        """
        with self._lock:
            self._wait_for_snapshot()
            if clear:
                self._stores = {section: self._new_store(section) for section in SECTIONS}
                self._stores["rows"].set_slots(slots or {}, keep=False)
                self.clock = clock
            else:
                self.check_usable()
            self.fault = "loading it did not finish"
        try:
            yield
            if any(bulk.missing for bulk in self._bulk_loads):
                raise ValueError("A bulk load was not filled")
        finally:
            self._bulk_loads.clear()
        with self._lock:
            self.fault = None
            self._after_writes()

    def bulk(self, section: Section, size: int) -> BulkLoad:
        """The fastest way to fill an empty section, inside `loading`."""
        with self._lock:
            self._bulk_loads.append(BulkLoad(self._stores[section], size, self.clock))
            return self._bulk_loads[-1]

    def load(self, rows: Rows, section: Section = "rows") -> None:
        """Upserts records with whichever slots, counts and ages they have."""
        with self._lock:
            store = self._stores[section]
            for name, values in {"values": rows.values, **rows.slots}.items():
                if values.shape != (len(rows), store.dim):
                    raise ValueError(
                        f"Expected {name} of shape {(len(rows), store.dim)}. Received: {values.shape}"
                    )
            rows = self.without_padding(rows)
            keys = for_kernels(rows.keys, np.int64)
            counts, waiting = rows.counts, self._stores["waiting"]
            if section == "rows" and len(waiting):
                counts = waiting.counts(keys) + store.counts(keys) if counts is None else counts
                waiting.remove_keys(keys)
            store.write(Rows(keys, rows.values, rows.slots, counts, rows.ages), self.clock)
            if self.fault is None:  # a chain of increments may pass through larger states than it ends in
                self._after_writes()

    def without_padding(self, rows: Rows) -> Rows:
        """Under `mask_zero`, key 0 is never stored."""
        return rows[rows.keys != 0] if self.mask_zero and not rows.keys.all() else rows

    def unload(self, keys: Keys, section: Section = "rows") -> int:
        """Removes keys from one section, and returns how many it had."""
        with self._lock:
            return self._stores[section].remove_keys(for_kernels(keys, np.int64))

    def bounds(self) -> dict[Section, tuple[int, int]]:
        """The size and the limit of each section that `max_rows` bounds."""
        if self.max_rows is None:
            return {}
        limits: dict[Section, int] = {"rows": self.max_rows, "waiting": _WAITING_PER_ROW * self.max_rows}
        return {section: (len(self._stores[section]), limit) for section, limit in limits.items()}

    def oldest(self, section: Section, count: int) -> Ints:
        """The ranks of the `count` least recently updated records, in order."""
        with self._lock:
            store = self._stores[section]
            return ranks(store, self._oldest[section].first(store, count))

    def drop_oldest(self, section: Section, count: int) -> None:
        if count > 0:
            with self._lock:
                store = self._stores[section]
                store.remove_rows(self._oldest[section].first(store, count))

    def _new_store(self, section: Section) -> Store:
        zeros = np.zeros((1, 0 if section == "waiting" else self.dim), np.float32)
        return Store(self._pool if section == "rows" else zeros, self._epoch)

    def _after_writes(self) -> None:
        for queue in self._oldest.values():
            queue.forget()
        self._trim()

    def _trim(self) -> None:
        if self.num_workers == 1:
            for section, (size, limit) in self.bounds().items():
                self.drop_oldest(section, size - limit)

    def _wait_for_snapshot(self) -> None:
        self._lock.wait_for(lambda: self._snapshot is None)

    def _close(self, snapshot: Snapshot) -> None:
        with self._lock:
            if snapshot is self._snapshot:
                for section in snapshot.sections.values():
                    section.release()
                self._snapshot = None
                self._lock.notify_all()
