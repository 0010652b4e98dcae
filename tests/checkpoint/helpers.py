"""Small tables whose rows can be told apart, and their state as plain dicts."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from keras_kv_ckpt.checkpoint.load import load_table
from keras_kv_ckpt.checkpoint.writer import Writer
from keras_kv_ckpt.table import rules
from keras_kv_ckpt.table.keys import owners_of
from keras_kv_ckpt.table.rows import SECTIONS
from keras_kv_ckpt.table.table import KvTable

DIM = 4
ADAM = rules.adam(0.1)


def train(table, keys, seed=0):
    keys = np.asarray(keys, np.int64)
    table.update(keys, np.random.default_rng(seed).normal(size=(len(keys), table.dim)), ADAM)


def new_table(keys=(), dim=DIM, **options):
    table = KvTable(dim, pool=np.random.default_rng(0).normal(size=(8, dim)).astype(np.float32), **options)
    train(table, keys)
    return table


def records(chunks):
    """`{key: everything about it}`, bit for bit. No key may come twice."""
    found = {}
    for rows in chunks:
        for i, key in enumerate(rows.keys.tolist()):
            assert key not in found
            slots = {name: slot[i].tobytes() for name, slot in rows.slots.items()}
            found[key] = rows.values[i].tobytes(), slots, int(rows.counts[i]), int(rows.ages[i])
    return found


def state(*tables):
    """All that the workers' `tables` hold together."""
    held = {s: records(rows for table in tables for rows in table.chunks(s)) for s in SECTIONS}
    return {"clock": {table.clock for table in tables}, **held}


def save(writer, table, incremental=True, **options):
    tables = table if isinstance(table, dict) else {"t": table}
    writer.save(tables, [writer.propose(tables, incremental)], **options)
    return writer.last


def load(checkpoint, name="t", **options):
    table = KvTable(checkpoint.tables[name].dim)
    load_table(table, checkpoint, name, slots=ADAM.slots, **options)
    return table


def files(folder):
    return sorted(path.name for path in folder.iterdir())


class Cluster:
    """Workers as threads, each with its share of one table."""

    def __init__(self, directory, size, checkpoint=None, timeout=30, **options):
        self.size = size
        self.writers = [Writer(directory, worker, size, timeout) for worker in range(size)]
        self.tables = [new_table(**options) for _ in range(size)]
        for worker, (writer, table) in enumerate(zip(self.writers, self.tables, strict=True)):
            if checkpoint is not None:
                load_table(table, checkpoint, "t", slots=ADAM.slots, worker=worker, num_workers=size)
                writer.resume_from(checkpoint, {"t": table})

    def train(self, keys, seed=0):
        keys = np.asarray(keys, np.int64)
        for worker, table in enumerate(self.tables):
            train(table, keys[owners_of(keys, self.size) == worker], seed)

    def remove(self, keys):
        for table in self.tables:
            table.remove(keys)

    def propose(self):
        return [writer.propose({"t": table}) for writer, table in zip(self.writers, self.tables, strict=True)]

    def try_save(self, workers=None, **options):
        """The error of each worker that takes part, or `None`."""
        proposals = self.propose()
        with ThreadPoolExecutor(self.size) as pool:
            saves = [
                pool.submit(self.writers[worker].save, {"t": self.tables[worker]}, proposals, **options)
                for worker in workers or range(self.size)
            ]
        return [each.exception() for each in saves]

    def save(self, **options):
        assert self.try_save(**options) == [None] * self.size
        assert len({writer.last.id for writer in self.writers}) == 1
        return self.writers[0].last
