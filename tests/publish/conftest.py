import pytest

import keras_kv_ckpt as kv
from tests.publish.helpers import Run
from tests.publish.servers import admin, redis_port, redis_url  # noqa: F401


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "ckpt")


@pytest.fixture
def client(redis_url):  # noqa: F811
    with kv.RedisClient(redis_url) as client:
        yield client
