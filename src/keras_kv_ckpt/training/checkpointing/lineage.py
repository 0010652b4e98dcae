"""What this process knows of a model's past: its step, and the directories that its state descends from."""

import weakref
from dataclasses import dataclass, field

import keras

from keras_kv_ckpt.checkpoint.writer import Writer
from keras_kv_ckpt.training.checkpointing import optimizers
from keras_kv_ckpt.training.checkpointing.fit_hook import fitted_without_checkpoints
from keras_kv_ckpt.training.checkpointing.inventory import Inventory
from keras_kv_ckpt.training.checkpointing.record import Progress
from keras_kv_ckpt.training.checkpointing.variables import Arrays


class Parting:
    """How a `fit` left a model."""

    def __init__(self, parts: Inventory, step: int) -> None:
        self._step = step
        self._marks = weakref.WeakKeyDictionary({table: table.mark() for table in parts.tables.values()})

    def has_only_been_loaded_since(self, parts: Inventory) -> bool:
        """As by a notebook cell that loads pretrained weights before its `fit`, and is run again."""
        has_trained = lineage_of(parts.model).step(parts) != self._step and (
            parts.model in fitted_without_checkpoints or _has_slot_owners(parts)
        )
        return not has_trained and any(
            table.changed_rows(mark) is None for table, mark in self._marks.items()
        )


@dataclass
class Tie:
    """A model's link to a directory that it was saved to or restored from.

    Attributes:
        progress: Where the model stands, which may be past the last checkpoint.
        metrics: The metrics at that place, if they have to be put back.
        is_provisional: Restored by a `fit` whose run was over. The script may yet change the optimizer, on
            its way to the run that the checkpoint is from.
        lacks_optimizers: Restored without the state of the optimizers.
        is_in_fit: Whether a `KvCheckpoint` is using it.
        left_at: How the last `fit` left the model, unless it has been saved since.
    """

    writer: Writer
    progress: Progress | None = None
    metrics: Arrays = field(default_factory=dict)
    is_provisional: bool = False
    lacks_optimizers: bool = False
    is_in_fit: bool = False
    left_at: Parting | None = None


class Lineage:
    """It holds nothing of the model strongly.

    Attributes:
        ties: By directory.
        fits: How many calls of `fit` have used each directory.
    """

    def __init__(self) -> None:
        self.ties: dict[str, Tie] = {}
        self.fits: dict[str, int] = {}
        self._step: int | None = None
        self._counters: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._has_trained = False

    def step(self, parts: Inventory) -> int:
        """Counts on across `compile`, which starts the optimizer's own count again."""
        return (self._step or 0) + self._steps_since(parts)

    def has_trained(self, parts: Inventory) -> bool:
        """Whether the model has trained since it was made or last loaded."""
        if self._has_trained or parts.model in fitted_without_checkpoints:
            return True
        if self._step is None:  # the counters may have come from Keras's own loading
            return _has_slot_owners(parts)
        return self._steps_since(parts) > 0

    def note_step(self, parts: Inventory, step: int) -> None:
        self._has_trained = self.has_trained(parts)
        self._step, self._counters = step, weakref.WeakKeyDictionary(_counters(parts))

    def note_restore(self, parts: Inventory, step: int, tie: Tie) -> None:
        self.note_step(parts, step)
        self._has_trained, self.ties = False, {tie.writer.directory: tie}
        fitted_without_checkpoints.discard(parts.model)

    def _steps_since(self, parts: Inventory) -> int:
        return max([0, *(count - self._counters.get(part, 0) for part, count in _counters(parts).items())])


def _has_slot_owners(parts: Inventory) -> bool:
    return any(layer.embeddings.slot_owner is not None for layer in parts.layers.values())


def _counters(parts: Inventory) -> dict[object, int]:
    counters: dict[object, int] = {table: table.clock for table in parts.tables.values()}
    return counters | {optimizer: optimizers.batches_of(optimizer) for optimizer in parts.optimizers.values()}


_lineages: weakref.WeakKeyDictionary[keras.Layer, Lineage] = weakref.WeakKeyDictionary()


def lineage_of(model: keras.Layer) -> Lineage:
    return _lineages.setdefault(model, Lineage())
