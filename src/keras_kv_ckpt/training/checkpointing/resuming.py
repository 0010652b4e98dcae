"""The beginning of a `fit`: finding a whole checkpoint, restoring it, and saying where training starts."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import keras
import numpy as np
import tensorflow as tf
from msgspec.structs import replace

from keras_kv_ckpt.checkpoint.directory import open_native, resume_candidates
from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
from keras_kv_ckpt.distribute.workers import Workers
from keras_kv_ckpt.errors import CheckpointError, DamagedCheckpointError
from keras_kv_ckpt.internals.fitting import print_message
from keras_kv_ckpt.log import logger
from keras_kv_ckpt.training.checkpointing import optimizers, place, restoring, variables
from keras_kv_ckpt.training.checkpointing.agreement import together
from keras_kv_ckpt.training.checkpointing.batches import Batches
from keras_kv_ckpt.training.checkpointing.decision import Verdict, decide, starting_point
from keras_kv_ckpt.training.checkpointing.inventory import Inventory
from keras_kv_ckpt.training.checkpointing.lineage import Tie, lineage_of
from keras_kv_ckpt.training.checkpointing.matching import OptimizerMismatchError
from keras_kv_ckpt.training.checkpointing.options import Options
from keras_kv_ckpt.training.checkpointing.record import Progress, Record
from keras_kv_ckpt.training.checkpointing.saving import tie_to

Decide = Callable[..., Verdict]


@dataclass
class Start:
    """Where a `fit` starts. `progress` is also the tie's, unless another run has followed this one."""

    verdict: Verdict
    tie: Tie
    progress: Progress


def start(model: keras.Model, batches: Batches, options: Options, epochs: range, stops_early: bool) -> Start:
    parts, lineage, directory, run = Inventory(model), lineage_of(model), options.directory, options.run
    optimizers.note_given_rates(parts)
    workers, tie = parts.workers, tie_to(parts, directory)
    url, restored = tie.writer.directory, None
    paths = workers.gather(together(workers, lambda: resume_candidates(url) if workers.is_chief else None))[0]
    fit = lineage.fits.get(url, 0)

    def judge(saved: Progress | None, is_live: bool = False, path: str = "The checkpoint") -> Verdict:
        verdict = decide(
            saved, run=run, epochs=epochs.stop, fit=fit, is_live=is_live, stops_early=stops_early, path=path
        )
        if saved is not None and verdict is Verdict.RESUME and options.skip_seen:
            place.check(saved, batches, path)
        return verdict

    if not paths:
        if tie.writer.last is not None:  # the user has emptied the directory
            del lineage.ties[url]
            tie = tie_to(parts, directory)
        verdict = Verdict.START
    elif _is_live(parts, tie, run) and not _is_rerun(parts, tie, judge):
        verdict = judge(tie.progress, is_live=True)
        if verdict is Verdict.RESUME:
            _build(model, batches)
            tie = _with_optimizers(Inventory(model), tie)
    else:
        verdict, tie = _restore_newest_whole(model, batches, paths, judge)
        restored = tie.writer.last
    if verdict in (Verdict.START, Verdict.RESUME):
        together(workers, tie.writer.rehearse)
    lineage.fits[url] = fit + 1

    progress = tie.progress
    if progress is None or verdict is Verdict.START:
        progress = starting_point(progress, run, fit, epochs.start)
        progress.epoch_length, progress.data_length = batches.epoch_length, batches.data_length
    elif verdict is Verdict.RESUME:
        progress = place.translated(progress, batches)
        if progress.epoch < epochs.start:
            progress = replace(progress, epoch=epochs.start, batch=0)
    if verdict is not Verdict.FOLLOWED:
        tie.progress, tie.is_provisional = progress, False
    if workers.is_chief and (restored is not None or verdict is not Verdict.START):
        print_message(_summary(restored, verdict, run, progress))
    return Start(verdict, tie, progress)


def _is_live(parts: Inventory, tie: Tie, run: str | None) -> bool:
    """Whether the model in memory is the one to go on with. Raises if it may not be overwritten either."""
    has_trained = lineage_of(parts.model).has_trained(parts)
    if any(parts.workers.gather(any(table.fault for table in parts.tables.values()))):
        return False
    if tie.writer.last is None:
        if has_trained:
            raise CheckpointError(
                f"{tie.writer.directory} has checkpoints, and restoring one would overwrite what this "
                "model has learned elsewhere. Use a new directory to keep the model, or call "
                "`kv.restore(model, directory)` first to give it up."
            )
        return False
    is_past_run = tie.progress is not None and run in tie.progress.earlier_runs
    return has_trained or is_past_run or not tie.is_provisional


