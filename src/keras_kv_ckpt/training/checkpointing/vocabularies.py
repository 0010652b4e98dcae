"""The vocabularies of Keras's lookup layers. They are no weights, but weights depend on them."""

import json
import weakref
from collections.abc import Iterator, Mapping

import keras

from keras_kv_ckpt.checkpoint.manifest import checksum_of
from keras_kv_ckpt.training.checkpointing.inventory import Inventory
from keras_kv_ckpt.training.checkpointing.record import Fingerprint

_known = weakref.WeakKeyDictionary[object, Fingerprint]()  # by lookup table: a new vocabulary gets a new one


def fingerprints(parts: Inventory) -> dict[str, Fingerprint]:
    for layer in parts.lookups.values():
        if layer.lookup_table not in _known:
            _known[layer.lookup_table] = _fingerprint(layer)
    return {name: _known[layer.lookup_table] for name, layer in parts.lookups.items()}


def changed(parts: Inventory, saved: Mapping[str, Fingerprint]) -> Iterator[str]:
    """The layers that give a saved token another index. A vocabulary may grow at its end, or be set later."""
    now = fingerprints(parts)
    for name, old in parts.match(now, saved).items():
        is_comparable = now[name].size and now[name] != saved[old]
        if is_comparable and _fingerprint(parts.lookups[name], saved[old].size) != saved[old]:
            yield name


def _fingerprint(layer: keras.Layer, size: int | None = None) -> Fingerprint:
    tokens = layer.get_vocabulary(include_special_tokens=False)[:size]
    return Fingerprint(len(tokens), checksum_of(json.dumps([str(token) for token in tokens]).encode()))
