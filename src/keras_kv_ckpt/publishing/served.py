"""Reads served tables back, to find what has changed when their checkpoint is no longer at hand."""

from collections.abc import Iterator

import numpy as np

from keras_kv_ckpt.checkpoint.base import Checkpoint, Share, TableInfo
from keras_kv_ckpt.publishing.layout import POOL, VERSION, Namespace, Version
from keras_kv_ckpt.publishing.server import Server
from keras_kv_ckpt.publishing.wire import block_rows, command, decode_rows
from keras_kv_ckpt.table.rows import Rows


class ServedCheckpoint(Checkpoint):
    """A served version whose changes have been merged. Only the holder of the lease can rely on it."""

    format = "redis"

    def __init__(self, server: Server, names: Namespace, version: Version) -> None:
        self.path, self.step, self.metadata = server.name, version.step, {}
        self.tables = {name: TableInfo(table.rows, table.dim) for name, table in version.tables.items()}
        self._server = server
        self._keys = {name: names.root + table.base for name, table in version.tables.items()}

    def read_share(self, name: str, share: Share) -> Iterator[Rows]:
        dim, cursor = self.tables[name].dim, None
        while cursor != b"0":
            request = command("HSCAN", self._keys[name], cursor or 0, "COUNT", block_rows(dim))
            cursor, page = self._server.call(request)
            fields, values = page[::2], page[1::2]
            for extra in (VERSION.encode(), POOL.encode()):
                if extra in fields:
                    place = fields.index(extra)
                    del fields[place], values[place]
            yield share.select(Rows(np.frombuffer(b"".join(fields), "<i8"), decode_rows(values, dim)[1]))

    def resembles(self, source: Checkpoint, name: str) -> bool:
        """Whether most of a sample of the table's rows are served already. If not, comparing is a waste."""
        if (rows := next(source.read(name), None)) is None:
            return False
        dim = self.tables[name].dim
        sample = rows[:: -(-len(rows) // block_rows(dim))]
        found, served = decode_rows(
            self._server.call(command("HMGET", self._keys[name], keys=sample.keys)), dim
        )
        return 2 * int((served == sample.values[found]).all(axis=1).sum()) >= len(sample)
