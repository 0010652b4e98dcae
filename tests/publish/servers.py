"""A real `redis-server` on a loopback port."""

import contextlib
import os
import shutil
import subprocess
import time

import pytest
import redis

from tests.servers import free_ports, require_server


@contextlib.contextmanager
def running_redis(folder, *options):
    """Gives the port of a new server, which keeps nothing on disk."""
    assert shutil.which("redis-server") or not os.environ.get("CI"), "CI must install redis-server"
    require_server("redis-server", package="redis-server")
    [port], log = free_ports(1), folder / "redis.log"
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", *options]
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as server,
    ):
        try:
            deadline = time.monotonic() + 30
            while "ready to accept connections" not in log.read_text().lower():
                if server.poll() is not None or time.monotonic() > deadline:
                    pytest.fail(f"redis-server did not start:\n{log.read_text()}")
                time.sleep(0.01)
            yield port
        finally:
            server.kill()


@pytest.fixture(scope="session")
def redis_port(tmp_path_factory):
    with running_redis(tmp_path_factory.mktemp("redis")) as port:
        yield port


@pytest.fixture
def admin(redis_port):
    """A plain client of the server, which is empty."""
    with redis.Redis("127.0.0.1", redis_port) as client:
        client.flushall()
        yield client


@pytest.fixture
def redis_url(redis_port, admin):
    return f"redis://127.0.0.1:{redis_port}"
