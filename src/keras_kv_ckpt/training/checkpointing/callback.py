"""The `KvCheckpoint` callback."""

import contextlib
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any, Literal

import keras
from keras.callbacks import Callback, LambdaCallback, ProgbarLogger

from keras_kv_ckpt.checkpoint.manifest import as_json
from keras_kv_ckpt.checkpoint.storage import PathLike
from keras_kv_ckpt.internals.fitting import EpochSource, catching_epoch_source
from keras_kv_ckpt.training.checkpointing.batches import Batches
from keras_kv_ckpt.training.checkpointing.companions import Companions, arranged
from keras_kv_ckpt.training.checkpointing.fit_hook import EnclosingCallback
from keras_kv_ckpt.training.checkpointing.inventory import Inventory
from keras_kv_ckpt.training.checkpointing.options import DEFAULT_MONITOR, Options
from keras_kv_ckpt.training.checkpointing.run import Run, size_keys

Logs = dict[str, Any] | None


class KvCheckpoint(EnclosingCallback):
    """Saves the model while it trains, and resumes when the same `fit` is run again.

    ```python
    model.fit(x, y, epochs=5, callbacks=[kv.KvCheckpoint("ckpt")])
    ```

    `epochs` is the total for a run, however often it is restarted. Ctrl-C, SIGTERM and `stop_training` save
    first, and so does the end of `fit`. Tables that are not frozen evict before each save that `save_freq`
    asks for, and in the last epoch. The epoch's logs get `<table>_rows` and `<table>_bytes`.

    Args:
        directory: A path or fsspec URL, which all workers share.
        run: A label, such as the date of the data. A label is trained once, and a new one trains all its
            epochs on top of the newest checkpoint. Without one, running a finished `fit` again raises.
        monitor: The value in the logs by which the best checkpoint is chosen. That one is always kept.
        mode: Whether the best is the `"min"` or the `"max"`. `"auto"` asks the metric.
        save_best_only: Keep only the best checkpoint and the newest, and let the directory mean the best.
        initial_value_threshold: What a score must beat to count.
        save_freq: `"epoch"`, a number of steps, or a `timedelta`.
        max_to_keep: How many of the newest checkpoints to keep, besides those they need. `None` keeps all.
        incremental: Write only the changed rows, whenever that is worthwhile.
        background: Train on while a checkpoint is written.
        skip_seen: On resuming, read and drop the batches that were trained already. Turn it off for a source
            that remembers its own position.
        metadata: JSON data, which comes back as `checkpoint.metadata`.
        verbose: 1 prints a line for each save.
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        run: str | None = None,
        monitor: str = DEFAULT_MONITOR,
        mode: Literal["auto", "min", "max"] = "auto",
        save_best_only: bool = False,
        initial_value_threshold: float | None = None,
        save_freq: Literal["epoch"] | int | timedelta = "epoch",
        max_to_keep: int | None = 3,
        incremental: bool = True,
        background: bool = True,
        skip_seen: bool = True,
        metadata: Mapping[str, Any] | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__()
        self.options = Options(
            directory=directory,
            run=run,
            monitor=monitor,
            mode=mode,
            save_best_only=save_best_only,
            initial_value_threshold=initial_value_threshold,
            save_freq=save_freq,
            max_to_keep=max_to_keep,
            incremental=incremental,
            background=background,
            skip_seen=skip_seen,
            metadata=as_json("metadata", metadata),
            verbose=verbose,
        )
        self._fit: _Fit | None = None

    @contextlib.contextmanager
    def enclose(
        self, model: keras.Model, callbacks: list[Callback], epochs: range, adds_bar: bool
    ) -> Iterator[None]:
        if any(isinstance(callback, keras.callbacks.BackupAndRestore) for callback in callbacks):
            raise ValueError(
                "`KvCheckpoint` resumes a run by itself. Remove `BackupAndRestore`, which also would."
            )
        fit = self._fit = _Fit(model, self.options, Companions(callbacks), epochs)
        last = LambdaCallback(on_epoch_end=lambda epoch, logs: fit.run.after_callbacks())
        callbacks[:] = [fit, *arranged(callbacks, self), last]
        if adds_bar and not any(isinstance(callback, ProgbarLogger) for callback in callbacks):
            callbacks.append(_BarWithoutSizes())
        try:
            with catching_epoch_source(model, fit.receive):
                yield
        except BaseException as error:
            fit.close(error)
            raise
        else:
            fit.close(None)
        finally:
            self._fit = None

    def on_train_begin(self, logs: Logs = None) -> None:
        if self._fit is None:
            raise RuntimeError(
                "`KvCheckpoint` works only in Keras's own `Model.fit`. In a loop of your own, use `kv.save` "
                "and `kv.restore`."
            )
        self._fit.begin()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._fit is not None:
            self._fit.run.end_epoch(logs or {})

    def on_train_end(self, logs: Logs = None) -> None:
        if self._fit is not None:
            self._fit.run.finish()


class _Fit(Callback):
    """Goes first among the callbacks, to act before validation and to complete the logs for all others."""

    run: Run

    def __init__(self, model: keras.Model, options: Options, companions: Companions, epochs: range) -> None:
        super().__init__()
        self.set_model(model)  # a `CallbackList` of the user's has done so already for the others
        self._options, self._companions, self._epochs = options, companions, epochs

    def receive(self, source: EpochSource) -> None:
        self._source = source
        self._batches = Batches(source, Inventory(self.model).workers, self._options.skip_seen)

    def begin(self) -> None:
        self.run = Run(self.model, self._options, self._source, self._batches, self._companions, self._epochs)

    def on_test_begin(self, logs: Logs = None) -> None:
        self.run.after_training_steps()

    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self.run.during_validation()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.run.after_training_steps()
        self.run.complete_logs({} if logs is None else logs)

    def close(self, error: BaseException | None) -> None:
        try:
            if hasattr(self, "_batches"):
                self._batches.close()
        finally:
            if hasattr(self, "run"):
                self.run.close(error)


class _BarWithoutSizes(ProgbarLogger):
    """Two more numbers for each table would bury the loss."""

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        sizes = {key for table in Inventory(self.model).tables for key in size_keys(table)}
        super().on_epoch_end(epoch, {key: value for key, value in (logs or {}).items() if key not in sizes})
