"""From the ids that a layer is given, of any type and structure, to int64 keys."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import tensorflow as tf

from keras_kv_ckpt.table.keys import STRING_KEYS
from keras_kv_ckpt.training import host, serving

# From here on a float may be another integer, rounded. Half precision has 257 arrive as 256.
_EXACT_BELOW = {tf.float32: 2**24, tf.float64: 2**53, tf.float16: 0, tf.bfloat16: 0}
_KEEP_VALUES = {
    "Cast",
    "ExpandDims",
    "GatherV2",
    "Identity",
    "Reshape",
    "Slice",
    "Squeeze",
    "StridedSlice",
    "Unpack",
}


def to_keys(ids: tf.Tensor, mask_zero: bool, layer_name: str) -> tf.Tensor:
    if ids.dtype == tf.string:
        keys = tf.strings.to_hash_bucket_fast(ids, STRING_KEYS)
        return tf.where(tf.equal(ids, ""), tf.zeros_like(keys), keys) if mask_zero else keys
    if ids.dtype == tf.uint64:
        return tf.bitcast(ids, tf.int64)
    if ids.dtype.is_integer:
        return _from_integers(ids, layer_name)
    if ids.dtype.is_floating:
        return _from_floats(ids, layer_name)
    raise TypeError(f"The ids of {layer_name!r} must be integers or strings. Received: {ids.dtype.name}")


def _from_integers(ids: tf.Tensor, layer_name: str) -> tf.Tensor:
    """A model may cast floats to ids itself, when their digits are lost already."""
    source, keys = ids, tf.cast(ids, tf.int64)
    while tf.is_symbolic_tensor(source) and source.op.type in _KEEP_VALUES and source.dtype.is_integer:
        source = source.op.inputs[0]
    if not source.dtype.is_floating:
        return keys
    message = (
        f"The ids of {layer_name!r} have passed through {source.dtype.name}, and are so large that they may "
        'have lost digits. Give them an input of their own, as `keras.Input(..., dtype="int64")`.'
    )
    limit = 2 ** (ml_dtypes.finfo(source.dtype.as_numpy_dtype).nmant + 1)
    return keys + zero_if_all([tf.reduce_all((-limit < keys) & (keys < limit))], [message])


def _from_floats(ids: tf.Tensor, layer_name: str) -> tf.Tensor:
    """Checks at run time, because Keras builds models on float placeholders whatever their inputs."""
    message = (
        f"The layer {layer_name!r} was given {ids.dtype.name} ids that are not whole or may have lost "
        'digits. Pass integers, and declare them with `keras.Input(..., dtype="int64")`.'
    )
    return tf.cast(tf.stop_gradient(ids), tf.int64) + zero_if_all([are_exact(ids)], [message])


def are_exact(ids: tf.Tensor) -> tf.Tensor:
    """Whether all these floats are whole, and too small to be another integer, rounded."""
    wide = tf.stop_gradient(tf.cast(ids, tf.float64))
    return tf.reduce_all((tf.abs(wide) < _EXACT_BELOW[ids.dtype]) & (tf.round(wide) == wide))


def zero_if_all(checks: Sequence[tf.Tensor], messages: Sequence[str]) -> tf.Tensor:
    """Raises the message of a check that fails. Add the result to whatever must wait for that."""

    def verify(passed: Any) -> list[Any]:
        if not passed.all():
            raise ValueError(messages[passed.argmin()])
        return [np.int64(0)]

    if serving.lookup() is None:
        return tf.ensure_shape(host.call(verify, [tf.stack(checks)], [tf.int64], stateful=False)[0], [])
    pairs = zip(checks, messages, strict=True)
    with tf.control_dependencies([tf.debugging.Assert(check, [message]) for check, message in pairs]):
        return tf.identity(tf.zeros((), tf.int64))


def is_present(ids: Any) -> Any:
    """Which ids `mask_zero` leaves alone."""
    if isinstance(ids, tf.SparseTensor):
        ids = tf.sparse.to_dense(tf.sparse.reorder(ids))
    return tf.not_equal(ids, tf.zeros((), ids.dtype))
