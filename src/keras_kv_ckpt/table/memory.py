"""Arrays that start on a cache line, and grow without copying where the system allows."""

import contextlib
import math
import mmap
import sys
from concurrent.futures import Future, wait
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from keras_kv_ckpt.table import parallel
from keras_kv_ckpt.table.kernels.pages import touch_pages

_ALIGNMENT = 64
_MAP_FROM = 1 << 18
_HUGE_PAGE = 2 << 20
_PATIENCE = 1.0  # seconds to wait for `touch_ahead`, which never ends in a forked child
_MAX_AHEAD = 16 << 20


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """`np.empty`, aligned so that rows do not straddle cache lines and TensorFlow needs no copy."""
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.__array_interface__["data"][0] % _ALIGNMENT)


def for_kernels(array: ArrayLike, dtype: DTypeLike) -> NDArray[Any]:
    """The one layout that kernels are compiled for. Even a read-only array would compile them anew."""
    return np.require(array, dtype, ["C_CONTIGUOUS", "WRITEABLE", "ALIGNED"])


class GrowingArray:
    """Zeros, with room for more rows on request. `array` is another object after `reserve`."""

    def __init__(self, row_shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.array: NDArray[Any] = np.zeros((0, *row_shape), dtype)
        self._mapping: mmap.mmap | None = None
        self._touched = 0
        self._touching: Future[None] | None = None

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

    def touch_ahead(self, start: int, stop: int) -> None:
        """A page's first touch costs more than filling it with rows, on a virtual machine many times more."""
        if self._mapping is None or (self._touching is not None and not self._touching.done()):
            return
        stride = self.array.strides[0]
        first = max(start * stride, self._touched)
        last = min(stop * stride, first + _MAX_AHEAD, len(self._mapping))
        if last - first >= _MAP_FROM // 4:
            mapping, self._touched = self._mapping, last
            self._touching = parallel.in_background(
                lambda: touch_pages(np.frombuffer(mapping, np.uint8)[first:last], mmap.PAGESIZE)
            )

    def _map(self, shape: tuple[int, ...], size: int) -> None:
        dtype, huge = self.array.dtype, size >= 2 * _HUGE_PAGE
        if huge:
            size += -size % _HUGE_PAGE
        if not self._remap(size):
            mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            mapping.write(self.array.reshape(-1).data)
            self._mapping = mapping
        assert self._mapping is not None
        if huge:
            with contextlib.suppress(OSError):  # a kernel without huge pages
                self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self.array = _view(self._mapping, shape, dtype)

    def _remap(self, size: int) -> bool:
        """Moves the pages to a larger mapping, unless there is none or someone still has a view of it."""
        if self._mapping is None:
            return False
        if self._touching is not None and not self._touching.cancel():
            wait([self._touching], _PATIENCE)
        shape, dtype = self.array.shape, self.array.dtype
        del self.array
        try:
            self._mapping.resize(size)
        except BufferError:
            return False
        finally:
            self.array = _view(self._mapping, shape, dtype)
        return True


def _view(mapping: mmap.mmap, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.frombuffer(mapping, dtype, math.prod(shape)).reshape(shape)
