"""Reads `embed-<variable>-part-<rank>.key`, `.val` and `.bin` files."""

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from itertools import product

import numpy as np

from keras_kv_ckpt.errors import DamagedCheckpointError
from keras_kv_ckpt.formats import slots
from keras_kv_ckpt.formats.arrays import Array, ArrayPart, UnreadableTableError
from keras_kv_ckpt.formats.folder import Folder
from keras_kv_ckpt.formats.hints import Hints
from keras_kv_ckpt.formats.note import NOTE, read_note
from keras_kv_ckpt.formats.table import Table, Tables, described, first_missing
from keras_kv_ckpt.table.rows import Keys

FOLDER_SUFFIX = "-embedding"
PART_FILE = re.compile(r"embed-(.+)-part-(0|[1-9][0-9]{0,8})\.(key|val|bin)")
HANDLE = "__DummyVarHandle"

_HASHED_SLOT = re.compile(rf"(.+{HANDLE})__(.+){HANDLE}:0")
_FIXED_SLOT = re.compile(rf"(.+)__({slots.OPTIMIZER}(?:_\d+)?):0")
_SAMPLE_KEYS, _CONVINCING_KEYS = 1024, 64


def spelling(name: str) -> str:
    return name.replace("/", "__").removesuffix(":0").removesuffix(HANDLE)


def part_file(variable: str, rank: int, extension: str) -> str:
    return f"embed-{variable}-part-{rank}.{extension}"


def read_tables(folder: Folder, hints: Hints) -> Tables:
    files, note = _Files(folder), read_note(folder)
    slots_of: dict[str, dict[str, str]] = {}
    for variable in sorted(files.extensions, key=len):
        slot = _HASHED_SLOT.fullmatch(variable) or _FIXED_SLOT.fullmatch(variable)
        if slot and f"{slot[1]}:0" in slots_of:
            slots_of[f"{slot[1]}:0"][slot[2]] = variable
        elif slot and slot.re is _HASHED_SLOT:
            raise DamagedCheckpointError(
                f"{folder.location / part_file(f'{slot[1]}:0', 0, 'key')} is missing, but has slots."
            )
        else:
            slots_of[variable] = {}
    tables: Tables = {}
    for variable in sorted(slots_of):
        name = spelling(variable).replace("__", "/")
        if name in tables:
            raise DamagedCheckpointError(f"{folder} has two variables for the table {name!r}.")
        dim = note.dims.get(spelling(name)) or hints.of(name, spelling)[0]
        named = slots.from_numbered(slots_of[variable], alphabetical=files.is_hashed(variable))
        tables[name] = described(files.table, name, variable, named, dim)
    files.check_worker_count(note.parts)
    return tables


