"""The choice between a full checkpoint and an increment, which every worker makes alike."""

from collections.abc import Sequence
from typing import TypedDict

from keras_kv_ckpt.checkpoint.manifest import Manifest
from keras_kv_ckpt.checkpoint.shard import Layout

MAX_INCREMENTS = 16
# A row of an increment takes longer to restore than one of a full checkpoint, which is read in place.
# Up to this share of the tables, a chain restores in less than twice the time.
MAX_CHANGED_SHARE = 0.2


class Proposal(TypedDict):
    """What one worker knows before a save. It is plain JSON."""

    id: str
    """A name for the checkpoint. The chief's counts."""
    parent: str | None
    """The checkpoint on which this worker could write an increment."""
    parent_records: int
    """How many of that checkpoint's records it had, when its changes began to be tracked."""
    changed_bytes: int
    table_bytes: int


def is_increment(proposals: Sequence[Proposal], chain: Sequence[Manifest]) -> bool:
    """Whether to extend `chain`, which runs from a full checkpoint to the one that was last saved."""
    if not chain or any(proposal["parent"] != chain[-1].id for proposal in proposals):
        return False
    if sum(proposal["parent_records"] for proposal in proposals) != _records(chain[-1]):
        return False  # a restore left some out, as a lower `max_rows` does
    table_bytes = sum(proposal["table_bytes"] for proposal in proposals)
    changed_bytes = sum(proposal["changed_bytes"] for proposal in proposals)
    # Every link is kept for as long as the chain, and has all the dense weights.
    dense_bytes = sum(saved.nbytes for saved in chain[-1].dense.values())
    return (
        len(chain) <= MAX_INCREMENTS
        and changed_bytes + sum(map(_changed_bytes, chain[1:])) <= MAX_CHANGED_SHARE * table_bytes
        and len(chain) * dense_bytes <= table_bytes
    )


def _records(manifest: Manifest) -> int:
    return sum(section.total for table in manifest.tables.values() for section in table.sections.values())


def _changed_bytes(increment: Manifest) -> int:
    """A removal counts as a row, because it takes about as long to apply."""
    return sum(
        Layout.of(table, section).row_bytes * shard.rows
        for table in increment.tables.values()
        for section, saved in table.sections.items()
        if not saved.whole
        for shard in (*saved.shards, *saved.removed)
    )
