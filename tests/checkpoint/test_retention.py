import pytest

from keras_kv_ckpt import CheckpointError
from keras_kv_ckpt.checkpoint.directory import list_checkpoints, open_native
from keras_kv_ckpt.checkpoint.manifest import Ranking
from keras_kv_ckpt.checkpoint.retention import to_keep
from keras_kv_ckpt.checkpoint.writer import Writer
from tests.checkpoint.helpers import files, save

LOSS = Ranking("val_loss", "min", "monday")
CHAINS = {"A": (), "b": ("A",), "C": (), "d": ("C",), "E": (), "f": ("E",), "g": ("E", "f")}


@pytest.mark.parametrize(
    ("chains", "options", "kept"),
    [
        (dict.fromkeys("ABCDE", ()), {"max_to_keep": 3}, "CDE"),
        (dict.fromkeys("ABCDE", ()), {"max_to_keep": 1}, "DE"),
        (CHAINS, {"max_to_keep": 1}, "CEfg"),
        (CHAINS, {"max_to_keep": 4}, "CdEfg"),
        (CHAINS, {"max_to_keep": 1, "best": "b"}, "AbCEfg"),
        (CHAINS, {"max_to_keep": 9, "best": "b", "best_only": True}, "AbEfg"),
        (CHAINS, {"max_to_keep": 1, "abandoned": "Cd"}, "AEfg"),
        ({**CHAINS, "C": None}, {"max_to_keep": 1}, "AEfg"),
        ({**CHAINS, "E": None}, {"max_to_keep": 1}, "CEfg"),
    ],
)
def test_what_is_kept(chains, options, kept):
    assert to_keep(chains, **options) == set(kept)


def steps(directory):
    return [checkpoint.step for checkpoint in list_checkpoints(directory)]


def resumed(directory, step):
    writer = Writer(directory)
    writer.resume_from(open_native(directory, step=step), {})
    return writer


def save_scores(writer, scores, ranking=LOSS, **options):
    for step, score in scores.items():
        save(writer, {}, False, step=step, score=score, ranking=ranking, **options)


def test_the_best_survives_restarts(tmp_path):
    save_scores(Writer(tmp_path), {1: 0.5, 2: 0.2, 3: 0.4, 4: None}, max_to_keep=2)
    save_scores(resumed(tmp_path, 4), {5: float("nan"), 6: 0.2, 7: 0.3}, max_to_keep=2)
    assert steps(tmp_path) == [2, 6, 7]
    newest = open_native(tmp_path)
    assert (newest.step, newest.score, newest.best_score) == (7, 0.3, 0.2)
    assert open_native(tmp_path, best=True).step == 2


def test_a_save_without_a_ranking_keeps_the_best(tmp_path):
    writer = Writer(tmp_path)
    save_scores(writer, {1: 0.9, 2: 0.1}, Ranking("auc", "max"), best_only=True)
    save(writer, {}, step=3)
    assert (open_native(tmp_path).step, open_native(tmp_path, best=True).step) == (3, 1)


def test_with_best_only_the_directory_means_the_best(tmp_path):
    writer = Writer(tmp_path)
    save_scores(writer, {0: None}, best_only=True)
    assert open_native(tmp_path).step == 0
    save_scores(writer, {1: 0.5, 2: 0.2, 3: 0.4, 4: 0.3}, best_only=True, max_to_keep=3)
    assert steps(tmp_path) == [2, 4]
    assert open_native(tmp_path).step == 2
    assert open_native(tmp_path, step=4).step == open_native(writer.last.path).step == 4


def test_a_new_run_has_a_fresh_best(tmp_path):
    writer = Writer(tmp_path)
    save_scores(writer, {1: 0.1})
    save_scores(writer, {2: None}, Ranking("val_loss", "min", "tuesday"))
    with pytest.raises(CheckpointError, match="has no best checkpoint"):
        open_native(tmp_path, best=True)
    save_scores(writer, {3: 0.7, 4: 0.8}, Ranking("val_loss", "min", "tuesday"))
    assert open_native(tmp_path, best=True).step == 3


def test_an_abandoned_checkpoint_is_never_the_best(tmp_path):
    save_scores(Writer(tmp_path), {1: 0.4, 2: 0.5, 3: 0.6, 4: 0.1}, max_to_keep=3)
    assert steps(tmp_path) == [2, 3, 4]
    save_scores(resumed(tmp_path, 3), {5: 0.55}, max_to_keep=3)
    assert open_native(tmp_path, best=True).step == 2


def test_attempts_that_never_committed_are_removed_after_the_next_commit(tmp_path):
    attempt = tmp_path / "ckpt-00000007-0123456789ab"
    attempt.mkdir()
    for name in ("dense.bin", "manifest.json.tmp", "table-3.rows.worker-1.bin", "worker-1.failed.json"):
        (attempt / name).write_bytes(b"left over")
    assert steps(tmp_path) == []
    checkpoint = save(Writer(tmp_path), {})
    assert checkpoint.sequence == 8
    assert files(tmp_path) == [checkpoint.id]
