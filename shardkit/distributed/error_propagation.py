"""Raises one rank's error on all ranks. The entry point is `Communicator.propagate_errors`."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from shardkit.distributed.shm_communicator import create_lost_contact_error
from shardkit.distributed.store_barrier import StoreBarrier
from shardkit.errors import ShardkitError, format_error

# gloo detects a dead rank in the next collective, so its ranks leave the barrier early for that
# collective. NCCL does not detect one.
_GLOO_HEARTBEAT_TIMEOUT_SECONDS = 3
_NCCL_HEARTBEAT_TIMEOUT_SECONDS = 300


class _PeerFailedError(Exception):
    """Cancels this rank's work after another rank has failed."""


@contextmanager
def propagate_errors(
    process_group: dist.ProcessGroup,
    *,
    barrier: StoreBarrier,
    all_gather_object: Callable[[str | None], list[str | None]],
    failure_key: str,
    poll_interval: float,
    is_gloo: bool,
) -> Iterator[Callable[[], None]]:
    """Run the block, wait for all ranks, and raise the first failed rank's error on each.

    A rank that fails sets `failure_key` in the store. The yielded function checks that key at most
    once every `poll_interval` seconds, and cancels the block if it is set.
    """
    store = process_group.get_group_store()
    next_poll_time = time.monotonic() + poll_interval
    # Global rank 0 may host the store. If it belongs to another replica, it may exit at any time,
    # so losing the store is then not an error.
    hosts_store = 0 in dist.get_process_group_ranks(process_group)

    def raise_if_cancelled() -> None:
        nonlocal next_poll_time
        if time.monotonic() > next_poll_time:
            next_poll_time = time.monotonic() + poll_interval
            try:
                if store.check([failure_key]):
                    raise _PeerFailedError
            except RuntimeError:
                if hosts_store:
                    raise
                next_poll_time = math.inf

    local_error = None
    local_message = None
    try:
        with barrier.send_heartbeats():
            yield raise_if_cancelled
    except _PeerFailedError:
        pass
    except Exception as error:
        local_error = error
        with suppress(RuntimeError):  # The barrier or the all-gather below reports a lost store.
            store.set(failure_key, "")
        local_message = _describe_error(error)
    _wait_for_all_ranks(barrier, process_group, is_gloo=is_gloo, hosts_store=hosts_store)
    if message := _format_first_error(all_gather_object(local_message)):
        raise ShardkitError(message) from local_error


def _describe_error(error: Exception) -> str:
    if isinstance(error, ShardkitError):
        return str(error)
    return f"{type(error).__name__}: {format_error(error)}"


def _wait_for_all_ranks(
    barrier: StoreBarrier, process_group: dist.ProcessGroup, *, is_gloo: bool, hosts_store: bool
) -> None:
    if is_gloo:
        with suppress(RuntimeError, TimeoutError):
            barrier.wait(_GLOO_HEARTBEAT_TIMEOUT_SECONDS)
        return
    try:
        barrier.wait(_NCCL_HEARTBEAT_TIMEOUT_SECONDS)
    except (RuntimeError, TimeoutError) as error:
        if hosts_store or isinstance(error, TimeoutError):
            raise create_lost_contact_error(process_group.rank(), format_error(error)) from error


def _format_first_error(messages: list[str | None]) -> str | None:
    """Return the first message, prefixed with the ranks that reported it unless all of them did."""
    first_message = next(filter(None, messages), None)
    if first_message is None:
        return None
    ranks = [str(rank) for rank, message in enumerate(messages) if message == first_message]
    if len(ranks) == len(messages):
        return first_message
    label = "Ranks" if len(ranks) > 1 else "Rank"
    return f"{label} {', '.join(ranks)}: {first_message}"
