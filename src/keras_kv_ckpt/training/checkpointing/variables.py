"""Copying Keras variables out and in, whatever the number of replicas."""

from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from keras_kv_ckpt.distribute.workers import Workers

Arrays = dict[str, NDArray[Any]]


def read(variables: Mapping[str, keras.Variable], workers: Workers) -> Arrays:
    """Copies of the values. Every worker must call it, and only the chief gets all of them."""
    arrays, sums = Arrays(), Arrays()
    for name, variable in variables.items():
        copies = _copies(variable)
        if _is_sum(variable):
            sums[name] = np.asarray(np.sum(copies, axis=0), variable.dtype)
        elif workers.is_chief:
            arrays[name] = np.asarray(copies[0].numpy())
    shares = workers.gather({name: array.tolist() for name, array in sums.items()})
    for name, array in sums.items():
        arrays[name] = np.asarray(np.sum([share[name] for share in shares], axis=0), array.dtype)
    return {name: arrays[name] for name in variables if name in arrays}


def assign(pairs: Iterable[tuple[keras.Variable, NDArray[Any]]], workers: Workers) -> None:
    """Sets each replica's copy without a collective. A sum over the replicas goes to the first alone."""
    for variable, array in pairs:
        for replica, copy in enumerate(_copies(variable)):
            is_first = workers.is_chief and replica == 0
            copy.assign(array if is_first or not _is_sum(variable) else np.zeros_like(array))


def _copies(variable: keras.Variable) -> tuple[tf.Variable, ...]:
    value = variable.value
    return tuple(value.values) if isinstance(value, tf.distribute.DistributedValues) else (value,)


def _is_sum(variable: keras.Variable) -> bool:
    """Whether each replica holds a part of the value, as for metrics."""
    is_distributed = isinstance(variable.value, tf.distribute.DistributedValues)
    return is_distributed and (variable.synchronization, variable.aggregation) == ("on_read", "sum")
