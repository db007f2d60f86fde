"""The process that owns the fork server, and starts, signals and reaps children for clients."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import recv_handle
from typing import Any

from shardkit.distributed.fork_server.child import run_child, send_preload_report
from shardkit.distributed.fork_server.preload import MODULES_VARIABLE, PreloadReport
from shardkit.distributed.fork_server.protocol import ImportSettings, Job

_PRELOAD_HOOK = "shardkit.distributed.fork_server.preload_hook"
# `Process.start` polls every other child, and two threads must not read one exit code.
_process_lock = threading.Lock()
# In the daemon, one job's process can be the client of another: a command, and its ranks.
_client_pids: dict[BaseProcess, int] = {}


def serve_parent(connection: Connection, module_names: Sequence[str]) -> None:
    """The entry point of a supervisor that runs the jobs of the process that started it."""
    with start_fork_server(module_names) as report:
        serve_jobs(connection, report)


@contextmanager
def start_fork_server(module_names: Sequence[str]) -> Iterator[PreloadReport]:
    """Yield once the imports are done. Call it in the leader of a new process group."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    os.environ[MODULES_VARIABLE] = " ".join(module_names)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([_PRELOAD_HOOK])
    try:
        reader, writer = context.Pipe(duplex=False)
        with writer:
            context.Process(target=send_preload_report, args=[writer]).start()
        with reader:
            report = reader.recv()
        yield report
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for process in multiprocessing.active_children():
            _signal_process_group(process, signal.SIGKILL)
        # Otherwise the fork server would spend a second on torch's teardown.
        os.killpg(0, signal.SIGTERM)


def serve_jobs(connection: Connection, report: PreloadReport) -> None:
    """Run one job after another until the client disconnects, then kill any running process."""
    processes: dict[int, BaseProcess] = {}
    try:
        with suppress(EOFError, ConnectionError):
            connection.send(report.gpu_count)
            while True:
                job = connection.recv()
                if not isinstance(job, Job):  # A signal for processes that have exited since.
                    continue
                hazard = report.fork_hazard or _find_import_conflict(job.import_settings, report)
                context = multiprocessing.get_context("spawn" if hazard else "forkserver")
                _start_processes(connection, job, context, processes)
                connection.send(hazard)
                _monitor_processes(connection, processes)
    finally:
        for process in processes.values():
            _signal_process_group(process, signal.SIGKILL)
        for process in processes.values():
            _reap_process(process)


def _find_import_conflict(settings: ImportSettings, report: PreloadReport) -> str | None:
    if names := sorted(filter(report.is_read_at_import, settings.assigned_variables)):
        return f"the script sets {names[0]}, which is read at import"
    if names := sorted(settings.local_modules & report.module_names):
        return f"the script's directory has its own module {names[0]}"
    if settings.changes_search_path:
        return "the script changes sys.path"
    if settings.loads_dotenv:
        return "the script loads a .env file, whose variables may be read at import"
    return None


def _start_processes(
    connection: Connection, job: Job, context: Any, processes: dict[int, BaseProcess]
) -> None:
    """Add each process to `processes` as it starts, so that the caller can kill it on an error."""
    with ExitStack() as descriptors:

        def receive_descriptor() -> Connection:
            # multiprocessing passes a Connection's descriptor to the child, whatever its type.
            return descriptors.enter_context(Connection(recv_handle(connection)))

        streams = [receive_descriptor() for _ in range(3)]
        for index in range(len(job.environments)):
            arguments = (job, index, streams, receive_descriptor())
            process = context.Process(target=run_child, name="MainProcess", args=arguments)
            with _process_lock:
                process.start()
                _client_pids[process] = job.client_pid
            processes[index] = process


def _monitor_processes(connection: Connection, processes: dict[int, BaseProcess]) -> None:
    """Deliver the client's signals. Report each process that exits, and remove it."""
    while processes:
        ready = wait([connection, *(process.sentinel for process in processes.values())])
        for index, process in list(processes.items()):
            if process.sentinel in ready:
                connection.send((index, _reap_process(processes.pop(index))))
        if connection in ready:
            signal_number = connection.recv()
            for process in processes.values():
                _signal_process_group(process, signal_number)


def _reap_process(process: BaseProcess) -> int | None:
    """Wait for `process` and return its exit code. After a failure, kill its subprocesses."""
    wait([process.sentinel])
    with _process_lock:
        process.join()
        del _client_pids[process]
    if process.exitcode:
        assert process.pid is not None
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return process.exitcode


def _signal_process_group(process: BaseProcess, signal_number: int) -> None:
    assert process.pid is not None
    try:
        os.killpg(process.pid, signal_number)
    except ProcessLookupError:  # The process has exited, or has not created its group yet.
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal_number)
    if signal_number in (signal.SIGSTOP, signal.SIGCONT):  # A stopped client cannot pass these on.
        for other_process, client_pid in _client_pids.copy().items():
            if client_pid == process.pid:
                _signal_process_group(other_process, signal_number)
