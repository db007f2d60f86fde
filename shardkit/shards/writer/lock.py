"""An exclusive lock on a directory that works across the nodes of a shared file system.

Each contender creates a claim file with a unique name and then lists the directory. It holds the
lock if its claim is the only one; otherwise it withdraws the claim and retries. A name is never
reused, so removing a stale claim cannot remove a newer one.

`flock` is missing, or local to one node, on many Lustre, GPFS and NFS mounts. filelock's
`SoftFileLease` needs `RENAME_EXCHANGE` to replace a dead holder, which NFS lacks. Its
`SoftReadWriteLock` needs hard links, and a directory that outlives the lock.
"""

import os
import re
import threading
import time
from contextlib import suppress
from pathlib import Path
from random import SystemRandom
from uuid import uuid4

import psutil

from shardkit.errors import ShardkitError
from shardkit.shards.checksums import compute_checksum
from shardkit.utils.logger import logger

HEARTBEAT_SECONDS = 2.0
LEASE_SECONDS = 60.0
"""A claim with no heartbeat for this long, on the observer's own clock, is stale."""
_MAX_POLL_SECONDS = 1.0
_CLAIM_PATTERN = re.compile(r"lock-(?P<namespace>[0-9a-f]{16})-(?P<pid>[0-9]{1,9})-[0-9a-f]{32}")


def is_claim(name: str) -> bool:
    return bool(_CLAIM_PATTERN.fullmatch(name))


def get_pid_namespace() -> str:
    """Return an id that is equal for two processes only if a PID means the same to both."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return compute_checksum(
        f"{os.uname().nodename} {boot_id} {os.readlink('/proc/self/ns/pid')}".encode()
    )


def _get_process_status(pid: int) -> str | None:
    """Return psutil's status of `pid`, or None if it cannot be read, as another user's may not."""
    try:
        os.kill(pid, 0)
        return str(psutil.Process(pid).status())
    except ProcessLookupError:
        return str(psutil.STATUS_DEAD)
    except (PermissionError, psutil.Error):
        return None


class DirectoryLock:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._namespace = get_pid_namespace()
        self._claim: Path | None = None
        self._released = threading.Event()
        self._poll_seconds = 0.01
        self._has_logged_wait = False
        # For each other claim: its modification time, and when that was first observed.
        self._heartbeats: dict[str, tuple[int, float]] = {}

    def try_acquire(self) -> bool:
        """Acquire the lock, or sleep for one poll interval and return False.

        Raises `FileNotFoundError` if the directory does not exist.
        """
        if self._list_live_claims():
            if not self._has_logged_wait:
                logger.info(f"Waiting for another process that is writing to {self._directory}.")
                self._has_logged_wait = True
        elif self._create_claim():
            threading.Thread(target=self._send_heartbeats, daemon=True).start()
            return True
        # Ranks may share a seed for `random`, and would then collide on every attempt.
        time.sleep(SystemRandom().uniform(0, self._poll_seconds))
        self._poll_seconds = min(2 * self._poll_seconds, _MAX_POLL_SECONDS)
        return False

    def release(self) -> None:
        self._released.set()
        if self._claim:
            self._claim.unlink(missing_ok=True)

    def is_acquired(self) -> bool:
        return self._claim is not None and self._claim.exists()

    def check_acquired(self) -> None:
        if not self.is_acquired():
            raise ShardkitError(
                f"Lost the lock on {self._directory}: it was deleted, or this process stalled for "
                f"over {LEASE_SECONDS:.0f} s and another acquired it. Run the command again."
            )

    def _create_claim(self) -> bool:
        claim = self._directory / f"lock-{self._namespace}-{os.getpid()}-{uuid4().hex}"
        try:
            claim.touch(exist_ok=False)
            if self._list_claims() == [claim.name]:
                self._claim = claim
        finally:
            if self._claim is None:
                claim.unlink(missing_ok=True)
        return self._claim is not None

    def _send_heartbeats(self) -> None:
        assert self._claim is not None
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._claim)

    def _list_claims(self) -> list[str]:
        return [name for name in os.listdir(self._directory) if is_claim(name)]

    def _list_live_claims(self) -> list[str]:
        for name in self._list_claims():
            with suppress(FileNotFoundError):
                if self._is_stale(name):
                    (self._directory / name).unlink()
        return self._list_claims()

    def _is_stale(self, name: str) -> bool:
        owner = _CLAIM_PATTERN.fullmatch(name)
        assert owner is not None
        if owner["namespace"] == self._namespace:
            status = _get_process_status(int(owner["pid"]))
            if status in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE):
                return True
            # A process suspended with Ctrl-Z sends no heartbeat, but may continue.
            if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                self._heartbeats.pop(name, None)
                return False
        # `stat` alone may be answered from an NFS client's attribute cache; `open` revalidates it.
        with (self._directory / name).open("rb") as file:
            mtime_ns = os.fstat(file.fileno()).st_mtime_ns
        if name not in self._heartbeats or self._heartbeats[name][0] != mtime_ns:
            self._heartbeats[name] = (mtime_ns, time.monotonic())
        return time.monotonic() - self._heartbeats[name][1] > LEASE_SECONDS
