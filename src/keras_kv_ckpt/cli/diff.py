"""`kv-ckpt diff`, which holds a few megabytes of each table at a time."""

from typing import Annotated, Any

import numpy as np
import typer

from keras_kv_ckpt.checkpoint.base import Checkpoint
from keras_kv_ckpt.checkpoint.compare import differences
from keras_kv_ckpt.cli.options import Dim, Json, KeyDtype, Tables, ValueDtype, hints_of, open_source
from keras_kv_ckpt.cli.output import Code, progress_bar, show, show_json, show_table
from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.formats.foreign import saved_name

_KINDS = "added", "removed", "changed"


def diff(
    old_path: Annotated[str, typer.Argument(metavar="OLD", help="A path or URL, in any format.")],
    new_path: Annotated[
        str | None, typer.Argument(metavar="NEW", help="Likewise. With --old-step, it defaults to OLD.")
    ] = None,
    old_step: Annotated[int | None, typer.Option(min=0, metavar="N", help="Use this step of OLD.")] = None,
    new_step: Annotated[int | None, typer.Option(min=0, metavar="N", help="Use this step of NEW.")] = None,
    tables: Tables = None,
    keys: Annotated[
        int, typer.Option(min=0, metavar="N", help="List the N smallest keys of each kind and table.")
    ] = 0,
    dim: Dim = None,
    key_dtype: KeyDtype = None,
    value_dtype: ValueDtype = None,
    as_json: Json = False,
) -> Code:
    """Count the rows that were added, removed and changed.

    A row has changed if any bit of it has, or of a slot that both sides have. Dense weights are not
    compared. Exits with 1 if the tables differ.

    \b
    Examples:
      kv-ckpt diff ckpt --old-step 1000
      kv-ckpt diff tfra/model converted --table users --keys 10
    """
    if new_path is None and old_step is None:
        raise ValueError("Give two checkpoints, or one directory and --old-step.")
    hints = hints_of(dim, key_dtype, value_dtype)
    old = open_source(old_path, old_step, False, hints)
    new = open_source(old_path if new_path is None else new_path, new_step, False, hints)
    reports = {}
    for name in _names(old, new, tables):
        with progress_bar(f"Comparing {name}", None):
            reports[name] = _compare(old, new, name, keys)
    same = all(report["same"] for report in reports.values())
    if as_json:
        show_json({"old": old.path, "new": new.path, "same": same, "tables": reports})
    else:
        _show(reports)
    return Code.OK if same else Code.NO


def _names(old: Checkpoint, new: Checkpoint, wanted: list[str] | None) -> list[str]:
    """Each table once, under a name that both sides know if there is one: formats spell names differently."""
    everything = [*new.tables, *old.tables]
    shared = [name for name in everything if name in old.tables and name in new.tables]
    on_each_side = {(side, saved_name(side, name)): name for name in reversed(shared) for side in (old, new)}
    names = []
    for name in wanted or everything:
        if not (sides := [side for side in (new, old) if name in side.tables]):
            raise CheckpointError(
                f"Neither checkpoint has a table {name!r}. They have: {sorted({*everything})}"
            )
        names.append(on_each_side.get((sides[0], saved_name(sides[0], name)), name))
    return list(dict.fromkeys(names))


def _compare(old: Checkpoint, new: Checkpoint, name: str, limit: int) -> dict[str, Any]:
    counts, smallest = dict.fromkeys(_KINDS, 0), dict.fromkeys(_KINDS, np.empty(0, np.int64))
    for added, changed, removed in differences(new, old, name):
        for kind, keys in zip(_KINDS, (added.keys, removed, changed.keys), strict=True):
            counts[kind] += len(keys)
            if limit:
                smallest[kind] = np.sort(np.concatenate([smallest[kind], keys]))[:limit]
    before, after = old.tables.get(name), new.tables.get(name)
    if before is None or after is None:
        same, notes = False, [f"only in {'OLD' if after is None else 'NEW'}"]
    else:
        notes = [f"dim {before.dim} became {after.dim}"] if before.dim != after.dim else []
        same = not notes and not any(counts.values())
        if lone := sorted({*before.slots} ^ {*after.slots}):
            notes.append(f"slots not compared: {', '.join(lone)}")
    unchanged = (after.rows if after else 0) - counts["added"] - counts["changed"]
    listed = {"keys": {kind: keys.tolist() for kind, keys in smallest.items()}} if limit else {}
    return {"same": same, **counts, "unchanged": unchanged, "notes": notes, **listed}


def _show(reports: dict[str, dict[str, Any]]) -> None:
    numbers = *_KINDS, "unchanged"
    rows = (
        (name, *(f"{r[kind]:,}" for kind in numbers), "; ".join(r["notes"])) for name, r in reports.items()
    )
    show_table(("table", *numbers, ""), rows, right=numbers)
    for name, report in reports.items():
        for kind, keys in report.get("keys", {}).items():
            if keys:
                show(f"{name} {kind}: {' '.join(map(str, keys))}{' ...' if len(keys) < report[kind] else ''}")
