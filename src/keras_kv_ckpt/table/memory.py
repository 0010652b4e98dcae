"""Arrays that start on a cache line, and grow without copying where the system allows."""

import contextlib
import math
import mmap
import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_ALIGNMENT = 64
_MAP_FROM = 1 << 18
_HUGE_PAGE = 2 << 20


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """`np.empty`, aligned so that rows do not straddle cache lines and TensorFlow needs no copy."""
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.__array_interface__["data"][0] % _ALIGNMENT)


class GrowingArray:
    """Zeros, with room for more rows on request. `array` is another object after `reserve`."""

    def __init__(self, row_shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.array: NDArray[Any] = np.zeros((0, *row_shape), dtype)
        self._mapping: mmap.mmap | None = None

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
