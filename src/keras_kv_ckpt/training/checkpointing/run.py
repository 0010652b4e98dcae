"""One `fit` under `KvCheckpoint`: it counts the steps, and knows at each moment what a save would mean."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import keras
import tensorflow as tf

from keras_kv_ckpt.checkpoint.background import wait_for_saves
from keras_kv_ckpt.distribute.workers import WorkerError
from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.internals.fitting import EpochSource, set_initial_epoch
from keras_kv_ckpt.log import logger
from keras_kv_ckpt.training.checkpointing import optimizers, restoring, resuming, variables
from keras_kv_ckpt.training.checkpointing.batches import Batches, Execution
from keras_kv_ckpt.training.checkpointing.companions import Companions
from keras_kv_ckpt.training.checkpointing.decision import Verdict
from keras_kv_ckpt.training.checkpointing.inventory import Inventory
from keras_kv_ckpt.training.checkpointing.lineage import Parting, lineage_of
from keras_kv_ckpt.training.checkpointing.options import Options
from keras_kv_ckpt.training.checkpointing.saver import Saver
from keras_kv_ckpt.training.checkpointing.saving import has_changed
from keras_kv_ckpt.training.checkpointing.scoring import Scoring
from keras_kv_ckpt.training.checkpointing.watch import Watch


def size_keys(table: str) -> tuple[str, str]:
    return f"{table}_rows", f"{table}_bytes"


class Run:
    """Making one restores the model. Keras then calls `_epoch` for its steps, and `_step` for each."""

    def __init__(
        self,
        model: keras.Model,
        options: Options,
        source: EpochSource,
        batches: Batches,
        companions: Companions,
        epochs: range,
    ) -> None:
        start = resuming.start(model, batches, options, epochs, bool(companions.stoppers))
        parts, last = Inventory(model), start.tie.writer.last
        self.workers = parts.workers
        self._model, self._options, self._source, self._batches = model, options, source, batches
        self._verdict, self._tie, self._progress = start.verdict, start.tie, start.progress
        self._companions = companions
        self._saver = Saver(model, options, start.tie)
        self._watch = Watch(self.workers, start.tie.writer, options.interval)
        self._scoring: Scoring | None = None
        self._every_steps, self._epochs = options.every_steps, epochs
        self._train_function = model.train_function
        self._wrapper = self._step

        self._count = self._first_count = lineage_of(model).step(parts)
        self._saved_at = None if start.verdict is Verdict.START else self._place
        if last is not None and last.step != self._count:  # it has trained on since
            self._saved_at, self._tie.metrics = None, {}
        self._is_overdue = self._epoch_is_whole = False
        self._signal_after_epoch = 0
        self._metrics: variables.Arrays | None = None  # those of training, while validation has its own
        self._rates = [(rate, rate.numpy()) for rate in optimizers.learning_rates(*parts.optimizers.values())]

        has_end_left = start.verdict is Verdict.FINISHED and not self._progress.has_ended
        if last is not None and (start.verdict is Verdict.RESUME or has_end_left):
            companions.resume(self._progress, parts, last)
        if start.verdict is not Verdict.START:
            companions.keep_logs()
        if start.verdict is Verdict.RESUME:
            batches.pass_over(self._progress.passes, self._progress.lead, self._progress.epoch_batches)
        trains = start.verdict in (Verdict.START, Verdict.RESUME)
        set_initial_epoch(model, self._progress.epoch if trains else epochs.stop)
        source.redirect(self._epoch)
        self._tie.is_in_fit = True
        self._progress.has_ended &= not trains

    @property
    def _place(self) -> tuple[int, int, int]:
        return self._count, self._progress.epoch, self._progress.batch

    def _epoch(self) -> Iterator[Execution]:
        model, progress = self._model, self._progress
        self._epoch_is_whole, self._metrics = False, None
        progress.batch_size = self._batches.first_size  # not before: a callback may start the data's source
        if progress.batch:
            # The epoch's beginning has just been run a second time: it reset the metrics, and a
            # `LearningRateScheduler` changed the rate again.
            restoring.load_metrics(Inventory(model), self._tie.metrics)
            variables.assign(self._rates, self.workers)
        for number, execution in enumerate(self._batches.epoch(progress.batch)):
            if not number:
                self._watch.signals.hold()  # not before: skipping may take long, and has nothing to save
            if model.train_function is not self._wrapper:  # at first, and if a callback compiles again
                self._train_function, model.train_function = model.train_function, self._wrapper
            yield execution
        self._epoch_is_whole = True

    def _step(self, iterator: Iterator[Any]) -> Any:
        size, before = self._source.steps_per_execution, self._count
        try:
            logs, steps = (self._train_function(iterator), 1) if size == 1 else self._counted(iterator, size)
        except (StopIteration, tf.errors.OutOfRangeError):
            self._epoch_is_whole = True
            raise
        self._count += steps
        self._progress.batch += size
        length = self._source.steps_per_epoch
        self._epoch_is_whole = length is not None and self._progress.batch >= length
        if self._scoring is None:
            self._scores().check(logs or {})

        signal, is_due = self._watch.look()
        if self._every_steps is not None:
            is_due = self._count // self._every_steps > before // self._every_steps
        if is_due:
            self._saver.evict(self._count)
            self._is_overdue = True
            if not self._epoch_is_whole:  # or else one checkpoint does for this step and the epoch's score
                self._save(self._score(logs or {})[0])
        if signal:
            self._save_and_deliver(signal)
        return logs

    def _counted(self, iterator: Iterator[Any], size: int) -> tuple[Any, int]:
        """The last execution of an epoch may have fewer steps, and only the optimizer knows."""
        optimizer = self._model.optimizer
        if optimizer is None:
            return self._train_function(iterator), size
        before = optimizers.batches_of(optimizer)
        logs = self._train_function(iterator)
        return logs, min(optimizers.batches_of(optimizer) - before, size) or size

    def after_training_steps(self) -> None:
        """Before validation, and before any callback sees the epoch's end."""
        if self._metrics is None:
            self._metrics = variables.read(Inventory(self._model).metrics, self.workers)
            if not self._epoch_is_whole:
                self._save_if_moved()
            elif self._every_steps is None or self._progress.epoch + 1 == self._epochs.stop:
                self._saver.evict(self._count)  # so that the score and the sizes are those of the checkpoint

    def during_validation(self) -> None:
        if signal := self._watch.look()[0]:
            self._save_and_deliver(signal)

    def complete_logs(self, logs: dict[str, Any]) -> None:
        parts = Inventory(self._model)
        if self._count == self._first_count and self._progress.batch:
            self._add_training_metrics(parts, logs)
        sizes = self.workers.gather(
            {name: [len(table), table.nbytes] for name, table in parts.tables.items()}
        )
        for name in parts.tables:
            totals = map(sum, zip(*(share[name] for share in sizes), strict=True))
            logs.update(zip(size_keys(name), totals, strict=True))

    def _add_training_metrics(self, parts: Inventory, logs: dict[str, Any]) -> None:
        """Keras has none for an epoch whose steps were all trained before the restart."""
        of_validation = variables.read(parts.metrics, self.workers)
        restoring.load_metrics(parts, self._metrics or {})
        for name, value in self._model.get_metrics_result().items():
            logs[name] = value.numpy() if value.shape.rank else float(value)
        restoring.load_metrics(parts, of_validation)

    def end_epoch(self, logs: Mapping[str, Any]) -> None:
        if not self._epoch_is_whole:
            return
        progress = self._progress
        progress.epoch_batches += (progress.batch,)
        progress.epoch, progress.batch = progress.epoch + 1, 0
        score, is_best = self._score(logs)
        if self.workers.is_chief:
            goes_on = progress.epoch < self._epochs.stop and not self._model.stop_training
            self._scores().warn_if_missing(logs, may_come=goes_on)
        signal, is_due = self._watch.look(now=True)
        is_best = is_best or any(self.workers.gather(self._companions.have_new_best(progress)))
        is_due = is_due or any(self.workers.gather(bool(self._model.stop_training)))
        if is_best or is_due or signal or self._is_overdue or self._options.save_freq == "epoch":
            self._save(score)
        self._signal_after_epoch = signal

    def after_callbacks(self) -> None:
        """The last moment before Keras, at a stop, swaps the run's weights for averaged or best ones."""
        if self._model.stop_training:
            self._save_if_moved()
        signal, self._signal_after_epoch = self._signal_after_epoch, 0
        if signal:  # only now, so that a log has the epoch
            self._save_and_deliver(signal)

    def finish(self) -> None:
        if self._verdict is Verdict.FOLLOWED:
            return
        progress = self._progress
        progress.has_ended = progress.epoch >= self._epochs.stop or progress.stopped_early
        self._save_if_moved()
        self._saver.wait()
        if (last := self._tie.writer.last) is None or has_changed(Inventory(self._model), self._tie.writer):
            progress.resume_from = None if progress.has_ended or last is None else last.id
            try:
                self._save(None)
            finally:
                progress.resume_from = None
            self._saver.wait()

    def close(self, error: BaseException | None) -> None:
        """Leaves the model and the process as they were, however `fit` has ended."""
        model, tie = self._model, self._tie
        tie.is_in_fit = False
        self._companions.close()
        try:
            if model.train_function is self._wrapper:
                model.train_function = self._train_function
            set_initial_epoch(model, None)
            if isinstance(error, WorkerError | tf.errors.OpError):
                tie.writer.abandon()
            lineage_of(model).note_step(Inventory(model), self._count)
            if self._is_overdue and self.workers.count == 1:  # what failed came after a sound step
                with suppress(CheckpointError):
                    self._save(None)
            if not isinstance(error, KeyboardInterrupt):
                # Once the main thread has ended, the thread pools that object stores need refuse work.
                wait_for_saves(tie.writer.directory)
            if not tie.writer.busy:
                tie.left_at = Parting(Inventory(model), self._count)
        finally:
            if error is not None and self._watch.signals.received:
                logger.error("Training failed while a signal was waiting for a save: %r", error)
            self._watch.signals.release()

    def _scores(self) -> Scoring:
        if self._scoring is None:
            self._scoring = Scoring(self._options, self._model, self._tie.writer.last)
        return self._scoring

    def _score(self, logs: Mapping[str, Any]) -> tuple[float | None, bool]:
        """The chief's score, and whether it is the best so far."""
        score: float | None = self.workers.gather(self._scores().score(logs))[0]
        return score, self._scores().is_new_best(score)

    def _save(self, score: float | None) -> None:
        self._is_overdue = False
        self._companions.note(self._progress)
        metrics = self._metrics
        if metrics is None:
            metrics = variables.read(Inventory(self._model).metrics, self.workers)
        needed = self._companions.needed(self._progress)
        self._saver.save(self._count, self._scores().ranking, score, metrics, needed)
        self._saved_at, self._tie.metrics = self._place, metrics
        self._watch.restart_timer()

    def _save_if_moved(self) -> None:
        if self._place != self._saved_at:
            self._save(None)

    def _save_and_deliver(self, signal: int) -> None:
        self._watch.signals.received = signal  # also on the workers that did not get it
        self._save_if_moved()
        self._saver.wait()
        self._watch.signals.release()
        self._watch.signals.hold()  # its handler has let training go on
