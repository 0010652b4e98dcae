import contextlib
import importlib
import os
import re
import shlex
import subprocess
import sys

import pytest
import typer

from keras_kv_ckpt.cli.app import app

COMMANDS = ["inspect", "verify", "get", "diff", "compact", "reshard", "convert", "publish"]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_that_parse(cli, name):
    result, command = cli(name, "--help"), typer.main.get_command(app).commands[name]
    examples = re.findall(rf"^ +kv-ckpt {name} (.*)$", result.out, re.MULTILINE)
    assert result.code == 0
    assert examples
    for example in examples:
        command.make_context(name, shlex.split(example, comments=True))


def test_mistakes_get_one_line_and_a_code(cli, run):
    cli("inspect", "nowhere").fails(4, "nowhere", "no such file")
    cli("verify", "nowhere").fails(4, "nowhere")
    cli("inspect", "ckpt", "--step", 9).fails(4, "[1, 2, 3]")
    cli("inspect", "ckpt", "--step", 1, "--best").fails(2, "`--step` or `--best`")
    cli("inspect", "").fails(2, "empty")
    cli("inspect").fails(2, "kv-ckpt inspect --help")
    cli("inspekt").fails(2, "inspekt")
    assert cli().code == 2
    assert all(name in cli("--help").out for name in COMMANDS)
    assert cli("diff", "-h").out == cli("diff", "--help").out
    assert re.fullmatch(r"kv-ckpt \d\S+\n", cli("--version").out)


@pytest.mark.parametrize(
    "arguments",
    [
        "publish ckpt redis://nobody:hunter2@{server}",
        "publish ckpt redis://{server}?username=nobody&password=hunter2",
        "publish ckpt redis://:hunter2/x@{server}",
        "publish redis://:hunter2@{server} ckpt",
        "publish redis://:hunter2#/@x@{server} ckpt",
        "publish redis://{server}?password=hunter2 ckpt",
        "publish redis:/:hunter2@{server} ckpt",
        "publish ckpt ranker redis://:hunter2@{server}",
        "publish ckpt ranker redis://hunter2@{server}",
        "publish ckpt --url=redis://:hunter2@{server}",
        "publish ckpt --step redis://:hunter2\\'@{server}",
        "redis://:hunter2@{server}",
    ],
)
def test_passwords_are_never_shown(cli, run, redis_port, arguments):
    result = cli(*arguments.format(server=f"127.0.0.1:{redis_port}").split())
    assert result.code in (2, 4)
    assert "hunter2" not in result.out + result.err


def test_no_command_imports_tensorflow_or_numba(run, tmp_path, redis_url):
    lines = ["inspect ckpt", "verify ckpt", "get ckpt users 1", "diff ckpt ckpt", "compact ckpt a"]
    lines += ["reshard a b --shards 2", "convert b c --to tfra", f"publish c {redis_url}"]
    script = (
        "import sys, keras_kv_ckpt as kv, keras_kv_ckpt.cli as cli\n"
        "assert not any(cli.main(line.split()) for line in sys.argv[2:])\n"
        "kv.RedisClient(sys.argv[1]).lookup('users', ['a'])\n"
        "assert not {'tensorflow', 'keras', 'numba'} & set(sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, redis_url, *lines], cwd=tmp_path, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_terminal_gets_a_progress_bar(run):
    ours, theirs = pytest.importorskip("pty").openpty()
    command = [sys.executable, "-m", "keras_kv_ckpt.cli", "verify", run.directory, "--json"]
    environment = os.environ | {"TERM": "xterm", "TTY_COMPATIBLE": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment) as process:
        os.close(theirs)
        drawn = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while more := terminal.read(4096):
                drawn += more
        assert process.stdout.read().startswith(b'{\n  "ok": true')
    assert b"100%" in drawn


@pytest.mark.parametrize(
    ("extra", "module", "arguments"),
    [
        ("s3", "s3fs", ["inspect", "s3://bucket/ckpt"]),
        ("redis", "redis", ["publish", "ckpt", "unix://no.sock"]),
        ("parquet", "pyarrow.compute", ["convert", "ckpt", "out", "--to=parquet"]),
    ],
)
def test_a_missing_extra_names_the_command_that_installs_it(cli, run, monkeypatch, extra, module, arguments):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(importlib.import_module("fsspec.registry"), "registry", {})  # it remembers imports
    cli(*arguments).fails(4, f'pip install ".[{extra}]"')


def test_a_closed_pipe_does_not_change_the_answer(run):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "keras_kv_ckpt.cli", "get", run.directory, "users", "7"]
    with open(writer, "wb") as pipe:
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (0, b"")


def test_what_the_output_cannot_encode_is_escaped(run):
    command = [sys.executable, "-m", "keras_kv_ckpt.cli", "get", run.directory, "users", "é日"]
    result = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert '"é\\u65e5"' in result.stdout.decode("cp1252")
