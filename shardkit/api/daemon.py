"""`daemon`: control the process that keeps the imports loaded between commands."""

from typing import Literal

from shardkit.errors import ShardkitError
from shardkit.serving.daemon.control import (
    DaemonStatus,
    get_daemon_status,
    start_daemon,
    stop_daemon,
)


def daemon(
    action: Literal["start", "status", "stop"], *, idle_timeout: float = 1800
) -> DaemonStatus | None:
    """Start, query or stop this user's daemon. Return its status, or None if none was running.

    "start" returns once the imports are done, and replaces a daemon that this process cannot use.
    The daemon exits after `idle_timeout` seconds without a job. "stop" lets running jobs finish.
    """
    match action:
        case "start":
            if not idle_timeout > 0:
                raise ShardkitError(f"idle_timeout is {idle_timeout}, expected more than 0.")
            return start_daemon(idle_timeout)
        case "status":
            return get_daemon_status()
        case "stop":
            return stop_daemon()
    raise ShardkitError(f'action is {action!r}, expected "start", "status" or "stop".')
