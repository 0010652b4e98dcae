"""The switch that has layers look up with stock ops, while a model is traced for export."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import tensorflow as tf

from keras_kv_ckpt.training.variable import KvVariable

Lookup = Callable[[KvVariable, tf.Tensor], tf.Tensor]
"""From int64 keys of any shape to float32 rows, with zeros for key 0 if the table has `mask_zero`."""

_lookup: ContextVar[Lookup | None] = ContextVar("lookup", default=None)


def lookup() -> Lookup | None:
    return _lookup.get()


@contextlib.contextmanager
def looking_up_with(function: Lookup) -> Iterator[None]:
    token = _lookup.set(function)
    try:
        yield
    finally:
        _lookup.reset(token)
