"""The same life of a directory on a disk, in fsspec's memory, and on S3."""

import subprocess
import sys
import uuid

import fsspec
import numpy as np
import pytest

from keras_kv_ckpt import CheckpointError
from keras_kv_ckpt.checkpoint.directory import is_native, list_checkpoints, open_native
from keras_kv_ckpt.checkpoint.rewrite import rewrite
from keras_kv_ckpt.checkpoint.storage import locate
from keras_kv_ckpt.checkpoint.writer import Writer
from keras_kv_ckpt.errors import DamagedCheckpointError
from tests.checkpoint.helpers import Cluster, load, new_table, records, save, state, train


@pytest.fixture(params=["disk", "memory", "s3"])
def root(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3_url")
    return str(tmp_path) if request.param == "disk" else f"memory://{uuid.uuid4().hex}"


def test_increments_workers_and_copies(root):
    assert not is_native(root)
    cluster = Cluster(root + "/", 3)
    cluster.train(range(3000))
    full = cluster.save(dense={"w": np.arange(3.0), "none": np.empty(0)})
    cluster.train([5, 9000])
    cluster.remove([6])
    assert cluster.save(dense={"w": np.arange(4.0)}).parent == full.id
    assert is_native(root)
    checkpoint = open_native(root)
    assert checkpoint.directory == root
    assert state(*Cluster(root, 2, checkpoint).tables) == state(*cluster.tables)
    assert checkpoint.verify() == full.nbytes + checkpoint.nbytes
    copy = rewrite(checkpoint, root + "/copy", num_shards=2)
    assert records(open_native(copy.path).read("t")) == state(*cluster.tables)["rows"]
    assert copy.dense()["w"].tolist() == [0, 1, 2, 3]


def test_pruning_touches_nothing_of_the_users(root):
    """`ck[1] é` is also a pattern that matches `ck1 é`."""
    table = new_table(range(10))
    neighbour = save(Writer(root + "/ck1 é"), table)
    writer = Writer(root + "/ck[1] é")
    first = save(writer, table, False)
    ours = locate(writer.directory)
    mine = [ours / "notes.txt", ours / "ckpt-1" / "dense.bin", ours / first.id / "table-0.notes.bin"]
    for file in mine:
        file.publish(b"mine")
    later = [save(writer, table, False, max_to_keep=2).id for _ in range(3)]
    assert [each.id for each in list_checkpoints(writer.directory)] == later[1:]
    assert (ours / first.id).entries() == {"table-0.notes.bin": 4}
    assert (ours / later[0]).names() == []
    assert [file.read() for file in mine] == [b"mine"] * 3
    assert neighbour.verify()


def test_damage_is_found(root):
    checkpoint = save(Writer(root), new_table(range(100)))
    file = checkpoint.folder / "table-0.rows.worker-0.bin"
    content = file.read()
    for damaged, cause in [(content[:-1], "should have"), (b"x" + content[1:], "checksum of block 0")]:
        file.publish(damaged)
        with pytest.raises(DamagedCheckpointError, match=f"{file.name}.*{cause}"):
            load(open_native(root))
    file.move_to(checkpoint.folder / "elsewhere")
    with pytest.raises(DamagedCheckpointError, match=f"{file.name} is missing"):
        load(open_native(root))


def test_another_process_is_seen_on_s3(s3_url):
    writer, table = Writer(s3_url), new_table(range(10))
    save(writer, table, step=1)
    assert len(fsspec.filesystem("s3").ls(s3_url)) == 1  # which fills s3fs's cache
    script = """
import sys
import numpy as np
from keras_kv_ckpt.checkpoint.writer import Writer
writer = Writer(sys.argv[1])
writer.save({}, [writer.propose({})], step=2, dense={"w": np.ones(15_000_000, np.float32)})
"""
    subprocess.run([sys.executable, "-c", script, s3_url], check=True)
    assert open_native(s3_url).dense()["w"].sum(dtype=float) == 15_000_000  # more than one part of an upload
    train(table, [1])
    with pytest.raises(CheckpointError, match="Another writer"):
        save(writer, table)
    assert [each.step for each in list_checkpoints(s3_url)] == [1, 2]


def test_a_store_that_refuses_is_neither_empty_nor_damaged(s3_url, monkeypatch):
    checkpoint = save(Writer(s3_url), new_table([1]))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    fsspec.filesystem("s3").clear_instance_cache()
    for use, path in [(list_checkpoints, s3_url), (Writer, s3_url), (open_native, checkpoint.path)]:
        with pytest.raises(CheckpointError, match=f"Cannot (list|read) {path}") as caught:
            use(path)
        assert not isinstance(caught.value, DamagedCheckpointError)
