"""`kv-ckpt publish`."""

from dataclasses import asdict
from typing import Annotated

import typer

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
from keras_kv_ckpt.cli.output import progress_bar, show, show_json, show_table
from keras_kv_ckpt.publishing import publisher
from keras_kv_ckpt.publishing.layout import MODEL, PREFIX


def publish(
    path: Source,
    url: Annotated[
        str,
        typer.Argument(
            metavar="URL",
            envvar="KV_CKPT_REDIS_URL",
            help="redis://[user:password@]host[:port][/db], rediss://... or unix://path",
        ),
    ],
    model: Annotated[str, typer.Option(metavar="NAME", help="The name that readers ask for.")] = MODEL,
    prefix: Annotated[str, typer.Option(metavar="TEXT", help="The beginning of every key.")] = PREFIX,
    tables: Tables = None,
    step: Step = None,
    best: Best = False,
    full: Annotated[
        bool, typer.Option("--full", help="Send every row, even if it is served already.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Allow dropping a served table, or changing its dim.")
    ] = False,
    dim: Dim = None,
    key_dtype: KeyDtype = None,
    value_dtype: ValueDtype = None,
    as_json: Json = False,
) -> None:
    """Make Redis serve a checkpoint's rows.

    Readers switch to the new version in one step. After the first time, it sends only changes and
    removals. After a failure, run it again.

    \b
    Examples:
      kv-ckpt publish ckpt redis://localhost:6379 --model ranker
      KV_CKPT_REDIS_URL=rediss://:secret@host kv-ckpt publish ckpt --best
    """
    source = open_source(path, step, best, hints_of(dim, key_dtype, value_dtype))
    with progress_bar("Publishing", total_rows(source, tables)) as advance:
        result = publisher.publish(
            source,
            url,
            model=model,
            prefix=prefix,
            tables=tables,
            full=full,
            overwrite=overwrite,
            progress=advance,
        )
    if as_json:
        show_json({"source": source.path, "model": model} | asdict(result))
        return
    rows = (
        (name, "everything" if sent.full else "changes", f"{sent.rows:,}", f"{sent.removed:,}")
        for name, sent in result.tables.items()
    )
    show_table(("table", "sent", "rows", "removed"), rows, right=("rows", "removed"))
    show(f"The model {model!r} serves {source.path} as version {result.version}.")
