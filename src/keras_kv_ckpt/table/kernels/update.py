"""The optimizers' row rules, and the one loop that applies them.

The loop copies a few rows side by side into the cache, runs the rule over them as one flat vector, and
copies them back. So every rule vectorises at every width. `table/rules.py` makes the coefficients.
"""

import numpy as np

from keras_kv_ckpt.table.kernels.compiling import Array, helper, kernel
from keras_kv_ckpt.table.kernels.duplicates import write_sum
from keras_kv_ckpt.table.kernels.intrinsics import AHEAD, copy_row, prefetch
from keras_kv_ckpt.table.kernels.layout import COUNT, UPDATED, Columns

SGD, MOMENTUM, ADAGRAD, ADAM, AMSGRAD, RMSPROP, FTRL, ADAMAX, ADADELTA, LION = range(10)
COEFFICIENTS = 6


@helper
def _run_rule(rule: int, c: Array, n: int, g: Array, w: Array, x: Array, y: Array, z: Array) -> None:
    """Updates weights `w` and slots `x`, `y`, `z` from gradients `g`."""
    rate, c1, c2, c3, c4, c5 = c[0], c[1], c[2], c[3], c[4], c[5]
    if rule == SGD:
        for i in range(n):
            w[i] -= g[i] * rate
    elif rule == MOMENTUM:
        for i in range(n):
            x[i] = x[i] * c1 - g[i] * rate
            w[i] += x[i] * c2 - g[i] * c3
    elif rule == ADAGRAD:
        for i in range(n):
            x[i] += g[i] * g[i]
            w[i] -= rate * g[i] / np.sqrt(x[i] + c1)
    elif rule == ADAM or rule == AMSGRAD:  # noqa: SIM109
        for i in range(n):
            x[i] += (g[i] - x[i]) * c1
            y[i] += (g[i] * g[i] - y[i]) * c2
            z[i] = max(z[i], y[i]) if rule == AMSGRAD else y[i]
            w[i] -= (x[i] * rate + g[i] * c4) / (np.sqrt(z[i]) + c3)
    elif rule == RMSPROP:
        for i in range(n):
            x[i] = c1 * x[i] + c2 * g[i] * g[i]
            z[i] = c1 * z[i] + c2 * g[i] if c5 else np.float32(0)
            y[i] = (c4 * y[i] if c4 else np.float32(0)) + rate * g[i] / np.sqrt(x[i] - z[i] * z[i] + c3)
            w[i] -= y[i]
    elif rule == FTRL:
        for i in range(n):
            z[i], x[i] = x[i], x[i] + g[i] * g[i]
            y[i] += g[i] + c4 * w[i]
        if c1 == 0.5:
            for i in range(n):
                z[i], g[i] = np.sqrt(z[i]), np.sqrt(x[i])
        else:
            for i in range(n):
                z[i], g[i] = z[i] ** c1, x[i] ** c1
        for i in range(n):
            y[i] -= (g[i] - z[i]) / rate * w[i]
            w[i] = (min(max(y[i], -c2), c2) - y[i]) / (g[i] / rate + c3)
    elif rule == ADAMAX:
        for i in range(n):
            x[i] += (g[i] - x[i]) * c1
            y[i] = max(c2 * y[i], abs(g[i]))
            w[i] -= rate * x[i] / (y[i] + c3)
    elif rule == ADADELTA:
        for i in range(n):
            x[i] = c1 * x[i] + c2 * g[i] * g[i]
            delta = np.sqrt(y[i] + c3) * g[i] / np.sqrt(x[i] + c3)
            y[i] = c1 * y[i] + c2 * delta * delta
            w[i] -= rate * delta
    elif rule == LION:
        for i in range(n):
            w[i] -= rate * np.sign(x[i] * c1 + g[i] * c2)
            x[i] = x[i] * c3 + g[i] * c4


@kernel
def apply_rule(
    columns: Columns,
    rows: Array,
    counts: Array,
    starts: Array,
    stops: Array,
    sources: Array,
    gradients: Array,
    clock: int,
    rule: int,
    coefficients: Array,
    order: tuple[int, int, int],
    block: Array,
    flat: Array,
) -> None:
    """Updates distinct, touched `rows`, by the parts of a `Gradient`.

    `coefficients` is the rule's, then the gradient's scale and limit, and the weight decay. `block` is
    `(5, rows, dim)` of scratch, `flat` the same memory as `(5, rows * dim)`, and `order` says which
    of the rule's `x`, `y` and `z` each slot is.
    """
    meta, values = columns[0], columns[1]
    scale, limit, decay = coefficients[-3], coefficients[-2], coefficients[-1]
    g, w = flat[3], flat[4]
    first, second, third = block[order[0]], block[order[1]], block[order[2]]
    block_gradients, block_values = block[3], block[4]
    for i in range(len(g)):
        flat[0, i] = flat[1, i] = flat[2, i] = 0  # a rule may compute with a slot that it does not keep
    n, step = len(rows), block.shape[1]
    for start in range(0, n, step):
        size = min(step, n - start)
        for at in range(size):
            i = start + at
            ahead = rows[min(i + AHEAD // 2, n - 1)]
            prefetch(meta, ahead)
            prefetch(values, ahead)
            prefetch(columns[2], ahead)
            prefetch(columns[3], ahead)
            prefetch(columns[4], ahead)
            meta[rows[i], COUNT] += counts[i]
            meta[rows[i], UPDATED] = clock
            write_sum(block_gradients, at, gradients, sources, starts[i], stops[i])
            copy_row(block_values, at, values, rows[i])
            if columns[2].shape[1]:
                copy_row(first, at, columns[2], rows[i])
            if columns[3].shape[1]:
                copy_row(second, at, columns[3], rows[i])
            if columns[4].shape[1]:
                copy_row(third, at, columns[4], rows[i])
        items = size * values.shape[1]
        for i in range(items):
            scaled = g[i] * scale
            g[i] = limit if scaled > limit else -limit if scaled < -limit else scaled  # NaN stays NaN
            w[i] -= w[i] * decay
        _run_rule(rule, coefficients, items, g, w, flat[0], flat[1], flat[2])
        for at in range(size):
            row = rows[start + at]
            copy_row(values, row, block_values, at)
            copy_row(columns[2], row, first, at)
            copy_row(columns[3], row, second, at)
            copy_row(columns[4], row, third, at)
