"""What one optimizer does to its tables in one step, outside the graph."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_kv_ckpt.distribute import sharding, trimming
from keras_kv_ckpt.internals.optimizers import is_excluded_from_weight_decay
from keras_kv_ckpt.table.gradient import Gradient
from keras_kv_ckpt.table.interrupts import uninterrupted
from keras_kv_ckpt.table.rows import Floats, Ints, Keys
from keras_kv_ckpt.table.rules import Step
from keras_kv_ckpt.table.table import each_table
from keras_kv_ckpt.training import row_rules
from keras_kv_ckpt.training.variable import KvVariable


class Slices(NamedTuple):
    """The gradient of `keys[i]` is `rows[i]`, or `rows[sources[i]]`."""

    keys: Keys
    rows: Floats
    sources: Ints | None = None


class RowUpdate:
    """Follows Keras's order: unscale, accumulate, clip, decay, then the rule. Holds everything weakly."""

    def __init__(
        self, optimizer: keras.Optimizer, anchors: Sequence[KvVariable], loss_scale: float | None
    ) -> None:
        self._optimizer, self._anchors = weakref.ref(optimizer), [weakref.ref(anchor) for anchor in anchors]
        self._rule = row_rules.rule_of(optimizer)
        self._decays = [not is_excluded_from_weight_decay(optimizer, anchor) for anchor in anchors]
        self._batches = optimizer.gradient_accumulation_steps or 1
        self._scale = 1 / (loss_scale or 1) / self._batches
        self._clipnorm, self._global_clipnorm, self._clipvalue = (
            limit if limit and limit > 0 else None
            for limit in (optimizer.clipnorm, optimizer.global_clipnorm, optimizer.clipvalue)
        )

    def __call__(
        self,
        slices: Sequence[Slices],
        batches: int,
        weight_decay: float,
        dense_squares: float,
        **arguments: Any,
    ) -> float:
        """Returns the norm of all the tables' gradients, if `global_clipnorm` needs it.

        `batches` have been applied so far, `dense_squares` is the squared norm of the other gradients, and
        `arguments` are the rule's.
        """
        anchors = [anchor for reference in self._anchors if (anchor := reference()) is not None]
        step, optimizer = self._rule(**arguments), self._optimizer()
        step = step._replace(
            limit=self._clipvalue or math.inf, decay=weight_decay * arguments["learning_rate"]
        )
        for anchor in anchors:
            anchor.check_slot_owner(optimizer, step.slots)
        with uninterrupted():
            try:
                for anchor in anchors:
                    anchor.claim_slots(optimizer, step.slots, has_trained=batches > 0)
                return self._run(anchors, slices, step, batches, dense_squares)
            except Exception as error:
                for anchor in anchors:
                    anchor.table.fault = anchor.table.fault or f"a training step failed half-way ({error})"
                raise

    def _run(
        self,
        anchors: Sequence[KvVariable],
        slices: Sequence[Slices],
        step: Step,
        batches: int,
        dense_squares: float,
    ) -> float:
        tables, workers = [anchor.table for anchor in anchors], anchors[0].workers
        sizes = [len(part.keys) for part in slices]

        def apply(i: int, gradient: Gradient, scale: float) -> None:
            tables[i].apply(gradient, step._replace(scale=scale, decay=step.decay * self._decays[i]))

        longest = self._clipnorm or self._global_clipnorm
        if workers.count == 1 and self._batches == 1 and not longest:  # no table waits for another
            each_table(lambda i: apply(i, tables[i].gradient(*slices[i]), self._scale), tables, sizes)
            return 0.0

        gradients = each_table(lambda i: tables[i].gradient(*slices[i]), tables, sizes)
        if workers.count > 1:
            gradients = sharding.send_to_owners(workers, gradients)
            sizes = [len(gradient.order) for gradient in gradients]
        if self._batches > 1:
            for table, gradient in zip(tables, gradients, strict=True):
                table.accumulate(gradient)
            if (batches + 1) % self._batches:
                return 0.0
            gradients = [table.take_pending() for table in tables]

        scales, total = [self._scale] * len(tables), 0.0
        if longest:
            shares = workers.gather(each_table(lambda i: gradients[i].squared_norm(), tables, sizes))
            squares = np.sum(shares, axis=0) * self._scale**2
            total = math.sqrt(squares.sum())
            if self._global_clipnorm:
                squares[:] = squares.sum() + dense_squares
            scales = (self._scale * longest / np.maximum(np.sqrt(squares), longest)).tolist()

        each_table(lambda i: apply(i, gradients[i], scales[i]), tables, sizes)
        if workers.count > 1:
            trimming.trim(workers, tables)
        return total
