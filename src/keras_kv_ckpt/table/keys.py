"""From ids to keys, and from keys to their bucket and owner. Checkpoints depend on all of it."""

from typing import Any

import farmhash
import numpy as np
from numpy.typing import ArrayLike

from keras_kv_ckpt.table.rows import Ints, Keys

STRING_KEYS = 2**63 - 1
BUCKETS = 4096

_KEYS_PER_BUCKET = np.uint64(2**64 // BUCKETS)
_SHIFTS = np.uint64(1 << 30), np.uint64(1 << 27), np.uint64(1 << 31)
_FACTORS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def mix(bits: Any) -> Any:
    """SplitMix64's finaliser on uint64. It divides to shift, so numpy, numba and TensorFlow all run it."""
    bits = (bits ^ (bits // _SHIFTS[0])) * _FACTORS[0]
    bits = (bits ^ (bits // _SHIFTS[1])) * _FACTORS[1]
    return bits ^ (bits // _SHIFTS[2])


def bucket_of_hash(mixed: Any) -> Any:
    return mixed // _KEYS_PER_BUCKET


def owner_of_bucket(bucket: Any, num_workers: Any) -> Any:
    return bucket * num_workers // BUCKETS


def buckets_of(keys: Keys) -> Ints:
    buckets: Ints = bucket_of_hash(mix(keys.view(np.uint64))).view(np.int64)
    return buckets


def owners_of(keys: Keys, num_workers: int) -> Ints:
    owners: Ints = owner_of_bucket(buckets_of(keys), num_workers)
    return owners


def owned_buckets(worker: int, num_workers: int) -> range:
    """The contiguous run of buckets whose owner is `worker`."""
    return range(-(-worker * BUCKETS // num_workers), -(-(worker + 1) * BUCKETS // num_workers))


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
    items = array.ravel().tolist()
    if set(map(type, items)) == {int} and min(items) >= -(2**63) and max(items) < 2**63:
        return array.astype(np.int64, order="C")
    return np.fromiter((_key_of(item, mask_zero) for item in items), np.int64, len(items)).reshape(
        array.shape
    )


def _key_of(item: object, mask_zero: bool) -> int:
    if isinstance(item, str):
        item = item.encode()
    if isinstance(item, bytes):
        # The same as `tf.strings.to_hash_bucket_fast`, which the layer uses.
        return 0 if mask_zero and not item else int(farmhash.Fingerprint64(item)) % STRING_KEYS
    if isinstance(item, int | np.integer) and -(2**63) <= int(item) < 2**64:
        return (int(item) + 2**63) % 2**64 - 2**63
    raise TypeError(f"Ids must be 64-bit integers or strings. Received: {item!r}")
