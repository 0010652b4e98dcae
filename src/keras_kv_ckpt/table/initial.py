"""The row of a key that has none: a pure function of the key and of the table's pool."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from keras_kv_ckpt.table.keys import mix
from keras_kv_ckpt.table.rows import Floats, Keys

_POOL_VALUES = 1 << 14  # small enough to stay in the processor's cache
_OFFSET = np.uint64(0x9E3779B97F4A7C15)  # `mix` maps 0 to 0, which would give key 0 a whole pool row
_HALF = np.uint64(32)


def pool_rows(dim: int) -> int:
    """How many rows a new table draws from its initializer."""
    return min(max(_POOL_VALUES // dim, 256), 4096)


def column_factors(dim: int) -> NDArray[np.uint64]:
    """One odd multiplier for each column."""
    factors: NDArray[np.uint64] = mix(np.arange(1, dim + 1, dtype=np.uint64)) | np.uint64(1)
    return factors


def pool_seed(key_bits: Any) -> Any:
    return key_bits ^ _OFFSET


def pool_row(mixed_seed: Any, factor: Any, rows: Any) -> Any:
    """Which of the pool's `rows` a column comes from. All uint64, in numpy, numba or an export's graph."""
    return (mixed_seed * factor >> _HALF) * rows >> _HALF


def initial_rows(keys: Keys, pool: Floats) -> Floats:
    """The rows that `keys`, of shape `(n,)`, have before their first update."""
    rows, dim = pool.shape
    chosen = pool_row(mix(pool_seed(keys.view(np.uint64)))[:, None], column_factors(dim), np.uint64(rows))
    return np.take_along_axis(pool, chosen.view(np.int64), axis=0)
