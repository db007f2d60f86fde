"""Allows one model call at a time on a process group.

Calls from two threads cannot simply queue: ranks can order concurrent calls differently, which
would pair all-reduces from different calls. A second thread may wait for the lock only if the
current call issues no more collectives, because its order is then the same on every rank. This is
the case when a streamer's consumer sees the end of the stream.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from shardkit.errors import ShardkitError

LOCK_TIMEOUT_SECONDS = 60


class _GroupState:
    """The lock state that all models on one process group share."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.conflict_count = 0
        self.waiting_threads: set[int] = set()


_STATES_BY_GROUP: defaultdict[str, _GroupState] = defaultdict(_GroupState)


class CallLock:
    """Per-model handle to the process group's lock.

    A concurrent call invalidates every model on the group, because other ranks may not have
    detected it.
    """

    def __init__(self, group_name: str | None) -> None:
        self._state = _GroupState() if group_name is None else _STATES_BY_GROUP[group_name]
        self._initial_conflict_count = self._state.conflict_count
        self.on_abort: Callable[[], None] = lambda: None
        """Notifies the other ranks of a concurrent call, if the transport can do so."""

    @contextmanager
    def acquire(self, timeout: float = LOCK_TIMEOUT_SECONDS) -> Iterator[None]:
        """Hold the lock for the block. A wait beyond `timeout` counts as a concurrent call."""
        state = self._state
        if not state.lock.acquire(blocking=False):
            state.waiting_threads.add(threading.get_ident())
            try:
                if not state.lock.acquire(timeout=timeout):
                    state.conflict_count += 1
                    self.check()
            finally:
                state.waiting_threads.remove(threading.get_ident())
        try:
            self.check()
            yield
        finally:
            state.lock.release()

    def exclude_other_calls(self) -> AbstractContextManager[None]:
        """Keep other threads' calls out of the block, as replacing the weights requires."""
        return self.acquire()

    def check_no_waiters(self) -> None:
        """Raise if another thread is waiting for the lock. Call this before each collective."""
        if self._state.waiting_threads:
            self._state.conflict_count += 1
        self.check()

    def check(self) -> None:
        """Raise if a concurrent call has been detected since this handle was created."""
        if self._state.conflict_count != self._initial_conflict_count:
            self.on_abort()
            raise ShardkitError(
                "Two threads called models on one process group concurrently. "
                "Load the model again, and either serialize the calls or use one group per model."
            )
