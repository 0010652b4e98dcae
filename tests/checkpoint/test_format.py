"""`docs/format.md` is right, and `format-1/`, which the first release wrote, opens for good."""

import re
from pathlib import Path

import numpy as np
import pytest
import xxhash

from keras_kv_ckpt.checkpoint.base import Share, TableInfo
from keras_kv_ckpt.checkpoint.directory import list_checkpoints, open_native
from keras_kv_ckpt.checkpoint.manifest import Ranking
from keras_kv_ckpt.checkpoint.writer import Writer
from keras_kv_ckpt.table.keys import owners_of
from keras_kv_ckpt.table.rows import Rows
from tests.checkpoint.helpers import DIM, Cluster, load, new_table, records, save, state

HERE = Path(__file__).parent
SAMPLE_KEYS = [*range(-30, 30), -(2**63), 2**63 - 1]


@pytest.fixture(scope="module")
def stranger():
    """The reader on the format's page."""
    (code,) = re.findall(
        r"```python\n(.*?)```", (HERE.parents[1] / "docs/format.md").read_text("utf-8"), re.S
    )
    assert set(re.findall(r"^(?:import|from) (\w+)", code, re.M)) == {"json", "pathlib", "numpy"}
    exec(code, names := {})
    return names


def mix(x):
    x = (x % 2**64 ^ x % 2**64 >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def test_the_reader_on_the_page_follows_a_chain(tmp_path, stranger):
    cluster = Cluster(tmp_path, 2)
    cluster.train(range(-3000, 3000))
    for step in range(3):
        cluster.train([step, 5000 + step])
        cluster.remove([10 + step, 4999 + step])
        checkpoint = cluster.save(dense={"w": np.arange(6).reshape(2, 3) + step})
    assert len(checkpoint.chain) == 2
    found = {
        key: (values.tobytes(), {"momentum": m.tobytes(), "velocity": v.tobytes()}, count, clock)
        for key, (count, clock, values, m, v) in stranger["read_table"](checkpoint.path, "t").items()
    }
    now = cluster.tables[0].clock
    assert found == {key: (*row[:3], now - row[3]) for key, row in state(*cluster.tables)["rows"].items()}
    entry = stranger["read_manifest"](Path(checkpoint.path))["dense"]["w"]
    assert stranger["read_array"](checkpoint.path, entry).tolist() == [[2, 3, 4], [5, 6, 7]]


def test_checksums_buckets_and_initial_rows_are_as_the_page_says(tmp_path, stranger):
    table = new_table(range(3000))
    folder = Path(save(Writer(tmp_path), table).path)
    manifest = stranger["read_manifest"](folder)
    assert manifest["checksum"] == xxhash.xxh3_64_hexdigest(
        (folder / "manifest.json").read_bytes().split(b"\n", 1)[1]
    )
    (shard,) = manifest["tables"]["t"]["sections"]["rows"]["shards"]
    index, buckets = b"", []
    for columns in stranger["read_blocks"](folder, shard, [("<i8", 1)] * 3 + [("<f4", DIM)] * 3):
        own = [mix(key) >> 52 for key in columns[0][:, 0].tolist()]
        checksum = xxhash.xxh3_64_intdigest(b"".join(column.tobytes() for column in columns))
        index += own[0].to_bytes(4, "little") + own[-1].to_bytes(4, "little") + checksum.to_bytes(8, "little")
        buckets += own
    assert buckets == sorted(buckets)
    assert (folder / shard["file"]).read_bytes()[3000 * (24 + 12 * DIM) :] == index
    assert shard["checksum"] == xxhash.xxh3_64_hexdigest(index)
    pool = stranger["read_array"](folder, manifest["tables"]["t"]["pool"])
    seed = mix(-7 ^ 0x9E3779B97F4A7C15)
    row = [pool[(seed * (mix(j + 1) | 1) % 2**64 >> 32) * len(pool) >> 32, j] for j in range(DIM)]
    assert table.lookup(-7).tolist() == row


def sample_rows(keys, version, age=0, dim=DIM):
    keys = np.array(keys, np.int64)
    values = np.add.outer(keys % 1000 + 1000 * version, np.arange(dim) / 4).astype(np.float32)
    slots = {"momentum": -values, "velocity": 2 * values} if dim else {}
    return Rows(keys, values, slots, keys % 5 + version, keys % 3 + age)


def write_sample(directory):
    """How `format-1/` was made. Never write it again: a new format gets a folder of its own."""
    cluster, ranking = Cluster(directory, 2), Ranking("val_loss", "min", "first")
    for version, keys in [(1, SAMPLE_KEYS), (2, [-1, 7, 100])]:
        for worker, table in enumerate(cluster.tables):
            table.clock = 10 * version
            for section, rows in [
                ("rows", sample_rows(keys, version)),
                ("waiting", sample_rows([500], 1, dim=0)),
            ]:
                table.load(rows[owners_of(rows.keys, 2) == worker], section)
            table.remove([3, 4] if version == 2 else [])
        dense = {"kernel": np.full((2, 2), version, np.float32)}
        cluster.save(
            step=10 * version, dense=dense, metadata={"é": version}, ranking=ranking, score=version / 4
        )


def test_the_first_format_still_opens():
    full, increment = list_checkpoints(HERE / "format-1")
    assert (full.step, increment.step, increment.parent, increment.num_workers) == (10, 20, full.id, 2)
    assert (increment.metadata, increment.dense()["kernel"].tolist()) == ({"é": 2}, [[2, 2], [2, 2]])
    assert increment.tables == {"t": TableInfo(61, DIM, ("momentum", "velocity"))}
    assert open_native(HERE / "format-1", best=True).id == full.id
    assert increment.verify() == full.nbytes + increment.nbytes
    assert records(full.read("t")) == records([sample_rows(SAMPLE_KEYS, 1)])
    kept = [key for key in SAMPLE_KEYS if key not in (-1, 7, 3, 4)]
    expected = records([sample_rows(kept, 1, age=10), sample_rows([-1, 7, 100], 2)])
    assert state(load(increment))["rows"] == expected
    assert records(rows for worker in range(3) for rows in increment.read("t", worker, 3)) == expected
    assert list(records(increment.read_waiting("t", Share()))) == [500]
