"""A daemon on a socket of its own, so that tests never use or stop a developer's daemon."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from unittest import mock

import psutil

from shardkit.api.daemon import daemon

COMMAND = [sys.executable, "-m", "shardkit"]


def run_cli(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, **options)


@contextmanager
def use_private_socket():
    # pytest's own directories can exceed the length limit of a socket path.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as directory,
        mock.patch.dict(os.environ, XDG_RUNTIME_DIR=directory),
    ):
        yield directory


@contextmanager
def run_daemon(**options):
    with use_private_socket():
        try:
            yield daemon("start", **options)
        finally:
            daemon("stop")


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition is still false after {timeout} s."
        time.sleep(0.02)


def wait_for_process_status(pid, status):
    wait_until(lambda: psutil.Process(pid).status() == status)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
