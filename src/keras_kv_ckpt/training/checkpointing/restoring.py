"""Restoring a model's whole state: all of it, or none that can be used."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import keras
from msgspec.structs import replace

from keras_kv_ckpt.checkpoint.directory import open_native
from keras_kv_ckpt.checkpoint.load import load_table
from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
from keras_kv_ckpt.checkpoint.storage import PathLike
from keras_kv_ckpt.checkpoint.writer import Writer
from keras_kv_ckpt.distribute.workers import Workers
from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.formats.opening import open_checkpoint
from keras_kv_ckpt.internals.layers import all_layers
from keras_kv_ckpt.table.rows import SECTIONS, Floats
from keras_kv_ckpt.table.table import KvTable
from keras_kv_ckpt.training import row_rules
from keras_kv_ckpt.training.checkpointing import optimizers, variables
from keras_kv_ckpt.training.checkpointing.agreement import together
from keras_kv_ckpt.training.checkpointing.inventory import METRICS, Inventory
from keras_kv_ckpt.training.checkpointing.lineage import Tie, lineage_of
from keras_kv_ckpt.training.checkpointing.matching import Match
from keras_kv_ckpt.training.checkpointing.record import Record
from keras_kv_ckpt.training.layer import KvEmbedding


def restore(
    model: keras.Layer, path: PathLike, *, step: int | None = None, best: bool = False
) -> NativeCheckpoint:
    """Sets the model to a checkpoint, and returns that.

    ```python
    model = build_model()
    kv.restore(model, "ckpt", best=True)
    ```

    Everything must match. A compiled model also gets the state of its optimizer. An uncompiled one gets
    weights and rows only, and spends no memory on slots. With several workers, all must call it, and each
    reads its own share, however many wrote the checkpoint.

    Args:
        model: A built model or layer.
        path: One checkpoint, or a directory. That means its newest checkpoint, or its best if it was
            written with `save_best_only`.
        step: Choose the newest checkpoint with this step.
        best: Choose the checkpoint with the best score.

    Raises:
        CheckpointError: If it is missing, damaged or does not fit. The model is then as it was or, if rows
            had been overwritten, refuses all use until a restore succeeds.
    """
    parts = Inventory(model)
    checkpoint = open_on_all(parts.workers, lambda: _open(path, step, best))
    tie = load(parts, checkpoint, with_optimizers=parts.is_compiled)
    load_metrics(parts, tie.metrics)
    return checkpoint


def _open(path: PathLike, step: int | None, best: bool) -> NativeCheckpoint:
    try:
        return open_native(path, step, best)
    except CheckpointError as error:
        try:
            found = open_checkpoint(path)
        except CheckpointError:
            raise error from None
        if isinstance(found, NativeCheckpoint):
            raise
    raise CheckpointError(f"{found.path} is in the format {found.format!r}. Load it with `kv.warm_start`.")


def open_on_all(workers: Workers, choose: Callable[[], NativeCheckpoint]) -> NativeCheckpoint:
    """The chief's choice, because the newest checkpoint may not be the same for all."""
    chosen = together(workers, lambda: choose() if workers.is_chief else None)
    path = workers.gather(chosen and chosen.path)[0]
    return together(workers, lambda: chosen or open_native(path))


def load(parts: Inventory, checkpoint: NativeCheckpoint, with_optimizers: bool) -> Tie:
    """Loads all but the metrics, which the new tie holds."""
    workers = parts.workers
    # Building an optimizer is a collective, and every worker comes to the same result by itself.
    match, record = Match(parts, checkpoint, with_optimizers), Record.of(checkpoint)
    dense, pools = together(
        workers,
        lambda: (checkpoint.dense(), {name: checkpoint.pool(match.tables[name]) for name in parts.tables}),
    )
    values = [(variable, dense[name]) for name, variable in match.variables.items()]
    for optimizer in filter(optimizers.batches_of, match.untrained):
        twin = optimizers.untrained_twin(optimizer, parts.model)
        values += [(mine, its.numpy()) for mine, its in zip(optimizer.variables, twin.variables, strict=True)]

    def load_share() -> Writer:
        writer = Writer(checkpoint.directory, workers.index, workers.count)
        for name, layer in parts.layers.items():
            owner = match.slot_owners.get(name)
            load_table(
                layer.table,
                checkpoint,
                match.tables[name],
                slots={} if owner is None else row_rules.slots_of(owner),
                worker=workers.index,
                num_workers=workers.count,
                sections=[section for section in SECTIONS if owner is not None or section != "pending"],
            )
            layer.embeddings.set_slot_owner(owner)
        writer.resume_from(checkpoint, {match.tables[name]: table for name, table in parts.tables.items()})
        return writer

    with all_or_unusable(parts.tables.values(), f"restoring {checkpoint.path}"):
        writer = together(workers, load_share)
        for name, pool in pools.items():
            take_pool(parts.layers[name], pool)
        variables.assign(values, workers)
        refresh(parts.model)
    metrics = {name: array for name, array in dense.items() if name.startswith(METRICS)}
    progress = record.progress and replace(record.progress, resume_from=None)
    tie = Tie(writer, progress, metrics, lacks_optimizers=not with_optimizers)
    lineage_of(parts.model).note_restore(parts, checkpoint.step or 0, tie)
    return tie


def load_metrics(parts: Inventory, saved: variables.Arrays) -> None:
    """Does nothing if the model has other metrics, or has not built them. They do not affect training."""
    layout = [(variable.dtype, tuple(variable.shape)) for variable in parts.metrics.values()]
    if layout == [(array.dtype.name, array.shape) for array in saved.values()]:
        variables.assign(zip(parts.metrics.values(), saved.values(), strict=True), parts.workers)


@contextlib.contextmanager
def all_or_unusable(tables: Iterable[KvTable], action: str) -> Iterator[None]:
    """If the block fails, so does any later use of the tables, also of those that it had finished."""
    try:
        yield
    except BaseException:
        for table in tables:
            table.fault = f"{action} did not finish"
        raise


def take_pool(layer: KvEmbedding, pool: Floats | None) -> None:
    if pool is not None and pool.shape == layer.table.pool.shape:
        layer.pool.assign(pool)


def refresh(model: keras.Layer) -> None:
    """`Normalization` computes with a copy of its variables, which traced functions hold as constants."""
    layers = [layer for layer in all_layers(model) if isinstance(layer, keras.layers.Normalization)]
    for layer in layers:
        layer.finalize_state()
    if layers and isinstance(model, keras.Model):
        model.test_function = model.predict_function = None
        if model.train_function is not None:
            model.make_train_function(force=True)
