"""What every writer is given, and the ways in which they split and write rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise, starmap

import numpy as np

from keras_kv_ckpt.checkpoint.base import Checkpoint
from keras_kv_ckpt.checkpoint.parallel import ordered_map
from keras_kv_ckpt.checkpoint.shard import Layout
from keras_kv_ckpt.checkpoint.spill import WINDOW_BYTES, Spill
from keras_kv_ckpt.checkpoint.storage import Location, bytes_of
from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.formats.hints import Spelling
from keras_kv_ckpt.table.keys import BUCKETS, Hashes, hashes_of
from keras_kv_ckpt.table.rows import Ints, Keys, Rows


@dataclass(frozen=True)
class Job:
    """Write all tables of `source` into the empty `folder`. `shards` is `None` if the caller left it open."""

    source: Checkpoint
    folder: Location
    shards: int | None
    progress: Callable[[int], object]

    def counted(self, chunks: Iterable[Rows]) -> Iterator[Rows]:
        for rows in chunks:
            yield rows
            self.progress(len(rows))

    def file_names(self, spelling: Spelling, target: str) -> dict[str, str]:
        """The name of each table within file names, which must tell the tables apart on any disk."""
        taken: dict[str, str] = {}
        for name in self.source.tables:
            if not name or any(character in name for character in "\\\0\n"):
                raise CheckpointError(f"{target} cannot put the table name {name!r} into a file name.")
            if (other := taken.setdefault(spelling(name).casefold(), name)) != name:
                raise CheckpointError(
                    f"{target} would give the tables {other!r} and {name!r} the same files. "
                    "Write them to two places, with `tables=`."
                )
        return {name: spelling(name) for name in self.source.tables}


class Groups:
    """Rows, sorted by their key's group in a temporary file."""

    def __init__(
        self, chunks: Iterable[Rows], layout: Layout, count: int, group_of: Callable[[Keys], Ints]
    ) -> None:
        # A group has an equal part of all hashes, and so several buckets, which lets it be read in pieces.
        parts = 1 << (count - 1).bit_length()
        self._width, shift = BUCKETS // parts, np.uint64(parts.bit_length() - 1)

        def hash_keys(keys: Keys) -> Hashes:
            return group_of(keys).astype(np.uint64) << (np.uint64(64) - shift) | hashes_of(keys) >> shift

        self.spill = Spill(chunks, layout, hash_keys)
        self._bucket_sizes = self.spill.bucket_sizes
        self.sizes: Ints = self._bucket_sizes.reshape(parts, -1).sum(axis=1)[:count]

    def read(self, groups: range) -> Iterator[Rows]:
        """The rows of `groups`, in their order."""
        first, stop = groups.start * self._width, groups.stop * self._width
        # Cut the groups' buckets wherever another window's worth of bytes has gone by.
        passed = np.cumsum(self._bucket_sizes[first:stop]) * self.spill.layout.row_bytes // WINDOW_BYTES
        cuts = [first, *(first + 1 + np.flatnonzero(np.diff(passed))).tolist(), stop]
        return ordered_map(self.spill.read, list(starmap(range, pairwise(cuts))), threads=2)


@contextmanager
def split(
    job: Job, name: str, shards: int, shard_of: Callable[[Keys], Ints]
) -> Iterator[list[Iterator[Rows]]]:
    """The rows of each shard of a table, to be read one shard after the other."""
    if shards == 1:
        yield [job.counted(job.source.read(name))]
        return
    groups = Groups(job.source.read(name), Layout.of(job.source.table(name), "rows"), shards, shard_of)
    with groups.spill:
        yield [job.counted(groups.read(range(shard, shard + 1))) for shard in range(shards)]


def write_pairs(chunks: Iterable[Rows], files: Mapping[str | None, tuple[Location, Location]]) -> None:
    """Writes bare keys and values to the pair of files of each slot, and of the rows under `None`."""
    with ExitStack() as stack:
        writers = {
            slot: [stack.enter_context(file.create()) for file in pair] for slot, pair in files.items()
        }
        for rows in chunks:
            keys = bytes_of(np.ascontiguousarray(rows.keys, "<i8"))
            for slot, (write_keys, write_values) in writers.items():
                write_keys(keys)
                write_values(bytes_of(np.ascontiguousarray(rows.slots[slot] if slot else rows.values, "<f4")))
