"""Arrays that grow without copying, where the system allows."""

import functools
import math
import mmap
import os
import sys
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from keras_kv_ckpt.table import parallel
from keras_kv_ckpt.table.aligned import HUGE_PAGE, advise_huge_pages, aligned_empty, private_mapping
from keras_kv_ckpt.table.kernels.pages import touch_pages

_MAP_FROM = 1 << 18

_mapped: weakref.WeakSet["GrowingArray"] = weakref.WeakSet()


def for_kernels(array: ArrayLike, dtype: DTypeLike) -> NDArray[Any]:
    """The one layout that kernels are compiled for. Even a read-only array would compile them anew."""
    return np.require(array, dtype, ["C_CONTIGUOUS", "WRITEABLE", "ALIGNED"])


def keep_temporaries() -> None:
    """Keeps glibc from giving a step's buffers back to the system, only to fault them in at the next.

    It keeps twice the largest block that has been freed, up to 64 MiB. So free one, without touching it.
    """
    np.empty(31 << 20, np.uint8)


class GrowingArray:
    """Zeros, with room for more rows on request. `array` is another object after `reserve`."""

    def __init__(self, row_shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.array: NDArray[Any] = np.zeros((0, *row_shape), dtype)
        self._mapping: mmap.mmap | None = None
        self._touched = 0
        self._in_place = threading.Lock()  # held while the mapping must not move

    def reserve(self, rows: int) -> None:
        shape, dtype = (rows, *self.array.shape[1:]), self.array.dtype
        size = math.prod(shape) * dtype.itemsize
        if sys.platform == "linux" and size >= _MAP_FROM:
            self._map(shape, size)
        else:
            grown = aligned_empty(shape, dtype)
            grown[: len(self.array)] = self.array
            grown[len(self.array) :] = 0
            self.array = grown

    def touch(self, start: int, stop: int) -> None:
        """Has the system hand out these rows' pages. One that is read first would be handed out twice."""
        if self._mapping is not None:
            self._touch_bytes(start * self.array.strides[0], stop * self.array.strides[0])

    def touch_ahead(self, start: int, stop: int) -> None:
        """`touch`, in another thread. It can cost many times more than filling the pages with rows."""
        if self._mapping is None:
            return
        stride = self.array.strides[0]
        piece = min(max(start * stride // 4, _MAP_FROM), HUGE_PAGE)
        for first in range(max(start * stride, self._touched), stop * stride, piece):
            self._touched = min(first + piece, len(self._mapping))
            parallel.in_background(functools.partial(self._touch_bytes, first, self._touched))

    def _touch_bytes(self, first: int, last: int) -> None:
        assert self._mapping is not None
        with self._in_place:
            touch_pages(np.frombuffer(self._mapping, np.uint8)[first:last], mmap.PAGESIZE)

    def _map(self, shape: tuple[int, ...], size: int) -> None:
        dtype, huge = self.array.dtype, size >= 2 * HUGE_PAGE
        if huge:
            size += -size % HUGE_PAGE
        if not self._remap(size):
            mapping = private_mapping(size)
            mapping.write(self.array.reshape(-1).data)
            self._mapping = mapping
            _mapped.add(self)
        assert self._mapping is not None
        if huge:
            advise_huge_pages(self._mapping)
        self.array = _view(self._mapping, shape, dtype)

    def _remap(self, size: int) -> bool:
        """Moves the pages to a larger mapping, unless there is none or someone still has a view of it."""
        if self._mapping is None:
            return False
        shape, dtype = self.array.shape, self.array.dtype
        del self.array
        try:
            with self._in_place:
                self._mapping.resize(size)
        except BufferError:
            return False
        finally:
            self.array = _view(self._mapping, shape, dtype)
        return True


def _view(mapping: mmap.mmap, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.frombuffer(mapping, dtype, math.prod(shape)).reshape(shape)


def _renew_locks() -> None:
    """A child has none of the threads that may have held them."""
    for array in _mapped:
        array._in_place = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
