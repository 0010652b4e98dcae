import pytest

import keras_kv_ckpt as kv
from tests.publish.helpers import Run


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "ckpt")


@pytest.fixture
def client(redis_url):
    with kv.RedisClient(redis_url) as client:
        yield client
