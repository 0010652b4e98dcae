"""What every checkpoint offers, ours or another system's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from keras_kv_ckpt.errors import CheckpointError, whole_number
from keras_kv_ckpt.table.keys import BUCKETS, owners_of
from keras_kv_ckpt.table.rows import Floats, Keys, Mask, Rows

Partition = Literal["hash", "mod"] | Callable[[Keys], Mask]


@dataclass(frozen=True)
class TableInfo:
    """The size of a saved table, and the names of its optimizer slots."""

    rows: int
    dim: int
    slots: tuple[str, ...] = ()
    mask_zero: bool = False


class Changes(NamedTuple):
    """A chunk of what happened to a table: rows that were added or updated, and keys that were removed."""

    rows: Rows
    removed: Keys


@dataclass(frozen=True)
class Share:
    """The keys that one worker reads."""

    worker: int = 0
    num_workers: int = 1
    partition: Partition = "hash"

    def __post_init__(self) -> None:
        whole_number("num_workers", self.num_workers, maximum=BUCKETS)
        whole_number("worker", self.worker, minimum=0, maximum=self.num_workers - 1)
        if not callable(self.partition) and self.partition not in ("hash", "mod"):
            raise ValueError(
                '`partition` must be "hash", "mod" or a function from keys to a mask. '
                f"Received: partition={self.partition!r}"
            )

    @property
    def is_everything(self) -> bool:
        return self.num_workers == 1 and not callable(self.partition)

    def mask(self, keys: Keys) -> Mask:
        if not callable(self.partition):
            owners = (
                owners_of(keys, self.num_workers) if self.partition == "hash" else keys % self.num_workers
            )
            return np.asarray(owners == self.worker)
        mask = np.asarray(self.partition(keys))
        if mask.dtype != bool or mask.shape != keys.shape:
            raise ValueError(
                f"`partition` must return one boolean per key. It returned {mask.dtype} of shape "
                f"{mask.shape} for {len(keys)} keys."
            )
        return mask

    def select(self, rows: Rows) -> Rows:
        return rows if self.is_everything else rows[self.mask(rows.keys)]


class Checkpoint(ABC):
    """Saved tables, read in bounded chunks.

    ```python
    checkpoint = kv.open_checkpoint("ckpt")
    for rows in checkpoint.read("users", worker=0, num_workers=8):
        print(rows.keys, rows.values, rows.slots)
    ```

    Attributes:
        path: Where it is.
        format: The name of its format.
        step: The number of training steps before it, if the files say.
        metadata: What the user saved with it.
        tables: A `TableInfo` for each table's name.
    """

    path: str
    format: str
    step: int | None
    metadata: Mapping[str, Any]
    tables: Mapping[str, TableInfo]

    def read(
        self, name: str, worker: int = 0, num_workers: int = 1, partition: Partition = "hash"
    ) -> Iterator[Rows]:
        """Yields each row of the table `name` that belongs to `worker` once, in chunks.

        Args:
            name: A key of `tables`.
            worker: Whose share to read, from 0.
            num_workers: How many shares there are, whatever the number that saved the table.
            partition: `"hash"` (as in training), `"mod"` (the non-negative `key % num_workers`), or a
                function from an array of keys to a boolean mask.
        """
        self.table(name)
        return (rows for rows in self.read_share(name, Share(worker, num_workers, partition)) if len(rows))

    def changes(self, name: str, since: "Checkpoint", *, exact: bool = True) -> Iterator[Changes]:
        """Yields, in chunks, what turns the table `name` of the checkpoint `since` into this one's.

        ```python
        for rows, removed in checkpoint.changes("users", since=older):
            print(rows.keys, rows.values, removed)
        ```

        No key comes twice. If this is an increment on `since`, the increments are read, and of `since`
        what it takes to tell which removed keys it had. `exact=False` spares that, and `removed` may then
        include keys that came and went in between. Otherwise both tables are read and compared.
        """
        from keras_kv_ckpt.checkpoint.compare import differences  # which builds on this module

        self.table(name)
        if not isinstance(since, Checkpoint):
            raise TypeError(f"`since` must be a checkpoint from `open_checkpoint`. Received: since={since!r}")
        return (
            Changes(Rows.concatenate([added, changed]), removed)
            for added, changed, removed in differences(self, since, name)
        )

    def table(self, name: str) -> TableInfo:
        """`tables[name]`, or a `CheckpointError` that lists the names there are."""
        if name not in self.tables:
            raise CheckpointError(f"{self.path} has no table {name!r}. Its tables: {sorted(self.tables)}")
        return self.tables[name]

    @abstractmethod
    def read_share(self, name: str, share: Share) -> Iterator[Rows]:
        """`read`, once its arguments are checked."""

    def read_waiting(self, name: str, share: Share) -> Iterator[Rows]:
        """Yields the keys that were counted but had no row yet. Their `values` have no columns."""
        return iter(())

    def pool(self, name: str) -> Floats | None:
        """The pool from which the table's unseen keys get their rows, if it was saved."""
        return None

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}, step={self.step}, tables={list(self.tables)}>"
