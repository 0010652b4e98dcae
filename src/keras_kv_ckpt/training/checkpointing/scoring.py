"""Reading a checkpoint's score from the logs."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import keras

from keras_kv_ckpt.checkpoint.manifest import Ranking
from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
from keras_kv_ckpt.internals.fitting import is_better_higher
from keras_kv_ckpt.log import logger
from keras_kv_ckpt.training.checkpointing.options import DEFAULT_MONITOR, Options


class Scoring:
    """Make it once the model's metrics are built, because they tell what `mode="auto"` means."""

    def __init__(self, options: Options, model: keras.Model, last: NativeCheckpoint | None) -> None:
        self._options = options
        higher = (
            options.mode == "max" if options.mode != "auto" else _is_better_higher(model, options.monitor)
        )
        self._is_ambiguous, self._sign = higher is None, -1 if higher else 1
        mode: Literal["min", "max"] = "max" if higher else "min"
        self.ranking = Ranking(options.monitor, mode, options.run)
        self._best = last.best_score if last is not None and last.ranking == self.ranking else None
        self._may_warn = self._best is None and (options.save_best_only or options.monitor != DEFAULT_MONITOR)

    def check(self, logs: Mapping[str, Any]) -> None:
        """Raises at the first step what would otherwise come out after an epoch and its validation."""
        monitor = self._options.monitor
        if self._is_ambiguous and (monitor in logs or monitor.removeprefix("val_") in logs):
            raise ValueError(
                f"It is not known whether a higher {monitor!r} is better. Pass `mode='max'` or 'min'."
            )

    def warn_if_missing(self, logs: Mapping[str, Any], may_come: bool) -> None:
        """Once, if the user has asked for a best checkpoint and no logs have had the monitored value.

        With `may_come`, a later epoch may have validation, and so what these logs have for training.
        """
        monitor = self._options.monitor
        if self._may_warn and not (may_come and monitor.removeprefix("val_") in logs):
            self._may_warn = False
            logger.warning(
                "No checkpoint is the best, because the logs had no %r. They have: %s",
                monitor,
                ", ".join(logs),
            )

    def score(self, logs: Mapping[str, Any]) -> float | None:
        """The monitored value, if there is one that can make a checkpoint the best."""
        if (value := logs.get(self._options.monitor)) is None:
            return None
        self.check(logs)
        self._may_warn, score = False, float(value)
        return (
            score
            if math.isfinite(score) and self._beats(score, self._options.initial_value_threshold)
            else None
        )

    def is_new_best(self, score: float | None) -> bool:
        """Also remembers it."""
        if score is None or not self._beats(score, self._best):
            return False
        self._best = score
        return True

    def _beats(self, score: float, other: float | None) -> bool:
        return other is None or self._sign * score < self._sign * other


def _is_better_higher(model: keras.Model, monitor: str) -> bool | None:
    higher = is_better_higher(model, monitor)
    return False if higher is None and monitor.endswith("_loss") else higher
