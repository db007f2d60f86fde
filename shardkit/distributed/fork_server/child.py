"""Makes a child of the fork server behave as a process that the client had started itself."""

import atexit
import multiprocessing
import os
import pickle
import pkgutil
import signal
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from shardkit.distributed.fork_server import preload
from shardkit.distributed.fork_server.protocol import STOP_SIGNALS, Job, Message

_client_pipe: Connection | None = None


def run_child(job: Job, index: int, streams: Sequence[Connection], result_pipe: Connection) -> None:
    global _client_pipe
    _client_pipe = result_pipe
    os.setsid()  # Signals go to this process group, so they also reach the child's subprocesses.
    supervisor = multiprocessing.parent_process()
    threading.Thread(target=_exit_with_supervisor, args=[supervisor], daemon=True).start()
    vars(multiprocessing.process)["_parent_process"] = None  # As in a main process.
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_DFL)
    _attach_streams(streams)
    os.set_inheritable(result_pipe.fileno(), False)
    os.chdir(job.working_directory)
    os.umask(job.umask)
    os.environ.clear()
    os.environ.update(job.environments[index] | preload.report.written_variables)
    multiprocessing.set_start_method(None, force=True)
    for handler in preload.exit_handlers:
        atexit.register(handler)
    _reset_libraries()
    pkgutil.resolve_name(job.entry_point)(result_pipe, *pickle.loads(job.pickled_arguments))


def get_client_pipe() -> Connection:
    """In a child, return the pipe on which it receives what `ForkClient.send_message` sends."""
    assert _client_pipe is not None
    return _client_pipe


def send_message(content: object) -> None:
    """In a child, append `content` to `ForkClient.messages`. Call it from one thread at a time."""
    get_client_pipe().send(Message(content))


def send_preload_report(pipe: Connection) -> None:
    pipe.send(preload.report)


def _exit_with_supervisor(supervisor: BaseProcess) -> None:
    supervisor.join()
    os.killpg(0, signal.SIGKILL)


def _attach_streams(streams: Sequence[Connection]) -> None:
    for descriptor, stream in enumerate(streams):
        os.dup2(stream.fileno(), descriptor)
        stream.close()
    # Logging handlers hold the output streams, so those objects stay. stdin has been closed.
    stdout: Any = sys.stdout
    stdout.reconfigure(line_buffering=stdout.isatty())
    stdin = open(0, encoding=stdout.encoding, errors=stdout.errors, newline="\n", closefd=False)  # noqa: SIM115
    vars(sys).update(stdin=stdin, __stdin__=stdin)


def _reset_libraries() -> None:
    """Redo what torch and NumPy do at import: read the thread count, and draw a random seed."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        thread_count = os.environ.get("OMP_NUM_THREADS", "")
        if thread_count.isdecimal() and int(thread_count) > 0:
            torch.set_num_threads(int(thread_count))
