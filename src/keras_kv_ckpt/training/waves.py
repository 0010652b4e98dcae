"""Merges the lookups of a step on several workers, because a round trip costs more than its bytes.

Layers are traced one at a time. So the first lookup makes a callback with room for many, and each later
one is wired into it, unless its ids have to wait for that callback.
"""

import threading
import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from keras_kv_ckpt import internals
from keras_kv_ckpt.distribute.sharding import fetch_from_owners
from keras_kv_ckpt.distribute.workers import Workers
from keras_kv_ckpt.table.table import KvTable
from keras_kv_ckpt.training import host
from keras_kv_ckpt.training.variable import KvVariable

_ROOM = 32
_UNUSED = np.empty(0, np.float32)
_tracing = threading.local()


def fetch(anchor: KvVariable, keys: tf.Tensor) -> tf.Tensor:
    """The rows of `keys`, from whichever workers own them."""
    if tf.executing_eagerly():
        return tf.convert_to_tensor(fetch_from_owners(anchor.workers, [anchor.table], [keys.numpy()])[0])
    keys = tf.identity(keys)  # brings it into this graph
    wave: _Wave | None = getattr(_tracing, "wave", None)
    if wave is None or not wave.can_take(keys):
        wave = _tracing.wave = _Wave(anchor.workers)
    return wave.add(anchor.table, keys)


class _Wave:
    def __init__(self, workers: Workers) -> None:
        tables: list[KvTable] = []

        def callback(*ids: Any) -> list[Any]:
            return fetch_from_owners(workers, tables, ids[: len(tables)]) + [_UNUSED] * (_ROOM - len(tables))

        no_ids = tf.compat.v1.placeholder_with_default(tf.zeros(0, tf.int64), shape=None)
        self._tables, self._graph = tables, tf.compat.v1.get_default_graph()
        self._rows = host.read(callback, [no_ids] * _ROOM, [tf.float32] * _ROOM, alone=True)
        self._callback = self._rows[0].op.inputs[0].op
        self._turn = self._graph.capture(host.turn()).name
        self._seen = len(self._graph.get_operations())
        self._waiting = {rows.op.name for rows in self._rows}
        self._waiting_resources: set[str | None] = set()
        self._is_open = True

    def add(self, table: KvTable, keys: tf.Tensor) -> tf.Tensor:
        position = len(self._tables)
        self._tables.append(weakref.proxy(table))
        internals.replace_input(self._callback, len(self._callback.inputs) - _ROOM + position, keys)
        return self._rows[position]

    def can_take(self, keys: tf.Tensor) -> bool:
        if keys.graph is not self._graph or len(self._tables) == _ROOM:
            return False
        operations = self._graph.get_operations()
        for op in operations[self._seen :]:
            self._follow(op)
        self._seen = len(operations)
        return self._is_open and keys.op.name not in self._waiting

    def _follow(self, op: tf.Operation) -> None:
        """Notes whether `op` will run after the callback.

        Beside inputs, TensorFlow orders stateful ops that share a resource, and those that have none.
        """
        resources: set[str | None] = {tensor.name for tensor in op.inputs if tensor.dtype == tf.resource}
        if self._turn in resources:  # an update, which later lookups must see
            self._is_open = False
        if internals.is_stateful(op) and not resources:
            resources = {None}
        sources = [tensor.op for tensor in op.inputs] + op.control_inputs
        if resources & self._waiting_resources or any(source.name in self._waiting for source in sources):
            self._waiting.add(op.name)
            self._waiting_resources |= resources
