"""Makes Keras's optimizers hand an anchor's gradient to its table. Other variables go their usual way."""

import numbers
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kv_ckpt.distribute import replicas
from keras_kv_ckpt.internals.optimizers import accumulated_gradient, batches_applied, variables_to_train
from keras_kv_ckpt.training import host, row_rules
from keras_kv_ckpt.training.row_update import RowUpdate, Slices
from keras_kv_ckpt.training.variable import KvVariable

Apply = Callable[..., None]
TableGradients = list[tuple[KvVariable, tf.IndexedSlices]]

# By anchor and replica, while a `LossScaleOptimizer` works on the values alone.
_keys_set_aside: dict[tuple[int, int], tf.Tensor] = {}


def apply(
    stock: Apply, optimizer: keras.Optimizer, grads: Sequence[Any], trainable_variables: Any = None
) -> None:
    """Stands in for `Optimizer.apply`."""
    variables = variables_to_train(optimizer, trainable_variables)
    if len(grads) != len(variables) or not any(KvVariable.of(variable) is not None for variable in variables):
        return stock(optimizer, grads, None if trainable_variables is None else variables)

    by_trainer: dict[keras.Optimizer, TableGradients] = defaultdict(list)
    dense_grads, dense_variables = [], []
    for grad, variable in zip(grads, variables, strict=True):
        anchor = KvVariable.of(variable)
        if anchor is None or grad is None:
            dense_grads.append(grad)
            dense_variables.append(variable)
        else:
            by_trainer[anchor.own_optimizer or optimizer].append((anchor, _as_slices(anchor, grad)))
            if anchor.regularizer is not None:
                anchor.regularizer.on_update(anchor.path)
    for trainer in by_trainer:
        row_rules.rule_of(trainer)
        replicas.check_optimizer(trainer)
    if not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(variables)

    clips_sums = replicas.count() > 1 and replicas.clips(optimizer)
    if clips_sums:
        dense_grads = replicas.summed(dense_grads)
    norm = tf.zeros(())
    for trainer, tables in by_trainer.items():
        dense = zip(dense_grads, dense_variables, strict=True) if trainer is optimizer else ()
        result = _update(trainer, tables, _squared_norm(trainer, dense), optimizer)
        if trainer is optimizer:
            norm = result
    if clips_sums:
        dense_grads, norm = replicas.clipped_shares(optimizer, dense_grads, norm), tf.zeros(())

    if by_trainer and (optimizer.global_clipnorm or all(grad is None for grad in dense_grads)):
        # One anchor goes along, for Keras to count the step and to see the tables' part of the global norm.
        anchor = next(iter(by_trainer.values()))[0][0]
        norm *= (optimizer.gradient_accumulation_steps or 1) * (optimizer.loss_scale_factor or 1)
        dense_grads.append(norm * tf.one_hot([0], anchor.table.dim))
        dense_variables.append(anchor)
    return stock(optimizer, dense_grads, dense_variables)


def _as_slices(anchor: KvVariable, grad: Any) -> tf.IndexedSlices:
    if isinstance(grad, tf.IndexedSlices):
        return grad
    if (keys := _keys_set_aside.get((id(anchor), replicas.index()))) is not None:
        return tf.IndexedSlices(grad, keys)
    raise ValueError(
        f"The gradient of the table {anchor.path!r} has lost its keys: it is a dense tensor, not "
        "`tf.IndexedSlices`. Use the table through its layer alone, and outside `keras.remat`. To change "
        "the gradient, change its `values`, or use the optimizer's clipping."
    )


def _squared_norm(optimizer: keras.Optimizer, dense: Any) -> tf.Tensor | float:
    """That of the dense gradients, as `global_clipnorm` will see them."""
    if not optimizer.global_clipnorm:
        return 0.0
    total = tf.zeros(())
    for grad, variable in dense:
        if grad is not None:
            if optimizer.loss_scale_factor:
                grad = keras.ops.divide(grad, optimizer.loss_scale_factor)
            if batches := optimizer.gradient_accumulation_steps:
                grad = (tf.convert_to_tensor(grad) + accumulated_gradient(optimizer, variable)) / batches
            total += tf.cast(keras.ops.sum(keras.ops.square(grad)), tf.float32)
    return total


def _update(
    optimizer: keras.Optimizer,
    tables: TableGradients,
    dense_squares: tf.Tensor | float,
    caller: keras.Optimizer,
) -> tf.Tensor:
    """Trains all of one optimizer's tables in one callback, and returns the norm of their gradients."""
    anchors = [anchor for anchor, _ in tables]
    update = RowUpdate(optimizer, anchors, caller.loss_scale_factor)

    def run_once(slices: list[tf.IndexedSlices], dense_squares: tf.Tensor | float) -> tf.Tensor:
        settings = row_rules.settings_of(optimizer) | {
            "batches": batches_applied(optimizer),
            "weight_decay": 0.0 if optimizer.weight_decay is None else optimizer.weight_decay,
            "dense_squares": dense_squares,
        }
        fixed = {name: value for name, value in settings.items() if isinstance(value, numbers.Real)}
        changing = [name for name in settings if name not in fixed]
        parts = [_tensors_of(part) for part in slices]
        sizes = [len(part) for part in parts]

        def callback(*arrays: Any) -> list[Any]:
            remaining = iter(arrays)
            values: dict[str, Any] = fixed | {name: next(remaining).item() for name in changing}
            host_slices = [Slices(*(next(remaining) for _ in range(size))) for size in sizes]
            return [np.float32(update(host_slices, **values))]

        inputs = [tf.convert_to_tensor(settings[name]) for name in changing]
        (norm,) = host.write(callback, inputs + [tensor for part in parts for tensor in part], [tf.float32])
        if optimizer is not caller:  # a layer's own, which Keras never sees
            batches_applied(optimizer).assign_add(1)
        return norm

    return replicas.run_once(run_once, [slices for _, slices in tables], dense_squares)


def _tensors_of(slices: tf.IndexedSlices) -> tuple[tf.Tensor, ...]:
    keys, rows = tf.cast(slices.indices, tf.int64), tf.cast(slices.values, tf.float32)
    if tf.is_symbolic_tensor(rows) and rows.op.type == "GatherV2":
        # A pooled lookup repeats each list's gradient for its ids. The table can do without the copies.
        pooled, sources, axis = rows.op.inputs
        if pooled.shape.rank == 2 and sources.dtype == tf.int64 and tf.get_static_value(axis) == 0:
            return keys, pooled, sources
    return keys, rows


def apply_with_loss_scale(
    stock: Apply, optimizer: keras.Optimizer, grads: Sequence[Any], trainable_variables: Any = None
) -> None:
    """Stands in for `LossScaleOptimizer.apply`, whose arithmetic would take keys for positions."""
    variables = variables_to_train(optimizer, trainable_variables)
    grads, keys = list(grads), {}
    for i, (grad, variable) in enumerate(zip(grads, variables, strict=False)):
        if (anchor := KvVariable.of(variable)) is not None and grad is not None:
            slices = _as_slices(anchor, grad)
            grads[i], keys[id(anchor), replicas.index()] = slices.values, slices.indices
    if not keys:
        return stock(optimizer, grads, None if trainable_variables is None else variables)
    _keys_set_aside.update(keys)
    try:
        return stock(optimizer, replicas.finite_on_all_or_none(grads), variables)
    finally:
        for entry in keys:
            del _keys_set_aside[entry]
