"""The call lock of a single rank. Its calls issue no collectives, so they may overlap."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from shardkit.distributed.call_lock import LOCK_TIMEOUT_SECONDS, CallLock
from shardkit.errors import ShardkitError


class LocalCallLock(CallLock):
    """A reentrant readers-writer lock. A waiting writer blocks new calls, so it never starves."""

    def __init__(self) -> None:
        super().__init__(None)
        self._condition = threading.Condition()
        self._depth_by_thread: Counter[int] = Counter()
        self._writer: int | None = None

    @contextmanager
    def acquire(self, timeout: float = LOCK_TIMEOUT_SECONDS) -> Iterator[None]:
        """Share the lock with other calls. Waiting is no conflict here, so `timeout` is unused."""
        thread = threading.get_ident()
        with self._condition:
            if thread not in self._depth_by_thread:
                self._condition.wait_for(lambda: self._writer in (None, thread))
            self._depth_by_thread[thread] += 1
        try:
            yield
        finally:
            with self._condition:
                self._depth_by_thread -= Counter([thread])
                self._condition.notify_all()

    @contextmanager
    def exclude_other_calls(self) -> Iterator[None]:
        thread = threading.get_ident()
        try:
            with self._condition:
                if thread in self._depth_by_thread:
                    raise ShardkitError("Cannot reload from inside a call to the same model.")
                self._condition.wait_for(lambda: self._writer is None)
                self._writer = thread
                self._condition.wait_for(lambda: not self._depth_by_thread)
            yield
        finally:
            with self._condition:
                if self._writer == thread:
                    self._writer = None
                    self._condition.notify_all()
