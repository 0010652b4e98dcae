"""Reads `EmbeddingVariable`s, with their partitions, slots and increments.

A *unit* is one partition of a variable or of a slot. It has the entries `<unit>-keys`, `-values` and so on.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import repeat

import numpy as np

from keras_kv_ckpt.errors import DamagedCheckpointError
from keras_kv_ckpt.formats import slots
from keras_kv_ckpt.formats.arrays import KEY_DTYPES, Array, ArrayPart, Part, UnreadableTableError
from keras_kv_ckpt.formats.bundle.reader import Bundle
from keras_kv_ckpt.formats.model_directory import Save, number_of, step_of
from keras_kv_ckpt.formats.ownership import DEEPREC_BUCKETS
from keras_kv_ckpt.formats.table import Table, Tables, common_dim, described, first_missing
from keras_kv_ckpt.table.rows import Keys, Rows

_MARK = re.compile(r"(.+)-(?:versions|partition_offset)")
_PARTITION = re.compile(r"(.+)/part_([0-9]{1,9})(?:/(.+))?")
_SLOT = re.compile(rf"(.+)/({slots.OPTIMIZER}(?:_\d+)?)")

# The suffixes of keys, values, frequencies, versions and bucket offsets.
ADMITTED = ("-keys", "-values", "-freqs", "-versions", "-partition_offset")
FILTERED = ("-keys_filtered", None, "-freqs_filtered", "-versions_filtered", "-partition_filter_offset")
_INCREMENT = (*(f"-sparse_incr_{suffix[1:]}" for suffix in ADMITTED[:4]), "-incr_partition_offset")


def read_tables(save: Save) -> Tables:
    units = {match[1] for name in save.bundle.names if (match := _MARK.fullmatch(name))}
    units = {unit for unit in units if any(unit + suffix in save.bundle for suffix in ADMITTED[:2])}
    for increment in save.increments:
        changed = {
            name.removesuffix(_INCREMENT[3]) for name in increment.names if name.endswith(_INCREMENT[3])
        }
        if strangers := sorted(changed - units):
            raise DamagedCheckpointError(
                f"{increment.url} changes {strangers[0]!r}, which {save.bundle.url} lacks: it is stale."
            )
    # table -> slot's label ("" for the rows) -> partition -> unit
    found: dict[str, dict[str, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    for unit in sorted(units):
        name, label, number = parse_unit(unit, units)
        if (other := found[name][label].setdefault(number, unit)) != unit:
            raise DamagedCheckpointError(f"{save.bundle.url} has both {other!r} and {unit!r}.")
    return {name: described(_table, save, name, labels) for name, labels in found.items()}


def parse_unit(unit: str, units: Collection[str]) -> tuple[str, str, int]:
    """The unit's table, its slot's label (`""` for the rows) and its partition."""
    if match := _PARTITION.fullmatch(unit):
        return match[1], match[3] or "", int(match[2])
    if (match := _SLOT.fullmatch(unit)) and match[1] in units:
        return match[1], match[2], 0
    return unit, "", 0


def _table(save: Save, name: str, labels: dict[str, dict[int, str]]) -> Table:
    count = max(max(partitions) for partitions in labels.values()) + 1
    for label in {"", *labels}:
        if (number := first_missing(labels.get(label, ()))) < count:
            unit = f"{name}/part_{number}/{label}".rstrip("/")
            raise DamagedCheckpointError(f"{save.bundle.url} lacks the partition {unit!r}.")
    units = {label: [numbered[number] for number in range(count)] for label, numbered in labels.items()}
    own = units.pop("")
    _refuse_ssd_storage(save.bundle, own)
    rows = _layers(save, own)
    slot_layers = {slot: _layers(save, names) for slot, names in slots.from_numbered(units).items()}
    waiting = [
        _Filtered(save.bundle, unit, save.step) for unit in own if unit + "-keys_filtered" in save.bundle
    ]
    _keep_common_statistics([part.statistics for layer in rows for part in layer], save.step is not None)
    _keep_common_statistics([part.statistics for part in waiting], save.step is not None)
    parts = [part for layers in (rows, *slot_layers.values()) for layer in layers for part in layer]

    def check() -> None:
        for statistics in (*(part.statistics for part in parts), *(part.statistics for part in waiting)):
            statistics.check_offsets()

    return Table(common_dim(parts), rows, slot_layers, waiting=waiting, check=check)


def _layers(save: Save, units: Sequence[str]) -> list[list["_Admitted"]]:
    layers = [[_Admitted(save.bundle, unit, ADMITTED, save.step) for unit in units]]
    for increment in save.increments:
        # DeepRec leaves out the units for which it records no changes.
        present = [unit for unit in units if any(unit + suffix in increment for suffix in _INCREMENT)]
        layers.append([_Admitted(increment, unit, _INCREMENT, save.step) for unit in present])
    return layers


def _refuse_ssd_storage(bundle: Bundle, units: Sequence[str]) -> None:
    for unit in units:
        stem = f"{bundle.prefix}-{unit.replace('/', '_')}"
        for name in (f"{stem}-ssd_record.index", f"{stem}-emb_files"):
            if name in bundle.folder.files or name in bundle.folder.folders:
                raise UnreadableTableError(
                    f"{bundle.folder.location / name} shows that {unit!r} keeps rows on SSD, outside the "
                    "checkpoint. That layout cannot be read: save the table from memory."
                )


class _Statistics:
    """The optional entries beside a unit's keys. An absent or empty one means "not recorded"."""

    def __init__(self, bundle: Bundle, names: Sequence[str], size: int, now: int | None) -> None:
        self.size, self.now = size, now
        self.counts, self.versions, self.offsets = (
            _integers(bundle, name, expected)
            for name, expected in zip(names, (size, size, DEEPREC_BUCKETS + 1), strict=True)
        )
        # Rows without a version count as updated when they were saved. An increment writes 0 for none.
        is_increment = names[1].endswith(_INCREMENT[3])
        self.first_version = 1 if is_increment else 0
        self.saved_at = number_of(bundle.prefix) if is_increment else step_of(bundle)

    def add_to(self, chunks: Iterator[Rows], size: int) -> Iterator[Rows]:
        counts = self.counts.ints(size) if self.counts else repeat(None)
        versions = self.versions.ints(size) if self.versions else repeat(None)
        for rows, count, version in zip(chunks, counts, versions, strict=False):
            ages = None
            if version is not None and self.now is not None:
                updated = np.where(version < self.first_version, self.saved_at or 0, version)
                ages = np.maximum(self.now - updated, 0)
            yield replace(rows, counts=count, ages=ages)

    def check_offsets(self) -> None:
        if self.offsets:
            offsets = next(self.offsets.ints(DEEPREC_BUCKETS + 1))
            if offsets[0] or offsets[-1] != self.size or (np.diff(offsets) < 0).any():
                raise DamagedCheckpointError(
                    f"{self.offsets} does not rise from 0 to the {self.size:,} keys that were saved."
                )


