"""Goes through any checkpoint bucket by bucket, which lets two be compared in bounded memory."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from keras_kv_ckpt.checkpoint.base import Checkpoint, Share
from keras_kv_ckpt.checkpoint.chain import read_rows
from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
from keras_kv_ckpt.checkpoint.shard import Layout
from keras_kv_ckpt.checkpoint.spill import WINDOW_BYTES, Spill, first_repeat, stable_order
from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.table.keys import BUCKETS, hashes_of, windows
from keras_kv_ckpt.table.rows import Keys, Mask, Rows, Section


class Grouped(NamedTuple):
    """A section of a table. `read` gives the rows of a run of buckets, in bucket order."""

    read: Callable[[range], Rows]
    layout: Layout
    rows: int

    @property
    def nbytes(self) -> int:
        return self.rows * self.layout.row_bytes


@runtime_checkable
class _GroupsItself(Protocol):
    """A checkpoint that has to sort its rows anyway, to join their slots. It sorts as a `Spill` does."""

    def grouped(self, name: str) -> AbstractContextManager[Grouped]: ...


class Difference(NamedTuple):
    """A chunk of the difference between two tables. Rows are those of the newer one."""

    added: Rows
    changed: Rows
    removed: Keys


@contextmanager
def grouped(source: Checkpoint, name: str, section: Section = "rows") -> Iterator[Grouped]:
    """Our own checkpoints are in bucket order already. Others are sorted first."""
    layout = Layout.of(source.table(name), section)
    if isinstance(source, NativeCheckpoint):
        base, *increments = source.links(name, section)
        links = [base, *(replace(link, threads=1) for link in increments)]  # each read of them is tiny

        def read_native(buckets: range) -> Rows:
            rows = Rows.concatenate([layout.empty(0), *read_rows(links, buckets)])
            return rows if len(links) == 1 else rows[stable_order(hashes_of(rows.keys))]

        yield Grouped(read_native, layout, source.manifest.tables[name].section(section).total)
        return

    def read_foreign(buckets: range) -> Rows:
        rows = layout.conform(foreign.read(buckets))
        if (key := first_repeat(rows.keys)) is not None:
            raise CheckpointError(f"{source.path} has key {key} more than once in table {name!r}.")
        return rows

    with ExitStack() as stack:
        if section == "rows" and isinstance(source, _GroupsItself):
            foreign = stack.enter_context(source.grouped(name))
        else:
            read = {"rows": source.read_share, "waiting": source.read_waiting}.get(section)
            spill = stack.enter_context(Spill(read(name, Share()) if read else (), layout))
            foreign = Grouped(spill.read, layout, spill.rows)
        yield foreign._replace(read=read_foreign)


def differences(new: Checkpoint, old: Checkpoint, name: str) -> Iterator[Difference]:
    """Yields how the table `name` of `new` differs from that of `old`, whatever their formats.

    A row has changed if a bit of its values has, or of a slot that both checkpoints have. A table that one
    of them lacks counts as empty there.
    """
    if name not in old.tables:
        yield from (Difference(rows, rows[:0], rows.keys[:0]) for rows in new.read(name))
    elif name not in new.tables:
        nothing = Layout.of(old.table(name), "rows").empty(0)
        yield from (Difference(nothing, nothing, rows.keys) for rows in old.read(name))
    else:
        with grouped(new, name) as after, grouped(old, name) as before:
            for buckets in windows(range(BUCKETS), max(after.nbytes, before.nbytes), WINDOW_BYTES):
                difference = _compare(after.read(buckets), before.read(buckets))
                if len(difference.added) or len(difference.changed) or len(difference.removed):
                    yield difference


def _compare(new: Rows, old: Rows) -> Difference:
    _, in_new, in_old = np.intersect1d(new.keys, old.keys, assume_unique=True, return_indices=True)
    changed = in_new[_differ(new[in_new], old[in_old])]
    return Difference(new[np.delete(np.arange(len(new)), in_new)], new[changed], np.delete(old.keys, in_old))


def _differ(new: Rows, old: Rows) -> Mask:
    if new.values.shape != old.values.shape:
        return np.ones(len(new), bool)
    pairs = [(new.values, old.values), *((new.slots[s], old.slots[s]) for s in new.slots if s in old.slots)]
    return np.asarray(
        np.any([(a.view(np.uint32) != b.view(np.uint32)).any(axis=1) for a, b in pairs], axis=0)
    )
