"""Storage for records: one growing array for the keys' bookkeeping, the values, and each slot."""

from typing import cast

import numpy as np

from keras_kv_ckpt.table.kernels.layout import MAX_SLOTS, META_WIDTH, Columns
from keras_kv_ckpt.table.memory import GrowingArray

_MAX_AHEAD = 4 << 20  # values


class Records:
    def __init__(self, dim: int, slots: int) -> None:
        self._dim = dim
        self._arrays = [GrowingArray((META_WIDTH,), np.int64)]
        self._arrays += [self._new_column(used=i <= slots) for i in range(1 + MAX_SLOTS)]
        self._capacity = 0
        self._publish()

    def reserve(self, rows: int) -> None:
        if rows <= self._capacity:
            return
        capacity = max(rows, self._capacity * 3 // 2)
        del self.columns  # views would keep the memory from moving
        try:
            for array in self._arrays:
                if len(array.array) < capacity:
                    array.reserve(capacity)
            self._capacity = capacity
        finally:
            self._publish()

    def prepare(self, used: int, incoming: int) -> None:
        """Has another thread touch the memory that two more batches of this size would need."""
        expected = used + min(2 * incoming, _MAX_AHEAD // max(self._dim, META_WIDTH))
        self.reserve(expected)
        for array in self._arrays:
            array.touch_ahead(used, expected)

    def arrange_slots(self, sources: list[int | None]) -> None:
        """Makes slot `i` the former slot `sources[i]`, or zeros for `None`, and drops the others."""
        slots = [self._new_column(True) if i is None else self._arrays[2 + i] for i in sources]
        slots += [self._new_column(False) for _ in range(MAX_SLOTS - len(sources))]
        for slot in slots:
            if len(slot.array) < self._capacity:
                slot.reserve(self._capacity)
        self._arrays[2:] = slots
        self._publish()

    def _new_column(self, used: bool) -> GrowingArray:
        return GrowingArray((self._dim if used else 0,), np.float32)

    def _publish(self) -> None:
        self.columns = cast(Columns, tuple(array.array for array in self._arrays))
