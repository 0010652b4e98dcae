"""The file of named arrays: dense weights, optimizer state and the tables' pools, end to end."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from keras_kv_ckpt.checkpoint.manifest import DENSE, DTYPE, SavedArray, SavedTable, checksum_of
from keras_kv_ckpt.checkpoint.storage import Location, bytes_of
from keras_kv_ckpt.errors import CheckpointError, DamagedCheckpointError
from keras_kv_ckpt.table.rows import Floats


def check_dense(dense: Mapping[str, NDArray[Any]], trainable: Collection[str], directory: Location) -> None:
    for name, array in dense.items():
        if not re.match(DTYPE, array.dtype.name):
            raise CheckpointError(
                f"{name!r} was not saved to {directory}: {array.dtype} is not a number type."
            )
    for name in trainable:
        if not np.isfinite(dense[name]).all():
            raise CheckpointError(
                f"Nothing was saved to {directory}: the weight {name!r} holds NaN or infinity."
            )


def write_dense(
    folder: Location,
    dense: Mapping[str, NDArray[Any]],
    tables: Mapping[str, SavedTable],
    pools: Mapping[str, Floats | None],
) -> tuple[dict[str, SavedArray], dict[str, SavedTable]]:
    """Writes the file, and returns the manifest's entries for `dense`, and `tables` with their pools."""
    present = {name: pool for name, pool in pools.items() if pool is not None}
    saved = _write_arrays(folder / DENSE, [*dense.values(), *present.values()])
    saved_pools = dict(zip(present, saved[len(dense) :], strict=True))
    return (
        dict(zip(dense, saved[: len(dense)], strict=True)),
        {name: replace(table, pool=saved_pools.get(name)) for name, table in tables.items()},
    )


def _write_arrays(file: Location, arrays: Sequence[NDArray[Any]]) -> list[SavedArray]:
    saved: list[SavedArray] = []
    if not arrays:
        return saved
    offset = 0
    with file.create() as write:
        for array in arrays:
            native = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
            data = bytes_of(np.ascontiguousarray(native))
            write(data)
            saved.append(SavedArray(array.dtype.name, array.shape, offset, len(data), checksum_of(data)))
            offset += len(data)
    return saved


def read_arrays(file: Location, wanted: Sequence[SavedArray], file_size: int) -> list[NDArray[Any]]:
    """Reads and verifies some arrays of a file that should have `file_size` bytes."""
    if not wanted:
        return []
    if (size := file.size()) != file_size:
        raise DamagedCheckpointError(f"{file} has {size:,} bytes, but should have {file_size:,}.")
    if sum(saved.nbytes for saved in wanted) > size or any(saved.offset > size for saved in wanted):
        raise DamagedCheckpointError(f"{file} is too small for the arrays that its manifest lists.")
    arrays = [_room_for(file, saved) for saved in wanted]
    start = 0
    for stop in range(1, len(wanted) + 1):  # one read for each run of neighbours
        if stop == len(wanted) or wanted[stop].offset != wanted[stop - 1].offset + wanted[stop - 1].nbytes:
            file.read_into(wanted[start].offset, [bytes_of(array) for array in arrays[start:stop]])
            start = stop
    for saved, array in zip(wanted, arrays, strict=True):
        if checksum_of(bytes_of(array)) != saved.checksum:
            raise DamagedCheckpointError(
                f"{file} is damaged: the checksum of the array at byte {saved.offset:,} does not match."
            )
    return arrays


def _room_for(file: Location, saved: SavedArray) -> NDArray[Any]:
    if saved.dtype not in np.sctypeDict:
        import ml_dtypes  # noqa: F401 (teaches numpy bfloat16 and the 8-bit floats)
    try:
        if math.prod(saved.shape) * np.dtype(saved.dtype).itemsize == saved.nbytes:
            return np.empty(saved.shape, saved.dtype)
    except (TypeError, ValueError):
        pass
    raise DamagedCheckpointError(
        f"{file} does not fit its manifest: {saved.nbytes:,} bytes are not {saved.dtype} of shape "
        f"{saved.shape}."
    )
