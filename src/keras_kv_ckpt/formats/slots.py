"""Optimizer slots: from other systems' names to Keras's, and back."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from keras_kv_ckpt.errors import CheckpointError

T = TypeVar("T")

# Each TF1 optimizer's slots in the order of their creation, as (its role's name, Keras's name).
# `Momentum` sums gradients, where Keras's SGD sums steps of the opposite sign: that has no equivalent.
_TF1 = (
    ("Adagrad", (("accumulator", "accumulator"),)),
    ("Adam", (("m", "momentum"), ("v", "velocity"))),
    ("AdamW", (("m", "momentum"), ("v", "velocity"))),
    ("Adamax", (("m", "momentum"), ("v", "norm"))),
    ("AdaMax", (("m", "momentum"), ("v", "norm"))),
    ("Ftrl", (("accum", "accumulator"), ("linear", "linear"))),
    ("Adadelta", (("accum", "accumulated_grad"), ("accum_update", "accumulated_delta_var"))),
    ("RMSProp", (("rms", "velocity"), ("momentum", "momentum"))),
    ("RMSProp", (("rms", "velocity"), ("mg", "average_gradient"), ("momentum", "momentum"))),
)
OPTIMIZER = (
    r"(?:Adam|AdaMax|Adagrad|Adadelta|Ftrl|RMSProp|RMSprop|Momentum|SGD|Nadam|Proximal|Lazy)[A-Za-z0-9]*"
)

# Keras 2's names, which TFRA uses. The order is that of Keras 3's optimizers.
ROLES = {
    "rms": "velocity",
    "m": "momentum",
    "velocity": "velocity",
    "momentum": "momentum",
    "v": "velocity",
    "vhat": "velocity_hat",
    "u": "norm",
    "mg": "average_gradient",
    "average_gradient": "average_gradient",
    "accumulator": "accumulator",
    "accum": "accumulator",
    "linear": "linear",
    "accum_grad": "accumulated_grad",
    "accumulated_grad": "accumulated_grad",
    "accum_var": "accumulated_delta_var",
    "accumulated_delta_var": "accumulated_delta_var",
    "accum_update": "accumulated_delta_var",
}
_KERAS_2 = {
    ("momentum",): ("momentum",),
    ("momentum", "velocity"): ("m", "v"),
    ("momentum", "velocity", "velocity_hat"): ("m", "v", "vhat"),
    ("momentum", "norm"): ("m", "v"),
    ("velocity",): ("rms",),
    ("velocity", "momentum"): ("rms", "momentum"),
    ("velocity", "average_gradient"): ("rms", "mg"),
    ("velocity", "momentum", "average_gradient"): ("rms", "momentum", "mg"),
    ("accumulator",): ("accumulator",),
    ("accumulator", "linear"): ("accumulator", "linear"),
    ("accumulated_grad", "accumulated_delta_var"): ("accum_grad", "accum_var"),
}

# The row rules that other systems have, by the slots that tell them apart. The first that fits counts.
_RULES = {
    "linear": ("ftrl",),
    "accumulator": ("adagrad",),
    "accumulated_grad": ("adadelta",),
    "accumulated_delta_var": ("adadelta",),
    "norm": ("adamax",),
    "average_gradient": ("rmsprop",),
    "velocity_hat": ("adam",),
}


def rules_behind(slots: Sequence[str]) -> tuple[str, ...]:
    """The row rules that a table's slots stand for, where nothing says whose they are."""
    for slot, rules in _RULES.items():
        if slot in slots:
            return rules
    match [slot for slot in slots if slot in ("momentum", "velocity")]:
        case ["momentum"]:
            return ("sgd",)
        case ["momentum", "velocity"]:
            return ("adam", "nadam")
        case ["velocity", *_]:
            return ("rmsprop",)
    return ()


def initial_value(slot: str) -> float:
    """What Keras's optimizers start a slot with, by default."""
    return 0.1 if slot == "accumulator" else 0.0


def from_numbered(slots: Mapping[str, T], alphabetical: bool = False) -> dict[str, T]:
    """Renames TF1's `Adam` and `Adam_1`. With `alphabetical`, they were numbered in the order of roles."""
    for optimizer, roles in _TF1:
        labels = _labels(optimizer, roles, alphabetical)
        # RMSProp's numbers mean something only when all are there; for others, one may be missing.
        if set(slots) == set(labels.values()) or (optimizer != "RMSProp" and set(slots) < {*labels.values()}):
            return {name: slots[label] for name, label in labels.items() if label in slots}
    return dict(slots)


def from_roles(slots: Sequence[tuple[str, str, T]]) -> dict[str, T]:
    """Renames TFRA's slots, given as (optimizer or `""`, role, slot). Rivals for one name keep their own."""
    names = []
    for optimizer, role, _ in slots:
        exact = {name for known, roles in _TF1 if known == optimizer for own, name in roles if own == role}
        names.append(
            optimizer if optimizer == "Momentum" else exact.pop() if exact else ROLES.get(role, role)
        )
    uses = Counter(names)
    order = {role: place for place, role in enumerate(ROLES)}
    ordered = sorted(zip(names, slots, strict=True), key=lambda pair: order.get(pair[1][1], len(order)))
    return {
        name if uses[name] == 1 else f"{optimizer}/{role}".lstrip("/"): slot
        for name, (optimizer, role, slot) in ordered
    }


def to_numbered(slots: Sequence[str], target: str, alphabetical: bool = False) -> dict[str, str]:
    """TF1's label (`Adam_1`) for each of a table's slots."""
    if all(re.fullmatch(rf"{OPTIMIZER}(_\d+)?", slot) for slot in slots):
        return {slot: slot for slot in slots}
    return _labels(*_tf1_optimizer(slots, target), alphabetical)


def to_tf1_roles(slots: Sequence[str], target: str) -> dict[str, str]:
    """TFRA's label under a TF1 optimizer (`Adam/v`) for each of a table's slots."""
    if not slots:
        return {}
    optimizer, roles = _tf1_optimizer(slots, target)
    return {name: f"{optimizer}/{role}" for role, name in roles}


def to_keras_2_roles(slots: Sequence[str], target: str) -> dict[str, str]:
    """The role's name under a legacy Keras optimizer (`v`) for each of a table's slots."""
    if not slots:
        return {}
    known = _choose(slots, list(_KERAS_2), target)
    return dict(zip(known, _KERAS_2[known], strict=True))


def _labels(optimizer: str, roles: Sequence[tuple[str, str]], alphabetical: bool) -> dict[str, str]:
    numbers = {role: number for number, role in enumerate(sorted(roles) if alphabetical else roles)}
    return {role[1]: f"{optimizer}_{numbers[role]}" if numbers[role] else optimizer for role in roles}


def _tf1_optimizer(slots: Sequence[str], target: str) -> tuple[str, Sequence[tuple[str, str]]]:
    by_slots = {tuple(name for _, name in roles): (optimizer, roles) for optimizer, roles in reversed(_TF1)}
    return by_slots[_choose(slots, by_slots, target)]


def _choose(slots: Sequence[str], known: Collection[tuple[str, ...]], target: str) -> tuple[str, ...]:
    """The optimizer that has these slots. Adam and RMSprop differ only in their order."""
    if tuple(slots) in known:
        return tuple(slots)
    for names in known:
        if set(names) == set(slots):
            return names
    raise CheckpointError(
        f"{target} has no optimizer with the slots {list(slots)}. Pass `slots=False` to write rows only."
    )
