"""All the state of a model, under the names that it has in a checkpoint."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import keras

from keras_kv_ckpt.distribute.strategy import workers_of
from keras_kv_ckpt.distribute.workers import ALONE
from keras_kv_ckpt.internals.layers import automatic_name, own_variables, sublayers
from keras_kv_ckpt.training.layer import KvEmbedding
from keras_kv_ckpt.training.variable import KvVariable, PoolVariable

T = TypeVar("T")

WEIGHTS, OPTIMIZERS, METRICS = "weights/", "optimizers/", "metrics/"
_NUMBERED = re.compile(r"(.*?)(_[0-9]+)?(~[0-9]+)?", re.DOTALL)


class Inventory:
    """A model's parts by name. Those that are shared appear once.

    Attributes:
        layers: Each `KvEmbedding`, by its name or, where names repeat, its path.
        weights: Dense weights and seed states, as in `weights/tower/hidden/kernel`.
        optimizers: The compiled one, the layers' own, and any other that is an attribute of a layer.
        lookups: The layers that have a vocabulary.
        metrics: The variables of the metrics that are built.
    """

    def __init__(self, model: keras.Layer) -> None:
        if not isinstance(model, keras.Layer):
            raise TypeError(f"`model` must be a Keras model or layer. Received: model={model!r}")
        self.model = model
        paths = list(_walk(model, "", set()))
        tables = [(path, layer) for path, layer in paths if isinstance(layer, KvEmbedding)]
        uses = Counter(layer.name for _, layer in tables)
        self.layers: dict[str, KvEmbedding] = _named(
            (layer.name if uses[layer.name] == 1 else path.rstrip("/"), layer) for path, layer in tables
        )
        self.tables = {name: layer.table for name, layer in self.layers.items()}
        self.weights = _named(
            (WEIGHTS + path + variable.name, variable)
            for path, layer in paths
            for variable in own_variables(layer)
            if not isinstance(variable, KvVariable | PoolVariable)
        )
        self.optimizers = _named(
            (OPTIMIZERS + path + attribute, optimizer)
            for path, layer in paths
            for attribute, optimizer in _optimizers_of(layer, is_root=layer is model)
        )
        self.metrics = _named(
            (f"{METRICS}{metric.name}/{variable.name}", variable)
            for metric in model.metrics
            for variable in metric.variables
        )
        lookup_layer = keras.layers.StringLookup | keras.layers.IntegerLookup
        self.lookups = _named(
            (path.rstrip("/"), layer) for path, layer in paths if isinstance(layer, lookup_layer)
        )
        self._automatic = {"variable", *(automatic_name(layer) for _, layer in paths)}

        is_model = isinstance(model, keras.Model)
        self.is_compiled = is_model and bool(model.compiled)
        self.optimizer: keras.Optimizer | None = model.optimizer if self.is_compiled else None
        if tables:
            self.workers = tables[0][1].embeddings.workers
        else:
            self.workers = workers_of(model.distribute_strategy) if is_model else ALONE

    @property
    def trainables(self) -> dict[str, keras.Variable]:
        """What an optimizer may be built on: the dense weights, and the anchors under their tables' names."""
        return self.weights | {name: layer.embeddings for name, layer in self.layers.items()}

    def match(self, names: Iterable[str], saved: Iterable[str]) -> dict[str, str]:
        """The saved name for each of `names` that has one.

        The number in an automatic name (`dense_3`) depends on what the process has built before, so names
        that differ only in such numbers are paired in order.
        """
        candidates, pairs = self._grouped(saved), dict[str, str]()
        for pattern, group in self._grouped(names).items():
            others = group if set(group) == set(candidates[pattern]) else candidates[pattern]
            pairs.update(zip(group, others, strict=False))
        return pairs

    def is_automatic(self, layer_name: str) -> bool:
        return _stem(layer_name) in self._automatic

    def _grouped(self, names: Iterable[str]) -> defaultdict[tuple[str, ...], list[str]]:
        groups = defaultdict(list)
        for name in names:
            groups[
                tuple(_stem(part) if self.is_automatic(part) else part for part in name.split("/"))
            ].append(name)
        return groups


def _stem(name: str) -> str:
    return _NUMBERED.sub(r"\1", name)


def _walk(layer: keras.Layer, path: str, seen: set[int]) -> Iterator[tuple[str, keras.Layer]]:
    seen.add(id(layer))
    yield path, layer
    for child in sublayers(layer):
        if id(child) not in seen:
            yield from _walk(child, f"{path}{child.name}/", seen)


def _optimizers_of(layer: keras.Layer, is_root: bool) -> Iterator[tuple[str, keras.Optimizer]]:
    if isinstance(layer, keras.Model) and not is_root:
        unused: Any = getattr(layer, "optimizer", None)  # it was compiled to be trained on its own
    else:
        unused = None
    for attribute, value in vars(layer).items():
        if isinstance(value, keras.Optimizer) and value is not unused:
            yield attribute, value


def _named(items: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Each object under the first name that it comes with. A name that is taken gets `~2`, `~3`, ..."""
    named, seen, uses = dict[str, T](), set[int](), Counter[str]()
    for name, item in items:
        if id(item) not in seen:
            seen.add(id(item))
            uses[name] += 1
            named[name if uses[name] == 1 else f"{name}~{uses[name]}"] = item
    return named
