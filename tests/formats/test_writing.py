import contextlib
import itertools

import numpy as np
import pytest

import keras_kv_ckpt as kv
from keras_kv_ckpt.checkpoint.base import Share
from keras_kv_ckpt.checkpoint.storage import LocalLocation, locate
from keras_kv_ckpt.formats.bundle.reader import Bundle
from keras_kv_ckpt.formats.deeprec import writer as deeprec
from keras_kv_ckpt.formats.easyrec import writer as easyrec
from keras_kv_ckpt.formats.folder import Folder
from keras_kv_ckpt.formats.staging import files_in
from keras_kv_ckpt.formats.writing import FORMATS
from keras_kv_ckpt.table.rows import Rows
from tests.formats.builders import EXTREMES, Source, assert_rows, read_all, rows_of, sample

KEYS = [0, 2**63 - 1, *range(3, 9000, 7)]
FOREIGN = FORMATS[1:]
SHARDED = [name for name in FORMATS if not name.startswith("tfra")]


class Failing(Source):
    def read_share(self, name, share):
        yield from super().read_share(name, share)
        if name == "last":
            raise kv.CheckpointError("a bad block")


def contents(folder):
    return {file.relative_to(folder): file.is_file() and file.read_bytes() for file in folder.rglob("*")}


@pytest.mark.parametrize(
    ("format", "shards"), [(name, None) for name in FORMATS] + [(name, 7) for name in SHARDED]
)
def test_tables_come_back_bit_for_bit(tmp_path, format, shards):
    keys = KEYS if format == "deeprec" else {*KEYS, *EXTREMES}
    source, done = Source(**{"tower/üser id": list(keys), "one": [5], "none": []}), []
    written = kv.write_checkpoint(source, tmp_path / "my [out]", format, shards=shards, progress=done.append)
    assert (written.format, len(written.tables), sum(done)) == (format.removesuffix("-tf1"), 3, len(keys) + 1)
    assert written.step == (None if "tfra" in format else 500)
    written.verify()
    for name, its_keys in source.keys.items():
        assert_rows(rows := read_all(written, name), its_keys, momentum=1, velocity=2)
        if format in ("keras-kv-ckpt", "deeprec", "parquet"):
            assert (rows.counts == rows.keys % 11).all()
            assert (rows.ages == rows.keys % 13).all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "slots",
    [
        [],
        ["accumulator"],
        ["accumulator", "linear"],
        ["velocity", "momentum"],
        ["momentum", "norm"],
        ["velocity", "average_gradient", "momentum"],
        ["accumulated_grad", "accumulated_delta_var"],
    ],
)
def test_slots_keep_their_roles(tmp_path, format, slots):
    rows = read_all(kv.write_checkpoint(Source(slots, t=[1, 2]), tmp_path, format), "t")
    salts = {slot: float(values[0, 0] - rows.values[0, 0]) * 4 for slot, values in rows.slots.items()}
    assert salts == {slot: salt for salt, slot in enumerate(slots, 1)}


@pytest.mark.parametrize("format", FORMATS)
def test_tables_and_slots_can_be_left_out(tmp_path, format):
    written = kv.write_checkpoint(Source(a=KEYS, b=KEYS), tmp_path, format, tables=["b"], slots=False)
    assert list(written.tables) == ["b"]
    assert_rows(read_all(written, "b"), KEYS)


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "deeprec"])  # some keys are negative
def test_a_real_checkpoint_with_unjoined_slots_converts(tmp_path, format):
    source, name = kv.open_checkpoint(sample("tfra-ckpt-adam", tmp_path)), "user_emb"
    written = kv.write_checkpoint(source, tmp_path / "out", format, tables=[f"{name}-parameter"])
    before, after = read_all(source, name), read_all(written, name)
    assert before.values.tobytes() == after.values.tobytes()
    assert before.slots["velocity"].tobytes() == after.slots["velocity"].tobytes()


