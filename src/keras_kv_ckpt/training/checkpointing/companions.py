"""Keras's own callbacks that remember earlier epochs, and so must be resumed too."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras.callbacks import (
    Callback,
    CSVLogger,
    EarlyStopping,
    ModelCheckpoint,
    ReduceLROnPlateau,
    SwapEMAWeights,
)

from keras_kv_ckpt.checkpoint.directory import list_checkpoints
from keras_kv_ckpt.checkpoint.load import load_table
from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
from keras_kv_ckpt.checkpoint.retention import Needed
from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.internals.fitting import has_swapped, set_has_swapped
from keras_kv_ckpt.log import logger
from keras_kv_ckpt.table.table import KvTable
from keras_kv_ckpt.training import weight_records
from keras_kv_ckpt.training.checkpointing.inventory import Inventory
from keras_kv_ckpt.training.checkpointing.matching import Match
from keras_kv_ckpt.training.checkpointing.record import Progress, Record

_COUNTERS: dict[type[Callback], tuple[str, ...]] = {
    EarlyStopping: ("wait", "best_epoch", "stopped_epoch"),
    ReduceLROnPlateau: ("wait", "cooldown_counter"),
    ModelCheckpoint: (),
}
_STATEFUL = tuple(_COUNTERS)
_SWAPPERS = "SwapEMAWeights"

Place = tuple[str | None, int, int, int]  # run, fit, epoch and batch


def arranged(callbacks: Sequence[Callback], saver: Callback) -> list[Callback]:
    """Puts Keras's own on the side of `saver` where they must be. The user's keep their order."""
    # A checkpoint must see what these make of an epoch: a lower learning rate, or the end of the run.
    last = max(i for i, each in enumerate(callbacks) if each is saver or isinstance(each, _STATEFUL))
    before = [each for each in callbacks[: last + 1] if each is not saver]
    # These empty their files when training begins, unless they have been told by then that it goes on.
    logs = [each for each in before if isinstance(each, CSVLogger)]
    return [*(each for each in before if each not in logs), saver, *logs, *callbacks[last + 1 :]]


class Companions:
    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = [callback for callback in callbacks if isinstance(callback, _STATEFUL)]
        self._swappers = [callback for callback in callbacks if isinstance(callback, SwapEMAWeights)]
        self._logs = [each for each in callbacks if isinstance(each, CSVLogger) and not each.append]
        self.stoppers = [callback for callback in callbacks if isinstance(callback, EarlyStopping)]

    def note(self, progress: Progress) -> None:
        progress.stopped_early = any(stopper.stopped_epoch > 0 for stopper in self.stoppers)
        progress.callbacks = {
            name: {counter: int(getattr(callback, counter)) for counter in counters}
            | {"best": None if callback.best is None else repr(float(callback.best))}
            for name, callback, counters in self._named()
        }
        if any(map(has_swapped, self._swappers)):
            progress.callbacks[_SWAPPERS] = {"has_swapped": 1}

    def have_new_best(self, progress: Progress) -> bool:
        """Whether an `EarlyStopping` holds the weights of the epoch that has just ended."""
        return _place(progress) in self._best_places(progress)

    def needed(self, progress: Progress) -> Needed:
        """Picks the checkpoints with weights that a restart needs, such as those of `EarlyStopping`."""
        places = self._best_places(progress) | ({_place(progress)} if progress.resume_from else set())
        return lambda checkpoint: bool(places) and _place(Record.of(checkpoint).progress) in places

    def resume(self, progress: Progress, parts: Inventory, checkpoint: NativeCheckpoint) -> None:
        for name, callback, counters in self._named():
            if (saved := progress.callbacks.get(name)) and (best := saved.get("best")) is not None:
                callback.best = float(best)
                for counter in counters:
                    setattr(callback, counter, int(saved.get(counter) or 0))
        for swapper in self._swappers:
            set_has_swapped(swapper, _SWAPPERS in progress.callbacks)
        for stopper in self.stoppers:
            if stopper.restore_best_weights and stopper.best is not None:
                _recover_best_weights(stopper, progress, parts, checkpoint)

    def keep_logs(self) -> None:
        """Until `close`, a `CSVLogger` adds to what the run has logged so far."""
        for log in self._logs:
            log.append = True

    def close(self) -> None:
        for log in self._logs:
            log.append, log.append_header = False, True

    def _best_places(self, progress: Progress) -> set[Place | None]:
        return {_best_place(each, progress) for each in self.stoppers if each.best_weights is not None}

    def _named(self) -> Iterator[tuple[str, Callback, tuple[str, ...]]]:
        for kind, counters in _COUNTERS.items():
            for number, callback in enumerate(each for each in self._callbacks if isinstance(each, kind)):
                yield f"{kind.__name__} {number} {callback.monitor}", callback, counters


def _place(progress: Progress | None) -> Place | None:
    return None if progress is None else (progress.run, progress.fit, progress.epoch, progress.batch)


def _best_place(stopper: EarlyStopping, progress: Progress) -> Place:
    return progress.run, progress.fit, stopper.best_epoch + 1, 0


def _recover_best_weights(
    stopper: EarlyStopping, progress: Progress, parts: Inventory, newest: NativeCheckpoint
) -> None:
    """They were in memory only, but the checkpoint of that epoch has them too."""
    wanted = _best_place(stopper, progress)
    try:
        for checkpoint in reversed(list_checkpoints(newest.directory)):
            if _place(Record.of(checkpoint).progress) == wanted and checkpoint.id not in newest.abandoned:
                stopper.best_weights = _weights_in(checkpoint, parts)
                return
        cause = "Its checkpoint is gone."
    except CheckpointError as error:
        cause = str(error)
    logger.warning(
        "`EarlyStopping` starts afresh, without its best epoch, %d. %s", stopper.best_epoch + 1, cause
    )
    stopper.on_train_begin()


def _weights_in(checkpoint: NativeCheckpoint, parts: Inventory) -> list[Any]:
    """What `model.get_weights()` gave when the checkpoint was saved."""
    match, dense = Match(parts, checkpoint, with_optimizers=False), checkpoint.dense()
    values: dict[int, Any] = {id(variable): dense[name] for name, variable in match.variables.items()}
    for name, layer in parts.layers.items():
        layer.embeddings.require_whole_table("`restore_best_weights`")
        table = KvTable(layer.table.dim)
        load_table(table, checkpoint, match.tables[name], slots={}, sections=["rows"])
        values[id(layer.embeddings)] = weight_records.to_records(table)
        values[id(layer.pool)] = layer.table.pool
    model: keras.Layer = parts.model
    return [values[id(weight)] for weight in model.weights]
