"""The hash table that users and the layer call."""

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from keras_kv_ckpt.errors import whole_number
from keras_kv_ckpt.table import eviction, parallel, rules
from keras_kv_ckpt.table.aligned import aligned_empty
from keras_kv_ckpt.table.gradient import Distinct, Gradient
from keras_kv_ckpt.table.kernels import update
from keras_kv_ckpt.table.kernels.layout import COUNT, FREE, KEY, UPDATED
from keras_kv_ckpt.table.keys import as_keys, owners_of
from keras_kv_ckpt.table.memory import for_kernels
from keras_kv_ckpt.table.rows import MAX_DIM, Floats, Ints, Keys, Mask, Rows
from keras_kv_ckpt.table.state import TableState
from keras_kv_ckpt.table.store import Store

Result = TypeVar("Result")

_BLOCK_VALUES = 256  # per array that a row rule works on at a time
_ADD = rules.sgd(learning_rate=-1.0)


class KvTable(TableState):
    """Rows of float32 by key. Any thread may call it, also during training.

    ```python
    table = layer.table
    table.upsert([7, -1], np.ones((2, table.dim)))
    table.lookup([7, 8])  # the row of 7, and the initial row of 8
    ```

    Keys are integers or strings, of any shape. The arguments are those of `KvEmbedding`, and `pool`
    holds the values that initial rows are made of (zeros by default).
    """

    def __init__(
        self,
        dim: int,
        *,
        pool: Floats | None = None,
        mask_zero: bool = False,
        min_count: int = 1,
        ttl_steps: int | None = None,
        min_norm: float | None = None,
        max_rows: int | None = None,
    ) -> None:
        dim = whole_number("dim", dim, maximum=MAX_DIM)
        if min_norm is not None and not (isinstance(min_norm, numbers.Real) and 0 < min_norm < math.inf):
            raise ValueError(f"`min_norm` must be a positive number or None. Received: min_norm={min_norm!r}")
        self.min_count = whole_number("min_count", min_count)
        self.ttl_steps = None if ttl_steps is None else whole_number("ttl_steps", ttl_steps)
        self.min_norm = None if min_norm is None else float(min_norm)
        max_rows = None if max_rows is None else whole_number("max_rows", max_rows)
        super().__init__(np.zeros((1, dim), np.float32), mask_zero, max_rows)
        if pool is not None:
            self.pool = pool
        self._last_found = np.empty(0, np.int64)

    def __len__(self) -> int:
        return len(self._stores["rows"])

    def __repr__(self) -> str:
        return f"<KvTable dim={self.dim}, rows={len(self):,}, bytes={self.nbytes:,}>"

    @property
    def nbytes(self) -> int:
        """The memory in use: rows, slots, counts, waiting keys and the index."""
        with self._lock:
            return sum(store.nbytes for store in self._stores.values())

    def keys(self) -> Keys:
        """The keys that have a row, in no particular order."""
        with self._lock:
            self.check_usable()
            meta = self._stores["rows"].meta
            return (
                np.array(meta[:, KEY])
                if len(meta) == len(self)
                else meta[:, KEY].compress(meta[:, COUNT] != FREE)
            )

    def items(self) -> Iterator[Rows]:
        """Yields copies of the rows, with their slots, counts and ages, in chunks of a few megabytes."""
        return self.chunks("rows")

    def contains(self, keys: ArrayLike) -> Mask:
        """Whether each key has a row."""
        flat, shape = self._flatten(keys)
        with self._lock:
            self.check_usable()
            return (self._stores["rows"].find(flat) >= 0).reshape(shape)

    def counts(self, keys: ArrayLike) -> Ints:
        """How often each key has occurred in training, whether or not it has a row yet."""
        flat, shape = self._flatten(keys)
        with self._lock:
            self.check_usable()
            return (self._stores["rows"].counts(flat) + self._stores["waiting"].counts(flat)).reshape(shape)

    def lookup(self, keys: ArrayLike) -> Floats:
        """The row of each key, or its initial row if it has none. Changes nothing."""
        flat, shape = self._flatten(keys)
        if self.num_workers > 1 and not self._owns(flat).all():
            raise ValueError(
                f"Some of these keys belong to other workers than {self.worker}, whose share this table "
                "is. To get any key's row, call the layer, on all workers at once."
            )
        out = aligned_empty((len(flat), self.dim))
        self._gather(flat, None, out)
        return out.reshape(*shape, self.dim)

    def upsert(self, keys: ArrayLike, values: ArrayLike) -> None:
        """Sets rows, which count as just updated. Keys that had a row keep their slots and counts.

        On several workers, each takes the keys that it owns, so give all workers all rows.
        """
        flat, shape = self._flatten(keys)
        rows = np.asarray(values, np.float32)
        if rows.shape != (*shape, self.dim):
            raise ValueError(f"Expected `values` of shape {(*shape, self.dim)}. Received: {rows.shape}")
        if not np.isfinite(rows).all():
            raise ValueError("`values` holds NaN or infinity, and no checkpoint would accept such rows.")
        self.check_usable()
        chunk = Rows(flat, rows.reshape(-1, self.dim))
        self.load(chunk if self.num_workers == 1 else chunk[self._owns(flat)])

    def remove(self, keys: ArrayLike) -> int:
        """Forgets keys, with their slots and counts. Returns how many had a row."""
        flat, _ = self._flatten(keys)
        with self._lock:
            self.check_usable()
            self.unload(flat, "waiting")
            self.unload(flat, "pending")
            return self.unload(flat, "rows")

    def evict(self) -> int:
        """Drops what `ttl_steps` and `min_norm` rule out. Returns how many rows that was."""
        with self._lock:
            self.check_usable()
            updated_before = None if self.ttl_steps is None else self.clock - self.ttl_steps
            eviction.evict(self._stores["waiting"], updated_before, None)
            return eviction.evict(self._stores["rows"], updated_before, self.min_norm)

    def gather(self, ids: Keys) -> Floats:
        """`lookup` for a batch, as a contiguous vector of int64. Its update reuses the searching."""
        out = aligned_empty((len(ids), self.dim))
        self._last_found = self._gather(ids, None, out)
        return out

    def gather_sums(self, ids: Keys, bags: Ints, size: int) -> Floats:
        """`size` sums of rows: that of `ids[i]` goes to sum `bags[i]`."""
        if len(bags) != len(ids) or (len(bags) and not 0 <= bags.min() <= bags.max() < size):
            raise ValueError(f"Each of the {len(ids)} ids must belong to one of the {size} lists")
        sums = aligned_empty((size, self.dim))
        sums.fill(0)
        self._last_found = self._gather(ids, bags, sums)
        return sums

    def _gather(self, keys: Keys, bags: Ints | None, out: Floats) -> Ints:
        with self._lock:
            self.check_usable()
            return self._stores["rows"].gather(keys, self.mask_zero, bags, out)

    def gradient(self, ids: Keys, rows: Floats, sources: Ints | None = None) -> Gradient:
        """Groups by key the gradient `rows[i]`, or `rows[sources[i]]`, of each `ids[i]`."""
        if rows.shape[1:] != (self.dim,) or len(rows if sources is None else sources) != len(ids):
            raise ValueError(f"Expected a gradient of shape {(len(ids), self.dim)}. Received: {rows.shape}")
        if sources is not None and len(sources) and not 0 <= sources.min() <= sources.max() < len(rows):
            raise ValueError(f"A gradient refers to rows beyond the {len(rows)} that it has")
        found = self._last_found
        gradient = Gradient.of(Distinct.of(ids, found if len(found) == len(ids) else None), rows, sources)
        if self.mask_zero and not gradient.keys.all():
            return gradient.select(gradient.keys != 0)
        return gradient

    def update(self, keys: ArrayLike, gradients: ArrayLike, step: rules.Step) -> None:
        """One training step, for use without Keras."""
        flat, _ = self._flatten(keys)
        self.apply(self.gradient(flat, for_kernels(gradients, np.float32).reshape(-1, self.dim)), step)

    def apply(self, gradient: Gradient, step: rules.Step) -> None:
        """Ticks the clock, admits new keys, updates rows, and keeps within `max_rows`."""
        with self._lock:
            self.check_usable()
            self.set_slots(step.slots)
            self.clock += 1
            if self.min_count > 1 or len(self._stores["waiting"]):  # from a run with a higher one
                gradient = self._admit(gradient)
            self._run(self._stores["rows"], gradient, step)
            self._trim()

    def accumulate(self, gradient: Gradient) -> None:
        """Adds to the pending gradient, which checkpoints keep."""
        with self._lock:
            self._run(self._stores["pending"], gradient._replace(guesses=None), _ADD)

    def take_pending(self) -> Gradient:
        with self._lock:
            store = self._stores["pending"]
            pending = store.read(store.live_rows(), self.clock)
            if self._snapshot is None:
                store.clear()
            else:
                self._stores["pending"] = self._new_store("pending")
        assert pending.counts is not None
        return Gradient.summed(pending.keys, pending.counts, pending.values)

    def _run(self, store: Store, gradient: Gradient, step: rules.Step) -> None:
        rows = store.open_rows(gradient.keys, gradient.guesses)
        rule = self.clock, step.rule, step.packed(), step.order

        def run(start: int, stop: int) -> None:
            part, block = slice(start, stop), aligned_empty((5, max(_BLOCK_VALUES // self.dim, 1), self.dim))
            sums = (
                gradient.counts[part],
                gradient.starts[part],
                gradient.stops[part],
                gradient.order,
                gradient.rows,
            )
            update.apply_rule(store.records.columns, rows[part], *sums, *rule, block, block.reshape(5, -1))

        parallel.in_ranges(run, len(rows), self.dim * (3 + len(store.slots)))

    def _admit(self, gradient: Gradient) -> Gradient:
        """Counts the keys that have no row, and leaves out those that must wait on."""
        rows = self._stores["rows"].find(gradient.keys)
        waiting, admitted = self._stores["waiting"], rows >= 0
        if admitted.all():
            return gradient
        new = np.flatnonzero(~admitted)
        places = waiting.open_rows(gradient.keys[new])
        totals = gradient.counts.copy()
        totals[new] += waiting.meta[places, COUNT]
        waiting.meta[places, COUNT], waiting.meta[places, UPDATED] = totals[new], self.clock
        admitted[new] = totals[new] >= self.min_count
        waiting.remove_rows(places[admitted[new]])
        return gradient._replace(counts=totals, guesses=rows).select(admitted)

    def _owns(self, keys: Keys) -> Mask:
        return np.asarray(owners_of(keys, self.num_workers) == self.worker)

    def _flatten(self, ids: ArrayLike) -> tuple[Keys, tuple[int, ...]]:
        keys = as_keys(ids, self.mask_zero)
        return for_kernels(keys.reshape(-1), np.int64), keys.shape


def each_table(
    function: Callable[[int], Result], tables: Sequence[KvTable], sizes: Sequence[int]
) -> list[Result]:
    """`function(i)` for each table, which has `sizes[i]` ids: tables side by side, unless one dominates."""
    if len(tables) == 1:
        return [function(0)]
    costs = [parallel.cost(size, table.dim) for table, size in zip(tables, sizes, strict=True)]
    worth_sharing = max(costs) * parallel.threads() <= 1.3 * sum(costs)
    return parallel.each(function, range(len(tables)), sum(costs) if worth_sharing else 0)
