import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from keras_kv_ckpt.table import rules
from keras_kv_ckpt.table.initial import initial_rows
from keras_kv_ckpt.table.keys import buckets_of
from keras_kv_ckpt.table.table import KvTable

EDGES = [-(2**63), -2, -1, 0, 2**63 - 1]
key_lists = st.lists(st.integers(0, 60) | st.sampled_from(EDGES), max_size=40)


def as_dict(chunks):
    return {
        int(key): (chunk.values[i].tolist(), int(chunk.counts[i]), int(chunk.ages[i]))
        for chunk in chunks
        for i, key in enumerate(chunk.keys)
    }


class TableAgainstDict(RuleBasedStateMachine):
    """Values are small integers, so that float sums are exact."""

    @initialize(dim=st.sampled_from([1, 3, 16, 31]), min_count=st.sampled_from([1, 3]))
    def create(self, dim, min_count):
        self.pool = np.random.default_rng(0).integers(-9, 9, (64, dim)).astype("float32")
        self.table = KvTable(dim, pool=self.pool, min_count=min_count, ttl_steps=3)
        self.rows, self.counts, self.updated, self.clock = {}, {}, {}, 0
        self.snapshot, self.saved, self.mark = None, {}, None
        self.batch = []

    def row(self, key):
        return self.rows.get(key, initial_rows(np.array([key]), self.pool)[0])

    def expected(self):
        return {k: (v.tolist(), self.counts[k], self.clock - self.updated[k]) for k, v in self.rows.items()}

    def forget(self, keys):
        for key in keys:
            for known in (self.rows, self.counts, self.updated):
                known.pop(key, None)

    @rule(keys=key_lists)
    def update(self, keys):
        self.table.update(keys, np.ones((len(keys), self.table.dim)), rules.sgd(1.0))
        self.clock += 1
        for key in set(keys):
            self.counts[key] = self.counts.get(key, 0) + keys.count(key)
            self.updated[key] = self.clock
            if key in self.rows or self.counts[key] >= self.table.min_count:
                self.rows[key] = self.row(key) - keys.count(key)

    @rule(keys=key_lists)
    def look_up_batch(self, keys):
        self.batch = keys
        assert self.table.gather(np.array(keys, "int64")).tolist() == [self.row(key).tolist() for key in keys]

    @rule(reverse=st.booleans())
    def update_batch(self, reverse):
        """The rows that its lookup found may be gone, reused, or those of other ids."""
        self.update(self.batch[::-1] if reverse else self.batch)

    @rule(keys=key_lists)
    def upsert(self, keys):
        values = np.arange(len(keys) * self.table.dim, dtype="float32").reshape(-1, self.table.dim)
        self.table.upsert(keys, values)
        for key, value in zip(keys, values, strict=True):
            self.rows[key], self.updated[key] = value, self.clock
            self.counts.setdefault(key, 0)

    @rule(keys=key_lists)
    def remove(self, keys):
        assert self.table.remove(keys) == len(set(keys) & set(self.rows))
        self.forget(keys)

    @rule()
    def evict(self):
        old = [key for key, clock in self.updated.items() if self.clock - clock > 3]
        assert self.table.evict() == len(set(old) & set(self.rows))
        self.forget(old)

    @rule(keys=key_lists)
    def read(self, keys):
        assert self.table.lookup(keys).tolist() == [self.row(key).tolist() for key in keys]
        assert self.table.contains(keys).tolist() == [key in self.rows for key in keys]
        assert self.table.counts(keys).tolist() == [self.counts.get(key, 0) for key in keys]

    @precondition(lambda self: self.snapshot is None)
    @rule()
    def open_snapshot(self):
        self.snapshot, self.at_snapshot = self.table.snapshot(self.mark), self.expected()

    @precondition(lambda self: self.snapshot is not None)
    @rule(commit=st.booleans())
    def read_snapshot(self, commit):
        with self.snapshot as snapshot:
            section = snapshot.sections["rows"]
            chunk = section.read(0, section.bucket_starts[-1])
            removed = set(section.removed.tolist())
        assert (np.diff(buckets_of(chunk.keys)) >= 0).all()
        assert not removed & set(chunk.keys.tolist())
        state = {}
        if not section.whole:
            elapsed = snapshot.clock - self.saved_clock
            state = {k: (v, n, age + elapsed) for k, (v, n, age) in self.saved.items() if k not in removed}
        state |= as_dict([chunk])
        assert state == self.at_snapshot
        if commit:
            self.saved, self.saved_clock, self.mark = state, snapshot.clock, snapshot.mark
        self.snapshot = None

    @invariant()
    def agrees(self):
        assert as_dict(self.table.items()) == self.expected()
        assert sorted(self.table.keys()) == sorted(self.rows)
        assert len(self.table) == len(self.rows)


TestTableAgainstDict = TableAgainstDict.TestCase
TestTableAgainstDict.settings = settings(max_examples=60, stateful_step_count=40)
