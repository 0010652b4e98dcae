"""`kv-ckpt get`."""

import json
import os
import re
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import typer

from keras_kv_ckpt.checkpoint.base import Checkpoint
from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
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
from keras_kv_ckpt.cli.output import Code, progress_bar, show_json, show_table
from keras_kv_ckpt.table.initial import initial_rows
from keras_kv_ckpt.table.keys import BUCKETS, as_keys, buckets_of
from keras_kv_ckpt.table.rows import Floats, Keys, Rows

_MOST_SEEKS = 256  # beyond that, one pass over the table reads less


def get(
    path: Source,
    table: Annotated[str, typer.Argument(metavar="TABLE", help="The table's name.")],
    texts: Annotated[list[str], typer.Argument(metavar="ID", help="Integers or strings.")],
    strings: Annotated[bool, typer.Option("--strings", help="Every id is a string, even 7 or -x.")] = False,
    slots: Annotated[bool, typer.Option("--slots", help="Show the optimizer's state too.")] = False,
    step: Step = None,
    best: Best = False,
    dim: Dim = None,
    key_dtype: KeyDtype = None,
    value_dtype: ValueDtype = None,
    as_json: Json = False,
) -> Code:
    """Show the rows of some ids.

    An id without a row is shown with the initial row that the model would use, and the exit code is 1.

    \b
    Examples:
      kv-ckpt get ckpt users 7 -1 alice
      kv-ckpt get ckpt postcodes --strings 10115 --json
    """
    for text in (path, table, *([] if strings else texts)):
        if re.match(r"-\D", text):
            raise ValueError(f"No such option: {text}. If it is an id, pass --strings.")
    ids = texts if strings else [_id_of(text) for text in texts]
    checkpoint = open_source(path, step, best, hints_of(dim, key_dtype, value_dtype))
    mask_zero = checkpoint.table(table).mask_zero
    keys = as_keys(np.array([os.fsencode(i) if isinstance(i, str) else i for i in ids], object), mask_zero)
    with progress_bar("Searching", None):
        found = {key: (rows, i) for rows in _find(checkpoint, table, keys) for i, key in enumerate(rows.keys)}
    pool = checkpoint.pool(table)
    initial = (
        None if pool is None else np.where(mask_zero & (keys == 0)[:, None], 0, initial_rows(keys, pool))
    )
    entries = []
    for place, (each, key) in enumerate(zip(ids, keys, strict=True)):
        entry: dict[str, Any] = {"id": each, "key": int(key), "found": key in found}
        if key in found:
            entries.append(entry | _stored(*found[key], slots))
        else:
            values = None if initial is None else _numbers(initial[place])
            entries.append(entry | {"count": None, "age": None, "values": values})
    show_json({"table": table, "rows": entries}) if as_json else _show(entries)
    return Code.OK if all(entry["found"] for entry in entries) else Code.NO


def _id_of(text: str) -> int | str:
    if not re.fullmatch(r"0|-?[1-9][0-9]*", text):
        return text
    if len(text) > 20 or not -(2**63) <= int(text) < 2**64:
        raise ValueError(f"The id {text} does not fit in 64 bits. If it is a string, pass --strings.")
    return int(text)


def _find(checkpoint: Checkpoint, name: str, keys: Keys) -> Iterator[Rows]:
    buckets = np.unique(buckets_of(keys)).tolist()
    if isinstance(checkpoint, NativeCheckpoint) and len(buckets) <= _MOST_SEEKS:
        # With as many workers as buckets, a share is one bucket: a block or two of each file in the chain.
        chunks = (rows for bucket in buckets for rows in checkpoint.read(name, bucket, BUCKETS))
        return (rows[np.isin(rows.keys, keys)] for rows in chunks)
    return checkpoint.read(name, partition=lambda chunk: np.isin(chunk, keys))


def _stored(rows: Rows, i: int, slots: bool) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "count": None if rows.counts is None else int(rows.counts[i]),
        "age": None if rows.ages is None else int(rows.ages[i]),
        "values": _numbers(rows.values[i]),
    }
    return entry | (
        {"slots": {name: _numbers(slot[i]) for name, slot in rows.slots.items()}} if slots else {}
    )


def _numbers(row: Floats) -> list[float]:
    """The shortest decimals that give the same float32 back."""
    return [float(str(value)) for value in row]


def _show(entries: list[dict[str, Any]]) -> None:
    def lines() -> Iterator[tuple[object, ...]]:
        for entry in entries:
            row = "stored" if entry["found"] else "absent" if entry["values"] is None else "initial"
            label = json.dumps(entry["id"], ensure_ascii=False)
            yield label, entry["key"], entry["count"], entry["age"], row, entry["values"]
            yield from (("", "", "", "", name, slot) for name, slot in entry.get("slots", {}).items())

    show_table(("id", "key", "count", "age", "row", "values"), lines(), right=("key", "count", "age"))
