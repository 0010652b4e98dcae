"""What the caller says of files that do not describe themselves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from keras_kv_ckpt.errors import whole_number
from keras_kv_ckpt.formats.arrays import KEY_DTYPES, VALUE_DTYPES
from keras_kv_ckpt.table.rows import MAX_DIM

Dim = int | Mapping[str, int] | None
Dtype = str | Mapping[str, str] | None
Spelling = Callable[[str], str]
"""Reduces the ways to write a table's name to one. File names are never decoded: that is ambiguous."""


@dataclass(frozen=True)
class Hints:
    """Each is one value for all tables, a value by table, or `None`."""

    dim: Dim = None
    key_dtype: Dtype = None
    value_dtype: Dtype = None

    def __post_init__(self) -> None:
        for dim in _values(self.dim):
            whole_number("dim", dim, maximum=MAX_DIM)
        for argument, allowed in (("key_dtype", KEY_DTYPES), ("value_dtype", VALUE_DTYPES)):
            for dtype in _values(getattr(self, argument)):
                if not isinstance(dtype, str) or dtype not in allowed:
                    raise ValueError(f"`{argument}` must be one of {allowed}. Received: {argument}={dtype!r}")

    @property
    def named_tables(self) -> list[str]:
        return [name for hint in vars(self).values() if isinstance(hint, Mapping) for name in hint]

    def of(self, table: str, spelling: Spelling) -> tuple[int | None, str | None, str | None]:
        """The dim, the keys' dtype and the values' dtype given for `table`."""

        def pick(hint: Any) -> Any:
            if not isinstance(hint, Mapping):
                return hint
            return next((value for name, value in hint.items() if spelling(name) == spelling(table)), None)

        dim = pick(self.dim)
        return None if dim is None else int(dim), pick(self.key_dtype), pick(self.value_dtype)


def _values(hint: object) -> list[object]:
    return list(hint.values()) if isinstance(hint, Mapping) else [] if hint is None else [hint]
