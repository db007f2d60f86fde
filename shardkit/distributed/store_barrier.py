"""A barrier that waits on the process group's store instead of inside a collective.

A collective has a fixed timeout (10 minutes under NCCL, which then aborts the process), while a
download or a read can take any time. Each working rank therefore increments a heartbeat counter,
and the others wait for as long as that counter changes.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

HEARTBEAT_INTERVAL_SECONDS = 1.0
_MAX_POLL_INTERVAL_SECONDS = 0.1


class StoreBarrier:
    """A reusable barrier for `world_size` ranks. `prefix` must be unique to them."""

    def __init__(self, store: dist.Store, prefix: str, world_size: int) -> None:
        self._store = store
        self._world_size = world_size
        self._heartbeat_key = f"{prefix}/heartbeat"
        self._arrival_key = f"{prefix}/arrivals"
        self._expected_arrival_count = 0

    @contextmanager
    def send_heartbeats(self) -> Iterator[None]:
        """Keep the other ranks in `wait` for the duration of the block."""
        stopped = threading.Event()

        def send_until_stopped() -> None:
            with suppress(RuntimeError):  # `wait` reports a lost store.
                while not stopped.wait(HEARTBEAT_INTERVAL_SECONDS):
                    self._store.add(self._heartbeat_key, 1)

        thread = threading.Thread(target=send_until_stopped, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def wait(self, heartbeat_timeout: float) -> None:
        """Return once every rank has arrived.

        Raises TimeoutError after `heartbeat_timeout` seconds without a heartbeat, and
        RuntimeError if the store is unreachable.
        """
        self._expected_arrival_count += self._world_size
        arrival_count = self._store.add(self._arrival_key, 1)
        start_time = last_heartbeat_time = time.monotonic()
        last_heartbeat = None
        while arrival_count < self._expected_arrival_count:
            now = time.monotonic()
            if (heartbeat := self._store.add(self._heartbeat_key, 0)) != last_heartbeat:
                last_heartbeat = heartbeat
                last_heartbeat_time = time.monotonic()  # The store may have replied late.
            elif now - last_heartbeat_time > heartbeat_timeout:
                raise TimeoutError(f"no rank has sent a heartbeat for {heartbeat_timeout:g} s")
            time.sleep(min((now - start_time) / 20, _MAX_POLL_INTERVAL_SECONDS))
            arrival_count = self._store.add(self._arrival_key, 0)
