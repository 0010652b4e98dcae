"""Writes any checkpoint in any format."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from keras_kv_ckpt.checkpoint.base import Checkpoint, Share
from keras_kv_ckpt.checkpoint.manifest import FORMAT, ID
from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
from keras_kv_ckpt.checkpoint.retention import remove_checkpoint
from keras_kv_ckpt.checkpoint.rewrite import rewrite
from keras_kv_ckpt.checkpoint.storage import Location, PathLike, locate
from keras_kv_ckpt.errors import CheckpointError, whole_number
from keras_kv_ckpt.formats import staging
from keras_kv_ckpt.formats.deeprec import writer as deeprec
from keras_kv_ckpt.formats.easyrec import writer as easyrec
from keras_kv_ckpt.formats.easyrec.reader import FOLDER_SUFFIX, PART_FILE
from keras_kv_ckpt.formats.folder import Folder
from keras_kv_ckpt.formats.foreign import ForeignCheckpoint, listed_names
from keras_kv_ckpt.formats.job import Job
from keras_kv_ckpt.formats.model_directory import BUNDLE_FILE, INCREMENTS, STATE_FILE, data_prefixes
from keras_kv_ckpt.formats.note import NOTE
from keras_kv_ckpt.formats.opening import open_checkpoint
from keras_kv_ckpt.formats.parquet import SUFFIX, import_pyarrow
from keras_kv_ckpt.formats.parquet import writer as parquet
from keras_kv_ckpt.formats.parquet.reader import open_files
from keras_kv_ckpt.formats.slots import rules_behind
from keras_kv_ckpt.formats.tfra import writer as tfra
from keras_kv_ckpt.formats.tfra.files import SHARD, TABLE_FILE
from keras_kv_ckpt.formats.tfra.reader import FOLDER_NAME
from keras_kv_ckpt.table.keys import BUCKETS
from keras_kv_ckpt.table.rows import Rows

_WRITERS: dict[str, Callable[[Job], None]] = {
    "easyrec": easyrec.write,
    "deeprec": deeprec.write,
    "tfra": tfra.write_for_layers,
    "tfra-tf1": tfra.write_for_variables,
    "parquet": parquet.write,
}
FORMATS = (FORMAT, *_WRITERS)


def write_checkpoint(
    source: Checkpoint,
    destination: PathLike,
    format: str = FORMAT,
    *,
    shards: int | None = None,
    tables: Iterable[str] | None = None,
    slots: bool = True,
    overwrite: bool = False,
    progress: Callable[[int], object] | None = None,
) -> Checkpoint:
    """Writes a checkpoint's tables in another format, or in other shards, and returns the result.

    ```python
    kv.write_checkpoint(kv.open_checkpoint("ckpt"), "vectors", "parquet", slots=False)
    ```

    Memory is bounded; rows that need sorting go through a temporary file. If writing fails, the
    destination stays as it was.

    Args:
        source: From `open_checkpoint`.
        destination: A folder, as a path or fsspec URL. One table can also go to a file named `*.parquet`.
        format: `"keras-kv-ckpt"`, `"easyrec"`, `"deeprec"`, `"tfra"` (for its Keras layers), `"tfra-tf1"`
            (for `get_variable`) or `"parquet"`.
        shards: How many files or partitions each table gets. By default, as few as the format allows.
        tables: The names of the tables to write. By default, all.
        slots: Whether to write the optimizer's state.
        overwrite: Whether to replace the checkpoints in `destination`. Other files there are left alone.
        progress: Called with the number of rows in each chunk that is written.

    Raises:
        FileExistsError: If `destination` is not empty, and `overwrite` is not set.
        CheckpointError: If the source is damaged, or the target would lose keys or slots.
    """
    if not isinstance(source, Checkpoint):
        raise TypeError(f"`source` must be a checkpoint from `open_checkpoint`. Received: source={source!r}")
    if format not in FORMATS:
        raise ValueError(f"`format` must be one of {FORMATS}. Received: format={format!r}")
    if format == "parquet":
        import_pyarrow()
    shards = None if shards is None else whole_number("shards", shards, maximum=BUCKETS)
    names, location = listed_names(source, tables), locate(destination)
    if not names and format != FORMAT:
        raise CheckpointError(f"{source.path} has no tables to write.")
    if slots and format not in (FORMAT, "parquet") and isinstance(source, NativeCheckpoint):
        _refuse_misread_slots(source, names, format)
    selection = _Selection(source, names, slots)
    job = Job(selection, location, shards, progress or (lambda rows: None))
    folder = Folder(location)
    is_file = not (folder.files or folder.folders) and location.name in folder.parent.files
    stages = [match[0] for match in folder.folder_matches(staging.STAGE)]
    is_one_file = format == "parquet" and location.name.endswith(SUFFIX) and _fits_one_file(job, folder)
    if not is_one_file and (is_file or "saved_model.pb" in folder.files or ID.fullmatch(location.name)):
        raise FileExistsError(
            f"{location} is a file, a SavedModel or a single checkpoint, but this needs a folder of its own."
        )
    if not overwrite and (is_file or folder.files or folder.folders != stages):
        raise FileExistsError(f"{location} is not empty. Pass `overwrite=True` to replace its checkpoints.")
    if is_one_file:
        _refuse_own_source(source, location.parent, [(location.name,)])
        with staging.staged(location.parent, [(location.name,)], marked=False) as stage:
            parquet.write(replace(job, folder=stage), location.name)
        return open_checkpoint(location.url)
    ours, theirs = [match[0] for match in folder.folder_matches(ID)], _foreign_files(folder)
    theirs += parquet.written_files(folder) if format == "parquet" else []
    is_whole_copy = format == FORMAT and slots and len(names) == len(source.tables)
    _refuse_own_source(source, location, theirs if is_whole_copy else [*theirs, *((name,) for name in ours)])
    for name in stages:
        staging.clear(location / name)
    if format == FORMAT:
        written = rewrite(
            source, location.url, num_shards=shards or 1, tables=names, slots=slots, progress=progress
        )
        staging.remove(location, [*theirs, (staging.INCOMPLETE,)])
        return written
    with staging.staged(location, theirs) as stage:
        _WRITERS[format](replace(job, folder=stage))
    for name in reversed(ours):
        remove_checkpoint(location / name)
    if format == "parquet":  # without the user's other Parquet files
        return open_files(location, parquet.written_files(Folder(location)).values())
    return open_checkpoint(location.url)


class _Selection(Checkpoint):
    """Some tables of a checkpoint, with or without their slots."""

    def __init__(self, source: Checkpoint, names: list[str], slots: bool) -> None:
        self._source, self._slots = source, slots
        self.path, self.format, self.step, self.metadata = (
            source.path,
            source.format,
            source.step,
            source.metadata,
        )
        infos = {name: source.table(name) for name in names}
        self.tables = infos if slots else {name: replace(info, slots=()) for name, info in infos.items()}

    def read_share(self, name: str, share: Share) -> Iterator[Rows]:
        chunks = self._source.read_share(name, share)
        return chunks if self._slots else (replace(rows, slots={}) for rows in chunks)

    def read_waiting(self, name: str, share: Share) -> Iterator[Rows]:
        return self._source.read_waiting(name, share)


def _fits_one_file(job: Job, folder: Folder) -> bool:
    return len(job.source.tables) == 1 and job.shards in (None, 1) and not (folder.files or folder.folders)


def _refuse_misread_slots(source: NativeCheckpoint, names: list[str], format: str) -> None:
    """Other systems tell slots by their names, and would take Lion's `momentum` for that of SGD."""
    for name in names:
        owner, slots = source.training.get("slot_owners", {}).get(name), source.table(name).slots
        if slots and owner and owner["rule"] not in rules_behind(slots):
            raise CheckpointError(
                f"The slots of {name!r} are those of {owner['rule']}, which {format} would take for another "
                "optimizer's. Pass `slots=False` to write rows only."
            )


