"""TensorFlow's graphs, tapes and iterators."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.shuffle_op import _ShuffleDataset
from tensorflow.python.data.util import structure
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function

Trackable = tf.__internal__.tracking.Trackable
AutoTrackable = tf.__internal__.tracking.AutoTrackable
_tracing = threading.Lock()


def shuffle_seeds(dataset: tf.data.Dataset) -> list[list[int]]:
    """The two seeds of each `shuffle` that leads to `dataset`. Both are 0 where none was given."""
    own = [[int(dataset._seed), int(dataset._seed2)]] if isinstance(dataset, _ShuffleDataset) else []
    return own + [seeds for source in dataset._inputs() for seeds in shuffle_seeds(source)]


def is_on_tape(tensor: tf.Tensor) -> bool:
    """Whether a tape that is recording now knows `tensor`."""
    return bool(record.should_record_backprop([tensor]))


def graphs_around(graph: tf.Graph | None) -> list[tf.Graph | None]:
    """`graph`, and then those that it is traced inside of."""
    graphs = [graph]
    while (outer := getattr(graphs[-1], "outer_graph", None)) is not None:
        graphs.append(outer)
    return graphs


def is_tracing_dataset() -> bool:
    """Whether this is a function for `Dataset.map` or the like, or one inside it."""
    graphs = graphs_around(tf.compat.v1.get_default_graph())
    return any(getattr(graph, "name", "").startswith("Dataset_") for graph in graphs)


def control_flow_around(tensor: tf.Tensor) -> tf.Graph | None:
    """The branch of a `tf.cond` or the body of a `tf.while_loop` that `tensor` is in."""
    return tensor.graph if tf.is_symbolic_tensor(tensor) and tensor.graph.is_control_flow_graph else None


def captured(graph: tf.Graph, tensor: tf.Tensor) -> tf.Tensor:
    """What stands for an outer `tensor` inside a function's graph."""
    return graph.capture(tensor)


def replace_input(op: tf.Operation, position: int, tensor: tf.Tensor) -> None:
    op._update_input(position, tensor)


def is_stateful(op: tf.Operation) -> bool:
    return bool(op._is_stateful)


@contextlib.contextmanager
def tracing_afresh() -> Iterator[None]:
    """Has the `tf.function`s that this thread calls neither use their cached graphs nor add to them."""
    thread = threading.get_ident()

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread and type(function) is Function:
            function = function._clone(None)
        return stock(function, *args, **kwargs)

    with _tracing:
        stock, Function.__call__ = Function.__call__, tf.autograph.experimental.do_not_convert(call)
        try:
            yield
        finally:
            Function.__call__ = stock


def flat_call(function: Any, argument: Any, tensors: list[tf.Tensor]) -> Callable[[Any], Any] | None:
    """The graph of `function(argument)` as a function of `tensors`, if exactly those are its inputs."""
    graph = function.get_concrete_function(argument)
    inputs = graph.function_type.unpack_inputs(graph.function_type.bind(argument))
    if list(map(id, inputs)) != list(map(id, tensors)):
        return None
    return lambda tensors: graph._call_flat(tensors, graph.captured_inputs)


def next_tensors(batches: tf.data.Iterator) -> list[tf.Tensor]:
    """`next(batches)`, as flat tensors. It asks for an optional, because `next` logs the end of the data."""
    layout = {"output_types": batches._flat_output_types, "output_shapes": batches._flat_output_shapes}
    element = tf.raw_ops.IteratorGetNextAsOptional(iterator=batches._iterator_resource, **layout)
    if not tf.raw_ops.OptionalHasValue(optional=element):
        raise StopIteration
    return list(tf.raw_ops.OptionalGetValue(optional=element, **layout))


def as_element(batches: tf.data.Iterator, tensors: list[tf.Tensor]) -> Any:
    return structure.from_tensor_list(batches.element_spec, tensors)
