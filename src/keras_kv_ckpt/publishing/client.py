"""Looks up rows that `publish` has put in Redis."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from keras_kv_ckpt.publishing.layout import MODEL, POOL, PREFIX, VERSION, Namespace, Version
from keras_kv_ckpt.publishing.server import PublishError, Server
from keras_kv_ckpt.publishing.wire import Reply, block_rows, command, decode_rows
from keras_kv_ckpt.table.initial import initial_rows
from keras_kv_ckpt.table.keys import as_keys
from keras_kv_ckpt.table.rows import Floats

if TYPE_CHECKING:
    from redis import Redis

_ATTEMPTS = 50
_IN_FLIGHT = 128  # enough for one round trip with dozens of tables


class RedisClient:
    """Looks up published rows, with the results of `table.lookup`. Needs no TensorFlow.

    ```python
    with kv.RedisClient("redis://localhost:6379", model="ranker") as client:
        rows = client.lookup("users", [7, -1])
    ```

    Each call reads one version, the newest. Any number of threads may share a client.

    Args:
        server: A `redis://`, `rediss://` or `unix://` URL, or a `redis.Redis`.
        model: As given to `publish`.
        prefix: As given to `publish`.
    """

    def __init__(self, server: "str | Redis", *, model: str = MODEL, prefix: str = PREFIX) -> None:
        self._names, self._server = Namespace(model, prefix), Server(server)
        self._view: _View | None = None

    def version(self) -> Version:
        """The version that is served now, with its `id`, `step`, `checkpoint` and `tables`."""
        if (version := self._names.served(self._server)) is None:
            raise PublishError(
                f"The model {self._names.model!r} is not published: {self._server.name} has no version in "
                f"{self._names.head}."
            )
        return version

    def lookup(self, table: str, ids: ArrayLike) -> Floats:
        """The row of each integer or string id, or its initial row if it has none: `ids.shape + (dim,)`."""
        return self.lookup_many({table: ids})[table]

    def lookup_many(self, ids: Mapping[str, ArrayLike]) -> dict[str, Floats]:
        """`lookup` in several tables at once, all in the same version.

        ```python
        rows = client.lookup_many({"users": [7], "items": [["a", "b"]]})
        ```
        """
        view = self._view
        for _ in range(_ATTEMPTS):
            is_fresh = view is None or not ids.keys() <= view.version.tables.keys()
            if view is None or is_fresh:
                view = self._view = _View(self.version(), self._names.root)
            lookups = {name: _Lookup(view, name, each) for name, each in ids.items()}
            if self._fetch(view, list(lookups.values())):
                if not (lost := [name for name, lookup in lookups.items() if not lookup.is_whole]):
                    return {name: lookup.result() for name, lookup in lookups.items()}
                if is_fresh:
                    raise PublishError(
                        f"{self._server.name} has lost the tables {lost} of the model {self._names.model!r}. "
                        "Publish it again, and set `maxmemory-policy noeviction`."
                    )
            view = None
        raise PublishError(
            f"The version changed during each of {_ATTEMPTS} tries. Look up fewer ids at a time."
        )

    def close(self) -> None:
        """Closes its connections, unless they belong to a `redis.Redis` of yours."""
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<RedisClient model={self._names.model!r}, {self._server.name}>"

    def _fetch(self, view: "_View", lookups: list["_Lookup"]) -> bool:
        """Whether the view's version was served throughout. None ever returns, so the last moment tells."""
        commands = chain(*(each.commands() for each in lookups), [command("HGET", self._names.head, VERSION)])
        replies = self._server.stream(commands, _IN_FLIGHT)
        for lookup in lookups:
            lookup.receive(replies)
        return list(replies) == [view.version.id.encode()]


class _View:
    """What a client has learned about one version."""

    def __init__(self, version: Version, root: str) -> None:
        self.version, self.root = version, root
        self.pools: dict[str, Floats] = {}
        self.merged: set[str] = set()


class _Lookup:
    """The commands for one table's ids, and the rows that their replies make."""

    def __init__(self, view: _View, name: str, ids: ArrayLike) -> None:
        if (table := view.version.tables.get(name)) is None:
            raise PublishError(f"No table {name!r} is published. The tables: {sorted(view.version.tables)}")
        self.view, self.name, self.table, self.pool = view, name, table, view.pools.get(name)
        keys = as_keys(ids, table.mask_zero)
        self.shape = (*keys.shape, table.dim)
        self.keys, self.places = np.unique(keys.reshape(-1), return_inverse=True)
        self.rows = np.empty((len(self.keys), table.dim), np.float32)
        self.found = np.zeros(len(self.keys), bool)
        size = block_rows(table.dim)
        self.blocks = [slice(start, start + size) for start in range(0, len(self.keys), size)]
        # Rows move from the changes to the base, so in this order none is missed.
        self.hashes = (
            [table.base] if table.changes is None or name in view.merged else [table.changes, table.base]
        )
        self.wants_pool = self.pool is None
        self.is_whole, self.is_merged = True, False

    def commands(self) -> Iterator[bytes]:
        keys = [self.view.root + name for name in self.hashes]
        if self.wants_pool:
            yield from (command("HMGET", key, VERSION, POOL) for key in keys)
        for block in self.blocks:
            yield from (command("HMGET", key, VERSION, keys=self.keys[block]) for key in keys)

    def receive(self, replies: Iterator[Reply]) -> None:
        if self.wants_pool:
            _, self.pool = decode_rows(self._next_values(replies), self.table.dim)
        for block in self.blocks:
            self.found[block], rows = decode_rows(self._next_values(replies), self.table.dim)
            self.rows[block][self.found[block]] = rows

    def result(self) -> Floats:
        """Only once the version is known not to have changed: the pool might be another one's."""
        assert self.pool is not None
        self.view.pools[self.name] = self.pool
        if self.is_merged:
            self.view.merged.add(self.name)
        if not self.found.all():
            self.rows[~self.found] = initial_rows(self.keys[~self.found], self.pool)
        if self.table.mask_zero:
            self.rows[self.keys == 0] = 0
        return self.rows.take(self.places, axis=0).reshape(self.shape)

    def _next_values(self, replies: Iterator[Reply]) -> Reply:
        """The value of each field of one request: from the changes if they have it, or else from the base."""
        *overlays, base = [next(replies) for _ in self.hashes]
        version = self.view.version.id.encode()
        self.is_merged = base[0] == version
        if base[0] is not None and overlays and overlays[0][0] == version:
            return _overlaid(overlays[0], base)[1:]
        self.is_whole &= self.is_merged
        return base[1:]


def _overlaid(changes: Reply, base: Reply) -> Reply:
    newer = np.array(changes, object)
    values: Reply = np.where(np.equal(newer, np.array(None)), np.array(base, object), newer).tolist()
    return values
