"""Writes a bundle whose tensors arrive in chunks, several at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from keras_kv_ckpt.checkpoint.storage import Location, Write, bytes_of
from keras_kv_ckpt.formats.arrays import storage_dtype
from keras_kv_ckpt.formats.bundle.index import build_index, masked
from keras_kv_ckpt.formats.bundle.reader import DTYPES
from keras_kv_ckpt.formats.bundle.wire import blob_field, fixed32_field, number_field
from keras_kv_ckpt.formats.model_directory import STATE_FILE

_DTYPE_NUMBERS = {name: number for number, name in DTYPES.items()}


class Tensor:
    """A tensor that grows at the end of a data file, until the next one in that file is begun."""

    def __init__(self, write: Write, shard: int, offset: int, dtype: str, row_shape: tuple[int, ...]) -> None:
        self._write, self._shard, self._offset = write, shard, offset
        self._dtype, self._row_shape = dtype, row_shape
        self._rows = self._size = self._crc = 0

    @property
    def end(self) -> int:
        return self._offset + self._size

    def append(self, rows: NDArray[Any]) -> None:
        data = bytes_of(np.ascontiguousarray(rows, storage_dtype(self._dtype)))
        self._write(data)
        self._crc = google_crc32c.extend(self._crc, data)
        self._rows += len(rows)
        self._size += len(data)

    def entry(self, is_scalar: bool = False) -> bytes:
        shape = () if is_scalar else (self._rows, *self._row_shape)
        return b"".join(
            [
                number_field(1, _DTYPE_NUMBERS[self._dtype]),
                blob_field(2, b"".join(blob_field(2, number_field(1, size)) for size in shape)),
                number_field(3, self._shard),
                number_field(4, self._offset),
                number_field(5, self._size),
                fixed32_field(6, masked(self._crc)),
            ]
        )


class BundleWriter:
    """Tensors that are written side by side go to different data files. Names may share a tensor."""

    def __init__(self, files: list[Write]) -> None:
        self._files = files
        self._last: dict[int, Tensor] = {}
        self.entries: dict[bytes, bytes] = {}

    def begin(self, shard: int, dtype: str, row_shape: tuple[int, ...] = ()) -> Tensor:
        offset = self._last[shard].end if shard in self._last else 0
        self._last[shard] = Tensor(self._files[shard], shard, offset, dtype, row_shape)
        return self._last[shard]

    def finish(self, name: str, tensor: Tensor) -> None:
        self.entries[name.encode()] = tensor.entry()

    def add_step(self, step: int) -> None:
        tensor = self.begin(0, "int64")
        tensor.append(np.array([step]))
        self.entries[b"global_step"] = tensor.entry(is_scalar=True)


def prefix_for(step: int | None) -> str:
    return "model.ckpt" if step is None else f"model.ckpt-{step}"


@contextmanager
def write_model_directory(folder: Location, step: int | None, shards: int = 1) -> Iterator[BundleWriter]:
    """Writes what TF1's saver does: a bundle with `global_step`, and a `checkpoint` file that names it."""
    prefix = prefix_for(step)
    with ExitStack() as stack:
        names = (f"{prefix}.data-{shard:05d}-of-{shards:05d}" for shard in range(shards))
        writer = BundleWriter([stack.enter_context((folder / name).create()) for name in names])
        if step is not None:
            writer.add_step(step)
        yield writer
    header = number_field(1, shards) + blob_field(3, number_field(1, 1))
    with (folder / f"{prefix}.index").create() as write:
        write(build_index({b"": header, **writer.entries}))
    with (folder / STATE_FILE).create() as write:
        write(f'model_checkpoint_path: "{prefix}"\nall_model_checkpoint_paths: "{prefix}"\n'.encode())
