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
    """The keys of a batch, by first occurrence.

    Attributes:
        guesses: The row that each key had at its lookup, if that is known.
        places: Where among the keys each id is.
        order: `order[starts[i]:stops[i]]` is where among the ids `keys[i]` is.
    """

    keys: Keys
    counts: Ints
    guesses: Ints | None
    starts: Ints
    stops: Ints
    places: Ints
    order: Ints

    @staticmethod
    def of(ids: Keys, found: Ints | None = None) -> "Distinct":
        """`found` is the row that each id had at its lookup."""
        seen, parts = np.empty(1 << (2 * len(ids)).bit_length(), np.int32), np.empty((7, len(ids)), np.int64)
        size = duplicates.find_distinct(ids, _SEED, seen, ids if found is None else found, parts)
        keys, counts, guesses, starts, stops = parts[:5, :size]
        return Distinct(keys, counts, None if found is None else guesses, starts, stops, parts[5], parts[6])


class Gradient(NamedTuple):
    """That of `keys[i]` is the sum of `rows[order[starts[i]:stops[i]]]`, which updates form as they go."""

    keys: Keys
    counts: Ints
    guesses: Ints | None
    starts: Ints
    stops: Ints
    order: Ints
    rows: Floats

    @staticmethod
    def of(distinct: Distinct, rows: Floats, sources: Ints | None = None) -> "Gradient":
        """`rows` has one row for each id, or one for each id at `rows[sources]`."""
        keys, counts, guesses, starts, stops, _, order = distinct
        return Gradient(
            keys, counts, guesses, starts, stops, order if sources is None else sources[order], rows
        )

    @staticmethod
    def summed(keys: Keys, counts: Ints, sums: Floats) -> "Gradient":
        order = np.arange(len(keys))
        return Gradient(keys, counts, None, order, order + 1, order, sums)

    def select(self, which: Mask | Ints) -> "Gradient":
        return self._replace(
            keys=self.keys[which],
            counts=self.counts[which],
            guesses=None if self.guesses is None else self.guesses[which],
            starts=self.starts[which],
            stops=self.stops[which],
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
