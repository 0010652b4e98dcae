"""A damaged or forged file gives an error that names it, and never wrong rows."""

import json
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from keras_kv_ckpt import CheckpointError
from keras_kv_ckpt.checkpoint.directory import (
    list_checkpoints,
    open_native,
    resume_candidates,
)
from keras_kv_ckpt.checkpoint.load import load_table
from keras_kv_ckpt.checkpoint.manifest import seal
from keras_kv_ckpt.checkpoint.writer import Writer
from keras_kv_ckpt.errors import DamagedCheckpointError
from tests.checkpoint.helpers import ADAM, Cluster, files, load, new_table, records, save, state, train


@pytest.fixture
def increment(tmp_path):
    """The end of a chain that has every kind of file."""
    cluster = Cluster(tmp_path, 2, min_count=2)
    cluster.train([*range(1500), *range(1520)])
    cluster.save(dense={"w": np.arange(5.0)})
    cluster.train([1, 2, 3, 4, 1500, 2000])
    cluster.remove([5, 6, 7, 8])
    checkpoint = cluster.save(dense={"w": np.arange(6.0)})
    assert checkpoint.parent
    return checkpoint


def restore(path):
    checkpoint = open_native(path)
    return load(checkpoint), checkpoint.dense(), checkpoint.pool("t")


def test_any_cut_or_flipped_bit_in_any_file_is_found(tmp_path, increment):
    rng, everything = random.Random(0), sorted(tmp_path.glob("*/*"))
    assert len(everything) >= 14
    for file in everything:
        content = file.read_bytes()
        damages = [None, b"", content[:-1], content[: len(content) // 2], content + b"\0"]
        for at in {0, len(content) - 1, len(content) - 16, *rng.sample(range(len(content)), 6)}:
            damages.append(content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :])
        unused = file.name == "dense.bin" and file.parent.name == increment.parent
        for damaged in damages:
            file.unlink() if damaged is None else file.write_bytes(damaged)
            for use in [lambda path: open_native(path).verify(), *([] if unused else [restore])]:
                with pytest.raises(DamagedCheckpointError, match=f"{file.parent.name}/{file.name}"):
                    use(increment.path)
        file.write_bytes(content)
    assert increment.verify()


def test_a_failed_load_leaves_no_table_that_could_train_on(increment):
    table = new_table([1])
    file = Path(increment.path) / "table-0.rows.worker-1.bin"
    content = file.read_bytes()
    file.write_bytes(content[::-1])
    with pytest.raises(DamagedCheckpointError):
        load_table(table, increment, "t", slots=ADAM.slots)
    for use in (lambda: train(table, [1]), lambda: table.lookup([1]), table.snapshot):
        with pytest.raises(CheckpointError, match="unusable"):
            use()
    file.write_bytes(content)
    load_table(table, increment, "t", slots=ADAM.slots)
    assert state(table)["rows"] == records(increment.read("t"))


def test_a_damaged_manifest_is_never_passed_over_in_silence(tmp_path, increment, caplog):
    (Path(increment.path) / "manifest.json").write_text("{")
    with pytest.raises(DamagedCheckpointError, match=increment.id):
        open_native(tmp_path)
    assert [checkpoint.id for checkpoint in list_checkpoints(tmp_path)] == [increment.parent]
    assert increment.id in caplog.text
    assert resume_candidates(tmp_path) == [increment.path, str(tmp_path / increment.parent)]


def edit_manifest(checkpoint, changes):
    """Sets fields, as a tool that knows the checksum would."""
    file = Path(checkpoint.path) / "manifest.json"
    manifest = json.loads(file.read_text())
    del manifest["checksum"]
    for path, value in changes.items():
        *parents, last = [int(part) if part.isdigit() else part for part in path.split(".")]
        node = manifest
        for part in parents:
            node = node[part]
        node[last] = value
    file.write_bytes(seal(json.dumps(manifest).encode()[1:]))


SHARD = "tables.t.sections.rows.shards.0"


@pytest.mark.parametrize(
    "changes",
    [
        {f"{SHARD}.file": "../table-0.rows.worker-0.bin"},
        {f"{SHARD}.file": "table-0.rows.worker-0.bin\n"},
        {f"{SHARD}.rows": 2**50, "tables.t.sections.rows.total": 2**50},
        {f"{SHARD}.rows": -1},
        {f"{SHARD}.block_rows": 0},
        {f"{SHARD}.block_rows": 1},
        {f"{SHARD}.worker": 1},
        {"num_workers": 2},
        {"chain": ["../elsewhere"]},
        {"scores": {"../elsewhere": 1.0}},
        {"tables.t.sections.rows.whole": False},
        {"tables.t.sections.rows.shards": []},
        {"tables.t.dim": 2**16, "tables.t.pool": None},
        {"tables.t.slots": ["a", "a"]},
        {"tables.t.pool.shape": [4, 8]},
        {"dense.w.shape": [2**40]},
        {"dense.w.shape": [2**40], "dense.w.nbytes": 2**43},
        {"dense.w.shape": [0, 2**62, 2**62], "dense.w.nbytes": 0},
        {"dense.w.offset": 2**62},
        {"dense.w.dtype": "object"},
        {"dense.w.dtype": "float63"},
        {"tables": None},
    ],
    ids=str,
)
def test_a_manifest_is_not_trusted(tmp_path, changes):
    checkpoint = save(Writer(tmp_path), new_table(range(100)), dense={"w": np.arange(5.0)})
    edit_manifest(checkpoint, {})
    restore(tmp_path)
    edit_manifest(checkpoint, changes)
    tracemalloc.start()
    try:
        with pytest.raises(DamagedCheckpointError, match=checkpoint.id):
            list(open_native(tmp_path).read("t")), restore(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_newer_format_is_refused_and_never_pruned(tmp_path):
    newer = save(Writer(tmp_path), {})
    edit_manifest(newer, {"version": 2, "tables": "anything"})
    with pytest.raises(CheckpointError, match=r"format version 2.*Upgrade") as caught:
        open_native(tmp_path)
    assert not isinstance(caught.value, DamagedCheckpointError)
    writer = Writer(tmp_path)
    for _ in range(3):
        save(writer, {}, False, max_to_keep=1)
    assert newer.id in files(tmp_path)
