"""A `Checkpoint` over the tables that any of the readers has found."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from keras_kv_ckpt.checkpoint.base import Checkpoint, Share, TableInfo
from keras_kv_ckpt.checkpoint.compare import Grouped
from keras_kv_ckpt.checkpoint.shard import Layout
from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.formats import join
from keras_kv_ckpt.formats.arrays import Part
from keras_kv_ckpt.formats.duplicates import count_distinct, keys_of, require_unique
from keras_kv_ckpt.formats.hints import Spelling
from keras_kv_ckpt.formats.slots import initial_value
from keras_kv_ckpt.formats.table import Layers, Table, Tables, parts_of
from keras_kv_ckpt.table.rows import Keys, Rows, chunk_rows


class Unjoined(NamedTuple):
    """A share of a table, for a reader that can join by key itself and so needs no sorting.

    Attributes:
        keys: Those of `rows`, which are much quicker to read.
        slots: The slots that do not come with `rows`, as values. They may lack keys, or have others.
    """

    keys: Iterator[Keys]
    rows: Iterator[Rows]
    slots: Mapping[str, Iterator[Rows]]


class ForeignTables(Mapping[str, TableInfo]):
    """Tables by any spelling of their names. One that cannot be read is listed, and raises when looked at."""

    def __init__(self, tables: Tables, spelling: Spelling) -> None:
        self._tables, self._spelling = tables, spelling
        self._by_spelling = {spelling(name): name for name in tables}
        self._infos: dict[str, TableInfo] = {}

    def listed_name(self, name: str) -> str | None:
        return name if name in self._tables else self._by_spelling.get(self._spelling(name))

    def saved(self, name: str) -> Table:
        if (listed := self.listed_name(name)) is None:
            raise KeyError(name)
        if isinstance(table := self._tables[listed], CheckpointError):
            raise table
        return table

    def readable(self) -> dict[str, Table]:
        return {name: table for name, table in self._tables.items() if isinstance(table, Table)}

    def __getitem__(self, name: str) -> TableInfo:
        if name not in self._infos:
            table = self.saved(name)
            parts = list(parts_of(table.rows))
            rows = count_distinct(parts) if len(table.rows) > 1 else sum(part.size for part in parts)
            slots = (*table.inline_slots, *table.slots)
            self._infos[name] = TableInfo(rows, table.dim, slots, table.mask_zero)
        return self._infos[name]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.listed_name(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def __repr__(self) -> str:
        return repr({name: self[name] if name in self.readable() else self._tables[name] for name in self})


class ForeignCheckpoint(Checkpoint):
    """Another system's tables, as `open_checkpoint` returns them.

    Their files say nothing of owners that could be trusted, so every worker scans them all.
    """

    tables: ForeignTables

    def __init__(
        self, path: str, format: str, step: int | None, tables: Tables, spelling: Spelling = str
    ) -> None:
        self.path, self.format, self.step, self.metadata = path, format, step, {}
        self.tables = ForeignTables(tables, spelling)
        if tables and not self.tables.readable():
            self.tables.saved(next(iter(tables)))

    @property
    def parts(self) -> list[Part]:
        """Those of the tables that can be read."""
        return [part for table in self.tables.readable().values() for part in table.parts]

    @property
    def nbytes(self) -> int:
        """The bytes of the keys, rows and slots of the tables that can be read."""
        return sum(part.nbytes for part in self.parts)

    def read_share(
        self, name: str, share: Share, initial: Mapping[str, float] | None = None
    ) -> Iterator[Rows]:
        """`initial` has each slot's value for keys that the slot lacks, where Keras's default is not it."""
        table = self._checked(name)
        if join.is_aligned(table):
            require_unique(table.rows[0], share)
            yield from join.read_ahead(join.read_aligned(table, share))
        else:
            with join.joined(table, share, _initial_values(table, initial)) as rows:
                yield from rows.chunks()

    def read_unjoined(self, name: str, share: Share) -> Unjoined | None:
        """`None` if the table has increments, which only sorting can merge."""
        table = self._checked(name)
        if table.has_increments:
            return None

        def read(layers: Layers, slots: tuple[str, ...] = ()) -> Iterator[Rows]:
            require_unique(layers[0], share)
            yield from join.read_variable(layers, Layout(table.dim, slots), share)

        keys = keys_of(table.rows[0], share)
        if join.is_aligned(table):
            return Unjoined(keys, self.read_share(name, share), {})
        slots = {slot: read(layers) for slot, layers in table.slots.items()}
        return Unjoined(keys, read(table.rows, table.inline_slots), slots)

    def read_waiting(self, name: str, share: Share) -> Iterator[Rows]:
        self.table(name)
        if any(part.size for part in self.tables.saved(name).waiting):
            yield from filter(len, join.read_waiting(self._checked(name), share))

    @contextmanager
    def grouped(self, name: str) -> Iterator[Grouped]:
        """The table's rows by bucket, as joining its slots leaves them anyway."""
        table, info = self._checked(name), self.table(name)
        with join.joined(table, Share(), _initial_values(table), join.is_aligned(table)) as rows:
            yield Grouped(rows.read, Layout.of(info, "rows"), info.rows)

    def verify(self, progress: Callable[[int], object] | None = None) -> int:
        """Reads every table, and raises at a failed checksum, a wrong size or a duplicate key.

        Args:
            progress: Called with the number of bytes in each chunk that has been read.

        Returns:
            `nbytes`.
        """
        for name in self.tables:
            table = self._checked(name)
            distinct = [table.rows] if join.is_aligned(table) else table.variables
            for layer in (layer for layers in (*distinct, [table.waiting]) for layer in layers):
                require_unique(layer, Share())
            size = chunk_rows(table.dim, len(table.inline_slots))
            for part in table.parts:
                done = reported = 0
                for rows in part.read_rows(size):
                    done += len(rows)
                    if progress is not None:
                        progress(part.nbytes * done // part.size - reported)
                    reported = part.nbytes * done // part.size
        return self.nbytes

    def _checked(self, name: str) -> Table:
        table = self.tables.saved(name)
        table.check()
        return table


def saved_name(checkpoint: Checkpoint, name: str) -> str | None:
    """The name under which `checkpoint` lists the table `name`, or `None` if it has no such table."""
    if isinstance(checkpoint, ForeignCheckpoint):
        return checkpoint.tables.listed_name(name)
    return name if name in checkpoint.tables else None


def listed_names(checkpoint: Checkpoint, tables: Iterable[str] | None) -> list[str]:
    """The listed name of each of `tables`, once, or of all tables. Each must be there, and be readable."""
    wanted = [tables] if isinstance(tables, str) else list(checkpoint.tables if tables is None else tables)
    for name in wanted:
        checkpoint.table(name)
    return list(dict.fromkeys(saved_name(checkpoint, name) or name for name in wanted))


def read_filled(
    checkpoint: Checkpoint, name: str, share: Share, initial: Mapping[str, float]
) -> Iterator[Rows]:
    """Like `checkpoint.read`, but keys that a saved slot lacks get that slot's value in `initial`."""
    checkpoint.table(name)
    if isinstance(checkpoint, ForeignCheckpoint):
        return filter(len, checkpoint.read_share(name, share, initial))
    return filter(len, checkpoint.read_share(name, share))


def _initial_values(table: Table, initial: Mapping[str, float] | None = None) -> dict[str, float]:
    return {slot: (initial or {}).get(slot, initial_value(slot)) for slot in table.slots}
