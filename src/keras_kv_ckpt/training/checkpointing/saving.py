"""Saving a model's whole state."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_kv_ckpt.checkpoint.manifest import as_json, checksum_of
from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
from keras_kv_ckpt.checkpoint.storage import PathLike, bytes_of, locate
from keras_kv_ckpt.checkpoint.writer import Writer
from keras_kv_ckpt.training.checkpointing import optimizers, variables, vocabularies
from keras_kv_ckpt.training.checkpointing.agreement import finish_save, together
from keras_kv_ckpt.training.checkpointing.inventory import WEIGHTS, Inventory
from keras_kv_ckpt.training.checkpointing.lineage import Tie, lineage_of
from keras_kv_ckpt.training.checkpointing.record import Record


def save(
    model: keras.Layer,
    directory: PathLike,
    *,
    incremental: bool = False,
    metadata: Mapping[str, Any] | None = None,
) -> NativeCheckpoint:
    """Adds a checkpoint of the model to a directory, and returns it once it is committed.

    ```python
    checkpoint = kv.save(model, "ckpt", metadata={"data": "2027-01-04"})
    ```

    It holds the tables, the dense weights, and the state of the optimizers, metrics and seeds. It evicts no
    row and deletes no checkpoint. With several workers, all must call it.

    Args:
        model: A model or a layer.
        directory: A path or fsspec URL.
        incremental: Write only what has changed since this model was last saved to, or restored from, the
            directory, if that is worthwhile.
        metadata: JSON data, which comes back as `checkpoint.metadata`.

    Raises:
        CheckpointError: If it cannot be written, or if rows or trainable weights are not finite.
    """
    parts, metadata = Inventory(model), as_json("metadata", metadata)
    tie = tie_to(parts, directory)
    # A script on its way to a later run must not cover that run's checkpoint with a lesser copy.
    if not (tie.is_provisional and tie.lacks_optimizers) or has_changed(parts, tie.writer):
        begin_save(parts, tie, lineage_of(model).step(parts), incremental=incremental, metadata=metadata)
        finish_save(parts.workers, tie.writer)
    assert tie.writer.last is not None
    return tie.writer.last


def tie_to(parts: Inventory, directory: PathLike) -> Tie:
    """The model's tie to a directory, once any save under way is over. It is new if it has no checkpoint."""
    ties, workers, url = lineage_of(parts.model).ties, parts.workers, locate(directory).url
    if url in ties:
        finish_save(workers, ties[url].writer)
    if url not in ties or (ties[url].writer.last is None and not ties[url].is_in_fit):
        ties[url] = Tie(together(workers, lambda: Writer(directory, workers.index, workers.count)))
    return ties[url]


def begin_save(
    parts: Inventory,
    tie: Tie,
    step: int,
    *,
    incremental: bool,
    metrics: variables.Arrays | None = None,
    **options: Any,
) -> None:
    """Captures the state, and leaves the writing to a thread. `options` are those of `Writer.save`."""
    workers, writer = parts.workers, tie.writer
    finish_save(workers, writer)
    proposals = workers.gather(together(workers, lambda: writer.propose(parts.tables, incremental)))
    state = dict(parts.weights)
    for name, optimizer in parts.optimizers.items():
        if optimizers.has_state(optimizer):
            state |= optimizers.variables_of(name, optimizer)
    dense = variables.read(state, workers) | (
        variables.read(parts.metrics, workers) if metrics is None else metrics
    )
    trainable = [name for name, weight in parts.weights.items() if weight.trainable and name in dense]
    record = Record(
        tie.progress,
        optimizers.describe(parts),
        optimizers.slot_owners(parts),
        vocabularies.fingerprints(parts),
    )
    lineage_of(parts.model).note_step(parts, step)
    tie.left_at, tie.lacks_optimizers = None, False
    options |= {"step": step, "dense": dense, "trainable": trainable, "training": record.as_json()}
    together(workers, lambda: writer.save(parts.tables, proposals, background=True, **options))


def has_changed(parts: Inventory, writer: Writer) -> bool:
    """Whether weights or rows differ from those of the writer's last checkpoint, which must be committed."""
    assert writer.last is not None
    saved = [array.checksum for name, array in writer.last.manifest.dense.items() if name.startswith(WEIGHTS)]
    arrays = variables.read(parts.weights, parts.workers).values()
    differs = parts.workers.is_chief and saved != [
        checksum_of(bytes_of(np.ascontiguousarray(a))) for a in arrays
    ]
    return any(parts.workers.gather(differs or writer.rows_have_changed()))
