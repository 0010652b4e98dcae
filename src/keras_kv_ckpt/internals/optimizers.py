"""What Keras's optimizers keep to themselves."""

from typing import Any

import keras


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


def optimizer_for(optimizer: keras.optimizers.MultiOptimizer, variable: keras.Variable) -> keras.Optimizer:
    return optimizer._optimizer_map(variable)


def variables_to_train(optimizer: keras.Optimizer, given: Any) -> list[Any]:
    """What `optimizer.apply(grads, given)` pairs its gradients with."""
    return list(optimizer._trainable_variables if given is None else given)
