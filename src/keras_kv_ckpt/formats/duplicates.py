"""Questions about all of a table's keys, answered in bounded memory."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from keras_kv_ckpt.checkpoint.base import Share
from keras_kv_ckpt.checkpoint.chain import windows
from keras_kv_ckpt.checkpoint.shard import Layout
from keras_kv_ckpt.checkpoint.spill import WINDOW_BYTES, Spill
from keras_kv_ckpt.errors import DamagedCheckpointError
from keras_kv_ckpt.formats.arrays import Part
from keras_kv_ckpt.table.keys import BUCKETS
from keras_kv_ckpt.table.rows import Keys, Rows

CHUNK_KEYS = 1 << 17
KEYS_IN_MEMORY = 1 << 24


def require_unique(parts: Sequence[Part], share: Share) -> None:
    for keys in _sorted_groups(parts, share):
        if len(repeated := np.flatnonzero(keys[1:] == keys[:-1])):
            raise duplicate_error(parts, int(keys[repeated[0]]))


def count_distinct(parts: Sequence[Part]) -> int:
    groups = _sorted_groups(parts, Share())
    return sum(len(keys) - int(np.count_nonzero(keys[1:] == keys[:-1])) for keys in groups)


def duplicate_error(parts: Sequence[Part], key: int) -> DamagedCheckpointError:
    holders = [part.name for part in parts if any(key in keys for keys in part.read_keys(CHUNK_KEYS))]
    return DamagedCheckpointError(
        f"Key {key} is a duplicate: it occurs more than once in {' and '.join(holders[:2])}. "
        "A stale file or an appended save can cause that."
    )


def keys_of(parts: Sequence[Part]) -> Iterator[Keys]:
    return (keys for part in parts for keys in part.read_keys(CHUNK_KEYS))


def spill_keys(chunks: Iterable[Keys]) -> Spill:
    return Spill(
        (Rows(keys, np.empty((len(keys), 0), np.float32)) for keys in chunks), Layout(keys_only=True)
    )


def _sorted_groups(parts: Sequence[Part], share: Share) -> Iterator[Keys]:
    """The share's keys in sorted arrays, with equal keys in the same one."""
    chunks = (keys if share.is_everything else keys[share.mask(keys)] for keys in keys_of(parts))
    room, used = np.empty(min(sum(part.size for part in parts), KEYS_IN_MEMORY), np.int64), 0
    for keys in chunks:
        if used + len(keys) > len(room):
            held = np.array_split(room[:used], used // CHUNK_KEYS + 1)
            with spill_keys(chain(held, [keys], chunks)) as spill:
                for window in windows(range(BUCKETS), spill.nbytes, WINDOW_BYTES):
                    yield np.sort(spill.read(window).keys)
            return
        room[used : used + len(keys)] = keys
        used += len(keys)
    room[:used].sort()
    yield room[:used]
