"""Pairing a model's parts with a checkpoint's, strictly, before anything is overwritten."""

from collections.abc import Iterable, Mapping

import keras

from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.training import row_rules
from keras_kv_ckpt.training.checkpointing import optimizers, vocabularies
from keras_kv_ckpt.training.checkpointing.inventory import WEIGHTS, Inventory
from keras_kv_ckpt.training.checkpointing.record import Record, SavedOptimizer

_PROBLEMS_SHOWN = 8


class OptimizerMismatchError(CheckpointError):
    """The weights and tables of a checkpoint fit a model, but its optimizer state does not."""


class Match:
    """Where each saved thing goes. Making one raises on a mismatch, and builds optimizers as needed.

    Attributes:
        tables: The saved name of each table.
        variables: The variable for each saved array that is to be loaded.
        slot_owners: The optimizer that gets the saved slots of each table.
        untrained: The optimizers that had no state when the checkpoint was saved.
    """

    def __init__(self, parts: Inventory, checkpoint: NativeCheckpoint, with_optimizers: bool) -> None:
        self._parts, self._checkpoint, self._problems = parts, checkpoint, list[str]()
        self.variables: dict[str, keras.Variable] = {}
        self.slot_owners: dict[str, keras.Optimizer] = {}
        self.untrained: list[keras.Optimizer] = []

        self.tables = self._pair("table", parts.tables, checkpoint.tables)
        self._check_tables()
        record = Record.of(checkpoint)
        self._problems += [
            f"{name!r} has another vocabulary, whose indices the weights were not trained on"
            for name in vocabularies.changed(parts, record.vocabularies)
        ]
        saved_weights = [name for name in checkpoint.dense_shapes if name.startswith(WEIGHTS)]
        self._weights = self._pair("weight", parts.weights, saved_weights)
        for name, saved in self._weights.items():
            self._add(saved, parts.weights[name])
        if not parts.model.built and len(self._weights) < len(saved_weights):
            raise CheckpointError(
                f"The model is not built, so it lacks weights that {checkpoint.path} has. Call it on a batch "
                "first."
            )
        self._raise(
            CheckpointError, "To load only what matches, use `kv.warm_start`, and train into a new directory."
        )

        if with_optimizers:
            self._match_optimizers(record)
            self._raise(
                OptimizerMismatchError,
                "To go on with a new optimizer, call `kv.restore` before `compile`, or use `kv.warm_start`.",
            )

    def _pair(self, kind: str, names: Iterable[str], saved: Iterable[str]) -> dict[str, str]:
        pairs = self._parts.match(names, saved)
        used = set(pairs.values())
        self._problems += [f"the {kind} {name!r} was not saved" for name in names if name not in pairs]
        self._problems += [f"the model has no {kind} {name!r}" for name in saved if name not in used]
        return pairs

    def _check_tables(self) -> None:
        for name, saved in self.tables.items():
            for setting in ("dim", "mask_zero"):
                now, then = (
                    getattr(t, setting) for t in (self._parts.tables[name], self._checkpoint.tables[saved])
                )
                if now != then:
                    self._problems.append(
                        f"the table {name!r} has {setting}={now}, but was saved with {then}"
                    )

    def _add(self, saved: str, variable: keras.Variable) -> None:
        now, then = (variable.dtype, tuple(variable.shape)), self._checkpoint.dense_shapes[saved]
        if now != then:
            self._problems.append(
                f"{variable.path!r} is {now[0]} {now[1]}, but was saved as {then[0]} {then[1]}"
            )
        self.variables[saved] = variable

    def _match_optimizers(self, record: Record) -> None:
        live, arrays = self._parts.optimizers, self._checkpoint.dense_shapes
        pairs = self._parts.match(live, record.optimizers)
        trained = [name for name in record.optimizers if f"{name}/0" in arrays]
        self._problems += [f"the model has no {name!r}" for name in trained if name not in pairs.values()]
        for name, optimizer in live.items():
            if (saved := pairs.get(name)) in trained:
                self._match_optimizer(optimizer, saved, record.optimizers[saved])
            else:
                self.untrained.append(optimizer)
        by_saved_name = {
            saved: live[name]
            for name, saved in pairs.items()
            if optimizers.kind_of(live[name]) == record.optimizers[saved].kind
        }
        for name, saved in self.tables.items():
            owner = record.slot_owners.get(saved)
            if owner is not None and owner.optimizer in by_saved_name:
                for part in optimizers.parts_of(by_saved_name[owner.optimizer])[owner.part : owner.part + 1]:
                    self._match_slots(name, part)

    def _match_optimizer(self, optimizer: keras.Optimizer, name: str, saved: SavedOptimizer) -> None:
        if saved.weights is not None and (problem := self._build(optimizer, saved.weights)):
            self._problems.append(problem)
            return
        if (kind := optimizers.kind_of(optimizer)) != saved.kind:
            self._problems.append(f"the optimizer is {kind}, but was {saved.kind}")
            return
        variables = optimizers.variables_of(name, optimizer)
        if list(variables) != [
            array for array in self._checkpoint.dense_shapes if array.rpartition("/")[0] == name
        ]:
            self._problems.append(f"{kind} keeps other variables than it did, so its options have changed")
            return
        for array, variable in variables.items():
            self._add(array, variable)

    def _build(self, optimizer: keras.Optimizer, saved: list[str]) -> str | None:
        """Builds `optimizer` on the weights that it had, or says why it cannot have them."""
        parts, model = self._parts, self._parts.model
        trainables: Mapping[str, keras.Variable] = parts.trainables
        weights = {old: trainables[name] for name, old in (self._weights | self.tables).items()}
        if optimizer.built:
            now = optimizers.weights_of(optimizer)
        elif optimizer is parts.optimizer and type(model).train_step is keras.Model.train_step:
            now = model.trainable_weights
        else:
            now = [weights[name] for name in saved if name in weights]
        names = {id(weight.value): name for name, weight in weights.items()}
        if (trains := optimizers.names_of(now, names)) != saved:
            return f"the optimizer trains other weights than it did: {sorted(set(trains) ^ set(saved))}"
        if not optimizer.built:
            optimizers.build(optimizer, now, model)
        return None

    def _match_slots(self, table: str, optimizer: keras.Optimizer) -> None:
        now, then = tuple(row_rules.slots_of(optimizer)), self._checkpoint.tables[self.tables[table]].slots
        if now != then:
            self._problems.append(f"the table {table!r} needs the slots {now}, but was saved with {then}")
        self.slot_owners[table] = optimizer

    def _raise(self, error: type[CheckpointError], way_out: str) -> None:
        if self._problems:
            more = len(self._problems) - _PROBLEMS_SHOWN
            listed = "; ".join(self._problems[:_PROBLEMS_SHOWN]) + (f"; and {more} more" if more > 0 else "")
            raise error(f"{self._checkpoint.path} does not fit the model: {listed}. {way_out}")
