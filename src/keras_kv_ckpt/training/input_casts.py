"""Guards ids against the cast to the type of their `keras.Input`, which comes before any layer sees them."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kv_ckpt.internals.layers import calls_from_last_to_first
from keras_kv_ckpt.training import ids
from keras_kv_ckpt.training.variable import KvVariable


def convert(stock: Callable[..., list[Any]], model: keras.Model, given: Sequence[Any]) -> list[Any]:
    """Stands in for a functional model's conversion of its inputs."""
    converted = stock(model, given)
    risky = [i for i, pair in enumerate(zip(given, model.inputs, strict=False)) if _may_change(*pair)]
    id_inputs = _sources_of_ids(model) if risky else set()
    risky = [i for i in risky if id(model.inputs[i]) in id_inputs]
    if not risky:
        return converted
    checks = [_survives(_values(given[i]), model.inputs[i].dtype) for i in risky]
    messages = [
        f"The input {model.inputs[i].name!r} takes {model.inputs[i].dtype} ids, and was given "
        f"{tf.as_dtype(given[i].dtype).name} ones that are not whole, do not fit or may have lost digits. "
        'Pass integers, and declare them with `keras.Input(..., dtype="int64")`.'
        for i in risky
    ]
    zero = ids.zero_if_all(checks, messages)
    for i in risky:
        checked = _values(converted[i]) + tf.cast(zero, converted[i].dtype)
        converted[i] = _with_values(converted[i], checked)
    return converted


def _may_change(value: Any, declared: keras.KerasTensor) -> bool:
    if not isinstance(value, np.ndarray | tf.Tensor | tf.RaggedTensor | tf.SparseTensor):
        return False
    source = np.dtype(getattr(value.dtype, "as_numpy_dtype", value.dtype))
    if not keras.backend.is_int_dtype(declared.dtype) or source.kind in "OSUT":
        return False
    return not np.can_cast(source, declared.dtype) and not (source.kind in "iu" and "64" in declared.dtype)


def _sources_of_ids(model: keras.Model) -> set[int]:
    """The `id` of each symbolic tensor that reaches a table through integers alone."""
    sources: set[int] = set()
    for operation, inputs, outputs in calls_from_last_to_first(model):
        if KvVariable.any_in(operation) or any(id(output) in sources for output in outputs):
            sources |= {id(tensor) for tensor in inputs if keras.backend.is_int_dtype(tensor.dtype)}
    return sources


def _survives(values: tf.Tensor, dtype: str) -> tf.Tensor:
    same = tf.reduce_all(tf.cast(values, tf.int64) == tf.cast(tf.cast(values, dtype), tf.int64))
    return same & ids.are_exact(values) if values.dtype.is_floating else same


def _values(tensor: Any) -> tf.Tensor:
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.flat_values
    return tensor.values if isinstance(tensor, tf.SparseTensor) else tf.convert_to_tensor(tensor)


def _with_values(tensor: Any, values: tf.Tensor) -> Any:
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.with_flat_values(values)
    return tensor.with_values(values) if isinstance(tensor, tf.SparseTensor) else values
