"""A file that our writers leave beside bare arrays, with the dims that those cannot tell."""

import json
from collections.abc import Mapping

from keras_kv_ckpt.checkpoint.storage import Location
from keras_kv_ckpt.errors import DamagedCheckpointError, whole_number
from keras_kv_ckpt.formats.folder import Folder
from keras_kv_ckpt.table.rows import MAX_DIM

NOTE = "kv-ckpt-dims.json"


def write_dims(folder: Location, dims: Mapping[str, int]) -> None:
    with (folder / NOTE).create() as write:
        write(json.dumps(dims, indent=1).encode())


def read_dims(folder: Folder) -> dict[str, int]:
    if NOTE not in folder.files:
        return {}
    file = folder.location / NOTE
    try:
        dims = json.loads(file.read())
        return {name: whole_number("dim", dim, maximum=MAX_DIM) for name, dim in dims.items()}
    except (ValueError, AttributeError, RecursionError) as error:
        raise DamagedCheckpointError(f"{file} is damaged ({error}). Remove it, and pass `dim=`.") from None
