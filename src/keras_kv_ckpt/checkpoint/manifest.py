"""The manifest, which says what a checkpoint holds and makes it one. `docs/format.md` describes each field.

Its content is untrusted: decoding checks every type, range and name.
"""

import json
import re
import secrets
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import xxhash
from msgspec import Meta, Struct

from keras_kv_ckpt.checkpoint.storage import Location
from keras_kv_ckpt.errors import CheckpointError, DamagedCheckpointError
from keras_kv_ckpt.table.keys import BUCKETS
from keras_kv_ckpt.table.rows import MAX_DIM, Section

FORMAT = "keras-kv-ckpt"
VERSION = 1

MANIFEST = "manifest.json"
DENSE = "dense.bin"
ID = re.compile(r"ckpt-[0-9]{8,18}-[0-9a-f]{12}")
_SHARD = r"table-[0-9]+\.(rows|waiting|pending)(-removed)?\.worker-[0-9]+\.bin"
OUR_FILE = re.compile(rf"{_SHARD}|dense\.bin|(manifest|worker-[0-9]+\.(done|failed))\.json(\.tmp)?")
DTYPE = r"\A(bool|(u?int|b?float|complex)[0-9]+(_[a-z0-9]+)?)\Z"

Id = Annotated[str, Meta(pattern=rf"\A{ID.pattern}\Z")]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Checksum = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]


class Shard(Struct, frozen=True):
    """One worker's file of rows, or of removed keys."""

    file: Annotated[str, Meta(pattern=rf"\A{_SHARD}\Z")]
    worker: Count
    rows: Annotated[int, Meta(ge=1, le=2**62)]
    block_rows: Annotated[int, Meta(ge=1, le=2**24)]
    checksum: Checksum


class SavedSection(Struct, frozen=True):
    total: Count
    whole: bool
    shards: tuple[Shard, ...] = ()
    removed: tuple[Shard, ...] = ()


class SavedArray(Struct, frozen=True):
    dtype: Annotated[str, Meta(pattern=DTYPE)]
    shape: Annotated[tuple[Count, ...], Meta(max_length=32)]
    offset: Count
    nbytes: Count
    checksum: Checksum


class SavedTable(Struct, frozen=True):
    dim: Annotated[int, Meta(ge=1, le=MAX_DIM)]
    slots: Annotated[tuple[str, ...], Meta(max_length=64)]
    mask_zero: bool
    clock: Count
    sections: dict[Section, SavedSection]
    pool: SavedArray | None = None

    def section(self, name: Section) -> SavedSection:
        return self.sections.get(name, SavedSection(total=0, whole=True))


class Ranking(Struct, frozen=True):
    """What makes one checkpoint better than another. Scores compete only under an equal ranking."""

    monitor: str
    mode: Literal["min", "max"]
    run: str | None = None


class Manifest(Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    id: Id
    created: str
    step: Count | None
    num_workers: Annotated[int, Meta(ge=1, le=BUCKETS)]
    chain: Annotated[tuple[Id, ...], Meta(max_length=1024)]
    abandoned: tuple[Id, ...]
    ranking: Ranking | None
    scores: dict[Id, float]
    best_only: bool
    metadata: dict[str, Any]
    training: dict[str, Any]
    dense: dict[str, SavedArray]
    tables: dict[str, SavedTable]

    def __post_init__(self) -> None:
        for name, table in self.tables.items():
            if len(set(table.slots)) < len(table.slots):
                raise ValueError(f"table {name!r} names a slot twice")
            pool = table.pool
            if pool and (pool.dtype != "float32" or pool.shape[1:] != (table.dim,) or not pool.shape[0]):
                raise ValueError(f"the pool of table {name!r} does not fit it")
            for section in table.sections.values():
                for shards in (section.shards, section.removed):
                    workers = [shard.worker for shard in shards]
                    if workers != sorted(set(workers)) or any(w >= self.num_workers for w in workers):
                        raise ValueError(f"the shards of table {name!r} do not fit its workers")
                if section.whole and section.total != sum(shard.rows for shard in section.shards):
                    raise ValueError(f"the shards of table {name!r} do not add up to its rows")
                if not section.whole and not self.chain:
                    raise ValueError(f"table {name!r} is an increment without a parent")

    @property
    def best(self) -> str | None:
        """The id of the best checkpoint so far. A tie goes to the earlier one."""
        if self.ranking is None or not self.scores:
            return None
        choose = min if self.ranking.mode == "min" else max
        return choose(sorted(self.scores, key=order_of), key=self.scores.__getitem__)


class _Header(Struct):
    format: Literal["keras-kv-ckpt"]
    version: int


def new_id(sequence: int) -> str:
    return f"ckpt-{sequence:08d}-{secrets.token_hex(6)}"


def order_of(checkpoint_id: str) -> tuple[int, str]:
    """The sequence number and the attempt, by which checkpoints sort."""
    _, sequence, attempt = checkpoint_id.split("-")
    return int(sequence), attempt


def shard_name(table: int, section: Section, worker: int, removed: bool = False) -> str:
    return f"table-{table}.{section}{'-removed' if removed else ''}.worker-{worker}.bin"


def checksum_of(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def as_json(name: str, value: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy of the argument `name` as it will read back, or an error if JSON cannot hold it."""

    def plain(item: object) -> Any:
        if isinstance(item, np.generic | np.ndarray) and item.dtype.kind in "biufU":
            return item.tolist()
        raise TypeError(f"{type(item).__name__} is not a JSON type")

    if value is not None and not isinstance(value, Mapping):
        raise ValueError(f"`{name}` must be a dict. Received: {name}={value!r}")
    try:
        text = json.dumps(dict(value or {}), default=plain, allow_nan=False, ensure_ascii=False)
        return msgspec.json.decode(text.encode(), type=dict[str, Any])
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` may hold only strings, finite numbers, booleans, None, lists and dicts: {error}"
        ) from error


def seal(body: bytes) -> bytes:
    """Puts in front of a manifest's `body` the first line, which holds the checksum of all the others."""
    return b'{"checksum": "%s",\n%s' % (checksum_of(body).encode(), body)


def encode_manifest(manifest: Manifest) -> bytes:
    content = msgspec.json.encode(manifest)
    msgspec.json.decode(content, type=Manifest)  # never commit what cannot be opened
    return seal(msgspec.json.format(content, indent=1).removeprefix(b"{\n") + b"\n")


def read_manifest(folder: Location) -> Manifest:
    file = folder / MANIFEST
    content = file.read()
    if content != seal(content.partition(b"\n")[2]):
        raise DamagedCheckpointError(f"{file} is damaged: its checksum does not match.")
    try:
        version = msgspec.json.decode(content, type=_Header).version
        if version != VERSION:
            raise CheckpointError(
                f"{file} has format version {version}, and this release reads version {VERSION}. "
                "Upgrade keras-kv-ckpt."
            )
        manifest = msgspec.json.decode(content, type=Manifest)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise DamagedCheckpointError(f"{file} is not a valid manifest: {error}") from error
    if ID.fullmatch(folder.name) and manifest.id != folder.name:
        raise DamagedCheckpointError(f"{file} belongs to another checkpoint, {manifest.id}.")
    return manifest
