"""Puts a table's rows together with its slots and increments, which were saved apart from it.

Most often every slot has the table's keys in the table's order, and the files are just read side by side.
Otherwise each variable is grouped by bucket in a temporary file, and joined a few buckets at a time.
"""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from keras_kv_ckpt.checkpoint.base import Share
from keras_kv_ckpt.checkpoint.chain import windows
from keras_kv_ckpt.checkpoint.parallel import ordered_map
from keras_kv_ckpt.checkpoint.shard import Layout
from keras_kv_ckpt.checkpoint.spill import WINDOW_BYTES, Spill
from keras_kv_ckpt.formats.arrays import ArrayPart, Part
from keras_kv_ckpt.formats.duplicates import (
    duplicate_error,
    keys_of,
    require_unique,
    spill_keys,
)
from keras_kv_ckpt.formats.table import Layers, Table, parts_of
from keras_kv_ckpt.table.keys import BUCKETS
from keras_kv_ckpt.table.rows import Floats, Keys, Rows, chunk_rows


def is_aligned(table: Table) -> bool:
    """Whether there are no increments, and row `i` of each slot's part belongs to row `i` of the table's."""
    if any(len(layers) > 1 for layers in table.variables):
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


def read_ahead(chunks: Iterator[Rows]) -> Iterator[Rows]:
    """`chunks`, each read by another thread while the caller works on the one before."""
    with ThreadPoolExecutor(1, thread_name_prefix="kv-read") as pool:
        coming = pool.submit(next, chunks, None)
        while (rows := coming.result()) is not None:
            coming = pool.submit(next, chunks, None)
            yield rows


class Join:
    """A table's rows and slots, grouped by bucket."""

    def __init__(self, table: Table, variables: list["_Variable"], initial: Mapping[str, float]) -> None:
        self._rows, *slots = variables
        self._slots, self._initial = dict(zip(table.slots, slots, strict=True)), initial
        self.nbytes = sum(variable.spill.nbytes for variable in variables)

    def read(self, buckets: range) -> Rows:
        """The rows of `buckets`, in bucket order. Counts and ages that the table lacks are 0."""
        rows, order, keys = self._rows.read(buckets)
        slots = {name: self._slot(name, buckets, order, keys) for name in self._slots}
        return replace(rows, slots={**rows.slots, **slots})

    def chunks(self) -> Iterator[Rows]:
        for rows in ordered_map(
            self.read, windows(range(BUCKETS), self.nbytes, WINDOW_BYTES // 2), threads=2
        ):
            yield self._rows.without_blanks(rows)

    def _slot(self, name: str, buckets: range, order: NDArray[np.intp], keys: Keys) -> Floats:
        slot, slot_order, slot_keys = self._slots[name].read(buckets)
        sources = np.empty_like(order)
        if np.array_equal(keys, slot_keys):
            sources[order] = slot_order
            return slot.values.take(sources, axis=0)
        # Keys that the slot lacks get an added last row. Keys that only the slot has are dropped.
        filler = np.full((1, slot.values.shape[1]), self._initial[name], np.float32)
        places = np.searchsorted(slot_keys, keys)
        is_found = np.append(slot_keys, 0)[places] == keys
        sources[order] = np.where(is_found, np.append(slot_order, len(slot))[places], len(slot))
        return np.concatenate([slot.values, filler]).take(sources, axis=0)


@contextmanager
def joined(table: Table, share: Share, initial: Mapping[str, float]) -> Iterator[Join]:
    with ExitStack() as stack:

        def group(layers: Layers) -> _Variable:
            layout = Layout(table.dim, table.inline_slots if layers is table.rows else ())
            variable = _Variable(layers, layout, share)
            stack.enter_context(variable.spill)
            return variable

        yield Join(table, [group(layers) for layers in table.variables], initial)


def read_waiting(table: Table, share: Share) -> Iterator[Rows]:
    """The full save's waiting keys, less those that an increment has admitted since."""
    waiting = _Variable([table.waiting], Layout(), share)
    with waiting.spill, spill_keys(keys_of(list(parts_of(table.rows[1:])))) as admitted:
        for window in windows(range(BUCKETS), waiting.spill.nbytes + admitted.nbytes, WINDOW_BYTES // 4):
            rows, _, _ = waiting.read(window)
            yield waiting.without_blanks(rows[~np.isin(rows.keys, admitted.read(window).keys)])


class _Variable:
    """The share's rows of a table or slot, grouped by bucket."""

    def __init__(self, layers: Layers, layout: Layout, share: Share) -> None:
        self._layers = layers
        for layer in layers if len(layers) > 1 else ():
            require_unique(layer, share)  # once merged, a duplicate would pass for an update
        size = chunk_rows(layout.dim, len(layout.slots))
        chunks = (share.select(rows) for part in parts_of(layers) for rows in part.read_rows(size))
        first = next(chunks, layout.empty(0))
        self._has_counts, self._has_ages = first.counts is not None, first.ages is not None
        self.spill = Spill(read_ahead(chain([first], chunks)), layout)

    def read(self, buckets: range) -> tuple[Rows, NDArray[np.intp], Keys]:
        """The newest row of each key, the order that sorts them by key, and the keys in that order."""
        rows = self.spill.read(buckets)
        if len(self._layers) > 1:
            _, from_end = np.unique(rows.keys[::-1], return_index=True)
            rows = rows[np.sort(len(rows) - 1 - from_end)]
        order = np.argsort(rows.keys)
        keys = rows.keys[order]
        if len(repeated := np.flatnonzero(keys[1:] == keys[:-1])):
            raise duplicate_error(self._layers[0], int(keys[repeated[0]]))
        return rows, order, keys

    def without_blanks(self, rows: Rows) -> Rows:
        """Undoes the spill's zeros for counts and ages that were never saved."""
        counts, ages = rows.counts if self._has_counts else None, rows.ages if self._has_ages else None
        return replace(rows, counts=counts, ages=ages)


def _have_same_keys(first: Part, second: Part) -> bool:
    if first.size != second.size:
        return False
    if isinstance(first, ArrayPart) and isinstance(second, ArrayPart) and first.keys == second.keys:
        return True
    return all(map(np.array_equal, keys_of([first]), keys_of([second])))
