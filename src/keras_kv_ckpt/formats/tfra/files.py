"""The `-keys` and `-values` files of TFRA's `FileSystemSaver`, which store neither dtypes nor the dim."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from keras_kv_ckpt.errors import DamagedCheckpointError
from keras_kv_ckpt.formats.arrays import (
    KEY_DTYPES,
    VALUE_DTYPES,
    Array,
    ArrayPart,
    UnreadableTableError,
    storage_dtype,
)
from keras_kv_ckpt.formats.folder import Folder
from keras_kv_ckpt.formats.table import first_missing

TABLE_FILE = re.compile(r"(.+)-(keys|values)")
_NUMBER = "([0-9]{1,9})"
SHARD = re.compile(rf"(.+)_mht_{_NUMBER}of{_NUMBER}(?:_\d+)?(?:_rank{_NUMBER}_size{_NUMBER})?")
_STRING_KEY_BYTES = 24


@dataclass(frozen=True)
class Layout:
    key_dtype: str
    value_dtype: str
    dim: int

    def __str__(self) -> str:
        return f"key_dtype={self.key_dtype!r}, value_dtype={self.value_dtype!r}, dim={self.dim}"

    def fits(self, key_bytes: int, value_bytes: int) -> bool:
        rows, rest = divmod(key_bytes, _itemsize(self.key_dtype))
        return not rest and value_bytes == rows * self.dim * _itemsize(self.value_dtype)


class Shard(NamedTuple):
    """What a name like `users_mht_1of2_rank0_size4` says. Only `number` counts from 1."""

    variable: str
    number: int = 1
    tables: int = 1
    rank: int = 0
    ranks: int = 1

    @classmethod
    def parse(cls, stem: str) -> "Shard":
        match = SHARD.fullmatch(stem.rpartition("/")[2])
        return cls(match[1], *map(int, filter(None, match.groups()[1:]))) if match else cls(stem)

    def __str__(self) -> str:
        return f"{self.variable}_mht_{self.number}of{self.tables}_rank{self.rank}_size{self.ranks}"


def group_shards(stems: Sequence[str], where: str) -> dict[str, list[str]]:
    """Each variable's `stems` in their order. They must be all the shards of one split."""
    found: dict[str, dict[int, str]] = defaultdict(dict)
    firsts: dict[str, tuple[Shard, str]] = {}
    for stem in stems:
        shard = Shard.parse(stem)
        first, first_stem = firsts.setdefault(shard.variable, (shard, stem))
        place = shard.rank * shard.tables + shard.number - 1
        if (shard.tables, shard.ranks) != (first.tables, first.ranks) or place in found[shard.variable]:
            raise DamagedCheckpointError(
                f"{where} has both {first_stem} and {stem}: one is stale, from another save. Remove it."
            )
        if not (1 <= shard.number <= shard.tables and shard.rank < shard.ranks):
            raise DamagedCheckpointError(f"{where}: {stem} has an impossible shard number.")
        found[shard.variable][place] = stem
    for variable, (first, _) in firsts.items():
        rank, index = divmod(first_missing(found[variable]), first.tables)
        if rank < first.ranks:
            missing = first._replace(number=index + 1, rank=rank)
            raise DamagedCheckpointError(f"{where}: the shard {missing} is missing.")
    return {variable: [stem for _, stem in sorted(places.items())] for variable, places in found.items()}


def find_stems(folder: Folder) -> list[str]:
    """The shards that a file's name speaks of, and pairs of files under any other name."""
    files = Counter(match[1] for match in folder.matches(TABLE_FILE))
    return [stem for stem, count in files.items() if count == 2 or SHARD.fullmatch(stem)]


def find_shards(folder: Folder) -> dict[str, list[str]]:
    stems = find_stems(folder)
    for stem, suffix in product(stems, ("-keys", "-values")):
        if stem + suffix not in folder.files:
            raise DamagedCheckpointError(f"{folder.location / (stem + suffix)} is missing.")
    return group_shards(stems, str(folder))


