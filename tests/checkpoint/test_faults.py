"""Whatever goes wrong in a save, the directory keeps whole, committed states."""

import errno
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from keras_kv_ckpt import CheckpointError
from keras_kv_ckpt.checkpoint import direct, snapshots, storage
from keras_kv_ckpt.checkpoint.directory import (
    checkpoint_paths,
    list_checkpoints,
    open_native,
)
from keras_kv_ckpt.checkpoint.storage import LocalLocation
from keras_kv_ckpt.checkpoint.writer import Writer
from tests.checkpoint.helpers import Cluster, files, load, new_table, save, state, train

ROOT = Path(__file__).parents[2]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


def fail_operation(patch, number, and_later):
    """Makes the file operation `number` fail. Returns the list that gets the names of those that did."""
    counter, failed = itertools.count(), []

    def guard(owner, name, real):
        def operation(*args, **options):
            position = next(counter)
            if position == number or (and_later and position > number):
                failed.append(name)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*args, **options)

        patch.setattr(owner, name, operation, raising=False)

    for name in ("mkdir", "fsync", "replace", "remove", "rmdir", "listdir"):
        guard(os, name, getattr(os, name))
    guard(storage, "open", open)
    guard(direct.Appender, "write", direct.Appender.write)
    return failed


@pytest.mark.parametrize("and_later", [False, True], ids=["once", "for good"])
@pytest.mark.parametrize("incremental", [False, True], ids=["full", "increment"])
def test_a_save_that_fails_at_each_file_operation_in_turn(tmp_path, incremental, and_later):
    kinds = set()
    for number in itertools.count():
        directory = tmp_path / str(number)
        writer, table = Writer(directory), new_table(range(200))
        for _ in range(3):
            save(writer, table, False, step=1, dense={"step": np.array(1)})
        states = {1: state(table)}
        train(table, [1, 999])
        table.remove([2])
        states[2] = state(table)
        with pytest.MonkeyPatch.context() as patch:
            failed = fail_operation(patch, number, and_later)
            try:
                save(writer, table, incremental, step=2, dense={"step": np.array(2)}, max_to_keep=1)
                possible = {2}
            except CheckpointError as error:
                assert f"{directory}" in str(error)  # noqa: PT017
                assert "No space left" in str(error)  # noqa: PT017
                possible = {1, 2} if and_later else {1}  # a dead disk cannot take a manifest back
        if not failed:
            break
        kinds.add(failed[0])
        assert open_native(directory).step in possible
        for checkpoint in list_checkpoints(directory):
            assert state(load(checkpoint)) == states[checkpoint.step]
            assert checkpoint.dense()["step"] == checkpoint.step
        train(table, [3])
        assert state(load(save(writer, table))) == state(table)  # no change was forgotten
        assert [str(directory / name) for name in files(directory)] == checkpoint_paths(directory)
    assert kinds == {"mkdir", "fsync", "replace", "remove", "rmdir", "listdir", "open", "write"}


def test_two_workers_whose_save_fails_at_each_file_operation_in_turn(tmp_path):
    cluster = Cluster(tmp_path, 2, timeout=5)
    cluster.train(range(300))
    committed = cluster.save() and state(*cluster.tables)
    for number in range(50):
        cluster.train([number, number + 1])
        proposals = cluster.propose()
        with pytest.MonkeyPatch.context() as patch:
            fail_operation(patch, number, and_later=False)
            patch.setattr(cluster, "propose", lambda proposals=proposals: proposals)
            errors = cluster.try_save(max_to_keep=1)
        assert all(error is None or "No space left" in str(error) for error in errors)
        if errors[0] is None:
            committed = state(*cluster.tables)
        assert state(load(open_native(tmp_path))) == committed
    assert state(load(cluster.save())) == state(*cluster.tables)


def test_everything_is_synced_before_the_manifest_appears(tmp_path, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("commit"), replace(*paths)))
    folder = Path(save(Writer(tmp_path / "new"), new_table([1])).path)
    needed = {path.stat().st_ino for path in (tmp_path, folder.parent, folder, *folder.iterdir())}
    assert needed == set(events[: events.index("commit")])
    assert events[-2:] == ["commit", folder.stat().st_ino]


@posix_only
def test_a_disk_that_fills_up_in_a_large_file(tmp_path):
    import resource

    writer, table = Writer(tmp_path), new_table(range(50_000), dim=32)
    good = save(writer, table)
    assert good.verify() > 2 * direct.SMALL_BYTES
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (direct.SMALL_BYTES + 3_000_001, limits[1]))
    try:
        save(writer, table, False, max_to_keep=1, background=True)
        with pytest.raises(CheckpointError, match=r"Cannot write .*worker-0.bin: File too large"):
            writer.wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert writer.wait() is good  # the error is raised once
    assert files(tmp_path) == [good.id]


