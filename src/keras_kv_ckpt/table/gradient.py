"""The distinct keys of a batch, and their gradient."""

import secrets
from typing import NamedTuple

import numpy as np

from keras_kv_ckpt.table import parallel
from keras_kv_ckpt.table.aligned import aligned_empty
from keras_kv_ckpt.table.kernels import duplicates
from keras_kv_ckpt.table.rows import Floats, Ints, Keys, Mask

_SEED = secrets.randbits(63)


class Distinct(NamedTuple):
    """The distinct `keys` of a batch, how often each occurs, and where among them each id is."""

    keys: Keys
    counts: Ints
    places: Ints

    @staticmethod
    def of(ids: Keys) -> "Distinct":
        seen = np.zeros(1 << (2 * len(ids)).bit_length(), np.int32)
        keys, counts, places = np.empty((3, len(ids) + 1), np.int64)
        size = duplicates.find_distinct(ids, _SEED, seen, keys, counts, places)
        return Distinct(keys[:size], counts[:size], places[:-1])

    def describes(self, ids: Keys) -> bool:
        return len(ids) == len(self.places) and duplicates.describes(self.keys, self.places, ids)


class Gradient(NamedTuple):
    """That of `keys[i]` is the sum of `rows[order[starts[i]:stops[i]]]`, which updates form as they go."""

    keys: Keys
    counts: Ints
    starts: Ints
    stops: Ints
    order: Ints
    rows: Floats

    @staticmethod
    def of(distinct: Distinct, rows: Floats, sources: Ints | None = None) -> "Gradient":
        """`rows` has one row for each id, or one for each id at `rows[sources]`."""
        starts, stops = np.empty((2, len(distinct.keys)), np.int64)
        order = np.empty(len(distinct.places), np.int64)
        duplicates.group(distinct.places, distinct.counts, starts, stops, order)
        return Gradient(
            distinct.keys, distinct.counts, starts, stops, order if sources is None else sources[order], rows
        )

    @staticmethod
    def summed(keys: Keys, counts: Ints, sums: Floats) -> "Gradient":
        order = np.arange(len(keys))
        return Gradient(keys, counts, order, order + 1, order, sums)

    def select(self, which: Mask | Ints) -> "Gradient":
        return Gradient(
            self.keys[which], self.counts[which], self.starts[which], self.stops[which], self.order, self.rows
        )

    def sums(self) -> Floats:
        sums = aligned_empty((len(self.keys), self.rows.shape[1]))

        def add_up(start: int, stop: int) -> None:
            duplicates.sum_rows(
                self.starts[start:stop], self.stops[start:stop], self.order, self.rows, sums[start:stop]
            )

        parallel.in_ranges(add_up, len(sums), 2 * sums.shape[1])
        return sums

    def squared_norm(self) -> float:
        sums = self.sums()
        return float(np.einsum("ij,ij->i", sums, sums).sum(dtype=np.float64))
