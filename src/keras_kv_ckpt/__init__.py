"""Hash-table embeddings for Keras 3, with checkpoints that never lose a step."""

import importlib
import sys
from importlib import metadata
from typing import TYPE_CHECKING, Any

import wrapt

from keras_kv_ckpt.errors import CheckpointError

if TYPE_CHECKING:
    from keras_kv_ckpt.checkpoint.directory import list_checkpoints
    from keras_kv_ckpt.distribute.strategy import MultiWorkerStrategy
    from keras_kv_ckpt.distribute.workers import WorkerError
    from keras_kv_ckpt.formats.opening import open_checkpoint
    from keras_kv_ckpt.formats.writing import write_checkpoint
    from keras_kv_ckpt.publishing.client import RedisClient
    from keras_kv_ckpt.publishing.publisher import publish
    from keras_kv_ckpt.publishing.server import PublishError
    from keras_kv_ckpt.table.table import KvTable
    from keras_kv_ckpt.training.checkpointing.callback import KvCheckpoint
    from keras_kv_ckpt.training.checkpointing.restoring import restore
    from keras_kv_ckpt.training.checkpointing.saving import save
    from keras_kv_ckpt.training.checkpointing.warm import warm_start
    from keras_kv_ckpt.training.export.saved_model import export
    from keras_kv_ckpt.training.layer import KvEmbedding
    from keras_kv_ckpt.training.variable import KvVariable

# Names load on first use, so that reading a checkpoint never waits for TensorFlow or numba.
_HOMES = {
    "KvCheckpoint": "training.checkpointing.callback",
    "KvEmbedding": "training.layer",
    "KvTable": "table.table",
    "KvVariable": "training.variable",
    "MultiWorkerStrategy": "distribute.strategy",
    "PublishError": "publishing.server",
    "RedisClient": "publishing.client",
    "WorkerError": "distribute.workers",
    "export": "training.export.saved_model",
    "list_checkpoints": "checkpoint.directory",
    "open_checkpoint": "formats.opening",
    "publish": "publishing.publisher",
    "restore": "training.checkpointing.restoring",
    "save": "training.checkpointing.saving",
    "warm_start": "training.checkpointing.warm",
    "write_checkpoint": "formats.writing",
}
_KERAS_HALF = "training", "distribute", "internals"

__all__ = [
    "CheckpointError",
    "KvCheckpoint",
    "KvEmbedding",
    "KvTable",
    "KvVariable",
    "MultiWorkerStrategy",
    "PublishError",
    "RedisClient",
    "WorkerError",
    "export",
    "list_checkpoints",
    "open_checkpoint",
    "publish",
    "restore",
    "save",
    "warm_start",
    "write_checkpoint",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return metadata.version("keras-kv-ckpt")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name].startswith(_KERAS_HALF):
        importlib.import_module(f"{__name__}.training.layer")  # brings all the changes to Keras
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


def _join_keras(_: object) -> None:
    """Registers the layer for `load_model`, and hooks `Model.fit` before anyone has looked that up."""
    # If it is one of these that imports Keras, they are not ready to be imported themselves.
    if not any(f"{__name__}.{name}" in sys.modules for name in _KERAS_HALF):
        __getattr__("KvEmbedding")


wrapt.register_post_import_hook(_join_keras, "keras")
