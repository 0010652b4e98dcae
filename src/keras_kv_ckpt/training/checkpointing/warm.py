"""Starting a model from whatever matches in a checkpoint, ours or another system's."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import keras

from keras_kv_ckpt.checkpoint.base import Checkpoint
from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
from keras_kv_ckpt.checkpoint.storage import PathLike
from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.formats.foreign import saved_name
from keras_kv_ckpt.formats.hints import Dim, Dtype
from keras_kv_ckpt.formats.opening import open_checkpoint
from keras_kv_ckpt.log import logger
from keras_kv_ckpt.training.checkpointing import restoring, variables
from keras_kv_ckpt.training.checkpointing.agreement import together
from keras_kv_ckpt.training.checkpointing.importing import KeyMap, TableImport
from keras_kv_ckpt.training.checkpointing.inventory import WEIGHTS, Inventory
from keras_kv_ckpt.training.checkpointing.lineage import lineage_of

T = TypeVar("T")

_NAMES_SHOWN = 12


@dataclass(frozen=True)
class WarmStartReport:
    """What `warm_start` did. Print it.

    Tables go by their names, slots as in `users:momentum`, and dense weights as in `weights/hidden/kernel`.

    Attributes:
        path: The checkpoint.
        rows: How many rows each table got, over all workers.
        loaded: What the model has taken over.
        missing: What the model has and did not get. It is as it was, or at its initial value.
        unused: What the checkpoint has and the model did not take.
    """

    path: str
    rows: Mapping[str, int]
    loaded: tuple[str, ...]
    missing: tuple[str, ...]
    unused: tuple[str, ...]

    def __str__(self) -> str:
        loaded = [f"{name} ({self.rows[name]:,} rows)" if name in self.rows else name for name in self.loaded]
        lists = {"loaded: ": loaded, "missing:": list(self.missing), "unused: ": list(self.unused)}
        return "\n".join([f"Warm start from {self.path}", *(f"  {k} {_listed(v)}" for k, v in lists.items())])


def warm_start(
    model: keras.Layer,
    path: PathLike,
    *,
    step: int | None = None,
    tables: Mapping[str, str | None] | None = None,
    key_map: KeyMap | Mapping[str, KeyMap] | None = None,
    clear: bool = True,
    dim: Dim = None,
    key_dtype: Dtype = None,
    value_dtype: Dtype = None,
) -> WarmStartReport:
    """Loads the tables and dense weights that match by name and shape, and reports on the rest.

    ```python
    model.compile("adam", "mse")
    print(kv.warm_start(model, "old-ckpt", tables={"users": "user_id"}))
    ```

    A compiled model also gets the saved slots of its rows, unless they are from another kind of
    optimizer. The step and the optimizer's other state stay as they are. Rows count as just updated. With
    several workers, all must call it.

    Args:
        model: A model or a layer.
        path: Whatever `open_checkpoint` opens. So are `step`, `dim`, `key_dtype` and `value_dtype`.
        tables: The saved name for each layer that has another name. `None` leaves a table alone.
        key_map: A function from an array of saved keys to the new keys, or one by layer name.
        clear: Whether a table loses its rows first. Otherwise the saved rows are merged into it.

    Raises:
        CheckpointError: If nothing matches, two keys are mapped to one, or the checkpoint is damaged. If
            rows had been overwritten by then, the tables refuse all use until a load succeeds.
    """
    parts = Inventory(model)
    workers, renamed = parts.workers, _by_layer("tables", {} if tables is None else tables, parts)
    key_maps = _key_maps(key_map, parts)
    checkpoint = together(
        workers,
        lambda: open_checkpoint(path, step=step, dim=dim, key_dtype=key_dtype, value_dtype=value_dtype),
    )
    if len(steps := set(workers.gather(checkpoint.step))) > 1:
        raise CheckpointError(
            f"The workers found different checkpoints in {path}. Pass `step=`, one of {steps}."
        )

    sources = _match_tables(parts, checkpoint, renamed)
    weights = _match_weights(parts, checkpoint)
    _require_a_match(parts, checkpoint, sources, weights)
    imports = {
        name: TableImport(parts.layers[name], parts.optimizer, checkpoint, saved, key_maps.get(name), clear)
        for name, saved in sources.items()
    }

    def prepare() -> variables.Arrays:
        for each in imports.values():
            each.prepare()
        return checkpoint.dense() if weights and isinstance(checkpoint, NativeCheckpoint) else {}

    dense, lineage = together(workers, prepare), lineage_of(model)
    lineage.note_step(parts, lineage.step(parts))
    with restoring.all_or_unusable((parts.tables[name] for name in imports), f"loading {checkpoint.path}"):
        counts = together(workers, lambda: {name: each.run() for name, each in imports.items()})
        for name, each in imports.items():
            restoring.take_pool(parts.layers[name], each.pool)
        variables.assign(((parts.weights[name], dense[saved]) for name, saved in weights.items()), workers)
        restoring.refresh(model)

    shares = workers.gather(counts)
    rows = {name: sum(share[name] for share in shares) for name in imports}
    if workers.is_chief and (left := [name for name in parts.tables if name not in {*sources, *renamed}]):
        logger.warning("%s has no table of the same name and dim for %s.", checkpoint.path, _listed(left))
    return _report(parts, checkpoint, imports, weights, rows)


def _by_layer(argument: str, values: Mapping[str, T], parts: Inventory) -> Mapping[str, T]:
    if not isinstance(values, Mapping) or not set(values) <= set(parts.layers):
        raise ValueError(
            f"`{argument}` must be a dict whose keys are among the model's tables, {list(parts.layers)}. "
            f"Received: {argument}={values!r}"
        )
    return values


def _key_maps(key_map: KeyMap | Mapping[str, KeyMap] | None, parts: Inventory) -> Mapping[str, KeyMap]:
    if callable(key_map):
        return dict.fromkeys(parts.layers, key_map)
    if key_map is None or (isinstance(key_map, Mapping) and all(map(callable, key_map.values()))):
        return _by_layer("key_map", key_map or {}, parts)
    raise ValueError(
        f"`key_map` must be a function, or a dict of them by layer. Received: key_map={key_map!r}"
    )


def _match_tables(
    parts: Inventory, checkpoint: Checkpoint, renamed: Mapping[str, str | None]
) -> dict[str, str]:
    by_position, sources = parts.match(parts.tables, checkpoint.tables), {}
    for name, table in parts.tables.items():
        if name not in renamed:
            saved = by_position.get(name) or (
                None if parts.is_automatic(name) else saved_name(checkpoint, name)
            )
            if saved is not None and checkpoint.table(saved).dim == table.dim:
                sources[name] = saved
        elif (wanted := renamed[name]) is not None:
            if (dim := checkpoint.table(wanted).dim) != table.dim:
                raise CheckpointError(
                    f"Table {wanted!r} of {checkpoint.path} has dim {dim}, but {name!r} has {table.dim}."
                )
            sources[name] = saved_name(checkpoint, wanted) or wanted
    return sources


def _saved_weights(checkpoint: Checkpoint) -> dict[str, tuple[str, tuple[int, ...]]]:
    shapes = checkpoint.dense_shapes if isinstance(checkpoint, NativeCheckpoint) else {}
    return {name: layout for name, layout in shapes.items() if name.startswith(WEIGHTS)}


def _match_weights(parts: Inventory, checkpoint: Checkpoint) -> dict[str, str]:
    saved = _saved_weights(checkpoint)
    if saved and not parts.model.built:
        raise ValueError(
            "The model is not built, so it has no weights to load yet. Call it on a batch first."
        )
    pairs = parts.match(parts.weights, saved)
    moved = _by_layer_name(saved, parts)  # a named layer may now be nested in another way
    pairs |= {name: moved[end] for end, name in _by_layer_name(parts.weights, parts).items() if end in moved}
    return {
        name: pairs[name]
        for name, weight in parts.weights.items()
        if name in pairs and saved[pairs[name]] == (weight.dtype, tuple(weight.shape))
    }


def _by_layer_name(names: Iterable[str], parts: Inventory) -> dict[tuple[str, ...], str]:
    """The weights that the name of their layer is enough to tell apart."""
    ends = {name: tuple(name.split("/")[-2:]) for name in names}
    uses = Counter(ends.values())
    return {end: name for name, end in ends.items() if uses[end] == 1 and not parts.is_automatic(end[0])}


def _require_a_match(
    parts: Inventory, checkpoint: Checkpoint, sources: Mapping[str, str], weights: Mapping[str, str]
) -> None:
    # Almost any two models have an unnamed `Dense` in common, which is no sign of the right checkpoint.
    by_name = [name for name in weights if not parts.is_automatic(name.split("/")[-2])]
    if not (sources or by_name or (weights and not (parts.tables and checkpoint.tables))):
        dims = {name: table.dim for name, table in parts.tables.items()}
        raise CheckpointError(
            f"Nothing in {checkpoint.path} matches the model by name and shape. It has the tables "
            f"{checkpoint.tables}, and the model has the dims {dims}. Pair them with "
            "`tables={layer name: saved name}`."
        )


def _report(
    parts: Inventory,
    checkpoint: Checkpoint,
    imports: Mapping[str, TableImport],
    weights: Mapping[str, str],
    rows: Mapping[str, int],
) -> WarmStartReport:
    slots = [f"{name}:{slot}" for name, each in imports.items() for slot in each.taken_slots]
    wanted = [f"{name}:{slot}" for name, each in imports.items() for slot in each.slots]
    loaded = (*imports, *slots, *weights)
    sources = {each.source: checkpoint.table(each.source).slots for each in imports.values()}
    offered = [f"{source}:{slot}" for source, names in sources.items() for slot in names]
    used = {*sources, *weights.values()}
    used.update(f"{each.source}:{slot}" for each in imports.values() for slot in each.taken_slots)
    return WarmStartReport(
        checkpoint.path,
        rows,
        loaded,
        missing=tuple(name for name in (*parts.tables, *wanted, *parts.weights) if name not in loaded),
        unused=tuple(
            name for name in (*checkpoint.tables, *offered, *_saved_weights(checkpoint)) if name not in used
        ),
    )


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "") or "nothing"
