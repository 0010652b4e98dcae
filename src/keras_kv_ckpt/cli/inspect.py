"""`kv-ckpt inspect`, which reads manifests and indexes but no rows."""

import json
from dataclasses import asdict
from typing import Any

from keras_kv_ckpt.checkpoint.base import Checkpoint
from keras_kv_ckpt.checkpoint.directory import checkpoint_paths, is_native, open_native
from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
from keras_kv_ckpt.checkpoint.parallel import ordered_map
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
from keras_kv_ckpt.cli.output import counted, show, show_json, show_table, size_of
from keras_kv_ckpt.errors import CheckpointError, DamagedCheckpointError
from keras_kv_ckpt.formats.foreign import ForeignCheckpoint
from keras_kv_ckpt.formats.opening import list_steps

Report = dict[str, Any]


def inspect(
    path: Source,
    step: Step = None,
    best: Best = False,
    dim: Dim = None,
    key_dtype: KeyDtype = None,
    value_dtype: ValueDtype = None,
    as_json: Json = False,
) -> None:
    """Show a directory's checkpoints, and the tables of one.

    \b
    Examples:
      kv-ckpt inspect ckpt
      kv-ckpt inspect s3://bucket/ckpt --best --json
      kv-ckpt inspect easyrec/model.ckpt-1000 --dim 16
    """
    hints, is_ours = hints_of(dim, key_dtype, value_dtype), is_native(path)
    report: Report = {"checkpoints": _listing(path)} if is_ours else {"steps": list_steps(path)}
    try:
        report = _details(open_source(path, step, best, hints)) | report
    except DamagedCheckpointError:
        if report.get("checkpoints"):  # the others are what the user now needs to know
            show_json(report) if as_json else _show_listing(report["checkpoints"])
        raise
    show_json(report) if as_json else _show(report)
    if damaged := [entry["damage"] for entry in report.get("checkpoints", ()) if entry["damage"]]:
        raise DamagedCheckpointError(damaged[-1])


def _listing(path: str) -> list[Report]:
    def attempt(folder: str) -> NativeCheckpoint | DamagedCheckpointError:
        try:
            return open_native(folder)
        except DamagedCheckpointError as error:
            return error

    folders = checkpoint_paths(path)
    found = dict(zip(folders, ordered_map(attempt, folders, locate(path).threads), strict=True))
    readable = {each.id: each for each in found.values() if isinstance(each, NativeCheckpoint)}
    best = next((each.best for each in reversed(readable.values())), None)
    abandoned = next((each.abandoned for each in reversed(readable.values())), ())
    entries = []
    for folder, each in found.items():
        if isinstance(each, NativeCheckpoint):
            missing = [name for name in each.chain if name not in readable]
            damage = f"{each.path} needs {missing[0]}, which is missing or damaged." if missing else None
            marks = {"best": each.id == best, "abandoned": each.id in abandoned, "damage": damage}
            entries.append(_summary(each) | marks)
        elif folder in checkpoint_paths(path):  # or else a trainer has just pruned it
            entries.append({"id": locate(folder).name, "damage": str(each)})
    return entries


def _summary(checkpoint: NativeCheckpoint) -> Report:
    return {
        "id": checkpoint.id,
        "step": checkpoint.step,
        "created": checkpoint.created,
        "parent": checkpoint.parent,
        "chain": checkpoint.chain,
        "rows": sum(table.rows for table in checkpoint.tables.values()),
        "bytes": checkpoint.nbytes,
        "monitor": checkpoint.ranking and checkpoint.ranking.monitor,
        "score": checkpoint.score,
    }


def _details(checkpoint: Checkpoint) -> Report:
    report: Report = {"path": checkpoint.path, "format": checkpoint.format, "step": checkpoint.step}
    if isinstance(checkpoint, NativeCheckpoint):
        report |= _summary(checkpoint) | {"shards": checkpoint.num_workers, "training": checkpoint.training}
        report["dense"] = {name: {"dtype": d, "shape": s} for name, (d, s) in checkpoint.dense_shapes.items()}
        report["chain_bytes"] = sum(each.nbytes for each in checkpoint.lineage)
    elif isinstance(checkpoint, ForeignCheckpoint):
        report["bytes"] = checkpoint.nbytes
    tables = {name: _table(checkpoint, name) for name in checkpoint.tables}
    return report | {"metadata": dict(checkpoint.metadata), "tables": tables}


def _table(checkpoint: Checkpoint, name: str) -> Report:
    try:
        info = checkpoint.table(name)
    except DamagedCheckpointError:
        raise
    except CheckpointError as error:  # its files do not settle its dim or dtype
        return {"error": str(error)}
    return asdict(info) | {"bytes": info.rows * (8 + 4 * info.dim * (1 + len(info.slots)))}


def _show(report: Report) -> None:
    if report.get("checkpoints"):
        _show_listing(report["checkpoints"])
        show()
    size = size_of(report["bytes"])
    if report.get("chain"):
        size += f", or {size_of(report['chain_bytes'])} with its chain"
    facts = {
        "path": report["path"],
        "format": report["format"],
        "step": report["step"],
        "steps": ", ".join(map(str, report["steps"])) if len(report.get("steps", ())) > 1 else None,
        "size": size,
        "chain": " > ".join([*report["chain"], "this"]) if report.get("chain") else None,
        "shards": report.get("shards"),
        "score": _score(report),
        "dense": counted(len(report["dense"]), "array") if report.get("dense") else None,
        "metadata": json.dumps(report["metadata"], ensure_ascii=False) if report["metadata"] else None,
    }
    for name, fact in facts.items():
        if fact is not None:
            show(f"{name + ':':<10}{fact}")
    show()
    rows = (
        (name, None, None, None, table["error"])
        if "error" in table
        else (
            name,
            f"{table['rows']:,}",
            table["dim"],
            size_of(table["bytes"]),
            ", ".join(table["slots"]) or None,
        )
        for name, table in report["tables"].items()
    )
    show_table(("table", "rows", "dim", "size", "slots"), rows, right=("rows", "dim", "size"))


def _show_listing(entries: list[Report]) -> None:
    def row(entry: Report) -> list[object]:
        notes = [mark for mark in ("best", "abandoned") if entry.get(mark)] + ["DAMAGED"] * bool(
            entry["damage"]
        )
        if "chain" not in entry:
            return [entry["id"], *[None] * 6, ", ".join(notes)]
        kind = f"increment {len(entry['chain'])}" if entry["chain"] else "full"
        created = entry["created"][:19].replace("T", " ")
        sizes = f"{entry['rows']:,}", size_of(entry["bytes"])
        return [entry["id"], entry["step"], created, kind, *sizes, _score(entry), ", ".join(notes)]

    header = "checkpoint", "step", "created (UTC)", "kind", "rows", "size", "score", ""
    show_table(header, map(row, entries), right=("step", "rows", "size"))


def _score(entry: Report) -> str | None:
    return None if entry.get("score") is None else f"{entry['monitor']} {entry['score']:.6g}"
