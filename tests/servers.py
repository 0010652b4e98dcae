"""A real S3-compatible server, SeaweedFS, on loopback. Import both fixtures into a `conftest.py`."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import uuid

import pytest

_PORTS = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
_KEY, _SECRET, _BUCKET = "test-key", "test-secret", "checkpoints"


def require_server(program, package):
    """Skips the test if `program` is missing or, under `KV_REQUIRE_SERVERS`, fails it."""
    if shutil.which(program) is None:
        refuse = pytest.fail if os.environ.get("KV_REQUIRE_SERVERS") else pytest.skip
        refuse(f"needs `{program}`: micromamba install -c conda-forge {package}")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextlib.contextmanager
def _aimed_at(endpoint):
    """Points S3 clients, also those of child processes, at `endpoint` and at nothing else."""
    from s3fs import S3FileSystem

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        S3FileSystem.clear_instance_cache()
        yield S3FileSystem()
        S3FileSystem.clear_instance_cache()


def _wait_until_writable(server, port, log):
    deadline = time.monotonic() + 90
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), _aimed_at(f"http://127.0.0.1:{port}") as s3:
            socket.create_connection(("127.0.0.1", port)).close()
            s3.makedirs(_BUCKET, exist_ok=True)
            s3.pipe_file(f"{_BUCKET}/ready", b"yes")
            return
        time.sleep(0.1)
    pytest.fail(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The server's endpoint. Uploads wait for its master's warm-up of 15 s, which no flag shortens."""
    require_server("weed", package="seaweedfs")
    folder = tmp_path_factory.mktemp("seaweedfs")
    credentials = [{"accessKey": _KEY, "secretKey": _SECRET}]
    identity = {"name": "tests", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = free_ports(len(_PORTS))
    command = [
        *("weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.minFreeSpace=0"),
        *("-s3", "-s3.config=s3.json", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
        *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
        *(f"{flag}={port}" for flag, port in zip(_PORTS, ports, strict=True)),
    ]
    log = folder / "log"
    environment = {**os.environ, "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output) as server,
    ):
        try:
            _wait_until_writable(server, ports[0], log)
            yield f"http://127.0.0.1:{ports[0]}"
        finally:
            server.kill()


@pytest.fixture
def s3_url(s3_server):
    """An `s3://` URL with nothing under it yet."""
    with _aimed_at(s3_server):
        yield f"s3://{_BUCKET}/{uuid.uuid4().hex}"
