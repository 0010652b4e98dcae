"""The gradient of a table for one batch: one summed row for each distinct key."""

import secrets
from typing import NamedTuple

import numpy as np

from keras_kv_ckpt.table.kernels import duplicates
from keras_kv_ckpt.table.memory import aligned_empty
from keras_kv_ckpt.table.rows import Floats, Ints, Keys

_SEED = secrets.randbits(63)
_IN_ORDER = np.empty(0, np.int64)


class Distinct(NamedTuple):
    """The distinct `keys` of a batch, how often each occurs, and where among them each id is."""

    keys: Keys
    counts: Ints
    places: Ints

    @staticmethod
    def of(keys: Keys) -> "Distinct":
        seen = np.zeros(1 << (3 * len(keys) // 2).bit_length(), np.int32)
        distinct, counts, places = np.empty((3, len(keys)), np.int64)
        size = duplicates.find_distinct(keys, _SEED, seen, distinct, counts, places)
        return Distinct(distinct[:size], counts[:size], places)


class Gradient(NamedTuple):
    keys: Keys
    sums: Floats
    counts: Ints

    @staticmethod
    def of(distinct: Distinct, rows: Floats, sources: Ints | None = None) -> "Gradient":
        """Sums `rows`, which has one for each id, or one for each id at `rows[sources]`."""
        sums = aligned_empty((len(distinct.keys), rows.shape[1]))
        sums.fill(0)
        duplicates.sum_rows(distinct.places, rows, _IN_ORDER if sources is None else sources, sums)
        return Gradient(distinct.keys, sums, distinct.counts)

    def select(self, which: np.typing.NDArray[np.bool_]) -> "Gradient":
        return Gradient(self.keys[which], self.sums.compress(which, axis=0), self.counts[which])

    def squared_norm(self) -> float:
        return float(np.einsum("ij,ij->i", self.sums, self.sums).sum(dtype=np.float64))
