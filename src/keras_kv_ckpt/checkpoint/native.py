"""One checkpoint in our own format."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from keras_kv_ckpt.checkpoint.base import Changes, Checkpoint, Share, TableInfo
from keras_kv_ckpt.checkpoint.chain import Link, read_changes, read_rows, without_passing_keys
from keras_kv_ckpt.checkpoint.dense import read_arrays
from keras_kv_ckpt.checkpoint.manifest import DENSE, FORMAT, Manifest, SavedArray, order_of, read_manifest
from keras_kv_ckpt.checkpoint.parallel import ordered_map
from keras_kv_ckpt.checkpoint.shard import REMOVED, Layout, Piece
from keras_kv_ckpt.checkpoint.storage import Location
from keras_kv_ckpt.errors import DamagedCheckpointError
from keras_kv_ckpt.table.keys import BUCKETS, owned_buckets
from keras_kv_ckpt.table.rows import Floats, Rows, Section


class NativeCheckpoint(Checkpoint):
    """A checkpoint that this library wrote. Opening it reads only its manifest.

    ```python
    for checkpoint in kv.list_checkpoints("ckpt"):
        print(checkpoint.step, checkpoint.score, "full" if checkpoint.parent is None else "increment")
    ```

    Attributes, besides those of every `Checkpoint`:
        id: Its name, which is never used again. `sequence` is the number in it.
        directory: The folder around it.
        created: When it was committed, in ISO 8601.
        num_workers: How many workers wrote it.
        chain: The ids of the checkpoints that it depends on, from the full one to its `parent`.
        training: Where training stood, as `KvCheckpoint` wrote it.
        score: Its value of `ranking.monitor`, if it has one.
        best: The id of the best checkpoint up to this one, whose score is `best_score`.
        best_only: Whether its directory stands for the best checkpoint instead of the newest.
        abandoned: The ids of earlier checkpoints that a rollback left behind.
    """

    format = FORMAT

    def __init__(self, folder: Location, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.path, self.directory = folder.url, folder.parent.url
        self.id, self.sequence = manifest.id, order_of(manifest.id)[0]
        self.step, self.created, self.num_workers = manifest.step, manifest.created, manifest.num_workers
        self.metadata, self.training = manifest.metadata, manifest.training
        self.chain, self.abandoned = manifest.chain, manifest.abandoned
        self.parent = manifest.chain[-1] if manifest.chain else None
        self.ranking, self.score = manifest.ranking, manifest.scores.get(manifest.id)
        self.best, self.best_only = manifest.best, manifest.best_only
        self.best_score = None if self.best is None else manifest.scores[self.best]
        self.dense_shapes = {name: (saved.dtype, saved.shape) for name, saved in manifest.dense.items()}
        self.tables = {
            name: TableInfo(table.section("rows").total, table.dim, table.slots, table.mask_zero)
            for name, table in manifest.tables.items()
        }

    def __fspath__(self) -> str:
        """So it can be passed wherever a path is wanted, as in `kv.restore(model, checkpoint)`."""
        return self.path

    @cached_property
    def nbytes(self) -> int:
        """The size of its own files, apart from the manifest."""
        return self._dense_bytes + sum(
            layout.file_bytes(shard)
            for table in self.manifest.tables.values()
            for section, saved in table.sections.items()
            for layout, shards in ((Layout.of(table, section), saved.shards), (REMOVED, saved.removed))
            for shard in shards
        )

    def clock(self, name: str) -> int:
        """How many updates the table has had."""
        self.table(name)
        return self.manifest.tables[name].clock

    def dense(self) -> dict[str, NDArray[Any]]:
        """Everything but the tables: weights, and the state of the optimizer, metrics and seeds."""
        saved = self.manifest.dense
        return dict(zip(saved, self._read_arrays(list(saved.values())), strict=True))

    def pool(self, name: str) -> Floats | None:
        self.table(name)
        saved = self.manifest.tables[name].pool
        return None if saved is None else self._read_arrays([saved])[0]

    def read_share(self, name: str, share: Share) -> Iterator[Rows]:
        return self.read_section(name, "rows", share)

    def read_waiting(self, name: str, share: Share) -> Iterator[Rows]:
        return self.read_section(name, "waiting", share)

    def read_section(self, name: str, section: Section, share: Share) -> Iterator[Rows]:
        by_hash = share.partition == "hash"
        buckets = owned_buckets(share.worker, share.num_workers) if by_hash else range(BUCKETS)
        count = 0
        for rows in read_rows(self.links(name, section), buckets):
            count += len(rows)
            yield rows if by_hash else share.select(rows)
        total = self.manifest.tables[name].section(section).total
        if len(buckets) == BUCKETS and count != total:
            raise DamagedCheckpointError(f"{self.path} has {count:,} rows of {name!r}, but lists {total:,}.")

    def changes(self, name: str, since: Checkpoint, *, exact: bool = True) -> Iterator[Changes]:
        self.table(name)
        if isinstance(since, NativeCheckpoint) and since.id in self.chain:
            count = len(self.chain) - self.chain.index(since.id)
            links = self.links(name, "rows")
            if len(links) > count:  # otherwise the table was replaced, and only comparing finds what went
                changes = read_changes(links[-count:], range(BUCKETS))
                return without_passing_keys(changes, links[:-count]) if exact else changes
        return super().changes(name, since)

    def verify(self, progress: Callable[[int], object] | None = None) -> int:
        """Checks every byte of it and of its chain, and returns how many. `progress` is told as it goes."""
        total = 0
        for checkpoint in NativeCheckpoint(self.folder, read_manifest(self.folder)).lineage:
            for nbytes in checkpoint._check_own_files():
                total += nbytes
                if progress is not None:
                    progress(nbytes)
        return total

    @property
    def lineage(self) -> list["NativeCheckpoint"]:
        """The checkpoints of its chain, from the full one to itself."""
        return [*self._ancestors, self]

    def links(self, name: str, section: Section) -> list[Link]:
        """What must be read for a section of a table, oldest first. Only the first is whole."""
        clock, links = self.clock(name), list[Link]()
        for checkpoint in reversed(self.lineage):
            table, mine = checkpoint.manifest.tables.get(name), self.manifest.tables[name]
            if table is None or Layout.of(table, section) != Layout.of(mine, section):
                raise DamagedCheckpointError(f"{self.path} and {checkpoint.path} disagree on table {name!r}.")
            links.insert(0, Link.of(checkpoint.folder, checkpoint.manifest, name, section, clock))
            if links[0].whole:
                break
        return links

    @cached_property
    def _ancestors(self) -> list["NativeCheckpoint"]:
        def open_link(position: int) -> NativeCheckpoint:
            folder = self.folder.parent / self.chain[position]
            try:
                manifest = read_manifest(folder)
            except DamagedCheckpointError as error:
                raise DamagedCheckpointError(
                    f"{self.path} is an increment that needs {folder.name} beside it, but {error}"
                ) from error
            if manifest.chain != self.chain[:position]:
                raise DamagedCheckpointError(f"{self.path} and {folder} disagree on their chain.")
            return NativeCheckpoint(folder, manifest)

        return list(ordered_map(open_link, range(len(self.chain)), self.folder.threads))

    @cached_property
    def _arrays(self) -> list[SavedArray]:
        pools = [table.pool for table in self.manifest.tables.values() if table.pool is not None]
        return [*self.manifest.dense.values(), *pools]

    @cached_property
    def _dense_bytes(self) -> int:
        return sum(saved.nbytes for saved in self._arrays)

    def _read_arrays(self, wanted: list[SavedArray]) -> list[NDArray[Any]]:
        return read_arrays(self.folder / DENSE, wanted, self._dense_bytes)

    def _check_own_files(self) -> Iterator[int]:
        def check(piece: Piece) -> int:
            return len(piece.read()) * piece.source.layout.row_bytes

        for saved in self._arrays:
            yield self._read_arrays([saved])[0].nbytes
        for name, table in self.manifest.tables.items():
            for section in table.sections:
                link = Link.of(self.folder, self.manifest, name, section, table.clock)
                pieces = link.pieces(range(BUCKETS)) + link.pieces(range(BUCKETS), removed=True)
                yield from ordered_map(check, pieces, link.threads)
                yield sum(file.index_bytes for file in (*link.shards, *link.removed))