def _integers(bundle: Bundle, name: str, expected: int) -> Array | None:
    if name not in bundle or (array := bundle.array(name)).shape == (0,):
        return None
    if array.shape != (expected,) or array.dtype not in KEY_DTYPES:
        raise DamagedCheckpointError(
            f"{array} is {array.dtype} of shape {array.shape}, where {expected:,} integers are expected."
        )
    return array


def _keep_common_statistics(units: Sequence[_Statistics], has_step: bool) -> None:
    """A table has counts or ages for all of its rows, or for none."""
    has_counts = all(unit.counts for unit in units if unit.size)
    has_versions = has_step and all(unit.versions for unit in units if unit.size)
    for unit in units:
        unit.counts = unit.counts if has_counts else None
        unit.versions = unit.versions if has_versions else None


class _Admitted(ArrayPart):
    def __init__(self, bundle: Bundle, unit: str, suffixes: Sequence[str], now: int | None) -> None:
        keys, values, *others = (unit + suffix for suffix in suffixes)
        super().__init__(bundle.array(keys), bundle.array(values))
        self.statistics = _Statistics(bundle, others, self.size, now)

    def read_rows(self, size: int) -> Iterator[Rows]:
        return self.statistics.add_to(super().read_rows(size), size)


class _Filtered(Part):
    """Keys that DeepRec has seen, but not often enough to give them a row."""

    def __init__(self, bundle: Bundle, unit: str, now: int | None) -> None:
        keys, *others = (unit + suffix for suffix in FILTERED if suffix)
        self.keys = bundle.array(keys)
        self.url = self.keys.file.url
        _integers(bundle, keys, self.keys.rows)
        self.name, self.size, self.nbytes = str(self.keys), self.keys.rows, self.keys.nbytes
        self.statistics = _Statistics(bundle, others, self.size, now)

    def read_keys(self, size: int) -> Iterator[Keys]:
        return self.keys.ints(size)

    def read_rows(self, size: int) -> Iterator[Rows]:
        chunks = (Rows(keys, np.empty((len(keys), 0), np.float32)) for keys in self.read_keys(size))
        return self.statistics.add_to(chunks, size)
