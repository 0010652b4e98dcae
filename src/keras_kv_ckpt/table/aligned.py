"""Arrays that start where the processor, TensorFlow or a disk wants them to."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike = np.float32, alignment: int = 64) -> NDArray[Any]:
    """`np.empty`, aligned. By default, rows do not straddle cache lines and TensorFlow needs no copy."""
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + alignment, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.__array_interface__["data"][0] % alignment)
