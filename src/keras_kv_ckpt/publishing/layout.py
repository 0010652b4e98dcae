"""What a model's keys in Redis are called, and what they hold."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from keras_kv_ckpt.publishing.server import PublishError, Server
from keras_kv_ckpt.publishing.wire import command
from keras_kv_ckpt.table.rows import MAX_DIM

MODEL, PREFIX = "default", "kv-ckpt"

# A table's hash has these two fields beside its keys. Neither is eight bytes long, as a key is.
VERSION, POOL = "version", "pool"
EXTRA_FIELDS = 2


class ServedTable(Struct, frozen=True):
    """A table is the hash `base`, overlaid with the hash `changes` for as long as that exists."""

    rows: int
    dim: Annotated[int, Meta(ge=1, le=MAX_DIM)]
    mask_zero: bool
    base: str
    changes: str | None = None


class Version(Struct, frozen=True):
    """One published state of a model's tables.

    Attributes:
        id: Its name, which is never used again.
        step: That of its checkpoint.
        checkpoint: The id of its checkpoint, if that is in our format.
        tables: The `rows`, `dim` and `mask_zero` of each table, by name.
    """

    layout: Literal[1]
    id: str
    step: int | None
    checkpoint: str | None
    tables: dict[str, ServedTable]


class Namespace:
    """The keys of one model. Each begins with `root`, and none is ever found by a pattern."""

    def __init__(self, model: str, prefix: str) -> None:
        for argument, text in (("model", model), ("prefix", prefix)):
            if not isinstance(text, str) or not text:
                raise ValueError(f"`{argument}` must be a string, and not empty. Received: {text!r}")
        self.model = model
        self.root = f"{prefix}:{model.replace('%', '%25').replace(':', '%3A')}:"
        self.head, self.lease, self.hashes = (self.root + name for name in ("head", "lease", "hashes"))

    def served(self, server: Server) -> Version | None:
        content = server.call(command("HGET", self.head, "manifest"))
        try:
            return None if content is None else msgspec.json.decode(content, type=Version)
        except msgspec.DecodeError as error:
            raise PublishError(
                f"{self.head} in {server.name} is not by this release of keras-kv-ckpt ({error}). "
                "Upgrade, or use another `model`."
            ) from error
