import shutil
import subprocess
import sys

import fsspec
import pytest

import keras_kv_ckpt as kv
from keras_kv_ckpt.formats.foreign import saved_name
from keras_kv_ckpt.formats.opening import list_steps
from tests.formats.builders import SAMPLES, BundleBuilder, assert_rows, easyrec_table, load, read_all, sample

ODD = "my módel [1]"


@pytest.mark.parametrize(
    "inner",
    [
        "",
        "checkpoint",
        "model.ckpt-3",
        "model.ckpt-3.index",
        "model.ckpt-3.data-00000-of-00001",
        "model.ckpt-3-embedding",
        "model.ckpt-3-embedding/embed-t__DummyVarHandle:0-part-1.key",
    ],
)
def test_every_path_to_a_model_gives_the_same(tmp_path, monkeypatch, inner):
    BundleBuilder(3).save(tmp_path / ODD / "model.ckpt-3")
    easyrec_table(tmp_path / ODD / "model.ckpt-3-embedding", "t", range(9), slots=())
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    full = tmp_path / ODD / inner
    for path in (full, f"{full}/", f"~/{ODD}/{inner}", f"./{ODD}/{inner}", f"file://{full}"):
        checkpoint = kv.open_checkpoint(path)
        assert checkpoint.step == 3
        assert_rows(read_all(checkpoint, "t"), range(9))
        assert_rows(load(checkpoint.path, "t", step=3), range(9))


@pytest.mark.parametrize(
    "inner",
    [
        "",
        "saved_model.pb",
        "variables",
        "variables/variables",
        "variables/variables.index",
        "variables/TFRADynamicEmbedding/",
    ],
)
def test_every_path_to_a_saved_model_gives_the_same(inner):
    checkpoint = kv.open_checkpoint(f"{SAMPLES}/tfra-savedmodel-fs/model/{inner}")
    assert (checkpoint.step, checkpoint.tables["movie"].rows, checkpoint.tables["movie"].dim) == (4, 88, 4)


def test_files_may_be_links(tmp_path):
    (tmp_path / "links").mkdir()
    for number, file in enumerate((SAMPLES / "tfra-v1-adam").iterdir()):
        (tmp_path / "links" / file.name).symlink_to(shutil.copy(file, tmp_path / f"blob{number}"))
    for inner in ("", "model.ckpt-4"):
        assert kv.open_checkpoint(tmp_path / "links" / inner).tables["input/uid"].rows == 88


def test_a_url_is_read_like_a_path(tmp_path):
    url = f"memory://{tmp_path.name}/{ODD}"
    for file in filter(lambda file: file.is_file(), (SAMPLES / "tfra-fs-adam").rglob("*")):
        with fsspec.filesystem("memory").open(
            f"{url}/{file.relative_to(SAMPLES / 'tfra-fs-adam')}", "wb"
        ) as copy:
            copy.write(file.read_bytes())
    for inner in ("", "/", "/ckpt-4", "/ckpt-4.index", "/TFRADynamicEmbedding"):
        assert (
            load(url + inner, "user_emb").values.tobytes()
            == load(SAMPLES / "tfra-fs-adam", "user_emb").values.tobytes()
        )


@pytest.fixture
def run(tmp_path):
    for step in (9, 10, 100):
        BundleBuilder().unit("e", [step]).save(tmp_path / f"mödel-{step}", state=False)
    return tmp_path


def test_the_newest_is_the_highest_number(run):
    assert (kv.open_checkpoint(run).step, list_steps(run)) == (100, [9, 10, 100])
    assert_rows(load(run, "e", step=10), [10])


@pytest.mark.parametrize("stated", [r"m\303\266del-10", "/elsewhere/mödel-10", r"C:\\runs\\mödel-10"])
def test_the_checkpoint_file_names_the_newest_wherever_it_was_written(run, stated):
    (run / "checkpoint").write_bytes(f'model_checkpoint_path: "{stated}"\r\n'.encode())
    assert_rows(load(run, "e"), [10])


def test_no_other_checkpoint_is_used_in_silence(run):
    with pytest.raises(kv.CheckpointError, match=r"no checkpoint of step 5\. Its steps: \[9, 10, 100\]"):
        kv.open_checkpoint(run, step=5)
    with pytest.raises(kv.CheckpointError, match="no checkpoint of step 9"):
        kv.open_checkpoint(run / "mödel-10", step=9)
    BundleBuilder().unit("e", [1]).save(run / "best", state=False)
    with pytest.raises(kv.CheckpointError, match="nothing says which is the newest"):
        kv.open_checkpoint(run)
    (run / "checkpoint").write_text('model_checkpoint_path: "gone-7"')
    with pytest.raises(kv.CheckpointError, match=r"gone-7\.index is missing"):
        kv.open_checkpoint(run)


def test_a_step_is_not_a_count_of_saves():
    assert kv.open_checkpoint(SAMPLES / "tfra-ckpt-adam", step=4).path.endswith("ckpt-1")


def test_what_is_no_checkpoint_says_why(tmp_path):
    (tmp_path / "empty").mkdir()
    for name in ("notes.txt", "m.keras", "m.weights.h5"):
        (tmp_path / name).touch()
    for name, cause in {
        "typo": "no such file",
        "empty": "is empty",
        "notes.txt": "none of ours",
        "m.keras": "load_weights",
        "m.weights.h5": "load_weights",
        "": "none of ours",
    }.items():
        with pytest.raises(kv.CheckpointError, match=f"no checkpoint in .*{name}: .*{cause}"):
            kv.open_checkpoint(tmp_path / name)


@pytest.mark.parametrize("options", [{"dim": 0}, {"dim": {"a": "4"}}, {"key_dtype": "int8"}, {"step": -1}])
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        kv.open_checkpoint(SAMPLES / "tfra-v1-adam", **options)


def test_a_table_has_one_listed_name(tmp_path):
    checkpoint = kv.open_checkpoint(sample("tfra-fs-adam", tmp_path))
    assert [saved_name(checkpoint, name) for name in ("user_emb-parameter", "user")] == ["user_emb", None]


def test_reading_and_writing_import_nothing_heavy(tmp_path):
    script = (
        "import sys, keras_kv_ckpt as kv\n"
        "kv.write_checkpoint(kv.open_checkpoint(sys.argv[1]), sys.argv[2], 'tfra').verify()\n"
        "print({'tensorflow', 'keras', 'numba', 'pyarrow', 'fsspec'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", script, SAMPLES / "tfra-ckpt-adam", tmp_path / "out"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "set()\n"
