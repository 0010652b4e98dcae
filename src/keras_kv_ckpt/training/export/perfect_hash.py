"""Gives each of a fixed set of keys a place of its own, which one gather finds.

A key hashes to a group of about two. Each group has a pilot, found by trial, that sends its keys to places
which no other key has. Pilots take a byte per key, so they tend to stay in the processor's cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keras_kv_ckpt.table import initial
from keras_kv_ckpt.table.kernels.compiling import Array, helper, kernel
from keras_kv_ckpt.table.keys import mix
from keras_kv_ckpt.table.rows import Ints, Keys

_ONE = np.uint64(1)
_PILOT_TO_FACTOR = np.uint64(0xD1342543DE82EF95)  # odd, as pilots are, so a factor loses no bit of a hash
_MAX_PILOT = 2**15 - 1
_KEYS_PER_SPARE_PLACE = 32

scatter = initial.pool_row
"""`scatter(hashed, factor, size)` is a number below `size`."""


class PerfectHash(NamedTuple):
    """Places from 0 to below `size`. Any other key than those that it was built for gets one of them too."""

    seed: np.uint64
    pilots: NDArray[np.int16]
    size: int

    def places(self, keys: Keys) -> Ints:
        def pilots_at(groups: NDArray[np.uint64]) -> NDArray[np.uint64]:
            return self.pilots.take(groups.view(np.int64)).astype(np.uint64)

        places: Ints = self.place_bits(keys.view(np.uint64), pilots_at).view(np.int64)
        return places

    def place_bits(self, bits: Any, pilots_at: Callable[[Any], Any]) -> Any:
        """`places` on uint64, in numpy or an export's graph."""
        hashed = mix(bits ^ self.seed)
        pilots = pilots_at(scatter(hashed, _ONE, np.uint64(len(self.pilots))))
        return scatter(hashed, pilots * _PILOT_TO_FACTOR, np.uint64(self.size))


def build(keys: Keys) -> PerfectHash:
    """The places of distinct keys."""
    groups, size = len(keys) // 2 + 1, len(keys) + len(keys) // _KEYS_PER_SPARE_PLACE + 8
    random = np.random.default_rng(0)
    while True:  # again only if the keys have a pattern that crowds them under this seed
        index = PerfectHash(random.integers(0, 2**64, dtype=np.uint64), np.ones(groups, np.int16), size)
        if _find_pilots(keys, index):
            return index


def _find_pilots(keys: Keys, index: PerfectHash) -> bool:
    hashes, sizes = np.empty(len(keys), np.uint64), np.zeros(len(index.pilots), np.int32)
    _hash(keys.view(np.uint64), index.seed, hashes)
    hashes.sort()  # and so by group
    _count(hashes, sizes)
    starts, taken = np.cumsum(sizes, dtype=np.int32) - sizes, np.zeros(index.size // 8 + 1, np.uint8)
    # Large groups go first, while most places are free.
    return all(
        _place(
            hashes, np.flatnonzero(sizes == size), size, starts, np.uint64(index.size), taken, index.pilots
        )
        for size in range(sizes.max(), 0, -1)
    )


_mix, _scatter = helper(mix), helper(scatter)


@kernel
def _hash(bits: Array, seed: np.uint64, hashes: Array) -> None:
    for i in range(len(bits)):
        hashes[i] = _mix(bits[i] ^ seed)


@kernel
def _count(hashes: Array, sizes: Array) -> None:
    for hashed in hashes:
        sizes[_scatter(hashed, _ONE, np.uint64(len(sizes)))] += 1


@helper
def _is_taken(taken: Array, place: Any) -> int:
    bit: int = taken[np.int64(place) >> 3] >> (np.int64(place) & 7) & 1
    return bit


@helper
def _flip(taken: Array, place: Any) -> None:
    taken[np.int64(place) >> 3] ^= 1 << (np.int64(place) & 7)


@helper
def _claim(group: Array, factor: np.uint64, places: np.uint64, taken: Array) -> bool:
    """Takes the places of all the keys of a group, or of none."""
    clashes = 0
    for hashed in group:  # most trials end here, and a branch for each key would be unpredictable
        clashes |= _is_taken(taken, _scatter(hashed, factor, places))
    if clashes:
        return False
    for i in range(len(group)):
        if _is_taken(taken, _scatter(group[i], factor, places)):  # by another key of the group
            for j in range(i):
                _flip(taken, _scatter(group[j], factor, places))
            return False
        _flip(taken, _scatter(group[i], factor, places))
    return True


@kernel
def _place(
    hashes: Array, groups: Array, size: int, starts: Array, places: np.uint64, taken: Array, pilots: Array
) -> bool:
    """Finds a pilot for each of `groups`, which have `size` keys, and returns whether it could."""
    for number in groups:
        group, pilot = hashes[starts[number] : starts[number] + size], 1
        while not _claim(group, np.uint64(pilot) * _PILOT_TO_FACTOR, places, taken):
            pilot += 2
            if pilot > _MAX_PILOT:
                return False
        pilots[number] = pilot
    return True
