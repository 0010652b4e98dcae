"""A run's place in its data is a number of batches, which is another place once the batches have changed."""

from msgspec.structs import replace

from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.training.checkpointing.batches import Batches
from keras_kv_ckpt.training.checkpointing.record import Progress


def check(saved: Progress, batches: Batches, path: str) -> None:
    """Raises if an epoch that was begun with other batches would have to be finished."""
    if not saved.batch:
        return
    size, length = batches.size, batches.epoch_length
    if _differ(saved.epoch_length, length):
        change = f" of {saved.epoch_length}, but an epoch now has {length}"
    elif _differ(saved.batch_size, size):
        change = f", with {saved.batch_size} examples in each, but a batch now has {size}"
    else:
        return
    raise CheckpointError(
        f"{path} was saved after batch {saved.batch}{change}, so skipping would miss or repeat data. Finish "
        "this epoch with the data and the global batch size that it had, or start a new run on top with a "
        "new `run` label."
    )


def translated(saved: Progress, batches: Batches) -> Progress:
    """The same place, counted in the batches of this `fit`.

    It takes work only under `steps_per_epoch`, where an epoch goes on in the data where the last one ended.
    If the place falls inside a batch, that batch is still to be trained.
    """
    length = batches.epoch_length
    now = replace(saved, epoch_length=length, data_length=batches.data_length)
    if not batches.spans_epochs:
        return replace(now, passes=0, lead=0)
    if saved.batch_size is None or saved.epoch_length is None:  # its epochs were whole passes
        return now
    size = batches.size
    if not (_differ(saved.batch_size, size) or _differ(saved.epoch_length, length)):
        return now
    passes, read = saved.passes, saved.lead
    for count in saved.epoch_batches:
        read += count
        if count < saved.epoch_length or (saved.data_length and read >= saved.data_length):
            passes, read = passes + 1, 0
    if saved.batch_size and size:
        read = read * saved.batch_size // size
    lead = read % batches.data_length if batches.data_length else read
    return replace(now, batch_size=size, epoch_batches=(), passes=passes, lead=lead)


def _differ(then: int | None, now: int | None) -> bool:
    return bool(then and now and then != now)
