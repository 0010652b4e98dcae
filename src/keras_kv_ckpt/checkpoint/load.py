"""Loads one of our checkpoints into a table: the full one straight into its memory, then the increments."""

import bisect
import itertools
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from keras_kv_ckpt.checkpoint.base import Share
from keras_kv_ckpt.checkpoint.chain import PIECE_BYTES, Link
from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
from keras_kv_ckpt.checkpoint.parallel import ordered_map
from keras_kv_ckpt.checkpoint.shard import PAGE_ROWS, Piece
from keras_kv_ckpt.errors import CheckpointError, DamagedCheckpointError
from keras_kv_ckpt.table.aligned import PAGE, aligned_empty
from keras_kv_ckpt.table.keys import BUCKETS, owned_buckets
from keras_kv_ckpt.table.rows import SECTIONS, Section

if TYPE_CHECKING:
    from keras_kv_ckpt.table.table import KvTable

_LARGEST_PIECE = 8 << 20


def load_table(
    table: "KvTable",
    checkpoint: NativeCheckpoint,
    name: str,
    *,
    slots: Mapping[str, float],
    worker: int = 0,
    num_workers: int = 1,
    sections: Collection[Section] = SECTIONS,
) -> None:
    """Replaces the rows and the clock of `table` by one worker's share of the saved table `name`.

    If it fails once it has begun, the table refuses all use until another load succeeds.

    Args:
        slots: The slots that the table is to have, with the value for those that were not saved.
    """
    share, saved = Share(worker, num_workers), checkpoint.table(name)
    if saved.dim != table.dim:
        raise CheckpointError(
            f"Table {name!r} of {checkpoint.path} has dim {saved.dim}, and cannot go into one of "
            f"dim {table.dim}."
        )
    buckets = owned_buckets(share.worker, share.num_workers)
    chains = {section: checkpoint.links(name, section) for section in SECTIONS if section in sections}
    with table.loading(clock=checkpoint.clock(name), slots=slots):
        for section, (base, *increments) in chains.items():
            _load_whole(table, section, base, buckets)
            for increment in increments:
                for rows in increment.read(buckets, removed=True):
                    table.unload(rows.keys, section)
                for rows in increment.read(buckets):
                    table.load(rows, section)


def _load_whole(table: "KvTable", section: Section, link: Link, buckets: range) -> None:
    from keras_kv_ckpt.table.bulk import RepeatedKeyError  # which needs numba

    layout = link.layout
    # An object store holds each piece in memory once more, so only a large share gets large ones.
    share_bytes = link.size * layout.row_bytes * len(buckets) // BUCKETS
    pieces = link.pieces(buckets, size=min(max(share_bytes // 256, PIECE_BYTES), _LARGEST_PIECE))
    # The blocks at the edges of the share are read first, because only they can tell how many rows it has.
    edges = [piece for piece in pieces if piece.only is not None]
    edge_rows = dict(zip(edges, ordered_map(Piece.read, edges, link.threads), strict=True))
    sizes = {piece: len(edge_rows[piece]) if piece in edge_rows else piece.stored_rows for piece in pieces}
    pieces.sort(key=lambda piece: sizes[piece] % PAGE_ROWS > 0)  # odd ones would push the rest off its pages
    starts = [0, *itertools.accumulate(sizes[piece] for piece in pieces)]
    if not starts[-1]:
        return
    bulk = table.bulk(section, starts[-1])

    def fill(number: int) -> None:
        piece, start = pieces[number], starts[number]
        if piece in edge_rows:
            bulk.copy_in(start, link.aged(edge_rows[piece]))
            return
        room = bulk.destination(start, start + sizes[piece])
        slots = {  # those that the table does without still count in the checksum
            name: room.slots[name] if name in room.slots else aligned_empty(room.values.shape, alignment=PAGE)
            for name in layout.slots
        }
        rows = replace(room, slots=slots)
        piece.source.read_blocks(piece.blocks, rows)
        bulk.add(start, link.aged(rows))

    try:
        list(ordered_map(fill, range(len(pieces)), link.threads))
    except RepeatedKeyError as error:
        file = pieces[bisect.bisect(starts, error.row) - 1].source.file
        raise DamagedCheckpointError(f"{file} is damaged. {error}.") from error
