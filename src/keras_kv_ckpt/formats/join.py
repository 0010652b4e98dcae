"""Puts a table's rows together with its slots and increments, which were saved apart from it.

Most often every slot has the table's keys in the table's order, and the files are just read side by side.
Otherwise each variable is sorted by hash in a temporary file, and joined a few buckets at a time.
"""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from keras_kv_ckpt.checkpoint.base import Share
from keras_kv_ckpt.checkpoint.parallel import ordered_map
from keras_kv_ckpt.checkpoint.shard import Layout
from keras_kv_ckpt.checkpoint.spill import WINDOW_BYTES, Spill
from keras_kv_ckpt.formats.arrays import ArrayPart, Part
from keras_kv_ckpt.formats.duplicates import keys_of, refuse_repeats, require_unique, spill_keys
from keras_kv_ckpt.formats.table import Layers, Table, parts_of
from keras_kv_ckpt.table.keys import BUCKETS, hashes_of, windows
from keras_kv_ckpt.table.rows import Floats, Keys, Rows, chunk_rows


def is_aligned(table: Table) -> bool:
    """Whether there are no increments, and row `i` of each slot's part belongs to row `i` of the table's."""
    if table.has_increments:
        return False
    own = table.rows[0]
    return all(
        len(layers[0]) == len(own) and all(map(_have_same_keys, own, layers[0]))
        for layers in table.slots.values()
    )


def read_aligned(table: Table, share: Share) -> Iterator[Rows]:
    size = chunk_rows(table.dim, len(table.slots) + len(table.inline_slots))
    for number, part in enumerate(table.rows[0]):
        slots = {name: layers[0][number].read_values(size) for name, layers in table.slots.items()}
        for rows in part.read_rows(size):
            beside = {name: next(values) for name, values in slots.items()}
            yield share.select(replace(rows, slots={**rows.slots, **beside}))


def read_variable(layers: Layers, layout: Layout, share: Share) -> Iterator[Rows]:
    """The share's rows of a table or of one slot, as they were saved."""
    size = chunk_rows(layout.dim, len(layout.slots))
    return (share.select(rows) for part in parts_of(layers) for rows in part.read_rows(size))


def read_ahead(chunks: Iterator[Rows]) -> Iterator[Rows]:
    """`chunks`, each read by another thread while the caller works on the one before."""
    with ThreadPoolExecutor(1, thread_name_prefix="kv-read") as pool:
        coming = pool.submit(next, chunks, None)
        while (rows := coming.result()) is not None:
            coming = pool.submit(next, chunks, None)
            yield rows


class Join:
    """A table's rows and slots, sorted by hash."""

    def __init__(self, rows: "_Sorted", slots: Mapping[str, "_Sorted"], initial: Mapping[str, float]) -> None:
        self._rows, self._slots, self._initial = rows, slots, initial

    def read(self, buckets: range) -> Rows:
        rows = self._rows.read(buckets)
        slots = {name: self._slot(name, buckets, rows.keys) for name in self._slots}
        return replace(rows, slots={**rows.slots, **slots})

    def chunks(self) -> Iterator[Rows]:
        nbytes = sum(each.spill.nbytes for each in (self._rows, *self._slots.values()))
        return ordered_map(self.read, windows(range(BUCKETS), nbytes, WINDOW_BYTES), threads=2)

    def _slot(self, name: str, buckets: range, keys: Keys) -> Floats:
        slot = self._slots[name].read(buckets)
        if np.array_equal(keys, slot.keys):
            return slot.values
        # Keys that the slot lacks get an added last row. Keys that only the slot has are dropped.
        filler = np.full((1, slot.values.shape[1]), self._initial[name], np.float32)
        places = np.searchsorted(hashes_of(slot.keys), hashes_of(keys))
        sources = np.where(np.append(slot.keys, 0)[places] == keys, places, len(slot))
        return np.concatenate([slot.values, filler]).take(sources, axis=0)


@contextmanager
def joined(table: Table, share: Share, initial: Mapping[str, float], aligned: bool = False) -> Iterator[Join]:
    """If the table is known to be `aligned`, its slots are sorted along with its rows."""
    with ExitStack() as stack:

        def sort(
            layers: Layers, slots: tuple[str, ...] = (), chunks: Iterator[Rows] | None = None
        ) -> _Sorted:
            variable = _Sorted(layers, Layout(table.dim, slots), share, chunks)
            stack.enter_context(variable.spill)
            return variable

        if aligned:
            yield Join(
                sort(table.rows, (*table.inline_slots, *table.slots), read_aligned(table, share)), {}, {}
            )
        else:
            rows = sort(table.rows, table.inline_slots)
            yield Join(rows, {name: sort(layers) for name, layers in table.slots.items()}, initial)


def read_waiting(table: Table, share: Share) -> Iterator[Rows]:
    """The full save's waiting keys, less those that an increment has admitted since."""
    waiting = _Sorted([table.waiting], Layout(), share)
    with waiting.spill, spill_keys(keys_of(list(parts_of(table.rows[1:])))) as admitted:
        for window in windows(range(BUCKETS), waiting.spill.nbytes + admitted.nbytes, WINDOW_BYTES // 4):
            rows = waiting.read(window)
            yield rows[~np.isin(rows.keys, admitted.read(window).keys)]


class _Sorted:
    """The share's rows of a table or slot, sorted by hash. By default, `chunks` are those of `layers`."""

    def __init__(
        self, layers: Layers, layout: Layout, share: Share, chunks: Iterator[Rows] | None = None
    ) -> None:
        self._layers = layers
        for layer in layers if len(layers) > 1 else ():
            require_unique(layer, share)  # once merged, a duplicate would pass for an update
        self.spill = Spill(read_ahead(chunks or read_variable(layers, layout, share)), layout)

    def read(self, buckets: range) -> Rows:
        """The newest row of each key."""
        rows = self.spill.read(buckets)
        if len(self._layers) == 1:
            refuse_repeats(self._layers[0], rows.keys)
            return rows
        is_last = np.ones(len(rows), bool)
        is_last[:-1] = rows.keys[:-1] != rows.keys[1:]
        return rows[is_last]


def _have_same_keys(first: Part, second: Part) -> bool:
    if first.size != second.size:
        return False
    if isinstance(first, ArrayPart) and isinstance(second, ArrayPart) and first.keys == second.keys:
        return True
    return all(map(np.array_equal, keys_of([first]), keys_of([second])))
