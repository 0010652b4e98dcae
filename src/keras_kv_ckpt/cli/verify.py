"""`kv-ckpt verify`."""

from functools import partial
from typing import Any

from keras_kv_ckpt.checkpoint.base import Checkpoint
from keras_kv_ckpt.checkpoint.directory import checkpoint_paths, is_native
from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
from keras_kv_ckpt.checkpoint.storage import locate
from keras_kv_ckpt.cli.options import (
    Best,
    Dim,
    Json,
    KeyDtype,
    Source,
    Step,
    ValueDtype,
    hints_of,
    open_source,
)
from keras_kv_ckpt.cli.output import counted, progress_bar, show, show_json
from keras_kv_ckpt.errors import DamagedCheckpointError
from keras_kv_ckpt.formats.foreign import ForeignCheckpoint
from keras_kv_ckpt.formats.opening import list_saves
from keras_kv_ckpt.formats.tfra.reader import OverwrittenError


def verify(
    path: Source,
    step: Step = None,
    best: Best = False,
    dim: Dim = None,
    key_dtype: KeyDtype = None,
    value_dtype: ValueDtype = None,
    as_json: Json = False,
) -> None:
    """Check every byte of a checkpoint, or of all in a directory.

    Exits with 3 if any is damaged.

    \b
    Examples:
      kv-ckpt verify ckpt
      kv-ckpt verify s3://bucket/ckpt --step 1000
    """
    opening = partial(open_source, best=best, hints=hints_of(dim, key_dtype, value_dtype))
    listing = checkpoint_paths if is_native(path) else list_saves
    listed = listing(path) if step is None and not best else []
    results: list[dict[str, Any]] = []
    whole: dict[str, int | None] = {}  # steps by path
    for target in reversed(listed or [path]):  # newest first, because an increment vouches for its chain
        damage, number = None, step
        try:
            if target not in whole:
                checkpoint = opening(target, number)
                target, number = checkpoint.path, checkpoint.step
                whole |= {each.path: each.step for each in _verified(checkpoint)}
        except OverwrittenError:
            if not listed:
                raise
            continue
        except DamagedCheckpointError as error:
            if listed and target not in listing(path):  # a trainer has just pruned it
                continue
            damage = str(error)
        results.insert(
            0, {"path": target, "step": whole.get(target, number), "ok": not damage, "damage": damage}
        )
    if listed and listing is list_saves and all(result["ok"] for result in results):
        opening(path, None)  # its `checkpoint` file may name a save that is gone
    damaged = sum(not result["ok"] for result in results)
    if as_json:
        show_json({"ok": not damaged, "checkpoints": results})
    for result in () if as_json else results:
        label = result["path"] + ("" if result["step"] is None else f" (step {result['step']})")
        show(f"ok       {label}" if result["ok"] else f"DAMAGED  {label}: {result['damage']}")
    if damaged:
        raise DamagedCheckpointError(f"Found damage in {damaged} of {counted(len(results), 'checkpoint')}.")


def _verified(checkpoint: Checkpoint) -> list[Checkpoint]:
    """Verifies `checkpoint`, and returns all that this has shown to be whole."""
    assert isinstance(checkpoint, NativeCheckpoint | ForeignCheckpoint)
    covered = checkpoint.lineage if isinstance(checkpoint, NativeCheckpoint) else [checkpoint]
    with progress_bar(locate(checkpoint.path).name, sum(each.nbytes for each in covered)) as advance:
        checkpoint.verify(advance)
    return list(covered)
