"""Which worker owns a key in each of the other systems.

```python
from keras_kv_ckpt.formats import ownership

for rows in checkpoint.read("users", partition=ownership.deeprec(worker=1, num_workers=3)):
    ...  # the rows that DeepRec would put in `users/part_1`
```
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_kv_ckpt.errors import CheckpointError, whole_number
from keras_kv_ckpt.table.rows import Keys, Mask

DEEPREC_BUCKETS = 1000
_CHILD_KEY_BITS = 52


def easyrec(worker: int, num_workers: int) -> Callable[[Keys], Mask]:
    """EasyRec's rule: the non-negative `key % num_workers`."""
    return _owned_by(worker, num_workers, lambda keys: keys % num_workers)


def deeprec(worker: int, num_workers: int) -> Callable[[Keys], Mask]:
    """The rule of DeepRec's `EmbeddingVariable`: `key % 1000 % num_workers`."""
    return _owned_by(worker, num_workers, lambda keys: keys % DEEPREC_BUCKETS % num_workers)


def deeprec_hashtable(worker: int, num_workers: int, slice_size: int = 65536) -> Callable[[Keys], Mask]:
    """The rule of DeepRec's `HashTable`: each worker has a run of the unsigned `key % slice_size`.

    Checkpoints do not store `slice_size`: give the model's, if it is not DeepRec's default.
    """
    modulus = np.uint64(whole_number("slice_size", slice_size))
    workers = np.arange(1, whole_number("num_workers", num_workers) + 1)
    ends = workers * (slice_size // num_workers) + np.minimum(workers, slice_size % num_workers)
    return _owned_by(
        worker,
        num_workers,
        lambda keys: np.searchsorted(ends, (keys.view(np.uint64) % modulus).view(np.int64), "right"),
    )


def tfra(worker: int, num_workers: int, cuda: bool = True) -> Callable[[Keys], Mask]:
    """TFRA's default rule.

    Args:
        worker: From 0.
        num_workers: The number of processes, or of tables in one process.
        cuda: Whether TensorFlow was built with CUDA, as the Linux wheels are; TFRA then keeps only the
            low 31 bits of an int64 key. Pass `False` for other builds, and for int32 keys.
    """
    bits = 2**31 - 1 if cuda else -1
    return _owned_by(worker, num_workers, lambda keys: (keys & bits) % num_workers)


def coalesced(child_index: int) -> Callable[[Keys], Keys]:
    """A `key_map` from the saved keys of one child of a coalesced `HashTable` to the shared table's."""
    index = whole_number("child_index", child_index, minimum=0, maximum=2 ** (63 - _CHILD_KEY_BITS) - 1)

    def key_map(keys: Keys) -> Keys:
        if len(wide := keys[keys != child_keys(keys)]):
            raise CheckpointError(
                f"Key {wide[0]} does not fit in {_CHILD_KEY_BITS} bits, so its table is no coalesced child."
            )
        return keys | index << _CHILD_KEY_BITS

    return key_map


def child_keys(ids: Keys) -> Keys:
    """The keys under which a child of a coalesced `HashTable` saves raw `ids`: their low 52 bits."""
    return ids & ((1 << _CHILD_KEY_BITS) - 1)


def _owned_by(worker: int, num_workers: int, owners: Callable[[Keys], Any]) -> Callable[[Keys], Mask]:
    whole_number("worker", worker, minimum=0, maximum=whole_number("num_workers", num_workers) - 1)
    return lambda keys: owners(keys) == worker
