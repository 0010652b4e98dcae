"""Puts a SavedModel in place only once it is whole."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from keras_kv_ckpt.checkpoint.storage import LocalLocation, Location, locate
from keras_kv_ckpt.table.rows import CHUNK_BYTES

_GRAPH = "saved_model.pb"
_ENTRIES = ("assets", "variables", "fingerprint.pb", _GRAPH)  # without the last, no loader takes the others
_STAGING = ".exporting-"


def check(destination: Location) -> None:
    """Raises unless an export to `destination` would load, and cost nothing but an earlier export."""
    if "[" in destination.url:
        raise ValueError(
            f"TensorFlow could not load an export from {destination}, because it takes `[` for a pattern. "
            "Export to a path without it."
        )
    names = {name for name in destination.names() if not name.startswith(_STAGING)}
    if not isinstance(destination, LocalLocation):
        if _GRAPH in names:
            raise FileExistsError(
                f"{destination} holds an export, and a failed upload over it would leave neither. Export "
                "each version to a folder of its own."
            )
        names -= set(_ENTRIES)  # what a failed upload has left
    elif os.path.isfile(destination.url):
        raise FileExistsError(f"{destination} is a file. An export is a folder.")
    if names and _GRAPH not in names:
        raise FileExistsError(
            f"{destination} is no export, and holds {min(names)!r}. Export to a new or an empty folder."
        )


@contextlib.contextmanager
def staging(destination: Location) -> Iterator[Path]:
    """A local folder to save in. If the block ends well, its content goes to `destination`."""
    if not isinstance(destination, LocalLocation):
        with tempfile.TemporaryDirectory() as temporary:
            yield Path(temporary)
            _upload(Path(temporary), destination)
        return
    target = Path(destination.url)
    exists = target.exists()  # then it may be a mount point or hold other files, and so stays
    folder = (target if exists else target.parent) / f"{_STAGING}{uuid.uuid4().hex[:12]}"
    folder.mkdir(parents=True)
    try:
        yield folder
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        if exists:
            _exchange(folder, target)
        else:
            locate(folder).move_to(destination)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _exchange(folder: Path, target: Path) -> None:
    """Moves the old entries out and the new ones in, so that there is never a graph beside a mix."""
    (old := folder / "replaced").mkdir()
    moves = [(target / name, old / name) for name in reversed(_ENTRIES) if (target / name).exists()]
    moves += [(folder / name, target / name) for name in _ENTRIES if (folder / name).exists()]
    with contextlib.ExitStack() as undo:
        for source, place in moves:
            source.rename(place)
            undo.callback(place.rename, source)
        undo.pop_all()


def _upload(folder: Path, destination: Location) -> None:
    for path in folder.rglob("*"):
        if path.is_file() and path != folder / _GRAPH:
            with (
                path.open("rb") as file,
                (destination / path.relative_to(folder).as_posix()).create() as write,
            ):
                while block := file.read(CHUNK_BYTES):
                    write(block)
    (destination / _GRAPH).publish((folder / _GRAPH).read_bytes())
