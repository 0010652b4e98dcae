"""Making `stop_training` on one worker stop all of them, at the same step."""

from collections.abc import Iterable
from typing import Any

import keras
from keras.callbacks import Callback

from keras_kv_ckpt.distribute.workers import Workers

_STEP_HOOKS = "on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"
_STEPS_BETWEEN_TALKS = 50  # if no callback sees steps, and so only a thread or a signal handler can stop one


class StopTogether(Callback):
    """Goes last among the callbacks. Keras sees a worker's wish to stop only once all workers know of it."""

    def __init__(self, model: keras.Model, workers: Workers, others: Iterable[Callback]) -> None:
        super().__init__()
        self.set_model(model)
        self._workers, self._wants_to_stop, self._steps = workers, False, 0
        # Often the chief alone has such a callback.
        self._stride = 1 if any(workers.gather(any(map(_sees_steps, others)))) else _STEPS_BETWEEN_TALKS

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        if self._steps % self._stride == 0:
            self._agree()
        elif self.model.stop_training:
            self._wants_to_stop, self.model.stop_training = True, False
        self._steps += 1

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._agree()
        self._steps = 0

    def _agree(self) -> None:
        wishes = self._workers.gather(self._wants_to_stop or bool(self.model.stop_training))
        self._wants_to_stop |= bool(self.model.stop_training)  # a wish that came during the talk must wait
        self.model.stop_training = any(wishes)


def _sees_steps(callback: Callback) -> bool:
    return any(
        getattr(getattr(callback, name), "__func__", None) is not getattr(Callback, name)
        for name in _STEP_HOOKS
    )
