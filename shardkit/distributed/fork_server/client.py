"""Starts a supervisor, and runs a job through a connection to one."""

import fcntl
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import send_handle
from typing import Any

from shardkit.distributed.fork_server.protocol import ImportSettings, Job, Message
from shardkit.errors import ShardkitError
from shardkit.utils.logger import logger

_SUPERVISOR_PROGRAM = """\
import pkgutil, sys
from multiprocessing.connection import Connection
connection = Connection(int(sys.argv.pop()))
try:
    arguments = connection.recv()
except EOFError:  # A signal ended the parent before it sent them.
    sys.exit(1)
pkgutil.resolve_name(sys.argv[1])(connection, *arguments)
"""


class ForkClient:
    """A connection to a supervisor. It runs one job at a time."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._result_pipes: dict[Connection, int] = {}
        self._is_job_started = False
        self.process_count = 0
        self.messages: deque[Any] = deque()
        """What the processes passed to `child.send_message`, in order of arrival."""
        self.results: dict[int, Any] = {}
        """What each process sent through its result pipe, by index, in order of arrival."""
        self.exit_codes: dict[int, int] = {}
        """By index, in order of exit. A negative code is the number of the fatal signal."""

    @cached_property
    def gpu_count(self) -> int:
        """Reading it blocks until the imports are done."""
        with _translate_disconnect():
            return int(self._connection.recv())

    def wait_until_ready(self) -> None:
        _ = self.gpu_count

    def start_processes(
        self,
        entry_point: str,
        arguments: Sequence[object],
        environments: list[dict[str, str]],
        *,
        import_settings: ImportSettings | None = None,
    ) -> None:
        """Start one process per environment, with this process's directory, umask and streams.

        Every process of the previous job must have exited. Its results are discarded.
        """
        self.wait_until_ready()
        self._is_job_started = False
        for pipe in self._result_pipes:
            pipe.close()
        for collection in (self._result_pipes, self.messages, self.results, self.exit_codes):
            collection.clear()
        self.process_count = len(environments)
        job = Job(
            entry_point=entry_point,
            pickled_arguments=pickle.dumps(arguments),
            environments=environments,
            working_directory=os.getcwd(),
            umask=_get_umask(),
            import_settings=import_settings or ImportSettings(),
            client_pid=os.getpid(),
        )
        with _translate_disconnect(), open(os.devnull, "r+b") as null_device:
            self._connection.send(job)
            for descriptor, stream in enumerate([sys.__stdin__, sys.__stdout__, sys.__stderr__]):
                # The descriptor of a stream that was closed at startup belongs to another file.
                send_handle(self._connection, descriptor if stream else null_device.fileno(), 0)
            for index in range(len(environments)):
                pipe, child_pipe = Pipe()
                self._result_pipes[pipe] = index
                with child_pipe:
                    send_handle(self._connection, child_pipe.fileno(), 0)
            # After socket.setdefaulttimeout, send_handle leaves the descriptor non-blocking.
            os.set_blocking(self._connection.fileno(), True)
            self._is_job_started = True
            if fork_hazard := self._connection.recv():
                logger.info(f"Each rank does its own imports, because {fork_hazard}.")

    def send_signal(self, signal_number: int) -> None:
        """Signal every running process. A signal handler may call it."""
        if self._is_job_started:
            with suppress(ConnectionError):
                self._connection.send(signal_number)

    def send_message(self, content: object) -> None:
        """Send `content` to the pipe of every running process. It blocks while a pipe is full."""
        for pipe in self._result_pipes:
            with suppress(ConnectionError):  # `receive_events` reports the process's exit.
                pipe.send(content)

    def send_descriptor(self, descriptor: int) -> None:
        """Send a file descriptor to every running process, and wait for its `recv_handle`."""
        for pipe in self._result_pipes:
            with suppress(ConnectionError, RuntimeError):  # The process has exited.
                send_handle(pipe, descriptor, 0)
            os.set_blocking(pipe.fileno(), True)

    @contextmanager
    def propagate_suspension(self) -> Iterator[None]:
        """Within the block, Ctrl-Z suspends the processes for as long as it suspends this one."""
        previous_handler = signal.getsignal(signal.SIGTSTP)

        def suspend_processes(signal_number: int) -> None:
            # The kernel discards SIGTSTP for a process group that has no terminal.
            self.send_signal(signal.SIGSTOP)
            handler = signal.signal(signal_number, previous_handler)
            try:
                signal.raise_signal(signal_number)
            finally:
                signal.signal(signal_number, handler)
                self.send_signal(signal.SIGCONT)

        with handle_signals([signal.SIGTSTP], suspend_processes):
            yield

    def receive_events(self, timeout: float | None = None) -> None:
        """Wait for a message, a result or an exit code, and store it. A process's exit code comes
        after everything that it sent."""
        ready = wait([self._connection, *self._result_pipes], timeout)
        for pipe in list(self._result_pipes):
            self._read_pipe(pipe)
        if self._connection in ready:
            with _translate_disconnect():
                index, exit_code = self._connection.recv()
            self.exit_codes[index] = exit_code

    def _read_pipe(self, pipe: Connection) -> None:
        """Read all that is available. Close `pipe` after the result, or at its end."""
        with suppress(EOFError, OSError):  # The process sent no result, or was killed.
            while True:
                if not pipe.poll():
                    return
                received = pipe.recv()
                if not isinstance(received, Message):
                    self.results[self._result_pipes[pipe]] = received
                    break
                self.messages.append(received.content)
        del self._result_pipes[pipe]
        pipe.close()

    def close(self) -> None:
        """Disconnect. The supervisor then kills any process that is still running."""
        self._is_job_started = False
        for connection in (self._connection, *self._result_pipes):
            connection.close()


@contextmanager
def start_private_server(module_names: Sequence[str]) -> Iterator[ForkClient]:
    """Start importing `module_names` in a new fork server, which exits with the block."""
    supervisor, connection = start_supervisor(
        "shardkit.distributed.fork_server.supervisor:serve_parent",
        [module_names],
        output=2 if sys.__stderr__ else subprocess.DEVNULL,
    )
    client = ForkClient(connection)
    try:
        yield client
    finally:
        supervisor.terminate()
        client.close()
        supervisor.wait()


def start_supervisor(
    entry_point: str,
    arguments: Sequence[object],
    *,
    output: int,
    working_directory: str | None = None,
) -> tuple[subprocess.Popen[bytes], Connection]:
    """Call `entry_point(connection, *arguments)` in a new interpreter and session.

    Returns the process and the other end of the connection. `output` receives stdout and stderr.
    """
    connection, child_connection = Pipe()
    with child_connection, _duplicate_above_streams(child_connection.fileno()) as descriptor:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _SUPERVISOR_PROGRAM, entry_point, str(descriptor)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(get_search_path())},
            cwd=working_directory,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[descriptor],
            start_new_session=True,
        )
    connection.send(arguments)
    return process, connection


def get_search_path() -> list[str]:
    """Return the absolute `PYTHONPATH` under which a new interpreter imports this shardkit."""
    package_parent = os.path.abspath(os.path.join(__file__, "../../../.."))
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if not package_parent.endswith("-packages"):
        entries.insert(0, package_parent)
    return [os.path.abspath(entry) for entry in entries if entry]


@contextmanager
def handle_signals(signal_numbers: Iterable[int], handler: Callable[[int], None]) -> Iterator[None]:
    """Install `handler` for the block. Ignored signals, as under nohup, stay ignored.

    Only the main thread receives signals, so nothing is installed from another thread.
    """
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for signal_number in signal_numbers:
                if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                    previous = signal.signal(signal_number, lambda number, _: handler(number))
                    restore.callback(signal.signal, signal_number, previous)
        yield


@contextmanager
def _duplicate_above_streams(descriptor: int) -> Iterator[int]:
    """If a standard stream is closed, `descriptor` may be 0 to 2, which a subprocess replaces."""
    duplicate = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
    try:
        yield duplicate
    finally:
        os.close(duplicate)


@contextmanager
def _translate_disconnect() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError) as error:
        raise ShardkitError(
            "The fork server exited unexpectedly. Check that the machine has free memory, and "
            "run `shardkit doctor`."
        ) from error


def _get_umask() -> int:
    umask = os.umask(0o077)
    os.umask(umask)
    return umask
