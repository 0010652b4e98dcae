"""Remembers what models are called with, because Keras keeps the shapes but not the types."""

import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kv_ckpt.internals.layers import is_inferring_shapes
from keras_kv_ckpt.training import serving

_arguments: weakref.WeakKeyDictionary[keras.Layer, tuple[Any, ...]] = weakref.WeakKeyDictionary()


def arguments_of(model: keras.Layer) -> tuple[Any, ...] | None:
    """The specs of the positional arguments of the latest call on real data, if those were all tensors.

    Sizes that have varied are `None`.
    """
    return _arguments.get(model)


def record(stock: Callable[..., Any], model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    outputs = stock(model, *args, **kwargs)
    if serving.lookup() is None and not is_inferring_shapes():
        _note(model, args, any(value is not None for name, value in kwargs.items() if name != "training"))
    return outputs


def _note(model: keras.Model, args: tuple[Any, ...], has_keywords: bool) -> None:
    leaves = keras.tree.flatten(args)
    if any(keras.backend.is_keras_tensor(leaf) for leaf in leaves):
        return
    specs = [_spec_of(leaf) for leaf in leaves]
    if has_keywords or any(spec is None for spec in specs):
        _arguments.pop(model, None)
        return
    earlier = keras.tree.flatten(_arguments.get(model, ()))
    if len(earlier) == len(specs):
        specs = [_merge(new, old) for new, old in zip(specs, earlier, strict=True)]
    _arguments[model] = keras.tree.pack_sequence_as(args, specs)


def _merge(new: Any, old: Any) -> Any:
    if old.dtype == tf.int64 and new.dtype not in (tf.int64, tf.string):
        return old  # a check with a few small numbers must not narrow the ids that the model trained on
    return new.most_specific_common_supertype([old]) or new


def _spec_of(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        kinds = {"f": keras.config.floatx(), "O": "string", "S": "string", "U": "string"}
        if value.dtype.kind in "biufOSU":
            return tf.TensorSpec(value.shape, kinds.get(value.dtype.kind, value.dtype))
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        return tf.type_spec_from_value(value)
    return tf.TensorSpec(value.shape, value.dtype) if isinstance(value, tf.Tensor) else None
