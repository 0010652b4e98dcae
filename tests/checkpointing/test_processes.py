"""Real kills, real signals, and what needs a process of its own."""

import runpy
import signal
import subprocess
import sys

import numpy as np
import pytest

import keras_kv_ckpt as kv
from tests.checkpointing import job
from tests.checkpointing.models import assert_same, steps_in
from tests.processes import ROOT, run_python


def exit_code(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True).returncode


def test_a_run_that_is_terminated_killed_and_crashed_ends_as_an_unbroken_one(tmp_path):
    broken, random = tmp_path / "bröken [1]", np.random.default_rng(0)
    script = ("-m", "tests.checkpointing.job", broken)

    assert exit_code(*script, int(signal.SIGTERM), 17, 0) == -signal.SIGTERM
    assert steps_in(broken)[-1] == 18
    assert exit_code(*script, 0, 10, 0) == 1  # raises just as a background save begins
    assert steps_in(broken)[-1] == 28
    assert exit_code(*script, int(signal.SIGKILL), random.integers(30, 60), random.uniform(0, 0.02)) == -9
    assert 28 < steps_in(broken)[-1] < job.EPOCHS * job.STEPS

    resumed, unbroken = job.train(broken, seed=1), job.train(tmp_path / "unbroken")
    assert_same(resumed, unbroken)
    assert resumed.history.history["mae"] == unbroken.history.history["mae"][resumed.history.epoch[0] :]
    assert steps_in(broken)[-1] == job.EPOCHS * job.STEPS
    assert any(checkpoint.parent for checkpoint in kv.list_checkpoints(broken))


def test_two_mirrored_replicas_resume_in_mid_epoch_also_on_one_device(tmp_path):
    code = """
        import shutil, sys
        import tensorflow as tf
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        from tests.checkpointing.models import *

        def run(folder, strategy, *callbacks):
            keras.utils.set_random_seed(0)
            with strategy.scope():
                model = make_model(metrics=["mae"])
            fit(model, kv.KvCheckpoint(f"{sys.argv[1]}/{folder}"), *callbacks, epochs=2)
            return model

        mirrored = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        unbroken = run("unbroken", mirrored)
        run("two", mirrored, Steps(8, stop))
        shutil.copytree(f"{sys.argv[1]}/two", f"{sys.argv[1]}/one")
        two, one = run("two", mirrored), run("one", tf.distribute.get_strategy())
        assert_same(two, unbroken)
        for model in two, one:
            assert model.history.epoch == [1]
            mae = unbroken.history.history["mae"][1:]
            np.testing.assert_allclose(model.history.history["mae"], mae, 1e-5)
            np.testing.assert_allclose(table_of(model).lookup(X), table_of(unbroken).lookup(X), atol=1e-6)
    """
    assert run_python(code, tmp_path).count("Restored step 8") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="resets the peak of memory through /proc")
def test_extra_memory_does_not_grow_with_the_table(tmp_path):
    code = """
        import gc, re, sys
        from tests.checkpointing.models import *

        def extra_megabytes(action):
            gc.collect()
            Path("/proc/self/clear_refs").write_text("5")
            action()
            status = Path("/proc/self/status").read_text()
            peak, now = (int(re.search(name + r":\\s*(\\d+)", status)[1]) for name in ("VmHWM", "VmRSS"))
            return (peak - now) / 1024

        for rows in 100, 200_000, 800_000:
            model, other = (make_model(dim=32, run_eagerly=True) for _ in range(2))
            model.train_on_batch(X, Y)
            for start in range(0, rows, 10_000):
                table_of(model).upsert(np.arange(start, start + 10_000), np.ones((10_000, 32), "float32"))
            folder = f"{sys.argv[1]}/{rows}"
            actions = lambda: kv.save(model, folder), lambda: kv.restore(other, folder)
            print(table_of(model).nbytes / 2**20, *map(extra_megabytes, actions))
    """
    _, small, large = np.loadtxt(run_python(code, tmp_path).splitlines())
    assert large[0] > 300
    assert max(large[1:] - small[1:]) < 0.1 * (large[0] - small[0])


def test_the_example_is_killed_resumes_and_can_be_run_again(tmp_path, monkeypatch, capsys):
    example = ROOT / "examples" / "movie_ratings.py"
    assert exit_code(example, "--directory", tmp_path, "--kill-at", 250) == -signal.SIGKILL
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")  # or the example's own setting would outlast the test
    monkeypatch.syspath_prepend(example.parent)
    monkeypatch.setattr(sys, "argv", [str(example), "--directory", str(tmp_path)])
    outputs = []
    for _ in range(2):
        runpy.run_path(str(example), run_name="__main__")
        outputs.append(capsys.readouterr().out)
    assert "Restored step 200" in outputs[0]
    assert "has finished: nothing to train" in outputs[1]
    first, second = (float(output.split("Test RMSE: ")[1].split()[0]) for output in outputs)
    assert first == second < 1.64
