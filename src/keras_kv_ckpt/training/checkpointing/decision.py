"""What a `fit` does about the checkpoint that it finds."""

import enum

from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.training.checkpointing.record import Progress


class Verdict(enum.Enum):
    START = "a new run trains all its epochs"
    RESUME = "the run trains what is left"
    FINISHED = "the run has nothing left to train"
    FOLLOWED = "another run has come after this one"


def decide(
    saved: Progress | None,
    *,
    run: str | None,
    epochs: int,
    fit: int = 0,
    is_live: bool = False,
    stops_early: bool = False,
    path: str = "The checkpoint",
) -> Verdict:
    """Raises where a retry cannot be told from new data.

    Args:
        saved: The checkpoint's progress. One that no `fit` wrote has none.
        run: This call's label.
        epochs: This call's total.
        fit: How many calls on this directory the script has made before.
        is_live: Whether the model already has the checkpoint's state, or has trained on from it.
        stops_early: Whether this call has an `EarlyStopping`. Without one, a run that was stopped goes on.
        path: For messages.
    """
    if saved is None or (run is None and is_live):
        return Verdict.START
    is_finished = saved.epoch >= epochs or (saved.stopped_early and stops_early)
    if run is not None:
        if run == saved.run:
            return Verdict.FINISHED if is_finished else Verdict.RESUME
        return Verdict.FOLLOWED if run in saved.earlier_runs else Verdict.START

    if saved.run is not None:
        cause = f"is from the run {saved.run!r}, and this `fit` has no label"
    elif saved.fit > fit:
        cause = "is from a later `fit` of its script"
    elif saved.epoch >= epochs:
        cause = f"has had {saved.epoch} of the {epochs} epochs already"
    elif is_finished:
        cause = "is from a run that `EarlyStopping` has ended"
    else:
        return Verdict.RESUME
    raise CheckpointError(
        f"{path} {cause}, so this could be a retry or new data. Label each run, as in "
        "`KvCheckpoint(directory, run='2027-01-04')`: a label trains once, and a new one trains on top. "
        "Or call `kv.restore(model, directory)` first, after which `fit` trains all its epochs. To start "
        "from nothing, use a new directory."
    )


def starting_point(saved: Progress | None, run: str | None, fit: int, initial_epoch: int) -> Progress:
    """The progress of a new run on top of `saved`."""
    earlier = () if saved is None else saved.earlier_runs + (() if saved.run is None else (saved.run,))
    return Progress(run, earlier, fit, initial_epoch)
