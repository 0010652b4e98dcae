"""A training run without Keras, which remembers what each checkpoint's lookups gave."""

import numpy as np

from keras_kv_ckpt.checkpoint.writer import Writer
from tests.checkpoint.helpers import new_table, save, train

USERS = 5000
PROBE = np.arange(-100, USERS + 200)


class Run:
    def __init__(self, directory, names=("users", "items")):
        self.directory, self.writer = directory, Writer(directory)
        self.tables = {name: new_table(np.arange(USERS // (1 + i))) for i, name in enumerate(names)}
        self.expected, self.step = {}, 0

    def change(self, updated=(), removed=()):
        for table in self.tables.values():
            train(table, updated, seed=self.step + 1)
            table.remove(np.asarray(removed, np.int64))
        return self

    def save(self, incremental=True, **options):
        self.step += 1
        self.expected[self.step] = {
            name: table.lookup(PROBE).tobytes() for name, table in self.tables.items()
        }
        return save(self.writer, self.tables, incremental, step=self.step, **options)

    def seen_by(self, client):
        """The step whose rows the client gets, bit for bit in all tables, or `None` for any other rows."""
        rows = client.lookup_many(dict.fromkeys(self.tables, PROBE))
        found = {name: each.tobytes() for name, each in rows.items()}
        return next((step for step, expected in self.expected.items() if expected == found), None)


def is_tidy(admin, tables=2):
    """Whether Redis holds one model's head, its list of hashes, one hash per table and nothing else."""
    kinds = sorted(key.split(b":")[-2 if key.count(b":") > 2 else -1] for key in admin.keys("*"))
    return (
        kinds == [b"hashes", b"head", *[b"rows"] * tables] and admin.hlen("kv-ckpt:default:hashes") == tables
    )
