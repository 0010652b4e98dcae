"""Writes a full checkpoint of ours from any other: converting, compacting and resharding are all this."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from keras_kv_ckpt.checkpoint.base import Checkpoint
from keras_kv_ckpt.checkpoint.commit import Committer, Draft
from keras_kv_ckpt.checkpoint.compare import Grouped, grouped
from keras_kv_ckpt.checkpoint.dense import write_dense
from keras_kv_ckpt.checkpoint.directory import survey
from keras_kv_ckpt.checkpoint.manifest import SavedSection, SavedTable, as_json, shard_name
from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
from keras_kv_ckpt.checkpoint.parallel import ordered_map
from keras_kv_ckpt.checkpoint.retention import remove_checkpoint
from keras_kv_ckpt.checkpoint.shard import Layout, blocks_of, write_shard
from keras_kv_ckpt.checkpoint.spill import WINDOW_BYTES
from keras_kv_ckpt.checkpoint.storage import Location, PathLike, locate
from keras_kv_ckpt.errors import CheckpointError, whole_number
from keras_kv_ckpt.table.keys import BUCKETS, owned_buckets, windows
from keras_kv_ckpt.table.rows import SECTIONS, Rows, Section

Progress = Callable[[int], object]


def rewrite(
    source: Checkpoint,
    directory: PathLike,
    *,
    num_shards: int = 1,
    tables: Iterable[str] | None = None,
    slots: bool = True,
    progress: Progress | None = None,
) -> NativeCheckpoint:
    """Replaces the checkpoints in `directory` by a full one with the content of `source`, in bounded memory.

    ```python
    rewrite(kv.open_checkpoint("ckpt"), "resharded", num_shards=8)
    ```

    Args:
        source: A checkpoint in any format. Another system's is sorted in a temporary file, table by table.
        directory: Where to write. Its checkpoints are removed once the new one is committed.
        num_shards: How many files each table gets. Any number of workers can read any number of shards.
        tables: The names of the tables to copy. By default, all.
        slots: Whether to copy the tables' optimizer slots.
        progress: Called with the number of rows in each chunk that is written.
    """
    num_shards = whole_number("num_shards", num_shards, maximum=BUCKETS)
    names = list(source.tables if tables is None else dict.fromkeys(tables))
    pools = {name: source.pool(name) for name in names}
    committer = Committer(locate(directory))
    older = survey(committer.directory)
    native = source if isinstance(source, NativeCheckpoint) else None
    draft = Draft(
        committer.next_id(),
        source.step,
        num_shards,
        metadata=as_json("metadata", source.metadata),
        training=native.training if native else {},
        ranking=native.ranking if native else None,
        score=native.score if native else None,
    )
    folder = committer.directory / draft.id
    try:
        saved = {
            name: _TableCopy(source, name, number, folder, num_shards, slots, progress).write()
            for number, name in enumerate(names)
        }
        checkpoint = committer.commit(
            draft, *write_dense(folder, native.dense() if native else {}, saved, pools)
        )
    except BaseException:
        with suppress(CheckpointError):
            remove_checkpoint(folder)
        raise
    for name in reversed(older):
        remove_checkpoint(committer.directory / name)
    return checkpoint


@dataclass
class _TableCopy:
    source: Checkpoint
    name: str
    number: int
    folder: Location
    num_shards: int
    slots: bool
    progress: Progress | None
    oldest_age: int = 0

    def write(self) -> SavedTable:
        info = self.source.table(self.name)
        sections = {section: saved for section in SECTIONS if (saved := self._write_section(section)).total}
        clock = self.source.clock(self.name) if isinstance(self.source, NativeCheckpoint) else self.oldest_age
        return SavedTable(info.dim, tuple(info.slots) if self.slots else (), info.mask_zero, clock, sections)

    def _write_section(self, section: Section) -> SavedSection:
        shards = []
        with grouped(self.source, self.name, section) as rows:
            layout = rows.layout if self.slots else Layout(rows.layout.dim)
            block_rows = layout.block_rows(rows.rows // self.num_shards)
            for worker in range(self.num_shards if rows.rows else 0):
                file = self.folder / shard_name(self.number, section, worker)
                chunks = self._chunks(rows, owned_buckets(worker, self.num_shards), section)
                shards += write_shard(file, worker, blocks_of(chunks, layout, block_rows), block_rows)
        total = sum(shard.rows for shard in shards)
        if total != rows.rows:
            raise CheckpointError(
                f"{self.source.path} has {total:,} rows of {self.name!r}, not {rows.rows:,}."
            )
        return SavedSection(total, whole=True, shards=tuple(shards))

    def _chunks(self, source: Grouped, buckets: range, section: Section) -> Iterator[Rows]:
        def read(window: range) -> Rows:
            rows = source.read(window)
            if not isinstance(self.source, NativeCheckpoint):
                self._require_finite(rows)
            return rows

        for rows in ordered_map(read, windows(buckets, source.nbytes, WINDOW_BYTES), threads=2):
            if rows.ages is not None:
                self.oldest_age = max(self.oldest_age, int(rows.ages.max(initial=0)))
            yield rows
            if self.progress is not None and section == "rows":
                self.progress(len(rows))

    def _require_finite(self, rows: Rows) -> None:
        for column in (rows.values, *(rows.slots.values() if self.slots else ())):
            if not (finite := np.isfinite(column)).all():
                key = rows.keys[np.argmin(finite.all(axis=1))]
                raise CheckpointError(
                    f"{self.source.path} has NaN or infinity at key {key} of table {self.name!r}, and a "
                    "checkpoint of ours never does."
                )
