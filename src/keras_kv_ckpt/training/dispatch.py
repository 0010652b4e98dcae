"""How `fit`, `evaluate` and `predict` hand a batch to the graph of their step.

At each step Keras takes the batch apart and looks for the graph that fits it, in Python. That can take
longer than the step. While the shapes repeat, the same graph is called directly instead.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_kv_ckpt.internals.fitting import traced_part
from keras_kv_ckpt.internals.graphs import as_element, flat_call, next_tensors

Step = Callable[[Any], Any]

_REPEATS = 8  # TensorFlow warns of retracing by the last ten calls that it has seen


def looping_in_python(step: Step) -> Step:
    """Under a strategy, Keras fails on `steps_per_execution` above 1 unless it gets a Python iterator."""
    return lambda batches: step(itertools.chain([next(batches)], batches))


def direct_on_iterator(model: keras.Model, step: Step) -> Step:
    """A faster `train_function` or `test_function`, for one step per execution."""
    function = traced_part(step)
    if function is None:
        return step
    replay = _Replay(function, lambda batch: step(iter([batch])))

    def direct_step(batches: Iterator[Any]) -> Any:
        if model.steps_per_execution != 1 or not isinstance(batches, tf.data.Iterator) or not _runs_graphs():
            return step(batches)
        tensors = next_tensors(batches)
        return replay(batches.element_spec, tensors, lambda: as_element(batches, tensors))

    return direct_step


def direct_on_data(step: Step) -> Step:
    """A faster `predict_function`."""
    replay = _Replay(step, step)

    def direct_step(data: Any) -> Any:
        leaves = keras.tree.flatten_with_path(data)
        if not _runs_graphs() or not all(isinstance(leaf, tf.Tensor) for _, leaf in leaves):
            return step(data)
        return replay([path for path, _ in leaves], [leaf for _, leaf in leaves], lambda: data)

    return direct_step if isinstance(step, tf.types.experimental.PolymorphicFunction) else step


def _runs_graphs() -> bool:
    return bool(tf.executing_eagerly() and not tf.config.functions_run_eagerly())


class _Replay:
    """Calls `stock`, until many batches in a row look alike. For those it then calls the same graph."""

    def __init__(self, function: Any, stock: Step) -> None:
        self._function, self._stock = function, stock
        self._usual: tuple[list[Any], Step | None] = [], None
        self._latest: list[Any] = []
        self._repeats = 0

    def __call__(self, structure: Any, tensors: list[tf.Tensor], batch: Callable[[], Any]) -> Any:
        signature = [structure, *((tensor.shape, tensor.dtype) for tensor in tensors)]
        usual, graph = self._usual
        if graph is not None and signature == usual:
            return graph(tensors)
        self._repeats = self._repeats + 1 if signature == self._latest else 0
        self._latest = signature
        # A variant is a ragged, sparse or optional tensor, whose own shape says nothing.
        if self._repeats == _REPEATS and all(tensor.dtype != tf.variant for tensor in tensors):
            self._usual = signature, flat_call(self._function, batch(), tensors)
        return self._stock(batch())