def test_easyrec_gets_its_names_and_its_split(tmp_path):
    kv.write_checkpoint(Source(**{"in/user": [*KEYS, -1]}), tmp_path, "easyrec", shards=3)
    parts = tmp_path / "model.ckpt-500-embedding"
    assert len(list(parts.glob("*embed-*"))) == 3 * 3 * 2  # its loader reads any file with such a name
    for rank in range(3):
        keys = np.fromfile(parts / f"embed-in__user__DummyVarHandle:0-part-{rank}.key", "<i8")
        slot = parts / f"embed-in__user__DummyVarHandle__Adam_1__DummyVarHandle:0-part-{rank}.val"
        assert set(keys % 3) == {rank}
        assert slot.read_bytes() == rows_of(keys, 4, 2).tobytes()


def test_easyrec_parts_stay_below_the_loaders_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(easyrec, "MAX_PART_FLOATS", 2000)
    with pytest.raises(kv.CheckpointError, match="more than `shards=2`"):
        kv.write_checkpoint(Source(t=KEYS), tmp_path, "easyrec", shards=2)
    kv.write_checkpoint(Source(t=KEYS), tmp_path, "easyrec")
    assert 0 < max(file.stat().st_size for file in tmp_path.rglob("*.val")) <= 2000 * 4


@pytest.mark.parametrize(
    ("format", "table", "slot"),
    [("tfra", "u-parameter", "u-parameter_DynamicEmbedding_u-shadow_v"), ("tfra-tf1", "u", "u_Adam_v")],
)
def test_tfra_gets_one_shard_under_its_names(tmp_path, format, table, slot):
    with pytest.raises(ValueError, match="TFRA gets one shard"):
        kv.write_checkpoint(Source(u=KEYS), tmp_path, format, shards=2)
    kv.write_checkpoint(Source(u=KEYS), tmp_path, format)
    keys = np.fromfile(tmp_path / f"{table}_mht_1of1_rank0_size1-keys", "<i8")
    assert (tmp_path / f"{slot}_mht_1of1_rank0_size1-values").read_bytes() == rows_of(keys, 4, 2).tobytes()


def test_deeprec_gets_its_buckets_and_filtered_keys(tmp_path):
    written = kv.write_checkpoint(Source(e=KEYS), tmp_path, "deeprec", shards=3)
    bundle = Bundle(Folder(locate(tmp_path)), "model.ckpt-500")
    for number in range(3):
        for unit in (f"e/part_{number}", f"e/part_{number}/Adam_1"):
            (keys,), (offsets,) = (
                bundle.array(unit + end).ints(9999) for end in ("-keys", "-partition_offset")
            )
            assert set(keys % 1000 % 3) == {number}
            assert (keys % 1000 == np.repeat(np.arange(1000), np.diff(offsets))).all()
    waiting = Rows.concatenate(list(written.read_waiting("e", Share())))
    assert dict(zip(waiting.keys, waiting.counts, strict=True)) == {10_001: 2, 10_002: 3}


def test_deeprec_offsets_cannot_overflow(tmp_path, monkeypatch):
    monkeypatch.setattr(deeprec, "MAX_PARTITION_KEYS", 1000)
    with pytest.raises(kv.CheckpointError, match="more than `shards=1`"):
        kv.write_checkpoint(Source(t=KEYS), tmp_path, "deeprec")


@pytest.mark.parametrize(
    ("format", "source", "message"),
    [
        ("deeprec", Source(t=[1, -7]), "negative keys, such as -7"),
        ("deeprec", Source(**{"t/part_1": [1]}), "for a partition or a slot"),
        ("deeprec", Source(["momentum"], t=[1]), "`slots=False`"),
        ("easyrec", Source(["momentum", "velocity", "velocity_hat"], t=[1]), "`slots=False`"),
        ("easyrec", Source(**{"a/b": [1], "a__b": [2]}), "the same files"),
        ("easyrec", Source(**{"a.key": [1]}), "every file of 'a.key'"),
        ("tfra", Source(**{"a/b": [1], "a_b": [2]}), "the same files"),
        ("tfra", Source(["Momentum"], t=[1]), "`slots=False`"),
        ("tfra-tf1", Source([], t=[1], t_Adam_m=[2]), "'t_Adam_m' for a slot"),
        ("parquet", Source(), "has no tables"),
    ],
)
def test_what_the_target_would_lose_is_refused(tmp_path, format, source, message):
    with pytest.raises(kv.CheckpointError, match=message):
        kv.write_checkpoint(source, tmp_path / "out", format)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", FORMATS)
