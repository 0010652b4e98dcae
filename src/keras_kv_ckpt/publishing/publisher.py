"""Decides what a new version needs, and sends it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from keras_kv_ckpt.checkpoint.base import Changes, Checkpoint
from keras_kv_ckpt.checkpoint.directory import open_native
from keras_kv_ckpt.checkpoint.manifest import ID
from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
from keras_kv_ckpt.checkpoint.storage import PathLike
from keras_kv_ckpt.errors import CheckpointError, DamagedCheckpointError
from keras_kv_ckpt.formats.foreign import listed_names
from keras_kv_ckpt.formats.opening import open_checkpoint
from keras_kv_ckpt.publishing.layout import (
    EXTRA_FIELDS,
    MODEL,
    POOL,
    PREFIX,
    VERSION,
    Namespace,
    ServedTable,
    Version,
)
from keras_kv_ckpt.publishing.lease import Lease
from keras_kv_ckpt.publishing.served import ServedCheckpoint
from keras_kv_ckpt.publishing.server import PublishError, Server
from keras_kv_ckpt.publishing.wire import block_rows, command
from keras_kv_ckpt.table.rows import Rows

if TYPE_CHECKING:
    from redis import Redis


@dataclass
class Sent:
    """What was sent of one table: all its rows if `full`, and otherwise what had changed."""

    full: bool
    rows: int = 0
    removed: int = 0


@dataclass(frozen=True)
class Published:
    """The id of the version that is now served, its step, and what was sent of each table."""

    version: str
    step: int | None
    tables: dict[str, Sent]


def publish(
    checkpoint: Checkpoint | PathLike,
    server: "str | Redis",
    *,
    model: str = MODEL,
    prefix: str = PREFIX,
    tables: Iterable[str] | None = None,
    full: bool = False,
    overwrite: bool = False,
    progress: Callable[[int], object] | None = None,
) -> Published:
    """Makes Redis serve a checkpoint's rows, for `RedisClient` to look up.

    ```python
    kv.publish("ckpt", "redis://localhost:6379", model="ranker")
    ```

    Readers go from the old version to the new in one step, for all tables at once. After the first time, only
    changes and removals are sent. After any failure, call it again, with this or another checkpoint.

    Args:
        checkpoint: A path, a URL, or a checkpoint from `open_checkpoint`, in any format.
        server: A `redis://`, `rediss://` or `unix://` URL, or a `redis.Redis`.
        model: The name under which readers find these tables.
        prefix: The beginning of every key that is written or removed.
        tables: The names of the tables to serve. By default, all.
        full: Whether to send every row, even those that are served already.
        overwrite: Whether the new version may lack a table that is served, or give it another dim.
        progress: Called with numbers of rows, which add up to those of the tables.

    Raises:
        PublishError: If Redis fails, or another publisher is at work on this model.
        FileExistsError: If a served table would be lost, and `overwrite` is not set.
        CheckpointError: If the checkpoint is damaged, or a row is not finite.
    """
    namespace = Namespace(model, prefix)
    with closing(Server(server)) as redis:
        source = checkpoint if isinstance(checkpoint, Checkpoint) else open_checkpoint(checkpoint)
        if not (names := listed_names(source, tables)):
            raise CheckpointError(f"There is no table to publish from {source.path}.")
        with Lease(redis, namespace) as lease:
            publisher = _Publisher(source, lease, progress or (lambda rows: None))
            if not overwrite:
                publisher.refuse_losses(names)
            return publisher.publish(names, full)


class _Publisher:
    def __init__(self, source: Checkpoint, lease: Lease, progress: Callable[[int], object]) -> None:
        self.source, self.lease, self.progress = source, lease, progress
        self.id = source.id if isinstance(source, NativeCheckpoint) else None
        self.old = lease.names.served(lease.server)
        self.sent: dict[str, Sent] = {}
        self.sizes: dict[str, int] = {}  # of each hash that the new version needs
        self.reported: dict[str, int] = {}

    def refuse_losses(self, names: list[str]) -> None:
        dims = {name: self.source.table(name).dim for name in names}
        served = self.old.tables if self.old else {}
        if lost := [name for name, table in served.items() if dims.get(name) != table.dim]:
            raise FileExistsError(
                f"The model {self.lease.names.model!r} in {self.lease.server.name} serves the tables {lost}, "
                "which the new version lacks or has with another dim. Choose another `model`, or pass "
                "`overwrite=True`."
            )

    def publish(self, names: list[str], full: bool) -> Published:
        old = self.old
        whole = self._settle(old) if old and not full else set()
        if old and self.id and old.checkpoint == self.id and set(names) == whole == set(old.tables):
            self.progress(sum(table.rows for table in old.tables.values()))
            return Published(old.id, old.step, {name: Sent(full=False) for name in names})
        tables = {
            name: (old and name in whole and self._send_changes(name, old)) or self._send_all(name)
            for name in names
        }
        version = Version(1, self.lease.version, self.source.step, self.id, tables)
        self.lease.switch(version, self.sizes)
        try:
            lost = sorted(tables.keys() - self._settle(version))
        except PublishError as error:
            raise PublishError(f"Version {version.id} is served, but tidying up failed. {error}") from None
        if lost:
            raise PublishError(f"{self.lease.server.name} has lost rows of the tables {lost}. Publish again.")
        return Published(version.id, version.step, self.sent)

    def _settle(self, version: Version) -> set[str]:
        """Merges the changes of the served `version`, and returns the names of the tables that are whole."""
        whole = set()
        for name, table in version.tables.items():
            self.lease.merge(table)
            key = self.lease.names.root + table.base
            found = list(self.lease.server.stream([command("HGET", key, VERSION), command("HLEN", key)]))
            if found == [version.id.encode(), table.rows + EXTRA_FIELDS]:
                whole.add(name)
        return whole

    @cached_property
    def _served_checkpoint(self) -> NativeCheckpoint | None:
        """Only our checkpoints have an id. Another system's files may have been replaced since."""
        served = self.old and self.old.checkpoint
        if not (served and ID.fullmatch(served) and isinstance(self.source, NativeCheckpoint)):
            return None
        with suppress(DamagedCheckpointError):
            return self.source if served == self.id else open_native((self.source.folder.parent / served).url)
        return None

    def _send_all(self, name: str) -> ServedTable:
        info = self.source.table(name)
        chunks = (Changes(rows, rows.keys[:0]) for rows in self.source.read(name))
        return ServedTable(info.rows, info.dim, info.mask_zero, self._send(name, chunks, Sent(full=True)))

    def _send_changes(self, name: str, old: Version) -> ServedTable | None:
        """Returns `None` if the whole table has to be sent."""
        info, table = self.source.table(name), old.tables[name]
        if info.dim != table.dim:
            return None
        # The older checkpoint may be damaged or just pruned. A fault of the new one shows again in full.
        with suppress(CheckpointError):
            since: Checkpoint | None = self._served_checkpoint
            if since is None:
                since = ServedCheckpoint(self.lease.server, self.lease.names, old)
                if not since.resembles(self.source, name):
                    return None
            changes = () if since is self.source else self.source.changes(name, since, exact=False)
            overlay = self._send(name, changes, Sent(full=False))
            self.sizes[table.base] = table.rows + EXTRA_FIELDS
            return ServedTable(info.rows, info.dim, info.mask_zero, table.base, overlay)
        return None

    def _send(self, name: str, chunks: Iterable[Changes], sent: Sent) -> str:
        """Fills a new hash, and returns its name."""
        target = f"{self.lease.version}:{'rows' if sent.full else 'changes'}:{name}"
        self.lease.write(target, self._blocks(name, self.lease.names.root + target, chunks, sent))
        self.sent[name], self.sizes[target] = sent, sent.rows + sent.removed + EXTRA_FIELDS
        self._report(name, self.source.table(name).rows)
        return target

    def _blocks(self, name: str, key: str, chunks: Iterable[Changes], sent: Sent) -> Iterator[bytes]:
        dim, pool = self.source.table(name).dim, self.source.pool(name)
        pool = np.zeros((1, dim), np.float32) if pool is None else pool
        yield command("HSET", key, VERSION, self.lease.version, POOL, pool.astype("<f4").tobytes())
        size = block_rows(dim)
        for rows, removed in chunks:
            self._require_finite(name, rows)
            empty = np.empty((len(removed), 0), np.float32)  # an empty value marks a removal
            for keys, values in ((rows.keys, rows.values), (removed, empty)):
                for at in range(0, len(keys), size):
                    yield command("HSET", key, keys=keys[at : at + size], values=values[at : at + size])
            sent.rows += len(rows)
            sent.removed += len(removed)
            self._report(name, sent.rows)

    def _report(self, name: str, rows: int) -> None:
        if (more := rows - self.reported.get(name, 0)) > 0:
            self.reported[name] = rows
            self.progress(more)

    def _require_finite(self, name: str, rows: Rows) -> None:
        if not (finite := np.isfinite(rows.values)).all():
            raise CheckpointError(
                f"{self.source.path} has NaN or infinity at key {rows.keys[np.argmin(finite.all(axis=1))]} "
                f"of table {name!r}, so nothing was published."
            )
