import tomllib

import pytest

import keras_kv_ckpt as kv
from tests.checkpointing.models import make_model
from tests.processes import ROOT, run_python


def test_the_version_is_the_projects():
    assert kv.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


@pytest.mark.parametrize("framework", ["import keras", "from tensorflow import keras"])
def test_the_package_may_be_imported_before_keras(tmp_path, framework):
    make_model().save(tmp_path / "model.keras")
    code = f"""
        import keras_kv_ckpt as kv
        {framework}
        import numpy as np

        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        fit = model.fit  # Python looks this up before it makes the arguments of the call
        keras.models.load_model("model.keras")
        fit(np.ones((4, 1)), np.ones(4), callbacks=[kv.KvCheckpoint("ckpt")])
    """
    run_python(code, cwd=tmp_path)
    assert kv.open_checkpoint(tmp_path / "ckpt").step == 1
