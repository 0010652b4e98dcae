"""The time from importing Keras to the end of the first step."""

import sys
import tempfile
import time
from collections.abc import Iterator

from benchmarks import peers


def start_up() -> Iterator[tuple]:
    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = (peers.run(__name__, "ours", env={"NUMBA_CACHE_DIR": cache}) for _ in range(4))
    stock = min(peers.run(__name__, "stock") for _ in range(3))
    yield "start-up and first step, cold", cold, "`Embedding`", stock, "s"
    yield "start-up and first step, warm", min(warm), "`Embedding`", stock, "s"


def first_step(ours: bool) -> None:
    import keras
    import numpy as np

    if ours:
        import keras_kv_ckpt as kv
    layer = kv.KvEmbedding(16) if ours else keras.layers.Embedding(100, 16)
    model = keras.Sequential([keras.Input((), dtype="int64"), layer, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    model.fit(np.arange(32), np.ones(32), verbose=0)


if __name__ == "__main__":
    began = time.perf_counter()
    first_step(sys.argv[1] == "ours")
    print(time.perf_counter() - began)
