"""The step that turns written files into a checkpoint: publishing its manifest, as the only writer."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from keras_kv_ckpt.checkpoint.background import wait_for_saves
from keras_kv_ckpt.checkpoint.directory import is_checkpoint, survey
from keras_kv_ckpt.checkpoint.manifest import (
    DENSE,
    MANIFEST,
    Manifest,
    Ranking,
    SavedArray,
    SavedTable,
    encode_manifest,
    new_id,
    order_of,
)
from keras_kv_ckpt.checkpoint.native import NativeCheckpoint
from keras_kv_ckpt.checkpoint.retention import Needed, prune, remove_checkpoint
from keras_kv_ckpt.checkpoint.storage import Location
from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.log import logger


@dataclass(frozen=True)
class Draft:
    """All that is known of a checkpoint before its files are written."""

    id: str
    step: int | None
    num_workers: int
    previous: Manifest | None = None
    """The checkpoint that the saved state descends from."""
    is_increment: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    ranking: Ranking | None = None
    score: float | None = None
    best_only: bool = False
    max_to_keep: int | None = None
    needed: Needed | None = None

    def manifest(
        self, dense: dict[str, SavedArray], tables: dict[str, SavedTable], ids: list[str]
    ) -> Manifest:
        """The finished manifest, for a directory that has the checkpoints `ids`."""
        previous, ranking = self.previous, self.ranking
        scores: dict[str, float] = {}
        abandoned: list[str] = []
        if previous is not None:
            ranking = ranking or previous.ranking
            if ranking == previous.ranking:
                scores = {name: previous.scores[name] for name in ids if name in previous.scores}
            abandoned = [
                name for name in ids if name in previous.abandoned or order_of(name) > order_of(previous.id)
            ]
        if self.score is not None and math.isfinite(self.score):
            scores[self.id] = float(self.score)
        return Manifest(
            id=self.id,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            step=self.step,
            num_workers=self.num_workers,
            chain=(*previous.chain, previous.id) if previous is not None and self.is_increment else (),
            abandoned=tuple(abandoned),
            ranking=ranking,
            scores=scores,
            best_only=self.best_only,
            metadata=self.metadata,
            training=self.training,
            dense=dense,
            tables=tables,
        )


class Committer:
    """Commits to a directory for as long as nobody else does."""

    def __init__(self, directory: Location) -> None:
        wait_for_saves(directory)
        self.directory = directory
        if is_checkpoint(directory):
            raise CheckpointError(
                f"{directory} is one checkpoint, and no directory of them. To go on from it, call "
                "`kv.restore` on it, and save to the folder around it or to a new one."
            )
        folders = survey(directory)
        self._known = {name for name, committed in folders.items() if committed}
        self._sequence = max((order_of(name)[0] for name in folders), default=0)

    def next_id(self) -> str:
        self._sequence += 1
        return new_id(self._sequence)

    def rehearse(self) -> None:
        """Raises now what would keep the next checkpoint from being committed."""
        self._survey_as_only_writer()
        attempt = self.directory / new_id(0)
        with (attempt / DENSE).create() as write:
            write(b"\0")
        remove_checkpoint(attempt)

    def commit(
        self, draft: Draft, dense: dict[str, SavedArray], tables: dict[str, SavedTable]
    ) -> NativeCheckpoint:
        """Publishes the manifest, and then prunes. If it raises, there is no new checkpoint."""
        folder = self.directory / draft.id
        self._known.add(draft.id)
        ids = [name for name, committed in self._survey_as_only_writer().items() if committed]
        manifest = draft.manifest(dense, tables, ids)
        if lost := [name for name in manifest.chain if name not in ids]:
            raise CheckpointError(f"{self.directory / lost[0]}, which the new increment needs, was removed.")
        try:
            (folder / MANIFEST).publish(encode_manifest(manifest))
            # Of two writers that both passed the first check, at least one now sees the other.
            folders = self._survey_as_only_writer()
        except BaseException:
            with suppress(CheckpointError):
                (folder / MANIFEST).remove()
            raise
        try:
            prune(self.directory, folders, manifest, draft.max_to_keep, draft.needed)
        except CheckpointError as error:
            logger.warning("%s is saved, but older checkpoints could not be removed. %s", folder, error)
        return NativeCheckpoint(folder, manifest)

    def _survey_as_only_writer(self) -> dict[str, bool]:
        folders = survey(self.directory)
        for name, committed in folders.items():
            if committed and name not in self._known:
                raise CheckpointError(
                    f"Another writer has committed {self.directory / name} meanwhile. Give each job a "
                    "directory of its own, or restore from this one to go on from its checkpoint."
                )
        return folders
