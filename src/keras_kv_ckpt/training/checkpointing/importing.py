"""Bringing one saved table, of any format, into a layer."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import keras
import numpy as np

from keras_kv_ckpt.checkpoint.base import Checkpoint, Share
from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
from keras_kv_ckpt.checkpoint.parallel import ordered_map
from keras_kv_ckpt.checkpoint.spill import first_repeat
from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.formats.foreign import ForeignCheckpoint, Unjoined, read_filled
from keras_kv_ckpt.formats.slots import rules_behind
from keras_kv_ckpt.table import parallel
from keras_kv_ckpt.table.keys import as_keys
from keras_kv_ckpt.table.rows import Floats, Keys, Rows
from keras_kv_ckpt.training import row_rules
from keras_kv_ckpt.training.checkpointing import optimizers
from keras_kv_ckpt.training.checkpointing.record import Record
from keras_kv_ckpt.training.layer import KvEmbedding

KeyMap = Callable[[Keys], Keys]


class TableImport:
    """`prepare` finds what faults it can while the table is still whole, and `run` loads this worker's share.

    Attributes:
        slots: Those that the table is to have, with their initial values.
        taken_slots: Those that come from the checkpoint.
        pool: The saved pool, if the layer is to take it over.
    """

    def __init__(
        self,
        layer: KvEmbedding,
        compiled: keras.Optimizer | None,
        checkpoint: Checkpoint,
        source: str,
        key_map: KeyMap | None,
        clear: bool,
    ) -> None:
        self.source = source
        self.pool: Floats | None = None
        self._anchor, self._checkpoint, self._key_map, self._clear = (
            layer.embeddings,
            checkpoint,
            key_map,
            clear,
        )
        self._share = Share(self._anchor.workers.index, self._anchor.workers.count)
        self._trainer = row_rules.trainer_of(self._anchor, compiled)
        self.slots: Mapping[str, float] = {} if self._trainer is None else row_rules.slots_of(self._trainer)
        offered = checkpoint.table(source).slots if self._slots_mean_the_same() else ()
        self.taken_slots = [slot for slot in self.slots if slot in offered]

    def prepare(self) -> None:
        if self._clear:
            self.pool = self._checkpoint.pool(self.source)
        else:
            self._anchor.table.check_usable()
        if self._key_map is not None:
            chunks = (rows.keys for read in (self._rows, self._waiting) for rows in read())
            if (key := first_repeat(np.sort(np.concatenate([np.empty(0, np.int64), *chunks])))) is not None:
                raise CheckpointError(
                    f"`key_map` maps several keys of {self.source!r} in {self._checkpoint.path} to {key}."
                )

    def run(self) -> int:
        """Returns how many rows it has loaded."""
        anchor, table = self._anchor, self._anchor.table
        if self._trainer is not None and not self._clear:
            anchor.claim_slots(
                self._trainer, self.slots, has_trained=optimizers.batches_of(self._trainer) > 0
            )
        with table.loading(table.clock, self.slots, clear=self._clear):
            unjoined = self._unjoined()
            count = self._upsert() if unjoined is None else self._load_in_bulk(unjoined)
        for rows in self._waiting():
            rows = rows[~table.contains(rows.keys)]
            table.load(Rows(rows.keys, rows.values, counts=rows.counts), "waiting")
        if self._clear:
            anchor.set_slot_owner(self._trainer)
        return count

    def _upsert(self) -> int:
        table, count = self._anchor.table, 0
        for rows in map(table.without_padding, self._rows()):
            slots = {
                slot: rows.slots[slot] if slot in self.taken_slots else np.full_like(rows.values, initial)
                for slot, initial in table.slots.items()
                if slot in self.taken_slots or not self._clear  # a replaced row keeps no old slot
            }
            self._require_finite(rows.values, *slots.values())
            table.load(Rows(rows.keys, rows.values, slots, rows.counts))
            count += len(rows)
        return count

    def _unjoined(self) -> Unjoined | None:
        if self._clear and self._key_map is None and isinstance(self._checkpoint, ForeignCheckpoint):
            return self._checkpoint.read_unjoined(self.source, self._share)
        return None

    def _load_in_bulk(self, saved: Unjoined) -> int:
        """Fills the empty table with the rows, and lets its index join the slots to them."""
        table = self._anchor.table
        size = sum(int(np.count_nonzero(keys)) if table.mask_zero else len(keys) for keys in saved.keys)
        bulk = table.bulk("rows", size)

        def with_starts() -> Iterator[tuple[int, Rows]]:
            start = 0
            for rows in map(table.without_padding, saved.rows):
                yield start, rows
                start += len(rows)

        def add(chunk: tuple[int, Rows]) -> None:
            start, rows = chunk
            slots = {slot: values for slot, values in rows.slots.items() if slot in self.taken_slots}
            self._require_finite(rows.values, *slots.values())
            bulk.copy_in(start, replace(rows, slots=slots, ages=None))

        def set_slot(slot: str, rows: Rows) -> None:
            found = bulk.set_slot(slot, rows.keys, rows.values)
            self._require_finite(rows.values if found.all() else rows.values[found])

        list(ordered_map(add, with_starts(), parallel.threads()))
        for slot in self.taken_slots:
            list(ordered_map(partial(set_slot, slot), saved.slots.get(slot, ()), parallel.threads()))
        return size

    def _require_finite(self, *arrays: Floats) -> None:
        if not all(np.isfinite(array).all() for array in arrays):
            raise CheckpointError(f"Table {self.source!r} of {self._checkpoint.path} holds NaN or infinity.")

    def _slots_mean_the_same(self) -> bool:
        """SGD and Adam both have a `momentum`, but Adam would take huge steps from that of SGD."""
        if self._trainer is None:
            return False
        rule, saved = row_rules.rule_of(self._trainer).__name__, self._checkpoint
        owner = Record.of(saved).slot_owners.get(self.source) if isinstance(saved, NativeCheckpoint) else None
        return rule in rules_behind(saved.table(self.source).slots) if owner is None else rule == owner.rule

    def _rows(self) -> Iterator[Rows]:
        return self._own(lambda share: read_filled(self._checkpoint, self.source, share, self.slots))

    def _waiting(self) -> Iterator[Rows]:
        if self._anchor.table.min_count == 1:
            return iter(())
        return self._own(lambda share: self._checkpoint.read_waiting(self.source, share))

    def _own(self, read: Callable[[Share], Iterator[Rows]]) -> Iterator[Rows]:
        if self._key_map is None:
            yield from read(self._share)
            return
        for rows in read(Share()):  # any saved key may become one of this worker's
            keys = as_keys(self._key_map(rows.keys.copy()), self._anchor.table.mask_zero)
            if keys.shape != rows.keys.shape:
                raise ValueError(
                    f"`key_map` must return one key for each. It returned {keys.shape} for {len(rows)}."
                )
            yield self._share.select(Rows(keys, rows.values, rows.slots, rows.counts))
