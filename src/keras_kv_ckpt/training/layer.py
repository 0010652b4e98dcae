"""The `KvEmbedding` layer."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kv_ckpt.distribute.strategy import workers_of
from keras_kv_ckpt.errors import whole_number
from keras_kv_ckpt.internals.layers import WatchedLayer, making_real_variables
from keras_kv_ckpt.internals.saving import serialize_shared
from keras_kv_ckpt.table import memory, parallel
from keras_kv_ckpt.table.initial import pool_rows
from keras_kv_ckpt.table.rows import MAX_DIM, Floats
from keras_kv_ckpt.table.table import KvTable
from keras_kv_ckpt.training import hooks, lookup, pooling, row_rules, serving, weight_files
from keras_kv_ckpt.training.ids import is_present, to_keys
from keras_kv_ckpt.training.regularizer import BatchRegularizer
from keras_kv_ckpt.training.variable import KvVariable, PoolVariable

hooks.install()


@keras.saving.register_keras_serializable("keras_kv_ckpt")
class KvEmbedding(WatchedLayer):
    """Turns ids into trainable vectors, like `Embedding`, but with no vocabulary.

    ```python
    ids = keras.Input((), dtype="int64")
    rows = kv.KvEmbedding(16, name="users")(ids)
    ```

    Each int64 or string is its own key. A key gets a row when it is first trained; until then it has an
    initial row that depends on the key alone. Looking up changes nothing.

    Args:
        output_dim: The length of a row.
        embeddings_initializer: Draws the pool of values that initial rows are made of.
        embeddings_regularizer: Applied to the distinct rows of each batch.
        mask_zero: Whether 0 and `""` are padding: masked, looked up as zeros, and never stored.
        combiner: `"sum"`, `"mean"` or `"sqrtn"` pools over the last axis of the ids.
        optimizer: Trains these rows in place of the model's optimizer.
        min_count: How often a key must occur in training to get a row.
        ttl_steps: Eviction drops keys that have not been updated for more than this many steps.
        min_norm: Eviction drops rows whose L2 norm is below this.
        max_rows: After each step, the least recently updated rows above this number are dropped.
        **layer_args: Those of any layer, such as `name`, `dtype` and `trainable`.

    Call arguments:
        ids: Integers or strings of any shape, dense, ragged or sparse.
        id_weights: For a `combiner`, one weight for each id.

    Output shape:
        That of `ids` with `output_dim` added or, under a `combiner`, in place of its last axis.
    """

    def __init__(
        self,
        output_dim: int,
        *removed: Any,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        mask_zero: bool = False,
        combiner: str | None = None,
        optimizer: Any = None,
        min_count: int = 1,
        ttl_steps: int | None = None,
        min_norm: float | None = None,
        max_rows: int | None = None,
        **layer_args: Any,
    ) -> None:
        if removed or "input_dim" in layer_args:
            raise TypeError(
                "`KvEmbedding` has no `input_dim`, because its table grows with the ids that it sees. Write "
                "`KvEmbedding(output_dim)`, and pass any other argument by name."
            )
        if keras.config.backend() != "tensorflow":
            raise RuntimeError(
                f"`KvEmbedding` needs Keras's TensorFlow backend, not {keras.config.backend()!r}. Set "
                "KERAS_BACKEND=tensorflow before importing Keras."
            )
        if combiner is not None and combiner not in pooling.COMBINERS:
            raise ValueError(
                f"`combiner` must be None or one of {pooling.COMBINERS}. Received: combiner={combiner!r}"
            )
        if not isinstance(mask_zero, bool):
            raise ValueError(f"`mask_zero` must be True or False. Received: mask_zero={mask_zero!r}")
        super().__init__(**layer_args | {"autocast": False})
        if self.variable_dtype == "float64":
            raise ValueError('Rows are float32, so `KvEmbedding` cannot be float64. Pass `dtype="float32"`.')
        self.supports_jit = False
        self.output_dim = whole_number("output_dim", output_dim, maximum=MAX_DIM)
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        self.embeddings_regularizer = keras.regularizers.get(embeddings_regularizer)
        self.mask_zero, self.combiner = mask_zero, combiner
        with making_real_variables():
            self.optimizer = keras.optimizers.get(optimizer)
        if self.optimizer is not None:
            row_rules.rule_of(self.optimizer)

        parallel.set_threads(tf.config.threading.get_intra_op_parallelism_threads())
        memory.keep_temporaries()
        workers = workers_of(tf.distribute.get_strategy())
        table = KvTable(
            self.output_dim,
            pool=self._draw_pool(),
            mask_zero=mask_zero,
            min_count=min_count,
            ttl_steps=ttl_steps,
            min_norm=min_norm,
            max_rows=max_rows,
        )
        table.worker, table.num_workers = workers.index, workers.count
        with keras.name_scope(self.name, caller=self):
            self.embeddings = KvVariable(table, workers, self.optimizer)
            self.pool = PoolVariable(table)
        self.embeddings.trainable = self.trainable
        if self.embeddings_regularizer is not None:
            self.embeddings.regularizer = BatchRegularizer(self.embeddings_regularizer, mask_zero)
        self.built = True

    @property
    def table(self) -> KvTable:
        """This worker's rows."""
        return self.embeddings.table

    def call(self, ids: Any, id_weights: Any = None) -> Any:
        if (
            tf.distribute.has_strategy()
            and workers_of(tf.distribute.get_strategy()) is not self.embeddings.workers
        ):
            raise ValueError(
                f"The layer {self.name!r} was made outside the scope of the strategy that runs it, so its "
                "rows are not shared out among these workers. Make it inside `with strategy.scope():`."
            )
        if self.combiner is not None:
            return self._pool(pooling.as_bags(ids, id_weights), self.combiner)
        if id_weights is not None:
            raise ValueError(f"`id_weights` needs a `combiner`, which the layer {self.name!r} does not have.")
        if isinstance(ids, tf.RaggedTensor):
            return ids.with_flat_values(self.call(ids.flat_values))
        if isinstance(ids, tf.SparseTensor):
            rows = tf.scatter_nd(
                ids.indices, self.call(ids.values), tf.concat([ids.dense_shape, [self.output_dim]], 0)
            )
            return tf.ensure_shape(rows, self.compute_output_shape(ids.shape))
        return tf.cast(self._rows(to_keys(ids, self.mask_zero, self.name)), self.compute_dtype)

    def _rows(self, keys: tf.Tensor) -> tf.Tensor:
        rows = lookup.rows_of(self.embeddings, keys)
        if self.embeddings.regularizer is not None and serving.lookup() is None:
            self.embeddings.regularizer.record(keys, rows)
        return rows

    def _pool(self, bags: pooling.Bags, combiner: str) -> Any:
        keys = to_keys(bags.ids, self.mask_zero, self.name)
        weights = tf.cast(keys != 0, tf.float32) if self.mask_zero else tf.ones_like(keys, tf.float32)
        if bags.weights is not None:
            weights *= tf.cast(bags.weights, tf.float32)
            sums = tf.math.unsorted_segment_sum(self._rows(keys) * weights[:, None], bags.bags, bags.size)
        elif self.embeddings_regularizer is None and lookup.can_sum_in_table(self.embeddings):
            sums = lookup.sums_of(self.embeddings, keys, bags.bags, bags.size)
        else:
            sums = tf.math.unsorted_segment_sum(self._rows(keys), bags.bags, bags.size)
        pooled = sums if combiner == "sum" else pooling.normalize(sums, weights, bags, combiner)
        return bags.shape(tf.cast(pooled, self.compute_dtype))

    def _draw_pool(self) -> Floats:
        if np.ndim(getattr(self.embeddings_initializer, "value", 0)) > 1:
            raise ValueError(
                "`embeddings_initializer` cannot be a matrix, because rows have no position. Call "
                "`layer.table.upsert(np.arange(len(matrix)), matrix)` instead."
            )
        with tf.init_scope():
            shape = (pool_rows(self.output_dim), self.output_dim)
            return np.asarray(self.embeddings_initializer(shape, dtype="float32"), np.float32)

    def compute_output_shape(self, ids_shape: Any) -> tuple[int | None, ...]:
        return (*(ids_shape if self.combiner is None else ids_shape[:-1]), self.output_dim)

    def compute_output_spec(self, ids: Any, id_weights: Any = None) -> keras.KerasTensor:
        if self.combiner is not None and len(ids.shape) < 2:
            raise ValueError(
                f"The `combiner` of {self.name!r} would pool over the batch. Give each example a list of "
                f"ids, as in `keras.Input((None,), dtype='int64')`. Received: ids of shape {ids.shape}"
            )
        shape = self.compute_output_shape(ids.shape)
        ragged = getattr(ids, "ragged", False) and len(shape) > 2
        return keras.KerasTensor(shape, self.compute_dtype, ragged=ragged)

    def compute_mask(self, ids: Any, mask: Any = None) -> Any:
        if not self.mask_zero or self.combiner is not None:
            return None
        if keras.backend.is_keras_tensor(ids):
            return keras.ops.not_equal(ids, "" if ids.dtype == "string" else 0)
        return is_present(ids)

    def on_forward_pass(self) -> None:
        if self.embeddings.regularizer is not None:
            self.embeddings.regularizer.on_forward_pass()

    def on_tensorflow_save(self) -> None:
        raise ValueError(
            f"TensorFlow's own saving cannot see the rows of the layer {self.name!r}. In place of "
            "`model.export` or `tf.saved_model.save`, use `kv.export(model, path)`. In place of "
            "`tf.train.Checkpoint`, use `kv.save` and `kv.restore`."
        )

    def save_own_variables(self, store: Any) -> None:
        self.embeddings.require_whole_table("Keras's own saving")
        weight_files.save_to_store(self.table, store)

    def load_own_variables(self, store: Any) -> None:
        self.embeddings.require_whole_table("Keras's own loading")
        self.pool.assign(weight_files.load_from_store(self.table, store, self.name))
        self.embeddings.set_slot_owner(None)

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super().get_config()
        return config | {
            "output_dim": self.output_dim,
            "embeddings_initializer": keras.initializers.serialize(self.embeddings_initializer),
            "embeddings_regularizer": keras.regularizers.serialize(self.embeddings_regularizer),
            "mask_zero": self.mask_zero,
            "combiner": self.combiner,
            "optimizer": self.optimizer and serialize_shared(self.optimizer),
            "min_count": self.table.min_count,
            "ttl_steps": self.table.ttl_steps,
            "min_norm": self.table.min_norm,
            "max_rows": self.table.max_rows,
        }

    def __repr__(self) -> str:
        if not hasattr(self, "embeddings"):
            return str(super().__repr__())
        size = f"rows={len(self.table):,}, bytes={self.table.nbytes:,}"
        return f"<KvEmbedding name={self.name}, dim={self.output_dim}, {size}>"