@posix_only
def test_a_writer_that_is_killed_again_and_again(tmp_path):
    script = """
import itertools, sys
import numpy as np
from tests.checkpoint.helpers import *
from keras_kv_ckpt.checkpoint.directory import list_checkpoints
writer, table, first = Writer(sys.argv[1]), new_table(range(1000)), 1
for newest in list_checkpoints(sys.argv[1])[-1:]:
    table, first = load(newest), newest.step + 1
    writer.resume_from(newest, {"t": table})
for step in itertools.count(first):
    train(table, range(step, step + 30), seed=step)
    table.remove([step])
    save(writer, table, step=step, dense={"step": np.array(step)}, max_to_keep=2, background=True)
    if step == first + 1:
        print(flush=True)
"""
    table, step, rng = new_table(range(1000)), 0, random.Random(0)
    for _ in range(5):
        with subprocess.Popen(
            [sys.executable, "-c", script, tmp_path], cwd=ROOT, stdout=subprocess.PIPE
        ) as child:
            child.stdout.readline()
            time.sleep(rng.uniform(0, 0.1))
            child.kill()
        assert child.returncode == -signal.SIGKILL
        newest = open_native(tmp_path)
        assert newest.dense()["step"] == newest.step > step
        while step < newest.step:
            step += 1
            train(table, range(step, step + 30), seed=step)
            table.remove([step])
        assert state(load(newest)) == state(table)
        assert all(checkpoint.verify() for checkpoint in list_checkpoints(tmp_path))


def test_a_save_that_fails_unseen_is_reported_at_exit(tmp_path):
    script = """
import sys
from keras_kv_ckpt.checkpoint.writer import Writer
writer = Writer(sys.argv[1])
writer.save({}, [writer.propose({})], dense={"w": float("nan")}, trainable=["w"], background=True)
"""
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True
    )
    assert "The last checkpoint was not saved" in result.stderr
    assert "'w' holds NaN" in result.stderr


def test_a_slow_save_holds_one_step_while_training_goes_on(tmp_path, monkeypatch):
    writer, table = Writer(tmp_path), new_table(range(20_000), max_rows=20_000)
    monkeypatch.setattr(snapshots, "_SMALLEST_WINDOW", 0)  # many writes, with steps in between
    expected, turn, write = state(table), threading.Semaphore(0), direct.Appender.write
    monkeypatch.setattr(direct.Appender, "write", lambda *args: (turn.acquire(), write(*args)))
    save(writer, table, background=True)
    for step in range(20):
        train(table, range(step * 1500, step * 1500 + 1000), seed=step)
        table.remove(range(step, 20_000, 100))
        turn.release()
        time.sleep(0.002)
    assert writer.busy
    threading.Timer(0.1, turn.release, [10_000]).start()
    assert state(load(open_native(tmp_path))) == expected  # opening waits for the save


def test_a_second_writer_is_refused_until_it_resumes(tmp_path):
    first, second, table = Writer(tmp_path), Writer(tmp_path), new_table(range(100))
    theirs = save(first, table)
    with pytest.raises(CheckpointError, match=f"Another writer has committed .*{theirs.id}"):
        save(second, new_table([7]), max_to_keep=1)
    assert files(tmp_path) == [theirs.id]
    second.resume_from(theirs, {"t": table})
    assert save(second, table).parent == theirs.id


def test_two_writers_that_commit_at_once_do_not_both_succeed(tmp_path, monkeypatch):
    good = save(Writer(tmp_path), {})
    barrier, publish = threading.Barrier(2, timeout=30), LocalLocation.publish
    monkeypatch.setattr(
        LocalLocation, "publish", lambda *args: (barrier.wait(), publish(*args), barrier.wait())
    )
    writers = [Writer(tmp_path), Writer(tmp_path)]
    for writer, proposal in [(writer, writer.propose({})) for writer in writers]:
        writer.save({}, [proposal], background=True)
    survivors = {checkpoint.id for checkpoint in list_checkpoints(tmp_path)}
    refused = 0
    for writer in writers:
        try:
            assert writer.wait().id in survivors
        except CheckpointError as error:
            refused += "Another writer" in str(error)
    assert refused >= 1
    assert len(survivors - {good.id}) == 2 - refused
    assert good.id in survivors
