"""Runs many small jobs on a few threads."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

ProgressCallback = Callable[[int, int], object]
"""A callback that receives the bytes just completed and the total. Several threads call it."""


def get_local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or "1")


def get_cores_per_rank() -> int:
    return max(1, len(os.sched_getaffinity(0)) // get_local_world_size())


def run_in_threads[Job](
    jobs: Iterable[Job], worker: Callable[[Iterator[Job]], None], thread_count: int
) -> None:
    """Call `worker` on each of `thread_count` threads, with an iterator over a shared job queue.

    Each job goes to one thread, and `worker` can reuse buffers between jobs. No further job starts
    after an error or Ctrl-C.
    """
    pending = iter(jobs)
    lock = threading.Lock()
    stopped = threading.Event()

    def iter_jobs() -> Iterator[Job]:
        while not stopped.is_set():
            with lock:
                try:
                    job = next(pending)
                except StopIteration:
                    return
            yield job

    with ThreadPoolExecutor(thread_count) as pool:
        try:
            futures = [pool.submit(worker, iter_jobs()) for _ in range(thread_count)]
            wait(futures, return_when=FIRST_EXCEPTION)
        finally:
            stopped.set()
    for future in futures:
        future.result()
