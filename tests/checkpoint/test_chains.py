import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from keras_kv_ckpt import CheckpointError
from keras_kv_ckpt.checkpoint import chain
from keras_kv_ckpt.checkpoint.directory import list_checkpoints, open_native, resume_candidates
from keras_kv_ckpt.checkpoint.increments import MAX_INCREMENTS
from keras_kv_ckpt.checkpoint.load import load_table
from keras_kv_ckpt.checkpoint.writer import Writer
from keras_kv_ckpt.errors import DamagedCheckpointError
from keras_kv_ckpt.table import rules
from tests.checkpoint.helpers import ADAM, DIM, load, new_table, records, save, state, train


def roll_back(writer, table, checkpoint):
    load_table(table, checkpoint, "t", slots=ADAM.slots)
    writer.resume_from(checkpoint, {"t": table})


def changes(new, old):
    chunks = list(new.changes("t", since=old))
    assert {chunk.rows.values.shape[1] for chunk in chunks} <= {DIM}
    return records(chunk.rows for chunk in chunks), sorted(k for c in chunks for k in c.removed.tolist())


def test_each_of_twelve_increments_restores_its_own_step(tmp_path):
    writer, table, states = Writer(tmp_path), new_table(range(500)), []
    for step in range(13):
        train(table, [1, 2] if step == 2 else [1], seed=step)
        assert len(save(writer, table, step=step).chain) == step
        states.append(state(table))
    for step, expected in enumerate(states):
        checkpoint = open_native(tmp_path, step=step)
        assert state(load(checkpoint)) == expected
        assert records(checkpoint.read("t")) == expected["rows"]


def test_a_chain_is_read_window_by_window(tmp_path, monkeypatch):
    monkeypatch.setattr(chain, "_WINDOW_KEYS", 50)
    writer, table, rng = Writer(tmp_path), new_table(range(8000)), np.random.default_rng(0)
    save(writer, table)
    for _ in range(3):
        table.remove(rng.integers(0, 1000, 100))
        train(table, rng.integers(-200, 1000, 200))
        checkpoint = save(writer, table)
    assert len(checkpoint.chain) == 3
    gone = sorted(set(range(8000)) - set(table.keys().tolist()))
    assert changes(checkpoint, checkpoint.lineage[0])[1] == gone
    assert records(checkpoint.read("t")) == state(table)["rows"]


def test_an_increment_holds_only_what_changed(tmp_path):
    writer, table = Writer(tmp_path), new_table(range(10_000))
    full = save(writer, table)
    table.lookup(range(20_000))
    assert changes(save(writer, table), full) == ({}, [])
    train(table, range(100))
    increment = save(writer, table)
    assert increment.nbytes < 0.012 * full.nbytes
    assert set(changes(increment, full)[0]) == set(range(100))


@pytest.mark.parametrize("incremental", [True, False])
def test_changes_are_the_same_from_increments_and_by_comparison(tmp_path, incremental):
    writer, table = Writer(tmp_path), new_table(range(500))
    save(writer, table)
    train(table, [0])
    older = save(writer, table)
    table.remove([1, 2])
    train(table, [3, 4, 900, 901])
    save(writer, table, incremental)
    table.remove([4, 901])
    train(table, [2, 3])
    newer = save(writer, table)
    assert (older.id in newer.chain) == incremental
    assert changes(newer, older) == ({key: state(table)["rows"][key] for key in (2, 3, 900)}, [1, 4])
    loose = {key for chunk in newer.changes("t", older, exact=False) for key in chunk.removed.tolist()}
    assert loose == ({1, 4, 901} if incremental else {1, 4})
    rows, removed = changes(older, newer)
    assert (set(rows), removed) == ({1, 2, 3, 4}, [900])
    with pytest.raises(TypeError, match="`since` must be a checkpoint"):
        newer.changes("t", since=older.path)


def test_a_long_or_large_chain_ends_in_a_full_checkpoint(tmp_path):
    writer, table = Writer(tmp_path), new_table(range(1000))
    lengths = [len(save(writer, table).chain) for _ in range(MAX_INCREMENTS + 2)]
    assert lengths == [*range(MAX_INCREMENTS + 1), 0]
    lengths = []
    for _ in range(4):
        train(table, range(90))
        lengths.append(len(save(writer, table).chain))
    assert lengths == [1, 2, 0, 1]


def test_increments_that_would_mostly_repeat_dense_weights_are_not_written(tmp_path):
    writer, table = Writer(tmp_path), new_table(range(100))
    assert [save(writer, table, dense={"w": np.ones(10_000)}).parent for _ in range(2)] == [None, None]


@pytest.mark.parametrize("change", ["optimizer", "table", "name", "directory", "max_rows"])
def test_a_save_is_full_when_its_parent_no_longer_fits(tmp_path, change):
    writer, table, name = Writer(tmp_path), new_table(range(500)), "t"
    first = save(writer, table)
    if change == "optimizer":
        table.update([1], np.ones((1, DIM)), rules.adagrad(0.1))
    elif change == "table":
        table = new_table(range(1, 501))
        table.mark()
    elif change == "name":
        name = "u"
    elif change == "directory":
        shutil.rmtree(tmp_path)
    else:
        table = new_table(max_rows=499)
        roll_back(writer, table, first)
    checkpoint = save(writer, {name: table})
    assert checkpoint.parent is None
    assert records(open_native(tmp_path).read(name)) == state(table)["rows"]


