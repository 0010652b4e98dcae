"""Lets a callback enclose `Model.fit`. Keras calls no hook when `fit` raises, and shows few arguments."""

import inspect
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import keras

from keras_kv_ckpt.distribute.strategy import MultiWorkerStrategy
from keras_kv_ckpt.training.checkpointing.stopping import StopTogether

fitted_without_checkpoints: weakref.WeakSet[keras.Model] = weakref.WeakSet()


class EnclosingCallback(keras.callbacks.Callback):
    def enclose(
        self, model: keras.Model, callbacks: list[keras.callbacks.Callback], epochs: range, adds_bar: bool
    ) -> AbstractContextManager[None]:
        """The block in which `fit` runs. On entering, it may change `callbacks`.

        `adds_bar` says that Keras will add a progress bar, unless `callbacks` has one.
        """
        raise NotImplementedError


def fit(stock: Callable[..., Any], model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `Model.fit`."""
    call = inspect.signature(stock).bind(model, *args, **kwargs)
    call.apply_defaults()
    given = call.arguments["callbacks"]
    is_container = isinstance(given, keras.callbacks.CallbackList)
    callbacks = keras.tree.flatten((given.callbacks if is_container else given) or [])
    enclosing = [callback for callback in callbacks if isinstance(callback, EnclosingCallback)]
    if len(enclosing) > 1:
        raise ValueError(
            "A `fit` can resume from only one directory, so it takes only one `KvCheckpoint`. For a second "
            "copy, call `kv.save`."
        )
    strategy = model.distribute_strategy
    if isinstance(strategy, MultiWorkerStrategy) and strategy.workers.count > 1:
        callbacks.append(StopTogether(model, strategy.workers, callbacks))

    with ExitStack() as stack:
        if enclosing:
            epochs = range(call.arguments["initial_epoch"], call.arguments["epochs"])
            adds_bar = not is_container and call.arguments["verbose"] != 0
            stack.enter_context(enclosing[0].enclose(model, callbacks, epochs, adds_bar))
        else:
            fitted_without_checkpoints.add(model)
        if is_container:
            stack.callback(setattr, given, "callbacks", given.callbacks)
            given.callbacks = callbacks
        else:
            call.arguments["callbacks"] = callbacks
        return stock(*call.args, **call.kwargs)
