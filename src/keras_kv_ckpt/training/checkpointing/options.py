"""The arguments of `KvCheckpoint`, checked."""

import math
import numbers
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

from keras_kv_ckpt.checkpoint.storage import PathLike, locate
from keras_kv_ckpt.errors import whole_number

DEFAULT_MONITOR = "val_loss"


@dataclass(frozen=True)
class Options:
    directory: PathLike
    run: str | None
    monitor: str
    mode: Literal["auto", "min", "max"]
    save_best_only: bool
    initial_value_threshold: float | None
    save_freq: Literal["epoch"] | int | timedelta
    max_to_keep: int | None
    incremental: bool
    background: bool
    skip_seen: bool
    metadata: dict[str, Any]
    verbose: int

    def __post_init__(self) -> None:
        locate(self.directory)
        self._require(
            "run", self.run is None or (isinstance(self.run, str) and self.run != ""), "a string or None"
        )
        self._require("monitor", isinstance(self.monitor, str), "a name in the logs")
        self._require("mode", self.mode in ("auto", "min", "max"), '"auto", "min" or "max"')
        for name in "save_best_only", "incremental", "background", "skip_seen":
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._require("verbose", self.verbose in (0, 1), "0 or 1")
        if self.max_to_keep is not None:
            whole_number("max_to_keep", self.max_to_keep)

        threshold: object = self.initial_value_threshold
        is_number = isinstance(threshold, numbers.Real) and not math.isnan(threshold)
        self._require("initial_value_threshold", threshold is None or is_number, "a number or None")

        frequency: object = self.save_freq
        if isinstance(frequency, timedelta):
            is_valid = frequency > timedelta(0)
        elif isinstance(frequency, numbers.Integral):
            is_valid = int(frequency) > 0 and not isinstance(frequency, bool)
        else:
            is_valid = frequency == "epoch"
        self._require("save_freq", is_valid, '"epoch", a positive number of steps or a positive `timedelta`')

    @property
    def every_steps(self) -> int | None:
        return None if isinstance(self.save_freq, str | timedelta) else int(self.save_freq)

    @property
    def interval(self) -> timedelta | None:
        return self.save_freq if isinstance(self.save_freq, timedelta) else None

    def _require(self, name: str, holds: bool, allowed: str) -> None:
        if not holds:
            raise ValueError(f"`{name}` must be {allowed}. Received: {name}={getattr(self, name)!r}")
