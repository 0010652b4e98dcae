"""Errors that callers may want to catch, and checks of arguments."""

import numbers


class CheckpointError(Exception):
    """A checkpoint is missing, damaged, or does not fit the model. The message names the file and cause."""


class DamagedCheckpointError(CheckpointError):
    """A file of a checkpoint is missing, cut or changed. An earlier checkpoint may still be whole."""


def missing_extra(extra: str, package: str) -> str:
    """What to tell a user who lacks `package`, which the optional dependencies `extra` bring."""
    return f'This needs {package}. In a clone of keras-kv-ckpt, run: pip install ".[{extra}]"'


def whole_number(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> int:
    """Returns the argument `name` as an `int`, or raises with what is allowed."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= minimum and (maximum is None or number <= maximum):
            return number
    allowed = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum:,}"
    raise ValueError(f"`{name}` must be an integer {allowed}. Received: {name}={value!r}")
