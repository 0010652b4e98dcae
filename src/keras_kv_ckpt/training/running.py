"""Which model this thread is calling."""

import threading
from collections.abc import Callable
from typing import Any

import keras

from keras_kv_ckpt.training.variable import KvVariable


class _Running(threading.local):
    def __init__(self) -> None:
        self.models: list[keras.Model] = []


_running = _Running()


def call(stock: Callable[..., Any], model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `Model.__call__`."""
    _running.models.append(model)
    try:
        return stock(model, *args, **kwargs)
    finally:
        _running.models.pop()


def tables_in_running_model() -> int:
    """How many tables the outermost one has."""
    return len(KvVariable.all_in(_running.models[0])) if _running.models else 0
