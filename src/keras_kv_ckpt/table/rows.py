"""The one record that flows between tables, checkpoints, converters and publishers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.int64]
Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]

Section = Literal["rows", "waiting", "pending"]
SECTIONS: tuple[Section, ...] = ("rows", "waiting", "pending")
"""A table's state: its rows; keys still short of `min_count` (no values); and gradients that
`gradient_accumulation_steps` has summed but not yet applied. Only the first has slots."""

CHUNK_BYTES = 4 << 20
MAX_DIM = 1 << 16


def chunk_rows(dim: int, slots: int = 0) -> int:
    """How many rows make a chunk of about `CHUNK_BYTES`."""
    return max(1, CHUNK_BYTES // (24 + 4 * dim * (1 + slots)))


@dataclass(frozen=True, eq=False)
class Rows:
    """A chunk of a table: `values[i]` and `slots[name][i]` belong to `keys[i]`.

    Attributes:
        keys: int64, `(n,)`.
        values: float32, `(n, dim)`.
        slots: The optimizer's state by Keras's slot name, each like `values`.
        counts: Occurrences in training batches, or `None` if the source has none.
        ages: Updates of the table since the row's last one, or `None` if the source has none.
    """

    keys: Keys
    values: Floats
    slots: Mapping[str, Floats] = field(default_factory=dict)
    counts: Ints | None = None
    ages: Ints | None = None

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, which: slice | NDArray[Any]) -> "Rows":
        return Rows(
            self.keys[which],
            self.values[which],
            {name: slot[which] for name, slot in self.slots.items()},
            None if self.counts is None else self.counts[which],
            None if self.ages is None else self.ages[which],
        )

    @staticmethod
    def empty(size: int, dim: int, slots: Sequence[str] = ()) -> "Rows":
        """Uninitialised room for `size` rows, with counts and ages."""
        return Rows(
            np.empty(size, np.int64),
            np.empty((size, dim), np.float32),
            {name: np.empty((size, dim), np.float32) for name in slots},
            np.empty(size, np.int64),
            np.empty(size, np.int64),
        )

    @staticmethod
    def concatenate(chunks: Sequence["Rows"]) -> "Rows":
        """Joins one or more chunks of the same table."""
        counts = [chunk.counts for chunk in chunks if chunk.counts is not None]
        ages = [chunk.ages for chunk in chunks if chunk.ages is not None]
        return Rows(
            np.concatenate([chunk.keys for chunk in chunks]),
            np.concatenate([chunk.values for chunk in chunks]),
            {name: np.concatenate([chunk.slots[name] for chunk in chunks]) for name in chunks[0].slots},
            np.concatenate(counts) if len(counts) == len(chunks) else None,
            np.concatenate(ages) if len(ages) == len(chunks) else None,
        )
