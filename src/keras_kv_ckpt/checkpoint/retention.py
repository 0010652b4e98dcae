"""Which checkpoints to keep, and the removal of the others."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

from keras_kv_ckpt.checkpoint.manifest import MANIFEST, OUR_FILE, Manifest, order_of, read_manifest
from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
from keras_kv_ckpt.checkpoint.parallel import ordered_map
from keras_kv_ckpt.checkpoint.storage import Location
from keras_kv_ckpt.errors import DamagedCheckpointError

Needed = Callable[[NativeCheckpoint], bool]
"""Whether the training under way needs a checkpoint, however old."""


def to_keep(
    chains: Mapping[str, Sequence[str] | None],
    max_to_keep: int,
    best: str | None = None,
    best_only: bool = False,
    abandoned: Collection[str] = (),
    needed: Collection[str] = (),
) -> set[str]:
    """The newest checkpoints, the best, the `needed`, a spare, and what all those depend on.

    `chains` has, oldest first, what each checkpoint depends on, or `None` where the manifest is damaged.
    """
    ids = list(chains)
    kept = {*(ids[-1:] if best_only else ids[-max_to_keep:]), *needed}
    if best is not None and best in chains:
        kept.add(best)
    if not best_only:
        base = (chains[ids[-1]] or ids[-1:])[0]
        earlier = ids[: ids.index(base)] if base in chains else ids[:-1]
        full = [name for name in earlier if chains[name] == () and name not in abandoned]
        kept.update(full[-1:])
    return kept.union(*(chains[name] or () for name in kept))


def prune(
    directory: Location,
    folders: Mapping[str, bool],
    newest: Manifest,
    max_to_keep: int | None,
    needed: Needed | None,
) -> None:
    """Removes what is no longer needed once `newest` is committed, given a `survey` of the directory."""

    # A later attempt is not ours to judge: its writer will find out about `newest`, and clean up.
    earlier = [name for name in folders if order_of(name)[0] <= order_of(newest.id)[0]]
    committed = [name for name in earlier if folders[name] and name != newest.id]
    if max_to_keep is None and not newest.best_only:
        kept = {*committed, *newest.chain, newest.id}
    else:
        chains: dict[str, Sequence[str] | None] = {**dict.fromkeys(committed), newest.id: newest.chain}
        pinned = []
        for name in committed:
            with suppress(DamagedCheckpointError):
                checkpoint = NativeCheckpoint(directory / name, read_manifest(directory / name))
                chains[name] = checkpoint.chain
                if needed is not None and name not in newest.abandoned and needed(checkpoint):
                    pinned.append(name)
        kept = to_keep(chains, max_to_keep or 1, newest.best, newest.best_only, newest.abandoned, pinned)
    for name in reversed(earlier):  # increments go before their parents
        if name not in kept:
            remove_checkpoint(directory / name)


def remove_checkpoint(folder: Location) -> None:
    """Removes a checkpoint or an attempt, manifest first. Files that are not ours stay."""
    (folder / MANIFEST).remove()
    remove_files(folder, list(filter(OUR_FILE.fullmatch, folder.names())))
    folder.remove_if_empty()


def remove_files(folder: Location, names: Sequence[str]) -> None:
    list(ordered_map(lambda name: (folder / name).remove(), names, folder.threads))
