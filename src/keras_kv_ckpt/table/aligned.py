"""Arrays that start where the processor, TensorFlow or a disk wants them to."""

import contextlib
import math
import mmap
import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

PAGE = 4096
HUGE_PAGE = 2 << 20


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike = np.float32, alignment: int = 64) -> NDArray[Any]:
    """`np.empty`, aligned. By default, rows do not straddle cache lines and TensorFlow needs no copy."""
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + alignment, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.__array_interface__["data"][0] % alignment)


def disk_buffer(size: int) -> NDArray[np.uint8]:
    """Bytes that start on a page. Many are in huge pages, which a disk takes in fewer pieces, and faster."""
    if sys.platform == "linux" and size >= HUGE_PAGE:
        mapping = private_mapping(size + -size % HUGE_PAGE)
        advise_huge_pages(mapping)
        data = np.frombuffer(mapping, np.uint8, size)
        data[::PAGE] = 0  # a first touch is slow, and later on, training may have to wait for it
        return data
    return aligned_empty((size,), np.uint8, PAGE)


def private_mapping(size: int) -> mmap.mmap:
    """Zeros that a forked child does not share. For Linux only, as is `advise_huge_pages`."""
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def advise_huge_pages(mapping: mmap.mmap) -> None:
    with contextlib.suppress(OSError):  # a kernel without them
        mapping.madvise(mmap.MADV_HUGEPAGE)
