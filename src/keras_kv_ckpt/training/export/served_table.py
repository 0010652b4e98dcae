"""A read-only copy of a table, made of stock TensorFlow ops."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from keras_kv_ckpt.table import initial
from keras_kv_ckpt.table.keys import mix
from keras_kv_ckpt.table.memory import aligned_empty
from keras_kv_ckpt.table.rows import Floats, Keys, Rows, chunk_rows
from keras_kv_ckpt.table.table import KvTable
from keras_kv_ckpt.training.export import perfect_hash


class ServedTable:
    """Keys, rows, their index and the pool, all as plain variables.

    A stock hash table finds keys about as fast. But it is rebuilt at every load, and outlives its model.
    """

    def __init__(self, table: KvTable) -> None:
        keys, rows = _copy(table)
        index = perfect_hash.build(keys)
        self._dim, self._group_factor = table.dim, index.group_factor
        self._keys, self._rows = _variable("keys", keys), _variable("rows", rows)
        self._factors = _variable("factors", index.factors.view(np.int64))
        self._positions = _variable("positions", index.positions)
        self._pool = _variable("pool", table.pool.copy())

    def lookup(self, keys: tf.Tensor) -> tf.Tensor:
        flat = tf.reshape(keys, [-1])
        bits = tf.bitcast(flat, tf.uint64)
        factors = tf.bitcast(_probe(self._factors, bits, self._group_factor), tf.uint64)
        positions = _probe(self._positions, bits, factors)
        unseen = tf.where(tf.not_equal(tf.gather(self._keys, positions), flat))
        rows = tf.gather(self._rows, positions)
        rows = tf.tensor_scatter_nd_update(rows, unseen, self._initial_rows(tf.gather(flat, unseen)))
        rows = tf.reshape(rows, tf.concat([tf.shape(keys), [self._dim]], 0))
        return tf.ensure_shape(rows, keys.shape.concatenate([self._dim]))

    def release(self) -> None:
        """Frees the memory now. Graphs refer to the variables until the garbage collector comes by."""
        for variable in (self._keys, self._rows, self._factors, self._positions):
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.zeros([0], variable.dtype))

    def _initial_rows(self, keys: tf.Tensor) -> tf.Tensor:
        """`initial.initial_rows` for a column of keys."""
        seeds = mix(initial.pool_seed(tf.bitcast(keys, tf.uint64)))
        chosen = initial.pool_row(seeds, initial.column_factors(self._dim), np.uint64(self._pool.shape[0]))
        places = tf.bitcast(chosen, tf.int64) * self._dim + np.arange(self._dim)
        return tf.gather(tf.reshape(self._pool, [-1]), places)


def _probe(variable: tf.Variable, bits: tf.Tensor, factor: Any) -> tf.Tensor:
    places = perfect_hash.scatter(bits, factor, np.uint64(variable.shape[0]))
    return tf.gather(variable, tf.bitcast(places, tf.int64))


def _copy(table: KvTable) -> tuple[Keys, Floats]:
    """The rows as they are at one step. Raises `FloatingPointError` if any is not finite."""
    with table.snapshot() as snapshot:
        section = snapshot.sections["rows"]
        # With a row for key 0, padding needs no op of its own, and an empty table has something to gather.
        extra = int(table.mask_zero or not section.total)
        keys = aligned_empty((extra + section.total,), np.int64)
        rows = aligned_empty((len(keys), table.dim))
        keys[:extra] = 0
        rows[:extra] = table.lookup(keys[:extra])
        step = chunk_rows(table.dim)
        counts, ages = np.empty((2, min(step, section.total)), np.int64)
        for start in range(0, section.total, step):
            rest = slice(extra + start, None)
            section.read(start, start + step, Rows(keys[rest], rows[rest], {}, counts, ages))
    return keys, rows


def _variable(name: str, array: NDArray[Any]) -> tf.Variable:
    """A variable in the array's own memory, if that is aligned. `tf.Variable(array)` would copy it."""
    with tf.init_scope(), tf.device("CPU:0"):
        is_aligned = array.ctypes.data % 64 == 0
        value = tf.experimental.dlpack.from_dlpack(array.__dlpack__()) if is_aligned else array
        return tf.Variable(value, trainable=False, name=name)
