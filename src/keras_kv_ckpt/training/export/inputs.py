"""What an exported model takes: the specs of its positional arguments."""

import inspect
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_kv_ckpt.training import calls

_EXAMPLE = '`input_signature=[tf.TensorSpec([None], tf.int64, name="ids")]`'


def signature_of(model: keras.Layer, input_signature: Any) -> list[Any]:
    if input_signature is not None:
        return _given(model, input_signature)
    called_with = calls.arguments_of(model)
    if (declared := _declared(model)) is not None:
        return [_as_called(declared, called_with)]
    if called_with is None:
        raise ValueError(
            f"The inputs of {model.name!r} are not known, because it has no `keras.Input` and has not been "
            "called with tensors as its only, positional, arguments. Call it on one batch, or pass one "
            f"spec for each argument of its `call`, as in {_EXAMPLE}."
        )
    return list(keras.tree.map_structure(lambda spec: _resized(spec, [None, *spec.shape[1:]]), called_with))


def argument_names(model: keras.Layer) -> list[str]:
    parameters = inspect.signature(model.call).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def input_names(model: keras.Layer, signature: list[Any]) -> list[str]:
    """A name for each spec: its key in a dict, its own, that of its `keras.Input`, or its place."""
    declared = keras.tree.flatten_with_path([_declared(model)])
    by_place = {path: tensor.name for path, tensor in declared if tensor is not None}
    arguments, names = argument_names(model), []
    for path, spec in keras.tree.flatten_with_path(signature):
        argument = arguments[path[0]] if path[0] < len(arguments) else f"args_{path[0]}"
        if len(signature) == 1 and len(path) > 1 and isinstance(path[1], str):
            names.append("_".join(map(str, path[1:])))
        else:
            place = "_".join(map(str, [argument, *path[1:]]))
            names.append(getattr(spec, "name", None) or by_place.get(path) or place)
    return names


def _declared(model: keras.Layer) -> Any:
    """The `keras.Input`s of a Functional or Sequential model, in the structure that it takes."""
    if isinstance(model, keras.Function):
        return model.input
    inputs = getattr(model, "inputs", None) if isinstance(model, keras.Sequential) else None
    return inputs[0] if inputs and len(inputs) == 1 else None


def _given(model: keras.Layer, input_signature: Any) -> list[Any]:
    arguments = list(input_signature) if isinstance(input_signature, list | tuple) else [input_signature]
    if not arguments or {"training", "mask"} & set(argument_names(model)[: len(arguments)]):
        raise ValueError(
            f"`input_signature` has one entry for each argument of `call`, but has {len(arguments)}. For a "
            "model that takes a list, pass `[[spec, spec]]`."
        )
    return list(keras.tree.map_structure(_as_spec, arguments))


def _as_spec(value: Any) -> Any:
    if isinstance(value, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec):
        return value
    if isinstance(value, keras.KerasTensor):
        shape = [None, *value.shape[1:]]
        if value.ragged:
            rank = value.ragged_rank or max([1, *(axis for axis, size in enumerate(shape) if size is None)])
            return tf.RaggedTensorSpec(shape, value.dtype, rank, value.row_splits_dtype or tf.int64)
        return (
            tf.SparseTensorSpec(shape, value.dtype)
            if value.sparse
            else tf.TensorSpec(shape, value.dtype, value.name)
        )
    if isinstance(value, keras.InputSpec) and value.shape is not None and value.dtype is not None:
        return tf.TensorSpec(value.shape, value.dtype, value.name)
    raise TypeError(
        "`input_signature` must hold TensorFlow's specs, `keras.Input`s, or `keras.InputSpec`s with a shape "
        f"and a dtype, as in {_EXAMPLE}. Received: {value!r}"
    )


def _as_called(declared: Any, called_with: tuple[Any, ...] | None) -> Any:
    """The declared specs, but ragged or sparse where the data was: Keras lets any `Input` take those."""
    inputs, seen = keras.tree.flatten(declared), called_with[0] if called_with else ()
    if isinstance(seen, Mapping):
        names = sorted(declared) if isinstance(declared, Mapping) else [tensor.name for tensor in inputs]
        seen = [seen.get(name) for name in names]
    specs = [_as_spec(tensor) for tensor in inputs]
    if len(seen := keras.tree.flatten(seen)) == len(specs):
        for i, spec in enumerate(seen):
            now_sparse = isinstance(spec, tf.SparseTensorSpec) and not inputs[i].sparse
            if now_sparse or isinstance(spec, tf.RaggedTensorSpec):
                specs[i] = _resized(spec, [None, *spec.shape[1:]], specs[i].dtype)
    return keras.tree.pack_sequence_as(declared, specs)


def _resized(spec: Any, shape: list[int | None], dtype: tf.DType | None = None) -> Any:
    dtype = dtype or spec.dtype
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, dtype, spec.ragged_rank, spec.row_splits_dtype)
    if isinstance(spec, tf.SparseTensorSpec):
        # For ids, unlike for a `Dense` layer's features, the width is just that of the longest list.
        return tf.SparseTensorSpec(shape if dtype.is_floating else [None] * len(shape), dtype)
    return tf.TensorSpec(shape if spec.shape.rank else spec.shape, dtype)
