"""Noticing, between steps and alike on all workers, what the step count cannot tell."""

import math
import time
from datetime import timedelta

from keras_kv_ckpt.checkpoint.writer import Writer
from keras_kv_ckpt.distribute.workers import Workers
from keras_kv_ckpt.training.checkpointing.agreement import together
from keras_kv_ckpt.training.checkpointing.signals import HeldSignals

_SECONDS_BETWEEN_TALKS = 0.1  # a talk takes about a millisecond
_MOST_STEPS_BETWEEN_TALKS = 50  # bounds the delay when steps become slower


class Watch:
    """Watches for a signal, for the time of the next save, and for a save that has failed."""

    def __init__(self, workers: Workers, writer: Writer, interval: timedelta | None) -> None:
        self.signals = HeldSignals()
        self._workers, self._writer = workers, writer
        self._seconds = math.inf if interval is None else interval.total_seconds()
        self._countdown = self._stride = 1
        self._last_talk = time.monotonic()
        self.restart_timer()

    def restart_timer(self) -> None:
        self._deadline = time.monotonic() + self._seconds

    def look(self, now: bool = False) -> tuple[int, bool]:
        """The signal that any worker has received, or 0, and whether it is time to save.

        Several workers talk only every few steps, or `now`. A timed save waits for the one under way to end,
        so that training does not have to.
        """
        workers, writer, clock = self._workers, self._writer, time.monotonic()
        if workers.count == 1:
            writer.check()
            return self.signals.received, clock >= self._deadline and not writer.busy
        self._countdown -= 1
        if self._countdown > 0 and not now:
            return 0, False
        steps, seconds = self._stride - self._countdown, max(clock - self._last_talk, 1e-6)
        stride = min(
            int(_SECONDS_BETWEEN_TALKS * steps / seconds), 2 * self._stride, _MOST_STEPS_BETWEEN_TALKS
        )
        together(workers, writer.check)
        reports = workers.gather([self.signals.received, clock >= self._deadline, writer.busy, stride])
        signals, due, busy, strides = zip(*reports, strict=True)
        self._countdown = self._stride = max(strides[0], 1)
        self._last_talk = clock
        return max(signals), due[0] and not any(busy)
