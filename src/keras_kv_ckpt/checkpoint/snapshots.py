"""Writes one worker's snapshots of its tables as shard files."""

from collections.abc import Generator, Mapping
from contextlib import closing
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

import numpy as np

from keras_kv_ckpt.checkpoint.manifest import SavedSection, SavedTable, Shard, shard_name
from keras_kv_ckpt.checkpoint.parallel import ordered_map
from keras_kv_ckpt.checkpoint.shard import REMOVED, Blocks, Layout, blocks_of, write_shard
from keras_kv_ckpt.checkpoint.spill import stable_order
from keras_kv_ckpt.checkpoint.storage import Location
from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.table.keys import hashes_of, owned_buckets, owners_of
from keras_kv_ckpt.table.rows import Keys, Rows

if TYPE_CHECKING:
    from keras_kv_ckpt.table.snapshot import SectionSnapshot, Snapshot

_TABLES_AT_ONCE = 4  # so that the syncs of small files overlap
_COPYING_THREADS = 2  # enough to keep a fast disk busy, and more would take the cores from training
_WINDOWS = 128  # fewer take more memory; with more, the rows of one lie too far apart to be copied quickly
_SMALLEST_WINDOW = 1 << 20


def write_snapshots(
    folder: Location, snapshots: Mapping[str, "Snapshot"], worker: int, num_workers: int
) -> dict[str, SavedTable]:
    """Writes each snapshot and closes it, so that its table stops logging old rows as early as can be."""

    def write_table(numbered: tuple[int, str]) -> SavedTable:
        number, name = numbered
        sections = {}
        with snapshots[name] as snapshot:
            for section, rows in snapshot.sections.items():
                file, removed_file = (
                    folder / shard_name(number, section, worker, removed) for removed in (False, True)
                )
                try:
                    shards = _write_rows(file, rows, worker, num_workers)
                except (FloatingPointError, _StrayKeyError) as error:
                    raise CheckpointError(
                        f"Table {name!r} was not saved to {folder.parent}. {error}."
                    ) from error
                removed = _write_removed(removed_file, rows.removed, worker, num_workers)
                sections[section] = SavedSection(rows.total, rows.whole, tuple(shards), tuple(removed))
        slots = snapshot.sections["rows"].slots
        return SavedTable(snapshot.dim, slots, bool(snapshot.mask_zero), int(snapshot.clock), sections)

    written = ordered_map(write_table, list(enumerate(snapshots)), _TABLES_AT_ONCE)
    return dict(zip(snapshots, written, strict=True))


class _StrayKeyError(Exception):
    pass


def _write_rows(file: Location, section: "SectionSnapshot", worker: int, num_workers: int) -> list[Shard]:
    if not section.total:
        return []
    starts, owned = section.bucket_starts, owned_buckets(worker, num_workers)
    size = int(starts[-1])
    if starts[owned.stop] - starts[owned.start] != size:
        stray = 0 if starts[owned.start] else size - 1
        raise _StrayKeyError(
            f"Worker {worker} holds key {section.read(stray, stray + 1).keys[0]}, which belongs to another. "
            "Give each worker's table only its own keys"
        )
    layout = Layout(section.dim, section.slots)
    block_rows = layout.block_rows(size)
    with closing(_copy_blocks(section, size, layout, block_rows)) as runs:
        return write_shard(file, worker, runs, block_rows)


def _copy_blocks(
    section: "SectionSnapshot", size: int, layout: Layout, block_rows: int
) -> Generator[Blocks, None, None]:
    """Yields a window of the section at a time, in memory that is used again once the next is asked for."""
    window = block_rows * max(1, max(size // _WINDOWS, _SMALLEST_WINDOW // layout.row_bytes) // block_rows)
    spare: SimpleQueue[Rows] = SimpleQueue()

    def copy(start: int) -> tuple[Blocks, Rows]:
        try:
            room = spare.get_nowait()
        except Empty:
            room = layout.aligned(min(window, size))
        return Blocks.of(section.read(start, start + window, room), layout, block_rows), room

    with closing(ordered_map(copy, range(0, size, window), _COPYING_THREADS)) as copies:
        for blocks, room in copies:
            yield blocks
            spare.put(room)


def _write_removed(file: Location, keys: Keys, worker: int, num_workers: int) -> list[Shard]:
    if not len(keys):
        return []
    keys = keys[owners_of(keys, num_workers) == worker]
    rows = Rows(keys[stable_order(hashes_of(keys))], np.empty((len(keys), 0), np.float32))
    block_rows = REMOVED.block_rows(len(rows))
    return write_shard(file, worker, blocks_of([rows], REMOVED, block_rows), block_rows)
