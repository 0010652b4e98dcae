"""Questions about all of a table's keys, answered in bounded memory."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from keras_kv_ckpt.checkpoint.base import Share
from keras_kv_ckpt.checkpoint.shard import Layout
from keras_kv_ckpt.checkpoint.spill import WINDOW_BYTES, Spill, first_repeat
from keras_kv_ckpt.errors import DamagedCheckpointError
from keras_kv_ckpt.formats.arrays import Part
from keras_kv_ckpt.table.keys import BUCKETS, windows
from keras_kv_ckpt.table.rows import Keys, Rows

CHUNK_KEYS = 1 << 17
KEYS_IN_MEMORY = 1 << 24
_EVERYTHING = Share()


def require_unique(parts: Sequence[Part], share: Share) -> None:
    for keys in _sorted_groups(parts, share):
        refuse_repeats(parts, keys)


def count_distinct(parts: Sequence[Part]) -> int:
    groups = _sorted_groups(parts, _EVERYTHING)
    return sum(len(keys) - int(np.count_nonzero(keys[1:] == keys[:-1])) for keys in groups)


def refuse_repeats(parts: Sequence[Part], keys: Keys) -> None:
    """Raises if two neighbours among `keys`, which are from `parts`, are the same."""
    if (key := first_repeat(keys)) is not None:
        holders = [part.name for part in parts if any(key in chunk for chunk in part.read_keys(CHUNK_KEYS))]
        raise DamagedCheckpointError(
            f"Key {key} is a duplicate: it occurs more than once in {' and '.join(holders[:2])}. "
            "A stale file or an appended save can cause that."
        )


def keys_of(parts: Sequence[Part], share: Share = _EVERYTHING) -> Iterator[Keys]:
    chunks = (keys for part in parts for keys in part.read_keys(CHUNK_KEYS))
    return chunks if share.is_everything else (keys[share.mask(keys)] for keys in chunks)


def spill_keys(chunks: Iterable[Keys]) -> Spill:
    return Spill(
        (Rows(keys, np.empty((len(keys), 0), np.float32)) for keys in chunks), Layout(keys_only=True)
    )


def _sorted_groups(parts: Sequence[Part], share: Share) -> Iterator[Keys]:
    """The share's keys in arrays, with equal keys side by side."""
    chunks = keys_of(parts, share)
    room, used = np.empty(min(sum(part.size for part in parts), KEYS_IN_MEMORY), np.int64), 0
    for keys in chunks:
        if used + len(keys) > len(room):
            held = np.array_split(room[:used], used // CHUNK_KEYS + 1)
            with spill_keys(chain(held, [keys], chunks)) as spill:
                for window in windows(range(BUCKETS), spill.nbytes, WINDOW_BYTES):
                    yield spill.read(window).keys
            return
        room[used : used + len(keys)] = keys
        used += len(keys)
    room[:used].sort()
    yield room[:used]
