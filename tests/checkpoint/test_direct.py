import errno
import os
import sys

import numpy as np
import pytest

from keras_kv_ckpt.checkpoint import direct
from keras_kv_ckpt.checkpoint.storage import locate
from keras_kv_ckpt.checkpoint.writer import Writer
from keras_kv_ckpt.errors import DamagedCheckpointError
from keras_kv_ckpt.table.aligned import PAGE, disk_buffer
from tests.checkpoint.helpers import load, new_table, save, state

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux bypasses the page cache")

MIB = 1 << 20


@pytest.fixture
def data():
    data = disk_buffer(24 * MIB)
    data[:] = np.random.default_rng(0).integers(0, 256, len(data), np.uint8)
    return data


@pytest.fixture(params=["willing", "in bits", "refusing"])
def disk(request, monkeypatch):
    """The disk as it is, one that moves less than it is asked to, and one that wants another alignment."""
    import fcntl

    def guard(real):
        def call(descriptor, buffers):
            if request.param == "refusing" and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
                raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
            return real(descriptor, [buffers[0][: 3 * PAGE]] if request.param == "in bits" else buffers)

        return call

    monkeypatch.setattr(os, "readv", guard(os.readv))
    monkeypatch.setattr(os, "writev", guard(os.writev))


def uncache(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def pages(data):
    return [page.data for page in data.reshape(-1, PAGE)]


@pytest.mark.parametrize("odd", [0, 1, PAGE + 7])
def test_any_mix_of_buffers_is_written_in_order(tmp_path, data, disk, odd):
    start = direct.SMALL_BYTES + MIB
    with locate(tmp_path / "file").create() as write:
        write(data[:start].data, b"")
        write(*pages(data[start : 16 * MIB]))  # more than one system call takes
        write(data[16 * MIB :][:odd].tobytes(), data[16 * MIB + odd : -5].data)
    assert (tmp_path / "file").read_bytes() == data[:-5].tobytes()


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("offset", [0, 5, MIB])
def test_reads_fill_their_buffers_or_say_that_the_file_is_short(tmp_path, data, disk, cached, offset):
    data[:-5].tofile(tmp_path / "file")
    if not cached:
        uncache(tmp_path / "file")
    out = disk_buffer(8 * MIB)
    locate(tmp_path / "file").read_into(offset, pages(out))
    np.testing.assert_array_equal(out, data[offset:][: len(out)])
    with pytest.raises(DamagedCheckpointError, match="cut short"):
        locate(tmp_path / "file").read_into(16 * MIB + offset, [out.data])


def test_a_large_table_comes_back_from_the_disk_and_every_key_is_found(tmp_path):
    keys = np.arange(98_000) * 7919  # as full as an index gets, so that probes cross its regions
    table = new_table(keys, dim=16)
    checkpoint = save(Writer(tmp_path), table)
    for path in tmp_path.rglob("*.bin"):
        uncache(path)
    loaded = load(checkpoint)
    assert state(loaded) == state(table)
    np.testing.assert_array_equal(loaded.lookup(keys), table.lookup(keys))
    assert not loaded.contains(keys + 1).any()


def test_a_python_that_cannot_ask_the_page_cache_still_restores(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)
    file = tmp_path / "data"
    file.write_bytes(b"x" * MIB)
    with file.open("rb", buffering=0) as opened:
        assert not direct._cache_lacks(opened, 0)
