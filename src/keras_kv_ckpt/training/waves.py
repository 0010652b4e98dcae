"""Merges the lookups of a step, which then share a callback, its threads, and its round trips to workers.

Layers are traced one at a time. So the first lookup makes a callback with room for many, and each later
one is wired into it, unless its ids have to wait for that callback.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_kv_ckpt.distribute.sharding import fetch_from_owners
from keras_kv_ckpt.distribute.workers import Workers
from keras_kv_ckpt.internals.graphs import captured, is_stateful, is_tracing_dataset, replace_input
from keras_kv_ckpt.table.rows import Floats, Keys
from keras_kv_ckpt.table.table import KvTable, each_table
from keras_kv_ckpt.training import host, running
from keras_kv_ckpt.training.variable import KvVariable

_MAX_ROOM = 32
_UNUSED = np.empty(0, np.float32)
_tracing = threading.local()


def fetch(anchor: KvVariable, keys: tf.Tensor) -> tf.Tensor:
    """The rows of `keys`, from whichever workers own them."""
    if tf.executing_eagerly():
        return tf.convert_to_tensor(_fetch(anchor.workers, [anchor.table], [keys.numpy()])[0])
    if anchor.workers.count > 1 and is_tracing_dataset():
        raise ValueError(
            f"On several workers, the table {anchor.path!r} cannot be used inside a `tf.data` pipeline, "
            "because all workers must look up in the same order. Call the layer in the model."
        )
    keys = tf.identity(keys)  # brings it into this graph
    wave: _Wave | None = getattr(_tracing, "wave", None)
    if wave is None or wave.graph is not keys.graph or wave.workers is not anchor.workers:
        wave = None
    if wave is None or not wave.can_take(keys):
        # An empty place costs microseconds, and a further exchange milliseconds.
        expected = 3 * len(wave.tables) if wave else max(running.tables_in_running_model(), 2)
        room = _MAX_ROOM if anchor.workers.count > 1 else expected
        wave = _tracing.wave = _Wave(anchor.workers, min(room, _MAX_ROOM))
    return wave.add(anchor.table, keys)


def _fetch(workers: Workers, tables: Sequence[KvTable], ids: Sequence[Keys]) -> list[Floats]:
    if workers.count > 1:
        return fetch_from_owners(workers, tables, ids)

    def gather(i: int) -> Floats:
        return tables[i].gather(ids[i].reshape(-1)).reshape(*ids[i].shape, tables[i].dim)

    return each_table(gather, tables, [part.size for part in ids])


class _Wave:
    def __init__(self, workers: Workers, room: int) -> None:
        tables: list[KvTable] = []

        def callback(*ids: Any) -> list[Any]:
            return _fetch(workers, tables, ids[: len(tables)]) + [_UNUSED] * (room - len(tables))

        no_ids = tf.compat.v1.placeholder_with_default(tf.zeros(0, tf.int64), shape=None)
        self.workers, self.tables, self.graph = workers, tables, tf.compat.v1.get_default_graph()
        self._rows = host.read(callback, [no_ids] * room, [tf.float32] * room, alone=workers.count > 1)
        self._callback = self._rows[0].op.inputs[0].op
        self._turn = captured(self.graph, host.turn()).name
        self._seen = len(self.graph.get_operations())
        self._waiting = {rows.op.name for rows in self._rows}
        self._waiting_resources: set[str | None] = {None} if is_stateful(self._callback) else set()
        self._is_open = True

    def add(self, table: KvTable, keys: tf.Tensor) -> tf.Tensor:
        position = len(self.tables)
        self.tables.append(weakref.proxy(table))
        replace_input(self._callback, len(self._callback.inputs) - len(self._rows) + position, keys)
        return self._rows[position]

    def can_take(self, keys: tf.Tensor) -> bool:
        if len(self.tables) == len(self._rows):
            return False
        operations = self.graph.get_operations()
        for op in operations[self._seen :]:
            self._follow(op)
        self._seen = len(operations)
        return self._is_open and keys.op.name not in self._waiting

    def _follow(self, op: tf.Operation) -> None:
        """Notes whether `op` will run after the callback.

        Beside inputs, TensorFlow orders stateful ops that share a resource, and those that have none.
        """
        resources: set[str | None] = {tensor.name for tensor in op.inputs if tensor.dtype == tf.resource}
        if self._turn in resources or op.type in ("PyFunc", "EagerPyFunc"):
            self._is_open = False  # it may change a table, and later lookups must see that
        if is_stateful(op) and not resources:
            resources = {None}
        sources = [tensor.op for tensor in op.inputs] + op.control_inputs
        if resources & self._waiting_resources or any(source.name in self._waiting for source in sources):
            self._waiting.add(op.name)
            self._waiting_resources |= resources
