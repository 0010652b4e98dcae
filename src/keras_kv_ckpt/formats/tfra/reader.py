"""Reads TFRA's variables from a bundle, from `FileSystemSaver`'s files, or from both."""

import re
from collections import defaultdict

from keras_kv_ckpt.errors import CheckpointError, DamagedCheckpointError
from keras_kv_ckpt.formats import slots
from keras_kv_ckpt.formats.arrays import VALUE_DTYPES, ArrayPart, UnreadableTableError
from keras_kv_ckpt.formats.bundle.reader import Bundle
from keras_kv_ckpt.formats.folder import Folder
from keras_kv_ckpt.formats.hints import Hints
from keras_kv_ckpt.formats.model_directory import highest_prefix, number_of, prefixes, stated_prefix
from keras_kv_ckpt.formats.note import read_note
from keras_kv_ckpt.formats.table import Table, Tables, common_dim, described, first_missing
from keras_kv_ckpt.formats.tfra import files
from keras_kv_ckpt.formats.tfra.names import PARAMETER, Slot, flat, group_slots, spelling

FOLDER = "TFRADynamicEmbedding"
FOLDER_NAME = re.compile(rf"{FOLDER}(?:-([0-9]{{1,18}}))?")

_OBJECT = re.compile(r"(?:.*/)?tables_of_([^/]+)/([0-9]{1,9})/\.ATTRIBUTES/table")
_MARKER = "-shard_upsert_restore"


class OverwrittenError(CheckpointError):
    """A later save has taken the place of a bundle's tables, as is usual with TFRA."""


def read_tables(bundle: Bundle | None, folder: Folder | None, hints: Hints) -> Tables:
    reader = _Reader(bundle, folder, hints)
    grouped = group_slots(reader.true_names)
    tables: Tables = {}
    for variable, its_slots in grouped.items():
        name = reader.true_names[variable]
        name = name if variable.removesuffix(PARAMETER) in grouped else name.removesuffix(PARAMETER)
        tables[name] = described(reader.table, variable, its_slots)
    return tables


def folder_of(bundle: Bundle) -> Folder | None:
    """The table files that were saved with `bundle`, if it has any."""
    beside, marked = bundle.folder, _variables(bundle, _MARKER)[0]
    numbered = {int(match[1]): match[0] for match in beside.folder_matches(FOLDER_NAME) if match[1]}
    if (number := number_of(bundle.prefix)) in numbered:
        folder = beside / numbered[number]
    elif not marked:
        return None
    else:
        folder = beside / FOLDER if FOLDER in beside.folders else beside
        if files.find_stems(folder) and bundle.prefix != last_saved(beside):
            raise OverwrittenError(
                f"Each save overwrites the tables in {folder}, so they may not be those of "
                f"{bundle.prefix!r}, one of {prefixes(beside)}. Pass that folder to read them as they are."
            )
    saved = files.find_shards(folder)
    for variable, stems in marked.items():
        if variable not in saved:
            raise DamagedCheckpointError(
                f"{bundle.url} says that {variable!r} was saved to files, but {folder} has none. "
                "If they are elsewhere, pass their folder."
            )
        if files.Shard.parse(saved[variable][0]).tables != len(stems):
            raise DamagedCheckpointError(
                f"{folder.location / saved[variable][0]}-keys is stale: {bundle.url} has {len(stems)} shards."
            )
    if marked and (others := sorted(saved.keys() - marked.keys())):
        raise DamagedCheckpointError(
            f"{folder.location / saved[others[0]][0]}-keys is stale: {bundle.url} has no such variable. "
            "Remove its files, or pass their folder to read all that is in it."
        )
    return folder


def last_saved(folder: Folder) -> str | None:
    """The bundle whose save wrote a folder of tables without a number, if that can be told."""
    # `Checkpoint.write` does not update the `checkpoint` file, so a higher number counts for more.
    return highest_prefix(folder) or stated_prefix(folder)


