"""Reads a section of a table through a chain of increments, in bounded memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from keras_kv_ckpt.checkpoint.base import Changes
from keras_kv_ckpt.checkpoint.manifest import Manifest
from keras_kv_ckpt.checkpoint.parallel import ordered_map
from keras_kv_ckpt.checkpoint.shard import REMOVED, Layout, Piece, ShardFile
from keras_kv_ckpt.checkpoint.storage import Location
from keras_kv_ckpt.table.keys import BUCKETS, Hashes, buckets_of, hashes_of, windows
from keras_kv_ckpt.table.rows import Keys, Mask, Rows, Section

PIECE_BYTES = 2 << 20
_WINDOW_KEYS = 1 << 19  # how many keys of increments are held at a time


@dataclass(frozen=True)
class Link:
    """What one checkpoint of a chain holds of a section."""

    layout: Layout
    shards: Sequence[ShardFile]
    removed: Sequence[ShardFile]
    whole: bool
    elapsed: int
    """Ticks of the table's clock from this checkpoint to the one being read."""
    threads: int

    @staticmethod
    def of(folder: Location, manifest: Manifest, name: str, section: Section, clock: int) -> "Link":
        table = manifest.tables[name]
        saved, layout = table.section(section), Layout.of(table, section)
        return Link(
            layout,
            [ShardFile(folder, shard, layout, manifest.num_workers) for shard in saved.shards],
            [ShardFile(folder, shard, REMOVED, manifest.num_workers) for shard in saved.removed],
            saved.whole,
            clock - table.clock,
            folder.threads,
        )

    @property
    def size(self) -> int:
        return sum(file.shard.rows for file in (*self.shards, *self.removed))

    def pieces(self, buckets: range, removed: bool = False, size: int = PIECE_BYTES) -> list[Piece]:
        files = [file for file in (self.removed if removed else self.shards) if file.overlaps(buckets)]
        found = ordered_map(lambda file: file.pieces(buckets, size), files, self.threads)
        return [piece for pieces in found for piece in pieces]

    def aged(self, rows: Rows) -> Rows:
        """`rows`, with their ages as of the checkpoint being read."""
        return (
            replace(rows, ages=rows.ages + self.elapsed) if self.elapsed and rows.ages is not None else rows
        )

    def read(self, buckets: range, removed: bool = False) -> Iterator[Rows]:
        return map(self.aged, ordered_map(Piece.read, self.pieces(buckets, removed), self.threads))


class _KeySet:
    """Keys as sorted hashes: those of one block are then close together, which keeps searches in cache."""

    def __init__(self) -> None:
        self._hashes: Hashes = np.empty(0, np.uint64)

    def add(self, chunks: Sequence[Keys]) -> None:
        if chunks:
            added = np.sort(hashes_of(np.concatenate(chunks)))
            self._hashes = np.sort(np.concatenate([self._hashes, added]), kind="stable")

    def lacks(self, keys: Keys) -> Mask:
        hashes = hashes_of(keys)
        nearest = self._hashes.take(np.searchsorted(self._hashes, hashes), mode="clip")
        return np.asarray(nearest != hashes)

    def without(self, rows: Rows) -> Rows:
        return rows[np.flatnonzero(self.lacks(rows.keys))] if len(self._hashes) else rows


def read_changes(links: Sequence[Link], buckets: range) -> Iterator[Changes]:
    """Yields the last thing that `links`, oldest first, say of each key."""
    oldest, nothing = links[0], links[0].layout.empty(0)
    for window in windows(buckets, sum(link.size for link in links[1:]), _WINDOW_KEYS):
        newer = _KeySet()
        for link in reversed(links):
            seen = []
            for removed in (False, True):
                for block in link.read(window, removed):
                    rows = newer.without(block)
                    if link is not oldest:
                        seen.append(rows.keys)
                    if len(rows):
                        yield Changes(nothing, rows.keys) if removed else Changes(rows, nothing.keys)
            newer.add(seen)


def read_rows(links: Sequence[Link], buckets: range) -> Iterator[Rows]:
    """Yields each key that is left after `links` once, with its newest row."""
    return (changes.rows for changes in read_changes(links, buckets) if len(changes.rows))


def without_passing_keys(changes: Iterable[Changes], before: Sequence[Link]) -> Iterator[Changes]:
    """`changes`, less the removals of keys that were not there after the links `before`."""
    nothing, chunks = before[0].layout.empty(0), []
    for rows, keys in changes:
        chunks.append(keys)
        if len(rows):
            yield Changes(rows, nothing.keys)
    removed = np.concatenate([nothing.keys, *chunks])
    buckets = buckets_of(removed).astype(np.uint16)
    for window in windows(range(BUCKETS), before[0].size, _WINDOW_KEYS):
        inside = np.flatnonzero((buckets >= window.start) & (buckets < window.stop))
        if len(inside):
            wanted = _KeySet()
            wanted.add([removed[inside]])
            for rows in read_rows(before, range(int(buckets[inside].min()), int(buckets[inside].max()) + 1)):
                if len(keys := rows.keys[~wanted.lacks(rows.keys)]):
                    yield Changes(nothing, keys)