def test_a_failed_write_changes_nothing(tmp_path, format):
    with pytest.raises(kv.CheckpointError, match="a bad block"):
        kv.write_checkpoint(Failing(first=KEYS, last=KEYS), tmp_path / "out", format)
    with pytest.raises(kv.CheckpointError, match="no checkpoint"):
        kv.open_checkpoint(tmp_path / "out")
    kv.write_checkpoint(Source(old=[1]), tmp_path / "out", format)
    with pytest.raises(kv.CheckpointError, match="a bad block"):
        kv.write_checkpoint(Failing(first=KEYS, last=KEYS), tmp_path / "out", format, overwrite=True)
    assert_rows(read_all(kv.open_checkpoint(tmp_path / "out"), "old"), [1], momentum=1, velocity=2)


@pytest.mark.parametrize("format", FOREIGN)
def test_a_write_that_stops_among_the_moves_does_not_look_whole(tmp_path, monkeypatch, format):
    move = LocalLocation.move_to

    def die(*_):
        raise KeyboardInterrupt

    def move_some(self, target):
        if "last" in target.name or target.name == "checkpoint":
            patch.setattr(LocalLocation, "remove", die)  # so nothing is undone either
            die()
        move(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(LocalLocation, "move_to", move_some)
        with pytest.raises(KeyboardInterrupt):
            kv.write_checkpoint(Source(first=KEYS, last=KEYS), tmp_path, format)
    for path in (tmp_path, *tmp_path.glob("[!.]*")):
        with pytest.raises(kv.CheckpointError, match="was interrupted"):
            kv.open_checkpoint(path)
    assert list(kv.write_checkpoint(Source(new=[1]), tmp_path, format, overwrite=True).tables) == ["new"]


def test_of_two_writers_at_once_only_one_succeeds(tmp_path):
    def interfere(rows):
        if not list(tmp_path.glob("*-keys")):
            kv.write_checkpoint(Source(other=[1]), tmp_path, "tfra")

    with pytest.raises(kv.CheckpointError, match="Another process"):
        kv.write_checkpoint(Source(first=KEYS, last=KEYS), tmp_path, "tfra", progress=interfere)
    assert list(kv.open_checkpoint(tmp_path).tables) == ["other"]


@pytest.mark.parametrize("old", FORMATS)
@pytest.mark.parametrize("new", ["keras-kv-ckpt", "easyrec", "tfra", "parquet"])
def test_overwriting_replaces_checkpoints_and_nothing_else(tmp_path, old, new):
    source = Source(old=KEYS)
    source.step = 900
    kv.write_checkpoint(source, tmp_path, old, shards=3 if old in SHARDED else None)
    mine = [tmp_path / name for name in ("notes.txt", "faiss.index", "ssh-keys")]
    for file in mine:
        file.write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="`overwrite=True`"):
        kv.write_checkpoint(Source(new=[1]), tmp_path, new)
    assert contents(tmp_path) == before
    kv.write_checkpoint(Source(new=[1]), tmp_path, new, overwrite=True)
    assert list(kv.open_checkpoint(tmp_path).tables) == ["new"]
    assert [file.read_text() for file in mine] == ["mine"] * 3