def _variables(bundle: Bundle, suffix: str) -> tuple[dict[str, list[str]], dict[str, str]]:
    """By flat name, the stems of each variable's entries that end in `suffix`, and its true name."""
    stems = [name.removesuffix(suffix) for name in bundle.names if name.endswith(suffix)]
    numbered: dict[str, dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(_OBJECT.fullmatch, stems)):
        name = re.sub(r"\.([.S])", lambda escape: "." if escape[1] == "." else "/", match[1])
        if (other := numbered[name].setdefault(int(match[2]), match[0])) != match[0]:
            raise CheckpointError(f"{bundle.url} has two variables named {name!r}: {other} and {match[0]}.")
    named = [stem for stem in stems if files.SHARD.fullmatch(stem.rpartition("/")[2])]
    variables = files.group_shards(named, bundle.url)
    for name, shards in numbered.items():
        if (missing := first_missing(shards)) < len(shards):
            raise DamagedCheckpointError(f"{bundle.url}: shard {missing} of {name!r} is missing.")
        if flat(name) in variables:
            raise CheckpointError(f"{bundle.url} has two variables whose flat name is {flat(name)!r}.")
        variables[flat(name)] = [stem for _, stem in sorted(shards.items())]
    return variables, {flat(name): name for name in numbered}


class _Reader:
    def __init__(self, bundle: Bundle | None, folder: Folder | None, hints: Hints) -> None:
        self.bundle, self.folder, self.hints, self.note = bundle, folder, hints, read_note(folder)
        self.in_files = files.find_shards(folder) if folder else {}
        self.in_bundle, true_names = _variables(bundle, "-keys") if bundle else ({}, {})
        true_names |= _variables(bundle, _MARKER)[1] if bundle else {}
        self.true_names = {name: true_names.get(name, name) for name in (*self.in_files, *self.in_bundle)}
        # A Keras layer's scratch variable, and its optimizer's, tell what the table's own names do not.
        scratch = bundle.variables if bundle else {}
        self.shadows = {name.rpartition("/")[2]: entry for name, entry in scratch.items()}
        self.adamax = {name.split("/")[-2] for name in scratch if re.search(r"(^|/)Adamax/.+/v$", name)}
        self.adamax |= {f"{name}-shadow" for name in self.note.adamax}

    def table(self, variable: str, its_slots: list[Slot]) -> Table:
        optimizer = "Adamax" if f"{spelling(variable)}-shadow" in self.adamax else ""
        named = slots.from_roles([(own or optimizer, role, name) for own, role, name in its_slots])
        variables = [variable, *named.values()]
        parts: dict[str, list[ArrayPart]] = {}
        if self.folder and (stems := [stem for name in variables for stem in self.in_files.get(name, ())]):
            layout = self._layout(self.folder, stems, variable)
            for name in filter(self.in_files.__contains__, variables):
                parts[name] = [files.read_part(self.folder, stem, layout) for stem in self.in_files[name]]
        if bundle := self.bundle:
            for name in filter(self.in_bundle.__contains__, variables):
                pairs = (
                    map(bundle.array, (f"{stem}-keys", f"{stem}-values")) for stem in self.in_bundle[name]
                )
                parts[name] = [ArrayPart(*pair) for pair in pairs]
        dim = common_dim(part for name in variables for part in parts[name])
        slot_layers = {slot: [parts[name]] for slot, name in named.items()}
        return Table(
            dim, [parts[variable]], slot_layers, variant="" if variable.endswith(PARAMETER) else "tfra-tf1"
        )

    def _layout(self, folder: Folder, stems: list[str], variable: str) -> files.Layout:
        """The dim and dtypes of a variable in files: what was saved with it, or else what the caller says."""
        dim, key_dtype, value_dtype = self.hints.of(variable, spelling)
        if spelling(variable) in self.note.dims:
            return files.settle_layout(
                folder, stems, self.note.dims[spelling(variable)], key_dtype, value_dtype
            )
        entry = self.shadows.get(f"{spelling(variable)}-shadow")
        if not self.bundle or not entry or len((shadow := self.bundle.entry(entry)).shape) != 2:
            return files.settle_layout(folder, stems, dim, key_dtype, value_dtype)
        if shadow.dtype not in VALUE_DTYPES:
            raise UnreadableTableError(f"{self.bundle.url}: {variable!r} holds {shadow.dtype}, not floats.")
        return files.settle_layout(folder, stems, shadow.shape[1], key_dtype, shadow.dtype, is_dim_saved=True)
