"""What a reader makes of a format: a plain description of where each table's rows are."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from keras_kv_ckpt.errors import DamagedCheckpointError
from keras_kv_ckpt.formats.arrays import ArrayPart, Part, UnreadableTableError

Layers = Sequence[Sequence[Part]]
"""A full save's parts, then those of each increment. A key occurs once in a layer, and the last one wins."""


@dataclass(frozen=True)
class Table:
    """A saved table.

    Attributes:
        slots: Slots that were saved as tables of their own, with their own keys in their own order.
        inline_slots: Slots that come with the `rows`.
        waiting: Keys that were counted but not admitted.
        variant: What it was saved as, unless that is what the writer of its checkpoint's format writes.
        check: Tests that need to read something, and so are put off until the table is read.
    """

    dim: int
    rows: Layers
    slots: Mapping[str, Layers] = field(default_factory=dict)
    inline_slots: tuple[str, ...] = ()
    waiting: Sequence[Part] = ()
    mask_zero: bool = False
    variant: str = ""
    check: Callable[[], None] = lambda: None

    @property
    def variables(self) -> list[Layers]:
        return [self.rows, *self.slots.values()]

    @property
    def has_increments(self) -> bool:
        return any(len(layers) > 1 for layers in self.variables)

    @property
    def parts(self) -> list[Part]:
        return [part for layers in (*self.variables, [self.waiting]) for part in parts_of(layers)]


Tables = dict[str, Table | UnreadableTableError]


def parts_of(layers: Layers) -> Iterator[Part]:
    return (part for layer in layers for part in layer)


def described(describe: Callable[..., Table], *arguments: object) -> Table | UnreadableTableError:
    """The table, or why it cannot be read: that is raised only if someone wants it."""
    try:
        return describe(*arguments)
    except UnreadableTableError as error:
        return error


def common_dim(parts: Iterable[ArrayPart]) -> int:
    first, *others = parts
    for part in others:
        if part.values.width != first.values.width:
            raise DamagedCheckpointError(
                f"{part.values} has dim {part.values.width}, but {first.values} has dim {first.values.width}."
            )
    return first.values.width


def first_missing(numbers: Iterable[int], start: int = 0) -> int:
    """The lowest number from `start` on that is not among `numbers`."""
    present = set(numbers)
    return next(number for number in range(start, start + len(present) + 1) if number not in present)
