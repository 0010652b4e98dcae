"""Reads `HashTable`s: `<table>/ids`, `<table>` and `<table>/slots/<label>`, each in slices by hash."""

from keras_kv_ckpt.errors import DamagedCheckpointError
from keras_kv_ckpt.formats import slots
from keras_kv_ckpt.formats.arrays import Array, ArrayPart
from keras_kv_ckpt.formats.bundle.reader import Bundle
from keras_kv_ckpt.formats.table import Table, Tables, common_dim, described

_IDS = "/ids"

Slices = dict[tuple[int, int], Array]
"""A tensor's pieces that have rows, by the start and length of their range of hashes."""


def read_tables(bundle: Bundle) -> Tables:
    # A Bloom filter is marked as a hash table too, but has no ids.
    ids = [name for name in bundle.names if name.endswith(_IDS) and bundle.entry(name).is_hash_table]
    names = [name.removesuffix(_IDS) for name in ids if bundle.entry(name).dtype == "int64"]
    return {name: described(_table, bundle, name) for name in names}


def _table(bundle: Bundle, name: str) -> Table:
    keys = _slices(bundle, name + _IDS)

    def parts(tensor: str) -> list[ArrayPart]:
        values = _slices(bundle, tensor)
        if values.keys() != keys.keys():
            raise DamagedCheckpointError(
                f"{bundle.url}: {tensor!r} has the hash ranges {sorted(values)}, "
                f"but its keys have {sorted(keys)}."
            )
        entry = bundle.entry(tensor)
        # This part has no rows, but carries the dim and dtype, which a table without keys has too.
        empty = Array(bundle.location, entry.dtype, (0, *entry.shape[1:]), entry=tensor)
        return [ArrayPart(range(0), empty), *(ArrayPart(keys[hashes], values[hashes]) for hashes in keys)]

    stem = f"{name}/slots/"
    labels = {
        tensor.removeprefix(stem).strip("/"): tensor
        for tensor in bundle.names
        if tensor.startswith(stem) and bundle.entry(tensor).is_hash_table
    }
    rows = parts(name)
    slot_parts = {slot: parts(tensor) for slot, tensor in slots.from_numbered(labels).items()}
    dim = common_dim(part for each in (rows, *slot_parts.values()) for part in each)
    return Table(dim, [rows], {slot: [each] for slot, each in slot_parts.items()}, variant="HashTable")


def _slices(bundle: Bundle, name: str) -> Slices:
    entry = bundle.entry(name)
    if not entry.shape:
        raise DamagedCheckpointError(f"{bundle.url}: {name!r} is a scalar, where rows are expected.")
    # Until a sharded saver merges them, slices go by their hashes, and the total of rows is left at 0.
    is_merged = entry.shape[0] > 0
    slices: Slices = {}
    for piece in entry.slices:
        if rows := piece.extents[0][1]:
            array = bundle.slice(name, piece.extents if is_merged else (piece.hashes,))
            if piece.hashes in slices or array.shape != (rows, *entry.shape[1:]):
                raise DamagedCheckpointError(f"{array} is listed twice, or has another shape than listed.")
            slices[piece.hashes] = array
    if is_merged and (total := sum(array.rows for array in slices.values())) != entry.shape[0]:
        raise DamagedCheckpointError(
            f"{bundle.url}: {name!r} has {entry.shape[0]:,} rows, but its slices have {total:,}."
        )
    return slices
