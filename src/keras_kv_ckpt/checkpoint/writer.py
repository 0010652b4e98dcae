"""Saves a model's tables and dense state to one directory, again and again, while training goes on."""

import weakref
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keras_kv_ckpt.checkpoint.background import Job, wait_for_saves
from keras_kv_ckpt.checkpoint.commit import Committer, Draft
from keras_kv_ckpt.checkpoint.dense import check_dense, write_dense
from keras_kv_ckpt.checkpoint.increments import Proposal, is_increment
from keras_kv_ckpt.checkpoint.manifest import MANIFEST, Manifest, Ranking, as_json, read_manifest
from keras_kv_ckpt.checkpoint.marks import Marks
from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
from keras_kv_ckpt.checkpoint.parallel import ordered_map
from keras_kv_ckpt.checkpoint.retention import Needed
from keras_kv_ckpt.checkpoint.shard import Layout
from keras_kv_ckpt.checkpoint.snapshots import write_snapshots
from keras_kv_ckpt.checkpoint.storage import Location, PathLike, locate
from keras_kv_ckpt.errors import CheckpointError, whole_number
from keras_kv_ckpt.table.keys import BUCKETS

if TYPE_CHECKING:
    from keras_kv_ckpt.table.snapshot import Snapshot
    from keras_kv_ckpt.table.table import KvTable

Tables = Mapping[str, "KvTable"]


class _Baseline(NamedTuple):
    """The state of a table that the last checkpoint holds."""

    table: "weakref.ref[KvTable]"
    mark: int
    rows: int
    records: int

    @staticmethod
    def of(table: "KvTable", snapshot: "Snapshot") -> "_Baseline":
        records = sum(section.total for section in snapshot.sections.values())
        return _Baseline(weakref.ref(table), snapshot.mark, snapshot.sections["rows"].total, records)


