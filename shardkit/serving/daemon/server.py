"""The daemon process: it accepts requests until it is stopped or has been idle for too long."""

import os
import select
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from shardkit.distributed.fork_server.preload import PreloadReport
from shardkit.distributed.fork_server.supervisor import serve_jobs, start_fork_server
from shardkit.errors import format_error
from shardkit.serving.daemon.compatibility import Baseline, ProcessSettings
from shardkit.serving.daemon.endpoint import accept_connection, create_listener

_POLL_INTERVAL_SECONDS = 0.2


def run_daemon(
    parent: Connection,
    module_names: Sequence[str],
    settings: ProcessSettings,
    socket_path: str,
    idle_timeout: float,
) -> None:
    """The daemon's entry point. It sends `parent` None once it listens, or else an error."""
    if os.fork():  # Detach, so that the parent has no child to reap later.
        os._exit(0)
    os.setsid()
    with start_fork_server(module_names) as report:
        if report.fork_hazard:
            parent.send(report.fork_hazard)
            return
        baseline = Baseline(settings, report)
        try:
            listener = create_listener(socket_path)
        except OSError as error:
            parent.send(f"it cannot listen on {socket_path} ({format_error(error)})")
            return
        with parent:
            parent.send(None)
        _Daemon(listener, report, baseline, idle_timeout).serve_requests()


class _Daemon:
    def __init__(
        self,
        listener: socket.socket,
        report: PreloadReport,
        baseline: Baseline,
        idle_timeout: float,
    ) -> None:
        self._listener = listener
        self._report = report
        self._baseline = baseline
        self._idle_timeout = idle_timeout
        self._lock = threading.Lock()
        self._is_listening = True
        self._job_count = 0
        self._last_job_time = time.monotonic()

    def serve_requests(self) -> None:
        """Return once the daemon has stopped listening, and its jobs have finished."""
        threads: list[threading.Thread] = []
        try:
            while self._is_listening and not self._has_idle_timeout_expired():
                is_readable = select.select([self._listener], [], [], _POLL_INTERVAL_SECONDS)[0]
                if is_readable and (connection := accept_connection(self._listener)):
                    thread = threading.Thread(target=self._serve, args=[connection], daemon=True)
                    thread.start()
                    threads = [*filter(threading.Thread.is_alive, threads), thread]
        finally:
            self._stop_listening()
            self._listener.close()
        for thread in threads:
            thread.join()

    def _has_idle_timeout_expired(self) -> bool:
        with self._lock:
            idle_seconds = time.monotonic() - self._last_job_time
            return self._job_count == 0 and idle_seconds > self._idle_timeout

    def _stop_listening(self) -> None:
        """Remove the socket only once: afterward, its path may belong to a new daemon."""
        with self._lock, suppress(FileNotFoundError):
            if self._is_listening:
                self._is_listening = False
                os.unlink(self._listener.getsockname())

    def _serve(self, connection: Connection) -> None:
        with connection, suppress(EOFError, ConnectionError):
            action, settings = connection.recv()
            if action == "stop":
                self._stop_listening()
            status = self._get_status(settings)
            connection.send(status)
            if action == "run" and status["mismatch"] is None:
                self._run_job(connection)

    def _get_status(self, settings: ProcessSettings | None) -> dict[str, Any]:
        return {
            "pid": os.getpid(),
            "idle_timeout": self._idle_timeout,
            "job_count": self._job_count,
            "mismatch": self._baseline.find_difference(settings) if settings else None,
        }

    def _run_job(self, connection: Connection) -> None:
        with self._lock:
            self._job_count += 1
        try:
            serve_jobs(connection, self._report)
        finally:
            with self._lock:
                self._job_count -= 1
                self._last_job_time = time.monotonic()
