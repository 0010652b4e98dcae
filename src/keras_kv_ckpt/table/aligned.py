"""Arrays that start where the processor, TensorFlow or a disk wants them to."""

import contextlib
import math
import mmap
import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

PAGE = 4096
_HUGE_PAGE = 2 << 20


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike = np.float32, alignment: int = 64) -> NDArray[Any]:
    """`np.empty`, aligned. By default, rows do not straddle cache lines and TensorFlow needs no copy."""
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + alignment, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.__array_interface__["data"][0] % alignment)


def disk_buffer(size: int) -> NDArray[np.uint8]:
    """Bytes that start on a page. Many are in huge pages, which a disk takes in fewer pieces, and faster."""
    if sys.platform == "linux" and size >= _HUGE_PAGE:
        mapping = mmap.mmap(-1, size + -size % _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(OSError):  # a kernel without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
        data = np.frombuffer(mapping, np.uint8, size)
        data[::PAGE] = 0  # a first touch is slow, and later on, training may have to wait for it
        return data
    return aligned_empty((size,), np.uint8, PAGE)
