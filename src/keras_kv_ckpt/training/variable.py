"""The two Keras variables of a table: the anchor that stands for its rows, and its pool."""

import weakref
from collections.abc import Mapping
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from keras_kv_ckpt.distribute.workers import Workers
from keras_kv_ckpt.internals.layers import WatchedVariable
from keras_kv_ckpt.table.rows import Floats
from keras_kv_ckpt.table.table import KvTable
from keras_kv_ckpt.training import weight_records

_anchors: weakref.WeakValueDictionary[int, "KvVariable"] = weakref.WeakValueDictionary()


class KvVariable(WatchedVariable):
    """Stands for a table in `model.trainable_weights`. Its gradient is `tf.IndexedSlices` of keys.

    ```python
    records = layer.embeddings.numpy()  # a copy of the table
    records["key"], records["values"]
    ```

    As a tensor it is one row that means nothing. Keras's optimizers hand its gradient to the table.

    Attributes:
        table: This worker's rows.
        own_optimizer: The layer's `optimizer=`.
        slot_owner: A weak reference to the optimizer whose slots the table has, if that is known.
    """

    def __init__(self, table: KvTable, workers: Workers, own_optimizer: keras.Optimizer | None) -> None:
        self.table, self.workers, self.own_optimizer = table, workers, own_optimizer
        self.slot_owner: weakref.ref[keras.Optimizer] | None = None
        self._former_owners: weakref.WeakSet[keras.Optimizer] = weakref.WeakSet()
        super().__init__("zeros", (1, table.dim), "float32", autocast=False, name="embeddings")

    def on_value(self) -> None:
        _anchors[id(self.value)] = self

    @staticmethod
    def of(variable: object) -> "KvVariable | None":
        """The anchor that `variable` is, also if it comes as the bare `tf.Variable`."""
        return variable if isinstance(variable, KvVariable) else _anchors.get(id(variable))

    @staticmethod
    def all_in(layer: keras.Layer) -> list["KvVariable"]:
        return [weight for weight in layer.weights if isinstance(weight, KvVariable)]

    @staticmethod
    def any_in(candidate: object) -> bool:
        """Whether it is a layer or a model with a table."""
        return isinstance(candidate, keras.Layer) and bool(KvVariable.all_in(candidate))

    def check_slot_owner(self, optimizer: keras.Optimizer, slots: Mapping[str, float]) -> None:
        if (slots or optimizer.gradient_accumulation_steps) and optimizer in self._former_owners:
            raise ValueError(
                f"The table {self.path!r} has been trained by another optimizer since {optimizer.name!r} "
                "last did, and it keeps the state of only one. Compile with a new optimizer, or give the "
                "layer one for good with `KvEmbedding(..., optimizer=...)`."
            )

    def claim_slots(self, optimizer: keras.Optimizer, slots: Mapping[str, float], has_trained: bool) -> None:
        """Makes the table's slots those of `optimizer`: a new one starts with new slots.

        Slots without an owner have been loaded, and belong to an optimizer whose state was loaded too.
        """
        owner = self.slot_owner and self.slot_owner()
        if owner is optimizer:
            return
        if owner is not None:
            self._former_owners.add(owner)
        self._former_owners.discard(optimizer)
        self.table.set_slots(slots, keep=self.slot_owner is None and has_trained)
        self.slot_owner = weakref.ref(optimizer)

    def set_slot_owner(self, optimizer: keras.Optimizer | None) -> None:
        """Says whose the slots are that have just been loaded, if that is known."""
        self.slot_owner = None if optimizer is None else weakref.ref(optimizer)
        self._former_owners.clear()

    def require_whole_table(self, route: str) -> None:
        if self.workers.count > 1:
            raise ValueError(
                f"{route} would cover only this worker's rows of {self.path!r}. Use `kv.KvCheckpoint`, "
                "`kv.save` and `kv.restore` on the workers. For any other route, build the model in one "
                "process and call `kv.restore` first."
            )

    def numpy(self) -> NDArray[np.void]:
        """A copy of the rows: a record array with the fields `key`, `count`, `age` and `values`."""
        self.require_whole_table("`get_weights`")
        return weight_records.to_records(self.table)

    def assign(self, value: Any) -> Any:
        """Replaces the rows by what `numpy` returned. Keys that stay keep their slots."""
        self.require_whole_table("`set_weights`")
        weight_records.from_records(self.table, value)
        return value

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"The table {self.path!r} is no matrix. Read it with `layer.table`, and save it with "
            "`kv.KvCheckpoint`, `model.save('name.keras')` or `model.save_weights('name.weights.h5')`."
        )

    def __repr__(self) -> str:
        return f"<KvVariable path={self.path}, table={self.table}>"


class PoolVariable(WatchedVariable):
    """The table's pool as a weight, so that it is saved and cloned, and the same on all workers."""

    def __init__(self, table: KvTable) -> None:
        self._table = table
        pool: Floats = table.pool

        def initializer(shape: object, dtype: object) -> tf.Tensor:
            return tf.constant(pool)

        super().__init__(initializer, pool.shape, "float32", trainable=False, autocast=False, name="pool")

    def on_value(self) -> None:
        self._table.pool = self.numpy()
