"""The `.index` file: a LevelDB table of sorted keys and values. Damaged input raises `ValueError`."""

import itertools
import struct
from collections.abc import Iterator, Mapping

import google_crc32c

from keras_kv_ckpt.formats.bundle.wire import read_bytes, read_varint, varint

_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48
_TRAILER = struct.Struct("<BI")  # compression, checksum
# Every 16th key is stored whole, so honest keys take at most 16 times the bytes of their block.
_MAX_EXPANSION = 32


def masked(crc: int) -> int:
    """A CRC32C in the form in which LevelDB and TensorFlow store it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def parse_index(data: bytes) -> dict[bytes, bytes]:
    if len(data) < _FOOTER_BYTES or not data.endswith(_MAGIC):
        raise ValueError("it is cut short, or is not the index of a TensorFlow checkpoint")
    footer = data[-_FOOTER_BYTES:]
    *_, at = _handle(footer, 0)
    offset, size, _ = _handle(footer, at)
    records: dict[bytes, bytes] = {}
    end = 0
    for _, handle in _records(data, offset, size):
        offset, size, _ = _handle(handle, 0)
        if offset < end:
            raise ValueError("its blocks overlap")
        end = offset + size
        for key, value in _records(data, offset, size):
            if key in records:
                raise ValueError(f"it lists {key!r} twice")
            records[key] = value
    return records


def _handle(data: bytes, at: int) -> tuple[int, int, int]:
    offset, at = read_varint(data, at)
    size, at = read_varint(data, at)
    return offset, size, at


def _records(data: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    block, _ = read_bytes(data, offset, size + _TRAILER.size)
    compression, checksum = _TRAILER.unpack_from(block, size)
    if masked(google_crc32c.value(block[: size + 1])) != checksum:
        raise ValueError(f"the block at byte {offset} fails its checksum")
    if compression:
        raise ValueError("it is compressed (Snappy), which TensorFlow's savers never do")
    end = size - 4 * (int.from_bytes(block[max(0, size - 4) : size], "little") + 1)
    if end < 0:
        raise ValueError(f"the block at byte {offset} is too short")
    content, key, at, allowance = block[:end], b"", 0, _MAX_EXPANSION * size
    while at < end:
        shared, at = read_varint(content, at)
        unshared, at = read_varint(content, at)
        value_size, at = read_varint(content, at)
        suffix, at = read_bytes(content, at, unshared)
        value, at = read_bytes(content, at, value_size)
        allowance -= shared
        if shared > len(key) or allowance < 0:
            raise ValueError(f"the block at byte {offset} has impossible keys")
        key = key[:shared] + suffix
        yield key, value


def build_index(records: Mapping[bytes, bytes]) -> bytes:
    """An index with one data block, in which every key is stored whole."""
    data = bytearray()

    def add_block(items: list[tuple[bytes, bytes]]) -> bytes:
        encoded = [b"\0" + varint(len(key)) + varint(len(value)) + key + value for key, value in items]
        starts = list(itertools.accumulate(map(len, encoded[:-1]), initial=0))
        block = b"".join(encoded) + struct.pack(f"<{len(starts) + 1}I", *starts, len(starts))
        handle = varint(len(data)) + varint(len(block))
        data.extend(block + _TRAILER.pack(0, masked(google_crc32c.value(block + b"\0"))))
        return handle

    data_handle = add_block(sorted(records.items()))
    handles = add_block([]) + add_block([(max(records), data_handle)])
    return bytes(data) + handles.ljust(_FOOTER_BYTES - len(_MAGIC), b"\0") + _MAGIC
