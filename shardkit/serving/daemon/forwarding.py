"""Runs a whole command in a fork of the daemon, while the original process stands in for it."""

import atexit
import os
import pkgutil
import signal
import sys
from contextlib import closing
from multiprocessing.connection import Connection
from typing import NoReturn

from shardkit.distributed.fork_server.client import handle_signals
from shardkit.distributed.fork_server.protocol import STOP_SIGNALS
from shardkit.serving.daemon import client as daemon_client
from shardkit.serving.main_program import call_as_main

_FORWARDED_SIGNALS = (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)
_FLUSH_FAILED_EXIT_CODE = 120  # The interpreter's own code for this case.


def forward_command(entry_point: str) -> None:
    """Call `entry_point` in a fork of the daemon, and exit as it does. Return if that is not
    possible."""
    if _needs_own_process() or (client := daemon_client.connect_to_daemon()) is None:
        return

    with closing(client):
        client.start_processes(
            f"{__name__}:{run_command.__name__}",
            [entry_point, sys.argv, sys.path],
            [dict(os.environ)],
        )
        with handle_signals(_FORWARDED_SIGNALS, client.send_signal), client.propagate_suspension():
            while not client.exit_codes:
                client.receive_events()
    exit_code = client.exit_codes[0]
    if exit_code < 0:
        if -exit_code != signal.SIGKILL:
            signal.signal(-exit_code, signal.SIG_DFL)
        signal.raise_signal(-exit_code)
    sys.exit(exit_code)


def run_command(
    _result_pipe: Connection, entry_point: str, argv: list[str], search_path: list[str]
) -> NoReturn:
    """The entry point of a forwarded command. It skips the interpreter's slow teardown."""
    daemon_client.is_forwarded_command = True
    sys.argv = argv
    sys.path[:] = search_path
    exit_code = call_as_main(pkgutil.resolve_name(entry_point))
    atexit._run_exitfuncs()
    try:
        sys.stdout.flush()
    except OSError:
        exit_code = _FLUSH_FAILED_EXIT_CODE
    os._exit(exit_code)


def _needs_own_process() -> bool:
    """A fork has neither this interpreter's options nor a descriptor such as `<(command)` opens.

    The command's ranks inherit neither in any case, so they still come from the daemon.
    """
    has_options = sys.orig_argv[1].startswith("-") and sys.orig_argv[1] != "-m"
    paths = ("/dev/fd/", "/proc/self/", "/dev/tty")
    return has_options or any(path in argument for path in paths for argument in sys.argv)
