"""Every use of a private name of Keras or TensorFlow. `tests/test_internals.py` pins what they do."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src.saving import saving_lib
from tensorflow.python.eager import record


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer and all those inside it, each once, in the order of their creation as attributes."""
    return list(layer._flatten_layers())


def batches_applied(optimizer: keras.Optimizer) -> keras.Variable:
    """Counts calls of `apply`. Under gradient accumulation, `optimizer.iterations` does not."""
    return optimizer._iterations


def accumulated_gradient(optimizer: keras.Optimizer, variable: keras.Variable) -> keras.Variable:
    return optimizer._accumulated_gradients[optimizer._get_variable_index(variable)]


def is_excluded_from_weight_decay(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    return bool(optimizer._is_excluded_from_weight_decay(variable))


def updates_like(optimizer: keras.Optimizer, stock: type[keras.Optimizer]) -> bool:
    """Whether `optimizer` is a `stock` that has not been given another rule."""
    methods = ("update_step", "_backend_update_step", "_backend_apply_gradients", "_clip_gradients")
    return isinstance(optimizer, stock) and all(
        getattr(getattr(optimizer, name), "__func__", None) is getattr(stock, name) for name in methods
    )


def tape_is_recording() -> bool:
    return bool(record.could_possibly_record())


def spool_archives_to_disk(is_large: Callable[[keras.Layer], bool]) -> None:
    """Keras builds a `.keras` file in memory if the model's variables fit, and it cannot see tables."""
    fits = saving_lib.is_memory_sufficient
    saving_lib.is_memory_sufficient = lambda model: not is_large(model) and fits(model)


def replace_input(op: tf.Operation, position: int, tensor: tf.Tensor) -> None:
    op._update_input(position, tensor)


def is_stateful(op: tf.Operation) -> bool:
    return bool(op._is_stateful)


class WatchedVariable(keras.Variable):
    """A variable that is told its value whenever Keras sets it."""

    def on_value(self) -> None:
        raise NotImplementedError

    def _initialize(self, value: Any) -> None:
        with tf.init_scope():
            super()._initialize(value)
            self.on_value()

    def _direct_assign(self, value: Any) -> None:
        super()._direct_assign(value)
        self.on_value()


class WatchedLayer(keras.Layer):
    """A layer that is told when a forward pass begins, and when TensorFlow is about to save it."""

    def on_forward_pass(self) -> None:
        raise NotImplementedError

    def on_tensorflow_save(self) -> None:
        raise NotImplementedError

    def _clear_losses(self) -> None:
        super()._clear_losses()
        self.on_forward_pass()

    def _trackable_children(self, *args: Any, **kwargs: Any) -> Any:
        self.on_tensorflow_save()
        return super()._trackable_children(*args, **kwargs)


def optimizer_for(optimizer: keras.optimizers.MultiOptimizer, variable: keras.Variable) -> keras.Optimizer:
    return optimizer._optimizer_map(variable)


def variables_to_train(optimizer: keras.Optimizer, given: Any) -> list[Any]:
    """What `optimizer.apply(grads, given)` pairs its gradients with."""
    return list(optimizer._trainable_variables if given is None else given)


def build_from_one_replica(applies: Callable[[keras.Model], bool]) -> None:
    """To learn a batch's shapes, Keras averages it over the replicas. That fails on most real batches."""
    stock = keras.Model._maybe_symbolic_build

    def build(model: keras.Model, iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is not None and applies(model):
            batches = next(iter(iterator))[-1]
            iterator, data_batch = (
                None,
                model.distribute_strategy.experimental_local_results(next(batches))[0],
            )
        stock(model, iterator, data_batch)

    keras.Model._maybe_symbolic_build = build
