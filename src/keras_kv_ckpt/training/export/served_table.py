"""A read-only copy of a table, made of stock TensorFlow ops."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from keras_kv_ckpt.table import initial, parallel
from keras_kv_ckpt.table.aligned import aligned_empty
from keras_kv_ckpt.table.kernels.records import scatter
from keras_kv_ckpt.table.keys import mix
from keras_kv_ckpt.table.memory import GrowingArray
from keras_kv_ckpt.table.rows import Floats, Keys, Rows, chunk_rows
from keras_kv_ckpt.table.snapshot import SectionSnapshot
from keras_kv_ckpt.table.table import KvTable
from keras_kv_ckpt.training.export import perfect_hash
from keras_kv_ckpt.training.export.perfect_hash import PerfectHash


class ServedTable:
    """Keys and rows at the places of a perfect hash, its pilots and the pool, all as plain variables.

    A stock hash table would be rebuilt at every load, and outlive its model.
    """

    def __init__(self, table: KvTable) -> None:
        index, keys, rows = _copy(table)
        self._dim, self._index = table.dim, index
        self._keys, self._rows = _variable("keys", keys), _variable("rows", rows)
        self._pilots, self._pool = _variable("pilots", index.pilots), _variable("pool", table.pool.copy())
        self.variables = self._keys, self._rows, self._pilots, self._pool

    def lookup(self, keys: tf.Tensor) -> tf.Tensor:
        flat = tf.reshape(keys, [-1])
        places = self._places(flat)
        is_unseen = tf.not_equal(_take(self._keys, places), flat)
        stored = _take(self._rows, tf.where(is_unseen, np.int64(0), places))  # one place stays in the cache
        # Redirecting positions is much faster than writing the initial rows over the stored ones.
        unseen, size = tf.where(is_unseen), tf.size(flat)
        distinct, which = tf.unique(tf.gather_nd(flat, unseen))
        sources = tf.tensor_scatter_nd_update(tf.range(size), unseen, size + which)
        rows = tf.gather(tf.concat([stored, self._initial_rows(distinct)], 0), sources)
        rows = tf.reshape(rows, tf.concat([tf.shape(keys), [self._dim]], 0))
        return tf.ensure_shape(rows, keys.shape.concatenate([self._dim]))

    def release(self) -> None:
        """Frees the memory now. Graphs refer to the variables until the garbage collector comes by."""
        for variable in self.variables:
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.zeros([0], variable.dtype))

    def _places(self, keys: tf.Tensor) -> tf.Tensor:
        def pilots_at(groups: _Bits) -> _Bits:
            return _Bits.of(tf.cast(_take(self._pilots, groups.signed()), tf.int64))

        return self._index.place_bits(_Bits.of(keys), pilots_at).signed()

    def _initial_rows(self, keys: tf.Tensor) -> tf.Tensor:
        """`initial.initial_rows`."""
        seeds = mix(initial.pool_seed(_Bits.of(keys[:, None])))
        chosen = initial.pool_row(seeds, initial.column_factors(self._dim), np.uint64(self._pool.shape[0]))
        places = chosen.signed() * self._dim + np.arange(self._dim)
        return tf.gather_nd(tf.reshape(self._pool, [-1]), places[..., None])


class _Bits:
    """A uint64 tensor with the operators of the hash functions. A `tf.Tensor` has no `>>`."""

    def __init__(self, tensor: tf.Tensor) -> None:
        self._tensor = tensor

    @staticmethod
    def of(signed: tf.Tensor) -> "_Bits":
        return _Bits(tf.bitcast(signed, tf.uint64))

    def signed(self) -> tf.Tensor:
        return tf.bitcast(self._tensor, tf.int64)

    def __xor__(self, other: Any) -> "_Bits":
        return self._apply(tf.bitwise.bitwise_xor, other)

    def __mul__(self, other: Any) -> "_Bits":
        return self._apply(tf.multiply, other)

    def __rshift__(self, other: Any) -> "_Bits":
        return self._apply(tf.bitwise.right_shift, other)

    def _apply(self, op: Callable[..., tf.Tensor], other: Any) -> "_Bits":
        return _Bits(op(self._tensor, other._tensor if isinstance(other, _Bits) else other))


def _take(variable: tf.Variable, places: tf.Tensor) -> tf.Tensor:
    """`tf.gather`, but faster on memory that is not in the cache."""
    return variable.gather_nd(places[:, None])


def _copy(table: KvTable) -> tuple[PerfectHash, Keys, Floats]:
    """The rows as they are at one step. Raises `FloatingPointError` if any is not finite."""
    with table.snapshot() as snapshot:
        section = snapshot.sections["rows"]
        # With a row for key 0, padding needs no op of its own, and an empty table has something to gather.
        zero = np.zeros(int(table.mask_zero or not section.total), np.int64)
        index, any_key = _index_of(section, zero)
        keys, rows = aligned_empty((index.size,), np.int64), GrowingArray((table.dim,), np.float32)
        keys.fill(any_key)  # whose lookups never come to a spare place
        rows.reserve(index.size)

        def place(_: int, chunk: Rows) -> None:
            places = index.places(chunk.keys)
            keys[places] = chunk.keys
            scatter(rows.array, places, chunk.values)

        place(0, Rows(zero, table.lookup(zero)))
        _for_each_chunk(section, place)
    return index, keys, rows.array


def _index_of(section: SectionSnapshot, extra: Keys) -> tuple[PerfectHash, int]:
    """The perfect hash of the section's keys and the `extra` ones, and one of those keys."""
    keys = np.empty(section.total + len(extra), np.int64)
    keys[section.total :] = extra
    _for_each_chunk(section, lambda start, chunk: np.copyto(keys[start : start + len(chunk)], chunk.keys))
    return perfect_hash.build(keys), int(keys[0])


def _for_each_chunk(section: SectionSnapshot, function: Callable[[int, Rows], None]) -> None:
    step = min(chunk_rows(section.dim), section.total + 1)
    parallel.each(
        lambda start: function(start, section.read(start, start + step, Rows.empty(step, section.dim))),
        range(0, section.total, step),
        parallel.cost(section.total, section.dim),
    )


def _variable(name: str, array: NDArray[Any]) -> tf.Variable:
    """A variable in the array's own memory, if that is aligned. `tf.Variable(array)` would copy it."""
    with tf.init_scope(), tf.device("CPU:0"):
        is_aligned = array.ctypes.data % 64 == 0
        value = tf.experimental.dlpack.from_dlpack(array.__dlpack__()) if is_aligned else array
        return tf.Variable(value, trainable=False, name=name)
