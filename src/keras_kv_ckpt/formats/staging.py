"""Makes the files of a format that has no commit protocol appear together, or not at all.

They are written in a hidden folder and then moved into place, the ones that readers look for last. While
they move, a marker makes `open_checkpoint` refuse the destination.
"""

import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from keras_kv_ckpt.checkpoint.parallel import ordered_map
from keras_kv_ckpt.checkpoint.storage import Location
from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.formats.folder import Folder

INCOMPLETE = "kv-ckpt.incomplete"
STAGE = re.compile(r"\.kv-ckpt-[0-9a-f]{12}")

Path = tuple[str, ...]
"""A file within a folder."""


@contextmanager
def staged(destination: Location, replaced: Sequence[Path] = (), marked: bool = True) -> Iterator[Location]:
    """Gives a folder to write in. Unless the block raises, its files then take the place of `replaced`.

    One file alone need not be `marked`.
    """
    is_new = not destination.names() and not destination.exists()
    stage = destination / f".kv-ckpt-{secrets.token_hex(6)}"
    try:
        (stage / INCOMPLETE).publish(b"")
        yield stage
        if not (stage / INCOMPLETE).exists():
            raise CheckpointError(f"Another process has written to {destination} meanwhile.")
        (stage / INCOMPLETE).remove()
        new = files_in(Folder(stage))
        _refuse_collisions(destination, set(new) - set(replaced))
        if marked:
            (destination / INCOMPLETE).publish(b"")
            remove(destination, replaced)  # a lone file is replaced by its move, in one step
        for rank in sorted(set(map(_rank, new))):
            paths = [path for path in new if _rank(path) == rank]
            list(
                ordered_map(lambda path: at(stage, path).move_to(at(destination, path)), paths, stage.threads)
            )
        if marked:
            (destination / INCOMPLETE).remove()
    finally:
        with suppress(CheckpointError):  # what is left is hidden, and the next write removes it
            clear(stage)
            if is_new:
                destination.remove_if_empty()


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
