"""Finds tensors in a bundle. Only the index is read here; an `Array` streams the rest."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from keras_kv_ckpt.checkpoint.storage import Location
from keras_kv_ckpt.errors import CheckpointError, DamagedCheckpointError
from keras_kv_ckpt.formats.arrays import Array, UnreadableTableError
from keras_kv_ckpt.formats.bundle.index import parse_index
from keras_kv_ckpt.formats.bundle.wire import Message, read_bytes, read_varint
from keras_kv_ckpt.formats.folder import Folder

DTYPES = {
    1: "float32",
    2: "float64",
    3: "int32",
    6: "int8",
    7: "string",
    9: "int64",
    10: "bool",
    14: "bfloat16",
    19: "float16",
}
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_ITERATIONS = re.compile(r"(.*/)?(iter|_iterations)/\.ATTRIBUTES/VARIABLE_VALUE")
_MAX_RANK = 254


@dataclass(frozen=True)
class Slice:
    """A piece of a tensor: a start and a length (-1 for all) per axis, and DeepRec's range of hashes."""

    extents: tuple[tuple[int, int], ...]
    hashes: tuple[int, int]


@dataclass(frozen=True)
class Entry:
    dtype: str
    shape: tuple[int, ...]
    shard: int
    offset: int
    size: int
    checksum: int
    slices: tuple[Slice, ...]
    is_hash_table: bool


class Bundle:
    """The tensors under one prefix, such as `model.ckpt-100`."""

    def __init__(self, folder: Folder, prefix: str) -> None:
        self.folder, self.prefix = folder, prefix
        self.location: Location = folder.location / prefix
        index = folder.location / f"{prefix}.index"
        self.url = index.url
        with self._parsing():
            self._records = parse_index(index.read())
            if b"" not in self._records:
                raise ValueError("it has no header")
            header = Message(self._records[b""])
            self._shards = header.number(1)
            if header.number(2) or header.message(3).number(2) > 1:
                raise CheckpointError(f"{self.url} is big-endian, or needs a newer version of the format.")
            # Keys that begin with a zero byte are the slices of other entries.
            self.names = [key.decode() for key in self._records if key and key[0]]

    def __contains__(self, name: str) -> bool:
        return name.encode() in self._records

    def entry(self, name: str) -> Entry:
        return self._entry(name.encode(), name)

    def array(self, name: str) -> Array:
        entry = self.entry(name)
        if entry.slices:
            raise UnreadableTableError(f"{self.url}: {name!r} is saved in slices, where it should be whole.")
        return self._array(entry, name)

    def slice(self, name: str, extents: tuple[tuple[int, int], ...]) -> Array:
        label = f"{name}, slice {extents[0]}"
        return self._array(self._entry(slice_key(name, extents), label), label)

    @cached_property
    def step(self) -> int | None:
        """The global step, or else the optimizers' number of iterations if they agree on one."""
        names = ["global_step"] if "global_step" in self else filter(_ITERATIONS.fullmatch, self.names)
        counters = [name for name in names if self.entry(name).dtype in ("int32", "int64")]
        steps = {int(next(array.ints(1))[0]) for array in map(self.array, counters) if not array.shape}
        return steps.pop() if len(steps) == 1 and min(steps) >= 0 else None

    @cached_property
    def variables(self) -> dict[str, str]:
        """In an object-based checkpoint, the entry of each variable by the name that TensorFlow gave it."""
        if _OBJECT_GRAPH not in self:
            return {}
        entry = self.entry(_OBJECT_GRAPH)
        file = self._data_file(entry, _OBJECT_GRAPH)
        stored = bytearray(entry.size)
        file.read_into(entry.offset, [memoryview(stored)])
        with self._parsing():
            # A string tensor is its lengths, their checksum, and then its bytes.
            size, at = read_varint(data := bytes(stored), 0)
            graph = Message(read_bytes(data, at + 4, size)[0])
            attributes = (attribute for node in graph.messages(1) for attribute in node.messages(2))
            return {attribute.blob(2).decode(): attribute.blob(3).decode() for attribute in attributes}

    def _entry(self, key: bytes, label: str) -> Entry:
        with self._parsing():
            if key not in self._records:
                raise ValueError(f"it lacks the entry {label!r}")
            message = Message(self._records[key])
            shape = tuple(axis.number(1) for axis in message.message(2).messages(2))
            slices = tuple(
                Slice(
                    tuple((extent.number(1), extent.number(2, -1)) for extent in piece.messages(1)),
                    (piece.number(100), piece.number(101)),
                )
                for piece in message.messages(7)
            )
            shard, offset, size, checksum = (message.number(field) for field in (3, 4, 5, 6))
            if min(*shape, offset, size) < 0 or len(shape) > _MAX_RANK:
                raise ValueError(f"{label!r} has an impossible shape or place")
            if any(not 1 <= len(piece.extents) == len(shape) for piece in slices):
                raise ValueError(f"{label!r} has a slice of another rank than its own")
            dtype = DTYPES.get(message.number(1), f"type {message.number(1)}")
            return Entry(dtype, shape, shard, offset, size, checksum, slices, bool(message.number(100)))

    def _array(self, entry: Entry, label: str) -> Array:
        if entry.dtype == "string" or entry.dtype not in DTYPES.values():
            raise UnreadableTableError(
                f"{self.url}: {label!r} holds {entry.dtype} data, which cannot be read."
            )
        file = self._data_file(entry, label) if entry.size else self.location
        array = Array(file, entry.dtype, entry.shape, entry.offset, entry.checksum, label)
        if array.nbytes != entry.size:
            raise DamagedCheckpointError(
                f"{self.url}: {label!r} has {entry.size:,} bytes, which do not fit its shape {entry.shape}."
            )
        return array

    def _data_file(self, entry: Entry, label: str) -> Location:
        stem = f"{self.prefix}.data-{entry.shard:05d}-of-"
        name = f"{stem}{self._shards:05d}"
        if name not in self.folder.files:
            # DeepRec's header counts devices that wrote nothing; its file names do not.
            others = [match[0] for match in self.folder.matches(re.compile(re.escape(stem) + r"\d+"))]
            if len(others) != 1:
                raise DamagedCheckpointError(f"{(self.folder.location / name).url} is missing.")
            name = others[0]
        file, size, end = self.folder.location / name, self.folder.files[name], entry.offset + entry.size
        if end > size:
            raise DamagedCheckpointError(
                f"{file.url} is cut short: it has {size:,} bytes, but {label!r} ends at {end:,}."
            )
        return file

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise DamagedCheckpointError(f"{self.url} is damaged: {error}.") from None


def slice_key(name: str, extents: tuple[tuple[int, int], ...]) -> bytes:
    """The key of a slice's own entry, as TensorFlow's `EncodeTensorNameSlice` makes it."""
    escaped = name.encode().replace(b"\0", b"\0\xff")  # UTF-8 has no 0xff, the other byte to escape
    numbers = b"".join(_ordered(number) for extent in extents for number in extent)
    return b"\0" + escaped + b"\0\1\1" + bytes([len(extents)]) + numbers


def _ordered(number: int) -> bytes:
    """A signed number whose bytes sort as it does. Its leading bits tell its length."""
    if number < 0:
        return bytes(byte ^ 0xFF for byte in _ordered(~number))
    size = number.bit_length() // 7 + 1
    return (((1 << size) - 1) << (7 * size) | number).to_bytes(size, "big")
