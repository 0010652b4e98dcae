"""Makes the files of a format that has no commit protocol appear together, or not at all.

They are written in a hidden folder and then moved into place, the ones that readers look for last. While
they move, a marker makes `open_checkpoint` refuse the destination.
"""

import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby

from keras_kv_ckpt.checkpoint.parallel import ordered_map
from keras_kv_ckpt.checkpoint.storage import Location
from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.formats.folder import Folder

INCOMPLETE = "kv-ckpt.incomplete"
STAGE = re.compile(r"\.kv-ckpt-[0-9a-f]{12}")

Path = tuple[str, ...]
"""A file within a folder."""
Move = tuple[Location, Location]


@contextmanager
def staged(destination: Location, replaced: Sequence[Path] = (), marked: bool = True) -> Iterator[Location]:
    """Gives a folder to write in. Unless the block raises, its files then take the place of `replaced`.

    One file alone need not be `marked`.
    """
    is_new = not destination.names() and not destination.exists()
    stage = _hidden_in(destination)
    try:
        (stage / INCOMPLETE).publish(b"")
        yield stage
        if not (stage / INCOMPLETE).exists():
            raise CheckpointError(f"Another process has written to {destination} meanwhile.")
        new = [path for path in files_in(Folder(stage)) if path != (INCOMPLETE,)]
        _refuse_collisions(destination, set(new) - set(replaced))
        if marked:
            _exchange(stage, new, destination, replaced)
        else:
            for path in new:  # a lone file is replaced by its move, in one step
                at(stage, path).move_to(at(destination, path))
    finally:
        with suppress(CheckpointError):  # what is left is hidden, and the next write removes it
            clear(stage)
            if is_new:
                destination.remove_if_empty()


def _hidden_in(destination: Location) -> Location:
    return destination / f".kv-ckpt-{secrets.token_hex(6)}"


def _exchange(stage: Location, new: Sequence[Path], destination: Location, old: Sequence[Path]) -> None:
    """Moves the old files aside and the new ones in. If that cannot be undone, the old ones stay aside."""
    aside, marker = _hidden_in(destination), destination / INCOMPLETE
    waves = [*reversed(_waves(old, destination, aside)), *_waves(new, stage, destination)]
    was_complete = not marker.exists()
    begun: list[Move] = []
    try:
        (stage / INCOMPLETE).move_to(marker)
        for wave in waves:
            begun += wave
            list(ordered_map(lambda move: move[0].move_to(move[1]), wave, stage.threads))
    except BaseException:
        for source, target in reversed(begun):
            if source.exists():
                target.remove()  # an object store may have copied it already
            else:
                target.move_to(source)
        _remove_empty_folders(destination, new)
        clear(aside)
        if was_complete:
            marker.remove()
        raise
    _remove_empty_folders(destination, old)
    marker.remove()
    with suppress(CheckpointError):
        clear(aside)


def _waves(paths: Sequence[Path], source: Location, target: Location) -> list[list[Move]]:
    """The moves that may go on at once, in the order in which their files must appear."""
    waves = groupby(sorted(set(paths), key=_rank), _rank)
    return [[(at(source, path), at(target, path)) for path in wave] for _, wave in waves]


def files_in(folder: Folder) -> list[Path]:
    inner = [(name, *path) for name in folder.folders for path in files_in(folder / name)]
    return [(name,) for name in folder.files] + inner


def clear(stage: Location) -> None:
    (stage / INCOMPLETE).remove()  # first, so that a writer that is still at work finds out
    folder = Folder(stage)
    for name in folder.folders:
        clear(stage / name)
    remove(stage, [(name,) for name in folder.files])
    stage.remove_if_empty()


def remove(folder: Location, paths: Sequence[Path]) -> None:
    for path in sorted(paths, key=_rank, reverse=True):
        at(folder, path).remove()
    _remove_empty_folders(folder, paths)


def _remove_empty_folders(folder: Location, paths: Sequence[Path]) -> None:
    for inner in sorted({path[:depth] for path in paths for depth in range(1, len(path))}, reverse=True):
        at(folder, inner).remove_if_empty()


def _refuse_collisions(destination: Location, paths: set[Path]) -> None:
    listings = {inner: set(at(destination, inner).names()) for inner in {path[:-1] for path in paths}}
    if taken := sorted(path for path in paths if path[-1] in listings[path[:-1]]):
        raise CheckpointError(
            f"{at(destination, taken[0])} is in the way, and is not known to be part of a checkpoint. "
            "Move it, or write to another folder."
        )


def _rank(path: Path) -> int:
    """Other systems' loaders go by the `checkpoint` file, then the index, then the key files."""
    name = path[-1]
    return 3 if name == "checkpoint" else 2 if name.endswith(".index") else name.endswith(("-keys", ".key"))


def at(folder: Location, path: Path) -> Location:
    for name in path:
        folder /= name
    return folder
