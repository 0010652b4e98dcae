"""Looking into Keras's layers and variables, and being told of what happens to them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state, symbolic_scope
from keras.src.models import Functional
from keras.src.utils import naming


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer and all those inside it, each once, in the order of their creation as attributes."""
    return list(layer._flatten_layers())


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """The layer's weights and seed states, without those of the layers inside it."""
    seeds = [generator.state for generator in layer._seed_generators]
    return [*layer._trainable_variables, *layer._non_trainable_variables, *seeds]


def automatic_name(layer: keras.Layer) -> str:
    """What Keras calls the first unnamed layer of this class. Later ones get `_1`, `_2` and so on."""
    return str(naming.to_snake_case(type(layer).__name__))


INPUT_CONVERSION = Functional, "_convert_inputs_to_tensors"
"""The method that casts a model's flat inputs to the types that its `keras.Input`s declare."""


def calls_from_last_to_first(model: keras.Model) -> Iterator[tuple[Any, list[Any], list[Any]]]:
    """Each operation in a functional model, with the symbolic tensors that it takes and gives."""
    for depth in sorted(model._nodes_by_depth):
        for node in model._nodes_by_depth[depth]:
            yield node.operation, node.input_tensors, node.output_tensors


def is_inferring_shapes() -> bool:
    """Whether Keras is calling layers on placeholders, whose types it may have made up."""
    return bool(symbolic_scope.in_symbolic_scope())


@contextlib.contextmanager
def making_real_variables() -> Iterator[None]:
    """Leaves the graph and the stateless scope in which Keras may run a model's `build`."""
    scope = global_state.get_global_attribute("stateless_scope")
    global_state.set_global_attribute("stateless_scope", None)
    try:
        with tf.init_scope():
            yield
    finally:
        global_state.set_global_attribute("stateless_scope", scope)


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