def test_waiting_keys_and_pending_gradients_follow_a_chain(tmp_path):
    writer, table = Writer(tmp_path), new_table([*range(500), *range(510)], min_count=2)
    steps = [
        lambda: table.accumulate(table.gradient(np.array([1, 2]), np.ones((2, DIM), np.float32))),
        lambda: train(table, [500, 600]),
        lambda: table.accumulate(table.gradient(np.array([2, 3]), np.ones((2, DIM), np.float32))),
        table.take_pending,
        lambda: table.remove([501]),
    ]
    for length, step in enumerate(steps):
        step()
        checkpoint = save(writer, table)
        assert len(checkpoint.chain) == length
        assert state(load(checkpoint)) == state(table)


def test_two_directories_each_get_every_change(tmp_path):
    table, writers = new_table(range(500)), [Writer(tmp_path / "a"), Writer(tmp_path / "b")]
    for step in range(6):
        train(table, [step])
        table.remove([100 + step])
        checkpoint = save(writers[step % 2], table)
        assert len(checkpoint.chain) == step // 2
        assert state(load(checkpoint)) == state(table)


def test_a_missing_or_foreign_link_is_named(tmp_path):
    runs = []
    for run in range(2):
        writer, table = Writer(tmp_path / str(run)), new_table(range(500))
        runs.append([(train(table, [step], seed=run), save(writer, table))[1] for step in range(4)])
    link, other = Path(runs[0][2].path), Path(runs[1][2].path)
    shutil.copy(other / "table-0.rows.worker-0.bin", link)
    with pytest.raises(DamagedCheckpointError, match=f"{link.name}/table-0.*from another checkpoint"):
        load(open_native(link.parent))
    shutil.rmtree(link)
    with pytest.raises(DamagedCheckpointError, match=f"needs {link.name} beside it.*is missing"):
        load(open_native(link.parent))
    other.rename(link)
    with pytest.raises(DamagedCheckpointError, match=f"needs {link.name} .*belongs to another checkpoint"):
        list(open_native(link.parent).read("t"))


def test_an_abandoned_branch_is_never_applied_or_fallen_back_to(tmp_path):
    writer, table = Writer(tmp_path), new_table(range(500))
    saved = [(train(table, [step]), save(writer, table))[1] for step in range(4)]
    roll_back(writer, table, saved[1])
    train(table, [99])
    branch, tip = save(writer, table), save(writer, table, False)
    assert branch.chain == (saved[0].id, saved[1].id)
    assert state(load(open_native(branch.path))) == state(table)
    assert resume_candidates(tmp_path) == [tip.path, branch.path, saved[1].path, saved[0].path]


KEYS = st.lists(st.integers(-5, 15) | st.sampled_from([-(2**63), 2**63 - 1]), max_size=8)


def test_any_history_restores_what_a_dict_holds(tmp_path_factory):
    chain_lengths = set()

    class History(RuleBasedStateMachine):
        @initialize()
        def start(self):
            self.directory = tmp_path_factory.mktemp("history")
            self.writer, self.table = Writer(self.directory), new_table()
            self.model, self.saved, self.value = {}, {}, 0
            self.upsert(range(200))

        @rule(keys=KEYS)
        def upsert(self, keys):
            self.value += 1
            self.table.upsert(list(keys), np.full((len(keys), DIM), self.value))
            self.model.update(dict.fromkeys(keys, self.value))

        @rule(keys=KEYS)
        def remove(self, keys):
            self.table.remove(keys)
            self.model = {key: value for key, value in self.model.items() if key not in keys}

        @rule(max_to_keep=st.sampled_from([None, 1, 3]), full=st.integers(0, 4), meanwhile=KEYS)
        def save(self, max_to_keep, full, meanwhile):
            save(self.writer, self.table, full != 4, max_to_keep=max_to_keep, background=True)
            at_snapshot = dict(self.model)
            self.remove(meanwhile[:2])
            self.upsert(meanwhile[1:])
            checkpoint = self.writer.wait()
            self.saved[checkpoint.id] = at_snapshot
            chain_lengths.add(len(checkpoint.chain))
            assert open_native(self.directory).id == checkpoint.id

        @rule()
        def fail_to_save(self):
            with pytest.raises(CheckpointError):
                save(self.writer, self.table, dense={"w": np.array(np.nan)}, trainable=["w"])

        @precondition(lambda self: self.saved)
        @rule(choice=st.integers(0, 9), restart=st.booleans())
        def roll_back(self, choice, restart):
            kept = list_checkpoints(self.directory)
            checkpoint = kept[choice % len(kept)]
            if restart:
                self.writer, self.table = Writer(self.directory), new_table()
            roll_back(self.writer, self.table, checkpoint)
            self.model = dict(self.saved[checkpoint.id])

        @invariant()
        def the_table_and_every_checkpoint_are_right(self):
            def values(chunks):
                pairs = [pair for rows in chunks for pair in zip(rows.keys, rows.values[:, 0], strict=True)]
                assert len(pairs) == len(dict(pairs))
                return dict(pairs)

            assert values(self.table.items()) == self.model
            for checkpoint in list_checkpoints(self.directory):
                assert values(checkpoint.read("t")) == self.saved[checkpoint.id]

    run_state_machine_as_test(History, settings=settings(max_examples=40, stateful_step_count=30))
    assert chain_lengths >= {0, 1, 2, 3}


def test_a_save_is_full_when_its_parent_has_lost_its_manifest(tmp_path):
    writer, table = Writer(tmp_path), new_table(range(500))
    (save(writer, table).folder / "manifest.json").remove()
    assert state(load(save(writer, table))) == state(table)