def read_part(folder: Folder, stem: str, layout: Layout) -> ArrayPart:
    key_bytes, value_bytes = _sizes(folder, stem)
    if not layout.fits(key_bytes, value_bytes):
        raise DamagedCheckpointError(
            f"{_describe(folder, stem)}, which do not fit {layout}: a file is cut short or stale."
        )
    rows = key_bytes // _itemsize(layout.key_dtype)
    return ArrayPart(
        Array(folder.location / f"{stem}-keys", layout.key_dtype, (rows,)),
        Array(folder.location / f"{stem}-values", layout.value_dtype, (rows, layout.dim)),
    )


def settle_layout(
    folder: Folder,
    stems: Sequence[str],
    dim: int | None,
    key_dtype: str | None,
    value_dtype: str | None,
    is_dim_saved: bool = False,
) -> Layout:
    """The one layout that fits the files' sizes and what is known, or an error that says what to pass."""
    sizes = [_sizes(folder, stem) for stem in stems]
    stem = max(stems, key=lambda stem: _sizes(folder, stem))
    key_bytes, value_bytes = _sizes(folder, stem)
    if not key_bytes and not dim:
        raise UnreadableTableError(f"{_describe(folder, stem)}, which do not tell the dim. Pass `dim=`.")
    if key_bytes and not value_bytes:
        raise DamagedCheckpointError(f"{_describe(folder, stem)}: the save did not finish.")
    layouts = []
    for keys, values in product(
        [key_dtype] if key_dtype else KEY_DTYPES, [value_dtype] if value_dtype else VALUE_DTYPES
    ):
        width = dim or max(1, value_bytes * _itemsize(keys) // (key_bytes * _itemsize(values)))
        layout = Layout(keys, values, width)
        if layout.fits(key_bytes, value_bytes):
            layouts.append(layout)
    # A damaged shard is reported by name later; one that merely rules out int64 keys counts here.
    layouts = [layout for layout in layouts if all(layout.fits(*size) for size in sizes)] or layouts
    # Given the dim, the only other layouts with these sizes have int32 keys and 16-bit values, which
    # TFRA's tables on CPU do not offer.
    if dim and (default := Layout("int64", "float32", dim)) in layouts:
        return default
    if len(layouts) == 1:
        # Wider values, or twice as many narrower keys, would also make up for a dim that is too small.
        [layout] = layouts
        is_doubtful = {
            "key_dtype": not key_dtype and layout.key_dtype == "int32" and not any(k % 8 for k, _ in sizes),
            "value_dtype": not value_dtype and layout.value_dtype != "float32",
        }
        needed = [f"`{name}={getattr(layout, name)!r}`" for name, doubt in is_doubtful.items() if doubt]
        if needed and dim and not is_dim_saved:
            raise UnreadableTableError(
                f"{_describe(folder, stem)}. Either `dim={dim}` is wrong, or pass {' and '.join(needed)}."
            )
        return layout
    known = {"dim": dim, "key_dtype": key_dtype, "value_dtype": value_dtype}
    if layouts:
        unsettled = [f"`{name}=`" for name in known if len({getattr(each, name) for each in layouts}) > 1]
        raise UnreadableTableError(
            f"{_describe(folder, stem)}. TFRA does not store their layout, and several fit, such as "
            f"({layouts[0]}) and ({layouts[-1]}). Pass {', '.join(unsettled)}."
        )
    causes = [f"`{name}={value!r}` is wrong" for name, value in known.items() if value]
    causes.append("a file is cut short")
    if dim and value_bytes * _STRING_KEY_BYTES == key_bytes * dim * _itemsize(value_dtype or "float32"):
        causes.append("the keys are strings, which TFRA saves as addresses in its memory, past recovery")
    raise UnreadableTableError(f"{_describe(folder, stem)}, which fit no layout: {', or '.join(causes)}.")


def _sizes(folder: Folder, stem: str) -> tuple[int, int]:
    return folder.files[f"{stem}-keys"], folder.files[f"{stem}-values"]


def _describe(folder: Folder, stem: str) -> str:
    key_bytes, value_bytes = _sizes(folder, stem)
    return f"{folder.location / stem}-keys and -values have {key_bytes:,} and {value_bytes:,} bytes"


def _itemsize(dtype: str) -> int:
    return storage_dtype(dtype).itemsize
