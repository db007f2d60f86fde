"""Sends requests to the daemon."""

from functools import cache
from multiprocessing.connection import Connection
from typing import Any, Literal

from shardkit.distributed.fork_server.client import ForkClient
from shardkit.errors import ShardkitError
from shardkit.serving.daemon.compatibility import ProcessSettings, get_process_settings
from shardkit.serving.daemon.endpoint import connect_to_socket, get_socket_path
from shardkit.utils.logger import logger

_REPLY_TIMEOUT_SECONDS = 30

is_forwarded_command = False
"""Set in a command that the daemon runs. Its client's settings have been checked already."""


def send_request(
    action: Literal["run", "status", "stop"], settings: ProcessSettings | None
) -> tuple[Connection, dict[str, Any]] | None:
    """Return the open connection and the daemon's status, or None if no daemon is running."""
    connection = connect_to_socket()
    if connection is None:
        return None
    try:
        connection.send((action, settings))
        if connection.poll(_REPLY_TIMEOUT_SECONDS):
            return connection, connection.recv()
    except (EOFError, ConnectionError):  # The daemon is exiting.
        connection.close()
        return None
    connection.close()
    raise ShardkitError(
        f"The daemon did not reply within {_REPLY_TIMEOUT_SECONDS} s. "
        f"Kill it, or remove {get_socket_path()}."
    )


def connect_to_daemon() -> ForkClient | None:
    """Return a client if a daemon is running and can serve this process. If it cannot, log why."""
    try:
        reply = send_request("run", None if is_forwarded_command else get_process_settings())
    except ShardkitError as error:
        _log_once(f"Starting without the daemon. {error}")
        return None
    if reply is None:
        return None
    connection, status = reply
    if mismatch := status["mismatch"]:
        connection.close()
        _log_once(f"Starting without the daemon: {mismatch}. `shardkit daemon start` replaces it.")
        return None
    return ForkClient(connection)


@cache
def _log_once(message: str) -> None:
    """A command tries the daemon twice: for itself, then for its ranks."""
    logger.info(message)
