"""A file that our writers leave among bare arrays, with what those cannot tell."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from keras_kv_ckpt.checkpoint.storage import Location
from keras_kv_ckpt.errors import DamagedCheckpointError
from keras_kv_ckpt.formats.folder import Folder
from keras_kv_ckpt.table.rows import MAX_DIM

NOTE = "kv-ckpt.json"


class Note(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Tables go by the spelling of their names in files.

    Attributes:
        parts: How many parts each of EasyRec's variables has.
        adamax: The tables whose slots are Adamax's, which TFRA names like Adam's.
    """

    dims: dict[str, Annotated[int, Meta(ge=1, le=MAX_DIM)]] = msgspec.field(default_factory=dict)
    parts: Annotated[int, Meta(ge=1)] | None = None
    adamax: tuple[str, ...] = ()


def write_note(folder: Location, note: Note) -> None:
    with (folder / NOTE).create() as write:
        write(msgspec.json.format(msgspec.json.encode(note)))


def read_note(folder: Folder | None) -> Note:
    if folder is None or NOTE not in folder.files:
        return Note()
    file = folder.location / NOTE
    try:
        return msgspec.json.decode(file.read(), type=Note)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedCheckpointError(f"{file} is damaged ({error}). Remove it, and pass `dim=`.") from None