class _Files:
    """The part files of a folder, of which every variable must have one set per worker."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.extensions: dict[str, set[str]] = defaultdict(set)
        ranks: dict[tuple[str, str], set[int]] = defaultdict(set)
        for match in folder.matches(PART_FILE):
            self.extensions[match[1]].add(match[3])
            ranks[match[1], match[3]].add(int(match[2]))
        last = max(folder.matches(PART_FILE), key=lambda match: int(match[2]))
        self.workers = int(last[2]) + 1
        for variable, extensions in self.extensions.items():
            if "bin" in extensions and len(extensions) > 1:
                raise DamagedCheckpointError(
                    f"{folder} has both .bin and .key or .val files of {variable!r}."
                )
            for extension in ("key", "val") if self.is_hashed(variable) else ("bin",):
                if (rank := first_missing(ranks[variable, extension])) < self.workers:
                    raise DamagedCheckpointError(
                        f"{folder.location / part_file(variable, rank, extension)} is missing, unless "
                        f"{last[0]} is stale: all variables must have the same parts."
                    )

    def is_hashed(self, variable: str) -> bool:
        return "bin" not in self.extensions[variable]

    def table(self, name: str, variable: str, slot_variables: dict[str, str], dim: int | None) -> Table:
        variables = [variable, *slot_variables.values()]
        if any(self.is_hashed(slot) != self.is_hashed(variable) for slot in variables):
            raise DamagedCheckpointError(f"{self.folder}: {name!r} and its slots have files of two kinds.")
        if self.is_hashed(variable):
            self._check_none_is_emptied(variables)
            dim = self._dim_from_sizes(variables) or dim
        if dim is None:
            raise UnreadableTableError(
                f"The files of {name!r} in {self.folder} do not tell its dim. Pass `dim=`."
            )
        read_part = self._hashed_part if self.is_hashed(variable) else self._fixed_part
        rows, *others = ([[read_part(each, rank, dim) for rank in range(self.workers)]] for each in variables)
        if not self.is_hashed(variable):
            self._check_sizes_are_equal([part for layers in (rows, *others) for part in layers[0]])
        variant = "" if self.is_hashed(variable) else "fixed-size"
        return Table(dim, rows, dict(zip(slot_variables, others, strict=True)), variant=variant)

    def check_worker_count(self, noted: int | None) -> None:
        """Finds last parts that every variable lacks, or has left over."""
        workers = noted or self._workers_by_keys()
        if workers == self.workers:
            return
        cause = "missing" if workers > self.workers else "stale"
        variable = min(self.extensions)
        name = part_file(variable, min(workers, self.workers), min(self.extensions[variable]))
        fault = f"{self.folder.location / name} is {cause}"
        if noted:
            raise DamagedCheckpointError(f"{fault}: {NOTE} beside it says that there are {noted} parts.")
        raise DamagedCheckpointError(
            f"{fault}: the keys are split for {workers} workers. If all is there, put "
            f'{{"parts": {self.workers}}} in a file {NOTE} beside the parts.'
        )

    def _workers_by_keys(self) -> int:
        """EasyRec puts into part `r` the keys with `key % workers == r`. Others may split in any way."""
        hashed = list(filter(self.is_hashed, self.extensions))
        if not hashed:
            return self.workers
        if self.workers == 1:  # as when only the chief's disk was copied
            samples = [np.concatenate([self._sample(variable, 0) for variable in hashed])]
        else:
            largest = max(hashed, key=lambda variable: self._size(variable, 0, "key"))
            samples = [self._sample(largest, rank) - rank for rank in (0, 1)]
        workers, fewest = int(np.gcd.reduce(np.concatenate(samples))), min(map(len, samples))
        # A few keys may fit a multiple of the true count by chance.
        is_chance = fewest < _CONVINCING_KEYS and workers % self.workers == 0
        return self.workers if workers < 2 or not fewest or is_chance else workers

    def _sample(self, variable: str, rank: int) -> Keys:
        size = min(self._size(variable, rank, "key") // 8, _SAMPLE_KEYS)
        array = Array(self.folder.location / part_file(variable, rank, "key"), "int64", (size,))
        keys = next(array.ints(_SAMPLE_KEYS), np.empty(0, np.int64))
        return keys[keys >= 0]

    def _size(self, variable: str, rank: int, extension: str) -> int:
        return self.folder.files[part_file(variable, rank, extension)]

    def _dim_from_sizes(self, variables: Sequence[str]) -> int | None:
        """The dim on which most parts agree, so that the blame falls on one that was cut short."""
        sizes = [
            (self._size(*part, "key"), self._size(*part, "val"))
            for part in product(variables, range(self.workers))
        ]
        dims = [max(1, 2 * values // keys) for keys, values in sizes if keys]
        return statistics.mode(dims) if dims else None

    def _hashed_part(self, variable: str, rank: int, dim: int) -> ArrayPart:
        keys, values = (self.folder.location / part_file(variable, rank, kind) for kind in ("key", "val"))
        key_bytes, value_bytes = self._size(variable, rank, "key"), self._size(variable, rank, "val")
        rows = key_bytes // 8
        if key_bytes % 8 or value_bytes != rows * dim * 4:
            raise DamagedCheckpointError(
                f"{keys} has {key_bytes:,} bytes and {values.name} has {value_bytes:,}. These sizes do not "
                f"fit int64 keys with rows of dim {dim}: one of the table's files is cut short or stale."
            )
        return ArrayPart(Array(keys, "int64", (rows,)), Array(values, "float32", (rows, dim)))

    def _fixed_part(self, variable: str, rank: int, dim: int) -> ArrayPart:
        file, size = (
            self.folder.location / part_file(variable, rank, "bin"),
            self._size(variable, rank, "bin"),
        )
        rows, rest = divmod(size, 4 * dim)
        if rest:
            raise UnreadableTableError(
                f"{file} has {size:,} bytes, which are no whole rows of dim {dim}. "
                "Either `dim=` is wrong, or the file is cut short."
            )
        return ArrayPart(range(rank, rows * self.workers, self.workers), Array(file, "float32", (rows, dim)))

    def _check_none_is_emptied(self, variables: Sequence[str]) -> None:
        """Files cut to nothing look like those of a worker without keys, but then no slot has keys."""
        for rank in range(self.workers):
            empty = [variable for variable in variables if not self._size(variable, rank, "key")]
            if empty and any(self._size(slot, rank, "key") for slot in variables[1:]):
                raise DamagedCheckpointError(
                    f"{self.folder.location / part_file(empty[0], rank, 'key')} is empty, but that worker's "
                    "slots have keys: the save did not finish."
                )

    @staticmethod
    def _check_sizes_are_equal(parts: Sequence[ArrayPart]) -> None:
        shortest, longest = min(parts, key=lambda part: part.size), max(parts, key=lambda part: part.size)
        if shortest.size != longest.size or not shortest.size:
            raise DamagedCheckpointError(
                f"{shortest.name} is cut short: it has {shortest.size:,} rows, and {longest.name} has "
                f"{longest.size:,}."
            )
