"""The arguments that several commands share, and the checkpoint that they mean."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any

import typer

from keras_kv_ckpt.checkpoint.base import Checkpoint
from keras_kv_ckpt.checkpoint.directory import is_native, open_native
from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.formats.foreign import listed_names
from keras_kv_ckpt.formats.opening import open_checkpoint


def _hint(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=f"[TABLE=]{metavar}", help=help)


Source = Annotated[
    str, typer.Argument(metavar="CHECKPOINT", help="A path or URL. A directory means its newest checkpoint.")
]
Step = Annotated[int | None, typer.Option(min=0, metavar="N", help="Use the checkpoint of this step.")]
Best = Annotated[bool, typer.Option("--best", help="Use the checkpoint with the best score.")]
Tables = Annotated[
    list[str] | None, typer.Option("--table", metavar="NAME", help="Only this table. Can be repeated.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Dim = Annotated[list[str] | None, _hint("--dim", "N", "The length of a row, for files that do not store it.")]
KeyDtype = Annotated[list[str] | None, _hint("--key-dtype", "TYPE", "int64 or int32, for TFRA's files.")]
ValueDtype = Annotated[
    list[str] | None, _hint("--value-dtype", "TYPE", "float32, float16, bfloat16 or float64, likewise.")
]


def hints_of(dim: Dim, key_dtype: KeyDtype, value_dtype: ValueDtype) -> dict[str, Any]:
    """The arguments of `open_checkpoint` that these options stand for."""
    return {
        "dim": _by_table("--dim", dim, int),
        "key_dtype": _by_table("--key-dtype", key_dtype, str),
        "value_dtype": _by_table("--value-dtype", value_dtype, str),
    }


def _by_table(option: str, texts: list[str] | None, parse: Callable[[str], object]) -> object:
    if not texts:
        return None
    pairs = [text.rpartition("=") for text in texts]
    try:
        values = {name: parse(value) for name, _, value in pairs}
    except ValueError:
        raise ValueError(f"{option} takes a whole number. Received: {' '.join(texts)}") from None
    if len(values) < len(texts) or ("" in values and len(values) > 1):
        raise ValueError(f"Give {option} either once for all tables, or once for each as TABLE=VALUE.")
    return values.get("", values)


def open_source(path: str, step: int | None, best: bool, hints: dict[str, Any]) -> Checkpoint:
    if best:
        if not is_native(path):
            other = open_checkpoint(path, step=step, **hints)
            raise CheckpointError(
                f"{other.path} is in the {other.format} format, which has no best. Use --step."
            )
        path = open_native(path, step, best=True).path
    return open_checkpoint(path, step=step, **hints)


def total_rows(checkpoint: Checkpoint, tables: Iterable[str] | None) -> int:
    return sum(checkpoint.table(name).rows for name in listed_names(checkpoint, tables))
