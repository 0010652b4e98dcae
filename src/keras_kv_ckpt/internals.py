"""Every use of a private name of Keras or TensorFlow. The tests of their callers run them for real."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state, symbolic_scope
from keras.src.models import Functional
from keras.src.saving import saving_lib
from keras.src.utils import io_utils, naming
from tensorflow.python.data.util import structure
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function

from keras_kv_ckpt.table.interrupts import uninterrupted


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


def is_on_tape(tensor: tf.Tensor) -> bool:
    """Whether a tape that is recording now knows `tensor`."""
    return bool(record.should_record_backprop([tensor]))


def is_tracing_dataset() -> bool:
    """Whether this is a function for `Dataset.map` or the like, or one inside it."""
    graph = tf.compat.v1.get_default_graph()
    while graph is not None and not getattr(graph, "name", "").startswith("Dataset_"):
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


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


def serialize_shared(shared: Any) -> dict[str, Any]:
    """A config from which `load_model` makes one object, however many layers have it in theirs."""
    return {**keras.saving.serialize_keras_object(shared), "shared_object_id": id(shared)}


def open_archived_weights_with(open_member: Callable[..., Any], applies: Callable[[Any], bool]) -> None:
    """Has Keras open the weights in a `.keras` file as `open_member(archive, name)`, for some models."""
    store_class, chosen = saving_lib.H5IOStore, threading.local()
    stock_fits, stock_load = saving_lib.is_memory_sufficient, saving_lib.load_weights_only
    stock_open, stock_close = store_class._get_h5_file, store_class.close

    def fits(model: Any) -> Any:
        chosen.applies = applies(model)
        if chosen.applies:  # either answer leads to a copy, but an error to a store on the archive itself
            raise OSError("The weights of this model are not to be copied")
        return stock_fits(model)

    def load_weights(model: Any, *args: Any, **kwargs: Any) -> Any:
        chosen.applies = applies(model)
        return stock_load(model, *args, **kwargs)

    def open_file(store: Any, name: Any, mode: str | None = None) -> Any:
        if not vars(chosen).pop("applies", False) or store.archive is None:
            return stock_open(store, name, mode)
        with contextlib.ExitStack() as stack:
            member = stack.enter_context(open_member(store.archive, str(name)))
            file = saving_lib.h5py.File(member, store.mode)
            stack.callback(uninterrupted()(file.close))  # h5py would turn a Ctrl-C into another error
            store.opened_in_archive = stack.pop_all()
        return file

    def close(store: Any) -> None:
        if not hasattr(store, "opened_in_archive"):
            stock_close(store)
        elif store.archive is None:  # how Keras tells a store that saving has failed
            store.opened_in_archive.__exit__(*sys.exc_info())
        else:
            store.opened_in_archive.close()

    saving_lib.is_memory_sufficient, saving_lib.load_weights_only = fits, load_weights
    store_class._get_h5_file, store_class.close = open_file, close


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


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """The layer's weights and seed states, without those of the layers inside it."""
    seeds = [generator.state for generator in layer._seed_generators]
    return [*layer._trainable_variables, *layer._non_trainable_variables, *seeds]


def automatic_name(layer: keras.Layer) -> str:
    """What Keras calls the first unnamed layer of this class. Later ones get `_1`, `_2` and so on."""
    return str(naming.to_snake_case(type(layer).__name__))


def print_message(message: str) -> None:
    """Prints as Keras's callbacks do, which heeds `keras.config.disable_interactive_logging`."""
    io_utils.print_msg(message)


def is_better_higher(model: keras.Model, monitor: str) -> bool | None:
    """What Keras's `mode="auto"` makes of a name in the logs, or `None` if it cannot tell."""
    probe = keras.callbacks.EarlyStopping(monitor)
    probe.set_model(model)
    try:
        probe._set_monitor_op()
    except ValueError:
        return None
    return probe.monitor_op is keras.ops.greater


def has_swapped(swapper: keras.callbacks.SwapEMAWeights) -> bool:
    """Whether the model has the averages just now, and the optimizer the weights to train on."""
    return bool(swapper._ema_weights_in_model)


def set_has_swapped(swapper: keras.callbacks.SwapEMAWeights, value: bool) -> None:
    swapper._ema_weights_in_model = value


def set_initial_epoch(model: keras.Model, epoch: int | None) -> None:
    """Overrides `initial_epoch` from `on_train_begin`, and for every later `fit` until it is `None`."""
    model._initial_epoch = epoch


