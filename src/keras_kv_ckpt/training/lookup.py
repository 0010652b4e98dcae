"""Lookups as TensorFlow ops, whose gradient goes to the anchor as slices of keys."""

import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_kv_ckpt.internals.graphs import control_flow_around
from keras_kv_ckpt.table.table import KvTable
from keras_kv_ckpt.training import host, serving, waves
from keras_kv_ckpt.training.variable import KvVariable


def rows_of(anchor: KvVariable, keys: tf.Tensor) -> tf.Tensor:
    """The float32 rows of `keys`, which have any shape."""
    if (served := serving.lookup()) is not None:
        return served(anchor, keys)
    dim = anchor.table.dim
    rows = waves.fetch(anchor, keys)
    rows.set_shape(keys.shape.concatenate([dim]))
    return _with_gradient(anchor, rows, keys, lambda upstream: tf.reshape(upstream, [-1, dim]))


def can_sum_in_table(anchor: KvVariable) -> bool:
    return serving.lookup() is None and anchor.workers.count == 1


def sums_of(anchor: KvVariable, keys: tf.Tensor, bags: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """`unsorted_segment_sum(rows_of(keys), bags, size)`, without a tensor of all the rows."""
    table: KvTable = weakref.proxy(anchor.table)
    (sums,) = host.read(
        lambda keys, bags, size: [table.gather_sums(keys, bags, int(size))], [keys, bags, size], [tf.float32]
    )
    sums.set_shape([None, anchor.table.dim])
    return _with_gradient(anchor, sums, keys, lambda upstream: tf.gather(upstream, bags))


def _with_gradient(
    anchor: KvVariable, result: tf.Tensor, keys: tf.Tensor, per_key: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    shape, path = (1, anchor.table.dim), anchor.path
    branch = control_flow_around(result)
    if branch is not None and not anchor.trainable:
        return result

    def backward(upstream: Any) -> tf.IndexedSlices:
        if branch is not None and branch is not tf.compat.v1.get_default_graph():
            raise ValueError(
                f"TensorFlow cannot carry the keys of the table {path!r} back through control flow. Call the "
                "layer outside `tf.cond` and `tf.while_loop`, and pass its rows in."
            )
        values = per_key(tf.convert_to_tensor(upstream))
        return tf.IndexedSlices(values, tf.reshape(keys, [-1]), tf.constant(shape, tf.int64))

    attach = tf.custom_gradient(lambda _: (tf.identity(result), backward))
    return attach(tf.convert_to_tensor(anchor.value))
