"""The saves of one `fit`."""

import keras

from keras_kv_ckpt.checkpoint.manifest import Ranking
from keras_kv_ckpt.checkpoint.retention import Needed
from keras_kv_ckpt.internals.fitting import print_message
from keras_kv_ckpt.training.checkpointing import variables
from keras_kv_ckpt.training.checkpointing.agreement import finish_save, together
from keras_kv_ckpt.training.checkpointing.inventory import Inventory
from keras_kv_ckpt.training.checkpointing.lineage import Tie, lineage_of
from keras_kv_ckpt.training.checkpointing.options import Options
from keras_kv_ckpt.training.checkpointing.saving import begin_save


class Saver:
    def __init__(self, model: keras.Model, options: Options, tie: Tie) -> None:
        self._model, self._options, self._tie = model, options, tie
        self._workers = Inventory(model).workers
        self._evicted_at: int | None = None

    def evict(self, step: int) -> None:
        """Only at steps where an unbroken run would, so never for the save of a stop."""
        if step != self._evicted_at:
            self._evicted_at = step
            tables = [
                layer.table for layer in Inventory(self._model).layers.values() if layer.embeddings.trainable
            ]
            together(self._workers, lambda: [table.evict() for table in tables])

    def save(
        self,
        step: int,
        ranking: Ranking | None,
        score: float | None,
        metrics: variables.Arrays | None,
        needed: Needed,
    ) -> None:
        parts, options, tie = Inventory(self._model), self._options, self._tie
        self.wait()
        lineage_of(self._model).ties[tie.writer.directory] = tie  # a callback may have restored meanwhile
        begin_save(
            parts,
            tie,
            step,
            incremental=options.incremental,
            metrics=metrics,
            metadata=options.metadata,
            ranking=ranking,
            score=score,
            max_to_keep=options.max_to_keep,
            best_only=options.save_best_only,
            needed=needed,
        )
        if options.verbose and self._workers.is_chief:
            print_message(f"\nStep {step}: saving a checkpoint to {tie.writer.directory}")
        if not options.background:
            self.wait()

    def wait(self) -> None:
        finish_save(self._workers, self._tie.writer)
