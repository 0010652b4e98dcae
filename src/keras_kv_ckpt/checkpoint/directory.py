"""Finds the checkpoints in a directory, and the one that a path means."""

from collections.abc import Iterator
from contextlib import suppress

from keras_kv_ckpt.checkpoint.background import wait_for_saves
from keras_kv_ckpt.checkpoint.manifest import FORMAT, ID, MANIFEST, order_of, read_manifest
from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
from keras_kv_ckpt.checkpoint.parallel import ordered_map
from keras_kv_ckpt.checkpoint.storage import Location, MissingFileError, PathLike, locate
from keras_kv_ckpt.errors import CheckpointError, DamagedCheckpointError, whole_number
from keras_kv_ckpt.log import logger


def survey(directory: Location) -> dict[str, bool]:
    """The ids of the folders in `directory`, oldest first, and whether each is committed."""
    ids = sorted(filter(ID.fullmatch, directory.names()), key=order_of)
    committed = ordered_map(lambda name: (directory / name / MANIFEST).exists(), ids, directory.threads)
    return dict(zip(ids, committed, strict=True))


def list_checkpoints(directory: PathLike) -> list[NativeCheckpoint]:
    """Returns the checkpoints in a directory, oldest first.

    ```python
    steps = [checkpoint.step for checkpoint in kv.list_checkpoints("ckpt")]
    ```

    A directory that does not exist has none. One whose manifest is damaged is left out, with a warning.
    """
    return list(_readable(_committed(_settled(directory))))


def checkpoint_paths(directory: PathLike) -> list[str]:
    """The folders of the committed checkpoints, oldest first, whether damaged or not."""
    return [folder.url for folder in _committed(_settled(directory))]


def resume_candidates(directory: PathLike) -> list[str]:
    """The folders to resume from, in the order in which to try them: newest first, on one branch."""
    paths, abandoned = [], set[str]()
    for folder in reversed(_committed(_settled(directory))):
        if folder.name not in abandoned:
            paths.append(folder.url)
            with suppress(DamagedCheckpointError):  # whoever tries it reports it
                abandoned.update(read_manifest(folder).abandoned)
    return paths


def is_native(path: PathLike) -> bool:
    """Whether `path` is a checkpoint of ours or a directory of them, whole or not."""
    location = _settled(path)
    return is_checkpoint(location) or any(map(ID.fullmatch, location.names()))


def open_native(path: PathLike, step: int | None = None, best: bool = False) -> NativeCheckpoint:
    """Opens one checkpoint, or the one that a directory stands for. It never falls back to another.

    Args:
        path: A checkpoint, or a directory. That means its newest checkpoint, or its best if the newest
            was written with `save_best_only`.
        step: Choose the newest checkpoint with this step.
        best: Choose the checkpoint with the best score.
    """
    if step is not None:
        step = whole_number("step", step, minimum=0)
        if best:
            raise ValueError("Pass either `step` or `best=True`, not both.")
    location = _settled(path)
    if is_checkpoint(location):
        folders = [location]
    elif not (folders := _committed(location)):
        raise CheckpointError(f"There is no checkpoint in {location}.")
    if step is not None:
        return _with_step(location, folders, step)
    newest = _open(folders[-1])
    if best and newest.best is None:
        raise CheckpointError(
            f"{location} has no best checkpoint, because none has a score. `KvCheckpoint` records one "
            "whenever its `monitor` is in the logs."
        )
    means_best = best or (newest.best_only and folders[-1] is not location)
    if means_best and newest.best is not None and newest.best != newest.id:
        return _open(newest.folder.parent / newest.best)
    return newest


def _settled(path: PathLike) -> Location:
    """The folder that `path` means, once this process has no save under way there."""
    location = locate(path)
    if location.name == MANIFEST:
        location = location.parent
    wait_for_saves(location.parent if ID.fullmatch(location.name) else location)
    return location


def is_checkpoint(folder: Location) -> bool:
    if ID.fullmatch(folder.name):
        return True
    names = folder.names()
    if MANIFEST not in names or any(map(ID.fullmatch, names)):
        return False
    return FORMAT.encode() in (folder / MANIFEST).read()[:100]  # a renamed one, or the user's own file


def _committed(directory: Location) -> list[Location]:
    return [directory / name for name, committed in survey(directory).items() if committed]


def _open(folder: Location) -> NativeCheckpoint:
    return NativeCheckpoint(folder, read_manifest(folder))


def _readable(folders: list[Location]) -> Iterator[NativeCheckpoint]:
    for folder in folders:
        try:
            yield _open(folder)
        except MissingFileError:
            continue  # another process has just pruned it
        except DamagedCheckpointError as error:
            logger.warning("Leaving out a checkpoint: %s", error)


def _with_step(location: Location, folders: list[Location], step: int) -> NativeCheckpoint:
    steps = []
    for checkpoint in _readable(folders[::-1]):
        if checkpoint.step == step:
            return checkpoint
        steps.append(checkpoint.step)
    raise CheckpointError(f"{location} has no checkpoint of step {step}. Its steps: {steps[::-1]}")
