"""Describing a model's optimizers for a checkpoint, and making them ready to take its state."""

import weakref
from collections.abc import Mapping

import keras

from keras_kv_ckpt.internals.optimizers import batches_applied, variables_to_train
from keras_kv_ckpt.training import row_rules
from keras_kv_ckpt.training.checkpointing.inventory import Inventory
from keras_kv_ckpt.training.checkpointing.record import SavedOptimizer, SlotOwner
from keras_kv_ckpt.training.variable import KvVariable

_given_rates = weakref.WeakKeyDictionary[keras.Optimizer, list[str]]()


def parts_of(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The plain optimizers that do the work of `optimizer`."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return parts_of(optimizer.inner_optimizer)
    return (
        list(optimizer.optimizers) if isinstance(optimizer, keras.optimizers.MultiOptimizer) else [optimizer]
    )


def batches_of(optimizer: keras.Optimizer) -> int:
    return max(int(batches_applied(part).numpy()) for part in parts_of(optimizer))


def kind_of(optimizer: keras.Optimizer) -> str:
    inner = [type(part).__name__ for part in parts_of(optimizer) if part is not optimizer]
    return type(optimizer).__name__ + (f"({', '.join(inner)})" if inner else "")


def variables_of(name: str, optimizer: keras.Optimizer) -> dict[str, keras.Variable]:
    return {f"{name}/{position}": variable for position, variable in enumerate(optimizer.variables)}


def has_state(optimizer: keras.Optimizer) -> bool:
    return bool(optimizer.built) or batches_of(optimizer) > 0


def weights_of(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return variables_to_train(optimizer, None)


def names_of(weights: list[keras.Variable], names: Mapping[int, str]) -> list[str]:
    """`names` is by the `id` of the bare `tf.Variable`, which an optimizer may have been given instead."""
    values = (weight.value if isinstance(weight, keras.Variable) else weight for weight in weights)
    return [names.get(id(value), "(outside the model)") for value in values]


def describe(parts: Inventory) -> dict[str, SavedOptimizer]:
    names = {id(variable.value): name for name, variable in parts.trainables.items()}
    return {
        name: SavedOptimizer(
            kind_of(each), names_of(weights_of(each), names) if each.built else None, _given_rates.get(each)
        )
        for name, each in parts.optimizers.items()
    }


def slot_owners(parts: Inventory) -> dict[str, SlotOwner]:
    """Leaves out the tables whose slots are from an optimizer that the model does not have (any more)."""
    places = {
        part: (name, position)
        for name, optimizer in parts.optimizers.items()
        for position, part in enumerate(parts_of(optimizer))
    }
    owners = {name: slot_owner(layer.embeddings, parts) for name, layer in parts.layers.items()}
    return {
        name: SlotOwner(*places[owner], row_rules.rule_of(owner).__name__)
        for name, owner in owners.items()
        if owner in places
    }


def slot_owner(anchor: KvVariable, parts: Inventory) -> keras.Optimizer | None:
    if anchor.slot_owner is not None:
        return anchor.slot_owner()
    # Keras's own loading brings slots and optimizer together, but cannot tie them.
    trainer = row_rules.trainer_of(anchor, parts.optimizer)
    return trainer if trainer is not None and anchor.table.slots and batches_of(trainer) else None


def build(optimizer: keras.Optimizer, weights: list[keras.Variable], model: keras.Model) -> None:
    with model.distribute_strategy.scope(), keras.name_scope(optimizer.name, caller=optimizer):
        optimizer.build(weights)


def untrained_twin(optimizer: keras.Optimizer, model: keras.Model) -> keras.Optimizer:
    """An optimizer with the same variables, at their initial values."""
    with model.distribute_strategy.scope():
        twin = type(optimizer).from_config(optimizer.get_config())
    if optimizer.built:
        build(twin, weights_of(optimizer), model)
    return twin


def learning_rates(*optimizers: keras.Optimizer) -> list[keras.Variable]:
    """Those that are variables, and so can be set by a callback."""
    plain = (part for optimizer in optimizers for part in parts_of(optimizer))
    return [variable for part in plain for variable in part.variables if variable.name == "learning_rate"]


def note_given_rates(parts: Inventory) -> None:
    """Remembers the rates that the script has chosen, before a checkpoint or a callback changes them."""
    for optimizer in parts.optimizers.values():
        if optimizer not in _given_rates:
            _given_rates[optimizer] = [str(rate.numpy()) for rate in learning_rates(optimizer)]


def changed_rates(
    parts: Inventory, saved: Mapping[str, SavedOptimizer]
) -> list[tuple[keras.Variable, float]]:
    """The rates for which this script has chosen another value than the one that saved."""
    changed = []
    for name, old in parts.match(parts.optimizers, saved).items():
        optimizer = parts.optimizers[name]
        rates = zip(
            learning_rates(optimizer),
            _given_rates.get(optimizer, ()),
            saved[old].given_rates or (),
            strict=False,
        )
        changed += [(rate, float(now)) for rate, now, then in rates if now != then]
    return changed
