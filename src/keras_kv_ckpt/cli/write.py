"""`kv-ckpt compact`, `reshard` and `convert`: one job, with a different thing changed."""

from enum import StrEnum
from typing import Annotated, Any

import typer

from keras_kv_ckpt.checkpoint.base import Checkpoint
from keras_kv_ckpt.checkpoint.manifest import FORMAT
from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
from keras_kv_ckpt.cli.options import (
    Best,
    Dim,
    Json,
    KeyDtype,
    Source,
    Step,
    Tables,
    ValueDtype,
    hints_of,
    open_source,
    total_rows,
)
from keras_kv_ckpt.cli.output import counted, progress_bar, show, show_json
from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.formats.foreign import ForeignCheckpoint
from keras_kv_ckpt.formats.parquet import SUFFIX
from keras_kv_ckpt.formats.writing import FORMATS, write_checkpoint
from keras_kv_ckpt.table.keys import BUCKETS

Format = StrEnum("Format", {name: name for name in FORMATS})  # type: ignore[misc]
Destination = Annotated[str, typer.Argument(metavar="DESTINATION", help="A new or empty folder, or its URL.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace ALL checkpoints in DESTINATION. Other files stay.")
]
_SHARDS = typer.Option(min=1, max=BUCKETS, metavar="N", help="How many files each table gets.")


def compact(
    path: Source,
    destination: Destination,
    step: Step = None,
    best: Best = False,
    overwrite: Overwrite = False,
    dim: Dim = None,
    key_dtype: KeyDtype = None,
    value_dtype: ValueDtype = None,
    as_json: Json = False,
) -> None:
    """Merge a chain of increments into one full checkpoint.

    \b
    Examples:
      kv-ckpt compact ckpt release --best
      kv-ckpt compact ckpt ckpt --overwrite    # keeps nothing else
    """
    source = open_source(path, step, best, hints_of(dim, key_dtype, value_dtype))
    shards = source.num_workers if isinstance(source, NativeCheckpoint) else None
    _write(source, destination, _format_of(source), as_json, shards=shards, overwrite=overwrite)


def reshard(
    path: Source,
    destination: Destination,
    shards: Annotated[int, _SHARDS],
    step: Step = None,
    best: Best = False,
    overwrite: Overwrite = False,
    dim: Dim = None,
    key_dtype: KeyDtype = None,
    value_dtype: ValueDtype = None,
    as_json: Json = False,
) -> None:
    """Write a checkpoint again with another number of shards.

    Restoring our own format never needs this: any number of workers can read any number of shards.

    \b
    Examples:
      kv-ckpt reshard ckpt resharded --shards 8
      kv-ckpt reshard easyrec/model out --shards 2
    """
    source = open_source(path, step, best, hints_of(dim, key_dtype, value_dtype))
    _write(source, destination, _format_of(source), as_json, shards=shards, overwrite=overwrite)


def convert(
    path: Source,
    destination: Destination,
    to: Annotated[
        Format | None, typer.Option(help=f"By default {FORMAT}, or parquet for a name that ends in {SUFFIX}.")
    ] = None,
    shards: Annotated[int | None, _SHARDS] = None,
    tables: Tables = None,
    no_slots: Annotated[bool, typer.Option("--no-slots", help="Leave out the optimizer's state.")] = False,
    step: Step = None,
    best: Best = False,
    overwrite: Overwrite = False,
    dim: Dim = None,
    key_dtype: KeyDtype = None,
    value_dtype: ValueDtype = None,
    as_json: Json = False,
) -> None:
    """Write a checkpoint's tables in another format.

    \b
    Examples:
      kv-ckpt convert tfra/model ckpt
      kv-ckpt convert ckpt s3://bucket/deeprec --to deeprec --shards 4
      kv-ckpt convert ckpt users.parquet --table users --no-slots
    """
    source = open_source(path, step, best, hints_of(dim, key_dtype, value_dtype))
    format = str(to or ("parquet" if destination.rstrip("/").endswith(SUFFIX) else FORMAT))
    _write(
        source,
        destination,
        format,
        as_json,
        shards=shards,
        tables=tables,
        slots=not no_slots,
        overwrite=overwrite,
    )


def _format_of(source: Checkpoint) -> str:
    """The format in which the model that saved `source` finds its tables again."""
    if not isinstance(source, ForeignCheckpoint):
        return source.format
    variants = sorted({table.variant or source.format for table in source.tables.readable().values()})
    if len(variants) > 1 or variants[0] not in FORMATS:
        raise CheckpointError(
            f"{source.path} has {' and '.join(variants)} tables, which cannot be written back as they are, "
            "so its model would not find them. Choose a format, with `kv-ckpt convert --to`."
        )
    return variants[0]


def _write(source: Checkpoint, destination: str, format: str, as_json: bool, **options: Any) -> None:
    if destination == "-":
        raise ValueError("A checkpoint cannot go to standard output. Give a path, such as ./- for that name.")
    with progress_bar("Writing", total_rows(source, options.get("tables"))) as advance:
        written = write_checkpoint(source, destination, format, progress=advance, **options)
    rows = {name: table.rows for name, table in written.tables.items()}
    if as_json:
        show_json(
            {
                "source": source.path,
                "path": written.path,
                "format": format,
                "step": written.step,
                "rows": rows,
            }
        )
    else:
        show(f"Wrote {counted(sum(rows.values()), 'row')} of {counted(len(rows), 'table')} to {written.path}")
