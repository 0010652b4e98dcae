"""Arrays that start on a cache line, and grow without copying where the system allows."""

import contextlib
import ctypes
import math
import mmap
import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from keras_kv_ckpt.table import parallel

_ALIGNMENT = 64
_MAP_FROM = 1 << 18
_HUGE_PAGE = 2 << 20
_MAX_AHEAD = 16 << 20
_MADV_POPULATE_WRITE = 23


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
        if self._mapping is None:
            return
        stride, address = self.array.strides[0], self.array.__array_interface__["data"][0]
        first = max(start * stride, self._touched) // mmap.PAGESIZE * mmap.PAGESIZE
        last = min(stop * stride, first + _MAX_AHEAD, len(self._mapping))
        if last - first >= _MAP_FROM // 4:
            self._touched = last
            parallel.in_background(lambda: _populate(address + first, last - first))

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


def _populate(address: int, size: int) -> None:
    """Changes no byte, so it is harmless if the mapping has moved. `mmap.madvise` would hold the GIL."""
    madvise = ctypes.CDLL(None).madvise
    for offset in range(0, size, _HUGE_PAGE):
        length = min(_HUGE_PAGE, size - offset)
        madvise(ctypes.c_void_p(address + offset), ctypes.c_size_t(length), _MADV_POPULATE_WRITE)
