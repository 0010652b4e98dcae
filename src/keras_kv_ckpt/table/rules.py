"""One step of each optimizer, as coefficients for the row rules in `kernels/update.py`.

Arguments and slots have Keras's names, and `iterations` counts the updates before this one.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from keras_kv_ckpt.table.kernels import update as kernels


class Step(NamedTuple):
    """What one update does to each row that has a gradient.

    Attributes:
        slots: The initial value of each slot.
        scale: Multiplies the gradient, before `limit` clips it.
        decay: The share of a row that weight decay removes, before the rule.
        order: Which of the rule's three slots each of `slots` is.
    """

    rule: int
    slots: Mapping[str, float]
    coefficients: tuple[float, ...]
    order: tuple[int, int, int] = (0, 1, 2)
    scale: float = 1.0
    limit: float = math.inf
    decay: float = 0.0

    def packed(self) -> np.typing.NDArray[np.float32]:
        padding = (0.0,) * (kernels.COEFFICIENTS - len(self.coefficients))
        return np.array((*self.coefficients, *padding, self.scale, self.limit, self.decay), np.float32)


def sgd(learning_rate: float, momentum: float = 0.0, nesterov: bool = False) -> Step:
    if not momentum:
        return Step(kernels.SGD, {}, (learning_rate,))
    move = (momentum, learning_rate) if nesterov else (1.0, 0.0)
    return Step(kernels.MOMENTUM, {"momentum": 0.0}, (learning_rate, momentum, *move))


def adagrad(learning_rate: float, initial_accumulator_value: float = 0.1, epsilon: float = 1e-7) -> Step:
    return Step(kernels.ADAGRAD, {"accumulator": initial_accumulator_value}, (learning_rate, epsilon))


def adam(
    learning_rate: float,
    iterations: int = 0,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-7,
    amsgrad: bool = False,
) -> Step:
    rate = learning_rate * math.sqrt(_bias(beta_2, iterations)) / _bias(beta_1, iterations)
    slots = {"momentum": 0.0, "velocity": 0.0} | ({"velocity_hat": 0.0} if amsgrad else {})
    return Step(kernels.AMSGRAD if amsgrad else kernels.ADAM, slots, (rate, 1 - beta_1, 1 - beta_2, epsilon))


def nadam(learning_rate: float, iterations: int, beta_1: float, beta_2: float, epsilon: float) -> Step:
    """Adam's rule, with a share of the gradient itself beside the momentum."""
    t, root = iterations + 1, math.sqrt(_bias(beta_2, iterations))
    now, following = (beta_1 * (1 - 0.5 * 0.96**step) for step in (t, t + 1))
    product = beta_1**t * _nadam_warm_up(min(t, 1000))  # later factors are 1 in floating point
    of_momentum = learning_rate * root * following / (1 - product * following)
    of_gradient = learning_rate * root * (1 - now) / (1 - product)
    coefficients = of_momentum, 1 - beta_1, 1 - beta_2, epsilon * root, of_gradient
    return Step(kernels.ADAM, {"momentum": 0.0, "velocity": 0.0}, coefficients)


def rmsprop(learning_rate: float, rho: float, momentum: float, epsilon: float, centered: bool) -> Step:
    used = {"velocity": True, "momentum": momentum > 0, "average_gradient": centered}
    slots = {name: 0.0 for name in used if used[name]}
    coefficients = learning_rate, rho, 1 - rho, epsilon, max(momentum, 0.0), float(centered)
    return Step(kernels.RMSPROP, slots, coefficients, (0, 1, 2) if momentum > 0 else (0, 2, 1))


def ftrl(
    learning_rate: float,
    learning_rate_power: float,
    initial_accumulator_value: float,
    l1_regularization_strength: float,
    l2_regularization_strength: float,
    l2_shrinkage_regularization_strength: float,
    beta: float,
) -> Step:
    l2 = 2 * l2_regularization_strength + (beta / learning_rate if learning_rate else math.nan)
    shrinkage = 2 * l2_shrinkage_regularization_strength
    coefficients = learning_rate, -learning_rate_power, l1_regularization_strength, l2, shrinkage
    return Step(kernels.FTRL, {"accumulator": initial_accumulator_value, "linear": 0.0}, coefficients)


def adamax(learning_rate: float, iterations: int, beta_1: float, beta_2: float, epsilon: float) -> Step:
    coefficients = learning_rate / _bias(beta_1, iterations), 1 - beta_1, beta_2, epsilon
    return Step(kernels.ADAMAX, {"momentum": 0.0, "norm": 0.0}, coefficients)


def adadelta(learning_rate: float, rho: float, epsilon: float) -> Step:
    slots = {"accumulated_grad": 0.0, "accumulated_delta_var": 0.0}
    return Step(kernels.ADADELTA, slots, (learning_rate, rho, 1 - rho, epsilon))


def lion(learning_rate: float, beta_1: float, beta_2: float) -> Step:
    return Step(kernels.LION, {"momentum": 0.0}, (learning_rate, beta_1, 1 - beta_1, beta_2, 1 - beta_2))


def _bias(beta: float, iterations: int) -> float:
    """`1 - beta**t`, with `beta` rounded as in Keras: for 0.999 that moves the result by 1e-5."""
    return float(1 - float(np.float32(beta)) ** (iterations + 1))


@lru_cache(maxsize=1)
def _nadam_warm_up(steps: int) -> float:
    return float(np.prod(1 - 0.5 * 0.96 ** np.arange(1, steps + 1)))
