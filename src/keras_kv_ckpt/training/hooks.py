"""All the changes to Keras's classes. Each leaves models without a table as they were."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_kv_ckpt.distribute.strategy import MultiWorkerStrategy
from keras_kv_ckpt.distribute.workers import lost_worker
from keras_kv_ckpt.internals.fitting import build_from_one_replica
from keras_kv_ckpt.internals.layers import INPUT_CONVERSION
from keras_kv_ckpt.internals.saving import open_archived_weights_with
from keras_kv_ckpt.training import (
    archives,
    calls,
    dispatch,
    host,
    input_casts,
    optimizer_hook,
    running,
    weight_records,
)
from keras_kv_ckpt.training.checkpointing import fit_hook
from keras_kv_ckpt.training.variable import KvVariable


@functools.cache
def install() -> None:
    _wrap(keras.Optimizer, "apply", optimizer_hook.apply)
    _wrap(keras.optimizers.LossScaleOptimizer, "apply", optimizer_hook.apply_with_loss_scale)
    _wrap(keras.Model, "__call__", calls.record)
    _wrap(keras.Model, "__call__", running.call)
    _wrap(*INPUT_CONVERSION, input_casts.convert)
    _wrap(keras.Layer, "set_weights", _set_weights)
    _wrap(keras.Model, "get_state_tree", _refuse_state_tree)
    _wrap(keras.Model, "set_state_tree", _refuse_state_tree)
    _wrap(keras.Model, "fit", fit_hook.fit)
    for name in ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"):
        _wrap(keras.Model, name, _with_original_errors)
    for name in ("train_function", "test_function", "predict_function"):
        _wrap(keras.Model, f"make_{name}", functools.partial(_make_function, name))
    build_from_one_replica(_is_distributed)
    open_archived_weights_with(archives.open_member, KvVariable.any_in)


def _wrap(owner: type, name: str, hook: Callable[..., Any]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return hook(stock, *args, **kwargs)

    setattr(owner, name, tf.autograph.experimental.do_not_convert(method))


def _is_distributed(model: keras.Model) -> bool:
    strategy = model.distribute_strategy
    if isinstance(strategy, tf.distribute.MirroredStrategy):
        return not model.built or KvVariable.any_in(model)  # its `build` may yet make a table
    return isinstance(strategy, MultiWorkerStrategy)


def _set_weights(stock: Callable[..., None], layer: keras.Layer, weights: Sequence[Any]) -> None:
    """Keras's own would refuse a table's records, for not having the anchor's shape."""
    if not KvVariable.any_in(layer):
        return stock(layer, weights)
    pairs = list(zip(layer.weights, weights, strict=False))
    for variable, value in pairs:
        if isinstance(variable, KvVariable):
            weight_records.check_records(variable.table, value)
        elif variable.shape != value.shape:
            raise ValueError(
                f"The weight {variable.path!r} has shape {variable.shape}. Received: {value.shape}"
            )
    if len(weights) != len(layer.weights):
        raise ValueError(
            f"The layer {layer.name!r} has {len(layer.weights)} weights. Received: {len(weights)}"
        )
    for variable, value in pairs:
        variable.assign(value)
    return None


def _refuse_state_tree(stock: Callable[..., Any], model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    if KvVariable.any_in(model):
        raise ValueError(
            "A state tree, and so `OrbaxCheckpoint`, cannot hold the rows of a `KvEmbedding`. Use "
            "`kv.KvCheckpoint`, or `kv.save` and `kv.restore`."
        )
    return stock(model, *args, **kwargs)


def _with_original_errors(stock: Callable[..., Any], model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    try:
        with host.original_errors():
            return stock(model, *args, **kwargs)
    except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError) as error:
        if isinstance(model.distribute_strategy, MultiWorkerStrategy):
            raise lost_worker(error) from None
        raise
    except tf.errors.UnimplementedError as error:
        if "Cast string to float" in error.message and KvVariable.any_in(model):
            raise ValueError(
                'The model takes floats, and was given strings. Declare `keras.Input(..., dtype="string")`.'
            ) from error
        raise


def _make_function(name: str, stock: Callable[..., Any], model: keras.Model, force: bool = False) -> Any:
    before, result = getattr(model, name), stock(model, force)
    step = getattr(model, name)
    if step is before:
        return result
    if name == "predict_function":
        step = dispatch.direct_on_data(step) if KvVariable.any_in(model) else step
    elif model.steps_per_execution > 1:
        step = dispatch.looping_in_python(step) if _is_distributed(model) else step
    elif KvVariable.any_in(model):
        step = dispatch.direct_on_iterator(model, step)
    setattr(model, name, step)
    return result
