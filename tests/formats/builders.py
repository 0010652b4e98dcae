"""Builds other systems' files from their documented layouts, without the package's writers."""

import itertools
import shutil
from pathlib import Path

import google_crc32c
import numpy as np

import keras_kv_ckpt as kv
from keras_kv_ckpt.checkpoint.base import Checkpoint, TableInfo
from keras_kv_ckpt.formats.bundle.index import build_index, masked
from keras_kv_ckpt.formats.bundle.reader import slice_key
from keras_kv_ckpt.formats.bundle.wire import blob_field, fixed32_field, number_field
from keras_kv_ckpt.table.rows import Rows

SAMPLES = Path(__file__).parent / "samples"
EXTREMES = [-(2**63), -2, -1, 0, 2**63 - 1]
_DTYPES = {"float32": 1, "float64": 2, "int32": 3, "int8": 6, "int64": 9, "bool": 10, "float16": 19}


def sample(name, tmp_path):
    return Path(shutil.copytree(SAMPLES / name, tmp_path / name))


def rows_of(keys, dim=4, salt=0):
    """A distinct row for each key and salt, exact in float32."""
    return (np.asarray(keys, np.int64)[:, None] % 100_003 * 16 + np.arange(dim) + salt / 4).astype(np.float32)


def shuffled(keys, seed=0):
    return np.random.default_rng(seed).permutation(np.asarray(keys, np.int64))


def read_all(checkpoint, name, *share, **options):
    """The table's rows, sorted by key."""
    chunks = list(checkpoint.read(name, *share, **options))
    table = checkpoint.tables[name]
    rows = Rows.concatenate(chunks or [Rows.empty(0, table.dim, table.slots)])
    return rows[np.argsort(rows.keys)]


def load(path, name, **options):
    return read_all(kv.open_checkpoint(path, **options), name)


def assert_rows(rows, keys, dim=4, **salts):
    """`rows` has exactly `keys`, with `rows_of` them, and the slots in `salts`."""
    keys = np.sort(np.asarray(keys, np.int64))
    np.testing.assert_array_equal(rows.keys, keys, strict=True)
    np.testing.assert_array_equal(rows.values, rows_of(keys, dim), strict=True)
    assert list(rows.slots) == list(salts)
    for slot, salt in salts.items():
        np.testing.assert_array_equal(rows.slots[slot], rows_of(keys, dim, salt), strict=True)


class Source(Checkpoint):
    """Tables of `rows_of` their keys, whose slots have the salts 1, 2 and so on."""

    path, format, step = "source", "test", 500

    def __init__(self, slots=("momentum", "velocity"), **tables):
        self.keys, self.metadata = {name: shuffled(keys) for name, keys in tables.items()}, {}
        self.tables = {name: TableInfo(len(keys), 4, tuple(slots)) for name, keys in tables.items()}

    def read_share(self, name, share):
        for keys in np.array_split(self.keys[name], 3):
            slots = {slot: rows_of(keys, 4, salt) for salt, slot in enumerate(self.tables[name].slots, 1)}
            yield share.select(Rows(keys, rows_of(keys), slots, keys % 11, keys % 13))

    def read_waiting(self, name, share):
        keys = np.array([10_001, 10_002])
        yield Rows(keys, np.empty((2, 0), np.float32), {}, keys % 11, keys % 13)


def _shape(shape):
    return blob_field(2, b"".join(blob_field(2, number_field(1, size) if size else b"") for size in shape))


