import os
import struct
import tracemalloc

import google_crc32c
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_kv_ckpt as kv
from keras_kv_ckpt.checkpoint.storage import locate
from keras_kv_ckpt.formats.bundle.index import build_index, masked, parse_index
from keras_kv_ckpt.formats.bundle.reader import Bundle, slice_key
from keras_kv_ckpt.formats.bundle.wire import number_field, varint
from keras_kv_ckpt.formats.folder import Folder
from tests.formats.builders import SAMPLES, BundleBuilder, assert_rows, load, rows_of

KEYS = range(0, 90_000, 9001)


def index_of(content, compression=0):
    """An index whose one data block has the records `content`, and valid checksums."""

    def block(records, kind=0):
        raw = records + struct.pack("<IIB", 0, 1, kind)
        return raw + struct.pack("<I", masked(google_crc32c.value(raw)))

    first, handle = block(content, compression), varint(0) + varint(len(content) + 8)
    second = block(b"\0\1" + varint(len(handle)) + b"z" + handle)
    footer = b"\0\0" + varint(len(first)) + varint(len(second) - 5)
    return first + second + footer.ljust(40, b"\0") + bytes.fromhex("57fb808b247547db")


def test_checksums_are_masked_crc32c():
    assert (masked(google_crc32c.value(b"123456789")), masked(0)) == (0xC78AB0E5, 0xA282EAD8)


def test_slice_keys_are_tensorflows():
    assert slice_key("t/ids", ((5, 65),)).hex(" ") == "00 74 2f 69 64 73 00 01 01 01 85 c0 41"
    assert slice_key("t", ((70, 8230), (0, -1))).hex(" ") == "00 74 00 01 01 02 c0 46 e0 20 26 80 7f"
    assert slice_key("", ((63, 8191), (65536, 2**20)))[5:].hex() == "bfdfffe10000f0100000"


def test_a_flipped_bit_fails_the_checksum_of_its_tensor(tmp_path):
    BundleBuilder().unit("e", KEYS).save(tmp_path / "m")
    data = tmp_path / "m.data-00000-of-00001"
    data.write_bytes(data.read_bytes()[:-1] + b"\1")
    for read in (lambda: load(tmp_path, "e"), kv.open_checkpoint(tmp_path).verify):
        with pytest.raises(
            kv.CheckpointError, match=r"m\.data-00000-of-00001 \(e-values\) fails its checksum"
        ):
            read()


def test_a_checksum_spans_chunks(tmp_path):
    BundleBuilder().add("x", rows_of(range(10))).save(tmp_path / "m")
    chunks = list(Bundle(Folder(locate(tmp_path)), "m").array("x").floats(3))
    assert list(map(len, chunks)) == [3, 3, 3, 1]
    np.testing.assert_array_equal(np.concatenate(chunks), rows_of(range(10)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data, index: data.unlink(), r"m\.data-00000-of-00001 is missing"),
        (lambda data, index: index.unlink(), r"m\.index is missing"),
        (lambda data, index: os.truncate(data, data.stat().st_size - 1), "00001 is cut short"),
        (lambda data, index: os.truncate(index, 100), "index is damaged: it is cut short"),
        (lambda data, index: index.write_bytes(b"\1" + index.read_bytes()[1:]), "index.*fails its checksum"),
        (lambda data, index: index.write_bytes(index_of(b"", compression=1)), "Snappy"),
        (lambda data, index: index.write_bytes(build_index({b"": number_field(2, 1)})), "big-endian"),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    BundleBuilder().unit("e", KEYS).save(tmp_path / "m")
    damage(tmp_path / "m.data-00000-of-00001", tmp_path / "m.index")
    for path in (tmp_path, tmp_path / "m"):
        with pytest.raises(kv.CheckpointError, match=message):
            kv.open_checkpoint(path)


def test_a_size_must_fit_the_shape(tmp_path):
    bundle = BundleBuilder().unit("e", KEYS)
    bundle.records[b"e-values"] += number_field(5, 8)
    with pytest.raises(kv.CheckpointError, match="'e-values' has 8 bytes"):
        kv.open_checkpoint(bundle.save(tmp_path / "m"))


def test_offsets_pass_4_gib(tmp_path):
    bundle = BundleBuilder().unit("e", KEYS)
    bundle.records[b"e-values"] += number_field(4, 2**32 + 1)
    bundle.save(tmp_path / "m")
    with (tmp_path / "m.data-00000-of-00001").open("r+b") as sparse:
        sparse.seek(2**32 + 1)
        sparse.write(bundle.data[-rows_of(KEYS).nbytes :])
    assert_rows(load(tmp_path, "e"), KEYS)


def test_shared_prefixes_cannot_blow_up_memory():
    long = b"\0" + varint(50_000) + b"\0" + bytes(50_000)
    copies = b"".join(varint(50_000) + b"\2\0" + struct.pack(">H", number) for number in range(20_000))
    with pytest.raises(ValueError, match="impossible keys"):
        parse_index(index_of(long + copies))


def originals():
    mixed = BundleBuilder(3).unit("e/part_0", KEYS, versions=np.abs, freqs=np.abs, filtered=[1])
    mixed.unit("e/part_0/Adagrad", [0, 5]).hash_table("t", KEYS, slots=["Adam"]).hash_table("u", KEYS, False)
    yield mixed.records, bytes(mixed.data)
    for prefix in ("tfra-ckpt-float16/ckpt-4", "tfra-v1-adam/model.ckpt-4"):
        index, data = (SAMPLES / f"{prefix}.{suffix}" for suffix in ("index", "data-00000-of-00001"))
        yield parse_index(index.read_bytes()), data.read_bytes()


ORIGINALS = list(originals())
EDITS = st.lists(
    st.tuples(
        st.sampled_from(["key", "value", "value", "field", "field", "index", "data"]),
        st.integers(0, 10_000),
        st.integers(0, 10_000),
        st.integers(0, 3),
        st.binary(max_size=3) | st.sampled_from([0, 1, 2**31, 2**62, 2**64 - 1]).map(varint),
    ),
    min_size=1,
    max_size=3,
)


def edited(raw, at, removed, added):
    at %= len(raw) + 1
    return raw[:at] + added + raw[at + removed :]


@settings(max_examples=250)
@given(st.integers(0, len(ORIGINALS) - 1), EDITS)
def test_damaged_input_raises_checkpoint_error_in_bounded_memory(tmp_path, original, edits):
    records, data = dict(ORIGINALS[original][0]), ORIGINALS[original][1]
    # Edits to records come with valid checksums, or they would never get past the first test.
    for kind, which, at, removed, added in edits:
        key = sorted(records)[which % len(records)]
        if kind == "key":
            records[edited(key, at, removed, added)] = records.pop(key)
        elif kind == "value":
            records[key] = edited(records[key], at, removed, added)
        elif kind == "field":
            records[key] += varint((at % 7 + 1) << 3) + added
    files = {"index": build_index(records), "data": data}
    for kind, _, *edit in edits:
        if kind in files:
            files[kind] = edited(files[kind], *edit)
    (tmp_path / "m.index").write_bytes(files["index"])
    (tmp_path / "m.data-00000-of-00001").write_bytes(files["data"])
    tracemalloc.start()
    try:
        checkpoint = kv.open_checkpoint(tmp_path)
        checkpoint.verify()
        for name, table in checkpoint.tables.items():
            assert sum(map(len, checkpoint.read(name))) == table.rows
    except kv.CheckpointError as error:
        assert str(tmp_path) in str(error)  # noqa: PT017
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 8 << 20
