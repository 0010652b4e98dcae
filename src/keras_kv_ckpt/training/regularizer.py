"""`embeddings_regularizer`, which sees the distinct rows of a batch as if they were the whole matrix."""

import threading
from typing import Any

import keras
import tensorflow as tf

from keras_kv_ckpt.distribute import replicas
from keras_kv_ckpt.internals.graphs import graphs_around, is_on_tape
from keras_kv_ckpt.internals.layers import is_inferring_shapes
from keras_kv_ckpt.table.gradient import Distinct
from keras_kv_ckpt.table.rows import Ints, Keys
from keras_kv_ckpt.training import host

_SUMS_OVER_ROWS = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)


class BatchRegularizer(threading.local):
    """Keras calls it for the anchor's share of `model.losses`. Each replica runs in a thread of its own.

    It takes rows from the lookups' own results, so its gradient adds nothing to the keys' counts.
    """

    def __init__(self, regularizer: Any, mask_zero: bool) -> None:
        self._regularizer, self._mask_zero = regularizer, mask_zero
        self._lookups: list[tuple[tf.Tensor, tf.Tensor]] = []
        self._is_spent = self._has_missed_rows = False

    def on_forward_pass(self) -> None:
        # A training step may call two towers that share the table, each as a pass of its own.
        graph = _current_graph()
        self._lookups = [
            (keys, rows)
            for keys, rows in ([] if self._is_spent else self._lookups)
            if (is_on_tape(rows) if graph is None else graph in _graphs_around(keys))
        ]
        self._is_spent = self._has_missed_rows = False

    def on_update(self, path: str) -> None:
        self._is_spent = True
        if self._has_missed_rows:
            raise ValueError(
                f"The `embeddings_regularizer` of {path!r} cannot see rows that are looked up inside another "
                "`tf.function` than the loss. Remove that inner `tf.function`."
            )

    def record(self, keys: tf.Tensor, rows: tf.Tensor) -> None:
        if not is_inferring_shapes():
            self._lookups.append((tf.reshape(keys, [-1]), tf.reshape(rows, [-1, rows.shape[-1]])))

    def __call__(self, anchor: object) -> tf.Tensor:
        graph = _current_graph()
        lookups = [pair for pair in self._lookups if _graphs_around(pair[0])[0] is graph]
        # Rows from a pass outside the tape would carry no gradient.
        lookups = [pair for pair in lookups if is_on_tape(pair[1])] or lookups
        is_nested = any(graph in _graphs_around(keys)[1:] for keys, _ in self._lookups)
        self._is_spent, self._has_missed_rows = True, is_nested or not lookups
        if not lookups:
            return tf.zeros(())
        keys, rows = (tf.concat(parts, 0) for parts in zip(*lookups, strict=True))
        firsts = tf.ensure_shape(host.call(_first_positions, [keys], [tf.int64], stateful=False)[0], [None])
        distinct = tf.gather(keys, firsts)
        counted = tf.not_equal(distinct, 0) if self._mask_zero else tf.ones_like(distinct, tf.bool)
        if replicas.count() > 1:
            if type(self._regularizer) not in _SUMS_OVER_ROWS:
                raise ValueError(
                    "On several replicas, `embeddings_regularizer` must be L1, L2 or L1L2, because each "
                    f"sees only some of the rows. Received: {self._regularizer}"
                )
            counted &= replicas.first_holders(distinct)
        # Keras averages this loss over the replicas.
        return self._regularizer(tf.gather(rows, tf.boolean_mask(firsts, counted))) * replicas.count()


def _first_positions(keys: Keys) -> list[Ints]:
    """Several times as fast as `tf.unique`."""
    distinct = Distinct.of(keys)
    return [distinct.order[distinct.starts]]


def _current_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def _graphs_around(tensor: tf.Tensor) -> list[tf.Graph | None]:
    """Its own graph, which is `None` for an eager tensor, and then the outer ones."""
    return graphs_around(tensor.graph if tf.is_symbolic_tensor(tensor) else None)
