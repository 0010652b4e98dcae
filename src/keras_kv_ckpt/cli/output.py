"""All that the command prints goes through here, which keeps passwords out of it."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum

import msgspec
import typer

_PASSWORDS = (r"(?s)(?<=:)/+[^:/]*:(.+)@", r"(?i)rediss?://([^:/]+)@", r"(?i)password=([^&]+)")
_hidden: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("hidden", default=())


class Code(IntEnum):
    OK = 0
    NO = 1
    USAGE = 2
    DAMAGED = 3
    FAILED = 4
    WOULD_OVERWRITE = 5


@contextmanager
def hiding_passwords(arguments: Iterable[str]) -> Iterator[None]:
    """Masks the passwords of any URL among `arguments`, also one that was put in the wrong place."""
    hidden = []
    for argument in arguments:
        for match in (match for pattern in _PASSWORDS for match in re.finditer(pattern, argument)):
            # With its delimiter, so that a password like "users" leaves other text alone.
            before, after = ("", "@") if match[0].endswith("@") else ("=", "")
            spellings = dict.fromkeys((match[1], repr(match[1])[1:-1], match[1].replace("//", "/")))
            hidden += [(before + text + after, f"{before}***{after}") for text in spellings]
    token = _hidden.set(tuple(hidden))
    try:
        yield
    finally:
        _hidden.reset(token)


def _masked(text: str) -> str:
    for password, mask in _hidden.get():
        text = text.replace(password, mask)
    return text


def _printable(text: str) -> str:
    """Names come from files, and must not break a line or steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], _masked(text))


def show(line: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"  # on Windows, a pipe's lacks most scripts
    _echo(_printable(line).encode(encoding, "backslashreplace").decode(encoding))


def _echo(content: str | bytes) -> None:
    try:
        typer.echo(content)
    except BrokenPipeError:  # as with `| head`: the exit code is still the command's answer
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def complain(message: str) -> None:
    typer.echo(f"kv-ckpt: {_printable(message)}", err=True)


def show_json(report: object) -> None:
    def clean(item: object) -> object:
        if isinstance(item, dict):
            return {key: clean(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return [clean(value) for value in item]
        return _masked(item).encode(errors="backslashreplace").decode() if isinstance(item, str) else item

    _echo(msgspec.json.format(msgspec.json.encode(clean(report)), indent=2))


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Iterable[str] = ()) -> None:
    """Aligns columns, those named in `right` to the right. No cell is ever cut, so that it can be copied."""
    lines = [
        list(header),
        *(["-" if cell is None else _printable(str(cell)) for cell in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligners = [str.rjust if name in right else str.ljust for name in header]
    for line in lines:
        cells = (align(cell, width) for align, cell, width in zip(aligners, line, widths, strict=True))
        show("  ".join(cells).rstrip())


def size_of(nbytes: int) -> str:
    power = min((len(str(nbytes)) - 1) // 3, 4)
    return f"{nbytes / 1000**power:.1f} {'kMGT'[power - 1]}B" if power else f"{nbytes} B"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextmanager
def progress_bar(label: str, total: int | None) -> Iterator[Callable[[int], object]]:
    """Gives a function that advances a bar on standard error, which is drawn only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda amount: None
        return
    from rich import console, progress  # slow to import

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn() if total is None else progress.TimeRemainingColumn(),
    )
    terminal = console.Console(stderr=True)
    with progress.Progress(*columns, console=terminal, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(_printable(label), total=total)
        yield lambda amount: bar.advance(task, amount)