def _is_rerun(parts: Inventory, tie: Tie, judge: Decide) -> bool:
    """Whether the model has been loaded over a run that has begun, whose checkpoint then counts."""
    is_loaded = tie.left_at is not None and tie.left_at.has_only_been_loaded_since(parts)
    if not any(parts.workers.gather(is_loaded)) or tie.writer.last is None:
        return False
    tie.progress = Record.of(tie.writer.last).progress  # what was trained after it is gone
    return judge(tie.progress, is_live=True) is not Verdict.START


def _with_optimizers(parts: Inventory, tie: Tie) -> Tie:
    """A script that restores before `compile`, for a new optimizer, must not lose that one at a restart."""
    if tie.lacks_optimizers and tie.writer.last and not lineage_of(parts.model).has_trained(parts):
        with suppress(OptimizerMismatchError):
            return _restore(parts, tie.writer.last, Verdict.RESUME)
    return tie


def _restore_newest_whole(
    model: keras.Model, batches: Batches, paths: list[str], judge: Decide
) -> tuple[Verdict, Tie]:
    _build(model, batches)
    parts = Inventory(model)
    workers, causes = parts.workers, []
    for path in paths:
        try:
            checkpoint = together(workers, partial(open_native, path))
            progress = Record.of(checkpoint).progress
            try:
                verdict = judge(progress, path=checkpoint.path)
            except CheckpointError:
                together(workers, partial(_read_share, checkpoint, workers))  # a damaged one has no say
                raise
            earlier = progress.resume_from if progress and verdict is Verdict.RESUME else None
            if not (earlier and any(each.endswith(earlier) for each in paths)):
                return verdict, _restore(parts, checkpoint, verdict)
        except DamagedCheckpointError as error:
            causes.append(str(error))
            if workers.is_chief:
                logger.warning("Passing over the damaged checkpoint %s: %s", path, error)
    raise DamagedCheckpointError(
        f"No checkpoint to resume from is whole. {' '.join(causes)} Mend them, or use a new directory."
    )


def _read_share(checkpoint: NativeCheckpoint, workers: Workers) -> None:
    checkpoint.dense()
    for name in checkpoint.tables:
        deque(checkpoint.read(name, workers.index, workers.count), maxlen=0)


def _restore(parts: Inventory, checkpoint: NativeCheckpoint, verdict: Verdict) -> Tie:
    try:
        tie = restoring.load(parts, checkpoint, with_optimizers=True)
    except OptimizerMismatchError:
        if verdict is not Verdict.FOLLOWED:
            raise
        tie = restoring.load(parts, checkpoint, with_optimizers=False)
    for rate, value in optimizers.changed_rates(parts, Record.of(checkpoint).optimizers):
        variables.assign([(rate, np.asarray(value, rate.dtype))], parts.workers)
    tie.is_provisional = verdict is Verdict.FOLLOWED
    return tie


def _build(model: keras.Model, batches: Batches) -> None:
    """Makes the variables that the first step would make, without training."""
    if not (batch := batches.peek()):
        return
    if not model.run_eagerly:
        # Training reuses this trace.
        tf.function(lambda: model.train_function(iter(batch)), autograph=False).get_concrete_function()
    elif type(model).train_step is keras.Model.train_step or not model.built:
        model.make_test_function()
        with suppress(CheckpointError):  # from a table that is unusable until it has been restored
            model.test_function(iter(batch))


def _summary(restored: NativeCheckpoint | None, verdict: Verdict, run: str | None, progress: Progress) -> str:
    subject = "The run" if run is None else f"The run {run!r}"
    outcome = {
        Verdict.START: "starts from it.",
        Verdict.RESUME: f"resumes at epoch {progress.epoch + 1}, batch {progress.batch + 1}.",
        Verdict.FINISHED: "has finished: nothing to train.",
        Verdict.FOLLOWED: "has been followed by another: nothing to train.",
    }[verdict]
    if restored is None:
        return f"{subject} {outcome}"
    rows = sum(table.rows for table in restored.tables.values())
    return f"Restored step {restored.step} ({rows:,} rows) from {restored.path}. {subject} {outcome}"
