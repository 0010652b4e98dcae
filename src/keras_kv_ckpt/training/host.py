"""Calling the tables from TensorFlow: in program order, and with errors that can be read."""

import contextlib
import ctypes
import functools
import itertools
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

_error_numbers = itertools.count()
_errors: deque[tuple[int, Exception]] = deque(maxlen=8)


class _Thread(threading.local):
    is_kept = False

    def keep_state(self) -> None:
        """Python would make a state for TensorFlow's thread at each callback, with a fresh stack mapping."""
        if not self.is_kept:
            self.is_kept = True
            ctypes.pythonapi.PyGILState_Ensure()  # never released; the caller's own release drops the GIL


_thread = _Thread()


def call(
    function: Callable[..., Any], inputs: Sequence[Any], dtypes: Sequence[tf.DType], stateful: bool
) -> list[tf.Tensor]:
    """Runs `function` on the inputs as numpy arrays. It returns a list, and must not write to them.

    Gradient functions keep graphs alive for good, so `function` must hold its tables weakly.
    """
    if tf.executing_eagerly():
        arrays = [tf.convert_to_tensor(value).numpy() for value in inputs]
        return [tf.convert_to_tensor(*result) for result in zip(function(*arrays), dtypes, strict=True)]

    def run(*arrays: Any) -> Any:
        _thread.keep_state()
        try:
            return function(*arrays)
        except Exception as error:
            number = next(_error_numbers)
            _errors.append((number, error.with_traceback(None)))  # its frames would keep the tables alive
            raise RuntimeError(f"{type(error).__name__}: {error} [keras_kv_ckpt error {number}]") from None

    with tf.device("CPU:0"):
        return list(tf.numpy_function(run, inputs, list(dtypes), stateful=stateful))


def read(
    function: Callable[..., Any], inputs: Sequence[Any], dtypes: Sequence[tf.DType], alone: bool = False
) -> list[tf.Tensor]:
    """`call`, after the writes that precede it in the program and before those that follow.

    With `alone`, it keeps its place among other reads too, as collectives must.
    """
    if tf.executing_eagerly():
        return call(function, inputs, dtypes, stateful=False)
    use_turn = _take_turn if alone else _read_turn
    with tf.control_dependencies([use_turn()]):
        # A function's caller waits for its writes and stateful ops, but not for mere reads. Where it is
        # stateless, the variable as an input keeps TensorFlow from folding or merging the callback.
        before = [_read_turn()] if alone else []
        results = call(
            lambda *arrays: function(*arrays[len(before) :]), [*before, *inputs], dtypes, not alone
        )
    with tf.control_dependencies(results[:1]):
        after = use_turn()
    with tf.control_dependencies([after]):
        return [tf.identity(result) for result in results]


def write(function: Callable[..., Any], inputs: Sequence[Any], dtypes: Sequence[tf.DType]) -> list[tf.Tensor]:
    """`call`, after all the reads and writes that precede it in the program and before all that follow."""
    if tf.executing_eagerly():
        return call(function, inputs, dtypes, stateful=True)
    with tf.control_dependencies([_take_turn()]):
        results = call(function, inputs, dtypes, stateful=True)
    with tf.control_dependencies(results[:1]):
        _take_turn()
    return results


@functools.cache
def turn() -> tf.Tensor:
    """A variable that stands for all tables.

    TensorFlow orders the uses of a variable, also across `tf.cond` and nested functions, but it would let
    callbacks race. It is a bare handle, so that no strategy mirrors it and no tape watches it.
    """
    with tf.init_scope(), tf.device(None), tf.device("CPU:0"):
        handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name="keras_kv_ckpt_turn")
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(0, tf.int64))
    return handle


def _take_turn() -> tf.Operation:
    with tf.device("CPU:0"):
        return tf.raw_ops.AssignAddVariableOp(resource=turn(), value=tf.constant(1, tf.int64))


def _read_turn() -> tf.Tensor:
    with tf.device("CPU:0"):
        return tf.raw_ops.ReadVariableOp(resource=turn(), dtype=tf.int64)


@contextlib.contextmanager
def original_errors() -> Iterator[None]:
    """Raises what a callback raised, in place of the pages that TensorFlow wraps around it."""
    try:
        yield
    except tf.errors.OpError as wrapped:
        found = re.search(r"\[keras_kv_ckpt error (\d+)\]", wrapped.message)
        for entry in list(_errors):
            if found and entry[0] == int(found[1]):
                _errors.remove(entry)
                raise entry[1] from None
        raise