def _refuse_own_source(source: Checkpoint, folder: Location, replaced: Iterable[staging.Path]) -> None:
    """Raises if one of the files or checkpoints that are to be `replaced` is the source's."""
    own = {part.url for part in source.parts} if isinstance(source, ForeignCheckpoint) else {source.path}
    if any(staging.at(folder, path).url in own for path in replaced):
        raise CheckpointError(
            f"{folder} holds the source, and replacing it would lose all that is not written again, such "
            "as other tables or dense weights. Write to another place."
        )


def _foreign_files(folder: Folder) -> list[staging.Path]:
    """The files of other systems' checkpoints in a folder, by the names that those systems give them."""
    bundles = set(data_prefixes(folder))
    names = [match[0] for match in folder.matches(BUNDLE_FILE) if match[1] in bundles]
    names += [match[0] for match in folder.matches(TABLE_FILE) if SHARD.fullmatch(match[1])]
    names += [match[0] for match in folder.matches(PART_FILE)]
    names += [name for name in (NOTE, STATE_FILE) if name in folder.files and (names or name == NOTE)]
    paths: list[staging.Path] = [(name,) for name in names]
    for name in folder.folders:
        if name == INCREMENTS or name.endswith(FOLDER_SUFFIX) or FOLDER_NAME.fullmatch(name):
            paths += [(name, *path) for path in _foreign_files(folder / name)]
    return paths
