"""Starts, queries and stops the daemon."""

import fcntl
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import psutil

from shardkit.distributed.fork_server.client import start_supervisor
from shardkit.errors import ShardkitError
from shardkit.serving.daemon.client import send_request
from shardkit.serving.daemon.compatibility import get_process_settings
from shardkit.serving.daemon.endpoint import create_socket_directory, get_socket_path
from shardkit.serving.preloading import DAEMON_MODULES

_EXIT_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class DaemonStatus:
    pid: int
    idle_timeout: float
    """The daemon exits after this many seconds without a job."""
    job_count: int
    """Running jobs. A command is one job, and its ranks are another."""
    mismatch: str | None
    """Why the calling process cannot use the daemon, or None if it can."""


def start_daemon(idle_timeout: float) -> DaemonStatus | None:
    """Keep a running daemon if it is the one that this call would start. Otherwise replace it."""
    directory = create_socket_directory()
    with open(os.path.join(directory, "start.lock"), "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        status = get_daemon_status()
        if status and (status.mismatch, status.idle_timeout) == (None, idle_timeout):
            return status
        stop_daemon()
        with suppress(FileNotFoundError):  # A killed daemon leaves its socket behind.
            os.unlink(get_socket_path())
        _launch_daemon(idle_timeout, log_path=os.path.join(directory, "daemon.log"))
        return get_daemon_status()


def _launch_daemon(idle_timeout: float, *, log_path: str) -> None:
    """Return once the new daemon listens."""
    with open(log_path, "wb") as log:
        process, connection = start_supervisor(
            "shardkit.serving.daemon.server:run_daemon",
            [DAEMON_MODULES, get_process_settings(), get_socket_path(), idle_timeout],
            output=log.fileno(),
            working_directory="/",
        )
    with process, connection:
        try:
            failure = connection.recv()
        except (EOFError, ConnectionError):
            failure = f"it exited during its imports. See {log_path}"
    if failure:
        raise ShardkitError(f"The daemon did not start: {failure}.")


def get_daemon_status() -> DaemonStatus | None:
    return _request_status("status")


def stop_daemon() -> DaemonStatus | None:
    """Return the daemon's last status. If it has jobs, it exits after them, in the background."""
    status = _request_status("stop")
    if status and status.job_count == 0:
        deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(status.pid)
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
    return status


def _request_status(action: Literal["status", "stop"]) -> DaemonStatus | None:
    reply = send_request(action, get_process_settings())
    if reply is None:
        return None
    connection, fields = reply
    connection.close()
    return DaemonStatus(**fields)
