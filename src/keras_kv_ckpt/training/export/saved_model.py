"""`export`: traces a model with stock lookups, and saves what that trace needs and nothing else."""

from collections.abc import Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_kv_ckpt.checkpoint.storage import Location, PathLike, locate
from keras_kv_ckpt.internals.graphs import AutoTrackable, Trackable, tracing_afresh
from keras_kv_ckpt.training import serving
from keras_kv_ckpt.training.export import destination, inputs, wire
from keras_kv_ckpt.training.export.served_table import ServedTable
from keras_kv_ckpt.training.variable import KvVariable

_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


def export(model: keras.Model, path: PathLike, *, input_signature: Any = None) -> None:
    """Writes a SavedModel that predicts like `model`, and needs nothing but TensorFlow.

    ```python
    kv.export(model, "serving/1")
    served = tf.saved_model.load("serving/1")
    served.serve(inputs)
    ```

    `serve` takes and returns what the model does. The signature `serving_default`, for TensorFlow Serving,
    has named dense tensors only. Neither holds optimizer state.

    Args:
        model: Any model with whole tables, or a part of one such as a tower.
        path: A folder or an fsspec URL. An earlier export in a local folder is replaced.
        input_signature: One spec, or structure of specs, for each positional argument of `call`. By default
            those of the model's `keras.Input`s, or else of the data that it was last called on.
    """
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras model. Received: model={model!r}")
    for weight in model.weights:
        if isinstance(weight, KvVariable):
            weight.require_whole_table("`kv.export`")
    if tf.distribute.has_strategy():
        raise ValueError("An export serves on one device. Call `kv.export` outside `strategy.scope()`.")
    signature = inputs.signature_of(model, input_signature)
    if not model.built:
        raise ValueError(f"The model {model.name!r} has no weights yet. Train it, or load its weights.")
    destination.check(location := locate(path))

    tables: dict[int, ServedTable] = {}
    try:
        predict = _trace(model, signature, tables)
        _save(model, predict, tables.values(), signature, location)
    finally:
        for table in tables.values():
            table.release()


def _save(
    model: keras.Layer, predict: Any, tables: Iterable[ServedTable], signature: list[Any], location: Location
) -> None:
    serving_default = wire.dense_signature(predict, signature, inputs.input_names(model, signature))
    root = AutoTrackable()
    root.serve = tf.function(lambda *args: predict(*args), input_signature=signature, autograph=False)
    # A trace does not list the variables that it reads only with `gather_nd`.
    variables = [*predict.variables, *(variable for table in tables for variable in table.variables)]
    root.variables = list({id(variable): variable for variable in variables}.values())
    root.resources = _resources(model, predict)
    with destination.staging(location) as folder:
        tf.saved_model.save(root, str(folder), signatures={"serving_default": serving_default})


def _trace(model: keras.Layer, signature: list[Any], tables: dict[int, ServedTable]) -> Any:
    """The model's inference as a concrete function. Copies the tables that it looks up in to `tables`."""

    def lookup(anchor: KvVariable, keys: tf.Tensor) -> tf.Tensor:
        if id(anchor) not in tables:
            try:
                tables[id(anchor)] = ServedTable(anchor.table)
            except FloatingPointError as error:
                raise FloatingPointError(f"The table {anchor.path!r} cannot be exported. {error}.") from None
        return tables[id(anchor)].lookup(keys)

    function = tf.function(lambda *args: model(*args, training=False), autograph=False)
    with serving.looking_up_with(lookup), tracing_afresh():
        predict = function.get_concrete_function(*signature)

    graph = predict.graph.as_graph_def()
    for node in (*graph.node, *(node for inner in graph.library.function for node in inner.node_def)):
        if node.op in _PYTHON_OPS:
            raise ValueError(
                f"The model calls Python at {node.name!r}, which no server can. Replace its "
                "`tf.numpy_function` or `tf.py_function` by TensorFlow ops."
            )
    return predict


def _resources(model: keras.Layer, predict: Any) -> list[Any]:
    """The lookup tables and files of layers such as `StringLookup`, as far as `predict` uses them."""
    used = {id(tensor) for tensor in predict.captured_inputs}
    return [
        held
        for held in _held_by(model)
        if (
            isinstance(held, tf.saved_model.experimental.TrackableResource)
            and id(held.resource_handle) in used
        )
        or (isinstance(held, tf.saved_model.Asset) and id(held.asset_path) in used)
    ]


def _held_by(model: keras.Layer) -> Iterator[Any]:
    """TensorFlow's own walk cannot be used: a `KvEmbedding` refuses it, lest its rows be dropped."""
    pending, seen = [model], set()
    while pending:
        if id(held := pending.pop()) in seen:
            continue
        seen.add(id(held))
        yield held
        if isinstance(held, dict):
            pending += held.values()
        elif isinstance(held, list | tuple):
            pending += held
        elif isinstance(held, Trackable):
            pending += vars(held).values()
