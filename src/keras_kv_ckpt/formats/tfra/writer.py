"""Writes tables as the files of TFRA's `FileSystemSaver`."""

from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.formats.job import Job, write_pairs
from keras_kv_ckpt.formats.note import Note, write_note
from keras_kv_ckpt.formats.slots import to_keras_2_roles, to_tf1_roles
from keras_kv_ckpt.formats.tfra.files import Shard
from keras_kv_ckpt.formats.tfra.names import PARAMETER, flat, group_slots, spelling


def write_for_layers(job: Job) -> None:
    """Names the files as TFRA's Keras layers and their optimizers do."""
    variables = {}
    for name, layer in job.file_names(spelling, "TFRA").items():
        roles = to_keras_2_roles(job.source.table(name).slots, "TFRA")
        slots = {
            slot: f"{layer}{PARAMETER}_DynamicEmbedding_{layer}-shadow_{role}" for slot, role in roles.items()
        }
        variables[name] = layer + PARAMETER, slots
    _write(job, variables)


def write_for_variables(job: Job) -> None:
    """Names the files as `get_variable` and TF1's optimizers do."""
    variables = {}
    for name, variable in job.file_names(spelling, "TFRA").items():
        roles = to_tf1_roles(job.source.table(name).slots, "TF1")
        variables[name] = variable, {slot: flat(f"{variable}/{role}") for slot, role in roles.items()}
    _write(job, variables)


def _write(job: Job, variables: dict[str, tuple[str, dict[str, str]]]) -> None:
    if job.shards not in (None, 1):
        raise ValueError(
            "TFRA gets one shard, which it splits as it loads. If there were as many as it has tables, it "
            f"would trust our split, and lose keys. Received: shards={job.shards}"
        )
    flat_names = [each for variable, slots in variables.values() for each in (variable, *slots.values())]
    tables = group_slots({each: each for each in flat_names})
    for name, (variable, _) in variables.items():
        if variable not in tables or flat_names.count(variable) > 1:
            raise CheckpointError(f"TFRA's files would take the table {name!r} for a slot of another.")
    for name, (variable, slots) in variables.items():
        files = {
            slot: (job.folder / f"{Shard(each)}-keys", job.folder / f"{Shard(each)}-values")
            for slot, each in ((None, variable), *slots.items())
        }
        write_pairs(job.counted(job.source.read(name)), files)
    infos = {spelling(name): table for name, table in job.source.tables.items()}
    adamax = tuple(name for name, table in infos.items() if "norm" in table.slots)
    write_note(job.folder, Note({name: table.dim for name, table in infos.items()}, adamax=adamax))
