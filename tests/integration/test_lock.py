"""The output directory's lock, with real processes. A fake PID namespace simulates a node."""

import errno
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest

import shardkit
from shardkit.shards.writer import lock
from shardkit.shards.writer.staging import STAGING_DIRECTORY, Staging
from tests.utils.daemon import wait_until

SCRIPT_PREFIX = """
import os, sys, time
from pathlib import Path
from shardkit.shards.writer import lock
from shardkit.shards.writer.staging import Staging
out = Path(sys.argv[1])
lock.HEARTBEAT_SECONDS = 0.02
if sys.argv[2] == "remote":
    lock.get_pid_namespace = lambda: f"{os.getpid():016x}"
"""
HOLD_SCRIPT = """
with Staging(out) as staging:
    print("acquired", flush=True)
    sys.stdin.read()
    staging.create_file("file")
"""
INCREMENT_SCRIPT = """
for _ in range(25):
    with Staging(out):
        count = int((out / "count").read_text())
        time.sleep(0.001)
        (out / "count").write_text(str(count + 1))
"""


@contextmanager
def start_process(script, out, node):
    command = [sys.executable, "-c", SCRIPT_PREFIX + script, out, node]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def can_acquire_within(out, timeout):
    contender = lock.DirectoryLock(out / STAGING_DIRECTORY)
    deadline = time.monotonic() + timeout
    while not contender.try_acquire():
        if time.monotonic() > deadline:
            return False
    contender.release()
    return True


def wait_for_heartbeat(claim):
    mtime_ns = claim.stat().st_mtime_ns
    wait_until(lambda: claim.stat().st_mtime_ns != mtime_ns)


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)
    monkeypatch.setattr(lock, "_MAX_POLL_SECONDS", 0.05)


def test_lock_is_exclusive_across_nodes(tmp_path):
    (tmp_path / "count").write_text("0")

    def increment(node):
        with start_process(INCREMENT_SCRIPT, tmp_path, node) as process:
            errors = process.communicate(timeout=120)[1]
        assert process.returncode == 0, errors

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment, ["local", "remote"] * 2))
    assert (tmp_path / "count").read_text() == "100"
    assert not (tmp_path / STAGING_DIRECTORY).exists()


@pytest.mark.parametrize("flock_error", [None, OSError(errno.ENOSYS, "Function not implemented")])
def test_concurrent_conversions_do_not_depend_on_flock(flock_error, source, tmp_path):
    out = tmp_path / "out"
    shardkit.convert(source, tmp_path / "warm-up", 1)  # Imports are not thread-safe.
    with mock.patch("fcntl.flock", side_effect=flock_error), ThreadPoolExecutor(3) as pool:
        summaries = set(pool.map(lambda _: shardkit.convert(source, out, 2), range(3)))
    assert len(summaries) == 1 and shardkit.verify(out, against=source).ranks == [0, 1]


def test_killed_local_holder_is_replaced_before_lease_expires(tmp_path):
    with start_process(HOLD_SCRIPT, tmp_path, "local") as holder:
        assert holder.stdout.readline() == "acquired\n"
        assert not can_acquire_within(tmp_path, 0.1)
        holder.kill()
        assert can_acquire_within(tmp_path, lock.LEASE_SECONDS / 4)


def test_remote_holder_keeps_lock_until_killed(tmp_path, short_lease):
    with start_process(HOLD_SCRIPT, tmp_path, "remote") as holder:
        assert holder.stdout.readline() == "acquired\n"
        (claim,) = (tmp_path / STAGING_DIRECTORY).iterdir()
        contender = lock.DirectoryLock(claim.parent)
        # The contender's clock advances only after a heartbeat, however slow the holder is.
        with mock.patch.object(lock, "time") as clock:
            for heartbeat_count in range(5):
                clock.monotonic.return_value = heartbeat_count * lock.LEASE_SECONDS / 2
                assert not contender.try_acquire()
                wait_for_heartbeat(claim)
        holder.kill()
        assert can_acquire_within(tmp_path, 30)


def test_suspended_local_holder_keeps_lock(tmp_path, short_lease):
    with start_process(HOLD_SCRIPT, tmp_path, "local") as holder:
        assert holder.stdout.readline() == "acquired\n"
        holder.send_signal(signal.SIGSTOP)
        assert not can_acquire_within(tmp_path, 2)


def test_expired_holder_does_not_modify_successor_files(tmp_path, short_lease):
    with start_process(HOLD_SCRIPT, tmp_path, "remote") as holder:
        assert holder.stdout.readline() == "acquired\n"
        holder.send_signal(signal.SIGSTOP)
        with Staging(tmp_path) as staging:
            staging.create_file("file").write_text("successor")
            holder.send_signal(signal.SIGCONT)
            assert "Lost the lock" in holder.communicate(timeout=60)[1]
            assert staging.get_path("file").read_text() == "successor"
