"""Runs a function in one process per rank on this machine, forked from a fork server."""

import os
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from shardkit.distributed.fork_server.client import ForkClient, handle_signals
from shardkit.distributed.fork_server.protocol import STOP_SIGNALS, ImportSettings
from shardkit.errors import LostContact, ShardkitError, format_error
from shardkit.utils.thread_pool import get_cores_per_rank

_LOST_CONTACT_DELAY_SECONDS = 3
_STOP_TIMEOUT_SECONDS = 30
_POLL_INTERVAL_SECONDS = 0.5


class RankFailedError(ShardkitError):
    """A rank failed. `exit_code` is its own, or 128 plus the number of the fatal signal."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


@dataclass(frozen=True)
class _RankError:
    message: str


def start_ranks(
    client: ForkClient,
    function: Callable[..., object],
    arguments: Sequence[object],
    world_size: int | None,
    *,
    environment: Mapping[str, str] | None = None,
    import_settings: ImportSettings | None = None,
) -> None:
    """Start a module-level `function` on every rank. `environment` is added to this process's.

    If `world_size` is None, start only the rank that another launcher assigned to this process.
    """
    environments = [dict(os.environ)] if world_size is None else _create_environments(world_size)
    client.start_processes(
        f"{__name__}:{run_rank.__name__}",
        [function, arguments],
        [{**each, **(environment or {})} for each in environments],
        import_settings=import_settings,
    )


def join_ranks(client: ForkClient, *, stop_event: threading.Event | None = None) -> list[Any]:
    """Wait until every rank has exited, and return the results in rank order.

    The first failure stops all ranks and raises `RankFailedError`, as does setting `stop_event`. A
    stop signal is passed on to the ranks and, once they have exited, to this process's own handler.
    """
    if stop_signal := _wait_for_ranks(client, stop_event or threading.Event()):
        signal.raise_signal(stop_signal)
        raise RankFailedError(f"The ranks were stopped by {stop_signal.name}.", 128 + stop_signal)
    if any(client.exit_codes.values()):
        raise _create_failure(client.exit_codes, client.results)
    return [client.results.get(rank) for rank in range(client.process_count)]


def _create_environments(world_size: int) -> list[dict[str, str]]:
    common_environment = {
        "OMP_NUM_THREADS": str(max(1, get_cores_per_rank() // world_size)),
        **os.environ,
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        # All ranks are on this host, so they need not listen on an external interface.
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    return [
        common_environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        for rank in range(world_size)
    ]


def run_rank(
    result_pipe: Connection, function: Callable[..., object], arguments: Sequence[object]
) -> NoReturn:
    """The entry point of a rank. It sends the result or the error message, and exits."""
    rank = os.environ.get("RANK", "0")
    exit_code = 0
    try:
        result_pipe.send(function(*arguments))
    except Exception as error:
        wait_for_root_cause(error)
        message = str(error)
        if not isinstance(error, ShardkitError):
            message = f"Rank {rank}: {type(error).__name__}: {format_error(error)}"
        with suppress(ConnectionError):  # The client has disconnected, which may be the error.
            result_pipe.send(_RankError(message))
        exit_code = 1
    # Skip torch's teardown: it takes a second, and after a failure can block on other ranks.
    try:
        print(end="", flush=True)
    finally:
        os._exit(exit_code)


def wait_for_root_cause(error: BaseException) -> None:
    """The first rank to exit stops the others, so one that only lost contact must exit later."""
    if isinstance(error, LostContact):
        time.sleep(_LOST_CONTACT_DELAY_SECONDS)


def _wait_for_ranks(client: ForkClient, stop_event: threading.Event) -> signal.Signals | None:
    """Return the first stop signal that this process received.

    Ranks that are told to stop are killed after a timeout, or at a second stop signal.
    """
    kill_time: float | None = None
    stop_signal: signal.Signals | None = None

    def stop_ranks(signal_number: int) -> None:
        nonlocal kill_time
        client.send_signal(signal_number if kill_time is None else signal.SIGKILL)
        kill_time = time.monotonic() + _STOP_TIMEOUT_SECONDS

    def interrupt_ranks(signal_number: int) -> None:
        nonlocal stop_signal
        stop_signal = stop_signal or signal.Signals(signal_number)
        stop_ranks(signal_number)

    with handle_signals(STOP_SIGNALS, interrupt_ranks):
        while len(client.exit_codes) < client.process_count:
            if kill_time is None and (stop_event.is_set() or any(client.exit_codes.values())):
                stop_ranks(signal.SIGTERM)
            elif kill_time is not None and time.monotonic() > kill_time:
                stop_ranks(signal.SIGKILL)
            client.receive_events(_POLL_INTERVAL_SECONDS)
    return stop_signal


def _create_failure(exit_codes: Mapping[int, int], results: Mapping[int, object]) -> ShardkitError:
    """Describe the rank that failed first. Both arguments are in order of arrival."""
    rank, exit_code = next(item for item in exit_codes.items() if item[1])
    if len(exit_codes) == 1:  # It may be the one rank that another launcher assigned.
        rank = int(os.environ.get("RANK", rank))
    errors = [result for result in results.values() if isinstance(result, _RankError)]
    # If a rank was killed from outside, the errors only say that the others lost contact.
    if errors and exit_code == 1:
        return RankFailedError(errors[0].message)
    if exit_code > 0:
        return RankFailedError(f"Rank {rank} exited with code {exit_code}.", exit_code)
    signal_names = {each.value: each.name for each in signal.Signals}
    message = f"Rank {rank} was killed by {signal_names.get(-exit_code, f'signal {-exit_code}')}."
    if exit_code == -signal.SIGKILL:
        message += " That usually means the machine ran out of memory."
    return RankFailedError(message, 128 - exit_code)
