"""From the path that a user types to the bundle and folders of one save by TensorFlow."""

import codecs
import re
from contextlib import suppress
from dataclasses import dataclass

from keras_kv_ckpt.checkpoint.storage import Location
from keras_kv_ckpt.errors import CheckpointError, DamagedCheckpointError
from keras_kv_ckpt.formats.bundle.reader import Bundle
from keras_kv_ckpt.formats.folder import Folder

STATE_FILE = "checkpoint"
INCREMENTS = ".incremental_checkpoint"
BUNDLE_FILE = re.compile(r"(.+)\.(index|meta|data-\d+-of-\d+)")
_INDEX = re.compile(r"(.+)\.index")
_NUMBERED = re.compile(r"(.*)-([0-9]{1,18})")
_NEWEST = re.compile(rb'^\s*model_checkpoint_path\s*:\s*"(.*)"', re.MULTILINE)


@dataclass(frozen=True)
class Save:
    """A full save, and the increments that DeepRec wrote on top of it, oldest first."""

    bundle: Bundle
    increments: tuple[Bundle, ...] = ()

    @property
    def location(self) -> Location:
        return (self.bundle, *self.increments)[-1].location

    @property
    def step(self) -> int | None:
        return number_of(self.increments[-1].prefix) if self.increments else step_of(self.bundle)


def number_of(prefix: str) -> int | None:
    match = _NUMBERED.fullmatch(prefix)
    return int(match[2]) if match else None


def step_of(bundle: Bundle) -> int | None:
    if bundle.step is not None:
        return bundle.step
    # `tf.train.Checkpoint.save` numbers its files by saves, not by steps.
    counts_saves = "save_counter/.ATTRIBUTES/VARIABLE_VALUE" in bundle
    return None if counts_saves else number_of(bundle.prefix)


def prefixes(folder: Folder) -> list[str]:
    """The bundles in a folder, by rising number."""
    found = (match[1] for match in folder.matches(_INDEX))
    return sorted(found, key=lambda prefix: (number_of(prefix) or 0, prefix))


def data_prefixes(folder: Folder) -> list[str]:
    """The bundles that have data files. An `.index` file without any may well be a vector index."""
    return [match[1] for match in folder.matches(BUNDLE_FILE) if match[2].startswith("data-")]


def stated_prefix(folder: Folder) -> str | None:
    """The newest prefix according to the `checkpoint` file, without the path that it had when written."""
    if STATE_FILE not in folder.files:
        return None
    file = folder.location / STATE_FILE
    if not (match := _NEWEST.search(file.read())):
        raise DamagedCheckpointError(f"{file} names no checkpoint. Pass the prefix of one in its place.")
    try:
        return re.split(r"[/\\]", codecs.escape_decode(match[1])[0].decode())[-1]
    except ValueError as error:
        raise DamagedCheckpointError(f"{file} is damaged: {error}.") from None


def highest_prefix(folder: Folder) -> str | None:
    """The last of the folder's bundles, if they differ only in their number."""
    found = prefixes(folder)
    series = {match[1] if (match := _NUMBERED.fullmatch(prefix)) else (prefix,) for prefix in found}
    return found[-1] if len(series) == 1 else None


def newest_save(folder: Folder) -> Save:
    prefix = stated_prefix(folder) or highest_prefix(folder)
    if prefix is None:
        raise CheckpointError(
            f"{folder} holds several checkpoints, and nothing says which is the newest. "
            f"Pass the prefix of one: {prefixes(folder)}"
        )
    if prefix not in prefixes(folder):
        raise DamagedCheckpointError(
            f"{folder.location / STATE_FILE} names {prefix!r}, but {prefix}.index is missing. "
            f"Pass the prefix of another: {prefixes(folder)}"
        )
    return _with_increments(folder, prefix, None)


def save_at_prefix(folder: Folder, prefix: str) -> Save:
    """The save that `prefix` names. An increment comes with the last full save before it."""
    if folder.location.name != INCREMENTS:
        return Save(Bundle(folder, prefix))
    step, parent = number_of(prefix), folder.parent
    bases = [base for base in prefixes(parent) if step is not None and _number_or(base, step) < step]
    if not bases:
        raise DamagedCheckpointError(
            f"{folder.location / prefix} is an increment, but {parent} has no full checkpoint before it."
        )
    return _with_increments(parent, bases[-1], step)


def save_at_step(folder: Folder, step: int) -> Save:
    # Most often the name tells, and then no other index is read.
    candidates = sorted(prefixes(folder), key=lambda prefix: number_of(prefix) == step)
    for prefix in reversed(candidates):
        if step_of(bundle := Bundle(folder, prefix)) == step:
            return Save(bundle)
    increments = folder / INCREMENTS
    for prefix in prefixes(increments):
        if number_of(prefix) == step:
            return save_at_prefix(increments, prefix)
    raise CheckpointError(f"{folder} has no checkpoint of step {step}. Its steps: {steps_in(folder)}")


def steps_in(folder: Folder) -> list[int]:
    full = set()
    for prefix in prefixes(folder):
        with suppress(DamagedCheckpointError):  # which says nothing against the others
            if (step := step_of(Bundle(folder, prefix))) is not None:
                full.add(step)
    increments = (_number_or(prefix, -1) for prefix in prefixes(folder / INCREMENTS))
    return sorted(full | {step for step in increments if step > min(full, default=step)})


def saves_in(folder: Folder) -> list[Location]:
    """The prefix of each save, whole or not, and of each increment that follows one, by rising number."""
    if not (with_data := data_prefixes(folder)):
        return []
    numbered = [prefix for prefix in prefixes(folder) if number_of(prefix) is not None]
    found = [folder.location / prefix for prefix in {*with_data, *numbered}]
    first, increments = min(_number_or(save.name, 0) for save in found), folder / INCREMENTS
    found += [
        increments.location / prefix for prefix in prefixes(increments) if _number_or(prefix, 0) > first
    ]
    return sorted(found, key=lambda save: (_number_or(save.name, 0), save.url))


def _with_increments(folder: Folder, prefix: str, last: int | None) -> Save:
    bundle, base = Bundle(folder, prefix), number_of(prefix)
    if base is None:
        return Save(bundle)
    # An increment belongs to the last full save before it.
    ends = [number for other in prefixes(folder) if (number := _number_or(other, base)) > base]
    end = min(ends, default=None) if last is None else last
    increments = folder / INCREMENTS
    chosen = (
        Bundle(increments, increment)
        for increment in prefixes(increments)
        if (number := _number_or(increment, base)) > base and (end is None or number <= end)
    )
    return Save(bundle, tuple(chosen))


def _number_or(prefix: str, default: int) -> int:
    number = number_of(prefix)
    return default if number is None else number
