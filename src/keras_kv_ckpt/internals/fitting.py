"""The loop of `fit`, its data and its callbacks."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.utils import io_utils
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function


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


def traced_part(step: Callable[..., Any]) -> Any:
    """The `tf.function` of one batch inside Keras's own train or test function, or `None`."""
    inner = inspect.getclosurevars(step).nonlocals.get("one_step_on_data")
    function = getattr(inner, "__wrapped__", None)
    return function if isinstance(function, Function) else None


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
