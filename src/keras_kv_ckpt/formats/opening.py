"""Recognises a checkpoint's format from its path."""

import re
from collections.abc import Mapping
from itertools import starmap

from keras_kv_ckpt.checkpoint.base import Checkpoint
from keras_kv_ckpt.checkpoint.directory import is_native, open_native
from keras_kv_ckpt.checkpoint.storage import Location, PathLike, locate
from keras_kv_ckpt.errors import CheckpointError, DamagedCheckpointError, whole_number
from keras_kv_ckpt.formats import model_directory as saves
from keras_kv_ckpt.formats.bundle.reader import Bundle
from keras_kv_ckpt.formats.deeprec import hashtable, variable
from keras_kv_ckpt.formats.easyrec import reader as easyrec
from keras_kv_ckpt.formats.folder import Folder
from keras_kv_ckpt.formats.foreign import ForeignCheckpoint, saved_name
from keras_kv_ckpt.formats.hints import Dim, Dtype, Hints
from keras_kv_ckpt.formats.parquet import reader as parquet
from keras_kv_ckpt.formats.staging import INCOMPLETE
from keras_kv_ckpt.formats.tfra import reader as tfra
from keras_kv_ckpt.formats.tfra.files import TABLE_FILE, find_stems
from keras_kv_ckpt.formats.tfra.names import spelling as tfra_spelling

_TABLE_FOLDER = re.compile(rf"(?:.*-([0-9]{{1,18}})|.+){easyrec.FOLDER_SUFFIX}|{tfra.FOLDER_NAME.pattern}")
_STANDS_FOR_FOLDER = re.compile(
    rf"{saves.STATE_FILE}|saved_model\.pb|{easyrec.PART_FILE.pattern}|{TABLE_FILE.pattern}"
)


def open_checkpoint(
    path: PathLike,
    *,
    step: int | None = None,
    dim: Dim = None,
    key_dtype: Dtype = None,
    value_dtype: Dtype = None,
) -> Checkpoint:
    """Opens a checkpoint of ours, or one by EasyRec, DeepRec or TFRA, or Parquet files.

    ```python
    checkpoint = kv.open_checkpoint("ckpt")
    for name, table in checkpoint.tables.items():
        print(name, table.rows, table.dim, table.slots)
    ```

    Args:
        path: A path or fsspec URL. A directory of checkpoints means its newest, or its best if it was
            written with `save_best_only`. For other systems it may also be a prefix, an `.index` file, a
            SavedModel or the folder of table files.
        step: Choose the newest checkpoint with this number of training steps.
        dim: The length of a row, for files that do not store it: one number, or one by table.
        key_dtype: `"int64"` or `"int32"`, for TFRA's files if their sizes leave it open. Also by table.
        value_dtype: Likewise `"float32"`, `"float16"`, `"bfloat16"` or `"float64"`.

    Raises:
        CheckpointError: If there is no checkpoint, it is damaged, or an argument is needed to read it.
    """
    hints = Hints(dim, key_dtype, value_dtype)
    step = None if step is None else whole_number("step", step, minimum=0)
    location = locate(path)
    checkpoint = open_native(path, step) if is_native(path) else _open_foreign(location, step, hints)
    if step is not None and checkpoint.step != step:
        raise CheckpointError(f"{location} has no checkpoint of step {step}. Its step: {checkpoint.step}")
    _check_hints(checkpoint, hints)
    return checkpoint


def list_steps(path: PathLike) -> list[int]:
    """The steps that `open_checkpoint` can choose from in another system's model directory."""
    return saves.steps_in(Folder(locate(path)))


def list_saves(path: PathLike) -> list[str]:
    """The path of each save in another system's model directory, oldest first, whether damaged or not."""
    folder = Folder(locate(path))
    if found := saves.saves_in(folder):
        return [save.url for save in found]
    return [(folder.location / name).url for name in _table_folders(folder)]


def _table_folders(folder: Folder) -> dict[str, int]:
    """The step of each folder of tables, lowest first. Some object stores go on listing empty ones."""
    steps = {match[0]: int(match[1] or match[2] or 0) for match in folder.folder_matches(_TABLE_FOLDER)}
    return {name: steps[name] for name in sorted(steps, key=steps.__getitem__) if (folder / name).files}


def _open_foreign(location: Location, step: int | None, hints: Hints) -> ForeignCheckpoint:
    folder = Folder(location)
    if folder.files or folder.folders:
        try:
            return _open_folder(folder, step, hints)
        except NoCheckpointError:
            # `model` may be both a folder and the prefix of `model.index`.
            if not (location.parent / f"{location.name}.index").exists():
                raise
    parent, name = _complete(folder.parent), location.name
    prefix = match[1] if name in parent.files and (match := saves.BUNDLE_FILE.fullmatch(name)) else name
    if f"{prefix}.index" in parent.files:
        return _open_save(saves.save_at_prefix(parent, prefix), hints)
    if prefix + easyrec.FOLDER_SUFFIX in parent.folders:
        return _open_folder(parent / (prefix + easyrec.FOLDER_SUFFIX), step, hints)
    if any(match[1] == prefix for match in parent.matches(saves.BUNDLE_FILE)):
        raise DamagedCheckpointError(f"{parent.location / prefix}.index is missing.")
    if name not in parent.files:
        cause = "it is empty" if name in parent.folders else "no such file or folder"
        raise CheckpointError(f"There is no checkpoint in {location}: {cause}.")
    if _STANDS_FOR_FOLDER.fullmatch(name):
        return _open_folder(parent, step, hints)
    if parquet.is_parquet(name):
        return parquet.open_files(location, [parquet.File(location, parent.files[name])])
    if name.endswith((".keras", ".h5")):
        raise CheckpointError(
            f"There is no checkpoint in {location}: it is a file for Keras's `load_weights`."
        )
    raise NoCheckpointError(location)