class BundleBuilder:
    def __init__(self, step=None):
        self.data, self.records = bytearray(b"odd"), {b"": number_field(1, 1) + blob_field(3, b"\x08\x01")}
        if step is not None:
            self.add("global_step", np.int64(step))

    def add(self, name, array):
        array = np.asarray(array)
        raw = array.tobytes()
        self.records[name if isinstance(name, bytes) else name.encode()] = (
            number_field(1, _DTYPES[array.dtype.name])
            + _shape(array.shape)
            + number_field(4, len(self.data))
            + number_field(5, len(raw))
            + fixed32_field(6, masked(google_crc32c.value(raw)))
        )
        self.data += raw
        return self

    def drop(self, name):
        del self.records[name.encode()]
        return self

    def unit(self, name, keys, dim=4, salt=0, *, dtype="int64", versions=None, freqs=None, filtered=()):
        """An `EmbeddingVariable`. `versions` and `freqs` are functions of the keys."""
        for chosen, ending, offsets in ((keys, "", "offset"), (filtered, "_filtered", "filter_offset")):
            chosen, boundaries = _in_buckets(chosen)
            self.add(f"{name}-keys{ending}", chosen.astype(dtype))
            self.add(f"{name}-versions{ending}", versions(chosen) if versions else chosen[:0])
            self.add(f"{name}-freqs{ending}", freqs(chosen) if freqs else chosen[:0])
            self.add(f"{name}-partition_{offsets}", boundaries)
        return self.add(f"{name}-values", rows_of(_in_buckets(keys)[0], dim, salt))

    def increment(self, name, keys, salt, version=0, freq=0):
        keys, boundaries = _in_buckets(keys)
        self.add(f"{name}-sparse_incr_keys", keys)
        self.add(f"{name}-sparse_incr_values", rows_of(keys, 4, salt))
        self.add(f"{name}-sparse_incr_versions", np.full_like(keys, version))
        self.add(f"{name}-sparse_incr_freqs", np.full_like(keys, freq))
        return self.add(f"{name}-incr_partition_offset", boundaries)

    def tensible(self, name, pieces, merged):
        """One tensor of a `HashTable`, from `{(first hash, number of hashes): array}`."""
        example, slices, total = next(iter(pieces.values())), b"", 0
        for hashes, array in pieces.items():
            if not len(array) and (merged or hashes[0]):
                continue
            start, whole = total if merged else 0, [(0, -1)] * (array.ndim - 1)
            extents = blob_field(1, number_field(1, start) + number_field(2, len(array)))
            extents += blob_field(1, b"") * len(whole)
            fields = zip((100, 101, 102), (*hashes, hashes[1]), strict=True)
            slices += blob_field(7, extents + b"".join(number_field(*field) for field in fields))
            self.add(slice_key(name, ((start, len(array)), *whole) if merged else (hashes,)), array)
            total += len(array)
        self.records[name.encode()] = (
            number_field(1, _DTYPES[example.dtype.name])
            + _shape((total if merged else 0, *example.shape[1:]))
            + slices
            + number_field(100, 1)
        )
        return self

    def hash_table(
        self, name, keys, merged=True, slots=(), starts=(0, 21846, 43691, 65536), form=lambda x: x
    ):
        keys = shuffled(keys)
        by_range = {
            (start, stop - start): keys[(start <= keys & 0xFFFF) & (keys & 0xFFFF < stop)]
            for start, stop in itertools.pairwise(starts)
        }
        self.tensible(f"{name}/ids", by_range, merged)
        for salt, tensor in enumerate([name, *(f"{name}/slots/{slot}" for slot in slots)]):
            self.tensible(tensor, {at: form(rows_of(own, 4, salt)) for at, own in by_range.items()}, merged)
        return self

    def save(self, prefix, state=True):
        prefix.parent.mkdir(parents=True, exist_ok=True)
        Path(f"{prefix}.index").write_bytes(build_index(self.records))
        Path(f"{prefix}.data-00000-of-00001").write_bytes(self.data)
        if state:
            (prefix.parent / "checkpoint").write_text(f'model_checkpoint_path: "{prefix.name}"\n')
        return prefix


def _in_buckets(keys):
    keys = shuffled(keys, len(keys))
    keys = keys[np.argsort(keys % 1000, kind="stable")]
    return keys, np.searchsorted(keys % 1000, np.arange(1001)).astype(np.int32)


def easyrec_variable(folder, variable, keys, workers=3, dim=4, salt=0):
    folder.mkdir(parents=True, exist_ok=True)
    keys = shuffled(keys, salt)
    for rank in range(workers):
        stem, own = f"embed-{variable.replace('/', '__')}-part-{rank}", keys[keys % workers == rank]
        own.tofile(folder / f"{stem}.key")
        rows_of(own, dim, salt).tofile(folder / f"{stem}.val")


def easyrec_table(folder, name, keys, workers=3, dim=4, slots=("Adam", "Adam_1")):
    """A hash table whose slots each have their own order."""
    easyrec_variable(folder, f"{name}/DummyVarHandle:0", keys, workers, dim)
    for salt, slot in enumerate(slots, 1):
        easyrec_variable(folder, f"{name}/DummyVarHandle/{slot}/DummyVarHandle:0", keys, workers, dim, salt)


def easyrec_fixed(folder, name, ids, workers=3, slots=()):
    folder.mkdir(parents=True, exist_ok=True)
    for salt, variable in enumerate([name, *(f"{name}__{slot}" for slot in slots)]):
        for rank in range(workers):
            own = np.arange(-(-ids // workers)) * workers + rank
            rows_of(own, 4, salt).tofile(folder / f"embed-{variable}:0-part-{rank}.bin")


def tfra_pair(folder, stem, keys, dim=4, salt=0, key_dtype="int64", form=lambda x: x):
    folder.mkdir(parents=True, exist_ok=True)
    stem = stem if "_mht_" in stem else f"{stem}_mht_1of1_rank0_size1"
    np.asarray(keys, key_dtype).tofile(folder / f"{stem}-keys")
    form(rows_of(keys, dim, salt)).tofile(folder / f"{stem}-values")
