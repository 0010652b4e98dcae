"""Writes tables as `EmbeddingVariable`s."""

from collections.abc import Iterator

import numpy as np

from keras_kv_ckpt.checkpoint.base import Share
from keras_kv_ckpt.checkpoint.shard import Layout
from keras_kv_ckpt.errors import CheckpointError, whole_number
from keras_kv_ckpt.formats.bundle.writer import BundleWriter, Tensor, write_model_directory
from keras_kv_ckpt.formats.deeprec.variable import ADMITTED, FILTERED, parse_unit
from keras_kv_ckpt.formats.job import Groups, Job
from keras_kv_ckpt.formats.ownership import DEEPREC_BUCKETS
from keras_kv_ckpt.formats.slots import to_numbered
from keras_kv_ckpt.table.rows import Ints, Rows

MAX_PARTITION_KEYS = 2**31 - 1
"""Bucket offsets are int32."""

# The data file of each kind of tensor. Each slot has one after these.
_KEYS, _FREQS, _VERSIONS, _VALUES = range(4)


def write(job: Job) -> None:
    source = job.source
    labels = {name: to_numbered(table.slots, "DeepRec") for name, table in source.tables.items()}
    shards = whole_number("shards", job.shards or 1, maximum=DEEPREC_BUCKETS)
    for name in labels:
        if parse_unit(name, labels.keys()) != (name, "", 0):
            raise CheckpointError(f"DeepRec would take the table {name!r} for a partition or a slot.")
    files = _VALUES + 1 + max(map(len, labels.values()))
    with write_model_directory(job.folder, source.step, files) as bundle:
        for name, its_labels in labels.items():
            table = _TableWriter(job, bundle, name, its_labels, shards)
            table.write(source.read(name), Layout.of(source.table(name), "rows"))
            table.write(source.read_waiting(name, Share()), Layout())


class _TableWriter:
    def __init__(
        self, job: Job, bundle: BundleWriter, name: str, labels: dict[str, str], shards: int
    ) -> None:
        self.job, self.bundle, self.name, self.labels, self.shards = job, bundle, name, labels, shards
        # Partition `p` has the buckets `b` with `b % shards == p`. In this order they follow one another.
        self.buckets = np.argsort(np.arange(DEEPREC_BUCKETS) % shards, kind="stable")

    def write(self, chunks: Iterator[Rows], layout: Layout) -> None:
        """Writes the rows, or with a dim of 0 the filtered keys, into every partition."""
        places = np.argsort(self.buckets)
        groups = Groups(
            map(self._refuse_negative, chunks),
            layout,
            DEEPREC_BUCKETS,
            lambda keys: places[keys % DEEPREC_BUCKETS],
        )
        with groups.spill:
            for partition in range(self.shards):
                own = places[partition :: self.shards]
                sizes = np.zeros(DEEPREC_BUCKETS + 1, np.int64)
                sizes[1:][partition :: self.shards] = groups.sizes[own]
                if sizes.sum() > MAX_PARTITION_KEYS:
                    raise CheckpointError(
                        f"A partition of {self.name!r} would have over {MAX_PARTITION_KEYS:,} keys, which "
                        f"overflows DeepRec's offsets. Pass more than `shards={self.shards}`."
                    )
                unit = self.name if self.job.shards is None else f"{self.name}/part_{partition}"
                rows = groups.read(range(own[0], own[-1] + 1))
                self._write_unit(
                    unit, self.job.counted(rows) if layout.dim else rows, layout, np.cumsum(sizes)
                )

    def _write_unit(self, unit: str, chunks: Iterator[Rows], layout: Layout, offsets: Ints) -> None:
        bundle, step = self.bundle, self.job.source.step
        keys, freqs, versions = (bundle.begin(file, "int64") for file in (_KEYS, _FREQS, _VERSIONS))
        values: dict[str | None, Tensor] = {
            slot: bundle.begin(_VALUES + number, "float32", (layout.dim,))
            for number, slot in enumerate((None, *layout.slots))
        }
        for rows in chunks:
            keys.append(rows.keys)
            if rows.counts is not None:
                freqs.append(rows.counts)
            if rows.ages is not None and step is not None:
                versions.append(np.maximum(step - rows.ages, 0))
            for slot, tensor in values.items():
                tensor.append(rows.slots[slot] if slot else rows.values)
        boundaries = bundle.begin(_KEYS, "int32")
        boundaries.append(offsets)
        # A slot is a unit of its own, whose entries point to the table's keys and statistics.
        for slot, label in ((None, ""), *self.labels.items()):
            tensors = (keys, values.get(slot), freqs, versions, boundaries)
            for suffix, written in zip(ADMITTED if layout.dim else FILTERED, tensors, strict=True):
                if suffix and written:
                    bundle.finish(f"{unit}/{label}{suffix}" if slot else unit + suffix, written)

    def _refuse_negative(self, rows: Rows) -> Rows:
        if len(negative := rows.keys[rows.keys < 0]):
            raise CheckpointError(
                f"The table {self.name!r} has negative keys, such as {negative[0]}, which DeepRec would drop "
                "when it restores. Map them to others first, with `warm_start`'s `key_map`."
            )
        return rows
