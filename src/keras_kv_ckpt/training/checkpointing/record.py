"""A manifest's `training` field: where training stands, and whose state the optimizer arrays are."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
from keras_kv_ckpt.errors import CheckpointError

Count = Annotated[int, Meta(ge=0)]


class Progress(Struct):
    """The place of a run.

    Attributes:
        run: Its label.
        earlier_runs: The labels of the runs that it has followed.
        fit: How many calls of `fit` on this directory came before it in its script.
        epoch: The epoch under way, or the next, from 0.
        batch: How many batches of that epoch are trained.
        epoch_batches: The length of each finished epoch, since the batches last changed.
        passes: How many whole passes over the data come before the first of those epochs.
        lead: How many batches of the next pass do.
        epoch_length: How many batches an epoch has, if that was known beforehand.
        data_length: How many the data has, if that was known.
        batch_size: How many examples its first batch had, if `epoch_length` does not tell.
        stopped_early: Whether `EarlyStopping` has ended it.
        has_ended: Whether its last `fit` has run to its very end.
        resume_from: The checkpoint before Keras, at a stop, put averaged or best weights in the place of
            those to train on.
        callbacks: The counters of Keras's own callbacks. Scores are text, because JSON has no infinity.
    """

    run: str | None = None
    earlier_runs: tuple[str, ...] = ()
    fit: Count = 0
    epoch: Count = 0
    batch: Count = 0
    epoch_batches: tuple[Count, ...] = ()
    passes: Count = 0
    lead: Count = 0
    epoch_length: Count | None = None
    data_length: Count | None = None
    batch_size: Count | None = None
    stopped_early: bool = False
    has_ended: bool = False
    resume_from: str | None = None
    callbacks: dict[str, dict[str, int | str | None]] = {}


class SavedOptimizer(Struct):
    """Its class, the names of the weights that it was built on, and the rates that its script gave it."""

    kind: str
    weights: list[str] | None
    given_rates: list[str] | None = None


class SlotOwner(Struct):
    """Whose the slots of a table are: which of the plain optimizers inside `optimizer`, with which rule."""

    optimizer: str
    part: Count
    rule: str


class Fingerprint(Struct, frozen=True):
    """Of the vocabulary of a lookup layer."""

    size: Count
    checksum: str


class Record(Struct):
    progress: Progress | None = None
    optimizers: dict[str, SavedOptimizer] = {}
    slot_owners: dict[str, SlotOwner] = {}
    vocabularies: dict[str, Fingerprint] = {}

    @staticmethod
    def of(checkpoint: NativeCheckpoint) -> "Record":
        try:
            return msgspec.convert(checkpoint.training, Record)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"The `training` field of {checkpoint.path} is invalid: {error}") from error

    def as_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self)
        return fields
