"""Which row rule a Keras optimizer stands for, and with which settings."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_kv_ckpt.internals.optimizers import optimizer_for, updates_like
from keras_kv_ckpt.table import rules
from keras_kv_ckpt.training.variable import KvVariable

_RULES: dict[type[keras.Optimizer], Callable[..., rules.Step]] = {
    keras.optimizers.SGD: rules.sgd,
    keras.optimizers.Adagrad: rules.adagrad,
    keras.optimizers.Adam: rules.adam,  # and AdamW
    keras.optimizers.RMSprop: rules.rmsprop,
    keras.optimizers.Ftrl: rules.ftrl,
    keras.optimizers.Adamax: rules.adamax,
    keras.optimizers.Nadam: rules.nadam,
    keras.optimizers.Adadelta: rules.adadelta,
    keras.optimizers.Lion: rules.lion,
}
_ARGUMENTS = {rule: tuple(inspect.signature(rule).parameters) for rule in _RULES.values()}


def rule_of(optimizer: keras.Optimizer) -> Callable[..., rules.Step]:
    """The function from `settings_of(optimizer)` to a step. Raises if there is none."""
    rule = next((rule for stock, rule in _RULES.items() if updates_like(optimizer, stock)), None)
    if rule is None or optimizer.use_ema:
        what = f"`{type(optimizer).__name__}`" if rule is None else "`use_ema=True`"
        raise ValueError(
            f"{what} has no rule for the rows of a `KvEmbedding`. Give the layer an optimizer of its own, as "
            "in `KvEmbedding(16, optimizer='adagrad')`: AdamW, "
            f"{', '.join(stock.__name__ for stock in _RULES)}, without `use_ema`."
        )
    return rule


def settings_of(optimizer: keras.Optimizer) -> dict[str, Any]:
    """The rule's arguments, as numbers or, where they can change, as tensors."""
    return {name: getattr(optimizer, name) for name in _ARGUMENTS[rule_of(optimizer)]}


def slots_of(optimizer: keras.Optimizer) -> Mapping[str, float]:
    """The initial value of each slot that `optimizer` gives a row."""
    return rule_of(optimizer)(
        **{name: np.array(value).item() for name, value in settings_of(optimizer).items()}
    ).slots


def trainer_of(anchor: KvVariable, compiled: keras.Optimizer | None) -> keras.Optimizer | None:
    """The optimizer that trains a table, in a model compiled with `compiled` or (`None`) not at all."""
    if compiled is None or not anchor.trainable:
        return None
    if anchor.own_optimizer is not None:
        return anchor.own_optimizer
    if isinstance(compiled, keras.optimizers.LossScaleOptimizer):
        return trainer_of(anchor, compiled.inner_optimizer)
    if isinstance(compiled, keras.optimizers.MultiOptimizer):
        return optimizer_for(compiled, anchor)
    return compiled
