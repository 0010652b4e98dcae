"""Tells TFRA's tables from their slots, which are variables too."""

import re
from collections.abc import Iterator, Mapping

from keras_kv_ckpt.formats import slots

PARAMETER = "-parameter"
"""A Keras layer's variable is called by the layer's name and this."""

_ROLE = "|".join(slots.ROLES)
_OF_OPTIMIZER = re.compile(rf"(?:.*_)?({slots.OPTIMIZER})(?:_\d+)?_({_ROLE})")
_OF_LAYER = re.compile(r".*-shadow_(.+)")
_OF_POLICY = re.compile(r"((?:.*_)?status(?:_\d+)?_)?(.+)_(?:timestamp|frequency)")

Slot = tuple[str, str, str]
"""Its optimizer (or `""` if the name does not say), its role, and its variable's flat name."""


def flat(name: str) -> str:
    return name.replace("/", "_")


def spelling(name: str) -> str:
    return flat(name).removesuffix(PARAMETER)


def group_slots(variables: Mapping[str, str]) -> dict[str, list[Slot]]:
    """Each table's slots. `variables` maps flat names to true ones, or to themselves if those are lost.

    The bookkeeping of restriction policies is neither a table nor a slot, and is left out.
    """
    tables: dict[str, list[Slot]] = {}
    for variable in sorted(variables, key=len):
        if _is_of_policy(variable, variables):
            continue
        for table in _prefixes(variable):
            if table in tables and (found := _role(variables[table], variables[variable])):
                tables[table].append((*found, variable))
                break
        else:
            tables[variable] = []
    return dict(sorted(tables.items()))


def _is_of_policy(variable: str, variables: Mapping[str, str]) -> bool:
    match = _OF_POLICY.fullmatch(variable)
    if not match or match[2] not in variables:
        return False
    return bool(match[1]) or _is_within(variables[match[2]], variables[variable])


def _is_within(table: str, variable: str) -> bool:
    """Whether a longer name surely belongs to `table`. Flat, `user_v` could as well be another table."""
    return table.endswith(PARAMETER) or variable.startswith(table + "/")


def _prefixes(variable: str) -> Iterator[str]:
    """Longest first, so that the slots of `user_2` do not go to `user`."""
    while variable := variable.rpartition("_")[0]:
        yield variable


def _role(table: str, variable: str) -> tuple[str, str] | None:
    rest = flat(variable[len(table) + 1 :])
    if match := _OF_OPTIMIZER.fullmatch(rest):
        return match[1], match[2]
    if table.endswith(PARAMETER) and (match := _OF_LAYER.fullmatch(rest)):
        return "", match[1]
    if rest in slots.ROLES and _is_within(table, variable):  # from `short_file_name=True`
        return "", rest
    return None