def _open_folder(folder: Folder, step: int | None, hints: Hints) -> ForeignCheckpoint:
    _complete(folder)
    data = saves.data_prefixes(folder)
    if saves.prefixes(folder) and data:
        return _open_model_directory(folder, step, hints)
    if "variables" in folder.folders and "variables.index" in (variables := folder / "variables").files:
        return _open_save(saves.save_at_prefix(variables, "variables"), hints)
    if folder.matches(easyrec.PART_FILE):
        return _open_easyrec(folder, hints)
    if find_stems(folder):
        return _open_tfra_files(folder, hints)
    if data:
        raise DamagedCheckpointError(f"{folder.location / data[0]}.index is missing.")
    if steps := _table_folders(folder):  # copied without their bundles
        return _open_folder(
            folder / max(steps, key=lambda name: (steps[name] == step, steps[name])), step, hints
        )
    if files := parquet.find_files(folder):
        return parquet.open_files(folder.location, starmap(parquet.File, files.items()))
    if saves.prefixes(folder):
        return _open_model_directory(folder, step, hints)
    raise NoCheckpointError(folder.location)


def _open_model_directory(folder: Folder, step: int | None, hints: Hints) -> ForeignCheckpoint:
    return _open_save(saves.newest_save(folder) if step is None else saves.save_at_step(folder, step), hints)


def _open_save(save: saves.Save, hints: Hints) -> ForeignCheckpoint:
    bundle, path = save.bundle, save.location.url
    if (parts := bundle.prefix + easyrec.FOLDER_SUFFIX) in bundle.folder.folders:
        return _open_easyrec(bundle.folder / parts, hints, save)
    if tables := variable.read_tables(save) | hashtable.read_tables(bundle):
        return ForeignCheckpoint(path, "deeprec", save.step, tables)
    folder = tfra.folder_of(bundle)
    if tables := tfra.read_tables(bundle, folder, hints):
        return ForeignCheckpoint(path, "tfra", save.step, tables, tfra_spelling)
    raise CheckpointError(
        f"{path} is a TensorFlow checkpoint without tables of DeepRec or TFRA, and EasyRec's {parts} "
        "folder is not beside it."
    )


def _open_easyrec(folder: Folder, hints: Hints, save: saves.Save | None = None) -> ForeignCheckpoint:
    if not folder.matches(easyrec.PART_FILE):
        raise DamagedCheckpointError(f"{folder} has no `embed-*-part-*` files.")
    prefix = folder.location.name.removesuffix(easyrec.FOLDER_SUFFIX)
    is_named = prefix != folder.location.name
    if is_named:
        _complete(folder.parent)
    tables = easyrec.read_tables(folder, hints)
    step = save.step if save else saves.number_of(prefix) if is_named else None
    return ForeignCheckpoint((save or folder).location.url, "easyrec", step, tables, easyrec.spelling)


def _open_tfra_files(folder: Folder, hints: Hints) -> ForeignCheckpoint:
    """Reads all that is in the folder. The bundle that was saved with it lends its dims and its step."""
    bundle = step = None
    if match := tfra.FOLDER_NAME.fullmatch(folder.location.name):
        step, prefixes = int(match[1]) if match[1] else None, saves.prefixes(folder.parent)
        if step is None:
            prefixes = [prefix for prefix in prefixes if prefix == tfra.last_saved(folder.parent)]
        else:
            prefixes = [prefix for prefix in prefixes if saves.number_of(prefix) == step]
        if prefixes:
            step = saves.step_of(bundle := Bundle(folder.parent, prefixes[0]))
    tables = tfra.read_tables(bundle, folder, hints)
    return ForeignCheckpoint(folder.location.url, "tfra", step, tables, tfra_spelling)


def _complete(folder: Folder) -> Folder:
    if INCOMPLETE in folder.files:
        raise DamagedCheckpointError(f"The writing of {folder} was interrupted. Write it again.")
    return folder


def _check_hints(checkpoint: Checkpoint, hints: Hints) -> None:
    """A hint that no table bears out is a mistake, even where the files needed none."""
    for name in hints.named_tables:
        checkpoint.table(name)
    if hints.dim is None:
        return
    tables = checkpoint.tables.readable() if isinstance(checkpoint, ForeignCheckpoint) else checkpoint.tables
    dims = {name: table.dim for name, table in tables.items()}
    if isinstance(hints.dim, Mapping):
        is_borne_out = all(
            dims[saved_name(checkpoint, name) or name] == dim for name, dim in hints.dim.items()
        )
    else:
        is_borne_out = hints.dim in dims.values()
    if not is_borne_out:
        raise CheckpointError(f"`dim={hints.dim!r}` is wrong: the tables in {checkpoint.path} have {dims}.")


class NoCheckpointError(CheckpointError):
    """The path holds nothing in a known format."""

    def __init__(self, location: Location) -> None:
        super().__init__(
            f"There is no checkpoint in {location}: it is none of ours, EasyRec's, DeepRec's or TFRA's, "
            "nor Parquet."
        )
