"""A function of any tensors as one from named dense tensors to named dense tensors, as servers need it."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

_NOT_IN_NODE_NAMES = re.compile(r"[^A-Za-z0-9_.-]")
_SPARSE_PARTS = ("indices", "values", "dense_shape")


def dense_signature(function: Callable[..., Any], signature: list[Any], names: Sequence[str]) -> Any:
    """A concrete function that calls `function`. `names` has one name for each spec in `signature`."""
    specs = keras.tree.flatten(signature)
    parts = [_specs_of_parts(spec) for spec in specs]
    names = [_NOT_IN_NODE_NAMES.sub("_", name).lstrip("_-") or "input" for name in names]
    named = _by_name("inputs", zip(names, parts, strict=True))

    def serving_default(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        given = iter(tensors)
        values = [_assemble(spec, [next(given) for _ in its]) for spec, its in zip(specs, parts, strict=True)]
        outputs = keras.tree.flatten_with_path(function(*keras.tree.pack_sequence_as(signature, values)))
        return _by_name("outputs", ((_output_name(path), _parts(x)) for path, x in outputs if x is not None))

    dense = [tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in named.items()]
    return tf.function(serving_default, autograph=False).get_concrete_function(*dense)


def _output_name(path: tuple[Any, ...]) -> str:
    """A dict's key, or else `output_0`, `output_1` and so on, as in `model.export`."""
    return "_".join(map(str, path if path and isinstance(path[0], str) else ("output", *(path or [0]))))


def _by_name(what: str, values: Iterable[tuple[str, dict[str, Any]]]) -> dict[str, Any]:
    pairs = [(name + suffix, part) for name, parts in values for suffix, part in parts.items()]
    if repeated := [name for name, count in Counter(name.lower() for name, _ in pairs).items() if count > 1]:
        raise ValueError(
            f"Two of the model's {what} would be served as {repeated[0]!r}, case aside. Rename one."
        )
    return dict(pairs)


def _ragged_parts(values: Any, row_lengths: Sequence[Any]) -> dict[str, Any]:
    suffixes = ["_row_lengths", *(f"_row_lengths_{level}" for level in range(1, len(row_lengths)))]
    return {"_values": values, **dict(zip(suffixes, row_lengths, strict=True))}


def _parts(value: Any) -> dict[str, tf.Tensor]:
    """The dense tensors that make up `value`, by the suffix of their name."""
    if isinstance(value, tf.RaggedTensor):
        return _ragged_parts(value.flat_values, value.nested_row_lengths())
    if isinstance(value, tf.SparseTensor):
        return {f"_{part}": getattr(value, part) for part in _SPARSE_PARTS}
    return {"": value}


def _specs_of_parts(spec: Any) -> dict[str, tf.TensorSpec]:
    if isinstance(spec, tf.RaggedTensorSpec):
        values = tf.TensorSpec([None, *spec.shape[1 + spec.ragged_rank :]], spec.dtype)
        return _ragged_parts(values, [tf.TensorSpec([None], spec.row_splits_dtype)] * spec.ragged_rank)
    if isinstance(spec, tf.SparseTensorSpec):
        rank = spec.shape.rank
        specs = (
            tf.TensorSpec([None, rank], tf.int64),
            tf.TensorSpec([None], spec.dtype),
            tf.TensorSpec([rank], tf.int64),
        )
        return {f"_{part}": part_spec for part, part_spec in zip(_SPARSE_PARTS, specs, strict=True)}
    return {"": spec}


def _assemble(spec: Any, parts: list[tf.Tensor]) -> Any:
    """Parts that do not fit together fail the request, where they might give one example another's ids."""
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensor.from_nested_row_lengths(parts[0], parts[1:], validate=True)
    if isinstance(spec, tf.SparseTensorSpec):
        indices, values, shape = parts
        fits = tf.reduce_all((indices >= 0) & (indices < shape)) & (tf.shape(indices)[0] == tf.size(values))
        with tf.control_dependencies([tf.debugging.Assert(fits, ["The parts of a sparse input do not fit"])]):
            return tf.SparseTensor(tf.identity(indices), tf.identity(values), shape)
    return parts[0]
