"""Shared memory in which each rank of one host writes a message and reads the others'.

The slots are double-buffered: consecutive rounds alternate between two sets. A rank cannot be two
rounds ahead of another, so it never overwrites a slot that is still being read.
"""

import ctypes
import fcntl
import mmap
import os
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

# POSIX semaphores act as memory barriers on every architecture. These calls never block, so they
# keep the GIL.
_LIBC = ctypes.PyDLL(None)
_MFD_CLOEXEC = 1
_SEMAPHORE_BYTES = 64
# Ranks arrive at nearly the same time, and waking an idle core takes longer than spinning.
_SPIN_SECONDS = 0.005
_MAX_SLEEP_SECONDS = 0.02

TimeoutGetter = Callable[[], float]
"""Returns the timeout in seconds. It is a function because a process group's timeout can change."""


class ShmBuffer:
    def __init__(
        self,
        file: BinaryIO,
        rank: int,
        world_size: int,
        slot_bytes: int,
        get_timeout: TimeoutGetter,
    ) -> None:
        self._file = file
        self._rank = rank
        self._get_timeout = get_timeout
        self.is_aborted = False
        # The kernel releases this lock when the process exits, which lets peers detect the exit.
        fcntl.lockf(file, fcntl.LOCK_EX, 1, rank)
        weakref.finalize(self, file.close)
        failures_offset = world_size * world_size * _SEMAPHORE_BYTES
        slots_offset = failures_offset + world_size * _SEMAPHORE_BYTES
        os.posix_fallocate(file.fileno(), 0, slots_offset + 2 * world_size * slot_bytes)
        self._memory = memoryview(mmap.mmap(file.fileno(), 0))
        slots = [
            self._memory[slots_offset + index * slot_bytes :][:slot_bytes]
            for index in range(2 * world_size)
        ]
        self.slots = slots[:world_size], slots[world_size:]
        """The slots, indexed by `buffer_index` and then by rank."""
        self._round = 1
        # For each rank, the round that was next when its most recent error occurred.
        self._failure_rounds = self._memory[failures_offset:slots_offset].cast("Q")

        def get_semaphore(sender: int, receiver: int) -> Any:
            offset = (sender * world_size + receiver) * _SEMAPHORE_BYTES
            return ctypes.byref(ctypes.c_char.from_buffer(self._memory, offset))

        peers = [peer for peer in range(world_size) if peer != rank]
        self._outgoing = [get_semaphore(rank, peer) for peer in peers]
        self._incoming = [(peer, get_semaphore(peer, rank)) for peer in peers]
        for outgoing in self._outgoing:
            if _LIBC.sem_init(outgoing, 1, 0):
                raise OSError("process-shared semaphores are not supported")

    @property
    def buffer_index(self) -> int:
        return (self._round - 1) % 2

    def signal_and_wait(self) -> None:
        """Publish this rank's slot, wait for every peer's, and advance to the next round."""
        for semaphore in self._outgoing:
            _LIBC.sem_post(semaphore)
        for peer, semaphore in self._incoming:
            if _LIBC.sem_trywait(semaphore):
                self._wait_for_peer(peer, semaphore)
        self._round += 1

    def record_failure(self) -> None:
        """Make the peers that wait for this rank raise, unless they failed in this round too."""
        self._failure_rounds[self._rank] = self._round

    def has_failed_this_round(self, rank: int) -> bool:
        return self._failure_rounds[rank] == self._round

    def abort(self) -> None:
        """Release the liveness lock, so that the peers that wait for this rank raise."""
        self.is_aborted = True
        fcntl.lockf(self._file, fcntl.LOCK_UN)

    def _wait_for_peer(self, peer: int, semaphore: Any) -> None:
        start_time = time.monotonic()
        peer_failure = None
        while _LIBC.sem_trywait(semaphore):
            elapsed = time.monotonic() - start_time
            if elapsed < _SPIN_SECONDS:
                os.sched_yield()
            # The semaphore was tried once more, because a peer may signal and then exit.
            elif peer_failure:
                raise ConnectionError(f"rank {peer} {peer_failure}")
            elif elapsed > self._get_timeout():
                raise TimeoutError(f"rank {peer} did not respond within {self._get_timeout():g} s")
            else:
                time.sleep(min(elapsed / 50, _MAX_SLEEP_SECONDS))
                peer_failure = self._get_peer_failure(peer)

    def _get_peer_failure(self, peer: int) -> str | None:
        """Return why `peer` will never signal, or None if it still may."""
        if self.has_failed_this_round(peer) and not self.has_failed_this_round(self._rank):
            return "raised an error during its call"
        with suppress(BlockingIOError, PermissionError):
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, peer)
            return "has exited or aborted"
        return None


def open_shm_buffer(
    rank: int,
    world_size: int,
    slot_bytes: int,
    get_timeout: TimeoutGetter,
    all_gather_object: Callable[[Any], list[Any]],
) -> ShmBuffer | None:
    """Return the buffer, or None on all ranks if any rank cannot open rank 0's memory.

    Every rank must call this. The memory has no name in the file system, so a killed rank leaves
    nothing behind.
    """
    with ExitStack() as cleanup_stack:
        file = None
        memfd_link = None
        buffer = None
        # Pythons built for an old glibc, such as conda's, have no `os.memfd_create`.
        name = f"shardkit-{uuid4().hex}".encode()
        if rank == 0 and (descriptor := _LIBC.memfd_create(name, _MFD_CLOEXEC)) >= 0:
            with suppress(OSError):
                file = cleanup_stack.enter_context(open(descriptor, "r+b", buffering=0))
                path = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
                memfd_link = path, path.readlink()
        memfd_link = all_gather_object(memfd_link)[0]
        with suppress(OSError):
            # On another host or in another container, the path is missing or links to another file.
            if memfd_link and memfd_link[0].readlink() == memfd_link[1]:
                file = file or cleanup_stack.enter_context(memfd_link[0].open("r+b", buffering=0))
                buffer = ShmBuffer(file, rank, world_size, slot_bytes, get_timeout)
        if not all(all_gather_object(buffer is not None)):
            return None
        cleanup_stack.pop_all()
        return buffer