class Writer:
    """One worker's saves to a directory. One thread at a time may use it.

    ```python
    writer = Writer("ckpt")
    writer.save(tables, [writer.propose(tables)], step=100, background=True)
    checkpoint = writer.wait()
    ```

    Attributes:
        last: The checkpoint that was last committed or resumed from.
        timeout: How many seconds to wait for other workers, once this one has written its files.
    """

    def __init__(
        self, directory: PathLike, worker: int = 0, num_workers: int = 1, timeout: float = 600.0
    ) -> None:
        self.num_workers = whole_number("num_workers", num_workers, maximum=BUCKETS)
        self.worker = whole_number("worker", worker, minimum=0, maximum=num_workers - 1)
        self.timeout = timeout
        self.last: NativeCheckpoint | None = None
        self._location = locate(directory)
        self.directory = self._location.url
        self._committer = Committer(self._location)
        self._chain: list[Manifest] = []
        self._baselines: dict[str, _Baseline] = {}
        self._job: Job | None = None
        self._marks: Marks | None = None

    def resume_from(self, checkpoint: NativeCheckpoint, tables: Tables) -> None:
        """Says that `tables` were just loaded from `checkpoint`, from which the next save then descends."""
        if checkpoint.directory != self.directory:
            raise ValueError(f"{checkpoint.path} is not in {self.directory}.")
        self._committer = Committer(self._location)
        self._chain, self._baselines = [link.manifest for link in checkpoint.lineage], {}
        self.last = checkpoint
        for name, table in tables.items():
            with table.snapshot() as snapshot:
                self._baselines[name] = _Baseline.of(table, snapshot)

    def rehearse(self) -> None:
        """Raises if the directory cannot take this writer's checkpoints, before any work depends on that."""
        if self.worker == 0:
            self._committer.rehearse()

    def propose(self, tables: Tables, incremental: bool = True) -> Proposal:
        """Waits for the previous save, and returns what every worker's `save` must know of this one."""
        self.wait()
        wait_for_saves(self._location)
        changed = self._changed_rows(tables) if incremental else None
        row_bytes = {name: Layout(table.dim, tuple(table.slots)).row_bytes for name, table in tables.items()}
        return Proposal(
            id=self._committer.next_id(),
            parent=None if changed is None else self._chain[-1].id,
            parent_records=sum(baseline.records for baseline in self._baselines.values()),
            changed_bytes=sum(rows * row_bytes[name] for name, rows in (changed or {}).items()),
            table_bytes=sum(len(table) * row_bytes[name] for name, table in tables.items()),
        )

    def save(
        self,
        tables: Tables,
        proposals: Sequence[Proposal],
        *,
        step: int | None = None,
        dense: Mapping[str, NDArray[Any]] | None = None,
        trainable: Collection[str] = (),
        metadata: Mapping[str, Any] | None = None,
        training: Mapping[str, Any] | None = None,
        ranking: Ranking | None = None,
        score: float | None = None,
        max_to_keep: int | None = None,
        best_only: bool = False,
        needed: Needed | None = None,
        background: bool = False,
    ) -> None:
        """Saves the tables as they are now. Every worker calls it, with the same `proposals`.

        Args:
            tables: This worker's tables by name.
            proposals: What `propose` returned on each worker, in their order.
            step: The checkpoint's label.
            dense: Other arrays, which must not change until the save is over. The chief's are written.
            trainable: The names in `dense` that must be finite.
            metadata: The user's JSON.
            training: JSON that says where training stands.
            ranking: What `score` means. By default, what it meant in the previous checkpoint.
            score: Makes this checkpoint a candidate for the best, if it is finite.
            max_to_keep: How many of the newest checkpoints to keep. By default, all.
            best_only: Keep only the best and the newest, and let the directory stand for the best.
            needed: Picks older checkpoints that are kept as well.
            background: Return at once. `wait`, `check` or the next `propose` raises any error.
        """
        if len(proposals) != self.num_workers:
            raise ValueError(f"Expected a proposal from each of {self.num_workers} workers: {proposals}")
        self.wait()
        folder = self._location / proposals[0]["id"]
        marks = self._marks = Marks(folder, self.worker, self.num_workers, self.timeout)
        try:
            draft = Draft(
                folder.name,
                None if step is None else whole_number("step", step, minimum=0),
                self.num_workers,
                previous=None if self.last is None else self.last.manifest,
                is_increment=is_increment(proposals, self._chain),
                metadata=as_json("metadata", metadata),
                training=as_json("training", training),
                ranking=ranking,
                score=score,
                best_only=bool(best_only),
                max_to_keep=None if max_to_keep is None else whole_number("max_to_keep", max_to_keep),
                needed=needed,
            )
            arrays = {name: np.asarray(array) for name, array in (dense or {}).items()}
            snapshots, open_snapshots = self._take_snapshots(tables, draft.is_increment)
        except BaseException as error:
            marks.fail(error)
            raise
        baselines = {name: _Baseline.of(tables[name], snapshot) for name, snapshot in snapshots.items()}

        def write() -> None:
            try:
                with open_snapshots:
                    check_dense(arrays, trainable, self._location)
                    checkpoint = self._write(draft, marks, snapshots, arrays)
            except BaseException as error:
                marks.fail(error)
                raise
            # Only now do the changes count as saved.
            self._chain = [*(self._chain if draft.is_increment else ()), checkpoint.manifest]
            self._baselines, self.last = baselines, checkpoint

        self._job = Job(self._location, write)
        if not background:
            self.wait()

    @property
    def busy(self) -> bool:
        return self._job is not None and not self._job.done.is_set()

    def wait(self) -> NativeCheckpoint | None:
        """Waits until the save under way is committed, and returns `last`. A failure is raised once."""
        if self._job is not None:
            self._job.finish()
        return self.last

    def check(self) -> None:
        """Raises the error of a save that has failed, without waiting for one that is under way."""
        if not self.busy:
            self.wait()

    def rows_have_changed(self) -> bool:
        """Since `last`."""
        return any(
            (table := baseline.table()) is None
            or table.changed_rows(baseline.mark) != 0
            or len(table) != baseline.rows
            for baseline in self._baselines.values()
        )

    def abandon(self) -> None:
        """Makes the save under way stop waiting for other workers, because one is known to be dead."""
        if self._marks is not None:
            self._marks.given_up.set()

    def _changed_rows(self, tables: Tables) -> dict[str, int] | None:
        """How many rows an increment would have of each table, or `None` if there can be none."""
        if not self._chain or not tables.keys() == self._baselines.keys() == self._chain[-1].tables.keys():
            return None
        changed = {}
        for name, table in tables.items():
            baseline, saved = self._baselines[name], self._chain[-1].tables[name]
            rows = table.changed_rows(baseline.mark) if baseline.table() is table else None
            if rows is None or (table.dim, tuple(table.slots)) != (saved.dim, saved.slots):
                return None
            changed[name] = rows
        manifests = [self._location / link.id / MANIFEST for link in self._chain if self.worker == 0]
        if not all(ordered_map(Location.exists, manifests, self._location.threads)):
            return None  # someone has removed part of the chain
        return changed

    def _take_snapshots(self, tables: Tables, increment: bool) -> tuple[dict[str, "Snapshot"], ExitStack]:
        if len(set(map(id, tables.values()))) < len(tables):
            raise ValueError(f"A table cannot be saved under two names. Received: {list(tables)}")
        with ExitStack() as stack:
            snapshots = {
                name: stack.enter_context(table.snapshot(self._baselines[name].mark if increment else None))
                for name, table in tables.items()
            }
            return snapshots, stack.pop_all()

    def _write(
        self,
        draft: Draft,
        marks: Marks,
        snapshots: Mapping[str, "Snapshot"],
        dense: Mapping[str, NDArray[Any]],
    ) -> NativeCheckpoint:
        folder = marks.folder
        tables = write_snapshots(folder, snapshots, self.worker, self.num_workers)
        if self.worker != 0:
            marks.offer(tables)
            return NativeCheckpoint(folder, read_manifest(folder))
        pools = {name: snapshot.pool for name, snapshot in snapshots.items()}
        arrays, tables = write_dense(folder, dense, tables, pools)
        try:
            tables = marks.gather(tables)
        except CheckpointError:
            self._chain = []  # workers may disagree on what has changed, which a full checkpoint settles
            raise
        checkpoint = self._committer.commit(draft, arrays, tables)
        marks.clear()
        return checkpoint
