"""The messages between a client and the supervisor, in the order in which they are sent.

1. The supervisor sends the GPU count, once the imports are done.
2. The client sends a `Job`, its three standard streams, and one duplex pipe per process.
3. The supervisor sends the reason why the processes cannot be forked, or None.
4. The supervisor sends `(index, exit_code)` for each process. Meanwhile, the client may send
   signal numbers, which are delivered to every process.
5. Once every process has exited, the client may repeat from step 2.

A process and the client may exchange any number of messages through its pipe. Whatever the process
sends that is not a `Message` is its result, which comes last.
"""

import signal
from typing import Any, NamedTuple

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Message(NamedTuple):
    content: Any


class ImportSettings(NamedTuple):
    """How an entry point affects its own imports. A fork would ignore that for preloaded ones."""

    assigned_variables: frozenset[str] = frozenset()
    local_modules: frozenset[str] = frozenset()
    """The top-level modules in the directory that it puts first on `sys.path`."""
    changes_search_path: bool = False
    loads_dotenv: bool = False


class Job(NamedTuple):
    entry_point: str
    """`module:function`. Each process calls it with its result pipe and the arguments."""
    pickled_arguments: bytes
    environments: list[dict[str, str]]
    """The complete environment of each process."""
    working_directory: str
    umask: int
    import_settings: ImportSettings
    client_pid: int