class EpochSource:
    """The object from which `fit` draws `(first step, last step, iterator)` for each execution."""

    def __init__(self, epoch_iterator: Any) -> None:
        self._source = epoch_iterator
        self.begin_epoch: Callable[[], Iterator[Any]] = epoch_iterator._enumerate_iterator
        self.catch_end_of_data = epoch_iterator.catch_stop_iteration
        self.steps_per_execution = int(epoch_iterator.steps_per_execution)
        self.spans_epochs = bool(epoch_iterator.steps_per_epoch)
        self.data_length: int | None = epoch_iterator.data_adapter.num_batches

    @property
    def steps_per_epoch(self) -> int | None:
        steps: int | None = self._source.num_batches
        return steps

    def redirect(self, begin_epoch: Callable[[], Iterator[Any]] | None) -> None:
        """Makes `fit` call this function in place of `begin_epoch`, or (`None`) no longer."""
        vars(self._source).pop("_enumerate_iterator", None)
        if begin_epoch is not None:
            self._source._enumerate_iterator = begin_epoch

    def forget_length(self) -> None:
        """Keras cuts later epochs to the length of the first, if it had to find that out by reading."""
        if self._source.steps_per_epoch is None:
            self._source._num_batches = self.data_length

    def count_as_read(self, batches: int) -> None:
        """Keras counts the batches that it has drawn, to know when the data must start over."""
        self._source._steps_seen += batches

    def abandon_epoch(self) -> None:
        """Stops the threads of a `PyDataset` whose epoch has begun and will not be run."""
        self._source.reset()


@contextlib.contextmanager
def catching_epoch_source(model: keras.Model, receive: Callable[[EpochSource], None]) -> Iterator[None]:
    """Hands over the `EpochSource` of the `fit` inside the block, before any callback runs."""

    def build(iterator: Any) -> None:
        del vars(model)["_maybe_symbolic_build"]
        model._maybe_symbolic_build(iterator=iterator)
        receive(EpochSource(iterator))

    vars(model)["_maybe_symbolic_build"] = build
    try:
        yield
    finally:
        vars(model).pop("_maybe_symbolic_build", None)


Trackable = tf.__internal__.tracking.Trackable
AutoTrackable = tf.__internal__.tracking.AutoTrackable
_tracing = threading.Lock()


def is_inferring_shapes() -> bool:
    """Whether Keras is calling layers on placeholders, whose types it may have made up."""
    return bool(symbolic_scope.in_symbolic_scope())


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


def traced_part(step: Callable[..., Any]) -> Any:
    """The `tf.function` of one batch inside Keras's own train or test function, or `None`."""
    inner = inspect.getclosurevars(step).nonlocals.get("one_step_on_data")
    function = getattr(inner, "__wrapped__", None)
    return function if isinstance(function, Function) else None


def next_tensors(batches: tf.data.Iterator) -> list[tf.Tensor]:
    """`next(batches)`, as flat tensors. It asks for an optional, because `next` logs the end of the data."""
    layout = {"output_types": batches._flat_output_types, "output_shapes": batches._flat_output_shapes}
    element = tf.raw_ops.IteratorGetNextAsOptional(iterator=batches._iterator_resource, **layout)
    if not tf.raw_ops.OptionalHasValue(optional=element):
        raise StopIteration
    return list(tf.raw_ops.OptionalGetValue(optional=element, **layout))


def as_element(batches: tf.data.Iterator, tensors: list[tf.Tensor]) -> Any:
    return structure.from_tensor_list(batches.element_spec, tensors)


def flat_call(function: Any, argument: Any, tensors: list[tf.Tensor]) -> Callable[[Any], Any] | None:
    """The graph of `function(argument)` as a function of `tensors`, if exactly those are its inputs."""
    graph = function.get_concrete_function(argument)
    inputs = graph.function_type.unpack_inputs(graph.function_type.bind(argument))
    if list(map(id, inputs)) != list(map(id, tensors)):
        return None
    return lambda tensors: graph._call_flat(tensors, graph.captured_inputs)


INPUT_CONVERSION = Functional, "_convert_inputs_to_tensors"
"""The method that casts a model's flat inputs to the types that its `keras.Input`s declare."""


def calls_from_last_to_first(model: keras.Model) -> Iterator[tuple[Any, list[Any], list[Any]]]:
    """Each operation in a functional model, with the symbolic tensors that it takes and gives."""
    for depth in sorted(model._nodes_by_depth):
        for node in model._nodes_by_depth[depth]:
            yield node.operation, node.input_tensors, node.output_tensors


def has_global_seed() -> bool:
    return context.global_seed() is not None