@pytest.mark.parametrize("format", FORMATS)
def test_a_model_is_not_replaced_by_its_own_tables(tmp_path, format):
    folder = sample("tfra-fs-adam", tmp_path)
    before = contents(folder)
    with pytest.raises(kv.CheckpointError, match="holds the source"):
        kv.write_checkpoint(kv.open_checkpoint(folder), folder, format, overwrite=True)
    assert contents(folder) == before


@pytest.mark.parametrize("format", FOREIGN)
def test_an_object_store_is_written_and_read(s3_url, format):
    for keys in (KEYS, KEYS[:5]):
        written = kv.write_checkpoint(
            Source(["accumulator"], t=keys), f"{s3_url}/a [b]/", format, overwrite=True
        )
        assert_rows(read_all(written, "t"), keys, accumulator=1)
    assert not [path for path in files_in(Folder(locate(f"{s3_url}/a [b]"))) if path[0].startswith(".")]


@pytest.mark.parametrize("options", [{"format": "csv"}, {"shards": 0}, {"format": "deeprec", "shards": 1001}])
def test_bad_arguments_are_named(tmp_path, options):
    with pytest.raises(ValueError, match=f"`{list(options)[-1]}`"):
        kv.write_checkpoint(Source(t=[1]), tmp_path, **options)


@pytest.mark.parametrize("format", ["tfra", "keras-kv-ckpt"])
def test_a_models_folder_of_tables_is_not_replaced_by_some_of_them(tmp_path, format):
    folder = sample("tfra-fs-adam", tmp_path)
    source, before = kv.open_checkpoint(folder), contents(folder)
    with pytest.raises(kv.CheckpointError, match="holds the source"):
        kv.write_checkpoint(
            source, folder / "TFRADynamicEmbedding", format, tables=["user_emb"], overwrite=True
        )
    assert contents(folder) == before


@pytest.mark.parametrize("options", [{"tables": ["a"]}, {"slots": False}, {"format": "parquet"}])
def test_our_checkpoint_is_not_replaced_by_a_part_of_itself(tmp_path, options):
    source = kv.write_checkpoint(Source(a=[1], b=[2]), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(kv.CheckpointError, match="holds the source"):
        kv.write_checkpoint(source, tmp_path, overwrite=True, **options)
    for overwrite in (False, True):  # asking for `overwrite` would be no way out
        with pytest.raises(FileExistsError, match="a single checkpoint"):
            kv.write_checkpoint(source, source.path, overwrite=overwrite, **options)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("format", "name"), [("parquet", "t.parquet"), ("deeprec", "checkpoint")])
def test_a_users_file_is_not_replaced_by_one_of_the_same_name(tmp_path, format, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(kv.CheckpointError, match=f"{name} is in the way"):
        kv.write_checkpoint(Source(t=[1]), tmp_path, format, overwrite=True)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "mine")]


def test_any_lost_part_of_ours_is_noticed(tmp_path):
    kv.write_checkpoint(Source(t=[1, 2]), tmp_path, "easyrec", shards=2)
    for file in tmp_path.glob("*/*-part-1.*"):
        file.unlink()
    with pytest.raises(kv.CheckpointError, match=r"part-1\.key is missing"):
        kv.open_checkpoint(tmp_path)


@pytest.mark.parametrize("format", FOREIGN)
def test_whichever_move_fails_the_old_files_stay(tmp_path, monkeypatch, format):
    kv.write_checkpoint(Source(old=[1], both=[2]), tmp_path, format)
    before, move = contents(tmp_path), LocalLocation.move_to

    def fail_once(self, target):
        if next(countdown) == 0:
            raise kv.CheckpointError("no room")
        move(self, target)

    monkeypatch.setattr(LocalLocation, "move_to", fail_once)
    for moves in itertools.count():
        countdown = itertools.count(moves, -1)
        with contextlib.suppress(kv.CheckpointError):
            written = kv.write_checkpoint(Source(both=[3], new=[4]), tmp_path, format, overwrite=True)
            break
        assert contents(tmp_path) == before
    assert sorted(written.tables) == ["both", "new"]
    assert not list(tmp_path.glob(".*"))
