"""Making a step on several replicas equal to one step on the whole batch."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf


def count() -> int:
    context = tf.distribute.get_replica_context()
    return 1 if context is None else int(context.num_replicas_in_sync)


def index() -> int:
    """This replica's number in the job."""
    return (
        0
        if count() == 1
        else int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group))
    )


def run_once(update: Callable[..., tf.Tensor], slices: list[tf.IndexedSlices], shared: Any) -> tf.Tensor:
    """Calls `update` once in this process, on the joined slices of its replicas."""
    if count() == 1 or len(tf.distribute.get_strategy().extended.worker_devices) == 1:
        return update(slices, shared)

    def merged(strategy: tf.distribute.Strategy, *values: Any) -> tf.Tensor:
        keys, rows, shared = (strategy.experimental_local_results(value) for value in values)
        joined = [
            tf.IndexedSlices(
                tf.concat([part[i] for part in rows], 0), tf.concat([part[i] for part in keys], 0)
            )
            for i in range(len(slices))
        ]
        return update(joined, shared[0])

    keys, rows = [part.indices for part in slices], [part.values for part in slices]
    return tf.distribute.get_replica_context().merge_call(merged, args=(keys, rows, shared))


def check_optimizer(optimizer: keras.Optimizer) -> None:
    if count() > 1 and optimizer.gradient_accumulation_steps:
        raise ValueError(
            "`gradient_accumulation_steps` cannot train a `KvEmbedding` on several replicas, because Keras "
            "keeps each replica's own sum in a variable that is saved once. Use a larger batch instead."
        )


def clips(optimizer: keras.Optimizer) -> bool:
    return bool(optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue)


def summed(grads: Sequence[Any]) -> list[Any]:
    present = [tf.convert_to_tensor(grad) for grad in grads if grad is not None]
    sums = iter(tf.distribute.get_replica_context().all_reduce("SUM", present) if present else ())
    return [None if grad is None else next(sums) for grad in grads]


def clipped_shares(optimizer: keras.Optimizer, sums: Sequence[Any], table_norm: tf.Tensor) -> list[Any]:
    """Equal shares of the clipped `sums`, too small for Keras to clip again.

    Left alone, Keras clips each replica's gradient, so the result would depend on their number.
    """
    scale = optimizer.loss_scale_factor or 1
    present = [grad / scale for grad in sums if grad is not None]
    if optimizer.clipnorm:
        present = [tf.clip_by_norm(grad, optimizer.clipnorm) for grad in present]
    elif optimizer.clipvalue:
        present = [tf.clip_by_value(grad, -optimizer.clipvalue, optimizer.clipvalue) for grad in present]
    else:
        present = tf.clip_by_global_norm([*present, table_norm], optimizer.global_clipnorm)[0]
    clipped = iter(present)
    return [None if grad is None else next(clipped) * (scale / count()) for grad in sums]


def finite_on_all_or_none(grads: Sequence[Any]) -> list[Any]:
    """Spoils a gradient on every replica if one is not finite, so that all skip the step or none does."""
    if count() == 1:
        return list(grads)
    values = [
        grad.values if isinstance(grad, tf.IndexedSlices) else grad for grad in grads if grad is not None
    ]
    finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(value)) for value in values])
    verdict = tf.distribute.get_replica_context().all_reduce("SUM", tf.where(finite, 0.0, float("nan")))
    return [*grads, verdict]  # checked like the others, and dropped for want of a variable


def first_holders(keys: tf.Tensor) -> tf.Tensor:
    """Whether no replica before this one has each of its distinct `keys`."""
    context = tf.distribute.get_replica_context()
    pairs = context.all_gather(
        tf.stack([keys, tf.fill(tf.shape(keys), tf.constant(index(), tf.int64))], 1), 0
    )
    distinct, places = tf.unique(pairs[:, 0])
    holders = tf.gather(tf.math.unsorted_segment_min(pairs[:, 1], places, tf.size(distinct)), places)
    return tf.boolean_mask(holders, pairs[:, 1] == index()) == index()
