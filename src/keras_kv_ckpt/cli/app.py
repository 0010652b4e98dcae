"""Puts the commands together, and turns each failure into one line and an exit code."""

import re
import sys
import traceback
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

from keras_kv_ckpt.cli import diff, get, inspect, publish, verify, write
from keras_kv_ckpt.cli.output import Code, complain, hiding_passwords, show
from keras_kv_ckpt.errors import CheckpointError, DamagedCheckpointError
from keras_kv_ckpt.publishing.server import PublishError

# The first that fits counts.
_CODES: dict[type[Exception], Code] = {
    DamagedCheckpointError: Code.DAMAGED,
    FileExistsError: Code.WOULD_OVERWRITE,
    ValueError: Code.USAGE,
    **dict.fromkeys((CheckpointError, PublishError, OSError, ImportError, MemoryError), Code.FAILED),
}

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(inspect.inspect)
app.command()(verify.verify)
# So that -5, and with --strings also -h, can be an id.
app.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})(get.get)
app.command()(diff.diff)
app.command()(write.compact)
app.command()(write.reshard)
app.command()(write.convert)
app.command()(publish.publish)


@app.callback(invoke_without_command=True)
def kv_ckpt(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Work with embedding checkpoints by keras-kv-ckpt, EasyRec, DeepRec or TFRA, or in Parquet.

    \b
    Examples:
      kv-ckpt inspect s3://bucket/ckpt
      kv-ckpt get ckpt users 7 -1 alice
      kv-ckpt publish ckpt redis://localhost:6379

    \b
    Exit codes:
      0  success                  3  a checkpoint is damaged
      1  no: `diff` or `get`      4  any other failure
      2  a mistake in arguments   5  it needs --overwrite
    """
    if version:
        show(f"kv-ckpt {metadata.version('keras-kv-ckpt')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help(), err=True)
        raise typer.Exit(Code.USAGE)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs `kv-ckpt` with `arguments`, by default those of this process, and returns its exit code."""
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    with hiding_passwords(arguments):
        try:
            return int(app(arguments, prog_name="kv-ckpt", standalone_mode=False) or Code.OK)
        except typer.TyperException as error:
            command = getattr(getattr(error, "ctx", None), "command_path", "kv-ckpt")
            message = error.format_message().rstrip(".")
            complain(f"{message}{'' if message.endswith('?') else '.'} See `{command} --help`.")
            return Code.USAGE
        except tuple(_CODES) as error:
            complain(_with_options(str(error) or type(error).__name__))
            return next(code for kind, code in _CODES.items() if isinstance(error, kind))
        except Exception as error:  # Python's own exit code would read as "the tables differ"
            place = traceback.extract_tb(error.__traceback__)[-1]
            complain(f"Unexpected {type(error).__name__} in {place.filename}:{place.lineno}: {error}")
            return Code.FAILED


def _with_options(message: str) -> str:
    """The library's messages name Python arguments, such as `dim=`. This names their options."""

    def option(match: re.Match[str]) -> str:
        name, value = match[1].replace("tables", "table").replace("_", "-"), (match[2] or "").strip("'")
        if value == "False":
            return f"`--no-{name}`"
        return f"`--{name}`" if value in ("", "True") else f"`--{name} {value}`"

    names = "best|dim|key_dtype|value_dtype|model|overwrite|prefix|shards|slots|step|tables"
    return re.sub(rf"`({names})(?:=([^`]*))?`", option, message)
