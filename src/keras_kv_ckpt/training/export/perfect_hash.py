"""An index of fixed keys that finds each with one probe, so that a few gathers can search it.

A key hashes to a group of about two. Each group has a factor, found by trial, that sends its keys to places
which no other key has. The place holds the key's position.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keras_kv_ckpt.table.kernels.compiling import Array, helper, kernel
from keras_kv_ckpt.table.rows import Keys

_HALF = np.uint64(1 << 32)
_TRIALS = 4096


class PerfectHash(NamedTuple):
    """Key `k` can only be at `positions[scatter(k, factors[scatter(k, group_factor, ...)], ...)]`."""

    group_factor: np.uint64
    factors: NDArray[np.uint64]
    positions: NDArray[np.int32]


def scatter(bits: Any, factor: Any, size: Any) -> Any:
    """A number below `size`. All uint64, in numba or TensorFlow, whose tensors have no `>>`."""
    return (bits ^ factor) * factor // _HALF * size // _HALF


def build(keys: Keys) -> PerfectHash:
    """The index of distinct keys."""
    groups, places = len(keys) // 2 + 1, len(keys) * 5 // 4 + 8
    random = np.random.default_rng(0)
    while True:  # again only if the keys have a pattern that crowds them under this group factor
        trials = random.integers(0, 2**64, _TRIALS, np.uint64) | np.uint64(1)
        index = PerfectHash(trials[0], np.ones(groups, np.uint64), np.zeros(places, np.int32))
        starts, members = np.zeros(groups + 1, np.int32), np.empty(len(keys), np.int32)
        _group(keys.view(np.uint64), index.group_factor, starts, members)
        taken, sizes = np.zeros(places // 8 + 1, np.uint8), np.diff(starts)
        # Large groups go first, while most places are free.
        if all(
            _place(keys.view(np.uint64), starts, members, size, trials[1:], taken, *index[1:])
            for size in np.flatnonzero(np.bincount(sizes))[::-1]
        ):
            return index


_scatter = helper(scatter)


@kernel
def _group(bits: Array, factor: np.uint64, starts: Array, members: Array) -> None:
    """Lists the positions of each group's keys in `members`, from `starts[group]` on."""
    groups = np.uint64(len(starts) - 1)
    for key in bits:
        starts[_scatter(key, factor, groups)] += 1
    for group in range(1, len(starts)):
        starts[group] += starts[group - 1]
    for position in range(len(bits)):
        its = _scatter(bits[position], factor, groups)
        starts[its] -= 1
        members[starts[its]] = position


@helper
def _flip(taken: Array, place: Any) -> bool:
    """Flips the bit of `place`, and returns whether it is now set."""
    byte, bit = np.int64(place) >> 3, 1 << (np.int64(place) & 7)
    taken[byte] ^= bit
    return bool(taken[byte] & bit)


@helper
def _claim(bits: Array, group: Array, factor: np.uint64, places: np.uint64, taken: Array) -> bool:
    """Takes the places of all the keys of a group, or of none."""
    for i in range(len(group)):
        if not _flip(taken, _scatter(bits[group[i]], factor, places)):
            for j in range(i + 1):
                _flip(taken, _scatter(bits[group[j]], factor, places))
            return False
    return True


@kernel
def _place(
    bits: Array,
    starts: Array,
    members: Array,
    size: int,
    trials: Array,
    taken: Array,
    factors: Array,
    positions: Array,
) -> bool:
    """Finds a factor for each group of `size` keys, and returns whether it could."""
    places = np.uint64(len(positions))
    for number in range(len(factors)):
        group = members[starts[number] : starts[number + 1]]
        if len(group) != size:
            continue
        trial = 0
        while not _claim(bits, group, trials[trial], places, taken):
            trial += 1
            if trial == len(trials):
                return False
        factors[number] = trials[trial]
        for position in group:
            positions[_scatter(bits[position], trials[trial], places)] = position
    return True
