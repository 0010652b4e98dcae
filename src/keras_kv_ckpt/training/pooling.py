"""Seeing dense, ragged and sparse ids as flat lists, for a combiner."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

COMBINERS = ("sum", "mean", "sqrtn")


class Bags(NamedTuple):
    """`ids[i]`, with `weights[i]`, is in list `bags[i]` of `size`. `shape` arranges the results."""

    ids: tf.Tensor
    weights: tf.Tensor | None
    bags: tf.Tensor
    size: tf.Tensor
    shape: Callable[[tf.Tensor], Any]


def as_bags(ids: Any, weights: Any) -> Bags:
    """The lists along the last axis of `ids`."""
    if weights is not None and _kind(weights) != _kind(ids):
        raise TypeError(
            f"`id_weights` must be {_kind(ids)}, like the ids. Received: {_kind(weights)} weights"
        )
    if isinstance(ids, tf.RaggedTensor):
        if weights is not None:
            weights = _if_equal(ids.row_splits, weights.row_splits, weights.values)
        if ids.values.shape.rank > 1:
            inner = as_bags(ids.values, weights)
            return inner._replace(shape=lambda rows: ids.with_values(inner.shape(rows)))
        lists = tf.cast(ids.value_rowids(), tf.int64)
        return Bags(ids.values, weights, lists, ids.nrows(tf.int64), lambda rows: rows)

    if ids.shape.rank == 0:
        raise ValueError("A `combiner` pools over the last axis of the ids, but a scalar has none.")
    if isinstance(ids, tf.SparseTensor):
        outer, flat = ids.dense_shape[:-1], ids.values
        lists = tf.reduce_sum(ids.indices[:, :-1] * tf.math.cumprod(outer, exclusive=True, reverse=True), 1)
        if weights is not None:
            weights = _if_equal(ids.indices, weights.indices, weights.values)
    else:
        shape = tf.shape(ids, tf.int64)
        outer, flat = shape[:-1], tf.reshape(ids, [-1])
        lists = tf.reshape(
            tf.broadcast_to(tf.range(tf.reduce_prod(outer))[:, None], [tf.reduce_prod(outer), shape[-1]]),
            [-1],
        )
        if weights is not None:
            weights = _if_equal(shape, tf.shape(weights, tf.int64), tf.reshape(weights, [-1]))

    def unflatten(rows: tf.Tensor) -> tf.Tensor:
        shaped = tf.reshape(rows, tf.concat([outer, [rows.shape[-1]]], 0))
        shaped.set_shape(ids.shape[:-1].concatenate(rows.shape[-1:]))
        return shaped

    return Bags(flat, weights, lists, tf.reduce_prod(outer), unflatten)


def normalize(sums: tf.Tensor, weights: tf.Tensor, bags: Bags, combiner: str) -> tf.Tensor:
    """Turns weighted sums into means, or divides them by the root of their squared weights."""
    totals = tf.math.unsorted_segment_sum(weights if combiner == "mean" else weights**2, bags.bags, bags.size)
    # Dividing an empty list's zeros by one, unlike `divide_no_nan` after a root, keeps gradients finite.
    divisors = tf.where(totals == 0, 1.0, totals)
    factors = tf.where(totals == 0, 0.0, 1 / divisors if combiner == "mean" else tf.math.rsqrt(divisors))
    return sums * factors[:, None]


def _kind(tensor: Any) -> str:
    return (
        "ragged"
        if isinstance(tensor, tf.RaggedTensor)
        else "sparse"
        if isinstance(tensor, tf.SparseTensor)
        else "dense"
    )


def _if_equal(of_ids: tf.Tensor, of_weights: tf.Tensor, weights: Any) -> Any:
    message = "`id_weights` must have one weight for each id"
    with tf.control_dependencies(
        [tf.debugging.assert_equal(of_ids, tf.cast(of_weights, of_ids.dtype), message)]
    ):
        return tf.identity(weights)
