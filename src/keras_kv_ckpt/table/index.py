"""The index from keys to rows, which doubles in place and a little at a time."""

import secrets

import numpy as np

from keras_kv_ckpt.table.kernels import index as kernels
from keras_kv_ckpt.table.kernels.layout import CURSOR, SEED, SHIFT, SIZE
from keras_kv_ckpt.table.memory import GrowingArray
from keras_kv_ckpt.table.rows import Ints

_TAG_BITS = 32
_MAX_LOAD = 0.75
_MOVES_PER_INSERT = 16  # so the cells that have not moved yet fill up by 1/16 at most
_PIECE = 1 << 15


class Index:
    """Homes are in the order of their tags, so doubling moves each cell from `p` to about `2 * p`.

    That runs from the top down, behind a cursor, as keys are inserted. No step pays for all of it.
    """

    def __init__(self, state: Ints) -> None:
        self._state = state
        self._memory = GrowingArray((), np.int64)
        state[SEED] = secrets.randbits(63)
        self._resize(4)

    def reserve(self, incoming: int) -> None:
        """Makes room for `incoming` more keys."""
        size = int(self._state[SIZE])
        while size + incoming > _MAX_LOAD * len(self.cells):
            if size == 0:
                self._state[CURSOR] = 0
                self._resize(int(incoming / _MAX_LOAD).bit_length())
                self._memory.touch(0, len(self.cells))
            else:
                self._advance(len(self.cells))
                self._resize(len(self.cells).bit_length())
                self._state[CURSOR] = 1 << _TAG_BITS
                self._move(*kernels.widen_to_gaps(self.cells, 0, 0))  # cells that had wrapped around
        self._advance(_MOVES_PER_INSERT * incoming)

    def clear(self) -> None:
        self.cells[:] = self._state[CURSOR] = 0

    def _resize(self, bits: int) -> None:
        self.cells = self._memory.array[:0].copy()  # drop the view, so that the memory can move
        try:
            self._memory.reserve(1 << bits)
        finally:
            self.cells = self._memory.array
        self._state[SHIFT] = _TAG_BITS - bits

    def _advance(self, cells: int) -> None:
        old_shift = int(self._state[SHIFT]) + 1
        while cells > 0 and (cursor := int(self._state[CURSOR]) >> old_shift):
            start, stop = kernels.widen_to_gaps(self.cells, max(cursor - _PIECE, 0), cursor)
            self._state[CURSOR] = start << old_shift
            self._move(start, stop)
            cells -= _PIECE

    def _move(self, start: int, stop: int) -> None:
        lifted = self.cells[start:stop].copy()
        self.cells[start:stop] = 0
        self._memory.touch(2 * start, 2 * stop)
        kernels.place(self.cells, self._state, lifted)
