"""From ids to keys, and from keys to their bucket and owner. Checkpoints depend on all of it."""

from itertools import compress
from typing import Any

import farmhash
import numpy as np
from numpy.typing import ArrayLike, NDArray

from keras_kv_ckpt.table.rows import Ints, Keys

STRING_KEYS = 2**63 - 1
BUCKETS = 4096

Hashes = NDArray[np.uint64]

_KEYS_PER_BUCKET = np.uint64(2**64 // BUCKETS)
_SHIFTS = np.uint64(30), np.uint64(27), np.uint64(31)
_FACTORS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def mix(bits: Any) -> Any:
    """SplitMix64's finaliser on uint64, in numpy, numba or an export's graph."""
    bits = (bits ^ (bits >> _SHIFTS[0])) * _FACTORS[0]
    bits = (bits ^ (bits >> _SHIFTS[1])) * _FACTORS[1]
    return bits ^ (bits >> _SHIFTS[2])


def hashes_of(keys: Keys) -> Hashes:
    """No two keys have the same."""
    hashes: Hashes = mix(keys.view(np.uint64))
    return hashes


def bucket_of_hash(mixed: Any) -> Any:
    return mixed // _KEYS_PER_BUCKET


def owner_of_bucket(bucket: Any, num_workers: Any) -> Any:
    return bucket * num_workers // BUCKETS


def buckets_of(keys: Keys) -> Ints:
    buckets: Ints = bucket_of_hash(hashes_of(keys)).view(np.int64)
    return buckets


def owners_of(keys: Keys, num_workers: int) -> Ints:
    owners: Ints = owner_of_bucket(buckets_of(keys), num_workers)
    return owners


def owned_buckets(worker: int, num_workers: int) -> range:
    """The contiguous run of buckets whose owner is `worker`."""
    return range(-(-worker * BUCKETS // num_workers), -(-(worker + 1) * BUCKETS // num_workers))


def windows(buckets: range, amount: int, limit: int) -> list[range]:
    """Cuts `buckets` into runs that hold about `limit` each, of an `amount` spread over all buckets."""
    width = max(1, BUCKETS * limit // max(1, amount))
    return [buckets[start : start + width] for start in range(0, len(buckets), width)]


def as_keys(ids: ArrayLike, mask_zero: bool = False) -> Keys:
    """The int64 keys of integer or string ids, in the same shape. With `mask_zero`, `""` is key 0."""
    # Left alone, numpy rounds [-1, 2**63] to floats and strips trailing zero bytes from strings.
    array = np.asarray(ids, None if hasattr(ids, "__array__") else object)
    if array.dtype.kind in "iu" or array.size == 0:
        return np.asarray(array, np.int64, order="C")
    if array.dtype.kind not in "OSUT":
        raise TypeError(
            f"Ids must be integers or strings, because floats lose digits. Received: {array.dtype}"
        )
    return _keys_of_objects(array.ravel().tolist(), mask_zero).reshape(array.shape)


def _keys_of_objects(items: list[Any], mask_zero: bool) -> Keys:
    kinds = set(map(type, items))
    if kinds <= {str, bytes, np.str_}:
        return _keys_of_strings(items, mask_zero)
    if kinds <= {int, np.int64}:
        return _keys_of_integers(items)
    for item in items:
        if not isinstance(item, str | bytes | int | np.integer):
            raise _not_an_id(item)
    is_string = np.array([isinstance(item, str | bytes) for item in items])
    keys = np.empty(len(items), np.int64)
    keys[is_string] = _keys_of_strings(list(compress(items, is_string)), mask_zero)
    keys[~is_string] = _keys_of_integers(list(compress(items, ~is_string)))
    return keys


def _keys_of_strings(items: list[str | bytes], mask_zero: bool) -> Keys:
    """The same as `tf.strings.to_hash_bucket_fast`, which the layer uses. Text is hashed as UTF-8."""
    hashes = np.fromiter(map(farmhash.Fingerprint64, items), np.uint64, len(items))
    keys: Keys = (hashes % np.uint64(STRING_KEYS)).view(np.int64)
    if mask_zero:
        keys *= np.fromiter(map(bool, items), bool, len(items))
    return keys


def _keys_of_integers(items: list[int]) -> Keys:
    try:
        return np.fromiter(items, np.int64, len(items))
    except OverflowError:  # those from 2**63 on stand for their bits
        for item in (min(items), max(items)):
            if not -(2**63) <= item < 2**64:
                raise _not_an_id(item) from None
        return np.array([int(item) % 2**64 for item in items], np.uint64).view(np.int64)


def _not_an_id(item: object) -> TypeError:
    return TypeError(f"Ids must be 64-bit integers or strings. Received: {item!r}")
